import gzip

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from factories import make_confounds, make_sham_labels
from hypothesis import given
from hypothesis import strategies as st
from nilearn.glm.second_level import SecondLevelModel
from scipy import stats

from bids_cad.errors import BadDataError
from bids_cad.tmask import t_map
from bids_cad.tmask.statistic import compute_t_statistic


def make_images(count, shape=(24, 24, 24)):
    rng = np.random.default_rng(0)
    return [
        nib.Nifti1Image(rng.normal(5, 1, shape).astype("f4"), np.diag([2, 2, 3, 1])) for _ in range(count)
    ]


@pytest.mark.parametrize("extension", ["nii", "nii.gz"])
def test_the_t_map_matches_nilearn_up_to_the_edge_of_the_image(tmp_path, extension):
    scans = make_images(14, (40, 21, 24))
    labels = np.arange(14) < 6
    scans[1].dataobj[3, 3, 3] = np.nan
    is_in_mask = np.indices((40, 21, 24)).sum(0) < 50
    mask = nib.Nifti1Image(is_in_mask.astype(np.uint8), scans[0].affine)
    model = SecondLevelModel(mask_img=mask, smoothing_fwhm=6)
    model.fit(scans, design_matrix=pd.DataFrame({"case": 1.0 * labels, "mean": 1.0}))
    nib.save(scans[0], path := tmp_path / f"first.{extension}")
    np.testing.assert_allclose(
        t_map([path, *scans[1:]], labels, mask=mask).get_fdata(),
        model.compute_contrast("case", output_type="stat").get_fdata(),
        atol=1e-3,
    )
    assert np.isnan(scans[1].dataobj[3, 3, 3])


def test_the_unsmoothed_t_map_matches_students_test_and_an_empty_mask_gives_zeros():
    scans = make_images(9)
    labels = np.arange(9) < 4
    values = np.array([scan.get_fdata() for scan in scans])
    expected = stats.ttest_ind(values[labels], values[~labels])[0]
    np.testing.assert_allclose(t_map(scans, labels, fwhm=0).get_fdata(), expected, atol=1e-4)
    empty_mask = nib.Nifti1Image(np.zeros(scans[0].shape), scans[0].affine)
    assert not t_map(scans, labels, mask=empty_mask).get_fdata().any()


@given(st.integers(0, 10**6), st.integers(1, 40))
def test_the_adjusted_t_statistic_matches_a_linear_model_for_any_batch_count(seed, batch_count):
    rng = np.random.default_rng(seed)
    confounds = make_confounds(40, rng)[["site", "sex"]]
    labels = rng.permutation(40) < 17
    X = rng.normal(1000, 1, (40, 5))
    design = np.c_[labels, np.ones(40), pd.get_dummies(confounds, drop_first=True)].astype(float)
    beta, residual_sum_of_squares, rank, _ = np.linalg.lstsq(design, X)
    expected = beta[0] / np.sqrt(
        residual_sum_of_squares / (40 - rank) * np.linalg.inv(design.T @ design)[0, 0]
    )
    np.testing.assert_allclose(
        compute_t_statistic(np.array_split(X, batch_count), labels, confounds), expected, atol=1e-5
    )


def test_adjustment_keeps_the_disease_effect_and_removes_site_and_age_effects():
    rng = np.random.default_rng(0)
    confounds = make_confounds(400, rng)
    labels = make_sham_labels(confounds, rng)
    X = rng.normal(size=(400, 3)) + np.c_[labels, 3 * (confounds["site"] != "s0"), confounds["age"] / 5]
    assert (compute_t_statistic([X], labels, confounds[[]]) > 4).tolist() == [True, True, True]
    assert (np.abs(compute_t_statistic([X], labels, confounds)) > 3).tolist() == [True, False, False]


def test_t_is_zero_where_it_is_not_defined():
    labels = np.arange(20) < 10
    X = np.c_[np.full(20, 0.1), np.random.default_rng(0).normal(size=20)]
    assert compute_t_statistic([X], labels, pd.DataFrame(index=range(20)))[0] == 0
    assert not compute_t_statistic([X], labels, pd.DataFrame({"site": labels})).any()


def test_images_on_another_grid_are_rejected():
    with pytest.raises(BadDataError, match="same grid"):
        t_map(make_images(3) + make_images(1, (24, 24, 23)), [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": None}, "images must be a sequence"),
        ({"images": "scan"}, "images must be a sequence"),
        ({"images": make_images(1)[0]}, "images must be a sequence"),
        ({"images": []}, "0 images but 4 labels"),
        ({"images": np.ones((4, 3, 3, 3))}, r"images\[0\] must be a path"),
        ({"images": [*make_images(3), None]}, r"images\[3\] must be a path"),
        ({"images": make_images(4, (3, 3, 3, 2))}, r"images\[0\].*3D"),
        ({"images": [nib.Nifti1Image(np.ones((3, 3, 3)), None)] * 4}, r"images\[0\].*no affine"),
        ({"labels": [0, 1, 2, 1]}, "labels must"),
        ({"confounds": np.arange(4)}, "confounds must"),
        ({"confounds": pd.DataFrame({"age": [60, 70]})}, "confounds has 2 rows"),
        ({"confounds": pd.DataFrame({"age": [60, 70, 80, np.nan]})}, "confounds.*missing"),
        ({"mask": np.ones((24, 24, 24))}, "mask must be a path"),
        ({"mask": make_images(1, (3, 3, 3))[0]}, r"mask.*shape is \(3, 3, 3\)"),
        ({"mask": nib.Nifti1Image(np.ones((24, 24, 24)), np.eye(4))}, "mask.*affine is"),
        *(({"fwhm": fwhm}, "fwhm must") for fwhm in (-1, np.nan, np.inf, "6", [6, 6, 6], np.full(3, 6))),
        *(({"device": device}, "device must") for device in ("gpu", "cuda:99", ["cpu"])),
    ],
)
def test_an_invalid_argument_raises_a_value_error_that_names_it(arguments, message):
    with pytest.raises(ValueError, match=message):
        t_map(**{"images": make_images(4), "labels": [0, 0, 1, 1], "device": "cpu"} | arguments)


@pytest.mark.parametrize("extension", ["nii", "nii.gz"])
@pytest.mark.parametrize("byte_count", [None, 0, 20, 20_000], ids=["missing", "empty", "header", "voxels"])
def test_a_missing_or_truncated_file_raises_a_value_error_with_its_index(tmp_path, extension, byte_count):
    scans = make_images(4)
    path = tmp_path / f"scan.{extension}"
    if byte_count is not None:
        nib.save(scans[2], path)
        path.write_bytes(path.read_bytes()[:byte_count])
    scans[2] = path
    with pytest.raises(ValueError, match=r"images\[2\] is invalid"):
        t_map(scans, [0, 0, 1, 1])


@pytest.mark.parametrize("dtype", ["<i2", ">i2", "u1", "<f8"])
def test_compressed_files_give_the_t_map_of_their_scaled_voxels(tmp_path, dtype):
    rng = np.random.default_rng(0)
    paths = [tmp_path / f"{index}.nii.gz" for index in range(6)]
    for path in paths:
        header = nib.Nifti1Header(endianness=np.dtype(dtype).byteorder.replace("|", "="))
        nib.save(nib.Nifti1Image(rng.normal(3, 1, (7, 8, 9, 1)), np.eye(4), header, dtype=dtype), path)
    labels = np.arange(6) % 2
    expected = t_map([nib.load(path) for path in paths], labels, fwhm=0).get_fdata()
    np.testing.assert_allclose(t_map(paths, labels, fwhm=0).get_fdata(), expected, atol=1e-4)

    content = paths[1].read_bytes()
    truncated_voxels = gzip.compress(gzip.decompress(content)[:-4])
    wrong_checksum = content[:-8] + bytes(4) + content[-4:]
    for damaged in (content[:-20], truncated_voxels, wrong_checksum):
        paths[1].write_bytes(damaged)
        with pytest.raises(ValueError, match=r"images\[1\] is invalid"):
            t_map(paths, labels)
