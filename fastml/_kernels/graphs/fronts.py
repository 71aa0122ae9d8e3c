"""Dense frontal matrices of a sparse triangular factor: assembly, elimination and solves.

A *front* is a range of pivots and the later unknowns coupled to them. Its panel
``[side, pivot, unknown]`` stores their rows from the diagonal on, and on side 1 their columns,
unless the matrix is symmetric. The matrix is the sum over the pivots of column times row, divided
by the diagonal entry. Its *border* is its unknowns after the pivots, which its parent also has.
"""

import numpy as np

from ..aliases import CSRArrays, FloatArray, IntArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..cpu import VECTOR_BYTES
from ..vector import (
    broadcast_scalar,
    get_lane_count,
    load,
    load_first,
    multiply_add,
    offset_pointer,
    store,
    store_first,
)

LANES = VECTOR_BYTES // 8
PIVOT_BLOCK_SIZE = 24  # pivots per call of `eliminate_rows`
PADDING = 2 * LANES  # after the last panel, since `_update_rows` reads whole vectors
_PIVOT_GROUP_SIZE = 4  # pivots per pass over the unknowns

# By front: the bounds of its unknowns, their numbers, its pivot count, the offset of its panel, its
# first descendant in postorder, and for each unknown of its border, the index in its parent.
type Tree = tuple[IntArray, IntArray, IntArray, IntArray, IntArray, IntArray]
# The matrix and its transpose, the row of each unknown, and the unknown of each row.
type Entries = tuple[tuple[CSRArrays, CSRArrays], IntArray, IntArray]


@kernel
def add_entries(
    tree: Tree, front: int, entries: Entries, local_indices: IntArray, panel: FloatArray
) -> None:
    """Fill `panel` from the matrix. `local_indices` receives the index of each of its unknowns."""
    (sides, order, positions), first = entries, tree[0][front]
    unknowns, values = offset_pointer(tree[1], first), offset_pointer(panel, 0)
    for i in range(panel.size):
        values[i] = 0.0
    for i in range(panel.shape[2]):
        local_indices[unknowns[i]] = i
    for side in range(len(panel)):
        indptr, indices, data = sides[side]
        for i in range(panel.shape[1]):
            for index in range(indptr[order[unknowns[i]]], indptr[order[unknowns[i]] + 1]):
                unknown = positions[indices[index]]
                if unknown >= unknowns[i]:
                    panel[side, i, local_indices[unknown]] = data[index]


@kernel
def add_schur_complement(
    tree: Tree,
    child: int,
    terms: FloatArray,
    local_indices: IntArray,
    panel: FloatArray,
    schur_complement: FloatArray,
) -> None:
    """Add `terms`, the Schur complement of `child`, to its parent. Record its indices in `tree`."""
    pivot_count, border_size = panel.shape[1], terms.shape[1]
    first = tree[0][child + 1] - border_size
    parent_indices = offset_pointer(tree[5], first)
    for a in range(border_size):
        parent_indices[a] = local_indices[tree[1][first + a]]
    for side in range(len(terms)):
        for a in range(border_size):
            i, source = parent_indices[a], offset_pointer(terms[side, a], 0)
            if i < pivot_count:
                target = offset_pointer(panel[side, i], 0)
            else:
                target = offset_pointer(schur_complement[side, i - pivot_count], -pivot_count)
            for b in range(a, border_size):
                target[parent_indices[b]] += source[b]


@kernel
def eliminate_rows(panel: FloatArray, start: int, stop: int, min_pivot: float) -> None:
    """Eliminate pivots `start` to `stop` within their rows, clamping them to `min_pivot`."""
    side_count, _, front_size = panel.shape
    for j in range(start, stop):
        if abs(panel[0, j, j]) < min_pivot:
            panel[0, j, j] = min_pivot
        panel[-1, j, j] = panel[0, j, j]
        for side in range(side_count):
            source = offset_pointer(panel[side, j], 0)
            for i in range(j + 1, stop):
                ratio = -panel[side_count - 1 - side, j, i] / panel[0, j, j]
                target, index = offset_pointer(panel[side, i], 0), i
                while index + get_lane_count(panel) <= front_size:
                    store(
                        target, index, multiply_add(ratio, load(source, index), load(target, index))
                    )
                    index += get_lane_count(panel)
                last = multiply_add(
                    ratio,
                    load_first(source, index, front_size - index),
                    load_first(target, index, front_size - index),
                )
                store_first(target, index, front_size - index, last)


@inline_helper
def _add_vectors(row: Pointer, column_count: int, left: Vector, right: Vector) -> None:
    """Add two consecutive vectors to the first `column_count` values of `row`."""
    if column_count >= 2 * LANES:
        store(row, 0, load(row, 0) + left)
        store(row, LANES, load(row, LANES) + right)
        return
    count = min(column_count, LANES)
    store_first(row, 0, count, load_first(row, 0, count) + left)
    if column_count > LANES:
        count = column_count - LANES
        store_first(row, LANES, count, load_first(row, LANES, count) + right)


@inline_helper
def _update_rows(
    panel: FloatArray, start: int, stop: int, target: FloatArray, first_row: int, buffer: FloatArray
) -> None:
    """Eliminate pivots `start` to `stop` from the upper triangle of `target`, from `first_row` on.

    That row is unknown `stop`, and the last column is the last unknown.
    """
    (side_count, _, front_size), (_, row_count, column_count) = panel.shape, target.shape
    shift, zero = stop - first_row, broadcast_scalar(0, panel)
    for side in range(side_count):
        for i in range(first_row, row_count, 4):
            for j in range(start, stop):
                column, scale = offset_pointer(panel[-1 - side, j], shift + i), -1 / panel[0, j, j]
                for k in range(4):
                    buffer[4 * j + k] = column[k] * scale
            for c in range(i, column_count, 2 * LANES):
                a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = zero
                source = offset_pointer(panel[side], shift + c)
                for j in range(start, stop):
                    u, v = load(source, j * front_size), load(source, j * front_size + LANES)
                    m = offset_pointer(buffer, 4 * j)
                    a0, a1 = multiply_add(u, m[0], a0), multiply_add(v, m[0], a1)
                    b0, b1 = multiply_add(u, m[1], b0), multiply_add(v, m[1], b1)
                    c0, c1 = multiply_add(u, m[2], c0), multiply_add(v, m[2], c1)
                    d0, d1 = multiply_add(u, m[3], d0), multiply_add(v, m[3], d1)
                for k, (u, v) in enumerate(((a0, a1), (b0, b1), (c0, c1), (d0, d1))):
                    if i + k < row_count:
                        row = offset_pointer(target[side], (i + k) * column_count + c)
                        _add_vectors(row, column_count - c, u, v)


@kernel
def factor_subtree(
    tree: Tree, root: int, entries: Entries, side_count: int, min_pivot: float, values: FloatArray
) -> FloatArray:
    """Factor front `root` and its descendants into `values`, and return its Schur complement."""
    bounds, _, pivot_counts, offsets, first_descendants, _ = tree
    local_indices, stack = np.empty_like(entries[1]), [np.empty((0, 0, 0))]
    buffer = np.empty(4 * len(local_indices))
    for front in range(first_descendants[root], root + 1):
        pivot_count, front_size = pivot_counts[front], bounds[front + 1] - bounds[front]
        panel = values[offsets[front] : offsets[front + 1]].reshape(
            side_count, pivot_count, front_size
        )
        border_size, child = front_size - pivot_count, front - 1
        complement = np.zeros((side_count, border_size, border_size))
        add_entries(tree, front, entries, local_indices, panel)
        while child >= first_descendants[front]:
            add_schur_complement(tree, child, stack.pop(), local_indices, panel, complement)
            child = first_descendants[child] - 1
        for start in range(0, pivot_count, PIVOT_BLOCK_SIZE):
            stop = min(start + PIVOT_BLOCK_SIZE, pivot_count)
            eliminate_rows(panel, start, stop, min_pivot)
            _update_rows(panel, start, stop, panel, stop, buffer)
        _update_rows(panel, np.int64(0), pivot_count, complement, np.int64(0), buffer)
        stack.append(complement)
    return stack.pop()


@inline_helper
def _substitute_forward(
    panel: Pointer, pivot_count: int, front_size: int, workspace: Pointer
) -> None:
    """Substitute forward without dividing by the pivots, as `_substitute_backward` expects."""
    lane_count = get_lane_count(workspace)
    for first in range(0, pivot_count, _PIVOT_GROUP_SIZE):
        is_full_group = first + _PIVOT_GROUP_SIZE <= pivot_count
        for j in range(first, min(first + _PIVOT_GROUP_SIZE, pivot_count)):
            value = load(workspace, j * lane_count) / -panel[j * front_size + j]
            for i in range(j + 1, first + _PIVOT_GROUP_SIZE if is_full_group else front_size):
                store(
                    workspace,
                    i * lane_count,
                    multiply_add(value, panel[j * front_size + i], load(workspace, i * lane_count)),
                )
        if is_full_group:
            row = offset_pointer(panel, first * front_size)
            a = load(workspace, first * lane_count) / -row[first]
            b = load(workspace, (first + 1) * lane_count) / -row[front_size + first + 1]
            c = load(workspace, (first + 2) * lane_count) / -row[2 * front_size + first + 2]
            d = load(workspace, (first + 3) * lane_count) / -row[3 * front_size + first + 3]
            for i in range(first + _PIVOT_GROUP_SIZE, front_size):
                value = multiply_add(
                    b, row[front_size + i], multiply_add(a, row[i], load(workspace, i * lane_count))
                )
                value = multiply_add(c, row[2 * front_size + i], value)
                store(workspace, i * lane_count, multiply_add(d, row[3 * front_size + i], value))


@inline_helper
def _substitute_backward(
    panel: Pointer, pivot_count: int, front_size: int, workspace: Pointer
) -> None:
    lane_count = get_lane_count(workspace)
    for first in range(
        (pivot_count - 1) // _PIVOT_GROUP_SIZE * _PIVOT_GROUP_SIZE, -1, -_PIVOT_GROUP_SIZE
    ):
        is_full_group = first + _PIVOT_GROUP_SIZE <= pivot_count
        if is_full_group:
            row, out = (
                offset_pointer(panel, first * front_size),
                offset_pointer(workspace, first * lane_count),
            )
            a, b, c, d = (
                load(out, 0),
                load(out, lane_count),
                load(out, 2 * lane_count),
                load(out, 3 * lane_count),
            )
            for i in range(first + _PIVOT_GROUP_SIZE, front_size):
                value = -load(workspace, i * lane_count)
                a, b = multiply_add(value, row[i], a), multiply_add(value, row[front_size + i], b)
                c = multiply_add(value, row[2 * front_size + i], c)
                d = multiply_add(value, row[3 * front_size + i], d)
            for j, value in enumerate((a, b, c, d)):
                store(out, j * lane_count, value)
        for j in range(min(first + _PIVOT_GROUP_SIZE, pivot_count) - 1, first - 1, -1):
            value = load(workspace, j * lane_count)
            for i in range(j + 1, first + _PIVOT_GROUP_SIZE if is_full_group else front_size):
                value = multiply_add(
                    load(workspace, i * lane_count), -panel[j * front_size + i], value
                )
            store(workspace, j * lane_count, value / panel[j * front_size + j])


@inline_helper
def _count_pivots(tree: Tree, front: int) -> int:
    """Return the number of pivots in `front` and all earlier fronts."""
    return tree[1][tree[0][front]] + tree[2][front]


@kernel
def solve_triangular(
    tree: Tree,
    values: FloatArray,
    side: int,
    backward: bool,
    front_ranges: IntArray,
    x: FloatArray,
    updates: FloatArray,
) -> None:
    """Substitute in `x` with one `side` of the fronts in `front_ranges`, one vector per lane.

    `updates` has a row for each unknown of each border. A forward step adds those of its children
    and writes its own, so that independent fronts write to different rows.
    """
    bounds, all_unknowns, pivot_counts, offsets, first_descendants, parent_indices = tree
    workspace, zero = np.empty_like(x), broadcast_scalar(0, x)
    for index in range(len(front_ranges)):
        start, stop = front_ranges[index, 0], front_ranges[index, 1]
        for step in range(stop - start):
            front = stop - 1 - step if backward else start + step
            pivot_count, front_size = pivot_counts[front], bounds[front + 1] - bounds[front]
            panel = offset_pointer(values, offsets[front] + side * pivot_count * front_size)
            unknowns = offset_pointer(all_unknowns, bounds[front])
            for i in range(front_size if backward else pivot_count):
                store(workspace, i * LANES, load(x, unknowns[i] * LANES))
            if backward:
                _substitute_backward(panel, pivot_count, front_size, workspace)
            else:
                for i in range(pivot_count, front_size):
                    store(workspace, i * LANES, zero)
                child = front - 1
                while child >= first_descendants[front]:
                    terms = offset_pointer(updates, -_count_pivots(tree, child) * LANES)
                    for i in range(bounds[child] + pivot_counts[child], bounds[child + 1]):
                        j = parent_indices[i] * LANES
                        store(workspace, j, load(workspace, j) + load(terms, i * LANES))
                    child = first_descendants[child] - 1
                _substitute_forward(panel, pivot_count, front_size, workspace)
                first_row = bounds[front] - _count_pivots(tree, front)
                for i in range(pivot_count, front_size):
                    store(updates, (first_row + i) * LANES, load(workspace, i * LANES))
            for i in range(pivot_count):
                store(x, unknowns[i] * LANES, load(workspace, i * LANES))
