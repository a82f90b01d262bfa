"""Screen the scans' measured noise, sharpness and motion.

A disease can make a participant move, but a model that detects the motion has not measured the brain. So an
association with the diagnosis suffices: if only the cases move, nothing varies within a class, and no test
there can show the effect on the features. All three reflect motion, so they are balanced together.
"""

import numpy as np
import pandas as pd

from bids_cad.cohort.screen.dependence import DiagnosisTest
from bids_cad.cohort.screen.search import MIN_CLASS_SIZE, MIN_COMPLETENESS, SIGNIFICANCE


def select_testable_measures(measures: pd.DataFrame, labels: np.ndarray) -> list[str]:
    """Return the columns of `measures` that vary, and are nearly complete in both classes of `labels`."""
    if min(labels.sum(), (~labels).sum()) < MIN_CLASS_SIZE:
        return []
    completeness = measures.notna().groupby(labels).mean().min()
    return [
        str(name)
        for name in measures
        if completeness[name] >= MIN_COMPLETENESS and measures[name].nunique() > 1
    ]


def find_related_measures(measures: pd.DataFrame, labels: np.ndarray, confounds: pd.DataFrame) -> list[str]:
    """Return the columns of `measures` that are related to `labels` given `confounds`, after Bonferroni."""
    test = DiagnosisTest(labels, confounds)
    alpha = SIGNIFICANCE / len(measures.columns)
    return [str(name) for name, values in measures.items() if test.run(values).p_value < alpha]
