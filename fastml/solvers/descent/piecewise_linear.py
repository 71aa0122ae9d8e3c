"""A piecewise-linear loss, minimized exactly on the rows that are near its breakpoints.

The rows with residuals above the breakpoints are replaced by their weighted mean, as are those
below them, and the rest are dropped (Portnoy and Koenker, 1997). The loss is convex, so the reduced
problem's minimum is a lower bound, which is exact if no replaced row crosses a breakpoint.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import qr

from fastml._data import require_memory
from fastml._linalg.rounding import EPS
from fastml._matrix.explicit import (
    Matrix,
    choose_layout,
    copy_with_constant,
    stack_rows,
    to_row_major,
)
from fastml._matrix.weights import fill_weights
from fastml._threading import SMALL_CHOLESKY, compute_task_size, configure_blas_threads, run_tasks
from fastml.objectives import PiecewiseLinearLoss, QuantileLoss
from fastml.optimize.column_generation import minimize_on_working_sets
from fastml.optimize.descent import Monitor
from fastml.optimize.interior import PiecewiseLinearProblem
from fastml.optimize.result import OptimizationResult, Status
from fastml.solvers.interface import LinearProblem

from .lbfgs import LBFGSSolver, PreconditionedDescent
from .objective import LinearObjective

_BASE_ROWS, _ROWS_PER_COLUMN, _MIN_FRACTION = 600, 8, 0.02  # the size of the first reduced problem
_MAX_INITIAL_FRACTION = 0.2  # from this fraction on, use all the rows
_MAX_GATHERED_ENTRIES = 2**27  # transferred from other processes
_INITIAL_ITERATIONS, _INITIAL_TOL = 40, 1e-2  # of the L-BFGS run that selects the rows
_INNER_ITERATIONS = 200
_QUANTILE_SAMPLE_SIZE = 8000
_MAX_SPARSE_COLUMNS = 6000  # beyond this, Newton steps on tall sparse data take minutes
_MIN_RELATIVE_GAP = 1e-8
_MAX_STALLED_GAP = 1e-6  # relative; accepted once rounding errors prevent a better lower bound
_MAX_DENSIFIED_ENTRIES = 2**16  # up to which a dense copy is faster


class PiecewiseLinearSolver(LBFGSSolver):
    """Runs an interior-point method, after L-BFGS has selected the rows of a tall X."""

    name = "interior_point"

    def supports_problem(self, problem: LinearProblem) -> bool:
        is_piecewise_linear = isinstance(problem.loss, PiecewiseLinearLoss)
        return (
            is_piecewise_linear
            and not self.options.previous_state
            and super().supports_problem(problem)
        )

    def _run_descent(
        self, descent: PreconditionedDescent, monitor: Monitor | None
    ) -> OptimizationResult:
        search = _BreakpointSearch(descent, monitor)
        result, basis = search.minimize_loss(self.options.max_iter), search.null_basis
        return result if basis is None else replace(result, x=result.x - basis @ (result.x @ basis))


def _get_loss(objective: LinearObjective) -> PiecewiseLinearLoss:
    assert isinstance(objective.loss, PiecewiseLinearLoss)
    return objective.loss


def _copy_rows(
    objective: LinearObjective, origin: np.ndarray, indices: np.ndarray
) -> tuple[Matrix, np.ndarray]:
    """Return rows of X followed by the intercept's column, and of y, about `origin`."""
    X, y = objective.X, objective.problem.y
    rows = slice(0, X.row_count) if len(indices) == X.row_count else indices
    remedy = 'Use HuberRegressor, or loss="huber" with a small epsilon, which are smooth'
    entry_count = objective.Xy.stored_count * len(indices) / max(X.row_count, 1)
    require_memory(32 * entry_count, "The exact fit of this loss", remedy)
    A = copy_with_constant(X, rows, origin[:-1], objective.fit_intercept, _MAX_DENSIFIED_ENTRIES)
    return choose_layout(A), y.copy_rows(rows)[:, 0] - origin[-1]


def _classify_rows(
    objective: LinearObjective, origin: np.ndarray, points: list[np.ndarray], fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of about the `fraction` of the rows nearest a breakpoint at ``points[0]``,
    and of those that cross one at another point. Also return the (2, n) weights of the rest, if
    they are below and above the breakpoints."""
    Xy, n, epsilon = objective.Xy, objective.row_count, _get_loss(objective).breakpoint
    coefs, intercepts = np.transpose(points), np.array(points)[:, -1]
    coefs[-1] = -1
    rows = np.arange(n) if objective.weights is None else np.flatnonzero(objective.weights)
    sample = Xy.select_rows(rows[:: len(rows) // _QUANTILE_SAMPLE_SIZE | 1])  # odd, against cycles
    distances = abs(abs(sample.compute_product(coefs[:, :1], origin, intercepts[0])) - epsilon)
    max_distance = np.quantile(distances, fraction, method="higher")
    near_mask, group_weights = np.empty(n, bool), np.empty((2, n))

    def classify_block(start: int, stop: int) -> None:
        first, *others = Xy.slice_rows(start, stop).compute_product(coefs, origin, intercepts).T
        is_above, is_below = first > epsilon + max_distance, first < -epsilon - max_distance
        is_near = abs(first) >= epsilon - max_distance
        for residuals in others:
            is_above &= residuals > epsilon
            is_below &= residuals < -epsilon
            is_near |= epsilon > 0 and abs(residuals) > epsilon
        weights = 1.0 if objective.weights is None else objective.weights[start:stop]
        near_mask[start:stop] = is_near & ~(is_above | is_below) & (weights > 0)
        group_weights[:, start:stop] = is_below * weights, is_above * weights

    row_ns = Xy.estimate_cost("product") / n + 8 * len(points)
    run_tasks(classify_block, n, compute_task_size(n, row_ns))
    return near_mask, group_weights


def _reduce_rows(
    origin: np.ndarray, points: list[np.ndarray], fraction: float, objective: LinearObjective
) -> list[tuple[Matrix, np.ndarray, np.ndarray]]:
    """Return blocks of A, y and weights: the rows near a breakpoint, and the means of the rest."""
    weights = fill_weights(objective.weights, objective.row_count)
    selected_mask, means = weights > 0, []
    if fraction < 1 and selected_mask.any():
        selected_mask, group_weights = _classify_rows(objective, origin, points, fraction)
        x, epsilon, slopes = points[0], _get_loss(objective).breakpoint, _get_loss(objective).slopes
        for sign, slope, values in zip((-1, 1), slopes, group_weights, strict=True):
            if total := values.sum():
                group = LinearObjective(objective.problem._replace(weights=values))
                loss, gradient = group.make_loss_function(origin)(x)
                row, residual = gradient / (slope * total), loss / (slope * total) + sign * epsilon
                means.append((row[None], np.array([row @ x - residual]), np.array([total])))
    indices = np.flatnonzero(selected_mask)
    return [(*_copy_rows(objective, origin, indices), weights[indices]), *means]


class _BreakpointSearch:
    """Solves reduced problems of increasing size, until the duality gap is within tolerance.

    Columns that are constant or linearly dependent up to rounding are excluded, since an exact
    method would fit their rounding error. `null_basis` spans the dependencies, if there are any.
    """

    def __init__(self, descent: PreconditionedDescent, monitor: Monitor | None) -> None:
        self._descent, self._objective, self._monitor = descent, descent.objective, monitor
        self._is_quantile = isinstance(self._objective.loss, QuantileLoss)
        self._residual_errors = descent.estimate_residual_errors()
        self._column_mask = np.append(self._residual_errors[:-1] > 0, True)
        self.null_basis = self._find_null_basis()
        if self.null_basis is not None:
            scaled = self.null_basis[:-1].T * self._residual_errors[:-1]
            self._dependent_indices = qr(scaled, mode="r", pivoting=True)[1][: len(scaled)]
            self._column_mask[self._dependent_indices] = False

    def _find_null_basis(self) -> np.ndarray | None:
        """The Newton steps find the null space of float64 columns, and a penalty removes it."""
        objective, penalty = self._objective, self._objective.penalty
        is_tall = objective.row_count > objective.feature_count
        if penalty.l1 or penalty.l2 or not is_tall or objective.X.eps.max() <= EPS:
            return None
        preconditioner = self._descent.get_preconditioner()
        preconditioner(self._descent.start)  # the first call factors the Hessian
        basis = preconditioner.null_basis
        return basis if basis is not None and basis.size else None

    def minimize_loss(self, max_iter: int) -> OptimizationResult:
        descent, objective, is_stopped = self._descent, self._objective, False
        n, d = objective.row_count, objective.feature_count
        is_large = _MAX_SPARSE_COLUMNS < d < n / 2 and not objective.X.is_cheap_to_densify
        if is_large and not self._is_quantile:  # a quantile fit is always exact
            return self._bound_gap(descent.run_lbfgs(max_iter, descent.tol, self._monitor))
        fraction = max((_BASE_ROWS + _ROWS_PER_COLUMN * d) / n, _MIN_FRACTION)
        if fraction >= _MAX_INITIAL_FRACTION:
            return self._solve_reduced([descent.start], 1.0, max_iter, self._monitor)

        def monitor(x: np.ndarray, loss: float) -> bool:
            nonlocal is_stopped
            return (is_stopped := bool(self._monitor and self._monitor(x, loss)))

        initial_iterations = max(min(max_iter - 1, _INITIAL_ITERATIONS), 1)
        best = descent.run_lbfgs(initial_iterations, _INITIAL_TOL, monitor)
        points, history, lower_bound = [best.x], best.history.tolist(), 0.0
        evaluate_loss, status = objective.make_loss_function(descent.origin), Status.CONVERGED
        while not is_stopped and best.loss - lower_bound > self._compute_tolerance(
            best.x, best.loss
        ):
            entry_count = 0 if objective.is_in_memory else min(fraction, 1) * n * (d + 1)
            is_too_large = entry_count > _MAX_GATHERED_ENTRIES and len(points) > 1
            if len(history) >= max_iter or fraction >= 2 or is_too_large:
                status = Status.OUT_OF_ITERATIONS if len(history) >= max_iter else Status.STALLED
                break
            result = self._solve_reduced([best.x, *points], fraction, _INNER_ITERATIONS, None)
            loss = evaluate_loss(result.x)[0] + objective.penalty.compute_value(result.x[:-1])
            lower_bound = max(lower_bound, result.loss - (result.gap or 0.0))
            if loss < best.loss or loss - lower_bound <= self._compute_tolerance(result.x, loss):
                best = replace(result, loss=loss)
            points.append(result.x)
            history.append(best.loss)
            monitor(best.x, best.loss)
            fraction *= 2
        gap = best.loss - lower_bound
        return replace(best, n_iter=len(history), status=status, history=np.array(history), gap=gap)

    def _bound_gap(self, result: OptimizationResult) -> OptimizationResult:
        """Add to an L-BFGS `result` the gap that the L2 penalty's strong convexity implies."""
        l2 = self._objective.penalty.l2
        gap = min(result.gradient_norm**2 / (4 * l2), result.loss) if l2 else result.loss
        status = Status.STALLED if result.converged else result.status
        is_converged = gap <= self._compute_tolerance(result.x, result.loss)
        return replace(result, gap=gap, status=Status.CONVERGED if is_converged else status)

    def _compute_tolerance(self, x: np.ndarray, loss: float) -> float:
        """Return the acceptable duality gap at `x`."""
        relative_gap = max((self._descent.tol or 0.0) ** 2, _MIN_RELATIVE_GAP)
        rounding_error = self._residual_errors.dot(abs(x)) + 2.0**-46 * loss
        return relative_gap * min(loss, self._descent.estimate_inlier_loss(x)) + rounding_error

    def _solve_reduced(
        self, points: list[np.ndarray], fraction: float, max_iter: int, monitor: Monitor | None
    ) -> OptimizationResult:
        objective, origin = self._objective, self._descent.origin
        # To preserve implicit zeros, this part of the origin is absorbed by the intercept.
        late_shift = np.append(objective.X.split_shift(origin[:-1])[1], 0)
        has_late_shift = late_shift.any()

        def shift_intercept(x: np.ndarray, sign: int = 1) -> np.ndarray:
            return np.append(x[:-1], x[-1] + sign * late_shift.dot(x)) if has_late_shift else x

        start = points[0]
        if (basis := self.null_basis) is not None:  # set the dependent coefficients to 0
            dependent = self._dependent_indices
            start = start - basis @ np.linalg.solve(basis[dependent], start[dependent])
        points = [shift_intercept(x, -1) for x in points]
        partitions = objective.map_partitions(
            partial(_reduce_rows, origin - late_shift, points, fraction)
        )
        blocks, y, weights = zip(*(block for blocks in partitions for block in blocks), strict=True)
        A = stack_rows(blocks)
        if not self._column_mask.all():
            A = to_row_major(A * self._column_mask)
        problem = PiecewiseLinearProblem(
            A, np.concatenate(y), np.concatenate(weights), _get_loss(objective), objective.penalty
        )
        with configure_blas_threads(min(A.shape), range(SMALL_CHOLESKY.stop)):
            result = minimize_on_working_sets(
                problem,
                shift_intercept(start, -1),
                max_iter=max_iter,
                compute_tolerance=lambda x, loss: (
                    self._compute_tolerance(shift_intercept(x), loss) / 2
                ),
                monitor=monitor and (lambda x, loss: monitor(shift_intercept(x), loss)),
            )
        # The y of a `QuantileLoss` is clipped, so outliers cannot hide a gap in the loss.
        is_accurate = (result.gap or 0.0) <= _MAX_STALLED_GAP * result.loss
        if result.status is Status.STALLED and is_accurate and self._is_quantile:
            result = replace(result, status=Status.CONVERGED)
        return replace(result, x=shift_intercept(result.x))
