"""The public Python interface of image registration."""

from dataclasses import dataclass
from os import PathLike

import nibabel as nib
import numpy as np
import torch
from nibabel.spatialimages import SpatialImage

from bids_cad.anatomy.diffeomorphic import fit_transform
from bids_cad.anatomy.transform import Transform
from bids_cad.errors import BadDataError, UsageError
from bids_cad.imaging.device import resolve_device
from bids_cad.imaging.nifti import ImageLike, open_image, to_image, to_volume
from bids_cad.imaging.volume import Device, Grid, Volume
from bids_cad.imaging.voxels import READ_ERRORS


@dataclass(frozen=True)
class Registration:
    """The result of `register`."""

    transform: Transform
    grid: Grid
    """The grid of the fixed image."""

    def apply(self, image: ImageLike, interpolation: str = "linear") -> nib.Nifti1Image:
        """Resample `image` from the space of the moving image onto the grid of the fixed image.

        Args:
            image: a 3D nibabel image, or the path of one.
            interpolation: "linear", or "nearest" for labels. With "nearest", integer values are stored as
                int32.

        Raises:
            ValueError: if an argument is invalid. The message names it.
        """
        if interpolation not in ("linear", "nearest"):
            raise UsageError(f"interpolation must be 'linear' or 'nearest', not {interpolation!r}.")
        volume = _read_volume("image", image, self.transform.field.device)
        warped = self.transform.warp_volume(volume, self.grid, interpolation)
        is_labels = interpolation == "nearest" and warped.data.equal(warped.data.int().float())
        return to_image(warped, np.int32 if is_labels else np.float32)


def register(moving: ImageLike, fixed: ImageLike, device: str = "auto") -> Registration:
    """Register one skull-stripped brain to another, with an affine and then a diffeomorphic stage.

    Args:
        moving: the 3D nibabel image to align, or the path of one.
        fixed: the target, as an image or a path.
        device: a torch device such as "cpu" or "cuda", or "auto" for a GPU if one is usable.

    Raises:
        ValueError: if an argument is invalid. The message names it.
    """
    torch_device = _validate_device(device)
    moving_volume = _read_volume("moving", moving, torch_device)
    fixed_volume = _read_volume("fixed", fixed, torch_device)
    for name, volume in (("moving", moving_volume), ("fixed", fixed_volume)):
        if not volume.data.nan_to_num_(0, 0, 0).any():
            raise BadDataError(f"The {name} image is empty: all its voxels are zero or not finite.")
    return Registration(fit_transform(moving_volume, fixed_volume), fixed_volume.grid)


def _validate_device(device: str) -> torch.device:
    """Return the torch device that `device` selects. Raise UsageError if it is unknown or unavailable."""
    try:
        return torch.empty(0, device=resolve_device(device)).device
    # A build without CUDA raises AssertionError.
    except (RuntimeError, TypeError, AssertionError) as error:
        raise UsageError(
            f"device must be 'auto' or an available torch device such as 'cpu' or 'cuda', not {device!r}."
        ) from error


def _read_volume(argument_name: str, image: ImageLike, device: Device) -> Volume:
    """Return `image` as a volume on `device`. Raise a ValueError that names `argument_name` if it is bad."""
    if not isinstance(image, SpatialImage | str | PathLike):
        raise UsageError(f"{argument_name} must be a path or a nibabel image, not {type(image).__name__}.")
    try:
        _check_geometry(open_image(image))
        return to_volume(image, device)
    except (ValueError, *READ_ERRORS) as error:
        raise BadDataError(f"{argument_name} is not a usable image: {error}") from error


def _check_geometry(image: SpatialImage) -> None:
    """Raise ValueError unless `image` can be interpolated in world coordinates."""
    if min(image.shape[:3]) < 2:
        raise ValueError(f"Its shape is {image.shape}, but each spatial axis needs at least 2 voxels.")
    if image.affine is None or not np.isfinite(image.affine).all() or not np.linalg.det(image.affine):
        raise ValueError("Its affine is missing, singular or not finite.")
