"""The limits of the quality control (QC) metrics.

They detect failed processing, and are wide enough that a scan with severe atrophy passes.
"""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Limit:
    """The inclusive range in which a QC metric passes, and the message for a value outside it."""

    low: float
    high: float
    failure_message: str
    prerequisites: tuple[str, ...] = ()
    """The metrics that must pass for this one to be judged."""


# The measures that compare regions or hemispheres mean nothing if one of these fails.
WHOLE_T1W_BRAIN = ("coverage", "cut_area_mm2", "grey_to_white")
LIMITS = {
    "coverage": Limit(0.985, math.inf, "Part of the brain is outside the image"),
    "cut_area_mm2": Limit(0, 2500, "The edge of the image cuts through the brain"),
    "turn_degrees": Limit(0, 75, "The head does not lie as the header says, so left and right are in doubt"),
    "grey_to_white": Limit(0, 0.96, "The contrast is not T1-weighted: grey matter is not darker than white"),
    "enhancement": Limit(
        0, 1.1, "The veins are bright, as after a gadolinium contrast agent", WHOLE_T1W_BRAIN
    ),
    "mass_asymmetry": Limit(
        0, 0.5, "One hemisphere may have a mass lesion, such as a tumour", WHOLE_T1W_BRAIN
    ),
    "cyst_asymmetry": Limit(
        0, 0.4, "One hemisphere may have a cystic mass lesion or a cavity", WHOLE_T1W_BRAIN
    ),
    "template_correlation": Limit(0.8, math.inf, "The registered brain does not match the template"),
    "folded_voxels": Limit(0, 0, "The warp folds"),
    "contrast_to_noise": Limit(2, math.inf, "Grey and white matter can hardly be told apart"),
    "brain_ml": Limit(550, 2000, "The brain's volume is not plausible"),
    "grey_matter_share": Limit(0.3, 0.8, "The share of grey matter is not plausible"),
    "brain_to_etiv": Limit(0.45, 0.95, "The head size does not fit the brain"),
}
# FNIRT's warp is more regularized: its successes correlate no better than the torch engine's failures.
FSL_LIMITS = LIMITS | {"template_correlation": replace(LIMITS["template_correlation"], low=0.5)}
LIMITS_BY_ENGINE = {"torch": LIMITS, "fsl": FSL_LIMITS}


def find_qc_failures(metrics: dict[str, float], engine: str = "torch") -> list[str]:
    """Return one sentence for each of `metrics` that is outside its limits for the registration `engine`.

    A metric that could not be computed is NaN, and passes.
    """
    limits = LIMITS_BY_ENGINE[engine]
    failures = {
        name: limit
        for name, limit in limits.items()
        if metrics[name] < limit.low or metrics[name] > limit.high
    }
    reasons = []
    for name, limit in failures.items():
        if failures.keys().isdisjoint(limit.prerequisites):
            bound = f"under {limit.low:g}" if metrics[name] < limit.low else f"over {limit.high:g}"
            reasons.append(f"{limit.failure_message} ({name} is {metrics[name]:.4g}, {bound}).")
    return reasons
