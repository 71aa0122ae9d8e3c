"""The sums of a Newton step on Huber's function, in one read of X."""

import numpy as np

from ..aliases import FloatArray, IntArray
from ..compile import inline_helper, kernel
from ..linear.matvec import GRADIENT, PREDICT, PREDICT_FIRST, multiply_rows
from ..linear.products import PADDING_COLUMNS, add_products
from ..parallel import Schedule, allocate_task_panel, make_parallel_sum
from ..vector import (
    broadcast_scalar,
    get_lane_count,
    load_first,
    select_if_less,
    store,
    sum_lanes,
)
from .deviance_sums import GramArguments
from .deviances import _ONES, RowData, store_active


@kernel
def differentiate_huber(
    rows: RowData,
    start: int,
    row_count: int,
    state: FloatArray,
    columns: FloatArray,
    curvatures: FloatArray,
    out: FloatArray,
) -> None:
    """Replace the products of `row_count` rows with both rows of `state` by the derivatives.

    `state` and `out` are as in `HuberDerivatives`, and the loss is added to ``out[2, 0]``.
    `curvatures` covers all rows. An outlier gets a fraction of the curvature of its quadratic
    majorizer: the damping, or more near the threshold or after a large change in the last step.
    """
    (y, weights, _), first, second = rows, columns[0], columns[1]
    threshold, damping, zero = state[0, -1], state[1, -1], broadcast_scalar(0, curvatures)
    loss = total = squares = inlier_total = inlier_squares = zero
    for i in range(0, row_count, get_lane_count(curvatures)):
        row, active_count = start + i, row_count - i
        residual = load_first(first, i, active_count) + state[0, -2]
        residual -= load_first(y, row, active_count)
        weight = load_first(_ONES, 0, active_count)
        if weights.size:
            weight = load_first(weights, row, active_count)
        magnitude = abs(residual)
        inverse = 1 / select_if_less(threshold, magnitude, magnitude, threshold)
        ratio = threshold * inverse
        change = (load_first(second, i, active_count) + state[1, -2]) * inverse
        fraction = damping / (1.00000001 - ratio) + change * change
        curvature = ratio * select_if_less(fraction, 1, fraction, 1)
        clipped = select_if_less(residual, -threshold, -threshold, residual)
        clipped = select_if_less(threshold, clipped, threshold, clipped)
        derivative = weight * clipped
        inlier_derivative = select_if_less(threshold, magnitude, 0, derivative)
        curvature = weight * select_if_less(threshold, magnitude, curvature, 1)
        store_active(curvatures, row, active_count, curvature)
        store_active(first, i, active_count, derivative)
        store_active(second, i, active_count, inlier_derivative)
        loss += derivative * (residual - 0.5 * clipped)
        total, squares = total + derivative, squares + derivative * clipped
        inlier_total += inlier_derivative
        inlier_squares += inlier_derivative * clipped
    out[0, -2] += sum_lanes(total)
    out[0, -1] += sum_lanes(squares)
    out[1, -2] += sum_lanes(inlier_total)
    out[1, -1] += sum_lanes(inlier_squares)
    out[2, 0] += sum_lanes(loss)


@inline_helper
def add_huber_derivatives(
    blocks: IntArray,
    start: int,
    stop: int,
    rows: RowData,
    origin: FloatArray,
    state: FloatArray,
    workspace: FloatArray,
    curvatures: FloatArray,
    out: FloatArray,
) -> None:
    """Add the sums of rows `start` to `stop` to `out`. `workspace` is (2, rows of a block)."""
    d, first, second = origin.size, workspace[0], workspace[1]
    coef, step, gradient, inlier_gradient = state[0, :d], state[1, :d], out[0, :d], out[1, :d]
    for row in range(start, stop, first.size):
        row_count = min(first.size, stop - row)
        for i in range(0, workspace.size, get_lane_count(workspace)):
            store(workspace, i, broadcast_scalar(0, workspace))
        multiply_rows(blocks, row, row_count, origin, coef, first, PREDICT_FIRST)
        multiply_rows(blocks, row, row_count, origin, step, second, PREDICT)
        differentiate_huber(rows, row, row_count, state, workspace, curvatures, out)
        multiply_rows(blocks, row, row_count, origin, gradient, first, GRADIENT)
        multiply_rows(blocks, row, row_count, origin, inlier_gradient, second, GRADIENT)


@inline_helper
def _sum_rows(
    start: int,
    stop: int,
    out: FloatArray,
    blocks: IntArray,
    model: tuple[RowData, FloatArray, FloatArray],
    block_row_count: int,
    curvatures: FloatArray,
    gram: GramArguments,
) -> None:
    d = model[1].size
    workspace, sums = np.empty((2, block_row_count)), np.zeros((3, d + 2))
    totals, step = np.empty(out.size - sums.size), gram[2] if out.size > sums.size else stop - start
    panel = allocate_task_panel(d + PADDING_COLUMNS, step if totals.size else 0, out)
    for i in range(out.size):
        out[i] = 0
    for row in range(start, stop, step):
        end = min(row + step, stop)
        add_huber_derivatives(blocks, row, end, *model, workspace, curvatures, sums)
        if totals.size:
            add_products(gram[0], row, end, True, True, 0, gram[1], panel, step, totals)
        for i in range(totals.size):
            out[sums.size + i] += totals[i]
    for k in range(3):
        for j in range(d + 2):
            out[k * (d + 2) + j] = sums[k, j]


_sum_rows_in_parallel = make_parallel_sum(_sum_rows)


@kernel
def compute_huber_sums(
    schedule: Schedule,
    start: int,
    stop: int,
    blocks: IntArray,
    model: tuple[RowData, FloatArray, FloatArray],
    block_row_count: int,
    curvatures: FloatArray,
    gram: GramArguments,
    out: FloatArray,
) -> None:
    """Like `compute_derivatives`, for the flattened sums of `add_huber_derivatives`."""
    arguments = blocks, model, block_row_count, curvatures, gram
    _sum_rows_in_parallel(schedule, start, stop, out, arguments)
