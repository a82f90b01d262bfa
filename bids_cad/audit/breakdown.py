"""The breakdown of a score: by the confound that inflates it, against other models, and by subgroup."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from itertools import combinations, pairwise, permutations

import numpy as np
import pandas as pd

from bids_cad.audit.scorer import Scorer
from bids_cad.design_matrix import is_age, is_continuous

# With more confounds, this many random orders and their reverses approximate the Shapley values.
MAX_EXHAUSTIVE_COUNT = 4
RANDOM_ORDERS = 3
AGE_BANDS = 3


def compute_attribution(scorer: Scorer, outputs: np.ndarray) -> dict[str, float]:
    """Return the drop in the score of `outputs` when each confound is balanced, averaged over their order.

    These are Shapley values, so they add up to the ordinary score less the part that the confounds leave.
    """
    names = list(scorer.confounds)

    @cache
    def compute_score(balanced: frozenset[str]) -> float:
        if not balanced:
            return scorer.estimate_ordinary(outputs).value
        confounds = scorer.confounds[[name for name in names if name in balanced]]
        return scorer.refit(slice(None), confounds).compute_remainder(outputs)

    rng = np.random.default_rng(0)
    random_orders = [rng.permutation(names).tolist() for _ in range(RANDOM_ORDERS)]
    orders = (
        list(permutations(names))
        if len(names) <= MAX_EXHAUSTIVE_COUNT
        else random_orders + [o[::-1] for o in random_orders]
    )
    contributions = dict.fromkeys(names, 0.0)
    for order in orders:
        steps = pairwise(compute_score(frozenset(order[:count])) for count in range(len(order) + 1))
        for name, (before, after) in zip(order, steps, strict=True):
            contributions[name] += (before - after) / len(orders)
    return contributions


def compare_models(
    scorer: Scorer,
    outputs: Mapping[str, np.ndarray],
    is_frozen: bool = False,
    pairs: Iterable[tuple[str, str]] | None = None,
) -> pd.DataFrame:
    """Return the paired difference in deconfounded score of `pairs` of the models in `outputs`, by default
    all.
    """
    rows = []
    for model, other in combinations(outputs, 2) if pairs is None else pairs:
        difference = scorer.estimate_difference(outputs[model], outputs[other], is_frozen)
        rows.append((model, other, difference.value, difference.low, difference.high))
    return pd.DataFrame(rows, columns=["model", "other", "difference", "low", "high"])


def score_subgroups(scorer: Scorer, outputs: np.ndarray, is_frozen: bool = False) -> pd.DataFrame:
    """Return the scores of `outputs` for each level of a confound, and each age tertile."""
    return pd.DataFrame(
        {"confound": name, "level": level, **scorer.summarize_subgroup(outputs, rows, is_frozen)}
        for name, level, rows in _iterate_subgroups(scorer.confounds)
    )


def _iterate_subgroups(confounds: pd.DataFrame) -> Iterator[tuple[object, str, np.ndarray]]:
    for name, values in confounds.loc[:, confounds.nunique() > 1].items():
        if not is_continuous(values):
            yield from ((name, level, (values == level).to_numpy()) for level in sorted(set(values)))
        elif is_age(name):
            for _, ages in values.groupby(pd.qcut(values, AGE_BANDS, labels=False, duplicates="drop")):
                yield name, f"{ages.min():.3g} to {ages.max():.3g}", values.index.isin(ages.index)
