"""Detection of new participants who were in a model's training cohort, or are related to one who was."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from bids_cad.cohort.columns.names import is_sex
from bids_cad.cohort.columns.variables import DECLARED_FAMILY
from bids_cad.cohort.feature_loader import MIN_VALUES_OF_A_COPY
from bids_cad.cohort.similarity import match_reference_rows
from bids_cad.cohort.tables.values import get_level_key
from bids_cad.derivatives.group import OUTPUT_FILENAMES
from bids_cad.derivatives.writing import read_tsv
from bids_cad.design_matrix import SITE
from bids_cad.inference.metadata import ModelMetadata, compute_cohort_sha256

log = logging.getLogger(__name__)
# Two studies may both number from sub-01. About half of the shared IDs then differ in sex, whereas none would
# for the same participants, and all would after recoding.
UNRELATED_MISMATCH_RANGE = (0.25, 0.75)
MIN_MISMATCH_COUNT = 3


def find_training_overlap(
    analysis_directory: Path,
    metadata: ModelMetadata,
    participants: pd.DataFrame,
    confounds: pd.DataFrame,
    features: pd.DataFrame,
) -> pd.DataFrame | None:
    """Return the flags `in_training` and `related_to_training` for `participants`, rows of cohort.tsv.

    A participant is in training by ID, or by having the same `features`. A relative has a family ID from
    training, or the features of a rescan or twin given `confounds`. Returns None if `analysis_directory`
    lacks the cohort.tsv of the model that `metadata` describes.
    """
    ids = participants["participant_id"]
    try:
        cohort = read_tsv(
            analysis_directory / OUTPUT_FILENAMES["cohort"],
            ("participant_id", SITE, DECLARED_FAMILY, *metadata.levels),
        ).query("included")
        is_training_cohort = compute_cohort_sha256(cohort["participant_id"]) == metadata.cohort_sha256
    except OSError, ValueError, KeyError, NameError, TypeError:
        is_training_cohort = False
    if not is_training_cohort:
        return None
    training_cohort = cohort.set_index(cohort["participant_id"].map(_get_participant_key))
    id_keys = ids.map(_get_participant_key)
    in_training = id_keys.isin(training_cohort.index).to_numpy()
    is_related = get_declared_ids(participants).isin(get_declared_ids(cohort).dropna()).to_numpy()
    for name in (name for name in metadata.levels if is_sex(name)):
        is_mismatch = confounds[name][in_training] != id_keys[in_training].map(
            training_cohort[name].to_dict()
        )
        if (
            is_mismatch.sum() >= MIN_MISMATCH_COUNT
            and UNRELATED_MISMATCH_RANGE[0] <= is_mismatch.mean() <= UNRELATED_MISMATCH_RANGE[1]
        ):
            log.warning(
                "%d IDs are also in the training cohort, but %d differ in sex: they are taken as "
                "other people.",
                in_training.sum(),
                is_mismatch.sum(),
            )
            in_training = np.zeros(len(ids), bool)
            # Two studies that number their participants alike also number their families alike.
            is_related = np.zeros(len(ids), bool)
    if (path := analysis_directory / OUTPUT_FILENAMES["features"]).is_file():
        training_features = read_tsv(path).reindex(columns=metadata.feature_names)
        training_rows = set(_format_rows(training_features))
        in_training = in_training | [
            row in training_rows and len(set(row)) >= MIN_VALUES_OF_A_COPY for row in _format_rows(features)
        ]
        if len(training_features) == len(cohort):
            training_confounds = cohort.assign(site=cohort[SITE].fillna("")).filter(list(confounds))
            renamed = features.set_axis(metadata.feature_names, axis=1)
            is_related = is_related | (
                match_reference_rows(renamed, confounds, training_features, training_confounds) >= 0
            )
    return pd.DataFrame({"in_training": in_training, "related_to_training": is_related & ~in_training})


def get_declared_ids(participants: pd.DataFrame) -> pd.Series:
    """Return the declared family IDs of `participants`, rows of cohort.tsv, with None where there is none."""
    return participants.get(DECLARED_FAMILY, pd.Series(None, participants.index, object))


def _get_participant_key(participant_id: str) -> str:
    return get_level_key(participant_id.removeprefix("sub-"))


def _format_rows(features: pd.DataFrame) -> list[tuple[str, ...]]:
    """Return each row of `features` as text, with the precision of features.tsv."""
    return list(map(tuple, np.char.mod("%.8g", features.to_numpy(float))))
