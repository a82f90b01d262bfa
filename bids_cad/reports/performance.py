"""The measures of classification and calibration that TRIPOD+AI asks for, from the stored predictions."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bids_cad.audit import classification
from bids_cad.audit.recalibration import compute_calibration_line
from bids_cad.evaluation.names import CLINICAL, COMBINED, SELECTED
from bids_cad.reports.results import Results
from bids_cad.thresholds import EQUAL_PRIORS, OPERATING_POINT

THRESHOLD_COUNT = 99
# The decision curve ends where the threshold's odds are this multiple of the prevalence's.
MAX_THRESHOLD_ODDS_RATIO = 19


@dataclass(frozen=True)
class Performance:
    """`metrics` and `decision_curve` have the content of those files. The predictive values and the curve are
    for `prevalence`.
    """

    prevalence: float
    metrics: pd.DataFrame
    decision_curve: pd.DataFrame

    def get_metrics(self, model: str) -> dict[str, dict[str, float]]:
        """Return the `value`, `low` and `high` of each metric of `model`."""
        return self.metrics[self.metrics["model"] == model].set_index("metric").to_dict("index")


def assess_performance(results: Results) -> Performance | None:
    """Return the performance of `selected` and any clinical models, or None if it has no probabilities."""
    if pd.isna(results.scores["sensitivity"][SELECTED]):
        return None
    participants = results.included
    labels = participants["label"].to_numpy(bool)
    groups = participants["family_id"].to_numpy() if "family_id" in participants else None
    share = float(labels.mean())
    prevalence = results.options.prevalence or share
    limit = classification.shift_prior(prevalence, 1 / (1 + MAX_THRESHOLD_ODDS_RATIO), EQUAL_PRIORS)
    thresholds = np.linspace(0, limit, THRESHOLD_COUNT + 1)[1:]
    curve = pd.DataFrame({"threshold": thresholds, "all": (prevalence - thresholds) / (1 - thresholds)})
    rows = []
    for model in (SELECTED, *((CLINICAL, COMBINED) if results.config["clinical"] else ())):
        probabilities = results.get_probabilities(model)
        # Another tool's probabilities are judged as they are, so they are taken to be for this cohort.
        prior = share if results.config["is_external"] and model == SELECTED else EQUAL_PRIORS
        in_cohort, at_prevalence = (
            classification.shift_prior(probabilities, prior, new) for new in (share, prevalence)
        )
        estimates = _measure_decisions(labels, probabilities > OPERATING_POINT, groups, prevalence)
        estimates["brier"] = classification.compute_brier_score(labels, in_cohort, groups)
        line = compute_calibration_line(labels, in_cohort, groups)
        estimates |= zip(("calibration_intercept", "calibration_slope"), line, strict=True)
        rows += [(model, name, *estimate) for name, estimate in estimates.items()]
        curve[model] = classification.compute_net_benefit(labels, at_prevalence, prevalence, thresholds)
    return Performance(
        prevalence, pd.DataFrame(rows, columns=["model", "metric", "value", "low", "high"]), curve
    )


def _measure_decisions(
    labels: np.ndarray, is_positive: np.ndarray, groups: np.ndarray | None, prevalence: float
) -> dict[str, classification.Estimate]:
    sensitivity, specificity = classification.compute_rates(labels, is_positive, groups)
    cells = {
        "true_positives": labels & is_positive,
        "false_negatives": labels & ~is_positive,
        "false_positives": ~labels & is_positive,
        "true_negatives": ~labels & ~is_positive,
    }
    return {
        **{name: classification.NO_ESTIMATE._replace(value=cell.sum()) for name, cell in cells.items()},
        "prevalence": classification.NO_ESTIMATE._replace(value=prevalence),
        "sensitivity": sensitivity.compute_wilson_interval(),
        "specificity": specificity.compute_wilson_interval(),
        "ppv": classification.compute_predictive_value(sensitivity, specificity, prevalence),
        "npv": classification.compute_predictive_value(specificity, sensitivity, 1 - prevalence),
    }
