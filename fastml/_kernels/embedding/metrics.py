"""The distances of UMAP's output metrics and their gradients, with one pair of points per lane.

Pairs are float64, in blocks of `BLOCK_SIZE` columns. The rows of a block are the axes of x, those
of y, those of the gradient at x, and the distance. Kernels call a metric through its address, so
that a user's function compiles nothing else. It may overwrite x and y. Its `options` are the kind
of metric, a scalar, and weights.
"""

import math

import numpy as np
from numba import types

from ..aliases import FloatArray, Pointer, Vector
from ..compile import compile_callback, inline_helper, kernel
from ..elementary import cos, exp, log, sin, sqrt
from ..strided_blocks import call_address
from ..vector import (
    broadcast_scalar,
    get_lane_count,
    load,
    offset_pointer,
    select_if_less,
    store,
)

type Pairs = tuple[Pointer, Pointer, Pointer, int]  # x, y, the gradient, and the size of each

BLOCK_SIZE = 32  # points; several vectors, whose dependency chains overlap
CALLBACK_TYPES = types.CPointer(types.float64), types.CPointer(types.float64), types.int64
MANHATTAN, CHEBYSHEV, MINKOWSKI, SEUCLIDEAN, MAHALANOBIS, CANBERRA, BRAYCURTIS = range(7)
COSINE, CORRELATION, HELLINGER, SOFTMAX_HELLINGER, SYMMETRIC_KL = range(7, 12)
HAVERSINE, HYPERBOLOID, DIAGONAL_ENERGY, GAUSSIAN_ENERGY = range(12, 16)
_EPSILON = 1e-12  # keeps 0 / 0 at 0
_LOG_2_PI = math.log(2 * math.pi)


@inline_helper
def _get_sign(x: Vector) -> Vector:
    return select_if_less(0, x, 1, select_if_less(x, 0, -1, x))


@inline_helper
def _get_maximum(x: Vector, y: Vector | float) -> Vector:
    return select_if_less(x, y, y, x)


@inline_helper
def _scale_rows(rows: Pointer, size: int, factor: Vector) -> None:
    for i in range(0, size, BLOCK_SIZE):
        store(rows, i, load(rows, i) * factor)


@inline_helper
def _sum_rows(rows: Pointer, size: int) -> Vector:
    total = load(rows, 0)
    for i in range(BLOCK_SIZE, size, BLOCK_SIZE):
        total += load(rows, i)
    return total


@inline_helper
def _sum_squares(rows: Pointer, size: int) -> Vector:
    total = broadcast_scalar(0, rows)
    for i in range(0, size, BLOCK_SIZE):
        total += load(rows, i) * load(rows, i)
    return total


@inline_helper
def _measure_manhattan(pairs: Pairs, kind: int) -> Vector:
    """Canberra divides each term by a sum of coordinates, and Bray-Curtis divides their total."""
    x, y, gradient, size = pairs
    distance, total = broadcast_scalar(0, x), broadcast_scalar(_EPSILON, x)
    for i in range(0, size, BLOCK_SIZE):
        u, v = load(x, i), load(y, i)
        term, slope = abs(u - v), _get_sign(u - v)
        if kind == CANBERRA:
            scale = 1 / (abs(u) + abs(v) + _EPSILON)
            term, slope = term * scale, (slope - term * scale * _get_sign(u)) * scale
        distance, total = distance + term, total + abs(u + v)
        store(gradient, i, slope)
    if kind == BRAYCURTIS:
        distance /= total
        for i in range(0, size, BLOCK_SIZE):
            slope = load(gradient, i) - distance * _get_sign(load(x, i) + load(y, i))
            store(gradient, i, slope / total)
    return distance


@inline_helper
def _measure_chebyshev(pairs: Pairs) -> Vector:
    (x, y, gradient, size), distance = pairs, broadcast_scalar(0, pairs[0])
    for i in range(0, size, BLOCK_SIZE):
        distance = _get_maximum(distance, abs(load(x, i) - load(y, i)))
    for i in range(0, size, BLOCK_SIZE):
        difference = load(x, i) - load(y, i)
        store(gradient, i, select_if_less(abs(difference), distance, 0, _get_sign(difference)))
    return distance


@inline_helper
def _measure_minkowski(pairs: Pairs, power: float, weights: Pointer) -> Vector:
    x, y, gradient, size = pairs
    scale, total = _measure_chebyshev(pairs) + _EPSILON, broadcast_scalar(1e-300, x)
    for i in range(0, size, BLOCK_SIZE):
        ratio = (load(x, i) - load(y, i)) / scale  # so that no power overflows
        slope = exp(log(abs(ratio) + 1e-300) * (power - 1)) * weights[i // BLOCK_SIZE]
        total += slope * abs(ratio)
        store(gradient, i, slope * _get_sign(ratio))
    norm = exp(log(total) / power)
    _scale_rows(gradient, size, norm / total)
    return scale * norm


@inline_helper
def _measure_quadratic_form(pairs: Pairs, weights: Pointer, is_diagonal: bool) -> Vector:
    """`weights` holds a symmetric matrix, or the reciprocals of a diagonal one."""
    (x, y, gradient, size), squared = pairs, broadcast_scalar(0, pairs[0])
    for i in range(0, size, BLOCK_SIZE):
        difference, product = load(x, i) - load(y, i), broadcast_scalar(0, x)
        if is_diagonal:
            product = difference * (1 / weights[i // BLOCK_SIZE])
        for j in range(0, 0 if is_diagonal else size, BLOCK_SIZE):
            index = (i // BLOCK_SIZE * size + j) // BLOCK_SIZE
            product += (load(x, j) - load(y, j)) * weights[index]
        squared += difference * product
        store(gradient, i, product)
    distance = sqrt(_get_maximum(squared, 0))
    _scale_rows(gradient, size, 1 / (distance + _EPSILON))
    return distance


@inline_helper
def _measure_cosine(pairs: Pairs, kind: int) -> Vector:
    """Correlation centers the points. Hellinger takes their roots, and the root of the result."""
    x, y, gradient, size = pairs
    for z in x, y:
        shift = load(z, 0)
        if kind == CORRELATION:
            shift = _sum_rows(z, size) * (BLOCK_SIZE / size)
        for i in range(0, size if kind == SOFTMAX_HELLINGER else 0, BLOCK_SIZE):
            shift = _get_maximum(shift, load(z, i))
        for i in range(0, size, BLOCK_SIZE):
            if kind == CORRELATION:
                store(z, i, load(z, i) - shift)
            elif kind == HELLINGER:
                store(z, i, sqrt(load(z, i)))
            elif kind == SOFTMAX_HELLINGER:
                store(z, i, exp((load(z, i) - shift) * 0.5))
    scale = 1 / (sqrt(_sum_squares(x, size)) + _EPSILON)
    other_scale = 1 / (sqrt(_sum_squares(y, size)) + _EPSILON)
    for i in range(0, size, BLOCK_SIZE):
        store(gradient, i, load(x, i) * scale - load(y, i) * other_scale)
    cosine = _sum_squares(gradient, size) * 0.5
    distance = sqrt(cosine) if kind >= HELLINGER else cosine
    for i in range(0, size, BLOCK_SIZE):
        u = load(x, i)
        slope = (load(gradient, i) - cosine * u * scale) * scale
        if kind >= HELLINGER:
            slope /= 4 * distance * u + _EPSILON
        store(gradient, i, slope * u * u if kind == SOFTMAX_HELLINGER else slope)
    return distance


@inline_helper
def _measure_symmetric_kl(pairs: Pairs, shift: float) -> Vector:
    x, y, gradient, size = pairs
    scale = 1 / (_sum_rows(x, size) + shift * size / BLOCK_SIZE)
    other_scale = 1 / (_sum_rows(y, size) + shift * size / BLOCK_SIZE)
    distance = mean_slope = broadcast_scalar(0, x)
    for i in range(0, size, BLOCK_SIZE):
        p, q = (load(x, i) + shift) * scale, (load(y, i) + shift) * other_scale
        ratio = q / p
        log_ratio = log(ratio)
        slope = (log_ratio + ratio) * -0.5
        distance, mean_slope = distance + (q - p) * log_ratio * 0.5, mean_slope + slope * p
        store(gradient, i, slope)
    for i in range(0, size, BLOCK_SIZE):
        store(gradient, i, (load(gradient, i) - mean_slope) * scale)
    return distance


@inline_helper
def _measure_haversine(pairs: Pairs) -> Vector:
    """The coordinates are the polar angle and the longitude."""
    x, y, gradient, _ = pairs
    angle, longitude = load(x, 0), (load(x, BLOCK_SIZE) - load(y, BLOCK_SIZE)) * 0.5
    half = (angle - load(y, 0)) * 0.5
    sine, half_sine, longitude_sine = sin(angle), sin(half), sin(longitude)
    weighted = sin(load(y, 0)) * longitude_sine
    haversine = half_sine * half_sine + sine * weighted * longitude_sine
    opposite, adjacent = sqrt(_get_maximum(haversine, 0)), sqrt(_get_maximum(1 - haversine, 0))
    scale = 1 / (opposite * adjacent + _EPSILON)
    store(gradient, 0, (half_sine * cos(half) + cos(angle) * weighted * longitude_sine) * scale)
    store(gradient, BLOCK_SIZE, sine * weighted * cos(longitude) * scale)
    # The series of the arctangent, for the tangent of an eighth of the distance.
    tangent, series = opposite / (1 + adjacent + sqrt(2 + 2 * adjacent)), broadcast_scalar(0, x)
    for degree in range(17, 0, -2):
        series = 8 / degree - series * (tangent * tangent)
    return series * tangent


@inline_helper
def _measure_hyperboloid(pairs: Pairs) -> Vector:
    """The coordinates omit the height ``sqrt(1 + |x|²)``."""
    x, y, gradient, size = pairs
    height = sqrt(1 + _sum_squares(x, size))
    rise = height - sqrt(1 + _sum_squares(y, size))
    excess, slope = -rise * rise, rise / height
    for i in range(0, size, BLOCK_SIZE):
        difference = load(x, i) - load(y, i)
        excess += difference * difference
        store(gradient, i, difference - slope * load(x, i))
    excess = _get_maximum(excess, 0) * 0.5  # cosh(distance) - 1
    sinh = sqrt(excess * (excess + 2))
    _scale_rows(gradient, size, 1 / (sinh + _EPSILON))
    return log(1 + excess + sinh)


@inline_helper
def _measure_diagonal_energy(pairs: Pairs) -> Vector:
    """The coordinates are a Gaussian's mean, and one variance or that of each axis."""
    x, y, gradient, size = pairs
    energy, determinant = broadcast_scalar(0, x), broadcast_scalar(1, x)
    for j in 2 * BLOCK_SIZE, size - BLOCK_SIZE:
        store(gradient, j, energy)
    for i, j in (0, 2 * BLOCK_SIZE), (BLOCK_SIZE, size - BLOCK_SIZE):
        difference, variance = load(x, i) - load(y, i), abs(load(x, j)) + abs(load(y, j)) + 1e-6
        scaled = difference / variance
        energy, determinant = energy + scaled * difference, determinant * variance
        slope = (1 / variance - scaled * scaled) * 0.5 * _get_sign(load(x, j))
        store(gradient, i, scaled)
        store(gradient, j, load(gradient, j) + slope)
    return (energy + log(determinant)) * 0.5 + _LOG_2_PI


@inline_helper
def _read_covariance(z: Pointer) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    """Return the mean and half difference of the variances, and the rotation by twice the angle.

    The angle is folded into [-pi/2, pi/2]. The last value is the derivative of that map.
    """
    first, second = abs(load(z, 2 * BLOCK_SIZE)), abs(load(z, 3 * BLOCK_SIZE))
    sine, cosine = sin(load(z, 4 * BLOCK_SIZE)), cos(load(z, 4 * BLOCK_SIZE))
    mean, shear = (first + second) * 0.5, (first - second) * 0.5
    return mean, shear, 1 - 2 * sine * sine, 2 * sine * abs(cosine), _get_sign(cosine)


@inline_helper
def _measure_gaussian_energy(pairs: Pairs) -> Vector:
    """The coordinates are a Gaussian's mean, its two principal variances and their angle."""
    x, y, gradient, _ = pairs
    (mean, shear, cosine, sine, direction), other = _read_covariance(x), _read_covariance(y)
    # The sum of the covariances is [[t + r, s], [s, t - r]]. It maps (u, v) to (dx, dy).
    t = mean + other[0] + 1e-6
    r, s = shear * cosine + other[1] * other[2], shear * sine + other[1] * other[3]
    determinant = _get_maximum(t * t - r * r - s * s, _EPSILON)
    dx, dy = load(x, 0) - load(y, 0), load(x, BLOCK_SIZE) - load(y, BLOCK_SIZE)
    scale = 1 / determinant
    u, v = ((t - r) * dx - s * dy) * scale, ((t + r) * dy - s * dx) * scale
    t_slope = 2 * t * scale - u * u - v * v
    r_slope, s_slope = v * v - u * u - 2 * r * scale, -2 * (u * v + s * scale)
    shear_slope = r_slope * cosine + s_slope * sine
    store(gradient, 0, 2 * u)
    store(gradient, BLOCK_SIZE, 2 * v)
    for i, slope in (2 * BLOCK_SIZE, shear_slope), (3 * BLOCK_SIZE, -shear_slope):
        store(gradient, i, _get_sign(load(x, i)) * (t_slope + slope) * 0.5)
    store(gradient, 4 * BLOCK_SIZE, direction * 2 * shear * (s_slope * cosine - r_slope * sine))
    return dx * u + dy * v + log(determinant) + _LOG_2_PI


def measure_named_metric(block: Pointer, options: Pointer, axis_count: int) -> None:
    kind, size, weights = int(options[0]), axis_count * BLOCK_SIZE, offset_pointer(options, 2)
    for i in range(0, BLOCK_SIZE, get_lane_count(block)):
        x = offset_pointer(block, i)
        pairs = x, offset_pointer(x, size), offset_pointer(x, 2 * size), size
        if kind in (MANHATTAN, CANBERRA, BRAYCURTIS):
            distance = _measure_manhattan(pairs, kind)
        elif kind == CHEBYSHEV:
            distance = _measure_chebyshev(pairs)
        elif kind == MINKOWSKI:
            distance = _measure_minkowski(pairs, options[1], weights)
        elif kind in (SEUCLIDEAN, MAHALANOBIS):
            distance = _measure_quadratic_form(pairs, weights, kind == SEUCLIDEAN)
        elif COSINE <= kind <= SOFTMAX_HELLINGER:
            distance = _measure_cosine(pairs, kind)
        elif kind == SYMMETRIC_KL:
            distance = _measure_symmetric_kl(pairs, options[1])
        elif kind == HAVERSINE:
            distance = _measure_haversine(pairs)
        elif kind == HYPERBOLOID:
            distance = _measure_hyperboloid(pairs)
        elif kind == DIAGONAL_ENERGY:
            distance = _measure_diagonal_energy(pairs)
        else:
            distance = _measure_gaussian_energy(pairs)
        store(x, 3 * size, distance)


def get_named_metric_address() -> int:
    return compile_callback(measure_named_metric, *CALLBACK_TYPES).address


@kernel
def measure_pairs(
    address: int, options: FloatArray, queries: FloatArray, points: FloatArray, out: FloatArray
) -> None:
    """Set ``out[i, j]`` to the distance from ``queries[i]`` to ``points[j]``, and its gradient."""
    point_count, axis_count = points.shape
    block = np.empty((3 * axis_count + 1, BLOCK_SIZE))
    for row in range(len(queries)):
        for start in range(0, point_count, BLOCK_SIZE):
            for axis in range(axis_count):
                for i in range(BLOCK_SIZE):
                    block[axis, i] = queries[row, axis]
                    block[axis_count + axis, i] = points[min(start + i, point_count - 1), axis]
            call_address(address, block, options, axis_count)
            for i in range(min(BLOCK_SIZE, point_count - start)):
                out[row, start + i, 0] = block[3 * axis_count, i]
                for axis in range(axis_count):
                    out[row, start + i, 1 + axis] = block[2 * axis_count + axis, i]
