"""Realistic cohorts, written to files: with relatives, rescans, blank cells or unlisted column names.

All start from healthy participants. None has a disease, except the two kinds with a planted effect.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cohorts
import numpy as np
import pandas as pd

from bids_cad.cohort.columns.vocabulary import Kind, classify_name
from bids_cad.design_matrix import DesignMatrix

ROW_COUNT = 300
# With this effect the verdict is `signal` about half of the time, so that a loss of power shows.
WEAK_EFFECT_SD = 0.1


@dataclass
class Study:
    """`participants` has `site`, `age`, `sex` and `eTIV`, unless a kind has renamed or moved one."""

    features: pd.DataFrame
    participants: pd.DataFrame
    labels: np.ndarray

    def write(self, directory: Path, rng: np.random.Generator) -> None:
        """Write participants.tsv and features.csv to `directory`, with IDs in a random order."""
        ids = pd.Index(
            [f"sub-{number:04}" for number in rng.permutation(len(self.labels))], name="participant_id"
        )
        participants = self.participants.assign(group=np.where(self.labels, "patient", "control"))
        participants.set_axis(ids).sort_index().to_csv(directory / "participants.tsv", sep="\t", na_rep="n/a")
        self.features.set_axis(ids).sort_index().to_csv(directory / "features.csv", float_format="%.7g")


def draw_name(rng: np.random.Generator) -> str:
    """Return a column name that the vocabulary does not recognize."""
    while True:
        name = "".join(rng.choice(list("bcdfghjklmnpqrstvwxz"), 7))
        if classify_name(name) is Kind.UNKNOWN:
            return name


def draw_study(source: cohorts.Cohort, rng: np.random.Generator, row_count: int = ROW_COUNT) -> Study:
    """Return `row_count` participants of `source`, with labels that depend on nothing."""
    features, confounds = cohorts.draw_participants(source, rng, row_count)
    return Study(
        features.copy(), confounds.rename(columns={"head_size": "eTIV"}), rng.random(row_count) < 0.5
    )


def _add_copies(
    source: cohorts.Cohort, rng: np.random.Generator, unique_count: int, copy_count: int, correlation: float
) -> Study:
    """Return a study of `unique_count` participants, followed by copies of the first `copy_count`.

    A copy has the label and confounds of its original, and residuals with `correlation` to the original's.
    The remainder is another participant's residuals, so that the features keep their covariance.
    """
    study = draw_study(source, rng, unique_count + copy_count)
    design = DesignMatrix(study.participants)
    terms = np.hstack(
        [design.build_site_indicators(study.participants), design.build_spline_matrix(study.participants)]
    )
    values = study.features.to_numpy(float, copy=True)
    fitted = terms @ np.linalg.lstsq(terms, values)[0]
    residuals = values - fitted
    shared = fitted[:copy_count] + correlation * residuals[:copy_count]
    copies = shared + np.sqrt(1 - correlation**2) * residuals[unique_count:]
    # A volume that is absent in most participants stays absent.
    is_sparse = (values == 0).mean(0) > 0.05
    values[unique_count:] = np.where(is_sparse, values[:copy_count], copies)
    originals = np.r_[:unique_count, :copy_count]
    participants = study.participants.iloc[originals].reset_index(drop=True)
    return Study(pd.DataFrame(values, columns=study.features.columns), participants, study.labels[originals])


def draw_pairs(
    source: cohorts.Cohort, rng: np.random.Generator, pair_count: int, correlation: float
) -> Study:
    """Return pairs of relatives, with their family in a column of an unlisted name."""
    study = _add_copies(source, rng, pair_count, pair_count, correlation)
    study.participants[draw_name(rng)] = np.tile(1000 + rng.permutation(pair_count), 2)
    return study


def draw_unlisted_confound(source: cohorts.Cohort, rng: np.random.Generator, sham: str, column: str) -> Study:
    """Return labels that follow `column`, which has an unlisted name and is in either of the two tables."""
    study = draw_study(source, rng)
    confounds = study.participants.rename(columns={"eTIV": "head_size"})
    study.labels = cohorts.draw_labels(cohorts.draw_sham_risk(confounds, sham, rng), rng)
    values = study.participants.pop(column)
    if column == "site" and rng.random() < 0.5:
        values = pd.Series(pd.factorize(values)[0] + 1)
    table = study.features if rng.random() < 0.5 else study.participants
    table[draw_name(rng)] = values
    return study


def draw_blank_cells(source: cohorts.Cohort, rng: np.random.Generator) -> Study:
    """Return 12 columns that are blank in 5% of controls and 35% of cases, together or cell by cell."""
    study = draw_study(source, rng)
    columns = rng.choice(study.features.columns, 12, replace=False)
    uniform_draws = rng.random((ROW_COUNT, rng.choice([1, len(columns)])))
    is_blank = uniform_draws < np.where(study.labels, 0.35, 0.05)[:, None]
    study.features[columns] = np.where(is_blank, np.nan, study.features[columns])
    return study


def draw_euler_number(source: cohorts.Cohort, rng: np.random.Generator) -> Study:
    """Return labels that follow the column `euler` of `source`, which joins the features."""
    study = draw_study(source, rng)
    euler = study.participants.pop("euler")
    study.labels = cohorts.draw_labels(-1.25 * cohorts.compute_normal_scores(euler), rng)
    study.features[draw_name(rng)] = euler
    return study


def _draw_mmse(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return (
        np.where(labels, rng.normal(25, 3, len(labels)), rng.normal(29, 1, len(labels))).clip(0, 30).round()
    )


def draw_score_among_features(source: cohorts.Cohort, rng: np.random.Generator) -> Study:
    """Return a cognitive score among the features."""
    study = draw_study(source, rng)
    study.features[draw_name(rng)] = _draw_mmse(study.labels, rng)
    return study


def draw_record_number(source: cohorts.Cohort, rng: np.random.Generator) -> Study:
    """Return a record number among the features. The cases were mostly enrolled later."""
    study = draw_study(source, rng)
    enrolment_order = pd.Series(rng.normal(1.5 * study.labels)).rank().to_numpy(int) - 1
    study.features[draw_name(rng)] = (4000 + np.cumsum(rng.integers(1, 20, ROW_COUNT)))[enrolment_order]
    return study


def draw_planted_effect(
    source: cohorts.Cohort, rng: np.random.Generator, has_clinical_columns: bool
) -> Study:
    """Return a weak disease. The participants drawn do not depend on `has_clinical_columns`."""
    study = draw_study(source, rng)
    study.features[:] = cohorts.plant_effect(study.features, study.labels, rng, WEAK_EFFECT_SD)
    clinical_columns = {
        draw_name(rng): _draw_mmse(study.labels, rng),
        draw_name(rng): np.where(study.labels & (rng.random(ROW_COUNT) < 0.6), "donepezil", "untreated"),
        draw_name(rng): rng.normal(15 - 1.5 * study.labels, 3).round(),
    }
    if has_clinical_columns:
        study.participants = study.participants.assign(**clinical_columns)
    return study


EULER = "Euler number"
PLANTED = ("planted, weak", "planted, weak, with clinical columns")
KINDS: dict[str, Callable[[cohorts.Cohort, np.random.Generator], Study]] = {
    "twins": partial(draw_pairs, pair_count=100, correlation=0.8),
    "siblings": partial(draw_pairs, pair_count=150, correlation=0.4),
    "rescans": partial(_add_copies, unique_count=255, copy_count=45, correlation=0.95),
    "unlisted site": partial(draw_unlisted_confound, sham="site", column="site"),
    "unlisted age": partial(draw_unlisted_confound, sham="age", column="age"),
    "unlisted head size": partial(draw_unlisted_confound, sham="head size", column="eTIV"),
    "blank cells": draw_blank_cells,
    EULER: draw_euler_number,
    "score among features": draw_score_among_features,
    "record number": draw_record_number,
    PLANTED[0]: partial(draw_planted_effect, has_clinical_columns=False),
    PLANTED[1]: partial(draw_planted_effect, has_clinical_columns=True),
}
