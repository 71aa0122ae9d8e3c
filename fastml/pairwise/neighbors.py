"""Exact nearest neighbors, in memory linear in the number of points."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from fastml import _threading
from fastml._data import require_memory
from fastml._errors import check_column_count
from fastml._kernels.pairwise import kd_tree
from fastml._kernels.pairwise.leaves import LEAF_SIZE
from fastml._matrix.memory import as_contiguous

from .matrices import get_query_block_size
from .metric_transforms import METRIC_TRANSFORMS
from .metrics import Fill, Metric
from .searches import (
    Neighbors,
    RadiusNeighbors,
    compute_spatial_order,
    concatenate_neighbors,
    estimate_searched_fraction,
    find_nearest_in_kernel_tree,
    find_nearest_in_leaf_pairs,
    find_nearest_in_leaves,
    find_nearest_in_matrix,
    find_nearest_in_tree,
    find_radius_in_matrix,
    find_radius_in_tree,
    pack_leaves,
)
from .sparse_points import Points

if TYPE_CHECKING:
    from scipy.spatial import KDTree

# Maximum n_features for a k-d tree: in Euclidean k-NN, Euclidean radius and other searches.
_KD_NEAREST_COLUMNS, _KD_RADIUS_COLUMNS, _KD_MINKOWSKI_COLUMNS = kd_tree.MAX_COLUMNS, 6, 10
_MAX_KD_KERNEL_K = 200  # beyond which SciPy's heap is faster than a sorted list
_MAX_LEAF_SEARCH_K = 1000  # a larger k is faster from full rows of distances
_MIN_PAIRED_COLUMNS = 96  # from which halving the products outweighs a fixed order of leaves
_MIN_PAIRED_FRACTION = 0.6  # of the leaves; below it, pruning saves more than pairing
_RADIUS_SAMPLE_SIZE = 256
_POWERS = {"euclidean": 2, "cityblock": 1, "chebyshev": np.inf}


def find_nearest_neighbors(
    metric: Metric, points: np.ndarray, k: int, queries: np.ndarray | None = None
) -> Neighbors:
    """Run `NeighborIndex.find_nearest` once."""
    return NeighborIndex(metric, points).find_nearest(k, queries)


class NeighborIndex:
    """A search index over `points`. Its data structures are built on demand and cached.

    Points and queries come from `as_points`. With the metric "precomputed", their rows hold the
    distances to all points. If `queries` is None, each point is a query that excludes itself.
    """

    def __init__(self, metric: Metric, points: Any) -> None:
        self.metric, self.points, self._canonical_metric = metric, points, metric.canonicalize()
        self.precomputed = metric.name == "precomputed"
        self._is_dense = isinstance(points, np.ndarray)
        self.point_count = points.shape[self.precomputed]
        has_no_options = self._is_dense and not self._canonical_metric.options
        self._transform = (
            METRIC_TRANSFORMS.get(self._canonical_metric.name) if has_no_options else None
        )
        self._power = _POWERS.get(str(self._canonical_metric.name)) if has_no_options else None
        if (
            self._is_dense
            and self._canonical_metric.name == "minkowski"
            and set(self._canonical_metric.options) == {"p"}
        ):
            self._power = power if (power := self._canonical_metric.options["p"]) >= 1 else None

    def find_nearest(self, k: int, queries: Points | None = None) -> Neighbors:
        """Return the k nearest points of each query."""
        query_points, exclude_self = self.validate_queries(queries), queries is None
        if not 1 <= k <= self.point_count - exclude_self:
            raise ValueError(
                f"Expected n_neighbors {'<' if exclude_self else '<='} n_samples_fit, "
                f"but n_neighbors = {k}, n_samples_fit = {self.point_count}, "
                f"n_samples = {query_points.shape[0]}."
            )
        if transform := self._transform:
            distances, indices = self._euclidean_index.find_nearest(
                k, None if exclude_self else transform.transform_points(query_points)
            )
            return Neighbors(transform.from_euclidean(distances), indices)
        m = len(query_points)
        require_memory(16 * m * k, f"{k:,} neighbors of {m:,} points", "lower n_neighbors")
        if (
            self._power == 2
            and self.points.shape[1] <= _KD_NEAREST_COLUMNS
            and k <= _MAX_KD_KERNEL_K
        ):
            return find_nearest_in_kernel_tree(
                self._kernel_tree, k, query_points, query_points is self.points, exclude_self
            )
        search: Callable[[np.ndarray, np.ndarray], Neighbors]
        if self._should_use_tree(_KD_NEAREST_COLUMNS):
            order = np.arange(m)
            task_size = _threading.compute_task_size(m, (200 + 35 * k) * query_points.shape[1])
            search = partial(find_nearest_in_tree, self._tree, k, self._power or 2)
        elif self._power == 2 and k <= _MAX_LEAF_SEARCH_K:
            if exclude_self and self._should_pair_leaves(k):
                return find_nearest_in_leaf_pairs(self._leaves, k)
            order = self._leaves[1] if exclude_self else compute_spatial_order(query_points)
            query_ns = (0.025 * self.point_count + 0.2 * k) * query_points.shape[1] + 60 * k
            task_size = (
                LEAF_SIZE
                if m > 8 * LEAF_SIZE
                else min(_threading.compute_task_size(m, query_ns), LEAF_SIZE)
            )
            search = partial(find_nearest_in_leaves, self._leaves, k)
        else:
            order = np.arange(m)
            task_size = self._get_block_size(m)
            compute_distances = self._compute_distances

            def search(block: np.ndarray, self_indices: np.ndarray) -> Neighbors:
                return find_nearest_in_matrix(compute_distances(block), self_indices, k)

        neighbors = Neighbors(np.empty((m, k)), np.empty((m, k), np.int64))

        def search_block(start: int, stop: int) -> None:
            query_indices = order[start:stop]
            self_indices = query_indices if exclude_self else np.full(stop - start, -1)
            neighbors.distances[query_indices], neighbors.indices[query_indices] = search(
                query_points[query_indices], self_indices
            )

        _threading.run_tasks(search_block, m, task_size)
        return neighbors

    def find_within_radius(
        self, radius: float, queries: Points | None, edge_bytes: int
    ) -> RadiusNeighbors:
        """Return the edges from each query to the points within `radius`, or at a distance of NaN.

        Raises `MemoryError` if `edge_bytes` per edge are not available: before the search if a
        sample predicts it, and otherwise as soon as the edges found exceed the limit.
        """
        query_points, exclude_self = self.validate_queries(queries), queries is None
        if transform := self._transform:
            euclidean_radius = transform.to_euclidean(radius)
            transformed = None if exclude_self else transform.transform_points(query_points)
            sources, targets, distances = self._euclidean_index.find_within_radius(
                euclidean_radius * (1 + 1e-12), transformed, edge_bytes
            )
            selected = (distances := transform.from_euclidean(distances)) <= radius
            return sources[selected], targets[selected], distances[selected]

        def require_edge_memory(edge_count: float) -> None:
            require_memory(edge_bytes * edge_count, "the neighbor graph", "lower radius")

        try:
            require_edge_memory(len(query_points) * self.point_count)
        except MemoryError:  # only a search that could exceed the memory computes an estimate
            edge_count = self._estimate_edge_count(radius, query_points)
        else:
            edge_count = 0
        require_edge_memory(edge_count)
        if self._should_use_tree(_KD_RADIUS_COLUMNS):
            order, task_size = compute_spatial_order(query_points), LEAF_SIZE
            search = partial(find_radius_in_tree, self._tree, radius, self._power or 2)
        else:
            order, task_size = np.arange(len(query_points)), self._get_block_size(len(query_points))
            search = partial(find_radius_in_matrix, self._compute_distances, radius)

        def search_block(start: int, stop: int) -> list[RadiusNeighbors]:
            sources, targets, distances = search(query_points[order[start:stop]])
            sources = order[start + sources]
            selected = sources != targets if exclude_self else slice(None)
            return [(sources[selected], targets[selected], distances[selected])]

        found_count = 0

        def merge_edges(
            edge_blocks: list[RadiusNeighbors], new_blocks: list[RadiusNeighbors]
        ) -> list[RadiusNeighbors]:
            nonlocal found_count
            found_count += len(new_blocks[0][0])
            require_edge_memory(found_count)
            return edge_blocks + new_blocks

        return concatenate_neighbors(
            _threading.run_tasks(search_block, len(query_points), task_size, merge_edges)
        )

    def validate_queries(self, queries: Any) -> Any:
        """Return `queries`, or the points if it is None, after validating the shape."""
        query_points = self.points if queries is None else queries
        check_column_count(query_points.shape[1], self.points.shape[1])
        if self.precomputed and queries is None and query_points.shape[0] != self.point_count:
            raise ValueError(
                f"Precomputed distances must be square, got shape {query_points.shape}."
            )
        return query_points

    def _estimate_edge_count(self, radius: float, queries: Points) -> float:
        """Return a lower confidence bound on the number of edges, from a sample of `queries`."""
        sample_size = min(len(queries), _RADIUS_SAMPLE_SIZE)
        indices = np.random.default_rng(0).choice(len(queries), sample_size, replace=False)
        if self._should_use_tree(_KD_RADIUS_COLUMNS):
            counts = self._tree.query_ball_point(
                queries[indices], radius, self._power, return_length=True
            )
        else:
            blocks = np.array_split(indices, -(-sample_size // self._get_block_size(sample_size)))
            counts = np.concatenate(
                [
                    (self._compute_distances(queries[block]) <= radius).sum(axis=1)
                    for block in blocks
                ]
            )
        return len(queries) * float(counts.mean() - 3 * counts.std() / np.sqrt(sample_size))

    def _get_block_size(self, n_queries: int) -> int:
        like = np.empty((self.point_count, 0)) if self.precomputed else self.points
        return get_query_block_size(n_queries, like)

    def _should_pair_leaves(self, k: int) -> bool:
        """Return True if products dominate the time, and the state of all queries is small."""
        n, d = self.points.shape
        return (
            d >= _MIN_PAIRED_COLUMNS
            and n > 4 * LEAF_SIZE
            and 4 * k * n <= max(n * d, 2**23)
            and estimate_searched_fraction(self._leaves, k) >= _MIN_PAIRED_FRACTION
        )

    def _should_use_tree(self, max_euclidean_columns: int) -> bool:
        max_columns = max_euclidean_columns if self._power == 2 else _KD_MINKOWSKI_COLUMNS
        return self._power is not None and self.points.shape[1] <= max_columns

    @cached_property
    def _euclidean_index(self) -> "NeighborIndex":
        return NeighborIndex(
            Metric(), METRIC_TRANSFORMS[self._canonical_metric.name].transform_points(self.points)
        )

    @cached_property
    def _kernel_tree(self) -> kd_tree.Tree:
        return kd_tree.build_tree(as_contiguous(self.points))

    @cached_property
    def _tree(self) -> "KDTree":
        from scipy.spatial import KDTree  # slow to import

        return KDTree(self.points, balanced_tree=False)

    @cached_property
    def _leaves(self) -> tuple[np.ndarray, ...]:
        return pack_leaves(self.points)

    @cached_property
    def _compute_distances(self) -> Callable[[Points], np.ndarray]:
        """The function from a block of queries to their distances to all points."""
        if self.precomputed:
            return np.asarray
        return partial(
            _compute_all_distances, self._canonical_metric.make_fill(self.points), self.point_count
        )


def _compute_all_distances(fill: Fill, n_points: int, queries: Points) -> np.ndarray:
    fill(queries, n_points, distances := np.empty((len(queries), n_points)))
    return distances
