"""The input of multidimensional scaling: points and a metric, or a precomputed matrix."""

from typing import NamedTuple

import numpy as np

from fastml._errors import check_column_count
from fastml._matrix import DesignMatrix
from fastml.pairwise import (
    Metric,
    as_points,
    compute_pairwise_matrix,
    make_lazy_pairwise_matrix,
    require_symmetric,
)
from fastml.pairwise.matrices import reject_similarities

_MAX_EXACT_COMPARISON_SIZE = 400  # up to this size, exact comparison is the faster symmetry test


class Dissimilarities(NamedTuple):
    """`points` is X in float64, and `eps` the machine epsilon of the dissimilarities."""

    metric: Metric
    points: np.ndarray
    eps: float

    @classmethod
    def from_matrix(cls, X: DesignMatrix, metric: Metric) -> "Dissimilarities":
        """Validate X. Points are copied; a precomputed matrix is not."""
        points = as_points(X, missing=metric.takes_missing)
        if metric.name == "precomputed":
            if len(points) > _MAX_EXACT_COMPARISON_SIZE or not np.array_equal(points, points.T):
                require_symmetric(points)
            reject_similarities(points)
            return cls(metric, points, float(X.eps.max()))
        shares_memory = isinstance(array := X.parts[0], np.ndarray) and np.may_share_memory(
            points, array
        )
        return cls(metric.canonicalize(), points.copy() if shares_memory else points, 2.0**-52)

    @property
    def precomputed(self) -> bool:
        return self.metric.name == "precomputed"

    def compute_matrix(self, *, lower: bool = False) -> np.ndarray:
        """Return the (n, n) dissimilarities. With `lower`, only the lower triangle is defined."""
        if self.precomputed:
            return self.points
        matrix = compute_pairwise_matrix(
            self.metric,
            self.points,
            lower=lower,
            remedy="fit on a sample, and transform the other rows",
        )
        np.fill_diagonal(matrix, 0)  # as in SciPy's pdist, whatever the metric gives
        return matrix

    def make_query_matrix(self, X: DesignMatrix) -> DesignMatrix:
        """Return the lazily computed dissimilarities from the rows of X to `points`."""
        check_column_count(X.column_count, self.points.shape[1])
        return X if self.precomputed else make_lazy_pairwise_matrix(self.metric, self.points, X)
