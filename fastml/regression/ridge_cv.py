"""Selection of the ridge penalty by leave-one-out or k-fold cross-validation."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastml._data import ArrayLike, as_matrix, require_memory
from fastml._errors import make_parameter_error
from fastml._linalg.ridge_path import compute_ridge_path
from fastml._linalg.solve import LinearSolution
from fastml._matrix import DesignMatrix
from fastml._matrix.weights import count_positive_weights
from fastml._threading import configure_blas_threads
from fastml.moments import Moments
from fastml.moments.factored import MAX_STORED_ORDER, split_targets
from fastml.moments.fold_scores import compute_fold_score
from fastml.moments.folds import Folds, select_weighted_rows
from fastml.moments.splits import FoldMoments
from fastml.moments.summaries import Summaries
from fastml.regression.leave_one_out import (
    RefitFunction,
    compute_dual_errors,
    compute_primal_errors,
    compute_row_spectrum,
    refit_all_rows,
)
from fastml.regression.level_leave_one_out import compute_level_errors
from fastml.regression.subset_equations import SubsetEquations
from fastml.solvers import LinearProblem, solve_linear_problem
from fastml.solvers.centering import center_features
from fastml.solvers.equations import MatrixEquations, make_normal_equations
from fastml.solvers.level_elimination import LevelMoments, has_many_levels

# Scores (n, t) true and predicted targets, given their weights.
ScoreFunction = Callable[[np.ndarray, np.ndarray, np.ndarray | None], float]

_PATH_CELLS = 2**22  # of the largest array for one range of alphas
_MIN_ALPHAS = 32  # in a range, to amortize its eigendecomposition


class AlphaSelection(NamedTuple):
    """The best alpha and its score, or one of each for every target, and the fit to all rows."""

    alpha: np.float64 | np.ndarray
    score: np.float64 | np.ndarray
    solution: LinearSolution
    results: np.ndarray | None = None  # (n_alphas, t, n), as `select_alpha_leave_one_out` describes
    summary: Summaries | None = None  # the moments from which `partial_fit` continues


def as_alphas(alphas: ArrayLike, *, allow_zero: bool) -> np.ndarray:
    """Return the validated `alphas` as a 1-D float64 array."""
    values = np.array(alphas, ndmin=1)
    if values.dtype.kind not in "iuf" or values.ndim != 1 or not values.size:
        raise make_parameter_error("alphas", "a sequence of numbers", alphas)
    for k, value in enumerate(values.tolist()):
        if 0 < value < np.inf or (allow_zero and value == 0):
            continue
        bound = ">=" if allow_zero else ">"
        if not np.array(alphas).ndim:
            raise make_parameter_error("alphas", f"{bound} 0 and finite", alphas)
        raise ValueError(f"alphas[{k}] == {values[k]}, must be {bound} 0.0 and finite.")
    return values.astype(np.float64)


def _split_alphas(alphas: np.ndarray, cells_per_alpha: int) -> list[np.ndarray]:
    """Return ranges of `alphas` whose paths take bounded memory."""
    size = max(_PATH_CELLS // cells_per_alpha, _MIN_ALPHAS)
    return [alphas[start : start + size] for start in range(0, len(alphas), size)]


def select_alpha(
    alphas: np.ndarray, scores: np.ndarray, target_count: int, refit: RefitFunction
) -> AlphaSelection:
    """Fit with the first alpha of highest score; `scores` may have a column for each target."""
    if np.count_nonzero(is_nan := np.isnan(scores)):
        if is_nan.all(axis=0).any():
            raise ValueError("Every alpha's score is NaN; check `scoring` and `cv`.")
        scores = np.where(is_nan, -np.inf, scores)
    best = alphas[scores.argmax(axis=0)]
    return AlphaSelection(best, scores.max(axis=0), refit(np.full(target_count, best)))


def select_alpha_leave_one_out(
    problem: LinearProblem,
    alphas: np.ndarray,
    metric: ScoreFunction | None,
    per_target: bool,
    store_results: bool,
) -> AlphaSelection:
    """Choose by leave-one-out: by `metric`, or else by the mean weighted squared error.

    With `store_results`, the results hold those squared errors, or under a metric the predictions.
    """
    X, y, weights = problem[:3]
    n, d, t = X.row_count, X.column_count, y.column_count
    if (positive_weight_count := count_positive_weights(weights, n)) < 2:
        raise ValueError("Leave-one-out needs 2 or more samples of positive weight, got 1 sample.")
    if needs_rows := store_results or metric is not None:
        require_memory(16 * n * t * len(alphas), "a result for each row", "use fewer alphas")
    rss_parts, result_parts = [], []
    with configure_blas_threads(min(n, d)):
        if has_many_levels(X, MAX_STORED_ORDER):
            compute_errors = partial(compute_level_errors, LevelMoments(problem))
        elif positive_weight_count <= d + 1:
            compute_errors = partial(compute_dual_errors, problem)
        else:
            least_squares = MatrixEquations(problem, allow_float32=False)
            compute_errors = partial(
                compute_primal_errors, problem, least_squares, store_errors=needs_rows
            )
        for alpha_range in _split_alphas(alphas, t * (d + 64)):
            rss, results, refit = compute_errors(alpha_range)
            rss_parts.append(rss)
            result_parts.append(results if needs_rows else results[:, :, :0].copy())
    if len(rss_parts) > 1:
        rss, results = np.concatenate(rss_parts), np.concatenate(result_parts)
    if metric is None:
        scores = -rss / n if per_target else rss.sum(axis=1) / (-n * t)
        if store_results:
            results *= results
            results *= 1.0 if weights is None else weights
    else:
        y_true = y.copy_transposed()
        np.subtract(y_true, results, out=results)
        spans = [slice(k, k + 1) for k in range(t)] if per_target else [slice(t)]
        table = [
            [metric(y_true[span].T, predicted_path[span].T, weights) for span in spans]
            for predicted_path in results
        ]
        scores = np.array(table) if per_target else np.ravel(table)
    return select_alpha(alphas, scores, t, refit)._replace(
        results=results if store_results else None
    )


def select_alpha_by_folds(
    problem: LinearProblem, alphas: np.ndarray, folds: Folds, metric: str | ScoreFunction
) -> AlphaSelection:
    """Choose by the mean score over the folds. One of `METRICS` needs only their moments."""
    X, y, weights = problem[:3]
    is_wide, t = X.column_count > X.row_count, y.column_count
    with configure_blas_threads(min(X.row_count, X.column_count)):
        reduced = _compute_row_coordinates(problem, alphas.min()) if is_wide else X
        scores, groups = np.zeros(len(alphas)), split_targets(t, d := reduced.column_count)
        for group in groups:
            y_group = y if len(groups) == 1 else y.slice_columns(group.start, group.stop)
            Xy = reduced.concatenate_columns(y_group)
            moments = FoldMoments.from_rows(Xy, weights, folds)
            scorer = (
                metric
                if isinstance(metric, str)
                else partial(_score_predictions, metric, Xy, weights, folds)
            )
            scores += _score_folds(moments, d, alphas, problem.fit_intercept, scorer) * (
                y_group.column_count / t
            )
    if is_wide or len(groups) > 1:
        return select_alpha(alphas, scores, t, partial(refit_all_rows, problem, None))
    equations = make_normal_equations(moments.total.set_centering(problem.fit_intercept).moments, d)
    least_squares = MatrixEquations(problem, equations=equations)
    selection = select_alpha(alphas, scores, t, partial(refit_all_rows, problem, least_squares))
    return selection._replace(summary=moments.make_summaries())


def _score_folds(
    moments: FoldMoments,
    d: int,
    alphas: np.ndarray,
    fit_intercept: bool,
    metric: str | Callable[[int, Moments, np.ndarray], list[float]],
) -> np.ndarray:
    """Return the score of each alpha, averaged over the splits and the targets.

    A callable `metric` receives the index of a split, its training moments and a path.
    """
    splits, column_count = moments.splits, len(moments.total.eps)
    test_row_count = 0 if isinstance(metric, str) else moments.total.moments.count // len(splits)
    alpha_ranges = _split_alphas(alphas, (column_count + test_row_count) * (column_count - d))
    scores = np.zeros(len(alphas))
    for k, (train, test) in enumerate(splits):
        least_squares = SubsetEquations(train, d, fit_intercept)
        paths = (compute_ridge_path(least_squares, values).coef for values in alpha_ranges)
        train_moments = least_squares.subset.moments
        if isinstance(metric, str):
            rss = np.concatenate([test.compute_rss(train_moments, coef) for coef in paths])
            scores += compute_fold_score(metric, rss, test.moments)
        else:
            scores += np.hstack([metric(k, train_moments, coef) for coef in paths])
    return scores / len(splits)


def select_alpha_from_moments(
    folds: Summaries, d: int, alphas: np.ndarray, fit_intercept: bool, metric: str
) -> AlphaSelection:
    """Do `select_alpha_by_folds` on the moments of ``[X, y]``, where X has `d` columns."""
    total, scores = folds.total(), np.zeros(len(alphas))
    t = len(total.eps) - d
    with configure_blas_threads(d):
        for group in split_targets(t, d):
            moments = FoldMoments.from_summaries(folds.select_targets(d, group))
            fraction = (group.stop - group.start) / t
            scores += fraction * _score_folds(moments, d, alphas, fit_intercept, metric)

    def refit(alpha: np.ndarray) -> LinearSolution:
        return solve_linear_problem(
            LinearProblem.from_moments(total, alpha, fit_intercept)
        ).solution

    return select_alpha(alphas, scores, t, refit)


def _compute_row_coordinates(problem: LinearProblem, alpha: float) -> DesignMatrix:
    """Return X with d > n in a basis of its row space. Ridge is invariant to that rotation."""
    unweighted = problem._replace(weights=None)
    values, vectors = compute_row_spectrum(unweighted, center_features(unweighted), alpha)
    return as_matrix(vectors * np.sqrt(values))


def _score_predictions(
    metric: ScoreFunction,
    Xy: DesignMatrix,
    weights: np.ndarray | None,
    folds: Folds,
    k: int,
    train: Moments,
    coef: np.ndarray,
) -> list[float]:
    Xy, weights = select_weighted_rows(Xy, weights, folds.get_test_rows(k))
    d, y = len(coef), Xy.slice_columns(len(coef), Xy.column_count).copy_transposed().T
    n_alphas = coef.shape[1] // y.shape[1]
    prediction_at_origin = np.tile(train.mean[d:], n_alphas) - train.offset[:d] @ coef
    predicted = Xy.slice_columns(0, d).compute_product(
        coef, shift=train.origin[:d], offset=prediction_at_origin
    )
    return [metric(y, predicted_path, weights) for predicted_path in np.hsplit(predicted, n_alphas)]
