"""Isomap with scikit-learn's interface."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array

from fastml._data import MatrixLike
from fastml.estimators._base import (
    Constraints,
    accept_numbers,
    accept_options,
    accept_value,
    check_integer,
    check_number,
    check_optional_integer,
    check_optional_number,
)
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._neighbors import (
    ALGORITHM_CONSTRAINTS,
    IndexedEstimator,
    check_metric,
    make_index,
    make_placeholder,
    read_training_points,
    validate_matrix,
)
from fastml.estimators._random_state import check_random_state
from fastml.estimators._state import LazyAttribute
from fastml.estimators._transformers import DtypePreservingMixin
from fastml.manifold.isomap import GeodesicMap, fit_isomap, require_isomap_memory
from fastml.manifold.neighborhood import Neighborhood
from fastml.pairwise import Metric

if TYPE_CHECKING:
    from sklearn.neighbors import NearestNeighbors

    from fastml.estimators.kernel_pca import KernelPCA


@dataclass(frozen=True)
class IsomapState:
    """The neighborhood of the fit, the eigenpairs of its kernel, and its `GeodesicMap`."""

    n_neighbors: int | None
    radius: float
    eigenvalues: np.ndarray
    eigenvectors: np.ndarray
    column_means: np.ndarray
    axes: np.ndarray


@wrap_public_methods
class Isomap(DtypePreservingMixin, IndexedEstimator):
    """An embedding that preserves the shortest-path distances in a neighbor graph.

    Parameters
    ----------
    n_neighbors : int or None
        Connect each point to this many nearest ones. It must be None if `radius` is given.
    radius : float, optional
        Connect each point to all within this distance.
    n_components : int
    metric : str or callable
        A name that SciPy or scikit-learn knows, or a function of two rows. With ``"precomputed"``,
        each row of X holds the distances to the fitted points, and X may be a sparse graph.
    p : float
        The power of the ``"minkowski"`` metric.
    metric_params : dict, optional
        Keyword arguments of the metric.
    n_landmarks : int, optional
        Find only the paths to this many random points, so that memory is linear in the number of
        rows. By default the fit is exact.
    random_state : int or RandomState, optional
        Seeds the choice of landmarks. None means the seed 0.
    verbose : bool or int
        Whether to show a progress bar.
    eigen_solver, tol, max_iter, path_method, neighbors_algorithm, n_jobs
        Accepted as in scikit-learn, and ignored: the algorithm is chosen by cost, and is exact.

    Attributes
    ----------
    embedding_ : ndarray of shape (n_samples, n_components)
        The largest entry of each column is positive.
    dist_matrix_ : ndarray of shape (n_samples, n_samples) or (n_samples, n_landmarks)
        The lengths of the shortest paths.
    landmarks_ : ndarray of int
        The row index in X of each column of `dist_matrix_`.
    kernel_pca_ : KernelPCA
        Holds the eigenpairs, and maps rows of ``-0.5 * dist_matrix_**2`` to their coordinates.
    nbrs_ : sklearn.neighbors.NearestNeighbors
        A search over the fitted points, built whenever it is read.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Present if X had named columns.

    Examples
    --------
    >>> from fastml import Isomap
    >>> X = [[0, 0], [3, 0], [3, 2], [3, 3]]
    >>> Isomap(n_neighbors=1, n_components=1).fit_transform(X).round(6)
    array([[ 3.5],
           [ 0.5],
           [-1.5],
           [-2.5]])
    """

    _state: IsomapState
    _accepts_sparse = True
    _constraints: ClassVar[Constraints] = {
        **ALGORITHM_CONSTRAINTS,
        "n_neighbors": check_optional_integer,
        "radius": accept_value(math.inf, check_optional_number),
        "n_components": check_integer,
        "tol": check_number,
        "max_iter": check_optional_integer,
        "path_method": accept_options("auto", "FW", "D"),
        "p": accept_value(math.inf, accept_numbers(1)),
    }

    def __init__(
        self,
        *,
        n_neighbors: int | None = 5,
        radius: float | None = None,
        n_components: int = 2,
        eigen_solver: str = "auto",
        tol: float = 0,
        max_iter: int | None = None,
        path_method: str = "auto",
        neighbors_algorithm: str = "auto",
        n_jobs: int | None = None,
        metric: str | Callable[..., float] = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_landmarks: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool | int = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.radius = radius
        self.n_components = n_components
        self.eigen_solver = eigen_solver
        self.tol = tol
        self.max_iter = max_iter
        self.path_method = path_method
        self.neighbors_algorithm = neighbors_algorithm
        self.n_jobs = n_jobs
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_landmarks = n_landmarks
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Embed X; y is ignored."""
        metric = check_metric(self.metric, self.metric_params)
        if metric.name in ("minkowski", "p"):
            metric = Metric("minkowski", {"p": self.p, **metric.options})
        neighborhood_arguments = self.n_neighbors, math.inf if self.radius is None else self.radius
        matrix = self._read_matrix(make_placeholder(X, metric))
        landmarks = self._choose_landmarks(matrix.row_count)
        require_isomap_memory(matrix.row_count, len(landmarks), matrix.dtype)
        points = read_training_points(X, matrix, metric)
        graph = Neighborhood(
            index := make_index(metric, points), *neighborhood_arguments
        ).build_graph()
        n_components = min(self.n_components, len(landmarks))
        (values, vectors), geodesic_map = fit_isomap(
            graph, n_components, landmarks, verbose=bool(self.verbose)
        )

        try:
            with np.errstate(over="raise"):
                self.dist_matrix_, self.embedding_ = (
                    result.astype(matrix.dtype, copy=False)
                    for result in (geodesic_map.distances, vectors * np.sqrt(values))
                )
        except FloatingPointError:
            raise ValueError(
                f"Path lengths up to {geodesic_map.distances.max():.3g} overflow {matrix.dtype}; "
                "rescale X or convert it to float64."
            ) from None
        self.landmarks_, self._n_features_out = landmarks, n_components
        self._state = IsomapState(
            *neighborhood_arguments,
            values,
            vectors.astype(matrix.dtype),
            geodesic_map.means,
            geodesic_map.axes,
        )
        self._store_index(index, points)
        self._store_features(matrix)
        return self

    def transform(self, X: MatrixLike) -> np.ndarray:
        """Return the coordinates of new points, from their edges to the fitted points."""
        queries, matrix = self._read_queries(X)
        neighborhood = Neighborhood(self._index, self._state.n_neighbors, self._state.radius)
        return self._make_geodesic_map().transform(neighborhood.find_edges(queries), matrix.dtype)

    def reconstruction_error(self) -> float:
        """Return ``‖K(D) - K(D_fit)‖ / n_samples``, where K(D) is -D²/2, double-centered.

        D holds the path lengths, and D_fit the distances in the embedding. With landmarks, it is
        the root mean square over their columns.
        """
        self._require_fitted()
        embedding = self._validate_embedding()
        return self._make_geodesic_map().compute_error(embedding)

    @property
    def kernel_pca_(self) -> "KernelPCA":
        from fastml.estimators.kernel_pca import make_precomputed_model  # not needed by fit

        self._require_fitted()
        state = self._state
        return make_precomputed_model(
            state.eigenvalues, state.eigenvectors, state.column_means, state.axes
        )

    def _build_nbrs(self) -> "NearestNeighbors":
        from sklearn.neighbors import VALID_METRICS, NearestNeighbors  # slow to import

        self._require_fitted()
        n_neighbors, radius = self._state.n_neighbors, self._state.radius
        name, points = self._training_data.metric_name, self._training_data.points
        metric, algorithm = self._index.metric, self.neighbors_algorithm
        if isinstance(points, csr_array):
            options, algorithm = dict(metric.options), "brute"
        else:
            options = metric.resolve_options(points)
        return NearestNeighbors(
            n_neighbors=n_neighbors,
            radius=None if n_neighbors else radius,
            algorithm=algorithm if name in VALID_METRICS.get(algorithm, ()) else "auto",
            metric=name,
            p=options.pop("p") if name == "minkowski" else None,
            metric_params=options or None,
            n_jobs=self.n_jobs,
        ).fit(points)

    # Not a property, which the HTML repr would evaluate: scikit-learn lacks some metrics.
    nbrs_ = LazyAttribute(_build_nbrs)

    def _make_geodesic_map(self) -> GeodesicMap:
        shape = self._index.point_count, len(self._state.column_means)
        distances = validate_matrix("dist_matrix_", self.dist_matrix_, shape)
        return GeodesicMap(distances, self.landmarks_, self._state.column_means, self._state.axes)

    def _choose_landmarks(self, n_rows: int) -> np.ndarray:
        if self.n_landmarks is None or self.n_landmarks >= n_rows:
            return np.arange(n_rows)
        random_state = check_random_state(0 if self.random_state is None else self.random_state)
        return np.sort(random_state.permutation(n_rows)[: self.n_landmarks])

    def _check_parameters(self) -> None:
        if (self.n_neighbors is None) == (self.radius is None):
            prefix = (
                "Neither n_neighbors nor radius is"
                if self.radius is None
                else "Both n_neighbors and radius are"
            )
            raise ValueError(f"{prefix} provided. Give one of them, and set the other to None.")
        super()._check_parameters()
        check_optional_integer("n_landmarks", self.n_landmarks, self.n_components + 1)
