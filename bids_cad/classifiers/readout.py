"""The last layer of the default network: a weight for each channel and position, fitted in closed form.

A cohort has too few participants to learn that many weights by gradient descent. They come from a ridge
regression in which each feature's prior standard deviation is the cube of its t statistic: a soft t-mask.
Every operation is differentiable, so the layers before it can be trained through it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

T_EXPONENT = 3
# The standard deviation of max(z - 1, 0) for a standard normal z.
RECTIFIED_SD = 0.26
# Keeps the t statistic of a feature that separates the classes finite.
MIN_RESIDUAL_VARIANCE = 0.05
TINY = 1e-10


@dataclass(frozen=True)
class Unit:
    """The readout of one channel. Each tensor has a value for each position.

    Its features are `scale` * input + `shift`, clamped at 0 if `is_rectified`, less `centre`.
    """

    is_rectified: bool
    scale: Tensor
    shift: Tensor
    centre: Tensor
    weight: Tensor

    def compute_features(self, values: Tensor) -> Tensor:
        """Return the features of `values`, of shape (rows, positions)."""
        features = torch.addcmul(self.shift, values, self.scale)
        return (features.relu() if self.is_rectified else features) - self.centre

    def compute_score(self, values: Tensor) -> Tensor:
        """Return the unit's term of the output, for each row of `values`."""
        return self.compute_features(values) @ self.weight


class Readout:
    """Fits units to training rows with the `targets` and positive `sample_weights`.

    Boolean targets get equal weight on each side. Of standardized numbers, the negative ones are the
    controls.
    """

    def __init__(self, targets: Tensor, sample_weights: Tensor) -> None:
        if targets.is_floating_point():
            self.shares = sample_weights / sample_weights.sum()
            centred = targets - self.shares @ targets
            self.contrast = 2 * self.shares * centred * _invert_variance(self.shares @ centred**2)
            control_weights = sample_weights * (centred <= 0)
        else:
            case_weights = sample_weights * targets
            control_weights = sample_weights * ~targets
            self.contrast = case_weights / case_weights.sum() - control_weights / control_weights.sum()
            self.shares = self.contrast.abs() / 2
        self.control_shares = control_weights / control_weights.sum()
        self.standard_error = self.contrast.norm()

    def build_linear_unit(self, values: Tensor) -> Unit:
        """Return the unit that standardizes `values`. Its weight is the prior standard deviation."""
        mean, scale = self.compute_standardization(values)
        difference = self.contrast @ values * scale
        residual_variance = (1 - difference**2 / 4).clamp(min=MIN_RESIDUAL_VARIANCE)
        t = difference / self.standard_error * residual_variance.rsqrt()
        return Unit(False, scale, -mean * scale, torch.zeros_like(mean), t.abs() ** T_EXPONENT)

    def build_rectified_unit(self, values: Tensor, threshold_sd: Tensor) -> Unit:
        """Return the unit that passes what lies over `threshold_sd` from the controls, on the cases' side.

        It responds to a deviation that only some of the cases have. Its weight is the prior standard
        deviation, from the difference between the classes relative to that of normally distributed values.
        """
        control_mean = self.control_shares @ values
        squares = (values - control_mean) ** 2
        control_variance = self.control_shares @ squares
        difference = self.contrast @ values
        # The controls' variance is averaged with that of all rows, which is estimated from more of them.
        variance = (control_variance + self.shares @ squares - difference**2 / 4) / 2
        scale = difference.sign() * _invert_variance(variance) / RECTIFIED_SD
        shift = -control_mean * scale - threshold_sd / RECTIFIED_SD
        features = torch.addcmul(shift, values, scale).relu()
        z = (self.contrast @ features / self.standard_error).relu()
        return Unit(True, scale, shift, self.shares @ features, z**T_EXPONENT)

    def compute_standardization(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return each column's mean in `values`, and its inverse standard deviation, or 0 if constant."""
        mean = self.shares @ values
        return mean, _invert_variance(self.shares @ (values - mean) ** 2)

    def fit_weights(self, units: Sequence[Unit], inputs: Sequence[Tensor], gains: Tensor) -> list[Unit]:
        """Return `units` with the weights of one ridge regression on all of them.

        Each unit has its own tensor of `inputs`, and its prior variance is multiplied by its entry in
        `gains`. The training rows' outputs get a mean of 0 and a variance of 1.
        """
        row_count = len(self.shares)
        kernel = self.shares.new_zeros(row_count, row_count)
        for unit, values, gain in zip(units, inputs, gains, strict=True):
            features = unit.compute_features(values) * unit.weight
            kernel = kernel + gain * (features @ features.T)
        # The penalty is the mean eigenvalue, as in `VoxelLinear`.
        penalty = (self.shares @ kernel.diagonal()).clamp(min=TINY) / row_count
        identity = torch.eye(row_count, device=kernel.device)
        dual = torch.linalg.solve(self.shares[:, None] * kernel / penalty + identity, self.contrast) / penalty
        dual = dual * _invert_variance(self.shares @ (kernel @ dual) ** 2)
        return [
            replace(unit, weight=gain * unit.weight**2 * (dual @ unit.compute_features(values)))
            for unit, values, gain in zip(units, inputs, gains, strict=True)
        ]


def _invert_variance(variance: Tensor) -> Tensor:
    return (variance > TINY) * variance.clamp(min=TINY).rsqrt()
