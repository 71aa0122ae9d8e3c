"""Generalized linear models: the fit, its statistics for inference, and separation."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastml._linalg.solve import LinearSolution
from fastml._linalg.spectrum import EPS
from fastml._threading import SMALL_CHOLESKY, configure_blas_threads
from fastml.objectives import DevianceLoss, make_tweedie_loss
from fastml.objectives.links import LogLink
from fastml.optimize.result import OptimizationResult, Status
from fastml.solvers import LinearProblem, select_solvers
from fastml.solvers.newton import NewtonOptions
from fastml.solvers.newton.iteration import MAX_RANK_ORDER
from fastml.solvers.newton.objective import RowObjective
from fastml.solvers.newton.solver import compute_null_loss, minimize_objective
from fastml.solvers.newton.systems import FactoredNewtonSystem, Penalties

_MIN_SEPARATING_FRACTION = 1e-5  # of the largest change that a column makes to the predictor
_SEPARATED_LOSS_FRACTION = 1e-6  # of the null loss, which remains if no row is misclassified
_SUBSET_SIZES = 1, 2, 4, 8


@dataclass(frozen=True)
class GLMStatistics:
    """What inference needs of an unpenalized fit. It has k predictors: one, or one for each class.

    Attributes
    ----------
    origin : (d,) array
    parameters : (k, d + 1) array
        The coefficients, and then the predictor at `origin`.
    loadings : (k, d + 1, parameter_count) array
        Flattened to a matrix L, ``L @ L.T`` is the pseudoinverse of the Fisher information of
        `parameters` at dispersion 1. `parameter_count` is its rank, intercepts included.
    gram_factor, column_norms, column_mask : arrays
        R, such that ``R.T @ R`` is the information of the nonconstant columns (`column_mask`)
        divided by `column_norms`, with the intercept eliminated. For k > 1 it has k - 1 blocks of
        columns, one for each row of `get_class_basis`.
    deviance, null_deviance : float
        The null model has the offset and any intercept.
    pearson_chi2 : float
        0 for k > 1.
    row_count : int
        The number of rows with positive weight.
    total_weight : float
    mean_offset : (d,) array
        A weighted mean of the rows, minus `origin`.
    """

    origin: np.ndarray
    parameters: np.ndarray
    loadings: np.ndarray
    gram_factor: np.ndarray
    column_norms: np.ndarray
    column_mask: np.ndarray
    deviance: float
    null_deviance: float
    pearson_chi2: float
    row_count: int
    total_weight: float
    mean_offset: np.ndarray


class GLMResult(NamedTuple):
    """The result of `fit_glm`.

    `separating_columns` is None unless the likelihood has no maximum. It then holds the columns
    whose coefficients diverge, from the most influential; none, if only an intercept does.
    `has_diverging_mean` is the result of `_has_diverging_mean`.
    """

    solution: LinearSolution
    optimization: OptimizationResult
    statistics: GLMStatistics | None
    separating_columns: np.ndarray | None
    is_completely_separated: bool
    has_diverging_mean: bool


@np.errstate(all="ignore")
def fit_glm(
    problem: LinearProblem, options: NewtonOptions, initial_coef: np.ndarray | None = None
) -> GLMResult:
    """Solve `problem`. The caller reports nonconvergence and separation."""
    (solver,) = select_solvers(problem, options)
    result = solver.solve_problem(problem, initial_coef)
    assert result and result.optimization and result.state
    optimization, objective = result.optimization, result.state["objective"]
    if optimization.status is Status.DIVERGED:
        raise ValueError(
            "The deviance of the initial model is not finite. Check the magnitudes of y and "
            "offset. The identity link needs fit_intercept=True and positive predictions."
        )
    statistics, columns, is_complete = None, None, False
    if (direction := result.state["divergent_direction"]) is not None:
        columns, is_complete = _find_separating_columns(objective, optimization, direction)
    elif not problem.alpha.any() and objective.order <= MAX_RANK_ORDER:
        with configure_blas_threads(objective.order, SMALL_CHOLESKY):
            statistics = _compute_statistics(objective, optimization.x)
    is_diverging = _has_diverging_mean(objective, optimization.x)
    return GLMResult(result.solution, optimization, statistics, columns, is_complete, is_diverging)


def _has_diverging_mean(objective: RowObjective, parameters: np.ndarray) -> bool:
    """Return True if the mean of a training row exceeds y by about the precision of float64.

    Above the power 2, the deviance is bounded as a mean grows, so a minimum can have such rows.
    The Poisson deviance, which grows with the mean, detects them.
    """
    loss = objective.loss
    if not (isinstance(loss, DevianceLoss) and isinstance(loss.link, LogLink) and loss.power > 2):
        return False
    poisson_loss = objective.replace_loss(make_tweedie_loss(1.0)).evaluate_loss(parameters).loss
    return not EPS * poisson_loss <= objective.target_sums.item()


@np.errstate(all="ignore")
def compute_explained_deviance(problem: LinearProblem) -> float:
    """Return D² of the predictor that is the one column of X, against a constant and the offset."""
    objective = RowObjective(problem)
    loss = objective.evaluate_loss(np.array([[1.0, objective.origin.item()]])).loss
    null_loss = compute_null_loss(objective)
    return np.float64(1 - loss / null_loss if null_loss > 0 else loss <= 0)


def _compute_statistics(objective: RowObjective, parameters: np.ndarray) -> GLMStatistics:
    null_loss = compute_null_loss(objective)
    if isinstance(objective.loss, DevianceLoss):
        objective = objective.replace_loss(replace(objective.loss, uses_fisher=True))
    loss, _, pearson_chi2 = objective.evaluate_loss(parameters, True)
    information = FactoredNewtonSystem(
        objective, np.zeros(objective.X.column_count), objective.X.eps, 0
    )
    system = information.system
    return GLMStatistics(
        objective.origin,
        parameters,
        information.compute_loadings(),
        system.factor.gram_factor,
        system.column_norms,
        system.column_mask,
        2 * loss,
        2 * null_loss,
        pearson_chi2,
        objective.row_count,
        objective.total_weight,
        information.hessian.means[0, : objective.X.column_count].copy(),
    )


def _find_separating_columns(
    objective: RowObjective, optimization: OptimizationResult, direction: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Return the columns along which the fit diverges, and whether it then fits every row."""
    objective.evaluate_loss(objective.make_null_parameters())
    weight, sums, squares = (values.sum(axis=0) for values in objective.compute_diagonal_sums())
    std = np.sqrt(np.maximum(squares / weight - (sums / weight) ** 2 * objective.fit_intercept, 0))
    changes = abs(direction[:, :-1]).max(axis=0) * std
    columns = np.argsort(-changes, kind="stable")
    columns = columns[
        changes[columns]
        > _MIN_SEPARATING_FRACTION * abs(direction[:, -1]).max(initial=changes.max())
    ]
    max_loss = _SEPARATED_LOSS_FRACTION * compute_null_loss(objective)
    if optimization.loss > max_loss:
        return columns, False
    # Once some columns separate the classes, the others are free to diverge with them.
    for size in _SUBSET_SIZES:
        if size < len(columns):
            subset = objective.select_columns(np.sort(columns[:size]))
            fit, _ = minimize_objective(subset, Penalties(np.zeros(size)), NewtonOptions())
            if fit.loss <= max_loss:
                return columns[:size], True
    return columns, True
