"""The updates of one factor of a nonnegative matrix factorization."""

import numpy as np

from ..aliases import CSRArrays, FloatArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..cpu import VECTOR_BYTES
from ..lifetime import keep_alive
from ..packing import align_pointer
from ..sparse.entries import get_entry_pointers
from ..vector import (
    broadcast_scalar,
    get_lane_count,
    load,
    load_first,
    mask_not_greater,
    multiply_add,
    offset_pointer,
    select_if_less,
    store,
    sum_lanes,
)

_LANE_COUNT = VECTOR_BYTES // 8
TILE_ROW_COUNT = 4 * _LANE_COUNT


@inline_helper
def _store_clipped(target: Pointer, index: int, value: Vector) -> tuple[Vector, Vector]:
    """Store the positive part of `value`; return it, and its distance from the previous value."""
    value = select_if_less(0.0, value, value, 0.0)
    change = abs(value - load(target, index))
    store(target, index, value)
    return value, change


@inline_helper
def _sweep_tile(
    coupling: Pointer, norms: FloatArray, targets: Pointer, tile: Pointer, tol: float
) -> bool:
    """Minimize over each component in turn; return True if no row changed by over `tol`."""
    k, s = norms.size, _LANE_COUNT
    excess0 = excess1 = excess2 = excess3 = broadcast_scalar(0.0, tile)
    for j in range(k):
        if norms[j] == 0:  # the loss does not depend on it, and it may become useful again
            continue
        at = j * TILE_ROW_COUNT
        a, b = load(targets, at), load(targets, at + s)
        c, d = load(targets, at + 2 * s), load(targets, at + 3 * s)
        for m in range(k):
            source, factor = offset_pointer(tile, m * TILE_ROW_COUNT), coupling[j * k + m]
            a, b = (
                multiply_add(load(source, 0), factor, a),
                multiply_add(load(source, s), factor, b),
            )
            c = multiply_add(load(source, 2 * s), factor, c)
            d = multiply_add(load(source, 3 * s), factor, d)
        value, change = _store_clipped(tile, at, a)
        excess0 += (change - value * tol) * norms[j]
        value, change = _store_clipped(tile, at + s, b)
        excess1 += (change - value * tol) * norms[j]
        value, change = _store_clipped(tile, at + 2 * s, c)
        excess2 += (change - value * tol) * norms[j]
        value, change = _store_clipped(tile, at + 3 * s, d)
        excess3 += (change - value * tol) * norms[j]
    mask = mask_not_greater(excess0, 0.0) & mask_not_greater(excess1, 0.0)
    return mask & mask_not_greater(excess2, 0.0) & mask_not_greater(excess3, 0.0) == 2**s - 1


@kernel
def sweep_coordinates(
    gram: FloatArray,
    products: FloatArray,
    penalty: tuple[float, float],
    max_sweeps: int,
    tol: float,
    factor: FloatArray,
) -> float:
    """Improve each row w >= 0 of `factor` for ``w @ gram @ w / 2 - w @ products[i]`` plus the L1
    and L2 `penalty`, by coordinate descent. Return the sum of ``w @ products[i]``.

    Vectors run across rows, so that no component count leaves lanes idle.
    """
    (n, k), (l1, l2) = factor.shape, penalty
    workspace = np.zeros((2 * k + 1) * TILE_ROW_COUNT + k * k + k)
    norms, tile = np.empty(k), align_pointer(workspace)
    targets = offset_pointer(tile, k * TILE_ROW_COUNT)
    coupling = offset_pointer(targets, k * TILE_ROW_COUNT)
    inverses = offset_pointer(coupling, k * k)
    for j in range(k):
        norms[j] = np.sqrt(gram[j, j] + l2)
        inverses[j] = 1 / (gram[j, j] + l2) if norms[j] else 0.0
        for m in range(k):
            coupling[j * k + m] = -gram[j, m] * inverses[j] * (m != j)
    total = 0.0
    for first in range(0, n, TILE_ROW_COUNT):
        row_count = min(TILE_ROW_COUNT, n - first)
        rows, row_products = offset_pointer(factor, first * k), offset_pointer(products, first * k)
        for i in range(row_count):
            for j in range(k):
                tile[j * TILE_ROW_COUNT + i] = rows[i * k + j]
                targets[j * TILE_ROW_COUNT + i] = (row_products[i * k + j] - l1) * inverses[j]
        for _ in range(max_sweeps):
            if _sweep_tile(coupling, norms, targets, tile, tol):
                break
        for i in range(row_count):
            row_total = 0.0
            for j in range(k):
                rows[i * k + j] = value = tile[j * TILE_ROW_COUNT + i]
                row_total += value * row_products[i * k + j]
            total += row_total
    keep_alive(workspace)
    return total


@kernel
def extrapolate_factor(
    factor: FloatArray, previous: FloatArray, momentum: float, min_ratio: float
) -> None:
    """Copy `factor` to `previous`, and extend its step, to at least `min_ratio` of its value."""
    values, previous_values = offset_pointer(factor, 0), offset_pointer(previous, 0)
    for i in range(factor.size):
        value = values[i]
        values[i] = max(value + momentum * (value - previous_values[i]), min_ratio * value)
        previous_values[i] = value


@kernel
def compute_predictions(
    entries: CSRArrays, factor: FloatArray, other: FloatArray, floor: float, out: FloatArray
) -> None:
    """Set `out` to ``factor @ other.T`` at the stored `entries`, but at least to `floor`."""
    (indptr, columns, _), k = get_entry_pointers(entries), factor.shape[1]
    lane_count = get_lane_count(out)
    tail = (k - 1) // lane_count * lane_count
    for i in range(len(factor)):
        row = offset_pointer(factor, i * k)
        row_tail = load_first(row, tail, k - tail)
        for p in range(indptr[i], indptr[i + 1]):
            other_row = offset_pointer(other, columns[p] * k)
            total = row_tail * load_first(other_row, tail, k - tail)
            for j in range(0, tail, lane_count):
                total = multiply_add(load(row, j), load(other_row, j), total)
            out[p - indptr[0]] = max(sum_lanes(total), floor)


@kernel
def scale_factor(
    negative: FloatArray,
    positive: FloatArray,
    penalty: tuple[float, float],
    exponent: float,
    column_sums: FloatArray,
    min_share: float,
    factor: FloatArray,
) -> None:
    """Multiply `factor` by ``(negative / positive)**exponent``, which overwrites `negative`.

    The gradient of the L1 and L2 `penalty` is added to `positive`, of which a single row serves all
    rows. Weighted by `column_sums`, a positive product is at least `min_share` of its row's sum.
    """
    (n, k), (l1, l2) = factor.shape, penalty
    floors, repeated = np.empty(k), np.empty(TILE_ROW_COUNT * k)
    for j in range(k):
        floors[j] = min_share / column_sums[j] if column_sums[j] > 0 else 0.0
        for i in range(TILE_ROW_COUNT):
            repeated[i * k + j] = positive[0, j]
    for first in range(0, n * k, repeated.size):  # long loops, which LLVM vectorizes
        ratios, values = offset_pointer(negative, first), offset_pointer(factor, first)
        terms = offset_pointer(repeated, 0)
        if len(positive) == n:
            terms = offset_pointer(positive, first)
        size = min(repeated.size, n * k - first)
        for i in range(size):
            divisor = terms[i] + (l1 + l2 * values[i])
            ratios[i] /= divisor if divisor > 0 else np.inf
        for i in range(size if exponent != 1 else 0):
            ratios[i] **= exponent
        for i in range(size):
            values[i] *= ratios[i]
        for row in range(0, size, k):
            total = 0.0
            for j in range(k):
                total += values[row + j] * column_sums[j]
            for j in range(k):
                value = values[row + j]
                values[row + j] = max(value, total * floors[j]) if value > 0 else 0.0
