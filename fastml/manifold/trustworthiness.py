"""The trustworthiness of an embedding, from a block of distances at a time."""

import operator

import numpy as np

from fastml import _threading
from fastml._kernels.embedding.coordinate_vectors import LANES
from fastml._kernels.pairwise.ranks import count_smaller
from fastml.pairwise import NeighborIndex
from fastml.pairwise.matrices import get_query_block_size

from .graph import validate_distances

_MAX_COUNTED_NEIGHBORS = 50  # for more, sorting a row is faster


def compute_trustworthiness(index: NeighborIndex, neighbor_indices: np.ndarray) -> float:
    """Return the trustworthiness of `neighbor_indices`, by the distances of `index`.

    Among points at equal distances, neighbors take the ranks up to k first, so an isometry scores
    1. The other neighbors get the mean of the remaining ranks.
    """
    points, (n, k) = index.validate_queries(None), neighbor_indices.shape
    fill = None if index.precomputed else index.metric.make_fill(points)

    def rank_block(start: int, stop: int) -> float:
        distances = np.empty((stop - start, -(-n // LANES) * LANES))
        if fill is None:
            distances[:, :n] = points[start:stop]
        else:
            fill(points[start:stop], n, distances)
        distances[:, n:] = distances[np.arange(stop - start), np.arange(start, stop), None] = np.inf
        thresholds = np.take_along_axis(distances, neighbor_indices[start:stop], 1)
        validate_distances(thresholds)
        thresholds.sort()
        thresholds = np.hstack([thresholds, np.nextafter(thresholds, np.inf)])
        counts = np.empty(thresholds.shape, np.int64)
        if k <= _MAX_COUNTED_NEIGHBORS:
            count_smaller(distances, thresholds, counts)
        else:
            distances.sort()
            counts[:] = [*map(np.searchsorted, distances, thresholds)]
        return _sum_excess_ranks(counts[:, :k], counts[:, k:])

    block_size = get_query_block_size(n, points[:, :0] if index.precomputed else points)
    excess = _threading.run_tasks(rank_block, n, block_size, operator.add)
    return 1 - 2 * excess / (n * k * (2 * n - 3 * k - 1))


def _sum_excess_ranks(closer_counts: np.ndarray, last_ranks: np.ndarray) -> float:
    """Sum the ranks beyond k of sorted neighbors, tied from `closer_counts` + 1 to `last_ranks`."""
    positions = np.arange(k := closer_counts.shape[1])
    is_tie_start = np.diff(closer_counts, prepend=-1) > 0
    tie_indices = positions - np.maximum.accumulate(positions * is_tie_start, axis=1)
    mean_ranks = (np.maximum(closer_counts, k) + 1 + last_ranks) / 2
    return float((mean_ranks - k)[closer_counts + tie_indices >= k].sum())
