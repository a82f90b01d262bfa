"""`t_map`, the public function that computes a t-map from images."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Real
from os import PathLike
from typing import cast

import nibabel as nib
import numpy as np
import pandas as pd
import torch
from isal import igzip
from nibabel.arrayproxy import ArrayProxy
from nibabel.spatialimages import SpatialImage
from numpy.typing import ArrayLike

from bids_cad.design_matrix import check_confounds, validate_binary_labels
from bids_cad.disk_array import split_rows
from bids_cad.errors import BadDataError, UsageError
from bids_cad.imaging.device import resolve_device
from bids_cad.imaging.nifti import ImageLike, Order, open_image, read_voxels, to_image
from bids_cad.imaging.volume import Grid, Volume
from bids_cad.imaging.voxels import READ_ERRORS
from bids_cad.tmask.smoothing import FWHM_MM, Smoother
from bids_cad.tmask.statistic import compute_t_statistic

BATCH_SIZE = 4
SLAB_PLANE_COUNT = 4


def read_on_grid(image: ImageLike, grid: Grid, order: Order = "C") -> np.ndarray:
    """Return the voxels of `image` in memory order `order`. Raise BadDataError unless it is on `grid`."""
    _check_grid(open_image(image), grid)
    return read_voxels(image, order)


def _check_grid(opened: SpatialImage, grid: Grid) -> None:
    if opened.shape[:3] != grid.shape:
        difference = f"its shape is {opened.shape[:3]}, not {grid.shape}"
    elif not np.allclose(opened.affine, grid.affine, atol=1e-3):
        difference = f"its affine is {opened.affine[:3].tolist()}, not {grid.affine[:3].tolist()}"
    else:
        return
    name = opened.get_filename() or "The image"
    raise BadDataError(f"{name} is not on the same grid as the others: {difference}. Resample it first.")


def _read_transposed(image: ImageLike, argument_name: str, grid: Grid, out: np.ndarray) -> np.ndarray:
    """Return `out`, filled with the voxels of `image` with their axes reversed, as NIfTI stores them."""
    with _validate_image(image, argument_name) as opened:
        _check_grid(opened, grid)
        is_nifti_file = opened is not image and isinstance(opened, nib.Nifti1Image)
        if is_nifti_file and str(image).endswith(".gz") and opened.get_data_dtype().kind in "iuf":
            _decompress_voxels(cast(ArrayProxy, opened.dataobj), out)
        else:
            out[:] = read_voxels(image, "F").T
    return out


def _decompress_voxels(proxy: ArrayProxy, out: np.ndarray) -> None:
    """Decompress and scale the file of `proxy` into `out`, in slabs that stay in the CPU cache."""
    with igzip.open(proxy.file_like) as stream:
        stream.seek(proxy.offset)
        for planes in split_rows(len(out), SLAB_PLANE_COUNT):
            slab = out[planes]
            content = stream.read(slab.size * proxy.dtype.itemsize)
            if len(content) < slab.size * proxy.dtype.itemsize:
                raise EOFError("The file ends before its last voxel.")
            slab[:] = np.frombuffer(content, proxy.dtype).reshape(slab.shape)
            slab *= float(proxy.slope)
            if proxy.inter:
                slab += proxy.inter
        # The checksum is verified at the end of the stream.
        stream.read()


def t_map(
    images: Sequence[ImageLike],
    labels: ArrayLike,
    confounds: pd.DataFrame | None = None,
    mask: ImageLike | None = None,
    fwhm: float = FWHM_MM,
    device: str = "auto",
) -> nib.Nifti1Image:
    """Return the voxel-wise t statistic of cases minus controls.

    Args:
        images: one path or 3D nibabel image per participant, all on one grid. They are read in batches.
        labels: 1 for a case and 0 for a control, in the order of `images`.
        confounds: one row per image. The statistic is adjusted for every column.
        mask: an image on the same grid. The statistic is zero where `mask` is zero or NaN.
        fwhm: the full width at half maximum of the Gaussian smoothing, in millimetres. 0 disables it.
        device: "auto", "cpu" or "cuda".

    Raises:
        ValueError: an argument is invalid. The message names it.
    """
    is_case = validate_binary_labels(labels)
    if isinstance(images, str) or not isinstance(images, Iterable):
        raise BadDataError(f"images must be a sequence of paths or images; got {type(images).__name__}.")
    images = list(images)
    if len(images) != len(is_case):
        raise BadDataError(f"There are {len(images)} images but {len(is_case)} labels.")
    if confounds is None:
        confounds = pd.DataFrame(index=range(len(images)))
    check_confounds(confounds, len(images))
    fwhm_mm = _validate_fwhm(fwhm)
    device = _validate_device(device)
    with _validate_image(images[0], "images[0]") as first_image:
        grid = Grid(first_image.shape[:3], np.array(first_image.affine))

    # NIfTI stores the first axis fastest, so every array below has its axes reversed.
    read_transposed = partial(_read_transposed, grid=grid, out=np.empty(grid.shape[::-1], np.float32))
    t_values = np.zeros(grid.shape[::-1], np.float32)
    if mask is None:
        voxel_mask = np.ones(t_values.shape, bool)
    else:
        voxel_mask = np.nan_to_num(read_transposed(mask, "mask")) != 0
    if voxel_mask.any():
        smoother = Smoother(voxel_mask, grid.spacing_mm[::-1], fwhm_mm, device)
        indices = range(len(images))
        batches = (
            torch.stack([smoother(read_transposed(images[i], f"images[{i}]")) for i in indices[rows]])
            for rows in split_rows(len(images), BATCH_SIZE)
        )
        t_values[voxel_mask] = compute_t_statistic(batches, is_case, confounds, device)
    return to_image(Volume(torch.from_numpy(t_values.T), grid.affine))


def _validate_fwhm(fwhm: float | None) -> float:
    if fwhm is None:
        return 0
    if not (isinstance(fwhm, Real) and 0 <= fwhm < math.inf):
        raise BadDataError(f"fwhm must be a finite, non-negative number of millimetres; got {fwhm!r}.")
    return fwhm


def _validate_device(device: str) -> str:
    try:
        resolved_device = resolve_device(device)
        torch.empty(0, device=resolved_device)
    # A build of PyTorch without the device's backend raises AssertionError.
    except (AssertionError, RuntimeError, TypeError) as error:
        raise UsageError(f"device must be 'auto', 'cpu' or a usable GPU; got {device!r}.") from error
    return resolved_device


@contextmanager
def _validate_image(image: ImageLike, argument_name: str) -> Iterator[SpatialImage]:
    """Yield the opened `image`. A failure to open it, or to read it in the block, names `argument_name`."""
    if not isinstance(image, SpatialImage | str | PathLike):
        raise BadDataError(f"{argument_name} must be a path or a nibabel image; got {type(image).__name__}.")
    try:
        opened = open_image(image)
        if opened.affine is None:
            raise ValueError("The image has no affine.")
        yield opened
    except (ValueError, *READ_ERRORS) as error:
        raise BadDataError(f"{argument_name} is invalid. {error}") from error
