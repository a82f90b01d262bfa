"""Everything that an evaluation finds."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from bids_cad.evaluation.folds import FoldResult


@dataclass(frozen=True, repr=False)
class EvaluationResult:
    """Each table has the content of the output file of its name, and is None where that file is not written.

    Attributes:
        verdict: the content of verdict.json, with NaN for null.
        selected_outputs: the outputs of `selected`, as the task has them.
        folds: what each outer fold of the first repeat chose. It is None for scores that were given.
        fold_results: each model's predictions and explanation in each of those folds.
        final_models: the models refitted on all participants, by their input type.
    """

    scores: pd.DataFrame
    predictions: pd.DataFrame
    verdict: dict[str, Any]
    weights: pd.DataFrame
    predictability: pd.DataFrame
    predictability_images: pd.DataFrame | None
    held_out_sites: pd.DataFrame | None
    subgroups: pd.DataFrame | None
    comparisons: pd.DataFrame | None
    pairs: pd.DataFrame | None
    confusion: pd.DataFrame | None
    selected_outputs: np.ndarray
    folds: pd.DataFrame | None = None
    fold_results: list[FoldResult] = field(default_factory=list)
    final_models: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        headline = self.scores.iloc[0]
        key = next(name for name in self.scores if name.endswith("_deconfounded"))
        return f"EvaluationResult(verdict={headline['verdict']!r}, {key}={headline[key]:.3f})"
