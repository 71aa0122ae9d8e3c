"""Products of tall blocks of a few columns, which BLAS would spend its time packing."""

from ..aliases import FloatArray, Pointer
from ..compile import inline_helper, kernel
from ..cpu import VECTOR_BYTES
from ..vector import (
    get_address,
    get_lane_count,
    load,
    multiply_add,
    offset_pointer,
    prefetch,
    store,
)

BLOCK_SIZE = 8  # a row of a block fills one cache line
NARROW_BLOCK_SIZE = max(4, VECTOR_BYTES // 8)  # a row is at least one vector
ROW_MULTIPLE = 4  # the rows of a register tile
_CHUNK_ROW_COUNT = 128  # a chunk of each of two blocks stays in L1

# One entry for each column of a block: the length of a tuple is a constant in a kernel.
type BlockColumns = tuple[int, ...]


@inline_helper
def get_vector_offsets(like: Pointer, size: int) -> tuple[int, int]:
    """Return the offset of the second vector in a pair, and the step to the next pair.

    If one vector holds a row of `size` columns, both are the same vector.
    """
    step = min(2 * get_lane_count(like), size)
    return step - get_lane_count(like), step


@inline_helper
def _add_tile(
    left: Pointer,
    strides: tuple[int, int],
    right: Pointer,
    depth: int,
    out: Pointer,
    size: int,
    ahead: int,
) -> None:
    """Add ``left @ right`` to 4 rows of `out`, where `left` is 4 x `depth` with `strides`.

    Prefetch half a cache line per step from the address `ahead`.
    """
    (second, step), (row_stride, depth_stride) = get_vector_offsets(out, size), strides
    for j in range(0, size, step):
        k = j + second
        a0, a1 = load(out, j), load(out, k)
        b0, b1 = load(out, j + size), load(out, k + size)
        c0, c1 = load(out, j + 2 * size), load(out, k + 2 * size)
        d0, d1 = load(out, j + 3 * size), load(out, k + 3 * size)
        for t in range(depth):
            prefetch(ahead + 32 * t)
            low, high = load(right, t * size + j), load(right, t * size + k)
            column = offset_pointer(left, t * depth_stride)
            a, b = column[0], column[row_stride]
            c, d = column[2 * row_stride], column[3 * row_stride]
            a0, a1 = multiply_add(low, a, a0), multiply_add(high, a, a1)
            b0, b1 = multiply_add(low, b, b0), multiply_add(high, b, b1)
            c0, c1 = multiply_add(low, c, c0), multiply_add(high, c, c1)
            d0, d1 = multiply_add(low, d, d0), multiply_add(high, d, d1)
        for i, low, high in ((0, a0, a1), (1, b0, b1), (2, c0, c1), (3, d0, d1)):
            store(out, i * size + j, low)
            store(out, i * size + k, high)


@kernel
def add_inner_products(
    blocks: FloatArray,
    other: FloatArray,
    start: int,
    stop: int,
    out: FloatArray,
    columns: BlockColumns,
) -> None:
    """Add ``blocks[b, start:stop].T @ other[start:stop]`` to ``out[b]``, for each block b."""
    stride, size = other.size, len(columns)
    for first in range(start, stop, _CHUNK_ROW_COUNT):
        row_count = min(_CHUNK_ROW_COUNT, stop - first)
        right = offset_pointer(other, first * size)
        for b in range(len(blocks)):
            left = offset_pointer(blocks, b * stride + first * size)
            for i in range(0, size, ROW_MULTIPLE):
                result = offset_pointer(out, (b * size + i) * size)
                ahead = get_address(left) + 8 * (stride + i * row_count)
                _add_tile(offset_pointer(left, i), (1, size), right, row_count, result, size, ahead)


@kernel
def add_combinations(
    blocks: FloatArray,
    coef: FloatArray,
    start: int,
    stop: int,
    out: FloatArray,
    columns: BlockColumns,
) -> None:
    """Add ``blocks[b, start:stop] @ coef[b]`` to ``out[start:stop]``, for each block b.

    ``stop - start`` is a multiple of `ROW_MULTIPLE`.
    """
    stride, size = out.size, len(columns)
    for first in range(start, stop, _CHUNK_ROW_COUNT):
        for b in range(len(blocks)):
            right = offset_pointer(coef, b * size * size)
            for i in range(first, min(first + _CHUNK_ROW_COUNT, stop), ROW_MULTIPLE):
                left = offset_pointer(blocks, b * stride + i * size)
                result, ahead = offset_pointer(out, i * size), get_address(left) + 8 * stride
                _add_tile(left, (size, 1), right, size, result, size, ahead)
