"""t-SNE with scikit-learn's interface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import Tags

from fastml._data import ArrayLike, MatrixLike
from fastml.estimators._base import Constraints, accept_options, check_integer, check_number
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._neighbors import (
    IndexedEstimator,
    check_metric,
    make_index,
    make_placeholder,
    read_training_points,
    validate_init,
)
from fastml.estimators._random_state import check_random_state
from fastml.manifold.neighbor_search import SEARCHES
from fastml.manifold.tsne import TSNESchedule, TSNESettings, fit_tsne, transform_tsne


@dataclass(frozen=True)
class TSNEState:
    """The `TSNESettings` of the fit, and the sum of its unnormalized similarities."""

    perplexity: float
    angle: float
    is_exact: bool
    normalization: float


@wrap_public_methods
class TSNE(IndexedEstimator):
    """t-distributed stochastic neighbor embedding, which preserves nearest neighbors.

    Parameters
    ----------
    n_components : int
        From 1 to 3, or any number with ``method="exact"``.
    perplexity : float
        The effective number of neighbors of each point.
    early_exaggeration : float
        The factor on the attraction in the first 250 steps.
    learning_rate : float or "auto"
        "auto" is ``n_samples / exaggeration / 4``, so it rises when exaggeration ends.
    max_iter : int
        The maximum number of iterations, at least 250.
    n_iter_without_progress, min_grad_norm : int, float
        Stop after this many steps without a lower divergence, or at this gradient norm. Both are
        checked every 50 steps.
    metric : str or callable
        A name that SciPy or scikit-learn knows, or a function of two rows, with the options
        `metric_params`. With ``"precomputed"``, X holds the distances to the fitted points: all
        of them, or the nearest in a sparse matrix.
    init : {"pca", "random"} or array of shape (n_samples, n_components)
        On dense precomputed distances, "pca" is classical scaling.
    verbose : int
        If not 0, show a progress bar.
    random_state : int or RandomState, optional
        Seeds ``init="random"``. Nothing else is random.
    method : {"barnes_hut", "exact"}
        The first attracts each point to ``3 * perplexity + 1`` neighbors and sums the repulsion
        through a tree. The second takes every pair in both.
    angle : float
        From 0 to 1. A cell of the tree is approximated if its radius is less than this fraction
        of its distance.
    neighbors : {"auto", "exact", "approximate"}
        The approximate search needs the Euclidean, cosine, correlation or Hellinger metric. "auto"
        takes it, where it can, from 300,000 rows and 10 columns on.
    n_jobs
        Accepted as in scikit-learn, and ignored.

    Attributes
    ----------
    embedding_ : float32 ndarray of shape (n_samples, n_components)
    kl_divergence_ : float
        The KL divergence of `embedding_`.
    learning_rate_ : float
        The rate of the first 250 steps.
    n_iter_ : int
        The index of the last step, counted from 0.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Present if X had named columns.

    Examples
    --------
    >>> import numpy as np
    >>> from fastml import TSNE
    >>> X = np.random.default_rng(0).normal(size=(60, 5))
    >>> X[30:] += 20
    >>> model = TSNE(perplexity=10).fit(X)
    >>> distances = np.linalg.norm(model.embedding_ - model.transform([[20] * 5]), axis=1)
    >>> bool(distances[30:].max() < distances[:30].min())
    True
    """

    _state: TSNEState
    _rejects_negative_distances = True
    _constraints: ClassVar[Constraints] = {
        "method": accept_options("barnes_hut", "exact"),
        "neighbors": accept_options(*SEARCHES),
    }
    _accepts_sparse = True

    def __init__(
        self,
        n_components: int = 2,
        *,
        perplexity: float = 30.0,
        early_exaggeration: float = 12.0,
        learning_rate: float | str = "auto",
        max_iter: int = 1000,
        n_iter_without_progress: int = 300,
        min_grad_norm: float = 1e-7,
        metric: str | Callable[..., float] = "euclidean",
        metric_params: dict[str, Any] | None = None,
        init: str | ArrayLike = "pca",
        verbose: int = 0,
        random_state: int | np.random.RandomState | None = None,
        method: str = "barnes_hut",
        angle: float = 0.5,
        n_jobs: int | None = None,
        neighbors: str = "auto",
    ) -> None:
        self.n_components = n_components
        self.perplexity = perplexity
        self.early_exaggeration = early_exaggeration
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.n_iter_without_progress = n_iter_without_progress
        self.min_grad_norm = min_grad_norm
        self.metric = metric
        self.metric_params = metric_params
        self.init = init
        self.verbose = verbose
        self.random_state = random_state
        self.method = method
        self.angle = angle
        self.n_jobs = n_jobs
        self.neighbors = neighbors

    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Embed X; y is ignored."""
        settings = self._make_settings()
        schedule = self._make_schedule()
        init = self._validate_init()
        n_components = check_integer("n_components", self.n_components)
        if n_components > 3 and not settings.all_pairs:
            raise ValueError(
                "'n_components' should be inferior to 4 for the barnes_hut algorithm, "
                f'got {n_components}. Use method="exact".'
            )
        metric = check_metric(self.metric, self.metric_params)
        matrix = self._read_matrix(make_placeholder(X, metric))
        index = make_index(metric, points := read_training_points(X, matrix, metric))
        result = fit_tsne(
            index,
            n_components,
            settings,
            schedule,
            init,
            search=self.neighbors,
            verbose=bool(self.verbose),
        )
        self.embedding_, self.kl_divergence_ = result.embedding, result.divergence
        self.learning_rate_ = schedule.get_learning_rate(matrix.row_count, schedule.exaggeration)
        self.n_iter_, self._n_features_out = result.n_steps - 1, n_components
        self._state = TSNEState(*settings, result.normalization)
        if index.precomputed:  # queries are distances, so no points are stored
            index = make_index(metric, points := np.empty((0, index.point_count)))
        self._store_index(index, points)
        self._store_features(matrix)
        return self

    def transform(self, X: MatrixLike) -> np.ndarray:
        """Embed each new point independently, with the fitted embedding held fixed."""
        queries, _ = self._read_queries(X)
        embedding = self._validate_embedding(1e18)  # float32 squares
        state = self._state
        settings = TSNESettings(state.perplexity, state.angle, state.is_exact)
        return transform_tsne(queries, self._index, embedding, state.normalization, settings)

    def _make_settings(self) -> TSNESettings:
        is_exact = self.method == "exact"
        angle = check_number("angle", self.angle, 0, 1)
        perplexity = check_number("perplexity", self.perplexity, 1e-9)
        return TSNESettings(perplexity, 0.0 if is_exact else angle, is_exact)

    def _make_schedule(self) -> TSNESchedule:
        is_auto = isinstance(self.learning_rate, str) and self.learning_rate == "auto"
        return TSNESchedule(
            check_number("early_exaggeration", self.early_exaggeration, 1, 1e9),
            None if is_auto else check_number("learning_rate", self.learning_rate, 1e-9, 1e9),
            check_integer("max_iter", self.max_iter, 250),
            check_integer("n_iter_without_progress", self.n_iter_without_progress, -1),
            check_number("min_grad_norm", self.min_grad_norm),
        )

    def _validate_init(self) -> np.ndarray | np.random.RandomState | None:
        if isinstance(init := validate_init(self.init, ("pca", "random")), np.ndarray):
            return init
        return check_random_state(self.random_state) if init == "random" else None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
