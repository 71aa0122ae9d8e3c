"""The table of k-means sums, with one row per cluster.

A row stores the weight, the weighted sum of squared distances, and the cumulative amount added to
each, which bounds their rounding errors. The weighted sum of ``x - center`` follows.
"""

from ..aliases import BoolArray, FloatArray
from ..compile import kernel

WEIGHT, INERTIA, ENTERED_WEIGHT, ENTERED_INERTIA, OFFSET = range(5)
# A sum this many times smaller than the total added to it has canceled.
_CANCELLATION_FACTOR = 2.0**10


@kernel
def mark_canceled_sums(sums: FloatArray, out: BoolArray) -> None:
    for c in range(len(sums)):
        weight, inertia = (
            sums[c, WEIGHT] * _CANCELLATION_FACTOR,
            sums[c, INERTIA] * _CANCELLATION_FACTOR,
        )
        out[c] = weight < sums[c, ENTERED_WEIGHT] or inertia < sums[c, ENTERED_INERTIA]


@kernel
def move_to_means(sums: FloatArray, centers: FloatArray) -> None:
    for c in range(len(sums)):
        if sums[c, WEIGHT] > 0:
            for j in range(centers.shape[1]):
                centers[c, j] += sums[c, OFFSET + j] / sums[c, WEIGHT]


@kernel
def recenter_sums(sums: FloatArray, old_centers: FloatArray, new_centers: FloatArray) -> float:
    """Shift `sums` from `old_centers` to `new_centers`; return the sum of squared displacements."""
    squared_shift = 0.0
    for c in range(len(sums)):
        weight, inertia_decrease = sums[c, WEIGHT], 0.0
        for j in range(old_centers.shape[1]):
            displacement, offset = new_centers[c, j] - old_centers[c, j], sums[c, OFFSET + j]
            sums[c, OFFSET + j] = offset - weight * displacement
            inertia_decrease += displacement * (2 * offset - weight * displacement)
            squared_shift += displacement * displacement
        sums[c, INERTIA] -= inertia_decrease
        sums[c, ENTERED_INERTIA] += max(-inertia_decrease, 0.0)
    return squared_shift
