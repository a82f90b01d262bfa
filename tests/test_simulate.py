"""The simulator: each effect has the requested size, and no other effect is present."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch

from bids_cad.anatomy import template
from bids_cad.anatomy.transform import compute_min_jacobian
from bids_cad.simulate.atrophy import Atrophy, integrate_deformed
from bids_cad.simulate.config import SimulationConfig
from bids_cad.simulate.heads import TEMPLATE_VOLUME_SCALE, _load_template_head, simulate_scan
from bids_cad.simulate.main import main
from bids_cad.simulate.participants import Participant, draw_participants

PARTICIPANT = Participant(0, "sub-001", age=70, sex="M", site=0, severity=0, years_to_add=20, source=None)
CONFIG = SimulationConfig(voxel_size=3)
SCANNER_EFFECTS = {"site_contrast": 0.3, "site_bias": 0.1, "site_noise": 0.5}
NO_EFFECTS = dict.fromkeys(
    [*SCANNER_EFFECTS, "age_atrophy", "disease_atrophy", "disease_ventricles", "sex_head_size"], 0
)
CONTRASTING_PARTICIPANT = dataclasses.replace(PARTICIPANT, sex="F", site=2, severity=1, years_to_add=0)


@pytest.mark.parametrize(("prevalence_gap", "age_gap"), [(0, 0), (0.6, 12)])
def test_sites_have_the_requested_prevalence_and_age_differences(prevalence_gap, age_gap):
    participants = pd.DataFrame(
        draw_participants(SimulationConfig(300, site_prevalence=prevalence_gap, site_age=age_gap))
    )
    sites = (
        participants.assign(is_patient=participants["severity"] > 0)
        .groupby("site")[["is_patient", "age"]]
        .mean()
    )
    assert sites["is_patient"].tolist() == pytest.approx(0.5 + prevalence_gap * np.array([-0.5, 0, 0.5]))
    assert sites["age"][2] - sites["age"][0] == pytest.approx(age_gap, abs=0.5)


@pytest.mark.slow
def test_disease_has_the_requested_size_and_preserves_intracranial_volume():
    control, patient = (
        simulate_scan(dataclasses.replace(PARTICIPANT, severity=s), CONFIG)[1] for s in (0, 1)
    )
    ratios = [
        patient[f"{structure}_mm3"] / control[f"{structure}_mm3"]
        for structure in ("medial_temporal", "ventricles", "cortex")
    ]
    assert ratios == pytest.approx([0.85, 1.3, 1], rel=0.02)
    assert patient["intracranial_mm3"] == pytest.approx(control["intracranial_mm3"], rel=1e-3)


def test_patients_are_divided_evenly_among_the_subtypes_and_nothing_else_changes():
    plain, mixed = (
        pd.DataFrame(draw_participants(SimulationConfig(120, subtypes=count))) for count in (1, 3)
    )
    pd.testing.assert_frame_equal(plain.drop(columns="subtype"), mixed.drop(columns="subtype"))
    assert set(plain["subtype"]) == {"medial-temporal"}
    counts = mixed.query("severity > 0")["subtype"].value_counts().to_dict()
    assert counts == {"medial-temporal": 20, "cortical": 20, "left": 10, "right": 10}


@pytest.mark.slow
@pytest.mark.parametrize("subtype", ["cortical", "left"])
def test_a_subtype_shrinks_its_own_regions_alone(subtype, monkeypatch):
    monkeypatch.setattr(
        Atrophy,
        "compute_volumes_mm3",
        lambda self, field: integrate_deformed(self.structures | self.resized, field),
    )
    baselines = _load_template_head(subtype).atrophy.resized
    config = dataclasses.replace(CONFIG, anatomy=0, age_atrophy=0, sex_head_size=0)
    truth = simulate_scan(dataclasses.replace(PARTICIPANT, severity=1, subtype=subtype), config)[1]
    ratios = {
        name: truth[f"{name}_mm3"]
        / (TEMPLATE_VOLUME_SCALE * values.grid.voxel_mm3 * float(values.data.sum()))
        for name, values in baselines.items()
    }
    assert ratios == pytest.approx(
        {"medial_temporal": 1, "cortex": 1, "ventricles": 1.3, "focus": 0.85}, abs=0.005
    )
    points = baselines["focus"].grid.build_points("cpu")
    centre_x_mm = float((points[0] * baselines["focus"].data).sum() / baselines["focus"].data.sum())
    assert (centre_x_mm < -20) == (subtype == "left")


@pytest.mark.slow
def test_the_largest_effects_neither_fold_nor_move_the_skull():
    field = _load_template_head().atrophy.solve_field(np.log([0.2, 0.85, 9]))
    assert compute_min_jacobian(field.with_data(field.grid.build_points("cpu") + field.data)).min() > 0
    outside = template.load_mask().smooth(2).resample(field.grid).data < 0.05
    assert field.data[:, outside].abs().max() < 0.01


@pytest.mark.slow
def test_with_no_effects_age_sex_site_and_diagnosis_change_nothing():
    config = dataclasses.replace(CONFIG, **NO_EFFECTS)
    assert torch.equal(
        simulate_scan(PARTICIPANT, config)[0].data, simulate_scan(CONTRASTING_PARTICIPANT, config)[0].data
    )


@pytest.mark.slow
@pytest.mark.parametrize("effect", NO_EFFECTS)
def test_each_effect_alone_changes_the_image(effect):
    config = dataclasses.replace(CONFIG, **NO_EFFECTS | {effect: getattr(CONFIG, effect)})
    assert (
        simulate_scan(PARTICIPANT, config)[0].data - simulate_scan(CONTRASTING_PARTICIPANT, config)[0].data
    ).abs().max() > 0.02


@pytest.mark.slow
def test_lesions_darken_their_true_volume_of_white_matter_in_patients_only():
    config = dataclasses.replace(CONFIG, **NO_EFFECTS, noise=0, voxel_size=2)
    with_lesions = dataclasses.replace(config, disease_lesions=20)
    patient = dataclasses.replace(PARTICIPANT, severity=1)
    assert simulate_scan(PARTICIPANT, with_lesions)[1]["lesions_mm3"] == 0
    clean = simulate_scan(patient, config)[0]
    scan, truth = simulate_scan(patient, with_lesions)
    darkening = 1 - scan.data / clean.data.clamp(min=1e-3)
    is_affected = (darkening > 0.01) & (clean.data > 0.1)
    lesion_contrast = 1 - _load_template_head().build_lesion_model().intensity
    measured_mm3 = float(darkening[is_affected].sum()) * scan.grid.voxel_mm3 / lesion_contrast
    assert truth["lesions_mm3"] > 3000
    assert measured_mm3 == pytest.approx(truth["lesions_mm3"], rel=0.1)
    assert clean.data[is_affected & (darkening > lesion_contrast / 2)].median() > 0.9


@pytest.mark.slow
def test_motion_changes_the_images_of_patients_only_and_not_their_anatomy():
    with_motion = dataclasses.replace(CONFIG, disease_motion=2)
    assert torch.equal(
        simulate_scan(PARTICIPANT, CONFIG)[0].data, simulate_scan(PARTICIPANT, with_motion)[0].data
    )
    patient = dataclasses.replace(PARTICIPANT, severity=1)
    (still, still_truth), (moving, truth) = (
        simulate_scan(patient, config) for config in (CONFIG, with_motion)
    )
    assert truth["motion_mm"] > 0
    assert truth | {"motion_mm": 0} == still_truth
    assert (moving.data - still.data).abs().max() > 0.05
    # Motion changes only the phases in k-space, which keeps the energy.
    assert float(moving.data.square().sum()) == pytest.approx(float(still.data.square().sum()), rel=0.01)


def test_non_empty_directory_is_rejected_and_unchanged(tmp_path, capsys):
    (tmp_path / "thesis.txt").write_text("years of work")
    assert main([str(tmp_path)]) == 64
    assert "empty directory" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


@pytest.mark.slow
def test_real_heads_are_used_once_each_with_their_own_age(real_data, tmp_path):
    source_participants = pd.read_csv(real_data / "ixi/participants.tsv", sep="\t", index_col=0)
    assert main([str(tmp_path), "--from", str(real_data / "ixi"), "--participants", "101"]) == 64
    assert main([str(tmp_path), "--from", str(real_data / "ixi"), "--participants", "2", "--sites", "1"]) == 0
    truth = pd.read_csv(tmp_path / "derivatives/truth/truth.tsv", sep="\t")
    sources = truth["source"].str.removesuffix("_T1w.nii.gz")
    assert sources.is_unique
    assert (
        pd.read_csv(tmp_path / "participants.tsv", sep="\t")["age"].tolist()
        == source_participants["age"][sources].tolist()
    )
    assert sorted(truth["medial_temporal_loss"] > 0) == [False, True]
