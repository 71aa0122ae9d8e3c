"""The derivatives of the multinomial loss. Scores are transposed so that vectors run across rows.

`probabilities` has a row for each class. With `applies_hessian`, a kernel reads it and multiplies
the scores by each row's Hessian. Otherwise it writes it, and replaces the scores by the gradient.
An offset has the layout of `probabilities`, flattened.
"""

import numpy as np

from ..aliases import FloatArray, IntArray, Pointer
from ..compile import inline_helper, kernel
from ..cpu import TILE_SIDE
from ..elementary import exp, log
from ..linear.products import add_products
from ..packing import align_pointer, pack_rows, round_up
from ..tile import make_dot_tile, make_matmul_tile
from ..vector import (
    broadcast_scalar,
    get_address,
    get_lane_count,
    load,
    load_first,
    offset_pointer,
    select_if_less,
    store,
    sum_lanes,
)
from .deviances import RowData, store_active

CLASS_TILE_DEPTH = 3
_score_tile, _gradient_tile = make_matmul_tile(CLASS_TILE_DEPTH), make_dot_tile(CLASS_TILE_DEPTH)
_ONES = np.ones(8)


@inline_helper
def _differentiate_scores(
    rows: RowData,
    start: int,
    row_count: int,
    scores: Pointer,
    stride: int,
    intercepts: FloatArray,
    probabilities: FloatArray,
    applies_hessian: bool,
    sums: FloatArray,
) -> None:
    """Transform the scores of `row_count` rows. Add each class's sum, then the loss, to `sums`."""
    (y, weights, offset), (class_count, n) = rows, probabilities.shape
    lane_count, zero = get_lane_count(sums), broadcast_scalar(0, sums)
    loss_sum = zero
    for i in range(0, row_count, lane_count):
        row, active_count = start + i, row_count - i
        weight = load_first(_ONES, 0, active_count)
        if weights.size:
            weight = load_first(weights, row, active_count)
        if applies_hessian:
            mean = zero
            for k in range(class_count):
                probability = load_first(probabilities, k * n + row, active_count)
                mean += probability * (load(scores, k * stride + i) + intercepts[k])
            for k in range(class_count):
                probability = load_first(probabilities, k * n + row, active_count)
                change = load(scores, k * stride + i) + intercepts[k] - mean
                store(scores, k * stride + i, weight * probability * change)
            continue
        for k in range(class_count if offset.size else 0):
            score = load(scores, k * stride + i) + load_first(offset, k * n + row, active_count)
            store(scores, k * stride + i, score)
        labels, largest = load_first(y, row, active_count), load(scores, i) + intercepts[0]
        for k in range(1, class_count):
            score = load(scores, k * stride + i) + intercepts[k]
            largest = select_if_less(largest, score, score, largest)
        others = own = own_score = zero
        for k in range(class_count):
            score = load(scores, k * stride + i) + intercepts[k] - largest
            odds, distance = exp(score), abs(labels - k)
            store(scores, k * stride + i, odds)
            others += select_if_less(distance, 0.5, 0, odds)
            own += select_if_less(distance, 0.5, odds, 0)
            own_score += select_if_less(distance, 0.5, score, 0)
        total = own + others
        inverse = 1 / total
        # Sums over the other classes keep the digits of a probability near 1.
        loss_sum += weight * (log(total) + (others - (total - own)) * inverse - own_score)
        for k in range(class_count):
            probability = load(scores, k * stride + i) * inverse
            store_active(probabilities, k * n + row, active_count, probability)
            error = select_if_less(abs(labels - k), 0.5, -others * inverse, probability)
            store(scores, k * stride + i, weight * error)
    for k in range(class_count):
        class_sum = zero
        for i in range(0, row_count, lane_count):
            class_sum += load(scores, k * stride + i)
        sums[k] += sum_lanes(class_sum)
    sums[class_count] += sum_lanes(loss_sum)


@kernel
def differentiate_softmax(
    rows: RowData,
    start: int,
    stop: int,
    scores: FloatArray,
    probabilities: FloatArray,
    applies_hessian: bool,
    workspace: FloatArray,
    sums: FloatArray,
) -> None:
    """Transform rows `start` to `stop` of the (n, k) `scores`.

    `workspace` is finite, and has a row of whole vectors for each class and a last one of zeros.
    """
    class_count, stride = scores.shape[1], workspace.shape[1]
    values, flat_scores = offset_pointer(workspace, 0), offset_pointer(scores, 0)
    intercepts = workspace[class_count:].reshape(-1)
    for first in range(start, stop, stride):
        row_count = min(stride, stop - first)
        for k in range(class_count):
            for i in range(row_count):
                values[k * stride + i] = flat_scores[(first + i) * class_count + k]
        _differentiate_scores(
            rows, first, row_count, values, stride, intercepts, probabilities, applies_hessian, sums
        )
        for k in range(class_count):
            for i in range(row_count):
                flat_scores[(first + i) * class_count + k] = values[k * stride + i]


@kernel
def add_softmax_derivatives(
    blocks: IntArray,
    start: int,
    stop: int,
    rows: RowData,
    origins: FloatArray,
    coef: FloatArray,
    intercepts: FloatArray,
    probabilities: FloatArray,
    applies_hessian: bool,
    workspace: FloatArray,
    panel_row_count: int,
    gradient: FloatArray,
    sums: FloatArray,
) -> None:
    """Compute the scores, transform them, and multiply them by X, in one read of X.

    `coef` has a multiple of CLASS_TILE_DEPTH rows. `gradient[b, k, j]` accumulates the entry of
    class k and column ``b * TILE_SIDE + j``. `workspace` is zero, and has a panel column for each
    of those columns and for each row of `coef`.
    """
    (class_count, d), stride = coef.shape, workspace.shape[1]
    panel, lane_count = align_pointer(workspace), get_lane_count(workspace)
    scores = offset_pointer(panel, round_up(d, TILE_SIDE) * stride)
    for row in range(start, stop, panel_row_count):
        row_count = min(panel_row_count, stop - row)
        padded_count = round_up(row_count, TILE_SIDE * lane_count)
        pack_rows(blocks, row, row_count, padded_count, origins, panel, stride, panel_row_count)
        for i in range(0, padded_count, TILE_SIDE * lane_count):
            for k in range(0, class_count, CLASS_TILE_DEPTH):
                out = offset_pointer(scores, k * stride + i)
                _score_tile(
                    offset_pointer(panel, i), stride, d, offset_pointer(coef, k * d), out, stride
                )
        _differentiate_scores(
            rows, row, row_count, scores, stride, intercepts, probabilities, applies_hessian, sums
        )
        for j in range(0, d, TILE_SIDE):
            for k in range(0, class_count, CLASS_TILE_DEPTH):
                left, right = offset_pointer(panel, j * stride), offset_pointer(scores, k * stride)
                out = offset_pointer(gradient, j * class_count + k * TILE_SIDE)
                step_count = padded_count // lane_count
                _gradient_tile(left, right, stride, step_count, out, get_address(panel), 1)


@kernel
def add_pair_products(
    blocks: IntArray,
    start: int,
    stop: int,
    weights: FloatArray,
    probabilities: FloatArray,
    pair_weights: FloatArray,
    origins: FloatArray,
    panel: FloatArray,
    panel_row_count: int,
    totals: FloatArray,
) -> None:
    """Run `add_products` for each pair of classes on each panel of rows, while it is cached.

    `blocks` ends with the workspace `pair_weights`. `totals` has a row for each pair, and a last
    one as a workspace.
    """
    class_count, panel_total = len(probabilities), totals[-1]
    for row in range(start, stop, panel_row_count):
        end, pair = min(row + panel_row_count, stop), 0
        out = pair_weights[row:end]
        for first in range(class_count):
            for second in range(first + 1, class_count):
                p, q = probabilities[first, row:end], probabilities[second, row:end]
                for i in range(out.size):
                    out[i] = p[i] * q[i] * (weights[row + i] if weights.size else 1.0)
                add_products(
                    blocks, row, end, True, True, 0, origins, panel, panel_row_count, panel_total
                )
                total = totals[pair]
                for i in range(total.size):
                    total[i] += panel_total[i]
                pair += 1
