"""Does a signal survive balancing the confounds that the headline score leaves out?"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from bids_cad.audit.scorer import Scorer, Statistic
from bids_cad.audit.verdict import is_mostly_lost
from bids_cad.design_matrix import SITE


@dataclass(frozen=True)
class SensitivityCheck:
    """Balances `extra_confounds` as well as those of `scorer`, among the participants who have values for
    them.

    With `is_certain` they are known to be confounds, so a signal must survive them. Otherwise they may be
    consequences of the disease, and only a signal that mostly goes is put in doubt.
    """

    scorer: Scorer
    extra_confounds: pd.DataFrame
    is_certain: bool

    @cached_property
    def _rows(self) -> np.ndarray:
        return self.extra_confounds.notna().all(axis=1).to_numpy()

    @cached_property
    def _balanced_scorer(self) -> Scorer:
        confounds = self.scorer.confounds
        extra = self.extra_confounds.add_prefix("extra ").set_axis(confounds.index)
        if SITE not in confounds and len(categories := extra.select_dtypes(exclude="number").columns):
            # As a site, a level that has one class gets no weight at all.
            extra = extra.rename(columns={extra[categories].nunique().idxmax(): SITE})
        return self.scorer.refit(self._rows, pd.concat([confounds, extra], axis=1))

    def estimate_score(self, outputs: np.ndarray, is_frozen: bool = False) -> Statistic:
        """Return the deconfounded score of `outputs`, with the extra confounds balanced too."""
        return self._balanced_scorer.estimate_deconfounded(outputs[self._rows], is_frozen)

    def overrule_signal(self, headline: float, balanced: Statistic) -> tuple[str, str] | None:
        """Return the verdict and reason that replace `signal`, or None if `balanced` upholds `headline`."""
        names = ", ".join(self.extra_confounds)
        metric = self.scorer.metric
        if balanced.low > metric.chance:
            return None
        is_lost = is_mostly_lost(headline, balanced.value, metric.chance)
        outcome = (
            f"Once balanced for {names} too, the {metric.name} is {balanced.value:.2f}, which may be chance."
        )
        if not self.is_certain:
            advice = "If that is a confound, name it in --confounds, and if not, in --ignore-columns."
            return ("inconclusive", f"{outcome} {advice}") if is_lost else None
        if math.isnan(balanced.value):
            return "inconclusive", f"{metric.overlap_problem.format(names)} to rule it out as the cause."
        return "confounded" if is_lost else "inconclusive", outcome


def build_checks(scorer: Scorer, omitted: pd.DataFrame, suspects: pd.DataFrame) -> list[SensitivityCheck]:
    """Return one check of all `omitted` confounds together, and one for each of `suspects`."""
    checks = [SensitivityCheck(scorer, omitted, True)] if len(omitted.columns) else []
    return checks + [SensitivityCheck(scorer, suspects[[name]], False) for name in suspects]
