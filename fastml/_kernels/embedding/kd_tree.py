"""A k-d tree over moving points, with the count, mean, covariance and bounding box of each cell.

A tree is ``(order, nodes, cells, members, leaf_cells)``. `order` lists the points by leaf, and
`members` stores their coordinates in that order. Every leaf but the last is full, so all lanes are
used. The root is cell 0. The descendants of a cell have consecutive higher indices, starting with
its two children, so that subtrees can be split independently.
"""

import numpy as np

from ..aliases import FloatArray, IntArray, Pointer
from ..compile import inline_helper, kernel
from ..parallel import Schedule, make_parallel_sum
from ..quickselect import partition_keys
from ..vector import offset_pointer

LEAF_SIZE = 32
START, STOP, CHILD = range(3)  # a row of `nodes`; CHILD is 0 for a leaf
# A row of `cells` stores these scalars, then the vector fields; COVARIANCE has one per axis.
COUNT, TRACE, SQUARED_RADIUS, _SCALAR_COUNT = range(4)
CENTER, LOW, HIGH, COVARIANCE = range(4)


def allocate_tree(point_count: int, axis_count: int) -> tuple[np.ndarray, ...]:
    leaf_count = -(-point_count // LEAF_SIZE)
    order = np.arange(leaf_count * LEAF_SIZE, dtype=np.int32) % point_count
    nodes = np.zeros((2 * leaf_count - 1, 3), np.int32)
    cells = np.zeros(
        (len(nodes), _SCALAR_COUNT + (COVARIANCE + axis_count) * axis_count), np.float32
    )
    nodes[0] = 0, point_count, 1
    members = np.empty((point_count, axis_count), np.float32)
    return order, nodes, cells, members, np.zeros(leaf_count, np.int32)


@inline_helper
def get_field_offset(field: int, axis_count: int) -> int:
    """Return the index at which the vector `field` starts in a row of `cells`."""
    return _SCALAR_COUNT + field * axis_count


@kernel
def split_cells(
    coordinates: FloatArray, tree: tuple[np.ndarray, ...], root: int, max_cell_count: int
) -> None:
    """Bisect the longest axis of `root` and its descendants, rounded to full leaves.

    It stops after `max_cell_count` cells. `members` is overwritten.
    """
    order, nodes, _, members, leaf_cells = tree
    keys, first_child = offset_pointer(members, 0), nodes[root, CHILD]
    descendant_count = 2 * ((nodes[root, STOP] - nodes[root, START] - 1) // LEAF_SIZE)
    for index in range(min(descendant_count + 1, max_cell_count)):
        cell = first_child + index - 1 if index else root
        start, stop, child = nodes[cell, START], nodes[cell, STOP], nodes[cell, CHILD]
        leaf_count = (stop - start + LEAF_SIZE - 1) // LEAF_SIZE
        if leaf_count == 1:
            nodes[cell, CHILD], leaf_cells[start // LEAF_SIZE] = 0, cell
            continue
        max_extent, split_axis, middle = -1.0, 0, np.float32(0)
        for axis in range(coordinates.shape[1]):
            low = high = coordinates[order[start], axis]
            for i in range(start, stop, 1 + leaf_count // 4):
                x = coordinates[np.uint32(order[np.uint64(i)]), axis]
                low, high = min(low, x), max(high, x)
            if high - low > max_extent:
                max_extent, split_axis, middle = high - low, axis, np.float32((low + high) / 2)
        left_count = LEAF_SIZE // 2
        for i in range(start, stop):
            keys[i] = coordinates[np.uint32(order[np.uint64(i)]), split_axis]
            left_count += keys[i] < middle
        min_leaf_count = 1 + leaf_count // 8  # bounds the tree depth
        left_leaf_count = min(
            max(left_count // LEAF_SIZE, min_leaf_count), leaf_count - min_leaf_count
        )
        split_index = start + LEAF_SIZE * left_leaf_count
        partition_keys(keys, offset_pointer(order, 0), start, stop, split_index, middle)
        nodes[child, START], nodes[child, STOP] = start, split_index
        nodes[child + 1, START], nodes[child + 1, STOP] = split_index, stop
        nodes[child, CHILD], nodes[child + 1, CHILD] = child + 2, child + 2 * left_leaf_count


@inline_helper
def _store_axis(
    cell: Pointer, axis: int, axis_count: int, mean: float, low: float, high: float
) -> float:
    """Store one axis of `cell`, and return its term of the squared radius."""
    cell[get_field_offset(CENTER, axis_count) + axis] = mean
    cell[get_field_offset(LOW, axis_count) + axis] = low
    cell[get_field_offset(HIGH, axis_count) + axis] = high
    return max(mean - low, high - mean) ** 2


@inline_helper
def _store_covariance(cell: Pointer, a: int, b: int, axis_count: int, value: float) -> None:
    cell[get_field_offset(COVARIANCE + a, axis_count) + b] = value
    cell[get_field_offset(COVARIANCE + b, axis_count) + a] = value


@inline_helper
def _update_leaves(
    first: int, last: int, _sums: FloatArray, coordinates: FloatArray, tree: tuple[np.ndarray, ...]
) -> None:
    (order, _, cells, members, leaf_cells), axis_count = tree, coordinates.shape[1]
    center = get_field_offset(CENTER, axis_count)
    for start in range(first, last, LEAF_SIZE):
        cell = offset_pointer(cells, leaf_cells[start // LEAF_SIZE] * cells.shape[1])
        points = offset_pointer(members, start * axis_count)
        point_count, trace, squared_radius = min(LEAF_SIZE, last - start), 0.0, 0.0
        indices = offset_pointer(order, start)
        for a in range(axis_count):
            total, minimum, maximum = 0.0, np.float32(np.inf), np.float32(-np.inf)
            for i in range(point_count):
                x = points[i * axis_count + a] = coordinates[np.uint32(indices[i]), a]
                total, minimum, maximum = total + x, min(minimum, x), max(maximum, x)
            squared_radius += _store_axis(
                cell, a, axis_count, total / point_count, minimum, maximum
            )
            for b in range(a + 1):
                value, mean_a, mean_b = 0.0, cell[center + a], cell[center + b]
                for i in range(0, point_count * axis_count, axis_count):
                    value += (points[i + a] - mean_a) * (points[i + b] - mean_b)
                _store_covariance(cell, a, b, axis_count, value / point_count)
            trace += value / point_count
        cell[COUNT], cell[TRACE], cell[SQUARED_RADIUS] = point_count, trace, squared_radius


_update_leaves_in_parallel = make_parallel_sum(_update_leaves)


@kernel
def update_leaf_cells(
    coordinates: FloatArray, tree: tuple[np.ndarray, ...], schedule: Schedule, start: int, stop: int
) -> FloatArray:
    """Recompute the leaves of the members `start` to `stop`. Return an empty sum for `run_sum`."""
    sums = np.empty(0)
    _update_leaves_in_parallel(schedule, start, stop, sums, (coordinates, tree))
    return sums


@kernel
def update_inner_cells(nodes: IntArray, cells: FloatArray, axis_count: int) -> None:
    """Recompute each cell that is not a leaf from its children."""
    center = get_field_offset(CENTER, axis_count)
    low, high = get_field_offset(LOW, axis_count), get_field_offset(HIGH, axis_count)
    for index in range(len(nodes) - 1, -1, -1):
        if not nodes[index, CHILD]:
            continue
        cell = offset_pointer(cells, index * cells.shape[1])
        left = offset_pointer(cells, nodes[index, CHILD] * cells.shape[1])
        right = offset_pointer(left, cells.shape[1])
        point_count = float(nodes[index, STOP] - nodes[index, START])
        fraction, trace, squared_radius = left[COUNT] / point_count, 0.0, 0.0
        for a in range(axis_count):
            mean = fraction * left[center + a] + (1 - fraction) * right[center + a]
            minimum, maximum = (
                min(left[low + a], right[low + a]),
                max(left[high + a], right[high + a]),
            )
            squared_radius += _store_axis(cell, a, axis_count, mean, minimum, maximum)
            for b in range(a + 1):
                ab = get_field_offset(COVARIANCE + a, axis_count) + b
                product = (left[center + a] - right[center + a]) * (
                    left[center + b] - right[center + b]
                )
                value = fraction * left[ab] + (1 - fraction) * (right[ab] + fraction * product)
                _store_covariance(cell, a, b, axis_count, value)
            trace += value
        cell[COUNT], cell[TRACE], cell[SQUARED_RADIUS] = point_count, trace, squared_radius


@inline_helper
def list_cells(
    nodes: Pointer,
    cells: FloatArray,
    low: Pointer,
    high: Pointer,
    member_index: int,
    angle: float,
    lists: tuple[Pointer, Pointer, Pointer],
    dims: tuple[int, ...],
) -> tuple[int, int]:
    """List the cells that are far from the box (`low`, `high`), and the remaining near leaves.

    A cell is far if it subtends less than `angle` and does not contain `member_index`. All arrays
    are pointers. `lists` is the buffers for far cells, near leaves and a queue. Returns the lengths
    of the first two.
    """
    far, near, queue = lists
    axis_count, limit, zero = len(dims), np.float32(angle * angle), np.float32(0)
    far_count, near_count, queue_length, visited = 0, 0, 1, 0
    queue[0] = 0
    # Branchless, because the branches would be unpredictable.
    while visited < queue_length:
        cell = queue[visited]
        row, node_offset = cell * get_field_offset(COVARIANCE + axis_count, axis_count), 3 * cell
        # The kernel is smooth over this distance, even at its peak.
        squared_range = np.float32(1)
        for a in range(axis_count):
            x = cells[row + get_field_offset(CENTER, axis_count) + a]
            difference = max(max(low[a] - x, x - high[a]), zero)
            squared_range += difference * difference
        inside = (nodes[node_offset + START] <= member_index) & (
            member_index < nodes[node_offset + STOP]
        )
        is_far = (cells[row + SQUARED_RADIUS] < limit * squared_range) & ~inside
        child = nodes[node_offset + CHILD]
        far[far_count], near[near_count], queue[queue_length], queue[queue_length + 1] = (
            row,
            node_offset,
            child,
            child + 1,
        )
        far_count += is_far
        near_count += ~is_far & (child == 0)
        queue_length += 2 * (~is_far & (child != 0))
        visited += 1
    return far_count, near_count
