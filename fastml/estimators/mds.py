"""Classical, metric and non-metric multidimensional scaling with scikit-learn's interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from fastml._data import ArrayLike, MatrixLike, as_matrix
from fastml._matrix import (
    DesignMatrix,
)
from fastml.estimators._base import (
    Constraints,
    accept_options,
    accept_value,
    check_boolean_or_count,
    check_flag,
    check_integer,
    check_number,
)
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._neighbors import TrainingData, check_metric, validate_matrix
from fastml.estimators._random_state import check_random_state
from fastml.estimators._state import LazyAttribute, delete_attributes
from fastml.estimators._transformers import EmbeddingEstimator
from fastml.manifold.classical import fit_classical_mds, is_euclidean, transform_classical_mds
from fastml.manifold.dissimilarities import Dissimilarities
from fastml.manifold.mds import fit_mds, transform_mds
from fastml.pairwise import as_points

# Keyed by whether the metric is Euclidean.
_MAPPING_KEYS = {
    True: ("mean", "axes", "offset"),
    False: ("eigenvalues", "eigenvectors", "column_means"),
}


@dataclass(frozen=True)
class DissimilarityData(TrainingData):
    """`TrainingData` with the machine epsilon of the input's dtype."""

    eps: float


class _BaseMDS(EmbeddingEstimator):
    """The base of the MDS estimators, which validates and stores the dissimilarities."""

    _training_data: DissimilarityData | None = None
    _constraints: ClassVar[Constraints] = {"n_components": check_integer}
    n_components: int
    metric: str | Callable[..., float]
    metric_params: dict[str, Any] | None

    def _read_dissimilarities(self, matrix: DesignMatrix) -> Dissimilarities:
        if isinstance(self.metric, bool):
            raise ValueError(
                f"metric must be a name or a function, got {self.metric}. For non-metric MDS, "
                "set metric_mds=False."
            )
        return Dissimilarities.from_matrix(matrix, check_metric(self.metric, self.metric_params))

    def _store_embedding(
        self, matrix: DesignMatrix, dissimilarities: Dissimilarities, embedding: np.ndarray
    ) -> None:
        delete_attributes(self, "dissimilarity_matrix_")
        self.embedding_, self._n_features_out = embedding, embedding.shape[1]
        metric = dissimilarities.metric
        self._training_data = DissimilarityData(
            metric.name, metric.options, dissimilarities.points, dissimilarities.eps
        )
        self._store_features(matrix)

    def _get_dissimilarities(self) -> Dissimilarities:
        dissimilarities = self._training_data
        assert dissimilarities is not None
        return Dissimilarities(
            dissimilarities.make_metric(), dissimilarities.points, dissimilarities.eps
        )

    def _compute_dissimilarity_matrix(self) -> None:
        if self._training_data is not None:
            self.dissimilarity_matrix_ = self._get_dissimilarities().compute_matrix()

    dissimilarity_matrix_: Any = LazyAttribute(_compute_dissimilarity_matrix)


@dataclass(frozen=True)
class ClassicalMDSState:
    """The arrays of the out-of-sample mapping, in order, under `_MAPPING_KEYS`."""

    mapping: dict[str, np.ndarray]


@wrap_public_methods
class ClassicalMDS(_BaseMDS):
    """Classical scaling, or principal coordinates: points whose inner products fit the distances.

    Parameters
    ----------
    n_components : int
    metric : str or callable
        A name that SciPy or scikit-learn knows, or a function of two rows. With ``"precomputed"``,
        each row of X holds the distances from a point to the fitted points.
    metric_params : dict, optional
        Keyword arguments of the metric.

    Attributes
    ----------
    embedding_ : ndarray of shape (n_samples, n_components)
        The largest entry of each column is positive. A nonpositive eigenvalue gives 0.
    eigenvalues_ : ndarray of shape (n_components,)
        The eigenvalues of the double-centered matrix, in descending order.
    dissimilarity_matrix_ : ndarray of shape (n_samples, n_samples)
        Computed when first read.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Present if X had named columns.

    Examples
    --------
    >>> from fastml import ClassicalMDS
    >>> model = ClassicalMDS(1, metric="precomputed").fit([[0, 1, 5], [1, 0, 4], [5, 4, 0]])
    >>> model.embedding_.ravel().round(6), model.transform([[3, 2, 2]]).round(6)
    (array([-2., -1.,  3.]), array([[1.]]))
    """

    _state: ClassicalMDSState

    def __init__(
        self,
        n_components: int = 2,
        *,
        metric: str | Callable[..., float] = "euclidean",
        metric_params: dict[str, Any] | None = None,
    ) -> None:
        self.n_components = n_components
        self.metric = metric
        self.metric_params = metric_params

    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Embed the rows of X; y is ignored."""
        dissimilarities = self._read_dissimilarities(matrix := self._read_matrix(X))
        self.eigenvalues_, embedding, mapping = fit_classical_mds(
            dissimilarities, int(self.n_components)
        )
        keys = _MAPPING_KEYS[is_euclidean(dissimilarities)]
        self._state = ClassicalMDSState(dict(zip(keys, mapping, strict=True)))
        self._store_embedding(matrix, dissimilarities, embedding)
        return self

    def transform(self, X: MatrixLike) -> np.ndarray:
        """Return the coordinates of new points."""
        matrix = self._read_query_matrix(X)
        return transform_classical_mds(
            self._get_dissimilarities(), tuple(self._state.mapping.values()), matrix
        )


@dataclass(frozen=True)
class MDSState:
    """The monotone map from dissimilarities to disparities, or None for metric MDS."""

    disparity_curve: np.ndarray | None


@wrap_public_methods
class MDS(_BaseMDS):
    """Multidimensional scaling: points whose distances fit the dissimilarities, or their order.

    Parameters
    ----------
    n_components : int
    metric_mds : bool
        If false, only the order of the dissimilarities counts, and a 0 is a missing value.
    init : {"classical_mds", "random"}
    n_init : int
        The number of random initializations. The result of lowest stress is kept.
    max_iter : int
    eps : float
        Stop when a step lowers the stress by less than this fraction of the squared distances. A
        metric stress below 0.001 of them is then refined to a relative ``1000 * eps``.
    verbose : int
        Show a progress bar.
    random_state : int or RandomState, optional
        Seeds the random initializations.
    metric, metric_params
        As in `ClassicalMDS`.
    normalized_stress : bool or "auto"
        Report Stress-1 rather than raw stress; by default, in non-metric MDS.
    n_jobs : int, optional
        Accepted as in scikit-learn, and ignored: each run uses all threads.

    Attributes
    ----------
    embedding_ : ndarray of shape (n_samples, n_components)
    stress_ : float
        The stress of `embedding_`.
    n_iter_ : int
    dissimilarity_matrix_ : ndarray of shape (n_samples, n_samples)
        Computed when first read.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Present if X had named columns.

    Examples
    --------
    >>> from fastml import MDS
    >>> model = MDS(1).fit([[0, 0], [3, 4], [15, 20]])
    >>> model.embedding_.ravel().round(6), model.transform([[9, 12]]).round(6)
    (array([-10.,  -5.,  15.]), array([[5.]]))
    """

    _state: MDSState
    _rejects_negative_distances = True
    _constraints: ClassVar[Constraints] = {
        **_BaseMDS._constraints,
        "metric_mds": check_flag,
        "n_init": check_integer,
        "init": accept_options("classical_mds", "random"),
        "max_iter": check_integer,
        "verbose": check_boolean_or_count,
        "eps": check_number,
        "normalized_stress": accept_value("auto", check_flag),
    }

    def __init__(
        self,
        n_components: int = 2,
        *,
        metric_mds: bool = True,
        n_init: int = 1,
        init: str = "classical_mds",
        max_iter: int = 300,
        verbose: int = 0,
        eps: float = 1e-6,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
        metric: str | Callable[..., float] = "euclidean",
        metric_params: dict[str, Any] | None = None,
        normalized_stress: bool | str = "auto",
    ) -> None:
        self.n_components = n_components
        self.metric_mds = metric_mds
        self.n_init = n_init
        self.init = init
        self.max_iter = max_iter
        self.verbose = verbose
        self.eps = eps
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.metric = metric
        self.metric_params = metric_params
        self.normalized_stress = normalized_stress

    def fit(self, X: MatrixLike, y: object = None, init: ArrayLike | None = None) -> Self:
        """Embed the rows of X, from the coordinates `init` if they are given; y is ignored."""
        metric, normalized = bool(self.metric_mds), self.normalized_stress
        normalized = not metric if normalized == "auto" else normalized
        dissimilarities = self._read_dissimilarities(matrix := self._read_matrix(X))
        result = fit_mds(
            dissimilarities,
            int(self.n_components),
            self._make_initial_embeddings(matrix.row_count, init),
            metric=metric,
            normalized=bool(normalized),
            max_iter=int(self.max_iter),
            eps=float(self.eps),
            verbose=bool(self.verbose),
        )
        self.stress_ = result.normalized_stress if normalized else result.stress
        self.n_iter_, self._state = result.n_iter, MDSState(result.curve)
        self._store_embedding(matrix, dissimilarities, result.embedding)
        return self

    def fit_transform(
        self, X: MatrixLike, y: object = None, init: ArrayLike | None = None
    ) -> np.ndarray:
        """Embed the rows of X, and return their coordinates."""
        return self.fit(X, init=init).embedding_.copy()

    def transform(self, X: MatrixLike) -> np.ndarray:
        """Return for each new point the coordinates of minimum stress to the fitted points."""
        matrix = self._read_query_matrix(X)
        shape = len(self._get_dissimilarities().points), self._n_features_out
        embedding = validate_matrix("embedding_", self.embedding_, shape, 1e150)
        return transform_mds(
            self._get_dissimilarities(),
            embedding.astype(np.float64, copy=False),
            self._state.disparity_curve,
            matrix,
        )

    def _make_initial_embeddings(self, n: int, init: ArrayLike | None) -> list[np.ndarray] | None:
        if init is not None:
            embedding = as_points(as_matrix(init, "init"))
            if len(embedding) != n:
                raise ValueError(f"init has {len(embedding)} rows, but X has {n}.")
            return [embedding]
        if self.init == "classical_mds":
            return None
        return list(
            check_random_state(self.random_state).uniform(size=(self.n_init, n, self.n_components))
        )
