"""The built-in classifiers. To add one, write its estimator and list it in `MODEL_SPECS`.

The command line imports this module, so it names each estimator and imports none.
"""

import pkgutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from bids_cad.errors import UsageError

T_THRESHOLD = "t_threshold"
T_THRESHOLDS = (0.0, 2.0, 3.0, 4.0)
_COEFFICIENTS = {"coefficients": "coef_", "intercept": "intercept_"}
ParamGrid = Mapping[str, Sequence[Any]] | Sequence[Mapping[str, Sequence[Any]]]


class InputType(StrEnum):
    """What a model is trained on. The values are keys of a saved model."""

    TABLES = "tables"
    IMAGES = "images"


@dataclass(frozen=True)
class ModelSpec:
    """A classifier, and how to tune and audit it.

    Attributes:
        name: its name in options and outputs.
        estimator: an unfitted scikit-learn classifier, or the `module:name` of its class. For images, the
            `module:name` of a callable that takes a brain mask, a feature mask, a seed and a device.
        param_grid: the candidates of the inner cross-validation, as for `ParameterGrid`. An image model has
            the one parameter `T_THRESHOLD`.
        description: a noun phrase for the report.
        hyperparameter_label: what the report calls the tuned parameter.
        is_linear: whether only a linear trace of a confound can mislead it.
        is_network: whether it is a CNN, which is explained by Grad-CAM and is costly to train.
        stored_attributes: the attribute for each key of a saved model. Each must hold numbers, text or
            arrays. A model with any other state has a codec in `persistence.classifiers`.
    """

    name: str
    estimator: Any
    param_grid: ParamGrid = field(default_factory=dict)
    input_type: InputType = InputType.TABLES
    description: str = ""
    hyperparameter_label: str = ""
    is_linear: bool = False
    is_network: bool = False
    stored_attributes: Mapping[str, str] = field(default_factory=dict)

    def load_estimator(self) -> Any:
        """Return `estimator`, imported if it is a name."""
        return pkgutil.resolve_name(self.estimator) if isinstance(self.estimator, str) else self.estimator

    def build_estimator(self) -> Any:
        """Return a table model's unfitted estimator."""
        return self.load_estimator()() if isinstance(self.estimator, str) else self.estimator


MODEL_SPECS = {
    spec.name: spec
    for spec in (
        ModelSpec(
            "svm",
            "bids_cad.classifiers.tables:Svm",
            {"cost": (0.001, 0.01, 0.1)},
            description="a linear model of the features",
            hyperparameter_label="cost",
            is_linear=True,
            stored_attributes=_COEFFICIENTS | {"cost": "cost"},
        ),
        ModelSpec(
            "gbdt",
            "bids_cad.classifiers.tables:Gbdt",
            {"depth": (1, 3)},
            description="boosted trees on the features",
            hyperparameter_label="depth",
        ),
        ModelSpec(
            "ridge",
            "bids_cad.classifiers.ridge:Ridge",
            description="a linear model for diffuse effects",
            is_linear=True,
            stored_attributes=_COEFFICIENTS,
        ),
        ModelSpec(
            "adaptive",
            "bids_cad.classifiers.ridge:AdaptiveRidge",
            description="a linear model that favours the features with the largest effects",
            is_linear=True,
            stored_attributes=_COEFFICIENTS,
        ),
        ModelSpec(
            "additive",
            "bids_cad.classifiers.ridge:AdditiveRidge",
            description="a kernel model with a smooth curve for each feature",
            stored_attributes=_COEFFICIENTS,
        ),
        ModelSpec(
            "focal",
            "bids_cad.classifiers.ridge:FocalRidge",
            description="a linear model for a few features that are out of line with the others",
            is_linear=True,
            stored_attributes=_COEFFICIENTS,
        ),
        ModelSpec(
            "voxel-linear",
            "bids_cad.classifiers.voxels:make_voxel_linear",
            {T_THRESHOLD: T_THRESHOLDS},
            InputType.IMAGES,
            description="a linear model of the masked voxels",
            hyperparameter_label="|t| \N{GREATER-THAN OR EQUAL TO}",
            is_linear=True,
        ),
        ModelSpec(
            "cnn",
            "bids_cad.classifiers.regional:RegionalCnn",
            # Its readout weighs each feature by its t statistic, so it needs no threshold.
            {T_THRESHOLD: (0.0,)},
            InputType.IMAGES,
            description="the 3D network",
            hyperparameter_label="|t| \N{GREATER-THAN OR EQUAL TO}",
            is_network=True,
        ),
    )
}


def get_model_spec(name: str) -> ModelSpec:
    """Return the built-in model `name`, or raise UsageError."""
    if name not in MODEL_SPECS:
        raise UsageError(f"There is no built-in model {name!r}. There are: {', '.join(MODEL_SPECS)}.")
    return MODEL_SPECS[name]


def select_specs(specs: Iterable[ModelSpec], input_type: InputType) -> tuple[ModelSpec, ...]:
    """Return those of `specs` that take `input_type`."""
    return tuple(spec for spec in specs if spec.input_type is input_type)
