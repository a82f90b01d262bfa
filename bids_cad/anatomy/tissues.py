"""Tissue classification: each voxel's fractions of CSF, grey matter and white matter.

The bias field and each tissue's pure intensity are estimated at registered seed voxels, since a histogram
alone does not determine them when voxels are large or contrast is low. The fractions then follow from the
denoised intensities, so no spatial prior biases an atrophied cortex toward the template. The template only
tells lesions from grey matter, deep in the white matter.
"""

from dataclasses import dataclass

from bids_cad.anatomy.bias import correct_bias
from bids_cad.anatomy.denoising import SD_PER_MAD, estimate_noise_std, reduce_noise
from bids_cad.anatomy.lesions import (
    find_lesions,
    relabel_as_white_matter,
    remove_false_grey_matter,
    warp_white_matter_zones,
)
from bids_cad.anatomy.partial_volumes import estimate_fractions
from bids_cad.anatomy.tissue_seeds import VoxelIndices, crop_indices, find_seed_voxels
from bids_cad.anatomy.transform import Transform
from bids_cad.errors import BadScanError
from bids_cad.imaging.volume import Box, Volume

MIN_SEED_VOXELS = 100
MARGIN_MM = 3


@dataclass(frozen=True)
class Segmentation:
    """The tissue classification of a scan, on its native grid."""

    head: Volume
    """The bias-corrected scan, scaled so that white matter is 1."""
    box: Box
    """The part of the native grid that holds the brain."""
    brain_fractions: Volume
    """Within `box`, one channel for each of bids_cad.data.TISSUES. Lesions count as WM."""
    brain_lesions: Volume
    """Within `box`, the fraction of each voxel that is a white matter lesion."""
    contrast_to_noise: float
    """The intensity difference between grey and white matter, in standard deviations of white matter."""

    @property
    def fractions(self) -> Volume:
        """A copy of `brain_fractions` on the whole native grid. It is zero outside the brain mask."""
        return self.brain_fractions.uncrop(self.box, self.head.grid)

    @property
    def lesions(self) -> Volume:
        """A copy of `brain_lesions` on the whole native grid."""
        return self.brain_lesions.uncrop(self.box, self.head.grid)


def _select_usable(voxels: VoxelIndices, head: Volume, mask: Volume) -> VoxelIndices:
    """Return those of `voxels` that lie in `mask` and have a positive intensity."""
    is_usable = (mask.data[voxels] > 0) & (head.data[voxels] > 0)
    return tuple(indices[is_usable] for indices in voxels)


def segment_tissues(
    head: Volume, mask: Volume, to_template: Transform, reused_fractions: Volume | None = None
) -> Segmentation:
    """Correct the bias field of `head`, and estimate the tissue fractions within `mask`.

    `to_template` locates the seed voxels. `reused_fractions`, from another pipeline, replace the estimate.
    The lesions are still those of the estimate.

    Raises:
        BadScanError: if a tissue has too few seed voxels, or the contrast is not T1-weighted.
    """
    seeds = find_seed_voxels(to_template, head.grid)
    parenchyma_seeds = [_select_usable(seeds[name], head, mask) for name in seeds if name != "ventricle"]
    if min(len(voxels[0]) for voxels in [*parenchyma_seeds, seeds["ventricle"]]) < MIN_SEED_VOXELS:
        raise BadScanError("A large part of the brain is missing from the image.")
    corrected = correct_bias(head, mask, parenchyma_seeds)
    white_values = corrected.data[seeds["white"]]
    white_intensity = white_values.median()
    corrected.data.div_(white_intensity)
    contrast = 1 - float(corrected.data[seeds["cortex"]].median())
    white_std = SD_PER_MAD * float((white_values / white_intensity - 1).abs().median())

    box = mask.find_bounding_box(MARGIN_MM)
    brain = corrected.crop(box)
    brain_seeds = {name: crop_indices(voxels, box) for name, voxels in seeds.items()}
    denoised = reduce_noise(brain, estimate_noise_std(brain, brain_seeds["white"]))
    fractions = brain.with_data(estimate_fractions(denoised, brain_seeds).mul_(mask.crop(box).data))
    grey_free_zone, lesion_zone = warp_white_matter_zones(to_template, brain.grid)
    lesions = find_lesions(fractions, lesion_zone)
    if reused_fractions is None:
        relabel_as_white_matter(fractions.data, lesions)
        remove_false_grey_matter(fractions.data, grey_free_zone)
    return Segmentation(
        corrected,
        box,
        fractions if reused_fractions is None else reused_fractions.crop(box),
        brain.with_data(lesions),
        contrast / max(white_std, 1e-3),
    )
