"""The likelihood of the observed values under a factor model, with its gradient."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastml._data import as_matrix
from fastml._linalg.rounding import EPS

from .posterior import FactorModel, FactorPosterior
from .rows import compress_patterns

_MIN_FACTOR_INFORMATION = 0.02  # limits the step of a factor with almost no variance
_MIN_CORRECTED_SIGNAL = 100


class LikelihoodPoint(NamedTuple):
    """`loss` is minus the mean log-likelihood of a row."""

    parameters: np.ndarray  # the (d, k + 1) loadings and mean, then the log noise variances
    model: FactorModel
    posterior: FactorPosterior
    loss: float
    gradient: np.ndarray

    @property
    def rounding(self) -> float:
        """Bound on the rounding error of `loss`."""
        signal = self.posterior.singular_values.sum()
        return float(4 * EPS * (abs(self.loss) + len(self.model.mean) + signal))


class ObservedLikelihood:
    """The likelihood of centered rows. If `is_isotropic`, all columns share a noise variance."""

    def __init__(
        self,
        values: np.ndarray,
        is_observed: np.ndarray,
        weights: np.ndarray | None,
        *,
        is_isotropic: bool,
    ) -> None:
        values, is_observed, self._scales = compress_patterns(values, is_observed, weights)
        self.observed_fractions = np.einsum("i,ij->j", self._scales**2, is_observed)
        with np.errstate(invalid="ignore"):
            values /= is_observed  # 0 / 0 restores NaN
        self._X = as_matrix(values)
        self.noise_count = 1 if is_isotropic else values.shape[1]

    def _split_parameters(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        matrix = vector[: -self.noise_count].reshape(len(self.observed_fractions), -1)
        return matrix, vector[-self.noise_count :]

    def _sum_by_noise(self, column_values: np.ndarray) -> np.ndarray:
        return column_values.sum(keepdims=True) if self.noise_count == 1 else column_values

    def evaluate_point(self, parameters: np.ndarray) -> LikelihoodPoint:
        """Return the loss and its gradient, from one pass over the rows."""
        matrix, log_noise = self._split_parameters(parameters)
        fractions, k = self.observed_fractions, matrix.shape[1] - 1
        model = FactorModel(
            matrix[:, :k], matrix[:, k], np.exp(log_noise).repeat(len(matrix) // self.noise_count)
        )
        posterior, noise_std = FactorPosterior(model), np.sqrt(model.noise)[:, None]
        sums = posterior.compute_expected_sums(self._X, self._scales)
        products, score_products = sums.products[: len(matrix)], sums.products[len(matrix) :]
        squares = sums.squares / model.noise
        loss = sums.half_log_determinant + 0.5 * (
            fractions.dot(np.log(2 * np.pi * model.noise)) + squares.sum() + score_products.trace()
        )
        whitened, covariance = posterior.loadings / noise_std, sums.covariances[-1]
        uncertainty = np.vecdot(sums.covariances[:-1], whitened[:, None])
        gradient = products / -noise_std
        gradient[:, :k] += uncertainty
        # Along a strong factor those terms cancel, but ``whitened.T @ gradient`` is known exactly.
        if strong_count := np.count_nonzero(posterior.singular_values > _MIN_CORRECTED_SIGNAL):
            score_products[:, :k] += covariance - np.eye(k)
            exact = score_products[:strong_count] / -posterior.singular_values[:strong_count, None]
            axes = posterior.axes[:, :strong_count]
            gradient += axes @ (exact - axes.T @ gradient)
        gradient[:, :k] = gradient[:, :k].dot(posterior.rotation.T)
        is_isotropic = self.noise_count == 1
        leverages = k - covariance.trace() if is_isotropic else np.vecdot(uncertainty, whitened)
        noise_gradient = 0.5 * (self._sum_by_noise(fractions - squares) - leverages)
        gradient = np.concatenate([(gradient / noise_std).ravel(), noise_gradient])
        return LikelihoodPoint(parameters, model, posterior, float(loss), gradient)

    def make_preconditioner(self, point: LikelihoodPoint) -> Callable[[np.ndarray], np.ndarray]:
        """Return the product with the approximate inverse Fisher information of complete rows.

        For minus the gradient, that is about an EM step in which only missing values are latent.
        """
        posterior, loadings = point.posterior, point.posterior.loadings
        signal = posterior.singular_values**2
        information = signal / (1 + signal)
        row_scales = (point.model.noise / self.observed_fractions)[:, None]
        rates, half_transposed = np.identity(len(signal) + 1), 0.5 * loadings.T
        scaled_rotation = posterior.rotation / np.maximum(information, _MIN_FACTOR_INFORMATION)
        rates[:-1, :-1] = scaled_rotation.dot(posterior.rotation.T)
        leverages = (posterior.axes**2).dot(information)
        curvature = self._sum_by_noise(0.5 * self.observed_fractions * (1 - leverages) ** 2)
        # As a noise variance tends to 0, the curvature in its logarithm tends to the gradient.
        curvature = np.maximum(curvature, np.abs(point.gradient[-self.noise_count :]) + 1e-12)

        def precondition_vector(vector: np.ndarray) -> np.ndarray:
            matrix, noise_part = self._split_parameters(vector)
            product = matrix * row_scales + loadings.dot(half_transposed.dot(matrix))
            return np.concatenate([product.dot(rates).ravel(), noise_part / curvature])

        return precondition_vector
