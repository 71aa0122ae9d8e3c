"""Prediction, loss and gradient of a linear model, fused in one pass over the rows."""

import numpy as np

from ..aliases import FloatArray, IntArray, Vector
from ..compile import inline_helper
from ..linear.matvec import GRADIENT, PREDICT, PREDICT_FIRST, multiply_rows
from ..packing import align_pointer, round_up
from ..strided_blocks import read_block
from ..vector import (
    broadcast_scalar,
    get_lane_count,
    load,
    offset_pointer,
    select_if_less,
    store,
    sum_lanes,
)

SQUARED, HUBER, INSENSITIVE, SQUARED_INSENSITIVE = range(4)
QUANTILE = 7  # follows the codes of the deviances; its `epsilon` is the quantile
_ZERO_ONE = np.array([0.0, 1.0])  # the shift and coefficient that copy a column unchanged


@inline_helper
def compute_loss_and_derivative(loss: int, epsilon: float, error: Vector) -> tuple[Vector, Vector]:
    """Return the loss of ``error = prediction - target``, and its derivative."""
    if loss == SQUARED:
        return error * error, error + error
    if loss == QUANTILE:
        slope = select_if_less(error, 0, -epsilon, select_if_less(0, error, 1 - epsilon, 0))
        return slope * error, slope
    clipped = select_if_less(
        error, -epsilon, -epsilon, select_if_less(epsilon, error, epsilon, error)
    )
    if loss == HUBER:
        return clipped * (error - 0.5 * clipped), clipped
    excess = error - clipped
    if loss == INSENSITIVE:
        return abs(excess), select_if_less(excess, 0, -1, select_if_less(0, excess, 1, 0))
    return excess * excess, excess + excess


@inline_helper
def add_gradient(
    blocks: IntArray,
    start: int,
    stop: int,
    weighted: bool,
    model: FloatArray,
    intercept: float,
    loss: int,
    epsilon: float,
    workspace: FloatArray,
    block_row_count: int,
    out: FloatArray,
) -> None:
    """Set `out` to the coefficient gradient, intercept gradient and loss of rows `start` to `stop`.

    `blocks` uses `matvec_reader` and holds the features, the target and, if `weighted`, the
    weights. `model` has a row of shifts and a row of coefficients, in which the target's is -1.
    `workspace` holds a panel of 2 columns.
    """
    shift, coef, errors, lane_count = (
        model[0],
        model[1],
        align_pointer(workspace),
        get_lane_count(workspace),
    )
    weights, column_count = offset_pointer(errors, workspace.shape[1]), coef.size - 1
    zero = broadcast_scalar(0, workspace)
    for j in range(out.size):
        out[j] = 0
    for i in range(0, min(block_row_count, stop - start), lane_count):
        store(weights, i, broadcast_scalar(1, workspace))
    for row in range(start, stop, block_row_count):
        row_count = min(block_row_count, stop - row)
        for i in range(0, row_count, lane_count):
            store(errors, i, zero)
            if weighted:
                store(weights, i, zero)
        if weighted:
            arguments = offset_pointer(_ZERO_ONE, 0), offset_pointer(_ZERO_ONE, 1), weights, PREDICT
            read_block(blocks, blocks.shape[0] - 1, row, row_count, arguments)
        for i in range(row_count, round_up(row_count, lane_count)):
            weights[i] = 0
        multiply_rows(blocks, row, row_count, shift, coef, errors, PREDICT_FIRST)
        gradient_sum = loss_sum = zero
        for i in range(0, row_count, lane_count):
            value, derivative = compute_loss_and_derivative(
                loss, epsilon, load(errors, i) + intercept
            )
            derivative *= load(weights, i)
            store(errors, i, derivative)
            gradient_sum += derivative
            loss_sum += value * load(weights, i)
        out[column_count] += sum_lanes(gradient_sum)
        out[column_count + 1] += sum_lanes(loss_sum)
        multiply_rows(blocks, row, row_count, shift, out[:column_count], errors, GRADIENT)
