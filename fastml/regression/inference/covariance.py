"""The covariance of the coefficients and predictions of a least-squares fit."""

from functools import cached_property

import numpy as np
from scipy import linalg, special

from fastml._errors import check_column_count
from fastml._kernels import packing
from fastml._kernels.linear.leverage import compute_squared_norms
from fastml._linalg.spectrum import EPS
from fastml._matrix import FLOAT64, DesignMatrix
from fastml._matrix.weight_statistics import fill_weight_statistics
from fastml.regression.inference.factors import NullSpace
from fastml.solvers.statistics import InferenceStatistics, compute_null_basis

_TINY = np.finfo(float).tiny
_MAX_AMPLIFICATION = 1e5  # of the rounding errors in a Gram matrix, by whitening it


class CoefficientCovariance:
    """The coefficient covariance, in coordinates where the weighted columns are orthonormal.

    In those coordinates it is ``sigma**2`` times the identity, so every standard error is a
    vector norm, and X'X is never inverted.

    Attributes
    ----------
    whitener : (d, rank) array
        Maps centered rows to those coordinates. The intercept has one more, ``1 / sqrt(weight)``.
    null : (d, d - rank) array
        A basis of the null space of the centered X.
    sigma : (t,) array
        The standard deviation of the noise, in a row of weight 1.
    has_precision_weights : bool
        If false, weights count as repeated rows.
    row_count : float
        The number of rows of positive weight, or the sum of frequency weights.
    log_precision_sum : float
        The sum of the logarithms of those rows' precisions.
    """

    def __init__(
        self,
        statistics: InferenceStatistics,
        weight_type: str | None = None,
        absorbed_count: int = 0,
    ) -> None:
        """`absorbed_count` parameters were eliminated before the fit, and reduce `df_resid`."""
        self.statistics, self.origin = statistics, statistics["origin"]
        varying, column_norms, gram_factor = (
            statistics["varying"],
            statistics["lengths"],
            statistics["root"],
        )
        self.rank, self.n_parameters = len(gram_factor), len(gram_factor) + statistics["centred"]
        weight_statistics = fill_weight_statistics(
            statistics["weight_statistics"], statistics["weight"]
        )
        self.has_precision_weights = (weight_type or weight_statistics["kind"]) != "frequency"
        self.row_count, self.log_precision_sum = statistics["weight"], 0.0
        if self.has_precision_weights:
            self.row_count, self.log_precision_sum = (
                weight_statistics["count"],
                weight_statistics["log_sum"],
            )
        self.df_resid = check_residual_df(
            self.row_count, self.n_parameters + absorbed_count, self.has_precision_weights
        )
        self.sigma = statistics["residual_norm"] / np.sqrt(self.df_resid)

        scaled_whitener = statistics["whitener"]
        if scaled_whitener is None:
            scaled_whitener = linalg.lapack.dtrtri(gram_factor / column_norms)[0]
        self.whitener = np.divide(scaled_whitener, column_norms[:, None], order="C")
        if len(column_norms) < len(varying):
            self.whitener, rows = np.zeros((len(varying), self.rank)), self.whitener
            self.whitener[varying] = rows
        self.null = compute_null_basis(statistics)
        self._null_tolerance = min(max(100 * statistics["contraction"], 1e-12), 1e-3)

    @cached_property
    def _column_std(self) -> np.ndarray:
        statistics, std = self.statistics, np.zeros(len(self.whitener))
        std[statistics["varying"]] = statistics["lengths"] / np.sqrt(statistics["weight"])
        return std

    @cached_property
    def whitening_map(self) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and offset that map ``x - origin`` to all whitened coordinates."""
        matrix = np.zeros((len(self.whitener), self.n_parameters))
        matrix[:, self.n_parameters - self.rank :] = self.whitener
        offset = -self.statistics["offset"] @ matrix
        if self.statistics["centred"]:
            offset[0] = self.statistics["weight"] ** -0.5
        return matrix, offset

    @cached_property
    def can_whiten_products(self) -> bool:
        """Whether products of the raw columns stay in range, and accurate once whitened."""
        return is_whitening_accurate(
            self.whitener[self.statistics["varying"]], self.statistics["lengths"]
        )

    @cached_property
    def residual_rounding_error(self) -> np.ndarray:
        """A bound on the rounding error in the norm of each target's residuals."""
        statistics = self.statistics
        terms = statistics["lengths"] @ np.abs(statistics["coef"][statistics["varying"]])
        return 1e-9 * terms + 4 * EPS * np.sqrt(statistics["weight"]) * np.abs(statistics["level"])

    @cached_property
    def residual_scales(self) -> np.ndarray:
        """A bound on the norm of each target's residuals, whose own squares may overflow."""
        return np.maximum(self.statistics["residual_norm"] + self.residual_rounding_error, _TINY)

    def compute_loadings(self) -> np.ndarray:
        """Return L, with ``sigma**2 * L @ L.T`` the covariance of any intercept and the slopes."""
        if not self.statistics["centred"]:
            return self.whitener
        loadings = np.zeros((len(self.whitener) + 1, self.rank + 1))
        loadings[0, 0] = self.statistics["weight"] ** -0.5
        loadings[0, 1:] = -self._compute_mean() @ self.whitener
        loadings[1:, 1:] = self.whitener
        return loadings

    def compute_null_space(self) -> NullSpace:
        """Return the null space of any intercept and the slopes."""
        if not self.null.size:
            empty = np.empty((len(self.null) + self.statistics["centred"], 0))
            return NullSpace(empty, empty)
        null_basis, magnitudes = self.null, np.abs(self.null)
        if self.statistics["centred"]:
            null_basis = np.vstack([-self._compute_mean() @ null_basis, null_basis])
            magnitudes = np.vstack(
                [(np.abs(self._compute_mean()) + self._column_std) @ magnitudes, magnitudes]
            )
        return NullSpace(null_basis, self._null_tolerance * magnitudes)

    def find_constant_direction(self) -> np.ndarray | None:
        """Return the unit vector of a constant column in whitened coordinates, if a fit without
        an intercept spans one."""
        statistics = self.statistics
        if statistics["centred"] or statistics["column_sums"] is None:
            return None
        # The projection of the normalized constant has norm 1 only if the columns span it.
        projection = statistics["column_sums"] / np.sqrt(statistics["weight"]) @ self.whitener
        coef = (self.whitener @ projection)[statistics["varying"]]
        amplification, precision = (
            (np.abs(coef) @ statistics["lengths"]) ** 2,
            statistics["precision"],
        )
        tolerance = min((8 * precision + 100 * EPS) * amplification, max(100 * precision, 1e-10))
        squared_norm = projection @ projection
        return projection / np.sqrt(squared_norm) if 1 - squared_norm <= tolerance else None

    def predict(self, X: DesignMatrix) -> np.ndarray:
        """Return the (n, t) predictions."""
        statistics = self.statistics
        return X.compute_product(
            statistics["coef"], shift=statistics["origin"], offset=statistics["level"]
        )

    def compute_leverages(self, X: DesignMatrix) -> np.ndarray:
        """Return the variance of each row's prediction, divided by the noise variance.

        It is NaN for a row outside the row space of the training data.
        """
        statistics, d = self.statistics, len(self.whitener)
        axes, tolerances = np.empty((d, d)), np.empty(0)
        np.multiply(self.whitener.T, statistics["weight"] ** 0.5, out=axes[: self.rank])
        if self.null.size:
            axes[self.rank :] = self.null.T
            tolerances = self._null_tolerance * self._column_std @ np.abs(self.null)
        center = axes.dot(statistics["offset"])
        out = compute_projected_norms(X, self.origin, axes, center, tolerances)
        out += statistics["centred"]
        out /= statistics["weight"]
        return out

    def compute_intervals(self, X: DesignMatrix, confidence: float, add_noise: bool) -> np.ndarray:
        """Return (n, t, 2) bounds for each row's mean, or for a new observation if `add_noise`."""
        predicted = self.predict(X)
        variance = self.compute_leverages(X)
        variance += add_noise
        std = np.sqrt(variance, out=variance)[:, None]
        return stack_bounds(predicted, std * (self.compute_critical_value(confidence) * self.sigma))

    def compute_critical_value(self, confidence: float) -> float:
        """Return the half-width of an interval, in standard errors."""
        return -special.stdtrit(self.df_resid, (1 - confidence) / 2)

    def _compute_mean(self) -> np.ndarray:
        return self.statistics["origin"] + self.statistics["offset"]


def check_residual_df(row_count: float, parameter_count: int, has_precision_weights: bool) -> float:
    """Return the residual degrees of freedom, or raise ValueError if there are none."""
    if row_count - parameter_count <= 1e-12 * parameter_count:
        raise ValueError(
            f"No degrees of freedom are left to estimate the noise: {parameter_count} "
            f"parameters were fitted to {row_count:g} rows."
            + " With weight_type='frequency', that is the sum of sample_weight."
            * (not has_precision_weights)
        )
    return row_count - parameter_count


def is_whitening_accurate(whitener: np.ndarray, column_norms: np.ndarray) -> bool:
    """Return True if a Gram matrix of such columns can be whitened after it is summed."""
    if np.count_nonzero((column_norms > 1e-100) & (column_norms < 1e100)) < len(column_norms):
        return False
    scaled_whitener = whitener * column_norms[:, None]
    return bool(np.vdot(scaled_whitener, scaled_whitener) <= _MAX_AMPLIFICATION)


def compute_projected_norms(
    X: DesignMatrix,
    origin: np.ndarray,
    axes: np.ndarray,
    center: np.ndarray,
    tolerances: np.ndarray,
) -> np.ndarray:
    """Run the kernel `compute_squared_norms` on all rows of X."""
    out, d = np.empty(X.row_count), X.column_count
    check_column_count(d, len(origin))
    model = packing.stack_origins(origin[None], FLOAT64, by_class=False), axes, center, tolerances
    block_row_count = packing.get_streaming_row_count(2 * d, X.is_row_major, FLOAT64)

    def compute_block(descriptors: np.ndarray, start: int, stop: int) -> None:
        workspace = packing.allocate_panel(d + len(axes) + 1, block_row_count, FLOAT64)
        compute_squared_norms(descriptors, start, stop, *model, workspace, block_row_count, out)

    X.map_blocks(compute_block, d * (1 + 0.05 * d))
    return out


def stack_bounds(center: np.ndarray, margin: np.ndarray) -> np.ndarray:
    """Return ``center - margin`` and ``center + margin`` along a last axis."""
    out = np.empty((*center.shape, 2))
    np.subtract(center, margin, out=out[..., 0])
    np.add(center, margin, out=out[..., 1])
    return out
