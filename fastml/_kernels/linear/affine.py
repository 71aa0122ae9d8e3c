"""The rounding errors of columns under an affine map, from their Gram factors."""

import math

import numpy as np

from ..aliases import FloatArray
from ..compile import inline_helper, kernel


@inline_helper
def _compute_magnitudes(rows: FloatArray, root_row_count: int, factor: float) -> FloatArray:
    """Return each column's rounding error in machine epsilons."""
    magnitudes = np.zeros(rows.shape[1])
    for i in range(root_row_count):
        for j in range(len(magnitudes)):
            magnitudes[j] += rows[i, j] * rows[i, j]
    for j in range(len(magnitudes)):
        peak = 0.0
        for i in range(root_row_count, (len(rows) + root_row_count) // 2):
            peak = max(peak, abs(rows[i, j]))
        magnitudes[j] = math.hypot(factor * np.sqrt(magnitudes[j]), peak)
    return magnitudes


@kernel
def map_epsilons(
    rows: FloatArray,
    eps: FloatArray,
    matrix: FloatArray,
    is_diagonal: bool,
    images: FloatArray,
    root_row_count: int,
    factor: float,
    out: FloatArray,
) -> None:
    """Set `out` to the relative errors of `images` that the errors `eps` of `rows` cause.

    Both hold a Gram factor of `root_row_count` rows, then the origins, then as many offsets.
    `factor` times a column's norm is its error of arithmetic. A diagonal `matrix` is one row.
    """
    magnitudes = _compute_magnitudes(rows, root_row_count, factor)
    image_magnitudes = _compute_magnitudes(images, root_row_count, factor)
    for k in range(len(out)):
        out[k] = 0.0
    for j in range(0 if is_diagonal else len(matrix)):
        for k in range(len(out)):
            out[k] += (eps[j] * magnitudes[j] * matrix[j, k]) ** 2
    for k in range(len(out)):
        error = eps[k] * magnitudes[k] * abs(matrix[0, k]) if is_diagonal else np.sqrt(out[k])
        out[k] = error / image_magnitudes[k] if image_magnitudes[k] > 0 else 0.0
