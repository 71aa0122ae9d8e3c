"""The entries of sparse rows by column: duplicates, and a counting sort of each span of rows."""

from ..aliases import CSRArrays, FloatArray, IntArray
from ..compile import kernel
from .entries import get_entry_pointers


@kernel
def has_duplicates(entries: CSRArrays, last_rows: IntArray) -> bool:
    """Return True if a row stores a column twice. `last_rows` starts as a zero for each column."""
    indptr, columns, _ = get_entry_pointers(entries)
    for i in range(1, entries[0].size):
        for p in range(indptr[i - 1], indptr[i]):
            if last_rows[columns[p]] == i:
                return True
            last_rows[columns[p]] = i
    return False


@kernel
def count_columns(entries: CSRArrays, counts: IntArray) -> None:
    """Add the number of entries in each column to `counts`."""
    indptr, columns, _ = get_entry_pointers(entries)
    for p in range(indptr[0], indptr[entries[0].size - 1]):
        counts[columns[p]] += 1


@kernel
def scatter_entries(
    entries: CSRArrays, first_row: int, positions: IntArray, indices: IntArray, data: FloatArray
) -> None:
    """Write each entry's row and value at the `positions` of its column, which then advances."""
    indptr, columns, values = get_entry_pointers(entries)
    for i in range(entries[0].size - 1):
        for p in range(indptr[i], indptr[i + 1]):
            position = positions[columns[p]]
            indices[position], data[position] = first_row + i, values[p]
            positions[columns[p]] = position + 1
