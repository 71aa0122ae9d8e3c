"""SMACOF iterations: distances, stress and Guttman transform in one pass over `targets`.

`points` and `updates` have one row per axis, with LANES padding columns. A pair at distance d with
target t adds t / d times its coordinate difference to the update of each point.
"""

import math

import numpy as np

from ..aliases import FloatArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..cpu import VECTOR_BYTES
from ..elementary import sqrt
from ..lifetime import keep_alive
from ..parallel import Schedule, make_parallel_sum
from ..vector import (
    broadcast_scalar,
    get_address,
    load,
    load_first,
    multiply_add,
    offset_pointer,
    select_if_less,
    store,
    sum_lanes,
)

LANES = VECTOR_BYTES // 8
# Added to the difference on axis 0, where it rounds away unless two points coincide. Coincident
# points then have a direction to separate in, and no distance is 0.
TIE_BREAK_OFFSET = 2.0**-500
_LANE_INDICES = np.arange(float(LANES))
_ROW_COST = 128  # the overhead of a row, in pairs


@inline_helper
def _compute_difference(point: Pointer, points: Pointer, axis: int, stride: int, j: int) -> Vector:
    difference = point[axis * stride] - load(points, axis * stride + j)
    return difference + TIE_BREAK_OFFSET if axis == 0 else difference


@inline_helper
def _add_row_updates(
    point: Pointer,
    targets: Pointer,
    point_count: int,
    points: FloatArray,
    k: int,
    sums: Pointer,
    out: Pointer | None,
) -> tuple[float, float]:
    """Compute the updates between `point` and the first `point_count` of `points`.

    `point` has the stride of `points`. Its update is written to `sums`, one vector per axis, and
    the other updates are added to `out`. If `out` is None, a negative target is a missing value.
    Returns the sums of squared errors and of squared distances.
    """
    stride = points.shape[1]
    stress = sum_of_squares = zero = broadcast_scalar(0, points)
    for axis in range(k):
        store(sums, axis * LANES, zero)
    for j in range(0, point_count, LANES):
        squared = zero
        for axis in range(k):
            difference = _compute_difference(point, points, axis, stride, j)
            squared = multiply_add(difference, difference, squared)
        padded_distance = sqrt(squared)
        if j + LANES <= point_count:
            target, distance = load(targets, j), padded_distance - TIE_BREAK_OFFSET
        else:
            target = load_first(targets, j, point_count - j)
            distance = select_if_less(
                load(_LANE_INDICES, 0), point_count - j, padded_distance - TIE_BREAK_OFFSET, 0
            )
        if out is None:
            target = select_if_less(target, 0, distance, target)
        ratio, error = target / padded_distance, target - distance
        stress, sum_of_squares = (
            multiply_add(error, error, stress),
            multiply_add(distance, distance, sum_of_squares),
        )
        for axis in range(k):
            update = _compute_difference(point, points, axis, stride, j) * ratio
            store(sums, axis * LANES, load(sums, axis * LANES) + update)
            if out is not None:
                store(out, axis * stride + j, load(out, axis * stride + j) - update)
    return sum_lanes(stress), sum_lanes(sum_of_squares)


@inline_helper
def _dispatch_row_updates(
    point: Pointer,
    targets: Pointer,
    point_count: int,
    points: FloatArray,
    sums: Pointer,
    out: Pointer | None,
) -> tuple[float, float]:
    if len(points) == 2:  # a constant lets the compiler unroll the axes
        return _add_row_updates(point, targets, point_count, points, 2, sums, out)
    if len(points) == 3:
        return _add_row_updates(point, targets, point_count, points, 3, sums, out)
    return _add_row_updates(point, targets, point_count, points, len(points), sums, out)


@inline_helper
def _find_row(n: int, part: int) -> int:
    """Return the first row of `part`, of n parts of the lower triangle with equal cost."""
    return int(math.sqrt((n + 2 * _ROW_COST) * part + _ROW_COST**2)) - _ROW_COST


@inline_helper
def _sum_pairs(
    start: int, stop: int, out: FloatArray, targets: FloatArray, points: FloatArray
) -> None:
    n, k = len(targets), len(points)
    workspace = np.zeros(points.size + (k + 1) * LANES)
    first = -get_address(workspace) // 8 % LANES  # aligns the vectors
    updates, sums = offset_pointer(workspace, first), offset_pointer(workspace, first + points.size)
    stress = sum_of_squares = 0.0
    for i in range(_find_row(n, start), _find_row(n, stop)):
        row = _dispatch_row_updates(
            offset_pointer(points, i), offset_pointer(targets, i * n), i, points, sums, updates
        )
        stress, sum_of_squares = stress + row[0], sum_of_squares + row[1]
        for axis in range(k):
            updates[axis * points.shape[1] + i] += sum_lanes(load(sums, axis * LANES))
    for index in range(0, points.size, LANES):
        store(out, index, load(updates, index))
    out[-2], out[-1] = stress, sum_of_squares
    keep_alive(workspace)


_sum_pairs_in_parallel = make_parallel_sum(_sum_pairs)


@kernel
def sum_pair_gradients(
    targets: FloatArray, points: FloatArray, schedule: Schedule, start: int, stop: int
) -> FloatArray:
    """Return the flat updates, then the stress and the sum of squared distances.

    `start` and `stop` select among n parts of equal cost in the lower triangle of `targets`.
    """
    out = np.empty(points.size + 2)
    _sum_pairs_in_parallel(schedule, start, stop, out, (targets, points))
    return out


@kernel
def embed_new_points(
    targets: FloatArray,
    points: FloatArray,
    initial_points: FloatArray,
    tolerance: float,
    max_steps: int,
    workspace: FloatArray,
    out: FloatArray,
) -> None:
    """For each row of `targets`, minimize a new point's stress against the centered `points`.

    The search starts at the best of `initial_points`, of shape (starts, rows, axes), and stops at a
    step of at most `tolerance`. `workspace` has the size of `points` plus one vector per axis.
    """
    (k, stride), n = points.shape, targets.shape[1]
    point, sums = offset_pointer(workspace, 0), offset_pointer(workspace, k * stride)
    for i in range(len(targets)):
        row, min_stress = offset_pointer(targets, i * n), np.inf
        for start in range(len(initial_points)):
            for axis in range(k):
                point[axis * stride] = initial_points[start, i, axis]
            stress = _dispatch_row_updates(point, row, n, points, sums, None)[0]
            if stress < min_stress or start == 0:
                min_stress = stress
                for axis in range(k):
                    out[i, axis] = sum_lanes(load(sums, axis * LANES)) / n
        for _ in range(max_steps):
            for axis in range(k):
                point[axis * stride] = out[i, axis]
            _dispatch_row_updates(point, row, n, points, sums, None)
            squared_step = 0.0
            for axis in range(k):
                out[i, axis] = sum_lanes(load(sums, axis * LANES)) / n
                squared_step += (out[i, axis] - point[axis * stride]) ** 2
            if math.sqrt(squared_step) <= tolerance:
                break
