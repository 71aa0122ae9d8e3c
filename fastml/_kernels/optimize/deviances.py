"""Half deviances of generalized linear models, and the sums of a Newton step in one read of X."""

import numpy as np

from ..aliases import FloatArray, IntArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..elementary import exp, log
from ..linear.matvec import GRADIENT, PREDICT_FIRST, multiply_rows
from ..linear.products import add_products
from ..vector import (
    broadcast_scalar,
    get_lane_count,
    load_first,
    select_if_less,
    store,
    store_first,
    sum_lanes,
)

NORMAL, LOGISTIC, TWEEDIE = range(4, 7)  # these follow the codes of the residual losses
MIN_FISHER_FRACTION = 0.05  # the lower bound of the curvature of a loss that is not convex
_ONES = np.ones(8)

type LossParameters = tuple[int, float, bool]  # code, Tweedie power, whether to use Fisher weights
type RowData = tuple[FloatArray, FloatArray, FloatArray]  # y, weights, offset; empty if absent


@inline_helper
def store_active(target: Pointer, index: int, active_count: int, value: Vector) -> None:
    """Do `store_first`, but without a mask for a whole vector: AMD's masked stores are slow."""
    if active_count >= get_lane_count(target):
        store(target, index, value)
    else:
        store_first(target, index, active_count, value)


@inline_helper
def _evaluate_logistic(y: Vector, predictor: Vector) -> tuple[Vector, Vector, Vector]:
    """Return the loss and its derivatives for `y` of 0 or 1, accurate in both tails."""
    sign = 1 - 2 * y
    error, odds = sign * predictor, exp(-abs(predictor))
    total = odds + 1
    larger = 1 / total
    smaller = odds * larger
    log1p_odds = log(total) + (odds - (total - 1)) * larger
    value = select_if_less(error, 0, 0, error) + log1p_odds
    return value, sign * select_if_less(error, 0, smaller, larger), smaller * larger


@inline_helper
def _evaluate_tweedie(
    power: float, uses_fisher: bool, y: Vector, predictor: Vector
) -> tuple[Vector, Vector, Vector]:
    """Return the loss and its derivatives under the log link."""
    magnitude = abs(y) if power == 0 else y
    log_y = log(select_if_less(0, magnitude, magnitude, 1))
    fisher = exp((2 - power) * predictor) if power != 2 else y * 0 + 1
    scaled_y = y * exp((1 - power) * predictor) if power != 1 else y
    gradient = fisher - scaled_y
    if power == 1:
        value = y * (log_y - predictor) + gradient
    elif power == 2:
        value = predictor - log_y - gradient
    else:
        constant = select_if_less(0, magnitude, exp((2 - power) * log_y), 0)
        value = (constant * (1 / (2 - power)) - scaled_y) * (1 / (1 - power))
        value += fisher * (1 / (2 - power))
    hessian = fisher if uses_fisher else (2 - power) * fisher + (power - 1) * scaled_y
    if not 1 <= power <= 2:
        minimum = MIN_FISHER_FRACTION * fisher
        hessian = select_if_less(hessian, minimum, minimum, hessian)
    return value, gradient, hessian


@kernel
def differentiate_rows(
    loss: LossParameters,
    rows: RowData,
    start: int,
    row_count: int,
    intercept: float,
    predictor: FloatArray,
    curvatures: FloatArray,
    sums: FloatArray,
) -> None:
    """Replace the `predictor` of `row_count` rows from `start` by the weighted derivative.

    `curvatures`, which covers all rows, receives the weighted second derivative. The sum of the
    derivatives, the loss and, with Fisher weights, Pearson's statistic are added to `sums`.
    """
    (code, power, uses_fisher), (y, weights, offset) = loss, rows
    gradient_sum = loss_sum = pearson_sum = broadcast_scalar(0, sums)
    for i in range(0, row_count, get_lane_count(sums)):
        row, active_count = start + i, row_count - i
        target = load_first(y, row, active_count)
        values = load_first(predictor, i, active_count) + intercept
        if offset.size:
            values += load_first(offset, row, active_count)
        if code == LOGISTIC:
            value, gradient, hessian = _evaluate_logistic(target, values)
        elif code == TWEEDIE:
            value, gradient, hessian = _evaluate_tweedie(power, uses_fisher, target, values)
        else:
            gradient, hessian = values - target, broadcast_scalar(1, sums)
            value = 0.5 * gradient * gradient
        weight = load_first(_ONES, 0, active_count)
        if weights.size:
            weight = load_first(weights, row, active_count)
        # Selecting, unlike multiplying by a weight of 0, also discards an overflow.
        weighted_gradient = select_if_less(0, weight, weight * gradient, 0)
        weighted_hessian = select_if_less(0, weight, weight * hessian, 0)
        store_active(predictor, i, active_count, weighted_gradient)
        store_active(curvatures, row, active_count, weighted_hessian)
        gradient_sum += weighted_gradient
        loss_sum += select_if_less(0, weight, weight * value, 0)
        if uses_fisher:
            ratio = weighted_gradient * (gradient / hessian)
            pearson_sum += select_if_less(0, weighted_hessian, ratio, 0)
    sums[0] += sum_lanes(gradient_sum)
    sums[1] += sum_lanes(loss_sum)
    sums[2] += sum_lanes(pearson_sum)


@inline_helper
def add_derivatives(
    blocks: IntArray,
    start: int,
    stop: int,
    loss: LossParameters,
    rows: RowData,
    origin: FloatArray,
    parameters: FloatArray,
    workspace: FloatArray,
    curvatures: FloatArray,
    out: FloatArray,
) -> None:
    """Add the gradient in the d coefficients, then the sums of `differentiate_rows`, to `out`.

    `blocks` uses `matvec_reader`. `parameters` holds the coefficients and the predictor at
    `origin`. `workspace` has an element for each row of a block.
    """
    d = parameters.size - 1
    coef, gradient, sums = parameters[:d], out[:d], out[d:]
    for row in range(start, stop, workspace.size):
        row_count = min(workspace.size, stop - row)
        for i in range(0, workspace.size, get_lane_count(workspace)):
            store(workspace, i, broadcast_scalar(0, workspace))
        multiply_rows(blocks, row, row_count, origin, coef, workspace, PREDICT_FIRST)
        differentiate_rows(loss, rows, row, row_count, parameters[d], workspace, curvatures, sums)
        multiply_rows(blocks, row, row_count, origin, gradient, workspace, GRADIENT)


@inline_helper
def add_newton_sums(
    blocks: IntArray,
    start: int,
    stop: int,
    loss: LossParameters,
    rows: RowData,
    origin: FloatArray,
    parameters: FloatArray,
    workspace: FloatArray,
    curvatures: FloatArray,
    out: FloatArray,
    packed_blocks: IntArray,
    origins: FloatArray,
    panel: FloatArray,
    panel_row_count: int,
    totals: FloatArray,
) -> None:
    """Run `add_derivatives` and then `add_products` on each panel of rows, while it is cached.

    `packed_blocks` ends with `curvatures`. Row 0 of `totals` accumulates; row 1 is a workspace.
    """
    total, panel_total = totals[0], totals[1]
    for row in range(start, stop, panel_row_count):
        end = min(row + panel_row_count, stop)
        add_derivatives(
            blocks, row, end, loss, rows, origin, parameters, workspace, curvatures, out
        )
        add_products(
            packed_blocks, row, end, True, True, 0, origins, panel, panel_row_count, panel_total
        )
        for i in range(total.size):
            total[i] += panel_total[i]
