"""Vertex elimination that preserves the distances between the remaining vertices.

The ``degrees[v]`` edges of vertex v start at ``indptr[v]`` in `indices` and `lengths`, with
capacity up to ``indptr[v + 1]``. An eliminated vertex keeps the edges that it had when eliminated.
"""

import numpy as np

from ..aliases import BoolArray, FloatArray, IntArray
from ..compile import inline_helper, kernel

_MAX_SHORTCUT_RATIO = 1.25  # shortcuts allowed per removed edge
_MAX_NEIGHBOR_EDGES = 10_000  # a larger total degree of a vertex's neighbors indicates a hub


@inline_helper
def _get_edge_range(graph: tuple[IntArray, IntArray, IntArray, FloatArray], v: int) -> range:
    indptr, degrees, _, _ = graph
    return range(np.uint64(indptr[v]), np.uint64(indptr[v] + degrees[v]))


@inline_helper
def _has_witness_path(
    graph: tuple[IntArray, IntArray, IntArray, FloatArray],
    distances: FloatArray,
    target: int,
    length: float,
) -> bool:
    """Return True if ``distances[u]`` plus an edge from u to `target` is at most `length`."""
    _, _, indices, lengths = graph
    for edge in _get_edge_range(graph, target):  # Numba has no generator expressions
        if distances[indices[edge]] + lengths[edge] <= length:
            return True
    return False


@inline_helper
def _find_shortcuts(
    graph: tuple[IntArray, IntArray, IntArray, FloatArray],
    v: int,
    max_count: int,
    distances: FloatArray,
    pairs: IntArray,
) -> int:
    """Write to `pairs` the pairs of edges of `v` that no other path of 1 or 2 edges replaces.

    Returns their number, or -1 if it exceeds `max_count`.
    """
    indptr, degrees, indices, lengths = graph
    shortcut_count, stop = 0, indptr[v] + degrees[v]
    for first in range(indptr[v], stop - 1):
        for edge in _get_edge_range(graph, indices[first]):
            distances[indices[edge]] = lengths[edge]
        distances[v] = np.inf
        for second in range(first + 1, stop):
            target, length = indices[second], lengths[first] + lengths[second]
            if distances[target] > length and not _has_witness_path(
                graph, distances, target, length
            ):
                pairs[shortcut_count, 0], pairs[shortcut_count, 1] = first, second
                shortcut_count += 1
                if shortcut_count > max_count:
                    break
        for edge in _get_edge_range(graph, indices[first]):
            distances[indices[edge]] = np.inf
        if shortcut_count > max_count:
            return -1
    return shortcut_count


@inline_helper
def _find_edge(graph: tuple[IntArray, IntArray, IntArray, FloatArray], v: int, target: int) -> int:
    """Return the index of the edge from `v` to `target`, or the first free index of `v`."""
    indptr, degrees, indices, _ = graph
    edge, stop = indptr[v], indptr[v] + degrees[v]
    while edge < stop and indices[edge] != target:
        edge += 1
    return edge


@inline_helper
def _has_capacity(
    graph: tuple[IntArray, IntArray, IntArray, FloatArray],
    v: int,
    pairs: IntArray,
    shortcut_count: int,
) -> bool:
    """Return True if each neighbor can store its shortcuts once its edge to `v` is removed."""
    indptr, degrees, indices, _ = graph
    for edge in range(indptr[v], indptr[v] + degrees[v]):
        u = indices[edge]
        free_count = indptr[u + 1] - indptr[u] - degrees[u] + 1
        if free_count < shortcut_count:
            for pair in range(shortcut_count):
                free_count -= pairs[pair, 0] == edge or pairs[pair, 1] == edge
            if free_count < 0:
                return False
    return True


@kernel
def eliminate_vertices(
    graph: tuple[IntArray, IntArray, IntArray, FloatArray],
    candidates: IntArray,
    max_degree: int,
    distances: FloatArray,
    pairs: IntArray,
    eliminated: BoolArray,
) -> None:
    """Eliminate each candidate of degree at most `max_degree` that needs few shortcuts.

    `distances` is infinite for every vertex, and `pairs` is a buffer of shape (2 * max_degree, 2).
    """
    indptr, degrees, indices, lengths = graph
    for c in range(len(candidates)):
        v, edge_count = candidates[c], 0
        if degrees[v] > max_degree:
            continue
        for edge in _get_edge_range(graph, v):
            edge_count += degrees[indices[edge]]
        if edge_count > _MAX_NEIGHBOR_EDGES:
            continue
        shortcut_count = _find_shortcuts(
            graph, v, int(_MAX_SHORTCUT_RATIO * degrees[v]), distances, pairs
        )
        if shortcut_count < 0 or not _has_capacity(graph, v, pairs, shortcut_count):
            continue
        eliminated[c] = True
        for edge in _get_edge_range(graph, v):
            u = indices[edge]
            index, last = _find_edge(graph, u, v), indptr[u] + degrees[u] - 1
            indices[index], lengths[index] = indices[last], lengths[last]
            degrees[u] -= 1
        for pair in range(shortcut_count):
            for side in range(2):
                own, other = pairs[pair, side], pairs[pair, 1 - side]
                u = indices[own]
                index = _find_edge(graph, u, indices[other])
                indices[index], lengths[index] = indices[other], lengths[own] + lengths[other]
                degrees[u] = max(degrees[u], index + 1 - indptr[u])
