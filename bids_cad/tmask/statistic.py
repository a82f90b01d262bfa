"""The t statistic of the target in a linear model, from running sums over batches of participants."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bids_cad.design_matrix import check_confounds
from bids_cad.disk_array import split_rows
from bids_cad.univariate.linear_model import LinearModel, combine_correlations

# The number of values converted to double precision at a time: it fits a core's cache, or saturates a GPU.
CPU_CHUNK_SIZE = 2**17
GPU_CHUNK_SIZE = 2**24


def compute_t_statistic(
    batches: Iterable[np.ndarray | Tensor], labels: np.ndarray, confounds: pd.DataFrame, device: str = "cpu"
) -> np.ndarray:
    """Return the t statistic of `labels` for each column, adjusted for `confounds`.

    That is cases minus controls, or the slope on a number. Several columns of `labels` get an F test, as the
    t with the same p value and the sign of their sum's effect.

    `batches` have shape (participants, voxels), and their rows are in the order of `labels`. One batch is in
    memory at a time. If `confounds` has no columns, this is the two-sample test. An undefined statistic is
    zero: in a constant voxel, and in every voxel if `labels` are collinear with `confounds`.
    """
    check_confounds(confounds, len(labels))
    model = LinearModel.build(labels, confounds)
    contrasts = model.contrast.reshape(len(labels), -1).T
    contrasts = contrasts / (np.linalg.norm(contrasts[0]) or 1)
    basis = torch.as_tensor(np.vstack([contrasts, model.nuisance_basis.T]), device=device)

    start = 0
    for batch in (torch.as_tensor(values, device=device) for values in batches):
        if not start:
            # Subtracting the first row from every row keeps the sums small, and changes no residual.
            first_row = batch[0].clone()
            projections = basis.new_zeros(len(basis), len(first_row))
            sum_of_squares = basis.new_zeros(len(first_row))
        chunk_size = CPU_CHUNK_SIZE if batch.is_cpu else GPU_CHUNK_SIZE
        for columns in split_rows(len(first_row), chunk_size // len(batch) + 1):
            values = batch[:, columns].double() - first_row[columns]
            projections[:, columns] += basis[:, start : start + len(batch)] @ values
            sum_of_squares[columns] += values.square_().sum(0)
        start += len(batch)
    effects = projections[: model.rank].clone()
    total = sum_of_squares - projections[model.rank :].square_().sum(0)
    is_defined = total - effects.square().sum(0) > 1e-12 * sum_of_squares
    correlations = torch.where(is_defined, effects * total.rsqrt(), 0).cpu().numpy()
    return model.convert_to_t(combine_correlations(correlations)).astype(np.float32)
