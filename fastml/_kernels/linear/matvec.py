"""Matrix-vector products that read X in place: each value is used once, so packing costs more.

A *line* is a row or a column of X, whichever is contiguous. The first step along a line overlaps
the second and is masked, so that the line ends with a full step.
"""

import numpy as np
from numba import types

from ..aliases import FloatArray, IntArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..cpu import L1_BYTES, L2_BYTES, LINE_BYTES, PANEL_VECTORS, VECTOR_BYTES
from ..packing import load_transposed
from ..strided_blocks import make_reader, read_block
from ..vector import (
    broadcast_scalar,
    cast_to_pointer,
    get_address,
    get_item_size,
    get_lane_count,
    load,
    load_as,
    multiply_add,
    offset_pointer,
    prefetch,
    select_if_less,
    store,
    sum_lanes,
)

# Reader modes. A reader prefetches the next block: all of it in PREDICT, the first half in
# PREDICT_FIRST and the second half in GRADIENT, so that both passes overlap with memory reads.
PREDICT, PREDICT_FIRST, GRADIENT = range(3)
_LANES = VECTOR_BYTES // 8
_LANE_INDICES = np.arange(8.0)
_MIN_ROWWISE_COLUMNS = 2 * _LANES  # shorter rows are faster to vectorize across rows
_MAX_PREFETCHED_ROWS = PANEL_VECTORS * _LANES  # the hardware prefetches longer columns faster
_MAX_BLOCK_SIZE = 2**19  # a block is still in the last-level cache at its second read

type _Lines = tuple[Pointer, int, int, int]  # the first line, their stride, count and length
type _PrefetchPlan = tuple[int, int, int]  # an address, and its steps per row and per element


def get_block_row_count(column_count: int, is_row_major: bool) -> int:
    """Return the rows per block: sized for L1 if `is_row_major`, else a full or half panel."""
    max_row_count = PANEL_VECTORS * VECTOR_BYTES // 8
    if is_row_major:
        return min(max(L1_BYTES // (16 * column_count) // 16, 1) * 16, max_row_count)
    return max_row_count // 2 if 8 * max_row_count * column_count > L2_BYTES else max_row_count


def get_gradient_row_count(column_count: int, is_row_major: bool) -> int:
    """Return the rows per block of a pass that only multiplies, where long columns are fastest."""
    if is_row_major:
        return get_block_row_count(column_count, is_row_major)
    # With few columns, the per-row workspace is most of the traffic, and should stay in L1.
    return 128 * min(max(_MAX_BLOCK_SIZE // column_count // 128, 1), 2 * column_count, 32)


@inline_helper
def _get_line(source: Pointer, stride: int, index: int) -> Pointer:
    return cast_to_pointer(get_address(source) + index * stride, source)


@inline_helper
def _mask_lanes(active_count: int) -> Vector:
    """Return 1 in the first `active_count` lanes, and 0 in the others."""
    return select_if_less(load(_LANE_INDICES, 0), active_count, 1, 0)


@inline_helper
def _prefetch_rows(prefetch_plan: _PrefetchPlan, i: int, k: int) -> None:
    """Prefetch for 2 of the 4 rows from `i`, alternating with each vector."""
    prefetch_address, row_step, prefetch_step = prefetch_plan
    address = prefetch_address + (i + (k & _LANES > 0)) * row_step + k * prefetch_step
    prefetch(address)
    prefetch(address + 2 * row_step)


@inline_helper
def _add_dot_products(
    rows: _Lines, shift: Pointer, other: Pointer, out: Pointer, prefetch_plan: _PrefetchPlan
) -> None:
    """Add ``(rows - shift) @ other`` to `out`."""
    source, stride, row_count, column_count = rows
    head_size, last = (column_count - 1) % _LANES + 1, row_count - 1
    for i in range(0, row_count, 4):
        p, q = _get_line(source, stride, i), _get_line(source, stride, min(i + 1, last))
        r = _get_line(source, stride, min(i + 2, last))
        s = _get_line(source, stride, min(i + 3, last))
        a = b = c = d = broadcast_scalar(0, out)
        k, next_index, mask = 0, head_size, _mask_lanes(head_size)
        while k < column_count:
            _prefetch_rows(prefetch_plan, i, k)
            u, origin = load(other, k) * mask, load(shift, k)
            a = multiply_add(load_as(p, k, out) - origin, u, a)
            b = multiply_add(load_as(q, k, out) - origin, u, b)
            c = multiply_add(load_as(r, k, out) - origin, u, c)
            d = multiply_add(load_as(s, k, out) - origin, u, d)
            k, next_index, mask = next_index, next_index + _LANES, broadcast_scalar(1, out)
        out[i] += sum_lanes(a)
        if i + 1 < row_count:
            out[i + 1] += sum_lanes(b)
        if i + 2 < row_count:
            out[i + 2] += sum_lanes(c)
        if i + 3 < row_count:
            out[i + 3] += sum_lanes(d)


@inline_helper
def _combine_lines(
    lines: tuple[Pointer, ...],
    shifts: tuple[float | Vector, ...],
    factors: tuple[float, ...],
    k: int,
) -> Vector:
    """Return the vector at `k` of a linear combination of 4 shifted `lines`."""
    total = (load_as(lines[1], k, _LANE_INDICES) - shifts[1]) * factors[1]
    total = multiply_add(load_as(lines[0], k, _LANE_INDICES) - shifts[0], factors[0], total)
    total = multiply_add(load_as(lines[3], k, _LANE_INDICES) - shifts[3], factors[3], total)
    return multiply_add(load_as(lines[2], k, _LANE_INDICES) - shifts[2], factors[2], total)


@inline_helper
def _get_four_lines(source: Pointer, stride: int, i: int) -> tuple[Pointer, ...]:
    return (
        _get_line(source, stride, i),
        _get_line(source, stride, i + 1),
        _get_line(source, stride, i + 2),
        _get_line(source, stride, i + 3),
    )


@inline_helper
def _get_four_values(values: Pointer, i: int) -> tuple[float, ...]:
    return values[i], values[i + 1], values[i + 2], values[i + 3]


@inline_helper
def _add_linear_combination(
    rows: _Lines, shift: Pointer, factors: Pointer, out: Pointer, prefetch_plan: _PrefetchPlan
) -> None:
    """Add ``factors @ (rows - shift)`` to `out`."""
    source, stride, row_count, column_count = rows
    head_size = (column_count - 1) % _LANES + 1
    for i in range(0, row_count - 3, 4):
        lines, scalars = _get_four_lines(source, stride, i), _get_four_values(factors, i)
        k, next_index, mask = 0, head_size, _mask_lanes(head_size)
        while k < column_count:
            _prefetch_rows(prefetch_plan, i, k)
            origin = load(shift, k)
            u = _combine_lines(lines, (origin, origin, origin, origin), scalars, k)
            store(out, k, multiply_add(u, mask, load(out, k)))
            k, next_index, mask = next_index, next_index + _LANES, broadcast_scalar(1, out)
    for i in range(row_count - row_count % 4, row_count):
        p, a = _get_line(source, stride, i), factors[i]
        k, next_index, factor = 0, head_size, _mask_lanes(head_size) * a
        while k < column_count:
            prefetch(prefetch_plan[0] + i * prefetch_plan[1] + k * prefetch_plan[2])
            store(out, k, multiply_add(load_as(p, k, out) - load(shift, k), factor, load(out, k)))
            k, next_index, factor = next_index, next_index + _LANES, broadcast_scalar(a, out)


@inline_helper
def _prefetch_columns(address: int, stop: int, stride: int, column_count: int) -> int:
    """Prefetch each cache line from `address` to `stop` in each column; return the next address."""
    while address < stop:
        for j in range(column_count):
            prefetch(address + j * stride)
        address += LINE_BYTES
    return address


@inline_helper
def _add_products(
    lines: tuple[Pointer, ...],
    shifts: tuple[float, ...],
    other: Vector,
    k: int,
    a: Vector,
    b: Vector,
    c: Vector,
    d: Vector,
) -> tuple[Vector, ...]:
    """Add the products of `other` and the vectors at `k` of 4 shifted `lines` to their sums."""
    return (
        multiply_add(load_as(lines[0], k, _LANE_INDICES) - shifts[0], other, a),
        multiply_add(load_as(lines[1], k, _LANE_INDICES) - shifts[1], other, b),
        multiply_add(load_as(lines[2], k, _LANE_INDICES) - shifts[2], other, c),
        multiply_add(load_as(lines[3], k, _LANE_INDICES) - shifts[3], other, d),
    )


@inline_helper
def _multiply_columns(
    columns: _Lines,
    shift: Pointer,
    per_column: Pointer,
    per_row: Pointer,
    is_transposed: bool,
    prefetch_address: int,
    prefetch_step: int,
) -> None:
    """Do `_multiply_block` for contiguous columns, two vectors of rows at a time."""
    source, stride, column_count, row_count = columns
    head_size = (row_count - 1) % (2 * _LANES) + 1
    head = 0, head_size, _mask_lanes(head_size), _mask_lanes(head_size - _LANES)
    zero, one = broadcast_scalar(0, shift), broadcast_scalar(1, shift)
    for j in range(0, column_count - 3, 4):
        lines, shifts = _get_four_lines(source, stride, j), _get_four_values(shift, j)
        i, next_index, low, high = head
        cursor = first = prefetch_address + j * stride
        if is_transposed:
            a = b = c = d = e = f = g = h = zero
            while i < row_count:
                cursor = _prefetch_columns(cursor, first + next_index * prefetch_step, stride, 4)
                a, b, c, d = _add_products(lines, shifts, load(per_row, i) * low, i, a, b, c, d)
                i += _LANES
                e, f, g, h = _add_products(lines, shifts, load(per_row, i) * high, i, e, f, g, h)
                i, next_index, low, high = next_index, next_index + 2 * _LANES, one, one
            per_column[j] += sum_lanes(a + e)
            per_column[j + 1] += sum_lanes(b + f)
            per_column[j + 2] += sum_lanes(c + g)
            per_column[j + 3] += sum_lanes(d + h)
        else:
            factors = _get_four_values(per_column, j)
            while i < row_count:
                cursor = _prefetch_columns(cursor, first + next_index * prefetch_step, stride, 4)
                k = i + _LANES
                u = _combine_lines(lines, shifts, factors, i)
                v = _combine_lines(lines, shifts, factors, k)
                store(per_row, i, multiply_add(u, low, load(per_row, i)))
                store(per_row, k, multiply_add(v, high, load(per_row, k)))
                i, next_index, low, high = next_index, next_index + 2 * _LANES, one, one
    for j in range(column_count - column_count % 4, column_count):
        column, origin, factor = _get_line(source, stride, j), shift[j], per_column[j]
        i, next_index, low, high = head
        cursor = first = prefetch_address + j * stride
        a = b = zero
        while i < row_count:
            cursor = _prefetch_columns(cursor, first + next_index * prefetch_step, stride, 1)
            k = i + _LANES
            u = (load_as(column, i, shift) - origin) * low
            v = (load_as(column, k, shift) - origin) * high
            if is_transposed:
                a, b = multiply_add(u, load(per_row, i), a), multiply_add(v, load(per_row, k), b)
            else:
                store(per_row, i, multiply_add(u, factor, load(per_row, i)))
                store(per_row, k, multiply_add(v, factor, load(per_row, k)))
            i, next_index, low, high = next_index, next_index + 2 * _LANES, one, one
        if is_transposed:
            per_column[j] += sum_lanes(a + b)


def _multiply_block(
    source: Pointer,
    row_stride: int,
    column_stride: int,
    row_count: int,
    column_count: int,
    shift: Pointer,
    per_column: Pointer,
    per_row: Pointer,
    mode: int,
) -> None:
    """Add ``(source - shift) @ per_column`` to `per_row`; GRADIENT computes the transpose."""
    base, item_size, lane_count = get_address(source), get_item_size(source), get_lane_count(shift)
    prefetch_shift = int(mode != PREDICT)
    prefetch_address = base + row_stride * (row_count + row_count // 2 * (mode == GRADIENT))
    if row_stride == item_size and row_count >= 2 * lane_count:
        columns = source, column_stride, column_count, row_count
        step = item_size >> prefetch_shift if row_count <= _MAX_PREFETCHED_ROWS else 0
        _multiply_columns(
            columns, shift, per_column, per_row, mode == GRADIENT, prefetch_address, step
        )
        return
    if column_stride == item_size and column_count >= _MIN_ROWWISE_COLUMNS:
        rows = source, row_stride, row_count, column_count
        prefetch_plan = prefetch_address, row_stride >> prefetch_shift, item_size >> prefetch_shift
        if mode == GRADIENT:
            _add_linear_combination(rows, shift, per_row, per_column, prefetch_plan)
        else:
            _add_dot_products(rows, shift, per_column, per_row, prefetch_plan)
        return

    vector_stop = (
        row_count - row_count % lane_count if column_stride == item_size and column_count > 1 else 0
    )
    prefetch_step = (2 * lane_count * row_stride >> prefetch_shift) // column_count
    for pair in range(0, column_count if vector_stop else 0, 2):
        # An odd last column is paired with a processed one, which is weighted by 0.
        j = min(pair, column_count - 2)
        first, second, is_new_column = (
            broadcast_scalar(shift[j], shift),
            broadcast_scalar(shift[j + 1], shift),
            j == pair,
        )
        a, b = (
            broadcast_scalar(per_column[j] * is_new_column, shift),
            broadcast_scalar(per_column[j + 1], shift),
        )
        left = right = broadcast_scalar(0, shift)
        for i in range(0, vector_stop, lane_count):
            prefetch(prefetch_address)
            prefetch_address += prefetch_step
            u, v = load_transposed(
                cast_to_pointer(base + i * row_stride + j * item_size, source), row_stride, shift
            )
            values = load(per_row, i)
            if mode == GRADIENT:
                left = multiply_add(u - first, values, left)
                right = multiply_add(v - second, values, right)
            else:
                store(per_row, i, multiply_add(v - second, b, multiply_add(u - first, a, values)))
        if mode == GRADIENT:
            per_column[j] += sum_lanes(left) * is_new_column
            per_column[j + 1] += sum_lanes(right)
    for j in range(column_count if vector_stop < row_count else 0):
        origin, factor, result = shift[j], per_column[j], 0.0
        for i in range(vector_stop, row_count):
            value = cast_to_pointer(base + i * row_stride + j * column_stride, source)[0] - origin
            if mode == GRADIENT:
                result += value * per_row[i]
            else:
                per_row[i] += value * factor
        if mode == GRADIENT:
            per_column[j] += result


matvec_reader = make_reader(_multiply_block, *[types.CPointer(types.float64)] * 3, types.int64)


@inline_helper
def multiply_rows(
    blocks: IntArray,
    start: int,
    row_count: int,
    shift: Pointer,
    per_column: FloatArray,
    per_row: Pointer,
    mode: int,
) -> None:
    """Apply `_multiply_block` to the first ``per_column.size`` columns of `blocks`."""
    s = column = 0
    while column < per_column.size:
        arguments = (
            offset_pointer(shift, column),
            offset_pointer(per_column, column),
            offset_pointer(per_row, 0),
            mode,
        )
        column += read_block(blocks, s, start, row_count, arguments)
        s += 1


@kernel
def predict_rows(
    blocks: IntArray,
    start: int,
    stop: int,
    shift: FloatArray,
    coef: FloatArray,
    offset: float,
    block: FloatArray,
    out: FloatArray,
) -> bool:
    """Set ``out = (X[start:stop] - shift) @ coef + offset``; return False if not finite."""
    finite_check, lane_count = broadcast_scalar(0, block), get_lane_count(block)
    for row in range(start, stop, block.size):
        row_count = min(block.size, stop - row)
        for i in range(0, block.size, lane_count):
            store(block, i, broadcast_scalar(0, block))
        multiply_rows(blocks, row, row_count, shift, coef, block, PREDICT)
        for i in range(0, row_count, 2 * lane_count):
            finite_check += (load(block, i) + load(block, i + lane_count)) * 0
        values, target = offset_pointer(block, 0), offset_pointer(out, row - start)
        for i in range(row_count):
            target[i] = values[i] + offset
    return sum_lanes(finite_check) == 0
