"""Passes over the rows for absorbed effects.

`slots` is a (k, n) array with each row's level in each of k columns. The levels of all columns are
numbered consecutively. Empty `weights` means equal weights.
"""

import numpy as np

from ..aliases import BoolArray, CSRArrays, FloatArray, IntArray
from ..compile import inline_helper, kernel

_MIN_PRODUCT = 1e-300  # a total of 0 would mean that its column has no entry yet


@inline_helper
def _get_three_columns(
    slots: IntArray, k: int, start: int
) -> tuple[IntArray, IntArray, IntArray, int]:
    """Return up to three columns from `k` on and their count. One loop overlaps their latencies."""
    last = min(k + 2, len(slots) - 1)
    return slots[k, start:], slots[min(k + 1, last), start:], slots[last, start:], last - k + 1


@kernel
def add_level_sums(
    slots: IntArray, start: int, weights: FloatArray, columns: FloatArray, sums: FloatArray
) -> None:
    """Add each weighted value of `columns[j]`, which begin at row `start`, to `sums[j]` at each of
    its row's slots."""
    for j in range(len(columns)):
        values, totals = columns[j], sums[j]
        for k in range(0, len(slots), 3):
            first, second, third, count = _get_three_columns(slots, k, start)
            for i in range(values.size):
                value = values[i] * weights[np.uint64(start + i)] if weights.size else values[i]
                totals[np.uint32(first[i])] += value
                if count > 1:
                    totals[np.uint32(second[i])] += value
                if count > 2:
                    totals[np.uint32(third[i])] += value


@kernel
def subtract_effects(slots: IntArray, start: int, effects: FloatArray, columns: FloatArray) -> None:
    """Subtract from `columns[j]`, which begin at row `start`, `effects[j]` at each row's slots."""
    for j in range(len(columns)):
        values, column_effects = columns[j], effects[j]
        for k in range(0, len(slots), 3):
            first, second, third, count = _get_three_columns(slots, k, start)
            for i in range(values.size):
                value = values[i] - column_effects[np.uint32(first[i])]
                if count > 1:
                    value -= column_effects[np.uint32(second[i])]
                if count > 2:
                    value -= column_effects[np.uint32(third[i])]
                values[i] = value


@kernel
def add_pair_weights(
    row_slots: IntArray,
    column_slots: IntArray,
    weights: FloatArray,
    row_offset: int,
    column_offset: int,
    out: FloatArray,
) -> None:
    """Add each row's weight to the dense table `out` of the pairs of levels of two columns."""
    for i in range(row_slots.size):
        row, column = row_slots[i] - row_offset, column_slots[i] - column_offset
        out[np.uint32(row), np.uint32(column)] += weights[i] if weights.size else 1.0


@kernel
def count_buckets(slots: IntArray, offset: int, bit_count: int, counts: IntArray) -> None:
    """Count the rows in each bucket ``(slot - offset) >> bit_count``."""
    for i in range(slots.size):
        counts[np.uint32((slots[i] - offset) >> bit_count)] += 1


@kernel
def move_to_buckets(
    row_slots: IntArray,
    column_slots: IntArray,
    weights: FloatArray,
    offset: int,
    bit_count: int,
    cursors: IntArray,
    out_slots: IntArray,
    out_weights: FloatArray,
) -> None:
    """Copy each row to the next of the `cursors` of its bucket, as in `count_buckets`."""
    for i in range(row_slots.size):
        bucket = np.uint32((row_slots[i] - offset) >> bit_count)
        position = np.uint64(cursors[bucket])
        cursors[bucket] += 1
        out_slots[0, position], out_slots[1, position] = row_slots[i], column_slots[i]
        if weights.size:
            out_weights[position] = weights[i]


@kernel
def sum_level_pairs(
    row_codes: IntArray,
    column_codes: IntArray,
    weights: FloatArray,
    row_offset: int,
    column_offset: int,
    shape: tuple[int, int],
) -> CSRArrays:
    """Return the table of `add_pair_weights` with this `shape`, with unsorted indices."""
    level_count, n = shape[0], row_codes.size
    indptr = np.zeros(level_count + 2, np.int32)
    for i in range(n):
        indptr[np.uint32(row_codes[i] - row_offset + 2)] += 1
    for level in range(level_count):
        indptr[level + 2] += indptr[level + 1]
    indices, data = np.empty(n, np.int32), np.empty(n)
    for i in range(n):  # a counting sort, which leaves the end of each level in `indptr`
        cursor = np.uint32(row_codes[i] - row_offset + 1)
        position = np.uint32(indptr[cursor])
        indptr[cursor] += 1
        indices[position] = column_codes[i] - column_offset
        if weights.size:
            data[position] = weights[i]
    totals = np.zeros(shape[1])
    start = entry_count = 0
    for level in range(level_count):
        first_entry, stop = entry_count, indptr[level + 1]
        for source in range(start, stop):
            column = np.uint32(indices[np.uint32(source)])
            indices[np.uint32(entry_count)] = column
            entry_count += totals[column] == 0  # weights are positive
            totals[column] += data[np.uint32(source)] if weights.size else 1.0
        for entry in range(first_entry, entry_count):
            column = np.uint32(indices[np.uint32(entry)])
            data[np.uint32(entry)], totals[column] = totals[column], 0.0
        start, indptr[level + 1] = stop, entry_count
    return indptr[:-1], indices[:entry_count], data[:entry_count]


@kernel
def add_level_states(slots: IntArray, start: int, stop: int, states: IntArray) -> None:
    """Add 1 and the index of each row to the `states` of its slots."""
    for i in range(start, stop):
        for k in range(len(slots)):
            slot = np.uint32(slots[k, np.uint64(i)])
            states[slot, 0] += 1
            states[slot, 1] += i


@kernel
def remove_singletons(slots: IntArray, is_removable: BoolArray, states: IntArray) -> IntArray:
    """Return the rows that are alone in a level, once other such rows are removed, and subtract
    them from `states`. An empty `is_removable` means all rows."""
    stack, rows, row_count = np.empty(len(states) + 1, np.int32), np.empty(len(states), np.int64), 0
    for first_slot in range(len(states)):
        stack[0], depth = first_slot, 1
        while depth:
            depth -= 1
            count, row = states[stack[depth], 0], states[stack[depth], 1]
            if count == 1 and (is_removable.size == 0 or is_removable[row]):
                rows[row_count] = row
                row_count += 1
                for k in range(len(slots)):
                    slot = np.uint32(slots[k, row])
                    states[slot, 0] -= 1
                    states[slot, 1] -= row
                    stack[depth] = slot
                    depth += states[slot, 0] == 1
    return rows[:row_count]


@kernel
def exclude_level_rows(slots: IntArray, start: int, is_excluded: BoolArray, out: BoolArray) -> None:
    """Clear `out`, which begins at row `start`, for the rows with a slot that `is_excluded`."""
    for k in range(len(slots)):
        row_slots = slots[k, start:]
        for i in range(out.size):
            if is_excluded[np.uint32(row_slots[i])]:
                out[i] = False


@kernel
def record_clusters(
    slots: IntArray, offset: int, clusters: IntArray, row_mask: BoolArray, out: IntArray
) -> bool:
    """Set ``out[slot - offset]``, initially -1, to the cluster of each row of `row_mask` (all, if
    it is empty). Return False as soon as a level has two clusters."""
    for i in range(slots.size):
        if row_mask.size == 0 or row_mask[i]:
            level = np.uint32(slots[i] - offset)
            if out[level] != clusters[i] and out[level] >= 0:
                return False
            out[level] = clusters[i]
    return True


@kernel
def copy_scaled_rows(
    block: CSRArrays,
    start: int,
    row_scales: FloatArray,
    column_scales: FloatArray,
    column_offset: int,
    cursors: IntArray,
    indices: IntArray,
    data: FloatArray,
) -> None:
    """Write the scaled rows of `block` from `start` on at their `cursors`, which advance."""
    indptr, columns, values = block
    for i in range(cursors.size):
        position = np.uint32(cursors[i])
        cursors[i] += indptr[start + i + 1] - indptr[start + i]
        for entry in range(np.uint64(indptr[start + i]), np.uint64(indptr[start + i + 1])):
            column = np.uint32(columns[entry] + column_offset)
            indices[position] = column
            data[position] = values[entry] * row_scales[start + i] * column_scales[column]
            position = np.uint32(position + 1)


@kernel
def multiply_by_transpose(
    transposed: CSRArrays, matrix: CSRArrays, start: int, stop: int, capacity: int
) -> CSRArrays:
    """Return rows `start` to `stop` of ``matrix.T @ matrix``, with at most `capacity` entries and
    unsorted indices. The entries must be positive."""
    (left_indptr, rows, left), (indptr, columns, right) = transposed, matrix
    totals, out_indptr = np.zeros(left_indptr.size - 1), np.zeros(stop - start + 1, np.int32)
    indices, data, count = np.empty(capacity + 1, np.int32), np.empty(capacity), 0
    for i in range(start, stop):
        first, is_long = count, left_indptr[i + 1] - left_indptr[i] > totals.size
        for entry in range(np.uint64(left_indptr[i]), np.uint64(left_indptr[i + 1])):
            row, factor = np.uint32(rows[entry]), left[entry]
            for other in range(np.uint64(indptr[row]), np.uint64(indptr[row + np.uint32(1)])):
                column = np.uint32(columns[other])
                if is_long:
                    totals[column] += factor * right[other]
                else:
                    indices[np.uint64(count)] = column
                    count += totals[column] == 0
                    totals[column] += max(factor * right[other], _MIN_PRODUCT)
        for j in range(totals.size if is_long else 0):  # which costs less than a test per product
            indices[count] = j
            count += totals[j] != 0
        for position in range(np.uint64(first), np.uint64(count)):
            column = np.uint32(indices[position])
            data[position], totals[column] = totals[column], 0.0
        out_indptr[i - start + 1] = count
    return out_indptr, indices[:count], data[:count]


@kernel
def label_components(indptr: IntArray, indices: IntArray, column_count: int) -> IntArray:
    """Return the first column in the connected component of each column of a bipartite graph."""
    parents, component_count = np.arange(column_count), column_count
    for row in range(indptr.size - 1):
        if component_count == 1:
            break
        root = -1
        for entry in range(indptr[row], indptr[row + 1]):
            vertex = parents[indices[entry]]
            while parents[vertex] != vertex:
                parents[vertex] = parents[parents[vertex]]
                vertex = parents[vertex]
            if root >= 0 and vertex != root:
                parents[max(vertex, root)] = min(vertex, root)
                vertex = min(vertex, root)
                component_count -= 1
            root = vertex
    for column in range(column_count):
        parents[column] = parents[parents[column]]
    return parents
