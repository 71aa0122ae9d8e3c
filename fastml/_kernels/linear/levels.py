"""Passes over categorical columns, which stay integer codes, and the numeric columns beside them.

Each categorical column has a *slot* for each of its indicator columns, and a last one for rows
without a level. Slots are numbered consecutively over the columns. A *code table* has a row of
fields for each categorical column; it stores raw addresses, whose arrays the caller keeps alive.
"""

import numpy as np

from ..aliases import FloatArray, IntArray, Pointer
from ..compile import inline_helper, kernel
from ..optimize.gradients import compute_loss_and_derivative
from ..packing import (
    align_pointer,
    get_code_pointer,
    load_transposed,
    pack_rows,
    round_up,
    shift_classes,
)
from ..vector import (
    broadcast_scalar,
    cast_to_pointer,
    get_lane_count,
    load,
    multiply_add,
    offset_pointer,
    store,
    sum_lanes,
)
from .residuals import (
    add_compensated,
    add_dot,
    compute_intercept,
    predict_compensated,
    store_residuals,
)

# The lookup maps each code to a slot of its column; its entry CODE_COUNT serves all other codes.
# The sums of slot s start at ``ROW_BASE + s * ROW_SIZE``.
CODES, ITEM_SIZE, LOOKUP, CODE_COUNT, FIRST_SLOT, ROW_BASE, ROW_SIZE = range(7)
BLOCK_ROWS = 128
_MIN_FLUSH_PERIOD = 512
_UINT8, _UINT16, _UINT32, _INT64 = (np.zeros(1, dtype) for dtype in ("u1", "u2", "u4", "i8"))


def allocate_indices(table: np.ndarray) -> np.ndarray:
    """Allocate the `indices` workspace of a kernel that reads the columns of the code `table`."""
    return np.empty(2 * len(table) * BLOCK_ROWS, np.int64)


@inline_helper
def _decode_column(codes: Pointer, row_count: int, fields: Pointer, slots: Pointer) -> None:
    lookup, first_slot = cast_to_pointer(fields[LOOKUP], _UINT32), fields[FIRST_SLOT]
    code_count = np.uint64(fields[CODE_COUNT])
    for i in range(row_count):  # a negative code is read as a large one
        slots[i] = first_slot + lookup[np.int64(min(np.uint64(codes[i]), code_count))]


@inline_helper
def _decode_rows(table: IntArray, start: int, row_count: int, slots: Pointer) -> None:
    """Set ``slots[c * BLOCK_ROWS + i]`` to the slot of row ``start + i`` in column c."""
    for c in range(len(table)):
        fields, out = (
            offset_pointer(table, c * table.shape[1]),
            offset_pointer(slots, c * BLOCK_ROWS),
        )
        item_size = fields[ITEM_SIZE]
        address = fields[CODES] + start * item_size
        if item_size == 1:
            _decode_column(cast_to_pointer(address, _UINT8), row_count, fields, out)
        elif item_size == 2:
            _decode_column(cast_to_pointer(address, _UINT16), row_count, fields, out)
        elif item_size == 4:
            _decode_column(cast_to_pointer(address, _UINT32), row_count, fields, out)
        else:
            _decode_column(cast_to_pointer(address, _INT64), row_count, fields, out)


@inline_helper
def _add_slot_vectors(
    panel: Pointer, stride: int, width: int, row_count: int, offsets: Pointer, k: int, sums: Pointer
) -> None:
    """Add each row of `panel` to `sums` at its k `offsets`, two rows at a time."""
    for i in range(0, row_count, 2):
        next_row = min(i + 1, row_count - 1)  # past the end, `lower` is zero
        for j in range(0, width, get_lane_count(panel)):
            upper, lower = load_transposed(offset_pointer(panel, j * stride + i), 8 * stride, panel)
            for c in range(k):
                a, b = offsets[c * BLOCK_ROWS + i] + j, offsets[c * BLOCK_ROWS + next_row] + j
                store(sums, a, load(sums, a) + upper)
                store(sums, b, load(sums, b) + lower)


@inline_helper
def _add_pair_weights(
    weights: Pointer, row_count: int, slots: Pointer, offsets: Pointer, k: int, sums: Pointer
) -> None:
    """Add each row's weight to the cell of each pair of its slots.

    Sorted rows update the same cell repeatedly. Each loop therefore updates several cells of a row,
    whose latencies overlap, and reads all their addresses before its first store.
    """
    step = BLOCK_ROWS
    for c in range(1, k - 1, 2):
        rows, own = offset_pointer(offsets, c * step), offset_pointer(slots, c * step)
        for i in range(row_count):
            upper, lower = offset_pointer(sums, rows[i]), offset_pointer(sums, rows[step + i])
            a, b, weight = slots[i], own[i], weights[i]
            upper[a] += weight
            lower[a] += weight
            lower[b] += weight
        for other in range(1, c, 2):
            others = offset_pointer(slots, other * step)
            for i in range(row_count):
                upper, lower = offset_pointer(sums, rows[i]), offset_pointer(sums, rows[step + i])
                a, b, weight = others[i], others[step + i], weights[i]
                upper[a] += weight
                upper[b] += weight
                lower[a] += weight
                lower[b] += weight
    if k % 2 == 0:
        for i in range(row_count):
            cells, weight = offset_pointer(sums, offsets[(k - 1) * step + i]), weights[i]
            for other in range(k - 1):
                cells[slots[other * step + i]] += weight


@kernel
def add_level_sums(
    blocks: IntArray,
    start: int,
    stop: int,
    weighted: bool,
    codes: int,
    origins: FloatArray,
    column_count: int,
    table: IntArray,
    count_pairs: bool,
    workspace: FloatArray,
    indices: IntArray,
    totals: FloatArray,
) -> None:
    """Set `totals` to a row of weighted sums for each slot.

    A row has the sum of each of `column_count` shifted numeric columns and of the weights, padded
    to whole vectors. With `count_pairs`, the weight shared with each slot of the earlier
    categorical columns follows. The first six arguments are as in `products.add_products`.
    """
    panel, stride, k = align_pointer(workspace), workspace.shape[1], len(table)
    lane_count = get_lane_count(panel)
    width = round_up(column_count + 1, lane_count)
    weights = offset_pointer(panel, column_count * stride)
    for i in range(column_count * stride, width * stride):
        panel[i] = 0
    slots, offsets = offset_pointer(indices, 0), offset_pointer(indices, k * BLOCK_ROWS)
    # Summing in two stages keeps the rounding error from growing with the row count.
    period = round_up(max(_MIN_FLUSH_PERIOD, totals.size // k), BLOCK_ROWS)
    partial_sums = np.zeros(totals.size if stop - start > period else 0)
    sums = offset_pointer(partial_sums, 0) if partial_sums.size else offset_pointer(totals, 0)
    for cell in range(totals.size):
        totals[cell] = 0
    for row in range(start, stop, BLOCK_ROWS):
        row_count = min(BLOCK_ROWS, stop - row)
        padded_row_count = round_up(row_count, lane_count)
        pack_rows(blocks, row, row_count, padded_row_count, origins, panel, stride, BLOCK_ROWS)
        if codes:
            shift_classes(panel, stride, row_count, get_code_pointer(codes, row), origins)
        if weighted:
            for j in range(0, column_count * stride, stride):
                for i in range(0, padded_row_count, lane_count):
                    store(panel, j + i, load(panel, j + i) * load(weights, i))
        else:
            for i in range(padded_row_count):
                weights[i] = i < row_count
        _decode_rows(table, row, row_count, slots)
        for c in range(k):
            base, size = table[c, ROW_BASE], table[c, ROW_SIZE]
            for i in range(c * BLOCK_ROWS, c * BLOCK_ROWS + row_count):
                offsets[i] = base + slots[i] * size
        _add_slot_vectors(panel, stride, width, row_count, offsets, k, sums)
        if count_pairs:
            _add_pair_weights(weights, row_count, slots, offsets, k, offset_pointer(sums, width))
        if (row + BLOCK_ROWS - start) % period == 0 or row + row_count == stop:
            for cell in range(partial_sums.size):
                totals[cell] += partial_sums[cell]
                partial_sums[cell] = 0


@inline_helper
def _add_symmetric(products: FloatArray, i: int, j: int, value: float) -> None:
    if min(i, j) >= 0:
        products[i, j] += value
        products[j, i] += value


@kernel
def unpack_level_sums(
    totals: FloatArray,
    table: IntArray,
    slot_bounds: IntArray,
    numeric_columns: IntArray,
    slot_columns: IntArray,
    center: bool,
    origin: FloatArray,
    sums: FloatArray,
    products: FloatArray,
) -> None:
    """Fill the entries of the indicators in the zeroed `origin`, class `sums` and `products`.

    `slot_columns` maps slots to columns, or to -1. Slots after those are the classes. If `center`,
    a level with most of the weight gets the origin 1. Its shifted indicator is the negated sum of
    the other slots, so nothing cancels.
    """
    m, slot_count = numeric_columns.size, slot_columns.size
    width = round_up(m + 1, get_lane_count(totals))
    # A slot is added to one column, and subtracted from another.
    added, subtracted = slot_columns.copy(), np.full(slot_count, -1)
    for c in range(len(table)):
        first, last = slot_bounds[c], slot_bounds[c + 1]
        base, size = table[c, ROW_BASE], table[c, ROW_SIZE]
        if first < slot_count and center:
            total_weight = 0.0
            for s in range(first, last):
                total_weight += totals[base + s * size + m]
            for s in range(first, last - 1):
                if totals[base + s * size + m] > 0.75 * total_weight:
                    for other in range(first, last):
                        subtracted[other] = added[s]
                    origin[added[s]], added[s], subtracted[s] = 1.0, -1, -1
        for s in range(first, last):
            cells = offset_pointer(totals, base + s * size)
            if s >= slot_count:
                for t in range(slot_count if s < last - 1 else 0):
                    if added[t] >= 0:
                        sums[s - first, added[t]] += cells[width + t]
                    if subtracted[t] >= 0:
                        sums[s - first, subtracted[t]] -= cells[width + t]
                continue
            for sign in range(-1, 2, 2):
                column = added[s] if sign > 0 else subtracted[s]
                if column < 0:
                    continue
                products[column, column] += cells[m]
                if slot_bounds[-1] == slot_count:
                    sums[0, column] += sign * cells[m]
                for j in range(m):
                    _add_symmetric(products, column, numeric_columns[j], sign * cells[j])
                for t in range(first):
                    value = sign * cells[width + t]
                    if value != 0:
                        _add_symmetric(products, column, added[t], value)
                        _add_symmetric(products, column, subtracted[t], -value)
            _add_symmetric(products, added[s], subtracted[s], -cells[m])


@kernel
def add_level_products(
    table: IntArray, start: int, matrix: FloatArray, indices: IntArray, out: FloatArray
) -> None:
    """Add to `out` the rows of `matrix` at the slots of the rows from `start`."""
    k, width = len(table), matrix.shape[1]
    slots, values = offset_pointer(indices, 0), offset_pointer(matrix, 0)
    vector_stop = width - width % get_lane_count(matrix)
    for first in range(0, len(out), BLOCK_ROWS):
        row_count, rows = min(BLOCK_ROWS, len(out) - first), offset_pointer(out, first * width)
        _decode_rows(table, start + first, row_count, slots)
        for i in range(row_count if vector_stop else 0):
            target = offset_pointer(rows, i * width)
            for c in range(k):
                source = offset_pointer(values, slots[c * BLOCK_ROWS + i] * width)
                for j in range(0, vector_stop, get_lane_count(matrix)):
                    store(target, j, load(target, j) + load(source, j))
        for j in range(vector_stop, width):
            column = offset_pointer(values, j)
            for c in range(0, k - 1, 2):
                for i in range(row_count):
                    a, b = slots[c * BLOCK_ROWS + i], slots[(c + 1) * BLOCK_ROWS + i]
                    rows[i * width + j] += column[a * width] + column[b * width]
            for i in range(row_count * (k % 2)):
                rows[i * width + j] += column[slots[(k - 1) * BLOCK_ROWS + i] * width]


@kernel
def add_gradient(
    blocks: IntArray,
    start: int,
    stop: int,
    weighted: bool,
    table: IntArray,
    origin: FloatArray,
    coef: FloatArray,
    intercept: float,
    loss: int,
    epsilon: float,
    workspace: FloatArray,
    indices: IntArray,
    out: FloatArray,
) -> None:
    """Set `out` to the gradient in `coef`, the gradient in `intercept`, and the loss.

    `blocks` holds the numeric features, the target and any weights. `coef` covers those features,
    then the slots. `workspace` has columns for the features, the target and the weights.
    """
    panel, stride, k = align_pointer(workspace), workspace.shape[1], len(table)
    m, lane_count = workspace.shape[0] - 3, get_lane_count(panel)
    errors, weights = offset_pointer(panel, m * stride), offset_pointer(panel, (m + 1) * stride)
    slots, zero = offset_pointer(indices, 0), broadcast_scalar(0, panel)
    slot_coef, slot_gradient = offset_pointer(coef, m), offset_pointer(out, m)
    for cell in range(out.size):
        out[cell] = 0
    for row in range(start, stop, BLOCK_ROWS):
        row_count = min(BLOCK_ROWS, stop - row)
        padded_row_count = round_up(row_count, lane_count)
        pack_rows(blocks, row, row_count, padded_row_count, origin, panel, stride, BLOCK_ROWS)
        for i in range(0 if weighted else padded_row_count):
            weights[i] = i < row_count
        _decode_rows(table, row, row_count, slots)
        for c in range(k):
            for i in range(row_count):
                errors[i] -= slot_coef[slots[c * BLOCK_ROWS + i]]
        gradient_sum = loss_sum = zero
        for i in range(0, padded_row_count, lane_count):
            error = intercept - load(errors, i)
            for j in range(m):
                error = multiply_add(load(panel, j * stride + i), coef[j], error)
            value, derivative = compute_loss_and_derivative(loss, epsilon, error)
            store(errors, i, derivative * load(weights, i))
            gradient_sum += load(errors, i)
            loss_sum = multiply_add(value, load(weights, i), loss_sum)
        out[-2] += sum_lanes(gradient_sum)
        out[-1] += sum_lanes(loss_sum)
        for j in range(m):
            total = zero
            for i in range(0, padded_row_count, lane_count):
                total = multiply_add(load(panel, j * stride + i), load(errors, i), total)
            out[j] += sum_lanes(total)
        for i in range(row_count):
            row_gradient = errors[i]
            for c in range(k):
                slot_gradient[slots[c * BLOCK_ROWS + i]] += row_gradient


@kernel
def add_residual_sums(
    blocks: IntArray,
    start: int,
    stop: int,
    table: IntArray,
    origin: FloatArray,
    coef: FloatArray,
    prediction_at_origin: FloatArray,
    zeros: FloatArray,
    workspace: FloatArray,
    indices: IntArray,
    sums: FloatArray,
) -> None:
    """Add, for each target, ``x w r`` for each feature, ``w r`` and ``w r r`` to `sums`.

    The blocks hold the numeric features, the targets and any weights. They are read unshifted,
    since shifting would round them. The slots of `table`, which may be empty, are the last
    features. `coef` has a row for each target, ``r = (y - origin) - (x - origin) @ coef -
    prediction_at_origin``, and `sums` has the shape (targets, features + 2, 2, lanes). `workspace`
    starts with a column for each categorical column, which receives the coefficients of its slots.
    """
    stride, k, lane_count = workspace.shape[1], len(table), get_lane_count(workspace)
    (target_count, feature_count), cell_size = coef.shape, 2 * lane_count
    m, gathered = zeros.size - target_count - 1, align_pointer(workspace)
    panel = offset_pointer(gathered, k * stride)
    weights = offset_pointer(panel, (m + target_count) * stride)
    ones, errors = offset_pointer(weights, stride), offset_pointer(weights, 2 * stride)
    high, low = offset_pointer(weights, 3 * stride), offset_pointer(weights, 4 * stride)
    slots, intercepts = offset_pointer(indices, 0), np.empty(target_count * cell_size)
    factors = np.empty((target_count, k + m))  # of the columns of `workspace`
    for t in range(target_count):
        for j in range(k + m):
            factors[t, j] = 1.0 if j < k else coef[t, j - k]
        intercept = compute_intercept(origin, coef, prediction_at_origin, t)
        store(intercepts, t * cell_size, intercept[0])
        store(intercepts, t * cell_size + lane_count, intercept[1])
    for i in range(BLOCK_ROWS):
        weights[i] = ones[i] = 1
    for row in range(start, stop, BLOCK_ROWS):
        row_count = min(BLOCK_ROWS, stop - row)
        padded_row_count = round_up(row_count, cell_size)
        pack_rows(blocks, row, row_count, padded_row_count, zeros, panel, stride, BLOCK_ROWS)
        _decode_rows(table, row, row_count, slots)
        for i in range(row_count, padded_row_count):
            weights[i] = 0
        for t in range(target_count):
            intercept = (
                load(intercepts, t * cell_size),
                load(intercepts, t * cell_size + lane_count),
            )
            target = offset_pointer(panel, (m + t) * stride)
            target_sums = offset_pointer(sums, t * (feature_count + 2) * cell_size)
            slot_coef = offset_pointer(coef, t * feature_count + m)
            for c in range(k):
                for i in range(row_count):
                    gathered[c * stride + i] = slot_coef[slots[c * BLOCK_ROWS + i]]
                for i in range(row_count, padded_row_count):
                    gathered[c * stride + i] = 0
            for first in range(0, padded_row_count, cell_size):
                predicted = predict_compensated(
                    offset_pointer(gathered, first),
                    stride,
                    offset_pointer(factors, t * (k + m)),
                    k + m,
                )
                store_residuals(predicted, intercept, target, weights, stride, first)
            for j in range(m + 2):
                column = offset_pointer(panel, j * stride) if j < m else ones if j == m else errors
                cell = offset_pointer(
                    target_sums, (j if j < m else feature_count + j - m) * cell_size
                )
                add_dot(column, high, low, padded_row_count, cell)
            for i in range(row_count if k else 0):
                row_high, row_low = high[i], low[i]
                for c in range(k):
                    cell = offset_pointer(target_sums, (m + slots[c * BLOCK_ROWS + i]) * cell_size)
                    cell[0], cell[lane_count] = add_compensated(
                        cell[0], cell[lane_count] + row_low, row_high
                    )
