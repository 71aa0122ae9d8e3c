"""The objective of a `LinearProblem` as a function of one parameter vector.

The parameters are the coefficients, followed by the prediction at an `origin` that covers X and y.
For an origin of 0, that last parameter is the intercept.
"""

import math
from collections.abc import Callable

import numpy as np

from fastml._matrix.weights import sum_weights
from fastml.moments import Moments, compute_moments
from fastml.objectives import SQUARED_ERROR, Penalty, ResidualLoss
from fastml.optimize.descent import Objective
from fastml.solvers.interface import RIDGE, LinearProblem

_MIN_LOSS_RATIO = 1e-8  # a loss this far below its reference has lost half its digits


class LinearObjective:
    """The passes over the rows of `problem`, which has one target.

    `Xy` is X followed by y, and `penalty` includes the factor `problem.alpha`.
    """

    def __init__(self, problem: LinearProblem) -> None:
        assert isinstance(problem.loss, ResidualLoss)
        X, alpha = problem.X, problem.alpha.item()
        self.problem, self.X, self.Xy = problem, X, X.concatenate_columns(problem.y)
        self.weights, self.loss = problem.weights, problem.loss
        self.fit_intercept, self.is_in_memory = problem.fit_intercept, problem.source is None
        self.row_count, self.feature_count = X.row_count, X.column_count
        self.penalty = Penalty(alpha * problem.penalty.l2, alpha * problem.penalty.l1)
        self.penalty_weights = np.ones(X.column_count + 1)  # of each parameter
        self.penalty_weights[-1] = 0

    def compute_total_weight(self) -> float:
        return sum_weights(self.weights, self.row_count)

    def compute_moments(self, center: bool = True) -> Moments:
        return compute_moments(self.Xy, self.weights, center=center)

    def sample_rows(self, step: int) -> np.ndarray:
        """Return a copy of ``Xy[::step]``."""
        return self.Xy.copy_rows(np.arange(0, self.row_count, step))

    def map_partitions[Result](
        self, function: Callable[["LinearObjective"], Result]
    ) -> list[Result]:
        """Return `function` of the objective of each in-memory partition of the rows."""
        return [function(self)]

    def make_ridge_problem(self) -> LinearProblem:
        """Return the problem with the squared error and a uniform L2 penalty."""
        alpha = np.array([self.penalty.l2])
        return self.problem._replace(alpha=alpha, penalty=RIDGE, loss=SQUARED_ERROR)

    def make_loss_function(self, origin: np.ndarray | None = None) -> Objective:
        """Return the loss without the penalty. Each call is one pass over the rows."""
        compute_sums = self.Xy.make_gradient_function(self.weights, self.loss, origin)

        def evaluate_loss(x: np.ndarray) -> tuple[float, np.ndarray]:
            sums = compute_sums(x[:-1], x.item(-1))
            if not self.fit_intercept:
                sums[-2] = 0
            return sums.item(-1), sums[:-1]

        return evaluate_loss

    def make_squared_error(self, moments: Moments, origin: np.ndarray) -> "Quadratic":
        """Return the squared error without the penalty, from the `moments` of `Xy`."""
        mean = (moments.origin - origin) + moments.offset
        sums = moments.weight * mean
        hessian = sums[:, None] * mean
        hessian += moments.scatter
        loss, gradient = hessian.item(-1), -2 * hessian[-1]
        gradient[-1] = -2 * sums.item(-1) * self.fit_intercept
        sums[-1] = moments.weight
        hessian[-1] = hessian[:, -1] = sums if self.fit_intercept else 0
        hessian *= 2
        return Quadratic(
            np.zeros(len(mean)), loss, gradient, hessian, lambda: self.make_loss_function(origin)
        )

    def add_l2_penalty(self, loss_function: Objective) -> Objective:
        if not self.penalty.l2:
            return loss_function
        diagonal = 2 * self.penalty.l2 * self.penalty_weights

        def evaluate_penalized(x: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = loss_function(x)
            penalty_gradient = diagonal * x
            return loss + 0.5 * penalty_gradient.dot(x), gradient + penalty_gradient

        return evaluate_penalized

    def require_finite(self, initial_loss: float) -> None:
        """Raise ValueError, naming the cause, unless `initial_loss` is finite."""
        if not math.isfinite(initial_loss):
            self.Xy.require_finite()
            raise ValueError(
                f"The loss overflows float64 at the initial coefficients: it is {initial_loss}. "
                "Rescale X and y."
            )


class Quadratic:
    """A quadratic objective, given by its `loss` and `gradient` at `point`, and its `hessian`.

    `hessian` is a matrix or its diagonal. If the loss cancels, as on a near-perfect fit, the
    function that `make_exact_function` returns recomputes the values, and `point` moves there.
    """

    def __init__(
        self,
        point: np.ndarray,
        loss: float,
        gradient: np.ndarray,
        hessian: np.ndarray,
        make_exact_function: Callable[[], Objective] | None = None,
    ) -> None:
        self.point, self.loss, self.gradient, self.hessian = point, loss, gradient, hessian
        self._make_exact_function = make_exact_function
        self._apply_hessian = hessian.dot if hessian.ndim == 2 else hessian.__mul__

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        if x is self.point:
            return self.loss, self.gradient
        step = x - self.point
        gradient = self._apply_hessian(step)
        gradient += self.gradient
        loss = self.loss + 0.5 * float(step.dot(gradient + self.gradient))
        if loss < _MIN_LOSS_RATIO * self.loss and self._make_exact_function:
            loss, gradient = self._make_exact_function()(x)
            self.point, self.loss, self.gradient = x, loss, gradient
        return loss, gradient
