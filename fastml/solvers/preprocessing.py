"""Transformations of a `LinearProblem` into an equivalent one, and of its result back."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastml._linalg.eigen_refinement import insert_zero_rows
from fastml._linalg.solve import LinearSolution
from fastml._matrix import DenseMatrix
from fastml._matrix.weight_statistics import compute_weight_statistics
from fastml.moments.limits import require_representable
from fastml.moments.rounding import convert_factor_to_matrix
from fastml.objectives import L2Penalty

from .interface import LinearProblem, SolverResult


class Reduction(NamedTuple):
    """An equivalent problem, and the map from its result to that of the original problem."""

    problem: LinearProblem
    restore_result: Callable[[SolverResult], SolverResult]


def drop_empty_columns(problem: LinearProblem) -> Reduction | None:
    """Remove the columns without entries, if they are the majority, as after feature hashing."""
    columns, d = problem.X.find_nonempty_columns(), problem.X.column_count
    if columns is None or not problem.is_ridge_on_rows:
        return None

    def restore_result(result: SolverResult) -> SolverResult:
        coef = insert_zero_rows(result.solution.coef, columns, d)
        origin = insert_zero_rows(result.solution.origin[:, None], columns, d)[:, 0]
        solution = result.solution._replace(coef=coef, origin=origin)
        return result._replace(solution=solution, statistics=None, moments=None)

    return Reduction(problem._replace(X=problem.X.select_columns(columns)), restore_result)


def convert_moments_to_rows(problem: LinearProblem) -> Reduction:
    """Replace the moments by the rows of their Gram factor, which are already centered."""
    moments, d = problem.moments, problem.X.column_count
    assert moments is not None
    gram_factor, origin, offset = moments.root(), moments.origins[0], moments.offsets[0]

    def restore_result(result: SolverResult) -> SolverResult:
        coef, rss = result.solution.coef, result.solution.rss
        prediction_at_origin = origin[d:] + (offset[d:] - offset[:d] @ coef)
        solution = LinearSolution.from_origin(coef, rss, origin[:d], prediction_at_origin)
        return result._replace(solution=solution, statistics=None, moments=None)

    X = convert_factor_to_matrix(
        gram_factor[:, :d], moments.eps[:d], origin[:d], moments.weights.item()
    )
    y = DenseMatrix([gram_factor[:, d:]])
    return Reduction(problem._replace(X=X, y=y, fit_intercept=False, moments=None), restore_result)


def rescale_problem(problem: LinearProblem) -> Reduction:
    """Scale X, y and the weights to about 1, for data whose squares leave the float64 range."""
    (X, x_scales), (y, y_scales) = problem.X.rescale_columns(), problem.y.rescale_columns()
    weight_scale = 1.0 if problem.weights is None else problem.weights.max()
    weights = None if problem.weights is None else problem.weights / weight_scale
    max_alpha, penalty = problem.alpha.max(), problem.penalty
    sqrt_penalty = np.sqrt(max_alpha * penalty.l2) / np.sqrt(weight_scale)
    if penalty.feature_weights is not None:
        sqrt_penalty = sqrt_penalty * np.sqrt(penalty.feature_weights)
    # A penalty that would overflow is capped. The coefficient is then inversely proportional to
    # the penalty, so multiplying by `cap_correction` undoes the cap.
    capped_scales = np.maximum(x_scales, 1e-50 * sqrt_penalty)
    cap_correction = (x_scales / capped_scales)[:, None]

    def restore_result(result: SolverResult) -> SolverResult:
        coef, intercept, rss, origin, prediction_at_origin = result.solution
        with np.errstate(over="ignore"):  # the exact values may be out of range
            rss = rss * weight_scale * y_scales * y_scales
            coef = coef * cap_correction * y_scales / capped_scales[:, None]
        require_representable(coef, "the coefficients")
        solution = LinearSolution(
            coef, intercept * y_scales, rss, origin * x_scales, prediction_at_origin * y_scales
        )
        norm_scales = x_scales[result.factor_columns] * np.sqrt(weight_scale)
        gram_factor = result.gram_factor * norm_scales
        if (statistics := result.statistics) is not None:
            if statistics["column_sums"] is not None:
                statistics["column_sums"] = statistics["column_sums"] * weight_scale * x_scales
            statistics |= {
                "coef": coef.copy(),
                "intercept": solution.intercept.copy(),
                "origin": solution.origin,
                "level": solution.prediction_at_origin,
                "offset": statistics["offset"] * x_scales,
                "residual_norm": statistics["residual_norm"] * np.sqrt(weight_scale) * y_scales,
                "weight": statistics["weight"] * weight_scale,
                "weight_statistics": compute_weight_statistics(problem.weights),
                "lengths": statistics["lengths"] * norm_scales,
                "root": gram_factor,
            }
        return result._replace(solution=solution, gram_factor=gram_factor, statistics=statistics)

    feature_weights = (sqrt_penalty / capped_scales) ** 2
    penalty = L2Penalty(1.0, feature_weights=feature_weights, positive=penalty.positive)
    alpha = problem.alpha / (max_alpha or 1.0)
    rescaled = LinearProblem(
        X, y, weights, alpha, problem.fit_intercept, penalty, column_scales=x_scales
    )
    return Reduction(rescaled, restore_result)
