"""Load the bundled template and atlas. The results may be cached per process, and must not be modified.

The zones and the prior are read at each call, since their users cache smaller images that derive from them.
"""

from functools import cache

import pandas as pd
import torch
from torch import Tensor

from bids_cad.data import DIRECTORY
from bids_cad.imaging.nifti import to_volume
from bids_cad.imaging.volume import Device, Grid, Volume

MAP_MM = 2


def _read_volume(name: str, device: Device) -> Volume:
    return to_volume(DIRECTORY / f"{name}.nii.gz", device)


_load_volume = cache(_read_volume)


def load_head(device: Device = "cpu") -> Volume:
    """Return the T1-weighted template at 1 mm, with the skull."""
    return _load_volume("T1w", device)


def load_mask(device: Device = "cpu") -> Volume:
    """Return the template's brain mask, which includes the surrounding CSF."""
    return _load_volume("brain_mask", device)


def load_brain(device: Device = "cpu") -> Volume:
    """Return the skull-stripped template."""
    return load_head(device).with_data(load_head(device).data * load_mask(device).data)


def load_atlas(device: Device = "cpu") -> Volume:
    """Return the atlas's label image on the template grid."""
    return _load_volume("atlas", device)


def load_zones(kind: str, device: Device = "cpu") -> Volume:
    """Return the atlas label of the region to which each voxel may belong.

    Args:
        kind: "tissue" for the voxel's grey or white matter, and "fluid" for its CSF. "overflow" is the deep
            tissue around a lateral ventricle, where a scan has CSF only if the ventricle is too large for the
            registration to match. "nuclei" is the nucleus to which `load_nuclei_prior` refers.
        device: the device of the result.
    """
    return _read_volume(f"{kind}_zones", device)


def load_nuclei_prior(device: Device = "cpu") -> Volume:
    """Return the probability, in percent, that a voxel belongs to its most probable nucleus."""
    return _read_volume("nuclei_prior", device)


def load_white_matter_zones(device: Device = "cpu") -> Volume:
    """Return 2 in the deep cerebral white matter, 1 in the adjacent ventricles, and 0 elsewhere."""
    return _read_volume("white_matter_zones", device)


@cache
def load_regions() -> pd.DataFrame:
    """Return the `name` and `kind` of each atlas region, indexed by label."""
    return pd.read_csv(DIRECTORY / "atlas.tsv", sep="\t", index_col="index")


def get_map_grid() -> Grid:
    """Return the 2 mm grid of the maps that are the input of the image models."""
    return load_mask().grid.with_spacing(MAP_MM)


def is_kind(labels: Tensor, *kinds: str) -> Tensor:
    """Return a boolean mask of the atlas `labels` whose region has one of `kinds`."""
    is_selected_by_label = (
        load_regions()["kind"].isin(kinds).reindex(range(len(load_regions()) + 1), fill_value=False)
    )
    lookup = torch.tensor(is_selected_by_label.tolist(), device=labels.device)
    # `index_select` is five times as fast as indexing.
    return lookup.index_select(0, labels.int().flatten()).view(labels.shape)
