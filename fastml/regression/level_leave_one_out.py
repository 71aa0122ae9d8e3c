"""Exact leave-one-out errors of ridge regression with a categorical column of many levels.

A row's leverage is the sum of a term for its level, one for the intercept and one for the other
columns, each of which is first made orthogonal to the earlier ones.
"""

from functools import partial

import numpy as np

from fastml._linalg.solve import FactoredSystem
from fastml._matrix.weights import fill_weights
from fastml._threading import compute_task_size, limit_blas_threads, run_tasks
from fastml.regression.leave_one_out import LeaveOneOutResult, refit_all_rows
from fastml.solvers import LinearProblem, solve_linear_problem
from fastml.solvers.level_elimination import LevelMoments, ReducedEquations

_MIN_COMPLEMENT = 1e-8  # of a leverage; with less, the row is refitted
_BLOCK_VALUES = 2**16


def compute_level_errors(levels: LevelMoments, alphas: np.ndarray) -> LeaveOneOutResult:
    """Solve for each of the positive `alphas`, and divide residuals by one minus the leverage."""
    problem = levels.problem
    X, y, weights = problem[:3]
    errors = np.empty((len(alphas), y.column_count, X.row_count))
    row_weights = fill_weights(weights, X.row_count)
    with limit_blas_threads():
        for alpha, out in zip(alphas, errors, strict=True):
            reduced = ReducedEquations(levels, alpha, slice(0, y.column_count))
            coef, _, _, origin, prediction_at_origin = reduced.solve()[0]
            out[:] = y.copy_transposed() - X.compute_product(coef, origin, prediction_at_origin).T
            complements = 1 - row_weights * _compute_leverages(reduced, alpha)
            out /= np.maximum(complements, _MIN_COMPLEMENT)
            for row in np.flatnonzero(complements < _MIN_COMPLEMENT).tolist():
                out[:, row] = _refit_without_row(problem, alpha, row_weights, row)
    rss = np.einsum("ati,ati,i->at", errors, errors, row_weights)
    return LeaveOneOutResult(rss, errors, partial(refit_all_rows, problem, None))


def _compute_leverages(reduced: ReducedEquations, alpha: float) -> np.ndarray:
    """Return each row's leverage, divided by its weight."""
    levels, gains, p = reduced.levels, reduced.gains, len(reduced.eps)
    slot_leverages = np.append(1 / (levels.counts[:-1] + alpha), 0.0)
    if levels.problem.fit_intercept:
        slot_leverages += (1 - gains) ** 2 / reduced.mean_weights.sum()
    leverages, system = slot_leverages[levels.slots], FactoredSystem(reduced, alpha)
    if not (rank := system.factor.rank):
        return leverages
    whitener = system.unscale_coef(system.factor.unwhiten(np.eye(rank)))
    whitened = levels.Zy.slice_columns(0, p).make_lazy_product(whitener, levels.origin[:p])
    slot_shifts = (reduced.center + gains[:, None] * reduced.deviations)[:, :p] @ whitener

    def add_squared_norms(start: int, stop: int) -> None:
        values = whitened.parts[0][start:stop]
        values -= slot_shifts.take(levels.slots[start:stop], axis=0)
        leverages[start:stop] += np.vecdot(values, values)

    task_size = min(compute_task_size(len(leverages), 2 * rank), _BLOCK_VALUES // rank + 1)
    run_tasks(add_squared_norms, len(leverages), task_size)
    return leverages


def _refit_without_row(
    problem: LinearProblem, alpha: float, weights: np.ndarray, row: int
) -> np.ndarray:
    weights, alphas = weights.copy(), np.full(problem.y.column_count, alpha)
    weights[row] = 0.0
    solution = solve_linear_problem(problem._replace(weights=weights, alpha=alphas)).solution
    x_row, y_row = (matrix.copy_rows(slice(row, row + 1))[0] for matrix in problem[:2])
    return y_row - solution.prediction_at_origin - (x_row - solution.origin) @ solution.coef
