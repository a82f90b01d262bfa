"""Descriptive tables of the features. They are fitted on the whole cohort, and no model sees them."""

from typing import Any

import numpy as np
import pandas as pd

from bids_cad.design_matrix import SITE, DesignMatrix
from bids_cad.harmonization import HARMONIZERS, algebra

LEAKAGE_WARNING = (
    "Fitted on all participants and their diagnoses. Do not cross-validate on it: it would leak."
)


def harmonize_features(
    features: pd.DataFrame, labels: np.ndarray, confounds: pd.DataFrame, harmonization: str
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return the content of features_harmonized.tsv, and of its JSON sidecar.

    Site alone is removed from `features`, by the method `harmonization`. The effects of the regressors
    `labels` and of the other `confounds` are estimated jointly with site, and kept. Missing cells stay
    missing.
    """
    design = DesignMatrix(confounds)
    sites = design.build_site_indicators(confounds)
    kept = ["diagnosis", *(str(name) for name in confounds if name != SITE)]
    if harmonization == "none" or sites.shape[1] == 1:
        description = "The features, unchanged: there is one site, or the harmonization is none."
        return features, {"Description": description, "Harmonization": harmonization, "Removed": []}

    values = features.to_numpy(float)
    targets = (labels - labels.mean(0)).reshape(len(labels), -1) / np.ptp(labels.astype(float))
    covariates = np.column_stack([targets, design.build_spline_matrix(confounds)])
    kept_effects = np.zeros_like(values)
    for rows, columns in algebra.iterate_complete_blocks(values):
        within = algebra.center_within_sites(covariates[rows], sites[rows])
        observed = values[rows][:, columns]
        kept_effects[:, columns] = covariates @ (
            algebra.compute_pseudo_inverse(within) @ (observed - observed[0])
        )
    residuals = HARMONIZERS[harmonization]().fit_transform(values - kept_effects, confounds[[SITE]])
    residuals[np.isnan(values)] = np.nan
    # Shrinkage leaves part of each site's offset, which biases the group difference where the sites' shares
    # of cases differ. That contrast between the sites is removed in full.
    for rows, columns in algebra.iterate_complete_blocks(values):
        basis = _compute_site_contrasts(covariates[rows], targets.shape[1], sites[rows])
        contrasts = np.zeros((len(labels), basis.shape[1]))
        contrasts[rows] = basis
        observed = residuals[rows][:, columns]
        residuals[:, columns] -= contrasts @ (basis.T @ (observed - observed[0]))

    sidecar = {
        "Description": f"The features with the site effect removed. {LEAKAGE_WARNING}",
        "Harmonization": harmonization,
        "Model": f"feature ~ {' + '.join([SITE, *kept])}",
        "ModelDescription": (
            "Least squares on each feature's observed cells, with a natural spline for each continuous "
            "confound. The harmonization method estimates the site terms from what the kept effects leave."
        ),
        "Removed": [SITE],
        "Kept": kept,
        # If no site has both classes, the group difference is part of the site effect, and is removed.
        "DiagnosisIsEstimable": bool(np.abs(algebra.center_within_sites(targets, sites)).max(0).min() > 1e-8),
    }
    return pd.DataFrame(residuals + kept_effects, features.index, features.columns), sidecar


def _compute_site_contrasts(covariates: np.ndarray, target_count: int, sites: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the site means of the first `target_count` of `covariates`, given the
    rest.

    It is empty if those are balanced over `sites`, which has one indicator a site.
    """
    targets = covariates[:, :target_count]
    others = np.column_stack([np.ones(len(covariates)), covariates[:, target_count:]])
    residuals = targets - others @ (algebra.compute_pseudo_inverse(others) @ targets)
    means = residuals - algebra.center_within_sites(residuals, sites)
    basis, norms, _ = np.linalg.svd(means, full_matrices=False)
    return basis[:, norms > 1e-8]
