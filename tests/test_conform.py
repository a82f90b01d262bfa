import itertools

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_perturbations import build_rotation

from bids_cad.anatomy.conform import conform_scan
from bids_cad.errors import BadScanError

VALUES = np.random.default_rng(0).uniform(1, 100, (20, 22, 24)).astype(np.float32)
AFFINE = nib.affines.from_matvec(np.diag([5.0, 6, 7]), [-50, -60, -70])


def save_scan(directory, values=VALUES, affine=AFFINE):
    nib.save(nib.Nifti1Image(values, affine), directory / "scan.nii.gz")
    return directory / "scan.nii.gz"


@pytest.mark.parametrize("order", list(itertools.permutations([0, 1, 2])), ids=str)
@pytest.mark.parametrize("flips", list(itertools.product([-1, 1], repeat=3)), ids=str)
def test_all_48_axis_orders_give_the_same_volume_and_preserve_laterality(tmp_path, order, flips):
    marked = VALUES.copy()
    marked[2, 10, 10] = 1000
    image = nib.Nifti1Image(marked, AFFINE).as_reoriented(np.c_[order, flips])
    volume = conform_scan(save_scan(tmp_path, image.get_fdata(), image.affine))
    assert volume.grid.build_points("cpu")[0][volume.data == 1000] == -40
    np.testing.assert_array_equal(volume.numpy(), marked)
    np.testing.assert_allclose(volume.affine, AFFINE)


@given(st.floats(0.01, 100), st.floats(-50, 0), st.sampled_from(["nii", "nii.gz"]), st.sampled_from("<>"))
def test_scaled_integers_are_read_with_slope_and_intercept(
    tmp_path_factory, slope, intercept, extension, endianness
):
    stored_values = (VALUES * 100 + 5000).astype(np.int16)
    path = tmp_path_factory.mktemp("scan") / f"scan.{extension}"
    image = nib.Nifti1Image(stored_values, AFFINE, nib.Nifti1Header(endianness=endianness), dtype=np.int16)
    image.header.set_slope_inter(slope, intercept)
    nib.save(image, path)
    np.testing.assert_allclose(
        conform_scan(path).numpy(), stored_values * slope + intercept, rtol=1e-4, atol=1e-3
    )


@pytest.mark.parametrize(
    ("sform", "qform"),
    [
        (AFFINE, build_rotation([0, 10, 80]) @ AFFINE),
        (AFFINE, np.diag([-1, 1, 1, 1]) @ AFFINE),
        (AFFINE, np.eye(4)),
        (np.diag([-5.0, 6, 7, 1]), AFFINE),
        (np.diag([1.1, 1.2, 1.05, 1]) @ AFFINE, AFFINE),
    ],
    ids=[
        "rotated qform",
        "mirrored qform",
        "identity qform",
        "scaling-only sform",
        "sform scaled to a template",
    ],
)
def test_when_qform_and_sform_disagree_the_valid_one_is_used(tmp_path, sform, qform):
    image = nib.Nifti1Image(VALUES, None)
    image.set_qform(qform, "scanner")
    image.set_sform(sform, "aligned")
    nib.save(image, tmp_path / "scan.nii")
    np.testing.assert_allclose(conform_scan(tmp_path / "scan.nii").affine, AFFINE)


def test_an_oversized_shape_is_rejected_before_any_voxel_is_read(tmp_path):
    header = nib.Nifti1Image(VALUES, AFFINE).header
    header.set_data_shape((30_000,) * 3)
    (tmp_path / "scan.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(BadScanError, match="30000 x 30000 x 30000 voxels; the limit is 134,217,728"):
        conform_scan(tmp_path / "scan.nii")


def test_a_singleton_fourth_axis_is_dropped_and_nan_becomes_zero(tmp_path):
    values = VALUES.copy()
    values[0, 0, 0] = np.nan
    np.testing.assert_array_equal(
        conform_scan(save_scan(tmp_path, values[..., None])).numpy(), np.nan_to_num(values)
    )


@pytest.mark.parametrize(
    ("values", "affine", "expected_message"),
    [
        (0 * VALUES, AFFINE, "empty"),
        (np.stack([VALUES, VALUES], -1), AFFINE, "not one 3D volume"),
        (VALUES, np.diag([0.005, 0.006, 0.007, 1]), "field of view"),
        (VALUES, None, "no orientation"),
        (VALUES.astype(np.complex64), AFFINE, "not real numbers"),
    ],
)
def test_an_invalid_scan_is_rejected_with_its_cause(tmp_path, values, affine, expected_message):
    with pytest.raises(BadScanError, match=expected_message):
        conform_scan(save_scan(tmp_path, values, affine))


@pytest.mark.parametrize("byte_count", [0, 100, 20_000])
def test_a_truncated_file_is_rejected(tmp_path, byte_count):
    path = save_scan(tmp_path)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(BadScanError, match="damaged or incomplete"):
        conform_scan(path)
