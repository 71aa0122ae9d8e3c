"""The neighbor graph of Isomap: k nearest neighbors, or all within a radius."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from fastml._data import require_memory
from fastml.manifold.graph import find_graph_edges, make_csr_array
from fastml.pairwise import NeighborIndex
from fastml.pairwise.searches import RadiusNeighbors, concatenate_neighbors
from fastml.pairwise.sparse_points import SparsePoints

from .graph import (
    EDGE_BYTES,
    connect_components,
    symmetrize_graph,
    validate_distances,
)


@dataclass(frozen=True)
class Neighborhood:
    """Connects a point to its k nearest neighbors or, if `k` is None, to all within `radius`.

    Points and queries come from `as_points`. With the metric "precomputed" they hold distances, and
    may come from `as_graph` instead.
    """

    index: NeighborIndex
    k: int | None
    radius: float

    def build_graph(self) -> csr_array:
        """Return the undirected graph of the points, with its connected components bridged."""
        graph = self._search_neighbors(None)
        if not isinstance(self.index.points, csr_array):
            graph = connect_components(graph, self.index.metric, self.index.points)
        elif (component_count := connected_components(graph, directed=False)[0]) > 1:
            raise ValueError(
                f"The neighbor graph has {component_count} connected components, and a sparse X "
                "lacks the distances to bridge them. Raise n_neighbors, or pass a dense X."
            )
        validate_distances(graph.data)
        return symmetrize_graph(graph)

    def find_edges(self, queries: np.ndarray | SparsePoints | csr_array) -> csr_array:
        """Return the edges of `queries`. A query with none within `radius` gets its nearest."""
        graph = self._search_neighbors(queries)
        if not len(isolated_rows := np.flatnonzero(np.diff(graph.indptr) == 0)):
            return graph
        if isinstance(queries, csr_array):
            raise ValueError(f"Row {isolated_rows[0]} of X stores no distance within the radius.")
        warnings.warn(
            f"{len(isolated_rows)} rows of X have no fitted point within the radius, so each "
            "was linked to its nearest one.",
            stacklevel=2,
        )
        edges, neighbors = graph.tocoo(), self.index.find_nearest(1, queries[isolated_rows])
        validate_distances(neighbors.distances)
        bridges = isolated_rows, neighbors.indices[:, 0], neighbors.distances[:, 0]
        return _make_graph(
            concatenate_neighbors([(edges.row, edges.col, edges.data), bridges]), graph.shape
        )

    def _search_neighbors(self, queries: np.ndarray | SparsePoints | csr_array | None) -> csr_array:
        points = self.index.validate_queries(queries)
        shape = m, n = points.shape[0], self.index.point_count
        if self.k is not None:
            require_memory(
                EDGE_BYTES * m * min(self.k, n), "the neighbor graph", "lower n_neighbors"
            )
            graph = make_csr_array(*find_graph_edges(self.index, self.k, queries), n)
        elif isinstance(points, csr_array):
            (sources, targets), distances = points.tocoo().coords, points.data
            mask = (distances <= self.radius) & ((sources != targets) | (queries is not None))
            graph = _make_graph((sources[mask], targets[mask], distances[mask]), shape)
        else:
            graph = _make_graph(
                self.index.find_within_radius(self.radius, queries, EDGE_BYTES), shape
            )
        validate_distances(graph.data)
        return graph


def _make_graph(edges: RadiusNeighbors, shape: tuple[int, int]) -> csr_array:
    sources, targets, distances = edges
    return csr_array((distances, (sources, targets)), shape)
