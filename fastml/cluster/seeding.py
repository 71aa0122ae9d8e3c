"""Initial centers, which consume the random generator in the same order as scikit-learn."""

import math
from collections.abc import Callable
from functools import partial, singledispatch
from typing import NamedTuple

import numpy as np

from fastml import _threading
from fastml._data import require_memory
from fastml._kernels import packing
from fastml._kernels.kmeans.center_distances import CENTER_GROUP_SIZE
from fastml._kernels.kmeans.seeding import (
    BLOCK_SIZE,
    GROUP_SIZE,
    evaluate_groups,
    sample_rows,
    select_best_candidate,
    select_remaining_centers,
)
from fastml._kernels.scheduling import SERIAL_SCHEDULE, run_sum
from fastml._kernels.strided_blocks import describe_blocks
from fastml._matrix import FLOAT64, DesignMatrix, SparseMatrix
from fastml._matrix.weights import normalize_weights
from fastml.pairwise.centers import get_panel_row_count, raise_nonfinite_distance
from fastml.pairwise.sparse_centers import compute_sparse_squared_distances

_MAX_KERNEL_NS = 50_000_000  # bounds the Ctrl-C latency


def sample_random_rows(
    X: DesignMatrix, weights: np.ndarray | None, k: int, random_state: np.random.RandomState
) -> np.ndarray:
    """Sample k rows in proportion to `weights`, without replacement if there are enough."""
    probabilities = normalize_weights(weights, X.row_count)
    replace = bool(np.count_nonzero(probabilities) < k)
    return X.copy_rows(random_state.choice(X.row_count, k, replace=replace, p=probabilities))


class _SeedingState(NamedTuple):
    """The arrays of the seeding kernels. Each candidate has a slot, and so has the best so far."""

    uniforms: np.ndarray  # (k - 1, n_trials)
    weights: np.ndarray  # padded with zeros
    squared_distances: np.ndarray  # by slot and row: to the nearest center
    potentials: np.ndarray  # by slot and block of rows: their weighted sum
    candidate_indices: np.ndarray
    center_indices: np.ndarray


def seed_kmeans_plus_plus(
    X: DesignMatrix, weights: np.ndarray | None, k: int, random_state: np.random.RandomState
) -> np.ndarray:
    """Run greedy k-means++: each center is the best of a few rows sampled by distance²."""
    n, n_trials = X.row_count, 2 + int(math.log(k))
    require_memory(8 * n * (n_trials + 2), f"k-means++ on {n:,} rows", 'use init="random"')
    padded = np.zeros(-(-n // CENTER_GROUP_SIZE) * CENTER_GROUP_SIZE)
    padded[:n] = 1 if weights is None else weights
    distances = np.empty((n_trials + 1, len(padded)))
    potentials = np.empty((n_trials + 1, -(-n // BLOCK_SIZE)))
    indices = np.zeros(n_trials, np.int64)
    # The first center is sampled by weight alone.
    distances[0], potentials[0] = 1, np.add.reduceat(padded, np.arange(0, n, BLOCK_SIZE))
    uniform = random_state.random_sample(1)
    sample_rows(uniform, padded.sum(), potentials[0], distances[0], padded, indices)
    distances[0] = np.inf
    uniforms = random_state.random_sample((k - 1, n_trials))
    state = _SeedingState(uniforms, padded, distances, potentials, indices, np.empty(k, np.int64))
    _select_centers(X, state)
    return X.copy_rows(state.center_indices)


def _run_steps(
    X: DesignMatrix,
    state: _SeedingState,
    step_count: int,
    evaluate: Callable[[np.ndarray, int], None],
) -> int:
    """Select `step_count` centers by ``evaluate(candidates, best_slot)``. Return the best slot."""
    best_slot, indices = 0, state.candidate_indices
    for step in range(step_count):
        evaluate(X.copy_rows(indices if step else indices[:1]), best_slot)
        if (best_slot := select_best_candidate(step, best_slot, tuple(state))) < 0:
            raise_nonfinite_distance(X)
    return best_slot


@singledispatch
def _select_centers(X: DesignMatrix, state: _SeedingState) -> None:
    """Fill `state.center_indices`."""
    (n, n_features), k, n_trials = X.shape, len(state.center_indices), len(state.candidate_indices)
    zeros, panel_row_count = np.zeros(n_features), get_panel_row_count(X, n_features)
    row_ns = 0.3 * n_features + n_trials * (0.5 + 0.04 * n_features)
    task_size = _threading.compute_task_size(n, row_ns, multiple=BLOCK_SIZE, setup_ns=60_000)
    # Lazy columns are copied, so the task size is bounded.
    task_size = min(task_size, max(2**21 // n_features // BLOCK_SIZE, 1) * BLOCK_SIZE)
    in_one_call = n <= task_size and k * n * row_ns < _MAX_KERNEL_NS
    arrays = [part for part in X.parts if isinstance(part, np.ndarray)]

    def evaluate(candidates: np.ndarray, best_slot: int) -> None:
        arguments = candidates, state.weights, state.squared_distances, best_slot, state.potentials

        def make_task(values: list[np.ndarray], start: int) -> Callable[..., np.ndarray]:
            blocks = describe_blocks(values, packing.PACKERS[FLOAT64], start)
            return partial(evaluate_groups, (blocks, n, zeros, panel_row_count, arguments))

        def evaluate_block(start: int, stop: int) -> None:
            values = [part[start:stop] for part in X.parts]
            make_task(values, start)(SERIAL_SCHEDULE, start // GROUP_SIZE, -(-stop // GROUP_SIZE))

        if len(arrays) < len(X.parts):
            _threading.run_tasks(evaluate_block, n, task_size)
        else:  # a single step does not repay waking the workers
            group_ns = 0.0 if in_one_call else GROUP_SIZE * row_ns
            run_sum(make_task(arrays, 0), -(-n // GROUP_SIZE), group_ns)

    best_slot = _run_steps(X, state, 1 if in_one_call else k, evaluate)
    if in_one_call:
        values = [part[0:n] for part in X.parts]
        blocks = describe_blocks(values, packing.PACKERS[FLOAT64])
        panel = packing.allocate_panel(n_features + 2, panel_row_count, FLOAT64)
        buffers = np.empty((n_trials, n_features)), (zeros, panel, panel_row_count)
        if select_remaining_centers(blocks, n, best_slot, tuple(state), *buffers) < 0:
            raise_nonfinite_distance(X)


@_select_centers.register
def _select_sparse_centers(X: SparseMatrix, state: _SeedingState) -> None:
    n, distances = X.row_count, state.squared_distances

    def evaluate(candidates: np.ndarray, best_slot: int) -> None:
        slots = (best_slot + 1 + np.arange(len(candidates))) % len(distances)
        candidate_distances = compute_sparse_squared_distances(X, candidates).T
        minima = np.minimum(candidate_distances, distances[best_slot, :n], order="C")
        distances[slots, :n], distances[slots, n:] = minima, 0
        block_starts = np.arange(0, n, BLOCK_SIZE)
        state.potentials[slots] = np.add.reduceat(minima * state.weights[:n], block_starts, axis=1)

    _run_steps(X, state, len(state.center_indices), evaluate)
