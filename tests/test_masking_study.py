"""The components of --study t-masking. test_end_to_end runs the complete study."""

import math
from pathlib import PurePath

import numpy as np
import pandas as pd
import pytest
import torch
from factories import write_bids_dataset
from hypothesis import given
from hypothesis import strategies as st

from bids_cad.anatomy import template
from bids_cad.anatomy.itk import write_transform
from bids_cad.anatomy.transform import Transform
from bids_cad.classifiers import published
from bids_cad.config import AnalysisConfig
from bids_cad.derivatives.images import write_image
from bids_cad.derivatives.scan import ScanFiles
from bids_cad.derivatives.writing import write_json
from bids_cad.studies.masking import linear, networks, tables
from bids_cad.studies.masking.images import StudyImages
from bids_cad.studies.masking.split import Split
from bids_cad.studies.masking.study import MaskingStudy


@given(st.integers(5, 200), st.integers(5, 200), st.integers(0, 10**6))
def test_sets_are_balanced_and_disjoint(case_count, control_count, seed):
    labels = np.random.default_rng(seed).permutation(case_count + control_count) < case_count
    split = Split.draw(labels, seed, 1)
    size = 2 * min(case_count, control_count)
    sets = split.train, split.validation, split.test
    assert [labels[rows].mean() for rows in sets] == [0.5] * 3
    assert len(set(np.hstack(sets))) == sum(map(len, sets)) == size
    assert list(map(len, sets)) == pytest.approx([0.6 * size, 0.2 * size, 0.2 * size], abs=2)


def test_the_default_is_the_papers_protocol():
    study = MaskingStudy(None, AnalysisConfig(study="t-masking"), None)
    np.testing.assert_allclose(study.config.study_thresholds, np.linspace(0, 8, 21))
    drop_probabilities = [p for name, p in study.networks if name == networks.RANDOM]
    assert (len(drop_probabilities), drop_probabilities[0], drop_probabilities[-1]) == (21, 0.01, 0.99)
    split = Split.draw(np.arange(180) < 90, 0, 0)
    assert (len(split.train), len(split.validation), len(split.test)) == (108, 36, 36)
    assert StudyImages(None, 1, study.config.study_voxel_size).grid.shape == (182, 218, 182)


def test_masks_are_perturbed_as_in_the_paper():
    t = np.repeat([-4.0, -2.8, 4], 100_000)

    def compute_kept_fractions(configuration, setting):
        return networks.build_mask(configuration, setting, t, 0).reshape(3, -1).mean(1)

    assert compute_kept_fractions(networks.MASKED, 3).tolist() == [1, 0, 0]
    assert compute_kept_fractions(networks.MASKED, 0).tolist() == [1, 1, 1]
    assert compute_kept_fractions(networks.NOISY, 3) == pytest.approx([1, 0.159, 0], abs=0.005)
    assert compute_kept_fractions(networks.DROPPED, 3) == pytest.approx([0.95, 0, 0], abs=0.005)
    assert compute_kept_fractions(networks.RANDOM, 0.9) == pytest.approx([0.1] * 3, abs=0.005)


@pytest.mark.parametrize(("engine", "is_smoothed"), [("torch", True), ("fsl", False)])
def test_a_local_warp_of_the_torch_engine_is_left_in_the_image(tmp_path, engine, is_smoothed):
    """The scan is the template with a local displacement, which its stored transform undoes exactly."""
    head = template.load_head().coarsen(2)
    offsets = head.grid.build_points("cpu") - torch.tensor([25.0, -20, -15]).view(3, 1, 1, 1)
    transform = Transform(np.eye(4), head.with_data(-0.5 * offsets * (-offsets.square().sum(0) / 72).exp()))
    identity = Transform(np.eye(4), head.with_data(torch.zeros_like(offsets)))
    scans = [ScanFiles(tmp_path, PurePath(f"sub-{name}/anat/sub-{name}_T1w.nii.gz")) for name in "ab"]
    for files, to_template in zip(scans, (identity, transform), strict=True):
        write_image(to_template.compute_inverse().warp_volume(head, head.grid), files["t1w"])
        write_transform(to_template, files["to_template"])
        write_json({"status": "processed", "fingerprint": {"registration": engine}}, files.record)
    images = StudyImages(tmp_path, 2, 2)
    images.write(scans)
    np.testing.assert_allclose([images.normalized[:].mean(1), images.normalized[:].std(1) - 1], 0, atol=0.01)
    assert (np.abs(np.diff(images.smoothed[:], axis=0)).max() > 0.3) == is_smoothed


def write_synthetic_images(directory, split, perturb_test_set=False):
    images = StudyImages(directory, len(split.labels), 8)
    rng = np.random.default_rng(0)
    x = rng.normal(size=images.smoothed.shape)
    x[split.labels, :100] -= 1.5
    # As many voxels are brighter in cases, so a mean over a two-sided mask would cancel.
    x[split.labels, 100:200] += 1.5
    x[split.test] += 3 * perturb_test_set * rng.normal(size=x[split.test].shape)
    images.normalized[:] = images.smoothed[:] = x
    images.write_t_map(split.permutation, split.train, split.labels, "cpu")
    return images


def test_the_linear_models_find_a_planted_region(tmp_path):
    split = Split.draw(np.arange(100) < 50, 0, 0)
    images = write_synthetic_images(tmp_path, split)
    rows = pd.DataFrame(
        linear.train_perceptrons(images, split, (4,)) + linear.train_classical_models(images, split, (4,))
    )
    for name in (linear.PERCEPTRON, *tables.CLASSICAL):
        assert tables.select_trainings(rows, name, "validation")["test_accuracy"].item() >= 0.9, name
    assert 180 <= rows.set_index("configuration")["voxels"][linear.SVM_FDR] <= 230


@pytest.mark.slow
def test_training_is_independent_of_the_test_set(tmp_path, monkeypatch):
    monkeypatch.setattr(published, "MAX_EPOCHS", 3)
    split = Split.draw(np.arange(30) < 15, 0, 0)
    result_tables = []
    for perturb_test_set in (False, True):
        images = write_synthetic_images(tmp_path, split, perturb_test_set)
        rows = linear.train_perceptrons(images, split, (2,)) + linear.train_classical_models(
            images, split, (2,)
        )
        row, cam = networks.train_network(images, split, networks.MASKED, 2, "cpu")
        result_tables.append(pd.DataFrame([*rows, row | {"test_cam": cam.numpy().sum()}]))
    pd.testing.assert_frame_equal(*(table.filter(regex="^(?!test)") for table in result_tables))
    assert not result_tables[0].equals(result_tables[1])


def test_setting_is_selected_on_validation_or_at_the_test_peak():
    # (permutation, threshold): validation and test accuracy
    curve = {(0, 2): (0.9, 0.6), (0, 4): (0.7, 0.8), (1, 2): (0.6, 0.7), (1, 4): (0.8, 0.9)}
    rows = [
        (name, permutation, threshold, *scores)
        for name in (*tables.CONFIGURATIONS[2:], *tables.CLASSICAL[1:])
        for (permutation, threshold), scores in curve.items()
    ]
    rows += [(name, p, math.nan, 0.5, 0.6) for name in ("raw_MRI", "norm_MRI", "svm") for p in (0, 1)]
    table = pd.DataFrame(
        rows, columns=["configuration", "permutation", "setting", "validation_accuracy", "test_accuracy"]
    ).assign(validation_auc=0.5, test_auc=0.5)
    performance = (
        tables.build_performance_table(table).set_index(["configuration", "choice"]).loc["fs_CNN_MRI"]
    )
    assert performance["accuracy"].to_dict() == pytest.approx({"validation": 0.75, "test-peak": 0.85})
    assert performance["accuracy_classical"].to_dict() == {"validation": 0.6, "test-peak": 0.9}
    enhancement = tables.build_enhancement_table(table).query("reference == 'raw_MRI'")
    assert enhancement[["pe", "pe_sem"]].to_numpy().ravel() == pytest.approx([0.15, 0.15, 0.25, 0.05])


def test_dry_run_matches_on_age_and_sex_and_prints_the_cost(tmp_path, run):
    rows = [
        f"sub-{i:02}\t{'patient' if i < 6 else 'control'}\t{60 + i % 9}\t{'FM'[i % 2]}\n" for i in range(20)
    ]
    write_bids_dataset(
        tmp_path / "bids", [row[:6] for row in rows], "participant_id\tgroup\tage\tsex\n" + "".join(rows)
    )
    exit_code, output = run("group", "--study", "t-masking", "--dry-run")
    assert exit_code == 0
    assert "8 left out: No case is left to match on age, sex." in output
    assert "420 trainings" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--study-permutations 2", "needs --study t-masking"),
        ("--study t-masking --harmonization combat", "takes no --harmonization"),
        ("--study t-masking --study-voxel-size 0.5", "from 1 to 8"),
        ("--study t-masking --study-thresholds 2 nan", "--study-thresholds must be"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, run, options, message):
    (tmp_path / "bids").mkdir()
    exit_code, output = run("group", *options.split())
    assert exit_code == 64
    assert message in output
