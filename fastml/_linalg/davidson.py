"""Block Davidson iteration for the smallest eigenpairs of a positive semidefinite operator."""

from typing import NamedTuple

import numpy as np

from .spectrum import EPS
from .subspace import (
    BlockOperator,
    Subspace,
    compute_euclidean_norms,
    orthogonalize_block,
    project_out,
)

EXTRA_VECTORS = 2
MAX_BLOCKS = 10  # subspace size in blocks that triggers a restart
_TOLERANCE = 1e-10


class DavidsonResult(NamedTuple):
    """Ascending eigenvalues, with a bound on the next one, and unit eigenvectors as rows.

    `residual_ratio` is the largest ratio of residual to tolerance: at most 1 on convergence.
    """

    values: np.ndarray
    vectors: np.ndarray
    residual_ratio: float


def orthonormalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Orthonormalize the rows of `vectors` in order, by QR factorization."""
    return np.linalg.qr(vectors.T).Q.T


def find_smallest_eigenpairs(
    apply_operator: BlockOperator,
    apply_inverse: BlockOperator,
    null_vectors: np.ndarray,
    pair_count: int,
    norm: float,
    max_passes: int,
) -> DavidsonResult:
    """Return the `pair_count` smallest eigenpairs orthogonal to the rows of `null_vectors`.

    `apply_operator` acts on columns and has a norm of at most `norm`; `apply_inverse` acts on rows.
    With an exact inverse this is block shift-invert Lanczos; an inexact one only needs more passes.
    """
    block_size, dimension = pair_count + EXTRA_VECTORS, null_vectors.shape[1]
    subspace = Subspace(apply_operator, dimension, MAX_BLOCKS * block_size)
    rounding_error, last_error = 8 * EPS * norm, np.inf

    def run_inverse_iteration(vectors: np.ndarray) -> np.ndarray:
        return orthonormalize_rows(
            np.r_[null_vectors, apply_inverse(project_out(vectors, null_vectors))]
        )[len(null_vectors) :]

    new_vectors = run_inverse_iteration(
        np.random.default_rng(0).standard_normal((block_size, dimension))
    )
    for _ in range(max_passes):
        subspace.expand_basis(new_vectors, 1)
        values, ritz_coefficients = np.linalg.eigh(
            subspace.projected_matrix[: subspace.dimension, : subspace.dimension]
        )
        vectors, images = subspace.compute_ritz_vectors(ritz_coefficients[:, :block_size])
        residuals = project_out(images - values[:block_size, None] * vectors, null_vectors)
        residual_ratio = (
            compute_euclidean_norms(residuals)
            / (_TOLERANCE * abs(values[:block_size]) + rounding_error)
        )[:pair_count]
        # Small eigenvalues have small residuals long before their vectors converge. The corrections
        # estimate the vector error, so they must also vanish or stagnate.
        corrections = project_out(project_out(apply_inverse(residuals), null_vectors), vectors)
        error = compute_euclidean_norms(corrections[:pair_count]).max()
        if residual_ratio.max() <= 1 and not 10 * _TOLERANCE < error < last_error / 2:
            break
        last_error = error
        if values[pair_count - 1] < rounding_error and residual_ratio.max() > 1:
            # In a large null space the eigenvalues do not measure convergence: use inverse
            # iteration.
            subspace.dimension, new_vectors = 0, run_inverse_iteration(vectors)
            continue
        if subspace.dimension + block_size > len(subspace.basis):
            subspace.restart(values[: 3 * block_size], ritz_coefficients[:, : 3 * block_size])
        new_vectors = orthogonalize_block(
            corrections, np.concatenate([null_vectors, subspace.basis[: subspace.dimension]])
        )
        if not len(new_vectors):
            break
    return DavidsonResult(values[: pair_count + 1], vectors[:pair_count], residual_ratio.max())
