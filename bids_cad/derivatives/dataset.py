"""The dataset-level files of the output directory: its description, label tables and logs."""

from pathlib import Path

import pandas as pd

from bids_cad import __version__
from bids_cad.data import ATLAS, DIRECTORY
from bids_cad.derivatives.scan import ALGORITHM_VERSION, read_directory_version
from bids_cad.derivatives.writing import read_json, remove_files, write_json, write_text, write_tsv
from bids_cad.errors import UsageError

BIDS_VERSION = "1.11.0"
SIMULATOR = "bids-cad-simulate"
# The entries of .bidsignore: outputs that BIDS does not specify yet.
IGNORED_PATTERNS = [
    "/group",
    "/logs",
    "log",
    "*.html",
    "*_qc.json",
    "*_volumes.tsv",
    "*_thickness.tsv",
    "*_xfm.h5",
    "*_map.nii.gz",
    "*_map.json",
]


def list_generators(root: Path) -> list[str]:
    """Return the names under GeneratedBy in the description of the dataset `root`, if it is readable."""
    try:
        return [entry["Name"] for entry in read_json(root / "dataset_description.json")["GeneratedBy"]]
    except OSError, ValueError, KeyError, TypeError:
        return []


def is_simulated(bids_dir: Path) -> bool:
    """Return whether bids-cad-simulate generated the dataset `bids_dir`."""
    return SIMULATOR in list_generators(bids_dir)


def prepare_output_directory(root: Path) -> None:
    """Write the dataset description, .bidsignore and the label table into `root`.

    If its scans are from another version of the processing, their label tables are kept.

    Raises:
        UsageError: if `root` contains a dataset that another program generated.
    """
    description_path = root / "dataset_description.json"
    if description_path.exists() and list_generators(root)[:1] != ["bids-cad"]:
        raise UsageError(f"{root} contains a dataset that bids-cad did not write. Choose another OUTPUT_DIR.")
    write_json(
        {
            "Name": "bids-cad derivatives",
            "BIDSVersion": BIDS_VERSION,
            "DatasetType": "derivative",
            "GeneratedBy": [{"Name": "bids-cad", "Version": __version__}],
        },
        description_path,
    )
    write_text("\n".join(IGNORED_PATTERNS) + "\n", root / ".bidsignore")
    if read_directory_version(root) in (None, ALGORITHM_VERSION):
        _write_atlas_tables(root)


def _write_atlas_tables(root: Path) -> None:
    # The tissues have the standard labels of BIDS, which need no table. By the inheritance principle, the
    # dseg.tsv of an earlier release would apply to the atlas images too.
    remove_files([root / "dseg.tsv"])
    write_tsv(
        pd.read_csv(DIRECTORY / "atlas.tsv", sep="\t")[["index", "name"]], root / f"atlas-{ATLAS}_dseg.tsv"
    )
    write_json(
        {
            "Name": ATLAS,
            "Description": "102 cortical and subcortical regions (Manera et al. 2020).",
            "License": (DIRECTORY / "NOTICE").read_text(encoding="utf-8"),
        },
        root / f"atlas-{ATLAS}_description.json",
    )


def write_methods(root: Path, methods: str) -> None:
    """Write the Markdown text `methods` to logs/CITATION.md under `root`."""
    write_text(methods, root / "logs" / "CITATION.md")


def write_bibliography(root: Path, bibliography: str) -> None:
    """Write the BibTeX text `bibliography` to logs/CITATION.bib under `root`."""
    write_text(bibliography, root / "logs" / "CITATION.bib")


def write_crash(root: Path, name: str, traceback: str) -> Path:
    """Write `traceback` to logs/crash-`name`.txt under `root`, and return that path."""
    path = root / "logs" / f"crash-{name}.txt"
    write_text(traceback, path)
    return path
