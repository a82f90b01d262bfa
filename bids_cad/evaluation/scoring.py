"""Each model's row of scores.tsv, from its out-of-sample outputs."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from bids_cad.audit.scorer import Scorer
from bids_cad.audit.sensitivity import SensitivityCheck
from bids_cad.audit.verdict import determine_verdict
from bids_cad.evaluation.names import CONFOUNDS_ONLY, QUALITY_ONLY


def score_models(
    scorer: Scorer,
    outputs: Mapping[str, np.ndarray],
    is_frozen: bool = False,
    baseline_names: Collection[str] = (CONFOUNDS_ONLY, QUALITY_ONLY),
) -> pd.DataFrame:
    """Return the scores and the verdict of each model in `outputs`.

    With `is_frozen`, no model but `baseline_names`, which get no verdict, was trained on these rows.
    """
    metric = scorer.metric
    rows = []
    for model, values in outputs.items():
        is_baseline = model in baseline_names
        is_untrained = is_frozen and not is_baseline
        ordinary = scorer.estimate_ordinary(values, is_untrained)
        if model == CONFOUNDS_ONLY:
            deconfounded = scorer.estimate_balance(values)
        else:
            deconfounded = scorer.estimate_deconfounded(values, is_untrained)
        verdict = determine_verdict(ordinary, deconfounded, len(values), metric)._asdict()
        rows.append(
            {
                "model": model,
                **dict.fromkeys(scorer.leading_columns),
                **ordinary.to_columns(metric.key),
                **deconfounded.to_columns(metric.deconfounded_key),
                "n": len(values),
                "effective_n": deconfounded.effective_n,
                **(dict.fromkeys(verdict) if is_baseline else verdict),
                "p_value": deconfounded.p_value,
                **scorer.summarize_outputs(values),
            }
        )
    return pd.DataFrame(rows).astype({"participants_needed": "Int64"})


def apply_checks(
    scores: pd.DataFrame,
    outputs: Mapping[str, np.ndarray],
    checks: list[SensitivityCheck],
    is_frozen: bool = False,
) -> pd.DataFrame:
    """Return `scores` with each `signal` that fails one of `checks` overruled, and the results."""
    rows = scores.to_dict("records")
    for row in rows:
        row["sensitivity_checks"] = []
        for check in checks if row["verdict"] == "signal" else ():
            metric = check.scorer.metric
            balanced = check.estimate_score(outputs[row["model"]], is_frozen)
            overruling = check.overrule_signal(row[metric.deconfounded_key], balanced)
            result = {
                "columns": list(check.extra_confounds),
                metric.key: balanced.value,
                "low": balanced.low,
                "high": balanced.high,
                "p_value": balanced.p_value,
            }
            row["sensitivity_checks"].append(result | {"passed": overruling is None})
            if overruling:
                row["verdict"], row["reason"] = overruling
                break
    return pd.DataFrame(rows).astype({"participants_needed": "Int64"})


def score_held_out(scorer: Scorer, outputs: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """Return the scores among the rows of `outputs` that are not NaN. `scorer` is for all rows."""
    key = scorer.metric.deconfounded_key
    columns = ["model", scorer.metric.key, key, f"{key}_low", f"{key}_high", "n"]
    if not outputs:
        return pd.DataFrame(columns=columns)
    rows = ~np.isnan(np.column_stack(list(outputs.values()))).any(1)
    scorer = scorer if rows.all() else scorer.refit(rows)
    if not scorer.is_scorable:
        return pd.DataFrame(columns=columns)
    return score_models(scorer, {name: values[rows] for name, values in outputs.items()})[columns]
