"""Column sums that skip NaN, and the elementwise map of standardization."""

import numpy as np
from numba import types

from ..aliases import FloatArray, IntArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..packing import align_pointer, pack_rows, round_up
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
    select_if_less,
    store,
    sum_lanes,
)

# The rows of the sums. PEAK covers the rows of positive weight, and OVERALL_PEAK all rows.
WEIGHT, DEVIATIONS, SQUARES, PEAK, OVERALL_PEAK = range(5)
# For sparse entries, these rows follow. They include NaN.
STORED_WEIGHT, STORED_COUNT = 5, 6
# The rows of the parameters of `scale_rows`.
SHIFT, REMAINDER, TOLERANCE, DIVISOR, FACTOR, OFFSET = range(6)
# The fields of its `layout`. Strides count elements.
_OUT_ROW_STRIDE, _OUT_COLUMN_STRIDE, _HAS_INFINITY = range(3)
_MAX_FLOAT = float(np.finfo(np.float64).max)


@kernel
def add_observed_sums(
    blocks: IntArray,
    start: int,
    stop: int,
    is_weighted: bool,
    shift: FloatArray,
    factors: FloatArray,
    workspace: FloatArray,
    block_row_count: int,
    sums: FloatArray,
) -> None:
    """Update ``sums[j]``, of shape (5, lanes), with column j of ``(X - shift) * factors``.

    NaN is skipped. The peaks are maximum magnitudes, before `factors` is applied.
    """
    panel, stride, column_count = align_pointer(workspace), workspace.shape[1], sums.shape[0]
    lane_count, weights = get_lane_count(panel), offset_pointer(panel, column_count * stride)
    for row in range(start, stop, block_row_count):
        row_count = min(block_row_count, stop - row)
        padded_row_count = round_up(row_count, lane_count)
        pack_rows(blocks, row, row_count, padded_row_count, shift, panel, stride, block_row_count)
        if not is_weighted:
            for i in range(padded_row_count):
                weights[i] = i < row_count
        for j in range(column_count):
            out, factor = offset_pointer(sums, 5 * lane_count * j), factors[j]
            total, deviations = load(out, 0), load(out, DEVIATIONS * lane_count)
            squares, peak = load(out, SQUARES * lane_count), load(out, PEAK * lane_count)
            overall_peak = load(out, OVERALL_PEAK * lane_count)
            for i in range(0, padded_row_count, lane_count):
                value = load(panel, j * stride + i)
                overall_peak = select_if_less(overall_peak, abs(value), abs(value), overall_peak)
                weight = select_if_less(-1.0, abs(value), load(weights, i), 0.0)  # 0 for NaN
                value = select_if_less(0.0, weight, value, 0.0)
                peak = select_if_less(peak, abs(value), abs(value), peak)
                value *= factor
                total += weight
                deviations = multiply_add(weight, value, deviations)
                squares = multiply_add(weight * value, value, squares)
            store(out, 0, total)
            store(out, DEVIATIONS * lane_count, deviations)
            store(out, SQUARES * lane_count, squares)
            store(out, PEAK * lane_count, peak)
            store(out, OVERALL_PEAK * lane_count, overall_peak)


@kernel
def add_observed_entries(
    entries: tuple[IntArray, IntArray, FloatArray],
    weights: FloatArray,
    shift: FloatArray,
    factors: FloatArray,
    sums: FloatArray,
) -> None:
    """Like `add_observed_sums`, for canonical CSR `entries` and `sums` of shape (d, 7)."""
    indptr, indices, data = entries
    for i in range(len(indptr) - 1):
        weight = weights[i] if len(weights) else 1.0
        if weight > 0:
            for position in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
                j = indices[position]
                sums[j, STORED_WEIGHT] += weight
                sums[j, STORED_COUNT] += 1
                value = data[position] - shift[j]
                if not np.isnan(value):
                    sums[j, PEAK] = max(sums[j, PEAK], abs(value))
                    value *= factors[j]
                    sums[j, WEIGHT] += weight
                    sums[j, DEVIATIONS] += weight * value
                    sums[j, SQUARES] += weight * value * value


@inline_helper
def _scale_vector(value: Vector, parameters: tuple[Vector | float, ...]) -> Vector:
    shift, remainder, tolerance, divisor, factor, offset = parameters
    deviation = value - shift - remainder
    deviation = select_if_less(abs(deviation), tolerance, 0.0, deviation)
    return deviation / divisor * factor + offset  # not fused, to match the scalar loop


@inline_helper
def _get_parameters(table: Pointer, j: int, stride: int) -> tuple[float, ...]:
    return (
        table[j],
        table[j + stride],
        table[j + 2 * stride],
        table[j + 3 * stride],
        table[j + 4 * stride],
        table[j + 5 * stride],
    )


@inline_helper
def _load_parameters(table: Pointer, j: int, stride: int) -> tuple[Vector, ...]:
    return (
        load(table, j),
        load(table, j + stride),
        load(table, j + 2 * stride),
        load(table, j + 3 * stride),
        load(table, j + 4 * stride),
        load(table, j + 5 * stride),
    )


def _scale_block(
    source: Pointer,
    row_stride: int,
    column_stride: int,
    row_count: int,
    column_count: int,
    table: Pointer,
    out: Pointer,
    layout: Pointer,
    stride: int,
) -> None:
    """Do `scale_rows` for one block, with vectors along the axis that is contiguous in both."""
    base, item_size, lane_count = get_address(source), get_item_size(source), get_lane_count(table)
    out_row_stride, out_column_stride = layout[_OUT_ROW_STRIDE], layout[_OUT_COLUMN_STRIDE]
    infinities, row_stop, column_stop = broadcast_scalar(0, table), 0, 0
    if row_stride == item_size and out_row_stride == 1:
        row_stop = row_count - row_count % lane_count
        for j in range(column_count):
            column = cast_to_pointer(base + j * column_stride, source)
            scalars = _get_parameters(table, j, stride)
            for i in range(0, row_stop, lane_count):
                values = load_as(column, i, table)
                infinities = select_if_less(_MAX_FLOAT, abs(values), 1.0, infinities)
                store(out, j * out_column_stride + i, _scale_vector(values, scalars))
    elif column_stride == item_size and out_column_stride == 1:
        column_stop = column_count - column_count % lane_count
    for i in range(row_stop, row_count):
        row = cast_to_pointer(base + i * row_stride, source)
        for j in range(0, column_stop, lane_count):
            values = load_as(row, j, table)
            infinities = select_if_less(_MAX_FLOAT, abs(values), 1.0, infinities)
            vectors = _load_parameters(table, j, stride)
            store(out, i * out_row_stride + j, _scale_vector(values, vectors))
        for j in range(column_stop, column_count):
            value = np.float64(cast_to_pointer(get_address(row) + j * column_stride, source)[0])
            if abs(value) > _MAX_FLOAT:
                layout[_HAS_INFINITY] = 1
            shift, remainder, tolerance, divisor, factor, offset = _get_parameters(table, j, stride)
            deviation = value - shift - remainder
            deviation = 0.0 if abs(deviation) < tolerance else deviation
            out[i * out_row_stride + j * out_column_stride] = deviation / divisor * factor + offset
    if sum_lanes(infinities):
        layout[_HAS_INFINITY] = 1


SCALERS = {
    np.dtype(float_type.name): make_reader(
        _scale_block, *map(types.CPointer, (types.float64, float_type, types.int64)), types.int64
    )
    for float_type in (types.float32, types.float64)
}


@kernel
def scale_rows(
    blocks: IntArray,
    start: int,
    stop: int,
    parameters: FloatArray,
    out_address: int,
    item_size: int,
    layout: IntArray,
) -> bool:
    """Write ``(X - shift - remainder) / divisor * factor + offset`` to the rows of the output.

    A deviation under the tolerance counts as zero. `layout` holds the output's two strides and a
    zero. Returns False if X contains infinity.
    """
    column = 0
    for block_index in range(blocks.shape[0]):
        index = start * layout[_OUT_ROW_STRIDE] + column * layout[_OUT_COLUMN_STRIDE]
        arguments = (
            offset_pointer(parameters, column),
            cast_to_pointer(out_address + index * item_size, parameters),
            offset_pointer(layout, 0),
            parameters.shape[1],
        )
        column += read_block(blocks, block_index, start, stop - start, arguments)
    return not layout[_HAS_INFINITY]
