"""Remove bone from the rim of a brain mask.

Where the inner table of the skull is thin and the marrow is fatty, the network's mask reaches the marrow.
Each millimetre adds 5% to the intracranial volume, and the marrow would be classified as brain tissue.
"""

import torch

from bids_cad.imaging.filters import compute_central_difference
from bids_cad.imaging.sampling import apply_affine
from bids_cad.imaging.volume import Volume

MARGIN_MM = 6
# The mask is smoothed by this sigma to find its normals. The result is 0.93 at a depth of 3 mm.
SURFACE_SIGMA_MM = 2
MAX_RIM_LEVEL = 0.93
NOISE_SIGMA_MM = 0.6
# The intensity of the brain is averaged with this sigma, which follows the bias field.
REFERENCE_SIGMA_MM = 12
REFERENCE_SPACING_MM = 6
# Fat is at least this bright, relative to the mean within the mask. White matter is about 1.4.
MIN_FAT_INTENSITY = 1.2
# The positions along the outward normal at which fat is searched for.
FAT_OFFSETS_MM = (0, 1, 2, 3)


def remove_marrow(head: Volume, mask: Volume) -> Volume:
    """Return the boolean `mask` without its rim voxels in which `head` rises outward toward fat.

    These lie beyond the darkest layer, the inner table. At the brain's surface the intensity falls outward.
    """
    box = mask.find_bounding_box(MARGIN_MM)
    cropped_mask = mask.crop(box)
    image = head.crop(box).smooth(NOISE_SIGMA_MM)
    level = cropped_mask.smooth(SURFACE_SIGMA_MM).data
    rim_voxels = (cropped_mask.data & (level < MAX_RIM_LEVEL)).nonzero(as_tuple=True)
    points = apply_affine(image.affine, torch.stack(rim_voxels).float())[:, None, None]
    to_world = torch.linalg.inv(level.new_tensor(image.affine[:3, :3])).T
    gradients = to_world @ torch.stack(
        [compute_central_difference(level, axis)[rim_voxels] for axis in range(3)]
    )
    normals = (-gradients / gradients.square().sum(0).sqrt().clamp(min=1e-6))[:, None, None]

    def sample_profile(offset_mm: float) -> torch.Tensor:
        return image.sample(points + offset_mm * normals, padding="border").flatten()

    def average_locally(values: torch.Tensor) -> torch.Tensor:
        coarse = image.with_data(values).coarsen(REFERENCE_SPACING_MM).smooth(REFERENCE_SIGMA_MM)
        return coarse.sample(points, padding="border").flatten()

    reference = average_locally(image.data * cropped_mask.data) / average_locally(cropped_mask.data)
    outer_profile = torch.stack([sample_profile(offset_mm) for offset_mm in FAT_OFFSETS_MM])
    is_near_fat = outer_profile.amax(0) > MIN_FAT_INTENSITY * reference
    # A voxel beyond the peak of the fat is not rising, but has the inner table 2 mm below it.
    is_fat = (outer_profile[0] > MIN_FAT_INTENSITY * reference) & (outer_profile[0] > sample_profile(-2))
    is_rising = outer_profile[1] > sample_profile(-1)
    trimmed = cropped_mask.data.clone()
    trimmed[rim_voxels] = ~(is_near_fat & is_rising | is_fat)
    return cropped_mask.with_data(trimmed).uncrop(box, mask.grid)
