"""The sums over sample weights that degrees of freedom and likelihoods need."""

from ..aliases import FloatArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..elementary import log
from ..vector import (
    broadcast_scalar,
    get_lane_count,
    load,
    load_first,
    multiply_add,
    select_if_less,
    store,
    sum_lanes,
)

# Every float64 from this value on is an integer, so being one no longer indicates a count.
MAX_FREQUENCY = 2.0**52
# One logarithm serves the product of this many weights, if each is within these bounds.
_PRODUCT_LENGTH, _MIN_FACTOR, _MAX_FACTOR = 32, 1e-9, 1e9


@inline_helper
def _load_weights(weights: Pointer, index: int, stop: int) -> Vector:
    if index + get_lane_count(weights) <= stop:
        return load(weights, index)
    return load_first(weights, index, stop - index)


@kernel
def sum_weights(
    weights: FloatArray, start: int, stop: int, scale: float, workspace: FloatArray
) -> tuple[float, ...]:
    """Return 5 sums over ``weights[start:stop]``, which are finite and not negative.

    They are: the sum of ``scale * w``, the sum of its products over all pairs of rows, the number
    of positive weights, the sum of their logarithms, and a sum that is zero only if all weights are
    integers below `MAX_FREQUENCY`. `workspace` holds one vector.
    """
    lane_count = get_lane_count(weights)
    sums = pair_sums = counts = log_sums = fractions = broadcast_scalar(0, weights)
    for block_start in range(start, stop, _PRODUCT_LENGTH * lane_count):
        block_stop = min(block_start + _PRODUCT_LENGTH * lane_count, stop)
        product = minimum = maximum = broadcast_scalar(1, weights)
        is_full = block_stop - block_start == _PRODUCT_LENGTH * lane_count
        for k in range(_PRODUCT_LENGTH):  # a fixed count unrolls
            i = block_start + k * lane_count
            w = load(weights, i) if is_full else load_first(weights, i, max(stop - i, 0))
            pair_sums = multiply_add(sums, w * scale, pair_sums)
            sums += w * scale
            counts += select_if_less(0, w, 1, 0)
            factor = select_if_less(0, w, w, 1)
            product *= factor
            minimum = select_if_less(factor, minimum, factor, minimum)
            maximum = select_if_less(maximum, factor, factor, maximum)
        if sum_lanes(fractions) == 0:  # one fraction decides the result
            for i in range(block_start, block_stop, lane_count):
                w = _load_weights(weights, i, stop)
                fractions += abs((w + MAX_FREQUENCY) - MAX_FREQUENCY - w)
        fractions += select_if_less(maximum, MAX_FREQUENCY, 0, 1)
        if (
            sum_lanes(
                select_if_less(minimum, _MIN_FACTOR, 1, select_if_less(_MAX_FACTOR, maximum, 1, 0))
            )
            == 0
        ):
            log_sums += log(product)
        else:
            for i in range(block_start, block_stop, lane_count):
                w = _load_weights(weights, i, stop)
                log_sums += log(select_if_less(0, w, w, 1))
    store(workspace, 0, sums)
    weight_sum, pair_sum = 0.0, sum_lanes(pair_sums)
    for lane in range(lane_count):
        pair_sum += weight_sum * workspace[lane]
        weight_sum += workspace[lane]
    return weight_sum, pair_sum, sum_lanes(counts), sum_lanes(log_sums), sum_lanes(fractions)
