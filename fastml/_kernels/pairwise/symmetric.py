"""A symmetric matrix times a block of vectors, in one pass over its lower triangle.

A few rows at a time are centered into a buffer in L1. Each entry then contributes to both its row
and its column, for as many vectors as a register holds.
"""

from ..aliases import FloatArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..cpu import LINE_BYTES, VECTOR_BYTES
from ..packing import round_up
from ..vector import (
    broadcast_scalar,
    get_address,
    load,
    load_first,
    multiply_add,
    offset_pointer,
    prefetch,
    store,
)

LANES = VECTOR_BYTES // 8
BLOCK_ROW_COUNT = 6  # their sums and their rows of the block fill 12 registers
MARGIN = 16  # zero rows of padding at the end of `block` and `out`
_ITEMS_PER_LINE, _BLOCK_COLUMN_COUNT = LINE_BYTES // 8, 256
ROW_BUFFER_SHAPE = BLOCK_ROW_COUNT, _BLOCK_COLUMN_COUNT


@inline_helper
def _center_entries(
    entries: Vector, is_distance: bool, column_shifts: Vector, row_shift: float
) -> Vector:
    if is_distance:
        entries = entries * (entries * -0.5)
    return entries - column_shifts - row_shift


@inline_helper
def _pack_row(
    row: Pointer, column_count: int, is_distance: bool, shifts: Pointer, shift: float, out: Pointer
) -> None:
    vector_stop = column_count - column_count % LANES
    for j in range(0, vector_stop, LANES):
        store(out, j, _center_entries(load(row, j), is_distance, load(shifts, j), shift))
    if vector_stop < column_count:
        entries, column_shifts = (
            load_first(row, vector_stop, column_count - vector_stop),
            load_first(shifts, vector_stop, column_count - vector_stop),
        )
        store(out, vector_stop, _center_entries(entries, is_distance, column_shifts, shift))


@inline_helper
def _add_symmetric_terms(
    entry: float, column_vector: Vector, row_sum: Vector, row_vector: Vector, column_sum: Vector
) -> tuple[Vector, Vector]:
    return multiply_add(column_vector, entry, row_sum), multiply_add(row_vector, entry, column_sum)


@inline_helper
def _multiply_block(
    row_buffer: Pointer,
    row_start: int,
    first: int,
    column_count: int,
    block: Pointer,
    out: Pointer,
    prefetch_range: tuple[int, int, int],
) -> None:
    """Multiply `row_buffer` and its transpose by `block`, prefetching part of the next rows."""
    row_vectors, (start, stop, address_step) = (
        offset_pointer(block, row_start * LANES),
        prefetch_range,
    )
    v0, v1, v2 = load(row_vectors, 0), load(row_vectors, LANES), load(row_vectors, 2 * LANES)
    v3, v4, v5 = (
        load(row_vectors, 3 * LANES),
        load(row_vectors, 4 * LANES),
        load(row_vectors, 5 * LANES),
    )
    s0 = s1 = s2 = s3 = s4 = s5 = broadcast_scalar(0, block)
    for line in range(0, column_count, _ITEMS_PER_LINE):
        address = start
        while address < stop:
            prefetch(address + 8 * line)
            address += address_step
        for j in range(_ITEMS_PER_LINE):
            entries, index = offset_pointer(row_buffer, line + j), (first + line + j) * LANES
            x, column = load(block, index), load(out, index)
            s0, column = _add_symmetric_terms(entries[0], x, s0, v0, column)
            s1, column = _add_symmetric_terms(entries[_BLOCK_COLUMN_COUNT], x, s1, v1, column)
            s2, column = _add_symmetric_terms(entries[2 * _BLOCK_COLUMN_COUNT], x, s2, v2, column)
            s3, column = _add_symmetric_terms(entries[3 * _BLOCK_COLUMN_COUNT], x, s3, v3, column)
            s4, column = _add_symmetric_terms(entries[4 * _BLOCK_COLUMN_COUNT], x, s4, v4, column)
            s5, column = _add_symmetric_terms(entries[5 * _BLOCK_COLUMN_COUNT], x, s5, v5, column)
            store(out, index, column)
    index = row_start * LANES
    for row_sum in (s0, s1, s2, s3, s4, s5):
        store(out, index, load(out, index) + row_sum)
        index += LANES


@kernel
def multiply_symmetric(
    matrix: FloatArray,
    start: int,
    stop: int,
    is_distance: bool,
    shifts: FloatArray,
    block: FloatArray,
    row_buffer: FloatArray,
    out: FloatArray,
) -> None:
    """Set `out` to the terms of ``B @ block`` from rows `start` to `stop` of the lower triangle.

    ``B[i, j]`` is ``matrix[i, j] - shifts[i] - shifts[j]``. If `is_distance`, each entry d is first
    replaced by -d²/2. `block` and `out` have shape (groups, rows + MARGIN, LANES), and `row_buffer`
    has shape ROW_BUFFER_SHAPE.
    """
    n, group_count = len(matrix), len(block)
    for index in range(0, out.size, LANES):
        store(out, index, broadcast_scalar(0, out))
    for first in range(0, stop, _BLOCK_COLUMN_COUNT):
        for row_start in range(max(start, first), stop, BLOCK_ROW_COUNT):
            column_count = min(
                round_up(min(row_start + BLOCK_ROW_COUNT, stop) - first, _ITEMS_PER_LINE),
                _BLOCK_COLUMN_COUNT,
            )
            for i in range(row_start, row_start + BLOCK_ROW_COUNT):
                packed, filled_count = (
                    offset_pointer(row_buffer, (i - row_start) * _BLOCK_COLUMN_COUNT),
                    0,
                )
                if i < stop:
                    row, filled_count = (
                        offset_pointer(matrix, i * n + first),
                        min(i + 1 - first, column_count),
                    )
                    _pack_row(
                        row,
                        filled_count,
                        is_distance,
                        offset_pointer(shifts, first),
                        shifts[i],
                        packed,
                    )
                    if i - first < column_count:
                        packed[i - first] *= 0.5  # the diagonal is used twice
                for j in range(filled_count, column_count):
                    packed[j] = 0
            next_address = get_address(matrix) + 8 * ((row_start + BLOCK_ROW_COUNT) * n + first)
            for g in range(group_count):
                prefetch_range = (
                    next_address + 8 * n * g,
                    next_address + 8 * n * BLOCK_ROW_COUNT,
                    8 * n * group_count,
                )
                vectors, sums = (
                    offset_pointer(block, g * block.shape[1] * LANES),
                    offset_pointer(out, g * out.shape[1] * LANES),
                )
                _multiply_block(
                    row_buffer, row_start, first, column_count, vectors, sums, prefetch_range
                )
