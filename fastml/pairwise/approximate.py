"""Approximate nearest neighbors for large n_samples, by an inverted file index.

K-means splits the points into lists, and a query scans those with the nearest centers. All queries
that scan a list share one float32 matrix product. The reported distances are exact.
"""

import math
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from fastml import _threading
from fastml._data import require_memory
from fastml._kernels.pairwise.candidates import gather_centered, measure_candidates, push_candidates

from .metric_transforms import METRIC_TRANSFORMS
from .metrics import Metric, compute_central_point
from .neighbors import find_nearest_neighbors
from .searches import Neighbors, find_nearest_in_matrix, remove_self_neighbors

METRICS = tuple(map(Metric, ("euclidean", "cosine", "correlation", "hellinger")))
_MIN_RECALL, _SAMPLE_SIZE = 0.97, 256
_TRAINING_POINTS_PER_LIST, _TRAINING_ITERATIONS = 24, 3
_BLOCK_SIZE = 2048  # queries per task, and points per product


def find_approximate_neighbors(metric: Metric, points: np.ndarray, k: int) -> Neighbors:
    """Return the approximate k nearest neighbors of each point, excluding itself.

    The number of lists scanned gives a recall of 97% on a sample. The exact search is used if that
    would cost as much, or if float32 cannot distinguish the points.
    """
    if metric.canonicalize() not in METRICS:
        raise ValueError(
            "Approximate neighbors need the Euclidean, cosine, correlation or Hellinger metric, "
            f"got {metric.name!r}."
        )
    if transform := METRIC_TRANSFORMS.get(metric.name):
        transformed = transform.transform_points(points)
        distances, indices = find_approximate_neighbors(Metric(), transformed, k)
        return Neighbors(transform.from_euclidean(distances), indices)
    n = len(points)
    require_memory(16 * n * k, f"{k:,} neighbors of {n:,} points", "lower n_neighbors")
    with _threading.limit_blas_threads():
        index = _InvertedFileIndex(points)
        if not (probe_count := index.select_probe_count(k + 1)):
            return find_nearest_neighbors(Metric(), points, k)
        neighbors = Neighbors(np.empty((n, k)), np.empty((n, k), np.int64))

        def search_block(start: int, stop: int) -> None:
            queries = index.order[start:stop]  # points of one list scan mostly the same lists
            neighbors.distances[queries], neighbors.indices[queries] = remove_self_neighbors(
                index.find_nearest(queries, k + 1, probe_count), queries
            )

        _threading.run_tasks(search_block, n, _BLOCK_SIZE)
    # The scanned lists of these rows held fewer than k points.
    if len(incomplete_rows := np.flatnonzero(neighbors.distances[:, -1] == np.inf)):
        exact = find_nearest_neighbors(Metric(), points, k + 1, points[incomplete_rows])
        neighbors.distances[incomplete_rows], neighbors.indices[incomplete_rows] = (
            remove_self_neighbors(exact, incomplete_rows)
        )
    return neighbors


def _scan_all_points(points: np.ndarray, queries: np.ndarray, k: int) -> Neighbors:
    """Return the exact neighbors of a few `queries`, for which an index would not pay off."""
    fill, no_self_indices = Metric().make_fill(queries), np.full(len(queries), -1)

    def scan_block(start: int, stop: int) -> list[Neighbors]:
        fill(points[start:stop], len(queries), distances := np.empty((stop - start, len(queries))))
        nearest = find_nearest_in_matrix(distances.T.copy(), no_self_indices, min(k, stop - start))
        return [Neighbors(nearest.distances, nearest.indices + start)]

    blocks = _threading.run_tasks(scan_block, len(points), _BLOCK_SIZE, list.__add__)
    distances, indices = map(np.hstack, zip(*blocks, strict=True))
    distances, ranks = find_nearest_in_matrix(distances, no_self_indices, k)
    return Neighbors(distances, np.take_along_axis(indices, ranks, 1))


def _gather_rows(
    points: np.ndarray, indices: np.ndarray, center: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``points[indices] - center``, and its squared row norms."""
    rows, norms = (
        np.empty((len(indices), len(center)), np.float32),
        np.empty(len(indices), np.float32),
    )
    gather_centered(points, indices, center, rows, norms)
    return rows, norms


def _allocate_heaps(query_count: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    return np.full((query_count, k), np.inf, np.float32), np.full((query_count, k), -1)


class _InvertedFileIndex:
    """List i holds the points ``order[bounds[i]:bounds[i + 1]]``. Queries are point indices."""

    def __init__(self, points: np.ndarray) -> None:
        n, origin = len(points), compute_central_point(points)
        self.points, self.rounded = points, np.empty(points.shape, np.float32)
        scale = max(points.max(axis=0) - points.min(axis=0)) or 1.0

        def round_block(start: int, stop: int) -> None:
            np.divide(points[start:stop] - origin, scale, out=self.rounded[start:stop])

        _threading.run_tasks(round_block, n, 2**17 // len(origin) + 1)
        list_count = max(1, min(int(1.5 * math.sqrt(n)), n // 40))
        self.shuffled = np.random.default_rng(0).permutation(n)
        training = self.shuffled[: _TRAINING_POINTS_PER_LIST * list_count]
        self.centers = self.rounded[training[:list_count]]
        for _ in range(_TRAINING_ITERATIONS):
            labels = self._assign_lists(training)
            counts = np.bincount(labels)
            weights = (1 / counts[labels]).astype(np.float32)
            means = csr_array((weights, (labels, training)), (len(counts), n)) @ self.rounded
            self.centers = means[counts > 0]
        self.labels = self._assign_lists(np.arange(n))
        self.order = self.labels.argsort(kind="stable")
        self.bounds = self.labels[self.order].searchsorted(np.arange(len(self.centers) + 1))

    def select_probe_count(self, k: int) -> int:
        """Return the number of lists that a query must scan, or 0 if an exact search is better."""
        sample = self.shuffled[-_SAMPLE_SIZE:]
        exact = _scan_all_points(self.points, self.points[sample], k)
        list_ranks = self._find_lists(sample, len(self.centers)).argsort()
        ranks = np.take_along_axis(list_ranks, self.labels[exact.indices], 1)
        probe_count = int(np.quantile(ranks, _MIN_RECALL, method="higher")) + 1
        if probe_count > len(self.centers) // 4:
            return 0
        distances = self.find_nearest(sample, k, probe_count).distances
        recall = (distances <= exact.distances[:, -1:] * (1 + 1e-9)).mean()
        return probe_count if recall > _MIN_RECALL - 0.01 else 0

    def find_nearest(self, queries: np.ndarray, k: int, probe_count: int) -> Neighbors:
        """Return the k nearest points in `probe_count` lists, padded with infinite distances."""
        lists, heaps = self._find_lists(queries, probe_count), _allocate_heaps(len(queries), k)
        # After its nearest list, few points can still enter a query's heap.
        for probes in lists[:, :1], lists[:, 1:]:
            entries = probes.argsort(axis=None, kind="stable")
            list_indices, heap_rows = probes.ravel()[entries], entries // max(probes.shape[1], 1)
            for start, stop in pairwise(
                np.flatnonzero(np.diff(list_indices, prepend=-1, append=-1))
            ):
                self._scan_list(list_indices[start], queries, heap_rows[start:stop], heaps)
        indices, squared_distances = self.order[heaps[1]], np.empty((len(queries), k))
        measure_candidates(self.points, queries, indices, squared_distances)
        squared_distances[heaps[1] < 0] = np.inf
        ranks = squared_distances.argsort(kind="stable")
        return Neighbors(
            np.sqrt(np.take_along_axis(squared_distances, ranks, 1)),
            np.take_along_axis(indices, ranks, 1),
        )

    def _scan_list(
        self,
        list_index: int,
        queries: np.ndarray,
        heap_rows: np.ndarray,
        heaps: tuple[np.ndarray, np.ndarray],
    ) -> None:
        center, stop = self.centers[list_index], self.bounds[list_index + 1]
        rows, norms = _gather_rows(self.rounded, queries[heap_rows], center)
        for first in range(self.bounds[list_index], stop, _BLOCK_SIZE):
            indices = self.order[first : min(first + _BLOCK_SIZE, stop)]
            members, member_norms = _gather_rows(self.rounded, indices, center)
            push_candidates(rows @ members.T, norms, member_norms, heap_rows, first, *heaps)

    def _find_lists(self, queries: np.ndarray, list_count: int) -> np.ndarray:
        """Return the `list_count` nearest centers of each query, nearest first."""
        origin = np.zeros_like(self.centers[0])
        centers, center_norms = _gather_rows(self.centers, np.arange(len(self.centers)), origin)
        distances, indices = heaps = _allocate_heaps(len(queries), list_count)
        for heap_rows in np.array_split(np.arange(len(queries)), len(queries) // 256 + 1):
            rows, norms = _gather_rows(self.rounded, queries[heap_rows], origin)
            push_candidates(rows @ centers.T, norms, center_norms, heap_rows, 0, *heaps)
        return np.take_along_axis(indices, distances.argsort(kind="stable"), 1)

    def _assign_lists(self, queries: np.ndarray) -> np.ndarray:
        labels = np.empty(len(queries), np.int64)

        def assign_block(start: int, stop: int) -> None:
            labels[start:stop] = self._find_lists(queries[start:stop], 1)[:, 0]

        _threading.run_tasks(assign_block, len(queries), _BLOCK_SIZE)
        return labels
