import subprocess
import sys
from unittest import mock

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from bids_cad.imaging import filters, sampling
from bids_cad.imaging.nifti import save_image, to_image, to_volume
from bids_cad.imaging.volume import Grid, Volume


def test_smoothing_matches_scipy_away_from_the_edges():
    values = np.random.default_rng(0).normal(size=(40, 30, 24)).astype(np.float32)
    actual = Volume(torch.from_numpy(values), np.diag([1, 1.5, 2, 1])).smooth(2.5).numpy()
    expected = ndimage.gaussian_filter(values, 2.5 / np.array([1, 1.5, 2]), truncate=5)
    interior = np.s_[12:-12, 9:-9, 7:-7]
    np.testing.assert_allclose(actual[interior], expected[interior], atol=1e-4)


@given(st.tuples(*[st.integers(2, 40)] * 6), st.floats(0.1, 9), st.sampled_from([(), (2,)]))
def test_sparse_filtering_matches_the_dense_product(sizes, sigma, batch_shape):
    matrices = [
        filters.build_gaussian_matrix(output_size, input_size, sigma)
        for output_size, input_size in zip(sizes[:3], sizes[3:], strict=True)
    ]
    data = torch.rand(*batch_shape, *sizes[3:], generator=torch.Generator().manual_seed(0))
    with mock.patch.multiple(filters, MIN_SPARSE_VOXEL_COUNT=0, SLAB_VOXEL_COUNT=2000):
        actual = filters.apply_separable(data, matrices)
    expected = np.einsum("ai,bj,ck,...ijk->...abc", *matrices, data, optimize=True)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@given(st.integers(0, 10**6))
def test_sampling_a_ramp_returns_world_coordinates_on_any_grid(seed):
    rng = np.random.default_rng(seed)
    matrix = Rotation.random(random_state=seed).as_matrix() * rng.uniform(0.5, 3, 3) * rng.choice([-1, 1], 3)
    grid = Grid((7, 9, 8), nib.affines.from_matvec(matrix, rng.normal(0, 50, 3)))
    world_coordinates = nib.affines.apply_affine(grid.affine, rng.uniform(0, 6, (20, 3))).T
    sampled = Volume(grid.build_points("cpu"), grid.affine).sample(
        torch.tensor(world_coordinates).float().view(3, 1, 1, -1)
    )
    np.testing.assert_allclose(sampled.view(3, -1), world_coordinates, atol=1e-3)


@given(st.tuples(*[st.integers(2, 12)] * 3), st.sampled_from([(), (3,)]), st.booleans(), st.integers(1, 99))
def test_sampling_matches_scipy_inside_and_outside_the_image(shape, batch_shape, pads_with_zeros, chunk_size):
    rng = np.random.default_rng(chunk_size)
    max_indices = np.array(shape)[:, None] - 1
    data = rng.random((*batch_shape, *shape), np.float32)
    voxel_coordinates = np.c_[
        rng.uniform(-2, max_indices + 2, (3, 60)), rng.integers(0, max_indices + 1, (3, 20))
    ]
    volume = Volume(torch.from_numpy(data), np.eye(4))
    points = torch.tensor(voxel_coordinates).float()[:, None, None]
    with mock.patch.object(sampling, "CHUNK_POINT_COUNT", chunk_size):
        actual = volume.sample(points, padding="zeros" if pads_with_zeros else "border")
    mode = "grid-constant" if pads_with_zeros else "nearest"
    expected = [
        ndimage.map_coordinates(channel, voxel_coordinates, order=1, mode=mode)
        for channel in data.reshape(-1, *shape)
    ]
    np.testing.assert_allclose(actual.view(-1, 80), expected, atol=1e-4)


@given(st.integers(0, 10**6), st.booleans())
def test_nearest_sampling_matches_scipy_inside_and_outside_the_image(seed, pads_with_zeros):
    rng = np.random.default_rng(seed)
    data = rng.random((5, 7, 6), np.float32)
    voxel_coordinates = rng.integers(-2, 9, (3, 80)) + rng.uniform(-0.49, 0.49, (3, 80))
    points = torch.tensor(voxel_coordinates).float()[:, None, None]
    volume = Volume(torch.from_numpy(data), np.eye(4))
    actual = volume.sample(points, "nearest", "zeros" if pads_with_zeros else "border")
    mode = "grid-constant" if pads_with_zeros else "nearest"
    expected = ndimage.map_coordinates(data, voxel_coordinates, order=0, mode=mode)
    np.testing.assert_array_equal(actual.flatten(), expected)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_a_nonfinite_point_does_not_change_the_samples_at_other_points(mode):
    volume = Volume(torch.arange(27.0).view(3, 3, 3), np.eye(4))
    points = torch.tensor([[1, np.nan, np.inf, -np.inf]]).expand(3, -1)[:, None, None]
    actual = volume.sample(points, mode).flatten()
    assert actual[0] == pytest.approx(13)
    assert actual.isfinite().all()


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("min_sparse_voxel_count", [0, 10**9])
def test_resampling_onto_a_parallel_grid_matches_sampling_at_its_points(mode, min_sparse_voxel_count):
    data = torch.rand(2, 9, 8, 7, generator=torch.Generator().manual_seed(0))
    volume = Volume(data, np.diag([2.0, 1, 1.5, 1]))
    grid = Grid((20, 5, 12), nib.affines.from_matvec(np.diag([1.3, -2.4, 1.1]), [-4.1, 8.2, -2.3]))
    with mock.patch.object(filters, "MIN_SPARSE_VOXEL_COUNT", min_sparse_voxel_count):
        actual = volume.resample(grid, mode).data
    np.testing.assert_allclose(actual, volume.sample(grid.build_points("cpu"), mode), atol=1e-4)


@pytest.mark.parametrize("value", [0, 3])
def test_an_image_keeps_its_margin_of_zeros(value):
    data = torch.zeros(5, 6, 7)
    data[1:3, 2:5, 4] = value
    np.testing.assert_array_equal(to_image(Volume(data, np.eye(4)), np.uint8).dataobj, data)


@pytest.mark.parametrize(("dtype", "step"), [(np.float32, None), (np.int16, 2**-10), (np.uint8, 2**-7)])
def test_a_saved_image_round_trips_within_its_quantization_step(tmp_path, dtype, step):
    volume = Volume(torch.rand(5, 6, 7, generator=torch.Generator().manual_seed(0)), np.diag([2.0, 1, 3, 1]))
    save_image(to_image(volume, dtype, step), tmp_path / "a.nii.gz")
    loaded = to_volume(tmp_path / "a.nii.gz")
    np.testing.assert_allclose(loaded.numpy(), volume.numpy(), atol=(step or 0) / 2)
    np.testing.assert_array_equal(loaded.affine, volume.affine)


@pytest.mark.slow
def test_the_numerical_modules_import_with_no_imaging_or_workflow_library():
    code = """
import sys
sys.modules.update(dict.fromkeys(["nibabel", "nipype", "bids", "deepbet", "h5py", "isal"]))
import bids_cad.anatomy.diffeomorphic, bids_cad.classifiers.published
import bids_cad.tmask.smoothing, bids_cad.tmask.statistic
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
