"""The checks that the headline model failed, as sentences for the first screen."""

from collections.abc import Iterator

import pandas as pd

from bids_cad.reports.pages import format_number
from bids_cad.reports.results import Results
from bids_cad.thresholds import SIGNIFICANCE

MAX_LISTED_CONFOUNDS = 4


def describe_failed_checks(results: Results) -> str:
    """Return a sentence, with its figures, for each check that `selected` failed in `results`."""
    return " ".join(_iterate_failures(results))


def _iterate_failures(results: Results) -> Iterator[str]:
    checks = results.verdict["models"]["selected"]
    scores = results.scores
    metric = results.metric
    key = metric.deconfounded_key
    for check in checks.get("sensitivity_checks", []):
        if not check["passed"]:
            yield f"The signal does not survive balancing {', '.join(check['columns'])}."
    if names := checks.get("confounds_predictable"):
        yield _describe_predictable_confounds(results, names)
    for name in checks.get("misled_by", [])[:MAX_LISTED_CONFOUNDS]:
        auc = format_number(checks["against_the_grain"][name]["auc"])
        yield f"Where {name} is typical of the other group, the AUC falls to {auc}."
    if (held_out := checks.get("held_out_sites")) and checks["verdict"] == "signal":
        low = held_out[f"{key}_low"]
        if pd.notna(low) and low <= metric.chance:
            score = format_number(held_out[key])
            yield f"At held-out sites the {metric.name} is {score}, which may be chance."
    for name, subject in (
        ("quality-only", "Scan quality alone"),
        ("confounds-only", "Despite the weights, a model of the confounds alone"),
    ):
        if name in scores.index and scores[f"{key}_low"][name] > metric.chance:
            score = format_number(scores[key][name])
            yield f"{subject} {results.view.achievement}, with an {metric.name} of {score}."
    if (p := results.verdict.get("exclusions_p", {}).get("label", 1)) < SIGNIFICANCE:
        yield f"Quality control fails one group more often (p = {p:.2g})."


def _describe_predictable_confounds(results: Results, names: list[str]) -> str:
    table = results.predictability_by_input
    table = table[table["harmonization"] == results.config["harmonization"]]
    gains = (table["mean"] - table["chance"]) * table["metric"].map({"bac": 1, "fuv": -1})
    best_rows = table.loc[gains.groupby(table["confound"]).idxmax()].set_index("confound")
    phrases = [
        f"{name} (balanced accuracy {row['mean']:.2f}, against a chance of {row['chance']:.2f})"
        if row["metric"] == "bac"
        else f"{name} ({1 - row['mean']:.0%} of its variance)"
        for name, row in best_rows.loc[names[:MAX_LISTED_CONFOUNDS]].iterrows()
    ]
    if len(names) > MAX_LISTED_CONFOUNDS:
        phrases.append(f"and {len(names) - MAX_LISTED_CONFOUNDS} more")
    return (
        f"What the model sees still predicts {', '.join(phrases)}. The deconfounded {results.metric.name} "
        "allows for that, but a participant's score does not."
    )
