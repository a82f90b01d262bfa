"""Models that see no brain measure.

Another model may have learned whatever they can, in place of the disease.
"""

import numpy as np
import pandas as pd
from sklearn.preprocessing import StandardScaler

from bids_cad.evaluation.names import CONFOUNDS_ONLY, QUALITY_ONLY
from bids_cad.harmonization.imputation import Imputer
from bids_cad.tasks import BINARY, PredictionTask
from bids_cad.tasks.base import Outputs


def predict_baselines(
    y: np.ndarray,
    confounds: pd.DataFrame,
    quality: pd.DataFrame,
    folds: np.ndarray,
    task: PredictionTask = BINARY,
) -> Outputs:
    """Return the out-of-fold outputs of `task` from `confounds`, and from `quality` if it has columns."""
    parts: dict[str, list[np.ndarray]] = {CONFOUNDS_ONLY: [], QUALITY_ONLY: []}
    for fold in np.unique(folds):
        is_test = folds == fold
        is_train = ~is_test
        parts[CONFOUNDS_ONLY].append(
            task.predict_from_confounds(y[is_train], confounds[is_train], confounds[is_test])
        )
        if len(quality.columns):
            values = quality.to_numpy(float)
            imputed = Imputer.fit(values[is_train], confounds[is_train]).transform(values, confounds)
            scaled = StandardScaler().fit(imputed[is_train]).transform(imputed)
            parts[QUALITY_ONLY].append(
                task.predict_from_measures(y[is_train], scaled[is_train], scaled[is_test])
            )
    positions = np.argsort(np.argsort(folds, kind="stable"))
    return {name: np.concatenate(arrays)[positions] for name, arrays in parts.items() if arrays}
