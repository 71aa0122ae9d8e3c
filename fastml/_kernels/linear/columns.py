"""Per-column sums, without the products of all column pairs."""

from numba import types

from ..aliases import FloatArray, IntArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..packing import align_pointer, get_code_pointer, pack_rows, round_up, shift_classes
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
    store,
    sum_lanes,
)
from .products import sum_classes

_ROW_GROUP_SIZE = 8  # rows read in parallel


@kernel
def add_column_sums(
    blocks: IntArray,
    start: int,
    stop: int,
    codes: int,
    origins: FloatArray,
    workspace: FloatArray,
    block_row_count: int,
    sums: FloatArray,
    class_sums: FloatArray,
) -> None:
    """Add 4 lanewise sums of the shifted column j to ``sums[j]``.

    They sum its values, absolute values, squares, and products with the last column. `codes` and
    `origins` are as in `add_products`, and `class_sums` has the layout of its class totals.
    """
    panel, stride, column_count = align_pointer(workspace), workspace.shape[1], sums.shape[0]
    lane_count, last_column = (
        get_lane_count(panel),
        offset_pointer(panel, (column_count - 1) * stride),
    )
    for row in range(start, stop, block_row_count):
        row_count = min(block_row_count, stop - row)
        padded_row_count = round_up(row_count, lane_count)
        pack_rows(blocks, row, row_count, padded_row_count, origins, panel, stride, block_row_count)
        if codes:
            shift_classes(panel, stride, row_count, get_code_pointer(codes, row), origins)
            sum_classes(
                panel,
                stride,
                row_count,
                column_count,
                False,
                get_code_pointer(codes, row),
                class_sums,
            )
        for j in range(column_count):
            out = offset_pointer(sums, 4 * lane_count * j)
            plain_sum, absolute_sum = load(out, 0), load(out, lane_count)
            sum_of_squares, products = load(out, 2 * lane_count), load(out, 3 * lane_count)
            for i in range(0, padded_row_count, lane_count):
                value = load(panel, j * stride + i)
                plain_sum += value
                absolute_sum += abs(value)
                sum_of_squares = multiply_add(value, value, sum_of_squares)
                products = multiply_add(value, load(last_column, i), products)
            store(out, 0, plain_sum)
            store(out, lane_count, absolute_sum)
            store(out, 2 * lane_count, sum_of_squares)
            store(out, 3 * lane_count, products)


@inline_helper
def _add_value(sums: tuple[Vector, ...], value: Vector, target: Vector) -> tuple[Vector, ...]:
    plain_sum, absolute_sum, sum_of_squares, products = sums
    sum_of_squares, products = (
        multiply_add(value, value, sum_of_squares),
        multiply_add(value, target, products),
    )
    return plain_sum + value, absolute_sum + abs(value), sum_of_squares, products


def _sum_in_place(
    source: Pointer,
    row_stride: int,
    column_stride: int,
    row_count: int,
    column_count: int,
    shift: Pointer,
    target: Pointer,
    out: Pointer,
    stride: int,
) -> None:
    """Add the four sums of `add_column_sums` to the rows of `out`, `stride` apart."""
    base, item_size, lane_count, zero = (
        get_address(source),
        get_item_size(source),
        get_lane_count(out),
        broadcast_scalar(0, out),
    )
    column_stop = column_count - column_count % lane_count if column_stride == item_size else 0
    for first in range(0, row_count, _ROW_GROUP_SIZE):
        for j in range(0, column_stop, lane_count):
            sums, origin = (zero, zero, zero, zero), load(shift, j)
            for i in range(first, min(first + _ROW_GROUP_SIZE, row_count)):
                row = cast_to_pointer(base + i * row_stride, source)
                prefetch(get_address(offset_pointer(row, j + 64)))
                sums = _add_value(
                    sums, load_as(row, j, out) - origin, broadcast_scalar(target[i], out)
                )
            for k in range(4):
                store(out, k * stride + j, load(out, k * stride + j) + sums[k])
    row_stop = row_count - row_count % lane_count if row_stride == item_size else 0
    for j in range(column_stop, column_count):
        sums, column = (zero, zero, zero, zero), cast_to_pointer(base + j * column_stride, source)
        for i in range(0, row_stop, lane_count):
            sums = _add_value(sums, load_as(column, i, out) - shift[j], load(target, i))
        a, b, c, d = sum_lanes(sums[0]), sum_lanes(sums[1]), sum_lanes(sums[2]), sum_lanes(sums[3])
        for i in range(row_stop, row_count):
            value = cast_to_pointer(get_address(column) + i * row_stride, source)[0] - shift[j]
            a, b, c, d = a + value, b + abs(value), c + value * value, d + value * target[i]
        out[j] += a
        out[stride + j] += b
        out[2 * stride + j] += c
        out[3 * stride + j] += d


column_sum_reader = make_reader(_sum_in_place, *[types.CPointer(types.float64)] * 3, types.int64)


@kernel
def add_wide_sums(
    blocks: IntArray, start: int, stop: int, shift: FloatArray, target: FloatArray, out: FloatArray
) -> None:
    """Compute `add_column_sums` without packing, for `column_sum_reader` blocks of few rows.

    `target` is the shifted last column, and `out` has one row for each of the 4 sums.
    """
    column = 0
    for s in range(blocks.shape[0]):
        arguments = (
            offset_pointer(shift, column),
            offset_pointer(target, start),
            offset_pointer(out, column),
            shift.size,
        )
        column += read_block(blocks, s, start, stop - start, arguments)
