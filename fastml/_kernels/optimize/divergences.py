"""The beta-divergence of a dense X from a product of two factors, which is never stored."""

import numpy as np

from ..aliases import FloatArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..cpu import LINE_BYTES, TILE_DEPTH, TILE_SIDE
from ..elementary import exp, log
from ..lifetime import keep_alive
from ..packing import align_pointer
from ..tile import make_matmul_tile
from ..vector import get_lane_count, load, offset_pointer, select_if_less, store

_CHUNK_SIZE = 48  # columns of X; a multiple of TILE_DEPTH
_multiply_tile = make_matmul_tile(TILE_DEPTH)


@inline_helper
def _compute_divergence(value: Vector, prediction: Vector, beta: float) -> Vector:
    if beta == 2:
        return (value - prediction) * (value - prediction) * 0.5
    ratio = value / prediction
    log_ratio = log(select_if_less(0, ratio, ratio, 1))
    if beta == 1:
        return value * log_ratio + (prediction - value)
    if beta == 0:
        return ratio - 1 - log_ratio
    power = select_if_less(0, ratio, exp(log_ratio * beta), 0)
    return exp(log(prediction) * beta) * (power - 1 - (ratio - 1) * beta) / (beta * (beta - 1))


@inline_helper
def _copy_panel(
    source: Pointer, strides: tuple[int, int], shape: tuple[int, int], height: int, out: Pointer
) -> None:
    """Copy a block of `shape` to the column-major `out`, whose columns have `height` values."""
    if strides[0] == 1 and shape[0] == height:
        for j in range(shape[1]):
            for i in range(0, height, get_lane_count(out)):
                store(out, j * height + i, load(source, j * strides[1] + i))
    else:
        for i in range(shape[0]):
            for j in range(shape[1]):
                out[j * height + i] = source[i * strides[0] + j * strides[1]]


@inline_helper
def _load_prediction(predictions: Pointer, index: int, floor: float) -> Vector:
    prediction = load(predictions, index)
    return select_if_less(prediction, floor, floor, prediction)


@inline_helper
def _transform_panels(
    values: Pointer, predictions: Pointer, size: int, beta: float, floor: float, term_count: int
) -> None:
    """Replace the panels by their terms. The CPU overlaps the iterations of short loops."""
    indices = range(0, size, get_lane_count(values))
    if term_count == 0:
        for i in indices:
            prediction = _load_prediction(predictions, i, floor)
            store(values, i, _compute_divergence(load(values, i), prediction, beta))
        return
    for i in indices:
        store(values, i, load(values, i) / _load_prediction(predictions, i, floor))
    if term_count == 1:
        return
    if beta == 0:
        for i in indices:
            store(predictions, i, 1 / _load_prediction(predictions, i, floor))
    else:
        for i in indices:
            store(predictions, i, log(_load_prediction(predictions, i, floor)) * (beta - 1))
        for i in indices:
            store(predictions, i, exp(load(predictions, i)))
    for i in indices:
        store(values, i, load(values, i) * load(predictions, i))


@kernel
def sum_divergence_terms(
    X: FloatArray,
    strides: tuple[int, int],
    factor: FloatArray,
    other: FloatArray,
    beta: float,
    floor: float,
    out: FloatArray,
) -> float:
    """Compare the flat `X` with ``P = max(factor @ other.T, floor)``, in the dtype of `X`.

    Set ``out[0] = (X * P**(beta - 2)) @ other``, and any ``out[1] = P**(beta - 1) @ other``.
    If `out` is empty, return the divergence instead.
    """
    (n, k), d, term_count = factor.shape, len(other), len(out)
    lane_count, padded_k = get_lane_count(X), -(-k // TILE_DEPTH) * TILE_DEPTH
    height = TILE_SIDE * lane_count
    right = np.zeros((d + TILE_DEPTH, k), X.dtype)
    transposed = np.zeros(d * padded_k, X.dtype)  # chunk by chunk
    for c in range(d):
        start = c - c % _CHUNK_SIZE
        for j in range(k):
            right[c, j] = other[c, j]
            transposed[start * padded_k + j * min(_CHUNK_SIZE, d - start) + c - start] = other[c, j]
    workspace = np.zeros(2 * height * (padded_k + _CHUNK_SIZE) + LINE_BYTES, X.dtype)
    left, sums = align_pointer(workspace), np.empty((2, k * height))
    products, values = (
        offset_pointer(left, height * padded_k),
        offset_pointer(left, 2 * height * padded_k),
    )
    predictions, total = offset_pointer(values, height * _CHUNK_SIZE), 0.0
    for first in range(0, n, height):
        row_count = min(height, n - first)
        for i in range(row_count):
            for j in range(k):
                left[j * height + i] = factor[first + i, j]
        sums[:] = 0.0
        for start in range(0, d, _CHUNK_SIZE):
            size = min(_CHUNK_SIZE, d - start)
            source = offset_pointer(X, first * strides[0] + start * strides[1])
            _copy_panel(source, strides, (row_count, size), height, values)
            for c in range(0, size, TILE_DEPTH):
                target = offset_pointer(predictions, c * height)
                _multiply_tile(
                    left, height, k, offset_pointer(right, (start + c) * k), target, height
                )
            _transform_panels(values, predictions, size * height, beta, floor, term_count)
            for term in range(term_count):
                panel = offset_pointer(values, term * height * _CHUNK_SIZE)
                for j in range(0, k, TILE_DEPTH):
                    matrix = offset_pointer(transposed, start * padded_k + j * size)
                    target = offset_pointer(products, j * height)
                    _multiply_tile(panel, height, size, matrix, target, height)
                term_sums = offset_pointer(sums, term * k * height)
                for i in range(k * height):
                    term_sums[i] += products[i]
            for c in range(0 if term_count else size):
                for i in range(height):
                    sums[0, i] += values[c * height + i]
        for i in range(row_count):
            total += sums[0, i]
            for term in range(term_count):
                for j in range(k):
                    out[term, first + i, j] = sums[term, j * height + i]
    keep_alive(workspace, right, transposed)
    return total
