"""Inference with a `Network` on masked maps, on the CPU or a GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bids_cad.classifiers.network import Architecture, Network
from bids_cad.imaging.precision import configure_cudnn
from bids_cad.imaging.volume import Volume

BATCH_SIZE = 8


def sum_volumes(volumes: list[Volume]) -> Volume:
    """Return the voxel-wise sum of `volumes`, which must share one grid."""
    return volumes[0].with_data(torch.stack([volume.data for volume in volumes]).sum(0))


class MaskedNetwork:
    """The base of `PublishedCnn`, and the `cnn` of older saved models. With an empty mask, every score is 0.

    Args:
        brain_mask: shape (maps, X, Y, Z), true at the voxels that the columns of `X` represent, in C order.
        feature_mask: true for the columns of `X` that the network uses.
        seed: for the initial weights, the shuffling and the dropout.
        device: the torch device that trains and runs the network.

    Attributes:
        origin_: the index in `brain_mask` of the first voxel of the network's input, along each axis.
    """

    network_: Network
    architecture_: Architecture
    is_cropped_: bool

    def __init__(
        self, brain_mask: np.ndarray, feature_mask: np.ndarray, seed: int, device: str = "cpu"
    ) -> None:
        self.brain_mask = brain_mask
        self.feature_mask = feature_mask
        self.seed = seed
        self.device = device

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        """Return the logit of each row of `X`."""
        return self._map_batches(self.network_, X) if self.feature_mask.any() else np.zeros(len(X))

    def compute_last_features(self, X: np.ndarray) -> np.ndarray:
        """Return the inputs of the network's final linear layer, for each row of `X`."""
        network = self.network_
        return self._map_batches(lambda batch: network.compute_last_features(network.stems(batch)), X)

    def compute_grad_cam(self, X: np.ndarray, labels: np.ndarray) -> Volume:
        """Return the sum of the Grad-CAM maps of the rows of `X`, each for its class in `labels`.

        The maps (Selvaraju et al. 2020, equations 1 and 2) are computed at the output of the stems. The
        affine maps to voxel indices of `brain_mask`.
        """
        network = self.network_
        signs = self._to_tensor(np.where(labels, 1, -1))
        total = torch.zeros(network.lattice.shape, device=self.device)
        for batch, batch_signs in zip(self._split_batches(X), signs.split(BATCH_SIZE), strict=True):
            with torch.no_grad():
                activations = network.stems(batch)
            logits = network.logit(network.compute_last_features(activations.requires_grad_()))[:, 0]
            gradients = torch.autograd.grad(logits @ batch_signs, activations)[0]
            importance = gradients.mean((2, 3, 4), keepdim=True)
            total += (importance * activations.detach()).sum(1).relu().sum(0)
        affine = np.diag([*[float(network.lattice.stride)] * 3, 1])
        affine[:3, 3] = np.add(self.origin_, network.lattice.origin)
        return Volume(total.cpu(), affine)

    def _map_batches(self, function: Callable[[Tensor], Tensor], X: np.ndarray) -> np.ndarray:
        with torch.no_grad(), configure_cudnn(allow_tf32=False):
            return torch.cat([function(batch) for batch in self._split_batches(X)]).cpu().numpy()

    def _split_batches(self, X: np.ndarray) -> tuple[Tensor, ...]:
        features = X if self.feature_mask.all() else X.compress(self.feature_mask, axis=1)
        return self._to_tensor(features).split(BATCH_SIZE)

    def _to_tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.device)

    def _build_network(self) -> Network:
        mask = torch.zeros(self.brain_mask.shape, dtype=torch.bool)
        mask[torch.from_numpy(self.brain_mask)] = torch.from_numpy(self.feature_mask)
        box = (
            Volume(mask.any(0), np.eye(4)).find_bounding_box() if self.is_cropped_ else (slice(0, None),) * 3
        )
        self.origin_ = [axis_slice.start for axis_slice in box]
        return Network(self.architecture_, mask[:, *box])

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes, with the network as NumPy arrays and the device set to the CPU."""
        state: dict[str, Any] = vars(self) | {"device": "cpu"}
        if network := state.get("network_"):
            state["network_"] = {name: values.cpu().numpy() for name, values in network.state_dict().items()}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Set the attributes in `state`, and rebuild the network from its arrays."""
        vars(self).update(state)
        if weights := state.get("network_"):
            self.network_ = self._build_network().eval()
            self.network_.load_state_dict({name: torch.tensor(values) for name, values in weights.items()})
