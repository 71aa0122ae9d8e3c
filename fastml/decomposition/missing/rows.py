"""Centered rows with missing values, and the compression of rows that share a pattern."""

from typing import NamedTuple

import numpy as np

from fastml._data import require_memory
from fastml._errors import make_nonfinite_error
from fastml._linalg.rounding import find_varying_columns
from fastml._matrix import DesignMatrix
from fastml._matrix.weights import select_optional

_MIN_COMPRESSED_ROWS = 48  # below this, the Python overhead of a QR exceeds the saving
_QR_ROW_COUNT = 2048


class IncompleteRows(NamedTuple):
    """The rows of X that have a positive weight and an observed value."""

    values: np.ndarray  # (X - origin - offset) / std; 0 where missing, and in constant columns
    is_observed: np.ndarray
    weights: np.ndarray | None
    origin: np.ndarray
    offset: np.ndarray
    std: np.ndarray  # of the observed values; 0 for a constant column
    indices: np.ndarray  # in X


def copy_observed_rows(X: DesignMatrix, rows: slice) -> tuple[np.ndarray, np.ndarray]:
    """Return a float64 copy of `rows`, and the mask of its values that are not NaN."""
    values = np.ascontiguousarray(X.copy_rows(rows))
    if (is_infinite := np.isinf(values)).any():
        row, column = np.argwhere(is_infinite)[0].tolist()
        raise make_nonfinite_error(np.inf, f"{X.describe_column(column)}, row {rows.start + row}")
    return values, values == values


def read_incomplete_rows(X: DesignMatrix, weights: np.ndarray | None) -> IncompleteRows:
    """Standardize a copy of X. Raise ValueError if a column has no observed value."""
    n, d = X.row_count, X.column_count
    require_memory(20 * n * d, f'missing="em" on {n:,} x {d:,} values', "fit a sample of the rows")
    values, is_observed = copy_observed_rows(X, slice(0, n))
    indices = np.flatnonzero(is_observed.any(axis=1) & (weights is None or weights > 0))
    if len(indices) < n:
        values, is_observed = values[indices], is_observed[indices]
        weights = select_optional(weights, indices)
    if not (has_values := is_observed.any(axis=0)).all():
        raise ValueError(
            f"{X.describe_column(int(has_values.argmin()))} has no observed value"
            f"{'' if weights is None else ' of positive weight'}, so its mean and loadings are "
            "undefined. Drop that column."
        )
    fractions = np.ones(len(values)) if weights is None else weights / weights.max()
    totals = np.einsum("i,ij->j", fractions, is_observed)
    # A shift by one of its values gives a constant column its exact mean.
    origin = values[is_observed.argmax(axis=0), np.arange(d)]
    values -= origin
    np.copyto(values, 0.0, where=~is_observed)
    offset = np.einsum("i,ij->j", fractions, values) / totals
    values -= offset
    values *= is_observed
    scale = np.maximum(values.max(axis=0), -values.min(axis=0))  # so that squares cannot overflow
    values /= np.where(scale, scale, 1)
    std = np.sqrt(np.einsum("i,ij,ij->j", fractions, values, values) / totals)
    std *= find_varying_columns(X.eps, origin + offset, std * scale)
    values /= np.where(std, std, np.inf)
    return IncompleteRows(values, is_observed, weights, origin, offset, std * scale, indices)


def group_rows_by_pattern(is_observed: np.ndarray, min_count: int) -> list[np.ndarray]:
    """Return the sorted indices of each set of more than `min_count` equal rows."""
    n, d = is_observed.shape
    packed = np.zeros((n, -(-d // 64) * 8), np.uint8)
    packed[:, : -(-d // 8)] = np.packbits(is_observed, axis=1)
    keys = packed.view(np.uint64)
    order = np.lexsort(keys.T) if d > 64 else keys[:, 0].argsort()
    keys, is_bound = keys[order], np.ones(n + 1, bool)
    (keys[1:] != keys[:-1]).any(axis=1, out=is_bound[1:-1])
    (bounds,) = is_bound.nonzero()
    (groups,) = (bounds[1:] - bounds[:-1] > min_count).nonzero()
    return [np.sort(order[bounds[group] : bounds[group + 1]]) for group in groups]


def compress_patterns(
    values: np.ndarray, is_observed: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return new values, masks and `scales` with the same likelihood and a total weight of 1.

    A row has the weight ``scale**2``, and its values and mean are multiplied by `scale`. The rows
    of a frequent pattern are replaced by the triangular factor of ``[scales, values]``.
    """
    n, d = values.shape
    scales = np.full(n, n**-0.5) if weights is None else np.sqrt(weights / weights.sum())
    values, is_kept = values * scales[:, None], np.ones(n, bool)
    for rows in group_rows_by_pattern(is_observed, max(_MIN_COMPRESSED_ROWS, 2 * d)):
        factor = np.empty((0, d + 1))
        for chunk in np.array_split(rows, -(-len(rows) // max(_QR_ROW_COUNT, 2 * d))):
            stacked = np.vstack([factor, np.column_stack([scales[chunk], values[chunk]])])
            factor = np.linalg.qr(stacked, "r")
        scales[rows[: d + 1]], values[rows[: d + 1]] = factor[:, 0], factor[:, 1:]
        is_kept[rows[d + 1 :]] = False
    if is_kept.all():
        return values, is_observed, scales
    return values[is_kept], is_observed[is_kept], scales[is_kept]


def check_factor_count(rows: IncompleteRows, requested_count: int) -> int:
    """Return at most d - 1 factors, which give any covariance. Raise ValueError if too many."""
    n, d = rows.values.shape
    if (factor_count := min(requested_count, d - 1)) > max(n - 2, 0):
        raise ValueError(
            f"{factor_count} components fit the {n} nonempty rows of X exactly for any imputed "
            f'values. With missing="em", set n_components to an integer of at most {max(n - 2, 0)}.'
        )
    return factor_count
