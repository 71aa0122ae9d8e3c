"""Stochastic gradient steps on sparse rows, updating only the coefficients of stored entries."""

from ..aliases import CSRArrays, FloatArray, IntArray
from ..compile import inline_helper, kernel
from ..optimize.stochastic import (
    AVERAGE,
    MODEL,
    OPTIMIZER_STATE,
    compute_loss_derivative,
    compute_step_size,
)
from ..vector import get_address, offset_pointer, prefetch
from .entries import compute_row_dot, get_entry_pointers

_MIN_SCALE = 1e-4  # bounds the precision lost in the sum of the iterates
_PREFETCH_DISTANCE = 4  # rows


@inline_helper
def _flush_scale(
    state: FloatArray,
    column_count: int,
    scale: float,
    scale_sum: float,
    first_step: int,
    last_step: int,
) -> None:
    """Apply `scale` to the model, and add steps `first_step` to `last_step` to the average."""
    for j in range(column_count):
        if last_step > 0:
            iterates = scale_sum * state[MODEL, j] - state[-1, j]
            difference = iterates - (last_step - max(first_step, 0)) * state[AVERAGE, j]
            state[AVERAGE, j] += difference / last_step
            state[-1, j] = 0
        state[MODEL, j] *= scale


@kernel
def run_row_steps(
    entries: CSRArrays,
    targets_and_weights: FloatArray,
    order: IntArray,
    rates: FloatArray,
    options: tuple[int, ...],
    hyperparameters: tuple[float, ...],
    state: FloatArray,
) -> float:
    """Compute `optimize.stochastic.run_row_steps` on canonical sparse rows.

    The coefficients are ``scale * model``, so weight decay is one multiplication. The sum of the
    iterates is ``scale_sum * model`` minus a correction in the last row of `state`, which is zero
    between calls. The cumulative L1 penalty is applied to a coefficient when its column next
    occurs.
    """
    (indptr, columns, values), (column_count, loss, rule, averaged_count) = (
        get_entry_pointers(entries),
        options,
    )
    constant, epsilon, factor, max_gradient, l2, l1, cumulative_l1 = hyperparameters
    model, applied_l1, average_correction = (
        offset_pointer(state[MODEL], 0),
        offset_pointer(state[OPTIMIZER_STATE], 0),
        offset_pointer(state[-1], 0),
    )
    scale, scale_sum, flushed_count = 1.0, 0.0, averaged_count
    for step in range(order.size):
        far_row, near_row = (
            order[min(step + 2 * _PREFETCH_DISTANCE, order.size - 1)],
            order[min(step + _PREFETCH_DISTANCE, order.size - 1)],
        )
        prefetch(get_address(offset_pointer(indptr, far_row)))
        prefetch(get_address(offset_pointer(targets_and_weights, 2 * far_row)))
        for p in range(indptr[near_row], min(indptr[near_row + 1], indptr[near_row] + 64) + 7, 8):
            prefetch(get_address(offset_pointer(columns, p)))
            prefetch(get_address(offset_pointer(values, p)))
        i, rate = order[step], rates[step]
        first, last = indptr[i], indptr[i + 1]
        prediction = scale * compute_row_dot(columns, values, first, last, model, 1)
        error, norm = prediction + constant * model[column_count] - targets_and_weights[i, 0], 0.0
        gradient = min(
            max(compute_loss_derivative(loss, epsilon, error, model), -max_gradient), max_gradient
        )
        for p in range(first, last if rule else first):
            norm += values[p] * values[p]
        update = (
            -compute_step_size(rule, rate, abs(error) - epsilon, norm)
            * factor
            * targets_and_weights[i, 1]
            * gradient
        )
        scale *= 1.0 - min(rate * l2, 1.0)
        if scale < _MIN_SCALE:
            _flush_scale(state, column_count, scale, scale_sum, flushed_count, averaged_count)
            scale, scale_sum, flushed_count = 1.0, 0.0, averaged_count
        cumulative_l1 += rate * l1
        inverse_scale = 1 / scale
        for p in range(first, last):
            j = columns[p]
            change = update * inverse_scale * values[p]
            if l1:
                old = new = scale * (model[j] + change)
                if old > 0:
                    new = max(old - (cumulative_l1 + applied_l1[j]), 0.0)
                elif old < 0:
                    new = min(old + (cumulative_l1 - applied_l1[j]), 0.0)
                applied_l1[j] += new - old
                change = new * inverse_scale - model[j]
            model[j] += change
            if scale_sum:
                average_correction[j] += change * scale_sum
        model[column_count] += constant * update
        averaged_count += 1
        if averaged_count > 0:
            scale_sum += scale
            state[AVERAGE, column_count] += (
                model[column_count] - state[AVERAGE, column_count]
            ) / averaged_count
    _flush_scale(state, column_count, scale, scale_sum, flushed_count, averaged_count)
    return cumulative_l1
