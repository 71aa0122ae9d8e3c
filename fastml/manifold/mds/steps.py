"""One SMACOF iteration, for metric and non-metric MDS."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from fastml import _threading
from fastml._kernels.embedding import isotonic
from fastml._kernels.embedding.stress import LANES, sum_pair_gradients
from fastml._kernels.pairwise.pairs import allocate_aligned_zeros
from fastml._kernels.scheduling import run_sum
from fastml._matrix import (
    FLOAT64,
)
from fastml.manifold.mds.sorting import sort_pairs

_RUN_SIZE = 1024  # pairs per run of the isotonic regression
_TIE_TOLERANCE = 1e-12  # relative difference below which dissimilarities are tied
_MAX_KNOTS = 1024


class SmacofStep(NamedTuple):
    """The stress of an embedding, the sum of its squared distances, and its Guttman transform."""

    stress: float
    sum_of_squares: float
    next_points: np.ndarray


def _add_steps(left_step: SmacofStep, right_step: SmacofStep) -> SmacofStep:
    return SmacofStep(
        left_step.stress + right_step.stress,
        left_step.sum_of_squares + right_step.sum_of_squares,
        left_step.next_points + right_step.next_points,
    )


def pack_columns(points: np.ndarray) -> np.ndarray:
    """Return `points` transposed, aligned and padded for the stress kernels."""
    n, k = points.shape
    out = allocate_aligned_zeros((k, n - n % LANES + LANES), FLOAT64)
    out[:, :n] = points.T
    return out


def compute_metric_step(targets: np.ndarray, points: np.ndarray) -> SmacofStep:
    """Return the Guttman transform of `points`, from the strict lower triangle of `targets`."""
    (n, k), columns = points.shape, pack_columns(points)
    task = partial(sum_pair_gradients, targets, columns)
    sums = run_sum(task, n, n * (0.3 + 0.15 * k), 2 * n * k)
    updates = sums[:-2].reshape(columns.shape)[:, :n]
    return SmacofStep(sums.item(-2), sums.item(-1), np.divide(updates.T, n, order="C"))


def _subsample_knots(indices: np.ndarray) -> np.ndarray:
    return indices[np.linspace(0, len(indices) - 1, min(len(indices), _MAX_KNOTS)).astype(int)]


class RankedPairs:
    """The pairs sorted by dissimilarity. Zeros denote missing values and are excluded.

    Tied pairs share one disparity, and the disparities have a mean square of 1.
    """

    BYTES_PER_PAIR = 48

    def __init__(self, matrix: np.ndarray) -> None:
        values, pairs = sort_pairs(matrix)
        self.missing_count = int(values.searchsorted(0, "right"))
        values, self.pairs = values[self.missing_count :], pairs[self.missing_count :]
        self.pair_count = len(values)
        self.mean_square = np.einsum("i,i", values, values) / len(values)
        self.tied_mask = np.zeros(self.pair_count, np.uint8)

        def find_ties(start: int, stop: int) -> list[tuple[np.ndarray, np.ndarray]]:
            following = values[start + 1 : stop + 1]
            block = slice(start, start + len(following))
            self.tied_mask[block] = values[block] >= following * (1 - _TIE_TOLERANCE)
            tie_ends = start + np.flatnonzero(self.tied_mask[start:stop] == 0)
            run_starts = np.arange(start + _RUN_SIZE, tie_ends.max(initial=0), _RUN_SIZE)
            return [
                (
                    np.r_[tie_ends[tie_ends.searchsorted(run_starts)], tie_ends[-1:]] + 1,
                    _subsample_knots(tie_ends),
                )
            ]

        task_results = _threading.run_tasks(
            find_ties,
            self.pair_count,
            _threading.compute_task_size(self.pair_count, 4),
            list.__add__,
        )
        run_bounds, knot_indices = map(np.concatenate, zip(*task_results, strict=True))
        self.run_bounds, self.knot_indices = np.r_[0, run_bounds], _subsample_knots(knot_indices)
        self.knot_values = values[self.knot_indices]
        self.distances = values  # reuses the buffer

    def fit_disparities(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fit the distances isotonically. Return the block boundaries and the block values."""

        def fit_runs(start: int, stop: int) -> list[tuple[np.ndarray, np.ndarray]]:
            run_bounds = self.run_bounds[start : stop + 1]
            capacity = run_bounds[-1] - run_bounds[0] + 1
            ends = np.empty(capacity, np.int64)
            sums = np.empty(capacity)
            workspace = np.empty(capacity, np.int64)
            blocks = ends, sums, workspace
            block_count = isotonic.fit_isotonic_runs(
                self.pairs, self.tied_mask, run_bounds, points, self.distances, blocks
            )
            return [(ends[1 : block_count + 1].copy(), sums[1 : block_count + 1].copy())]

        run_count = len(self.run_bounds) - 1
        task_size = _threading.compute_task_size(run_count, _RUN_SIZE * (2 + points.shape[1] / 2))
        task_results = _threading.run_tasks(fit_runs, run_count, task_size, list.__add__)
        ends, sums = (np.concatenate([[0], *arrays]) for arrays in zip(*task_results, strict=True))
        block_count = isotonic.pool_adjacent_violators(ends, sums)
        ends, sums = ends[: block_count + 1], sums[1 : block_count + 1]
        disparities = sums / np.diff(ends)
        return ends, disparities / math.sqrt(np.einsum("i,i", disparities, sums) / self.pair_count)

    def compute_step(self, points: np.ndarray) -> SmacofStep:
        """Return the Guttman transform; the target of a missing pair is its current distance."""
        (n, k), (ends, disparities) = points.shape, self.fit_disparities(points)

        def sum_gradients(start: int, stop: int) -> SmacofStep:
            first, last = ends.searchsorted(start, "right") - 1, ends.searchsorted(stop)
            blocks, updates = ends[first : last + 1].copy(), np.zeros((n, k))
            blocks[0], blocks[-1] = start, stop
            arguments = self.pairs, self.distances, blocks, disparities[first:last], points, updates
            stress, sum_of_squares = isotonic.add_block_gradients(*arguments)
            return SmacofStep(stress, sum_of_squares, updates)

        task_size = _threading.compute_task_size(self.pair_count, 1 + k / 2, setup_ns=2 * n * k)
        stress, sum_of_squares, updates = _threading.run_tasks(
            sum_gradients, self.pair_count, task_size, _add_steps
        )
        return SmacofStep(stress, sum_of_squares, points + updates / n)

    def compute_curve(self, points: np.ndarray) -> np.ndarray:
        """Return shape (2, n_knots): ascending dissimilarities, and their disparities."""
        ends, disparities = self.fit_disparities(points)
        return np.array(
            [self.knot_values, disparities[ends.searchsorted(self.knot_indices, "right") - 1]]
        )
