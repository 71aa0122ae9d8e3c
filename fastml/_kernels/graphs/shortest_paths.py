"""Shortest paths from many sources at once, one source per vector lane.

The graph is in CSR format. Its first `core_count` vertices form a core with edges in both
directions. Every other vertex was eliminated and has edges only to lower indices. Between any two
vertices, some shortest path therefore descends in index, crosses the core, and ascends.
"""

import numpy as np

from ..aliases import BoolArray, CSRArrays, FloatArray, IntArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..cpu import VECTOR_BYTES
from ..vector import (
    broadcast_scalar,
    load,
    mask_not_greater,
    offset_pointer,
    select_if_less,
    store,
    store_first,
)

LANES = VECTOR_BYTES // 8
SOURCES_PER_CALL = 8 * LANES  # the distances of one vertex fill 8 registers
_HALF, _ALL_LANES = SOURCES_PER_CALL // 2, 2**LANES - 1


@inline_helper
def _load_half(row: Pointer) -> tuple[Vector, ...]:
    return load(row, 0), load(row, LANES), load(row, 2 * LANES), load(row, 3 * LANES)


@inline_helper
def _select_minimum(a: Vector, b: Vector) -> Vector:
    return select_if_less(a, b, a, b)


@inline_helper
def _relax_edge(best: tuple[Vector, ...], row: Pointer, length: float) -> tuple[Vector, ...]:
    a, b, c, d = _load_half(row)
    return (
        _select_minimum(best[0], a + length),
        _select_minimum(best[1], b + length),
        _select_minimum(best[2], c + length),
        _select_minimum(best[3], d + length),
    )


@inline_helper
def _store_half(row: Pointer, best: tuple[Vector, ...]) -> bool:
    """Store `best` in `row`, and return True if any distance decreased."""
    unchanged_mask = _ALL_LANES
    for i in range(4):
        unchanged_mask &= mask_not_greater(load(row, i * LANES), best[i])
        store(row, i * LANES, best[i])
    return unchanged_mask != _ALL_LANES


@inline_helper
def _relax_vertex(table: Pointer, v: int, graph: CSRArrays) -> bool:
    """Relax each edge of `v`, and return True if any distance of `v` decreased."""
    indptr, indices, lengths = graph
    vertex_row = offset_pointer(table, v * SOURCES_PER_CALL)
    low, high = _load_half(vertex_row), _load_half(offset_pointer(vertex_row, _HALF))
    for edge in range(np.uint64(indptr[v]), np.uint64(indptr[v + 1])):
        row, length = (
            offset_pointer(table, np.int64(indices[edge]) * SOURCES_PER_CALL),
            lengths[edge],
        )
        low, high = (
            _relax_edge(low, row, length),
            _relax_edge(high, offset_pointer(row, _HALF), length),
        )
    return _store_half(vertex_row, low) | _store_half(offset_pointer(vertex_row, _HALF), high)


@inline_helper
def _propagate_to_core(table: Pointer, graph: CSRArrays, core_count: int, stale: BoolArray) -> None:
    """Propagate the distances of the `stale` eliminated vertices to the core."""
    indptr, indices, lengths = graph
    for v in range(len(stale) - 1, core_count - 1, -1):
        if stale[v]:
            for edge in range(indptr[v], indptr[v + 1]):
                stale[indices[edge]] = True
                source_row, row = (
                    offset_pointer(table, v * SOURCES_PER_CALL),
                    offset_pointer(table, indices[edge] * SOURCES_PER_CALL),
                )
                for i in range(0, SOURCES_PER_CALL, LANES):
                    store(
                        row, i, _select_minimum(load(row, i), load(source_row, i) + lengths[edge])
                    )


@inline_helper
def _relax_core(
    table: Pointer, graph: CSRArrays, core_count: int, stale: BoolArray, max_edge_reads: int
) -> bool:
    """Sweep the core in alternating directions; return False at `max_edge_reads` reads."""
    indptr, indices, _ = graph
    first, stop, step, changed, is_first_sweep = 0, core_count, 1, True, True
    while changed and max_edge_reads >= 0:
        changed = False
        for v in range(first, stop, step):
            if stale[v]:
                stale[v] = False
                max_edge_reads -= indptr[v + 1] - indptr[v]
                if _relax_vertex(table, v, graph) or is_first_sweep:
                    changed = True
                    for edge in range(np.uint64(indptr[v]), np.uint64(indptr[v + 1])):
                        stale[indices[edge]] = True
        first, stop, step, is_first_sweep = stop - step, first - step, -step, False
        max_edge_reads -= core_count // 16
    return not changed


@kernel
def find_shortest_paths(
    graph: CSRArrays,
    core_count: int,
    sources: IntArray,
    max_edge_reads: int,
    table: FloatArray,
    stale: BoolArray,
) -> bool:
    """Set ``table[v, s]`` to the distance of v from ``sources[s]``.

    `sources` has at most SOURCES_PER_CALL elements. Returns False, with `table` incomplete, if the
    core does not converge within `max_edge_reads`.
    """
    for index in range(0, table.size, LANES):
        store(table, index, broadcast_scalar(np.inf, table))
    for v in range(len(stale)):
        stale[v] = False
    for s in range(len(sources)):
        table[sources[s], s], stale[sources[s]] = 0, True
    _propagate_to_core(table, graph, core_count, stale)
    if not _relax_core(table, graph, core_count, stale, max_edge_reads):
        return False
    for v in range(core_count, len(stale)):
        _relax_vertex(table, v, graph)
    return True


@kernel
def copy_columns(
    table: FloatArray, vertex_indices: IntArray, first: int, source_count: int, out: FloatArray
) -> None:
    """Set ``out[:, first : first + source_count] = table[vertex_indices, :source_count]``."""
    for i in range(len(out)):
        row = offset_pointer(table, vertex_indices[i] * SOURCES_PER_CALL)
        target = offset_pointer(out, i * out.shape[1] + first)
        if source_count == SOURCES_PER_CALL:
            for s in range(0, SOURCES_PER_CALL, LANES):
                store(target, s, load(row, s))
        else:
            for s in range(0, source_count, LANES):
                store_first(target, s, source_count - s, load(row, s))


@kernel
def extend_paths(
    graph: CSRArrays, queries: IntArray, distances: FloatArray, out: FloatArray
) -> None:
    """Set ``out[i]`` to -d²/2, where d is the minimum over the edges of ``queries[i]`` of the edge
    length plus the neighbor's row of `distances`.
    """
    indptr, indices, lengths = graph
    for i in range(len(queries)):
        best = out[i]
        for j in range(len(best)):
            best[j] = np.inf
        for edge in range(indptr[queries[i]], indptr[queries[i] + 1]):
            row, length = distances[indices[edge]], lengths[edge]
            for j in range(len(best)):
                path = row[j] + length
                best[j] = path if path < best[j] else best[j]
        for j in range(len(best)):
            best[j] *= -0.5 * best[j]
