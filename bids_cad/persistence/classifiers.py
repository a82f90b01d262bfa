"""Codecs of the classifiers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from lightgbm import Booster

from bids_cad.classifiers.adapter import MultiOutputModel
from bids_cad.classifiers.calibration import Calibration
from bids_cad.classifiers.partial_linear import RegressionCalibration
from bids_cad.classifiers.registry import MODEL_SPECS
from bids_cad.classifiers.tables import Gbdt
from bids_cad.classifiers.voxels import VoxelLinear
from bids_cad.persistence.codec import Codec, State, check_keys

# The network's attribute name for each stored component of a parameter's dotted name. Indices and PyTorch's
# own names (weight, bias, running_mean) are stored as they are.
LAYER_ATTRIBUTES = {
    "stems": "stems",
    "convolution": "convolution",
    "norm": "norm",
    "separable": "separable",
    "tail": "tail",
    "logit": "logit",
}


class EstimatorCodec(Codec):
    """Omits scikit-learn's `classes_` and `n_features_in_`. The classes are always 0 and 1."""

    def to_state(self, instance: Any) -> State:
        """Return the stored keys and values of `instance`."""
        attributes = {
            name: value
            for name, value in vars(instance).items()
            if name not in ("classes_", "n_features_in_")
        }
        return self._rename_attributes(attributes)

    def from_state(self, state: State) -> Any:
        """Return the classifier that `state` describes."""
        instance = super().from_state(state)
        instance.classes_ = np.array([0, 1])
        return instance


class GbdtCodec(EstimatorCodec):
    """Stores the trees as LightGBM's text."""

    def to_state(self, instance: Any) -> State:
        """Return the stored keys and values of `instance`, with its booster as a model string."""
        state = super().to_state(instance)
        return state | {"trees": state["trees"].model_to_string()}

    def from_state(self, state: State) -> Any:
        """Return the classifier that `state` describes, with its booster parsed from the model string."""
        return super().from_state(state | {"trees": Booster(model_str=state["trees"])})


class CnnCodec(Codec):
    """Stores the network's parameters as arrays. It is restored on the CPU. An empty mask has no network."""

    def to_state(self, instance: Any) -> State:
        """Return the stored keys and values of `instance`. Without a network, "parameters" is empty."""
        values = instance.__getstate__()
        untrained_defaults = {
            self.attributes[key]: None for key in ("architecture", "is_cropped", "origin", "parameters")
        }
        state = self._rename_attributes(untrained_defaults | values)
        stored_names = {attribute: key for key, attribute in LAYER_ATTRIBUTES.items()}
        parameters = (state["parameters"] or {}).items()
        return state | {
            "parameters": {_rename_layers(name, stored_names): array for name, array in parameters}
        }

    def from_state(self, state: State) -> Any:
        """Return the classifier that `state` describes, with its network rebuilt in evaluation mode."""
        instance = super().from_state(state)
        parameters = state["parameters"].items()
        arrays = {_rename_layers(name, LAYER_ATTRIBUTES): array for name, array in parameters}
        instance.__setstate__({self.attributes["parameters"]: arrays})
        return instance


class RegionalCnnCodec(Codec):
    """Stores the tensors as arrays. The network is restored on the CPU."""

    def to_state(self, instance: Any) -> State:
        """Return the stored keys and values of `instance`."""
        state = self._rename_attributes(instance.__getstate__())
        return state | {
            "units": [{key: unit[name] for key, name in _UNIT.items()} for unit in state["units"]]
        }

    def from_state(self, state: State) -> Any:
        """Return the classifier that `state` describes."""
        instance = super().from_state(state)
        for unit in state["units"]:
            check_keys("unit", unit, _UNIT)
        units = [{name: unit[key] for key, name in _UNIT.items()} for unit in state["units"]]
        instance.__setstate__(vars(instance) | {self.attributes["units"]: units})
        return instance


def _rename_layers(parameter_name: str, names: Mapping[str, str]) -> str:
    """Translate the layer names in the dotted `parameter_name` through `names`."""
    *layers, leaf = parameter_name.split(".")
    return ".".join([*(layer if layer.isdigit() else names[layer] for layer in layers), leaf])


_CALIBRATOR = {"midpoint": "midpoint", "slope": "slope"}
_REGRESSION_CALIBRATOR = _CALIBRATOR | {
    "design": "design",
    "coefficients": "coefficients",
    "expected_slope": "expected_slope",
}
_VOXEL_LINEAR = {"coefficients": "coef_", "intercept": "intercept_", "feature_mask": "feature_mask"}
_ARCHITECTURE = {
    "stem": "stem",
    "separable_count": "separable_count",
    "tail": "tail",
    "dense_widths": "dense_widths",
    "has_pooling": "has_pooling",
    "dropout": "dropout",
}
_CNN = {
    "brain_mask": "brain_mask",
    "feature_mask": "feature_mask",
    "seed": "seed",
    "device": "device",
    "architecture": "architecture_",
    "is_cropped": "is_cropped_",
    "origin": "origin_",
    "parameters": "network_",
}
_REGIONAL_CNN = {
    "brain_mask": "brain_mask",
    "feature_mask": "feature_mask",
    "seed": "seed",
    "device": "device",
    "response_scale": "response_scale_",
    "mixing": "mixing_",
    "units": "units_",
    "head_count": "head_count_",
}
_UNIT = {
    "is_rectified": "is_rectified",
    "scale": "scale",
    "shift": "shift",
    "centre": "centre",
    "weight": "weight",
}

CLASSIFIER_CODECS = (
    Codec("calibrator", Calibration, _CALIBRATOR),
    Codec("regression_calibrator", RegressionCalibration, _REGRESSION_CALIBRATOR),
    Codec("multi_output", MultiOutputModel, {"estimators": "estimators"}),
    *(
        EstimatorCodec(spec.name, spec.load_estimator(), spec.stored_attributes)
        for spec in MODEL_SPECS.values()
        if spec.stored_attributes
    ),
    GbdtCodec("gbdt", Gbdt, {"depth": "depth", "seed": "random_state", "trees": "booster_"}),
    Codec("voxel_linear", VoxelLinear, _VOXEL_LINEAR),
    Codec(
        "stage",
        "bids_cad.classifiers.network:Stage",
        {"width": "width", "kernel": "kernel_size", "stride": "stride"},
    ),
    Codec("architecture", "bids_cad.classifiers.network:Architecture", _ARCHITECTURE),
    CnnCodec("cnn", "bids_cad.classifiers.cnn:MaskedNetwork", _CNN),
    RegionalCnnCodec("regional_cnn", "bids_cad.classifiers.regional:RegionalCnn", _REGIONAL_CNN),
)
