"""Refinement of the small eigenvalues of a Gram matrix by another pass over the data."""

import math

import numpy as np

from fastml._linalg.eigen import Eigenpairs
from fastml._linalg.spectrum import (
    EPS,
    SMALL_EIGENVALUE_RATIO,
    ProjectedGramFunction,
    find_null_directions,
    recompute_small_eigenpairs,
)

# One float64 pass gives 10 significant digits in an eigenvalue of this fraction of the largest.
REFINEMENT_THRESHOLD = 1e-6
# Maximum relative error of a result computed from float32 products.
FLOAT32_TOLERANCE = 1e-5


def refine_small_eigenpairs(
    pairs: Eigenpairs, compute_projected_gram: ProjectedGramFunction, rounding: np.ndarray
) -> Eigenpairs:
    """Recompute the small eigenvalues of the full spectrum `pairs`, and drop the null ones."""
    return refine_eigenpairs_with_noise(pairs, compute_projected_gram, rounding)[0]


def refine_eigenpairs_with_noise(
    pairs: Eigenpairs, compute_projected_gram: ProjectedGramFunction, rounding: np.ndarray
) -> tuple[Eigenpairs, float]:
    """Return `refine_small_eigenpairs` and the rounding error of the singular values."""
    values, vectors = recompute_small_eigenpairs(
        pairs.values.copy(),
        pairs.vectors.copy(),
        compute_projected_gram,
        small=REFINEMENT_THRESHOLD,
    )
    # REFINEMENT_THRESHOLD is below the ratio that the rank rule assumes, so scale its tolerance.
    is_nonnull = ~find_null_directions(
        values, vectors, rounding, EPS * np.sqrt(SMALL_EIGENVALUE_RATIO / REFINEMENT_THRESHOLD)
    )
    noise = np.sqrt(values[~is_nonnull].max(initial=0.0)) + 2 * EPS * np.sqrt(
        values.max(initial=0.0)
    )
    return Eigenpairs(values[is_nonnull], vectors[:, is_nonnull]), float(noise)


def compute_refinement_threshold(max_eigenvalue: float, rounding: np.ndarray) -> float:
    """Return the eigenvalue below which `refine_small_eigenpairs` is required."""
    return max(
        REFINEMENT_THRESHOLD * max_eigenvalue,
        min(float(rounding.max(initial=0.0)) ** 2, SMALL_EIGENVALUE_RATIO * max_eigenvalue),
    )


def compute_dual_rounding(rounding: np.ndarray, row_count: int) -> np.ndarray:
    """Convert per-column `rounding` errors to per-row errors, for the Gram matrix X X'."""
    # Use the median: one low-precision column perturbs only one eigenvector.
    return np.full(row_count, compute_median(rounding) * math.sqrt(len(rounding) / row_count))


def compute_median(values: np.ndarray) -> float:
    """Return the median of `values`, or 0 if empty, without the overhead of `np.median`."""
    ordered, middle = np.sort(values), len(values) // 2
    return (ordered.item(middle) + ordered.item(~middle)) / 2 if len(values) else 0.0


def add_compensated(origin: np.ndarray, offset: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return ``origin + offset`` and the rounding error of that sum."""
    total = origin + offset
    return total, (origin - total) + offset


def select_submatrix(matrix: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the rows and columns `indices` of a square `matrix`."""
    return matrix if len(indices) == len(matrix) else matrix[np.ix_(indices, indices)]


def insert_zero_rows(vectors: np.ndarray, indices: np.ndarray, row_count: int) -> np.ndarray:
    """Return `row_count` rows: those of `vectors` at `indices`, and zeros elsewhere."""
    if len(indices) == row_count:
        return vectors
    padded = np.zeros((row_count, vectors.shape[1]))
    padded[indices] = vectors
    return padded
