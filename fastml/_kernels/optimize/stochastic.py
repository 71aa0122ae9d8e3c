"""Stochastic gradient steps on single rows or mini-batches.

A model is the coefficients and the intercept, zero-padded to a multiple of 2 vectors. Rows are
gathered in blocks with the same layout, with a constant at the intercept's index.
"""

import numpy as np
from numba import types

from ..aliases import FloatArray, IntArray, Pointer
from ..compile import inline_helper, kernel
from ..cpu import LINE_BYTES, VECTOR_BYTES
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
from .gradients import compute_loss_and_derivative

# With a rate C, passive-aggressive steps are min(C, loss / |x|²) and loss / (|x|² + 1 / 2C).
GRADIENT, PASSIVE_AGGRESSIVE_1, PASSIVE_AGGRESSIVE_2 = range(3)
MODEL, OPTIMIZER_STATE, AVERAGE, APPLIED_PENALTY = range(4)  # the rows of a state
_BLOCK_ROW_COUNT = 16  # rows gathered at a time; the next block is prefetched meanwhile


def _gather_block(
    source: Pointer,
    row_stride: int,
    column_stride: int,
    row_count: int,
    column_count: int,
    order: Pointer,
    out: Pointer,
    stride: int,
    prefetch_count: int,
) -> None:
    """Set ``out[i * stride + j] = source[order[i], j]``; prefetch `prefetch_count` more rows."""
    lane_count, item_size = get_lane_count(out), get_item_size(source)
    vector_stop = column_count - column_count % lane_count if column_stride == item_size else 0
    for i in range(row_count):
        row = cast_to_pointer(get_address(source) + order[i] * row_stride, source)
        prefetch_address = (
            get_address(source) + order[i + row_count * (i < prefetch_count)] * row_stride
        )
        for j in range(0, vector_stop, lane_count):
            prefetch(prefetch_address + j * item_size)
            store(out, i * stride + j, load_as(row, j, out))
        prefetch(prefetch_address + (column_count - 1) * column_stride)
        for j in range(vector_stop, column_count):
            prefetch(prefetch_address + j * column_stride)
            out[i * stride + j] = cast_to_pointer(get_address(row) + j * column_stride, source)[0]


gather_reader = make_reader(
    _gather_block,
    types.CPointer(types.int64),
    types.CPointer(types.float64),
    types.int64,
    types.int64,
)


def allocate_aligned_rows(row_count: int, n_features: int) -> np.ndarray:
    """Allocate aligned, zero-initialized rows for the features, a target and a weight."""
    pair_size = 2 * VECTOR_BYTES // 8
    stride = -(-(n_features + 2) // pair_size) * pair_size
    buffer = np.zeros(row_count * stride + LINE_BYTES // 8)
    offset = -buffer.ctypes.data % LINE_BYTES // 8
    return buffer[offset : offset + row_count * stride].reshape(row_count, stride)


def allocate_block(n_features: int) -> np.ndarray:
    return allocate_aligned_rows(_BLOCK_ROW_COUNT, n_features)


@inline_helper
def _fill_block(
    blocks: IntArray,
    order: IntArray,
    first: int,
    column_count: int,
    constant: float,
    block: FloatArray,
    targets_and_weights: FloatArray,
) -> int:
    """Gather rows into `block` and `targets_and_weights`, and return the row count."""
    row_count, column = min(_BLOCK_ROW_COUNT, order.size - first), 0
    prefetch_count = min(row_count, order.size - first - row_count)
    for s in range(blocks.shape[0]):
        arguments = (
            offset_pointer(order, first),
            offset_pointer(block, column),
            block.shape[1],
            prefetch_count,
        )
        column += read_block(blocks, s, 0, row_count, arguments)
    for i in range(row_count):
        targets_and_weights[0, i] = block[i, column_count]
        targets_and_weights[1, i] = block[i, column_count + 1] if column > column_count + 1 else 1.0
        block[i, column_count], block[i, column_count + 1] = constant, 0.0
    return row_count


@inline_helper
def _compute_dot(left: Pointer, right: Pointer, padded_size: int) -> float:
    a = b = broadcast_scalar(0, left)
    lane_count = get_lane_count(left)
    for j in range(0, padded_size, 2 * lane_count):
        a = multiply_add(load(left, j), load(right, j), a)
        b = multiply_add(load(left, j + lane_count), load(right, j + lane_count), b)
    return sum_lanes(a + b)


@inline_helper
def compute_loss_derivative(loss: int, epsilon: float, error: float, like: Pointer) -> float:
    return sum_lanes(
        compute_loss_and_derivative(loss, epsilon, broadcast_scalar(error, like))[1]
    ) * (1 / get_lane_count(like))


@inline_helper
def compute_step_size(rule: int, rate: float, excess: float, squared_norm: float) -> float:
    """Return the step size for a row of `squared_norm` whose error exceeds epsilon by `excess`."""
    if rule == GRADIENT:
        return rate
    if rule == PASSIVE_AGGRESSIVE_2:
        return max(excess, 0.0) / (squared_norm + 0.5 / rate)
    return min(rate, max(excess, 0.0) / squared_norm) if squared_norm > 0 else 0.0


@kernel
def run_row_steps(
    blocks: IntArray,
    order: IntArray,
    rates: FloatArray,
    options: tuple[int, ...],
    hyperparameters: tuple[float, ...],
    state: FloatArray,
    block: FloatArray,
) -> float:
    """Take one step per row of `order`, at `rates`, and return the cumulative L1 penalty.

    As in Tsuruoka et al. (2009), row OPTIMIZER_STATE stores the penalty applied to each coefficient
    so far. `averaged_count` is the number of steps in the running average, and is negative before
    averaging starts.
    """
    column_count, loss, rule, averaged_count = options
    constant, epsilon, factor, max_gradient, l2, l1, cumulative_l1 = hyperparameters
    padded_size, lane_count, targets_and_weights = (
        state.shape[1],
        get_lane_count(state),
        np.empty((2, _BLOCK_ROW_COUNT)),
    )
    model, applied_l1 = (
        offset_pointer(state, MODEL * padded_size),
        offset_pointer(state, OPTIMIZER_STATE * padded_size),
    )
    average, penalty_mask = (
        offset_pointer(state, AVERAGE * padded_size),
        offset_pointer(state, APPLIED_PENALTY * padded_size),
    )
    for first in range(0, order.size, _BLOCK_ROW_COUNT):
        for i in range(
            _fill_block(blocks, order, first, column_count, constant, block, targets_and_weights)
        ):
            row, rate = offset_pointer(block, i * padded_size), rates[first + i]
            error = _compute_dot(row, model, padded_size) - targets_and_weights[0, i]
            derivative = min(
                max(compute_loss_derivative(loss, epsilon, error, row), -max_gradient), max_gradient
            )
            squared_norm = (
                0.0 if rule == GRADIENT else _compute_dot(row, row, padded_size) - constant
            )
            decay, step_size = (
                min(rate * l2, 1.0),
                compute_step_size(rule, rate, abs(error) - epsilon, squared_norm),
            )
            update = -step_size * factor * targets_and_weights[1, i] * derivative
            for j in range(0, padded_size, lane_count):
                decayed = load(model, j) * (1.0 - decay * load(penalty_mask, j))
                store(model, j, multiply_add(load(row, j), update, decayed))
            if l1:
                cumulative_l1 += rate * l1
                for j in range(0, padded_size, lane_count):
                    old, penalty, applied = (
                        load(model, j),
                        cumulative_l1 * load(penalty_mask, j),
                        load(applied_l1, j),
                    )
                    decreased, increased = old - (penalty + applied), old + (penalty - applied)
                    above, below = (
                        select_if_less(decreased, 0, 0, decreased),
                        select_if_less(0, increased, 0, increased),
                    )
                    new = select_if_less(0, old, above, select_if_less(old, 0, below, old))
                    store(model, j, new)
                    store(applied_l1, j, applied + (new - old))
            averaged_count += 1
            if averaged_count > 0:
                for j in range(0, padded_size, lane_count):
                    difference = load(model, j) - load(average, j)
                    store(
                        average, j, multiply_add(difference, 1 / averaged_count, load(average, j))
                    )
    return cumulative_l1


@kernel
def run_batch_steps(
    blocks: IntArray,
    order: IntArray,
    options: tuple[int, ...],
    hyperparameters: tuple[float, ...],
    state: FloatArray,
    block: FloatArray,
) -> None:
    """Take one momentum step per batch of `order`. Row OPTIMIZER_STATE stores the velocity.

    `l2` is the penalty's curvature per row.
    """
    column_count, loss, batch_size = options
    constant, epsilon, rate, momentum, l2 = hyperparameters
    padded_size, lane_count, targets_and_weights = (
        state.shape[1],
        get_lane_count(state),
        np.empty((2, _BLOCK_ROW_COUNT)),
    )
    model, velocity = (
        offset_pointer(state, MODEL * padded_size),
        offset_pointer(state, OPTIMIZER_STATE * padded_size),
    )
    gradient, penalty_mask = (
        offset_pointer(state, AVERAGE * padded_size),
        offset_pointer(state, APPLIED_PENALTY * padded_size),
    )
    batch_row_count = 0
    for first in range(0, order.size, _BLOCK_ROW_COUNT):
        for i in range(
            _fill_block(blocks, order, first, column_count, constant, block, targets_and_weights)
        ):
            row = offset_pointer(block, i * padded_size)
            derivative = targets_and_weights[1, i] * compute_loss_derivative(
                loss,
                epsilon,
                _compute_dot(row, model, padded_size) - targets_and_weights[0, i],
                row,
            )
            for j in range(0, padded_size, lane_count):
                store(gradient, j, multiply_add(load(row, j), derivative, load(gradient, j)))
            batch_row_count += 1
            if batch_row_count == batch_size or first + i + 1 == order.size:
                for j in range(0, padded_size, lane_count):
                    batch_gradient = load(gradient, j) + batch_row_count * l2 * load(
                        penalty_mask, j
                    ) * load(model, j)
                    new_velocity = momentum * load(velocity, j) - rate * batch_gradient
                    store(velocity, j, new_velocity)
                    store(model, j, load(model, j) + new_velocity)
                    store(gradient, j, broadcast_scalar(0, row))
                batch_row_count = 0
