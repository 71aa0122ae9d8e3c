"""The fuzzy graph of the fitted points, and the edges from new points to them."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fastml._data import require_memory
from fastml.manifold.graph import find_stored_neighbors
from fastml.manifold.neighbor_search import find_neighbors
from fastml.pairwise import NeighborIndex, Neighbors
from fastml.pairwise.sparse_points import Points

from .duplicates import merge_classes, merge_duplicates, merge_values
from .memberships import (
    compute_memberships,
    intersect_graphs,
    intersect_labels,
    intersect_ordinals,
    symmetrize_memberships,
)

_EDGE_BYTES = 100  # peak memory per neighbor of each point
_MIN_APPROXIMATE_POINTS, _MIN_APPROXIMATE_ENTRIES = 20_000, 5_000_000


class GraphSettings(NamedTuple):
    """`neighbor_count` excludes the point itself. Edges from `max_distance` on are dropped."""

    neighbor_count: int
    local_connectivity: float
    union_ratio: float
    max_distance: float


class Target(NamedTuple):
    """Class codes with -1 for unknown, or an index of continuous targets."""

    values: np.ndarray | NeighborIndex
    weight: float
    neighbor_count: int


class FuzzyGraph(NamedTuple):
    """The edge weights between distinct points, and the results of `merge_duplicates`."""

    weights: csr_array
    first_rows: np.ndarray
    labels: np.ndarray
    neighbors: Neighbors | None = None


def build_fuzzy_graph(
    index: NeighborIndex,
    settings: GraphSettings,
    search: str,
    target: Target | None = None,
    neighbors: Neighbors | None = None,
) -> FuzzyGraph:
    """Return the graph of the points of `index`, or of their `neighbors` if those are known."""
    points = index.validate_queries(None)
    n, k = points.shape[0], min(settings.neighbor_count, points.shape[0] - 1)
    require_memory(_EDGE_BYTES * n * k, f"{k:,} neighbors of {n:,} points", "lower n_neighbors")
    first_rows = labels = np.arange(n)
    if neighbors is None and isinstance(points, csr_array):
        neighbors = _read_stored_neighbors(points, k, exclude_self=True)
    elif neighbors is None:
        min_points = max(_MIN_APPROXIMATE_POINTS, _MIN_APPROXIMATE_ENTRIES // points.shape[1])
        neighbors = find_neighbors(index, k, search, min_points)
        if not index.metric.takes_missing:  # where distinct rows can be at distance 0
            neighbors, first_rows, labels = merge_duplicates(index, neighbors)
    if len(first_rows) == 1:
        return FuzzyGraph(csr_array((1, 1), dtype=np.float32), first_rows, labels)
    graph = symmetrize_memberships(
        _compute_weights(neighbors, len(first_rows), settings), settings.union_ratio
    )
    if target is not None:
        graph = _intersect_target(graph, target, first_rows, labels)
    return FuzzyGraph(graph, first_rows, labels, neighbors)


def _intersect_target(
    graph: csr_array, target: Target, first_rows: np.ndarray, labels: np.ndarray
) -> csr_array:
    if isinstance(target.values, np.ndarray):
        return intersect_labels(graph, merge_classes(target.values, labels), target.weight)
    metric, values = target.values.metric, merge_values(target.values.points, first_rows, labels)
    if metric.name == "ordinal":
        return intersect_ordinals(graph, values[:, 0], target.weight)
    nearest = NeighborIndex(metric, values).find_nearest(
        min(target.neighbor_count, len(values) - 1)
    )
    target_graph = symmetrize_memberships(compute_memberships(nearest, len(values)))
    return intersect_graphs(graph, target_graph, target.weight)


def link_queries(
    queries: Points | csr_array, index: NeighborIndex, settings: GraphSettings
) -> tuple[csr_array, np.ndarray]:
    """Return the weights from `queries` to the fitted points, and each one's duplicate or -1."""
    k = min(settings.neighbor_count, index.point_count)
    if isinstance(queries, csr_array):
        neighbors = _read_stored_neighbors(index.validate_queries(queries), k, exclude_self=False)
    else:
        neighbors = index.find_nearest(k, queries)
    duplicates = np.where(neighbors.distances[:, 0] == 0, neighbors.indices[:, 0], -1)
    return _compute_weights(neighbors, index.point_count, settings), duplicates


def _compute_weights(neighbors: Neighbors, n_points: int, settings: GraphSettings) -> csr_array:
    distances = np.where(neighbors.distances < settings.max_distance, neighbors.distances, np.inf)
    return compute_memberships(
        Neighbors(distances, neighbors.indices), n_points, settings.local_connectivity
    )


def _read_stored_neighbors(graph: csr_array, k: int, *, exclude_self: bool) -> Neighbors:
    neighbors, entry_counts = find_stored_neighbors(graph, k, exclude_self=exclude_self)
    if entry_counts.max() < k:
        raise ValueError(
            f"n_neighbors={k + 1} needs {k} distances to other points per row, but the sparse X "
            f"stores at most {entry_counts.max()}."
        )
    return neighbors
