"""White matter lesions, as in small vessel disease: dark patches, most often next to the ventricles."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from bids_cad.anatomy import template
from bids_cad.anatomy.region_masks import build_region_mask
from bids_cad.imaging.volume import Box, Volume

PATCH_SCALE_MM = 9
# The odds of a lesion fall by one standard deviation of the random field over this distance.
VENTRICLE_SCALE_MM = 8
# Lesions spare the white matter within this distance of grey matter.
GREY_MARGIN_MM = 2.5


@dataclass(frozen=True)
class LesionModel:
    """Where a head can have lesions, on the grid of `box` in its image."""

    box: Box
    susceptibility: Volume
    """Higher near the lateral ventricles, and minus infinity outside the deep white matter."""
    intensity: float
    """That of the head's grey matter, relative to white matter."""

    @classmethod
    def from_segmentation(cls, box: Box, image: Volume, atlas: Volume, fractions: Volume) -> LesionModel:
        """Build the model from a head's `image`, `atlas` and tissue `fractions`, cropped to `box`."""

        def measure_distance_mm(mask: Tensor) -> Tensor:
            return torch.from_numpy(
                ndimage.distance_transform_edt(~mask.numpy(), atlas.grid.spacing_mm)
            ).float()

        is_other_region = (atlas.data > 0) & ~template.is_kind(atlas.data, "ventricle")
        is_deep = (fractions.data[2] > 0.5) & (measure_distance_mm(is_other_region) > GREY_MARGIN_MM)
        ventricle_mm = measure_distance_mm(build_region_mask(atlas.data, "t-Lateral-Ventricle"))
        susceptibility = (-ventricle_mm / VENTRICLE_SCALE_MM).masked_fill(~is_deep, -np.inf)
        grey_intensity = image.data[template.is_kind(atlas.data, "cortex")].median()
        return cls(box, atlas.with_data(susceptibility), float(grey_intensity))

    def select_voxels(self, volume_mm3: float, random_field: Tensor) -> Volume:
        """Return the mask of `volume_mm3` of lesions, or of all deep white matter if that is smaller."""
        scores = (self.susceptibility.data + random_field).flatten()
        voxel_count = min(
            round(volume_mm3 / self.susceptibility.grid.voxel_mm3), int(scores.isfinite().sum())
        )
        mask = torch.zeros_like(scores).index_fill_(0, scores.topk(voxel_count).indices, 1)
        return self.susceptibility.with_data(mask.view(random_field.shape))

    def darken_image(self, image: Volume, mask: Volume) -> Volume:
        """Return a copy of `image` with the lesions in `mask`, a result of `select_voxels`."""
        data = image.data.clone()
        data[self.box] *= 1 - (1 - self.intensity) * mask.data
        return image.with_data(data)
