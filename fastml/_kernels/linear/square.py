"""Steps on d x d matrices that would each take several NumPy calls, which dominate a small fit."""

import numpy as np

from ..aliases import FloatArray, IntArray
from ..compile import kernel


@kernel
def scale_to_correlation(matrix: FloatArray, shift: float, norms: FloatArray) -> None:
    """Divide the rows and columns of `matrix` by `norms`, the square roots of its diagonal.

    A norm of zero counts as 1. If `shift` is not zero, the diagonal becomes ``1 - shift``, or 1
    where it was zero.
    """
    for j in range(len(matrix)):
        norms[j] = 0.0 if matrix[j, j] < 0 else np.sqrt(matrix[j, j])
    for i in range(len(matrix)):
        is_zero, row_norm = matrix[i, i] == 0, norms[i] if norms[i] > 0 else 1.0
        for j in range(len(matrix)):
            matrix[i, j] = matrix[i, j] / (norms[j] if norms[j] > 0 else 1.0) / row_norm
        if shift:
            matrix[i, i] = 1.0 if is_zero else 1 - shift if norms[i] > 0 else -1.0


@kernel
def unpivot_factor(
    lower: FloatArray, pivots: IntArray, rank: int, norms: FloatArray, out: FloatArray
) -> None:
    """Write the first `rank` rows of the factor ``lower.T`` to `out`, which starts as zeros.

    The columns return from the order of LAPACK's 1-based `pivots`, and are multiplied by `norms`.
    """
    for j in range(len(lower)):
        column = pivots[j] - 1
        for i in range(min(j + 1, rank)):
            out[i, column] = lower[j, i] * norms[column]


@kernel
def find_leading_signs(rows: FloatArray, tie_ratio: float, out: FloatArray) -> None:
    """Write the sign of each row's first entry of at least `tie_ratio` of its largest magnitude."""
    for i in range(len(rows)):
        maximum, out[i] = 0.0, 1.0
        for value in rows[i]:
            maximum = max(maximum, abs(value))
        for value in rows[i]:
            if abs(value) >= tie_ratio * maximum:
                out[i] = -1.0 if value < 0 else 1.0
                break


@kernel
def find_underflowed_column(root: FloatArray, min_magnitude: float) -> int:
    """Return the first column that has NaN, or is nonzero but under `min_magnitude`, else -1."""
    max_abs = np.zeros(root.shape[1])
    for row in root:
        for j in range(len(row)):
            if abs(row[j]) > max_abs[j] or row[j] != row[j]:
                max_abs[j] = abs(row[j])
    for j in range(len(max_abs)):
        if max_abs[j] != 0 and not max_abs[j] >= min_magnitude:
            return j
    return -1
