"""The spectrum of a scatter matrix with accurate small eigenvalues, and the rank rule."""

from collections.abc import Callable

import numpy as np
from scipy import linalg

from fastml._kernels.linear import square
from fastml._linalg import interruptible
from fastml._linalg.rounding import EPS as EPS
from fastml._linalg.rounding import estimate_rounding

# An eigenvalue under this fraction of the largest has lost four digits to the squaring.
SMALL_EIGENVALUE_RATIO = 1e-4
# A singular value under this fraction of the largest is indistinguishable from zero in two passes.
NULL_SINGULAR_RATIO = 1e-13

ProjectedGramFunction = Callable[[np.ndarray], np.ndarray]


def compute_descending_eigh(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a symmetric matrix's eigenvalues, largest first, and its vectors as columns."""
    values, vectors = interruptible.eigh(matrix)
    return values[::-1].copy(), vectors[:, ::-1].copy()


def compute_refined_spectrum(
    scatter: np.ndarray, compute_projected_gram: ProjectedGramFunction
) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues (descending, not negative) and vectors (columns) of a scatter.

    Forming a scatter loses the eigenvalues under eps times the largest, but not their subspace.
    The scatter of X projected on that subspace is therefore computed in a second pass. The
    singular values are then accurate to about 100 eps of the largest.

    Parameters
    ----------
    scatter : (d, d) array
    compute_projected_gram : callable
        Maps a (d, k) basis to ``basis.T @ scatter @ basis``, computed from X.
        It is called at most once, for the eigenvalues under `SMALL_EIGENVALUE_RATIO` times the
        largest.
    """
    return recompute_small_eigenpairs(*compute_descending_eigh(scatter), compute_projected_gram)


def recompute_small_eigenpairs(
    values: np.ndarray,
    vectors: np.ndarray,
    compute_projected_gram: ProjectedGramFunction,
    *,
    small: float = SMALL_EIGENVALUE_RATIO,
) -> tuple[np.ndarray, np.ndarray]:
    """Apply the second pass of `compute_refined_spectrum` to descending eigenpairs, in place."""
    large_count = np.count_nonzero(values >= small * values.max(initial=0.0))
    if large_count == len(values):
        return values, vectors
    basis = np.ascontiguousarray(vectors[:, large_count:])
    _, singular_values, rotation = interruptible.svd(
        compute_graded_factor(compute_projected_gram(basis))
    )
    values[large_count:] = np.minimum(singular_values**2, values[large_count - 1])
    vectors[:, large_count:] = basis @ rotation.T
    return values, vectors


def compute_graded_factor(block: np.ndarray, min_pivot: float = -1.0) -> np.ndarray:
    """Return F with F'F = block, each column accurate relative to its own norm.

    A scaled pivot under `min_pivot`, by default LAPACK's limit, counts as zero.
    """
    correlation, column_norms = np.array(block, np.float64, order="C"), np.empty(len(block))
    square.scale_to_correlation(correlation, 0.0, column_norms)
    upper, pivots, rank, _ = linalg.lapack.dpstrf(correlation, tol=min_pivot)
    gram_factor = np.zeros(block.shape)
    square.unpivot_factor(upper.T, pivots, rank, column_norms, gram_factor)
    return gram_factor


def find_null_directions(
    values: np.ndarray, vectors: np.ndarray, rounding: np.ndarray, precision: float = EPS
) -> np.ndarray:
    """Return a mask of the eigenvectors along which X does not vary. This defines the rank.

    A small direction is null if float64 cannot resolve it, or if the rounding of the stored
    values explains it, as with both Celsius and Kelvin. Neither bound grows with n.

    Parameters
    ----------
    values, vectors : arrays
        `compute_refined_spectrum` of a scatter scaled to unit diagonal.
    rounding : (d,) array
        `compute_relative_rounding` of the columns.
    precision : float
        Relative error of the scatter's entries.
    """
    largest = values.max(initial=0.0)
    if largest == 0:
        return np.ones(len(values), dtype=bool)
    is_small = values < SMALL_EIGENVALUE_RATIO * largest
    # The scatter's own error rotates a null vector towards the smallest unrefined eigenvector.
    leakage = 4 * precision * largest / np.sqrt(values[~is_small].min())
    unresolved = max(NULL_SINGULAR_RATIO * np.sqrt(largest), leakage)
    rounding_bounds = estimate_rounding(
        vectors[:, is_small], rounding, np.sqrt(largest), values[is_small]
    )
    null = np.zeros(len(values), dtype=bool)
    null[is_small] = np.sqrt(values[is_small]) <= np.maximum(unresolved, rounding_bounds)
    return null
