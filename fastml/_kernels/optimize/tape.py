"""An interpreter for straight-line formulas, a block of rows at a time.

It is compiled once for all models. An instruction is a row ``(operation, target, a, b)`` that names
columns of a panel. The first columns are the outputs, whose Gram matrix is accumulated.
"""

import math

import numpy as np

from ..aliases import FloatArray, IntArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..cpu import LINE_BYTES, TILE_SIDE
from ..elementary import LARGEST_ANGLE, copy_sign, cos, exp, log, sin, sqrt, tanh
from ..interleaved import get_interleaved_lane_count, load_interleaved, make_interleaved_zeros
from ..lifetime import keep_alive
from ..packing import align_pointer, round_up
from ..tile import make_dot_tile
from ..vector import (
    broadcast_scalar,
    cast_to_pointer,
    get_lane_count,
    load,
    multiply_add,
    offset_pointer,
    prefetch,
    select_if_less,
    store,
    sum_lanes,
)

PARAMETER, CONSTANT, COLUMN = range(3)  # `a` is the index of the value to load
COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE = range(3, 8)
MASK = 8  # a product that is zero if either factor is, even with infinity or NaN
LESS, SQRT, EXP, EXPM1, LOG, LOG1P, TANH, ARCTAN, SIN, COS, ERF, ERFC = range(9, 21)

# Large enough to amortize the dispatch, small enough for the panel to fit L1.
BLOCK_ROW_COUNT = 128
_SMALLEST_SUBNORMAL = 5e-324
_TILE_DEPTH = 2
_multiply_tile = make_dot_tile(_TILE_DEPTH)


@inline_helper
def _expm1(x: Vector) -> Vector:
    half = tanh(0.5 * x)
    return select_if_less(abs(x), 0.7, 2 * half / (1 - half), exp(x) - 1)


@inline_helper
def _log1p(x: Vector) -> Vector:
    rounded = 1 + x
    correction = (x - (rounded - 1)) / rounded
    return log(rounded) + select_if_less(abs(correction), 1, correction, 0)


@inline_helper
def _arctan(x: Vector) -> Vector:
    """Return arctan(x) from its series around the nearest in angle of 0, 1 and infinity."""
    magnitude, low, high = abs(x), math.sqrt(2) - 1, math.sqrt(2) + 1
    numerator = select_if_less(
        magnitude, low, magnitude, select_if_less(high, magnitude, -1, magnitude - 1)
    )
    reduced = numerator / select_if_less(
        magnitude, low, 1, select_if_less(high, magnitude, magnitude, magnitude + 1)
    )
    series, squared = broadcast_scalar(0, x), -(reduced * reduced)
    for k in range(19, -1, -1):
        series = multiply_add(series, squared, 1 / (2 * k + 1))
    center = select_if_less(
        magnitude, low, 0, select_if_less(high, magnitude, math.pi / 2, math.pi / 4)
    )
    return copy_sign(multiply_add(series, reduced, center), x)


@inline_helper
def _needs_scalar_fallback(operation: int, a: Pointer, padded_row_count: int) -> bool:
    if operation > COS:
        return True
    out_of_range_count = make_interleaved_zeros(a)
    for i in range(0, padded_row_count, get_interleaved_lane_count(a)):
        out_of_range_count += select_if_less(abs(load_interleaved(a, i)), LARGEST_ANGLE, 0, 1)
    return sum_lanes(out_of_range_count) > 0


@inline_helper
def _evaluate_scalar(operation: int, x: float) -> float:
    if operation == SIN:
        return math.sin(x)
    if operation == COS:
        return math.cos(x)
    return math.erf(x) if operation == ERF else math.erfc(x)


@inline_helper
def _apply_operation(
    operation: int, a: Pointer, b: Pointer, out: Pointer, padded_row_count: int
) -> None:
    lane_count = get_interleaved_lane_count(out)
    if operation == COPY:
        for i in range(0, padded_row_count, lane_count):
            store(out, i, load_interleaved(a, i))
    elif operation == ADD:
        for i in range(0, padded_row_count, lane_count):
            store(out, i, load_interleaved(a, i) + load_interleaved(b, i))
    elif operation == SUBTRACT:
        for i in range(0, padded_row_count, lane_count):
            store(out, i, load_interleaved(a, i) - load_interleaved(b, i))
    elif operation == MULTIPLY:
        for i in range(0, padded_row_count, lane_count):
            store(out, i, load_interleaved(a, i) * load_interleaved(b, i))
    elif operation == DIVIDE:
        for i in range(0, padded_row_count, lane_count):
            store(out, i, load_interleaved(a, i) / load_interleaved(b, i))
    elif operation == MASK:
        for i in range(0, padded_row_count, lane_count):
            u, v = load_interleaved(a, i), load_interleaved(b, i)
            store(
                out,
                i,
                select_if_less(
                    abs(u),
                    _SMALLEST_SUBNORMAL,
                    0,
                    select_if_less(abs(v), _SMALLEST_SUBNORMAL, 0, u * v),
                ),
            )
    elif operation == LESS:
        for i in range(0, padded_row_count, lane_count):
            store(out, i, select_if_less(load_interleaved(a, i), load_interleaved(b, i), 1, 0))
    elif operation == SQRT:
        for i in range(0, padded_row_count, lane_count):
            store(out, i, sqrt(load_interleaved(a, i)))
    elif operation == EXP:
        for i in range(0, padded_row_count, lane_count):
            store(out, i, exp(load_interleaved(a, i)))
    elif operation == LOG:
        for i in range(0, padded_row_count, lane_count):
            store(out, i, log(load_interleaved(a, i)))
    elif operation == TANH:
        for i in range(0, padded_row_count, lane_count):
            store(out, i, tanh(load_interleaved(a, i)))
    elif operation == EXPM1:
        for i in range(0, padded_row_count, get_lane_count(out)):
            store(out, i, _expm1(load(a, i)))
    elif operation == LOG1P:
        for i in range(0, padded_row_count, get_lane_count(out)):
            store(out, i, _log1p(load(a, i)))
    elif operation == ARCTAN:
        for i in range(0, padded_row_count, get_lane_count(out)):
            store(out, i, _arctan(load(a, i)))
    elif _needs_scalar_fallback(operation, a, padded_row_count):
        for i in range(padded_row_count):
            out[i] = _evaluate_scalar(operation, a[i])
    elif operation == SIN:
        for i in range(0, padded_row_count, lane_count):
            store(out, i, sin(load_interleaved(a, i)))
    else:
        for i in range(0, padded_row_count, lane_count):
            store(out, i, cos(load_interleaved(a, i)))


@inline_helper
def _load_column(address: int, row_count: int, out: Pointer, padded_row_count: int) -> None:
    """Copy `row_count` values to `out`, and repeat the last up to `padded_row_count`."""
    source, vector_stop = cast_to_pointer(address, out), row_count - row_count % get_lane_count(out)
    for i in range(0, vector_stop, get_lane_count(out)):
        prefetch(address + 8 * (i + 2 * BLOCK_ROW_COUNT))
        store(out, i, load(source, i))
    for i in range(vector_stop, padded_row_count):
        out[i] = source[min(i, row_count - 1)]


@kernel
def run_tape(
    code: IntArray,
    invariant_count: int,
    constants: FloatArray,
    addresses: IntArray,
    params: FloatArray,
    start: int,
    stop: int,
    store_outputs: bool,
    out: FloatArray,
) -> None:
    """Set `out` to the Gram matrix of the outputs for rows `start` to `stop`.

    If `store_outputs`, `out` receives the outputs instead. The first `invariant_count` instructions
    do not depend on the row, so they run only for the first block.
    """
    column_count = out.shape[0]
    padded_column_count = round_up(column_count, TILE_SIDE)
    panel_size = (padded_column_count + len(code)) * BLOCK_ROW_COUNT
    workspace = np.empty(LINE_BYTES + panel_size + padded_column_count * padded_column_count)
    panel = align_pointer(workspace)
    sums = offset_pointer(panel, panel_size)
    for i in range(padded_column_count * padded_column_count):
        sums[i] = 0.0
    for i in range(column_count * BLOCK_ROW_COUNT, padded_column_count * BLOCK_ROW_COUNT):
        panel[i] = 0.0

    for row in range(start, stop, BLOCK_ROW_COUNT):
        row_count = min(BLOCK_ROW_COUNT, stop - row)
        padded_row_count = round_up(row_count, get_interleaved_lane_count(panel))
        for k in range(0 if row == start else invariant_count, len(code)):
            operation, target, a = (
                code[k, 0],
                offset_pointer(panel, code[k, 1] * BLOCK_ROW_COUNT),
                code[k, 2],
            )
            if operation == COLUMN:
                _load_column(addresses[a] + 8 * row, row_count, target, padded_row_count)
            elif operation < COLUMN:
                value = broadcast_scalar(
                    params[a] if operation == PARAMETER else constants[a], panel
                )
                for i in range(0, padded_row_count, get_lane_count(panel)):
                    store(target, i, value)
            else:
                right = offset_pointer(panel, code[k, 3] * BLOCK_ROW_COUNT)
                _apply_operation(
                    operation,
                    offset_pointer(panel, a * BLOCK_ROW_COUNT),
                    right,
                    target,
                    padded_row_count,
                )
        for j in range(column_count):
            for i in range(row_count if store_outputs else 0):
                out[j, row - start + i] = panel[j * BLOCK_ROW_COUNT + i]
            for i in range(row_count, padded_row_count):
                panel[j * BLOCK_ROW_COUNT + i] = 0.0
        for first in range(0, 0 if store_outputs else column_count, TILE_SIDE):
            band, step_count = (
                offset_pointer(panel, first * BLOCK_ROW_COUNT),
                padded_row_count // get_lane_count(panel),
            )
            for j in range(first, column_count, _TILE_DEPTH):
                tile_sums = offset_pointer(sums, first * padded_column_count + j * TILE_SIDE)
                _multiply_tile(
                    band,
                    offset_pointer(panel, j * BLOCK_ROW_COUNT),
                    BLOCK_ROW_COUNT,
                    step_count,
                    tile_sums,
                    addresses[0],
                    1,
                )

    for j in range(0 if store_outputs else column_count):
        for i in range(j + 1):
            band_offset = i % TILE_SIDE
            out[i, j] = out[j, i] = sums[
                (i - band_offset) * padded_column_count + j * TILE_SIDE + band_offset
            ]
    keep_alive(workspace)
