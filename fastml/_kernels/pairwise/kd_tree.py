"""Exact Euclidean nearest neighbors in up to three dimensions, by a balanced k-d tree.

A tree is ``(order, boxes, leaves)``. Cell i has the children 2i and 2i + 1, and the root is 1. The
last half of the cells are leaves, which divide `order` evenly. A row of `boxes` holds the low and
the high corner of a cell, and its smallest point index. A leaf holds the coordinates of its points
by axis, then their indices, padded with infinity. Missing axes are 0.
"""

import numpy as np

from ..aliases import FloatArray, IntArray, Pointer
from ..compile import inline_helper, kernel
from ..parallel import Schedule, make_parallel_sum
from ..quickselect import partition_keys
from ..vector import (
    find_lowest_set_bit,
    get_lane_count,
    load,
    mask_not_greater,
    offset_pointer,
    store,
)
from .neighbors import MARGIN, insert_neighbor

type Tree = tuple[IntArray, FloatArray, FloatArray]

MAX_COLUMNS, _LEAF_SIZE, _MAX_DEPTH = 3, 24, 64
_HIGH, _MIN_INDEX = 3, 6  # offsets in a row of `boxes`


def build_tree(points: np.ndarray) -> Tree:
    leaf_count = 1 << ((len(points) - 1) // _LEAF_SIZE).bit_length()
    leaves = np.full((leaf_count, MAX_COLUMNS + 1, _LEAF_SIZE), np.inf)
    tree = np.arange(len(points)), np.zeros((2 * leaf_count, 8)), leaves
    split_points(points, tree, np.empty(len(points)))
    return tree


@kernel
def split_points(points: FloatArray, tree: Tree, keys: FloatArray) -> None:
    """Fill `tree`, by halving the longest axis of each cell. `keys` has one slot per point."""
    (order, boxes, leaves), (n, column_count), level_size = tree, points.shape, 1
    for cell in range(1, len(boxes)):
        level_size += level_size * (cell == 2 * level_size)
        start, stop = (
            (cell - level_size) * n // level_size,
            (cell - level_size + 1) * n // level_size,
        )
        members, box = offset_pointer(order, start), offset_pointer(boxes, 8 * cell)
        split_axis = 0
        for axis in range(column_count):
            low, high, min_index = np.inf, -np.inf, n
            for i in range(stop - start):
                x = points[np.uint64(members[i]), axis]
                low, high, min_index = min(low, x), max(high, x), min(min_index, members[i])
            box[axis], box[_HIGH + axis], box[_MIN_INDEX] = low, high, min_index
            if high - low > box[_HIGH + split_axis] - box[split_axis]:
                split_axis = axis
        if cell >= len(leaves):
            leaf = offset_pointer(leaves, (cell - len(leaves)) * (MAX_COLUMNS + 1) * _LEAF_SIZE)
            for i in range(stop - start):
                leaf[MAX_COLUMNS * _LEAF_SIZE + i] = members[i]
                for axis in range(MAX_COLUMNS):
                    leaf[axis * _LEAF_SIZE + i] = (
                        points[members[i], axis] if axis < column_count else 0
                    )
            continue
        # Duplicates are split by index, so that a search prunes all but the first.
        is_point = box[split_axis] == box[_HIGH + split_axis]
        for i in range(stop - start):
            keys[i] = members[i] if is_point else points[np.uint64(members[i]), split_axis]
        rank = (2 * (cell - level_size) + 1) * n // (2 * level_size) - start
        partition_keys(
            offset_pointer(keys, 0), members, np.int64(0), stop - start, rank, keys[rank]
        )


@inline_helper
def _compute_lower_bound(box: Pointer, x: float, y: float, z: float) -> float:
    """Sum in the order of the distance to a point, so that rounding never makes it exceed one."""
    a = min(max(x, box[0]), box[_HIGH]) - x
    b = min(max(y, box[1]), box[_HIGH + 1]) - y
    c = min(max(z, box[2]), box[_HIGH + 2]) - z
    return a * a + b * b + c * c


@inline_helper
def _search_queries(
    start: int,
    stop: int,
    _sums: FloatArray,
    tree: Tree,
    queries: FloatArray,
    query_order: IntArray,
    exclude_self: bool,
    distances: FloatArray,
    indices: IntArray,
) -> None:
    (_, boxes, leaves), k, lane_count = tree, distances.shape[1], get_lane_count(distances)
    size = MARGIN + k
    workspace = np.empty(2 * size + _LEAF_SIZE + 2 * _MAX_DEPTH)
    best, best_indices = offset_pointer(workspace, 0), offset_pointer(workspace, size)
    squares = offset_pointer(workspace, 2 * size)
    stack = offset_pointer(squares, _LEAF_SIZE)  # pairs of a cell and its lower bound
    for position in range(start, stop):
        row, column_count = query_order[position], queries.shape[1]
        query, self_index = offset_pointer(queries, row * column_count), row if exclude_self else -1
        x, y, z = (
            query[0],
            query[1] if column_count > 1 else 0.0,
            query[2] if column_count > 2 else 0.0,
        )
        for i in range(size):
            best[i], best_indices[i] = -np.inf if i < MARGIN else np.inf, np.inf
        stack[0], stack[1], top = 1, 0, 2
        while top:
            top -= 2
            cell, bound, limit = np.int64(stack[top]), stack[top + 1], best[size - 1]
            min_index = offset_pointer(boxes, 8 * cell)[_MIN_INDEX]
            if bound > limit or (bound == limit and min_index > best_indices[size - 1]):
                continue
            while cell < len(leaves):
                left = _compute_lower_bound(offset_pointer(boxes, 16 * cell), x, y, z)
                right = _compute_lower_bound(offset_pointer(boxes, 16 * cell + 8), x, y, z)
                cell = 2 * cell + (right < left)
                stack[top], stack[top + 1] = cell ^ 1, max(left, right)
                top += 2 * (max(left, right) <= limit)
            leaf = offset_pointer(leaves, (cell - len(leaves)) * (MAX_COLUMNS + 1) * _LEAF_SIZE)
            mask = 0
            for i in range(0, _LEAF_SIZE, lane_count):
                a, b = load(leaf, i) - x, load(leaf, _LEAF_SIZE + i) - y
                c = load(leaf, 2 * _LEAF_SIZE + i) - z
                squared = a * a + b * b + c * c
                store(squares, i, squared)
                mask |= mask_not_greater(squared, min(limit, 1e300)) << i
            while mask:
                i = find_lowest_set_bit(mask)
                mask &= mask - 1
                index = leaf[MAX_COLUMNS * _LEAF_SIZE + i]
                if index != self_index:
                    insert_neighbor(best, best_indices, size, squares[i], index)
        for i in range(k):
            distances[row, i] = np.sqrt(workspace[MARGIN + i])
            indices[row, i] = workspace[size + MARGIN + i]


_search_in_parallel = make_parallel_sum(_search_queries)


@kernel
def search_tree(arguments: tuple, schedule: Schedule, start: int, stop: int) -> FloatArray:
    """Write the neighbors of the queries ``query_order[start:stop]``, with ties to the first point.

    `arguments` are those of `_search_queries`. Return an empty sum for `run_sum`.
    """
    sums = np.empty(0)
    _search_in_parallel(schedule, start, stop, sums, arguments)
    return sums
