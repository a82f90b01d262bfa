"""Measure how many calibration controls a new site needs, by holding out each ABIDE site in turn.

Usage: python benchmarks/new_site.py TABLES_DIR

The sites are those with 25 controls or more. Ten of their controls and all their cases are always the test
set, and some of the other controls calibrate. Scores are pooled over the sites, in each of 20 draws. The
cases are those with autism; or, for a stronger signal, copies of the controls with a planted effect.
"""

import copy
import dataclasses
import sys
from pathlib import Path

import cohorts
import numpy as np
import pandas as pd

from bids_cad.audit.auc import compute_ordinary_auc
from bids_cad.config import AnalysisConfig
from bids_cad.evaluation.dataset import Dataset
from bids_cad.inference.bundle import ModelBundle

CALIBRATION_COUNTS = (0, 1, 2, 5, 10, 15)
TEST_CONTROL_COUNT = 10
DRAW_COUNT = 20


def score_held_out_sites(dataset: Dataset, labels: np.ndarray, participant_ids: np.ndarray) -> pd.DataFrame:
    """Return the test rows' scores for each site, draw and number of calibration controls.

    Rows with equal `participant_ids` are copies, which are never used for both calibration and testing.
    """
    sites = dataset.confounds["site"].to_numpy()
    rows = []
    for site in np.unique(sites):
        controls, cases = (np.flatnonzero((sites == site) & (labels == label)) for label in (False, True))
        if len(controls) < TEST_CONTROL_COUNT + max(CALIBRATION_COUNTS):
            continue
        bundle = ModelBundle.fit(
            dataclasses.replace(dataset, y=labels)[sites != site],
            AnalysisConfig(models=("svm",)).training_options,
        )
        for draw in range(DRAW_COUNT):
            test_controls, calibration_controls = np.split(
                np.random.default_rng(draw).permutation(controls), [TEST_CONTROL_COUNT]
            )
            test_rows = np.r_[
                test_controls,
                cases[
                    ~np.isin(
                        participant_ids[cases],
                        participant_ids[calibration_controls[: max(CALIBRATION_COUNTS)]],
                    )
                ],
            ]
            for count in CALIBRATION_COUNTS:
                model = copy.deepcopy(bundle)
                model.calibrate(dataset[calibration_controls[:count]])
                rows.append(
                    pd.DataFrame(model.score(dataset[test_rows])).assign(
                        site=site, draw=draw, count=count, label=labels[test_rows]
                    )
                )
    return pd.concat(rows)


def summarize_scores(rows: pd.DataFrame) -> pd.Series:
    """Return the pooled AUC and balanced accuracy of `rows`, and the SD of the sites' specificities."""
    is_correct = (rows["svm"] > 0.5) == rows["label"]
    specificity = is_correct[~rows["label"].to_numpy()].groupby(
        rows["site"][~rows["label"].to_numpy()].to_numpy()
    )
    return pd.Series(
        {
            "auc": compute_ordinary_auc(rows["label"].to_numpy(), rows["svm"].to_numpy()).value,
            "bac": is_correct.groupby(rows["label"].to_numpy()).mean().mean(),
            "specificity_sd": specificity.mean().std(),
            "sites": rows["site"].nunique(),
        }
    )


def main(tables_directory: Path) -> None:
    features, confounds = cohorts.load_abide(tables_directory, with_cases=True)
    labels = confounds.pop("is_case").to_numpy()
    tasks = {
        "autism": score_held_out_sites(
            Dataset.from_array(features.to_numpy(float), confounds), labels, np.arange(len(labels))
        )
    }
    # Each control appears twice: unchanged, and as a case with the planted effect.
    control_rows = np.tile(np.flatnonzero(~labels), 2)
    planted = np.repeat([False, True], (~labels).sum())
    x = cohorts.plant_effect(features.iloc[control_rows], planted, np.random.default_rng(0))
    tasks["planted"] = score_held_out_sites(
        Dataset.from_array(x, confounds.iloc[control_rows]), planted, control_rows
    )
    for name, rows in tasks.items():
        draws = rows.groupby(["count", "draw"]).apply(summarize_scores)
        print(name, draws.groupby("count").agg(["mean", "sem"]).round(3).to_string(), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
