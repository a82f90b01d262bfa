"""Cortical thickness, against phantoms of known thickness."""

import numpy as np
import phantoms
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bids_cad.anatomy import thickness
from bids_cad.anatomy.denoising import estimate_noise_std, reduce_noise
from bids_cad.anatomy.partial_volumes import compute_partial_volumes


def measure_fractions(fractions):
    level = thickness.compute_tissue_level(fractions)
    profiles = thickness.measure_profiles(level, *thickness.find_white_surface(level))
    return thickness.average_profiles(profiles[~profiles.isnan()].numpy())


def measure_phantom(measure_distance, thickness_mm, noise_std=0.03, spacing_mm=(1, 1, 1)):
    """Render a phantom, classify its tissues, and return its measured thickness."""
    truth = phantoms.build_fractions(measure_distance, thickness_mm, spacing_mm)
    image = phantoms.render_image(truth, noise_std)
    denoised = reduce_noise(image, estimate_noise_std(image, phantoms.find_seeds(truth)["white"]))
    csf_intensity, grey_intensity, _ = phantoms.INTENSITIES
    fractions = compute_partial_volumes(denoised.data, csf_intensity, torch.tensor(grey_intensity))
    return measure_fractions(image.with_data(fractions))


@settings(max_examples=8)
@given(st.floats(1.5, 4), st.floats(0, 0.07), st.sampled_from([(1, 1, 1), (1.25, 1, 1), (0.8, 0.8, 0.8)]))
def test_the_cortex_of_a_ball_has_its_true_thickness(thickness_mm, noise_std, spacing_mm):
    measured_mm = measure_phantom(phantoms.measure_ball_distance, thickness_mm, noise_std, spacing_mm)
    assert measured_mm == pytest.approx(thickness_mm, abs=0.2)


@pytest.mark.parametrize("thickness_mm", [1.5, 2.5, 4])
@pytest.mark.parametrize("sulcus_mm", [0, 0.5, 3])
def test_the_banks_of_a_sulcus_are_measured_apart_even_if_they_touch(thickness_mm, sulcus_mm):
    folds = phantoms.build_fold_distance(2 * thickness_mm + sulcus_mm)
    assert measure_phantom(folds, thickness_mm) == pytest.approx(thickness_mm, abs=0.2)


def test_dura_beyond_a_layer_of_csf_is_not_cortex():
    fractions = phantoms.build_fractions(phantoms.measure_ball_distance, 2.5)
    dura = phantoms.build_fractions(lambda points: phantoms.measure_ball_distance(points) - 4, 2).data[1]
    fractions.data[0] -= dura
    fractions.data[1] += dura
    assert measure_fractions(fractions) == pytest.approx(2.5, abs=0.1)


def test_grey_matter_without_an_outer_boundary_has_no_thickness():
    assert np.isnan(measure_fractions(phantoms.build_fractions(lambda points: points[0] + 15, 100)))
