"""How often the outer cross-validation is repeated, and with which models, seeds and folds."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from sklearn.model_selection import ParameterGrid

from bids_cad.audit.scorer import MIN_EFFECTIVE_N
from bids_cad.classifiers.registry import InputType, ModelSpec, select_specs
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.options import MAX_SEED, TrainingOptions
from bids_cad.splitting import make_splitter

# The AUC's variance over seeds falls in proportion to the effective sample size times the repeats. By
# default, that product is at least this, up to a limit on the repeats of a small cohort.
MIN_PREDICTION_COUNT = 3600
MAX_DEFAULT_REPEATS = 60
# The inner cross-validation takes most of a repeat's time, so it runs in one of this many.
TUNING_INTERVAL = 6


@dataclass(frozen=True, repr=False)
class RepeatSchedule:
    """The repeats for `dataset`. The first ones are tuned, and the rest refit `untuned_models` alone.

    Attributes:
        effective_n: the effective sample size of `dataset`, which sets the default number of repeats.
    """

    dataset: Dataset
    options: TrainingOptions
    effective_n: float

    @cached_property
    def untuned_models(self) -> tuple[ModelSpec, ...]:
        """The table models that have no hyperparameter to choose."""
        specs = select_specs(self.options.models, InputType.TABLES)
        return tuple(spec for spec in specs if len(ParameterGrid(spec.param_grid)) == 1)

    @cached_property
    def folds(self) -> list[np.ndarray]:
        """Each participant's fold, in each repeat."""
        dataset = self.dataset
        seeds = map(self.get_seed, range(max(map(self.count_repeats, InputType))))
        splitters = (make_splitter("outer", seed) for seed in seeds)
        return [
            splitter.assign_folds(dataset.confounds, dataset.strata, dataset.groups) for splitter in splitters
        ]

    def count_repeats(self, input_type: InputType) -> int:
        """Return the number of repeats for the models of `input_type`."""
        if input_type is InputType.IMAGES:
            return self.options.image_repeat_count
        if self.options.repeat_count:
            return self.options.repeat_count
        if self.effective_n < MIN_EFFECTIVE_N:
            # There is no deconfounded AUC to stabilize.
            return 1
        return min(math.ceil(MIN_PREDICTION_COUNT / self.effective_n), MAX_DEFAULT_REPEATS)

    def list_tuned_repeats(self, input_type: InputType) -> range:
        """Return the repeats in which all models of `input_type` are tuned and fitted."""
        interval = TUNING_INTERVAL if input_type is InputType.TABLES and self.untuned_models else 1
        return range(math.ceil(self.count_repeats(input_type) / interval))

    def list_untuned_repeats(self) -> range:
        """Return the repeats that have no inner cross-validation."""
        return range(len(self.list_tuned_repeats(InputType.TABLES)), self.count_repeats(InputType.TABLES))

    def get_seed(self, repeat: int) -> int:
        """Return the seed of `repeat`. It is drawn, so that runs with consecutive seeds share no repeat."""
        seed = self.options.random_state
        return int(np.random.default_rng([seed, repeat]).integers(MAX_SEED)) if repeat else seed
