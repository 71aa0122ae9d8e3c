"""Local least-squares and eigenvalue problems on neighborhoods, one point per vector lane.

``offsets[feature, neighbor, lane]`` is a neighbor's coordinate minus that of its query point.
"""

import numpy as np

from ..aliases import FloatArray, IntArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..elementary import copy_sign, sqrt
from ..vector import (
    broadcast_scalar,
    get_lane_count,
    load,
    mask_not_greater,
    multiply_add,
    offset_pointer,
    select_if_less,
    store,
)

_EPS = np.finfo(np.float64).eps
_MAX_SWEEPS = 40
_FEATURE_BLOCK_SIZE = 32  # features per block, so that a block of offsets fits L1


@inline_helper
def _gather_offsets(
    queries: Pointer,
    points: Pointer,
    neighbors: IntArray,
    first: int,
    centered: bool,
    offsets: FloatArray,
) -> None:
    """Fill `offsets` for the queries from `first` on. Extra lanes repeat the last query."""
    feature_count, k, lane_count = offsets.shape
    for start in range(0, feature_count, _FEATURE_BLOCK_SIZE):
        for lane in range(lane_count):
            i = min(first + lane, len(neighbors) - 1)
            query = offset_pointer(queries, i * feature_count + start)
            for a in range(k):
                point = offset_pointer(points, neighbors[i, a] * feature_count + start)
                out = offset_pointer(offsets, (start * k + a) * lane_count + lane)
                for c in range(min(_FEATURE_BLOCK_SIZE, feature_count - start)):
                    out[c * k * lane_count] = point[c] - query[c]
    if centered:
        for c in range(feature_count):
            mean = broadcast_scalar(0.0, offsets)
            for a in range(k):
                mean += load(offsets, (c * k + a) * lane_count)
            mean /= k
            for a in range(k):
                index = (c * k + a) * lane_count
                store(offsets, index, load(offsets, index) - mean)


@inline_helper
def _compute_dot(values: Pointer, left: int, right: int, stride: int, vector_count: int) -> Vector:
    """Return the lanewise dot product of two sequences. Indices and `stride` count vectors."""
    result, lane_count = broadcast_scalar(0.0, values), get_lane_count(values)
    for index in range(vector_count):
        a = load(values, (left + index * stride) * lane_count)
        result = multiply_add(a, load(values, (right + index * stride) * lane_count), result)
    return result


@inline_helper
def _normalize_offsets(offsets: FloatArray) -> None:
    """Scale `offsets` to a sum of squares of 1 in each lane, unless that sum is 0."""
    vector_count = offsets.shape[0] * offsets.shape[1]
    sum_of_squares = _compute_dot(offsets, 0, 0, 1, vector_count)
    scale = select_if_less(0, sum_of_squares, 1 / sqrt(sum_of_squares), 0)
    for index in range(0, vector_count * get_lane_count(offsets), get_lane_count(offsets)):
        store(offsets, index, load(offsets, index) * scale)


@inline_helper
def _compute_gram(offsets: FloatArray, gram: Pointer) -> None:
    feature_count, k, lane_count = offsets.shape
    for start in range(0, feature_count, _FEATURE_BLOCK_SIZE):
        for a in range(k):
            for b in range(a + 1):
                product = _compute_dot(
                    offsets,
                    start * k + a,
                    start * k + b,
                    k,
                    min(_FEATURE_BLOCK_SIZE, feature_count - start),
                )
                if start:
                    product += load(gram, (a * k + b) * lane_count)
                store(gram, (a * k + b) * lane_count, product)
                store(gram, (b * k + a) * lane_count, product)


@kernel
def compute_barycenter_weights(
    queries: FloatArray, points: FloatArray, neighbors: IntArray, ridge: float, weights: FloatArray
) -> None:
    """Solve ``(G + ridge trace(G) I) w = 1`` for the Gram matrix G of each neighborhood."""
    k, lane_count = neighbors.shape[1], get_lane_count(points)
    offsets, factor = np.empty((points.shape[1], k, lane_count)), np.empty((k + 1, k, lane_count))
    solution = offset_pointer(factor, k * k * lane_count)
    for first in range(0, len(neighbors), lane_count):
        _gather_offsets(queries, points, neighbors, first, False, offsets)
        _normalize_offsets(offsets)
        _compute_gram(offsets, factor)
        # Cholesky factorization with an extra row of ones also does the forward substitution.
        for a in range(k):
            store(solution, a * lane_count, broadcast_scalar(1.0, offsets))
            pivot = (
                load(factor, (a * k + a) * lane_count)
                - _compute_dot(factor, a * k, a * k, 1, a)
                + ridge
            )
            inverse = 1 / sqrt(select_if_less(pivot, ridge, ridge, pivot))
            store(factor, (a * k + a) * lane_count, inverse)
            for b in range(a + 1, k + 1):
                index = (b * k + a) * lane_count
                store(
                    factor,
                    index,
                    (load(factor, index) - _compute_dot(factor, a * k, b * k, 1, a)) * inverse,
                )
        for a in range(k - 1, -1, -1):
            weight = load(solution, a * lane_count)
            for b in range(a + 1, k):
                weight -= load(factor, (b * k + a) * lane_count) * load(solution, b * lane_count)
            store(solution, a * lane_count, weight * load(factor, (a * k + a) * lane_count))
        for lane in range(min(lane_count, len(neighbors) - first)):
            for a in range(k):
                weights[first + lane, a] = factor[k, a, lane]


@inline_helper
def _rotate_rows(rows: FloatArray, a: int, b: int) -> bool:
    """Orthogonalize rows `a` and `b` by a Jacobi rotation. Return True if any lane changed."""
    _, k, lane_count = rows.shape
    u, v = offset_pointer(rows, a * k * lane_count), offset_pointer(rows, b * k * lane_count)
    uu = vv = uv = broadcast_scalar(0.0, rows)
    for index in range(0, k * lane_count, lane_count):
        x, y = load(u, index), load(v, index)
        uu, vv, uv = multiply_add(x, x, uu), multiply_add(y, y, vv), multiply_add(x, y, uv)
    # A row that consists of rounding errors would never converge.
    threshold = select_if_less(select_if_less(uu, vv, uu, vv), _EPS**2, 1, uu * vv * (k * _EPS**2))
    if mask_not_greater(uv * uv, threshold) == (1 << lane_count) - 1:
        return False
    half = (vv - uu) * 0.5
    tangent = uv / (half + copy_sign(sqrt(half * half + uv * uv), half))
    tangent = select_if_less(threshold, uv * uv, tangent, 0)
    cosine = 1 / sqrt(tangent * tangent + 1)
    sine = cosine * tangent
    for index in range(0, k * lane_count, lane_count):
        x, y = load(u, index), load(v, index)
        store(u, index, multiply_add(cosine, x, -sine * y))
        store(v, index, multiply_add(cosine, y, sine * x))
    return True


@kernel
def compute_principal_axes(
    queries: FloatArray, points: FloatArray, neighbors: IntArray, centered: bool, axes: FloatArray
) -> None:
    """Set ``axes[i]`` to orthogonal rows along the eigenvectors of Gram matrix i.

    With the trace scaled to 1, a row's norm is its eigenvalue if there are more features than
    neighbors, and the square root of the eigenvalue otherwise.
    """
    feature_count, k, lane_count = points.shape[1], neighbors.shape[1], get_lane_count(points)
    offsets = np.empty((feature_count, k, lane_count))
    rows = np.empty((k, k, lane_count)) if feature_count > k else offsets
    for first in range(0, len(neighbors), lane_count):
        _gather_offsets(queries, points, neighbors, first, centered, offsets)
        _normalize_offsets(offsets)
        if feature_count > k:
            _compute_gram(offsets, rows)
        for _ in range(_MAX_SWEEPS):
            rotated = False
            for a in range(len(rows)):
                for b in range(a + 1, len(rows)):
                    rotated |= _rotate_rows(rows, a, b)
            if not rotated:
                break
        for lane in range(min(lane_count, len(neighbors) - first)):
            for a in range(len(rows)):
                for b in range(k):
                    axes[first + lane, a, b] = rows[a, b, lane]
