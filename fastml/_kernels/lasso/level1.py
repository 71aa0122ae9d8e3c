"""Vectorized level-1 BLAS operations, and the proximal step of one coordinate."""

from ..aliases import FloatArray, Pointer
from ..compile import inline_helper
from ..vector import (
    broadcast_scalar,
    get_lane_count,
    load,
    multiply_add,
    offset_pointer,
    store,
    sum_lanes,
)


@inline_helper
def get_row(matrix: FloatArray, row: int, column: int) -> Pointer:
    """Return a pointer to ``matrix[row, column]``."""
    return offset_pointer(matrix, row * matrix.shape[1] + column)


@inline_helper
def add_scaled(target: Pointer, source: Pointer, factor: float, length: int) -> None:
    """Add ``factor * source`` to `target`."""
    lane_count = get_lane_count(target)
    stop = length & -(2 * lane_count)
    for i in range(0, stop, 2 * lane_count):
        k = i + lane_count
        first = multiply_add(load(source, i), factor, load(target, i))
        second = multiply_add(load(source, k), factor, load(target, k))
        store(target, i, first)
        store(target, k, second)
    if length & lane_count:
        store(target, stop, multiply_add(load(source, stop), factor, load(target, stop)))
        stop += lane_count
    for i in range(stop, length):
        target[i] += factor * source[i]


@inline_helper
def compute_dot(a: Pointer, b: Pointer, length: int) -> float:
    lane_count = get_lane_count(a)
    unrolled_stop, stop = length & -(4 * lane_count), length & -lane_count
    p = q = r = s = broadcast_scalar(0, a)
    for i in range(0, unrolled_stop, 4 * lane_count):
        p = multiply_add(load(a, i), load(b, i), p)
        q = multiply_add(load(a, i + lane_count), load(b, i + lane_count), q)
        r = multiply_add(load(a, i + 2 * lane_count), load(b, i + 2 * lane_count), r)
        s = multiply_add(load(a, i + 3 * lane_count), load(b, i + 3 * lane_count), s)
    for i in range(unrolled_stop, stop, lane_count):
        p = multiply_add(load(a, i), load(b, i), p)
    total = 0.0
    for i in range(stop, length):
        total += a[i] * b[i]
    return total + sum_lanes((p + q) + (r + s))


@inline_helper
def update_and_multiply(
    target: Pointer, source: Pointer, factor: float, other: Pointer, length: int
) -> float:
    """Do `add_scaled`, and return the dot product of the result with `other`."""
    lane_count = get_lane_count(target)
    stop = length & -(2 * lane_count)
    p = q = broadcast_scalar(0, target)
    for i in range(0, stop, 2 * lane_count):
        k = i + lane_count
        first = multiply_add(load(source, i), factor, load(target, i))
        second = multiply_add(load(source, k), factor, load(target, k))
        p, q = multiply_add(first, load(other, i), p), multiply_add(second, load(other, k), q)
        store(target, i, first)
        store(target, k, second)
    total = 0.0
    for i in range(stop, length):
        target[i] += factor * source[i]
        total += target[i] * other[i]
    return total + sum_lanes(p + q)


@inline_helper
def rotate_pair(a: Pointer, b: Pointer, cosine: float, sine: float, length: int) -> None:
    """Apply a Givens rotation to `a` and `b`."""
    lane_count = get_lane_count(a)
    stop = length & -lane_count
    for i in range(0, stop, lane_count):
        u, v = load(a, i), load(b, i)
        store(a, i, multiply_add(u, cosine, v * sine))
        store(b, i, multiply_add(v, cosine, u * -sine))
    for i in range(stop, length):
        a[i], b[i] = cosine * a[i] + sine * b[i], cosine * b[i] - sine * a[i]


@inline_helper
def compute_violation(coef: float, correlation: float, l1: float, positive: bool) -> float:
    """Return the optimality violation of `coef`, whose negative gradient is `correlation`."""
    if coef == 0:
        return (correlation if positive else abs(correlation)) - l1
    return abs(correlation - (l1 if coef > 0 else -l1))


@inline_helper
def minimize_coordinate(
    coef: float, correlation: float, curvature: float, l1: float, positive: bool
) -> float:
    """Return the minimizer along one coordinate, by soft thresholding."""
    value = coef * curvature + correlation
    if value > l1:
        return (value - l1) / curvature
    return (value + l1) / curvature if value < -l1 and not positive else 0.0
