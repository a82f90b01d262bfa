"""A segmented scan in template space, and the maps that are the input of the image models."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from bids_cad.anatomy import template
from bids_cad.anatomy.tissues import Segmentation
from bids_cad.anatomy.transform import Transform, compute_jacobian
from bids_cad.imaging.sampling import apply_affine
from bids_cad.imaging.volume import Box, Device, Volume

MARGIN_MM = 6
# This lower bound keeps the logarithm finite. A scan whose warp folds fails quality control.
MIN_JACOBIAN = 1e-3


@cache
def get_brain_box() -> Box:
    """Return the bounding box of the template's brain mask, with a margin of `MARGIN_MM`."""
    return template.load_mask().find_bounding_box(MARGIN_MM)


@cache
def load_cropped_zones(device: Device) -> Volume:
    """Return the tissue, fluid and overflow zones in the brain box, as three channels of labels."""
    zones = [
        template.load_zones(kind, device).crop(get_brain_box()) for kind in ("tissue", "fluid", "overflow")
    ]
    return zones[0].with_data(torch.stack([zone.data for zone in zones]))


@dataclass(frozen=True)
class Normalized:
    """A spatially normalized scan. Every volume is on the 1 mm template grid, cropped to the brain box."""

    intensity: Volume
    fractions: Volume
    jacobian: Volume
    """The Jacobian determinant: native volume per unit of template volume, including the affine part."""

    def compute_z_scores(self) -> Volume:
        """Return the brain at zero mean and unit variance, on a zero background (Messina et al. 2021)."""
        brain_mask = self.fractions.data.sum(0) > 0.5
        std, mean = torch.std_mean(self.intensity.data[brain_mask])
        z_scores = (self.intensity.data - mean).div_(std).mul_(brain_mask)
        return _uncrop_to_template(self.intensity.with_data(z_scores))

    def compute_modulated_grey_matter(self) -> Volume:
        """Return the modulated grey matter map at 2 mm, whose integral is the native grey matter volume."""
        return _resample_to_map_grid(self.jacobian.with_data(self.fractions.data[1] * self.jacobian.data))

    def compute_log_jacobian(self) -> Volume:
        """Return the natural logarithm of the Jacobian determinant at 2 mm."""
        return _resample_to_map_grid(
            self.jacobian.with_data(self.jacobian.data.clamp(min=MIN_JACOBIAN).log())
        )


def normalize_segmentation(segmentation: Segmentation, to_template: Transform) -> Normalized:
    """Resample `segmentation` into template space, and compute the Jacobian determinant of `to_template`."""
    grid = template.load_mask().grid.crop(get_brain_box())
    points = Volume(to_template.map_points(grid), grid.affine)
    return Normalized(
        points.with_data(segmentation.head.sample(points.data)),
        points.with_data(segmentation.brain_fractions.sample(points.data)),
        compute_jacobian(points),
    )


def map_to_template(native_points: Tensor, to_native: Transform) -> Tensor:
    """Return the template coordinates of the (3, N) `native_points`, in the shape that `sample` takes."""
    points = apply_affine(to_native.matrix, native_points)[:, None, None]
    return points.add_(to_native.field.sample(points))


def _uncrop_to_template(cropped: Volume) -> Volume:
    return cropped.uncrop(get_brain_box(), template.load_mask().grid)


def _resample_to_map_grid(cropped: Volume) -> Volume:
    return _uncrop_to_template(cropped).coarsen(template.MAP_MM)
