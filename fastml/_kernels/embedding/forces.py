"""The attractive and repulsive forces of t-SNE, in float32.

For points at offset r, q = 1 / (1 + r²) and the similarity is w = q ** power. The *attraction* on a
point is Σ p q r over its edges in `graph`, and the *repulsion* is Σ w q r over all points. `graph`
is the three arrays of a CSR matrix, with `LANES` padding column indices at the end.
"""

import numpy as np

from ..aliases import CSRArrays, FloatArray, IntArray, Pointer, PointVector, Vector
from ..compile import inline_helper, kernel
from ..elementary import log, sqrt
from ..lifetime import keep_alive
from ..parallel import Schedule, make_parallel_sum
from ..vector import (
    load,
    load_first,
    multiply_add,
    offset_pointer,
    select_if_less,
    store,
    sum_lanes,
)
from .coordinate_vectors import (
    LANES,
    add_dot,
    add_scaled,
    broadcast_point,
    gather_points,
    make_zero_point,
    subtract_points,
)
from .kd_tree import (
    CENTER,
    COUNT,
    COVARIANCE,
    LEAF_SIZE,
    START,
    STOP,
    TRACE,
    get_field_offset,
    list_cells,
)

_MAX_STEP = 5.0
_TRANSFORM_ITERATIONS, _TRANSFORM_STARTS = 40, 8


@inline_helper
def _get_kernel_exponent(dims: tuple[int, ...]) -> float:
    """Return the exponent of a Student t kernel with max(len(dims) - 1, 1) degrees of freedom."""
    return max(len(dims), 2) / 2


@inline_helper
def _compute_similarity(q: Vector, dims: tuple[int, ...]) -> Vector:
    w = q * sqrt(q) if len(dims) > 1 and len(dims) % 2 else q
    for _ in range(len(dims) // 2 - 1):
        w *= q
    return w


@inline_helper
def _compute_attraction(
    point: PointVector,
    coordinates: Pointer,
    columns: Pointer,
    weights: Pointer,
    start: int,
    stop: int,
) -> tuple[PointVector, Vector]:
    """Return the attraction on one point and Σ p q, as partial sums in the lanes."""
    attraction = make_zero_point(point)
    curvature, vector_stop = attraction[0], stop - (stop - start) % LANES
    for edge in range(start, vector_stop, LANES):
        r = subtract_points(point, gather_points(coordinates, columns, edge, point))
        pq = load(weights, edge) / add_dot(1, r, r)
        attraction, curvature = add_scaled(attraction, pq, r), curvature + pq
    r = subtract_points(point, gather_points(coordinates, columns, vector_stop, point))
    pq = load_first(weights, vector_stop, stop - vector_stop) / add_dot(1, r, r)
    return add_scaled(attraction, pq, r), curvature + pq


@inline_helper
def _compute_far_repulsion(
    point: PointVector, cells: Pointer, far: Pointer, cell_count: int
) -> tuple[PointVector, Vector]:
    """Return the repulsion of the `far` cells and Σ w per lane, to second order in cell size."""
    axis_count, power, repulsion = len(point), _get_kernel_exponent(point), make_zero_point(point)
    similarity_sum = repulsion[0]
    for i in range(cell_count):
        cell = offset_pointer(cells, far[i])
        r = subtract_points(
            point, broadcast_point(cell, get_field_offset(CENTER, axis_count), point)
        )
        q = 1 / add_dot(1, r, r)
        w = _compute_similarity(q, point) * cell[COUNT]
        covariance_r = make_zero_point(point)
        for a in range(axis_count):
            covariance_r = add_scaled(
                covariance_r,
                r[a],
                broadcast_point(cell, get_field_offset(COVARIANCE + a, axis_count), point),
            )
        quadratic_form, wq = add_dot(0, r, covariance_r) * q, w * q
        similarity_sum += multiply_add(
            multiply_add(quadratic_form, 2 * power + 2, -cell[TRACE]) * power, wq, w
        )
        wqq = wq * q * (-2 * power - 2)
        radial = multiply_add(quadratic_form, -power - 2, cell[TRACE] * np.float32(0.5))
        repulsion = add_scaled(repulsion, multiply_add(radial, wqq, wq), r)
        repulsion = add_scaled(repulsion, wqq, covariance_r)
    return repulsion, similarity_sum


@inline_helper
def _compute_repulsion(
    point: PointVector,
    leaf_start: int,
    leaf_indices: Vector,
    tree: tuple[Pointer, Pointer, Pointer],
    lists: tuple[Pointer, Pointer, Pointer],
    counts: tuple[int, int],
) -> tuple[PointVector, Vector]:
    """Return the repulsion on the point in each lane, and Σ w.

    The points are the members `leaf_indices` of the leaf at `leaf_start`. Each is excluded from its
    own sum, because subtracting its term afterwards would cause cancellation.
    """
    nodes, cells, members = tree
    repulsion, similarity_sum = _compute_far_repulsion(point, cells, lists[0], counts[0])
    for i in range(counts[1]):
        start, stop = nodes[lists[1][i] + START], nodes[lists[1][i] + STOP]
        for j in range(start, stop):
            r = subtract_points(point, broadcast_point(members, j * len(point), point))
            q = 1 / add_dot(1, r, r)
            if start == leaf_start:
                q = select_if_less(abs(leaf_indices - (j - start)), 0.5, 0, q)
            w = _compute_similarity(q, point)
            repulsion, similarity_sum = add_scaled(repulsion, w * q, r), similarity_sum + w
    return repulsion, similarity_sum


@inline_helper
def _get_tree_pointers(
    tree: tuple[np.ndarray, ...], workspace: IntArray
) -> tuple[tuple[Pointer, ...], tuple[Pointer, ...]]:
    """Return raw pointers, because reference counts of arrays are contended between threads."""
    size = len(workspace) // 3
    lists = (
        offset_pointer(workspace, 0),
        offset_pointer(workspace, size),
        offset_pointer(workspace, 2 * size),
    )
    return (
        offset_pointer(tree[1], 0),
        offset_pointer(tree[2], 0),
        offset_pointer(tree[3], 0),
    ), lists


@inline_helper
def _allocate_workspace(tree: tuple[np.ndarray, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Allocate one task's buffers: cell lists, and leaf member indices followed by scratch."""
    indices = np.empty(2 * LEAF_SIZE + 2 * tree[3].shape[1], np.float32)
    for i in range(LEAF_SIZE):
        indices[i] = i
    return np.empty(3 * (len(tree[1]) + 2), np.int64), indices


@inline_helper
def _sum_repulsive_forces(
    first: int,
    last: int,
    coordinates: FloatArray,
    tree: tuple[np.ndarray, ...],
    angle: float,
    workspace: tuple[np.ndarray, ...],
    dims: tuple[int, ...],
    out: FloatArray,
) -> float:
    """Set `out` to the repulsion on members `first` to `last` (full leaves); return their Σ w."""
    order, axis_count, similarity_sum = tree[0], len(dims), 0.0
    pointers, lists = _get_tree_pointers(tree, workspace[0])
    nodes, cells, members = pointers
    index_pointer, lane_buffer = (
        offset_pointer(workspace[1], 0),
        offset_pointer(workspace[1], LEAF_SIZE),
    )
    low, high = (
        offset_pointer(lane_buffer, LEAF_SIZE),
        offset_pointer(lane_buffer, LEAF_SIZE + axis_count),
    )
    for leaf_start in range(first, last, LEAF_SIZE):
        stop = min(leaf_start + LEAF_SIZE, last)
        for a in range(axis_count):
            minimum = maximum = members[leaf_start * axis_count + a]
            for i in range(leaf_start, stop):
                minimum, maximum = (
                    min(minimum, members[i * axis_count + a]),
                    max(maximum, members[i * axis_count + a]),
                )
            low[a], high[a] = minimum, maximum
        counts = list_cells(nodes, cells, low, high, leaf_start, angle, lists, dims)
        for start in range(leaf_start, stop, LANES):
            point, leaf_indices = (
                gather_points(coordinates, order, start, dims),
                load(index_pointer, start - leaf_start),
            )
            repulsion, similarity_sums = _compute_repulsion(
                point, leaf_start, leaf_indices, pointers, lists, counts
            )
            for a in range(axis_count):
                store(lane_buffer, 0, repulsion[a])
                for lane in range(min(LANES, stop - start)):
                    out[order[start + lane], a] = lane_buffer[lane]
            similarity_sum += sum_lanes(
                select_if_less(leaf_indices, stop - leaf_start, similarity_sums, 0)
            )
    return similarity_sum


@inline_helper
def _sum_attractive_forces(
    first: int,
    last: int,
    coordinates: FloatArray,
    graph: CSRArrays,
    dims: tuple[int, ...],
    out: FloatArray,
) -> None:
    indptr, columns, weights = graph[0], offset_pointer(graph[1], 0), offset_pointer(graph[2], 0)
    for i in range(first, last):
        point = broadcast_point(coordinates, i * len(dims), dims)
        attraction, _ = _compute_attraction(
            point, offset_pointer(coordinates, 0), columns, weights, indptr[i], indptr[i + 1]
        )
        for a in range(len(dims)):
            out[i, a] = sum_lanes(attraction[a])


@inline_helper
def _sum_forces(
    first: int,
    last: int,
    sums: FloatArray,
    coordinates: FloatArray,
    graph: CSRArrays,
    tree: tuple[np.ndarray, ...],
    angle: float,
    dims: tuple[int, ...],
    out: FloatArray,
) -> None:
    _sum_attractive_forces(first, last, coordinates, graph, dims, out[0])
    workspace = _allocate_workspace(tree)
    sums[0] = _sum_repulsive_forces(first, last, coordinates, tree, angle, workspace, dims, out[1])
    keep_alive(workspace[0], workspace[1])


_sum_forces_in_parallel = make_parallel_sum(_sum_forces)


@kernel
def sum_forces(
    coordinates: FloatArray,
    graph: CSRArrays,
    tree: tuple[np.ndarray, ...],
    angle: float,
    dims: tuple[int, ...],
    out: FloatArray,
    schedule: Schedule,
    first: int,
    last: int,
) -> FloatArray:
    """Set `out` to the attraction and the repulsion, and return the vector of one Σ w."""
    sums = np.empty(1)
    _sum_forces_in_parallel(
        schedule, first, last, sums, (coordinates, graph, tree, angle, dims, out)
    )
    return sums


@kernel
def sum_kl_terms(
    first: int, last: int, coordinates: FloatArray, graph: CSRArrays, dims: tuple[int, ...]
) -> float:
    """Return Σ p log(p / w) over the edges of points `first` to `last`."""
    (indptr, columns, weights), result = graph, 0.0
    for i in range(first, last):
        point = broadcast_point(coordinates, i * len(dims), dims)
        for edge in range(indptr[i], indptr[i + 1], LANES):
            r = subtract_points(point, gather_points(coordinates, columns, edge, dims))
            p = load_first(weights, edge, indptr[i + 1] - edge)
            ratio = select_if_less(0, p, p, 1) / (
                _compute_similarity(1 / add_dot(1, r, r), dims) + 1e-37
            )
            result += sum_lanes(p * log(ratio))
    return result


@kernel
def apply_gradient_step(
    coordinates: FloatArray,
    velocities: FloatArray,
    gains: FloatArray,
    attractions: FloatArray,
    repulsions: FloatArray,
    settings: tuple[float, ...],
) -> None:
    """Take a momentum step on flat arrays. A gain increases while its step keeps its sign."""
    attraction_rate, repulsion_rate = np.float32(settings[0]), np.float32(settings[1])
    momentum, max_step = np.float32(settings[2]), np.float32(_MAX_STEP)
    for i in range(len(coordinates)):
        step = repulsion_rate * repulsions[i] - attraction_rate * attractions[i]
        increased_gain, decreased_gain = (
            gains[i] + np.float32(0.2),
            max(gains[i] * np.float32(0.8), np.float32(0.01)),
        )
        gains[i] = increased_gain if step * velocities[i] > 0 else decreased_gain
        velocities[i] = min(max(momentum * velocities[i] + gains[i] * step, -max_step), max_step)
        coordinates[i] += velocities[i]


@kernel
def embed_new_points(
    first: int,
    last: int,
    coordinates: FloatArray,
    graph: CSRArrays,
    tree: tuple[np.ndarray, ...],
    settings: tuple[float, ...],
    dims: tuple[int, ...],
    out: FloatArray,
) -> None:
    """Embed each new point independently, at ``attraction = repulsion_weight * repulsion``.

    A point starts at the one of its first _TRANSFORM_STARTS neighbors with the largest Σ p q.
    """
    (angle, repulsion_weight), axis_count, table = (
        settings,
        len(dims),
        offset_pointer(coordinates, 0),
    )
    indptr, columns, weights = graph[0], offset_pointer(graph[1], 0), offset_pointer(graph[2], 0)
    workspace = _allocate_workspace(tree)
    pointers, lists = _get_tree_pointers(tree, workspace[0])
    velocity = offset_pointer(workspace[1], 0)
    for i in range(first, last):
        start, stop, point, best = (
            indptr[i],
            indptr[i + 1],
            offset_pointer(out, i * axis_count),
            -1.0,
        )
        for edge in range(start, min(start + _TRANSFORM_STARTS, stop)):
            point_vector = broadcast_point(table, columns[edge] * axis_count, dims)
            start_curvature = sum_lanes(
                _compute_attraction(point_vector, table, columns, weights, start, stop)[1]
            )
            if start_curvature > best:
                best = start_curvature
                for a in range(axis_count):
                    point[a], velocity[a] = coordinates[columns[edge], a], 0
        for _step in range(_TRANSFORM_ITERATIONS):
            point_vector = broadcast_point(point, 0, dims)
            counts = list_cells(pointers[0], pointers[1], point, point, -1, angle, lists, dims)
            repulsion, _ = _compute_repulsion(
                point_vector, -1, point_vector[0], pointers, lists, counts
            )
            attraction, curvature = _compute_attraction(
                point_vector, table, columns, weights, start, stop
            )
            for a in range(axis_count):
                force = repulsion_weight * sum_lanes(repulsion[a]) / LANES - sum_lanes(
                    attraction[a]
                )
                velocity[a] = 0.6 * velocity[a] + 0.7 * force / sum_lanes(curvature)
                point[a] += velocity[a]
    keep_alive(workspace[0], workspace[1])
