"""The participants that a model is fitted on, or applied to."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bids_cad.audit.scorer import Scorer
from bids_cad.design_matrix import get_site_names
from bids_cad.disk_array import Array, split_rows
from bids_cad.splitting import encode_groups, has_relatives
from bids_cad.tasks import BINARY, PredictionTask

BATCH_VALUE_COUNT = 2**24
# A family with more members of one class than this at one site gives the harmonizer more than one.
MAX_CLOSE_RELATIVES = 4


@dataclass(frozen=True)
class Dataset:
    """A row of features, a label, confounds and a family for each participant. Indexing it selects rows.

    Attributes:
        source: a (participants, features) array, which may be on disk, and is read only on demand.
        rows: the rows of `source` that are in this dataset.
        y: the labels, as `task` has them. It is all zero where the labels are unknown.
        groups: rows with the same value are relatives, and share a fold.
    """

    source: Array
    rows: np.ndarray
    y: np.ndarray
    confounds: pd.DataFrame
    groups: np.ndarray
    participant_ids: np.ndarray
    task: PredictionTask = BINARY

    @classmethod
    def from_array(
        cls,
        X: Array,
        confounds: pd.DataFrame,
        groups: ArrayLike | None = None,
        y: np.ndarray | None = None,
        participant_ids: ArrayLike | None = None,
        task: PredictionTask = BINARY,
    ) -> Dataset:
        """Return all rows of `X`. By default they are unrelated, unlabelled, and named by their index."""
        rows = np.arange(len(X))
        return cls(
            X,
            rows,
            np.zeros(len(X), task.label_type) if y is None else y,
            confounds,
            encode_groups(groups, len(X)),
            rows if participant_ids is None else np.asarray(participant_ids),
            task,
        )

    def __getitem__(self, key: np.ndarray | slice) -> Dataset:
        return Dataset(
            self.source,
            self.rows[key],
            self.y[key],
            self.confounds.iloc[key],
            self.groups[key],
            self.participant_ids[key],
            self.task,
        )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def X(self) -> np.ndarray:
        """All the features, in memory."""
        return self.read_values()

    @property
    def is_reference(self) -> np.ndarray:
        """True for the harmonizer's rows: one of each class in each family, at each site that has controls.

        A harmonizer takes its rows to be independent. Relatives would make a site's mean look more certain
        than it is, so it would be shrunk too little, and its error would bias the cross-validated score
        downward.
        """
        sites = get_site_names(self.confounds)
        is_reference = np.isin(sites, sites[self.is_control])
        if has_relatives(self.groups):
            keys = [self.task.name_groups(pd.Series(self.y)).cat.codes, self.groups, sites]
            is_reference &= pd.Series(self.y).groupby(keys).cumcount().to_numpy() % MAX_CLOSE_RELATIVES == 0
        return is_reference

    @property
    def is_control(self) -> np.ndarray:
        """True for the rows from which a site's effect is estimated directly."""
        return self.task.find_controls(self.y)

    @property
    def strata(self) -> np.ndarray:
        """The classes over which a splitter spreads the folds."""
        return self.task.stratify(self.y)

    @property
    def regressors(self) -> np.ndarray:
        """The labels, as the regressors of a linear model of a feature."""
        return self.task.encode_effects(self.y)

    def build_scorer(self) -> Scorer:
        """Return the scorer of outputs for these rows."""
        return self.task.build_scorer(self.y, self.confounds, self.groups)

    def read_values(self, columns: slice = slice(None)) -> np.ndarray:
        """Return the features in `columns`."""
        return self.source[self.rows, columns]

    def iterate_batches(self) -> Iterator[Dataset]:
        """Yield consecutive subsets of the rows, each small enough to read at once."""
        batch_size = BATCH_VALUE_COUNT // self.source.shape[1] + 1
        return (self[rows] for rows in split_rows(len(self), batch_size))
