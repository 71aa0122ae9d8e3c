"""Symbolic analysis for sparse factorization: the elimination order and the assembly tree."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fastml._kernels.graphs import minimum_degree
from fastml._kernels.graphs.amalgamation import estimate_front_cost, merge_fronts
from fastml._kernels.graphs.minimum_degree import DEGREE, LENGTH, OWNER, PARENT, START

_DEGREE_SLACK = 1.1  # nodes within this factor of the minimum degree share a round
_MIN_DENSE_DEGREE = 8
_MAX_MEMBERS = 2_000_000  # total clique size per round, which bounds the Ctrl-C latency


class EliminationPlan(NamedTuple):
    """The fronts in postorder. Unknowns are numbered by their index in `order`.

    Front f has ``unknowns[bounds[f]:bounds[f + 1]]``, ascending; the first ``pivot_counts[f]`` are
    its pivots. Its subtree is the fronts from ``first_descendants[f]`` to f.
    """

    order: np.ndarray
    bounds: np.ndarray
    unknowns: np.ndarray
    pivot_counts: np.ndarray
    first_descendants: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.bounds)

    @property
    def costs(self) -> np.ndarray:
        return np.asarray(estimate_front_cost(self.pivot_counts, self.sizes - self.pivot_counts))

    def list_children(self, front: int) -> list[int]:
        """Return the children of `front`, last first."""
        children, child = [], front - 1
        while child >= self.first_descendants[front]:
            children.append(child)
            child = int(self.first_descendants[child]) - 1
        return children


def plan_elimination(matrix: sparse.csr_array) -> EliminationPlan:
    """Return the plan for the sparsity pattern of ``matrix + matrix.T``."""
    nodes, members = _order_by_minimum_degree(matrix)
    node_count = nodes.shape[1]
    merged_into, children = _merge_fronts(nodes)
    fronts, pending = [], list(children[-1])
    while pending:
        fronts.append(pending.pop())
        pending += children[fronts[-1]]
    fronts.reverse()
    front_indices = np.empty(node_count, np.int64)
    front_indices[fronts] = np.arange(len(fronts))
    node_fronts = front_indices[merged_into[nodes[OWNER]]]
    order, pivot_counts = node_fronts.argsort(kind="stable"), np.bincount(node_fronts)
    positions = np.empty_like(order)
    positions[order] = np.arange(node_count)
    unknown_blocks: list[np.ndarray] = []
    first_descendants: dict[int, int] = {}
    for index, (front, stop, pivot_count) in enumerate(
        zip(fronts, pivot_counts.cumsum().tolist(), pivot_counts.tolist(), strict=True)
    ):
        start = nodes[START, front]
        border = positions[members[start : start + nodes[LENGTH, front]]]
        unknown_blocks += np.arange(stop - pivot_count, stop), np.sort(border)
        first_descendants[front] = (
            first_descendants[children[front][0]] if children[front] else index
        )
    bounds = np.append(0, (pivot_counts + nodes[LENGTH, fronts]).cumsum())
    unknowns, starts = np.concatenate(unknown_blocks), np.array(list(first_descendants.values()))
    return EliminationPlan(order, bounds, unknowns, pivot_counts, starts)


def order_low_degree_nodes(
    matrix: sparse.csr_array, mask: np.ndarray, max_fraction: float
) -> np.ndarray:
    """Return nodes of `mask` in elimination order, while their degree is at most `max_fraction` of
    the remaining nodes. The nodes outside `mask` have no entries in `matrix`."""
    nodes = _order_by_minimum_degree(matrix, max_fraction)[0]
    pivots = np.flatnonzero(mask & (nodes[OWNER] >= 0))
    owners = nodes[OWNER, pivots]
    lengths = nodes[LENGTH, owners]
    is_low = lengths + np.bincount(owners)[owners] <= max_fraction * len(mask) + _MIN_DENSE_DEGREE
    return pivots[is_low][np.lexsort((nodes[START, owners[is_low]], lengths[is_low] == 0))]


def _order_by_minimum_degree(
    matrix: sparse.csr_array, max_fraction: float = math.inf
) -> tuple[np.ndarray, np.ndarray]:
    """Eliminate nodes by minimum degree. Return the node table and the clique members."""
    node_count = matrix.shape[0]
    graph = sparse.csr_array(
        (np.ones(matrix.nnz, bool), matrix.indices, matrix.indptr), (node_count,) * 2
    )
    graph = (graph + graph.T) > sparse.eye_array(node_count, dtype=bool, format="csr")
    # A node's fields share a cache line.
    nodes = np.full((node_count, minimum_degree.FIELD_COUNT), -1).T
    nodes[START] = graph.indptr[:-1]
    nodes[LENGTH] = nodes[DEGREE] = np.diff(graph.indptr)
    adjacency = graph.indices.astype(np.int32)
    members = np.empty(graph.nnz + 2 * node_count, np.int32)
    remaining, member_count = np.arange(node_count), 0
    while len(remaining):
        degrees = nodes[DEGREE, remaining]
        if degrees.min() > max_fraction * len(remaining) + _MIN_DENSE_DEGREE:
            break
        max_degree = int(_DEGREE_SLACK * degrees.min()) + 1
        eligible = np.flatnonzero(degrees <= max_degree)
        candidates = remaining[eligible[degrees[eligible].argsort(kind="stable")]][
            : _MAX_MEMBERS // max_degree + 1
        ]
        if member_count + node_count > len(members):
            members = np.concatenate([members, np.empty_like(members)])
        member_count = minimum_degree.eliminate_nodes(
            candidates, max_degree, nodes, adjacency, members, member_count
        )
        remaining = remaining[nodes[OWNER, remaining] < 0]
    return nodes, members


def _merge_fronts(nodes: np.ndarray) -> tuple[np.ndarray, dict[int, list[int]]]:
    """Amalgamate each front with its parent if that lowers the estimated cost.

    Return the front of each pivot, and the children of each front; roots have the key -1.
    """
    pivot_counts = np.bincount(nodes[OWNER], minlength=nodes.shape[1])
    pivots = np.flatnonzero(pivot_counts)
    # Cliques are stored in elimination order. An empty one has no parent, so it can be last.
    pivots = pivots[np.lexsort((nodes[START, pivots], nodes[LENGTH, pivots] == 0))]
    parents, border_sizes = nodes[PARENT].copy(), nodes[LENGTH].copy()
    merged_into, ranks = np.arange(len(parents)), np.empty_like(parents)
    ranks[pivots] = np.arange(len(pivots))
    candidates = pivots[parents[pivots] >= 0]
    candidates = candidates[np.lexsort((-border_sizes[candidates], ranks[parents[candidates]]))]
    merge_fronts(candidates, parents, border_sizes, pivot_counts, merged_into)
    fronts = pivots[merged_into[pivots] == pivots]
    fronts = fronts[np.argsort(-border_sizes[fronts], kind="stable")]
    children: dict[int, list[int]] = {front: [] for front in [*fronts.tolist(), -1]}
    front_parents = np.append(merged_into, -1)[parents[fronts]]
    for front, parent in zip(fronts.tolist(), front_parents.tolist(), strict=True):
        children[parent].append(front)
    return merged_into, children
