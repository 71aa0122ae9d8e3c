"""Distances from the rows of X to a few centers, and the nearest center of each row."""

from functools import singledispatch
from typing import NamedTuple, NoReturn

import numpy as np

from fastml import _threading
from fastml._data import require_memory
from fastml._errors import check_column_count
from fastml._kernels import packing
from fastml._kernels.cpu import TILE_DEPTH
from fastml._kernels.gather import GATHERERS
from fastml._kernels.kmeans import lloyd
from fastml._kernels.kmeans.center_distances import fill_distances
from fastml._kernels.kmeans.cluster_sums import OFFSET
from fastml._kernels.kmeans.nearest import CENTER_BLOCK_SIZE, prepare_float32_filter
from fastml._matrix import FLOAT32, FLOAT64, DesignMatrix, Part, SparseMatrix

from .matrices import make_lazy_pairwise_matrix
from .metrics import Metric
from .sparse_centers import assign_sparse_rows, fill_sparse_center_distances

_MIN_PRODUCT_SIZE = 64  # from this many centers and columns, products beat differences
_MIN_FLOAT32_COLUMNS = 16  # from this n_features, a float32 panel is worth compiling
_EMPTY, _NO_SUMS = np.empty(0), np.empty((0, 0))


class DistanceBounds(NamedTuple):
    """The drift at which each row's label expires, and each center's (`_kernels.kmeans.lloyd`)."""

    expiry: np.ndarray = _EMPTY
    drift: np.ndarray = _EMPTY


_NO_BOUNDS = DistanceBounds()


def raise_nonfinite_distance(X: DesignMatrix) -> NoReturn:
    """Raise `ValueError` with the cause of a squared distance that is not finite."""
    X.require_finite()
    raise X.make_magnitude_error(is_overflow=True)


def get_panel_row_count(X: DesignMatrix, n_features: int) -> int:
    """Return the number of rows per float64 panel of `n_features` columns."""
    panel_row_count = packing.get_streaming_row_count(2 * n_features, X.is_row_major, FLOAT32)
    return min(panel_row_count, -(-X.row_count // CENTER_BLOCK_SIZE) * CENTER_BLOCK_SIZE)


def _fits_float32(part: Part) -> bool:
    return isinstance(part, np.ndarray) and np.can_cast(part.dtype, FLOAT32)


def assign_labels(
    X: DesignMatrix,
    centers: np.ndarray,
    labels: np.ndarray,
    bounds: DistanceBounds = _NO_BOUNDS,
    weights: np.ndarray | None = None,
    *,
    with_sums: bool = False,
    squared_distances: np.ndarray = _EMPTY,
    expected_fraction: float = 1.0,
) -> tuple[np.ndarray, float]:
    """Set the int32 `labels` to the nearest centers, in the rows where `bounds` have expired.

    Return the change in the cluster sums, if `with_sums`, and the fraction of rows recomputed, of
    which `expected_fraction` is an estimate. Without `bounds`, `squared_distances` receives the
    squared distances to the nearest centers.
    """
    check_column_count(X.column_count, centers.shape[1])
    if (k := len(centers)) > 2**24:  # the filter stores labels in float32
        raise ValueError(f"At most {2**24:,} centers are supported, got {k:,}.")
    sums, recomputed_count = _assign_rows(
        X, centers, labels, bounds, weights, with_sums, squared_distances, expected_fraction
    )
    if not recomputed_count >= 0:
        raise_nonfinite_distance(X)
    return sums, recomputed_count / X.row_count


@singledispatch
def _assign_rows(
    X: DesignMatrix,
    centers: np.ndarray,
    labels: np.ndarray,
    bounds: DistanceBounds,
    weights: np.ndarray | None,
    with_sums: bool,
    squared_distances: np.ndarray,
    expected_fraction: float,
) -> tuple[np.ndarray, float]:
    """Return the change in the sums, and the count of rows recomputed: NaN if one is not finite."""
    (k, n_features), panel_row_count = centers.shape, get_panel_row_count(X, X.column_count)
    origin, factors = np.zeros(n_features), np.zeros((k + TILE_DEPTH, n_features + 1), FLOAT32)
    use_float32 = n_features >= _MIN_FLOAT32_COLUMNS and all(map(_fits_float32, X.parts))
    scale = prepare_float32_filter(centers, origin, factors, use_float32)
    float32_filter = origin, scale, factors
    panel_dtype = FLOAT32 if use_float32 and 1e-30 < scale < 1e30 else FLOAT64
    weights = _EMPTY if weights is None else weights

    def assign_block(blocks: np.ndarray, start: int, stop: int) -> tuple[np.ndarray, float]:
        sums = np.zeros((k, OFFSET + n_features)) if with_sums else _NO_SUMS
        workspace = lloyd.allocate_workspace(
            stop - start, k, n_features, panel_row_count, panel_dtype
        )
        state = labels, (*bounds,), weights, sums, squared_distances
        return sums, lloyd.assign_rows(
            blocks, start, stop, centers, float32_filter, *state, workspace, panel_row_count
        )

    return X.map_blocks(
        assign_block,
        1 + max(expected_fraction, 0.2) * (4 + 0.4 * n_features + k * (0.1 + 0.02 * n_features)),
        lambda a, b: (a[0] + b[0], a[1] + b[1]),
        reader=GATHERERS[panel_dtype],
        setup_ns=30_000 + 2 * centers.size * with_sums,
    )


_assign_rows.register(SparseMatrix, assign_sparse_rows)


def find_nearest_centers(X: DesignMatrix, centers: np.ndarray) -> np.ndarray:
    """Return the index of each row's nearest center, the lowest on ties."""
    labels = np.empty(X.row_count, np.int32)
    assign_labels(X, centers, labels)
    return labels


def compute_nearest_squared_distances(X: DesignMatrix, centers: np.ndarray) -> np.ndarray:
    """Return the squared distance from each row to its nearest center."""
    squared_distances = np.empty(X.row_count)
    assign_labels(X, centers, np.empty(X.row_count, np.int32), squared_distances=squared_distances)
    return squared_distances


def compute_center_distances(X: DesignMatrix, centers: np.ndarray) -> np.ndarray:
    """Return the distance from each row to each center, in the dtype of X."""
    check_column_count(X.column_count, centers.shape[1])
    n, k = X.row_count, len(centers)
    description = f"a {n:,} x {k:,} matrix of distances"
    require_memory(n * k * X.dtype.itemsize, description, "pass fewer rows at a time")
    if not _fill_center_distances(X, centers, out := np.empty((n, k), X.dtype)):
        raise_nonfinite_distance(X)
    return out


@singledispatch
def _fill_center_distances(X: DesignMatrix, centers: np.ndarray, out: np.ndarray) -> bool:
    """Write the distances to `out`, and return True if all are finite."""
    n, (k, n_features) = X.row_count, centers.shape
    zeros = np.zeros(max(k, n_features))
    panel_row_count = get_panel_row_count(X, n_features + k)
    row_ns = 0.4 * n_features + k * (1.5 + 0.04 * n_features)

    def fill_from_differences(blocks: np.ndarray, start: int, stop: int) -> bool:
        workspace = packing.allocate_panel(n_features + k + 1, panel_row_count, FLOAT64)
        return fill_distances(blocks, start, stop, centers, zeros, workspace, panel_row_count, out)

    def fill_from_products(start: int, stop: int) -> bool:
        out[start:stop] = block = distances[start:stop]
        return bool(block.max() < np.inf)

    if min(n, k, n_features) < _MIN_PRODUCT_SIZE:
        return X.map_blocks(fill_from_differences, row_ns, min)
    (distances,) = make_lazy_pairwise_matrix(Metric(), centers, X).parts
    max_task_size = max(2**17 // (n_features + k), _MIN_PRODUCT_SIZE)
    task_size = min(_threading.compute_task_size(n, row_ns), max_task_size)
    return _threading.run_tasks(fill_from_products, n, task_size, min)


_fill_center_distances.register(SparseMatrix, fill_sparse_center_distances)
