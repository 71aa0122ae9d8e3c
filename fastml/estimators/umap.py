"""UMAP with umap-learn's interface."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array, vstack
from sklearn.base import clone

from fastml._data import ArrayLike, MatrixLike, as_matrix
from fastml._errors import check_column_count, make_too_few_error, warn_caller
from fastml._matrix import DesignMatrix
from fastml.estimators._base import (
    Constraints,
    accept_options,
    check_flag,
    check_integer,
    check_optional_dict,
)
from fastml.estimators._methods import wrap_public_methods
from fastml.estimators._neighbors import (
    IndexedEstimator,
    make_index,
    make_placeholder,
    read_points,
    read_training_points,
    validate_init,
)
from fastml.estimators._random_state import check_random_state
from fastml.estimators._state import delete_attributes, make_atomic
from fastml.estimators._transformers import DtypePreservingMixin
from fastml.estimators._umap_parameters import (
    make_density_settings,
    make_graph_settings,
    make_hub_settings,
    make_layout_settings,
    read_epoch_counts,
    read_metric,
    read_neighbors,
    read_nonfinite_points,
    read_target,
)
from fastml.estimators.neighbor_graphs import convert_sparse_output
from fastml.manifold.neighbor_search import SEARCHES
from fastml.manifold.progress import track_progress
from fastml.manifold.umap import (
    FuzzyGraph,
    GraphSettings,
    HubSettings,
    LayoutSettings,
    Target,
    build_fuzzy_graph,
    combine_graphs,
    embed_around_hubs,
    embed_graph,
    embed_queries,
    extend_embedding,
    interpolate_points,
    link_queries,
    measure_radii,
)
from fastml.manifold.umap.duplicates import expand_graph
from fastml.pairwise import Metric, NeighborIndex, Neighbors, as_points

_INITS = "auto", "spectral", "tswspectral", "recursive", "pca", "random"
_TRANSFORM_EPOCHS, _UMATO_EPOCHS, _DENSMAP_EXTRA_EPOCHS = 100, 50, 200
_OPTIONAL_ATTRIBUTES = (
    *("embedding_", "embedding_list_", "rad_orig_", "rad_emb_"),
    *("umato_hubs_", "umato_hub_info_"),
)


@dataclass(frozen=True)
class UMAPState:
    """The `GraphSettings` and `LayoutSettings` of the fit, as dicts, and what other methods add.

    `originals` has the first duplicate of each row, unless all are distinct.
    """

    graph_settings: dict[str, Any]
    layout_settings: dict[str, Any]
    transform_epoch_count: int
    is_float32: bool
    is_supervised: bool
    originals: np.ndarray | None


@wrap_public_methods
class UMAP(DtypePreservingMixin, IndexedEstimator):
    """Uniform manifold approximation and projection, which lays out a neighbor graph.

    Parameters
    ----------
    n_neighbors : int
        The size of each point's neighborhood, itself included.
    n_components : int
    metric : str or callable
        A name that SciPy or scikit-learn knows, "hellinger", "softmax_hellinger", "symmetric_kl",
        "poincare", or a function of two rows, with the options `metric_kwds`. With "precomputed", X
        holds the distances to the fitted points: all of them, or the nearest in a sparse matrix.
    output_metric : str or callable
        The metric of the embedding, with the options `output_metric_kwds`: a name such as
        ``"haversine"`` for a sphere or ``"hyperboloid"``, or a function that Numba can compile and
        that returns the distance of two points and its gradient at the first.
    n_epochs : int or list of int, optional
        By default 500, or 400 for more than 10,000 rows, and 200 more for densMAP. A list also
        keeps the embedding after each of its counts.
    learning_rate : float
        Scales the step size, which decays to 0.
    init : {"auto", "spectral", "pca", "random"} or array of shape (n_samples, n_components)
        "auto", "tswspectral" and "recursive" mean "spectral".
    min_dist, spread : float
        The similarity of embedded points is near 1 up to `min_dist`, and then decays on the scale
        `spread`.
    set_op_mix_ratio : float
        From 0, which keeps only mutual neighbors, to 1, which keeps all.
    local_connectivity : float
        The number of nearest neighbors whose edges have the weight 1.
    repulsion_strength : float
        The weight of a negative sample.
    negative_sample_rate : int
        Negative samples per sampled edge.
    a, b : float, optional
        If both are given, the similarity is ``1 / (1 + a * distance**(2 * b))``.
    random_state : int or RandomState, optional
        A seed gives the same bits at any thread count, at no cost in speed.
    target_metric : str or callable
        With "categorical", y holds class labels, where -1 is unknown. With "ordinal", it holds
        ranks. Any other metric compares numeric targets, with the options `target_metric_kwds`.
    target_n_neighbors : int
        The neighborhood size among numeric targets; -1 means `n_neighbors`.
    target_weight : float
        From 0, which favors X, to 1, which favors y.
    transform_seed : int
        Seeds `transform`.
    transform_mode : {"embedding", "graph"}
        With "graph", the transforms return edge weights, and there is no `embedding_`.
    verbose : bool
        Show a progress bar, with the options `tqdm_kwds`.
    densmap : bool
        Also maximize the correlation between the local radii in X and in the embedding.
    dens_lambda, dens_frac, dens_var_shift : float
        The weight of that correlation, the final fraction of epochs that use it, and a constant
        added to the variance of the embedded log radii.
    output_dens : bool
        Compute `rad_orig_` and `rad_emb_`, which `fit_transform` then returns after the embedding.
    umato : bool
        Lay out `umato_n_hubs` hubs from all their distances for `umato_global_epochs`, and refine
        the other points around them. The defaults are a third of the rows up to 300, and 100.
    disconnection_distance : float, optional
        Drop edges of at least this length; by default the maximum of a bounded metric. A row
        without edges gets NaN coordinates.
    precomputed_knn : tuple
        The indices and distances of each row's nearest neighbors, which replace the search.
    neighbors : {"auto", "exact", "approximate"}
        The approximate search takes a dense X with the Euclidean, cosine, correlation or Hellinger
        metric. "auto" uses it from 20,000 rows, 10 columns and 5,000,000 entries on.
    unique
        Accepted as in umap-learn, and ignored: duplicate rows are always merged.
    low_memory, n_jobs, transform_queue_size, angular_rp_forest, force_approximation_algorithm
        Accepted as in umap-learn, and ignored.
    compatibility_layout, optimizer, nearest_neighbor_backend, init_rescale, init_scale_factor
        Accepted as in umap-learn, and ignored.
    negative_selection_range, negative_sample_scale, negative_sample_scale_adaptation_samples
        Accepted as in umap-learn, and ignored: they tune its alternative optimizers.
    exclude_graph_neighbors, recursive_coarsening_ratio, recursive_init_kwds
        Accepted as in umap-learn, and ignored.
    coarse_layout_weights, coarsen_on_layout_weights
        Accepted as in umap-learn, and ignored.

    Attributes
    ----------
    embedding_ : float32 ndarray of shape (n_samples, n_components)
    graph_ : sparse matrix of shape (n_samples, n_samples)
        The symmetric edge weights. A duplicate row has one edge, to its first occurrence.
    embedding_list_ : list of ndarray
        If `n_epochs` is a list, the embedding after each count, in ascending order.
    rad_orig_, rad_emb_ : float32 ndarray of shape (n_samples,)
        With `output_dens`, the log of each row's mean squared distance to its neighbors in X, and
        the log of its mean distance to those in the embedding.
    umato_hubs_, umato_hub_info_ : ndarray of int
        With `umato`, the rows that are hubs, and the role of each row: 2 for a hub, 1 for a row
        that neighbor links reach from a hub, and 0 for any other.
    n_features_in_ : int
    feature_names_in_ : ndarray of str
        Present if X had named columns.

    Examples
    --------
    >>> import numpy as np
    >>> from fastml import UMAP
    >>> X = np.random.default_rng(0).normal(size=(60, 5))
    >>> X[30:] += 20
    >>> model = UMAP(random_state=0).fit(X)
    >>> distances = np.linalg.norm(model.embedding_ - model.transform([[20] * 5]), axis=1)
    >>> bool(distances[30:].max() < distances[:30].min())
    True
    """

    _state: UMAPState
    _accepts_sparse = True
    _rejects_negative_distances = True
    _constraints: ClassVar[Constraints] = {
        "transform_mode": accept_options("embedding", "graph"),
        "neighbors": accept_options(*SEARCHES),
        "output_dens": check_flag,
        "tqdm_kwds": check_optional_dict,
    }

    def __init__(
        self,
        n_neighbors: int = 15,
        n_components: int = 2,
        metric: str | Callable[..., float] = "euclidean",
        metric_kwds: dict[str, Any] | None = None,
        output_metric: str | Callable[..., Any] = "euclidean",
        output_metric_kwds: dict[str, Any] | None = None,
        n_epochs: int | Sequence[int] | None = None,
        learning_rate: float = 1.0,
        init: str | ArrayLike = "auto",
        min_dist: float = 0.1,
        spread: float = 1.0,
        low_memory: bool = True,
        n_jobs: int = -1,
        set_op_mix_ratio: float = 1.0,
        local_connectivity: float = 1.0,
        repulsion_strength: float = 1.0,
        negative_sample_rate: int = 5,
        transform_queue_size: float = 4.0,
        a: float | None = None,
        b: float | None = None,
        random_state: int | np.random.RandomState | None = None,
        angular_rp_forest: bool = False,
        target_n_neighbors: int = -1,
        target_metric: str | Callable[..., float] = "categorical",
        target_metric_kwds: dict[str, Any] | None = None,
        target_weight: float = 0.5,
        transform_seed: int = 42,
        transform_mode: str = "embedding",
        force_approximation_algorithm: bool = False,
        verbose: bool = False,
        tqdm_kwds: dict[str, Any] | None = None,
        unique: bool = False,
        densmap: bool = False,
        dens_lambda: float = 2.0,
        dens_frac: float = 0.3,
        dens_var_shift: float = 0.1,
        output_dens: bool = False,
        disconnection_distance: float | None = None,
        precomputed_knn: tuple[ArrayLike | None, ...] = (None, None, None),
        compatibility_layout: bool | None = None,
        optimizer: str | None = None,
        negative_selection_range: str | float = "auto",
        negative_sample_scale: float | None = None,
        exclude_graph_neighbors: bool = False,
        negative_sample_scale_adaptation_samples: int = 128,
        recursive_coarsening_ratio: int = 4,
        nearest_neighbor_backend: str = "auto",
        coarse_layout_weights: str = "transition",
        coarsen_on_layout_weights: bool = True,
        init_rescale: str = "balance",
        init_scale_factor: float = 1.0,
        recursive_init_kwds: dict[str, Any] | None = None,
        umato: bool = False,
        umato_n_hubs: int | None = None,
        umato_global_epochs: int | None = None,
        *,
        neighbors: str = "auto",
    ) -> None:
        self.n_neighbors = n_neighbors
        self.n_components = n_components
        self.metric = metric
        self.metric_kwds = metric_kwds
        self.output_metric = output_metric
        self.output_metric_kwds = output_metric_kwds
        self.n_epochs = n_epochs
        self.learning_rate = learning_rate
        self.init = init
        self.min_dist = min_dist
        self.spread = spread
        self.low_memory = low_memory
        self.n_jobs = n_jobs
        self.set_op_mix_ratio = set_op_mix_ratio
        self.local_connectivity = local_connectivity
        self.repulsion_strength = repulsion_strength
        self.negative_sample_rate = negative_sample_rate
        self.transform_queue_size = transform_queue_size
        self.a = a
        self.b = b
        self.random_state = random_state
        self.angular_rp_forest = angular_rp_forest
        self.target_n_neighbors = target_n_neighbors
        self.target_metric = target_metric
        self.target_metric_kwds = target_metric_kwds
        self.target_weight = target_weight
        self.transform_seed = transform_seed
        self.transform_mode = transform_mode
        self.force_approximation_algorithm = force_approximation_algorithm
        self.verbose = verbose
        self.tqdm_kwds = tqdm_kwds
        self.unique = unique
        self.densmap = densmap
        self.dens_lambda = dens_lambda
        self.dens_frac = dens_frac
        self.dens_var_shift = dens_var_shift
        self.output_dens = output_dens
        self.disconnection_distance = disconnection_distance
        self.precomputed_knn = precomputed_knn
        self.compatibility_layout = compatibility_layout
        self.optimizer = optimizer
        self.negative_selection_range = negative_selection_range
        self.negative_sample_scale = negative_sample_scale
        self.exclude_graph_neighbors = exclude_graph_neighbors
        self.negative_sample_scale_adaptation_samples = negative_sample_scale_adaptation_samples
        self.recursive_coarsening_ratio = recursive_coarsening_ratio
        self.nearest_neighbor_backend = nearest_neighbor_backend
        self.coarse_layout_weights = coarse_layout_weights
        self.coarsen_on_layout_weights = coarsen_on_layout_weights
        self.init_rescale = init_rescale
        self.init_scale_factor = init_scale_factor
        self.recursive_init_kwds = recursive_init_kwds
        self.umato = umato
        self.umato_n_hubs = umato_n_hubs
        self.umato_global_epochs = umato_global_epochs
        self.neighbors = neighbors

    def fit(self, X: MatrixLike, y: Any = None, ensure_all_finite: bool | str = True) -> Self:
        """Embed X. If y is given, points with similar targets stay closer together.

        With `ensure_all_finite` False or "allow-nan", the Euclidean metric skips NaN in a dense X,
        and a function receives it. With False, a function and precomputed distances take infinity.
        """
        metric = read_metric(self.metric, self.metric_kwds, "metric_kwds")
        matrix = self._read_matrix(make_placeholder(X, metric))
        metric, points = read_nonfinite_points(X, matrix, metric, ensure_all_finite) or (
            metric,
            read_training_points(X, matrix, metric),
        )
        index = make_index(metric, points)
        if (n := matrix.row_count) < 2:
            raise make_too_few_error("sample", matrix.shape, 2)
        self._fit_index(
            *(index, validate_init(self.init, _INITS), bool(matrix.dtype == np.float32)),
            target=read_target(self, y, n),
            neighbors=read_neighbors(self, n),
            hub_settings=make_hub_settings(self, X, y),
        )
        if index.precomputed:  # queries are distances, so no points are stored
            index = make_index(metric, points := np.empty((0, index.point_count)))
        self._store_index(index, points)
        self._store_features(matrix)
        return self

    def fit_transform(
        self, X: MatrixLike, y: Any = None, ensure_all_finite: bool | str = True
    ) -> Any:
        """Embed X, and return its coordinates. With `output_dens`, also return both radii."""
        if not hasattr(self.fit(X, y, ensure_all_finite), "embedding_"):
            return self.graph_.copy()
        embedding = self.embedding_.astype(np.float32 if self._state.is_float32 else np.float64)
        if self.output_dens:
            return embedding, self.rad_orig_.copy(), self.rad_emb_.copy()
        return embedding

    def transform(self, X: MatrixLike, ensure_all_finite: bool | str = True) -> Any:
        """Embed each new point independently, with the fitted embedding held fixed."""
        self._require_training_data("transform")
        if hasattr(self, "umato_hubs_"):
            raise ValueError("transform is not defined for a fit with umato=True.")
        index, queries, matrix = self._read_new_rows(X, ensure_all_finite)
        state, seed = self._state, check_integer("transform_seed", self.transform_seed, 0, 2**32)
        graph, duplicates = link_queries(queries, index, GraphSettings(**state.graph_settings))
        if not hasattr(self, "embedding_"):
            return convert_sparse_output(csr_array(graph))
        settings, embedding = LayoutSettings(**state.layout_settings), self._validate_embedding()
        result = embed_queries(
            graph, duplicates, embedding, settings, state.transform_epoch_count, seed
        )
        return result.astype(np.float32 if matrix.dtype == np.float32 else np.float64, copy=False)

    def inverse_transform(self, X: MatrixLike) -> np.ndarray:
        """Return for each embedded point a weighted mean of the fitted rows nearest to it."""
        self._require_training_data("inverse_transform", needs_points=True)
        if not hasattr(self, "embedding_"):
            raise ValueError("inverse_transform needs a fit with transform_mode='embedding'.")
        embedding, matrix = self._validate_embedding(), as_matrix(X)
        check_column_count(matrix.column_count, embedding.shape[1])
        result = interpolate_points(
            *(as_points(matrix), embedding, self._index.metric, self._training_data.points),
            self._state.graph_settings["neighbor_count"] + 1,
            LayoutSettings(**self._state.layout_settings),
        )
        return result.astype(np.float32 if matrix.dtype == np.float32 else np.float64, copy=False)

    @make_atomic
    def update(self, X: MatrixLike, ensure_all_finite: bool | str = True) -> Self:
        """Append the rows of X, and embed all rows again, starting from the current embedding."""
        self._require_training_data("update", needs_points=True)
        if self._state.is_supervised or self.umato or hasattr(self, "umato_hubs_"):
            raise ValueError("update is not defined for a fit with a target y or with umato=True.")
        index, queries, _ = self._read_new_rows(X, ensure_all_finite)
        state, old_points = self._state, self._training_data.points
        init = validate_init(self.init, _INITS) if isinstance(self.init, str) else "auto"
        if hasattr(self, "embedding_"):
            graph, _ = link_queries(queries, index, GraphSettings(**state.graph_settings))
            settings = LayoutSettings(**state.layout_settings)
            init = extend_embedding(graph, self._validate_embedding(), settings)
        if isinstance(queries, np.ndarray):
            points = np.vstack([index.points, queries])
        else:
            points = vstack([old_points, queries.copy()], "csr")
        index = make_index(index.metric, points)
        self._fit_index(index, init, state.is_float32, is_warm_start=isinstance(init, np.ndarray))
        self._store_index(index, points)
        return self

    def __mul__(self, other: object) -> Self:
        """Return an embedding of the edges that both models have."""
        return self._combine_models("*", other) if isinstance(other, UMAP) else NotImplemented

    def __add__(self, other: object) -> Self:
        """Return an embedding of the edges that either model has."""
        return self._combine_models("+", other) if isinstance(other, UMAP) else NotImplemented

    def __sub__(self, other: object) -> Self:
        """Return an embedding of the edges that `other` lacks."""
        return self._combine_models("-", other) if isinstance(other, UMAP) else NotImplemented

    def _combine_models(self, operator: str, other: "UMAP") -> Self:
        operands = self._get_linked_rows(), other._get_linked_rows()
        if (n := len(operands[0][1])) != len(operands[1][1]):
            raise ValueError(
                "Only models with the equivalent samples can be combined, got "
                f"{n} and {len(operands[1][1])} rows."
            )
        result = clone(self).set_params(
            n_components=min(self.n_components, other.n_components),
            **dict.fromkeys(["densmap", "output_dens", "umato"], False),
            init="auto",
            transform_mode="embedding",
        )
        weights = combine_graphs(
            operator, *operands, self._state.graph_settings["neighbor_count"] + 1
        )
        graph = FuzzyGraph(weights, np.arange(n), np.arange(n))
        index = NeighborIndex(Metric("precomputed"), weights)  # which gives no features
        result._fit_index(index, "auto", self._state.is_float32, graph=graph)
        return result

    def _get_linked_rows(self) -> tuple[csr_array, np.ndarray]:
        self._require_fitted()
        graph, originals = csr_array(self.graph_, copy=True), self._state.originals
        return graph, np.arange(graph.shape[0]) if originals is None else originals

    def _fit_index(
        self,
        index: NeighborIndex,
        init: str | np.ndarray,
        is_float32: bool,
        *,
        target: Target | None = None,
        neighbors: Neighbors | None = None,
        hub_settings: HubSettings | None = None,
        is_warm_start: bool = False,
        graph: FuzzyGraph | None = None,
    ) -> None:
        """Set the fitted attributes, from the points of `index` or from their known `graph`."""
        graph_settings, layout_settings = make_graph_settings(self), make_layout_settings(self)
        n_components = check_integer("n_components", self.n_components)
        layout_settings.make_metric(n_components)
        density, epoch_counts = make_density_settings(self), read_epoch_counts(self.n_epochs)
        self._check_parameters()
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        n = index.points.shape[0]
        if isinstance(init, np.ndarray) and init.shape != (n, n_components):
            raise ValueError(f"init must have the shape {(n, n_components)}, got {init.shape}.")
        if self.n_neighbors > n:
            warn_caller(f"n_neighbors ({self.n_neighbors}) is larger than the dataset size ({n}).")
        transform_epoch_count = epoch_counts[-1] // 3 if epoch_counts else _TRANSFORM_EPOCHS
        default_count = (500 if n <= 10_000 else 400) + (_DENSMAP_EXTRA_EPOCHS if density else 0)
        epoch_counts = epoch_counts or [_UMATO_EPOCHS if hub_settings else default_count]
        delete_attributes(self, *_OPTIONAL_ATTRIBUTES)
        with track_progress(
            *("UMAP", epoch_counts[-1], "epoch", bool(self.verbose)),
            *("finding neighbors", self.tqdm_kwds),
        ) as report_progress:
            graph = graph or build_fuzzy_graph(
                index, graph_settings, self.neighbors, target, neighbors
            )
            arguments = graph, index, n_components, init, layout_settings
            if self.transform_mode == "embedding" and hub_settings:
                self.embedding_, self.umato_hubs_, self.umato_hub_info_ = embed_around_hubs(
                    *arguments, epoch_counts[-1], seed, report_progress, hub_settings
                )
            elif self.transform_mode == "embedding":
                embeddings = embed_graph(
                    *(*arguments, epoch_counts, seed, report_progress),
                    density=density,
                    is_warm_start=is_warm_start,
                )
                self.embedding_ = embeddings[-1].copy()
                if isinstance(self.n_epochs, Sequence | np.ndarray):
                    self.embedding_list_ = embeddings
        if self.output_dens and self.transform_mode == "embedding":
            self.rad_orig_, self.rad_emb_ = measure_radii(
                graph, self.embedding_, graph_settings.neighbor_count
            )
        weights, first_rows, labels, _ = graph
        self.graph_ = convert_sparse_output(expand_graph(weights, first_rows, labels))
        self._n_features_out = n_components if self.transform_mode == "embedding" else n
        self._state = UMAPState(
            *(graph_settings._asdict(), layout_settings._asdict(), transform_epoch_count),
            *(is_float32, target is not None, first_rows[labels] if len(first_rows) < n else None),
        )

    def _require_training_data(self, method_name: str, *, needs_points: bool = False) -> None:
        self._require_fitted()
        if not hasattr(self, "_training_data"):
            raise ValueError(f"{method_name} is not defined for a combination of models.")
        if needs_points and self._index.precomputed:
            raise ValueError(f"{method_name} is not defined for metric='precomputed'.")

    def _read_new_rows(
        self, X: MatrixLike, ensure_all_finite: bool | str
    ) -> tuple[NeighborIndex, Any, DesignMatrix]:
        """Return an index whose metric can measure X, and X as its queries and as a matrix."""
        index = self._index
        matrix = self._read_matching_matrix(make_placeholder(X, index.metric))
        nonfinite = read_nonfinite_points(X, matrix, index.metric, ensure_all_finite)
        if nonfinite is None or not isinstance(index.points, np.ndarray):
            return index, read_points(X, matrix, index.metric, index.points), matrix
        metric, queries = nonfinite
        if metric is not index.metric:
            index = NeighborIndex(metric, index.points)
        return index, queries, matrix
