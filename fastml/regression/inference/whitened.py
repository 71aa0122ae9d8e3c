"""The whitened coordinates of a fit that is not linear least squares."""

from dataclasses import dataclass

import numpy as np

from fastml._linalg import interruptible
from fastml._matrix import DesignMatrix, compute_row_norms
from fastml.regression.inference.covariance import (
    check_residual_df,
    compute_projected_norms,
    is_whitening_accurate,
)
from fastml.regression.inference.factors import NullSpace

_NULL_TOLERANCE = 1e-7  # of the entries of a null vector, for columns of norm 1


@dataclass(frozen=True)
class WhitenedFit:
    """A `Whitening` from a given map. `column_norms` are those of the weighted columns."""

    origin: np.ndarray
    whitening_map: tuple[np.ndarray, np.ndarray]
    column_norms: np.ndarray
    has_precision_weights: bool
    row_count: float

    @property
    def n_parameters(self) -> int:
        return self.whitening_map[1].shape[-1]

    @property
    def df_resid(self) -> float:
        """The residual degrees of freedom. Raises ValueError unless they are positive."""
        return check_residual_df(self.row_count, self.n_parameters, self.has_precision_weights)

    @property
    def can_whiten_products(self) -> bool:
        mask = self.column_norms > 0
        return is_whitening_accurate(self.whitening_map[0][mask], self.column_norms[mask])

    def compute_leverages(self, X: DesignMatrix) -> np.ndarray:
        matrix, offset = self.whitening_map
        return compute_projected_norms(X, self.origin, matrix.T.copy(), -offset, np.empty(0))


def invert_gram_factor(gram_factor: np.ndarray, rank: int) -> tuple[np.ndarray, NullSpace]:
    """Return L with ``L @ L.T`` a generalized inverse of ``R.T @ R``, and the null space of R."""
    norms = compute_row_norms(gram_factor.T)
    divisors = np.where(norms > 0, norms, 1.0)[:, None]
    padded = np.vstack([gram_factor, np.zeros(len(norms))])  # LAPACK rejects an empty matrix
    _, singular_values, right = interruptible.svd(padded / divisors.T, full_matrices=True)
    null_basis = right[rank:].T / divisors
    errors = np.broadcast_to(_NULL_TOLERANCE / divisors, null_basis.shape).copy()
    return right[:rank].T / singular_values[:rank] / divisors, NullSpace(null_basis, errors)
