"""Find rows whose features are far more alike than those of unrelated participants. No label is used."""

import numpy as np
import pandas as pd
from scipy import special

from bids_cad.cohort.residuals import BLOCK_VALUES, MAD_TO_SD, ConfoundProjection, compute_residuals
from bids_cad.disk_array import split_rows

MIN_ROWS = 8
MIN_FEATURES = 8
# Added to the eigenvalues before whitening, as multiples of their mean. The first suits differences that have
# the features' covariance, as twins' do, and the second suits independent measurement noise.
RIDGES = (0.2, 3.0)
FALSE_DISCOVERY_RATE = 0.01
# The null distribution is estimated from the pairs of at most this many rows.
NULL_ROWS = 1000
MIN_CORRELATION = 0.3
# Two outliers can be correlated and still far apart. This is a share of the median squared distance.
MAX_SQUARED_DISTANCE = 0.75
# A pair must stand out from each member's neighbor of this rank, or a scanner's rows would form one family.
BACKGROUND_RANK = 12
PAIR_DTYPES = {"first": int, "second": int, "correlation": float, "p_value": float}


def find_similar_pairs(features: pd.DataFrame, confounds: pd.DataFrame) -> pd.DataFrame:
    """Return the pairs of rows that are rescans or close relatives, most significant first.

    `features` may have missing cells. The effects of the complete columns of `confounds` are removed first.
    The result has the row positions `first` < `second`, their `correlation` after whitening, and its
    uncorrected `p_value`.
    """
    no_pairs = pd.DataFrame(columns=list(PAIR_DTYPES)).astype(PAIR_DTYPES)
    row_count, feature_count = features.shape
    if row_count < MIN_ROWS or feature_count < MIN_FEATURES:
        return no_pairs
    projection = ConfoundProjection.fit(confounds.dropna(axis=1))
    residuals, is_usable = compute_residuals(features.to_numpy(float), projection)
    if residuals.shape[1] < MIN_FEATURES:
        return no_pairs
    scores, singular_values, _ = np.linalg.svd(residuals, full_matrices=False)
    eigenvalues = singular_values**2 / np.mean(singular_values**2)
    test_count = len(RIDGES) * row_count * (row_count - 1) / 2
    # The Benjamini-Hochberg threshold if there were as many discoveries as rows.
    max_p_value = FALSE_DISCOVERY_RATE * row_count / test_count
    tables = [
        _test_pairs(scores * np.sqrt(eigenvalues / (eigenvalues + ridge)), is_usable, projection, max_p_value)
        for ridge in RIDGES
    ]
    pairs = pd.concat(tables).sort_values("p_value", kind="stable").drop_duplicates(["first", "second"])
    p_values = pairs["p_value"].to_numpy()
    is_significant = p_values <= FALSE_DISCOVERY_RATE * np.arange(1, len(pairs) + 1) / test_count
    return pairs[p_values <= p_values[is_significant].max(initial=-1)].reset_index(drop=True)


def match_reference_rows(
    features: pd.DataFrame,
    confounds: pd.DataFrame,
    reference_features: pd.DataFrame,
    reference_confounds: pd.DataFrame,
) -> np.ndarray:
    """Return for each row of `features` the position of its rescan or twin in `reference_features`, or -1.

    `confounds` and `reference_confounds` describe the two tables' rows. Only the
    columns that both sides have are used.
    """
    reference_count = len(reference_features)
    pairs = find_similar_pairs(
        pd.concat([reference_features, features], join="inner", ignore_index=True),
        pd.concat([reference_confounds, confounds], join="inner", ignore_index=True),
    )
    pairs = pairs[(pairs["first"] < reference_count) & (pairs["second"] >= reference_count)]
    pairs = pairs.drop_duplicates("second")
    matches = np.full(len(features), -1)
    matches[pairs["second"] - reference_count] = pairs["first"]
    return matches


def _test_pairs(
    whitened: np.ndarray, is_usable: np.ndarray, projection: ConfoundProjection, max_p_value: float
) -> pd.DataFrame:
    """Test each row's nearest neighbors, in blocks. Pairs with a p-value over `max_p_value` are omitted."""
    row_count = len(whitened)
    norms = np.linalg.norm(whitened, axis=1)
    vectors = (whitened / np.maximum(norms, 1e-6)[:, None]).astype(np.float32)
    null_rows = np.random.default_rng(0).permutation(row_count)[:NULL_ROWS]
    df = min(_estimate_null_df(vectors, null_rows, projection), is_usable.shape[1] - 1)
    rank = min(BACKGROUND_RANK, row_count // 3)
    # The correlations that the projection induces matter in a small cohort, so every row is tested.
    min_z = -special.ndtri(max_p_value) if row_count > NULL_ROWS else -np.inf
    background = np.zeros(row_count)
    candidates = []
    for rows in _batch_rows(np.arange(row_count), row_count):
        block = vectors[rows] @ vectors.T
        block[np.arange(len(rows)), rows] = -1
        is_selected = _convert_to_z(block.max(1), df) > min_z
        selected = rows[is_selected]
        block = _adjust_correlations(block[is_selected], selected, slice(None), projection)
        neighbors = np.argpartition(-block, rank - 1, axis=1)[:, :rank]
        correlations = np.take_along_axis(block, neighbors, 1)
        background[selected] = correlations.min(1)
        columns = {"first": selected.repeat(rank), "second": neighbors.ravel()}
        candidates.append(pd.DataFrame(columns | {"correlation": correlations.ravel()}))
    pairs = pd.concat(candidates)
    pairs = pairs[(pairs["first"] < pairs["second"]) & (pairs["correlation"] > MIN_CORRELATION)]
    first, second = pairs[["first", "second"]].to_numpy().T

    expected_z = -special.ndtri(rank / row_count)
    excess_z = np.maximum(_convert_to_z(background, df) - expected_z, 0)
    pair_df = df * _compute_df_shares(is_usable, first, second)
    z = _convert_to_z(pairs["correlation"].to_numpy(), pair_df)
    p_values = special.ndtr(np.maximum(excess_z[first], excess_z[second]) - z)

    cosines = np.array([vectors[i] @ vectors[j] for i, j in zip(first, second, strict=True)])
    squared_distances = norms[first] ** 2 + norms[second] ** 2 - 2 * cosines * norms[first] * norms[second]
    is_close = squared_distances < MAX_SQUARED_DISTANCE * 2 * np.median(norms**2)
    return pairs.assign(p_value=p_values)[is_close & (cosines > MIN_CORRELATION) & (p_values <= max_p_value)]


def _batch_rows(rows: np.ndarray, column_count: int) -> list[np.ndarray]:
    return [rows[batch] for batch in split_rows(len(rows), BLOCK_VALUES // column_count + 1)]


def _estimate_null_df(vectors: np.ndarray, null_rows: np.ndarray, projection: ConfoundProjection) -> float:
    """Return the degrees of freedom that give unrelated rows' correlations their observed spread."""
    block = _adjust_correlations(vectors[null_rows] @ vectors[null_rows].T, null_rows, null_rows, projection)
    correlations = block[np.triu_indices(len(null_rows), 1)]
    # Nearly two standard errors are added, since a small cohort may underestimate the spread.
    sd = MAD_TO_SD * np.median(np.abs(correlations)) * (1 + 2 / np.sqrt(len(correlations)))
    return 1 / max(sd**2, 1e-12) - 1


def _adjust_correlations(
    block: np.ndarray, rows: np.ndarray, other_rows: np.ndarray | slice, projection: ConfoundProjection
) -> np.ndarray:
    """Subtract from `block`, `rows` by `other_rows`, the correlations that `projection` induces."""
    induced = np.clip(projection.compute_residual_correlations(rows, other_rows), -0.5, 0.99)
    # This is the difference on Fisher's z scale.
    return (block - induced) / (1 - block * induced)


def _compute_df_shares(is_usable: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the share of the degrees of freedom that each pair has: fewer if both lack the same cells."""
    shares = is_usable.mean(1)
    overlaps = np.array([np.mean(is_usable[i] & is_usable[j]) for i, j in zip(first, second, strict=True)])
    return np.minimum(shares[first] * shares[second] / np.maximum(overlaps, 1e-12), np.sqrt(overlaps))


def _convert_to_z(correlations: np.ndarray, df: float | np.ndarray) -> np.ndarray:
    """Return normal deviates for `correlations`, by Wallace's approximation to Student's t with `df`."""
    squares = np.minimum(np.square(correlations, dtype=float), 1 - 1e-6)
    return np.sign(correlations) * np.sqrt(-np.maximum(df - 0.5, 0) * np.log1p(-squares))
