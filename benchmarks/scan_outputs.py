"""Run the installed commands, and read the tables and labels of the participant level."""

import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd


def run_command(name, *arguments):
    """Run the program `name` of this Python environment."""
    subprocess.run([Path(sys.executable).with_name(name), *map(str, arguments)], check=True)


def read_labels(path):
    """Return the label image at `path` as an array in RAS orientation."""
    return np.asarray(nib.as_closest_canonical(nib.load(path)).dataobj)


def read_table(output_directory, suffix):
    """Return the "volumes" or "thickness" of each scan, in rows such as "1000" and "0019_run-1"."""
    paths = sorted(output_directory.glob(f"sub-*/anat/*_{suffix}.tsv"))
    columns = {
        path.name.removeprefix("sub-").partition("_atlas-")[0]: pd.read_csv(path, sep="\t", index_col="name")
        for path in paths
    }
    return pd.DataFrame({name: table.iloc[:, 0] for name, table in columns.items()}).T


def compute_percent_difference(first, second):
    """Return `second` minus `first`, in percent of their mean."""
    return 200 * (second - first) / (first + second)


def copy_participants(source_directory, names, target_directory):
    """Create a BIDS dataset of the participants `names`."""
    for name in names:
        shutil.copytree(
            source_directory / name,
            target_directory / name,
            copy_function=shutil.copyfile,
            dirs_exist_ok=True,
        )
    description = "dataset_description.json"
    shutil.copyfile(source_directory / description, target_directory / description)
