"""The local fits of LLE, assembled into sparse cost matrices."""

import math

import numpy as np
from scipy import sparse

from fastml import _threading
from fastml._kernels.graphs import local_weights
from fastml._linalg.spectrum import EPS
from fastml.manifold.graph import make_csr_array

_MAX_TASK_VALUES = 2**20  # neighbor coordinates gathered by one task
_MAX_DENSE_SIZE = 2**22


def compute_barycenters(
    queries: np.ndarray, points: np.ndarray, neighbors: np.ndarray, reg: float
) -> np.ndarray:
    """Return the weights, summing to 1, that best reconstruct each query from its neighbors."""
    (n, k), weights = neighbors.shape, np.empty(neighbors.shape)
    ridge = max(reg, 4 * k * EPS)  # keeps a singular fit above the rounding error

    def compute_weights(start: int, stop: int) -> None:
        block = slice(start, stop)
        local_weights.compute_barycenter_weights(
            queries[block], points, neighbors[block], ridge, weights[block]
        )

    _threading.run_tasks(
        compute_weights,
        n,
        _threading.compute_task_size(n, k * k * (k + 3 * points.shape[1]) / 15 + 20 * k),
    )
    return weights / weights.sum(axis=1, keepdims=True)


def compute_local_spectra(
    points: np.ndarray, neighbors: np.ndarray, *, centered: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the normalized, descending eigenvalues and the eigenvectors of each local Gram matrix.

    Eigenpairs at the level of rounding error are set to zero.
    """
    (n, k), n_features = neighbors.shape, points.shape[1]
    rank = min(k, n_features)
    values, axes = np.empty((n, rank)), np.empty((n, rank, k))
    jacobi_ns, lapack_ns = 6 * k * rank**2, k * min(k, 1.5 * n_features) * (100 + rank / 2)
    decompose = _decompose_jacobi if jacobi_ns < lapack_ns else _decompose_lapack

    def decompose_block(start: int, stop: int) -> None:
        block = slice(start, stop)
        values[block], axes[block] = decompose(points[block], points, neighbors[block], centered)

    task_size = _threading.compute_task_size(n, min(jacobi_ns, lapack_ns) + k * k * n_features / 5)
    with _threading.limit_blas_threads():
        _threading.run_tasks(
            decompose_block, n, min(task_size, _MAX_TASK_VALUES // (k * n_features) + 1)
        )
    return values, axes


def _decompose_jacobi(
    queries: np.ndarray, points: np.ndarray, neighbors: np.ndarray, centered: bool
) -> tuple[np.ndarray, np.ndarray]:
    (n, k), n_features = neighbors.shape, points.shape[1]
    axes = np.empty((n, min(k, n_features), k))
    local_weights.compute_principal_axes(queries, points, neighbors, centered, axes)
    norms = np.sqrt(np.einsum("iak,iak->ia", axes, axes))
    norms[norms < 8 * k * EPS] = 0
    order = np.arange(n)[:, None], (-norms).argsort(kind="stable")
    norms = norms[order]
    axes = axes[order] / np.where(norms, norms, np.inf)[:, :, None]
    return norms if n_features > k else norms**2, axes


def _decompose_lapack(
    queries: np.ndarray, points: np.ndarray, neighbors: np.ndarray, centered: bool
) -> tuple[np.ndarray, np.ndarray]:
    k, n_features = neighbors.shape[1], points.shape[1]
    offsets = points[neighbors] - queries[:, None]
    if centered:
        offsets -= offsets.mean(axis=1, keepdims=True)
    basis = None
    if 1.5 * n_features < k:  # the smaller eigenproblem outweighs the cost of the QR
        basis, offsets = np.linalg.qr(offsets)
    grams = offsets @ offsets.mT
    traces = np.einsum("iaa->i", grams)
    values, vectors = np.linalg.eigh(grams / np.where(traces, traces, 1)[:, None, None])
    vectors = vectors if basis is None else basis @ vectors
    values, axes = values[:, ::-1][:, :n_features], vectors.mT[:, ::-1][:, :n_features]
    nonzero_mask = values >= 8 * k * EPS
    return values * nonzero_mask, axes * nonzero_mask[:, :, None]


def make_residual_matrix(weights: np.ndarray, neighbors: np.ndarray) -> sparse.csr_array:
    """Return I - W, which maps each point to its reconstruction residual."""
    n = len(weights)
    return make_csr_array(np.c_[np.ones(n), -weights], np.c_[np.arange(n), neighbors], n)


def _sum_complement_projections(bases: np.ndarray, neighbors: np.ndarray) -> sparse.csr_array:
    """Return the sum of ``I - B.T @ B`` over each neighborhood's orthonormal rows B in `bases`."""
    n, nonzero_mask = len(neighbors), bases.any(axis=2)
    matrix = make_csr_array(bases[nonzero_mask], neighbors[np.nonzero(nonzero_mask)[0]], n)
    neighbor_counts = np.bincount(neighbors.ravel(), minlength=n).astype(float)
    return sparse.diags_array(neighbor_counts, format="csr") - _compute_sparse_gram(matrix)


def _compute_sparse_gram(matrix: sparse.csr_array) -> sparse.csr_array:
    """Return ``matrix.T @ matrix``, by BLAS if `matrix` is small and its density exceeds 1/8."""
    if not math.prod(matrix.shape) < min(8 * matrix.nnz, _MAX_DENSE_SIZE):
        return matrix.T.tocsr() @ matrix
    dense = matrix.toarray()
    with _threading.limit_blas_threads():
        return sparse.csr_array(dense.T @ dense)


def make_tangent_cost_matrix(
    points: np.ndarray, neighbors: np.ndarray, n_components: int
) -> sparse.csr_array:
    """Return the cost matrix that penalizes non-affine functions on each tangent space."""
    n, k = neighbors.shape
    # A point in no neighborhood would be unconstrained and add a spurious null vector.
    neighbors = neighbors.copy()
    while (unused_mask := np.bincount(neighbors.ravel(), minlength=n) == 0).any():
        neighbors[unused_mask, -1] = np.flatnonzero(unused_mask)
    tangents = compute_local_spectra(points, neighbors, centered=True)[1][:, :n_components]
    tangents -= tangents.mean(axis=2, keepdims=True)
    return _sum_complement_projections(
        np.concatenate([np.full((n, 1, k), k**-0.5), tangents], 1), neighbors
    )


def make_modified_cost_matrix(
    points: np.ndarray, neighbors: np.ndarray, n_components: int, reg: float, tol: float
) -> sparse.csr_array:
    """Return the cost matrix of modified LLE, which has several weight vectors per point.

    Let P project on the s smallest eigenvectors of a local Gram matrix. The weight vectors are the
    columns of ``V + (1 - alpha) w``, where V is a basis of the range of P whose columns all sum to
    alpha. The cost depends on V only through P and its column sum, ``P 1 / alpha``.
    """
    k = neighbors.shape[1]
    values, axes = compute_local_spectra(points, neighbors, centered=False)
    tail_sums = values[:, ::-1].cumsum(axis=1)[:, ::-1]
    ratios = tail_sums[:, 1:] / values.cumsum(axis=1)[:, :-1].clip(EPS)
    median_ratio = np.median(ratios[:, n_components - 1]) if n_components < values.shape[1] else 0.0
    leading_counts = np.minimum(1 + ((ratios >= median_ratio) & (ratios > 0)).sum(axis=1), k - 1)
    leading_axes = (
        axes[:, : leading_counts.max()]
        * (np.arange(leading_counts.max()) < leading_counts[:, None])[:, :, None]
    )
    sqrt_s = np.sqrt(k - leading_axes.any(axis=2).sum(axis=1))[:, None]
    projected_ones = np.ones(neighbors.shape)
    for _ in range(2):  # the second pass reorthogonalizes a small remainder
        projected_ones -= np.einsum(
            "ia,iak->ik", np.einsum("iak,ik->ia", leading_axes, projected_ones), leading_axes
        )
    norms = np.linalg.norm(projected_ones, axis=1, keepdims=True)
    projected_ones /= np.where(norms > max(tol, 8 * k * EPS), norms, np.inf)
    alpha = projected_ones.sum(axis=1, keepdims=True) / sqrt_s
    mean_weights = projected_ones / sqrt_s + (1 - alpha) * compute_barycenters(
        points, points, neighbors, reg
    )
    matrix = sparse.diags_array(sqrt_s.ravel(), format="csr") @ make_residual_matrix(
        mean_weights, neighbors
    )
    return _sum_complement_projections(
        np.concatenate([leading_axes, projected_ones[:, None]], 1), neighbors
    ) + _compute_sparse_gram(matrix)
