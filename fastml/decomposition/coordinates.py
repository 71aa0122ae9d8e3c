"""Application of a fitted linear map to new data."""

from functools import singledispatch

import numpy as np

from fastml._data import MatrixLike, as_matrix
from fastml._errors import check_column_count
from fastml._matrix import DesignMatrix, DeviceMatrix
from fastml._matrix.arrays import Array
from fastml._matrix.memory import require_memory
from fastml._threading import limit_blas_threads, run_tasks

_BLOCK_ROW_COUNT, _BLOCK_VALUES = 384, 2**17


def validate_column_count(X: MatrixLike, column_count: int) -> DesignMatrix:
    """Return `X` as a matrix; raise `ValueError` unless it has `column_count` columns."""
    X = as_matrix(X, sparse=True, device=True, is_whole=False)
    check_column_count(X.column_count, column_count)
    return X


@singledispatch
def compute_coordinates(
    X: DesignMatrix,
    axes: np.ndarray,
    mean: np.ndarray,
    mean_remainder: np.ndarray,
    dtype: np.dtype | None = None,
) -> np.ndarray:
    """Return ``(X - mean - mean_remainder) @ axes`` in `dtype`, by default that of `X`."""
    (d, k), dtype = axes.shape, X.dtype if dtype is None else dtype
    if k < 64 or d * k < 2**17 or not X.is_cheap_to_densify or axes.dtype == X.dtype == np.float32:
        offset = -np.einsum("i,ij->j", mean_remainder, axes)  # BLAS would leave threads spinning
        return X.compute_product(axes, shift=mean, offset=offset, dtype=dtype)

    # Float64 axes that exceed the cache need the blocking of BLAS.
    n = X.row_count
    out = np.empty((n, k), dtype)

    def multiply_block(start: int, stop: int) -> None:
        block = X.copy_rows(slice(start, stop))
        with np.errstate(invalid="ignore", over="ignore"):
            block -= mean
            block -= mean_remainder
            np.matmul(block, axes, out=out[start:stop])

    # an even count, to balance the load
    task_count = 2 * -(-n // (2 * max(_BLOCK_ROW_COUNT, _BLOCK_VALUES // d)))
    with limit_blas_threads():
        run_tasks(multiply_block, n, max(32, -(-n // task_count)))
    X.diagnose_nonfinite(out[:, 0])
    return out


@compute_coordinates.register
def _compute_device_coordinates(
    X: DeviceMatrix,
    axes: np.ndarray,
    mean: np.ndarray,
    mean_remainder: np.ndarray,
    dtype: np.dtype | None = None,
) -> Array:
    return X.compute_product(axes, mean, -mean_remainder @ axes, dtype or X.dtype)


def build_low_rank_matrix(
    left: np.ndarray, right: np.ndarray, diagonal: np.ndarray | float
) -> np.ndarray:
    """Return ``left.T @ right + diag(diagonal)``, a model's covariance or precision."""
    d = left.shape[1]
    require_memory(8 * d * d, f"a {d} x {d} matrix", "work with the components instead")
    # A copy avoids NumPy's symmetric product, which is slow to mirror when k is small.
    matrix = left.T.copy() @ right
    matrix.flat[:: d + 1] += diagonal
    return matrix
