"""Rows of brain slices, drawn with NumPy, which is several times faster than `nilearn.plotting.plot_roi`."""

import copy
import io
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, Self

import nibabel as nib
import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from bids_cad.data import DIRECTORY
from bids_cad.imaging.voxels import read_stored_voxels
from bids_cad.reports.pages import build_data_uri

PIXEL_MM = 0.75
MARGIN_MM = 14
COLOUR_BAR_HEIGHT = 30
# (axis, fraction of the brain's extent): axial, coronal and sagittal. Two pass through the hippocampus.
CUTS = ((2, 0.34), (2, 0.55), (2, 0.78), (1, 0.47), (0, 0.31))
# From Okabe and Ito's colour-blind-safe palette.
ORANGE = (230, 159, 0)
SKY = (86, 180, 233)
BLUE = (0, 114, 178)
VERMILION = (213, 94, 0)


def read_image(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxels and the affine of the image `path`, which must be in RAS orientation."""
    image = nib.Nifti1Image.from_filename(path)
    return read_stored_voxels(image).astype(np.float32, copy=False), image.affine


@cache
def load_template_brain() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the skull-stripped template, its brain mask and their affine."""
    head, affine = read_image(DIRECTORY / "T1w.nii.gz")
    mask, _ = read_image(DIRECTORY / "brain_mask.nii.gz")
    return head * mask, mask, affine


class Slicer:
    """Extracts the planes in `CUTS`, cropped around `brain_mask`, from any image on the mask's grid."""

    def __init__(self, brain_mask: np.ndarray, affine: np.ndarray) -> None:
        is_brain = brain_mask > 0
        profiles = (np.flatnonzero(is_brain.any(axes)) for axes in ((1, 2), (0, 2), (0, 1)))
        box = [slice(indices[0], indices[-1] + 1) for indices in profiles]
        coordinates = [
            np.arange(
                extent.start - MARGIN_MM / voxel_mm, extent.stop + MARGIN_MM / voxel_mm, PIXEL_MM / voxel_mm
            )
            for extent, voxel_mm in zip(box, nib.affines.voxel_sizes(affine), strict=True)
        ]
        self._planes = []
        for axis, fraction in CUTS:
            horizontal, vertical = (coordinates[other] for other in range(3) if other != axis)
            index = int(box[axis].start + fraction * (box[axis].stop - box[axis].start))
            self._planes.append((axis, index, np.meshgrid(horizontal, vertical[::-1])))

    def __call__(self, voxels: np.ndarray, interpolate: bool = True, stride: int = 1) -> np.ndarray:
        """Return the slices of `voxels` side by side, with the participant's left on the left.

        Args:
            interpolate: interpolate linearly. Otherwise, use the nearest neighbour.
            stride: the number of the mask's voxels per element of `voxels`, along each axis.
        """
        tiles = [
            ndimage.map_coordinates(
                voxels[(slice(None),) * axis + (index // stride,)],
                np.divide(points, stride),
                np.float32,
                int(interpolate),
            )
            for axis, index, points in self._planes
        ]
        height = max(len(tile) for tile in tiles)
        return np.hstack([_pad_to_height(tile, height) for tile in tiles])


def _pad_to_height(tile: np.ndarray, height: int) -> np.ndarray:
    padding = height - len(tile)
    return np.pad(tile, ((padding // 2, padding - padding // 2), (0, 0)))


class Mosaic:
    """An RGB image of the 2D array `intensities`, in which `low` is black and `high` is white."""

    def __init__(self, intensities: np.ndarray, low: float, high: float) -> None:
        self.rgb = np.repeat(255 * np.clip((intensities - low) / (high - low), 0, 1)[..., None], 3, 2)

    def add_overlay(self, colour: Sequence[float] | np.ndarray, opacity: np.ndarray) -> Self:
        """Blend in `colour`, which is one RGB value or one per pixel, with a per-pixel `opacity`."""
        self.rgb += opacity[..., None] * (colour - self.rgb)
        return self

    def add_outline(self, colour: Sequence[float], mask: np.ndarray) -> Self:
        """Draw the boundary of the boolean array `mask` in `colour`."""
        return self.add_overlay(colour, mask & ~ndimage.binary_erosion(mask))

    def add_colour_bar(self, colours: np.ndarray, low_label: str, high_label: str) -> Self:
        """Append a strip with the RGB `colours`, one for each pixel, between the two labels."""
        strip = Image.new("RGB", (self.rgb.shape[1], COLOUR_BAR_HEIGHT))
        left = (strip.width - len(colours)) // 2
        strip.paste(Image.fromarray(np.tile(colours.astype(np.uint8), (14, 1, 1))), (left, 6))
        draw = ImageDraw.Draw(strip)
        draw.text((left - 8, 13), low_label, "white", anchor="rm", font_size=22)
        draw.text((left + len(colours) + 8, 13), high_label, "white", anchor="lm", font_size=22)
        self.rgb = np.vstack([self.rgb, strip])
        return self

    @classmethod
    def stack(cls, mosaics: Sequence[Mosaic]) -> Mosaic:
        """Return `mosaics`, which have one width, from top to bottom."""
        stacked = copy.copy(mosaics[0])
        stacked.rgb = np.vstack([mosaic.rgb for mosaic in mosaics])
        return stacked

    def encode(self, image_format: str, **options: Any) -> bytes:
        """Return the image in `image_format`, with its left side marked. `options` are passed to Pillow."""
        image = Image.fromarray(self.rgb.astype(np.uint8))
        ImageDraw.Draw(image).text((6, 4), "L", "white", font_size=16)
        buffer = io.BytesIO()
        image.save(buffer, image_format, **options)
        return buffer.getvalue()

    def to_data_uri(self) -> str:
        """Return the image as a JPEG data URI."""
        return build_data_uri(self.encode("jpeg", quality=85, subsampling=0), "jpeg")
