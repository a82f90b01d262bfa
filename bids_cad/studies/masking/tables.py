"""Tables 1 and 2 of Messina et al. 2021, computed from trainings.tsv.

Each configuration has a curve over its settings, and there are two rules to select a point on it.
`validation` is unbiased: each permutation uses the best setting on its own validation set. `test-peak` is the
paper's rule: the setting with the best mean test accuracy, which is therefore optimistically biased.
"""

import pandas as pd

from bids_cad.studies.masking.linear import L1_RATIOS, PERCEPTRON, SVM, SVM_FDR, SVM_T
from bids_cad.studies.masking.networks import DROPPED, MASKED, NOISY, NORMALIZED, RANDOM, RAW

CONFIGURATIONS = (RAW, NORMALIZED, MASKED, PERCEPTRON, NOISY, DROPPED, RANDOM)
CLASSICAL = (SVM, SVM_T, SVM_FDR, *L1_RATIOS)
COMPARISONS = ((MASKED, RAW), (MASKED, NORMALIZED), *((name, SVM) for name in CLASSICAL[1:]))
CHOICES = ("validation", "test-peak")


def _sort_by_performance(rows: pd.DataFrame, subset: str) -> pd.DataFrame:
    """Sort `rows` by decreasing accuracy, then AUC, on `subset`. Rounding keeps ties."""
    keys = [f"{subset}_accuracy", f"{subset}_auc"]
    return rows.sort_values(keys, ascending=False, kind="stable", key=lambda values: values.round(9))


def select_trainings(trainings: pd.DataFrame, configuration: str, choice: str) -> pd.DataFrame:
    """Return the row of `trainings` for `configuration` that the rule `choice` selects per permutation."""
    rows = trainings[trainings["configuration"] == configuration]
    if choice == "validation":
        rows = _sort_by_performance(rows, "validation").drop_duplicates("permutation")
    elif rows["setting"].notna().all():
        curve = rows.groupby("setting")[["test_accuracy", "test_auc"]].mean()
        rows = rows[rows["setting"] == _sort_by_performance(curve, "test").index[0]]
    return rows.set_index("permutation").sort_index()


def build_performance_table(trainings: pd.DataFrame) -> pd.DataFrame:
    """Return Table 1: the mean over permutations, and as "classical" the best permutation on validation."""

    def build_row(configuration: str, choice: str) -> dict[str, object]:
        rows = select_trainings(trainings, configuration, choice)
        best = _sort_by_performance(rows, "validation").iloc[0]
        cells = {"configuration": configuration, "choice": choice, "setting": rows["setting"].median()}
        for metric in ("accuracy", "auc"):
            values = rows[f"test_{metric}"]
            cells |= {metric: values.mean(), f"{metric}_sem": values.sem()}
            cells[f"{metric}_classical"] = best[f"test_{metric}"]
        return cells

    return pd.DataFrame([build_row(name, choice) for choice in CHOICES for name in CONFIGURATIONS])


def build_enhancement_table(trainings: pd.DataFrame) -> pd.DataFrame:
    """Return Table 2, the performance enhancement (PE): paired differences in test accuracy."""

    def build_row(model: str, reference: str, choice: str) -> dict[str, object]:
        model_rows = select_trainings(trainings, model, choice)
        reference_rows = select_trainings(trainings, reference, choice)
        gain = model_rows["test_accuracy"] - reference_rows["test_accuracy"]
        return {
            "model": model,
            "reference": reference,
            "choice": choice,
            "accuracy": model_rows["test_accuracy"].mean(),
            "reference_accuracy": reference_rows["test_accuracy"].mean(),
            "pe": gain.mean(),
            "pe_sem": gain.sem(),
            "auc_gain": (model_rows["test_auc"] - reference_rows["test_auc"]).mean(),
        }

    return pd.DataFrame([build_row(*pair, choice) for choice in CHOICES for pair in COMPARISONS])
