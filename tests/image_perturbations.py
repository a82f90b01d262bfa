"""Perturbations that simulate difficult acquisitions. Each takes a clean scan in canonical orientation."""

import nibabel as nib
import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

SLANT = (20, -12, 15)


def build_rotation(degrees):
    """Return the affine matrix of a rotation by `degrees` about the x, y and z axes."""
    return nib.affines.from_matvec(Rotation.from_euler("xyz", degrees, degrees=True).as_matrix())


def make_oblique(image):
    """Return the same voxels with a rotated affine, as in an oblique acquisition."""
    return nib.Nifti1Image(image.get_fdata(dtype=np.float32), build_rotation(SLANT) @ image.affine)


def tilt_head(image, degrees=(30, 0, 0)):
    """Return the head rotated by `degrees` within the field of view, which needs resampling."""
    zooms = nib.affines.voxel_sizes(image.affine)
    values = np.pad(image.get_fdata(dtype=np.float32), [(int(20 / mm),) * 2 for mm in zooms])
    matrix = build_rotation(degrees)[:3, :3] * zooms / zooms[:, None]
    centre = (np.array(values.shape) - 1) / 2
    return nib.Nifti1Image(ndimage.affine_transform(values, matrix, centre - matrix @ centre), image.affine)


def extend_neck(image, extra_mm=140):
    """Extend the image downward by `extra_mm`: reflect its lowest slices, and widen them into shoulders."""
    values = image.get_fdata(dtype=np.float32)
    slice_thickness_mm = nib.affines.voxel_sizes(image.affine)[2]
    foreground_counts = (values > values.mean()).sum((0, 1))
    values = values[..., np.argmax(foreground_counts > foreground_counts.max() / 3) :]
    extra_slice_count = int(extra_mm / slice_thickness_mm)
    extension = np.pad(
        values[..., : int(12 / slice_thickness_mm)], [(0, 0), (0, 0), (extra_slice_count, 0)], "reflect"
    )[..., :extra_slice_count]
    extension[..., : extra_slice_count // 3] = ndimage.maximum_filter1d(
        extension[..., : extra_slice_count // 3], len(values) // 6, 0
    )
    return nib.Nifti1Image(np.concatenate([extension, values], 2), image.affine)


def simulate_mp2rage(image):
    """Return a UNI image (Marques et al. 2010): a ratio, with high-amplitude noise in the background."""
    values = image.get_fdata(dtype=np.float32)
    rng = np.random.default_rng(0)
    bright_intensity = np.quantile(values[values > values.mean()], 0.9)
    head_mask = ndimage.binary_fill_holes(
        ndimage.binary_closing(values > 0.2 * bright_intensity, iterations=4)
    )
    is_interior = ndimage.distance_transform_edt(head_mask, nib.affines.voxel_sizes(image.affine)) > 16
    has_signal = is_interior | (ndimage.gaussian_filter(values, 0.5) > 0.12 * bright_intensity)
    angle = np.arcsin(np.clip(1.7 * values / bright_intensity - 0.95, -1, 1)) / 2
    first_inversion, second_inversion = (
        has_signal * amplitude + rng.normal(0, 0.005, (*values.shape, 2)) @ [1, 1j]
        for amplitude in (np.sin(angle), np.cos(angle))
    )
    uni = (first_inversion * second_inversion.conj()).real / (
        abs(first_inversion) ** 2 + abs(second_inversion) ** 2
    )
    return nib.Nifti1Image((4095 * (uni + 0.5)).astype(np.int16), image.affine)


def make_phantom(image):
    """Return a uniform spherical phantom of the size of a head, on the grid of `image`."""
    zooms = nib.affines.voxel_sizes(image.affine)
    shape = np.array(image.shape)
    radius_mm = np.linalg.norm((np.moveaxis(np.indices(shape), 0, -1) - shape / 2) * zooms, axis=-1)
    values = 100 * (radius_mm < 80) + abs(np.random.default_rng(0).normal(0, 3, shape))
    return nib.Nifti1Image(values.astype(np.float32), image.affine)
