"""Build the inputs of FLIRT and FNIRT, and convert their outputs to RAS world coordinates."""

from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from bids_cad.anatomy import template
from bids_cad.anatomy.skullstrip import is_stripped
from bids_cad.anatomy.transform import Transform
from bids_cad.imaging.sampling import apply_affine
from bids_cad.imaging.volume import Grid, Volume

# The reference mask is dilated by this margin, so that it includes the boundary of the brain.
REFERENCE_MARGIN_MM = 4


def build_registration_inputs(head: Volume, mask: Volume) -> dict[str, Volume]:
    """Return the input images of FLIRT and FNIRT by name: the scan `head`, and the template at 2 mm.

    `mask` is the scan's brain mask. If the scan is skull-stripped, so is `reference_head`.
    """
    reference_brain = template.load_brain().coarsen(template.MAP_MM)
    reference = reference_brain if is_stripped(head, mask) else template.load_head().coarsen(template.MAP_MM)
    # A Gaussian-smoothed step function is 0.023 at two sigma from the step.
    near_brain = template.load_mask().smooth(REFERENCE_MARGIN_MM / 2).resample(reference.grid).data > 0.023
    return {
        "head": head,
        "brain": head.with_data(head.data * mask.data),
        "reference_head": reference,
        "reference_brain": reference_brain,
        "reference_mask": reference.with_data(near_brain),
    }


def compute_world_to_fsl(grid: Grid) -> np.ndarray:
    """Return the 4x4 matrix from world coordinates to the FSL coordinates of `grid`.

    FSL coordinates are millimetres along the voxel axes. The first axis is reversed in a right-handed grid.
    """
    voxel_to_fsl = np.diag([*grid.spacing_mm, 1])
    if np.linalg.det(grid.affine) > 0:
        voxel_to_fsl[0] = [-voxel_to_fsl[0, 0], 0, 0, voxel_to_fsl[0, 0] * (grid.shape[0] - 1)]
    return voxel_to_fsl @ np.linalg.inv(grid.affine)


def read_fnirt(field_path: Path, flirt_matrix_path: Path, scan_path: Path) -> Transform:
    """Return the transform that FLIRT and FNIRT fitted to the scan at `scan_path`.

    `field_path` is FNIRT's --fout: displacements on the reference grid, which include the affine part.
    """
    field_image = nib.Nifti1Image.from_filename(field_path)
    scan_image = nib.Nifti1Image.from_filename(scan_path)
    reference = Grid(field_image.shape[:3], field_image.affine)
    reference_to_fsl = compute_world_to_fsl(reference)
    fsl_to_scan = np.linalg.inv(compute_world_to_fsl(Grid(scan_image.shape, scan_image.affine)))
    matrix = fsl_to_scan @ np.linalg.inv(np.loadtxt(flirt_matrix_path)) @ reference_to_fsl
    fsl_displacement = torch.from_numpy(field_image.get_fdata(dtype=np.float32)).movedim(3, 0)
    scan_points = reference.build_points("cpu", reference_to_fsl) + fsl_displacement
    displacement = apply_affine(np.linalg.inv(matrix) @ fsl_to_scan, scan_points) - reference.build_points(
        "cpu"
    )
    return Transform(matrix, Volume(displacement, reference.affine))
