"""Parse the names and read the JSON sidecars of a BIDS dataset's anatomical images.

PyBIDS is not used here. An analysis of tables must not import it, and indexing metadata with it is
much slower than reading the sidecars.
"""

from pathlib import Path, PurePath

from bids_cad.derivatives.writing import read_json
from bids_cad.errors import BadDataError

# Within a session, an earlier suffix is preferred. UNIT1 is the uniform image of an MP2RAGE sequence.
SUFFIXES = ("T1w", "UNIT1")
EXTENSIONS = (".nii", ".nii.gz")
IMAGE_ENDINGS = tuple(f"_{suffix}{extension}" for suffix in SUFFIXES for extension in EXTENSIONS)


def parse_entities(filename: str) -> dict[str, str]:
    """Return the key-value pairs in `filename`, by their short keys: {"sub": "01", "acq": "fast"}."""
    pairs = (part.partition("-") for part in filename.partition(".")[0].split("_"))
    return {key: value for key, separator, value in pairs if separator}


def parse_suffix(filename: str) -> str:
    """Return the BIDS suffix of `filename`, such as T1w."""
    return filename.rpartition("_")[2].partition(".")[0]


def list_images(directory: Path, pattern: str = "") -> list[Path]:
    """Return the T1w and UNIT1 images in the subdirectories of `directory` that match the glob `pattern`."""
    return [path for path in directory.glob(f"{pattern}sub-*.nii*") if path.name.endswith(IMAGE_ENDINGS)]


class SidecarReader:
    """Reads the JSON sidecars under the dataset directory `root`. Each file is read at most once."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._sidecars_by_directory: dict[PurePath, list[Path]] = {}
        self._fields_by_sidecar: dict[Path, dict[str, str]] = {}

    def list_sidecars(self, image: PurePath) -> list[Path]:
        """Return the sidecars that `image`, relative to the root, inherits from: the most specific last."""
        suffix = parse_suffix(image.name)
        entities = set(image.name.split("_"))
        return [
            path
            for directory in reversed(image.parents)
            for path in self._list_directory(directory)
            if parse_suffix(path.name) == suffix and entities.issuperset(path.name.split("_")[:-1])
        ]

    def read_metadata(self, image: PurePath) -> dict[str, str]:
        """Return the sidecar fields of `image`, relative to the root, as text."""
        metadata: dict[str, str] = {}
        for path in self.list_sidecars(image):
            if path not in self._fields_by_sidecar:
                self._fields_by_sidecar[path] = _read_sidecar(path)
            metadata |= self._fields_by_sidecar[path]
        return metadata

    def _list_directory(self, directory: PurePath) -> list[Path]:
        if directory not in self._sidecars_by_directory:
            paths = (self._root / directory).glob("*.json")
            self._sidecars_by_directory[directory] = sorted(
                paths, key=lambda path: (path.name.count("_"), path.name)
            )
        return self._sidecars_by_directory[directory]


def _read_sidecar(path: Path) -> dict[str, str]:
    try:
        return {name: str(value).strip() for name, value in read_json(path).items() if value is not None}
    except (OSError, ValueError, AttributeError) as error:
        raise BadDataError(f"The sidecar {path} cannot be read: {error}. Correct or remove it.") from error
