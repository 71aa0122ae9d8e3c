"""Least squares on a sparse X by conjugate gradient, with one pass over X per iteration."""

from collections.abc import Callable

import numpy as np
from scipy.linalg.blas import daxpy, dscal

from fastml._errors import warn_caller
from fastml._linalg.conjugate_gradient import solve_conjugate_gradient
from fastml._linalg.solve import LinearSolution
from fastml._matrix import CenteredMatrix, DenseMatrix, DesignMatrix, compute_row_norms
from fastml._threading import limit_blas_threads
from fastml.objectives import SQUARED_ERROR

from .centering import CenteredTargets
from .dual_preconditioner import make_dual_preconditioner
from .interface import LinearProblem, SolveFunction, Solver, SolverResult

# Typical passes per target: with a penalty; without; without, if n >= 4 d and columns are uniform.
_RIDGE_PASSES, _UNPENALIZED_PASSES, _UNIFORM_PASSES = 60, 150, 30
_MAX_DUAL_PASSES = 500
_MAX_DEPENDENT_COLUMNS = 4096  # whose minimum-norm coefficients are found by a direct solve
_NULL_ENTRY_TOLERANCE = 1e-6  # smaller entries of a computed null vector are solver error
_TOLERANCES = {4: 1e-7, 8: 1e-10}  # of the scaled gradient, by the itemsize of X


class ConjugateGradientSolver(Solver):
    """Iterates on the stored entries of X, for at most about `max_cost` nanoseconds.

    Without `max_cost`, it also converges on badly scaled columns, and `solve_directly` then
    finds the minimum-norm coefficients of the dependent ones.
    """

    name = "conjugate_gradient"

    def __init__(self, solve_directly: SolveFunction, max_cost: float | None = None) -> None:
        self._solve_directly, self._max_cost = solve_directly, max_cost

    def supports_problem(self, problem: LinearProblem) -> bool:
        return problem.is_ridge_on_rows and not problem.X.is_cheap_to_densify

    def estimate_cost(self, problem: LinearProblem) -> float:
        pass_count = np.where(problem.alpha > 0, _RIDGE_PASSES, _UNPENALIZED_PASSES).sum()
        return float(pass_count * _estimate_pass_cost(problem.X))

    def converges_early(self, problem: LinearProblem) -> bool:
        """Return True if X is so well conditioned that fewer passes than usual should suffice."""
        n, d = problem.shape
        if self._get_max_passes(problem) < _UNIFORM_PASSES or n < 4 * d or problem.alpha.any():
            return False
        l1_norms = abs(problem.X.copy_matrix()).sum(axis=0)
        return 0 < l1_norms.max(initial=0) < 3 * l1_norms[l1_norms > 0].min()

    def _get_max_passes(self, problem: LinearProblem) -> int:
        if self._max_cost is None:
            return max(10 * min(problem.shape), 10_000)
        return int(self._max_cost / _estimate_pass_cost(problem.X)) // len(problem.alpha)

    def solve_problem(
        self, problem: LinearProblem, initial_coef: np.ndarray | None = None
    ) -> SolverResult:
        X = problem.X.center_columns(problem.weights, center=problem.fit_intercept)
        y = CenteredTargets(problem)
        y_norms = compute_row_norms(y.values.T)
        y_scales = np.where(y_norms > 0, y_norms, 1.0)
        targets = (problem.y.copy_transposed(y.origin) - y.offset[:, None]) / y_scales[:, None]
        t, max_passes = len(targets), self._get_max_passes(problem)
        coef, (rss, ratios) = np.empty((problem.X.column_count, t)), np.empty((2, t))
        iteration_count = 0
        with limit_blas_threads():
            for k, alpha in enumerate(problem.alpha):
                state = _TargetState(X, problem, alpha, targets[k], max_passes)
                # Without a penalty, a warm start could add a component in the null space.
                if initial_coef is not None and alpha:
                    state.set_coef(initial_coef[: len(coef), k] / y_scales[k])
                state.minimize_objective(self._solve_directly if self._max_cost is None else None)
                coef[:, k], rss[k], ratios[k] = (
                    state.scale * state.x,
                    state.rss,
                    state.gradient_ratio,
                )
                iteration_count += state.iteration_count
            coef *= y_scales
            solution = LinearSolution.from_origin(
                coef, rss * y_scales**2, X.origin, y.origin + y.offset - X.offset @ coef
            )
        return SolverResult(
            solution,
            self.name,
            converged=bool(ratios.max() <= 1),
            iteration_count=iteration_count,
            gradient_ratio=ratios.max(),
        )


def _estimate_pass_cost(X: DesignMatrix) -> float:
    return 80_000 + X.estimate_cost("product") + 10 * X.column_count


class _TargetState:
    """The iterate for one centered target of norm 1.

    The coefficients are ``scale * x``. That gives the Hessian a unit diagonal, so the convergence
    test does not depend on the scales of the columns.
    """

    def __init__(
        self,
        X: CenteredMatrix,
        problem: LinearProblem,
        alpha: float,
        y: np.ndarray,
        max_passes: int,
    ) -> None:
        self._X, self._problem, self._alpha, self._y = X, problem, alpha, y
        norms = X.column_norms
        self._max_passes, self._diagonal = max_passes, (norms**2 + alpha) * (norms > 0)
        self._positive, self.iteration_count = problem.penalty.positive, 0
        self.scale = 1 / np.sqrt(np.where(norms > 0, self._diagonal, np.inf))
        self._evaluate_objective = self._make_objective(y)
        self._tolerance = _TOLERANCES[problem.X.dtype.itemsize]
        self._set_iterate(np.zeros(len(self.scale)))
        self._tolerance *= max(self.gradient_ratio * self._tolerance, 1.0)

    @property
    def gradient_ratio(self) -> float:
        return float(np.linalg.norm(self._negative_gradient) / self._tolerance)

    def set_coef(self, coef: np.ndarray) -> None:
        self._set_iterate(coef * np.sqrt(self._diagonal))

    def minimize_objective(self, solve_directly: SolveFunction | None) -> None:
        """Iterate until convergence. Without `solve_directly`, stop at the first failed step."""
        n, d = self._problem.shape
        if self._positive:
            self._set_iterate(self._minimize_with_bounds())
        elif self._alpha and d > n and not self.x.any() and self.gradient_ratio > 1:
            self.set_coef(self._solve_dual())
        # Unscaled steps stay in the row space, as the minimum norm requires. Scaled steps converge
        # for any column scales, and suffice if a penalty makes the solution unique.
        needs_min_norm = not (self._positive or self._alpha)
        for is_unscaled in (needs_min_norm, needs_min_norm, needs_min_norm and not solve_directly):
            if self.gradient_ratio <= 1 or not (self._take_step(is_unscaled) or solve_directly):
                return
        if needs_min_norm and solve_directly and self.gradient_ratio <= 1:
            self._minimize_norm(solve_directly)

    def _make_objective(self, y: np.ndarray) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        """Return a function that maps x to the RSS, and to half the penalized gradient."""
        Xy, offset = self._X.shifted.concatenate_columns(DenseMatrix([y[:, None]])), self._X.offset
        compute_sums = Xy.make_gradient_function(self._problem.weights, SQUARED_ERROR)

        def evaluate_objective(x: np.ndarray) -> tuple[float, np.ndarray]:
            coef = self.scale * x
            sums = compute_sums(coef, -offset @ coef)
            gradient = daxpy(offset, sums[:-2], a=-sums[-2])
            gradient = dscal(0.5, daxpy(coef, gradient, a=2 * self._alpha))
            gradient *= self.scale
            return sums[-1], gradient

        return evaluate_objective

    def _make_hessian_product(self) -> Callable[[np.ndarray], np.ndarray]:
        evaluate_objective = self._make_objective(np.zeros(len(self._y)))
        return lambda vector: evaluate_objective(vector)[1] * self._free_mask

    def _set_iterate(self, x: np.ndarray) -> None:
        self.x = np.maximum(x, 0) if self._positive else x
        self.rss, gradient = self._evaluate_objective(self.x)
        self._free_mask = (self.x > 0) | (gradient < 0) if self._positive else np.True_
        self._negative_gradient = -gradient * self._free_mask

    def _take_step(self, is_unscaled: bool) -> bool:
        """Take a Newton step. Return True if its linear system converged."""
        step = solve_conjugate_gradient(
            self._make_hessian_product(),
            self._negative_gradient,
            max_iterations=self._max_passes // 2,
            tolerance=self._tolerance / 2,
            inverse_diagonal=self._diagonal if is_unscaled else None,
        )
        self.iteration_count += step.iteration_count
        self._set_iterate(self.x + step.x)
        return step.converged

    def _minimize_norm(self, solve_directly: SolveFunction) -> None:
        """Remove the null-space component that a scaled step adds to the coefficients.

        A random null vector is nonzero in exactly the dependent columns. Those are fitted again,
        by a direct solve, to their own part of the prediction.
        """
        apply_hessian = self._make_hessian_product()
        probe = np.random.default_rng(0).normal(size=len(self.x)) * (self.scale > 0)
        projection = solve_conjugate_gradient(
            apply_hessian,
            apply_hessian(probe),
            max_iterations=self._max_passes,
            tolerance=_TOLERANCES[8],
        )
        dependent = np.flatnonzero(np.abs(probe - projection.x) > _NULL_ENTRY_TOLERANCE)
        if not (projection.converged and len(dependent)):
            return
        if len(dependent) > _MAX_DEPENDENT_COLUMNS:
            warn_caller(
                f"X has {len(dependent):,} linearly dependent columns of very different scales. "
                "The coefficients minimize the residual, but not their own norm; scale the "
                "columns or use a ridge penalty.",
                RuntimeWarning,
            )
            return
        X = self._X.shifted.select_columns(dependent)
        prediction = X.compute_product((self.scale * self.x)[dependent, None])
        subproblem = self._problem._replace(X=X, y=DenseMatrix([prediction]), alpha=np.zeros(1))
        self.x[dependent] = solve_directly(subproblem).solution.coef[:, 0] / self.scale[dependent]

    def _solve_dual(self) -> np.ndarray:
        """Solve ``(XX' + alpha) a = y``, whose vectors have length n, and return X'a."""
        X, apply_gram = self._X, self._X.make_row_gram_operator()
        dual = solve_conjugate_gradient(
            lambda vector: apply_gram(vector) + self._alpha * vector,
            self._y if X.root_weights is None else X.root_weights * self._y,
            max_iterations=min(self._max_passes // 2, _MAX_DUAL_PASSES),
            tolerance=self._tolerance / 8,
            precondition=make_dual_preconditioner(X, self._problem.fit_intercept, self._alpha),
        )
        self.iteration_count += dual.iteration_count
        return X.compute_transpose_product(dual.x[:, None])[:, 0]

    def _minimize_with_bounds(self) -> np.ndarray:
        from scipy.optimize import Bounds, minimize  # slow to import

        def evaluate_penalized(x: np.ndarray) -> tuple[float, np.ndarray]:
            rss, gradient = self._evaluate_objective(x)
            return (rss + self._alpha * np.square(self.scale * x).sum()) / 2, gradient

        options = {"ftol": 0, "gtol": self._tolerance, "maxiter": self._max_passes}
        bounds = Bounds(0, np.inf)
        result = minimize(evaluate_penalized, self.x, jac=True, bounds=bounds, options=options)
        self.iteration_count += result.nit
        return result.x
