"""Normal equations: a Cholesky solve with rank-revealing fallbacks and iterative refinement."""

import math
from typing import NamedTuple

import numpy as np

from fastml._kernels.linear import refinement
from fastml._linalg.equations import FactorableProblem, NormalEquations, RefinableProblem
from fastml._linalg.factor import (
    MAX_CONTRACTION,
    DenseFactor,
    Factor,
    compute_cholesky_factor,
    compute_pivoted_factor,
    compute_reorthogonalized_factor,
    compute_spectral_factor,
    scale_gram,
)
from fastml._linalg.rounding import compute_relative_rounding, find_varying_columns

_MAX_REFINEMENT_PASSES = 30
# Standard errors come from the factor, which refinement does not improve.
_COVARIANCE_TOLERANCE = 1e-9
_ALL = slice(None)


def find_varying_features(problem: FactorableProblem) -> np.ndarray:
    """Return a mask of the features that are not constant up to rounding."""
    equations = problem.equations
    std = np.sqrt(equations.xx.diagonal()) / math.sqrt(equations.weight)
    return find_varying_columns(problem.eps, equations.x_origin, std)


class FactoredSystem:
    """The matrix X'WX + diag(penalty) of a problem, scaled to unit diagonal and factored.

    It covers the nonconstant features, restricted to `free_mask` if that is given. `column_mask`
    marks them, `columns` indexes them and `column_norms` holds their divisors. The other
    coefficients are zero.
    """

    def __init__(
        self,
        problem: FactorableProblem,
        penalty: np.ndarray | float,
        free_mask: np.ndarray | None = None,
    ) -> None:
        self.penalty = np.zeros(len(problem.eps))
        self.penalty[:] = penalty
        self.is_penalized = bool(np.count_nonzero(self.penalty))
        self.factor = self._compute_factor(problem, free_mask, self.is_penalized)

    def _compute_factor(
        self, problem: FactorableProblem, free_mask: np.ndarray | None, check_constants: bool
    ) -> Factor:
        """Without `check_constants`, near-constant columns are sought only if one may exist."""
        equations = problem.equations
        diagonal = equations.xx.diagonal()
        varying = find_varying_features(problem) if check_constants else diagonal > 0
        self.column_mask = mask = varying if free_mask is None else free_mask & varying
        self.columns = columns = (
            _ALL if np.count_nonzero(mask) == len(mask) else np.flatnonzero(mask)
        )
        diagonal = diagonal + self.penalty if self.is_penalized else diagonal
        self.column_norms = norms = np.sqrt(diagonal[columns])
        if not norms.size:
            return DenseFactor(np.empty((0, 0)), np.empty((0, 0)), 0, 0.0, 0.0)
        std, precision = norms / math.sqrt(equations.weight), equations.precision
        rounding = compute_relative_rounding(problem.eps[columns], equations.x_origin[columns], std)
        max_rounding = float(rounding[rounding.argmax()])
        if max_rounding > 1 and not check_constants:
            return self._compute_factor(problem, free_mask, True)
        max_contraction = MAX_CONTRACTION
        if free_mask is None and not self.is_penalized:
            max_contraction = max(_COVARIANCE_TOLERANCE, 10 * problem.tolerance)
        if cholesky := compute_cholesky_factor(
            self._scale_gram(equations), precision, max_rounding, max_contraction
        ):
            return cholesky
        if problem.promote_precision():
            return self._compute_factor(problem, free_mask, check_constants)

        def compute_projected_gram(basis: np.ndarray) -> np.ndarray:
            unscaled = self.unscale_coef(basis)
            if not self.is_penalized:
                return problem.compute_projected_gram(unscaled)
            penalized = unscaled * np.sqrt(self.penalty)[:, None]
            return problem.compute_projected_gram(unscaled) + penalized.T @ penalized

        log_norms = np.log2(norms)
        if problem.column_scales is not None:
            log_norms += np.log2(problem.column_scales[columns])
        gram = self._scale_gram(equations)
        arguments = gram, compute_projected_gram, precision, rounding, log_norms
        factor: Factor | None = compute_pivoted_factor(*arguments)
        # Projecting all d columns takes longer than finding the small eigenvalues if n is large.
        d, n = len(gram), problem.row_count
        if factor is None and (d <= n or self.is_penalized) and n <= 10 * d + 4e6 / d**2:
            factor = compute_reorthogonalized_factor(
                gram, compute_projected_gram, precision, max_rounding
            )
        return factor or compute_spectral_factor(*arguments)

    def _scale_gram(self, equations: NormalEquations) -> np.ndarray:
        if self.columns is _ALL:
            return scale_gram(equations.xx, self.column_norms)
        return scale_gram(equations.xx[self.columns][:, self.columns], self.column_norms)

    def whiten(self, gradient: np.ndarray) -> np.ndarray:
        """Map (d, t) right-hand sides to coordinates in which the matrix is the identity."""
        return self.factor.whiten(gradient[self.columns] / self.column_norms[:, None])

    def unscale_coef(self, scaled_coef: np.ndarray) -> np.ndarray:
        """Map coefficients of the scaled columns to coefficients of all the features."""
        if self.columns is _ALL:
            return scaled_coef / self.column_norms[:, None]
        coef = np.zeros((len(self.penalty), scaled_coef.shape[1]))
        coef[self.columns] = scaled_coef / self.column_norms[:, None]
        return coef


class LinearSolution(NamedTuple):
    """Coefficients (d, t), intercepts (t,) and residual sums of squares (t,).

    `prediction_at_origin` (t,) is the prediction at `origin` (d,), a point near the rows of X. It
    retains the digits that the intercept loses if X is far from zero.
    """

    coef: np.ndarray
    intercept: np.ndarray
    rss: np.ndarray
    origin: np.ndarray
    prediction_at_origin: np.ndarray

    @staticmethod
    def from_origin(
        coef: np.ndarray, rss: np.ndarray, origin: np.ndarray, prediction_at_origin: np.ndarray
    ) -> "LinearSolution":
        """Return the solution whose intercept follows from its prediction at `origin`."""
        intercept = prediction_at_origin - origin @ coef
        return LinearSolution(coef, intercept, rss, origin, prediction_at_origin)


def concatenate_solutions(solutions: list[LinearSolution]) -> LinearSolution:
    """Concatenate the solutions of successive targets, at the origin of the first."""
    if len(solutions) == 1:
        return solutions[0]
    origin = solutions[0].origin
    fields = [
        (s.coef, s.intercept, s.rss, s.prediction_at_origin + (origin - s.origin) @ s.coef)
        for s in solutions
    ]
    coef, intercept, rss, prediction_at_origin = map(np.hstack, zip(*fields, strict=True))
    return LinearSolution(coef, intercept, rss, origin, prediction_at_origin)


def solve_factored_system(
    problem: RefinableProblem, system: FactoredSystem, targets: slice = _ALL
) -> LinearSolution:
    """Solve for `targets`, with a relative error of at most `problem.tolerance`."""
    equations, factor = problem.equations.select_targets(targets), system.factor
    features = np.zeros((refinement.NORM + 1, len(system.penalty)))
    features[: refinement.NORM] = equations.x_origin, equations.x_offset, system.penalty
    features[refinement.NORM, system.columns] = system.column_norms
    # The first step starts from zero coefficients, whose residuals are the centered targets.
    gradient, rss = equations.xy, equations.yy
    residual_sum = zeros = np.zeros(len(rss))
    state = np.array([equations.y_origin, rss, equations.y_offset, zeros, zeros, zeros])
    coef, centered_intercept = np.zeros(gradient.shape[::-1]), state[refinement.CENTERED_INTERCEPT]
    sums = np.empty((3, len(rss)))
    limits = (
        float(problem.tolerance),
        float(equations.precision),
        float(max(equations.precision * factor.amplification, factor.contraction)),
        float(factor.contraction * math.sqrt(factor.amplification)),
    )
    for pass_count in range(_MAX_REFINEMENT_PASSES + 1):
        if pass_count:  # iterative refinement, with residuals from X in extended precision
            gradient, residual_sum, rss = problem.compute_residual_sums(
                coef.T, centered_intercept, targets
            )
            if problem.fit_intercept:
                gradient = gradient - equations.x_offset[:, None] * residual_sum
            else:
                residual_sum = zeros
            if system.is_penalized:
                gradient = gradient - (coef * system.penalty).T
        whitened = system.whiten(gradient)
        step = np.ascontiguousarray(factor.unwhiten(whitened).T)
        sums[0], sums[1], sums[2] = np.vecdot(whitened.T, whitened.T), residual_sum, rss
        if refinement.apply_step(
            features, state, coef, step, sums, float(equations.weight), limits, not pass_count
        ):
            break
    return LinearSolution(
        np.ascontiguousarray(coef.T),
        state[refinement.INTERCEPT],
        state[refinement.RSS],
        equations.x_origin,
        equations.y_origin + centered_intercept,
    )
