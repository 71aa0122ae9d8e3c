"""The t-SNE objective: the KL divergence and the attractive and repulsive terms of its gradient.

The kernels' similarity is a power of 1 / (1 + r²), so coordinates are divided by the square root of
the degrees of freedom, ``max(n_components - 1, 1)``.
"""

import math
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from fastml import _threading
from fastml._kernels.embedding import forces
from fastml._kernels.embedding.coordinate_vectors import LANES
from fastml._kernels.embedding.kd_tree import (
    CHILD,
    START,
    STOP,
    allocate_tree,
    split_cells,
    update_inner_cells,
    update_leaf_cells,
)
from fastml._kernels.scheduling import run_sum

_MIN_PARALLEL_SPLIT = 3000  # points, below which a subtree takes less time than a hand-off saves
_MAX_EXACT_POINTS = 512  # up to this n_samples, the exact sum is as fast as Barnes-Hut


def _make_padded_csr_arrays(affinities: csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    indices = np.concatenate([affinities.indices, np.zeros(LANES, np.int32)], dtype=np.int32)
    return affinities.indptr.astype(np.int64), indices, affinities.data


class TSNEObjective:
    """The current embedding, the affinity graph and the Barnes-Hut tree."""

    def __init__(self, embedding: np.ndarray, affinities: csr_array, angle: float) -> None:
        n, n_components = embedding.shape
        self.scale, self.dims = math.sqrt(max(n_components - 1, 1)), (0,) * n_components
        self.points = np.ascontiguousarray(embedding / self.scale, np.float32)
        self.angle = angle if n > _MAX_EXACT_POINTS else 0.0
        self.graph, self.tree = _make_padded_csr_arrays(affinities), allocate_tree(n, n_components)
        self.row_indices = np.arange(n)  # original row index of each point
        self.attraction, self.repulsion = self._forces = np.empty((2, n, n_components), np.float32)
        self._edge_ns = 0.7 * affinities.nnz / affinities.shape[0]
        self.rebuild_tree()

    def get_embedding(self) -> np.ndarray:
        result = np.empty_like(self.points)
        result[self.row_indices] = self.points * self.scale
        return result

    def rebuild_tree(self, root: int = 0) -> None:
        """Rebuild the tree below `root`. A stale tree gives valid forces, but more slowly."""
        node = self.tree[1][root]
        if node[STOP] - node[START] < _MIN_PARALLEL_SPLIT:
            split_cells(self.points, self.tree, root, len(self.tree[1]))
            return
        split_cells(self.points, self.tree, root, 1)
        _threading.run_tasks(lambda side, _: self.rebuild_tree(int(node[CHILD]) + side), 2, 1)

    def reorder_points(self) -> np.ndarray:
        """Reorder the points as in the tree, for cache locality, and return the permutation."""
        n, (indptr, indices, weights) = len(self.points), self.graph
        order, ranks = self.tree[0][:n].copy(), np.empty(n, np.int32)
        ranks[order] = self.tree[0][:n] = np.arange(n)
        indptr = indptr.astype(np.int32 if indptr[-1] < 2**31 else np.int64)
        self.graph = _make_padded_csr_arrays(
            csr_array((weights, ranks[indices[:-LANES]], indptr), (n, n))[order]
        )
        self.points, self.row_indices = self.points[order], self.row_indices[order]
        return order

    def compute_forces(self, angle: float) -> float:
        """Compute `attraction` and `repulsion`. Return the normalization, the mean of Σ w."""
        self._update_cells()
        n, arguments = len(self.points), (self.points, self.graph, self.tree, angle, self.dims)
        point_ns = self._edge_ns + 0.25 * min(n, 150 / (angle**2 + 1e-9))
        sums = run_sum(partial(forces.sum_forces, *arguments, self._forces), n, point_ns)
        return max(float(sums[0]) / n, 1e-30)

    def _update_cells(self) -> None:
        n, n_components = self.points.shape
        run_sum(partial(update_leaf_cells, self.points, self.tree), n, 3.5 * n_components)
        update_inner_cells(*self.tree[1:3], n_components)

    def compute_divergence(self, normalization: float) -> float:
        """Return KL(P ‖ Q), given the `normalization` from `compute_forces`."""

        def sum_divergence(start: int, stop: int) -> float:
            return forces.sum_kl_terms(start, stop, self.points, self.graph, self.dims)

        n = len(self.points)
        kl_sum = _threading.run_tasks(
            sum_divergence, n, _threading.compute_task_size(n, 4 * self._edge_ns), float.__add__
        )
        return max(kl_sum / n + math.log(normalization), 0.0)

    def embed_queries(self, normalization: float) -> np.ndarray:
        """Return the coordinates of new points, whose affinities are the rows of `graph`."""
        m, points, tree = len(self.graph[0]) - 1, self.points, self.tree
        out, settings = np.empty((m, len(self.dims)), np.float32), (self.angle, 1 / normalization)
        self._update_cells()

        def embed_block(start: int, stop: int) -> None:
            forces.embed_new_points(start, stop, points, self.graph, tree, settings, self.dims, out)

        point_ns = 40 * (self._edge_ns + min(len(points), 300 / (self.angle**2 + 1e-9)))
        _threading.run_tasks(embed_block, m, _threading.compute_task_size(m, point_ns))
        return out * np.float32(self.scale)
