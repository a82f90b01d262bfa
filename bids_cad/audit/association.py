"""The first check: are the confounds related to the diagnosis?"""

import math

import numpy as np
import pandas as pd
from scipy import stats

from bids_cad.design_matrix import SITE, is_continuous

COLUMNS = ["confound", "measure", "difference", "difference_weighted", "p"]


def compute_associations(labels: np.ndarray, confounds: pd.DataFrame, weights: np.ndarray) -> pd.DataFrame:
    """Return the case-control difference in each varying confound, without and with `weights`."""
    rows = []
    for name, values in confounds.loc[:, confounds.nunique() > 1].items():
        if is_continuous(values):
            measure = "cohens_d"
            difference = _compute_cohens_d
            p = stats.mannwhitneyu(values[labels], values[~labels]).pvalue
        else:
            measure = "cramers_v"
            difference = _compute_cramers_v
            p = stats.chi2_contingency(pd.crosstab(values.to_numpy(), labels)).pvalue
        weighted = difference(values, labels, weights) if weights.any() else math.nan
        rows.append((name, measure, difference(values, labels, np.ones(len(labels))), weighted, float(p)))
    return pd.DataFrame(rows, columns=COLUMNS)


def compute_general_associations(
    target: pd.Series, confounds: pd.DataFrame, weights: np.ndarray | None
) -> pd.DataFrame:
    """Return the same for a `target` of numbers or of several categories, with rank tests for numbers."""
    rows = []
    for name, values in confounds.loc[:, confounds.nunique() > 1].reset_index(drop=True).items():
        # Numbers come first.
        first, second = (values, target) if is_continuous(values) else (target, values)
        if is_continuous(second):
            measure = "pearson_r"
            difference = _compute_correlation
            p = stats.spearmanr(first, second).pvalue
        elif is_continuous(first):
            measure = "correlation_ratio"
            difference = _compute_correlation_ratio
            p = stats.kruskal(*(part for _, part in first.groupby(second))).pvalue
        else:
            measure = "cramers_v"
            difference = _compute_cramers_v
            p = stats.chi2_contingency(pd.crosstab(first.to_numpy(), second.to_numpy())).pvalue
        others = second.to_numpy()
        weighted = difference(first, others, weights) if weights is not None and weights.any() else math.nan
        rows.append((name, measure, difference(first, others, np.ones(len(target))), weighted, float(p)))
    return pd.DataFrame(rows, columns=COLUMNS)


def _compute_correlation(values: pd.Series, labels: np.ndarray, weights: np.ndarray) -> float:
    covariance = np.cov(values, labels, aweights=weights)
    return float(covariance[0, 1] / math.sqrt(covariance[0, 0] * covariance[1, 1]))


def _compute_correlation_ratio(values: pd.Series, labels: np.ndarray, weights: np.ndarray) -> float:
    """Return the square root of the weighted share of the variance of `values` that is between `labels`."""
    centred = values - np.average(values, weights=weights)
    sums = pd.DataFrame({"value": centred * weights, "weight": weights}).groupby(labels).sum()
    total = weights @ centred**2
    return math.sqrt((sums["value"] ** 2 / sums["weight"]).sum() / total) if total else math.nan


def _compute_cohens_d(values: pd.Series, labels: np.ndarray, weights: np.ndarray) -> float:
    """Return the weighted mean of cases minus that of controls, over the unweighted within-class SD."""
    case, control = (np.average(values[rows], weights=weights[rows]) for rows in (labels, ~labels))
    sd = math.sqrt((values[labels].var() + values[~labels].var()) / 2)
    return float(case - control) / sd if sd else math.nan


def _compute_cramers_v(values: pd.Series, labels: np.ndarray, weights: np.ndarray) -> float:
    table = pd.crosstab(values.to_numpy(), labels, weights, aggfunc="sum").fillna(0).to_numpy()
    table = table[table.sum(1) > 0][:, table.sum(0) > 0] / table.sum()
    expected = stats.contingency.expected_freq(table)
    return math.sqrt(((table - expected) ** 2 / expected).sum() / max(min(table.shape) - 1, 1))


def summarize_exclusions(qc_results: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, float]]:
    """Return the counts of `failed` in `qc_results` by `site` and `label`, and a p-value for each."""
    table = qc_results.groupby([SITE, "label"], dropna=False)["failed"].agg(people="size", failed="sum")
    counts = {name: pd.crosstab(qc_results[name], qc_results["failed"]) for name in (SITE, "label")}
    p = {name: float(stats.chi2_contingency(c).pvalue) if c.size else 1.0 for name, c in counts.items()}
    if counts["label"].shape == (2, 2):
        p["label"] = float(stats.fisher_exact(counts["label"]).pvalue)
    return table.reset_index(), p
