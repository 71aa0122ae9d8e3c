"""Euclidean distances between rows in which NaN marks a missing value."""

import numpy as np

from ..aliases import FloatArray
from ..compile import kernel
from ..vector import get_lane_count, load, load_first, offset_pointer, select_if_less, sum_lanes

_CACHED_VALUES = 2**14


@kernel
def fill_nan_euclidean(queries: FloatArray, points: FloatArray, out: FloatArray) -> None:
    """Set `out` to the distances over the columns present in both rows, rescaled to all columns.

    The distance is infinite if the rows share no column.
    """
    n, column_count = points.shape
    vector_stop, block_row_count = (
        column_count - column_count % get_lane_count(points),
        _CACHED_VALUES // column_count + 1,
    )
    padding = get_lane_count(points) - (column_count - vector_stop)
    for first in range(0, n, block_row_count):
        for q in range(len(queries)):
            a = offset_pointer(queries, q * column_count)
            for i in range(first, min(first + block_row_count, n)):
                b = offset_pointer(points, i * column_count)
                difference = load_first(a, vector_stop, column_count - vector_stop) - load_first(
                    b, vector_stop, column_count - vector_stop
                )
                squared = difference * difference  # NaN is not above -1
                sum_of_squares, counts = (
                    select_if_less(-1, squared, squared, 0),
                    select_if_less(-1, squared, 1, 0),
                )
                for j in range(0, vector_stop, get_lane_count(points)):
                    difference = load(a, j) - load(b, j)
                    squared = difference * difference
                    sum_of_squares += select_if_less(-1, squared, squared, 0)
                    counts += select_if_less(-1, squared, 1, 0)
                shared_count = sum_lanes(counts) - padding
                out[q, i] = (
                    np.sqrt(sum_lanes(sum_of_squares) * (column_count / shared_count))
                    if shared_count
                    else np.inf
                )
