"""Chebyshev-filtered subspace iteration, for a sparse matrix with eigenvalues in [-1, 1].

The leading eigenvalues of a graph are clustered, so they need hundreds of products. The recurrence
runs those without orthogonalization.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from fastml import _threading
from fastml._kernels.cpu import L2_BYTES, VECTOR_BYTES
from fastml._kernels.graphs.chebyshev import apply_recurrence
from fastml._kernels.pairwise.pairs import allocate_aligned_zeros

from .davidson import orthonormalize_rows

_EXTRA_VECTORS, _MAX_DEGREE = 6, 150


class FilteredEigenpairs(NamedTuple):
    """A block of orthonormal Ritz vectors as rows, by descending Ritz value.

    `remaining_passes` is the predicted number of products until convergence, and 0 once converged.
    """

    vectors: np.ndarray
    remaining_passes: float


def get_filter_block_size(pair_count: int, dtype: np.dtype) -> int:
    lane_count = VECTOR_BYTES // dtype.itemsize
    return -(-(pair_count + max(_EXTRA_VECTORS, pair_count // 3)) // lane_count) * lane_count


def estimate_pass_ns(matrix: csr_array, block_size: int) -> float:
    """Return the time of one product on one thread."""
    return (matrix.nnz + 8 * matrix.shape[0]) * block_size * matrix.dtype.itemsize / 40


def find_filtered_eigenpairs(
    matrix: csr_array,
    excluded: np.ndarray,
    pair_count: int,
    tol: float,
    max_passes: float,
    initial_vectors: np.ndarray | None = None,
) -> FilteredEigenpairs:
    """Return the largest eigenpairs orthogonal to the eigenvectors in the rows of `excluded`.

    On convergence, the first `pair_count` have residuals of at most ``tol * (1 - value)``. The
    products have the dtype of `matrix`, whose order must exceed the block size plus `excluded`.
    """
    order, dtype = matrix.shape[0], matrix.dtype
    block_size, eps = get_filter_block_size(pair_count, dtype), float(np.finfo(dtype).eps)
    permutation, positions = np.arange(order), np.arange(order, dtype=np.int32)
    if order * block_size * dtype.itemsize > 2 * L2_BYTES:  # a small bandwidth avoids cache misses
        permutation = reverse_cuthill_mckee(matrix, symmetric_mode=True)
        positions[permutation], matrix = np.arange(order), matrix[permutation]
    arrays = matrix.indptr.astype(np.int64), positions[matrix.indices], matrix.data
    previous, current = (allocate_aligned_zeros((order, block_size), dtype) for _ in range(2))
    task_size = _threading.compute_task_size(order, estimate_pass_ns(matrix, block_size) / order)

    def apply_step(scale: float, shift: float, current: np.ndarray, out: np.ndarray) -> np.ndarray:
        task = partial(apply_recurrence, arrays, scale, shift, current, out)
        _threading.run_tasks(task, order, task_size)
        return out

    vectors = np.random.default_rng(0).random((block_size, order)) - 0.5
    if initial_vectors is not None:  # the noise keeps dependent vectors from losing rank
        vectors[: len(initial_vectors)] *= 1e-3 * abs(initial_vectors).max() or 1
        vectors[: len(initial_vectors)] += initial_vectors
    vectors, excluded, pass_count = vectors[:, permutation], excluded[:, permutation], 0
    while True:
        basis = orthonormalize_rows(np.r_[excluded, vectors])[len(excluded) :]
        previous[:], current[:] = basis.T, 0
        images = apply_step(1.0, 0.0, previous, current)
        values, rotation = np.linalg.eigh(-basis @ images)
        values, vectors = -values, rotation.T @ basis
        residuals = (images @ rotation[:, :pair_count]).T - (
            values[:pair_count, None] * vectors[:pair_count]
        )
        tolerances = tol * abs(1 - values[:pair_count]) + 50 * eps
        if (residual_ratio := (np.linalg.norm(residuals, axis=1) / tolerances).max()) <= 1:
            return FilteredEigenpairs(vectors[:, positions], 0)
        # The polynomial is bounded on [-1, cutoff], and grows by exp(rate) per degree above it.
        cutoff = min(max(float(values[-1]), -0.9), 1 - 10 * eps)
        scale, shift = 2 / (cutoff + 1), (1 - cutoff) / (cutoff + 1)
        rate = math.acosh(max(scale * values[pair_count - 1] + shift, 1 + eps))
        remaining_passes = math.log(3 * residual_ratio) / rate
        if pass_count >= max_passes:
            return FilteredEigenpairs(vectors[:, positions], remaining_passes)
        # More growth at the eigenvalue 1 would round the other directions away.
        max_degree = min(-0.6 * math.log(eps) / math.acosh(scale + shift), _MAX_DEGREE)
        degree = math.ceil(min(max_degree, remaining_passes, max_passes - pass_count))
        previous[:], current[:] = vectors.T, 0
        apply_step(scale, shift, previous, current)
        for _ in range(degree - 1):
            previous, current = current, apply_step(2 * scale, 2 * shift, current, previous)
        vectors, pass_count = current.T, pass_count + degree
