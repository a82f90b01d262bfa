"""What to train, and how. The command line imports this module, so it imports no numerical library."""

from dataclasses import dataclass

from bids_cad.classifiers.registry import ModelSpec

MAX_SEED = 2**31 - 1
MAX_REPEATS = 100


@dataclass(frozen=True)
class TrainingOptions:
    """The settings that every fold shares.

    Attributes:
        models: the members of the ensemble `selected`.
        harmonization: a key of `HARMONIZERS`.
        weighting: `overlap` to train with the overlap weights, or `classes` to balance only the classes.
        t_threshold: the image models' mask, or None to choose it inside each training fold.
        random_state: the seed of the folds and of all training.
        holds_out_networks: whether to test the networks on held-out sites too.
        repeat_count: the repeats of the table models' cross-validation, or None to choose it by cohort size.
        image_repeat_count: the same for the image models.
    """

    models: tuple[ModelSpec, ...]
    harmonization: str = "shrink"
    weighting: str = "overlap"
    t_threshold: float | None = None
    random_state: int = 0
    holds_out_networks: bool = False
    repeat_count: int | None = None
    image_repeat_count: int = 1
