"""Between-class and within-class sums of squares of sparse columns, in O(nnz) time."""

import numpy as np

from ..aliases import CSRArrays, FloatArray, IntArray
from ..compile import kernel
from .entries import get_entry_pointers


@kernel
def compute_class_sums_of_squares(
    entries: CSRArrays, codes: IntArray, class_sizes: FloatArray, out: FloatArray
) -> None:
    """Set ``out[j]`` to the between- and within-class sums of squares of column j.

    `entries` is the canonical X.T. Each class is shifted by its first entry, so that a constant
    column gives exact zeros.
    """
    (indptr, rows, values), n, k = get_entry_pointers(entries), codes.size, class_sizes.size
    present_classes, counts = np.empty(k, np.int64), np.zeros(k)
    origins, offsets = np.empty(k), np.empty(k)
    for j in range(len(out)):
        present_count = 0
        for p in range(indptr[j], indptr[j + 1]):
            c = codes[rows[p]]
            if not counts[c]:
                present_classes[present_count], origins[c], offsets[c] = c, values[p], 0.0
                present_count += 1
            counts[c] += 1
            offsets[c] += values[p] - origins[c]
        shift = values[indptr[j]] if indptr[j + 1] - indptr[j] == n else 0.0
        absent_row_count, mean, within = float(n), 0.0, 0.0
        for m in range(present_count):
            c = present_classes[m]
            zero_count = class_sizes[c] - counts[c]
            offsets[c] = (offsets[c] - zero_count * origins[c]) / class_sizes[c]
            within += zero_count * (origins[c] + offsets[c]) ** 2
            mean += class_sizes[c] * (origins[c] - shift + offsets[c])
            absent_row_count, counts[c] = absent_row_count - class_sizes[c], 0.0
        for p in range(indptr[j], indptr[j + 1]):
            within += (values[p] - origins[codes[rows[p]]] - offsets[codes[rows[p]]]) ** 2
        mean /= n
        between = absent_row_count * mean * mean
        for m in range(present_count):
            between += (
                class_sizes[present_classes[m]]
                * (origins[present_classes[m]] - shift + offsets[present_classes[m]] - mean) ** 2
            )
        out[j, 0], out[j, 1] = between, within
