"""The damped Newton iteration.

The *decrement* of a step is its squared norm under the Hessian, or twice the predicted decrease.
Over the mean loss of a row, it is the squared length of the step in standard errors, so the
stopping rule does not depend on the units of X, y or the weights.
"""

import math
from typing import NamedTuple

import numpy as np

from fastml._linalg.spectrum import EPS
from fastml.objectives import IdentityLink
from fastml.optimize.lbfgs import LBFGSHistory
from fastml.optimize.line_search import find_step_size
from fastml.optimize.result import OptimizationResult, Status
from fastml.solvers.interface import estimate_factorization_cost

from .objective import RowObjective
from .systems import (
    ColumnDescentSystem,
    DiagonalSystem,
    FactoredNewtonSystem,
    HessianFreeSystem,
    NewtonSystem,
    Penalties,
    ProximalNewtonSystem,
)

_PASS_OVERHEAD_NS = 5e4
_MIN_REUSE_NS = 3e5  # a cheaper Hessian is recomputed at every step
_NEWTON_STEP_COUNT = 2  # typically remain after a new Hessian
# A Hessian is formed if it costs at most this many gradients, or once conjugate gradient does.
_MAX_HESSIAN_COST = 60
_INEXACT_HESSIAN_COST = 20
# Quasi-Newton steps start from the diagonal if a Hessian costs this many gradients.
_MIN_DEFERRED_HESSIAN_COST = 16
_ELASTIC_NET_COST, _LASSO_COST = 5, 0.15  # in factorizations of all the columns
_MAX_SMALL_COLUMNS = 128
_MAX_COPIED_ENTRIES = 2**21  # of a dense X, for coordinate descent
_MAX_ORTHANT_STEPS = 20  # Hessian-free steps with an L1 penalty; collinear columns need far more
_SMALL_DECREMENT, _MAX_CD_RATIO = 1e-3, 0.3  # below the first, descent must contract by the second
_MAX_FACTORED_ORDER, MAX_RANK_ORDER = 8192, 2048
# Toward an infimum at infinity, each step lowers the decrement by the factor 1 / e.
_MIN_DIVERGENT_RATIO, _DIVERGENT_DECREMENT, _PROBE_STEP_SIZE = 0.1, 1e-8, 30.0


class Point(NamedTuple):
    """Parameters, the objective there, and the gradient of its smooth terms."""

    parameters: np.ndarray
    value: float
    gradient: np.ndarray


class NewtonIteration:
    """Minimizes `objective` plus `penalties`. An iteration computes one Hessian.

    While that is cheaper than a new Hessian, quasi-Newton steps reuse its factor. `null_loss` is
    the scale of the loss; by default, that at the start.

    Attributes
    ----------
    system : NewtonSystem or None
        The last quadratic model. If it is set before `minimize`, the first steps use it.
    divergent_direction : (k, d + 1) array or None
        After `minimize`, a direction in which the objective decreases without end.
    """

    def __init__(
        self, objective: RowObjective, penalties: Penalties, null_loss: float | None = None
    ) -> None:
        self.objective, self.penalties, self.null_loss = objective, penalties, null_loss
        self.divergent_direction: np.ndarray | None = None
        self.system: NewtonSystem | None = None
        self._eps, self._orthant_step_count = objective.X.eps, 0
        self._errors = self._eps * objective.origin
        gradient_ns, hessian_ns = objective.estimate_costs()
        has_ridge = bool(np.count_nonzero(penalties.l2))
        self._ridge = np.concatenate([penalties.l2, [0.0]])[None] if has_ridge else None
        solve_ns = estimate_factorization_cost(objective.order)
        if penalties.l1 is not None:  # only the support is factored
            solve_ns *= _ELASTIC_NET_COST if has_ridge else _LASSO_COST
            gradient_ns += 2 * objective.order**2
        hessian_ns += solve_ns
        self._hessian_cost = hessian_ns / (gradient_ns + _PASS_OVERHEAD_NS)
        self.may_reuse = hessian_ns >= _MIN_REUSE_NS
        if not objective.loss.has_exact_hessian:  # which quasi-Newton steps correct
            self.may_reuse, self._hessian_cost = (
                True,
                max(self._hessian_cost, _INEXACT_HESSIAN_COST),
            )
        self._has_minimum = (
            has_ridge or penalties.l1 is not None
        ) and objective.has_finite_intercept
        needs_matrix = not has_ridge and objective.order <= MAX_RANK_ORDER  # it may be singular
        self.is_hessian_free = self.objective.order > _MAX_FACTORED_ORDER or (
            self._hessian_cost > _MAX_HESSIAN_COST and not needs_matrix
        )
        self.descends_columns = penalties.l1 is not None and _suits_column_descent(objective)
        self.is_hessian_free |= self.descends_columns

    def evaluate_point(self, parameters: np.ndarray, expects_hessian: bool = False) -> Point:
        expects_hessian = expects_hessian and not self.is_hessian_free
        value, gradient, _ = self.objective.evaluate_loss(parameters, expects_hessian)
        if not self.objective.fit_intercept:
            gradient[:, -1] = 0
        if self._ridge is not None:
            shrinkage = self._ridge * parameters
            gradient += shrinkage
            value += float(np.vdot(shrinkage, parameters)) / 2
        if self.penalties.l1 is not None:
            value += (abs(parameters[:, :-1]) @ self.penalties.l1).sum()
        return Point(parameters, float(value), gradient)

    def evaluate_start(self, parameters: np.ndarray) -> Point:
        """Evaluate the first point, and choose between its Hessian and only the diagonal."""
        objective, (l2, l1) = self.objective, self.penalties
        is_expensive = self._hessian_cost >= _MIN_DEFERRED_HESSIAN_COST and not self.is_hessian_free
        if not (is_expensive and l1 is None and l2.all() and objective.loss.has_exact_hessian):
            return self.evaluate_point(parameters, True)
        point = self.evaluate_point(parameters)
        if math.isfinite(point.value) and np.isfinite(point.gradient).all():
            system = DiagonalSystem(objective, l2, objective.compute_diagonal_sums())
            self.system = system if system.approximates_hessian(point.gradient) else None
        return point

    def _make_system(self, relative_decrement: float) -> NewtonSystem:
        if self.is_hessian_free:
            forcing = min(max(relative_decrement**0.25, 0.005), 0.2)
            if self.descends_columns:
                return ColumnDescentSystem(self.objective, self.penalties, forcing / 2)
            return HessianFreeSystem(self.objective, self.penalties, forcing, self.system)
        if self.penalties.l1 is not None:
            return ProximalNewtonSystem(self.objective, self.penalties)
        is_regular = self.system is not None and self.system.has_full_rank
        factored = FactoredNewtonSystem(
            self.objective, self.penalties.l2, self._eps, errors=self._errors
        )
        if factored.has_full_rank and not is_regular:
            # Later weights may favor a few rows, which does not make the others rounding errors.
            self._eps, self._errors = np.minimum(self._eps, EPS), np.zeros(len(self._eps))
        return factored

    def minimize(self, point: Point, max_iter: int, tol: float) -> OptimizationResult:
        """Iterate from `point`, the last one evaluated, until a step is under `tol` standard
        errors and the next is expected to be 100 times smaller."""
        if not (math.isfinite(point.value) and np.isfinite(point.gradient).all()):
            self.objective.require_finite()
            return self._make_result(point, [], Status.DIVERGED)
        scale = abs(point.value if self.null_loss is None else self.null_loss) or 1e-300
        row_count, values = self.objective.row_count, list[float]()
        previous_value = previous_decrement = math.inf
        system, history, needs_hessian, age = self.system, None, self.system is None, 1
        values += [] if needs_hessian else [point.value]
        while True:
            if needs_hessian or system is None:
                if len(values) >= max_iter:
                    return self._make_result(point, values, Status.OUT_OF_ITERATIONS)
                system = self.system = self._make_system(previous_decrement / scale)
                history, age = None, 0
                values.append(point.value)
            step, decrement, l1_change = self._compute_step(system, history, point)
            ratio = decrement / previous_decrement if previous_decrement < math.inf else 1.0
            if isinstance(system, ColumnDescentSystem):
                # On collinear columns, a step with small violations can still be far too short.
                is_short = previous_decrement < _SMALL_DECREMENT * scale and ratio > _MAX_CD_RATIO
                if is_short or not system.is_converged:
                    self.descends_columns = False
                    self.is_hessian_free = self.objective.order > MAX_RANK_ORDER
                    needs_hessian, previous_decrement = True, math.inf
                    values.pop()
                    continue
            threshold = tol * tol * max(min(point.value, scale), 1e-8 * scale) / row_count
            # An inexact step converges only linearly, and few rows have large standard errors.
            is_exact = not (age or self.is_hessian_free) and self.objective.loss.has_exact_hessian
            margin = 1e4 if is_exact else min(max(1e9 / row_count, 1e4), 1e8)
            noise = self._estimate_noise(point, system, scale)
            is_stagnant = not age and ratio > 0.8 and point.value >= previous_value - noise
            is_converged = decrement * max(1.0, margin * min(ratio, 1.0)) <= threshold or (
                is_stagnant and decrement <= noise
            )
            is_small = decrement * row_count <= _DIVERGENT_DECREMENT * scale
            # A diagonal always converges linearly, and has a ridge penalty that bounds its error.
            is_diagonal = type(system) is DiagonalSystem
            is_slow = (is_small or is_converged) and ratio > _MIN_DIVERGENT_RATIO
            is_slow = is_slow and not is_diagonal
            may_diverge = is_slow and ratio < 0.8
            if may_diverge and not age:
                is_divergent, far_point = self._probe_direction(point, step, decrement, scale)
                if far_point:
                    point, needs_hessian, previous_decrement = far_point, True, math.inf
                    continue
                if is_divergent and not self._has_minimum:
                    self.divergent_direction, is_converged = step, True
            if (is_converged and not (may_diverge and age)) or not decrement > 0:
                final = Point(point.parameters + step, point.value - decrement / 2, point.gradient)
                return self._make_result(final, values, Status.CONVERGED)

            contraction = min(decrement / scale, 0.5)  # of the next decrement, without a Hessian
            if previous_decrement < math.inf:
                contraction = ratio if age else max(contraction, min(ratio, 1.0) ** 2)
            needs_hessian = is_slow or self._is_hessian_due(
                system, age, contraction, threshold / decrement
            )
            following = self._search_line(point, step, decrement, l1_change, noise, needs_hessian)
            if following is None and not age:
                status = Status.CONVERGED if decrement <= noise else Status.STALLED
                return self._make_result(point, values, status)
            if following is None:
                following, needs_hessian = self.evaluate_point(point.parameters, True), True
            if not needs_hessian and self.may_reuse and self.penalties.l1 is None:
                history = history or _make_history(system, point)
                changes = (
                    following.parameters - point.parameters,
                    following.gradient - point.gradient,
                )
                history.add(changes[0].ravel(), changes[1].ravel(), None)
            previous_value, previous_decrement = point.value, decrement
            point, age = following, age + 1

    def _compute_step(
        self, system: NewtonSystem, history: LBFGSHistory | None, point: Point
    ) -> tuple[np.ndarray, float, float]:
        """Return the step, its decrement, and the change of the L1 penalty."""
        if history:
            step = -history.solve(point.gradient.ravel(), None).reshape(point.gradient.shape)
        else:
            step = system.compute_step(point.parameters, point.gradient)
        l1_change = self.penalties.compute_l1_change(point.parameters, step)
        return step, -float(np.vdot(point.gradient, step)) - l1_change, l1_change

    def _estimate_noise(self, point: Point, system: NewtonSystem, scale: float) -> float:
        """Return a change of the objective that rounding errors could explain."""
        if isinstance(self.objective.loss.link, IdentityLink):
            return 1e-11 * scale + 1e-28 * system.weight * point.parameters.item(-1) ** 2
        return 1e-11 * min(scale, abs(point.value)) + 1e-14 * system.weight

    def _is_hessian_due(
        self, system: NewtonSystem, age: int, contraction: float, required_contraction: float
    ) -> bool:
        """Return True if steps that contract the decrement at this rate cost more than Newton's."""
        if isinstance(system, ColumnDescentSystem):
            return True
        if isinstance(system, HessianFreeSystem):
            self._orthant_step_count += self.penalties.l1 is not None
            is_slow = system.product_count > self._hessian_cost
            is_slow |= self._orthant_step_count > _MAX_ORTHANT_STEPS
            self.is_hessian_free = not (is_slow and self.objective.order <= _MAX_FACTORED_ORDER)
            return True
        if type(system) is DiagonalSystem:  # whose contraction varies too much to extrapolate
            return age > 2 * self._hessian_cost
        if not self.may_reuse:  # unless the next step is probably the last
            return age > 0 or contraction > min(required_contraction, 1e-6)
        if age > 10 + 2 * self._hessian_cost:
            return True
        step_count = _NEWTON_STEP_COUNT + self._hessian_cost
        is_slow = min(contraction, 1.0) ** step_count > max(required_contraction, 1e-30)
        return is_slow and 4 * (age + 1) >= self._hessian_cost

    def _search_line(
        self,
        point: Point,
        step: np.ndarray,
        decrement: float,
        l1_change: float,
        noise: float,
        expects_hessian: bool,
    ) -> Point | None:
        def try_step(step_size: float) -> tuple[Point | None, bool]:
            parameters = point.parameters + (step if step_size == 1 else step_size * step)
            trial = self.evaluate_point(parameters, expects_hessian and step_size == 1)
            change, slope = trial.value - point.value, np.vdot(trial.gradient, step) + l1_change
            # Where the values differ only by rounding, the slope still shows a decrease.
            is_lower = change <= -1e-4 * step_size * decrement or (
                change <= noise and slope <= decrement / 2
            )
            return trial if is_lower and math.isfinite(slope) else None, True

        return find_step_size(try_step, 0.0)

    def _probe_direction(
        self, point: Point, step: np.ndarray, decrement: float, scale: float
    ) -> tuple[bool, Point | None]:
        """Return whether the objective is flat far along `step`, or else any better point there.

        Near a minimum it rises. It also looks flat while the curvature of a well-fitted outlier
        hides that of the other rows, which a Hessian at the far point reveals.
        """
        far_point = self.evaluate_point(point.parameters + _PROBE_STEP_SIZE * step, True)
        if not far_point.value <= point.value + 10 * decrement:
            return False, None
        far_decrement = self._compute_step(self._make_system(1.0), None, far_point)[1]
        is_flat = far_decrement <= 1e-4 * scale / self.objective.row_count
        return is_flat, None if is_flat else far_point

    def _make_result(self, point: Point, values: list[float], status: Status) -> OptimizationResult:
        gradient_norm = math.sqrt(np.vdot(point.gradient, point.gradient))
        return OptimizationResult(
            point.parameters, point.value, gradient_norm, len(values), status, np.array(values)
        )


def _suits_column_descent(objective: RowObjective) -> bool:
    """Return True if a sweep over the columns of X costs much less than one over their Hessian."""
    X, is_scalar = objective.X, len(objective.contrasts) == 1
    if not is_scalar or objective.get_curvatures() is None or X.list_categorical_blocks():
        return False
    is_sparse = X.stored_count < min(X.row_count / 2, X.column_count) * X.column_count
    is_wide = X.column_count > max(X.row_count, 2 * _MAX_SMALL_COLUMNS)
    if not is_sparse:  # each step copies X
        return is_wide and X.stored_count <= _MAX_COPIED_ENTRIES
    return X.column_count > _MAX_SMALL_COLUMNS


def _make_history(system: NewtonSystem, point: Point) -> LBFGSHistory:
    def apply_inverse(gradient: np.ndarray, _free_mask: np.ndarray | None) -> np.ndarray:
        return -system.compute_step(
            point.parameters, gradient.reshape(point.gradient.shape)
        ).ravel()

    return LBFGSHistory(point.gradient.size, apply_inverse, rescale=type(system) is DiagonalSystem)
