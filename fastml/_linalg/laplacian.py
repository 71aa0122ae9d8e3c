"""A preconditioner for graph Laplacians that is effective however poorly the graph is connected."""

import numpy as np
from scipy import sparse

from fastml._kernels.graphs.laplacian import eliminate_vertices, link_edges, solve_laplacian


class LaplacianFactor:
    """The approximate Cholesky factor for the edges from `sources` to `targets`."""

    def __init__(
        self, sources: np.ndarray, targets: np.ndarray, weights: np.ndarray, vertex_count: int
    ) -> None:
        degrees = np.bincount(np.append(sources, targets), minlength=vertex_count)
        # Random ties keep the elimination tree shallow.
        self._order = np.argsort(degrees + np.random.default_rng(0).random(vertex_count))
        self._ranks = np.empty(vertex_count, np.int32)
        self._ranks[self._order] = np.arange(vertex_count)
        sources, targets = self._ranks[sources], self._ranks[targets]
        heads, links = np.full(vertex_count, -1, np.int32), np.empty(len(sources), np.int32)
        link_edges(np.minimum(sources, targets), heads, links)
        graph = heads, links, np.maximum(sources, targets), weights.copy()
        indptr, inverse_pivots = np.zeros(vertex_count + 1, np.int64), np.empty(vertex_count)
        neighbors, fractions, vertex = np.empty(0, np.int32), np.empty(0), 0
        while vertex < vertex_count:
            padding = 0, len(sources) + vertex_count
            neighbors, fractions = np.pad(neighbors, padding), np.pad(fractions, padding)
            self._factor = indptr, neighbors, fractions, inverse_pivots
            vertex = eliminate_vertices(vertex, *graph, *self._factor)
        self._set_components(sources, targets, weights)

    def _set_components(
        self, sources: np.ndarray, targets: np.ndarray, weights: np.ndarray
    ) -> None:
        """Store each vertex's component, and its fraction of that component's weight."""
        from scipy.sparse.csgraph import connected_components  # which is slow to import

        vertex_count = len(self._order)
        graph = sparse.coo_array((weights, (sources, targets)), (vertex_count, vertex_count))
        self._components = connected_components(graph, directed=False)[1].astype(np.intp)
        degrees = graph.sum(axis=0) + graph.sum(axis=1)
        degrees[degrees == 0] = 1.0
        self._fractions = degrees / self._sum_components(degrees)

    def _sum_components(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._components, values).take(self._components)

    def solve_system(self, rhs: np.ndarray) -> np.ndarray:
        """Return an approximate solution, whose weighted mean is 0 in each component."""
        values = rhs.take(self._order)
        # Rounding errors in the null space would otherwise collect at one vertex, of any weight.
        values -= self._fractions * self._sum_components(values)
        solve_laplacian(*self._factor, values)
        values -= self._sum_components(values * self._fractions)
        return values.take(self._ranks)
