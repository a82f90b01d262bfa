"""Read and validate a scan as a 3D volume in RAS orientation."""

import math
from pathlib import Path

import nibabel as nib
import numpy as np

from bids_cad.errors import BadScanError
from bids_cad.imaging.nifti import to_volume
from bids_cad.imaging.volume import Device, Volume
from bids_cad.imaging.voxels import READ_ERRORS, read_stored_voxels

MAX_VOXELS = 512**3
MIN_SLICES = 16
MIN_FIELD_OF_VIEW_MM = 60
MAX_FIELD_OF_VIEW_MM = 600


def conform_scan(path: Path, device: Device = "cpu") -> Volume:
    """Read the scan at `path` onto `device`, and reorder its axes to RAS without interpolation.

    Negative and non-finite values become zero.

    Raises:
        BadScanError: if the file is corrupt, or is not a 3D NIfTI image with the dimensions of a head.
    """
    try:
        image = nib.load(path)
        if not isinstance(image, nib.Nifti1Image):
            raise BadScanError("It is not a NIfTI image.")
        affine = _select_affine(image.header)
        _check_size(image.shape, affine)
        if image.get_data_dtype().kind not in "iuf":
            raise BadScanError(f"Its voxels are not real numbers (type {image.get_data_dtype()}).")
        values = read_stored_voxels(image).reshape(image.shape[:3])
    except READ_ERRORS as error:
        # An OSError with an errno is a file system error, which may be transient.
        if getattr(error, "errno", None):
            raise
        raise BadScanError(f"The file is damaged or incomplete ({error}). Copy it again.") from error
    volume = to_volume(nib.as_closest_canonical(nib.Nifti1Image(values, affine, dtype=np.float32)), device)
    volume.data.nan_to_num_(0, 0, 0).clamp_(min=0)
    if volume.data.min() == volume.data.max():
        raise BadScanError("The image is empty: all its voxels have the same value.")
    return volume


def _select_affine(header: nib.Nifti1Header) -> np.ndarray:
    """Return the sform, or the qform if only that matches the voxel size.

    An sform differs from the voxel size after a registration tool has rewritten it.
    """
    affines = [
        affine for affine, code in (header.get_sform(coded=True), header.get_qform(coded=True)) if code
    ]
    affines = [affine for affine in affines if np.isfinite(affine).all() and np.linalg.det(affine)]
    if not affines:
        raise BadScanError("Its header has no orientation (qform or sform), so left and right are unknown.")
    # A pure scaling, without rotation or origin, is the default of programs that lack the orientation.
    affines = [affine for affine in affines if np.count_nonzero(affine) > 4] or affines
    zooms = header["pixdim"][1:4]
    matching_affines = (
        affine for affine in affines if np.allclose(nib.affines.voxel_sizes(affine), zooms, rtol=1e-3)
    )
    return next(matching_affines, affines[0])


def _check_size(shape: tuple[int, ...], affine: np.ndarray) -> None:
    """Raise BadScanError unless `shape` and `affine` describe one 3D volume of the size of a head."""
    shape_text = " x ".join(map(str, shape))
    if len(shape) < 3 or min(shape[:3]) < MIN_SLICES or math.prod(shape[3:]) != 1:
        raise BadScanError(
            f"It has {shape_text} voxels, and is not one 3D volume of {MIN_SLICES} slices or more."
        )
    if math.prod(shape) > MAX_VOXELS:
        raise BadScanError(f"Its header claims {shape_text} voxels; the limit is {MAX_VOXELS:,} in all.")
    extent_mm = nib.affines.voxel_sizes(affine) * shape[:3]
    if extent_mm.min() < MIN_FIELD_OF_VIEW_MM or extent_mm.max() > MAX_FIELD_OF_VIEW_MM:
        extent_text = " x ".join(f"{mm:.3g}" for mm in extent_mm)
        raise BadScanError(
            f"Its field of view, {extent_text} mm, is not that of a head. Check the voxel size."
        )
