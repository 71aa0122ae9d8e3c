"""Linear relations among columns, and minimum-norm solutions whatever the columns' units."""

import numpy as np
from scipy.linalg import blas, lapack

from fastml._linalg.subspace import compute_euclidean_norms

# Bound on a relation's entries in the user's units; it keeps the projection well conditioned.
MAX_LOG_GROWTH = 4.0
# Multiple of the residual norm of the null vectors that counts as noise.
_NOISE_FACTOR = 4.0


class ColumnDependence:
    """The null space of unit-norm columns, as one relation for each dependent column.

    A computed null vector has noise in every entry. In the user's units, the noise on a tiny
    column can outweigh the true entries on huge ones. In echelon form the true entries are
    few, so the noise can be recognized and removed. `relations` holds the (k, d) null vectors,
    exactly zero in the columns that are not involved.

    Parameters
    ----------
    null : (d, k) array
        Orthonormal null vectors.
    gram_factor, whitener : (r, d) and (d, r) arrays
        R with R'R = S, and its pseudo-inverse.
    null_residual : float
        The norm of ``X @ v`` for a null vector v, ideally 0.
    log_norms : (d,) array
        log2 of the column norms in the user's units.
    """

    def __init__(
        self,
        null: np.ndarray,
        gram_factor: np.ndarray,
        whitener: np.ndarray,
        null_residual: float,
        log_norms: np.ndarray,
    ) -> None:
        self._log_norms = log_norms
        self._noise = _NOISE_FACTOR * null_residual * compute_euclidean_norms(whitener)
        self._dependent = lapack.dgeqp3(null.T)[1][: null.shape[1]].astype(np.intp) - 1
        self.relations = _solve_linear_system(null[self._dependent].T, null.T)
        self._remove_noise(self._exchange_pivots(), gram_factor, _NOISE_FACTOR * null_residual)

    def minimize_norm(self, solutions: np.ndarray) -> np.ndarray:
        """Move each column of `solutions` along the null space to its minimum norm."""
        relations = self.relations
        basic = subtract_product(solutions.copy(), relations.T, solutions[self._dependent])
        weighted = relations * np.exp2(2 * np.minimum(self._compute_log_ratios(), 100))
        return subtract_product(
            basic, relations.T, _solve_linear_system(weighted @ relations.T, weighted @ basic)
        )

    def impose_relations(self, gram_factor: np.ndarray) -> np.ndarray:
        """Return `gram_factor` with its dependent columns rebuilt from the others."""
        rebuilt = gram_factor.copy("K")
        rebuilt[:, self._dependent] = 0.0
        rebuilt[:, self._dependent] = -rebuilt @ self.relations.T
        return rebuilt

    def _compute_log_ratios(self) -> np.ndarray:
        """Return log2 of the factors that bring the relations to the user's units."""
        return self._log_norms[self._dependent, None] - self._log_norms

    def _denoise_relations(self) -> np.ndarray:
        relations = self.relations
        noise = compute_euclidean_norms(relations)[:, None] * self._noise
        denoised = np.where(np.abs(relations) > noise, relations, 0.0)
        denoised[:, self._dependent] = np.eye(len(denoised))
        return denoised

    def _exchange_pivots(self) -> np.ndarray:
        """Exchange pivots until no entry is large in the user's units. Return the relations."""
        relations = self.relations
        for _ in range(relations.size):
            denoised = self._denoise_relations()
            with np.errstate(divide="ignore"):
                growth = np.log2(np.abs(denoised)) + self._compute_log_ratios()
            row, column = divmod(int(growth.argmax()), growth.shape[1])
            if growth[row, column] <= MAX_LOG_GROWTH:
                return denoised
            pivot_row = relations[row] / relations[row, column]
            relations -= np.outer(relations[:, column], pivot_row)
            relations[row], self._dependent[row] = pivot_row, column
        return self._denoise_relations()

    def _remove_noise(
        self, denoised: np.ndarray, gram_factor: np.ndarray, null_residual: float
    ) -> None:
        tolerances = null_residual * compute_euclidean_norms(self.relations)
        # Noise along a small singular vector cancels only as a whole, so after thresholding the
        # remaining entries must be fitted again.
        for row in (compute_euclidean_norms(denoised @ gram_factor.T) > tolerances).nonzero()[0]:
            relation, dependent_column = denoised[row], self._dependent[row]
            other_columns = np.setdiff1d(np.flatnonzero(relation), dependent_column)
            relation[other_columns] -= np.linalg.lstsq(
                gram_factor[:, other_columns], gram_factor @ relation
            )[0]
            if np.linalg.norm(gram_factor @ relation) > _NOISE_FACTOR * tolerances[row]:
                denoised[row] = self.relations[row]
        denoised[:, self._dependent] = np.eye(len(denoised))
        self.relations = denoised


def subtract_product(matrix: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return ``matrix - a @ b``, in place if `matrix` is C-contiguous."""
    return blas.dgemm(-1.0, b.T, a.T, 1.0, matrix.T, overwrite_c=True).T


def _solve_linear_system(matrix: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    """Solve a system that pivoting has made nonsingular, without NumPy's costly checks."""
    return lapack.dgesv(matrix, rhs)[2]
