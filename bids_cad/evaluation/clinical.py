"""Does MRI add to the clinical predictors? A model of those alone, and one that also has the MRI score."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from bids_cad.audit.recalibration import compute_log_odds
from bids_cad.design_matrix import DesignMatrix
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.names import CLINICAL, COMBINED, SELECTED
from bids_cad.evaluation.training import build_objective

# Each pair is a model, and the one whose AUC is subtracted from its own.
CLINICAL_PAIRS = ((COMBINED, CLINICAL), (SELECTED, CLINICAL), (COMBINED, SELECTED))


def convert_to_log_odds(scores: np.ndarray) -> np.ndarray:
    """Return the log odds of `scores` if they are probabilities, and otherwise `scores`. NaN stays NaN."""
    is_probability = np.nanmin(scores) >= 0 and np.nanmax(scores) <= 1
    return compute_log_odds(scores) if is_probability else scores


def predict_clinical_models(
    dataset: Dataset,
    clinical: pd.DataFrame,
    folds: np.ndarray,
    scores: np.ndarray,
    training_scores: Mapping[int, np.ndarray],
) -> pd.DataFrame:
    """Return the out-of-fold probabilities of `clinical` and `combined`, for equal priors.

    Both are logistic regressions on the `clinical` predictors and the confounds. Without the confounds, the
    MRI score could seem to add by telling, for example, how old a participant with a given test score is.

    Args:
        scores: each row's out-of-sample MRI log odds, which `combined` takes too.
        training_scores: for a fold, those of the other folds' rows, from models that saw neither that row
            nor that fold. The default is `scores`, which suits a model that was trained on other data.
    """
    predictors = dataset.confounds.reset_index(drop=True)
    predictors = predictors.join(clinical.drop(columns=predictors.columns, errors="ignore"))
    probabilities = pd.DataFrame(np.nan, range(len(dataset)), [CLINICAL, COMBINED])
    for fold in np.unique(folds).tolist():
        is_test = folds == fold
        training_rows = dataset[~is_test]
        _, weights = build_objective(training_rows).build_targets(slice(None))
        design = DesignMatrix(predictors[~is_test], age_df=2)
        curves = [term for name, term in design.build_nonlinear_terms(predictors).items() if name in clinical]
        X = np.hstack(
            [design.build_site_indicators(predictors), design.build_linear_matrix(predictors), *curves]
        )
        mri = np.where(is_test, scores, training_scores.get(fold, scores))
        mri = (mri - mri[~is_test].mean()) / (mri[~is_test].std() or np.inf)
        for name, columns in ((CLINICAL, X), (COMBINED, np.column_stack([X, mri]))):
            model = LogisticRegression(max_iter=1000).fit(columns[~is_test], training_rows.y, weights)
            probabilities.loc[is_test, name] = model.predict_proba(columns[is_test])[:, 1]
        if model.coef_[0, -1] <= 0:
            # The MRI score is higher for cases by construction, so a negative weight is noise.
            probabilities.loc[is_test, COMBINED] = probabilities.loc[is_test, CLINICAL]
    return probabilities
