"""The main findings of a run with a saved model."""

import pandas as pd

from bids_cad.reports.pages import format_number
from bids_cad.reports.results import Results

FLAG_DESCRIPTIONS = {
    "unseen_site": "from a site that training did not see",
    "age_out_of_range": "outside the training ages",
    "unusual_features": "with unusual features",
    "in_training": "in the training cohort",
    "related_to_training": "related to a training participant, or a rescan of one",
    "related_to_calibration": "related to a calibration control",
}
LISTED_REASON_COUNT = 10
LISTED_ID_COUNT = 5
LISTED_SITE_COUNT = 5


def build_scoring_findings(results: Results) -> dict[str, str]:
    """Return the answers about the scored participants and the model in `results`, by question."""
    scoring = results.scoring
    scored = results.read_table("predictions").query("model == 'selected'")
    flagged = "; ".join(
        f"{scored[flag].sum()} {description}"
        for flag, description in FLAG_DESCRIPTIONS.items()
        if flag in scored and scored[flag].any()
    )
    summary = (
        f"{len(scored)} of {len(results.cohort)} participants, in predictions.tsv. "
        f"Flagged: {flagged or 'none'}."
    )
    if scoring["model"]["cross_validation"]["selected"]["verdict"] != "signal":
        summary += " No signal was shown in training, so no one score should be relied on."
    elif len(scored) == 1:
        summary += f" {results.view.describe_participant(scored.iloc[0])}"
    if uncalibrated_sites := [
        site["site"] for site in scoring["sites"] if not site["is_known"] and not site["controls"]
    ]:
        if len(uncalibrated_sites) > LISTED_SITE_COUNT:
            uncalibrated_sites[LISTED_SITE_COUNT:] = ["..."]
        summary += f" No control calibrated {', '.join(uncalibrated_sites)}, so scores there may be shifted."
    unscored = results.cohort[~results.cohort["included"]]
    return {
        "Who was scored?": summary,
        **({"Who has no score?": _describe_unscored(unscored)} if len(unscored) else {}),
        "Is this a validation?": _describe_validation(results),
        "How did it do in training?": _describe_training(results),
    }


def _describe_unscored(unscored: pd.DataFrame) -> str:
    """Return the participant IDs for each reason in `unscored`, which has rows of cohort.tsv."""
    sentences = []
    for reason, ids in unscored.groupby("reason")["participant_id"]:
        listed_ids = ", ".join(ids[:LISTED_ID_COUNT])
        if len(ids) > LISTED_ID_COUNT:
            listed_ids += f" and {len(ids) - LISTED_ID_COUNT} more"
        sentences.append(f"{listed_ids}. {reason}")
    if len(sentences) > LISTED_REASON_COUNT:
        sentences[LISTED_REASON_COUNT:] = ["The others are in cohort.tsv."]
    return " ".join(sentences)


def _describe_validation(results: Results) -> str:
    scoring = results.scoring
    if not results.has_output("verdict"):
        needed = " and ".join(f"5 {name}" for name in results.task.stratum_names[::-1])
        return f"No. That needs {needed} with labels, who were not used in training or calibration."
    if scoring["external"]:
        return "Yes, an external one: no participant was in the training cohort."
    if scoring["has_training_cohort"]:
        return (
            f"Yes, but not an external one. {scoring['in_training']} participants were in training, or "
            "are relatives or rescans of one who was. They are not counted."
        )
    return (
        "Yes, but it cannot be called external: the model's own cohort.tsv is not beside "
        "its directory, so any participant may have been in training."
    )


def _describe_training(results: Results) -> str:
    model = results.scoring["model"]
    scores = model["cross_validation"]["selected"]
    noun = "simulated participants" if model["is_simulated"] else "participants"
    return (
        f"In {scores['n']} {noun}, the cross-validated deconfounded {results.metric.name} was "
        f"{format_number(scores[results.metric.deconfounded_key])}, and the verdict was {scores['verdict']}."
    )
