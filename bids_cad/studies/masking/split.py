"""The training, validation and test sets of one permutation, and the scoring of a model on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bids_cad.audit.auc import compute_ordinary_auc
from bids_cad.splitting import make_splitter

SETS = ("train", "validation", "test")
Row = dict[str, Any]


@dataclass(frozen=True)
class Split:
    """Each set is an array of row indices of the cohort, with equally many cases and controls."""

    permutation: int
    labels: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    seed: int

    @classmethod
    def draw(cls, labels: np.ndarray, seed: int, permutation: int, groups: np.ndarray | None = None) -> Split:
        """Split 60/20/20 by whole `groups`. The surplus of the larger class of `labels` is in no set.

        `seed` and the index `permutation` together determine the split.
        """
        rng = np.random.default_rng([seed, permutation])
        no_confounds = pd.DataFrame(index=range(len(labels)))
        (train, test), (_, validation) = make_splitter("holdout", rng).split(no_confounds, labels, groups)
        return cls(permutation, labels, train, validation, test, int(rng.integers(2**31)))

    def score_model(
        self,
        configuration: str,
        setting: float,
        voxel_count: int,
        compute_scores: Callable[[np.ndarray], np.ndarray],
    ) -> Row:
        """Return the row of trainings.tsv for a model of `configuration` with `voxel_count` inputs.

        `setting` is its threshold, probability or penalty. `compute_scores` maps row indices to decision
        values, which are positive for a predicted case.
        """
        row = {"configuration": configuration, "permutation": self.permutation, "setting": setting}
        row |= {"voxels": voxel_count, "epochs": math.nan}
        for name in SETS:
            indices = getattr(self, name)
            scores = compute_scores(indices)
            labels = self.labels[indices]
            row[f"{name}_accuracy"] = ((scores > 0) == labels).mean()
            row[f"{name}_auc"] = compute_ordinary_auc(labels, scores).value
        return row
