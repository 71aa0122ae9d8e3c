"""The steps of non-metric SMACOF, on a list of pairs sorted by dissimilarity.

`points` and `updates` have one row per point. An isotonic fit is a list of *blocks* of pairs: the
end index and the sum of distances of each.
"""

import math

from ..aliases import BoolArray, FloatArray, IntArray, Pointer
from ..compile import inline_helper, kernel
from ..elementary import sqrt
from ..vector import load, load_first, offset_pointer, store, sum_lanes
from .stress import LANES, TIE_BREAK_OFFSET


@kernel
def unravel_pair_indices(indices: IntArray, pairs: IntArray) -> None:
    """Convert row-major `indices` of a strict lower triangle to (row, column) `pairs`."""
    for p in range(len(indices)):
        i = int((1 + math.sqrt(1 + 8 * indices[p])) / 2)
        pairs[p, 0], pairs[p, 1] = i, indices[p] - i * (i - 1) // 2


@inline_helper
def _compute_difference(a: Pointer, b: Pointer, axis: int) -> float:
    difference = a[axis] - b[axis]
    return difference + TIE_BREAK_OFFSET if axis == 0 else difference


@inline_helper
def _compute_distances(
    pairs: Pointer, pair_count: int, points: Pointer, k: int, out: Pointer
) -> None:
    for p in range(pair_count):
        a, b = (
            offset_pointer(points, pairs[2 * p] * k),
            offset_pointer(points, pairs[2 * p + 1] * k),
        )
        squared = 0.0
        for axis in range(k):
            squared += _compute_difference(a, b, axis) ** 2
        out[p] = squared
    vector_stop = pair_count - pair_count % LANES
    for p in range(0, vector_stop, LANES):
        store(out, p, sqrt(load(out, p)))
    for p in range(vector_stop, pair_count):
        out[p] = math.sqrt(out[p])


@inline_helper
def _sum_values(values: Pointer, pair_count: int) -> float:
    vector_stop = pair_count - pair_count % LANES
    sums = load_first(values, vector_stop, pair_count - vector_stop)
    for p in range(0, vector_stop, LANES):
        sums += load(values, p)
    return sum_lanes(sums)


@inline_helper
def _find_candidate_ends(distances: Pointer, tied: Pointer, pair_count: int, out: Pointer) -> int:
    """Write to `out` the indices in a run at which a block can end, and return their number.

    Blocks end at the vertices of the lower convex hull of the cumulative sums. After centering, a
    vertex is lower than all sums between it and one end of the run, which holds for about
    √pair_count indices.
    """
    mean, candidate_count, minimum_index = _sum_values(distances, pair_count) / pair_count, 0, 0
    cumulative_sum = minimum = 0.0
    for p in range(pair_count - 1):
        cumulative_sum += distances[p] - mean
        if cumulative_sum < minimum and not tied[p]:
            minimum, minimum_index = cumulative_sum, p + 1
            out[candidate_count] = p + 1
            candidate_count += 1
    first, cumulative_sum, minimum = candidate_count, 0.0, 0.0
    for p in range(pair_count - 1, minimum_index, -1):
        cumulative_sum -= distances[p] - mean
        if cumulative_sum < minimum and not tied[p - 1]:
            minimum, out[candidate_count] = cumulative_sum, p
            candidate_count += 1
    for a in range((candidate_count - first) // 2):
        out[first + a], out[candidate_count - 1 - a] = out[candidate_count - 1 - a], out[first + a]
    out[candidate_count] = pair_count
    return candidate_count + 1


@inline_helper
def _pool_block(ends: Pointer, sums: Pointer, last_block: int, end: int, block_sum: float) -> int:
    """Append a block after `last_block`, merge while the means do not increase; return its index.

    Block 0 is an empty sentinel.
    """
    while last_block and sums[last_block] * (end - ends[last_block]) >= block_sum * (
        ends[last_block] - ends[last_block - 1]
    ):
        block_sum += sums[last_block]
        last_block -= 1
    ends[last_block + 1], sums[last_block + 1] = end, block_sum
    return last_block + 1


@kernel
def fit_isotonic_runs(
    pairs: IntArray,
    tied: BoolArray,
    run_bounds: IntArray,
    points: FloatArray,
    distances: FloatArray,
    blocks: tuple[IntArray, FloatArray, IntArray],
) -> int:
    """Compute `distances` over `run_bounds` and their isotonic fit; return the block count.

    No bound separates a pair from the next one if they are `tied`. `blocks` is (ends, sums,
    buffer), each longer than the number of pairs.
    """
    (ends, sums, indices), k, last_block = blocks, points.shape[1], 0
    ends[0] = run_bounds[0]
    for run in range(len(run_bounds) - 1):
        start, pair_count = run_bounds[run], run_bounds[run + 1] - run_bounds[run]
        if pair_count == 0:
            continue
        run_pairs, values, summed_count = (
            offset_pointer(pairs, 2 * start),
            offset_pointer(distances, start),
            0,
        )
        if k == 2:  # a constant lets the compiler unroll the axes
            _compute_distances(run_pairs, pair_count, points, 2, values)
        else:
            _compute_distances(run_pairs, pair_count, points, k, values)
        for c in range(
            _find_candidate_ends(values, offset_pointer(tied, start), pair_count, indices)
        ):
            block_sum, summed_count = (
                _sum_values(offset_pointer(values, summed_count), indices[c] - summed_count),
                indices[c],
            )
            last_block = _pool_block(ends, sums, last_block, start + summed_count, block_sum)
    return last_block


@kernel
def pool_adjacent_violators(ends: IntArray, sums: FloatArray) -> int:
    """Pool the blocks in place until their means increase, and return the block count."""
    last_block = 0
    for block in range(1, len(ends)):
        last_block = _pool_block(ends, sums, last_block, ends[block], sums[block])
    return last_block


@inline_helper
def _add_pair_updates(
    pairs: Pointer,
    distances: Pointer,
    pair_count: int,
    disparity: float,
    points: Pointer,
    k: int,
    out: Pointer,
) -> tuple[float, float]:
    stress = sum_of_squares = 0.0
    for p in range(pair_count):
        i, j, distance = pairs[2 * p] * k, pairs[2 * p + 1] * k, distances[p]
        error = disparity - distance
        stress, sum_of_squares, ratio = (
            stress + error**2,
            sum_of_squares + distance**2,
            error / distance,
        )
        for axis in range(k):
            update = (
                _compute_difference(offset_pointer(points, i), offset_pointer(points, j), axis)
                * ratio
            )
            offset_pointer(out, i)[axis] += update
            offset_pointer(out, j)[axis] -= update
    return stress, sum_of_squares


@kernel
def add_block_gradients(
    pairs: IntArray,
    distances: FloatArray,
    ends: IntArray,
    disparities: FloatArray,
    points: FloatArray,
    updates: FloatArray,
) -> tuple[float, float]:
    """Add to `updates` the descent direction of the stress of the blocks between `ends`.

    Returns that stress, relative to `disparities`, and the sum of squared distances.
    """
    k, stress, sum_of_squares = points.shape[1], 0.0, 0.0
    for block in range(len(disparities)):
        start, pair_count = ends[block], ends[block + 1] - ends[block]
        run_pairs, values = offset_pointer(pairs, 2 * start), offset_pointer(distances, start)
        if k == 2:
            block_result = _add_pair_updates(
                run_pairs, values, pair_count, disparities[block], points, 2, updates
            )
        else:
            block_result = _add_pair_updates(
                run_pairs, values, pair_count, disparities[block], points, k, updates
            )
        stress, sum_of_squares = stress + block_result[0], sum_of_squares + block_result[1]
    return stress, sum_of_squares
