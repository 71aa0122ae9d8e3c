"""Selection of the elastic-net penalty by cross-validation."""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastml._linalg.solve import LinearSolution
from fastml._matrix import Selection
from fastml._threading import configure_blas_threads, limit_blas_threads, run_tasks
from fastml.moments.folds import EMPTY_SPLIT_MESSAGE, Folds
from fastml.moments.splits import FoldMoments, Subset
from fastml.moments.summaries import Summaries
from fastml.solvers import LinearProblem
from fastml.solvers.equations import make_normal_equations
from fastml.solvers.lasso import select_path_solver
from fastml.solvers.lasso.base import PathProblem
from fastml.solvers.lasso.gram import GramProblem
from fastml.solvers.lasso.selection import GRAM_LASSO

from .lasso import AlphaGrid, ElasticNetFit, compute_null_gradient, solve_elastic_net_path

_MAX_SMALL_COLUMNS = 128  # with more, and fewer rows, merging summaries costs more than a pass
# Of a path, in alphas times d**2. Less does not repay a thread; more would delay KeyboardInterrupt.
_PARALLEL_WORK = range(10**5, 10**8 + 1)

# The training rows of a split, and the function from a path to its mean squared validation errors.
type _Split = tuple[PathProblem, Callable[[LinearSolution], np.ndarray]]


class PenaltyGrid(NamedTuple):
    """The penalties to try."""

    l1_ratios: list[float]
    alpha_grid: AlphaGrid
    positive: bool


class PenaltySelection(NamedTuple):
    """The penalty of least mean validation error, and the fit to all rows with it."""

    alpha: float
    l1_ratio: float
    fit: ElasticNetFit
    alphas: np.ndarray  # (l1_ratio_count, alpha_count)
    errors: np.ndarray  # (l1_ratio_count, alpha_count, split_count)
    summary: Summaries | None = None  # the moments from which `partial_fit` continues


def select_penalty_by_folds(
    problem: LinearProblem, grid: PenaltyGrid, folds: Folds
) -> PenaltySelection:
    """Cross-validate one target. On tall data, a summary of each fold serves every penalty."""
    solver = select_path_solver(problem)
    if solver is not GRAM_LASSO or problem.X.column_count > max(
        problem.X.row_count, _MAX_SMALL_COLUMNS
    ):
        total = solver.prepare_problem(problem)
        split_rows = partial(_split_rows, problem, folds, solver.prepare_problem)
        return _select_penalty(total, split_rows, len(folds), grid)
    moments = FoldMoments.from_rows(
        problem.X.concatenate_columns(problem.y), problem.weights, folds
    )
    selection = select_penalty_from_moments(moments, grid, problem.fit_intercept)
    with configure_blas_threads(problem.X.column_count):
        return selection._replace(summary=moments.make_summaries())


def select_penalty_from_moments(
    moments: FoldMoments, grid: PenaltyGrid, fit_intercept: bool
) -> PenaltySelection:
    """Do `select_penalty_by_folds` on the moments of ``[X, y]`` in each split."""
    d = len(moments.total.eps) - 1

    def make_gram_problem(rows: Subset) -> GramProblem:
        return GramProblem(
            make_normal_equations(rows.moments, d), rows.eps[:d], rows.compute_factor
        )

    def make_split(k: int) -> _Split:
        train, test = moments.splits[k]
        train = train.set_centering(fit_intercept)
        return (
            make_gram_problem(train),
            lambda path: test.compute_rss(train.moments, path.coef)[:, 0] / test.moments.weight,
        )

    total = make_gram_problem(moments.total.set_centering(fit_intercept))
    return _select_penalty(total, make_split, len(moments.splits), grid)


def _split_rows(
    problem: LinearProblem,
    folds: Folds,
    prepare_problem: Callable[[LinearProblem], PathProblem],
    k: int,
) -> _Split:
    """Return split k. Training rows are selected by weights, so X is not copied."""
    n = problem.X.row_count

    def count_weights(rows: Selection) -> np.ndarray:
        weights = np.bincount(np.arange(n)[rows], minlength=n).astype(np.float64)
        weights *= 1.0 if problem.weights is None else problem.weights
        if not weights.any():
            raise ValueError(EMPTY_SPLIT_MESSAGE)
        return weights

    def compute_errors(weights: np.ndarray, path: LinearSolution) -> np.ndarray:
        rows = np.flatnonzero(weights)
        X, y = problem.X.gather_rows(rows), problem.y.copy_rows(rows)
        residuals = X.compute_product(path.coef, path.origin, path.prediction_at_origin) - y
        return np.average(residuals**2, axis=0, weights=weights[rows])

    train = prepare_problem(problem._replace(weights=count_weights(folds.get_train_rows(k))))
    return train, partial(compute_errors, count_weights(folds.get_test_rows(k)))


def _select_penalty(
    total: PathProblem, make_split: Callable[[int], _Split], split_count: int, grid: PenaltyGrid
) -> PenaltySelection:
    (l1_ratios, alpha_grid, positive), gradient = grid, compute_null_gradient(total)
    alphas = np.array([alpha_grid.make_alphas(r, positive, gradient) for r in l1_ratios])

    def validate_splits(start: int, stop: int) -> list[list[np.ndarray]]:
        return [
            [
                compute_errors(solve_elastic_net_path(train, values, l1_ratio, positive).solution)
                for l1_ratio, values in zip(l1_ratios, alphas, strict=True)
            ]
            for train, compute_errors in map(make_split, range(start, stop))
        ]

    if isinstance(total, GramProblem) and alphas.size * len(gradient) ** 2 in _PARALLEL_WORK:
        with limit_blas_threads():
            split_errors = run_tasks(validate_splits, split_count, 1, operator.iadd)
    else:
        split_errors = validate_splits(0, split_count)
    errors = np.moveaxis(np.array(split_errors), 0, 2)
    i, k = divmod(int(errors.mean(axis=2).argmin()), alphas.shape[1])
    path = solve_elastic_net_path(total, alphas[i, k : k + 1], l1_ratios[i], positive)
    fit = ElasticNetFit(path.solution, path.dual_gaps, int(path.iteration_counts[0]))
    return PenaltySelection(float(alphas[i, k]), l1_ratios[i], fit, alphas, errors)
