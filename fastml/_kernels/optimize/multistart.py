"""The least-squares update of several nonnegative factorizations, one in each vector lane.

A factor is a float32 array of shape (rows, k, LANE_COUNT), with a multiple of ROW_MULTIPLE rows.
"""

import numpy as np

from ..aliases import FloatArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..cpu import VECTOR_BYTES
from ..lifetime import keep_alive
from ..packing import align_pointer
from ..vector import (
    broadcast_scalar,
    get_lane_count,
    load,
    multiply_add,
    offset_pointer,
    select_if_less,
    store,
)

START_COUNT, ROW_MULTIPLE = 8, 4
LANE_COUNT = max(START_COUNT, VECTOR_BYTES // 4)


@inline_helper
def _add_row_products(
    rows: Pointer, coef: Pointer, size: int, sums: tuple[Vector, ...]
) -> tuple[Vector, ...]:
    """Add to `sums` the dot products of `coef` with four `rows` of `size` values each."""
    a, b, c, d = sums
    for m in range(0, size, LANE_COUNT):
        factor = load(coef, m)
        a = multiply_add(load(rows, m), factor, a)
        b = multiply_add(load(rows, m + size), factor, b)
        c = multiply_add(load(rows, m + 2 * size), factor, c)
        d = multiply_add(load(rows, m + 3 * size), factor, d)
    return a, b, c, d


@inline_helper
def _compute_gram(factor: Pointer, row_count: int, k: int, out: Pointer) -> None:
    size, zero = k * LANE_COUNT, broadcast_scalar(0, out)
    for j in range(0, size, LANE_COUNT):
        for m in range(0, j + 1, LANE_COUNT):
            left, right = offset_pointer(factor, j), offset_pointer(factor, m)
            a = b = c = d = zero
            for i in range(0, row_count * size, ROW_MULTIPLE * size):
                a = multiply_add(load(left, i), load(right, i), a)
                b = multiply_add(load(left, i + size), load(right, i + size), b)
                c = multiply_add(load(left, i + 2 * size), load(right, i + 2 * size), c)
                d = multiply_add(load(left, i + 3 * size), load(right, i + 3 * size), d)
            store(out, j * k + m, a + b + c + d)
            store(out, m * k + j, a + b + c + d)


@kernel
def update_lanes(
    other: FloatArray,
    products: FloatArray,
    penalty: tuple[float, float],
    sweep_count: int,
    momenta: FloatArray,
    factor: FloatArray,
    previous: FloatArray,
    losses: FloatArray,
) -> None:
    """Do `sweep_coordinates` and `extrapolate_factor` in each lane, for the fixed `other` factor.

    Unless `losses` is empty, set it to the minimized function of `previous`.
    """
    (n, k, _), (l1, l2) = factor.shape, penalty
    size, zero = k * LANE_COUNT, broadcast_scalar(0, factor)
    workspace = np.zeros((k + 1) * size + LANE_COUNT * 2, np.float32)
    gram = align_pointer(workspace)
    inverses = offset_pointer(gram, k * size)
    for lane in range(0, LANE_COUNT, get_lane_count(factor)):
        _compute_gram(offset_pointer(other, lane), len(other), k, gram)
        for j in range(0, size, LANE_COUNT):
            entry = load(gram, j * k + j) + l2
            store(gram, j * k + j, entry)
            store(inverses, j, select_if_less(1e-20, entry, 1.0 / entry, 0.0))
        loss = zero
        for first in range(lane, n * size, ROW_MULTIPLE * size):
            rows, targets = offset_pointer(factor, first), offset_pointer(products, first)
            for sweep in range(sweep_count + (losses.size > 0)):
                for j in range(0, size, LANE_COUNT):
                    sums = _add_row_products(
                        rows, offset_pointer(gram, j * k), size, (zero, zero, zero, zero)
                    )
                    for i in range(ROW_MULTIPLE):
                        at = i * size + j
                        value, target = load(rows, at), load(targets, at) - l1
                        if sweep < sweep_count:
                            value = multiply_add(target - sums[i], load(inverses, j), value)
                            store(rows, at, select_if_less(0.0, value, value, 0.0))
                        else:
                            loss += value * (sums[i] * 0.5 - target)
            previous_rows = offset_pointer(previous, first)
            for i in range(0, ROW_MULTIPLE * size, LANE_COUNT):
                value = load(rows, i)
                extended = value + (value - load(previous_rows, i)) * load(momenta, lane)
                store(rows, i, select_if_less(0.0, extended, extended, 0.0))
                store(previous_rows, i, value)
        if losses.size:
            store(losses, lane, loss)
    keep_alive(workspace)
