"""The third check: the AUC among participants whose confounds are typical of the other class."""

import math

import numpy as np
import pandas as pd

from bids_cad.audit.auc import compute_ordinary_auc
from bids_cad.design_matrix import is_continuous

MIN_GROUP_SIZE = 5


def find_discordant_samples(labels: np.ndarray, confound: pd.Series) -> np.ndarray:
    """Return which rows have a value of `confound` that is typical of the other class.

    For age, where cases are older, these are young cases and old controls (Touvron et al. 2019, section 3.2).
    """
    if is_continuous(confound):
        case = confound[labels].mean()
        control = confound[~labels].mean()
        case_tendency = (confound.to_numpy(float) - (case + control) / 2) * (1 if case >= control else -1)
    else:
        case_tendency = (
            pd.Series(labels).groupby(confound.to_numpy()).transform("mean").to_numpy() - labels.mean()
        )
    return np.where(labels, case_tendency < 0, case_tendency > 0)


def compute_discordant_auc(labels: np.ndarray, scores: np.ndarray, confound: pd.Series) -> dict[str, float]:
    """Return the AUC of `scores` among the rows that are discordant in `confound`, and their counts."""
    rows = find_discordant_samples(labels, confound)
    cases = int(labels[rows].sum())
    controls = int((~labels[rows]).sum())
    has_enough_rows = min(cases, controls) >= MIN_GROUP_SIZE
    auc = compute_ordinary_auc(labels[rows], scores[rows]).value if has_enough_rows else math.nan
    return {"auc": auc, "cases": cases, "controls": controls}
