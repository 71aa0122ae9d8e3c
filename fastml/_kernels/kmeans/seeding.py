"""Greedy k-means++: evaluate a few candidates for the next center, and sample new candidates.

`squared_distances` has one row per candidate, plus one. Row `current` stores each point's squared
distance to its nearest center. The following rows, cyclically, store that value with each candidate
added. `potentials` stores their weighted sums over each block of BLOCK_SIZE points.
"""

import numpy as np

from ..aliases import FloatArray, IntArray
from ..compile import inline_helper, kernel
from ..packing import align_pointer, pack_rows, round_up
from ..parallel import Schedule, allocate_task_panel, make_parallel_sum
from ..vector import (
    broadcast_scalar,
    load,
    multiply_add,
    offset_pointer,
    select_if_less,
    store,
    sum_lanes,
)
from .center_distances import CENTER_GROUP_SIZE, LANES, compute_pair_distances

BLOCK_SIZE = 512
GROUP_SIZE = BLOCK_SIZE // 32  # rows; a task of `run_sum` has a multiple of 32 groups


@inline_helper
def _evaluate_candidates(
    blocks: IntArray,
    start: int,
    stop: int,
    candidates: FloatArray,
    weights: FloatArray,
    squared_distances: FloatArray,
    current: int,
    potentials: FloatArray,
    workspace: tuple[FloatArray, FloatArray, int],
) -> None:
    """Fill `squared_distances` and `potentials` for `candidates`.

    `weights` is zero-padded, and `start` is a multiple of BLOCK_SIZE.
    """
    zeros, panel_workspace, block_row_count = workspace
    (candidate_count, column_count), panel, stride = (
        candidates.shape,
        align_pointer(panel_workspace),
        panel_workspace.shape[1],
    )
    pair, slot_count = offset_pointer(panel, column_count * stride), len(squared_distances)
    center_table = offset_pointer(candidates, 0), candidate_count, column_count
    for first in range(start, stop, BLOCK_SIZE):
        end = min(first + BLOCK_SIZE, stop)
        for slot in range(slot_count):
            potentials[slot, first // BLOCK_SIZE] = 0
        for row in range(first, end, block_row_count):
            row_count = min(block_row_count, end - row)
            padded_row_count = round_up(row_count, CENTER_GROUP_SIZE)
            pack_rows(
                blocks, row, row_count, padded_row_count, zeros, panel, stride, block_row_count
            )
            nearest = offset_pointer(squared_distances, current * squared_distances.shape[1] + row)
            for trial in range(candidate_count):
                if trial % 2 == 0:
                    for i in range(0, padded_row_count, CENTER_GROUP_SIZE):
                        out = offset_pointer(pair, i)
                        compute_pair_distances(
                            offset_pointer(panel, i), stride, center_table, trial, out, stride
                        )
                slot = current + 1 + trial
                slot -= slot_count * (slot >= slot_count)
                out, potential = (
                    offset_pointer(squared_distances, slot * squared_distances.shape[1] + row),
                    broadcast_scalar(0, panel),
                )
                for i in range(0, padded_row_count, LANES):
                    new_distance, old_distance = (
                        load(pair, trial % 2 * stride + i),
                        load(nearest, i),
                    )
                    squared = select_if_less(old_distance, new_distance, old_distance, new_distance)
                    store(out, i, squared)
                    potential = multiply_add(squared, load(weights, row + i), potential)
                potentials[slot, first // BLOCK_SIZE] += sum_lanes(potential)


@inline_helper
def _evaluate_groups(
    start: int,
    stop: int,
    _out: FloatArray,
    blocks: IntArray,
    row_count: int,
    zeros: FloatArray,
    panel_row_count: int,
    arguments: tuple[FloatArray, FloatArray, FloatArray, int, FloatArray],
) -> None:
    workspace = zeros, allocate_task_panel(len(zeros) + 2, panel_row_count, zeros), panel_row_count
    first, last = start * GROUP_SIZE, min(stop * GROUP_SIZE, row_count)
    candidates, weights, distances, current, potentials = arguments
    _evaluate_candidates(
        blocks, first, last, candidates, weights, distances, current, potentials, workspace
    )


_evaluate_in_parallel = make_parallel_sum(_evaluate_groups)


@kernel
def evaluate_groups(arguments: tuple, schedule: Schedule, start: int, stop: int) -> FloatArray:
    """Call `_evaluate_groups` with `arguments`. Return an empty sum for `run_sum`."""
    sums = np.empty(0)
    _evaluate_in_parallel(schedule, start, stop, sums, arguments)
    return sums


@kernel
def sample_rows(
    uniforms: FloatArray,
    total_potential: float,
    potentials: FloatArray,
    squared_distances: FloatArray,
    weights: FloatArray,
    out: IntArray,
) -> None:
    """Sample rows with probability proportional to ``weights * squared_distances``.

    ``out[t]`` is the row at which the cumulative sum exceeds ``uniforms[t] * total_potential``.
    `out` is unchanged if all products are zero.
    """
    for t in range(len(uniforms)):
        threshold, block, remainder, cumulative_sum = uniforms[t] * total_potential, 0, 0.0, 0.0
        for b in range(len(potentials)):
            if potentials[b] > 0 and cumulative_sum <= threshold:
                block, remainder = b, threshold - cumulative_sum
            cumulative_sum += potentials[b]
        for i in range(block * BLOCK_SIZE, min((block + 1) * BLOCK_SIZE, len(squared_distances))):
            contribution = weights[i] * squared_distances[i]
            if contribution > 0 and remainder >= 0:
                out[t] = i
            remainder -= contribution


@kernel
def select_best_candidate(step: int, current: int, state: tuple[np.ndarray, ...]) -> int:
    """Select the best candidate of `step`, and sample the candidates of the next step.

    Returns the new `current`, or -1 if a potential is not finite.
    """
    uniforms, weights, squared_distances, potentials, candidate_rows, center_rows = state
    best, minimum = -1, np.inf
    for trial in range(len(candidate_rows) if step else 1):
        slot, potential = (current + 1 + trial) % len(squared_distances), 0.0
        for contribution in potentials[slot]:
            potential += contribution
        if not potential < np.inf:
            return -1
        if potential < minimum:
            best, minimum, center_rows[step] = slot, potential, candidate_rows[trial]
    if step < len(uniforms):
        sample_rows(
            uniforms[step],
            minimum,
            potentials[best],
            squared_distances[best],
            weights,
            candidate_rows,
        )
    return best


@kernel
def select_remaining_centers(
    blocks: IntArray,
    row_count: int,
    current: int,
    state: tuple[np.ndarray, ...],
    candidates: FloatArray,
    workspace: tuple[FloatArray, FloatArray, int],
) -> int:
    """Run all steps after the first, for inputs so small that Python overhead would dominate."""
    _, weights, squared_distances, potentials, candidate_rows, center_rows = state
    for step in range(1, len(center_rows)):
        for trial, row in enumerate(candidate_rows):
            pack_rows(blocks, row, 1, 1, workspace[0], offset_pointer(candidates[trial], 0), 1, 0)
        _evaluate_candidates(
            blocks,
            np.int64(0),
            row_count,
            candidates,
            weights,
            squared_distances,
            current,
            potentials,
            workspace,
        )
        current = select_best_candidate(step, current, state)
        if current < 0:
            break
    return current
