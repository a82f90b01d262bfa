"""The general linear model of each column on the target, the site and the other confounds."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import orth

from bids_cad.design_matrix import DesignMatrix

RANK_TOLERANCE = 1e-9
MIN_CONTRAST_NORM = 1e-6
# A column whose residuals have less than this share of its norm is explained by the confounds.
MIN_RESIDUAL_SHARE = 1e-6
MAX_EXACT_T = 20
T_GRID_SIZE = 1000


@dataclass(frozen=True)
class LinearModel:
    """The design of a test of the target.

    Attributes:
        nuisance_basis: orthonormal columns that span the site indicators and the confounds' splines.
        contrast: the labels' residuals on that basis. It is zero if the confounds determine the labels.
            For an F test it has orthonormal columns, of which the first is for the sum of the labels'
            columns.
    """

    nuisance_basis: np.ndarray
    contrast: np.ndarray

    @classmethod
    def build(cls, labels: np.ndarray, confounds: pd.DataFrame) -> LinearModel:
        """Return the model of `labels`, which may have several columns, given `confounds`."""
        design = DesignMatrix(confounds)
        columns = np.hstack([design.build_site_indicators(confounds), design.build_spline_matrix(confounds)])
        basis = orth(columns, RANK_TOLERANCE)
        contrast = labels - basis @ (basis.T @ labels)
        if contrast.ndim > 1:
            columns, triangle = np.linalg.qr(np.column_stack([contrast.sum(1), contrast[:, 1:]]))
            contrast = (columns * np.sign(triangle.diagonal()))[
                :, np.abs(triangle.diagonal()) > MIN_CONTRAST_NORM
            ]
        model = cls(basis, contrast)
        # Relative to an indicator's, so that the unit of a continuous target does not matter.
        is_testable = np.linalg.norm(contrast) > MIN_CONTRAST_NORM * np.ptp(labels.astype(float)) > 0
        return model if is_testable and model.degrees_of_freedom > 0 else cls(basis, np.zeros(len(labels)))

    @property
    def rank(self) -> int:
        """The number of columns of `contrast`."""
        return self.contrast.size // len(self.contrast)

    @property
    def degrees_of_freedom(self) -> int:
        """The residual degrees of freedom, for independent rows."""
        return len(self.contrast) - self.nuisance_basis.shape[1] - self.rank

    def remove_nuisance(self, values: np.ndarray) -> np.ndarray:
        """Return the residuals of the columns of `values` on the nuisance basis."""
        basis = self.nuisance_basis.astype(values.dtype)
        return values - basis @ (basis.T @ values)

    def compute_unit_residuals(self, values: np.ndarray) -> np.ndarray:
        """Return the residuals of `values`, scaled to unit norm. Columns without any are zero."""
        # Subtracting the first row keeps a constant column exactly zero, and changes no residual.
        shifted = values - values[0]
        residuals = self.remove_nuisance(shifted)
        norms, totals = (np.sqrt(np.einsum("ij,ij->j", array, array)) for array in (residuals, shifted))
        residuals *= np.divide(1, norms, out=np.zeros_like(norms), where=norms > MIN_RESIDUAL_SHARE * totals)
        return residuals

    def convert_to_t(self, correlations: np.ndarray) -> np.ndarray:
        """Return the t statistics of the partial `correlations` with the target.

        For an F test they are signed multiple correlations, and each t has the two-sided p value of the F.
        """
        df = max(self.degrees_of_freedom, 0)
        unexplained = np.maximum(1 - correlations**2, np.finfo(float).eps)
        t = correlations * np.sqrt(df / unexplained)
        if self.rank == 1:
            return t
        # The special functions are too slow for every voxel. Past the grid, the difference hardly changes.
        grid = np.linspace(0, MAX_EXACT_T, T_GRID_SIZE)
        exact = -special.stdtrit(df, special.fdtrc(self.rank, df, grid**2 / self.rank) / 2)
        return t + np.sign(t) * np.interp(np.abs(t), grid, exact - grid)


def combine_correlations(correlations: np.ndarray) -> np.ndarray:
    """Return the multiple correlations for the `correlations` with orthonormal contrasts, on the second-last
    axis.

    Each has the sign of the first contrast's.
    """
    first = correlations[..., 0, :]
    return first if correlations.shape[-2] == 1 else np.copysign(np.linalg.norm(correlations, axis=-2), first)
