"""Dense blocks of rows times a matrix: predictions, transforms and projections."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from fastml._errors import check_column_count
from fastml._kernels import packing
from fastml._kernels.linear import matvec
from fastml._kernels.linear.projection import project_rows
from fastml._kernels.strided_blocks import Reader, describe_blocks
from fastml._matrix.parts import FLOAT32, FLOAT64, ComputedColumns, Selection
from fastml._matrix.weights import select_optional

if TYPE_CHECKING:
    from fastml._matrix.base import DesignMatrix

type Multiplier = Callable[[np.ndarray, int, int, np.ndarray | None, np.ndarray], bool]

_MIN_FLOAT32_SIZE = 256  # with a smaller matrix, reading X takes longer than float64 products


def _estimate_row_ns(matrix: np.ndarray) -> float:
    return 0.4 * sum(matrix.shape) + 0.05 * matrix.size


def make_multiplier(
    X: "DesignMatrix", matrix: np.ndarray, origins: np.ndarray, offset: np.ndarray, by_class: bool
) -> tuple[Multiplier, Reader]:
    """Return ``multiply(blocks, start, stop, codes, out)``, and the reader of its `blocks`.

    The function computes in the dtype of `offset`, and returns whether the result is finite.
    """
    check_column_count(X.column_count, len(matrix))
    if matrix.ndim != 2 or origins.shape[1:] != matrix.shape[:1]:
        raise ValueError(
            f"The model's coefficients of shape {matrix.shape} do not match its mean of shape "
            f"{origins.shape[1:]}."
        )
    dtype, column_count = offset.dtype, sum(matrix.shape)
    shifts = packing.stack_origins(origins, dtype, by_class=by_class)
    transposed = np.ascontiguousarray(matrix.T, dtype)
    if not transposed.flags.writeable:  # which would need another Numba specialization
        transposed = transposed.copy()

    def multiply_vector(
        blocks: np.ndarray, start: int, stop: int, _codes: object, out: np.ndarray
    ) -> bool:
        workspace = np.empty(matvec.get_block_row_count(X.column_count, X.is_row_major))
        return matvec.predict_rows(
            blocks, start, stop, shifts, transposed, offset[0], workspace, out
        )

    def multiply_matrix(
        blocks: np.ndarray, start: int, stop: int, codes: np.ndarray | None, out: np.ndarray
    ) -> bool:
        row_count = packing.get_streaming_row_count(column_count, X.is_row_major, dtype)
        panel = packing.allocate_panel(column_count + 1, row_count, dtype)
        codes_address = 0 if codes is None else codes.ctypes.data
        return project_rows(
            blocks, start, stop, codes_address, shifts, transposed, offset, panel, row_count, out
        )

    if len(transposed) == 1 and not by_class:
        return multiply_vector, matvec.matvec_reader
    return multiply_matrix, packing.PACKERS[dtype]


def compute_product(
    X: "DesignMatrix",
    matrix: np.ndarray,
    shift: np.ndarray | None,
    offset: np.ndarray | float | None,
    dtype: DTypeLike,
) -> np.ndarray:
    """Implement `DesignMatrix.compute_product`."""
    out = np.empty((X.row_count, matrix.shape[1]), dtype)
    if not out.size:
        X.require_finite()
        return out
    is_large = matrix.size >= _MIN_FLOAT32_SIZE and matrix.shape[1] > 1
    use_float32 = is_large and matrix.dtype == out.dtype == X.dtype == FLOAT32
    offsets = np.zeros(matrix.shape[1], FLOAT32 if use_float32 else FLOAT64)
    if offset is not None:
        offsets[:] = offset
    origins = np.zeros((1, X.column_count)) if shift is None else shift[None]
    if use_float32 and origins.dtype != FLOAT32:
        offsets += np.einsum("j,jk", (origins.astype(FLOAT32) - origins)[0].astype(FLOAT32), matrix)
    multiply, reader = make_multiplier(X, matrix, origins, offsets, False)

    def run_task(blocks: np.ndarray, start: int, stop: int) -> bool:
        return multiply(blocks, start, stop, None, out[start:stop])

    if not X.map_blocks(run_task, _estimate_row_ns(matrix), operator.and_, reader=reader):
        X.require_finite()
    return out


def make_product_part(
    X: "DesignMatrix", matrix: np.ndarray, origins: np.ndarray, codes: np.ndarray | None
) -> ComputedColumns:
    """Return the columns of ``(X - origins[codes]) @ matrix``."""
    column_count = matrix.shape[1]
    offsets = np.zeros(column_count)
    multiply, reader = make_multiplier(X, matrix, origins, offsets, codes is not None)

    def compute(selection: Selection) -> np.ndarray:
        values = [part[selection] for part in X.parts]
        out = np.empty((len(values[0]), column_count))
        selected_codes = select_optional(codes, selection)
        multiply(describe_blocks(values, reader), 0, len(out), selected_codes, out)
        return out

    return ComputedColumns(compute, (X.row_count, column_count), row_ns=_estimate_row_ns(matrix))


def compute_transpose_product(X: "DesignMatrix", matrix: np.ndarray) -> np.ndarray:
    """Implement `DesignMatrix.compute_transpose_product`."""
    out = np.zeros((X.column_count, matrix.shape[1]))
    for block in X.list_row_blocks():
        out += X.copy_rows(block).T @ matrix[block]
    return out
