"""The nodes of a Newton basis: weighted medians of sorted columns."""

import math

import numpy as np

from ..aliases import BoolArray, FloatArray
from ..compile import kernel

_MEDIAN_QUANTILE = 0.4987654  # not 0.5, so that rounding never breaks a tie


@kernel
def select_nodes(
    values: FloatArray, weights: FloatArray, factors: FloatArray, is_zero: BoolArray
) -> None:
    """Write the node and the scale ``factors[j, k]`` of each factor k of the sorted ``values[j]``.

    The scale is the power of two that brings the largest product of the factors into [0.5, 1).
    ``is_zero[j]`` tells whether the product of all factors is zero on all values.
    """
    value_count = values.shape[1]
    products, cumulative = np.empty(value_count), np.empty(value_count)
    for j in range(len(values)):
        for i in range(value_count):
            products[i] = 1.0
        peak = scale = 1.0
        for k in range(factors.shape[1]):
            total = 0.0
            for i in range(value_count):
                products[i] *= scale
                total += products[i] * products[i] * weights[j, i]
                cumulative[i] = total
            node, peak = values[j, 0], 0.0
            for i in range(value_count):
                if cumulative[i] > _MEDIAN_QUANTILE * total:
                    node = values[j, i]
                    break
            for i in range(value_count):
                products[i] *= values[j, i] - node
                peak = max(peak, abs(products[i]))
            scale = math.ldexp(1.0, -max(math.frexp(peak)[1], -1000))
            factors[j, k, 0], factors[j, k, 1] = node, scale
        is_zero[j] = peak == 0
