"""Matrices of distances or kernel values, stored or computed lazily in blocks."""

from functools import singledispatch

import numpy as np
from scipy.sparse import csr_array

from fastml import _threading
from fastml._data import require_memory
from fastml._errors import check_column_count
from fastml._kernels.cpu import TILE_DEPTH
from fastml._matrix import ComputedColumns, DenseMatrix, DesignMatrix, Selection, SparseMatrix
from fastml._matrix.sparse import convert_to_sparse

from .kernels import Kernel
from .metric_transforms import normalize_rows
from .metrics import Metric, as_points
from .sparse_points import Points, SparsePoints, normalize_sparse_rows

_MAX_BLOCK_SIZE = 2**20


def reject_similarities(matrix: np.ndarray | csr_array) -> None:
    """Raise ValueError if the diagonal of a square distance matrix exceeds its mean entry.

    That holds for every nonconstant positive semidefinite matrix, and for no dissimilarity.
    """
    diagonal = matrix.diagonal()
    if matrix.shape[0] != matrix.shape[1] or (diagonal_mean := diagonal.mean()) <= 0:
        return
    if isinstance(matrix, np.ndarray) and diagonal_mean < 1e-6 * matrix[0].max():
        return  # rounding error, which does not justify a pass over the matrix
    mean = (matrix if isinstance(matrix, np.ndarray) else matrix.data).mean()
    if diagonal_mean * (1 - 1e-9) > mean:
        raise ValueError(
            f'With metric="precomputed", X must contain distances, but it looks like a similarity '
            f"matrix: its diagonal has mean {diagonal_mean:g}, above the overall mean {mean:g}. "
            "Convert it to distances with a zero diagonal, such as 1 - X for correlations."
        )


@singledispatch
def _estimate_row_ns(points: Points) -> float:
    return len(points) * (1.5 + 0.025 * points.shape[1])


_estimate_row_ns.register(SparsePoints, lambda points: 10 * len(points))


def get_query_block_size(n_queries: int, points: Points) -> int:
    """Return a query count that amortizes reading `points` and bounds the temporary block."""
    task_size = _threading.compute_task_size(
        n_queries, _estimate_row_ns(points), multiple=TILE_DEPTH
    )
    return min(task_size, max(_MAX_BLOCK_SIZE // len(points) // TILE_DEPTH, 4) * TILE_DEPTH)


def compute_pairwise_matrix(
    measure: Metric | Kernel,
    points: Points,
    queries: Points | None = None,
    *,
    lower: bool = False,
    remedy: str = "use fewer rows",
) -> np.ndarray:
    """Return the (n_queries, n_points) matrix of `measure`. `queries` defaults to `points`.

    Both come from `as_points`. With `lower`, only the lower triangle is defined.
    """
    queries = points if queries is None else queries
    check_column_count(queries.shape[1], points.shape[1])
    m, n = len(queries), len(points)
    require_memory(8 * m * n, f"a {m:,} x {n:,} pairwise matrix", remedy)
    fill, out = measure.make_fill(points), np.empty((m, n))

    def fill_block(start: int, stop: int) -> None:
        fill(queries[start:stop], min(stop, n) if lower else n, out[start:stop])

    # For a Python function, one row per task skips every pair above the diagonal.
    _threading.run_tasks(
        fill_block, m, 1 if callable(measure.name) else get_query_block_size(m, points)
    )
    return out


def make_lazy_pairwise_matrix(
    measure: Metric | Kernel, points: Points, queries: DesignMatrix
) -> DesignMatrix:
    """Return `compute_pairwise_matrix` as a lazy matrix. Reading it raises on NaN in `queries`."""
    check_column_count(queries.column_count, points.shape[1])
    fill = measure.make_fill(points)
    allows_nan = isinstance(measure, Metric) and measure.takes_missing

    def compute_block(selection: Selection) -> np.ndarray:
        block = _read_query_block(points, queries, selection, allows_nan)
        out = np.empty((len(block), len(points)))
        fill(block, len(points), out)
        return out

    shape = queries.row_count, len(points)
    return DenseMatrix(
        [ComputedColumns(compute_block, shape, row_ns=_estimate_row_ns(points))],
        "the pairwise matrix",
    )


@singledispatch
def _read_query_block(
    points: Points, queries: DesignMatrix, selection: Selection, allows_nan: bool
) -> Points:
    """Return the selected rows of `queries` in the format of `points`."""
    if allows_nan:
        return as_points(queries.copy_rows(selection), missing=True)
    # A kernel can be finite at infinity, so its values would not reveal one.
    return np.ascontiguousarray(queries.copy_finite_rows(selection))


@_read_query_block.register
def _read_sparse_query_block(
    points: SparsePoints, queries: DesignMatrix, selection: Selection, allows_nan: bool
) -> Points:
    return SparsePoints(convert_to_sparse(queries, selection))


@singledispatch
def normalize_matrix_rows(X: DesignMatrix) -> DesignMatrix:
    """Return X with rows of unit norm, without a dense copy. Zero rows are unchanged."""

    def normalize_block(selection: Selection) -> np.ndarray:
        return normalize_rows(X.copy_finite_rows(selection))

    return DenseMatrix([ComputedColumns(normalize_block, X.shape, row_ns=3 * X.column_count)])


normalize_matrix_rows.register(SparseMatrix, normalize_sparse_rows)
