"""Kernels on one row per class: origins, and the differences of the means."""

import numpy as np

from ..aliases import FloatArray
from ..compile import kernel


@kernel
def select_medians(sample: FloatArray, out: FloatArray) -> None:
    """Sort `sample`, of shape (k, m, d), along its short axis 1, and write the medians to `out`."""
    class_count, sample_size, _ = sample.shape
    for code in range(class_count):
        for k in range(1, sample_size):
            for i in range(k, 0, -1):  # an insertion sort without branches
                for j in range(out.shape[1]):
                    a, b = sample[code, i - 1, j], sample[code, i, j]
                    sample[code, i - 1, j] = b if b < a else a
                    sample[code, i, j] = a if b < a else b
        for j in range(out.shape[1]):
            out[code, j] = sample[code, sample_size // 2, j]


@kernel
def center_means(
    origins: FloatArray, offsets: FloatArray, counts: FloatArray, means: FloatArray, out: FloatArray
) -> None:
    """Write the class `means`, NaN for a zero count, and ``sqrt(counts) (means - overall mean)``.

    The differences are accurate however large the `origins` are.
    """
    class_count, column_count = origins.shape
    largest, total = 0, 0.0
    for code in range(class_count):
        total += counts[code]
        if counts[code] > counts[largest]:
            largest = code
    overall_mean = np.zeros(column_count)
    for code in range(class_count):
        fraction = counts[code] / total
        for j in range(column_count):
            means[code, j] = origins[code, j] + offsets[code, j] if counts[code] else np.nan
            out[code, j] = (origins[code, j] - origins[largest, j]) + offsets[code, j]
            overall_mean[j] += fraction * out[code, j]
    for code in range(class_count):
        factor = np.sqrt(counts[code])
        for j in range(column_count):
            out[code, j] = (out[code, j] - overall_mean[j]) * factor
