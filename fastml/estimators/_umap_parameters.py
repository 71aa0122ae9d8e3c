"""The validation of UMAP's parameters and inputs, and their conversion to settings."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse import issparse

from fastml._data import ArrayLike, MatrixLike, encode_labels
from fastml._data.inputs import check_length
from fastml._errors import InvalidParameterError, make_parameter_error
from fastml._matrix import DesignMatrix
from fastml.estimators._base import (
    check_flag,
    check_integer,
    check_number,
    check_optional_dict,
    check_optional_integer,
)
from fastml.estimators._neighbors import check_metric
from fastml.manifold.umap import (
    DensitySettings,
    GraphSettings,
    HubSettings,
    LayoutSettings,
    Target,
    fit_similarity_curve,
)
from fastml.pairwise import Metric, NeighborIndex, Neighbors, as_points
from fastml.pairwise.searches import remove_self_neighbors

if TYPE_CHECKING:
    from fastml.estimators.umap import UMAP

_MAX_DISTANCES: dict[object, float] = {
    **dict.fromkeys(["correlation", "cosine"], 2),
    **dict.fromkeys(["dice", "jaccard"], 1),
    "hellinger": 1 - 1e-12,  # rows with disjoint supports, up to rounding
}
# umap-learn's names of SciPy's metrics and options.
_METRIC_NAMES: dict[object, str] = {
    **dict.fromkeys(["linfinity", "linfty", "linf"], "chebyshev"),
    **dict.fromkeys(["wminkowski", "weighted_minkowski"], "minkowski"),
    "direct_cosine": "cosine",
    "jensen_shannon": "jensenshannon",
    "standardised_euclidean": "seuclidean",
    "taxicab": "cityblock",
}
_OPTION_NAMES = {("mahalanobis", "vinv"): "VI", ("seuclidean", "sigma"): "V"}


def read_metric(
    name: str | Callable[..., float], options: dict[str, Any] | None, options_name: str
) -> Metric:
    """Return the `Metric` for a name of umap-learn, SciPy or scikit-learn, or for a function."""
    metric = check_metric(name, options, options_name)
    if not isinstance(name, str):
        return metric
    name = _METRIC_NAMES.get(name, name)
    return Metric(
        name, {_OPTION_NAMES.get((name, key), key): value for key, value in metric.options.items()}
    )


def read_nonfinite_points(
    X: MatrixLike, matrix: DesignMatrix, metric: Metric, ensure_all_finite: bool | str
) -> tuple[Metric, np.ndarray] | None:
    """Return a metric that can measure X, and X, if `ensure_all_finite` admits NaN or infinity."""
    allows_infinity = ensure_all_finite != "allow-nan"
    if (allows_infinity and check_flag("ensure_all_finite", ensure_all_finite)) or issparse(X):
        return None
    points = np.array(matrix.copy_rows(slice(0, matrix.row_count)), float, order="C")
    has_infinity, has_nan = np.isinf(points).any(), np.isnan(points).any()
    if not (allows_infinity if has_infinity else has_nan):
        return None
    if callable(metric.name) or (metric.name == "precomputed" and not has_nan):
        return metric, points
    if metric.canonicalize() == Metric() and not has_infinity:
        return Metric("nan_euclidean"), as_points(points, missing=True)
    return None


def read_epoch_counts(n_epochs: int | Sequence[int] | None) -> list[int] | None:
    """Return the ascending epoch counts after which an embedding is kept."""
    counts = n_epochs.tolist() if isinstance(n_epochs, np.ndarray) and n_epochs.ndim else n_epochs
    if isinstance(counts, list | tuple | range) and counts:
        return sorted(check_integer("n_epochs", count, 0) for count in counts)
    return None if counts is None else [check_integer("n_epochs", counts, 0)]


def make_density_settings(model: "UMAP") -> DensitySettings | None:
    settings = DensitySettings(
        check_number("dens_lambda", model.dens_lambda, 0, 1e6),
        check_number("dens_frac", model.dens_frac, 0, 1),
        check_number("dens_var_shift", model.dens_var_shift),
    )
    if not check_flag("densmap", model.densmap):
        return None
    if model.output_metric not in ("euclidean", "l2"):
        raise make_parameter_error("output_metric", "'euclidean' for densMAP", model.output_metric)
    return settings if settings.weight and settings.epoch_fraction else None


def make_hub_settings(model: "UMAP", X: MatrixLike, y: object) -> HubSettings | None:
    epoch_count = check_optional_integer("umato_global_epochs", model.umato_global_epochs, 0)
    hub_count = check_optional_integer("umato_n_hubs", model.umato_n_hubs, 2)
    if not check_flag("umato", model.umato):
        return None
    for conflict, is_present in {
        "densmap=True": model.densmap,
        "a target y": y is not None,
        "a list as n_epochs": np.ndim(model.n_epochs),  # type: ignore[arg-type]
        f"output_metric={model.output_metric!r}": model.output_metric not in ("euclidean", "l2"),
        "a sparse matrix of distances": model.metric == "precomputed" and issparse(X),
    }.items():
        if is_present:
            raise ValueError(f"umato=True cannot be combined with {conflict}.")
    return HubSettings(hub_count, 100 if epoch_count is None else epoch_count)


def make_graph_settings(model: "UMAP") -> GraphSettings:
    max_distance = model.disconnection_distance
    if max_distance is None:
        max_distance = _MAX_DISTANCES.get(
            _METRIC_NAMES.get(str(model.metric), str(model.metric)), math.inf
        )
    elif max_distance != math.inf:
        check_number("disconnection_distance", max_distance)
    return GraphSettings(
        check_integer("n_neighbors", model.n_neighbors, 2) - 1,
        check_number("local_connectivity", model.local_connectivity),
        check_number("set_op_mix_ratio", model.set_op_mix_ratio, 0, 1),
        float(max_distance),
    )


def make_layout_settings(model: "UMAP") -> LayoutSettings:
    spread = check_number("spread", model.spread, 1e-3, 1e3)
    min_dist = check_number("min_dist", model.min_dist, 0, spread)
    if model.a is None or model.b is None:
        a, b = fit_similarity_curve(spread, min_dist)
    else:
        a, b = check_number("a", model.a, 1e-12, 1e12), check_number("b", model.b, 1e-3, 100)
    check_optional_dict("output_metric_kwds", model.output_metric_kwds)
    return LayoutSettings(
        a,
        b,
        check_number("repulsion_strength", model.repulsion_strength, 0, 1e6),
        check_integer("negative_sample_rate", model.negative_sample_rate, 0, 10_000),
        check_number("learning_rate", model.learning_rate, 0, 1e3),
        model.output_metric,
        dict(model.output_metric_kwds or {}),
    )


def read_target(model: "UMAP", y: ArrayLike | None, row_count: int) -> Target | None:
    weight = check_number("target_weight", model.target_weight, 0, 1)
    size_name = "n_neighbors" if model.target_n_neighbors == -1 else "target_n_neighbors"
    neighbor_count = check_integer(size_name, getattr(model, size_name), 2) - 1
    metric = read_metric(model.target_metric, model.target_metric_kwds, "target_metric_kwds")
    if y is None:
        return None
    if metric.name == "categorical":
        classes, codes = encode_labels(y, row_count, "y")
        is_unknown = np.array([label == -1 for label in classes.tolist()])
        return Target(np.where(is_unknown[codes], -1, codes), weight, neighbor_count)
    values = np.asarray(y, float)
    check_length(len(values), row_count, "y")
    if not np.isfinite(values).all():
        raise ValueError(f"Input y contains NaN or infinity: {values[~np.isfinite(values)][0]}.")
    index = NeighborIndex(metric, as_points(values.reshape(row_count, -1)))
    if metric.name == "ordinal" and index.points.shape[1] > 1:
        raise ValueError(f"target_metric='ordinal' needs one column in y, got {values.shape}.")
    if metric.name not in ("ordinal", "precomputed"):
        try:
            metric.make_fill(index.points)
        except InvalidParameterError:
            requirement = "'categorical', 'ordinal', a known metric or a function"
            raise make_parameter_error("target_metric", requirement, model.target_metric) from None
    return Target(index, weight, neighbor_count)


def read_neighbors(model: "UMAP", row_count: int) -> Neighbors | None:
    """Return the validated `precomputed_knn`, without each row's own index."""
    if not isinstance(model.precomputed_knn, tuple | list) or len(model.precomputed_knn) < 2:
        raise make_parameter_error("precomputed_knn", "(indices, distances)", model.precomputed_knn)
    if model.precomputed_knn[0] is None:
        return None
    indices, distances = (
        np.asarray(model.precomputed_knn[0]),
        np.asarray(model.precomputed_knn[1], float),
    )
    k = min(model.n_neighbors, row_count)
    if not (
        indices.shape == distances.shape
        and indices.ndim == 2
        and len(indices) == row_count
        and indices.shape[1] >= k
    ):
        raise ValueError(
            f"precomputed_knn needs two arrays of {row_count} rows and at least {k} columns, "
            f"got the shapes {indices.shape} and {distances.shape}."
        )
    if indices.dtype.kind not in "iu" or indices.min() < -1 or indices.max() >= row_count:
        raise ValueError(
            f"The indices in precomputed_knn must be integers from -1 to {row_count - 1}, got "
            f"{indices.dtype} from {indices.min()} to {indices.max()}."
        )
    distances = np.where(indices < 0, np.inf, distances)
    if not (distances >= 0).all():
        raise ValueError(
            f"The distances in precomputed_knn must be at least 0, got {distances.min()}."
        )
    ranks = distances.argsort(kind="stable")[:, :k]
    distances, indices = (np.take_along_axis(array, ranks, 1) for array in (distances, indices))
    rows = np.arange(row_count)
    distances, indices = remove_self_neighbors(Neighbors(distances, indices.astype(int)), rows)
    return Neighbors(distances, indices.clip(0))
