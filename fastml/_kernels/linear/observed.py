"""Steps on the column sums of `add_observed_sums` that would each take many NumPy calls."""

import math

import numpy as np

from ..aliases import FloatArray
from ..compile import kernel
from .scaling import DEVIATIONS, PEAK, SQUARES, WEIGHT

ACCURATE, CANCELED, OUT_OF_RANGE, NOT_FINITE = range(4)  # status codes, from best to worst
_MAX_EXPONENT = 128  # deviations beyond 2**±128 are rescaled before they are squared


@kernel
def reduce_lanes(lanes: FloatArray, out: FloatArray) -> None:
    """Set ``out[k, j]`` to the sum of ``lanes[j, k]``, or from row PEAK on, to its maximum."""
    for j in range(lanes.shape[0]):
        for k in range(lanes.shape[1]):
            result = 0.0
            for value in lanes[j, k]:
                result = result + value if k < PEAK else max(result, value)
            out[k, j] = result


@kernel
def convert_sums(
    sums: FloatArray,
    origins: FloatArray,
    factors: FloatArray,
    max_cancellation: float,
    out: FloatArray,
) -> int:
    """Write the weight, origin, offset and standard deviation of each column, and return a status.

    Rows 4 and 5 of `out` receive the `origins` and `factors` with which to repeat the pass.
    """
    status = ACCURATE
    for j in range(len(origins)):
        for k in range(PEAK, len(sums)):
            if not sums[k, j] < np.inf:
                return NOT_FINITE
        divisor = sums[WEIGHT, j] if sums[WEIGHT, j] > 0 else 1.0
        offset, mean_square = sums[DEVIATIONS, j] / divisor, sums[SQUARES, j] / divisor
        variance = np.maximum(mean_square - offset * offset, 0.0)
        out[0, j], out[1, j] = sums[WEIGHT, j], origins[j]
        out[2, j], out[3, j] = offset / factors[j], np.sqrt(variance) / factors[j]
        is_canceled = mean_square > max_cancellation * variance
        exponent = min(max(math.frexp(sums[PEAK, j])[1], -1000), 1000)
        out[4, j] = origins[j] + out[2, j] if is_canceled else origins[j]
        out[5, j] = math.ldexp(1.0, -exponent) if abs(exponent) > _MAX_EXPONENT else 1.0
        if out[5, j] != factors[j]:
            status = OUT_OF_RANGE
        elif is_canceled:
            status = max(status, CANCELED)
    return status
