"""The results of the moment passes, and the numerical limits within which they are accepted."""

from dataclasses import dataclass

import numpy as np

from fastml._kernels.linear.means import center_means

from .parts import FLOAT32, FLOAT64

MAX_CANCELLATION = 32.0  # centering may reduce a sum of squares by this factor, or five bits
MIN_MEAN_SQUARE = {FLOAT32: 1e-24, FLOAT64: 1e-280}  # smaller squares may have underflowed
MAX_SUM_OF_SQUARES = 1e290


@dataclass(eq=False)
class ClassMoments:
    """The total weight and mean of each of k classes, and the pooled scatter about those means.

    Attributes
    ----------
    within : ndarray of shape (d, d)
    counts : ndarray of shape (k,)
        The total weight of each class.
    origins, offsets : ndarray of shape (k, d)
        A point within each class, and the mean's difference from it.
    precision : float
        The approximate error of ``within[i, j]``, over ``sqrt(within[i, i] * within[j, j])``.
    positive_count : int
        The number of rows with positive weight.
    column_sums : ndarray of shape (d,) or None
        The weighted column sums, set only by an uncentered pass.
    """

    within: np.ndarray
    counts: np.ndarray
    origins: np.ndarray
    offsets: np.ndarray
    precision: float
    positive_count: int = 0
    column_sums: np.ndarray | None = None

    @property
    def means(self) -> np.ndarray:
        return self.origins + self.offsets

    def compute_between_factor(self) -> tuple[np.ndarray, np.ndarray]:
        """Return F, for which ``F.T @ F`` is the scatter between classes, and the class means,
        which are NaN for a class without weight."""
        factor, means = np.empty(self.offsets.shape), np.empty(self.offsets.shape)
        origins, offsets = np.ascontiguousarray(self.origins), np.ascontiguousarray(self.offsets)
        center_means(origins, offsets, np.ascontiguousarray(self.counts, FLOAT64), means, factor)
        return factor, means


@dataclass(eq=False)
class ColumnMoments:
    """For each of k classes, the total weight and the weighted sums of ``x - origin`` and of its
    square. `counts` has shape (k,), and the other fields (k, d)."""

    counts: np.ndarray
    origins: np.ndarray
    sums: np.ndarray
    sums_of_squares: np.ndarray

    @property
    def offsets(self) -> np.ndarray:
        return self.sums / self.counts[:, None]

    @property
    def within(self) -> np.ndarray:
        """Each column's sum of squares about the class means."""
        return self.sums_of_squares.sum(axis=0) - np.einsum("kj,kj->j", self.sums, self.offsets)
