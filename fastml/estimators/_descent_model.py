"""The base class of GradientDescentRegressor and SGDRegressor."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import ClassVar

import numpy as np

from fastml._data import ArrayLike
from fastml._errors import make_parameter_error
from fastml._matrix import DesignMatrix
from fastml.estimators._base import (
    Constraints,
    accept_options,
    check_flag,
    check_integer,
    check_number,
    check_optional_number,
)
from fastml.estimators._iterative_model import IterativeModel
from fastml.estimators._random_state import check_random_state
from fastml.objectives import LOSSES, get_loss
from fastml.optimize.result import OptimizationResult, Status
from fastml.solvers import LinearProblem, SolverResult


def check_step_size(name: str, value: float | str) -> float | None:
    """Return `value`, which must be positive, or None for "auto"."""
    if isinstance(value, str) and value == "auto":
        return None
    if isinstance(value, str) or not check_number(name, value):
        raise make_parameter_error(name, '"auto" or a number above 0', value)
    return float(value)


def check_divergence(result: SolverResult, remedy: str) -> OptimizationResult:
    """Return the optimizer's result, or raise ValueError if it diverged."""
    optimization = result.optimization
    assert optimization
    if optimization.status is Status.DIVERGED:
        loss = f"{optimization.loss:.3g}" if math.isfinite(optimization.loss) else "infinity"
        raise ValueError(
            f"Gradient descent diverged: the loss grew to {loss} by iteration "
            f"{optimization.n_iter}. The step size is too large for this data: {remedy}."
        )
    return optimization


class DescentModel(IterativeModel):
    """A linear model of one target, fitted iteratively from initial coefficients."""

    loss: str
    epsilon: float
    max_iter: int
    tol: float | None
    shuffle: bool
    random_state: int | np.random.RandomState | None
    warm_start: bool
    _constraints: ClassVar[Constraints] = {
        **IterativeModel._constraints,
        "loss": accept_options(*LOSSES),
        "max_iter": check_integer,
        "shuffle": check_flag,
        "tol": check_optional_number,
        "warm_start": check_flag,
    }

    def _make_problem(
        self,
        X: DesignMatrix,
        y: ArrayLike | None,
        sample_weight: ArrayLike | None,
        alpha: float = 0.0,
    ) -> LinearProblem:
        loss = get_loss(self.loss, check_number("epsilon", self.epsilon))
        return super()._make_problem(X, y, sample_weight, alpha)._replace(loss=loss)

    def _get_initial_coef(
        self,
        X: DesignMatrix,
        coef: ArrayLike | None,
        intercept: ArrayLike | None,
        *,
        resume: bool,
    ) -> np.ndarray | None:
        """Return a (d + 1, 1) array of `coef` and `intercept`, or None if both are None.

        If `resume`, they default to the fitted values.
        """
        if resume and hasattr(self, "coef_"):
            coef = self._get_dense_coef() if coef is None else coef
            intercept = self.intercept_ if intercept is None else intercept
        if coef is None and intercept is None:
            return None
        start = np.zeros(X.column_count + 1)
        for name, argument, out in ("coef", coef, start[:-1]), ("intercept", intercept, start[-1:]):
            if argument is not None:
                values = np.asarray(argument, np.float64).ravel()
                if values.size != out.size or not np.isfinite(values).all():
                    raise ValueError(
                        f"{name}_init, or {name}_ on a warm start, must hold {out.size} finite "
                        f"value(s) to match X, got {values}."
                    )
                out[:] = values
        return start[:, None]

    def _make_rng_factory(self) -> Callable[[], np.random.Generator]:
        """Validate `random_state`. Seeding is deferred, since automatic steps do not need it."""
        if isinstance(self.random_state, Integral):
            seed = check_integer("random_state", self.random_state, 0)
            return lambda: np.random.default_rng(seed)
        random_state = check_random_state(self.random_state)
        return lambda: np.random.default_rng(random_state.randint(2**31 - 1))

    def _store_result(self, X: DesignMatrix, result: SolverResult) -> None:
        self._store_solution(X, result.solution)
        self.n_iter_ = result.iteration_count
