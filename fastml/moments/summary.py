"""`Moments`, and the Gram and covariance matrices."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fastml._data import ArrayLike, MatrixLike, as_matrix, as_weights
from fastml._data.sources import Batch, as_source
from fastml._matrix import DesignMatrix
from fastml._matrix.dense import compute_small_gram
from fastml._matrix.weight_statistics import (
    WeightStatistics,
    compute_effective_row_count,
    compute_variance_divisor,
    compute_weight_statistics,
    merge_weight_statistics,
)
from fastml._serialization import Versioned


@dataclass(eq=False)
class Moments(Versioned):
    """The total weight, mean and scatter of a set of rows. ``a + b`` merges two sets.

    Attributes
    ----------
    weight : float
        The sum of the weights: the number of rows, if they have none.
    count : int
        The number of rows of positive weight.
    origin, offset : ndarray of shape (d,)
        A point within the data, and the mean's difference from it. Together they hold the mean
        to more digits than one float, which merging needs if the data is far from zero.
    scatter : ndarray of shape (d, d)
        The weighted sum of ``outer(x - mean, x - mean)``.
    precision : float
        The approximate error of ``scatter[i, j]``, over ``sqrt(scatter[i, i] * scatter[j, j])``.
    weight_statistics : dict or None
        The sums over the weights that `covariance` needs. None if the rows have no weights.
    column_sums : ndarray of shape (d,) or None
        Set only by a fit without an intercept, whose scatter is taken about zero.

    Examples
    --------
    >>> from fastml import Moments
    >>> both = Moments.of([[1.0], [2.0]]) + Moments.of([[6.0]])
    >>> both.weight, both.mean, both.covariance()
    (3.0, array([3.]), array([[7.]]))
    """

    weight: float
    count: int
    origin: np.ndarray
    offset: np.ndarray
    scatter: np.ndarray
    precision: float
    weight_statistics: WeightStatistics | None = None
    column_sums: np.ndarray | None = None

    @staticmethod
    def of(X: MatrixLike, *, sample_weight: ArrayLike | None = None) -> "Moments":
        """Compute the moments of X in one pass. Weights count as in `fastml.covariance`."""
        if source := as_source(X, None, sample_weight):
            return source.reduce_batches(_compute_batch_moments).summary
        matrix = as_matrix(X, sparse=True)
        weights = as_weights(sample_weight, matrix.row_count, allow_all_zero=True, search=False)
        return compute_moments(matrix, weights, allow_underflow=True)

    @property
    def mean(self) -> np.ndarray:
        """The weighted mean of each column."""
        return self.origin + self.offset

    def covariance(self, ddof: float = 1) -> np.ndarray:
        """Return the covariance matrix, as `fastml.covariance` defines it."""
        return self.scatter / _get_divisor(self.weight_statistics, self.weight, ddof)

    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        if len(self.origin) != len(other.origin):
            column_counts = f"{len(self.origin)} and {len(other.origin)}"
            raise ValueError(f"Cannot merge Moments of {column_counts} columns.")
        weight, origin, offset, difference, difference_weight = merge_means(
            (self.weight, self.origin, self.offset), (other.weight, other.origin, other.offset)
        )
        scatter = np.outer(difference, difference)
        scatter *= difference_weight
        scatter += self.scatter + other.scatter
        precision = max(self.precision, other.precision)
        statistics = merge_weight_statistics(
            self.weight_statistics, self.weight, other.weight_statistics, other.weight
        )
        count = self.count + other.count
        return Moments(weight, count, origin, offset, scatter, precision, statistics)

    def __radd__(self, other: int) -> "Moments":
        """Support the built-in `sum`, which starts from 0."""
        return self if other == 0 else NotImplemented


Mean = tuple[Any, np.ndarray, np.ndarray]  # a weight, origin and offset, or one for each class


def merge_means(a: Mean, b: Mean) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]:
    """Return the merged mean, the difference of the means and its weight in the scatter."""
    weight_a, weight_b = np.asarray(a[0])[..., None], np.asarray(b[0])[..., None]
    difference = (b[1] - a[1]) + (b[2] - a[2])
    # Updating the mean with the larger weight has the smallest rounding error.
    if weight_a.size == 1:  # Python floats make a one-row update several times faster
        min_weight, max_weight = sorted((weight_a.item(), weight_b.item()))
        fraction = min_weight / (min_weight + max_weight or 1)
        heavier, step = (a, fraction) if max_weight == weight_a.item() else (b, -fraction)
        start, offset = heavier[1], heavier[2] + step * difference
    else:
        min_weight, max_weight = np.minimum(weight_a, weight_b), np.maximum(weight_a, weight_b)
        fraction, is_a_heavier = (
            min_weight / np.where(max_weight > 0, min_weight + max_weight, 1),
            weight_a >= weight_b,
        )
        start = np.where(is_a_heavier, a[1], b[1])
        offset = np.where(is_a_heavier, a[2] + fraction * difference, b[2] - fraction * difference)
    # Move the origin to the mean, and keep the rounding error in the offset.
    origin = start + offset
    offset -= origin - start
    return a[0] + b[0], origin, offset, difference, fraction * max_weight


def _get_divisor(statistics: WeightStatistics | None, weight: float, ddof: float) -> float:
    divisor = compute_variance_divisor(statistics, weight, ddof)
    if not divisor > 0:
        raise ValueError(
            f"A covariance with ddof={ddof} needs more rows than that, got "
            f"{compute_effective_row_count(statistics, weight):g}"
            + (" (the effective row count of sample_weight)." if statistics else ".")
        )
    return divisor


def compute_moments(
    X: DesignMatrix,
    weights: np.ndarray | None = None,
    *,
    center: bool = True,
    allow_float32: bool = False,
    allow_underflow: bool = False,
    summarize_weights: bool = True,
) -> Moments:
    """Return `DesignMatrix.compute_moments` without classes, as mergeable `Moments`.

    A caller that already has the weight statistics saves their pass with `summarize_weights=False`.
    """
    moments = X.compute_moments(
        weights, center=center, allow_float32=allow_float32, allow_underflow=allow_underflow
    )
    return Moments(
        moments.counts.item(),
        moments.positive_count,
        moments.origins[0],
        moments.offsets[0],
        moments.within,
        moments.precision,
        compute_weight_statistics(weights) if summarize_weights else None,
        moments.column_sums,
    )


def gram(X: MatrixLike, *, sample_weight: ArrayLike | None = None) -> np.ndarray:
    """The Gram matrix ``X.T @ W @ X``, not centered.

    Parameters
    ----------
    X : array or table of shape (n, d)
    sample_weight : array of shape (n,), optional
        The diagonal of W.

    Returns
    -------
    ndarray of shape (d, d)
        Float64. For float32 X it is accurate to float32 precision.

    Examples
    --------
    >>> from fastml import gram
    >>> gram([[1, 2], [3, 4]])
    array([[10., 14.],
           [14., 20.]])
    """
    if (product := compute_small_gram(X, sample_weight)) is not None:
        return product
    if source := as_source(X, None, sample_weight):
        return source.reduce_batches(_compute_batch_gram).summary
    matrix = as_matrix(X, sparse=True)
    weights = as_weights(sample_weight, matrix.row_count, allow_all_zero=True, search=False)
    return matrix.compute_gram(weights)


def _compute_batch_gram(batch: Batch) -> np.ndarray:
    return batch.X.compute_gram(batch.read_weights())


def _compute_batch_moments(batch: Batch, allow_float32: bool = False) -> Moments:
    weights = batch.read_weights()
    return compute_moments(batch.X, weights, allow_float32=allow_float32, allow_underflow=True)


def covariance(
    X: MatrixLike, *, sample_weight: ArrayLike | None = None, ddof: float = 1
) -> np.ndarray:
    """The covariance of the columns of X, accurate however far the data is from zero.

    Parameters
    ----------
    X : array or table of shape (n, d)
    sample_weight : array of shape (n,), optional
        If all are integers, they count as repeated rows. Otherwise they are reliability weights,
        as in ``np.cov(aweights=...)``, whose scale does not matter.
    ddof : float, default=1
        The divisor is ``sum(w) - ddof`` for integer weights, and otherwise
        ``sum(w) - ddof * sum(w**2) / sum(w)``.

    Returns
    -------
    ndarray of shape (d, d)
        Float64. For float32 X it is accurate to float32 precision.

    Examples
    --------
    >>> from fastml import covariance
    >>> covariance([[1e15 + 1], [1e15 + 2], [1e15 + 3]])
    array([[1.]])
    """
    if source := as_source(X, None, sample_weight):
        reducer = partial(_compute_batch_moments, allow_float32=True)
        return source.reduce_batches(reducer).summary.covariance(ddof)
    matrix = as_matrix(X, sparse=True)
    weights = as_weights(sample_weight, matrix.row_count, search=False)
    moments = matrix.compute_moments(weights, allow_float32=True, allow_underflow=True)
    divisor = _get_divisor(compute_weight_statistics(weights), moments.counts.item(), ddof)
    return np.divide(moments.within, divisor, out=moments.within)
