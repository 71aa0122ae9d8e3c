"""Single-vector Lanczos, for matrices that fit in cache and so gain nothing from blocking."""

import numpy as np
from scipy.linalg import blas, lapack

from fastml._linalg.eigen import Eigenpairs
from fastml._linalg.spectrum import EPS

_TOLERANCE = 1e-10


def find_lanczos_eigenpairs(matrix: np.ndarray, pair_count: int) -> Eigenpairs | None:
    """Return the `pair_count` largest eigenpairs of a C-ordered `matrix` (lower triangle).

    A single vector can miss copies of a repeated eigenvalue, so a Cholesky factorization verifies
    the result. Return None if that fails or if LAPACK would be cheaper.
    """
    order, max_dimension = len(matrix), len(matrix) // 2
    basis, (diagonal, off_diagonal) = (
        np.empty((max_dimension + 1, order)),
        np.empty((2, max_dimension)),
    )
    initial_vector = np.random.default_rng(0).standard_normal(order)
    basis[0], next_check, norm = (
        initial_vector / blas.dnrm2(initial_vector),
        3 * pair_count + 12,
        0.0,
    )
    for dimension in range(1, max_dimension + 1):
        vector, current_basis = blas.dsymv(1.0, matrix.T, basis[dimension - 1]), basis[:dimension]
        projections = current_basis.dot(vector)
        vector -= projections.dot(current_basis)
        vector -= current_basis.dot(vector).dot(current_basis)  # reorthogonalize
        diagonal[dimension - 1], off_diagonal[dimension - 1] = alpha, beta = (
            projections[-1],
            blas.dnrm2(vector),
        )
        norm = max(norm, abs(alpha), beta)
        is_invariant = beta <= 100 * EPS * norm
        if is_invariant and dimension <= pair_count:
            return None
        if is_invariant or dimension == next_check:
            values, coordinates, info = lapack.dstev(
                diagonal[:dimension], off_diagonal[: dimension - 1]
            )
            if info:
                return None
            values, coordinates = (
                values[: -pair_count - 1 : -1],
                coordinates[:, : -pair_count - 1 : -1],
            )
            tolerances = _TOLERANCE * abs(values) + 100 * EPS * norm
            residual_ratio = (beta * abs(coordinates[-1]) / tolerances).max()
            if residual_ratio <= 1:
                pairs = Eigenpairs(values, current_basis.T @ np.ascontiguousarray(coordinates))
                return pairs if _verify_largest(matrix, pairs, 10 * tolerances[-1], norm) else None
            next_check += 2 + int(np.log(residual_ratio)) * max(dimension // 32, 1) // 2
        np.divide(vector, beta, out=basis[dimension])
    return None


def _verify_largest(matrix: np.ndarray, pairs: Eigenpairs, tolerance: float, norm: float) -> bool:
    """Return True if no eigenvalue outside `pairs` exceeds their minimum plus `tolerance`."""
    values, vectors = pairs
    deflation = vectors * np.sqrt(values - values[-1] + norm)
    shifted_matrix = blas.dsyrk(1.0, deflation.T, -1.0, matrix.T, trans=1)
    shifted_matrix.flat[:: len(matrix) + 1] += values[-1] + tolerance
    return not lapack.dpotrf(shifted_matrix, clean=False, overwrite_a=True)[1]
