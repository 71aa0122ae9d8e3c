"""Squared distances from canonical sparse rows to dense centers and to other sparse rows.

The distance to a center is the sum of squared differences in the stored columns, plus the center's
squares in the other columns. The latter is its squared norm minus a partial sum, which could
cancel. Each square is therefore split into a remainder and a multiple of the last bit of
`split_constant`, twice the squared norm. The multiples sum exactly.
"""

import numpy as np

from ..aliases import CSRArrays, DoubleDouble, FloatArray, IntArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..kmeans.cluster_sums import (
    ENTERED_INERTIA,
    ENTERED_WEIGHT,
    INERTIA,
    OFFSET,
    WEIGHT,
)
from ..vector import (
    broadcast_scalar,
    get_lane_count,
    load,
    multiply_add,
    offset_pointer,
    select_if_less,
    store,
)
from .entries import get_entry_pointers

SPLIT_CONSTANT, HIGH, LOW = range(3)  # the rows of `norms`
_ROUND_DOWN = 1 - 2.0**-30  # rounding must never delay the expiry of a label
_CANCELLATION_RATIO = 2.0**-9


@inline_helper
def _add_split_square(
    value: Vector, split_constant: Vector, high: Vector, low: Vector
) -> DoubleDouble:
    squared = value * value
    multiple = (squared + split_constant) - split_constant
    return high + multiple, low + (squared - multiple)


@kernel
def prepare_centers(centers: FloatArray, table: FloatArray, norms: FloatArray) -> None:
    """Transpose `centers` into `table`, padded to full vectors, and split their norms."""
    (column_count, padded_center_count), zero = table.shape, broadcast_scalar(0, table)
    for j in range(column_count):
        for c in range(padded_center_count):
            table[j, c] = centers[min(c, len(centers) - 1), j]
    for c in range(0, padded_center_count, get_lane_count(table)):
        split_constant = high = low = zero
        for j in range(c, column_count * padded_center_count, padded_center_count):
            split_constant = multiply_add(load(table, j), load(table, j), split_constant)
        for j in range(c, column_count * padded_center_count, padded_center_count):
            high, low = _add_split_square(
                load(table, j), split_constant + split_constant, high, low
            )
        store(norms, SPLIT_CONSTANT * padded_center_count + c, split_constant + split_constant)
        store(norms, HIGH * padded_center_count + c, high)
        store(norms, LOW * padded_center_count + c, low)


@inline_helper
def _compute_row_distances(
    row: tuple[Pointer, Pointer],
    first: int,
    last: int,
    table: Pointer,
    norms: Pointer,
    padded_center_count: int,
    out: Pointer,
) -> None:
    (columns, values), zero = row, broadcast_scalar(0, table)
    for c in range(0, padded_center_count, get_lane_count(table)):
        split_constant, stored_sum, high, low = (
            load(norms, SPLIT_CONSTANT * padded_center_count + c),
            zero,
            zero,
            zero,
        )
        for p in range(first, last):
            center = load(table, columns[p] * padded_center_count + c)
            stored_sum = multiply_add(center - values[p], center - values[p], stored_sum)
            high, low = _add_split_square(center, split_constant, high, low)
        unstored_sum = (load(norms, HIGH * padded_center_count + c) - high) + (
            load(norms, LOW * padded_center_count + c) - low
        )
        store(out, c, stored_sum + select_if_less(unstored_sum, 0, 0, unstored_sum))


@kernel
def fill_squared_distances(
    entries: CSRArrays, table: FloatArray, norms: FloatArray, out: FloatArray
) -> None:
    """Set ``out[i, c]`` to the squared distance from row i to column c of `table`."""
    (indptr, columns, values), padded_center_count = get_entry_pointers(entries), table.shape[1]
    centers = offset_pointer(table, 0), offset_pointer(norms, 0)
    for i in range(len(out)):
        row, result = (columns, values), offset_pointer(out, i * padded_center_count)
        _compute_row_distances(
            row, indptr[i], indptr[i + 1], centers[0], centers[1], padded_center_count, result
        )


@kernel
def update_labels(
    entries: CSRArrays,
    table: FloatArray,
    norms: FloatArray,
    labels: IntArray,
    expiry: FloatArray,
    drift: FloatArray,
    squared_distances: FloatArray,
) -> None:
    """Assign the nearest center to each row whose label has expired; see `kmeans.lloyd`.

    ``squared_distances[i]`` receives the values for the new center and for the old one.
    """
    (indptr, columns, values), padded_center_count = get_entry_pointers(entries), table.shape[1]
    centers, distances = (
        (offset_pointer(table, 0), offset_pointer(norms, 0)),
        np.empty(padded_center_count),
    )
    for i in range(labels.size):
        if labels[i] >= 0 and drift[labels[i]] < expiry[i]:
            continue
        row, result = (columns, values), offset_pointer(distances, 0)
        _compute_row_distances(
            row, indptr[i], indptr[i + 1], centers[0], centers[1], padded_center_count, result
        )
        best, minimum, second_minimum = 0, distances[0], np.inf
        for c in range(1, drift.size):
            second_minimum = min(second_minimum, max(distances[c], minimum))
            best, minimum = c if distances[c] < minimum else best, min(minimum, distances[c])
        squared_distances[i, 0], squared_distances[i, 1], labels[i] = (
            minimum,
            distances[labels[i]],
            best,
        )
        expiry[i] = (drift[best] + np.sqrt(second_minimum)) * _ROUND_DOWN - np.sqrt(minimum)


@kernel
def add_reassigned_rows(
    entries: CSRArrays,
    rows: IntArray,
    labels: IntArray,
    weights: FloatArray,
    squared_distances: FloatArray,
    centers: FloatArray,
    sums: FloatArray,
) -> None:
    """Add `rows`, sorted by label, to the cluster `sums`. A negative weight removes a row."""
    (indptr, columns, values), column_count = get_entry_pointers(entries), centers.shape[1]
    stored_weights = np.zeros(column_count)
    for m in range(rows.size):
        center, cluster_sums = (
            offset_pointer(centers, labels[m] * column_count),
            offset_pointer(sums, labels[m] * (OFFSET + column_count)),
        )
        weight = weights[m]
        for p in range(indptr[rows[m]], indptr[rows[m] + 1]):
            cluster_sums[OFFSET + columns[p]] += weight * (values[p] - center[columns[p]])
            stored_weights[columns[p]] += weight
        cluster_sums[WEIGHT] += weight
        cluster_sums[INERTIA] += weight * squared_distances[m]
        cluster_sums[ENTERED_WEIGHT] += max(weight, 0.0)
        cluster_sums[ENTERED_INERTIA] += max(weight, 0.0) * squared_distances[m]
        if m + 1 == rows.size or labels[m + 1] != labels[m]:
            cluster_weight = cluster_sums[WEIGHT]
            for j in range(column_count):
                cluster_sums[OFFSET + j] -= (cluster_weight - stored_weights[j]) * center[j]
                stored_weights[j] = 0


@kernel
def convert_to_squared_distances(
    queries: CSRArrays,
    points: CSRArrays,
    query_norms: FloatArray,
    norms: FloatArray,
    out: FloatArray,
) -> None:
    """Convert the dot products in `out` to squared distances.

    A distance that suffers cancellation is recomputed from the differences.
    """
    (indptr, columns, values), (point_indptr, point_columns, point_values) = (
        get_entry_pointers(queries),
        get_entry_pointers(points),
    )
    for i in range(len(out)):
        for k in range(norms.size):
            norm_sum = query_norms[i] + norms[k]
            squared = norm_sum - 2 * out[i, k]
            if squared < _CANCELLATION_RATIO * norm_sum:
                squared, p, q = 0.0, indptr[i], point_indptr[k]
                while p < indptr[i + 1] or q < point_indptr[k + 1]:
                    query_column = columns[p] if p < indptr[i + 1] else 2**31
                    point_column = point_columns[q] if q < point_indptr[k + 1] else 2**31
                    difference = (values[p] if query_column <= point_column else 0) - (
                        point_values[q] if point_column <= query_column else 0
                    )
                    squared, p, q = (
                        squared + difference * difference,
                        p + (query_column <= point_column),
                        q + (point_column <= query_column),
                    )
            out[i, k] = squared
