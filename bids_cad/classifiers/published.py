"""The published network, trained as in Messina et al. 2021, "CNN Architecture Overview"."""

import copy
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from bids_cad.classifiers.cnn import MaskedNetwork
from bids_cad.classifiers.examples import Examples
from bids_cad.classifiers.network import PUBLISHED, Network
from bids_cad.disk_array import Array
from bids_cad.imaging.precision import configure_cudnn

BATCH_SIZE = 6
LEARNING_RATE = 1e-3
# The learning rate decays exponentially, by DECAY_FACTOR every DECAY_EPOCHS.
DECAY_FACTOR = 0.3
DECAY_EPOCHS = 10
L2_PENALTY = 5e-5
PATIENCE = 10
# The paper gives no limit. After this many epochs, the learning rate is 1/400 of its initial value.
MAX_EPOCHS = 50
NORM_MOMENTUM = 0.1


def should_train_in_bfloat16(device: str) -> bool:
    """Return whether `device` supports bfloat16 natively, which makes training faster.

    The weights, the batch statistics, the loss and every score stay in single precision.
    """
    return device.startswith("cuda") and torch.cuda.is_bf16_supported(including_emulation=False)


def compute_batch_sizes(row_count: int) -> list[int]:
    """Return batch sizes that sum to `row_count`.

    Batch normalization fails on one row, so a last batch of one is merged with the previous batch.
    """
    full_batch_count = max(row_count - 2, 0) // BATCH_SIZE
    return [BATCH_SIZE] * full_batch_count + [row_count - BATCH_SIZE * full_batch_count]


def _set_momentum(norms: list[nn.BatchNorm1d | nn.BatchNorm3d], momentum: float) -> None:
    for norm in norms:
        norm.momentum = momentum


class PublishedCnn(MaskedNetwork):
    """The published network, uncropped, and trained with early stopping.

    Attributes:
        losses_: the validation loss after each epoch. The weights are those of the epoch with the lowest.
        train_losses_: the mean loss of each epoch's batches.
    """

    def fit(
        self, X: Array, labels: np.ndarray, train_indices: np.ndarray, validation_indices: np.ndarray
    ) -> Self:
        """Train on the rows `train_indices` of `X`, with early stopping on the rows `validation_indices`."""
        self.losses_: list[float] = []
        self.train_losses_: list[float] = []
        if not self.feature_mask.any():
            return self
        examples = Examples(X, validation_indices, self.feature_mask, self.device)
        targets = self._to_tensor(labels[validation_indices])
        batches = torch.arange(len(validation_indices), device=self.device).split(BATCH_SIZE)
        for train_loss in self.iterate_epochs(X, labels, train_indices):
            network = self.network_
            self.train_losses_.append(train_loss.item())
            with torch.no_grad():
                logits = torch.cat([network.eval()(examples[indices].float()) for indices in batches])
            self.losses_.append(functional.binary_cross_entropy_with_logits(logits, targets).item())
            epochs_since_best = len(self.losses_) - 1 - np.argmin(np.nan_to_num(self.losses_, nan=math.inf))
            if epochs_since_best == 0:
                best_state = copy.deepcopy(network.state_dict())
            elif epochs_since_best == PATIENCE:
                break
        network.load_state_dict(best_state)
        return self

    def iterate_epochs(
        self, X: Array, labels: np.ndarray, train_indices: np.ndarray
    ) -> Iterator[torch.Tensor]:
        """Train on the rows `train_indices` of `X`, and yield the mean loss of each of `MAX_EPOCHS`."""
        examples = Examples(X, train_indices, self.feature_mask, self.device)
        targets = self._to_tensor(labels[train_indices])
        batch_sizes = compute_batch_sizes(len(train_indices))
        with self._start_training() as network:
            layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv3d | nn.Linear)]
            for layer in layers:
                nn.init.kaiming_normal_(layer.weight)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
            parameter_groups: list[dict] = [
                # The gradient of L2_PENALTY * sum(weight**2) is 2 * L2_PENALTY * weight.
                {"params": [layer.weight for layer in layers], "weight_decay": 2 * L2_PENALTY},
                {"params": [parameter for parameter in network.parameters() if parameter.ndim == 1]},
            ]
            optimizer = torch.optim.Adam(parameter_groups, LEARNING_RATE, foreach=True)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, DECAY_FACTOR ** (1 / DECAY_EPOCHS))
            # Running statistics start as the plain mean of the batches. PyTorch's initial variance of 1 would
            # swamp that of a small mask for many epochs, and early stopping would keep an untrained network.
            norms = [
                layer for layer in network.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm3d)
            ]
            momenta = (max(1 / step, NORM_MOMENTUM) for step in itertools.count(1))
            _set_momentum(norms, next(momenta))
            for _ in range(MAX_EPOCHS):
                losses = []
                for loss in self._backpropagate_batches(examples, targets, batch_sizes):
                    optimizer.step()
                    _set_momentum(norms, next(momenta))
                    losses.append(loss)
                scheduler.step()
                yield torch.stack(losses).mean()

    @contextmanager
    def _start_training(self) -> Iterator[Network]:
        """Yield a new network, with torch's random state forked and seeded. Exiting sets evaluation mode."""
        self.architecture_ = PUBLISHED
        self.is_cropped_ = False
        gpus = [torch.device(self.device)] if self.device.startswith("cuda") else []
        with torch.random.fork_rng(gpus), configure_cudnn(allow_tf32=True):
            torch.manual_seed(self.seed)
            self.network_ = self._build_network().to(self.device)
            try:
                yield self.network_
            finally:
                self.network_.eval().zero_grad()

    def _backpropagate_batches(
        self, examples: Examples, targets: torch.Tensor, batch_sizes: list[int]
    ) -> Iterator[torch.Tensor]:
        """Run one shuffled epoch, and yield each batch's loss after its backward pass."""
        network = self.network_.train()
        uses_bfloat16 = should_train_in_bfloat16(self.device)
        for indices in torch.randperm(len(examples)).to(self.device).split(batch_sizes):
            with torch.autocast(indices.device.type, torch.bfloat16) if uses_bfloat16 else nullcontext():
                logits = network(examples[indices].to(torch.bfloat16 if uses_bfloat16 else torch.float32))
            network.zero_grad()
            loss = functional.binary_cross_entropy_with_logits(logits.float(), targets[indices])
            loss.backward()
            yield loss.detach()
