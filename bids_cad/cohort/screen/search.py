"""Find the confounds and the family IDs among the unused columns, from their values alone.

A confound is related to the diagnosis, and predicts the features among the controls, given the confounds that
are known. A consequence of the disease meets the first condition only. Without controls the two cannot be
told apart, so a column that a disease could cause is never more than a suspect.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from bids_cad.cohort.columns.vocabulary import Kind
from bids_cad.cohort.families import drop_placeholders
from bids_cad.cohort.screen.dependence import DiagnosisTest, Evidence, FeatureTest
from bids_cad.design_matrix import is_continuous

# No disease causes these. So they are tested among the cases too, and at the usual level.
NUISANCE_KINDS = (
    Kind.SITE,
    Kind.ACQUISITION,
    Kind.QUALITY,
    Kind.AGE,
    Kind.SEX,
    Kind.HEAD_SIZE,
    Kind.HEAD_SCALE,
)
SCANNER_KINDS = (Kind.SITE, Kind.ACQUISITION)
# These are known to affect the brain. The more closely one follows the diagnosis, the less it varies within a
# class, so the test on the features fails just when it matters most.
PRESUMED_KINDS = (Kind.AGE, Kind.SEX, Kind.HEAD_SIZE, Kind.HEAD_SCALE)
SIGNIFICANCE = 0.05
# For all the other columns together: any may be a symptom score, and balancing that removes the disease.
STRICT_SIGNIFICANCE = 0.01
FAMILY_SIGNIFICANCE = 0.001
MIN_CLASS_SIZE = 5
MIN_MEAN_LEVEL_SIZE = 4
MAX_LEVEL_COUNT = 500
# Whole numbers are codes only if they predict the features this much better as categories.
CODE_MARGIN = 1.5
MAX_MEAN_FAMILY_SIZE = 5
# Each confound multiplies the terms of the propensity model.
MAX_CONFOUND_COUNT = 5
# A column with fewer values in either class would cost too many participants to balance.
MIN_COMPLETENESS = 0.9
COPY_CORRELATION = 0.99


@dataclass(frozen=True)
class Candidate:
    """An unused column. `readings` has its values as numbers, as categories, or both for whole numbers."""

    name: str
    kind: Kind
    readings: list[pd.Series]

    def select_rows(self, rows: np.ndarray) -> Candidate:
        """Return the candidate for the participants in the boolean mask `rows`."""
        return Candidate(
            self.name, self.kind, [values[rows].reset_index(drop=True) for values in self.readings]
        )


@dataclass(frozen=True)
class Target:
    """The `regressors` of the labels.

    `is_case` marks all but the first class, or the upper half of a number.
    """

    is_case: np.ndarray
    regressors: np.ndarray
    has_controls: bool


@dataclass
class ScreenResult:
    """`confounds`, `suspects` and `presumed` give the index of the reading to use, by column name."""

    confounds: dict[str, int] = field(default_factory=dict)
    suspects: dict[str, int] = field(default_factory=dict)
    """Columns that may be confounds, and that cannot be balanced without doing harm if they are not."""
    presumed: dict[str, int] = field(default_factory=dict)
    """Columns of `PRESUMED_KINDS` that are related to the diagnosis, but not clearly to the features."""
    reasons: dict[str, str] = field(default_factory=dict)
    """A sentence for each column that could be tested."""


def find_family_columns(
    candidates: list[Candidate], features: np.ndarray, target: Target, confounds: pd.DataFrame
) -> dict[str, float]:
    """Return the `candidates` that divide the rows into small groups with alike `features`, with p values."""
    test = FeatureTest(features, target.regressors, confounds)
    p_values = {}
    for candidate in candidates:
        values = candidate.readings[0]
        if values.count() == values.nunique():
            continue
        # A placeholder for "no family" would otherwise count as one large group.
        values = values.where(values.index.isin(drop_placeholders(candidate.readings[-1])[0].index))
        if 1 < values.count() / max(values.nunique(), 1) <= MAX_MEAN_FAMILY_SIZE:
            p_values[candidate.name] = test.compare_relatives(values)
    return {
        name: p_value for name, p_value in p_values.items() if p_value * len(p_values) < FAMILY_SIGNIFICANCE
    }


def screen_confounds(
    candidates: list[Candidate], features: np.ndarray, target: Target, confounds: pd.DataFrame
) -> ScreenResult:
    """Test each of `candidates` given `confounds`. The rows must be unrelated participants.

    The strongest confound joins the known ones, and the others are tested again. So of several
    redundant columns, one is found.
    """
    result = ScreenResult()
    if min(target.is_case.sum(), (~target.is_case).sum()) < MIN_CLASS_SIZE:
        return result
    remaining = candidates
    while remaining:
        findings = _SearchPass(features, target, confounds, result).find_confounds(remaining)
        if not findings:
            break
        if len(result.confounds) == MAX_CONFOUND_COUNT:
            result.suspects |= {candidate.name: index for candidate, index in findings}
            break
        strongest, index = findings[0]
        result.confounds[strongest.name] = index
        confounds = confounds.assign(**{f"found {strongest.name}": _fill_missing(strongest.readings[index])})
        # A weak confound can be detected only once a strong one is accounted for.
        remaining = [
            candidate for candidate in remaining if candidate.name not in result.confounds | result.suspects
        ]
    return result


@dataclass(frozen=True)
class _SearchPass:
    """One pass over the candidates, given `confounds`. It writes reasons and suspects to `result`."""

    features: np.ndarray
    target: Target
    confounds: pd.DataFrame
    result: ScreenResult

    def find_confounds(self, candidates: list[Candidate]) -> list[tuple[Candidate, int]]:
        """Return each confound with the index of its reading, strongest first."""
        related = list(self._find_related(candidates))
        self.result.presumed.clear()
        strict_count = sum(candidate.kind not in NUISANCE_KINDS for candidate, _ in related)
        findings = []
        for candidate, indices in related:
            is_nuisance = candidate.kind in NUISANCE_KINDS
            alpha = SIGNIFICANCE if is_nuisance else STRICT_SIGNIFICANCE / strict_count
            index, evidence, reason = self._test_features(candidate, indices, alpha)
            values = candidate.readings[index]
            may_be_consequence = candidate.kind is Kind.SCORE or not (is_nuisance or self.target.has_controls)
            if evidence.p_value < alpha and may_be_consequence:
                self.result.suspects[candidate.name] = index
                reason += " It may be a consequence of the disease, so it is not balanced."
            elif evidence.p_value < alpha and self._is_complete(values):
                findings.append((evidence.strength, candidate, index))
            elif evidence.p_value < alpha:
                self.result.suspects[candidate.name] = index
                reason += " Too many of its values are missing to balance it."
            elif candidate.kind in PRESUMED_KINDS and self._is_complete(values):
                self.result.presumed[candidate.name] = index
                reason = "It is related to the diagnosis, and is known to affect the brain."
            elif (
                candidate.kind is Kind.UNKNOWN
                and (case_index := self._test_cases(candidate, indices, alpha)) is not None
            ):
                self.result.suspects[candidate.name] = case_index
                reason = "It predicts the features among the cases, as a scanner or a subtype would."
            self.result.reasons[candidate.name] = reason
        return [
            (candidate, index) for _, candidate, index in sorted(findings, key=lambda finding: -finding[0])
        ]

    def _find_related(self, candidates: list[Candidate]) -> Iterator[tuple[Candidate, list[int]]]:
        """Yield each candidate that is related to the diagnosis, with its testable readings' indices."""
        test = DiagnosisTest(self.target.regressors, self.confounds)
        for candidate in candidates:
            p_values = {
                index: test.run(values).p_value
                for index, values in enumerate(candidate.readings)
                if _is_testable(values)
            }
            if not p_values:
                continue
            if not any(p_value < SIGNIFICANCE for p_value in p_values.values()):
                self.result.reasons[candidate.name] = (
                    "It is not related to the diagnosis, given the confounds."
                )
            elif self._is_copy(candidate.readings[0]):
                self.result.reasons[candidate.name] = "It repeats a confound."
            else:
                yield candidate, list(p_values)

    def _test_features(
        self, candidate: Candidate, indices: list[int], alpha: float
    ) -> tuple[int, Evidence, str]:
        """Return which reading in `indices` best predicts the features, its evidence, and the reason."""
        if candidate.kind in SCANNER_KINDS and self._separates_classes(candidate.readings[indices[-1]]):
            reason = (
                "It describes the scanner, and most cases or most controls have values that the others lack."
            )
            return indices[-1], Evidence(0, math.inf), reason
        is_pooled = candidate.kind in NUISANCE_KINDS or not self.target.has_controls
        run_test = self._pooled_test.run if is_pooled else self._test_controls
        results = {index: run_test(candidate.readings[index]) for index in indices}
        index = max(results, key=lambda index: results[index].strength / (CODE_MARGIN if index else 1))
        evidence = Evidence(results[index].p_value * len(results), results[index].strength)
        population = "within the classes" if is_pooled else "among the controls"
        if evidence.p_value < alpha:
            outcome = f"and predicts the features {population} (p = {max(evidence.p_value, 1e-300):.1g})"
        else:
            outcome = f"but does not predict the features {population}"
        return index, evidence, f"It is related to the diagnosis, {outcome}."

    def _test_controls(self, values: pd.Series) -> Evidence:
        """Test the controls along the cases' direction: a confound has the same effect in both classes."""
        direction = (
            self._case_test.fit_direction(values[self.target.is_case]) if is_continuous(values) else None
        )
        return self._control_test.run(values[~self.target.is_case], direction)

    def _test_cases(self, candidate: Candidate, indices: list[int], alpha: float) -> int | None:
        """Return the index of a reading that predicts the cases' features, as a case-only scanner does."""
        values = candidate.readings[indices[-1]]
        if is_continuous(values):
            return None
        case_values = values[self.target.is_case]
        is_shared = case_values.isin(values[~self.target.is_case].dropna())
        if min(is_shared.sum(), (case_values.notna() & ~is_shared).sum()) < MIN_CLASS_SIZE:
            return None
        return indices[-1] if self._case_test.run(case_values).p_value < alpha else None

    @cached_property
    def _pooled_test(self) -> FeatureTest:
        return FeatureTest(self.features, self.target.regressors, self.confounds)

    @cached_property
    def _control_test(self) -> FeatureTest:
        return self._build_test(~self.target.is_case)

    @cached_property
    def _case_test(self) -> FeatureTest:
        return self._build_test(self.target.is_case)

    def _build_test(self, rows: np.ndarray) -> FeatureTest:
        return FeatureTest(self.features[rows], self.target.regressors[rows], self.confounds[rows])

    def _is_complete(self, values: pd.Series) -> bool:
        return bool(values.notna().groupby(self.target.is_case).mean().min() >= MIN_COMPLETENESS)

    def _is_copy(self, values: pd.Series) -> bool:
        return is_continuous(values) and any(
            abs(values.corr(confound, method="spearman")) > COPY_CORRELATION
            for _, confound in self.confounds.items()
            if is_continuous(confound) and confound[values.notna()].nunique() > 1
        )

    def _separates_classes(self, values: pd.Series) -> bool:
        if is_continuous(values):
            return False
        counts = pd.crosstab(values.to_numpy(), self.target.is_case)
        unshared = counts[(counts == 0).any(axis=1) & (counts.sum(axis=1) >= MIN_CLASS_SIZE)]
        return bool((unshared.sum() > counts.sum() / 2).any())


def _is_testable(values: pd.Series) -> bool:
    level_count = values.nunique()
    max_level_count = min(values.count() / MIN_MEAN_LEVEL_SIZE, MAX_LEVEL_COUNT)
    return level_count > 1 and (is_continuous(values) or level_count <= max_level_count)


def _fill_missing(values: pd.Series) -> pd.Series:
    return values.fillna(values.median() if is_continuous(values) else values.mode()[0])
