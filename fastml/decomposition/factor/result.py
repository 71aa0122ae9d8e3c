"""A fitted factor model: its scores, density and covariance."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastml._data import MatrixLike
from fastml._matrix import FLOAT64
from fastml._serialization import State, Versioned
from fastml._threading import limit_blas_threads
from fastml.decomposition.coordinates import (
    build_low_rank_matrix,
    compute_coordinates,
    validate_column_count,
)
from fastml.decomposition.density import GaussianDensity

_MAX_LEVERAGE = 0.999


@dataclass(frozen=True)
class FactorResult(Versioned):
    """The model x = mean + components' z + noise, with Gaussian factors z of unit variance.

    Attributes
    ----------
    components : ndarray of shape (k, d)
        The loadings, after any rotation.
    noise_variance : ndarray of shape (d,)
    mean, mean_remainder : ndarray of shape (d,)
        The column means, and their rounding errors.
    unrotated : ndarray of shape (k, d)
        The loadings of uncorrelated factors: ``rotation @ components``.
    rotation : ndarray of shape (k, k)
        Scores on the unrotated factors, times this, are scores on the rotated ones.
    history : ndarray
        The log-likelihood of the data after each iteration.
    """

    components: np.ndarray
    noise_variance: np.ndarray
    mean: np.ndarray
    mean_remainder: np.ndarray
    unrotated: np.ndarray
    rotation: np.ndarray
    history: np.ndarray

    def transform(self, X: MatrixLike) -> np.ndarray:
        """Return the posterior mean of the factors for each row, in float64."""
        X = validate_column_count(X, len(self.mean))
        return compute_coordinates(X, self._rotated_axes, self.mean, self.mean_remainder, FLOAT64)

    def log_likelihood(self, X: MatrixLike) -> np.ndarray:
        """Return the log-density of each row."""
        return self._posterior.compute_log_density(validate_column_count(X, len(self.mean)))

    def covariance(self) -> np.ndarray:
        """Return the model's covariance."""
        return build_low_rank_matrix(self.unrotated, self.unrotated, self.noise_variance)

    def precision(self) -> np.ndarray:
        """Return the inverse of `covariance`."""
        loadings, weights, axes = self.unrotated, 1 / self.noise_variance, self._posterior.axes
        # Woodbury's diagonal, weights * (1 - leverage), cancels for a column with almost no noise.
        noiseless = np.flatnonzero(np.einsum("ij,ij->j", loadings, axes) > _MAX_LEVERAGE)
        if not len(noiseless):
            return build_low_rank_matrix(loadings * -weights, axes, weights)
        # Apply it to the other columns, and add the precision of these conditional on those.
        weights[noiseless] = 0.0
        weighted, selected = loadings * weights, loadings[:, noiseless]
        factor_precision = weighted @ loadings.T + np.eye(len(loadings))
        axes = np.linalg.solve(factor_precision, weighted)
        conditional = selected.T @ np.linalg.solve(factor_precision, selected)
        conditional += np.diag(self.noise_variance[noiseless])
        residual_map = -selected.T @ axes
        residual_map[:, noiseless] = np.eye(len(noiseless))
        right = np.concatenate([axes, np.linalg.solve(conditional, residual_map)])
        return build_low_rank_matrix(np.concatenate([-weighted, residual_map]), right, weights)

    def __getstate__(self) -> State:
        cached = "_posterior", "_rotated_axes"
        return {name: value for name, value in super().__getstate__().items() if name not in cached}

    @cached_property
    def _posterior(self) -> GaussianDensity:
        """The density, whose `axes` map a centered row to its unrotated scores.

        Before rotation the scores' precision is nearly diagonal, so small noise causes no error.
        """
        weighted = self.unrotated / self.noise_variance
        with limit_blas_threads():
            precision = weighted @ self.unrotated.T + np.eye(len(weighted))
            axes = np.linalg.inv(precision) @ weighted
            log_determinant = np.linalg.slogdet(precision)[1] + np.log(self.noise_variance).sum()
        return GaussianDensity(
            self.mean,
            self.mean_remainder,
            axes,
            self.unrotated.T.copy(),
            1 / self.noise_variance,
            log_determinant,
        )

    @cached_property
    def _rotated_axes(self) -> np.ndarray:
        return (self.rotation.T @ self._posterior.axes).T
