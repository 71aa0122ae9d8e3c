"""The choice of solvers for a `LinearProblem`, and the loop that tries them."""

__lazy_modules__ = [
    "fastml.solvers.descent",
    "fastml.solvers.lasso.selection",
    "fastml.solvers.newton",
    "fastml.solvers.newton.huber",
]

from collections.abc import Sequence

import numpy as np

from fastml._errors import MagnitudeError, warn_caller
from fastml._matrix import DesignMatrix
from fastml.moments.factored import MAX_STORED_ORDER
from fastml.objectives import ResidualLoss, ScaledHuberLoss

from .categorical_gram import CategoricalGramSolver, is_unweighted_one_hot
from .conjugate_gradient import ConjugateGradientSolver
from .descent import DescentOptions, LBFGSSolver, PiecewiseLinearSolver
from .dual import DualSolver
from .interface import LinearProblem, Solver, SolverResult
from .lasso.selection import GRAM_LASSO, select_lasso_solvers
from .level_elimination import LevelEliminationSolver
from .level_iteration import LevelIterationSolver
from .newton import NewtonOptions, NewtonSolver
from .newton.huber import HuberNewtonSolver
from .nonnegative import NonnegativeSolver
from .normal_equations import NormalEquationsSolver
from .preprocessing import convert_moments_to_rows, drop_empty_columns, rescale_problem
from .row_space import RowSpaceSolver

# Up to this many columns, the normal equations are cheap even if d > n, and more accurate than
# the row space on ill-conditioned data.
_MAX_SMALL_COLUMNS = 128
# A sparse X is always solved directly up to this many columns; a one-hot X up to the second limit.
_MAX_DIRECT_COLUMNS, _MAX_DIRECT_ONE_HOT_COLUMNS = 256, 1024
_MAX_DIRECT_ORDER = 8192  # of a Gram matrix of a sparse X that may be factored


def solve_linear_problem(
    problem: LinearProblem,
    initial_coef: np.ndarray | None = None,
    solvers: Sequence[Solver] | None = None,
) -> SolverResult:
    """Return the result of the first of `solvers` that converges, or else of the last.

    By default, `problem` is preprocessed and `select_solvers` chooses the solvers. A caller
    that passes `solvers` validates y and reports nonconvergence itself, in its own terms.
    """
    uses_defaults = solvers is None
    if solvers is None:
        if not isinstance(problem.loss, ResidualLoss):  # which accepts any y
            problem.loss.validate_target(problem.y.copy_transposed()[0])
        n, d = problem.shape
        if d > n and d > _MAX_SMALL_COLUMNS:
            reduce = drop_empty_columns if problem.moments is None else convert_moments_to_rows
            if reduction := reduce(problem):
                return reduction.restore_result(solve_linear_problem(reduction.problem))
        solvers = select_solvers(problem)
    result = None
    for solver in solvers:
        try:
            result = solver.solve_problem(problem, initial_coef)
        except MagnitudeError:
            is_rescalable = problem.moments is None and problem.column_scales is None
            if not (is_rescalable and solver.supports_column_scales):
                raise
            reduction = rescale_problem(problem)
            result = reduction.restore_result(
                solve_linear_problem(reduction.problem, None, [solver])
            )
        if result is not None and result.converged:
            return result
    if result is None:
        raise ValueError(
            f"No solver supports loss={problem.loss!r} with penalty={problem.penalty!r}"
            f"{'' if problem.offset is None else ' and an offset'}, for X of shape {problem.shape}."
        )
    if result.optimization:
        if uses_defaults:
            result.optimization.warn_if_unconverged(f"The {result.solver_name} solver")
        return result
    warn_caller(
        f"Least squares did not converge: the gradient norm is {result.gradient_ratio:.3g} times "
        "its tolerance. Use a larger ridge penalty.",
        RuntimeWarning,
    )
    return result


def solve_by_normal_equations(problem: LinearProblem) -> SolverResult:
    """Solve `problem` by factoring its d x d Gram matrix, whatever the cost."""
    return solve_linear_problem(problem, None, [_NORMAL_EQUATIONS])


_NORMAL_EQUATIONS = NormalEquationsSolver()
_WIDE_NORMAL_EQUATIONS = NormalEquationsSolver(supports_inference=False)
_DUAL, _CATEGORICAL_GRAM = DualSolver(), CategoricalGramSolver()
_LEVEL_ELIMINATION, _LEVEL_ITERATION = LevelEliminationSolver(), LevelIterationSolver()
_ROW_SPACE = RowSpaceSolver(solve_by_normal_equations)
_NONNEGATIVE = NonnegativeSolver(solve_linear_problem, solve_by_normal_equations)
_CONJUGATE_GRADIENT = ConjugateGradientSolver(solve_by_normal_equations)


def select_solvers(
    problem: LinearProblem, descent: DescentOptions | NewtonOptions | None = None
) -> list[Solver]:
    """Return the solvers that support `problem`, in the order in which to try them.

    Passing `descent` options selects that kind of descent even for least squares.
    """
    # The conditions are ordered so that least squares imports none of the lazy modules.
    has_kernel = isinstance(problem.loss, ResidualLoss) and problem.offset is None
    if not has_kernel or (descent is not None and isinstance(descent, NewtonOptions)):
        newton_class = (
            HuberNewtonSolver if isinstance(problem.loss, ScaledHuberLoss) else NewtonSolver
        )
        newton = newton_class(descent if isinstance(descent, NewtonOptions) else None)
        return [newton] if newton.supports_problem(problem) else []
    if not descent and problem.penalty.l1 and GRAM_LASSO.supports_problem(problem):
        return [*select_lasso_solvers(problem)]
    if descent or problem.source or not problem.is_least_squares:
        return _select_descent_solver(problem, descent or DescentOptions())
    n, d = problem.shape
    candidates: Sequence[Solver]
    if d > _MAX_DIRECT_COLUMNS and _CONJUGATE_GRADIENT.supports_problem(problem):
        is_table = problem.X.list_categorical_blocks()
        candidates = _order_table_solvers(problem) if is_table else _order_sparse_solvers(problem)
    elif d <= n or problem.moments is not None:
        candidates = (_NORMAL_EQUATIONS,)
    elif d <= _MAX_SMALL_COLUMNS:
        candidates = _DUAL, _WIDE_NORMAL_EQUATIONS
    else:
        candidates = _DUAL, _ROW_SPACE, _NONNEGATIVE, _WIDE_NORMAL_EQUATIONS
    return [solver for solver in candidates if solver.supports_problem(problem)]


def reports_rank(X: DesignMatrix, is_unweighted_unconstrained: bool) -> bool:
    """Return True for the input types whose rank an estimator exposes.

    For other sparse input, whether a solver finds the rank depends on estimated costs.
    """
    n, d = X.shape
    if d <= _MAX_DIRECT_COLUMNS or X.is_cheap_to_densify:
        return True
    if X.list_categorical_blocks():
        return d <= min(n, _MAX_DIRECT_ONE_HOT_COLUMNS)
    if d <= n:
        return is_unweighted_unconstrained and X.is_indicator
    columns = X.find_nonempty_columns()
    return columns is not None and len(columns) <= _MAX_DIRECT_COLUMNS


def _select_descent_solver(problem: LinearProblem, options: DescentOptions) -> list[Solver]:
    """Return at most one solver: L-BFGS is no fallback for the interior-point method."""
    for solver_class in PiecewiseLinearSolver, LBFGSSolver:
        if (solver := solver_class(options, solve_linear_problem)).supports_problem(problem):
            return [solver]
    return []


def _order_table_solvers(problem: LinearProblem) -> list[Solver]:
    """Return the solvers for categorical codes by cost, and then those for any sparse X."""
    n, d = problem.shape
    # A small table keeps the statistics for `partial_fit` and, if unpenalized, for inference.
    if d <= min(n, MAX_STORED_ORDER if problem.alpha.any() else _MAX_DIRECT_ONE_HOT_COLUMNS):
        return [_NORMAL_EQUATIONS]
    candidates: list[Solver] = [_LEVEL_ELIMINATION, _LEVEL_ITERATION]
    if _LEVEL_ITERATION.estimate_cost(problem) < _LEVEL_ELIMINATION.estimate_cost(problem):
        candidates.reverse()
    if _LEVEL_ELIMINATION.supports_problem(problem):  # it always converges
        return candidates
    return candidates + _order_sparse_solvers(problem)


def _order_sparse_solvers(problem: LinearProblem) -> list[Solver]:
    """Return conjugate gradient, for as long as it is cheaper, and then the direct solvers."""
    n, d = problem.shape
    direct = _NORMAL_EQUATIONS if d <= n else _DUAL
    if min(n, d) > _MAX_DIRECT_ORDER or not direct.supports_problem(problem):
        return [_CONJUGATE_GRADIENT]
    candidates: list[Solver] = [_CATEGORICAL_GRAM, direct, _CONJUGATE_GRADIENT]
    if _is_small_one_hot(problem):
        return candidates
    max_cost = direct.estimate_cost(problem)
    iterative = ConjugateGradientSolver(solve_by_normal_equations, max_cost)
    if iterative.estimate_cost(problem) <= max_cost or (
        not _CATEGORICAL_GRAM.supports_problem(problem) and iterative.converges_early(problem)
    ):
        candidates.insert(0, iterative)
    return candidates


def _is_small_one_hot(problem: LinearProblem) -> bool:
    """Return True for an unpenalized one-hot fit that must keep the statistics for inference."""
    n, d = problem.shape
    is_small = d <= min(n, _MAX_DIRECT_ONE_HOT_COLUMNS)
    return is_small and not problem.alpha.any() and is_unweighted_one_hot(problem)
