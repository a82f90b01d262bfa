"""Confounds as the columns of a regression.

In a table of confounds, `site` and every column that is not numeric are categories; the rest are continuous.
"""

import re
from dataclasses import dataclass
from numbers import Real

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.linalg import block_diag

from bids_cad.errors import BadDataError

SITE = "site"
# Degrees of freedom of the natural splines, the straight line included.
AGE_DF = 4
OTHER_DF = 2


def is_age(name: object) -> bool:
    """Return whether the column `name` denotes age."""
    return bool(
        re.search(r"((^|[\W_])(age|AGE)|Age|^(?i:(pt|nacc|scan|mri?)age))(?![a-z])|^age(at|in|y)", str(name))
    )


def is_continuous(values: pd.Series) -> bool:
    """Return whether the confound `values` is numeric, and is not the site."""
    return values.name != SITE and values.dtype.kind in "iuf"


def get_site_names(confounds: pd.DataFrame) -> np.ndarray:
    """Return each row's site as text. Without a site column, all rows have the site "" (empty)."""
    names, codes = _encode_sites(confounds)
    return names[codes]


def _encode_sites(confounds: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted site names, and each row's index in them. Only the distinct values become text."""
    if SITE not in confounds:
        return np.full(min(len(confounds), 1), ""), np.zeros(len(confounds), int)
    codes, values = confounds[SITE].array.factorize(use_na_sentinel=False)
    names, name_codes = np.unique(values.to_numpy(str), return_inverse=True)
    return names, name_codes[codes]


def group_rows_by_site(confounds: pd.DataFrame) -> dict[str, np.ndarray]:
    """Return the row indices of each site in `confounds`."""
    names, codes = _encode_sites(confounds)
    return {str(name): np.flatnonzero(codes == index) for index, name in enumerate(names)}


def validate_features(X: ArrayLike) -> np.ndarray:
    """Return `X` as a (participants, features) array of float64 or float32. NaN is a missing cell."""
    # The command imports this module before it needs scikit-learn, which is slow to load.
    from sklearn.utils.validation import check_array

    try:
        return check_array(X, dtype=[np.float64, np.float32], ensure_all_finite="allow-nan", input_name="X")
    except (TypeError, ValueError) as error:
        raise BadDataError(f"X must be a dense (participants, features) array of numbers: {error}") from error


def validate_binary_labels(
    labels: ArrayLike, argument_name: str = "labels", *, requires_cases: bool = True
) -> np.ndarray:
    """Return `labels` as booleans, true for a case. Error messages call them `argument_name`."""
    values = np.asarray(labels, object)
    if values.ndim != 1:
        raise BadDataError(f"{argument_name} must be one-dimensional; got shape {values.shape}.")
    is_control = np.array([isinstance(value, Real | np.bool_) and value == 0 for value in values], bool)
    is_case = np.array([isinstance(value, Real | np.bool_) and value == 1 for value in values], bool)
    if not (is_control | is_case).all() or not is_control.any() or (requires_cases and not is_case.any()):
        expected = (
            "both 0 (control) and 1 (case)" if requires_cases else "0 (control), and optionally 1 (case)"
        )
        raise BadDataError(f"{argument_name} must hold {expected}; got {sorted(set(map(repr, values)))[:5]}.")
    return is_case


def compute_balanced_weights(classes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return `weights`, rescaled to a mean of 1 and an equal sum in each of `classes`."""
    weights = np.ones(len(classes)) if weights is None else weights
    codes = np.unique(classes, return_inverse=True)[1]
    sums = np.bincount(codes, weights)
    return weights / sums[codes] * len(classes) / len(sums)


def check_confounds(confounds: pd.DataFrame, row_count: int | None, names: list | None = None) -> None:
    """Raise a ValueError unless `confounds` is a data frame whose columns `names` have no missing value.

    It must have `row_count` rows, unless that is None. By default all its columns are checked.
    """
    if not isinstance(confounds, pd.DataFrame):
        raise BadDataError(f"confounds must be a pandas DataFrame; got {type(confounds).__name__}.")
    if confounds.columns.has_duplicates:
        duplicate = confounds.columns[confounds.columns.duplicated()][0]
        raise BadDataError(f"confounds has more than one column {duplicate!r}.")
    if row_count is not None and len(confounds) != row_count:
        raise BadDataError(f"There are {row_count} participants, but confounds has {len(confounds)} rows.")
    for name in confounds if names is None else names:
        values = confounds[name]
        if not np.isfinite(values.to_numpy(float)).all() if is_continuous(values) else values.hasnans:
            raise BadDataError(
                f"In confounds, {name!r} has missing or infinite values. Impute them, or drop those rows."
            )


@dataclass(frozen=True)
class Spline:
    """A natural cubic spline, split into its straight line and curves that are uncorrelated with the line."""

    mean: float
    sd: float
    knots: np.ndarray
    mixing: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, df: int) -> Spline:
        """Put knots at quantiles of `values`, for `df` degrees of freedom including the linear term."""
        mean = values.mean()
        sd = values.std() if np.ptp(values) else np.inf
        line = cls(mean, sd, np.zeros(0), np.zeros((2, 0)))
        if df == 1:
            return line
        z = (values - mean) / sd
        knots = np.unique(np.quantile(z, np.linspace(0, 1, df + 1)))
        basis = _build_natural_basis(z, knots)
        if basis.shape[1] == 2 or np.linalg.matrix_rank(basis) < basis.shape[1]:
            return line
        return cls(mean, sd, knots, np.linalg.inv(np.linalg.qr(basis, "r"))[:, 2:] * np.sqrt(len(z)))

    def evaluate_linear_term(self, values: np.ndarray) -> np.ndarray:
        """Return the standardized `values` as one column."""
        return ((values - self.mean) / self.sd)[:, None]

    def evaluate_basis(self, values: np.ndarray) -> np.ndarray:
        """Return the nonlinear basis functions at `values`, one in each column."""
        return _build_natural_basis(self.evaluate_linear_term(values)[:, 0], self.knots) @ self.mixing

    def compute_roughness_transform(self) -> np.ndarray:
        """Return the change of basis that makes the integrated squared second derivative a sum of squares."""
        if not self.mixing.size:
            return np.zeros((0, 0))
        z, step = np.linspace(self.knots[0], self.knots[-1], 500, retstep=True)
        second_derivatives = np.diff(_build_natural_basis(z, self.knots) @ self.mixing, 2, axis=0) / step**1.5
        return np.linalg.pinv(np.linalg.qr(second_derivatives, "r"))


def _build_natural_basis(z: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Hastie et al., The Elements of Statistical Learning, equation 5.4. It is linear past the end knots."""
    cubes = np.maximum(z[:, None] - knots, 0) ** 3
    ratios = (cubes[:, :-1] - cubes[:, -1:]) / (knots[-1:] - knots[:-1])
    return np.column_stack([np.ones_like(z), z, ratios[:, :-1] - ratios[:, -1:]])


class DesignMatrix:
    """Encodes confounds with the levels and splines of the training rows. Columns are standardized."""

    def __init__(self, confounds: pd.DataFrame, age_df: int = AGE_DF, other_df: int = OTHER_DF) -> None:
        self.site_levels = _encode_sites(confounds)[0]
        self._splines: dict[object, Spline] = {}
        self._shares: dict[object, tuple[np.ndarray, np.ndarray]] = {}
        for name, values in confounds.items():
            if is_continuous(values):
                self._splines[name] = Spline.fit(values.to_numpy(float), age_df if is_age(name) else other_df)
            elif name != SITE:
                levels, counts = np.unique(values.to_numpy(str), return_counts=True)
                self._shares[name] = levels, counts / len(values)

    @property
    def continuous_names(self) -> list[object]:
        """The names of the continuous confounds."""
        return list(self._splines)

    @property
    def term_widths(self) -> list[int]:
        """The number of linear columns of each confound."""
        return [1] * len(self._splines) + [len(levels) - 1 for levels, _ in self._shares.values()]

    def build_site_indicators(self, confounds: pd.DataFrame) -> np.ndarray:
        """Return one indicator column for each training site. An unseen site is all zero."""
        names, codes = _encode_sites(confounds)
        return (names[:, None] == self.site_levels).astype(float)[codes]

    def build_linear_terms(self, confounds: pd.DataFrame) -> dict[object, np.ndarray]:
        """Return the linear columns of each confound but site. An unseen level gets the mean."""
        terms = {
            name: spline.evaluate_linear_term(confounds[name].to_numpy(float))
            for name, spline in self._splines.items()
        }
        for name, (levels, shares) in self._shares.items():
            indicators = confounds[name].to_numpy(str)[:, None] == levels
            p = shares[1:]
            terms[name] = (indicators[:, 1:] - p) / np.sqrt(p * (1 - p)) * indicators.any(1, keepdims=True)
        return terms

    def build_linear_matrix(self, confounds: pd.DataFrame) -> np.ndarray:
        """Return the linear terms of `confounds` as one matrix."""
        return np.hstack([np.zeros((len(confounds), 0)), *self.build_linear_terms(confounds).values()])

    def build_nonlinear_terms(self, confounds: pd.DataFrame) -> dict[object, np.ndarray]:
        """Return the nonlinear spline columns of each continuous confound."""
        return {
            name: spline.evaluate_basis(confounds[name].to_numpy(float))
            for name, spline in self._splines.items()
        }

    def build_spline_matrix(self, confounds: pd.DataFrame) -> np.ndarray:
        """Return the linear columns of `confounds`, followed by the nonlinear ones."""
        return np.hstack(
            [self.build_linear_matrix(confounds), *self.build_nonlinear_terms(confounds).values()]
        )

    def compute_roughness_transform(self) -> np.ndarray:
        """Return the change of basis under which a ridge penalty penalizes roughness."""
        return block_diag(
            np.zeros((0, 0)), *(spline.compute_roughness_transform() for spline in self._splines.values())
        )
