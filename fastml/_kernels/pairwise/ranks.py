"""The ranks of a few values within each row of a distance matrix."""

from ..aliases import FloatArray, IntArray
from ..compile import kernel
from ..vector import (
    broadcast_scalar,
    get_lane_count,
    load,
    mask_not_greater,
    offset_pointer,
    select_if_less,
    store,
    sum_lanes,
)


@kernel
def count_smaller(distances: FloatArray, thresholds: FloatArray, out: IntArray) -> None:
    """Set ``out[i, j]`` to the number of entries of row i below ``thresholds[i, j]``.

    `distances` is overwritten. Its column count is a multiple of the lane count.
    """
    lane_count, column_count = get_lane_count(distances), distances.shape[1]
    for i in range(len(distances)):
        row, limit, stop = offset_pointer(distances, i * column_count), thresholds[i].max(), 0
        for column in range(0, column_count, lane_count):  # drops vectors above all thresholds
            values = load(row, column)
            store(row, stop, values)
            stop += lane_count * (mask_not_greater(values, limit) != 0)
        for j in range(thresholds.shape[1]):
            counts, threshold = broadcast_scalar(0, row), thresholds[i, j]
            for column in range(0, stop, lane_count):
                counts += select_if_less(load(row, column), threshold, 1, 0)
            out[i, j] = sum_lanes(counts)
