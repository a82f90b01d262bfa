"""Atomic file writes, so that a killed or concurrent job leaves no partial file, and the matching readers."""

import hashlib
import json
import math
import os
import re
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

from bids_cad.errors import CannotWriteError

# Text that a spreadsheet would run as a formula. Signed numbers are harmless.
FORMULA_PATTERN = re.compile(r"^(?=[=@]|[+-](?![\d.]+$).)")


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` in the block to a `CannotWriteError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise CannotWriteError(f"Cannot write {path}: {error.strerror or error}.") from error


def _build_temporary_prefix(path: Path) -> str:
    """Return a short hash of the name of `path`, which itself may have the maximum file name length."""
    return f".{zlib.crc32(os.fsencode(path.name)):08x}-"


def _remove_temporary_files(path: Path) -> None:
    for temporary_path in path.parent.glob(f"{_build_temporary_prefix(path)}*.tmp"):
        temporary_path.unlink(missing_ok=True)


def remove_files(paths: Iterable[Path]) -> None:
    """Remove `paths` and their temporary files. The caller holds a lock that excludes other writers."""
    for path in paths:
        with translate_write_errors(path):
            path.unlink(missing_ok=True)
            _remove_temporary_files(path)


def get_file_sizes(paths: Iterable[Path], root: Path) -> dict[str, int]:
    """Return the size in bytes of each of `paths`, keyed by its path relative to `root`."""
    return {path.relative_to(root).as_posix(): path.stat().st_size for path in paths}


def verify_file_sizes(paths: Iterable[Path], root: Path, expected_sizes: dict[str, int]) -> bool:
    """Return whether all `paths` exist and none is truncated, for example by an interrupted copy.

    `expected_sizes` is an earlier result of `get_file_sizes` for `root`. It may omit files.
    """
    try:
        return all(size >= expected_sizes.get(name, 0) for name, size in get_file_sizes(paths, root).items())
    except OSError:
        return False


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds.

    All other temporary files of `path` are then removed, whether a killed or a concurrent job created them.
    """
    temporary_path = path.with_name(f"{_build_temporary_prefix(path)}{uuid.uuid4().hex}.tmp")
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            _commit_file(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)


def _commit_file(temporary_path: Path, path: Path) -> None:
    try:
        # Without fsync, a power failure could persist the rename but not the content.
        with temporary_path.open("r+b") as file:
            os.fsync(file)
        temporary_path.replace(path)
    except FileNotFoundError:
        # A concurrent writer that finished first has removed `temporary_path`.
        if not path.exists():
            raise
    else:
        _remove_temporary_files(path)


def write_bytes(content: bytes, path: Path) -> None:
    """Write `content` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(text: str, path: Path) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    write_bytes(text.encode(), path)


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(content: dict[str, Any], path: Path) -> None:
    """Write `content` to `path` atomically. NaN and infinite values become null."""
    write_text(json.dumps(_replace_non_finite(content), indent=2, ensure_ascii=False) + "\n", path)


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`."""
    return json.loads(path.read_bytes())


def compute_file_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_json_sha256(value: Any) -> str:
    """Return the SHA-256 digest of `value` as canonical JSON, independent of key order and whitespace."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _escape_cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return FORMULA_PATTERN.sub("'", value) if isinstance(value, str) else value


def write_tsv(table: pd.DataFrame, path: Path) -> None:
    """Write `table` as a BIDS table. Text that resembles a formula gets a leading apostrophe."""
    text_cells = table.select_dtypes(exclude="number").astype(object).map(_escape_cell)
    escaped = table.assign(**{name: text_cells[name] for name in text_cells}).rename(columns=_escape_cell)
    write_text(
        escaped.to_csv(sep="\t", index=False, na_rep="n/a", float_format="%.8g", lineterminator="\n"), path
    )


def read_tsv(path: Path, text_columns: tuple[str, ...] = ()) -> pd.DataFrame:
    """Read a table that `write_tsv` wrote. The columns in `text_columns` are never parsed as numbers."""

    def unescape_cell(value: Any) -> Any:
        is_escaped = isinstance(value, str) and value.startswith("'") and FORMULA_PATTERN.match(value[1:])
        return value[1:] if is_escaped else value

    dtypes = {_escape_cell(name): str for name in text_columns}
    table = pd.read_csv(path, sep="\t", na_values="n/a", keep_default_na=False, dtype=dtypes)
    text_cells = table.select_dtypes(exclude="number")
    return table.assign(**{name: text_cells[name].map(unescape_cell) for name in text_cells}).rename(
        columns=unescape_cell
    )
