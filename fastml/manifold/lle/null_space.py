"""The centered, orthonormal coordinates that minimize a sparse quadratic form."""

import warnings
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from fastml import _threading
from fastml._data import require_memory
from fastml._linalg import davidson
from fastml._linalg.davidson import (
    DavidsonResult,
    find_smallest_eigenpairs,
    orthonormalize_rows,
)
from fastml._linalg.eigen import compute_signs
from fastml._linalg.elimination import plan_elimination
from fastml._linalg.multifrontal import SparseFactor, estimate_factor_bytes
from fastml._linalg.spectrum import EPS
from fastml._linalg.subspace import project_out
from fastml.manifold.progress import track_progress

from .local import make_residual_matrix

_MAX_DENSE_SIZE = 250
_MAX_HIGH_FILL_SIZE = 600  # the limit for a matrix whose factor would be dense
_SHIFT = 100 * EPS  # relative to the norm; makes the cost matrix definite
_MAX_LU_PASSES, _MAX_SYMMETRIC_PASSES = 60, 500


class LLEResult(NamedTuple):
    """Coordinates with orthonormal columns, and their total reconstruction error."""

    coordinates: np.ndarray
    error: float


def minimize_residuals(
    residual_matrix: sparse.csr_array, n_components: int, verbose: bool
) -> LLEResult:
    """Minimize ``|residual_matrix @ y|²``, for a square matrix whose rows sum to zero.

    Its factor is much sparser than that of its Gram matrix, and resolves smaller eigenvalues.
    """
    anchors, transpose = _find_anchors(residual_matrix), residual_matrix.T.tocsr()
    _warn_if_disconnected(len(anchors))
    eigenpairs = None
    with _threading.limit_blas_threads():
        if not _is_small(residual_matrix.shape[0], n_components):
            eigenpairs = _solve_by_lu(residual_matrix, transpose, anchors, n_components, verbose)
    # LU without pivoting can be unstable.
    if eigenpairs is None or not eigenpairs.residual_ratio <= 1:
        eigenpairs = _solve_symmetric(transpose @ residual_matrix, n_components, verbose)
    coordinates = _orient_columns(eigenpairs.vectors)
    return LLEResult(coordinates, float(np.square(residual_matrix @ coordinates).sum()))


def minimize_quadratic_form(
    cost_matrix: sparse.csr_array, n_components: int, verbose: bool
) -> LLEResult:
    """Minimize ``y @ cost_matrix @ y``, for a semidefinite matrix whose rows sum to zero."""
    group_count = connected_components(cost_matrix, connection="strong", return_labels=False)
    _warn_if_disconnected(group_count)
    values, vectors, _ = _solve_symmetric(cost_matrix, n_components, verbose)
    if (
        group_count == 1
        and len(values) > n_components
        and values[n_components] < EPS * _compute_norm_bound(cost_matrix)
    ):
        warnings.warn(
            "The neighborhoods overlap too little, or hold too many duplicate rows, to determine "
            "the embedding: others fit as well. Raise n_neighbors.",
            stacklevel=2,
        )
    return LLEResult(_orient_columns(vectors), float(values[:n_components].clip(0).sum()))


def count_closed_groups(neighbors: np.ndarray) -> int:
    """Return the number of groups of points that have no neighbor outside the group."""
    return len(_find_anchors(make_residual_matrix(np.ones(neighbors.shape), neighbors)))


def repeat_rows(embedding: LLEResult, indices: np.ndarray) -> LLEResult:
    """Return the rows `indices` of `embedding`, with centered and orthonormal columns."""
    coordinates = embedding.coordinates[indices]
    basis = np.linalg.qr(coordinates - coordinates.mean(axis=0))[0]
    return embedding._replace(coordinates=basis * compute_signs(basis))


def _find_anchors(residual_matrix: sparse.csr_array) -> np.ndarray:
    """Return the highest-weight point of each closed strong component, largest component first.

    A closed component has no outgoing edge. Each adds a dimension to the null space, even if other
    points connect the components.
    """
    n_groups, labels = connected_components(residual_matrix, connection="strong")
    source_groups = np.repeat(labels, np.diff(residual_matrix.indptr))
    closed_mask = (
        np.bincount(
            source_groups[source_groups != labels[residual_matrix.indices]], minlength=n_groups
        )
        == 0
    )
    weight_order = np.argsort(
        -np.bincount(residual_matrix.indices, abs(residual_matrix.data)), kind="stable"
    )
    anchors = weight_order[np.unique(labels[weight_order], return_index=True)[1]][closed_mask]
    return anchors[np.argsort(-np.bincount(labels)[closed_mask], kind="stable")]


def _warn_if_disconnected(group_count: int) -> None:
    if group_count > 1:
        warnings.warn(
            f"The points fall into {group_count} groups that are not connected to one another by "
            "their neighbors, so the leading components only separate the groups. Raise "
            "n_neighbors, or embed each group separately.",
            stacklevel=2,
        )


def _solve_by_lu(
    residual_matrix: sparse.csr_array,
    transpose: sparse.csr_array,
    anchors: np.ndarray,
    n_components: int,
    verbose: bool,
) -> DavidsonResult:
    # Adding 1 to the anchors' diagonal entries makes the matrix invertible. Solving for their unit
    # vectors gives its left and right null spaces.
    n_samples = residual_matrix.shape[0]
    norm = _compute_norm_bound(residual_matrix) * _compute_norm_bound(transpose)
    anchor_diagonal = sparse.csr_array(
        (np.ones(len(anchors)), (anchors, anchors)), residual_matrix.shape
    )
    factor = _factorize_matrix(residual_matrix + anchor_diagonal, False, verbose)
    unit_vectors = anchor_diagonal[anchors[: n_components + 1]].toarray()
    null_basis = orthonormalize_rows(
        np.r_[np.ones((1, n_samples)), factor.solve(unit_vectors[:-1])]
    )
    null_vectors, remaining_count = null_basis[1:], n_components + 1 - len(null_basis)
    null_residual_ratio = np.linalg.norm(transpose @ (residual_matrix @ null_vectors.T)) / (
        8 * EPS * norm * n_components
    )
    if not remaining_count:
        return DavidsonResult(np.zeros(n_components), null_vectors, float(null_residual_ratio))
    left_null_basis = orthonormalize_rows(factor.solve(unit_vectors, transposed=True))

    def apply_inverse(vectors: np.ndarray) -> np.ndarray:
        return factor.solve(project_out(factor.solve(vectors, transposed=True), left_null_basis))

    values, vectors, residual_ratio = find_smallest_eigenpairs(
        lambda columns: transpose @ (residual_matrix @ columns),
        apply_inverse,
        null_basis,
        remaining_count,
        norm,
        _MAX_LU_PASSES,
    )
    values = np.r_[np.zeros(len(null_vectors)), values]
    return DavidsonResult(
        values, np.r_[null_vectors, vectors], np.maximum(residual_ratio, null_residual_ratio)
    )


def _solve_symmetric(
    cost_matrix: sparse.csr_array, n_components: int, verbose: bool
) -> DavidsonResult:
    n_samples, norm = cost_matrix.shape[0], _compute_norm_bound(cost_matrix)
    if _is_small(n_samples, n_components) or (
        n_samples <= _MAX_HIGH_FILL_SIZE and cost_matrix.nnz > n_samples**2 / 10
    ):
        require_memory(
            24 * n_samples**2,
            f"{n_components:,} components of {n_samples:,} points",
            "lower n_components",
        )
        # makes the constant vector's eigenvalue the largest
        deflated = cost_matrix.toarray() + 2 * norm / n_samples
        with _threading.configure_blas_threads(n_samples, range(_MAX_HIGH_FILL_SIZE + 1)):
            values, vectors = scipy.linalg.eigh(deflated, subset_by_index=(0, n_components))
        return DavidsonResult(values, vectors.T[:n_components], 0.0)
    with _threading.limit_blas_threads():
        shift = sparse.eye_array(n_samples, format="csr") * (_SHIFT * norm)
        apply_inverse = _factorize_matrix(cost_matrix + shift, True, verbose).solve
        constant = np.full((1, n_samples), n_samples**-0.5)
        eigenpairs = find_smallest_eigenpairs(
            cost_matrix.dot, apply_inverse, constant, n_components, norm, _MAX_SYMMETRIC_PASSES
        )
    if not eigenpairs.residual_ratio <= 1:
        warnings.warn(
            f"The embedding did not converge: a residual is {eigenpairs.residual_ratio:.1e} "
            "times the tolerance. Raise n_neighbors.",
            stacklevel=2,
        )
    return eigenpairs


def _factorize_matrix(matrix: sparse.csr_array, symmetric: bool, verbose: bool) -> SparseFactor:
    plan = plan_elimination(matrix)
    require_memory(
        estimate_factor_bytes(plan, symmetric),
        f"the sparse factor for {matrix.shape[0]:,} points",
        "use fewer neighbors or the standard method, or fit a sample and transform the rest",
    )
    with track_progress("LLE", int(plan.costs.astype(int).sum()), None, verbose) as report_progress:
        return SparseFactor(matrix, plan, symmetric, report_progress)


def _is_small(n_samples: int, n_components: int) -> bool:
    return n_samples <= max(
        _MAX_DENSE_SIZE, 2 * davidson.MAX_BLOCKS * (n_components + davidson.EXTRA_VECTORS)
    )


def _compute_norm_bound(matrix: sparse.csr_array) -> float:
    """Return the infinity norm, but at least 1: the magnitude of terms that may have canceled."""
    return max(float(abs(matrix).sum(axis=1).max()), 1.0)


def _orient_columns(vectors: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(vectors.T * compute_signs(vectors.T))
