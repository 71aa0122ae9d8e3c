"""Merging small fronts into their parents, which trades fill-in for fewer and larger fronts."""

from ..aliases import FloatArray, IntArray
from ..compile import inline_helper, kernel


def estimate_front_cost[Size: (int, IntArray)](
    pivot_count: Size, border_size: Size
) -> float | FloatArray:
    """Return the nanoseconds to assemble and eliminate a front, and to solve with it 20 times."""
    p, b = pivot_count, border_size
    products = p * (p * p / 3 + p * b + b * b)
    return 40_000 + products / 40 + 2 * b * b + 20 * p * (p / 2 + b)


_estimate_cost = inline_helper(estimate_front_cost)


@kernel
def merge_fronts(
    children: IntArray,
    parents: IntArray,
    border_sizes: IntArray,
    pivot_counts: IntArray,
    merged_into: IntArray,
) -> None:
    """Merge each of `children`, which follow their own, into its parent if that lowers the cost.

    `merged_into` starts as the identity, and receives the front that contains each front.
    """
    for child in children:
        parent = parents[child]
        merged_count = pivot_counts[child] + pivot_counts[parent]
        separate_cost = _estimate_cost(pivot_counts[child], border_sizes[child])
        separate_cost += _estimate_cost(pivot_counts[parent], border_sizes[parent])
        if _estimate_cost(merged_count, border_sizes[parent]) < separate_cost:
            pivot_counts[parent], merged_into[child] = merged_count, parent
    for child in children[::-1]:
        merged_into[child] = merged_into[merged_into[child]]
