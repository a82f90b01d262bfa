"""Conversion between NIfTI images and `Volume` objects."""

from os import PathLike
from pathlib import Path
from typing import Literal

import nibabel as nib
import numpy as np
import torch
from isal import igzip
from nibabel.spatialimages import SpatialImage

from bids_cad.imaging.volume import Device, Volume
from bids_cad.imaging.voxels import read_stored_voxels

ImageLike = SpatialImage | str | PathLike[str]
Order = Literal["C", "F"]


def open_image(image: ImageLike) -> SpatialImage:
    """Return `image` as a nibabel image, without reading its voxels. Raise ValueError unless it is 3D."""
    loaded = image if isinstance(image, SpatialImage) else nib.load(image)
    if not isinstance(loaded, SpatialImage) or len(loaded.shape) < 3 or np.prod(loaded.shape[3:]) != 1:
        raise ValueError(f"Expected a 3D image, but {loaded.get_filename() or 'this one'} is not.")
    return loaded


def _copy_array(values: np.ndarray, dtype: type, order: Order) -> np.ndarray:
    """Return a copy of `values` with type `dtype` and memory order `order`.

    NIfTI uses Fortran order, and PyTorch C order. Converting slice by slice is up to ten times as fast.
    """
    if values.flags[order]:
        return values.astype(dtype, order)
    # The narrower type moves fewer bytes.
    result: np.ndarray = np.empty(
        values.shape, min(values.dtype, np.dtype(dtype), key=lambda type_: type_.itemsize), order
    )
    for index in range(values.shape[1]):
        result[:, index] = values[:, index].astype(result.dtype, "K")
    return result.astype(dtype, copy=False)


def read_voxels(image: ImageLike, order: Order = "C") -> np.ndarray:
    """Return a float32 copy of the voxels of `image`, in memory order `order`."""
    opened = open_image(image)
    values = np.asarray(opened.dataobj) if opened is image else read_stored_voxels(opened)
    return _copy_array(values.reshape(opened.shape[:3]), np.float32, order)


def to_volume(image: ImageLike, device: Device = "cpu") -> Volume:
    """Return a float32 copy of the 3D `image`, on `device`."""
    return Volume(torch.from_numpy(read_voxels(image)).to(device), np.array(open_image(image).affine))


def to_image(volume: Volume, dtype: type = np.float32, step: float | None = None) -> nib.Nifti1Image:
    """Return `volume` as an image of type `dtype`, quantized to multiples of `step` if that is given."""
    voxels: np.ndarray = np.zeros(volume.data.shape, dtype, "F")
    # Most outputs are zero outside the brain.
    is_nonzero = volume.with_data(volume.data.bool())
    box = is_nonzero.find_bounding_box() if is_nonzero.data.count_nonzero() else (slice(0, 0),) * 3
    data = volume.data[box]
    if step is not None:
        limits: np.iinfo = np.iinfo(dtype)
        data = (data / step).round_().clamp_(limits.min, limits.max)
    voxels[box] = _copy_array(data.cpu().numpy(), dtype, "F")
    image = nib.Nifti1Image(voxels, volume.affine)
    image.set_qform(volume.affine, "aligned")
    image.header.set_xyzt_units("mm")
    if step is not None:
        image.header.set_slope_inter(step, 0)
    return image


def save_image(image: nib.Nifti1Image, path: Path) -> None:
    """Write `image` to the .nii.gz file `path`. The same image always gives the same bytes."""
    path.write_bytes(igzip.compress(image.to_bytes(), compresslevel=1, mtime=0))
