"""The models, refitted on the whole cohort, with all that scoring a new participant needs."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import median_abs_deviation

from bids_cad.classifiers.adapter import compute_scores
from bids_cad.design_matrix import SITE, get_site_names
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.options import TrainingOptions
from bids_cad.evaluation.preprocessing import Preprocessor, VoxelPreprocessor
from bids_cad.evaluation.training import FittedPipeline, VoxelOptions, train_models
from bids_cad.harmonization.imputation import Imputer
from bids_cad.normative.model import MIN_CONTROLS_TO_SAVE, NormativeModel
from bids_cad.persistence.archive import read_content, write_archive
from bids_cad.persistence.classifiers import CLASSIFIER_CODECS
from bids_cad.persistence.codec import Codec
from bids_cad.persistence.harmonizers import HARMONIZER_CODECS
from bids_cad.persistence.normative import NORMATIVE_CODECS, NORMS
from bids_cad.tasks.base import Outputs

# A row is unusual if its log distance from the mean is this many robust SDs above the training rows' median.
UNUSUAL_DISTANCE_SD = 4
# It is also unusual if one feature exceeds both this many SDs and this multiple of its training maximum.
UNUSUAL_FEATURE_SD = 6
UNUSUAL_FEATURE_FACTOR = 1.5
SiteTerms = list[dict[str, tuple[np.ndarray, ...]]]
"""For each of a bundle's harmonizers, the parameters of some sites."""


@dataclass(frozen=True)
class ModelBundle:
    """The table models or the image models, which share a preprocessor.

    Attributes:
        brain_mask: the voxels on the grid of the maps, or None for table models.
        distance_limit: the distance from the mean past which a row is unusual.
        feature_limits: for each feature, the absolute standardized value past which a row is unusual.
    """

    models: dict[str, FittedPipeline]
    brain_mask: np.ndarray | None
    distance_limit: float
    feature_limits: np.ndarray

    @classmethod
    def fit(
        cls, dataset: Dataset, options: TrainingOptions, voxels: VoxelOptions | None = None
    ) -> ModelBundle:
        """Train as `train_models` does, and learn which rows are unusual for `dataset`."""
        # Without a site column there is one unnamed site, so that a new site can be told from it.
        dataset = dataclasses.replace(
            dataset, confounds=dataset.confounds.assign(site=get_site_names(dataset.confounds))
        )
        models = train_models(dataset, options, voxels)
        preprocessor = next(iter(models.values())).preprocessor
        if isinstance(preprocessor, Preprocessor) and preprocessor.imputer_ is None:
            # New participants may have missing cells, although the training rows had none.
            preprocessor.imputer_ = Imputer.fit(dataset.X, dataset.confounds)
        bundle = cls(models, voxels.brain_mask if voxels else None, *_fit_limits(preprocessor, dataset))
        control_counts = dataset.confounds[SITE][dataset.is_reference & dataset.is_control].value_counts()
        small_sites = control_counts.index[control_counts < MIN_CONTROLS_TO_SAVE].tolist()
        for _, chunk in bundle.chunks:
            chunk.harmonizer_.remove_sites(small_sites)
        for model in models.values():
            model.calibrator.remove_sites(small_sites)
        return bundle

    @property
    def preprocessor(self) -> Preprocessor | VoxelPreprocessor:
        """The preprocessor that the models share."""
        return next(iter(self.models.values())).preprocessor

    @property
    def chunks(self) -> list[tuple[slice, Preprocessor]]:
        """Each set of columns that has a harmonizer of its own, with its preprocessor."""
        if isinstance(self.preprocessor, Preprocessor):
            return [(slice(None), self.preprocessor)]
        return self.preprocessor.list_chunks()

    def compute_feature_weights(self) -> np.ndarray:
        """Return (table models, features): each feature's share of each model's total importance.

        A classifier without `feature_importances_` is taken to rely on all features equally.
        """
        importances = np.array(
            [
                getattr(model.classifier, "feature_importances_", np.ones(model.feature_count))
                for model in self.models.values()
            ]
        )
        return importances / np.maximum(importances.sum(1, keepdims=True), np.finfo(float).tiny)

    def calibrate(self, controls: Dataset) -> SiteTerms:
        """Estimate the sites of `controls` that are new, and return the parameters of all their sites."""
        sites = sorted(set(controls.confounds[SITE]))
        terms = []
        for columns, chunk in self.chunks:
            if sites:
                chunk.calibrate(controls.read_values(columns), controls.regressors, controls.confounds)
            terms.append({site: chunk.harmonizer_.sites_[site] for site in sites})
        return terms

    def update_site_parameters(self, terms: SiteTerms) -> None:
        """Add the sites in `terms`, which an earlier call of `calibrate` returned."""
        for (_, chunk), sites in zip(self.chunks, terms, strict=True):
            chunk.harmonizer_.sites_ |= sites

    def score(self, dataset: Dataset) -> Outputs:
        """Return each model's outputs for `dataset`, and under `unusual`, whether each row is."""
        batches = dataset.iterate_batches()
        if self.brain_mask is not None:
            # Single precision rounds differently for each batch size, so voxels are scored one row at a time.
            batches = (dataset[index : index + 1] for index in range(len(dataset)))
        empty_scores = np.zeros(dataset.task.build_contrasts(dataset.y)[:0].shape)
        scores = {name: [empty_scores] for name in self.models}
        is_unusual = [np.zeros(0, bool)]
        for batch in batches:
            X = self.preprocessor.transform(batch.X, batch.confounds)
            for name, model in self.models.items():
                scores[name].append(compute_scores(model.classifier, X))
            is_unusual.append(
                (_compute_distances(X) > self.distance_limit) | (np.abs(X) > self.feature_limits).any(1)
            )
        return {
            name: dataset.task.compute_outputs(
                model.calibrate(np.concatenate(scores[name]), dataset.confounds)
            )
            for name, model in self.models.items()
        } | {"unusual": np.concatenate(is_unusual)}


def _fit_limits(preprocessor: Preprocessor | VoxelPreprocessor, dataset: Dataset) -> tuple[float, np.ndarray]:
    """Return a bundle's `distance_limit` and `feature_limits`."""
    log_distances = []
    maxima = np.zeros(1, np.float32)
    for batch in dataset.iterate_batches():
        X = preprocessor.transform(batch.X, batch.confounds)
        log_distances += np.log(_compute_distances(X)).tolist()
        maxima = np.maximum(maxima, np.abs(X).max(0))
    robust_sd = median_abs_deviation(log_distances, scale="normal")
    distance_limit = np.exp(np.median(log_distances) + UNUSUAL_DISTANCE_SD * robust_sd)
    return distance_limit, np.ceil(np.maximum(UNUSUAL_FEATURE_FACTOR * maxima, UNUSUAL_FEATURE_SD))


def _compute_distances(X: np.ndarray) -> np.ndarray:
    return np.sqrt((X.clip(-UNUSUAL_FEATURE_SD, UNUSUAL_FEATURE_SD) ** 2).mean(1)) + 1e-9


_BUNDLE = {
    "models": "models",
    "brain_mask": "brain_mask",
    "distance_limit": "distance_limit",
    "feature_limits": "feature_limits",
}
_PIPELINE = {
    "preprocessor": "preprocessor",
    "classifier": "classifier",
    "calibrator": "calibrator",
    "hyperparameter": "hyperparameter",
    "inner_auc": "inner_score",
    "feature_count": "feature_count",
}
_PREPROCESSOR = {
    "harmonization": "harmonization",
    "limit": "limit_sd",
    "imputer": "imputer_",
    "harmonizer": "harmonizer_",
    "control_offset": "control_offset_",
    "target_effect": "target_effect_",
    "mean": "mean_",
    "inverse_scale": "inverse_scale_",
}
_VOXEL_PREPROCESSOR = {
    "harmonization": "harmonization",
    "column_chunks": "column_chunks_",
    "t_statistics": "t_statistics_",
}
CODECS = (
    Codec("model_bundle", ModelBundle, _BUNDLE),
    Codec("fitted_pipeline", FittedPipeline, _PIPELINE),
    Codec("preprocessor", Preprocessor, _PREPROCESSOR),
    Codec("voxel_preprocessor", VoxelPreprocessor, _VOXEL_PREPROCESSOR),
    *HARMONIZER_CODECS,
    *CLASSIFIER_CODECS,
    *NORMATIVE_CODECS,
)


def write_model(
    model_directory: Path,
    metadata: dict[str, Any],
    bundles: dict[str, ModelBundle],
    norms: NormativeModel | None = None,
) -> None:
    """Write `metadata`, `bundles` under the keys `tables`, `images` or both, and any `norms`."""
    write_archive(model_directory, "model", metadata, {**bundles, NORMS: norms}, CODECS)


def read_model_and_norms(model_directory: Path) -> tuple[dict[str, ModelBundle], NormativeModel | None]:
    """Return what `write_model` wrote to `model_directory`. Formats before version 4 have no norms."""
    content = read_content(model_directory, "model", CODECS)
    norms = content.pop(NORMS, None)
    return content, norms


def read_model(model_directory: Path) -> dict[str, ModelBundle]:
    """Return the bundles in `model_directory`."""
    return read_model_and_norms(model_directory)[0]
