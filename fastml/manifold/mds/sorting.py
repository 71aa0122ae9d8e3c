"""Parallel, interruptible sample sort of all pairs by dissimilarity."""

import math

import numpy as np

from fastml import _threading
from fastml._kernels.embedding import isotonic

_RUN_SIZE = 2**19  # pairs
_SAMPLES_PER_BUCKET = 16  # from each run, for each bucket


def sort_pairs(matrix: np.ndarray, run_size: int = _RUN_SIZE) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of the strict lower triangle, ascending, and their (row, column) pairs.

    Runs of rows are sorted independently and split at common pivots; each bucket is then merged.
    """
    n = len(matrix)
    pair_count = n * (n - 1) // 2
    run_count = pair_count // run_size + 1
    row_bounds = [math.isqrt(n * n * run // run_count) for run in range(run_count + 1)]

    def sort_run(run: int, _stop: int) -> list[tuple[np.ndarray, np.ndarray]]:
        first_row, stop_row = row_bounds[run : run + 2]
        values = matrix[first_row:stop_row, :stop_row][
            np.tri(stop_row - first_row, stop_row, first_row - 1, dtype=bool)
        ]
        order = values.argsort()
        run_pairs = np.empty((len(order), 2), np.int32)
        isotonic.unravel_pair_indices(order + first_row * (first_row - 1) // 2, run_pairs)
        return [(values[order], run_pairs)]

    runs = _threading.run_tasks(sort_run, run_count, 1, list.__add__)
    if run_count == 1:
        return runs[0]
    boundaries = _find_bucket_boundaries(
        [values for values, _ in runs], max(run_size // (_SAMPLES_PER_BUCKET * run_count), 1)
    )
    starts = boundaries.sum(axis=0)
    values = np.empty(pair_count)
    pairs = np.empty((pair_count, 2), np.int32)

    def merge_bucket(bucket: int, _stop: int) -> None:
        spans = [slice(*bounds) for bounds in boundaries[:, bucket : bucket + 2].tolist()]
        keys, run_pairs = (
            np.concatenate([array[span] for array, span in zip(arrays, spans, strict=True)])
            for arrays in zip(*runs, strict=True)
        )
        order, out = keys.argsort(kind="stable"), slice(*starts[bucket : bucket + 2])
        values[out], pairs[out] = keys[order], run_pairs.take(order, axis=0)

    _threading.run_tasks(merge_bucket, run_count, 1)
    return values, pairs


def _find_bucket_boundaries(runs: list[np.ndarray], stride: int) -> np.ndarray:
    """Return for each sorted run the boundaries of ``len(runs)`` buckets of balanced size."""
    sample = np.sort(np.concatenate([run[::stride] for run in runs]))
    pivot_indices = np.arange(1, len(runs)) * len(sample) // len(runs)
    pivots = sample[pivot_indices]
    # Ties can be split anywhere, so a long tie is divided among its buckets.
    first, last = sample.searchsorted(pivots), sample.searchsorted(pivots, "right")
    boundaries = []
    for run in runs:
        low, high = run.searchsorted(pivots), run.searchsorted(pivots, "right")
        boundaries.append(
            np.r_[0, low + (high - low) * (pivot_indices - first) // (last - first), len(run)]
        )
    return np.array(boundaries)
