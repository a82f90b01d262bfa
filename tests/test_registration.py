from unittest import mock

import nibabel as nib
import nitransforms
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from bids_cad.anatomy import Registration, register, template
from bids_cad.anatomy.diffeomorphic import fit_transform, remove_folds
from bids_cad.anatomy.itk import read_transform, write_transform
from bids_cad.anatomy.transform import Transform, compute_jacobian, compute_min_jacobian
from bids_cad.errors import BadDataError
from bids_cad.imaging.nifti import to_image
from bids_cad.imaging.volume import Grid, Volume

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="No GPU.")),
]


def build_known_transform(rms_mm=2.0):
    grid = template.get_map_grid()
    noise = torch.randn(3, *grid.shape, generator=torch.Generator().manual_seed(0))
    field = Volume(noise, grid.affine).smooth(10).data * template.load_mask().resample(grid).smooth(4).data
    field *= rms_mm / field[:, template.load_mask().resample(grid).data > 0].std()
    linear = Rotation.from_euler("xyz", [25, -8, 10], degrees=True).as_matrix() * [0.9, 0.95, 0.85]
    return Transform(nib.affines.from_matvec(linear, [130, -90, 40]), Volume(field, grid.affine))


def compute_brain_distances_mm(actual, expected):
    return (actual - expected).norm(dim=0)[template.load_mask().resample(template.get_map_grid()).data > 0]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_known_warp_is_recovered_from_a_rotated_translated_and_biased_brain(device):
    true_transform = build_known_transform()
    grid = template.get_map_grid()
    native_grid = Grid((110, 120, 110), nib.affines.from_matvec(2 * np.eye(3), [20, -220, -70]))
    moving = true_transform.compute_inverse().warp_volume(template.load_brain(), native_grid)
    moving.data.mul_(torch.linspace(0.7, 1.3, 120)[:, None])
    fitted_transform = fit_transform(
        Volume(moving.data.to(device), native_grid.affine), template.load_brain(device).coarsen(2)
    )
    affine_error_mm = compute_brain_distances_mm(
        grid.build_points("cpu", true_transform.matrix), true_transform.map_points(grid)
    ).mean()
    fitted_error_mm = compute_brain_distances_mm(
        fitted_transform.map_points(grid).cpu(), true_transform.map_points(grid)
    ).mean()
    assert affine_error_mm > 2.5
    assert fitted_error_mm < 1, "The mean error must be below half a voxel."
    assert (
        compute_min_jacobian(
            fitted_transform.field.with_data(fitted_transform.map_points(fitted_transform.field.grid))
        ).min()
        > 0
    )


def test_the_inverse_restores_the_original_points():
    forward = build_known_transform()
    grid = template.get_map_grid()
    inverse = forward.compute_inverse()
    mapped_points = forward.map_points(grid)
    round_trip_points = torch.tensordot(torch.tensor(inverse.matrix[:3, :3]).float(), mapped_points, 1)
    round_trip_points += torch.tensor(inverse.matrix[:3, 3]).float().view(3, 1, 1, 1)
    assert (
        compute_brain_distances_mm(
            round_trip_points + inverse.field.sample(round_trip_points), grid.build_points("cpu")
        ).mean()
        < 0.1
    )


def test_the_jacobian_of_an_affine_map_is_its_determinant():
    grid = Grid((5, 6, 7), np.diag([-2.0, 1, 3, 1]))
    matrix = build_known_transform().matrix
    values = compute_jacobian(Volume(grid.build_points("cpu", matrix), grid.affine)).numpy()
    np.testing.assert_allclose(values, np.linalg.det(matrix), rtol=1e-4)


def test_the_jacobians_do_not_depend_on_the_slab_size():
    grid = Grid((9, 6, 7), np.eye(4))
    noise = torch.rand(3, *grid.shape, generator=torch.Generator().manual_seed(0))
    points = Volume(grid.build_points("cpu") + noise, grid.affine)
    with mock.patch("bids_cad.anatomy.transform.CHUNK_VOXEL_COUNT", 2 * 6 * 7):
        jacobian = compute_jacobian(points).data
        min_jacobian = compute_min_jacobian(points)
    torch.testing.assert_close(jacobian, compute_jacobian(points).data)
    torch.testing.assert_close(min_jacobian, compute_min_jacobian(points))


def test_remove_folds_changes_only_the_folded_region():
    field = Volume(torch.zeros(3, 24, 24, 24), np.diag([2.0, 2, 2, 1]))
    field.data[0, 5, 5, 5] = 5
    field.data[1, 20, 20, 20] = 0.5

    def compute_field_min_jacobian(volume):
        return compute_min_jacobian(volume.with_data(volume.grid.build_points("cpu") + volume.data)).min()

    assert compute_field_min_jacobian(field) < 0 < compute_field_min_jacobian(remove_folds(field))
    assert remove_folds(field).data[1, 20, 20, 20] == 0.5


@pytest.mark.parametrize("inverse", [False, True])
def test_a_written_transform_maps_the_same_points_in_nitransforms(tmp_path, inverse):
    transform = build_known_transform().compute_inverse() if inverse else build_known_transform()
    path = tmp_path / "xfm.h5"
    write_transform(transform, path)
    centre = build_known_transform().matrix[:3, 3] if inverse else np.zeros(3)
    grid = Grid((5, 5, 5), nib.affines.from_matvec(11.3 * np.eye(3), centre - 25))
    points = grid.build_points("cpu").flatten(1).T.numpy()
    expected = transform.map_points(grid).flatten(1).T.numpy()
    np.testing.assert_allclose(nitransforms.manip.load(path, fmt="itk").map(points), expected, atol=0.1)
    np.testing.assert_allclose(read_transform(path).map_points(grid), transform.map_points(grid), atol=0.01)


def test_an_empty_image_is_rejected():
    empty = nib.Nifti1Image(np.zeros((20, 20, 20), np.float32), np.eye(4))
    with pytest.raises(BadDataError, match="moving image is empty"):
        register(empty, to_image(template.load_brain()))


def build_image(shape=(8, 8, 8)):
    return nib.Nifti1Image(np.random.default_rng(0).random(shape, np.float32), np.eye(4))


def build_identity_registration():
    field = Volume(torch.zeros(3, 8, 8, 8), np.eye(4))
    return Registration(Transform(np.eye(4), field), field.grid)


@pytest.fixture(params=["array", "missing", "text", "truncated", "4D", "single slice", "no affine"])
def invalid_image(request, tmp_path):
    (tmp_path / "text.nii").write_text("not an image")
    truncated_path = tmp_path / "truncated.nii.gz"
    nib.save(build_image((20, 20, 20)), truncated_path)
    truncated_path.write_bytes(truncated_path.read_bytes()[:-100])
    return {
        "array": np.ones((8, 8, 8)),
        "missing": tmp_path / "missing.nii",
        "text": tmp_path / "text.nii",
        "truncated": truncated_path,
        "4D": build_image((8, 8, 8, 2)),
        "single slice": build_image((8, 8, 1)),
        "no affine": nib.Nifti1Image(np.ones((8, 8, 8)), None),
    }[request.param]


def test_an_invalid_image_is_rejected_with_the_argument_name(invalid_image):
    with pytest.raises(ValueError, match=r"^moving "):
        register(invalid_image, build_image(), "cpu")
    with pytest.raises(ValueError, match=r"^fixed "):
        register(build_image(), invalid_image, "cpu")
    with pytest.raises(ValueError, match=r"^image "):
        build_identity_registration().apply(invalid_image)


@pytest.mark.parametrize("device", ["gpu", "cuda:99", 1.5])
def test_an_invalid_device_is_rejected(device):
    with pytest.raises(ValueError, match=f"^device must be .*{device}"):
        register(build_image(), build_image(), device)


def test_apply_accepts_only_the_documented_interpolations():
    registration = build_identity_registration()
    image = build_image()
    for interpolation in ("linear", "nearest"):
        actual = registration.apply(image, interpolation)
        np.testing.assert_allclose(actual.get_fdata(), image.get_fdata(), atol=1e-3)
    with pytest.raises(ValueError, match=r"^interpolation must be .*'cubic'"):
        registration.apply(image, "cubic")


@pytest.mark.slow
def test_manual_hippocampi_of_a_real_scan_overlap_the_atlas(real_data):
    scan = real_data / "miccai/sub-1122/anat/sub-1122_T1w.nii.gz"
    manual = real_data / "miccai/derivatives/manual/sub-1122/anat/sub-1122_dseg.nii.gz"
    warped_labels = np.asarray(
        register(scan, to_image(template.load_brain())).apply(manual, "nearest").dataobj
    )
    labels = template.load_regions().reset_index().set_index("name")["index"]
    for name, manual_label in (("Right-Hippocampus", 47), ("Left-Hippocampus", 48)):
        manual_mask = warped_labels == manual_label
        atlas_mask = template.load_atlas().numpy() == labels[name]
        dice = 2 * (manual_mask & atlas_mask).sum() / (manual_mask.sum() + atlas_mask.sum())
        assert dice > 0.7
