"""Neighbor searches for one block of queries: in packed leaves, a k-d tree, or a distance matrix.

`self_indices` holds the point to exclude for each query, or -1 for all queries.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastml import _threading
from fastml._kernels.pairwise import kd_tree, pairs
from fastml._kernels.pairwise.leaves import LEAF_SIZE, compute_leaf_distances, fill_leaves
from fastml._kernels.pairwise.neighbors import complete_records, make_records, search_leaves
from fastml._kernels.scheduling import run_sum
from fastml._matrix import FLOAT32
from fastml._matrix.memory import as_contiguous
from fastml._matrix.parts import make_readonly

from .sparse_points import Points

if TYPE_CHECKING:
    from scipy.spatial import KDTree

_PROBE_COUNT = 12


class Neighbors(NamedTuple):
    """Arrays of shape (n_queries, k), in order of ascending distance."""

    distances: np.ndarray
    indices: np.ndarray


# The query indices, point indices and distances of a set of edges.
RadiusNeighbors = tuple[np.ndarray, np.ndarray, np.ndarray]


def compute_spatial_order(points: np.ndarray) -> np.ndarray:
    """Return a k-d ordering of `points`, in which each run of `LEAF_SIZE` is a leaf."""
    order, pending = np.arange(len(points)), [(0, len(points))]
    while pending:
        start, stop = pending.pop()
        if stop - start > LEAF_SIZE:
            members, half = order[start:stop], -((start - stop) // (2 * LEAF_SIZE)) * LEAF_SIZE
            axis = points[members[:: len(members) // 64 + 1]].var(axis=0).argmax()
            order[start:stop] = members[points[members, axis].argpartition(half)]
            pending += [(start, start + half), (start + half, stop)]
    return order


def pack_leaves(points: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the sorted points, their order, and the boxes, scales, minimum indices and panels."""
    (n_points, n_features), n_leaves = points.shape, -(-len(points) // LEAF_SIZE)
    leaves = (
        np.empty(points.shape),
        compute_spatial_order(points),
        np.empty((n_leaves, 3, n_features)),
        np.empty(n_leaves),
        np.empty(n_leaves, np.int64),
        pairs.allocate_panels(n_points, n_features, FLOAT32),
    )
    task_size = _threading.compute_task_size(n_leaves, 3 * LEAF_SIZE * n_features)
    _threading.run_tasks(partial(fill_leaves, make_readonly(points), leaves), n_leaves, task_size)
    return leaves


def find_nearest_in_leaves(
    leaves: tuple[np.ndarray, ...], k: int, queries: np.ndarray, self_indices: np.ndarray
) -> Neighbors:
    lower_bounds, center_distances = leaf_distances = np.empty((2, len(leaves[2])))
    compute_leaf_distances(queries, leaves[2], leaf_distances)
    visit_order = center_distances.argsort()
    records = make_records(len(queries), k)
    search_leaves(
        queries,
        self_indices,
        records,
        k,
        leaves,
        visit_order,
        lower_bounds[visit_order],
        -1,
        records,
    )
    return _read_records(leaves, k, queries, records)


def _read_records(
    leaves: tuple[np.ndarray, ...], k: int, queries: np.ndarray, records: np.ndarray
) -> Neighbors:
    neighbors = Neighbors(np.empty((len(queries), k)), np.empty((len(queries), k), np.int64))
    complete_records(queries, records, leaves, *neighbors)
    return neighbors


def estimate_searched_fraction(leaves: tuple[np.ndarray, ...], k: int) -> float:
    """Return the fraction of the leaves that their boxes do not prune, for a sample of points."""
    points, order, boxes = leaves[:3]
    sample = np.linspace(0, len(points), 2 * _PROBE_COUNT + 1)[1::2].astype(np.int64)
    radii = find_nearest_in_leaves(leaves, k, points[sample], order[sample]).distances[:, -1]
    leaf_distances, searched_count = np.empty((2, len(boxes))), 0
    for index, radius in zip(sample, radii, strict=True):
        compute_leaf_distances(points[index : index + 1], boxes, leaf_distances)
        searched_count += int(np.count_nonzero(leaf_distances[0] <= radius * radius))
    return searched_count / (_PROBE_COUNT * len(boxes))


def find_nearest_in_leaf_pairs(leaves: tuple[np.ndarray, ...], k: int) -> Neighbors:
    """Return the k nearest other points of each point, computing each product once.

    A round pairs each leaf with the one whose index differs by a bit mask. Its pairs are disjoint,
    so they run in parallel, and the rounds reach the closer leaves of the k-d tree first.
    """
    points, order, boxes = leaves[:3]
    records, leaf_indices = make_records(len(points), k), np.arange(len(boxes))
    neighbors = Neighbors(np.empty((len(points), k)), np.empty((len(points), k), np.int64))
    zero_bound = np.zeros(1)

    def search_leaf(query_leaf: int, leaf: int, allow_mutual: bool) -> bool:
        span = slice(query_leaf * LEAF_SIZE, (query_leaf + 1) * LEAF_SIZE)
        visits = leaf_indices[leaf : leaf + 1], zero_bound, query_leaf if allow_mutual else -1
        return search_leaves(points[span], order[span], records[span], k, leaves, *visits, records)

    def search_pairs(leaf_pairs: list[tuple[int, int]], start: int, stop: int) -> None:
        for first, second in leaf_pairs[start:stop]:
            if not search_leaf(first, second, first != second) and first != second:
                search_leaf(second, first, False)

    def read_block(start: int, stop: int) -> None:
        neighbors.distances[order[start:stop]], neighbors.indices[order[start:stop]] = (
            _read_records(leaves, k, points[start:stop], records[start:stop])
        )

    for mask in range(1 << (len(boxes) - 1).bit_length()):
        leaf_pairs = [(i, i ^ mask) for i in range(len(boxes)) if i <= i ^ mask < len(boxes)]
        _threading.run_tasks(partial(search_pairs, leaf_pairs), len(leaf_pairs), 1)
    _threading.run_tasks(read_block, len(points), LEAF_SIZE)
    return neighbors


def remove_self_neighbors(neighbors: Neighbors, self_indices: np.ndarray) -> Neighbors:
    """Remove the neighbor `self_indices` from each row of `neighbors`."""
    keep_mask = neighbors.indices != self_indices[:, None]
    keep_mask[keep_mask.all(axis=1), -1] = False  # duplicates have displaced the point itself
    return Neighbors(*(array[keep_mask].reshape(len(self_indices), -1) for array in neighbors))


def find_nearest_in_kernel_tree(
    tree: kd_tree.Tree, k: int, queries: np.ndarray, are_points: bool, exclude_self: bool
) -> Neighbors:
    """Search for all `queries`, in the order of `tree` if they `are_points` of it."""
    m = len(queries)
    neighbors = Neighbors(np.empty((m, k)), np.empty((m, k), np.int64))
    order = tree[0] if are_points else np.arange(m)
    arguments = tree, as_contiguous(queries), order, exclude_self, *neighbors
    run_sum(partial(kd_tree.search_tree, arguments), m, 200 + 45 * k)
    return neighbors


def find_nearest_in_tree(
    tree: "KDTree", k: int, power: float, queries: np.ndarray, self_indices: np.ndarray
) -> Neighbors:
    exclude_self = bool(self_indices[0] >= 0)
    neighbors = Neighbors(*tree.query(queries, range(1, k + 1 + exclude_self), p=power))
    return remove_self_neighbors(neighbors, self_indices) if exclude_self else neighbors


def find_nearest_in_matrix(distances: np.ndarray, self_indices: np.ndarray, k: int) -> Neighbors:
    """Return the k smallest entries of each row of `distances`, which is overwritten."""
    diagonal = np.arange(len(self_indices)), self_indices
    if self_indices[0] >= 0:
        distances[diagonal] = np.fmin(distances[diagonal], 0)  # a self-distance may be 0 / 0
    if not (valid_mask := distances >= 0).all():
        raise ValueError(f"Distances must not be negative or NaN, got {distances[~valid_mask][0]}.")
    if self_indices[0] >= 0:
        distances[diagonal] = np.nan  # which sorts last
    indices = np.sort(distances.argpartition(k - 1)[:, :k])
    distances = np.take_along_axis(distances, indices, 1)
    ranks = distances.argsort(kind="stable")
    return Neighbors(*(np.take_along_axis(array, ranks, 1) for array in (distances, indices)))


def find_radius_in_tree(
    tree: "KDTree", radius: float, power: float, queries: np.ndarray
) -> RadiusNeighbors:
    edges = type(tree)(queries).sparse_distance_matrix(tree, radius, power, output_type="ndarray")
    return edges["i"], edges["j"], edges["v"]


def find_radius_in_matrix(
    compute_distances: Callable[[Points], np.ndarray], radius: float, queries: Points
) -> RadiusNeighbors:
    distances = compute_distances(queries)
    flat_indices = np.flatnonzero(~(distances > radius))
    sources, targets = np.divmod(flat_indices, distances.shape[1])
    return sources, targets, distances.ravel()[flat_indices]


def concatenate_neighbors(edge_blocks: list[RadiusNeighbors]) -> RadiusNeighbors:
    sources, targets, distances = map(np.concatenate, zip(*edge_blocks, strict=True))
    return sources, targets, distances
