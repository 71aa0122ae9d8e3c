"""Distance metrics, and the validation of the points that they measure.

``metric.make_fill(points)`` returns a `Fill`, which computes a block of distances to `points`.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import singledispatch, singledispatchmethod
from numbers import Real
from threading import Lock
from typing import Any

import numpy as np

from fastml._data import MatrixLike, as_matrix
from fastml._errors import MagnitudeError, make_parameter_error
from fastml._kernels import packing
from fastml._kernels.cpu import TILE_DEPTH
from fastml._kernels.pairwise import pairs
from fastml._kernels.pairwise.missing import fill_nan_euclidean
from fastml._matrix import (
    FLOAT64,
    DenseMatrix,
    DesignMatrix,
    SparseMatrix,
)
from fastml._matrix.memory import as_contiguous, require_memory
from fastml._matrix.sparse import convert_to_sparse

from .metric_transforms import (
    METRIC_TRANSFORMS,
    MetricTransform,
    require_nonnegative,
)
from .sparse_points import (
    MAX_DENSIFIED_COLUMNS,
    Fill,
    Points,
    SparsePoints,
    make_densifying_fill,
    make_sparse_fill,
    transform_sparse_cosine,
    transform_sparse_hellinger,
)

_ALIASES = {
    "infinity": "chebyshev",
    "l1": "cityblock",
    "l2": "euclidean",
    "manhattan": "cityblock",
    "p": "minkowski",
    "sokalmichener": "rogerstanimoto",
}
_BOOLEAN_METRICS = (
    *("dice", "jaccard", "matching", "rogerstanimoto"),
    *("russellrao", "sokalsneath", "yule"),
)
_NON_SCIPY_METRICS = "haversine", "hellinger", "poincare", "softmax_hellinger", "symmetric_kl"
_NAN_FOR_ZERO_ROWS = "braycurtis", "dice", "sokalsneath"  # 0 / 0 between two rows of zeros
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-140, 1e140  # within which squares can be summed
_MINKOWSKI_NAMES = {1: "cityblock", 2: "euclidean", np.inf: "chebyshev"}
# A map of sparse points, and the function of their squared distances that gives the metric.
_SPARSE_TRANSFORMS: dict[object, tuple[Callable[[SparseMatrix], SparseMatrix], Callable]] = {
    "euclidean": (lambda X: X, np.sqrt),
    "sqeuclidean": (lambda X: X, np.asarray),
    "cosine": (transform_sparse_cosine, lambda x: x / 2),
    "hellinger": (transform_sparse_hellinger, lambda x: np.sqrt(x / 2)),
}


def as_points(X: MatrixLike, like: object = None, *, missing: bool = False) -> Any:
    """Return X as a finite, C-ordered float64 matrix. It may share memory with X: do not write.

    A wide sparse X gives `SparsePoints`. Queries get the format of the points passed as `like`.
    With `missing`, a dense X may hold NaN.
    """
    if type(X) is np.ndarray and like is None and _is_valid_points(X):
        return X  # such as cluster centers, which every `predict` validates
    X = as_matrix(X, sparse=True)
    return _read_points.dispatch(type(X if like is None else like))(X, missing, like is not None)


def _is_valid_points(X: np.ndarray) -> bool:
    has_layout = X.ndim == 2 and X.size > 0 and X.dtype == FLOAT64 and X.flags.carray
    return has_layout and _MIN_MAGNITUDE < max(X.max(), -X.min()) < _MAX_MAGNITUDE


@singledispatch
def _read_points(X: DesignMatrix, missing: bool, is_query: bool) -> Points:
    all_rows = slice(0, X.row_count)
    points = as_contiguous(X.parts[0][all_rows] if len(X.parts) == 1 else X.copy_rows(all_rows))
    observed = np.where(np.isnan(points), 0, points) if missing else points
    _check_magnitude(
        DenseMatrix([observed], names=X.names) if missing else X,
        max(observed.max(), -observed.min()),
    )
    return points


def _read_sparse_points(X: DesignMatrix, missing: bool, is_query: bool) -> Points:
    if X.column_count <= MAX_DENSIFIED_COLUMNS and not is_query:
        return _read_points.dispatch(DesignMatrix)(X, missing, is_query)
    X = convert_to_sparse(X)
    _check_magnitude(X, abs(X.to_csr_array().data).max(initial=0.0))
    return SparsePoints(X)


_read_points.register(SparseMatrix, _read_sparse_points)
_read_points.register(SparsePoints, _read_sparse_points)  # as the type of `like`


def _check_magnitude(matrix: DesignMatrix, max_abs: float) -> None:
    if not (_MIN_MAGNITUDE < max_abs < _MAX_MAGNITUDE or max_abs == 0):
        matrix.require_finite()
        raise MagnitudeError.from_value("X", max_abs, is_overflow=max_abs > 1)


def compute_central_point(points: np.ndarray) -> np.ndarray:
    """Return the column medians of an evenly spaced sample of at most 16 rows."""
    sample = np.sort(points[:: len(points) // 16 + 1], axis=0)
    return sample[len(sample) // 2].copy()


def make_tiled_fill(
    points: np.ndarray,
    kind: int,
    scale: float = 1,
    offset: float = 0,
    degree: int = 1,
    base: float = 0,
) -> Fill:
    """Return the `Fill` that evaluates one `kind` of `pairs` function by matrix products."""
    n_points, n_features = points.shape
    # Any origin gives correct distances; a central one needs fewer exact recomputations.
    origin = (
        compute_central_point(points) if kind <= pairs.GAUSSIAN_INCREMENT else np.zeros(n_features)
    )
    panels = pairs.allocate_panels(n_points, n_features, FLOAT64)
    pairs.pack_points(points, 0, n_points, origin, 1.0, panels)
    parameters = kind, float(scale), float(offset), int(degree), float(base)

    def fill(queries: np.ndarray, point_count: int, out: np.ndarray) -> None:
        shifted = np.zeros((len(queries) + TILE_DEPTH, n_features + 1))
        workspace = packing.allocate_panel(TILE_DEPTH, pairs.POINT_BLOCK_SIZE, FLOAT64)
        pairs.fill_pairs(
            queries, points, point_count, origin, panels, parameters, shifted, workspace, out
        )

    return fill


def compose_fill(prepare: Callable[[np.ndarray], np.ndarray], fill: Fill) -> Fill:
    return lambda queries, point_count, out: fill(prepare(queries), point_count, out)


def _make_transformed_fill(points: np.ndarray, transform: MetricTransform) -> Fill:
    fill_distances = make_tiled_fill(transform.transform_points(points), pairs.DISTANCE)

    def fill(queries: np.ndarray, point_count: int, out: np.ndarray) -> None:
        fill_distances(transform.transform_points(queries), point_count, out)
        out[:, :point_count] = transform.from_euclidean(out[:, :point_count])

    return fill


def _make_poincare_fill(points: np.ndarray) -> Fill:
    """Return the `Fill` of the distance in the Poincaré ball."""

    def compute_scales(rows: np.ndarray) -> np.ndarray:
        if (squared_norms := np.square(rows).sum(axis=1)).max() >= 1:
            raise ValueError(
                "The poincare metric needs rows of a norm below 1, but X has one of norm "
                f"{squared_norms.max() ** 0.5:g}."
            )
        return (1 - squared_norms) ** -0.5

    scales, fill_distances = compute_scales(points), make_tiled_fill(points, pairs.DISTANCE)

    def fill(queries: np.ndarray, point_count: int, out: np.ndarray) -> None:
        fill_distances(queries, point_count, out)
        factors = np.outer(compute_scales(queries), scales[:point_count])
        out[:, :point_count] = 2 * np.arcsinh(out[:, :point_count] * factors)

    return fill


def _make_symmetric_kl_fill(points: np.ndarray, z: float = 1e-11) -> Fill:
    """Return the `Fill` of ``(p - q) · (log p - log q) / 2``, for the proportions of X + z.

    As a difference of two squared distances, it is exactly 0 for duplicate rows.
    """

    def transform_points(rows: np.ndarray, sign: int) -> np.ndarray:
        require_nonnegative(rows, "symmetric_kl")
        proportions = (rows + z) / (rows + z).sum(axis=1, keepdims=True)
        return np.log(proportions) + sign * rows.shape[1] * proportions

    if not (isinstance(z, Real) and 0 < float(z) < np.inf):
        raise ValueError(f"The symmetric_kl metric needs a positive z, got {z!r}.")
    fill_sums, fill_differences = (
        make_tiled_fill(transform_points(points, sign), pairs.SQUARED, 1 / (8 * points.shape[1]))
        for sign in (1, -1)
    )

    def fill(queries: np.ndarray, point_count: int, out: np.ndarray) -> None:
        fill_sums(transform_points(queries, 1), point_count, out)
        fill_differences(transform_points(queries, -1), point_count, terms := np.empty(out.shape))
        out[:, :point_count] = (out[:, :point_count] - terms[:, :point_count]).clip(0)

    return fill


def _make_options_error(name: object, options: Mapping[str, Any]) -> ValueError:
    return ValueError(f"The metric {name!r} cannot take the metric_params {sorted(options)}.")


def make_scipy_fill(
    points: np.ndarray, function: str | Callable[..., float], options: Mapping[str, Any]
) -> Fill:
    from scipy.spatial.distance import cdist  # slow to import

    if isinstance(function, str):
        try:
            cdist(points[:1], points[:1], function, **options)
        except TypeError as error:
            raise _make_options_error(function, options) from error
        except ValueError as error:
            if "Unknown Distance Metric" not in str(error):
                raise
            raise make_parameter_error("metric", "a known metric or a function", function) from None
    # A user's function may not be thread-safe, and would only contend for the GIL.
    lock = Lock() if callable(function) else nullcontext()

    def fill(queries: np.ndarray, point_count: int, out: np.ndarray) -> None:
        with lock:
            out[:, :point_count] = cdist(queries, points[:point_count], function, **options)
        if function in _NAN_FOR_ZERO_ROWS and (zero_rows := ~queries.any(axis=1)).any():
            out[np.ix_(zero_rows, ~points[:point_count].any(axis=1))] = 0

    return fill


def _invert_covariance(covariance: np.ndarray) -> np.ndarray:
    covariance = np.atleast_2d(covariance)
    scales = np.outer(*[np.sqrt(covariance.diagonal())] * 2)
    if not scales.all() or np.linalg.matrix_rank(covariance / scales) < len(scales):
        raise ValueError(
            "The Mahalanobis metric needs an invertible covariance. Drop the constant and "
            "dependent columns of X, or give VI in metric_params."
        )
    return np.linalg.inv(covariance / scales) / scales


@dataclass(frozen=True)
class Metric:
    """A distance, given by its SciPy or scikit-learn name or as a function of two rows."""

    name: str | Callable[..., float] = "euclidean"
    options: Mapping[str, Any] = field(default_factory=dict)

    def canonicalize(self) -> "Metric":
        """Return the same metric under its canonical SciPy name."""
        name, options = _ALIASES.get(self.name, self.name), dict(self.options)  # type: ignore[arg-type]
        if name == "pyfunc" and "func" in options:
            return Metric(options.pop("func"), options)
        if (
            name == "minkowski"
            and set(options) <= {"p"}
            and options.get("p", 2) in _MINKOWSKI_NAMES
        ):
            return Metric(_MINKOWSKI_NAMES[options.get("p", 2)])
        return Metric(name, options)

    @property
    def takes_missing(self) -> bool:
        """Whether NaN in a point is a missing value."""
        return self.name == "nan_euclidean"

    @singledispatchmethod
    def make_fill(self, points: np.ndarray) -> Fill:
        metric = self.canonicalize()
        if metric in (Metric("euclidean"), Metric("sqeuclidean")):
            return make_tiled_fill(
                points, pairs.DISTANCE if metric.name == "euclidean" else pairs.SQUARED
            )
        if metric in (Metric("cosine"), Metric("correlation")):
            transform_points = METRIC_TRANSFORMS[metric.name].transform_points
            return compose_fill(
                transform_points, make_tiled_fill(transform_points(points), pairs.SQUARED, 0.5)
            )
        if metric.name == "symmetric_kl" and set(metric.options) <= {"z"}:
            return _make_symmetric_kl_fill(points, **metric.options)
        if metric.name in _NON_SCIPY_METRICS and metric.options:
            raise _make_options_error(metric.name, metric.options)
        if metric.name in METRIC_TRANSFORMS and not metric.options:
            return _make_transformed_fill(points, METRIC_TRANSFORMS[metric.name])
        if metric.name == "poincare":
            return _make_poincare_fill(points)
        if metric.takes_missing:
            if metric.options:
                raise ValueError(
                    f"nan_euclidean takes no metric_params, got {sorted(metric.options)}."
                )
            return lambda queries, point_count, out: fill_nan_euclidean(
                queries, points[:point_count], out
            )
        options = metric.resolve_options(points)
        if metric.name in _BOOLEAN_METRICS:  # SciPy would multiply the values themselves
            return compose_fill(
                lambda x: x != 0, make_scipy_fill(points != 0, metric.name, options)
            )
        return make_scipy_fill(points, metric.name, options)

    @make_fill.register
    def _make_sparse_fill(self, points: SparsePoints) -> Fill:
        metric = self.canonicalize()
        if metric.name in _SPARSE_TRANSFORMS and not metric.options:
            prepare, postprocess = _SPARSE_TRANSFORMS[metric.name]
            return make_sparse_fill(points, postprocess, squared=True, prepare=prepare)
        if metric.name in ("seuclidean", "mahalanobis") and not metric.options:
            raise ValueError(f"With sparse X, the metric {metric.name!r} needs its metric_params.")
        return make_densifying_fill(points, metric.make_fill)

    def resolve_options(self, points: np.ndarray) -> dict[str, Any]:
        """Return `options` with the defaults that SciPy would estimate from each block."""
        options = dict(self.options)
        if self.name == "seuclidean" and "V" not in options:
            options["V"] = np.where(np.ptp(points, axis=0), points.var(axis=0, ddof=1), np.inf)
        if self.name == "mahalanobis" and "VI" not in options:
            d = points.shape[1]
            require_memory(32 * d * d, f"the {d:,} x {d:,} covariance", "use another metric")
            options["VI"] = _invert_covariance(
                options.pop("V") if "V" in options else np.cov(points.T)
            )
        return options
