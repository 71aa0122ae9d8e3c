"""Dense and block Krylov solvers for the largest eigenpairs of a symmetric matrix."""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastml._kernels.linear.square import find_leading_signs
from fastml._linalg import interruptible
from fastml._linalg.spectrum import EPS, compute_descending_eigh
from fastml._linalg.subspace import (
    BlockOperator,
    Subspace,
    compute_euclidean_norms,
    orthogonalize_block,
)

_TIE_RATIO = 1 - 1e-9  # magnitudes above this fraction of the maximum count as equal to it
_TOLERANCE = 1e-10  # of the residual of an eigenpair, relative to its eigenvalue
_BLOCKS_PER_RESTART = 8
_MIN_PASSES = 6
_MIN_PARTIAL_ORDER = 24
_REFINEMENT_PASSES = 3


class Eigenpairs(NamedTuple):
    """Eigenvalues in descending order, and unit eigenvectors as columns."""

    values: np.ndarray
    vectors: np.ndarray


def compute_signs(vectors: np.ndarray) -> np.ndarray:
    """Return the sign that makes each column's largest entry positive (the first, if tied)."""
    signs = np.empty(vectors.shape[1])
    find_leading_signs(np.array(vectors.T, np.float64, order="C"), _TIE_RATIO, signs)
    return signs


def is_partial_solve_cheaper(pair_count: int, order: int) -> bool:
    """Return True if computing only `pair_count` eigenpairs is cheaper than computing all."""
    return order >= _MIN_PARTIAL_ORDER and 0 < pair_count < order // 6


def compute_dense_eigenpairs(matrix: np.ndarray, pair_count: int | None = None) -> Eigenpairs:
    """Return the `pair_count` largest eigenpairs (default: all) of `matrix`, using LAPACK."""
    order = len(matrix)
    if pair_count and is_partial_solve_cheaper(pair_count, order):
        values, vectors = interruptible.eigh_range(matrix, order - pair_count, order)
        if len(values) == pair_count:  # bisection can return too few of a cluster of eigenvalues
            return Eigenpairs(values[::-1], vectors[:, ::-1])
    elif 0 < order < _MIN_PARTIAL_ORDER:  # NumPy's wrapper would cost a third of the time
        values, vectors, info = lapack.dsyevd(matrix, lower=True)
        if not info:
            return Eigenpairs(
                values[::-1][:pair_count].copy(), vectors[:, ::-1][:, :pair_count].copy()
            )
    values, vectors = compute_descending_eigh(matrix)
    return Eigenpairs(values[:pair_count], vectors[:, :pair_count])


def find_largest_eigenpairs(matrix: np.ndarray, pair_count: int) -> Eigenpairs:
    """Return the `pair_count` largest eigenpairs of `matrix`, using the cheaper solver."""
    order = len(matrix)
    pass_count = estimate_pass_budget(order, get_block_size(pair_count))
    eigenpairs = find_krylov_eigenpairs(
        lambda block: matrix @ block, order, pair_count, max_passes=pass_count
    )
    return eigenpairs or compute_dense_eigenpairs(matrix, pair_count)


def estimate_pass_budget(order: int, block_size: int) -> int:
    """Return the number of block products that cost as much as a dense eigendecomposition."""
    # In multiply-adds. Tridiagonal reduction is memory-bound. One pass comprises the product, the
    # orthogonalization and the projected eigenproblem.
    pass_cost = order * block_size * (order + 60 * block_size) + 1500 * block_size**3 + 2e6
    return int(2 * order**3 / pass_cost)


def get_block_size(pair_count: int) -> int:
    """Return the default number of vectors per block for `pair_count` eigenpairs."""
    return pair_count + max(3, pair_count // 4)


def find_krylov_eigenpairs(
    apply_operator: BlockOperator,
    order: int,
    pair_count: int,
    *,
    max_passes: int,
    block_size: int | None = None,
    capacity: int = 0,
    noise: float = 0.0,
) -> Eigenpairs | None:
    """Find the algebraically largest eigenpairs of a symmetric operator.

    Uses block Lanczos with thick restarts, expanded by the residuals. The block size exceeds
    `pair_count`, so repeated eigenvalues are found with their multiplicity. The initial block has a
    fixed seed, so the result is deterministic.

    Parameters
    ----------
    apply_operator : callable
        Takes a C-order float64 block of shape (order, m) and returns the operator times it.
    order : int
        Order of the operator.
    pair_count : int
        Number of eigenpairs to compute.
    max_passes : int
        Number of calls to `apply_operator` that cost as much as the caller's dense solver.
    block_size : int, optional
        Vectors per block, more than `pair_count`; by default `get_block_size`.
    capacity : int
        Basis dimension that triggers a restart; at least 8 blocks are used.
    noise : float
        Absolute residual tolerance, for the rounding error of the operator's entries.

    Returns
    -------
    Eigenpairs or None
        None as soon as convergence is predicted to need more than `max_passes`.
    """
    block_size = block_size or get_block_size(pair_count)
    capacity = max(_BLOCKS_PER_RESTART * block_size, capacity)
    if max_passes < _MIN_PASSES or capacity > order or pair_count == 0:
        return None
    subspace = Subspace(apply_operator, order, capacity)
    new_block = np.random.default_rng(0).standard_normal((block_size, order))
    log_residuals: list[float] = []  # per pass, log(max(residual norm / tolerance))
    while len(log_residuals) < max_passes:
        pass_count = subspace.expand_basis(new_block, _count_passes_before_check(log_residuals))
        values, coordinates = compute_dense_eigenpairs(
            subspace.projected_matrix[: subspace.dimension, : subspace.dimension]
        )
        norm = max(values[0], -values[-1]) or 1.0
        ritz_vectors, images = subspace.compute_ritz_vectors(coordinates[:, :block_size])
        residuals = (images - values[:block_size, None] * ritz_vectors) / norm
        tolerances = (_TOLERANCE * np.abs(values[:block_size]) + noise) / norm + 100 * EPS
        residual_ratios = compute_euclidean_norms(residuals) / tolerances
        if residual_ratios[:pair_count].max() <= 1:
            return Eigenpairs(values[:pair_count], ritz_vectors[:pair_count].T)
        log_residual = math.log(residual_ratios[:pair_count].max())
        decrease_per_pass = (
            (log_residuals[-1] - log_residual) / pass_count if log_residuals else 0.0
        )
        log_residuals += [
            log_residual + decrease_per_pass * remaining
            for remaining in reversed(range(pass_count))
        ]
        if _exceeds_pass_budget(log_residuals, max_passes):
            break
        new_block = residuals[residual_ratios > 1]
        if subspace.dimension + len(new_block) > capacity:
            retained_count = 3 * capacity // 8
            subspace.restart(values[:retained_count], coordinates[:, :retained_count])
    return None


def refine_eigenpairs(
    apply_operator: BlockOperator,
    order: int,
    pair_count: int,
    initial_vectors: np.ndarray | None,
    accuracy: float,
) -> tuple[Eigenpairs, np.ndarray]:
    """Improve `initial_vectors` by at most 3 passes; return the Ritz pairs and their images.

    This is the inner step of an outer iteration, so it need not converge. It stops early once the
    estimated error of the sum of the first `pair_count` eigenvalues is below `accuracy`. If
    `apply_operator` returns more than `order` rows, the images include the additional rows.
    """
    block_size = get_block_size(pair_count)
    if initial_vectors is None:
        initial_vectors = apply_operator(
            np.random.default_rng(0).standard_normal((order, block_size))
        )[:order]
    subspace = Subspace(apply_operator, order, _REFINEMENT_PASSES * block_size)
    new_block = np.linalg.qr(initial_vectors).Q.T
    for _ in range(_REFINEMENT_PASSES):
        subspace.add_block(new_block)
        values, coordinates = compute_dense_eigenpairs(
            subspace.projected_matrix[: subspace.dimension, : subspace.dimension]
        )
        ritz_vectors, images = subspace.compute_ritz_vectors(coordinates[:, :block_size])
        residuals = images[:, :order] - values[:block_size, None] * ritz_vectors
        error = compute_euclidean_norms(residuals[:pair_count]) ** 2 @ (
            1 / np.maximum(values[:pair_count], 1)
        )
        if error <= accuracy or subspace.dimension + block_size > len(subspace.basis):
            break
        if not len(
            new_block := orthogonalize_block(residuals, subspace.basis[: subspace.dimension])
        ):
            break
    return Eigenpairs(values[:block_size], ritz_vectors.T), images.T


def _count_passes_before_check(log_residuals: list[float]) -> int:
    """Return the passes until the next convergence check, which can cost more than a pass."""
    if len(log_residuals) < 2:
        return 1
    return 1 + int(log_residuals[-1] / max(2.5 * (log_residuals[-2] - log_residuals[-1]), 4))


def _exceeds_pass_budget(log_residuals: list[float], max_passes: int) -> bool:
    """Return True if convergence at the recent rate needs more than `max_passes` passes."""
    if len(log_residuals) < max(4, max_passes // 5):
        return False
    window = max(2, len(log_residuals) // 3)
    rate = (log_residuals[-1 - window] - log_residuals[-1]) / window
    return log_residuals[-1] > 1.5 * rate * max_passes  # Lanczos converges superlinearly


def complete_basis(basis: np.ndarray, vector_count: int) -> np.ndarray:
    """Extend the orthonormal rows of `basis` to `vector_count`, depending only on their span."""
    if len(basis) == vector_count:
        return basis
    new_vectors = np.random.default_rng(0).standard_normal(
        (vector_count - len(basis), basis.shape[1])
    )
    for _ in range(2):
        new_vectors -= (new_vectors @ basis.T) @ basis
        new_vectors = np.linalg.qr(new_vectors.T).Q.T
    return np.concatenate([basis, new_vectors])
