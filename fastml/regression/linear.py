"""Least squares and ridge regression."""

from dataclasses import dataclass, field

import numpy as np

from fastml._data import ArrayLike, MatrixLike, as_matrix, as_targets, as_weights
from fastml._data.sources import BatchStatistics, as_source
from fastml._errors import make_parameter_error
from fastml._matrix import DesignMatrix
from fastml._serialization import Versioned
from fastml.moments import FactoredMoments
from fastml.moments.factoring import reduce_regression_batch
from fastml.solvers import LinearProblem, SolverResult, solve_linear_problem
from fastml.solvers.interface import NONNEGATIVE_RIDGE, RIDGE, SolveFunction
from fastml.solvers.statistics import InferenceStatistics


@dataclass(frozen=True, eq=False)
class LinearFit(Versioned):
    """The result of `linear_fit`, in float64.

    Attributes
    ----------
    coef : (d,) or (t, d) array
        The coefficients; a row for each target if y is 2-D.
    intercept : float or (t,) array
    rss : float or (t,) array
        The weighted residual sum of squares, without the penalty.
    rank : int or None
        The number of independent directions solved for. Without a penalty, that is the
        rank of the centered X. It is None if a large sparse X was solved by iteration.
    root : array
        A small matrix which, without a penalty, has the nonzero singular values of the
        centered, weighted X.
    origin : (d,) array
    level : (t,) array
        A point near the rows of X, and the prediction there. If X is far from zero,
        ``(X - origin) @ coef.T + level`` keeps digits that the intercept loses.
    evidence : dict or None
        The statistics for the estimators' `summary`. A penalized, constrained or wide fit
        has none.
    summary : FactoredMoments or None
        The moments from which the estimators' `partial_fit` continues, if `evidence` is None.
    """

    coef: np.ndarray
    intercept: float | np.ndarray
    rss: float | np.ndarray
    rank: int | None
    root: np.ndarray = field(repr=False)
    origin: np.ndarray = field(repr=False)
    level: np.ndarray = field(repr=False)
    evidence: InferenceStatistics | None = field(default=None, repr=False)
    summary: FactoredMoments | None = field(default=None, repr=False)


def linear_fit(
    X: MatrixLike,
    y: ArrayLike | None = None,
    *,
    alpha: ArrayLike = 0.0,
    fit_intercept: bool = True,
    sample_weight: ArrayLike | None = None,
    positive: bool = False,
) -> LinearFit:
    """Minimize ``sum(w * (y - X @ coef - intercept)**2) + alpha * sum(coef**2)``.

    Well-conditioned data is read once. Other data is read again until the answer is
    accurate. With dependent columns, the coefficients have minimum norm.

    Parameters
    ----------
    X : (n, d) array, table or sparse matrix, or a source of batches
    y : (n,) or (n, t) array or table
    alpha : float or (t,) array
        The ridge penalty. The intercept is not penalized.
    fit_intercept : bool
    sample_weight : (n,) array, optional
        The w above.
    positive : bool
        Whether to constrain the coefficients to be nonnegative.

    Returns
    -------
    LinearFit

    Examples
    --------
    >>> from fastml import linear_fit
    >>> fit = linear_fit([[0], [1], [1]], [0, 1, 2])
    >>> fit.coef, round(fit.rss, 12)
    (array([1.5]), 0.5)
    """
    if source := as_source(X, y, sample_weight):
        check_penalties(alpha)
        return fit_linear_from_statistics(
            source.reduce_batches(reduce_regression_batch), alpha, fit_intercept, positive
        )
    return fit_linear_from_matrix(
        as_matrix(X, sparse=True), y, alpha, fit_intercept, sample_weight, positive
    )


def make_problem(
    X: DesignMatrix,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None,
    fit_intercept: bool,
    alpha: float = 0.0,
) -> LinearProblem:
    """Validate y and `sample_weight`, and return least squares with the L2 penalty `alpha`."""
    targets, weights = as_targets(y, X.row_count), as_weights(sample_weight, X.row_count)
    alphas = np.full(targets.column_count, alpha, np.float64)
    return LinearProblem(X, targets, weights, alphas, bool(fit_intercept))


def fit_linear_from_matrix(
    X: DesignMatrix,
    y: ArrayLike | None,
    alpha: ArrayLike,
    fit_intercept: bool,
    sample_weight: ArrayLike | None,
    positive: bool,
    *,
    solve: SolveFunction = solve_linear_problem,
) -> LinearFit:
    """Do `linear_fit` on a validated X."""
    targets = as_targets(y, X.row_count)
    weights = as_weights(sample_weight, X.row_count)
    alphas = _broadcast_alpha(alpha, targets.column_count)
    penalty = NONNEGATIVE_RIDGE if positive else RIDGE
    problem = LinearProblem(X, targets, weights, alphas, bool(fit_intercept), penalty)
    return _make_linear_fit(solve(problem), targets.ndim == 1)


def fit_linear_from_statistics(
    statistics: BatchStatistics, alpha: ArrayLike, fit_intercept: bool, positive: bool
) -> LinearFit:
    """Do `linear_fit` on the merged results of `reduce_regression_batch`."""
    alphas = _broadcast_alpha(alpha, len(statistics.summary.eps) - statistics.column_count)
    penalty = NONNEGATIVE_RIDGE if positive else RIDGE
    problem = LinearProblem.from_moments(statistics.summary, alphas, bool(fit_intercept), penalty)
    return _make_linear_fit(solve_linear_problem(problem), statistics.flat_y)


def _make_linear_fit(result: SolverResult, flat_y: bool) -> LinearFit:
    coef, intercept, rss, origin, prediction = result.solution
    fields = result.rank, result.gram_factor, origin, prediction, result.statistics, result.moments
    if flat_y:
        return LinearFit(coef[:, 0], float(intercept[0]), float(rss[0]), *fields)
    return LinearFit(np.ascontiguousarray(coef.T), intercept, rss, *fields)


def check_penalties(alpha: object) -> np.ndarray:
    """Return alpha as an array, which must be finite and nonnegative."""
    values = np.asarray(alpha).ravel()
    if values.dtype.kind not in "iuf" or not all(0 <= value < np.inf for value in values.tolist()):
        raise make_parameter_error("alpha", "finite and at least 0", alpha)
    return values


def _broadcast_alpha(alpha: ArrayLike, target_count: int) -> np.ndarray:
    values = check_penalties(alpha)
    if len(values) not in (1, target_count):
        raise ValueError(
            "Number of targets and number of penalties do not correspond: "
            f"alpha has {len(values)} values, but y has {target_count} targets."
        )
    return values.astype(np.float64).repeat(target_count // len(values))
