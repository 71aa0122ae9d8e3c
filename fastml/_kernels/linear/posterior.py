"""Reductions along short rows of class scores, for which NumPy has a large overhead per row."""

from ..aliases import FloatArray, IntArray
from ..compile import kernel
from ..elementary import exp
from ..vector import (
    broadcast_scalar,
    get_lane_count,
    load,
    load_first,
    offset_pointer,
    store,
    store_first,
    sum_lanes,
)


@kernel
def find_row_argmax(scores: FloatArray, out: IntArray) -> None:
    """Set ``out[i]`` to the index of the first maximum of ``scores[i]``."""
    for i in range(scores.shape[0]):
        best, largest = 0, scores[i, 0]
        for k in range(1, scores.shape[1]):
            # Arithmetic, because a branch here is mispredicted on most rows.
            best = max(best, k * (scores[i, k] > largest))
            largest = max(largest, scores[i, k])
        out[i] = best


@kernel
def subtract_row_max(scores: FloatArray) -> None:
    """Shift each row so that its largest score is 0."""
    for i in range(scores.shape[0]):
        largest = scores[i, 0]
        for k in range(1, scores.shape[1]):
            largest = max(largest, scores[i, k])
        for k in range(scores.shape[1]):
            scores[i, k] -= largest


@kernel
def apply_softmax(scores: FloatArray, out: FloatArray) -> None:
    """Set `out`, which may be `scores`, to ``exp(scores)`` divided by its row sums.

    This overwrites `scores`, which must be contiguous.
    """
    (n, column_count), lane_count = scores.shape, get_lane_count(scores)
    vector_stop = scores.size - scores.size % lane_count
    for k in range(0, vector_stop, lane_count):
        store(scores, k, exp(load(scores, k)))
    tail_size = scores.size - vector_stop
    store_first(scores, vector_stop, tail_size, exp(load_first(scores, vector_stop, tail_size)))
    for i in range(n):
        exponentials, probabilities, sums = (
            offset_pointer(scores, i * column_count),
            offset_pointer(out, i * column_count),
            broadcast_scalar(0, scores),
        )
        for k in range(0, column_count, lane_count):
            sums += load_first(exponentials, k, column_count - k)
        inverse = 1 / sum_lanes(sums)
        for k in range(column_count):
            probabilities[k] = exponentials[k] * inverse
