"""The fuzzy graph of UMAP: edge weights from distances, and their intersection with a target."""

import math

import numpy as np
from scipy.sparse import csr_array

from fastml import _threading
from fastml.manifold.graph import make_csr_array
from fastml.manifold.transposition import merge_transpose
from fastml.pairwise import Neighbors

_MIN_RELATIVE_BANDWIDTH, _TOLERANCE, _MAX_ITERATIONS = 1e-3, 1e-5, 64
_MIN_WEIGHT = 1e-12  # products of smaller float32 weights would underflow


def compute_memberships(
    neighbors: Neighbors, n_points: int, local_connectivity: float = 1.0
) -> csr_array:
    """Return the weights ``exp(-max(d - rho, 0) / sigma)``, whose rows sum to ``log2(k + 1)``.

    `rho` is the distance to the neighbor of rank `local_connectivity`. A neighbor at an infinite
    distance gets an explicit 0.
    """
    m, k = neighbors.distances.shape
    weights = np.empty((m, k), np.float32)

    def calibrate_block(start: int, stop: int) -> None:
        weights[start:stop] = _calibrate_rows(neighbors.distances[start:stop], local_connectivity)

    task_size = min(_threading.compute_task_size(m, 60 * k), 2**15 // k + 1)  # stays in cache
    _threading.run_tasks(calibrate_block, m, task_size)
    return make_csr_array(weights, neighbors.indices, n_points)


def _calibrate_rows(distances: np.ndarray, local_connectivity: float) -> np.ndarray:
    (m, k), is_finite = distances.shape, distances < np.inf
    distances, finite_counts = np.where(is_finite, distances, 0), is_finite.sum(axis=1)
    ranks = np.minimum(
        (is_finite & (distances == 0)).sum(axis=1) + local_connectivity, finite_counts
    )
    padded, lower_ranks = np.c_[np.zeros(m), distances, np.zeros(m)], ranks.astype(int)
    lower, upper = padded[np.arange(m), lower_ranks], padded[np.arange(m), lower_ranks + 1]
    rho, means = lower + (ranks - lower_ranks) * (upper - lower), distances.sum(axis=1) / k
    excess = (distances - rho[:, None]).clip(0) / np.where(means > 0, means, 1)[:, None]
    is_decaying = excess > 0
    targets = (math.log2(k + 1) - (finite_counts - is_decaying.sum(axis=1))).clip(1e-30)
    # The logarithm of the sum is convex in 1 / sigma, so Newton's method converges from 0.
    precisions, weights = np.zeros(m), is_decaying.astype(float)
    active = np.arange(m)
    for _ in range(_MAX_ITERATIONS):
        sums = weights.sum(axis=1)
        is_active = sums > targets[active] * (1 + _TOLERANCE)
        is_active &= precisions[active] < 1 / _MIN_RELATIVE_BANDWIDTH
        if not len(active := active[is_active]):
            break
        sums, active_excess = sums[is_active], excess[active]
        slopes = np.einsum("ij,ij->i", weights[is_active], active_excess) / sums
        precisions[active] += np.log(sums / targets[active]) / slopes
        weights = np.exp(active_excess * -precisions[active, None]) * is_decaying[active]
    weights = np.exp(excess * -precisions.clip(max=1 / _MIN_RELATIVE_BANDWIDTH)[:, None])
    return weights * (is_finite & (weights > _MIN_WEIGHT))


def symmetrize_memberships(graph: csr_array, union_ratio: float = 1.0) -> csr_array:
    """Return a mix of the fuzzy union and the intersection of `graph` and its transpose."""

    def mix_directions(rows: csr_array, transposed_rows: csr_array) -> csr_array:
        merged = rows + 1j * transposed_rows  # aligns both directions of each edge in one pass
        forward, backward = merged.data.real, merged.data.imag
        weights = union_ratio * (forward + backward) + (1 - 2 * union_ratio) * (forward * backward)
        result = csr_array((weights.astype(np.float32), merged.indices, merged.indptr), rows.shape)
        result.eliminate_zeros()
        return result

    return merge_transpose(graph, mix_directions)


def intersect_labels(graph: csr_array, labels: np.ndarray, target_weight: float) -> csr_array:
    """Weaken the edges between different `labels`, and less so those at the unknown label -1."""
    sources, targets = labels.repeat(np.diff(graph.indptr)), labels[graph.indices]
    factors = _compute_mismatch_factor(target_weight) ** (sources != targets)
    factors[(sources < 0) | (targets < 0)] = math.exp(-1)
    return restore_connectivity(graph, graph.data * factors)


def intersect_ordinals(graph: csr_array, values: np.ndarray, target_weight: float) -> csr_array:
    """Weaken the edges as `intersect_labels` does, once for each half of the range of `values`."""
    differences = abs(values.repeat(np.diff(graph.indptr)) - values[graph.indices])
    factors = _compute_mismatch_factor(target_weight) ** (2 * differences / (np.ptp(values) or 1))
    return restore_connectivity(graph, graph.data * factors)


def _compute_mismatch_factor(target_weight: float) -> float:
    return math.exp(-2.5 / (1 - target_weight)) if target_weight < 1 else 0.0


def intersect_graphs(graph: csr_array, target_graph: csr_array, target_weight: float) -> csr_array:
    """Return the weighted product of two graphs, where a missing edge has a small weight."""
    merged = graph + 1j * target_graph
    own_floor = max(graph.data.min(initial=1) / 2, 1e-8)
    target_floor = np.clip(target_graph.data.min(initial=1) / 2, 1e-8, 1e-4)
    exponents = np.array([1 - target_weight, target_weight]) / max(1 - target_weight, target_weight)
    own, target = merged.data.real.clip(own_floor), merged.data.imag.clip(target_floor)
    return restore_connectivity(merged, own ** exponents[0] * target ** exponents[1])


def restore_connectivity(pattern: csr_array, weights: np.ndarray) -> csr_array:
    """Return the fuzzy union of `weights`, after scaling the largest of each row to 1."""
    graph = csr_array((weights, pattern.indices, pattern.indptr), pattern.shape)
    maxima = graph.max(axis=1).toarray().repeat(np.diff(graph.indptr))
    graph.data /= np.where(maxima > 0, maxima, 1)
    graph.data[graph.data < _MIN_WEIGHT] = 0
    return symmetrize_memberships(graph)
