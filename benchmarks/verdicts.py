"""Measure the default table analysis: its AUC on real diagnoses, its power and coverage, and its stability.

Usage: python benchmarks/verdicts.py TABLES_DIR RESULTS.tsv [--only EXPERIMENT...] [--draws N] [--repeats N]

Each draw is added to RESULTS.tsv when it finishes, so an interrupted run resumes.
"""

import argparse
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import cohorts
import numpy as np
import pandas as pd
from draws import build_cross_validation, run_missing_draws, score_outer_folds

from bids_cad.audit import deconfounded_auc
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.names import SELECTED
from bids_cad.evaluation.training import train_models

SEED_COUNT = 10
POWER_SIZE = 180
STABILITY_SIZE = 120
# The planted effect of each of the 15 datasets, in standard deviations.
STABILITY_EFFECTS = np.linspace(0.1, 0.8, 15)
DENSE_FEATURE_COUNT = 80
OASIS_MIN_AGE = 60
SCORE_COLUMNS = ["model", "auc_deconfounded", "auc_deconfounded_low", "auc_deconfounded_high", "verdict"]
SOURCES = ("FCON1000", "ABIDE controls")


@cache
def _load_source(tables_directory: Path, index: int) -> cohorts.Cohort:
    return (cohorts.load_fcon1000, cohorts.load_abide)[index](tables_directory)


def _plant_disease(
    tables_directory: Path, draw: int, effect_sd: float, feature_count: int, size: int
) -> tuple[Dataset, Dataset]:
    """Return `size` participants with a sham diagnosis and a planted effect, and the rest of their cohort."""
    rng = np.random.default_rng([draw, round(1000 * effect_sd), feature_count, size])
    features, confounds = _load_source(tables_directory, draw % len(SOURCES))
    sham = list(cohorts.SHAMS)[draw % len(cohorts.SHAMS)]
    labels = cohorts.draw_labels(cohorts.draw_sham_risk(confounds, sham, rng), rng)
    x = cohorts.plant_effect(features, labels, rng, effect_sd, feature_count)
    subsets = np.split(rng.permutation(len(x)), [size])
    study, others = (
        Dataset.from_array(x[rows], confounds.iloc[rows].reset_index(drop=True), y=labels[rows])
        for rows in subsets
    )
    return study, others


def _score_dataset(dataset: Dataset, seed: int, repeats: int | None) -> pd.DataFrame:
    return score_outer_folds(build_cross_validation(dataset, random_seed=seed, repeats=repeats)).assign(
        truth=np.nan
    )


def run_abide(tables_directory: Path, seed: int, repeats: int | None) -> pd.DataFrame:
    """Return the scores for autism against controls."""
    features, confounds = cohorts.load_abide(tables_directory, with_cases=True)
    labels = confounds.pop("is_case").to_numpy()
    return _score_dataset(Dataset.from_array(features.to_numpy(float), confounds, y=labels), seed, repeats)


def run_oasis(tables_directory: Path, seed: int, repeats: int | None) -> pd.DataFrame:
    """Return the scores for a clinical dementia rating of 0.5 against 0."""
    cohort = cohorts.load_oasis1(tables_directory)
    rows = (cohort[1]["Age"] >= OASIS_MIN_AGE) & cohort[1]["CDR"].isin([0, 0.5])
    features, phenotypes = cohorts.select_rows(cohort, rows.to_numpy())
    labels = (phenotypes["CDR"] > 0).to_numpy()
    confounds = phenotypes[["Age", "Gender", "eTIV"]]
    return _score_dataset(Dataset.from_array(features.to_numpy(float), confounds, y=labels), seed, repeats)


def run_planted(
    effect_sd: float, feature_count: int, tables_directory: Path, draw: int, repeats: int | None
) -> pd.DataFrame:
    """Return the scores for a planted effect. `truth` is the final ensemble's AUC in other participants."""
    study, others = _plant_disease(tables_directory, draw, effect_sd, feature_count, POWER_SIZE)
    cross_validation = build_cross_validation(study, random_seed=draw, repeats=repeats)
    scores = score_outer_folds(cross_validation)
    models = train_models(study, cross_validation.audit.options)
    probabilities = {name: model.predict(others) for name, model in models.items()}
    ensemble = others.task.combine_outputs(
        probabilities, scores.set_index("model")["weight"].dropna().to_dict()
    )
    return scores.assign(truth=deconfounded_auc(others.y, ensemble, others.confounds).value)


def run_stability(tables_directory: Path, draw: int, repeats: int | None) -> pd.DataFrame:
    """Return the scores of one of 15 datasets with one of ten seeds."""
    index, seed = divmod(draw, SEED_COUNT)
    effect_sd = STABILITY_EFFECTS[index]
    study, _ = _plant_disease(tables_directory, index, effect_sd, cohorts.EFFECT_FEATURES, STABILITY_SIZE)
    return _score_dataset(study, seed, repeats)


EXPERIMENTS: dict[str, tuple[Callable[[Path, int, int | None], pd.DataFrame], int]] = {
    "ABIDE": (run_abide, SEED_COUNT),
    "OASIS-1": (run_oasis, SEED_COUNT),
    "sparse 0.2": (partial(run_planted, 0.2, cohorts.EFFECT_FEATURES), 200),
    "sparse 0.3": (partial(run_planted, 0.3, cohorts.EFFECT_FEATURES), 200),
    "dense 0.15": (partial(run_planted, 0.15, DENSE_FEATURE_COUNT), 28),
    "stability": (run_stability, SEED_COUNT * len(STABILITY_EFFECTS)),
}


def run_draw(experiment: str, tables_directory: Path, draw: int, repeats: int | None) -> pd.DataFrame:
    """Return a row for each model, for one `draw` of `experiment`."""
    return EXPERIMENTS[experiment][0](tables_directory, draw, repeats)[[*SCORE_COLUMNS, "truth"]]


def format_summary(results: pd.DataFrame) -> str:
    """Return the mean AUCs, the power and coverage for the planted effects, and the spread over seeds."""
    aucs = results.pivot_table("auc_deconfounded", "experiment", "model", sort=False)
    selected = results[results["model"] == SELECTED]
    planted = selected.dropna(subset="truth").assign(
        source=lambda table: np.array(SOURCES)[table["draw"] % len(SOURCES)],
        signal=lambda table: table["verdict"] == "signal",
        no_signal=lambda table: table["verdict"] == "no-signal",
        covered=lambda table: table["truth"].between(
            table["auc_deconfounded_low"], table["auc_deconfounded_high"]
        ),
    )
    columns = ["auc_deconfounded", "truth", "signal", "no_signal", "covered"]
    tables = [aucs.assign(draws=selected["experiment"].value_counts())]
    tables += [planted.groupby(keys)[columns].mean() for keys in ("experiment", ["experiment", "source"])]
    seeds = selected[selected["truth"].isna()].assign(dataset=lambda table: table["draw"] // SEED_COUNT)
    spread = {"mean": ("auc_deconfounded", "mean"), "sd": ("auc_deconfounded", "std")}
    tables.append(seeds.groupby(["experiment", "dataset"]).agg(**spread, verdicts=("verdict", "unique")))
    return "\n\n".join(table.round(3).to_string() for table in tables)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=EXPERIMENTS)
    parser.add_argument("--draws", type=int, default=200, help="the most for any experiment")
    parser.add_argument("--repeats", type=int, help="fewer than the default, for speed")
    parser.add_argument("--jobs", type=int, default=-1)
    options = parser.parse_args()
    draws = {
        (experiment, draw): partial(run_draw, experiment, options.tables, draw, options.repeats)
        for draw in range(options.draws)
        for experiment in options.only
        if draw < EXPERIMENTS[experiment][1]
    }
    print(format_summary(run_missing_draws(draws, ["experiment", "draw"], options.results, options.jobs)))


if __name__ == "__main__":
    # Importing this module by name lets the workers import it too, and cache the tables between draws.
    import verdicts

    verdicts.main()
