"""The measurements of a head, against the ground truth of the simulator."""

import dataclasses

import nibabel as nib
import numpy as np
import pytest
from factories import measure_head

from bids_cad.anatomy import template
from bids_cad.imaging.nifti import to_volume
from bids_cad.simulate.config import SimulationConfig
from bids_cad.simulate.heads import simulate_scan
from bids_cad.simulate.participants import Participant

pytestmark = pytest.mark.slow

HEALTHY = Participant(0, "sub-001", age=60, sex="F", site=0, severity=0, years_to_add=0, source=None)
SIMULATION_CONFIG = SimulationConfig(
    sites=1, disease_atrophy=0.4, disease_ventricles=1, age_atrophy=0.04, voxel_size=1.5
)


def measure_simulated_scan(participant):
    head, truth = simulate_scan(participant, SIMULATION_CONFIG)
    return measure_head(head), truth


@pytest.fixture(scope="module")
def healthy():
    return measure_simulated_scan(HEALTHY)


@pytest.fixture(scope="module")
def patient():
    return measure_simulated_scan(dataclasses.replace(HEALTHY, severity=1.3, years_to_add=35))


def test_volumes_are_near_the_ground_truth(healthy):
    scan, truth = healthy
    assert len(scan.volumes) == 117
    assert scan.volumes["eTIV"] == pytest.approx(truth["intracranial_mm3"], rel=0.03)
    assert scan.volumes.filter(like="Hippocampus").sum() == pytest.approx(truth["hippocampus_mm3"], rel=0.15)
    assert not scan.reasons


def test_severe_atrophy_shows_in_the_volumes_but_not_in_head_size_or_quality(healthy, patient):
    def compute_volume_ratio(pattern):
        return patient[0].volumes.filter(regex=pattern).sum() / healthy[0].volumes.filter(regex=pattern).sum()

    true_loss = 1 - patient[1]["hippocampus_mm3"] / healthy[1]["hippocampus_mm3"]
    assert 0.6 < (1 - compute_volume_ratio("Hippocampus")) / true_loss < 1.2
    assert patient[1]["ventricles_mm3"] > 70_000
    assert patient[0].volumes["Total-Ventricles"] == pytest.approx(patient[1]["ventricles_mm3"], rel=0.2)
    assert compute_volume_ratio("Total-Gray-Matter") < 0.98
    assert compute_volume_ratio("eTIV") == pytest.approx(1, abs=0.01)
    assert not patient[0].reasons


def test_modulated_grey_matter_sums_to_the_native_volume(healthy):
    scan = healthy[0]
    modulated = scan.normalized.compute_modulated_grey_matter()
    native = scan.segmentation.fractions
    native_mm3 = float(native.data[1].sum()) * native.grid.voxel_mm3
    assert float(modulated.data.sum()) * modulated.grid.voxel_mm3 == pytest.approx(native_mm3, rel=0.01)


def test_left_regions_lie_on_the_left(healthy):
    atlas = healthy[0].atlas
    regions = template.load_regions()
    x_mm = atlas.grid.build_points("cpu")[0]
    for name, sign in (("Left-Hippocampus", -1), ("Right-Hippocampus", 1)):
        assert sign * x_mm[atlas.data == regions.index[regions["name"] == name][0]].mean() > 15


def test_an_overstated_voxel_size_exceeds_the_upper_limit_of_brain_volume(head):
    """A header with voxels 25% too long on each axis nearly doubles every volume."""
    affine = np.diag([1.25, 1.25, 1.25, 1]) @ head.affine
    scan = measure_head(to_volume(nib.Nifti1Image(head.get_fdata(dtype=np.float32), affine)))
    (reason,) = scan.reasons
    assert "brain_ml" in reason
    assert reason.endswith("over 2000).")


def test_thickness_covers_the_cortex_and_falls_with_atrophy(healthy, patient):
    thickness = healthy[0].thickness
    assert list(thickness.index) == list(template.load_regions().query("kind == 'cortex'")["name"])
    assert thickness.between(1.5, 6).all()
    assert (patient[0].thickness / thickness).filter(like="Entorhinal").max() < 0.99


def test_atrophy_is_not_mistaken_for_lesions(healthy, patient):
    assert healthy[0].volumes["WM-Hypointensities"] < 2000
    assert patient[0].volumes["WM-Hypointensities"] < 5000
