"""`load_model`: a saved model as a Python object that scores tables."""

import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bids_cad.cohort.columns.names import is_sex
from bids_cad.cohort.columns.variables import ORIGIN
from bids_cad.cohort.tables.values import to_categories
from bids_cad.design_matrix import SITE, check_confounds, validate_features
from bids_cad.errors import BadDataError, MissingInputError, UsageError
from bids_cad.evaluation.dataset import Dataset
from bids_cad.evaluation.names import SELECTED
from bids_cad.inference.applicability import explain_withheld_scores
from bids_cad.inference.bundle import ModelBundle, read_model
from bids_cad.inference.metadata import ModelMetadata
from bids_cad.inference.sites import SiteCalibration

TABLE_ENSEMBLE = "selected, without its image models"


@dataclass(frozen=True, eq=False)
class SavedModel:
    """A table model of a saved analysis, or an ensemble of them with `weights`. `load_model` creates it."""

    model_name: str
    weights: dict[str, float]
    metadata: ModelMetadata = field(repr=False)
    bundle: ModelBundle = field(repr=False)
    calibration: SiteCalibration = field(repr=False)

    @property
    def classes_(self) -> np.ndarray:
        """The labels of the columns of `predict_proba`: 0 for a control and 1 for a case, or the classes."""
        return self.metadata.task.list_classes()

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the features, in the order that an array must have."""
        return np.array(self.metadata.feature_names, object)

    def predict_proba(self, X: ArrayLike, confounds: pd.DataFrame | None = None) -> np.ndarray:
        """Return the probabilities of `classes_`, for equal priors. See `predict` for the arguments."""
        if self.metadata.task.estimator_type != "classifier":
            raise UsageError(f"The model predicts the number {self.metadata.target}. Call predict.")
        return self.metadata.task.expand_probabilities(self._compute_outputs(X, confounds))

    def predict(self, X: ArrayLike, confounds: pd.DataFrame | None = None) -> np.ndarray:
        """Return each participant's predicted number, or most probable class, as `--model` does.

        A row is NaN if a confound is missing or far outside its training range, if its missing features carry
        too much of a model's weight, or if it calibrated its site. A site that was neither in training nor
        calibrated gets no site term, with a warning.

        Args:
            X: a data frame, whose columns are matched by name and whose index gives the participant IDs, or
                an array in the order of `feature_names_in_`. NaN is a missing cell.
            confounds: `site` and the model's other confounds. Rows are matched with those of `X` by position.

        Raises:
            ValueError: if an argument is invalid, or does not fit the model.
        """
        return self.metadata.task.select_predictions(self._compute_outputs(X, confounds))

    def _compute_outputs(self, X: ArrayLike, confounds: pd.DataFrame | None) -> np.ndarray:
        task = self.metadata.task
        features = self._validate_features(X)
        outputs = np.full((len(features), *task.output_shape), np.nan)
        table = self._validate_confounds(confounds, len(features)).dropna()
        if len(table):
            origins = table[ORIGIN] if ORIGIN in self.metadata.levels else None
            table = self.calibration.map_sites(self.metadata.select_confounds(table, origins))
            self._warn_of_unseen_sites(table[SITE])
            features = features.iloc[table.index]
            is_scored = ~self.calibration.find_controls(table[SITE], features.index.to_series())
            features = features.set_axis(table.index)
            weights = self.bundle.compute_feature_weights()
            is_scored &= explain_withheld_scores(features, table, weights, self.metadata.ranges).eq("")
            dataset = Dataset.from_array(features.to_numpy(float), table, task=task)[np.asarray(is_scored)]
            outputs[table.index[is_scored]] = task.combine_outputs(self.bundle.score(dataset), self.weights)
        return outputs

    def _validate_features(self, X: ArrayLike) -> pd.DataFrame:
        """Return the model's features from `X`, in the model's order."""
        names = self.metadata.feature_names
        if isinstance(X, pd.DataFrame):
            try:
                selected = self.metadata.select_features(X.rename(columns=str))
            except BadDataError as error:
                raise BadDataError(f"X: {error}") from error
            if selected.columns.has_duplicates:
                duplicate = selected.columns[selected.columns.duplicated()][0]
                raise BadDataError(f"X has more than one column {duplicate!r}.")
            return pd.DataFrame(validate_features(selected), X.index, names)
        values = validate_features(X)
        if values.shape[1] != len(names):
            raise BadDataError(f"X has {values.shape[1]} columns, but the model has {len(names)} features.")
        return pd.DataFrame(values, columns=names)

    def _validate_confounds(self, confounds: pd.DataFrame | None, row_count: int) -> pd.DataFrame:
        """Return the columns of `confounds` that the model uses, with categories as the command has them."""
        confounds = pd.DataFrame(index=range(row_count)) if confounds is None else confounds
        check_confounds(confounds, row_count, names=[])
        confounds = confounds.rename(columns=str).reset_index(drop=True)
        columns = self.metadata.match_confounds(list(confounds))
        columns |= {
            name: name for name in (SITE, *self.metadata.levels.keys() & {ORIGIN}) if name in confounds
        }
        required_names = [*self.metadata.ranges, *self.metadata.levels]
        if self.metadata.site_columns:
            required_names.append(SITE)
        if missing_names := [name for name in required_names if name not in columns]:
            raise BadDataError(f"confounds lacks the columns {missing_names}, which the model needs.")
        table = pd.DataFrame(index=confounds.index)
        for name, column in columns.items():
            values = confounds[column]
            if name in self.metadata.ranges:
                table[name] = values.infer_objects()
            else:
                texts = values.astype(object).map(str, na_action="ignore")
                table[name] = to_categories(texts, is_sex(name))
        return table

    def _warn_of_unseen_sites(self, sites: pd.Series) -> None:
        unseen_sites = sorted(set(sites) - {*self.metadata.sites, *self.calibration.controls})
        if unseen_sites and self.metadata.harmonization != "none":
            warnings.warn(
                f"The sites {unseen_sites} were neither in training nor calibrated, so their site effect "
                "remains in the probabilities. Pass calibration_directory to load_model.",
                stacklevel=3,
            )


def load_model(
    model_directory: str | os.PathLike[str],
    model_name: str | None = None,
    calibration_directory: str | os.PathLike[str] | None = None,
) -> SavedModel:
    """Read a table model that the group level saved. Reading executes nothing that the files contain.

    Args:
        model_directory: the directory `group/NAME/model`, as for `--model`.
        model_name: one of the saved table models, such as `svm`. The default is the ensemble
            `selected`, without any image models that it has.
        calibration_directory: a site calibration of this model, as for `--calibration`.

    Raises:
        ValueError: if an argument is invalid, a file is missing or damaged, or the model takes images.
    """
    model_path = _validate_path("model_directory", model_directory)
    calibration_path = None
    if calibration_directory is not None:
        calibration_path = _validate_path("calibration_directory", calibration_directory)
    try:
        metadata, model_sha256 = ModelMetadata.read(model_path)
    except MissingInputError as error:
        raise UsageError(f"model_directory: {error}") from error
    try:
        calibration = SiteCalibration.read(calibration_path, model_sha256)
    except MissingInputError as error:
        raise UsageError(f"calibration_directory: {error}") from error
    if not isinstance(model_name, str | None) or model_name not in (None, SELECTED, *metadata.models):
        raise UsageError(f"model_name must be one of {metadata.models}; got {model_name!r}.")
    bundle = read_model(model_path).get("tables")
    table_names = list(bundle.models) if bundle else []
    weights = metadata.ensemble_weights if model_name in (None, SELECTED) else {str(model_name): 1.0}
    image_names = [name for name in weights if name not in table_names]
    if bundle is None or len(image_names) == len(weights) or (image_names and model_name):
        alternative = f", or set model_name to one of {table_names}" if bundle else ""
        raise UsageError(
            f"{image_names[0]!r} is an image model, and cannot score a table. Run the command with --model"
            f"{alternative}."
        )
    weights = {name: weight for name, weight in weights.items() if name in table_names}
    if terms := calibration.terms.get("tables"):
        bundle.update_site_parameters(terms)
    return SavedModel(
        model_name or (TABLE_ENSEMBLE if image_names else SELECTED), weights, metadata, bundle, calibration
    )


def _validate_path(argument_name: str, value: str | os.PathLike[str]) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{argument_name} must be a path; got {value!r}.")
    return Path(value)
