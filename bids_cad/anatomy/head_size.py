"""Estimated total intracranial volume (eTIV): the volume within the inner table of the skull.

A tight brain mask, or a fit to the brain, would shrink with atrophy, and adjusting for it would then remove
the disease effect. The mask of `compute_brain_mask` follows the dura, and includes the CSF around the brain.
"""

import math

from bids_cad.anatomy.skullstrip import compute_brain_mask, is_stripped
from bids_cad.errors import BadScanError
from bids_cad.imaging.volume import Volume

# The mask ends at the inner surface of the dura, which belongs to the intracranial volume.
DURA_MM = 0.4


def estimate_tiv_mm3(head: Volume, mask: Volume, is_mask_reused: bool = False) -> float:
    """Return the intracranial volume of `head`, or NaN if it has no skull.

    Args:
        head: the conformed scan.
        mask: its boolean brain mask. The result is always larger than the volume of `mask`.
        is_mask_reused: `mask` is another pipeline's, and may follow the cortex. The skull is then located
            here, and the result is NaN if that fails.
    """
    if is_stripped(head, mask):
        return math.nan
    cavity = mask.data
    if is_mask_reused:
        try:
            cavity = cavity | compute_brain_mask(head).data
        except BadScanError:
            return math.nan
    cavity_mm3 = int(cavity.count_nonzero()) * mask.grid.voxel_mm3
    sphere_area_mm2 = (36 * math.pi * cavity_mm3**2) ** (1 / 3)
    return cavity_mm3 + DURA_MM * sphere_area_mm2
