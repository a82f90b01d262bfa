"""White matter lesions: tissue that is as dark as grey matter, where the template has no grey matter nearby.

The zones keep clear of the template's cortex and nuclei, so they do not move the boundary of either.
"""

from functools import cache

import torch
from torch import Tensor

from bids_cad.anatomy import template
from bids_cad.anatomy.transform import Transform
from bids_cad.imaging.filters import apply_separable
from bids_cad.imaging.volume import Device, Grid, Volume, build_interpolation_matrices

# The zones are smooth, so they are warped on a coarse grid, by the inverse of a coarse field.
ZONE_SPACING_MM = 2
FIELD_SPACING_MM = 3
# Rescaling this range undoes most of the blur of the coarse grid.
ZONE_EDGE_RANGE = (0.25, 0.75)
# A voxel goes from no lesion to all lesion over this range of its white matter fraction.
LESION_RANGE = (0.7, 0.3)
# A voxel is at a ventricle's boundary over this range of the share of pure CSF in its neighbourhood.
BOUNDARY_RANGE = (0.06, 0.16)
BOUNDARY_SIGMA_MM = 1.2
PURE_CSF_RANGE = (0.7, 1)
# False grey matter goes from white matter to half CSF over this range of the white matter fraction.
PARTIAL_CSF_RANGE = (0.6, 0)


def _rescale(values: Tensor, bounds: tuple[float, float]) -> Tensor:
    """Map the first of `bounds` to 0 and the second to 1, and clip the result to that range."""
    return (values - bounds[0]).div_(bounds[1] - bounds[0]).clamp_(0, 1)


@cache
def _load_coarse_zones(device: Device) -> Volume:
    zones = template.load_white_matter_zones(device)
    return zones.with_data(torch.stack([zones.data >= 1, zones.data == 2])).coarsen(ZONE_SPACING_MM)


def warp_white_matter_zones(to_template: Transform, grid: Grid) -> Tensor:
    """Return two weights on the native `grid`: that a voxel has no grey matter, and that it may be lesion."""
    device = to_template.field.device
    to_native = Transform(to_template.matrix, to_template.field.coarsen(FIELD_SPACING_MM)).compute_inverse()
    coarse_grid = grid.with_spacing(ZONE_SPACING_MM)
    zones = to_native.warp_volume(_load_coarse_zones(device), coarse_grid).data
    return apply_separable(
        _rescale(zones, ZONE_EDGE_RANGE), build_interpolation_matrices(grid, coarse_grid, device)
    )


def find_lesions(fractions: Volume, lesion_zone: Tensor) -> Tensor:
    """Return the lesion fraction of each voxel of the CSF, grey and white matter `fractions`.

    A voxel next to pure CSF is not a lesion: a mix of CSF and white matter is as dark as grey matter.
    """
    csf, grey_matter, white_matter = fractions.data
    pure_csf = fractions.with_data(_rescale(csf, PURE_CSF_RANGE))
    is_clear_of_csf = _rescale(pure_csf.smooth(BOUNDARY_SIGMA_MM).data, BOUNDARY_RANGE[::-1])
    lesions = _rescale(white_matter, LESION_RANGE).mul_(is_clear_of_csf).mul_(lesion_zone)
    return lesions.mul_(csf + grey_matter + white_matter)


def relabel_as_white_matter(fractions: Tensor, lesions: Tensor) -> None:
    """Change the CSF, grey and white matter `fractions` in place, so that `lesions` count as white matter."""
    fractions *= 1 - lesions
    fractions[2] += lesions


def remove_false_grey_matter(fractions: Tensor, grey_free_zone: Tensor) -> None:
    """Split the grey matter of `fractions` within `grey_free_zone` between the other tissues, in place.

    A voxel as dark as grey matter is half CSF and half white matter. A brighter one is all white matter.
    """
    csf, grey_matter, white_matter = fractions
    false_grey = grey_matter * grey_free_zone
    grey_matter -= false_grey
    to_csf = _rescale(white_matter, PARTIAL_CSF_RANGE).mul_(false_grey).div_(2)
    csf += to_csf
    white_matter += false_grey.sub_(to_csf)
