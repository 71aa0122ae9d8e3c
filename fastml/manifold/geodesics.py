"""Exact shortest paths by vertex contraction and SIMD Bellman-Ford sweeps.

On a low-dimensional manifold, contraction leaves a small core graph. In high dimensions the core is
large, but paths have few edges, so few sweeps are needed. Graphs that exceed the sweep limit use
Dijkstra's algorithm.
"""

from collections.abc import Callable
from threading import get_ident
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, dijkstra

from fastml import _threading
from fastml._kernels.graphs.elimination import eliminate_vertices
from fastml._kernels.graphs.shortest_paths import (
    SOURCES_PER_CALL,
    copy_columns,
    find_shortest_paths,
)
from fastml._kernels.pairwise.pairs import allocate_aligned_zeros
from fastml._matrix import (
    FLOAT64,
)

# one contraction round each; a vertex costs about degree³
_DEGREE_LIMITS = 4, 9, 13, 18, 25, 36, 50
_SPARE_EDGES = 48  # edges that contraction may add to a vertex
_MAX_SWEEPS = 4 * SOURCES_PER_CALL  # about the cost of Dijkstra's algorithm
_PAGE_SIZE = 512  # float64 values


class _ContractedGraph(NamedTuple):
    """The input of `find_shortest_paths`, and the new index of each original vertex."""

    edges: tuple[np.ndarray, np.ndarray, np.ndarray]
    n_core: int
    vertex_indices: np.ndarray


def compute_geodesics(
    graph: csr_array, sources: np.ndarray, report_progress: Callable[[int], object]
) -> np.ndarray:
    """Return the distances from each vertex of a connected, undirected graph to `sources`.

    `report_progress` is called with the number of sources in each completed batch.
    """
    n, m = graph.shape[0], len(sources)
    edges, n_core, vertex_indices = _contract_graph(graph)
    out = np.empty((n, m))
    # Every batch writes to every row, so threads would otherwise fault the same pages at once.
    pages = out.reshape(-1)[::_PAGE_SIZE]
    _threading.run_tasks(
        lambda a, b: pages[a:b].fill(0), len(pages), _threading.compute_task_size(len(pages), 500)
    )
    tables: dict[int, np.ndarray] = {}  # one for each thread
    unconverged = [m]  # first source of each batch that exceeded the sweep limit

    def compute_batches(start: int, stop: int) -> None:
        if (table := tables.get(get_ident())) is None:
            table = tables[get_ident()] = allocate_aligned_zeros((n, SOURCES_PER_CALL), FLOAT64)
        for offset in range(start, stop, SOURCES_PER_CALL):
            if offset > min(unconverged):
                return
            batch = vertex_indices[sources[offset : offset + SOURCES_PER_CALL]]
            if find_shortest_paths(
                edges, n_core, batch, _MAX_SWEEPS * graph.nnz, table, np.empty(n, bool)
            ):
                copy_columns(table, vertex_indices, offset, len(batch), out)
                report_progress(len(batch))
            else:
                unconverged.append(offset)

    source_ns = 0.1 * (len(edges[1]) + 10 * edges[0][n_core]) + 2 * n
    _threading.run_tasks(
        compute_batches, m, _threading.compute_task_size(m, source_ns, multiple=SOURCES_PER_CALL)
    )
    # Recompute from the first failure on, so that the result does not depend on thread timing.
    batch_size = 2**19 // n + 1
    for offset in range(min(unconverged), m, batch_size):
        batch = sources[offset : offset + batch_size]
        out[:, offset : offset + batch_size] = dijkstra(graph, indices=batch).T
        report_progress(len(batch))
    return out


def _contract_graph(graph: csr_array) -> _ContractedGraph:
    n = graph.shape[0]
    # Breadth-first order from a peripheral vertex improves locality, and sweeps follow paths.
    peripheral_vertex = breadth_first_order(graph, 0, return_predecessors=False)[-1]
    order = breadth_first_order(graph, peripheral_vertex, return_predecessors=False)
    reordered, vertex_indices = graph[order], order.argsort()
    degrees = np.diff(reordered.indptr).astype(np.int64)
    starts = reordered.indptr + _SPARE_EDGES * np.arange(n + 1)
    targets, lengths = np.empty(starts[-1], np.uint32), np.empty(starts[-1])
    positions = _concatenate_ranges(starts[:-1], degrees)
    targets[positions], lengths[positions] = vertex_indices[reordered.indices], reordered.data

    core, eliminated, adjacency = np.arange(n), [], (starts, degrees, targets, lengths)
    workspace, pairs = np.full(n, np.inf), np.empty((2 * _DEGREE_LIMITS[-1], 2), np.int64)
    for max_degree in _DEGREE_LIMITS:
        # bounds the Ctrl-C latency
        eliminated_mask, batch_size = np.zeros(len(core), bool), 2**27 // max_degree**3
        for offset in range(0, len(core), batch_size):
            batch = slice(offset, offset + batch_size)
            eliminate_vertices(
                adjacency, core[batch], max_degree, workspace, pairs, eliminated_mask[batch]
            )
        eliminated.append(core[eliminated_mask])
        core = core[~eliminated_mask]

    contraction_order = np.r_[core, np.concatenate(eliminated)[::-1]]
    ranks = contraction_order.argsort()
    positions = _concatenate_ranges(starts[contraction_order], degrees[contraction_order])
    starts = np.r_[0, degrees[contraction_order].cumsum()]
    edges = starts, ranks[targets[positions]].astype(np.uint32), lengths[positions]
    return _ContractedGraph(edges, len(core), ranks[vertex_indices])


def _concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Concatenate ``arange(start, start + count)`` for each of `starts` and `counts`."""
    return (starts - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())
