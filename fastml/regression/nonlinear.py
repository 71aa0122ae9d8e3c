"""Least squares for a model that is nonlinear in its parameters, from one start or several."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fastml._errors import MagnitudeError
from fastml._linalg.spectrum import EPS
from fastml.optimize.descent import minimize_fixed_step, minimize_lbfgs
from fastml.optimize.levenberg_marquardt import (
    COVARIANCE_LIMIT,
    IterationCallback,
    Linearization,
    compute_amplitude_bounds,
    estimate_parameter_effect,
    fit_amplitudes,
    is_output_small,
    linearize_problem,
    minimize_levenberg_marquardt,
)
from fastml.optimize.residuals import (
    Curve,
    NonlinearProblem,
    StoredProblem,
    TracedProblem,
    compute_sum_of_squares,
)
from fastml.optimize.result import OptimizationResult, Status
from fastml.optimize.robust import RobustLoss, RobustProblem

from .restarts import check_underflow, choose_center, count_restarts, perturb_start

type _Minimum = tuple[OptimizationResult, Linearization]

_STEPS_PER_PARAMETER = 500
_STANDARD_ERRORS = 3e-8  # the default tolerance on a step, in standard errors


@dataclass
class NonlinearFit:
    """The optimizer's result for `curve`, with the linearization at its parameters."""

    curve: Curve
    solution: OptimizationResult
    linearization: Linearization

    @cached_property
    def residuals(self) -> np.ndarray:
        """The whitened residuals, which cost one call of the model."""
        with np.errstate(all="ignore"):
            return self.curve.compute_residuals(self.solution.x)


@dataclass
class SearchSettings:
    """Options of the optimizer. `tol` is relative to the sum of squares."""

    bounds: np.ndarray
    use_descent: bool = False
    learning_rate: float | None = None
    tol: float | None = None
    max_iter: int | None = None
    loss: RobustLoss | None = None
    callback: IterationCallback | None = None
    loss_inflation: float = 1.0  # the factor by which outliers inflate the loss


def _minimize_by_descent(
    problem: NonlinearProblem,
    start: np.ndarray,
    learning_rate: float | None,
    tol: float,
    max_iter: int,
) -> OptimizationResult:
    def compute_loss_gradient(params: np.ndarray) -> tuple[float, np.ndarray]:
        gram = problem.compute_gram(params)
        if not math.isfinite(gram.trace()):
            return math.inf, np.zeros_like(params)
        return gram.item(-1), 2 * gram[-1, :-1]

    problem.promote_precision()
    if learning_rate is not None:
        gradient_tolerance = math.sqrt(tol) * float(np.linalg.norm(compute_loss_gradient(start)[1]))
        return minimize_fixed_step(
            compute_loss_gradient, start, learning_rate, max_iter=max_iter, tol=gradient_tolerance
        )
    history = np.empty(0)
    while True:  # restart with the diagonal preconditioner of the new point
        gram = problem.compute_gram(start)
        curvature = 2 * np.where(gram.diagonal() > 0, gram.diagonal(), np.inf)[:-1]
        result = minimize_lbfgs(
            compute_loss_gradient,
            start,
            lambda gradient, _free, curvature=curvature: gradient / curvature,  # type: ignore[misc]
            max_iter=max_iter - len(history),
            tol=math.sqrt(tol),
        )
        start, history = result.x, np.concatenate([history, result.history])
        has_converged = result.loss >= (1 - max(tol, 1e-10)) * gram.item(-1)
        if has_converged or len(history) >= max_iter:
            is_exhausted = result.status is Status.OUT_OF_ITERATIONS
            status = result.status if is_exhausted else Status.CONVERGED
            return replace(result, n_iter=len(history), history=history, status=status)


@dataclass
class _Search:
    """A search for the minimum of one problem. `rounding` is the error of one residual."""

    curve: Curve
    unweighted: NonlinearProblem
    settings: SearchSettings
    rounding: float

    def _minimize_from_start(self, start: np.ndarray) -> _Minimum | None:
        """Minimize from `start`. Return None if the model is not finite there."""
        settings, unweighted = self.settings, self.unweighted
        tol = (settings.tol or _STANDARD_ERRORS**2 / len(self.curve.y)) / settings.loss_inflation
        max_iter = settings.max_iter or _STEPS_PER_PARAMETER * (len(start) + 1)
        problem = RobustProblem(unweighted, settings.loss) if settings.loss else unweighted
        if not (point := linearize_problem(problem, start)):
            return None
        if settings.use_descent:
            solution = _minimize_by_descent(problem, start, settings.learning_rate, tol, max_iter)
            if solution.status is Status.DIVERGED:
                raise ValueError(
                    f"Gradient descent diverged with learning_rate={settings.learning_rate}. "
                    "Lower it, or set it to None to use a line search."
                )
            gram = problem.compute_gram(solution.x)
        else:
            solution, gram = minimize_levenberg_marquardt(
                problem,
                self._scale_start(problem, point),
                settings.bounds,
                rounding=self.rounding,
                tol=tol,
                max_iter=max_iter,
                callback=settings.callback,
            )
        known_gram = None if settings.loss else gram
        point = linearize_problem(
            _make_covariance_problem(unweighted, settings), solution.x, COVARIANCE_LIMIT, known_gram
        )
        return point and (solution, point)

    def _minimize_with_restarts(self, start: np.ndarray) -> _Minimum | None:
        """Minimize from `start`, then from perturbed starts if it may be at a saddle point."""
        settings, curve = self.settings, self.curve
        best = self._minimize_from_start(start)
        if best is None or settings.learning_rate or (settings.max_iter and not best[0].converged):
            return best
        attempt, y_noise = 0, 10 * self.rounding * math.sqrt(len(curve.y))
        while attempt < count_restarts(best[1], start, settings.bounds):
            required_norm = (1 - 1e-9) * math.sqrt(best[0].loss) - y_noise
            if not required_norm > 0:
                break
            with suppress(ArithmeticError, ValueError):  # it may lie outside the model's domain
                center = choose_center(self.unweighted, start, best[1], settings.bounds, attempt)
                perturbed = perturb_start(curve, center, settings.bounds, attempt)
                result = self._minimize_from_start(perturbed)
                if result and result[0].converged:
                    # Large terms that cancel can lower the loss by rounding alone.
                    noise = 10 * EPS * estimate_parameter_effect(result[1])
                    best = result if math.sqrt(result[0].loss) + noise < required_norm else best
            attempt += 1
        return best

    def find_best_fit(self, starts: np.ndarray) -> NonlinearFit | None:
        """Return the lowest loss over `starts`, or None if the model is finite at none of them."""
        best: _Minimum | None = None
        for start in starts:
            result = self._minimize_with_restarts(start)
            # The earlier start wins a tie, so that rounding does not select among symmetric optima.
            if result and (best is None or result[0].loss < (1 - 1e-9) * best[0].loss):
                best = result
        if best is None:
            return None
        solution, point = best
        if point.inverse is None:
            check_underflow(self.curve, point)
        return NonlinearFit(self.curve, solution, point)

    def _scale_start(self, problem: NonlinearProblem, point: Linearization) -> Linearization:
        """Fit the amplitudes by least squares, and accept them if they reduce the loss."""
        settings, unweighted = self.settings, self.unweighted
        if settings.loss is None:
            return fit_amplitudes(unweighted, point, settings.bounds)
        if not (linear_point := linearize_problem(unweighted, point.params)):
            return point
        scaled = linearize_problem(
            problem, fit_amplitudes(unweighted, linear_point, settings.bounds).params
        )
        best = scaled if scaled and scaled.rss < point.rss else point
        if not (settings.loss.has_linear_tails and is_output_small(linear_point, linear_point.rss)):
            return best
        if not is_output_small(
            linear_point,
            len(self.curve.y) * np.median(self.curve.compute_residuals(point.params) ** 2),
        ):
            return best
        # Outliers bias least squares. This loss is convex in the amplitudes, so minimize it.
        bound_array = compute_amplitude_bounds(unweighted, linear_point, settings.bounds)
        solution, _ = minimize_levenberg_marquardt(
            problem, best, bound_array, rounding=0.0, tol=1e-12, max_iter=200
        )
        return linearize_problem(problem, solution.x) or best


def _make_stored_problem(curve: Curve, settings: SearchSettings) -> StoredProblem:
    """Return the untraced problem. Under a robust loss, y is clipped for the step sizes."""
    typical_y = np.clip(curve.y, *np.quantile(curve.y, [0.25, 0.75])) if settings.loss else curve.y
    return StoredProblem(curve, typical_y, *settings.bounds)


def _make_covariance_problem(
    unweighted: NonlinearProblem, settings: SearchSettings
) -> NonlinearProblem:
    return (
        RobustProblem(unweighted, settings.loss, min_curvature=0.0) if settings.loss else unweighted
    )


def _is_trace_loss_accurate(fit: NonlinearFit, settings: SearchSettings, rounding: float) -> bool:
    """Return True if the model and its trace have the same loss, up to rounding."""
    compute_loss = settings.loss.compute_value if settings.loss else compute_sum_of_squares
    direct, traced = math.sqrt(compute_loss(fit.residuals)), math.sqrt(fit.solution.loss)
    effect = estimate_parameter_effect(fit.linearization)  # which may cancel
    noise = rounding * math.sqrt(len(fit.residuals)) + EPS * effect
    return abs(direct - traced) <= 1e-9 * traced + 100 * noise


def _is_trace_jacobian_accurate(curve: Curve, fit: NonlinearFit, settings: SearchSettings) -> bool:
    """Return True if the Jacobian that the user specified matches the traced one.

    They differ if, for example, `jac` is a smooth surrogate for a step function.
    """
    point = fit.linearization
    problem = _make_covariance_problem(_make_stored_problem(curve, settings), settings)
    gram = problem.compute_gram(point.params)[:-1, :-1]
    column_norms = np.sqrt(gram.diagonal())
    return bool(
        (abs(gram - point.gram[:-1, :-1]) <= 1e-4 * column_norms * column_norms[:, None]).all()
    )


def fit_nonlinear(curve: Curve, starts: np.ndarray, settings: SearchSettings) -> NonlinearFit:
    """Minimize the loss of `curve`, using its trace if that reproduces the model."""
    if settings.use_descent and np.isfinite(settings.bounds).any():
        raise ValueError(
            f"Gradient descent does not take bounds, got {settings.bounds.tolist()}. "
            "Use Levenberg-Marquardt ('lm')."
        )
    with np.errstate(all="ignore"):  # a trial step may leave the model's domain
        y = curve.whiten(curve.y)
        magnitudes = settings.loss.clip_outliers(y) if settings.loss else y
        rounding = EPS * math.sqrt(compute_sum_of_squares(magnitudes) / len(y))  # per residual
        traced = None
        if rounding < 1e-155 and y.any():
            raise MagnitudeError.from_value("y", float(abs(y).max()), is_overflow=False)
        if curve.whitener is None or curve.whitener.ndim == 1:
            with suppress(Exception):  # the untraced fit raises the model's own errors
                traced = TracedProblem(curve, starts[0])
        fit = traced and _Search(curve, traced, settings, rounding).find_best_fit(starts)
        has_own_jacobian = curve.jacobian is not None or curve.relative_steps is not None
        is_jacobian_valid = fit and (
            not has_own_jacobian or _is_trace_jacobian_accurate(curve, fit, settings)
        )
        if fit and is_jacobian_valid and _is_trace_loss_accurate(fit, settings, rounding):
            return fit
        stored = _make_stored_problem(curve, settings)
        if fit := _Search(curve, stored, settings, rounding).find_best_fit(starts):
            return fit
        invalid = np.flatnonzero(~np.isfinite(curve.compute_residuals(starts[0])))
    cause = (
        f"not finite at point {invalid[0]}" if len(invalid) else "too large or too steep to square"
    )
    raise ValueError(f"Residuals are {cause} at the start {starts[0].tolist()}; choose another p0.")
