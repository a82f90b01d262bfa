"""Noise, sharpness and motion: each follows its own artefact, and reaches the verdict."""

import math

import numpy as np
import pytest
import torch
from factories import get_scan_path, write_processed_study
from hypothesis import given, settings
from hypothesis import strategies as st

from bids_cad.anatomy import template
from bids_cad.anatomy.acquisition import measure_acquisition
from bids_cad.anatomy.region_masks import build_regions
from bids_cad.derivatives.scan import ScanFiles
from bids_cad.derivatives.writing import read_json, read_tsv
from bids_cad.imaging.volume import Grid, Volume
from bids_cad.simulate.motion import add_motion

GROUP_OPTIONS = ["group", "--models", "svm", "--site", "--confounds", "--nprocs", 1]


@pytest.fixture(scope="module")
def phantom():
    """Return an ellipsoid of intensity 1 in the position of the template's head, with 2 mm voxels."""
    affine = np.diag([2.0, 2, 2, 1])
    affine[:3, 3] = -120, -156, -80
    points = Grid((120, 136, 108), affine).build_points("cpu")
    centre, axes = (torch.tensor(mm).view(3, 1, 1, 1) for mm in ([0, -20, 5], [90, 106, 96]))
    radius = ((points - centre) / axes).square().sum(0).sqrt()
    return Volume(((1 - radius) * 48 + 0.5).clamp(0, 1), affine)


def measure_with_noise(head, noise_sd=0.02):
    real, imaginary = noise_sd * torch.randn(2, *head.grid.shape, generator=torch.Generator().manual_seed(0))
    regions = build_regions("cpu")
    white_points = regions.grid.build_points("cpu")[:, regions.white]
    return measure_acquisition(
        head.with_data(torch.hypot(head.data + real, imaginary)), white_points, np.eye(4)
    )


@settings(max_examples=5)
@given(noise_sd=st.floats(0.005, 0.07))
def test_noise_is_recovered_and_is_not_taken_for_motion(phantom, noise_sd):
    measures = measure_with_noise(phantom, noise_sd)
    assert measures["noise"] == pytest.approx(noise_sd, rel=0.06)
    assert measures["motion"] < 0.4 * noise_sd


def test_blur_lowers_sharpness_to_that_of_a_gaussian_edge(phantom):
    sharp, blurred = (measure_with_noise(head, 0.002) for head in (phantom, phantom.smooth(2)))
    # The phantom's edge and the interpolation add 1 mm2 of variance. The window holds 87% of the edge.
    assert blurred["sharpness"] == pytest.approx(1 / math.sqrt(2 * math.pi * 5) / 0.87, rel=0.1)
    assert sharp["sharpness"] > 1.5 * blurred["sharpness"]


def test_motion_rises_with_the_simulated_displacement(phantom):
    levels = [
        measure_with_noise(add_motion(phantom, motion_mm, np.random.default_rng(0)))["motion"]
        for motion_mm in (0, 0.5, 1.5)
    ]
    assert 2 * levels[0] < levels[1] < levels[2] / 1.3


def test_a_stripped_scan_has_noise_only():
    brain = template.load_brain().coarsen(2)
    regions = build_regions("cpu")
    measures = measure_acquisition(brain, regions.grid.build_points("cpu")[:, regions.white], np.eye(4))
    assert measures["noise"] < 0.005
    assert np.isnan([measures["sharpness"], measures["motion"]]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case_motion", "options", "is_signal"),
    [(0, [], True), (0.02, [], False), (0.02, ["--ignore-columns", "measured_*"], True)],
)
def test_a_difference_that_comes_with_motion_is_no_signal(tmp_path, run, case_motion, options, is_signal):
    is_case = np.arange(60) % 2 == 0
    write_processed_study(tmp_path, ["a"] * 60, is_case)
    rng = np.random.default_rng(0)
    for index, case in enumerate(is_case):
        measures = dict(
            zip(["noise", "sharpness", "motion"], rng.normal([0.02, 0.4, 0.01], 0.002), strict=True)
        )
        measures["motion"] += case_motion * case
        ScanFiles(tmp_path / "out", get_scan_path(f"sub-{index:02}")).write_qc([], measures)
    exit_code, output = run(*GROUP_OPTIONS, *options)
    assert exit_code == 0, output
    verdict = read_json(tmp_path / "out/group/main/verdict.json")["models"]["selected"]
    assert (verdict["verdict"] == "signal") == is_signal, verdict
    roles = read_tsv(tmp_path / "out/group/main/columns.tsv").set_index("column")["role"]
    assert (roles.get("measured_motion") == "confound") == (not is_signal)
    assert ("measured_motion" in verdict["reason"]) == (not is_signal)
