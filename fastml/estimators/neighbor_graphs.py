"""The functions `kneighbors_graph` and `trustworthiness`, with scikit-learn's interface."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array, csr_matrix
from sklearn import get_config
from sklearn.base import BaseEstimator

from fastml._data import MatrixLike, as_matrix
from fastml._data.inputs import check_length
from fastml._errors import make_parameter_error
from fastml.estimators._base import check_flag, check_integer, check_option
from fastml.estimators._neighbors import check_metric, make_placeholder, read_points
from fastml.manifold.graph import find_graph_edges, make_csr_array
from fastml.manifold.trustworthiness import compute_trustworthiness
from fastml.pairwise import Metric, NeighborIndex, as_points


def kneighbors_graph(
    X: MatrixLike,
    n_neighbors: int,
    *,
    mode: str = "connectivity",
    metric: str | Callable[..., float] = "minkowski",
    p: float | None = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
) -> csr_matrix | csr_array:
    """Return the graph from each row of X to its exact nearest neighbors.

    Parameters
    ----------
    X : array, table or sparse matrix of shape (n_samples, n_features)
    n_neighbors : int
    mode : {"connectivity", "distance"}
        Whether an edge holds 1 or its distance.
    metric : str or callable
        A name that SciPy or scikit-learn knows, a function of two rows, or ``"precomputed"``.
    p : float
        The power of the Minkowski metric.
    metric_params : dict, optional
    include_self : bool or "auto"
        Whether a row is its own first neighbor. "auto" means True for "connectivity".
    n_jobs
        Accepted as in scikit-learn, and ignored.

    Returns
    -------
    sparse matrix of shape (n_samples, n_samples)
        In CSR format, with each row's entries by ascending distance.

    Examples
    --------
    >>> from fastml import kneighbors_graph
    >>> kneighbors_graph([[0], [3], [1]], 1, mode="distance").toarray()
    array([[0., 0., 1.],
           [0., 0., 2.],
           [1., 0., 0.]])
    """
    if isinstance(X, BaseEstimator):
        raise make_parameter_error("X", "a matrix, not an estimator", X)
    k = check_integer("n_neighbors", n_neighbors)
    check_option("mode", mode, ("connectivity", "distance"))
    if include_self == "auto":
        include_self = mode == "connectivity"
    measure = check_metric(metric, metric_params)
    if metric == "minkowski" and "p" not in measure.options:
        if not (isinstance(p, int | float | np.number) and p > 0):
            raise make_parameter_error("p", "a positive number", p)
        measure = Metric(metric, {"p": p, **measure.options})
    index = _read_index(X, measure)
    queries = index.validate_queries(None) if check_flag("include_self", include_self) else None
    distances, indices = find_graph_edges(index, k, queries)
    values = distances if mode == "distance" else np.ones(indices.shape)
    return convert_sparse_output(make_csr_array(values, indices, len(indices)))


def trustworthiness(
    X: MatrixLike,
    X_embedded: MatrixLike,
    *,
    n_neighbors: int = 5,
    metric: str | Callable[..., float] = "euclidean",
) -> float:
    """Measure from 0 to 1 how far neighbors in an embedding are also neighbors in X.

    Memory is linear in the number of rows, and time quadratic.

    Parameters
    ----------
    X : array, table or sparse matrix of shape (n_samples, n_features)
    X_embedded : array of shape (n_samples, n_components)
    n_neighbors : int
        Less than ``n_samples / 2``.
    metric : str or callable
        The metric of X: a name that SciPy or scikit-learn knows, a function of two rows, or
        ``"precomputed"``.

    Returns
    -------
    float
        Rows at equal distances in X get their mean rank, after filling the ranks to `n_neighbors`.

    Examples
    --------
    >>> import numpy as np
    >>> from fastml import trustworthiness
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> trustworthiness(X, 2 * X), trustworthiness(X, X[:, :1]) < 0.8
    (1.0, True)
    """
    k, measure = check_integer("n_neighbors", n_neighbors), check_metric(metric, None)
    index, embedding = _read_index(X, measure), as_points(X_embedded)
    if isinstance(index.points, csr_array):
        raise TypeError('With metric="precomputed", X is sparse, but dense data is required.')
    check_length(len(embedding), n := len(index.points), "X_embedded")
    if k >= n / 2:
        raise ValueError(f"n_neighbors ({k}) should be less than n_samples / 2 ({n / 2})")
    return compute_trustworthiness(
        index, NeighborIndex(Metric(), embedding).find_nearest(k).indices
    )


def convert_sparse_output(graph: csr_array) -> csr_matrix | csr_array:
    """Return `graph` in scikit-learn's configured class, with the int32 indices it requires."""
    if max(graph.nnz, *graph.shape) < 2**31:
        graph.indices = graph.indices.astype(np.int32, copy=False)
        graph.indptr = graph.indptr.astype(np.int32, copy=False)
    return graph if get_config()["sparse_interface"] == "sparray" else csr_matrix(graph)


def _read_index(X: MatrixLike, metric: Metric) -> NeighborIndex:
    matrix = as_matrix(make_placeholder(X, metric), sparse=True)
    return NeighborIndex(metric, read_points(X, matrix, metric))
