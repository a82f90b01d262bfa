"""The default network: a separable 3D convolution, a rectifier, a local readout, and a linear skip path."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import cycle
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from bids_cad.classifiers.pyramid import Pyramid
from bids_cad.classifiers.readout import Readout, Unit
from bids_cad.disk_array import Array, split_rows
from bids_cad.imaging.volume import Volume
from bids_cad.splitting import StratifiedSplitter, encode_groups

BATCH_SIZE = 16
# In each step, the readout is fitted on all folds but one, and the loss is taken on that one.
FOLD_COUNT = 4
EPOCH_COUNT = 2
# An epoch uses at most this many rows, which bounds its time and memory.
MAX_EPOCH_ROWS = 200
LEARNING_RATE = 0.03
GAIN_LEARNING_RATE = 0.1
# The inverse temperature of the pairwise ranking loss, for scores with a variance of 1.
LOSS_SLOPE = 3
THRESHOLD_SD = 1
# Initial prior variances, relative to the skip path's. A rectified feature has the larger chance peaks.
LINEAR_GAIN = 1.5
RECTIFIED_GAIN = 0.086


class RegionalCnn:
    """A shallow CNN for cohorts of tens to thousands. With an empty `feature_mask`, every score is 0.

    Args:
        brain_mask: shape (maps, X, Y, Z), true at the voxels that the columns of `X` represent, in C order.
        feature_mask: true for the columns of `X` that the network uses.
        seed: for the folds of its training steps.
        device: the torch device that trains and runs the network.

    Attributes:
        response_scale_: (channels, 1, positions), which gives each filter response a variance of 1.
        mixing_: the kernel of the pointwise convolution.
        units_: a head for each contrast, one after the other. A head has a linear unit for each map's pooled
            voxels, and then a linear and a rectified one for each channel of the convolution.
    """

    def __init__(
        self, brain_mask: np.ndarray, feature_mask: np.ndarray, seed: int, device: str = "cpu"
    ) -> None:
        self.brain_mask = brain_mask
        self.feature_mask = feature_mask
        self.seed = seed
        self.device = device
        self.response_scale_ = torch.empty(0)
        self.mixing_ = torch.empty(0)
        self.units_: list[Unit] = []
        self.head_count_ = 1

    def fit(
        self, X: Array, y: np.ndarray, sample_weights: np.ndarray, groups: np.ndarray | None = None
    ) -> Self:
        """Train on the rows of `X` with positive `sample_weights`, for the contrasts `y`.

        The heads share the convolution. Each of `groups` stays in one fold.
        """
        contrasts = y.reshape(len(y), -1)
        self.head_count_ = contrasts.shape[1]
        if not self.feature_mask.any():
            return self
        rows = np.flatnonzero(sample_weights > 0)
        voxels, responses = self._compute_pyramid(X, rows)
        dtype = torch.float32 if y.dtype.kind == "f" else torch.bool
        targets = torch.as_tensor(contrasts[rows].T, dtype=dtype, device=self.device)
        weights = torch.as_tensor(sample_weights[rows], dtype=torch.float32, device=self.device)
        readout = Readout(targets[0], weights)
        self.response_scale_ = torch.stack(
            [readout.compute_standardization(values)[1][None] for values in responses]
        )
        responses *= self.response_scale_

        channel_count = len(responses)
        gains = [1.0] * len(voxels) + [LINEAR_GAIN] * channel_count + [RECTIFIED_GAIN] * channel_count
        mixing = torch.eye(channel_count, device=self.device).requires_grad_()
        thresholds = torch.full([channel_count], float(THRESHOLD_SD), device=self.device).requires_grad_()
        log_gain_sds = (torch.tensor(gains, device=self.device).log() / 2).requires_grad_()

        def fit_units(indices: Tensor | slice) -> list[Unit]:
            inputs = _list_inputs([values[indices] for values in voxels], responses[:, indices], mixing)
            readouts = (Readout(values[indices], weights[indices]) for values in targets)
            return [unit for readout in readouts for unit in fit_head(readout, inputs)]

        def fit_head(readout: Readout, inputs: list[Tensor]) -> list[Unit]:
            units = list(map(readout.build_linear_unit, inputs[:-channel_count]))
            units += map(readout.build_rectified_unit, inputs[-channel_count:], thresholds, strict=True)
            return readout.fit_weights(units, inputs, (2 * log_gain_sds).exp())

        optimizer = torch.optim.Adam([mixing, thresholds], LEARNING_RATE)
        optimizer.add_param_group({"params": [log_gain_sds], "lr": GAIN_LEARNING_RATE})
        for train, test in self._iterate_splits(contrasts[rows] > 0, encode_groups(groups, len(X))[rows]):
            inputs = _list_inputs([values[test] for values in voxels], responses[:, test], mixing)
            scores = _compute_terms(fit_units(train), inputs).sum(2)
            optimizer.zero_grad()
            _compute_ranking_loss(scores.T, targets[:, test].float(), weights[test]).backward()
            optimizer.step()
        with torch.no_grad():
            self.units_ = fit_units(slice(None))
        self.mixing_ = mixing.detach()
        return self

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        """Return the score of each row of `X` for each contrast, as a vector if there is one."""
        scores = np.zeros((len(X), self.head_count_))
        if self.units_:
            scores = self.compute_last_features(X).reshape(*scores.shape, -1).sum(2)
        return scores if self.head_count_ > 1 else scores[:, 0]

    def compute_last_features(self, X: np.ndarray) -> np.ndarray:
        """Return each unit's term of its head's score, for each row of `X`."""
        return _compute_terms(self.units_, self._compute_inputs(X)).flatten(1).cpu().numpy()

    def compute_grad_cam(self, X: np.ndarray, labels: np.ndarray) -> Volume:
        """Return the sum over the rows of `X` of each position's evidence for the row's side of each
        contrast.

        That is the gradient times the activation. Grad-CAM averages the gradient over the positions first,
        which would discard the readout's locality. `labels` is true on the positive side. The affine maps to
        voxel indices of `brain_mask`.
        """
        signs = torch.as_tensor(np.where(labels, 1, -1).reshape(len(X), -1).T[..., None], device=self.device)
        inputs = self._compute_inputs(X)
        evidence = [
            torch.stack(
                [unit.compute_features(values) * unit.weight for unit in self.units_[index :: len(inputs)]]
            )
            .mul(signs)
            .sum(0)
            for index, values in enumerate(inputs)
        ]
        map_count = len(self.brain_mask)
        return self._pyramid.build_volume(
            [values.relu().sum(0) for values in evidence[:map_count]],
            torch.stack(evidence[map_count:]).sum(0).relu().sum(0),
        )

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes as NumPy arrays, with the device set to the CPU."""
        state = {name: value for name, value in vars(self).items() if name != "_pyramid"}
        units = [_convert_tensors(vars(unit), Tensor, _to_array) for unit in self.units_]
        return _convert_tensors(state, Tensor, _to_array) | {"units_": units, "device": "cpu"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Set the attributes in `state`, which `__getstate__` returned."""
        vars(self).update(state)
        self.response_scale_ = torch.tensor(state["response_scale_"])
        self.mixing_ = torch.tensor(state["mixing_"])
        self.units_ = [Unit(**_convert_tensors(unit, np.ndarray, torch.tensor)) for unit in state["units_"]]

    @cached_property
    def _pyramid(self) -> Pyramid:
        mask = np.zeros_like(self.brain_mask)
        mask[self.brain_mask] = self.feature_mask
        return Pyramid(mask, self.device)

    def _compute_pyramid(self, X: Array, rows: np.ndarray) -> tuple[list[Tensor], Tensor]:
        """Return what `Pyramid` does for the `rows` of `X`, of which one batch is in memory at a time."""
        for batch in split_rows(len(rows), BATCH_SIZE):
            values = X[rows[batch]]
            features = values if self.feature_mask.all() else values.compress(self.feature_mask, axis=1)
            batch_voxels, batch_responses = self._pyramid(
                torch.as_tensor(features, dtype=torch.float32, device=self.device)
            )
            if not batch.start:
                voxels = [part.new_empty(len(rows), part.shape[1]) for part in batch_voxels]
                responses = batch_responses.new_empty(
                    len(batch_responses), len(rows), batch_responses.shape[2]
                )
            responses[:, batch] = batch_responses
            for whole, part in zip(voxels, batch_voxels, strict=True):
                whole[batch] = part
        return voxels, responses

    def _compute_inputs(self, X: np.ndarray) -> list[Tensor]:
        voxels, responses = self._compute_pyramid(X, np.arange(len(X)))
        return _list_inputs(voxels, responses * self.response_scale_, self.mixing_)

    def _iterate_splits(self, sides: np.ndarray, groups: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each step's training and test indices, unless either lacks one of a contrast's `sides`."""
        labels = np.unique(sides, axis=0, return_inverse=True)[1]
        rng = np.random.default_rng(self.seed)
        for _ in range(EPOCH_COUNT):
            rows = rng.permutation(len(labels))[:MAX_EPOCH_ROWS]
            splitter = StratifiedSplitter(FOLD_COUNT, rng)
            for train, test in splitter.split(pd.DataFrame(index=rows), labels[rows], groups[rows]):
                if all(
                    (sides[rows[indices]].any(0) & ~sides[rows[indices]].all(0)).all()
                    for indices in (train, test)
                ):
                    yield (
                        torch.as_tensor(rows[train], device=self.device),
                        torch.as_tensor(rows[test], device=self.device),
                    )


def _list_inputs(voxels: list[Tensor], responses: Tensor, mixing: Tensor) -> list[Tensor]:
    """Return the input of each unit, after the pointwise convolution of `responses` by `mixing`."""
    activations = torch.tensordot(mixing, responses, 1).unbind()
    return [*voxels, *activations, *activations]


def _compute_terms(units: list[Unit], inputs: list[Tensor]) -> Tensor:
    """Return the (rows, heads, units of a head) terms of the scores."""
    terms = [unit.compute_score(values) for unit, values in zip(units, cycle(inputs))]
    return torch.stack(terms, 1).unflatten(1, (-1, len(inputs)))


def _compute_ranking_loss(scores: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the logistic loss of the order of each pair of rows, for (heads, rows) `scores` and `targets`.

    A pair counts by its `weights` and by the difference of its targets, so of two classes, a case and a
    control.
    """
    pair_weights = torch.outer(weights, weights) * (targets[:, :, None] - targets[:, None]).relu()
    losses = functional.softplus(LOSS_SLOPE * (scores[:, None] - scores[:, :, None]))
    return (pair_weights * losses).sum() / pair_weights.sum()


def _convert_tensors(values: dict[str, Any], source_type: type, convert: Callable) -> dict[str, Any]:
    return {
        name: convert(value) if isinstance(value, source_type) else value for name, value in values.items()
    }


def _to_array(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()
