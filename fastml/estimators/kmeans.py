"""k-means with scikit-learn's interface."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning

from fastml._data import ArrayLike, MatrixLike, as_matrix, as_weights, require_memory
from fastml._data.input_types import get_input_type
from fastml._data.sources import as_repeatable_source
from fastml._errors import make_parameter_error, warn_caller
from fastml._matrix import (
    DesignMatrix,
)
from fastml.cluster import ClusterAssignment, fit_kmeans, sample_random_rows, seed_kmeans_plus_plus
from fastml.cluster.distributed import (
    DistributedAssignment,
    sample_distributed_rows,
    seed_kmeans_parallel,
)
from fastml.estimators._base import (
    Constraints,
    Estimator,
    accept_options,
    check_boolean_or_count,
    check_flag,
    check_integer,
    check_number,
    check_option,
)
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._random_state import check_random_state
from fastml.estimators._streaming import filter_ignored_target
from fastml.estimators._transformers import DtypePreservingMixin
from fastml.pairwise import as_points
from fastml.pairwise.centers import (
    compute_center_distances,
    compute_nearest_squared_distances,
    find_nearest_centers,
)

_SEEDINGS = {"k-means++": seed_kmeans_plus_plus, "random": sample_random_rows}
_DISTRIBUTED_SEEDINGS = {"k-means++": seed_kmeans_parallel, "random": sample_distributed_rows}


@wrap_public_methods
class KMeans(
    DtypePreservingMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator
):
    """k-means clustering by Lloyd's algorithm.

    Parameters
    ----------
    n_clusters : int
    init : "k-means++", "random", array of shape (n_clusters, n_features) or callable
        The initial centers. A callable is called as ``init(X, n_clusters, random_state=...)``.
    n_init : int or "auto"
        The number of initializations. ``"auto"`` is 10 for ``"random"`` or a callable, else 1.
    max_iter : int
        The maximum number of iterations per initialization.
    tol : float
        Stop when the centers' squared displacement is this fraction of the mean column variance.
        Outliers and distant clusters do not inflate that variance.
    verbose : int
        Print the inertia at each step.
    random_state : int or RandomState, optional
        A seed gives the same initial centers as in scikit-learn.
    copy_x, algorithm
        Accepted as in scikit-learn, and ignored: X is never modified, and distance bounds are
        always used.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_clusters, n_features_in_)
    labels_ : ndarray of shape (n_samples,)
        Each row's nearest center. After a fit to Dask it is lazy, and pickling computes it.
    inertia_ : float
        The weighted sum of the squared distances to the nearest centers.
    n_iter_, n_features_in_ : int
    feature_names_in_ : ndarray of str
        Present if X had named columns.

    Examples
    --------
    >>> from fastml import KMeans
    >>> model = KMeans(2, random_state=0).fit([[0], [2], [10], [12]])
    >>> model.cluster_centers_.ravel(), model.inertia_
    (array([11.,  1.]), 4.0)
    """

    _accepts_sparse = True
    _constraints: ClassVar[Constraints] = {
        "n_clusters": check_integer,
        "max_iter": check_integer,
        "tol": check_number,
        "verbose": check_boolean_or_count,
        "copy_x": check_flag,
        "algorithm": accept_options("lloyd", "elkan"),
    }

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: str | ArrayLike | Callable[..., ArrayLike] = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: int | np.random.RandomState | None = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm

    def fit(
        self, X: MatrixLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Find the centers of X. y is ignored."""
        k, max_iter, tol = int(self.n_clusters), int(self.max_iter), float(self.tol)
        source = as_repeatable_source(X, filter_ignored_target(y), sample_weight)
        if source and callable(self.init):
            raise TypeError(
                f"X is {source.input_type}, but a callable init needs X in memory. "
                "Pass the centers."
            )
        matrix = source.prepare_passes().make_example_matrix() if source else self._read_matrix(X)
        if (n_rows := source.count_rows() if source else matrix.row_count) < k:
            raise ValueError(f"n_samples={n_rows} should be >= n_clusters={k}.")
        data_arguments: Any = (source,) if source else (matrix, as_weights(sample_weight, n_rows))
        assignment_class: Any = DistributedAssignment if source else ClusterAssignment
        result = fit_kmeans(
            partial(assignment_class, *data_arguments),
            self._make_initial_centers(
                matrix, _DISTRIBUTED_SEEDINGS if source else _SEEDINGS, data_arguments, k
            ),
            max_iter=max_iter,
            tol=tol,
            dtype=matrix.dtype,
            verbose=bool(self.verbose),
        )
        if (cluster_count := np.count_nonzero(result.weights)) < k:
            message = (
                f"Number of distinct clusters ({cluster_count}) found smaller than n_clusters"
                f" ({k}). X may have too few distinct rows of positive weight."
            )
            warn_caller(message, ConvergenceWarning)
        if tol and result.remaining_shift:
            message = (
                f"KMeans did not converge in max_iter={max_iter} iterations: the next would move"
                f" the centers by a squared distance of {result.remaining_shift:.3g}."
                " Increase max_iter or tol."
            )
            warn_caller(message, ConvergenceWarning)
        self.cluster_centers_ = result.centers.astype(matrix.dtype, copy=False)
        self.labels_, self.inertia_, self.n_iter_ = result.labels, result.inertia, result.n_iter
        self._n_features_out = k
        self._store_features(matrix)
        if source:
            self.labels_ = self.predict(source.select_features())
        return self

    def predict(self, X: MatrixLike) -> np.ndarray:
        """Return the nearest center of each row."""
        return find_nearest_centers(self._read_query_matrix(X), as_points(self.cluster_centers_))

    def transform(self, X: MatrixLike) -> np.ndarray:
        """Return the distance from each row to each center."""
        return compute_center_distances(
            self._read_query_matrix(X), as_points(self.cluster_centers_)
        )

    def fit_predict(
        self, X: MatrixLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> np.ndarray:
        """Fit, and return `labels_`."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(
        self, X: MatrixLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> np.ndarray:
        """Fit, and return the distance from each row to each center."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def score(
        self, X: MatrixLike, y: object = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return minus the inertia of X."""
        matrix = self._read_query_matrix(X)
        weights = as_weights(sample_weight, matrix.row_count)
        squared_distances = compute_nearest_squared_distances(
            matrix, as_points(self.cluster_centers_)
        )
        return -float((squared_distances if weights is None else squared_distances * weights).sum())

    def _make_initial_centers(
        self,
        matrix: DesignMatrix,
        seedings: Mapping[str, Callable[..., np.ndarray]],
        data_arguments: tuple[object, ...],
        k: int,
    ) -> Iterable[np.ndarray]:
        init = self.init
        n_init = 0 if self.n_init == "auto" else check_integer("n_init", self.n_init)
        description = f"{k:,} centers of {matrix.column_count:,} columns"
        require_memory(24 * k * matrix.column_count, description, "lower n_clusters")

        def validate_centers(centers: ArrayLike) -> np.ndarray:
            if not (hasattr(centers, "shape") or np.ndim(centers)):
                raise make_parameter_error(
                    "init", "a method's name, a callable or an array", centers
                )
            center_matrix = as_matrix(centers, "init")
            if (shape := (center_matrix.row_count, center_matrix.column_count)) != (
                k,
                matrix.column_count,
            ):
                raise ValueError(
                    f"The shape of the initial centers {shape} does not match the number of"
                    f" clusters and of features, {k, matrix.column_count}."
                )
            return as_points(center_matrix)

        if isinstance(init, str):
            check_option("init", init, _SEEDINGS)
            random_state = check_random_state(self.random_state)
            runs = range(n_init or (10 if init == "random" else 1))
            sampled_centers = (seedings[init](*data_arguments, k, random_state) for _ in runs)
            return (as_points(matrix.diagnose_nonfinite(centers)) for centers in sampled_centers)
        if callable(init):
            random_state = check_random_state(self.random_state)
            X = matrix.copy_matrix().astype(matrix.dtype, copy=False)
            matrix.require_finite()
            return (
                validate_centers(init(X, k, random_state=random_state)) for _ in range(n_init or 10)
            )
        if n_init > 1:
            message = (
                "Explicit initial center position passed: performing only one init in KMeans"
                f" instead of n_init={n_init}."
            )
            warn_caller(message, RuntimeWarning)
        return [validate_centers(init)]

    def __getstate__(self) -> dict[str, Any]:
        """Compute lazy labels, since their task graph holds X."""
        state = super().__getstate__()
        if get_input_type(state.get("labels_")):
            return {**state, "labels_": state["labels_"].compute()}
        return state
