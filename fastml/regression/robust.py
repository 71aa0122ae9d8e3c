"""Huber and quantile regression, accurate for outliers of any magnitude.

Neither optimum changes if an outlier moves farther from the fit. So y is clipped, which keeps the
other rows' digits in every sum, and the fit is repeated with a wider bound if it nears that bound.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fastml._data.sources import Batch
from fastml._data.sources.encoded import map_source
from fastml._linalg.solve import LinearSolution
from fastml._matrix import DenseMatrix, DesignMatrix
from fastml.objectives import SQUARED_ERROR, EpsilonInsensitiveLoss, Penalty, ScaledHuberLoss
from fastml.optimize.result import OptimizationResult
from fastml.solvers import LinearProblem, SolverResult, select_solvers
from fastml.solvers.descent import DescentOptions
from fastml.solvers.descent.distributed import DistributedObjective
from fastml.solvers.descent.objective import LinearObjective
from fastml.solvers.newton import NewtonOptions

_SAMPLE_SIZE = 1000
_BOUND_FACTOR = 1e3  # the first bound in units of the spread of y, and the ratio of later ones
_BOUND_MARGIN = 1e-3  # the fraction of the bound by which a clipped row must remain an outlier
_INITIAL_ITERATIONS, _VANISHING_SCALE, _RESTART_SCALE = 25, 1e-3, 1e-9
_MIN_ROWS_PER_COLUMN = 3


class RobustResult(NamedTuple):
    """`scale` and `outlier_mask` are set for Huber's loss. `optimization` is for the scaled y."""

    solution: LinearSolution
    optimization: OptimizationResult
    scale: float
    outlier_mask: np.ndarray | None


class _TargetTransform(NamedTuple):
    """``clip((y - center) / unit, -bound, bound)``, where `unit` is a power of two."""

    center: float
    unit: float
    bound: float

    def transform_targets(self, y: DesignMatrix) -> np.ndarray:
        with np.errstate(over="ignore"):
            values = (_read_targets(y) - self.center) / self.unit
        return values.clip(-self.bound, self.bound, out=values)

    def transform_batch(self, batch: Batch) -> Batch:
        return batch._replace(y=self.transform_targets(batch.read_targets()))

    def transform_problem(self, problem: LinearProblem) -> LinearProblem:
        """The losses and the L1 penalty have degree 1, so only the L2 penalty changes."""
        penalty = Penalty(problem.penalty.l2 * self.unit, problem.penalty.l1)
        if problem.source:
            source = map_source(problem.source, self.transform_batch)
            return problem._replace(penalty=penalty, source=source)
        y = DenseMatrix([self.transform_targets(problem.y)[:, None]], "y")
        return problem._replace(penalty=penalty, y=y)


def _read_targets(y: DesignMatrix) -> np.ndarray:
    return np.asarray(y.parts[0][0 : y.row_count][:, 0], np.float64)


def _make_objective(problem: LinearProblem) -> LinearObjective:
    """Return an objective that serves only to map over the partitions of the rows."""
    problem = problem._replace(loss=SQUARED_ERROR)
    return (DistributedObjective if problem.source else LinearObjective)(problem)


def _sample_targets(step: int, objective: LinearObjective) -> np.ndarray:
    """Return the extremes of y, followed by evenly spaced values of positive weight."""
    y, weights = _read_targets(objective.problem.y), objective.weights
    extremes = objective.problem.y.diagnose_nonfinite(np.array([y.min(), y.max()]))
    return np.concatenate([extremes, (y if weights is None else y[weights > 0])[::step]])


def _choose_transform(problem: LinearProblem) -> tuple[_TargetTransform, float]:
    """Return the transform for the median and spread of y, and the largest transformed value."""
    objective = _make_objective(problem)
    step = objective.row_count // _SAMPLE_SIZE | 1  # odd, against cycles
    samples = objective.map_partitions(partial(_sample_targets, step))
    values = np.sort(np.concatenate([sample[2:] for sample in samples]))
    center = values.item(len(values) // 2) if problem.fit_intercept and len(values) else 0.0
    largest = max(abs(sample.item(i) - center) for sample in samples for i in (0, 1))
    deviations = np.sort(abs(values[values != center] - center))
    spread = deviations.item((len(deviations) - 1) // 2) if len(deviations) else largest
    unit = math.ldexp(0.5, math.frexp(spread or abs(center) or 1.0)[1])
    return _TargetTransform(center, unit, _BOUND_FACTOR), largest / unit


def _classify_rows(
    solution: LinearSolution, threshold: float, bound: float, objective: LinearObjective
) -> tuple[np.ndarray, bool]:
    """Return the mask of outliers, and whether every clipped row is one on its own side."""
    y = _read_targets(objective.problem.y)
    model = solution.coef, solution.origin, solution.prediction_at_origin
    residuals = y - objective.X.compute_product(*model)[:, 0]
    clipped = np.flatnonzero(abs(y) == bound)
    margins = residuals[clipped] * np.sign(y[clipped]) - threshold
    return abs(residuals) > threshold, bool((margins > _BOUND_MARGIN * bound).all())


def _solve_problem(
    problem: LinearProblem,
    options: DescentOptions | NewtonOptions,
    initial_coef: np.ndarray | None = None,
) -> SolverResult:
    (solver,) = select_solvers(problem, options)
    result = solver.solve_problem(problem, initial_coef)
    assert result
    return result


def _solve_huber(
    problem: LinearProblem, options: NewtonOptions, initial_coef: np.ndarray | None
) -> SolverResult:
    """At scale 0 the loss is ``2 * epsilon * abs(residual)``, which Newton's method approaches
    slowly. So if the scale vanishes, it restarts from the interior-point method's solution."""
    loss, max_iter = problem.loss, options.max_iter
    assert isinstance(loss, ScaledHuberLoss)
    step_count, scale = 0, 0.0  # which is always optimal if epsilon is 1
    if loss.epsilon > 1:
        first_options = options._replace(max_iter=min(max_iter, _INITIAL_ITERATIONS))
        result = _solve_problem(problem, first_options, initial_coef)
        assert result.optimization and result.state
        step_count, scale = result.iteration_count, result.state["scale"]
        if result.optimization.converged or step_count == max_iter:
            return result
    n, d = problem.shape  # with few rows for each column, the scale is usually about to vanish
    if scale < _VANISHING_SCALE or (n < _MIN_ROWS_PER_COLUMN * d and not problem.source):
        absolute = problem._replace(
            loss=EpsilonInsensitiveLoss(), alpha=problem.alpha / (2 * loss.epsilon)
        )
        result, scale = _solve_problem(absolute, DescentOptions()), _RESTART_SCALE
        if loss.epsilon == 1 and result.converged:
            return result._replace(state={"scale": scale / 100})
    result = _solve_problem(
        problem._replace(loss=replace(loss, scale=scale)),
        options._replace(max_iter=max_iter - step_count),
        np.vstack([result.solution.coef, result.solution.intercept]),
    )
    assert result.optimization
    optimization = replace(result.optimization, n_iter=step_count + result.iteration_count)
    return result._replace(optimization=optimization)


def fit_robust(
    problem: LinearProblem,
    options: DescentOptions | NewtonOptions,
    initial_coef: np.ndarray | None = None,
) -> RobustResult:
    """Minimize a `ScaledHuberLoss` or a `QuantileLoss`. The caller reports nonconvergence.

    With `initial_coef`, the scale of a `ScaledHuberLoss` is the initial one.
    """
    transform, largest = _choose_transform(problem)
    center, unit, _ = transform
    loss, outlier_mask = problem.loss, None
    if initial_coef is not None and isinstance(loss, ScaledHuberLoss):
        initial_coef = np.append(initial_coef[:-1], initial_coef[-1:] - center, axis=0) / unit
        problem = problem._replace(loss=replace(loss, scale=loss.scale / unit))
    while True:
        scaled = transform.transform_problem(problem)
        if isinstance(options, NewtonOptions):
            result = _solve_huber(scaled, options, initial_coef)
        else:
            result = _solve_problem(scaled, options)
        assert result.optimization and result.state
        scale, is_clipped = result.state.get("scale", 0.0), largest > transform.bound
        if not (scale or is_clipped):
            break
        threshold = loss.epsilon * scale if isinstance(loss, ScaledHuberLoss) else 0.0
        classify_rows = partial(_classify_rows, result.solution, threshold, transform.bound)
        masks, is_exact = zip(*_make_objective(scaled).map_partitions(classify_rows), strict=True)
        outlier_mask = np.concatenate(masks) if scale else None
        if all(is_exact) or not is_clipped:
            break
        transform = transform._replace(bound=transform.bound * _BOUND_FACTOR)
    coef, _, rss, origin, prediction = result.solution
    solution = LinearSolution.from_origin(coef * unit, rss, origin, prediction * unit + center)
    return RobustResult(solution, result.optimization, scale * unit, outlier_mask)
