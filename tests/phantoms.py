"""Images of white matter, cortex and CSF, whose tissue fractions and cortical thickness are known."""

import numpy as np
import torch

from bids_cad.imaging.volume import Grid, Volume

INTENSITIES = (0.2, 0.64, 1.0)
FIELD_OF_VIEW_MM = 48
SUBVOXEL_COUNT = 3


def measure_ball_distance(points):
    """Return the signed distance in mm from a ball of white matter."""
    return points.square().sum(0).sqrt() - 14


def build_fold_distance(gap_mm):
    """Return a function of the signed distance in mm from oblique slabs of white matter, `gap_mm` apart."""

    def measure_distance(points):
        height_mm = torch.tensordot(torch.tensor([0.8, 0.48, 0.36]), points, 1)
        period_mm = gap_mm + 6
        return (height_mm % period_mm - period_mm / 2).abs() - 3

    return measure_distance


def build_fractions(measure_distance, thickness_mm, spacing_mm=(1, 1, 1)):
    """Return the true CSF, grey and white matter fractions of a cortex of `thickness_mm`."""
    shape = np.rint(FIELD_OF_VIEW_MM / np.array(spacing_mm)).astype(int)
    affine = np.diag([*spacing_mm, 1.0])
    affine[:3, 3] = -FIELD_OF_VIEW_MM / 2
    fine_affine = affine @ np.diag([*[1 / SUBVOXEL_COUNT] * 3, 1])
    distance_mm = measure_distance(Grid(tuple(shape * SUBVOXEL_COUNT), fine_affine).build_points("cpu"))
    is_white = distance_mm < 0
    is_csf = distance_mm >= thickness_mm
    masks = torch.stack([is_csf, ~is_csf & ~is_white, is_white]).float()
    return Volume(torch.nn.functional.avg_pool3d(masks, SUBVOXEL_COUNT), affine)


def render_image(fractions, noise_std=0.0, intensities=INTENSITIES):
    """Return the magnitude image of `fractions`, with Rician noise."""
    clean = torch.tensordot(torch.tensor(intensities), fractions.data, 1)
    real, imaginary = noise_std * torch.randn(2, *clean.shape, generator=torch.Generator().manual_seed(0))
    return fractions.with_data(torch.hypot(clean + real, imaginary))


def find_seeds(fractions):
    """Return seed voxels like those of `find_seed_voxels`, from the true `fractions`."""
    csf, grey, white = (
        (fraction >= 0.99 * fraction.max()).nonzero(as_tuple=True) for fraction in fractions.smooth(0.8).data
    )
    return {"white": white, "cortex": grey, "cerebellar-cortex": grey, "ventricle": csf}
