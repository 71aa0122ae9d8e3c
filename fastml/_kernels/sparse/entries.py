"""Validation and copying of CSR entries, and their products with other matrices."""

import numpy as np

from ..aliases import CSRArrays, FloatArray, IntArray, Pointer
from ..compile import inline_helper, kernel
from ..vector import get_lane_count, load, multiply_add, offset_pointer, store

# The flags that `inspect_entries` returns.
INVALID, NOT_FINITE, NONCANONICAL, FRACTIONAL, TINY, NOT_ONE = 1, 2, 4, 8, 16, 32
SMALLEST = 1e-120  # squares of smaller values come close to underflow
_MAX_EXACT_INTEGER = 2.0**10  # products of integers up to this value sum exactly over 2**31 rows


@inline_helper
def get_entry_pointers(entries: CSRArrays) -> tuple[Pointer, Pointer, Pointer]:
    """Return `entries` as pointers, which avoid negative-index checks and reference counts."""
    return (
        offset_pointer(entries[0], 0),
        offset_pointer(entries[1], 0),
        offset_pointer(entries[2], 0),
    )


@kernel
def inspect_entries(entries: CSRArrays, column_count: int) -> int:
    """Return the bitwise OR of the flags that apply to `entries`, which may be malformed."""
    (indptr, columns, values), n = get_entry_pointers(entries), entries[0].size - 1
    is_invalid = indptr[0] < 0 or indptr[n] > min(entries[1].size, entries[2].size)
    for i in range(n):
        is_invalid |= indptr[i] > indptr[i + 1]
    if is_invalid:
        return INVALID
    first, last, has_non_unit, unsorted_count = indptr[0], indptr[n], False, 0
    for p in range(first, last):
        is_invalid |= columns[p] >= column_count
        has_non_unit |= values[p] != 1
    flags = INVALID * is_invalid | NOT_ONE * has_non_unit
    for p in range(first, last if has_non_unit else first):
        magnitude = abs(values[p])
        flags |= NOT_FINITE * (not magnitude < np.inf)
        flags |= FRACTIONAL * (
            (magnitude > _MAX_EXACT_INTEGER) | (magnitude != np.floor(magnitude))
        )
        flags |= TINY * ((magnitude > 0) & (magnitude < SMALLEST))
    for p in range(first + 1, last):
        unsorted_count += columns[p] <= columns[p - 1]
    for i in range(1, n):
        if first < indptr[i] < indptr[i + 1]:
            unsorted_count -= columns[indptr[i]] <= columns[indptr[i] - 1]
    return flags | NONCANONICAL * (unsorted_count > 0)


@kernel
def densify_rows(entries: CSRArrays, rows: IntArray, out: FloatArray) -> None:
    """Add row ``rows[i]`` of `entries` to the dense ``out[i]``."""
    indptr, columns, values = get_entry_pointers(entries)
    for i in range(rows.size):
        for p in range(indptr[rows[i]], indptr[rows[i] + 1]):
            out[i, columns[p]] += values[p]


@kernel
def shift_rows(
    entries: CSRArrays, shifted_columns: IntArray, shifts: FloatArray, out: CSRArrays
) -> None:
    """Copy canonical `entries` to `out`, subtracting `shifts` in `shifted_columns`.

    `shifted_columns` is ascending and ends with a sentinel above every column index.
    """
    indptr, columns, values = get_entry_pointers(entries)
    new_indptr, new_columns, new_values = get_entry_pointers(out)
    q = new_indptr[0] = 0
    for i in range(entries[0].size - 1):
        p, end = indptr[i], indptr[i + 1]
        for m in range(shifted_columns.size):
            while p < end and columns[p] < shifted_columns[m]:
                new_columns[q], new_values[q] = columns[p], values[p]
                p, q = p + 1, q + 1
            if m < shifts.size:
                is_stored = p < end and columns[p] == shifted_columns[m]
                value = (values[p] if is_stored else 0.0) - shifts[m]
                new_columns[q], new_values[q] = shifted_columns[m], value
                p, q = p + is_stored, q + (value != 0)
        new_indptr[i + 1] = q


@inline_helper
def compute_row_dot(
    columns: Pointer, values: Pointer, first: int, last: int, vector: Pointer, stride: int
) -> float:
    even = odd = 0.0
    for p in range(first + 1, last, 2):
        even += values[p - 1] * vector[columns[p - 1] * stride]
        odd += values[p] * vector[columns[p] * stride]
    if (last - first) & 1:
        even += values[last - 1] * vector[columns[last - 1] * stride]
    return even + odd


@kernel
def multiply_rows(
    entries: CSRArrays, matrix: FloatArray, offset: FloatArray, out: FloatArray
) -> None:
    """Set ``out = X @ matrix + offset``."""
    (indptr, columns, values), output_count, lane_count = (
        get_entry_pointers(entries),
        offset.size,
        get_lane_count(out),
    )
    for i in range(len(out)):
        first, last, result = indptr[i], indptr[i + 1], offset_pointer(out, i * output_count)
        if output_count < lane_count:
            for k in range(output_count):
                result[k] = offset[k] + compute_row_dot(
                    columns, values, first, last, offset_pointer(matrix, k), output_count
                )
            continue
        # The last vectors overlap the previous ones.
        for group in range(0, output_count, 3 * lane_count):
            j, k = (
                min(group, output_count - lane_count),
                min(group + lane_count, output_count - lane_count),
            )
            m = min(group + 2 * lane_count, output_count - lane_count)
            a, b, c = load(offset, j), load(offset, k), load(offset, m)
            for p in range(first, last):
                row, value = offset_pointer(matrix, columns[p] * output_count), values[p]
                a = multiply_add(load(row, j), value, a)
                b = multiply_add(load(row, k), value, b)
                c = multiply_add(load(row, m), value, c)
            store(result, j, a)
            store(result, k, b)
            store(result, m, c)


@kernel
def add_sparse_product(entries: CSRArrays, other: CSRArrays, out: FloatArray) -> None:
    """Add the sparse product ``entries @ other`` to the dense `out`."""
    (indptr, columns, values), (other_indptr, other_columns, other_values) = (
        get_entry_pointers(entries),
        get_entry_pointers(other),
    )
    for i in range(len(out)):
        result = offset_pointer(out, i * out.shape[1])
        for p in range(indptr[i], indptr[i + 1]):
            value = values[p]
            for q in range(other_indptr[columns[p]], other_indptr[columns[p] + 1]):
                result[other_columns[q]] += value * other_values[q]
