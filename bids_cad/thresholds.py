"""The thresholds of the verdict, for the audit and the reports alike."""

from dataclasses import dataclass, replace

CHANCE = 0.5
SIGNIFICANCE = 0.05
# `no-signal` claims that the AUC is below this.
SMALLEST_RELEVANT_AUC = 0.6
# The models' probabilities assume this share of cases.
EQUAL_PRIORS = 0.5
# With equal priors, this probability weighs a missed case and a false alarm alike.
OPERATING_POINT = 0.5


@dataclass(frozen=True)
class Metric:
    """The measure of a task's scores.

    Attributes:
        key: the stem of its columns in scores.tsv.
        name: what sentences call it, after "an" or "the".
        smallest_relevant: `no-signal` claims that the deconfounded value is below this.
        relevant_margin: how far that is from `chance`, on the scale of the standard errors.
        overlap_problem: why there may be no deconfounded value. The confounds' names replace `{}`.
    """

    key: str
    name: str
    chance: float
    smallest_relevant: float
    relevant_margin: float
    overlap_problem: str

    @property
    def deconfounded_key(self) -> str:
        """The column of the headline score."""
        return f"{self.key}_deconfounded"


AUC = Metric(
    "auc",
    "AUC",
    CHANCE,
    SMALLEST_RELEVANT_AUC,
    SMALLEST_RELEVANT_AUC - CHANCE,
    "Too few cases and controls are alike in {}",
)
MEAN_AUC = replace(AUC, overlap_problem="Too few participants of different classes are alike in {}")
# A shift that gives an AUC of 0.6 explains 3% of the variance. The standard errors are of the correlation.
R2 = Metric(
    "r2",
    "R\N{SUPERSCRIPT TWO}",
    0,
    0.03,
    0.03**0.5,
    "Too few participants with different targets are alike in {}",
)
