"""The input affinities of t-SNE, calibrated to a perplexity."""

import operator

import numpy as np
from scipy.sparse import csr_array

from fastml import _threading
from fastml._kernels.embedding.coordinate_vectors import LANES
from fastml._kernels.embedding.perplexity import calibrate_bandwidths
from fastml.manifold.transposition import merge_transpose
from fastml.pairwise import Neighbors


def compute_conditional_affinities(
    neighbors: Neighbors, perplexity: float, n_points: int
) -> csr_array:
    """Return p(j | i), with each row's entries in the order of its `neighbors`."""
    m, k = neighbors.distances.shape
    weights = np.empty((m, k), np.float32)

    def calibrate_block(start: int, stop: int) -> None:
        shifted_distances, workspace = np.empty((2, -(-k // LANES) * LANES))
        calibrate_bandwidths(
            neighbors.distances[start:stop],
            perplexity,
            shifted_distances,
            workspace,
            weights[start:stop],
        )

    _threading.run_tasks(calibrate_block, m, _threading.compute_task_size(m, 200 + 12 * k))
    index_dtype = np.int32 if 2 * m * k < 2**31 else np.int64
    indices, indptr = neighbors.indices.astype(index_dtype), np.arange(m + 1, dtype=index_dtype) * k
    return csr_array((weights.ravel(), indices.ravel(), indptr), shape=(m, n_points))


def compute_joint_affinities(neighbors: Neighbors, perplexity: float) -> csr_array:
    """Return the symmetric matrix n p(i, j), whose rows sum to 1 on average."""
    conditional = compute_conditional_affinities(neighbors, perplexity, len(neighbors.indices))
    conditional.data *= 0.5
    return merge_transpose(conditional, operator.add)
