"""An orthonormal basis for the rows of a wide matrix, accurate for any column scales."""

import numpy as np
from scipy import linalg

from fastml._linalg.dependence import MAX_LOG_GROWTH
from fastml._linalg.spectrum import EPS
from fastml._linalg.subspace import compute_euclidean_norms


def compute_row_space(
    coordinates: np.ndarray,
    singular_values: np.ndarray,
    column_norms: np.ndarray,
    noise: float = EPS,
) -> np.ndarray:
    """Return a (d, r) orthonormal basis of the columns of `coordinates`, in the user's units.

    A plain QR would rank the rounding noise between two duplicate columns of large norm above
    the true directions of small columns. Each column is therefore expressed in r basic columns
    of large norm, which separates that noise.

    Parameters
    ----------
    coordinates : (d, r) array
        Each unit-norm column of the wide matrix, in its left singular vectors.
    singular_values : (r,) array
        The singular values of those vectors, descending.
    column_norms : (d,) array
        The column norms in the user's units.
    noise : float
        The rounding error of a column's coordinates.
    """
    log_norms = np.log2(column_norms)
    basic = _select_initial_basis(
        coordinates / singular_values, log_norms, noise * singular_values[0] / singular_values[-1]
    )
    for _ in range(coordinates.size):
        basic = basic[np.argsort(-log_norms[basic], kind="stable")]
        coefficients = _express_in_basis(coordinates, basic, noise)
        coefficients *= np.exp2(np.minimum(log_norms[:, None] - log_norms[basic], 200))
        column, basis_index = np.unravel_index(np.abs(coefficients).argmax(), coefficients.shape)
        if abs(coefficients[column, basis_index]) <= 2**MAX_LOG_GROWTH:
            break
        basic[basis_index] = column
    # The coefficients are bounded and include the identity, so they are well conditioned.
    return coefficients @ linalg.lapack.dtrtri(linalg.cholesky(coefficients.T @ coefficients))[0]


def compute_graded_svd(
    coordinates: np.ndarray, singular_values: np.ndarray, column_norms: np.ndarray, noise: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the singular values and (d, r) axes in the user's units, to high relative accuracy.

    The arguments are those of `compute_row_space`.
    """
    gram_factor, basis = coordinates.T * column_norms, None
    if len(singular_values) < len(column_norms):
        basis = compute_row_space(coordinates, singular_values, column_norms, noise)
        gram_factor = gram_factor @ basis
    # Jacobi keeps the tiny entries of the axes, which whitening needs, only if the units scale
    # the columns.
    values, _, axes, work, _, _ = linalg.lapack.dgejsv(gram_factor, joba=0, jobr=0, jobp=0)
    return values * (work[0] / work[1]), axes if basis is None else basis @ axes


def _select_initial_basis(
    orthonormal: np.ndarray, log_norms: np.ndarray, relative_noise: float
) -> np.ndarray:
    """Select independent columns, preferring large norms as far as `relative_noise` allows."""
    max_log_weight = np.clip(np.log2(1e-4 / relative_noise), 0, 30)
    weights = np.exp2(
        (log_norms - log_norms.max()) * min(1.0, max_log_weight / max(np.ptp(log_norms), 1.0))
    )
    order = np.arange(len(log_norms))
    for row, swap in enumerate(linalg.lapack.dgetrf(orthonormal * weights[:, None])[1]):
        order[row], order[swap] = order[swap], order[row]
    return order[: orthonormal.shape[1]]


def _express_in_basis(coordinates: np.ndarray, basic: np.ndarray, noise: float) -> np.ndarray:
    """Write every column as a combination of the `basic` ones."""
    inverse = np.linalg.inv(coordinates[basic])
    coefficients = coordinates @ inverse
    norms = 1 + compute_euclidean_norms(coefficients)
    coefficients[
        np.abs(coefficients) < np.outer(norms, 4 * noise * np.linalg.norm(inverse, axis=0))
    ] = 0.0
    coefficients[basic] = np.eye(len(basic))
    return coefficients
