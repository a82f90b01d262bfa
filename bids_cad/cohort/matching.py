"""--match: select one control for each case."""

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from bids_cad.design_matrix import is_continuous


def match_controls(labels: pd.Series, values: pd.DataFrame) -> pd.Index:
    """Return the index of the cases (`labels` is 1) and controls (0) that are paired, in its original order.

    A pair agrees on the categorical columns of `values`. The pairing minimizes the total squared distance
    in the standardized continuous columns.
    """
    continuous = values[[name for name in values if is_continuous(values[name])]]
    categorical = [values[name] for name in values if name not in continuous]
    standardized = (continuous / continuous.std()).replace(np.inf, 0).fillna(0)
    matched_rows: list[int] = []
    for _, stratum in labels.groupby(categorical) if categorical else [(None, labels)]:
        case_rows = stratum.index[stratum == 1]
        control_rows = stratum.index[stratum == 0]
        distances = cdist(standardized.loc[case_rows], standardized.loc[control_rows], "sqeuclidean")
        case_indices, control_indices = linear_sum_assignment(distances)
        matched_rows += [*case_rows[case_indices], *control_rows[control_indices]]
    return labels.index[labels.index.isin(matched_rows)]
