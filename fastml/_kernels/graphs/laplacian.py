"""The approximate Cholesky factor of a graph Laplacian (Kyng and Sachdeva, 2016).

Eliminating a vertex joins its neighbors in a clique. A random tree with the same expected weights
replaces the clique, so the number of edges never grows.
"""

import numpy as np

from ..aliases import FloatArray, IntArray
from ..compile import inline_helper, kernel


@inline_helper
def _sort_by_weight(neighbors: IntArray, weights: FloatArray, start: int, stop: int) -> None:
    """Shellsort, which allocates nothing and is an insertion sort for few neighbors."""
    gap = stop - start
    while gap > 1:
        gap = (gap + 1) // 3
        for i in range(start + gap, stop):
            neighbor, weight, j = neighbors[i], weights[i], i
            while j - gap >= start and weights[j - gap] > weight:
                neighbors[j], weights[j] = neighbors[j - gap], weights[j - gap]
                j -= gap
            neighbors[j], weights[j] = neighbor, weight


@kernel
def eliminate_vertices(
    first_vertex: int,
    heads: IntArray,
    links: IntArray,
    targets: IntArray,
    edge_weights: FloatArray,
    indptr: IntArray,
    neighbors: IntArray,
    fractions: FloatArray,
    inverse_pivots: FloatArray,
) -> int:
    """Eliminate vertices in order while `neighbors` has capacity. Return the next vertex.

    Each edge is in the linked list (`heads`, `links`) of its lower vertex, and `targets` holds the
    higher one. The factor is written to the last four arguments.
    """
    vertex_count = heads.size
    positions, tails = np.full(vertex_count, -1), np.empty(vertex_count + 1)
    for vertex in range(first_vertex, vertex_count):
        start = stop = indptr[vertex]
        if start + vertex_count - vertex > neighbors.size:
            return vertex
        edge = heads[vertex]
        while edge >= 0:
            target = targets[edge]
            if positions[target] < start:
                positions[target], neighbors[stop], fractions[stop] = stop, target, 0.0
                stop += 1
            fractions[positions[target]] += edge_weights[edge]
            edge = links[edge]
        _sort_by_weight(neighbors, fractions, start, stop)
        degree, indptr[vertex + 1] = stop - start, stop
        tails[degree] = 0.0
        for i in range(degree - 1, -1, -1):
            tails[i] = tails[i + 1] + fractions[start + i]
        inverse_pivots[vertex] = 1 / tails[0] if tails[0] > 0 else 0.0
        for i in range(start, stop):
            fractions[i] *= inverse_pivots[vertex]
        edge = heads[vertex]
        for i in range(degree - 1):  # join neighbor i to a later one, drawn by weight
            threshold = tails[i + 1] * ((start + i) * 0.6180339887498949 % 1.0)
            low, high = i + 1, degree - 1
            while low < high:
                middle = (low + high + 1) // 2
                low, high = (middle, high) if tails[middle] > threshold else (low, middle - 1)
            first, second = neighbors[start + i], neighbors[start + low]
            source, next_edge = min(first, second), links[edge]
            targets[edge] = max(first, second)
            edge_weights[edge] = fractions[start + i] * tails[i + 1]
            links[edge], heads[source] = heads[source], edge
            edge = next_edge
    return vertex_count


@kernel
def link_edges(sources: IntArray, heads: IntArray, links: IntArray) -> None:
    """Put each edge in the linked list of its source. `heads` starts as -1."""
    for edge in range(sources.size):
        links[edge], heads[sources[edge]] = heads[sources[edge]], edge


@kernel
def solve_laplacian(
    indptr: IntArray,
    neighbors: IntArray,
    fractions: FloatArray,
    inverse_pivots: FloatArray,
    values: FloatArray,
) -> None:
    """Overwrite `values` with the solution that is 0 at the last vertex of each component."""
    for vertex in range(values.size):
        value = values[vertex]
        for entry in range(np.uint64(indptr[vertex]), np.uint64(indptr[vertex + 1])):
            values[np.uint32(neighbors[entry])] += fractions[entry] * value
    for vertex in range(values.size - 1, -1, -1):
        value = values[vertex] * inverse_pivots[vertex]
        for entry in range(np.uint64(indptr[vertex]), np.uint64(indptr[vertex + 1])):
            value += fractions[entry] * values[np.uint32(neighbors[entry])]
        values[vertex] = value
