"""Fitted objects as JSON and plain arrays. Reading runs nothing that a file holds.

The codecs' type names and keys are the format. To change one, raise VERSION, add a step to
`migrations.migrate_document`, and add a fixture.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bids_cad import __version__
from bids_cad.derivatives.writing import (
    compute_file_sha256,
    compute_json_sha256,
    write_atomically,
    write_text,
)
from bids_cad.errors import BadDataError, MissingInputError
from bids_cad.persistence.codec import Codec, get_class_name
from bids_cad.persistence.migrations import migrate_document

VERSION = 5
ARRAYS = "arrays.npz"


class _Encoder:
    def __init__(self, codecs: Sequence[Codec]) -> None:
        self.codecs = {codec.class_name: codec for codec in codecs}
        self.arrays: dict[str, Any] = {}
        self.objects: list[dict[str, Any]] = []
        # Each object is kept beside its number, so that no other can come to have its id.
        self._seen: dict[int, tuple[int, object]] = {}

    def __call__(self, value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, np.ndarray):
            self.arrays[key := str(len(self.arrays))] = value
            return {"array": key}
        if isinstance(value, list):
            return list(map(self, value))
        if isinstance(value, tuple):
            return {"tuple": list(map(self, value))}
        if isinstance(value, dict):
            return {"dict": {key: self(item) for key, item in value.items()}}
        if id(value) not in self._seen:
            codec = self.codecs[get_class_name(type(value))]
            state = {key: self(item) for key, item in codec.to_state(value).items()}
            self.objects.append({"type": codec.name, "state": state})
            self._seen[id(value)] = len(self.objects) - 1, value
        return {"object": self._seen[id(value)][0]}


def _decode_content(document: dict[str, Any], arrays: Any, codecs: Sequence[Codec]) -> Any:
    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return list(map(decode, value)) if isinstance(value, list) else value
        ((tag, content),) = value.items()
        return readers[tag](content)

    objects: list[Any] = []
    readers: dict[str, Any] = {
        "float": float,
        "array": arrays.__getitem__,
        "tuple": lambda items: tuple(map(decode, items)),
        "dict": lambda items: {key: decode(item) for key, item in items.items()},
        "object": objects.__getitem__,
    }
    codecs_by_name = {codec.name: codec for codec in codecs}
    for entry in document["objects"]:
        state = {key: decode(item) for key, item in entry["state"].items()}
        objects.append(codecs_by_name[entry["type"]].from_state(state))
    return decode(document["content"])


def write_archive(
    directory: Path, kind: str, metadata: dict[str, Any], content: Any, codecs: Sequence[Codec] = ()
) -> None:
    """Write `content`, whose objects need `codecs`, to `directory`. The file `kind`.json is written last.

    `metadata` is plain JSON, which can be read without the rest.
    """
    encoder = _Encoder(codecs)
    tree = encoder(content)
    with write_atomically(directory / ARRAYS) as temporary, temporary.open("wb") as file:
        np.savez(file, allow_pickle=False, **encoder.arrays)
    document = {"format": f"bids-cad {kind}", "format_version": VERSION, "written_by": __version__}
    document |= {"about": metadata, "arrays_sha256": compute_file_sha256(directory / ARRAYS)}
    document |= {"content": tree, "objects": encoder.objects}
    text = json.dumps(document | {"sha256": compute_json_sha256(document)}, indent=1, allow_nan=False)
    write_text(text + "\n", directory / f"{kind}.json")


def read_document(directory: Path, kind: str) -> dict[str, Any]:
    """Return `kind`.json of `directory` in the current format, after verifying the checksums."""
    path = directory / f"{kind}.json"
    try:
        document = json.loads(path.read_bytes())
        if (version := document["format_version"]) > VERSION:
            raise BadDataError(
                f"{directory} is a {kind} of format version {version}, and this bids-cad reads up to "
                f"{VERSION}. Upgrade bids-cad."
            )
        if document["sha256"] != compute_json_sha256(
            {key: document[key] for key in document if key != "sha256"}
        ):
            raise _make_damage_error(directory, kind, f"{path.name} does not match its checksum")
        if compute_file_sha256(directory / ARRAYS) != document["arrays_sha256"]:
            raise _make_damage_error(directory, kind, f"{ARRAYS} does not match its checksum")
        return migrate_document(document, kind)
    except BadDataError:
        raise
    except OSError as error:
        if not path.is_file():
            raise MissingInputError(
                f"{directory} has no {path.name}. Give the directory group/NAME/{kind}."
            ) from error
        raise _make_damage_error(directory, kind, f"{error.filename}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise _make_damage_error(directory, kind, f"{path.name}: {error!r}") from error


def read_about(directory: Path, kind: str, codec: Codec) -> tuple[Any, str]:
    """Return the metadata of the `kind` in `directory`, decoded by `codec`, and the document's checksum."""
    document = read_document(directory, kind)
    try:
        return codec.from_state(document["about"]), document["sha256"]
    except ValueError as error:
        raise _make_damage_error(directory, kind, error) from error


def read_content(directory: Path, kind: str, codecs: Sequence[Codec] = ()) -> Any:
    """Return the content of the `kind` in `directory`, with its objects decoded by `codecs`."""
    document = read_document(directory, kind)
    try:
        with np.load(directory / ARRAYS, allow_pickle=False) as arrays:
            return _decode_content(document, arrays, codecs)
    except (ValueError, LookupError, TypeError, RuntimeError) as error:
        raise _make_damage_error(directory, kind, repr(error)) from error


def _make_damage_error(directory: Path, kind: str, cause: object) -> BadDataError:
    return BadDataError(f"The {kind} in {directory} is damaged ({cause}). Copy it again.")
