"""The metric, training points and neighbor index shared by the distance-based estimators."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array, sparray, spmatrix

from fastml._data import ArrayLike, MatrixLike
from fastml._errors import make_parameter_error
from fastml._matrix import (
    DesignMatrix,
)
from fastml.estimators._base import accept_options, check_option, check_optional_dict
from fastml.estimators._transformers import EmbeddingEstimator
from fastml.manifold.graph import as_graph
from fastml.pairwise import Metric, NeighborIndex, as_points
from fastml.pairwise.matrices import reject_similarities
from fastml.pairwise.sparse_points import Points


def check_metric(
    metric: object, params: Mapping[str, object] | None, params_name: str = "metric_params"
) -> Metric:
    """Return the `Metric` for the parameters `metric` and `metric_params`."""
    if not (isinstance(metric, str) or callable(metric)):
        raise make_parameter_error("metric", "a name or a function", metric)
    check_optional_dict(params_name, params)
    return Metric(metric, dict(params or {}))


def validate_init(init: str | ArrayLike, names: tuple[str, ...]) -> str | np.ndarray:
    """Return the parameter `init` as one of `names`, or as a finite array."""
    if isinstance(init, str):
        check_option("init", init, names)
        return init
    if not np.asarray(init).ndim:
        raise make_parameter_error("init", f"{', '.join(map(repr, names))} or an array", init)
    array = np.asarray(init, float)
    if not (abs(array) < 1e9).all():
        raise ValueError(
            f"init must be finite and below 1e9 in magnitude, got {abs(array).max():g}."
        )
    return array


# scikit-learn's choices of algorithm, which have no effect.
ALGORITHM_CONSTRAINTS = {
    "eigen_solver": accept_options("auto", "arpack", "dense"),
    "neighbors_algorithm": accept_options("auto", "brute", "kd_tree", "ball_tree"),
}


def make_placeholder(X: MatrixLike, metric: Metric) -> MatrixLike:
    """Return X or, for a sparse graph, a zero-stride array of its shape and dtype."""
    if metric.name == "precomputed" and isinstance(X, sparray | spmatrix):
        return np.broadcast_to(X.dtype.type(0), X.shape)
    return X


def read_points(
    X: MatrixLike, matrix: DesignMatrix, metric: Metric, like: object = None
) -> Points | csr_array:
    """Return X as a validated graph or as points. `matrix` is read from its `make_placeholder`."""
    if metric.name == "precomputed":
        return as_graph(X) if isinstance(X, sparray | spmatrix) else as_points(matrix)
    return as_points(matrix, like, missing=metric.takes_missing)


def read_training_points(X: MatrixLike, matrix: DesignMatrix, metric: Metric) -> Points | csr_array:
    """Return `read_points` for `fit`: a copy of the points, or validated precomputed distances."""
    points = read_points(X, matrix, metric)
    if metric.name != "precomputed":
        return points.copy()
    reject_similarities(points)
    return points


def validate_matrix(
    name: str, attribute: ArrayLike, shape: tuple[int, int], max_magnitude: float | None = None
) -> np.ndarray:
    """Return a fitted attribute as a float32 or float64 array that a kernel can index.

    The values are checked only if `max_magnitude` is given, since that takes a pass over them.
    """
    matrix = np.asarray(attribute)
    if matrix.shape != shape or matrix.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} must be a real matrix of shape {shape}, as set by fit, got {matrix.dtype} "
            f"of shape {matrix.shape}."
        )
    if matrix.dtype != np.float32:
        matrix = matrix.astype(np.float64, copy=False)
    if max_magnitude is not None and not (max_abs := float(abs(matrix).max())) < max_magnitude:
        raise ValueError(f"{name} must be finite and below {max_magnitude:g}, got {max_abs:g}.")
    return matrix


def make_index(metric: Metric, points: np.ndarray | csr_array) -> NeighborIndex:
    """Return a search index of `points`, a stored array or sparse matrix."""
    # A user's function may define distances between points that are not finite.
    if metric.name == "precomputed" or (callable(metric.name) and isinstance(points, np.ndarray)):
        return NeighborIndex(metric, points)
    return NeighborIndex(metric, as_points(points, missing=metric.takes_missing))


@dataclass(frozen=True)
class TrainingData:
    """The metric of a fit, and its points or precomputed distances."""

    metric_name: str | Callable[..., float]
    metric_options: Mapping[str, object]
    points: np.ndarray | csr_array

    def make_metric(self) -> Metric:
        return Metric(self.metric_name, self.metric_options)


class IndexedEstimator(EmbeddingEstimator):
    """An estimator that transforms rows through their neighbors among the fitted points.

    `transform` reuses the index built by `fit`. A pickle holds only the points, and the index is
    rebuilt on first use.
    """

    _training_data: TrainingData

    def _store_index(self, index: NeighborIndex, points: np.ndarray | csr_array) -> None:
        self._index = index
        self._training_data = TrainingData(index.metric.name, index.metric.options, points)

    def _read_queries(self, X: MatrixLike) -> tuple[np.ndarray | csr_array, DesignMatrix]:
        """Return X in the format of the index, and as the matrix that was read."""
        self._require_fitted()
        matrix = self._read_matching_matrix(make_placeholder(X, self._index.metric))
        return read_points(X, matrix, self._index.metric, self._index.points), matrix

    def _validate_embedding(self, max_magnitude: float | None = None) -> np.ndarray:
        shape = self._index.point_count, self._n_features_out
        return validate_matrix("embedding_", self.embedding_, shape, max_magnitude)

    @cached_property
    def _index(self) -> NeighborIndex:
        return make_index(self._training_data.make_metric(), self._training_data.points)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_index"}
