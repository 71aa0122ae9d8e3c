"""Products of sparse rows, and of their Gram matrix, with a block of vectors."""

from ..aliases import CSRArrays, FloatArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..linear.blocks import BLOCK_SIZE, BlockColumns, get_vector_offsets
from ..vector import (
    broadcast_scalar,
    load,
    multiply_add,
    offset_pointer,
    store,
)
from .entries import get_entry_pointers


@inline_helper
def _multiply_row(
    pointers: tuple[Pointer, ...], i: int, block: Pointer, offset: Pointer, size: int
) -> tuple[Vector, Vector]:
    """Return a pair of vectors of ``X[i] @ block + offset``, for a block of `size` columns."""
    (indptr, columns, values), (second, _) = pointers, get_vector_offsets(block, size)
    first, last = indptr[i], indptr[i + 1]
    low, high = load(offset, 0), load(offset, second)
    odd_low = odd_high = broadcast_scalar(0.0, block)
    for p in range(first + 1, last, 2):  # two sums hide the latency of each
        row = offset_pointer(block, columns[p - 1] * size)
        low = multiply_add(load(row, 0), values[p - 1], low)
        high = multiply_add(load(row, second), values[p - 1], high)
        row = offset_pointer(block, columns[p] * size)
        odd_low = multiply_add(load(row, 0), values[p], odd_low)
        odd_high = multiply_add(load(row, second), values[p], odd_high)
    if (last - first) & 1:
        row = offset_pointer(block, columns[last - 1] * size)
        low = multiply_add(load(row, 0), values[last - 1], low)
        high = multiply_add(load(row, second), values[last - 1], high)
    return low + odd_low, high + odd_high


@kernel
def multiply_block_rows(
    entries: CSRArrays, weights: FloatArray, block: FloatArray, offset: FloatArray, out: FloatArray
) -> None:
    """Set `out` to ``W @ (X @ block + offset)``, for `BLOCK_SIZE` columns."""
    pointers, (second, step) = get_entry_pointers(entries), get_vector_offsets(out, BLOCK_SIZE)
    for j in range(0, BLOCK_SIZE, step):
        source, shift = offset_pointer(block, j), offset_pointer(offset, j)
        for i in range(len(out)):
            low, high = _multiply_row(pointers, i, source, shift, BLOCK_SIZE)
            weight = weights[i] if weights.size else 1.0
            store(out, i * BLOCK_SIZE + j, low * weight)
            store(out, i * BLOCK_SIZE + j + second, high * weight)


@kernel
def add_gram_product(
    entries: CSRArrays,
    weights: FloatArray,
    block: FloatArray,
    offset: FloatArray,
    out: FloatArray,
    block_columns: BlockColumns,
) -> None:
    """Add ``[X, 1].T @ W @ (X @ block + offset)`` to `out`. Empty `weights` mean W = I."""
    indptr, columns, values = pointers = get_entry_pointers(entries)
    size = len(block_columns)
    second, step = get_vector_offsets(out, size)
    for j in range(0, size, step):
        source, target = offset_pointer(block, j), offset_pointer(out, j)
        low_sum = high_sum = broadcast_scalar(0.0, out)
        for i in range(entries[0].size - 1):
            low, high = _multiply_row(pointers, i, source, offset_pointer(offset, j), size)
            weight = weights[i] if weights.size else 1.0
            low, high = low * weight, high * weight
            low_sum, high_sum = low_sum + low, high_sum + high
            for p in range(indptr[i], indptr[i + 1]):
                row, value = offset_pointer(target, columns[p] * size), values[p]
                new_high = multiply_add(high, value, load(row, second))
                store(row, 0, multiply_add(low, value, load(row, 0)))
                store(row, second, new_high)
        store(target, out.size - size, low_sum)
        store(target, out.size - size + second, high_sum)
