"""Updates of a ridge or least-squares fit that add or remove one feature, on `FoldFactors`."""

import numpy as np
from scipy.linalg import lapack

from fastml._data import require_memory
from fastml._linalg import interruptible
from fastml._linalg.spectrum import EPS

from .factors import FoldFactors


def _sum_column_squares(columns: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", columns, columns)


def _compute_updated_rss(
    residuals: np.ndarray, directions: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Return the (m, t) sums of squares of ``residuals[:, t] - directions[:, j] * steps[j, t]``."""
    pairs = zip(residuals.T, steps.T, strict=True)
    return np.array([_sum_column_squares(r[:, None] - directions * step) for r, step in pairs]).T


class ForwardModel:
    """Forward selection by Gram-Schmidt: each column is stored as its residual from a regression on
    the selected features.

    The coefficients of those regressions are stored too. They define the penalty term, and the
    minimum-norm solution for a dependent feature (Greville's recurrence).
    """

    def __init__(self, fold: FoldFactors, alpha: float) -> None:
        self._train, self._test, self._alpha = fold.train.copy(), fold.test.copy(), alpha
        self._tolerances, self._feature_count = fold.tolerances**2, len(fold.tolerances)
        self._coef = np.empty((0, self._train.shape[1]))

    def compute_candidate_rss(self, candidates: np.ndarray) -> np.ndarray:
        """Return the (m, t) validation RSS after adding each candidate."""
        steps = self._compute_coef(candidates, slice(self._feature_count, None))
        return _compute_updated_rss(
            self._test[:, self._feature_count :], self._test[:, candidates], steps
        )

    def toggle_feature(self, feature: int) -> None:
        coef = self._compute_coef(np.array([feature]), slice(None))
        for matrix in self._train, self._test, self._coef:
            matrix -= matrix[:, feature, None] * coef
        self._coef = np.concatenate([self._coef, coef])

    def _compute_coef(self, features: np.ndarray, columns: slice) -> np.ndarray:
        """Return the coefficient of each of `features` if added to the regression of `columns`."""
        residuals, coef = self._train[:, features], self._coef[:, features]
        squared_norms, alpha = _sum_column_squares(residuals), np.full(len(features), self._alpha)
        if (dependent := squared_norms <= self._tolerances[features]).any():
            residuals[:, dependent], squared_norms[dependent], alpha[dependent] = 0.0, 0.0, 1.0
            dependent_features = features[dependent]
            self._test[:, dependent_features] *= (
                _sum_column_squares(self._test[:, dependent_features])
                > self._tolerances[dependent_features]
            )
        products = residuals.T @ self._train[:, columns] + (coef * alpha).T @ self._coef[:, columns]
        return products / (squared_norms + alpha * (1 + _sum_column_squares(coef)))[:, None]


class BackwardModel:
    """Backward elimination by downdating the triangular factor of the remaining features."""

    def __init__(self, fold: FoldFactors, alpha: float) -> None:
        d, column_count = len(fold.tolerances), fold.train.shape[1]
        require_memory(
            32 * d * column_count, f"removing from {d:,} features", 'use direction="forward"'
        )
        self._factor = np.vstack([fold.train, np.sqrt(alpha) * np.eye(d, column_count)])
        self._test, self._tolerances, self._remaining = fold.test, fold.tolerances, np.arange(d)
        self._solve()

    def compute_rss(self) -> np.ndarray:
        """Return the (1, t) validation RSS of the remaining features."""
        return _sum_column_squares(self._residuals)[None]

    def compute_candidate_rss(self, candidates: np.ndarray) -> np.ndarray:
        """Return the (m, t) validation RSS after removing each candidate."""
        shifts = self._test[:, : len(self._remaining)] @ self._directions
        return _compute_updated_rss(self._residuals, shifts, -self._coef)[
            self._remaining.searchsorted(candidates)
        ]

    def toggle_feature(self, feature: int) -> None:
        is_remaining = np.ones(self._factor.shape[1], bool)
        is_remaining[self._remaining.searchsorted(feature)] = False
        self._factor, self._test = self._factor[:, is_remaining], self._test[:, is_remaining]
        self._remaining = self._remaining[self._remaining != feature]
        self._solve()

    def _solve(self) -> None:
        """Compute the coefficients, and the direction in which they move as each one goes to
        zero."""
        d = len(self._remaining)
        self._factor = np.triu(lapack.dgeqrf(self._factor)[0][:d])
        column_norms = np.sqrt(_sum_column_squares(self._factor[:, :d]))
        column_norms[column_norms == 0] = 1.0
        scaled, tolerances = (
            self._factor[:, :d] / column_norms,
            self._tolerances[self._remaining] / column_norms,
        )
        inverse, is_singular = lapack.dtrtri(scaled)
        if is_singular or not np.abs(inverse).sum(axis=1) @ np.maximum(tolerances, EPS) < 1:
            inverse, directions = _compute_pseudo_inverse(scaled, column_norms, tolerances)
        else:
            inverse /= column_norms[:, None]
            directions = inverse @ inverse.T
        self._coef, self._directions = inverse @ self._factor[:, d:], directions
        self._directions /= directions.diagonal().copy()
        self._residuals = self._test[:, d:] - self._test[:, :d] @ self._coef


def _compute_pseudo_inverse(
    scaled: np.ndarray, column_norms: np.ndarray, tolerances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pseudo-inverse in the original units, and the directions for removal.

    A feature that depends linearly on others is removed along the null space.
    """
    left, singular_values, right = interruptible.svd(scaled)
    is_null = singular_values <= np.sqrt(right**2 @ np.maximum(tolerances, 100 * EPS) ** 2)
    inverse = (right[~is_null].T / singular_values[~is_null] / column_norms[:, None]) @ left[
        :, ~is_null
    ].T
    if not is_null.any():
        return inverse, inverse @ inverse.T
    null_space_error = singular_values[is_null].max() / singular_values[~is_null].min(initial=1.0)
    replaceable = np.sqrt(_sum_column_squares(right[is_null])) > np.clip(
        10 * null_space_error, 1e-8, 1e-3
    )
    null_basis = right[is_null].T * (replaceable / column_norms)[:, None]
    null_basis = null_basis @ lapack.dtrtri(np.linalg.qr(null_basis, mode="r"))[0]
    inverse -= null_basis @ (null_basis.T @ inverse)
    return inverse, np.where(replaceable, null_basis @ null_basis.T, inverse @ inverse.T)
