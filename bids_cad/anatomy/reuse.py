"""Read and validate another pipeline's brain mask and tissue maps, and resample them onto a scan's grid."""

from collections.abc import Iterable
from pathlib import Path

import torch

from bids_cad.anatomy.conform import conform_scan
from bids_cad.anatomy.skullstrip import MIN_BRAIN_MM3
from bids_cad.errors import BadScanError
from bids_cad.imaging.volume import Volume

# The minimum mean, within the brain mask, of the sum of the tissue maps. Its reciprocal is the maximum.
MIN_TISSUE_COVERAGE = 0.8


def _read_probability_map(path: Path, reference: Volume) -> Volume:
    """Return the image at `path`, scaled to a maximum of 1, on the grid of `reference`."""
    try:
        volume = conform_scan(path, reference.device)
    except BadScanError as error:
        raise BadScanError(f"{path.name}: {error}") from error
    return volume.with_data(volume.data / volume.data.max()).resample(reference.grid)


def read_mask(path: Path, head: Volume) -> Volume:
    """Return the brain mask at `path` on the grid of `head`. Raise BadScanError if they barely overlap."""
    mask = head.with_data(_read_probability_map(path, head).data > 0.5)
    if (mask.data & (head.data > 0)).sum() * mask.grid.voxel_mm3 < MIN_BRAIN_MM3:
        raise BadScanError(f"{path.name} does not lie on the scan's brain.")
    return mask


def read_tissues(paths: Iterable[Path], mask: Volume) -> Volume:
    """Return the CSF, grey matter and white matter maps at `paths` as fractions that sum to 1 in `mask`.

    Any remainder within `mask` is assigned to CSF.
    """
    fractions = torch.stack([_read_probability_map(path, mask).data for path in paths])
    total = fractions.sum(0)
    if not MIN_TISSUE_COVERAGE < total[mask.data].mean() < 1 / MIN_TISSUE_COVERAGE:
        raise BadScanError("The reused tissue maps do not add up to the brain mask.")
    fractions[0] += (1 - total).clamp(min=0)
    return mask.with_data(fractions / fractions.sum(0) * mask.data)
