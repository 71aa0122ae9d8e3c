"""The partition of keys at a rank, for the k-d trees."""

import numpy as np

from .aliases import Pointer
from .compile import inline_helper


@inline_helper
def _move_smaller_keys(keys: Pointer, order: Pointer, low: int, high: int, limit: float) -> int:
    """Move the keys below `limit` to the start of ``keys[low:high]``, and return their end.

    Branchless, because the comparisons are unpredictable.
    """
    end = low
    for i in range(low, high):
        key, point = keys[i], order[i]
        keys[i], order[i] = keys[end], order[end]
        keys[end], order[end] = key, point
        end += key < limit
    return end


@inline_helper
def partition_keys(
    keys: Pointer, order: Pointer, low: int, high: int, rank: int, pivot: float
) -> None:
    """Partition ``keys[low:high]`` and `order` at `rank`, by quickselect from `pivot`."""
    state = np.uint32(rank)
    while low < rank < high:
        end = _move_smaller_keys(keys, order, low, high, pivot)
        if end == low:  # the pivot is the minimum, so separate the keys that equal it
            end = _move_smaller_keys(
                keys, order, low, high, np.nextafter(pivot, np.float32(np.inf))
            )
            if end == low or end >= rank:
                return
        low, high = (end, high) if end <= rank else (low, end)
        state = np.uint32(state * 1664525 + 1013904223)
        pivot = keys[low + (np.int64(state) * (high - low) >> 32)]
