"""Inference for a fit with many levels, without a matrix of levels by levels.

A level's coefficient is its mean of y, minus its means of the other columns Z times their
coefficients, minus the same for the reference. Those come from the variation within the levels,
so under constant noise they are uncorrelated with the means.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from fastml._matrix import DesignMatrix, compute_row_norms
from fastml._matrix.weight_statistics import compute_weight_statistics
from fastml._matrix.weights import fill_weights
from fastml.regression.inference.covariance import (
    CoefficientCovariance,
)
from fastml.regression.inference.report import build_summary
from fastml.regression.inference.sandwich import DATA_MISMATCH_MESSAGE, FULL_LEVERAGE
from fastml.regression.inference.summary import RegressionSummary
from fastml.regression.inference.table import compute_t_tests
from fastml.solvers import LinearProblem
from fastml.solvers.level_elimination import LevelMoments, ReducedEquations
from fastml.solvers.statistics import InferenceStatistics


class _WithinCovariance(CoefficientCovariance):
    """The covariance of Z's coefficients, after `mean_count` level means were estimated."""

    def __init__(
        self, statistics: InferenceStatistics, weight_type: str | None, mean_count: int
    ) -> None:
        super().__init__(statistics, weight_type, mean_count)
        self.n_parameters += mean_count

    def find_orthogonal_to_null(self, rows: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
        """Return a mask of the `rows`, computed from `magnitudes`, that are in the row space."""
        bounds = self._null_tolerance * (magnitudes + self._column_std) @ np.abs(self.null)
        return (np.abs(rows @ self.null) <= bounds).all(axis=1)


class ManyLevelsFit:
    """The unpenalized fit of `problem`, with the largest categorical column eliminated.

    Attributes
    ----------
    solution : LinearSolution
    covariance : CoefficientCovariance
        That of the coefficients of Z. Its degrees of freedom account for the levels.
    has_constant : bool
        Whether the intercept or the levels span a constant column.
    """

    def __init__(self, problem: LinearProblem, weight_type: str | None) -> None:
        self._problem, self._levels = problem, (levels := LevelMoments(problem))
        self._reduced = ReducedEquations(levels, 0.0, slice(0, problem.y.column_count))
        self.solution, statistics = self._reduced.solve()
        assert statistics is not None
        self._p, counts = len(levels.remaining_columns), levels.counts
        self.has_constant = problem.fit_intercept or not counts[-1]
        self._has_own_mean = counts > 0
        self._has_own_mean[-1] &= problem.fit_intercept
        self._inverse_counts = self._has_own_mean / np.where(counts > 0, counts, 1)
        statistics["weight_statistics"] = compute_weight_statistics(problem.weights)
        self.covariance = _WithinCovariance(statistics, weight_type, int(self._has_own_mean.sum()))

    def require_same_coef(self, coef: np.ndarray) -> None:
        """Raise ValueError unless the (d, t) `coef` gives the predictions of this fit."""
        X, _, weights = self._problem[:3]
        if coef.shape != self.solution.coef.shape:
            raise ValueError(DATA_MISMATCH_MESSAGE)
        errors = X.compute_product(coef - self.solution.coef, self.solution.origin).T
        errors *= 1.0 if weights is None else np.sqrt(weights)
        residual_norm = self.covariance.statistics["residual_norm"]
        tolerances = 1e-3 * residual_norm + 1e-6 * self.compute_explained_norms()
        if not (compute_row_norms(errors) <= tolerances).all():
            raise ValueError(DATA_MISMATCH_MESSAGE)

    @np.errstate(all="ignore")  # a perfect fit has infinite statistics
    def build_summary(
        self, names: list[str], confidence: float, cov_type: str, is_single_target: bool
    ) -> RegressionSummary:
        """Return the summary of all parameters. With robust errors, the F statistic is NaN."""
        covariance, coef, estimable = self.covariance, self.solution.coef.T, self.find_estimable()
        if self._problem.fit_intercept:
            names, coef = ["intercept", *names], np.column_stack([self.solution.intercept, coef])
        std_errors = np.where(estimable, self.compute_std_errors(cov_type), np.nan)
        df, df_model = covariance.df_resid, covariance.n_parameters - int(self.has_constant)
        index = 0 if is_single_target else slice(None)
        explained = (self.compute_explained_norms() / covariance.sigma)[index] ** 2
        f_statistic = explained / df_model * (1 if cov_type == "nonrobust" else np.nan)
        return replace(
            build_summary(covariance, names, confidence, is_single_target=is_single_target),
            **compute_t_tests(coef[index], std_errors[index], df, confidence),
            r_squared=1 / (1 + df / explained),
            adjusted_r_squared=1 - (df + df_model) / (df + explained),
            f_statistic=f_statistic,
            f_p_value=special.fdtrc(df_model, df, f_statistic),
            estimable=estimable,
            df_model=df_model,
            cov_type=cov_type,
        )

    def _arrange(self, intercept_and_levels: np.ndarray, remaining: np.ndarray) -> np.ndarray:
        """Return one value for each parameter, starting with any intercept."""
        out = np.empty(self._problem.X.column_count + 1, remaining.dtype)
        out[0], out[1:][self._levels.span] = intercept_and_levels[0], intercept_and_levels[1:]
        out[1:][self._levels.remaining_columns] = remaining
        return out[not self._problem.fit_intercept :]

    def _compute_slopes(self) -> np.ndarray:
        """Return the negated derivatives of the intercept and the levels in Z's coefficients."""
        reference = self._levels.origin + self._reduced.center
        return np.vstack([reference, self._reduced.deviations[:-1]])[:, : self._p]

    def find_estimable(self) -> np.ndarray:
        """Return a mask of the estimable parameters."""
        levels, null = self._levels, self.covariance.null
        is_estimable = np.append(True, self._has_own_mean[:-1])
        if self._problem.fit_intercept:
            is_estimable &= self._has_own_mean[-1]
        slopes = self._compute_slopes()
        magnitudes = np.abs(slopes) + np.abs(levels.means[-1, : self._p])
        is_estimable &= self.covariance.find_orthogonal_to_null(slopes, magnitudes)
        return self._arrange(is_estimable, ~null.any(axis=1))

    def compute_explained_norms(self) -> np.ndarray:
        """Return the root of each target's explained sum of squares."""
        statistics, weights = self.covariance.statistics, self._levels.counts * self._has_own_mean
        means = self._levels.means[:, self._p :]
        if self.has_constant:
            means = means - weights @ means / weights.sum()
        within = statistics["root"] @ statistics["coef"][statistics["varying"]]
        return compute_row_norms(np.vstack([means * np.sqrt(weights)[:, None], within]).T)

    def compute_std_errors(self, cov_type: str) -> np.ndarray:
        """Return the (t, parameters) standard errors, which mean nothing unless estimable."""
        covariance, inverse_counts = self.covariance, self._inverse_counts
        loadings = self._compute_slopes() @ covariance.whitener
        if cov_type == "nonrobust":
            variances = np.append(0, inverse_counts[:-1]) + inverse_counts[-1]
            variances += np.square(loadings).sum(axis=1)
            norms = self._arrange(np.sqrt(variances), compute_row_norms(covariance.whitener))
            return covariance.sigma[:, None] * norms
        X, y, weights = self._problem[:3]
        origins = self._levels.origin + self._levels.means * self._has_own_mean[:, None]
        # The last column is zero, so that the product has one even if Z has none.
        basis = np.pad(covariance.whitener, [(0, y.column_count), (0, 1)])
        whitened = self._levels.Zy.make_lazy_product(basis, origins, self._levels.slots)
        coef, _, _, origin, prediction_at_origin = self.solution
        residuals = y.copy_transposed() - X.compute_product(coef, origin, prediction_at_origin).T
        row_factors = self._compute_row_factors(whitened, cov_type, weights)
        return np.array(
            [
                self._compute_robust_errors(whitened, loadings, np.square(errors) * row_factors)
                for errors in residuals
            ]
        )

    def _compute_row_factors(
        self, whitened: DesignMatrix, cov_type: str, weights: np.ndarray | None
    ) -> np.ndarray:
        """Return the factors that turn squared residuals into variances of the rows' scores."""
        covariance = self.covariance
        weights = fill_weights(weights, whitened.row_count)
        # A precision scales its row of X as well as its residual; a frequency repeats both.
        precisions = weights if covariance.has_precision_weights else np.sign(weights)
        if cov_type in ("HC0", "HC1"):
            correction = covariance.row_count / covariance.df_resid if cov_type == "HC1" else 1
            return weights * precisions * correction
        leverages = self._inverse_counts[self._levels.slots]
        for block in whitened.list_row_blocks():
            leverages[block] += np.square(whitened.copy_rows(block)).sum(axis=1)
        leverages *= precisions
        if len(singular_rows := np.flatnonzero(~(leverages < FULL_LEVERAGE))):
            raise ValueError(
                f"{cov_type} is not defined: row {singular_rows[0]} has leverage 1, as the "
                "only row of a level does. Use HC1, or drop such rows."
            )
        return weights * precisions / (1 - leverages) ** (2 if cov_type == "HC3" else 1)

    def _compute_robust_errors(
        self, whitened: DesignMatrix, loadings: np.ndarray, row_variances: np.ndarray
    ) -> np.ndarray:
        inverse_counts, whitener = self._inverse_counts, self.covariance.whitener
        moments = whitened.compute_moments(
            row_variances, self._levels.slots, len(inverse_counts), allow_underflow=True
        )
        means = moments.means[:, :-1]
        sums = means * moments.counts[:, None]
        products = moments.within[:-1, :-1] + sums.T @ means
        # The variance of each slot's mean, and its covariance with the whitened coefficients.
        mean_variances, cross = moments.counts * inverse_counts**2, sums * inverse_counts[:, None]
        variances = np.append(0, mean_variances[:-1]) + mean_variances[-1]
        cross = np.vstack([cross[-1], cross[:-1] - cross[-1]])
        variances += np.vecdot(loadings, loadings @ products - 2 * cross)
        return np.sqrt(self._arrange(variances, np.vecdot(whitener, whitener @ products)).clip(0))
