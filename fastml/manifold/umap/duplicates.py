"""Duplicate rows, which would fill each other's neighbor lists and disconnect the graph."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from fastml.pairwise import NeighborIndex, Neighbors
from fastml.pairwise.searches import remove_self_neighbors


def merge_duplicates(
    index: NeighborIndex, neighbors: Neighbors
) -> tuple[Neighbors, np.ndarray, np.ndarray]:
    """Merge the points at distance 0, and return the neighbors among the distinct points.

    Also return the first row of each distinct point, and the distinct point of each row.
    """
    n, k = neighbors.indices.shape
    if neighbors.distances[:, 0].all():
        return neighbors, np.arange(n), np.arange(n)
    sources, ranks = np.nonzero(neighbors.distances == 0)
    edges = csr_array((np.ones(len(sources)), (sources, neighbors.indices[sources, ranks])), (n, n))
    _, first_rows, labels = np.unique(
        connected_components(edges, directed=False)[1], return_index=True, return_inverse=True
    )
    k = min(k, len(first_rows) - 1)
    indices = neighbors.indices[first_rows, :k]
    merged = Neighbors(neighbors.distances[first_rows, :k], labels[indices])
    if len(stale := np.flatnonzero((first_rows[merged.indices] != indices).any(axis=1))):
        points = index.points[np.ix_(first_rows, first_rows) if index.precomputed else first_rows]
        nearest = NeighborIndex(index.metric, points).find_nearest(k + 1, points[stale])
        merged.distances[stale], merged.indices[stale] = remove_self_neighbors(nearest, stale)
    return merged, first_rows, labels


def merge_classes(codes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the most frequent known class among the rows of each distinct point, or else -1."""
    counts = csr_array((np.where(codes < 0, 0.5 / len(codes), 1.0), (labels, codes + 1)))
    return counts.argmax(axis=1) - 1


def merge_values(values: np.ndarray, first_rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the mean of `values` over the rows of each distinct point."""
    means, counts = values[first_rows], np.bincount(labels)
    np.add.at(means, labels, (values - means[labels]) / counts[labels, None])
    return means


def expand_graph(graph: csr_array, first_rows: np.ndarray, labels: np.ndarray) -> csr_array:
    """Return `graph` on all rows, where a duplicate has one edge of weight 1, to its first row."""
    n = len(labels)
    if len(first_rows) == n:
        return graph
    edges, duplicates = graph.tocoo(), np.flatnonzero(first_rows[labels] != np.arange(n))
    originals = first_rows[labels[duplicates]]
    sources = np.r_[first_rows[edges.row], duplicates, originals]
    targets = np.r_[first_rows[edges.col], originals, duplicates]
    weights = np.r_[edges.data, np.ones(2 * len(duplicates), np.float32)]
    return csr_array((weights, (sources, targets)), (n, n))
