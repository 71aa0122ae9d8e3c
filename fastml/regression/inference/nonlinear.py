"""Inference for nonlinear least squares, from the model's linearization at its fit."""

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy import special

from fastml._linalg.spectrum import EPS
from fastml._matrix import DenseMatrix, compute_row_norms
from fastml.optimize.residuals import Curve, StoredProblem, TracedProblem
from fastml.regression.inference.covariance import stack_bounds
from fastml.regression.inference.factors import CovarianceFactors
from fastml.regression.inference.sandwich import DATA_MISMATCH_MESSAGE, Sandwich
from fastml.regression.inference.scores import Scores
from fastml.regression.inference.summary import NonlinearSummary
from fastml.regression.inference.table import compute_t_tests
from fastml.regression.inference.whitened import WhitenedFit, invert_gram_factor


@dataclass(frozen=True)
class NonlinearStatistics:
    """A fit's parameters and bounds, R of its weighted Jacobian, and its totals over the rows."""

    params: np.ndarray
    bounds: np.ndarray
    gram_factor: np.ndarray
    rss: float
    row_count: int
    total_weight: float


class NonlinearInference:
    """The covariance of a nonlinear fit, as that of least squares on its Jacobian."""

    def __init__(self, statistics: NonlinearStatistics, weight_type: str | None) -> None:
        self.statistics, gram_factor = statistics, statistics.gram_factor
        rank = int(np.count_nonzero(gram_factor.any(axis=1)))
        self._loadings, self._null_space = invert_gram_factor(gram_factor, rank)
        has_precisions = weight_type != "frequency"
        self.fit = WhitenedFit(
            np.zeros(len(statistics.params)),
            (self._loadings, np.zeros(rank)),
            compute_row_norms(gram_factor.T),
            has_precisions,
            float(statistics.row_count if has_precisions else statistics.total_weight),
        )
        self.sigma = math.sqrt(statistics.rss / self.fit.df_resid)

    @np.errstate(all="ignore")
    def _compute_jacobian(self, curve: Curve) -> tuple[np.ndarray, np.ndarray]:
        """Return the model's (n,) values and (n, p) derivatives."""
        params = self.statistics.params
        values, matrix = curve.evaluate_model(params).astype(np.float64), None
        with suppress(Exception):  # as in the fit, a model need not be traceable
            matrix = TracedProblem(curve, params).make_matrix(params).copy_transposed()
        residuals, tolerances = values - curve.y, 1e-9 * (abs(values) + abs(curve.y))
        if matrix is None or (abs(matrix[-1] - residuals) > tolerances).any():
            # The step sizes follow the variation of y, which one row does not have.
            typical_y = values if np.ptp(values) else np.append(values, 0.0)
            problem = StoredProblem(curve, typical_y, *self.statistics.bounds)
            problem.promote_precision()
            matrix = problem.make_matrix(params).copy_transposed()
        return values, matrix[:-1].T

    def compute_scores(self, curve: Curve, weights: np.ndarray | None) -> Scores:
        """Return the scores of the unweighted `curve`, which must hold the training data."""
        values, jacobian = self._compute_jacobian(curve)
        residuals, factors = curve.y - values, np.ones(len(values)) if weights is None else weights
        residuals[factors == 0] = jacobian[factors == 0] = 0.0  # the model may be undefined there
        norm, expected = math.sqrt(np.sum(factors * residuals**2)), math.sqrt(self.statistics.rss)
        tolerance = 1e-4 * expected + 1e3 * EPS * math.sqrt(np.sum(factors * curve.y**2))
        is_same_weight = math.isclose(factors.sum(), self.statistics.total_weight)
        if not (is_same_weight and abs(norm - expected) <= tolerance):
            raise ValueError(DATA_MISMATCH_MESSAGE)
        multipliers = (factors * residuals / (self.sigma or 1.0))[None]
        return Scores(self.fit, DenseMatrix([jacobian]), multipliers, weights, weights)

    def compute_intervals(self, curve: Curve, confidence: float, add_noise: bool) -> np.ndarray:
        """Return (n, 2) bounds by the delta method; NaN where the data does not determine them."""
        values, jacobian = self._compute_jacobian(curve)
        variances = self.fit.compute_leverages(DenseMatrix([jacobian])) + add_noise
        variances[~self._null_space.transform(jacobian).find_estimable()] = np.nan
        critical_value = -special.stdtrit(self.fit.df_resid, (1 - confidence) / 2)
        return stack_bounds(values, critical_value * self.sigma * np.sqrt(variances))

    @np.errstate(all="ignore")  # a perfect fit has infinite statistics
    def build_summary(
        self, names: list[str], confidence: float, cov_type: str, sandwich: Sandwich | None
    ) -> NonlinearSummary:
        statistics, fit = self.statistics, self.fit
        matrices = None if sandwich is None else sandwich.matrix[None]
        scales = np.array([self.sigma])
        factors = CovarianceFactors(self._loadings, scales, matrices, self._null_space)
        df = sandwich.df if sandwich else fit.df_resid
        std_errors = factors.compute_std_errors()[0]
        return NonlinearSummary(
            names=names,
            **compute_t_tests(statistics.params.copy(), std_errors, df, confidence),
            residual_std=self.sigma,
            at_bound=(statistics.params == statistics.bounds).any(axis=0),
            estimable=self._null_space.find_estimable(),
            n_observations=fit.row_count,
            df_resid=fit.df_resid,
            confidence=confidence,
            cov_type=cov_type,
            n_clusters=sandwich.cluster_counts if sandwich else (),
            _factors=factors,
        )
