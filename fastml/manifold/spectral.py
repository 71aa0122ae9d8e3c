"""Laplacian eigenmaps: the leading eigenvectors of a normalized affinity matrix."""

import numpy as np
from scipy.sparse import csr_array, eye_array
from scipy.sparse.csgraph import connected_components

from fastml import _threading
from fastml._data import require_memory
from fastml._errors import warn_caller
from fastml._linalg.chebyshev import (
    estimate_pass_ns,
    find_filtered_eigenpairs,
    get_filter_block_size,
)
from fastml._linalg.davidson import find_smallest_eigenpairs, orthonormalize_rows
from fastml._linalg.eigen import compute_signs, find_largest_eigenpairs
from fastml._linalg.elimination import plan_elimination
from fastml._linalg.multifrontal import SparseFactor, estimate_factor_bytes
from fastml._linalg.spectrum import EPS

_TOLERANCE, _MAX_DENSE_ORDER = 1e-9, 150
_TRIAL_PASSES, _PLANNING_PASSES, _MAX_DAVIDSON_PASSES = 80, 1000, 500


def normalize_affinities(
    affinities: np.ndarray | csr_array,
) -> tuple[np.ndarray | csr_array, np.ndarray]:
    """Return D^-1/2 W D^-1/2 and the diagonal of D^1/2, for W without its diagonal."""
    if isinstance(affinities, np.ndarray):
        matrix = affinities.copy()
        np.fill_diagonal(matrix, 0)
        roots = np.sqrt(matrix.sum(axis=1))
        scales = 1 / np.where(roots > 0, roots, 1)
        matrix *= scales
        matrix *= scales[:, None]
        return matrix, roots
    graph = affinities.copy()
    row_indices = np.arange(graph.shape[0], dtype=graph.indices.dtype).repeat(np.diff(graph.indptr))
    graph.data[row_indices == graph.indices] = 0
    roots = np.sqrt(np.bincount(row_indices, graph.data, graph.shape[0]))
    scales = (1 / np.where(roots > 0, roots, 1)).astype(graph.dtype)
    graph.data *= scales[row_indices]
    graph.data *= scales[graph.indices]
    graph.eliminate_zeros()
    return graph, roots


def is_dense_solve_cheaper(matrix: np.ndarray | csr_array, pair_count: int) -> bool:
    block_size = get_filter_block_size(pair_count, matrix.dtype)
    return isinstance(matrix, np.ndarray) or matrix.shape[0] <= max(
        _MAX_DENSE_ORDER, 6 * block_size
    )


def find_dense_eigenvectors(
    matrix: np.ndarray | csr_array, excluded: np.ndarray, pair_count: int
) -> np.ndarray:
    """Return as rows the leading eigenvectors orthogonal to `excluded`. Overwrites an array."""
    order = matrix.shape[0]
    require_memory(24 * order**2, f"the Laplacian of {order:,} points", "lower n_components")
    dense = matrix if isinstance(matrix, np.ndarray) else matrix.toarray().astype(float)
    for start in range(0, order, 64):  # moves the eigenvalue 1 to -1.5, below all others
        dense[start : start + 64] -= (2.5 * excluded[:, start : start + 64].T).dot(excluded)
    return find_largest_eigenpairs(dense, pair_count).vectors.T


def compute_spectral_embedding(affinities: np.ndarray | csr_array, n_components: int) -> np.ndarray:
    """Return the solutions of ``(D - W) y = value * D y`` with the smallest values, but the first.

    `affinities` is symmetric and nonnegative. An isolated point counts as having degree 1.
    """
    matrix, roots = normalize_affinities(affinities)
    labels = _label_components(matrix)
    sizes = np.bincount(labels)
    if len(sizes) > 1:
        warn_caller(
            f"Graph is not fully connected: it has {len(sizes)} connected components, so the "
            "leading coordinates only separate them. Raise n_neighbors, or lower gamma."
        )
    # Each component with an edge adds a known null vector, which iteration would find slowly.
    largest = np.argsort(-sizes, kind="stable")[: min((sizes > 1).sum(), n_components + 1)]
    if not len(largest):
        raise ValueError(
            "All affinities between distinct rows of X are 0. Raise n_neighbors, or lower gamma."
        )
    with _threading.limit_blas_threads():
        vectors = orthonormalize_rows(np.r_[[roots], (labels == largest[:-1, None]) * roots])
    if pair_count := n_components + 1 - len(vectors):
        is_dense = is_dense_solve_cheaper(matrix, pair_count)
        solve = find_dense_eigenvectors if is_dense else _find_sparse_eigenvectors
        vectors = np.r_[vectors, solve(matrix, vectors, pair_count)]
    embedding = np.ascontiguousarray((vectors[1:] / np.where(roots > 0, roots, 1)).T)
    return embedding * compute_signs(embedding)


def _label_components(matrix: np.ndarray | csr_array) -> np.ndarray:
    if isinstance(matrix, np.ndarray):
        if np.count_nonzero(matrix[0]) == len(matrix) - 1:
            return np.zeros(len(matrix), int)
        matrix = csr_array(matrix > 0)
    return connected_components(matrix, connection="strong")[1]  # needs no transpose


def _find_sparse_eigenvectors(
    matrix: csr_array, excluded: np.ndarray, pair_count: int
) -> np.ndarray:
    """Use products alone, as suits high-dimensional data, unless a factorization costs less."""
    with _threading.limit_blas_threads():

        def run_passes(max_passes: float, vectors: np.ndarray | None) -> tuple[np.ndarray, float]:
            return find_filtered_eigenpairs(
                matrix, excluded, pair_count, _TOLERANCE, max_passes, vectors
            )

        vectors, remaining_passes = run_passes(_TRIAL_PASSES, None)
        if 0 < remaining_passes <= _PLANNING_PASSES:
            vectors, remaining_passes = run_passes(1.5 * _PLANNING_PASSES, vectors)
        if remaining_passes:
            laplacian = eye_array(matrix.shape[0], format="csr") * (1 + 200 * EPS) - matrix
            plan = plan_elimination(laplacian)
            pass_budget = plan.costs.sum() / estimate_pass_ns(matrix, len(vectors))
            if pass_budget > _PLANNING_PASSES + min(remaining_passes, 10 * _PLANNING_PASSES):
                vectors, remaining_passes = run_passes(pass_budget, vectors)
        if not remaining_passes:
            return vectors[:pair_count]
        require_memory(
            estimate_factor_bytes(plan, True),
            f"the sparse factor for {matrix.shape[0]:,} points",
            "use fewer rows",
        )
        factor = SparseFactor(laplacian, plan, True)
        _, vectors, residual_ratio = find_smallest_eigenpairs(
            laplacian.dot, factor.solve, excluded, pair_count, 2.0, _MAX_DAVIDSON_PASSES
        )
    if not residual_ratio <= 1:
        warn_caller(
            f"The eigenvectors did not converge: a residual is {residual_ratio:.1e} times the "
            "tolerance. Raise n_neighbors."
        )
    return vectors
