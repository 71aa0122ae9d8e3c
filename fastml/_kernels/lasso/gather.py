"""Reading a dense X by columns: their products with a vector, and centered copies of a few."""

from numba import types

from ..aliases import FloatArray, IntArray, Pointer
from ..compile import kernel
from ..linear.matvec import GRADIENT, multiply_rows
from ..strided_blocks import COLUMN_COUNT, make_reader, read_block
from ..vector import cast_to_pointer, get_address, offset_pointer
from .level1 import compute_dot, get_row

_ROW_GROUP_SIZE = 16  # rows of a row-major X that are read in parallel


@kernel
def add_transpose_product(
    blocks: IntArray,
    start: int,
    stop: int,
    block_row_count: int,
    shift: FloatArray,
    vector: FloatArray,
    out: FloatArray,
) -> None:
    """Add ``(X[start:stop] - shift).T @ vector[start:stop]`` to `out`."""
    for row in range(start, stop, block_row_count):
        row_count = min(block_row_count, stop - row)
        multiply_rows(blocks, row, row_count, shift, out, offset_pointer(vector, row), GRADIENT)


def _gather_block(
    source: Pointer,
    row_stride: int,
    column_stride: int,
    row_count: int,
    _column_count: int,
    indices: Pointer,
    out: Pointer,
    index_count: int,
    out_stride: int,
) -> None:
    """Copy the columns `indices` to the rows of `out`."""
    group_size = _ROW_GROUP_SIZE if abs(row_stride) > abs(column_stride) else max(row_count, 1)
    for first in range(0, row_count, group_size):
        for k in range(index_count):
            column = get_address(source) + indices[k] * column_stride
            for i in range(first, min(first + group_size, row_count)):
                out[k * out_stride + i] = cast_to_pointer(column + i * row_stride, source)[0]


column_reader = make_reader(
    _gather_block, types.CPointer(types.int64), types.CPointer(types.float64), *[types.int64] * 2
)


@kernel
def gather_columns(
    blocks: IntArray, start: int, stop: int, indices: IntArray, out: FloatArray
) -> None:
    """Set ``out[:, start:stop] = X[start:stop, indices].T``. Overwrites the sorted `indices`."""
    first_column = first = 0
    for s in range(len(blocks)):
        last = first
        while last < len(indices) and indices[last] - first_column < blocks[s, COLUMN_COUNT]:
            indices[last] -= first_column
            last += 1
        target = get_row(out, first, start)
        arguments = offset_pointer(indices, first), target, last - first, out.shape[1]
        first_column += read_block(blocks, s, start, stop - start, arguments)
        first = last


@kernel
def center_columns(
    columns: FloatArray, origins: FloatArray, weights: FloatArray, out: FloatArray
) -> None:
    """Subtract the origin and then the mean from each row of `columns`, and apply the weights.

    The rows of `weights` are those of the mean, and the square roots of the row weights. The rows
    of `out` receive the means about the origins, and the squared norms.
    """
    n, root_weights = columns.shape[1], get_row(weights, 1, 0)
    for j in range(len(columns)):
        column, origin = get_row(columns, j, 0), origins[j]
        for i in range(n):
            column[i] -= origin
        out[0, j] = offset = compute_dot(column, get_row(weights, 0, 0), n)
        for i in range(n):
            column[i] = (column[i] - offset) * root_weights[i]
        out[1, j] = compute_dot(column, column, n)
