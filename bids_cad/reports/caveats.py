"""Why a model should not answer for a participant, and what could make its answer wrong."""

from collections.abc import Iterator, Mapping
from typing import Any

VERDICT_PROBLEMS = {
    "confounded": "what it learned was mainly site, age or another confound",
    "no-signal": "it did no better than chance",
    "inconclusive": "it was not shown to do better than chance",
}


def explain_refusal(participant: Mapping[str, Any], verdict: str) -> str:
    """Return why `participant`, a row of cohort.tsv, gets no answer from a model with `verdict`, or ""."""
    if not participant["included"]:
        return str(participant["reason"])
    if verdict in VERDICT_PROBLEMS:
        return (
            f"In its cross-validation the model's verdict was {verdict}: {VERDICT_PROBLEMS[verdict]}. "
            "Its score says nothing reliable about one participant."
        )
    return ""


def iterate_caveats(
    flags: Mapping[str, Any], missing_count: int, model: Mapping[str, Any], passed_qc: bool
) -> Iterator[str]:
    """Yield what is particular to one participant's score.

    Args:
        flags: the participant's row of predictions.tsv.
        missing_count: the number of features that the participant lacks.
        model: the saved model's metadata.
    """
    if model["is_simulated"]:
        yield "The model was trained on simulated data, and knows nothing of real patients."
    if not passed_qc:
        yield "The scan fails quality control, and was kept by --qc-override."
    if flags.get("in_training"):
        yield "The model was trained on this participant, so the score is too confident."
    if flags.get("related_to_training"):
        yield "A relative, or another scan of this participant, was in training, which can bias the score."
    if flags.get("unseen_site") and not flags.get("site_calibrated"):
        yield (
            "This site was not in training, and no control calibrated it. Its scanner can shift the score "
            "and every z-score."
        )
    if flags.get("age_out_of_range"):
        yield "The participant is younger or older than everyone in training, so the model extrapolates."
    if flags.get("unusual_features"):
        yield "The measurements are unlike any in training. Severe disease or a bad scan can do that."
    if missing_count:
        yield f"Missing measurements ({missing_count}) were imputed."
