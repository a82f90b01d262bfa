"""The record and the log of the group level."""

import dataclasses
import json
import logging
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from factories import write_bids_dataset, write_derivatives

from bids_cad.cohort.selection import select_scans
from bids_cad.config import AnalysisConfig, CohortConfig, Settings, TableInputs
from bids_cad.workflows import group
from bids_cad.workflows.analysis_record import (
    build_fingerprint,
    encode_cohort_details,
    encode_requested_config,
)

PARTICIPANT_COUNT = 40


def write_processed_dataset(directory):
    """Write scans and derivatives with an unlisted confound, `zq`, and a placeholder among the family IDs."""
    rng = np.random.default_rng(0)
    names = [f"sub-{index:02}" for index in range(PARTICIPANT_COUNT)]
    is_case = np.arange(PARTICIPANT_COUNT) % 2 == 1
    confound = rng.normal(1.5 * is_case)
    participants = pd.DataFrame(
        {
            "participant_id": names,
            "group": np.where(is_case, "AD", "HC"),
            "family_id": [
                "unrelated",
                "unrelated",
                *(f"F{index // 2}" for index in range(2, PARTICIPANT_COUNT)),
            ],
            "zq": confound,
        }
    )
    write_bids_dataset(directory / "bids", names, participants.to_csv(sep="\t", index=False))
    for name, value in zip(names, confound, strict=True):
        volumes = {f"region{index}": rng.normal(100 + 5 * value) for index in range(4)}
        write_derivatives(directory / "bids", directory / "out", name, volumes)


def test_requested_config_has_the_stored_keys(tmp_path):
    columns = CohortConfig(
        "dx",
        ("HC",),
        ("AD",),
        ("centre",),
        ("age",),
        ("apoe",),
        "age > 50",
        ("sex",),
        "first-case",
        "kin",
        ("lh*",),
        ("rh*",),
    )
    tables = TableInputs(phenotype=tmp_path, visit_column="date", max_gap_days=90)
    analysis_config = AnalysisConfig(
        harmonization="combat",
        models=("svm",),
        t_threshold=2.5,
        random_seed=7,
        features="files",
        weighting="classes",
        study_thresholds=(1, 2),
        study_permutations=3,
        study_voxel_size=4,
        is_scoring=True,
        calibration_controls=20,
    )
    settings = Settings(tmp_path, tmp_path / "out", tables=tables, analysis_config=analysis_config)
    assert encode_requested_config(settings, columns) == {
        "target": "dx",
        "task": "binary",
        "class_order": None,
        "control": ["HC"],
        "case": ["AD"],
        "site": ["centre"],
        "confounds": ["age"],
        "categorical": ["apoe"],
        "where": "age > 50",
        "match": ["sex"],
        "session_policy": "first-case",
        "family": "kin",
        "feature_columns": ["lh*"],
        "ignore_columns": ["rh*"],
        "clinical": [],
        "visit_column": "date",
        "max_gap_days": 90,
        "harmonization": "combat",
        "models": ["svm"],
        "t_threshold": 2.5,
        "random_seed": 7,
        "features": "files",
        "weighting": "classes",
        "held_out_cnn": False,
        "repeats": None,
        "image_repeats": 1,
        "study": None,
        "study_thresholds": [1, 2],
        "study_permutations": 3,
        "study_voxel_size": 4,
        "is_external": False,
        "is_scoring": True,
        "calibration_controls": 20,
    }


def test_every_option_of_an_analysis_is_stored(tmp_path):
    """An option without a key could change while the analysis still counted as finished."""
    stored = encode_requested_config(Settings(tmp_path, tmp_path / "out"), CohortConfig())
    option_count = len(dataclasses.fields(CohortConfig)) + len(dataclasses.fields(AnalysisConfig))
    assert len(stored.keys() - {"visit_column", "max_gap_days"}) == option_count


def test_record_has_the_stored_keys_and_round_trips_through_json(tmp_path):
    write_processed_dataset(tmp_path)
    inputs = group.read_cohort_inputs(Settings(tmp_path / "bids", tmp_path / "out"))
    cohort = group.build_expected_cohort(select_scans(inputs))
    requested_config = encode_requested_config(inputs.settings, inputs.variables.columns)
    record = build_fingerprint(requested_config, cohort, inputs.settings) | encode_cohort_details(cohort)
    assert list(record) == [
        "asked",
        "inputs",
        "algorithm",
        "confounds",
        "categories",
        "task",
        "class_names",
        "simulated",
        "origins",
        "version",
    ]
    reused = {"t1w": 0, "mask": 0, "GM": 0}
    assert record["origins"] == {"scans": 40, "engines": ["torch"], "reused": reused, "algorithm": 3}
    assert json.loads(json.dumps(record)) == record


@pytest.mark.slow
def test_cost_estimate_repeats_no_log_message(tmp_path, monkeypatch, caplog):
    write_processed_dataset(tmp_path)
    settings = Settings(
        tmp_path / "bids", tmp_path / "out", analysis_config=AnalysisConfig(study="t-masking")
    )

    def interrupt_analysis(*arguments):
        raise InterruptedError

    # The derivatives hold no images, and the study would take hours.
    monkeypatch.setattr(group, "_run_analysis", interrupt_analysis)
    with caplog.at_level(logging.INFO, "bids_cad"), pytest.raises(InterruptedError):
        group.run_group_level(settings)
    for expected in ("Estimated cost", "zq is a confound", "means no family"):
        assert caplog.text.count(expected) == 1
    assert set(Counter(caplog.messages).values()) == {1}
