"""Spectral embedding with scikit-learn's interface."""

from collections.abc import Callable
from typing import ClassVar, Self

import numpy as np
from scipy.sparse import csr_array, sparray, spmatrix
from sklearn.utils import Tags

from fastml._data import MatrixLike, as_matrix
from fastml._errors import make_too_few_error, warn_caller
from fastml._matrix import DesignMatrix
from fastml.estimators._base import (
    Constraints,
    Estimator,
    accept_options,
    accept_value,
    check_integer,
    check_number,
    check_option,
    check_optional_integer,
    check_optional_number,
)
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._neighbors import read_points
from fastml.estimators._state import delete_attributes
from fastml.estimators.neighbor_graphs import convert_sparse_output
from fastml.manifold.graph import find_graph_edges, make_csr_array
from fastml.manifold.spectral import compute_spectral_embedding
from fastml.pairwise import Kernel, Metric, NeighborIndex, as_points, compute_pairwise_matrix

_PRECOMPUTED = "precomputed", "precomputed_nearest_neighbors"


def _check_affinity(name: str, value: object) -> None:
    if not callable(value):
        check_option(name, value, ("nearest_neighbors", "rbf", *_PRECOMPUTED))


@wrap_public_methods
class SpectralEmbedding(Estimator):
    """Laplacian eigenmaps: the smoothest nonconstant functions on a graph of affinities.

    Parameters
    ----------
    n_components : int
    affinity : str or callable
        "nearest_neighbors", "rbf", "precomputed" (X holds affinities),
        "precomputed_nearest_neighbors" (X holds distances), or a function from X to affinities.
    gamma : float, optional
        The coefficient of "rbf"; by default ``1 / n_features``.
    n_neighbors : int, optional
        Neighbors of each point, itself included; by default a tenth of the rows, and at least 2.
    random_state, eigen_solver, eigen_tol, n_jobs
        Accepted as in scikit-learn, and ignored: the eigenvectors converge.

    Attributes
    ----------
    embedding_ : ndarray of shape (n_samples, n_components)
        The largest entry of each column is positive.
    affinity_matrix_ : ndarray or sparse matrix of shape (n_samples, n_samples)
    n_neighbors_ : int
        Present with the nearest-neighbor affinities.
    gamma_ : float
        Present with "rbf".
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Present if X had named columns.

    Examples
    --------
    >>> import numpy as np
    >>> from fastml import SpectralEmbedding
    >>> angle = np.linspace(0, 5, 100)
    >>> arc = np.c_[np.cos(angle), np.sin(angle)]
    >>> line = SpectralEmbedding(1, n_neighbors=5).fit_transform(arc)
    >>> bool(abs(np.corrcoef(line[:, 0], angle)[0, 1]) > 0.99)
    True
    """

    _accepts_sparse = True
    _constraints: ClassVar[Constraints] = {
        "n_components": check_integer,
        "affinity": _check_affinity,
        "gamma": check_optional_number,
        "n_neighbors": check_optional_integer,
        "eigen_solver": accept_options("arpack", "lobpcg", "amg", None),
        "eigen_tol": accept_value("auto", check_number),
    }

    def __init__(
        self,
        n_components: int = 2,
        *,
        affinity: str | Callable[[MatrixLike], MatrixLike] = "nearest_neighbors",
        gamma: float | None = None,
        random_state: int | np.random.RandomState | None = None,
        eigen_solver: str | None = None,
        eigen_tol: float | str = "auto",
        n_neighbors: int | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.affinity = affinity
        self.gamma = gamma
        self.random_state = random_state
        self.eigen_solver = eigen_solver
        self.eigen_tol = eigen_tol
        self.n_neighbors = n_neighbors
        self.n_jobs = n_jobs

    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Embed X; y is ignored."""
        matrix = self._read_matrix(X)
        if matrix.row_count <= self.n_components:
            raise make_too_few_error("sample", matrix.shape, self.n_components + 1)
        delete_attributes(self, "n_neighbors_", "gamma_")
        affinities = self._compute_affinities(X, matrix)
        embedding = compute_spectral_embedding(affinities, int(self.n_components))
        is_sparse = isinstance(affinities, csr_array)
        self.affinity_matrix_ = convert_sparse_output(affinities) if is_sparse else affinities
        keeps_dtype = self.affinity in ("rbf", "precomputed") and matrix.dtype == np.float32
        self.embedding_ = embedding.astype(np.float32) if keeps_dtype else embedding
        self._store_features(matrix)
        return self

    def fit_transform(self, X: MatrixLike, y: object = None) -> np.ndarray:
        """Embed X, and return its coordinates."""
        return self.fit(X).embedding_.copy()

    def _compute_affinities(self, X: MatrixLike, matrix: DesignMatrix) -> np.ndarray | csr_array:
        n = matrix.row_count
        if callable(self.affinity):
            points = as_points(matrix)
            return _validate_affinities(
                self.affinity(points if isinstance(points, np.ndarray) else points.copy()), n
            )
        if self.affinity == "precomputed":
            return _validate_affinities(X, n)
        if self.affinity == "rbf":
            self.gamma_ = 1 / matrix.column_count if self.gamma is None else self.gamma
            return compute_pairwise_matrix(
                Kernel("rbf", self.gamma_), as_points(matrix), remedy='use "nearest_neighbors"'
            )
        metric = Metric("precomputed" if self.affinity in _PRECOMPUTED else "euclidean")
        self.n_neighbors_ = self.n_neighbors or max(n // 10, 2)
        index = NeighborIndex(metric, read_points(X, matrix, metric))
        indices = np.sort(
            find_graph_edges(index, self.n_neighbors_, index.validate_queries(None)).indices
        )
        graph = make_csr_array(np.full(indices.shape, 0.5), indices, n)
        return graph + graph.T

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.affinity in _PRECOMPUTED
        return tags


def _validate_affinities(X: MatrixLike, row_count: int) -> np.ndarray | csr_array:
    """Return X as a symmetric float64 matrix of finite, nonnegative affinities."""
    matrix = as_matrix(X, sparse=True)
    matrix.require_finite()
    if matrix.shape != (row_count, row_count):
        raise ValueError(
            f"The affinity array must be square, with {row_count} rows, got shape {matrix.shape}."
        )
    affinities = (
        csr_array(X, dtype=float) if isinstance(X, sparray | spmatrix) else as_points(matrix)
    )
    if (minimum := affinities.min()) < 0:
        raise ValueError(
            f"Negative values in data: affinities must be at least 0, got {minimum:g}."
        )
    if asymmetry := abs(affinities - affinities.T).max():
        if asymmetry > 100 * matrix.eps.max() * affinities.max():
            warn_caller(
                "Array is not symmetric, and will be converted to symmetric by average with its "
                f"transpose: the affinities differ by up to {asymmetry:g}."
            )
        return (affinities + affinities.T) / 2
    return affinities
