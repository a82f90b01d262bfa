"""Denoising, partial volumes and lesions, against phantoms and a patient's consensus lesion mask."""

import phantoms
import pytest
import torch
from factories import measure_head
from hypothesis import given, settings
from hypothesis import strategies as st

from bids_cad.anatomy import lesions
from bids_cad.anatomy.conform import conform_scan
from bids_cad.anatomy.denoising import estimate_noise_std, reduce_noise
from bids_cad.anatomy.partial_volumes import estimate_fractions
from bids_cad.errors import BadScanError

TRUTH = phantoms.build_fractions(phantoms.measure_ball_distance, 4)
SEEDS = phantoms.find_seeds(TRUTH)


def classify(image):
    return estimate_fractions(reduce_noise(image, estimate_noise_std(image, SEEDS["white"])), SEEDS)


def select_ball(centre_mm, radius_mm):
    offsets = TRUTH.grid.build_points("cpu") - torch.tensor(centre_mm).view(3, 1, 1, 1)
    return offsets.square().sum(0) < radius_mm**2


@settings(max_examples=10)
@given(st.floats(0.01, 0.1))
def test_the_noise_estimate_ignores_a_gradient(noise_std):
    image = phantoms.render_image(TRUTH, noise_std)
    image.data.add_(0.01 * TRUTH.grid.build_points("cpu")[0])
    assert estimate_noise_std(image, SEEDS["white"]) == pytest.approx(noise_std, rel=0.1)


def test_noise_does_not_speckle_white_matter_with_grey():
    image = phantoms.render_image(TRUTH, 0.08)
    assert (image.data[SEEDS["white"]] < 0.82).float().mean() > 0.005
    grey_in_white = classify(image)[1][SEEDS["white"]]
    assert (grey_in_white > 0.5).float().mean() < 0.0005
    assert grey_in_white.mean() < 0.02


@settings(max_examples=10)
@given(st.floats(0, 0.07), st.floats(0.7, 1.4))
def test_tissue_volumes_do_not_depend_on_noise_or_gamma(noise_std, gamma):
    image = phantoms.render_image(TRUTH, noise_std)
    fractions = classify(image.with_data(image.data**gamma))
    assert fractions.min() >= -1e-6
    torch.testing.assert_close(fractions.sum(0), torch.ones(TRUTH.grid.shape))
    is_brain = select_ball([0, 0, 0], 20)
    true_volumes = TRUTH.data[1:].sum((1, 2, 3))
    torch.testing.assert_close(fractions[1:, is_brain].sum(1), true_volumes, rtol=0.03, atol=0)


def test_brighter_cortex_on_one_side_is_still_grey_matter():
    image = phantoms.render_image(TRUTH)
    x_mm = TRUTH.grid.build_points("cpu")[0]
    image.data.add_(0.07 * TRUTH.data[1] * x_mm / 16)
    is_bright_core = x_mm[SEEDS["cortex"]] > 12
    assert classify(image)[1][SEEDS["cortex"]][is_bright_core].mean() > 0.97


def test_inverted_contrast_is_refused():
    with pytest.raises(BadScanError, match="not T1-weighted"):
        classify(phantoms.render_image(TRUTH, intensities=(2.0, 1.3, 1.0)))


def test_a_grey_spot_is_a_lesion_but_the_wall_of_a_ventricle_is_not():
    image = phantoms.render_image(TRUTH)
    is_lesion = select_ball([-6, 0, 0], 3)
    is_ventricle = select_ball([5, 0, 0], 4)
    image.data[is_lesion] = 0.64
    image.data[is_ventricle] = 0.2
    fractions = classify(image)
    zone = select_ball([0, 0, 0], 11).float()
    found = lesions.find_lesions(image.with_data(fractions), zone)
    assert found[is_lesion].mean() > 0.85
    assert found[select_ball([5, 0, 0], 6)].sum() < 0.1 * is_lesion.sum()

    cortex_before = fractions[1][zone == 0]
    lesions.relabel_as_white_matter(fractions, found)
    lesions.remove_false_grey_matter(fractions, zone)
    assert fractions[1][zone == 1].max() == 0
    assert fractions[1][zone == 0].equal(cortex_before)
    assert float(fractions[0][zone == 1].sum()) == pytest.approx(int(is_ventricle.sum()), rel=0.1)
    torch.testing.assert_close(fractions.sum(0), torch.ones(TRUTH.grid.shape))


@pytest.mark.slow
def test_a_patients_lesions_are_not_grey_matter(real_data):
    scan = measure_head(conform_scan(real_data / "ms/sub-19/anat/sub-19_T1w.nii.gz"))
    manual = conform_scan(real_data / "ms/derivatives/manual/sub-19/anat/sub-19_desc-lesion_mask.nii.gz")
    is_lesion = manual.data > 0
    found = scan.segmentation.lesions.data
    assert scan.segmentation.fractions.data[1][is_lesion].mean() < 0.15
    assert found[is_lesion].sum() > 0.7 * found.sum()
    assert scan.volumes["WM-Hypointensities"] == pytest.approx(float(found.sum()), rel=1e-3)
    assert scan.volumes["WM-Hypointensities"] > 20_000
