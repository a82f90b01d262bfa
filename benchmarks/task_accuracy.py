"""Measure the multiclass and the regression task: their false positive rate, and their accuracy on real
targets.

Usage: python benchmarks/task_accuracy.py shams TABLES_DIR RESULTS.tsv [options]
       python benchmarks/task_accuracy.py brain-age IXI_DIR OUTPUT_DIR [--seeds N]

Each draw of a sham is added to RESULTS.tsv when it finishes, so an interrupted run resumes. OUTPUT_DIR has
the processed scans of IXI_DIR.
"""

import argparse
import itertools
from functools import cache, partial
from pathlib import Path

import cohorts
import numpy as np
import pandas as pd
from cohort_options import build_cohort
from draws import build_cross_validation, run_missing_draws
from scipy.special import softmax
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bids_cad.evaluation.cross_validation import CrossValidation
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.names import SELECTED
from bids_cad.evaluation.tasks import SerialExecutor
from bids_cad.tasks import MulticlassTask, RegressionTask

TASKS = ("multiclass", "regression")
KINDS = (*cohorts.SHAMS, *cohorts.HARDER_SHAMS)
CLASS_NAMES = ["a", "b", "c"]
RIDGE_PENALTIES = np.logspace(-2, 5, 29)


@cache
def _load_cohorts(tables_directory: Path) -> tuple[cohorts.Cohort, cohorts.Cohort]:
    return cohorts.load_fcon1000(tables_directory), cohorts.load_abide(tables_directory)


def _predict_out_of_fold(cross_validation: CrossValidation) -> dict[str, np.ndarray]:
    task_results = SerialExecutor().run(cross_validation.build_fold_tasks("outer"))
    return {SELECTED: cross_validation.collect_predictions("outer", task_results).outputs[SELECTED]}


def draw_sham_dataset(
    cohort: cohorts.Cohort, task: str, kind: str, variant: bool, rng: np.random.Generator
) -> Dataset:
    """Return `cohort` with a target that depends on its confounds as `kind` says, and on nothing else.

    With `variant`, the classes are ordered, or the number is skewed and has a ceiling, as a cognitive score
    has.
    """
    features, confounds = cohort
    risk = cohorts.draw_sham_risk(confounds, kind, rng)
    x = features.to_numpy(float)
    if task == "regression":
        y = risk + rng.normal(size=len(risk))
        y = (30 - np.exp(y / 1.6)).round() if variant else y
        return Dataset.from_array(x, confounds, y=y, task=RegressionTask())
    probabilities = softmax(np.outer(risk, [-1, 0, 1]), 1)
    y = rng.multinomial(1, probabilities).argmax(1)
    return Dataset.from_array(x, confounds, y=y, task=MulticlassTask(CLASS_NAMES, variant, has_controls=True))


def run_sham(task: str, kind: str, draw: int, options: argparse.Namespace) -> pd.DataFrame:
    """Return the scores of `selected` for one draw, and whether any pair of classes is called a signal."""
    rng = np.random.default_rng([TASKS.index(task), KINDS.index(kind), draw])
    cohort = cohorts.draw_participants(_load_cohorts(options.input)[draw % 2], rng, options.participants)
    dataset = draw_sham_dataset(cohort, task, kind, draw % 4 > 1, rng)
    cross_validation = build_cross_validation(dataset, random_seed=draw, repeats=options.repeats)
    outputs = _predict_out_of_fold(cross_validation)
    scores = cross_validation.audit.score_outputs(outputs).iloc[0]
    metric = dataset.task.metric
    row = {
        "ordinary": scores[metric.key],
        "deconfounded": scores[metric.deconfounded_key],
        "effective_n": scores["effective_n"],
    }
    row["signal"] = scores["verdict"] == "signal"
    row["pair_signal"] = "signal" in set(cross_validation.audit.score_pairs(outputs).get("verdict", ()))
    return pd.DataFrame([row])


def measure_shams(options: argparse.Namespace) -> pd.DataFrame:
    """Return the mean scores, and the shares of `signal`, for each task and kind."""
    draws = {
        (draw, task, kind): partial(run_sham, task, kind, draw, options)
        for draw, task, kind in itertools.product(range(options.draws), options.tasks, options.kinds)
    }
    results = run_missing_draws(draws, ["draw", "task", "kind"], options.output, options.jobs)
    groups = results.drop(columns="draw").groupby(["task", "kind"])
    return groups.mean().assign(draws=groups.size())


def measure_brain_age(options: argparse.Namespace) -> pd.DataFrame:
    """Return the mean absolute errors of `selected` and of ridge regression, on the volumes and the same
    folds.
    """
    arguments = ["--task", "regression", "--target", "age", "--models", "ridge"]
    cohort, _ = build_cohort(options.input, options.output, arguments)
    volumes = cohort.features.loc[:, ~cohort.features.columns.str.endswith("_thickness")]
    ages = cohort.labels
    dataset = Dataset.from_array(
        volumes.to_numpy(float), cohort.confounds, cohort.groups, ages, task=cohort.task
    )
    inputs = {"ridge": volumes, "ridge with the confounds": volumes.join(pd.get_dummies(cohort.confounds))}
    rows = []
    for seed in range(options.seeds):
        cross_validation = build_cross_validation(dataset, random_seed=seed, repeats=options.repeats)
        columns = cohort.task.tabulate_outputs(_predict_out_of_fold(cross_validation)[SELECTED], ages)
        row = {SELECTED: np.abs(columns["prediction"] - ages).mean()}
        for name, x in inputs.items():
            ridge = make_pipeline(StandardScaler(), RidgeCV(RIDGE_PENALTIES))
            predictions = cross_val_predict(ridge, x, ages, cv=PredefinedSplit(cross_validation.audit.folds))
            row[name] = np.abs(predictions - ages).mean()
        row["r of the error with age"] = np.corrcoef(columns["prediction"] - ages, ages)[0, 1]
        row["r of the gap with age"] = np.corrcoef(columns["gap"], ages)[0, 1]
        rows.append(row)
    return pd.DataFrame(rows).agg(["mean", "std"]).T


def main() -> None:
    measures = {"shams": measure_shams, "brain-age": measure_brain_age}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("input", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--participants", type=int, default=180)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--repeats", type=int, help="fewer than the default, for speed")
    parser.add_argument("--jobs", type=int, default=-1)
    options = parser.parse_args()
    print(measures[options.measure](options).round(3).to_string())


if __name__ == "__main__":
    # Importing this module by name lets the workers import it too, and cache the tables between draws.
    import task_accuracy

    task_accuracy.main()
