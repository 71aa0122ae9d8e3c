"""Factors of a scatter matrix that preserve its small singular values."""

import numpy as np

from fastml._kernels.linear.square import scale_to_correlation
from fastml._linalg import interruptible
from fastml._linalg.eigen_refinement import insert_zero_rows, select_submatrix
from fastml._linalg.spectrum import (
    ProjectedGramFunction,
    compute_descending_eigh,
    compute_graded_factor,
)

# The square root of a larger eigenvalue of a correlation matrix is accurate to a few ulps.
_MIN_ACCURATE_EIGENVALUE = 1e-2


def _compute_correlation(scatter: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    varying = np.flatnonzero(scatter.diagonal())
    column_norms = np.sqrt(scatter.diagonal()[varying])
    return (
        select_submatrix(scatter, varying) / column_norms / column_norms[:, None],
        varying,
        column_norms,
    )


def is_well_conditioned(scatter: np.ndarray, min_eigenvalue: float) -> bool:
    """Return True if the correlation matrix of the nonconstant columns has no eigenvalue
    under `min_eigenvalue`."""
    correlation = np.array(scatter, np.float64, order="C")
    scale_to_correlation(correlation, min_eigenvalue, np.empty(len(scatter)))
    return not (len(correlation) and interruptible.cholesky(correlation.T, clean=False)[1])


def compute_accurate_factor(
    scatter: np.ndarray, compute_projected_gram: ProjectedGramFunction
) -> np.ndarray:
    """Return R with R'R = scatter, as accurate as from a QR of the rows."""
    correlation, varying, column_norms = _compute_correlation(scatter)
    values, vectors = compute_descending_eigh(correlation)
    is_large = values >= _MIN_ACCURATE_EIGENVALUE
    small_vectors = vectors[:, ~is_large]
    small_factor = compute_graded_factor(
        compute_projected_gram(
            insert_zero_rows(small_vectors / column_norms[:, None], varying, len(scatter))
        )
    )
    gram_factor = np.concatenate(
        [(vectors[:, is_large] * np.sqrt(values[is_large])).T, small_factor @ small_vectors.T]
    )
    return insert_zero_rows((gram_factor * column_norms).T, varying, len(scatter)).T
