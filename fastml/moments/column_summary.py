"""`ColumnSummary`: the mergeable mean and standard deviation of each column."""

from dataclasses import dataclass

import numpy as np

from fastml._data.sources import Batch
from fastml._matrix.passes.scaling import compute_observed_moments
from fastml._serialization import Versioned

from .factored import FactoredMoments
from .summary import merge_means


@dataclass(frozen=True, eq=False)
class ColumnSummary(Versioned):
    """The statistics that `StandardScaler` stores of its training rows. ``a + b`` merges two sets.

    Attributes
    ----------
    weights : ndarray of shape (d,)
        The total weight of each column's values other than NaN.
    origin, offset : ndarray of shape (d,)
        As in `Moments`.
    std : ndarray of shape (d,)
        The standard deviations with ``ddof=0``, which unlike their squares cannot overflow.
    eps : ndarray of shape (d,)
        The machine epsilon of each column's stored dtype.
    """

    weights: np.ndarray
    origin: np.ndarray
    offset: np.ndarray
    std: np.ndarray
    eps: np.ndarray

    def __add__(self, other: "ColumnSummary") -> "ColumnSummary":
        # Each column has its own weight, so it is merged as a class with one column.
        first, second = ((s.weights, s.origin[:, None], s.offset[:, None]) for s in (self, other))
        weights, origin, offset, difference, _ = merge_means(first, second)
        p, q = np.sqrt([self.weights, other.weights] / np.where(weights > 0, weights, 1.0))
        std = np.hypot(np.hypot(p * self.std, q * other.std), p * q * difference[:, 0])
        eps = np.maximum(self.eps, other.eps)
        return ColumnSummary(weights, origin[:, 0], offset[:, 0], std, eps)


def reduce_batch_by_column(batch: Batch) -> ColumnSummary:
    """Summarize each column of X in O(n d), without its NaN."""
    X = batch.X
    weights, origin, offset, std = compute_observed_moments(X, batch.read_weights())
    return ColumnSummary(weights, origin, offset, std, X.eps)


def extract_column_summary(moments: FactoredMoments) -> ColumnSummary:
    """Return the diagonal of centered `moments` without classes."""
    weights = moments.weights.repeat(len(moments.eps))
    columns = moments.root().T
    std = np.sqrt(np.vecdot(columns, columns)) / np.sqrt(weights)
    return ColumnSummary(weights, moments.origins[0], moments.offsets[0], std, moments.eps)
