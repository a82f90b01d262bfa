"""The brain mask, from the two networks of deepbet (Fisch et al. 2024).

The first network locates the brain coarsely. The second gets the head resampled to the template's orientation
and field of view, since its output otherwise depends on the tilt of the head and the length of the neck.
"""

from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from fill_voids import fill

from bids_cad.anatomy import template
from bids_cad.anatomy.affine import fit_affine
from bids_cad.anatomy.background import suppress_background_noise
from bids_cad.anatomy.linknet import Layer, predict_brain_probability, read_weights
from bids_cad.anatomy.marrow import remove_marrow
from bids_cad.anatomy.similarity import normalize_intensity
from bids_cad.errors import BadScanError
from bids_cad.imaging.filters import apply_separable
from bids_cad.imaging.volume import Grid, Volume, build_interpolation_matrices

MIN_BRAIN_MM3 = 200_000
# The brain is less than half of a head, so a mask with this fraction of the non-zero voxels indicates a
# skull-stripped scan.
MIN_STRIPPED_FRACTION = 0.8
# The networks were trained on cubes of these edge lengths, the second around the brain with this margin.
COARSE_CUBE_SIZE = 128
FINE_CUBE_SIZE = 256
MARGIN_FRACTION = 0.1
# The networks take their input at this mean and standard deviation.
INPUT_MEAN = 0.449
INPUT_STD = 0.226


def _import_deepbet() -> ModuleType:
    """Import deepbet on first use. The import initializes CUDA, after which the process cannot fork."""
    import deepbet.utils

    return deepbet


@cache
def load_network(name: str, device: torch.device) -> Layer:
    """Return the weights of deepbet's network `name`, "bbox_model" or "model", on `device`."""
    return read_weights(Path(_import_deepbet().utils.DATA_PATH, "models", f"{name}.pt"), device)


def compute_brain_mask(head: Volume) -> Volume:
    """Return the boolean brain mask of `head`. For a skull-stripped scan, it is the filled foreground.

    Raises:
        BadScanError: if the mask is smaller than `MIN_BRAIN_MM3`.
    """
    denoised = suppress_background_noise(head)
    mask = _keep_largest_component(
        head.with_data(_run_network("bbox_model", denoised, COARSE_CUBE_SIZE, 0.995).data > 0.5)
    )
    if not is_stripped(head, mask):
        mask = _keep_largest_component(remove_marrow(denoised, _check_volume(_refine_mask(denoised, mask))))
    return _fill_holes(head.with_data(head.data > 0)) if is_stripped(head, mask) else mask


def is_stripped(head: Volume, mask: Volume) -> bool:
    """Return whether `head` is skull-stripped, that is, whether `mask` has most of its non-zero voxels."""
    foreground = head.data > 0
    return bool(
        torch.count_nonzero(foreground & mask.data.bool())
        > MIN_STRIPPED_FRACTION * foreground.count_nonzero()
    )


def _run_network(name: str, image: Volume, cube_size: int, upper_quantile: float) -> Volume:
    """Return the brain probability of each voxel of `image`, from the network `name`.

    The input is resampled to `cube_size` voxels an axis, and its intensities are clipped at `upper_quantile`.
    """
    grid = Grid((cube_size,) * 3, np.eye(4))
    cube = apply_separable(image.data, build_interpolation_matrices(grid, image.grid, image.device))
    low, high = cube[::4, ::4, ::4].quantile(cube.new_tensor([0.005, upper_quantile]))
    # This is deepbet's `normalize`, without its five copies of the cube.
    cube.clamp_(low, high).sub_(cube.mean())
    std = torch.linalg.vector_norm(cube, dim=2).square().sum().div(cube.numel() - 1).sqrt()
    cube.mul_(INPUT_STD / std).add_(INPUT_MEAN)
    probability = predict_brain_probability(load_network(name, image.device), cube)
    return image.with_data(
        apply_separable(probability, build_interpolation_matrices(image.grid, grid, image.device))
    )


def _refine_mask(head: Volume, coarse_mask: Volume) -> Volume:
    """Align `head` to the template using `coarse_mask`, and return the mask from the second network."""
    box = coarse_mask.find_bounding_box(margin_mm=20)
    brain = head.crop(box)
    brain = brain.with_data(brain.data * coarse_mask.crop(box).data).coarsen(4)
    to_head = fit_affine(normalize_intensity(brain), _load_coarse_template(head.device))
    spans = [
        (span.start, span.stop, round(MARGIN_FRACTION * (span.stop - span.start)))
        for span in template.load_mask().find_bounding_box()
    ]
    template_grid = template.load_mask().grid.crop(
        tuple(slice(start - margin, stop + margin) for start, stop, margin in spans)
    )
    aligned_head = head.resample(Grid(template_grid.shape, to_head @ template_grid.affine))
    # This field of view has less air than a whole image, so the same intensity is at a lower quantile.
    probability = _run_network("model", aligned_head, FINE_CUBE_SIZE, 0.985).resample(head.grid.crop(box))
    return probability.with_data(probability.data > 0.5).uncrop(box, head.grid)


@cache
def _load_coarse_template(device: torch.device) -> Volume:
    return normalize_intensity(
        template.load_brain(device).crop(template.load_mask().find_bounding_box(8)).coarsen(4)
    )


def _check_volume(mask: Volume) -> Volume:
    """Return `mask`. Raise BadScanError if it is smaller than `MIN_BRAIN_MM3`."""
    if mask.data.count_nonzero() * mask.grid.voxel_mm3 < MIN_BRAIN_MM3:
        raise BadScanError("No whole brain was found in the image.")
    return mask


def _keep_largest_component(mask: Volume) -> Volume:
    """Return the largest connected component of `mask`, with its holes filled."""
    box = _check_volume(mask).find_bounding_box()
    cropped_mask = mask.crop(box)
    largest = _import_deepbet().utils.keep_largest_connected_component(cropped_mask.numpy())
    return _fill_holes(cropped_mask.with_data(largest)).uncrop(box, mask.grid)


def _fill_holes(mask: Volume) -> Volume:
    return mask.with_data(np.ascontiguousarray(fill(mask.numpy())))
