"""Each feature's effect size and p values: the content of feature_effects.tsv."""

import numpy as np
import pandas as pd
from scipy import sparse, stats

from bids_cad.harmonization import algebra
from bids_cad.splitting import encode_groups
from bids_cad.thresholds import SIGNIFICANCE
from bids_cad.univariate.linear_model import LinearModel
from bids_cad.univariate.permutation import draw_contrasts, run_permutation_test

PERMUTATION_COUNT = 5000


def compute_feature_effects(
    features: pd.DataFrame,
    labels: np.ndarray,
    confounds: pd.DataFrame,
    groups: np.ndarray | None = None,
    seed: int = 0,
    permutation_count: int = PERMUTATION_COUNT,
) -> pd.DataFrame:
    """Return the effect of `labels` on each of `features` given `confounds`, by decreasing |t|.

    Each column is tested on the rows where it is observed, and each of `groups` is one cluster. A column
    that cannot be tested, such as a constant one, has a `t` of 0 and no other value.
    """
    groups = encode_groups(groups, len(labels))
    values = features.to_numpy(float)
    residuals = np.full(values.shape, np.nan)
    estimates = np.full((3, values.shape[1]), np.nan)
    for rows, columns in algebra.iterate_complete_blocks(values):
        model = LinearModel.build(labels[rows], confounds.iloc[rows])
        if model.contrast.any():
            block = model.compute_unit_residuals(values[rows][:, columns])
            residuals[np.ix_(np.arange(len(values))[rows], np.arange(values.shape[1])[columns])] = block
            estimates[:, columns] = np.where(
                block.any(0), _estimate_effects(model, block, groups[rows]), np.nan
            )
    d, standard_error, df = estimates
    is_tested = ~np.isnan(d)
    # The interval of a standardized difference also has the error of the standard deviation.
    margin = stats.t.isf(SIGNIFICANCE / 2, df) * np.sqrt(standard_error**2 + d**2 / (2 * df))
    t = d / standard_error
    effects = pd.DataFrame({"name": features.columns, "t": np.nan_to_num(t), "d": d})
    effects = effects.assign(d_low=d - margin, d_high=d + margin, df=df, p=2 * stats.t.sf(np.abs(t), df))
    effects = effects.assign(p_fdr=np.nan, p_fwe=np.nan)
    if is_tested.any():
        p = effects["p"][is_tested]
        model = LinearModel.build(labels, confounds)
        contrasts = draw_contrasts(model, labels, confounds, groups, permutation_count, seed)
        effects.loc[is_tested, "p_fdr"] = stats.false_discovery_control(p)
        effects.loc[is_tested, "p_fwe"] = np.maximum(
            run_permutation_test(contrasts, [residuals[:, is_tested]]).p_values, p
        )
    return effects.sort_values("t", key=abs, ascending=False, kind="stable")


def merge_effects(tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Return results of `compute_feature_effects` as one table, whose corrections cover all of `tables`.

    If there are several, the column `comparison` has their names.
    """
    if len(tables) == 1:
        return next(iter(tables.values()))
    effects = pd.concat(tables, names=["comparison"]).reset_index(level=0).reset_index(drop=True)
    effects.insert(1, "comparison", effects.pop("comparison"))
    if (is_tested := effects["p"].notna()).any():
        effects.loc[is_tested, "p_fdr"] = stats.false_discovery_control(effects["p"][is_tested])
    effects["p_fwe"] = (len(tables) * effects["p_fwe"]).clip(upper=1)
    return effects.sort_values("t", key=abs, ascending=False, kind="stable")


def _estimate_effects(model: LinearModel, residuals: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return (3, columns): Cohen's d of the unit `residuals`, its standard error and degrees of freedom.

    The variance is multiplied by the design effect of `groups`: the ratio of the cluster-robust variance to
    the heteroscedasticity-robust one. That is 1 without relatives, which leaves the ordinary t-test.
    """
    norm = np.linalg.norm(model.contrast)
    contrast = model.contrast / norm
    correlations = contrast @ residuals
    d = model.convert_to_t(correlations) / norm
    families = np.unique(groups, return_inverse=True)[1]
    family_share = (families.max() + 1) / len(families)
    design_effects = np.ones_like(d)
    if family_share < 1:
        scores = contrast[:, None] * (residuals - np.outer(contrast, correlations))
        family_scores = sparse.csr_array((np.ones(len(families)), (families, range(len(families))))) @ scores
        tiny = np.finfo(float).eps ** 2
        design_effects = ((family_scores**2).sum(0) + tiny) / ((scores**2).sum(0) + tiny)
        # Residuals lose a degree of freedom for each regressor, which weighs more among fewer clusters.
        regressor_share = min(1 - model.degrees_of_freedom / len(families), family_share / 2)
        design_effects *= (1 - regressor_share) / (1 - regressor_share / family_share)
    return np.stack(
        [d, np.sqrt(design_effects) / norm, np.full_like(d, model.degrees_of_freedom * family_share)]
    )
