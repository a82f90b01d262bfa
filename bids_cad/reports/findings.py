"""The main findings as questions and answers, which the report and the terminal summary share."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from bids_cad.classifiers.registry import MODEL_SPECS
from bids_cad.design_matrix import SITE
from bids_cad.evaluation.names import CLINICAL, COMBINED
from bids_cad.reports.failed_checks import describe_failed_checks
from bids_cad.reports.pages import format_difference, format_interval, format_number, format_p_value
from bids_cad.reports.results import Results
from bids_cad.reports.scoring_findings import build_scoring_findings

VERDICT_ANSWERS = {
    "signal": "Yes.",
    "confounded": "None was shown.",
    "no-signal": "No.",
    "inconclusive": "It is too early to say.",
}
# A smaller contribution rounds to zero in a two-digit AUC.
MIN_CONTRIBUTION = 0.005
# MRI adds nothing to the clinical predictors if the interval excludes this gain in AUC.
SMALLEST_RELEVANT_GAIN = 0.02


def build_findings(results: Results) -> dict[str, str]:
    """Return the answer to each question that applies to `results`, in display order."""
    scoring_findings = build_scoring_findings(results) if results.config["is_scoring"] else {}
    if not results.has_output("verdict"):
        return scoring_findings
    checks = results.verdict["models"]["selected"]
    answers = {
        "Is there a signal?": f"{VERDICT_ANSWERS[checks['verdict']]} {checks['reason']}",
        "How strong is it?": _describe_strength(results),
        **results.view.describe_parts(),
        "What came from confounds?": _describe_confounding(results),
        "Did any check fail?": describe_failed_checks(results),
        "Does MRI add to the clinic?": _describe_added_value(results),
        # One question gives way to the other, which keeps the first screen short.
        "Which model should I use?": "" if results.config["clinical"] else _recommend_model(results),
        "What next?": " ".join(_iterate_next_steps(results, checks)),
    }
    return {question: answer for question, answer in (answers | scoring_findings).items() if answer}


def _describe_strength(results: Results) -> str:
    selected = results.scores.loc["selected"]
    metric = results.metric
    score = selected[metric.deconfounded_key]
    if math.isnan(score):
        ordinary = f"{metric.name}, {format_number(selected[metric.key])}"
        return f"That cannot be measured fairly here. The ordinary {ordinary}, may be all confounds."
    # Analyses before version 5 have no p value.
    p_text = f"; p {format_p_value(selected['p_value'])}" if "p_value" in selected else ""
    uncertainty = f"95% confidence interval {format_interval(selected, metric.deconfounded_key)}{p_text}"
    estimate = f"{metric.name} is {format_number(score)} ({uncertainty})"
    if omitted_names := _list_failed_columns(results):
        return f"Without balancing {omitted_names}, the {estimate}, but that is no evidence of disease."
    return f"The deconfounded {estimate}. {results.view.describe_score(score)}"


def _list_failed_columns(results: Results) -> str:
    """Return the names of the further confounds that the signal did not survive, or an empty string."""
    checks = results.verdict["models"]["selected"].get("sensitivity_checks", [])
    return ", ".join(name for check in checks if not check["passed"] for name in check["columns"])


def _describe_confounding(results: Results) -> str:
    names = results.settings["confounds"]
    selected = results.scores.loc["selected"]
    if not names:
        return "No confound was balanced, so that is not known."
    scope = f"Balanced for {', '.join(names)}, and nothing else."
    if math.isnan(inflation := results.view.compute_inflation(selected)):
        return f"That cannot be told apart here. The confounds were {', '.join(names)}."
    contributions = sorted(results.verdict.get("attribution", {}).items(), key=lambda item: -abs(item[1]))
    formatted_contributions = ", ".join(
        f"{name} {contribution:+.2f}"
        for name, contribution in contributions
        if abs(contribution) >= MIN_CONTRIBUTION
    )
    amount = format_number(inflation) if inflation >= MIN_CONTRIBUTION else "nothing"
    breakdown = f" ({formatted_contributions})" if formatted_contributions else ""
    ordinary = format_number(selected[results.metric.key])
    return f"They add {amount} to the ordinary {results.metric.name} of {ordinary}{breakdown}. {scope}"


def _describe_added_value(results: Results) -> str:
    if not (names := ", ".join(results.config["clinical"])):
        return ""
    if results.clinical_comparisons.empty:
        return "That cannot be measured fairly here."
    gain = results.clinical_comparisons.iloc[0]
    answer = (
        "Yes."
        if gain["low"] > 0
        else "No."
        if gain["high"] < SMALLEST_RELEVANT_GAIN
        else "That was not shown."
    )
    if _list_failed_columns(results):
        answer = "Not if its signal is a confound."
    clinical, combined = map(format_number, results.scores["auc_deconfounded"][[CLINICAL, COMBINED]])
    return (
        f"{answer} The deconfounded AUC is {clinical} from {names}, and {combined} with MRI too: a gain of "
        f"{format_difference(gain, '95% interval ')}."
    )


def _compare_given_models(results: Results) -> str:
    """Return which model of --predictions is the best, or "" if there is only one."""
    pairs = results.model_comparisons
    if pairs.empty:
        return ""
    aucs = results.scores["auc_deconfounded"][pd.unique(pairs[["model", "other"]].to_numpy().ravel())]
    best = aucs.idxmax()
    win_count = (
        (pairs["model"] == best) & (pairs["low"] > 0) | (pairs["other"] == best) & (pairs["high"] < 0)
    ).sum()
    return (
        f"{best} scores highest ({format_number(aucs[best])}), and clearly beats {win_count} of the other "
        f"{len(aucs) - 1}. The verdict is for the first, {results.verdict['recommended_model']}."
    )


def _recommend_model(results: Results) -> str:
    if results.config["is_external"]:
        return _compare_given_models(results)
    name = results.verdict["recommended_model"]
    weights = results.ensemble_weights
    description = f"{name}, {MODEL_SPECS[name].description}"
    if len(weights) > 1:
        description = f"selected, an ensemble of {len(weights)} models, led by {name} ({weights[name]:.0%})"
    if results.config["is_scoring"]:
        return f"{description}. The verdict is for it."
    return f"{description}." if results.verdict["verdict"] == "signal" else "None yet."


def _iterate_next_steps(results: Results, checks: dict[str, Any]) -> Iterator[str]:
    scores = results.scores
    metric = results.metric
    compared = results.view.compared
    if (
        "quality-only" in scores.index
        and scores[f"{metric.deconfounded_key}_low"]["quality-only"] > metric.chance
    ):
        yield "Look at the worst scans, since the models may see their quality too."
    if SITE not in results.settings["confounds"]:
        yield "If the scans come from more than one scanner, name it with --site."
    if names := _list_failed_columns(results):
        yield f"Do not report this {metric.name}. Run the analysis again with {names} in --confounds."
    elif checks["verdict"] == "signal" and results.config["is_scoring"]:
        yield "Check the scores by site, sex and age before you rely on it."
    elif checks["verdict"] == "signal":
        yield "Think what else differs between the groups, such as medication, and add it to --confounds."
        yield "Then test it on other participants" + (
            " with --model." if results.has_output("model") else "."
        )
    elif checks["verdict"] == "confounded":
        yield f"Do not report the ordinary {metric.name}. Add {compared} who are alike in the confounds."
    elif checks["verdict"] == "no-signal":
        limit = format_number(scores[f"{metric.deconfounded_key}_high"]["selected"])
        yield f"Report that an {metric.name} above {limit} is unlikely with this analysis."
    else:
        yield f"Add {compared} from the same sites, who are alike in the confounds."
