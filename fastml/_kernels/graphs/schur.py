"""Up-looking sparse LDLᵀ of the leading unknowns, which leaves a dense Schur complement.

A `matrix` is the strict lower triangle in CSR format. A `factor` is ``(starts, stops, indices,
values)``: column j of the unit lower triangular L is in ``starts[j]:stops[j]``.
"""

from ..aliases import CSRArrays, FloatArray, IntArray
from ..compile import kernel

type _Factor = tuple[IntArray, IntArray, IntArray, FloatArray]


@kernel
def find_row_patterns(
    indptr: IntArray, indices: IntArray, workspace: IntArray, bounds: IntArray, patterns: IntArray
) -> None:
    """List the columns of each row k of L in ``patterns[bounds[k]:bounds[k + 1]]``, unsorted.

    They are the paths from the row's entries up the elimination tree. `workspace` has two rows of
    -1, with a column for each leading unknown. An empty `patterns` gives only `bounds`.
    """
    parents, visited_by, count = workspace[0], workspace[1], 0
    for k in range(len(indptr) - 1):
        stop = min(k, len(parents))
        for j in indices[indptr[k] : indptr[k + 1]]:
            while j < stop and visited_by[j] != k:
                if len(patterns):
                    patterns[count] = j
                if parents[j] < 0:
                    parents[j] = k
                visited_by[j], count, j = k, count + 1, parents[j]
        bounds[k + 1] = count


@kernel
def factor_rows(
    matrix: CSRArrays,
    bounds: IntArray,
    patterns: IntArray,
    start: int,
    stop: int,
    factor: _Factor,
    pivots: FloatArray,
    workspace: FloatArray,
    schur: FloatArray,
) -> None:
    """Append rows `start` to `stop` to `factor`, given their sorted `patterns`.

    `pivots` starts as the diagonal, and `workspace` as zeros. A row after the leading unknowns also
    gives a row of the lower triangle of `schur`.
    """
    (indptr, indices, data), (starts, stops, factor_indices, values) = matrix, factor
    leading_count = len(stops)
    for k in range(start, stop):
        for p in range(indptr[k], indptr[k + 1]):
            workspace[indices[p]] = data[p]
        pivot = pivots[k]
        for j in patterns[bounds[k] : bounds[k + 1]]:
            entry, workspace[j], end = workspace[j], 0.0, stops[j]
            column_indices, column = factor_indices[starts[j] : end], values[starts[j] : end]
            for p in range(len(column)):
                workspace[column_indices[p]] -= column[p] * entry
            factor_indices[end], values[end], stops[j] = k, entry / pivots[j], end + 1
            pivot -= entry * values[end]
        pivots[k] = pivot
        if k >= leading_count:
            source, row = workspace[leading_count:k], schur[k - leading_count]
            for j in range(len(source)):
                row[j], source[j] = source[j], 0.0
            row[len(source)] = pivot


@kernel
def solve_leading(factor: _Factor, pivots: FloatArray, is_backward: bool, x: FloatArray) -> None:
    """Do the forward or the backward substitution of the leading unknowns in `x`."""
    starts, stops, indices, values = factor
    for step in range(len(stops)):
        j = len(stops) - 1 - step if is_backward else step
        column_indices, column = indices[starts[j] : stops[j]], values[starts[j] : stops[j]]
        value = x[j]
        if is_backward:
            value /= pivots[j]
            for p in range(len(column)):
                value -= column[p] * x[column_indices[p]]
            x[j] = value
        else:
            for p in range(len(column)):
                x[column_indices[p]] -= column[p] * value
