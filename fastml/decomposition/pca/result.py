"""A fitted PCA: its transforms, and the Gaussian model that it defines."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fastml._data import MatrixLike
from fastml._linalg.rounding import EPS
from fastml._linalg.spectrum import NULL_SINGULAR_RATIO
from fastml._matrix import DesignMatrix
from fastml._matrix.arrays import convert_dtype, copy_array_like, get_namespace
from fastml._serialization import Versioned
from fastml.decomposition.coordinates import (
    build_low_rank_matrix,
    compute_coordinates,
    validate_column_count,
)
from fastml.decomposition.density import GaussianDensity

_BLOCK_VALUES = 2**18
# Up to this ratio of singular values, float32 products give 5 digits in the smallest axis.
_MAX_FLOAT32_RATIO = 100
# Bounds on a value's rounding error, in machine epsilons of its column's std and mean. The first
# covers outliers and a subtracted common mode.
_STD_ROUNDING, _MEAN_ROUNDING = 512, 4


@dataclass(frozen=True)
class PCAResult(Versioned):
    """Principal components, and the Gaussian model that they define. Arrays are float64.

    Attributes
    ----------
    components : ndarray of shape (k, d)
        Orthonormal axes, by decreasing variance. The largest entry of each is positive.
    singular_values : ndarray of shape (k,)
        Those of the centered data; exactly 0 for an axis along which it does not vary.
    explained_variance_ratio : ndarray of shape (k,)
        Fraction of the total variance along each axis.
    noise_variance : float
        Mean variance of the ``min(n, d) - k`` discarded components.
    mean, mean_remainder : ndarray of shape (d,)
        The column means, and their rounding errors.
    weight : float
        Number of rows, or their total weight.
    divisor : float
        Divisor of the variances: n - 1, or with weights, as in `covariance`.
    """

    components: np.ndarray
    singular_values: np.ndarray
    explained_variance_ratio: np.ndarray
    noise_variance: float
    mean: np.ndarray
    mean_remainder: np.ndarray
    weight: float
    divisor: float

    @property
    def explained_variance(self) -> np.ndarray:
        """Variance along each axis, with `divisor`."""
        with np.errstate(over="ignore"):
            return self._compute_std() ** 2

    def transform(self, X: MatrixLike, *, whiten: bool = False) -> np.ndarray:
        """Return the coordinates of X on the axes.

        A null axis gives 0 if it is whitened, or if the coordinate is only rounding error.
        """
        X = validate_column_count(X, len(self.mean))
        axes = self._compute_axes(whiten)
        if self.singular_values[:1].sum() < _MAX_FLOAT32_RATIO * self.singular_values[-1:].sum():
            axes = _match_precision(X, axes)
        coordinates = compute_coordinates(X, axes, self.mean, self.mean_remainder)
        is_consistent = len(self.singular_values) == len(self.components)  # users may edit either
        if not (whiten or self.singular_values.all()) and is_consistent:
            self._zero_rounding_errors(coordinates, X.eps)
        return coordinates

    def inverse_transform(self, X: MatrixLike, *, whiten: bool = False) -> np.ndarray:
        """Return the points that have the coordinates X."""
        X = validate_column_count(X, len(self.components))
        axes = self.components * self._compute_std()[:, None] if whiten else self.components
        return X.compute_product(_match_precision(X, axes), offset=self.mean, dtype=X.dtype)

    def covariance(self) -> np.ndarray:
        """Return the model's covariance: the components' variances, and noise elsewhere."""
        variances = np.maximum(self.explained_variance, self.noise_variance)
        return self._build_matrix(variances, self.noise_variance)

    def precision(self) -> np.ndarray:
        """Return the inverse of `covariance`, with a tiny variance in any null direction."""
        variances, noise = self._compute_density_variances()
        return self._build_matrix(1 / variances, 1 / noise if noise else 0.0)

    def log_likelihood(self, X: MatrixLike) -> np.ndarray:
        """Return the log-density of each row under probabilistic PCA."""
        k, d = self.components.shape
        X = validate_column_count(X, d)
        variances, noise = self._compute_density_variances()
        log_determinant = np.log(variances).sum() + ((d - k) * np.log(noise) if k < d else 0.0)
        std, weights = np.sqrt(variances), np.full(d, 1 / noise if k < d else 0.0)
        axes, loadings = self.components / std[:, None], self.components.T * std
        density = GaussianDensity(
            self.mean, self.mean_remainder, axes, loadings, weights, log_determinant
        )
        return convert_dtype(density.compute_log_density(X), X.dtype)

    def _compute_axes(self, whiten: bool) -> np.ndarray:
        """Return the (d, k) matrix that maps centered rows to their coordinates."""
        if not whiten:
            return self.components.T
        std = self._compute_std()
        return self.components.T / np.where(std > 0, std, np.inf)

    def _zero_rounding_errors(self, coordinates: np.ndarray, eps: np.ndarray) -> None:
        """Zero the noise on the trailing null axes, which a scale-invariant model would fit."""
        rank = len(np.trim_zeros(self.singular_values, "b"))
        column_std = np.hypot.reduce(self._compute_std()[:, None] * self.components, axis=0)
        errors = eps * _STD_ROUNDING * column_std + eps * _MEAN_ROUNDING * abs(self.mean)
        tolerances = abs(self.components[rank:]) @ errors
        tolerances += NULL_SINGULAR_RATIO * self.singular_values[0]  # the error of the axes
        xp, n = get_namespace(coordinates), coordinates.shape[0]
        block_row_count = max(1, _BLOCK_VALUES // len(tolerances))
        limits = copy_array_like(tolerances, coordinates)
        for start in range(0, n, block_row_count):
            index = slice(start, min(start + block_row_count, n)), slice(rank, None)
            coordinates[index] = xp.where(
                abs(coordinates[index]) <= limits, 0.0, coordinates[index]
            )

    def _compute_std(self) -> np.ndarray:
        return self.singular_values / self.divisor**0.5

    def _compute_density_variances(self) -> tuple[np.ndarray, float]:
        """Return the variances along the axes and elsewhere, none of which is 0.

        A null direction gets the rounding error of the largest variance, as it does from an
        eigensolver, so that a row outside the span of the data has a very low density.
        """
        variances = np.maximum(self.explained_variance, self.noise_variance)
        max_variance = variances.max(initial=0.0) or 1.0
        min_variance = float(variances.min(where=variances > 0, initial=EPS * max_variance))
        has_noise = len(variances) < len(self.mean)
        return np.maximum(variances, min_variance), self.noise_variance or min_variance * has_noise

    def _build_matrix(self, axis_values: np.ndarray, complement_value: float) -> np.ndarray:
        scaled = self.components * (axis_values - complement_value)[:, None]
        return build_low_rank_matrix(scaled, self.components, complement_value)


def _match_precision(X: DesignMatrix, axes: np.ndarray) -> np.ndarray:
    """Return `axes` as float32 if `X` is float32 with enough rows, and the values fit."""
    if X.dtype == np.float32 and X.row_count >= 32 and X.is_cheap_to_densify:
        with np.errstate(over="raise", under="ignore"), suppress(FloatingPointError):
            return axes.astype(np.float32)
    return axes
