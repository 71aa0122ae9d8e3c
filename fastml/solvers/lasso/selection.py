"""The choice between the Gram matrix and a working set."""

from fastml.solvers.interface import LinearProblem

from .base import LassoSolver
from .gram import GramLassoSolver
from .working_set import WorkingSetSolver

GRAM_LASSO, _WORKING_SET = GramLassoSolver(), WorkingSetSolver()
# With more of a tall, dense X in the working set, copying it costs more than the Gram matrix. The
# limit is lower if the Gram matrix is nearly as cheap, since the work up to the limit is wasted.
_MAX_FRACTION, _FRACTION_PER_COST_RATIO = 0.5, 1 / 6
_MAX_SMALL_COLUMNS = 128
_MAX_PATH_GRAM_ORDER = 2048  # above it, the Gram matrices of the folds may be larger than X


def select_lasso_solvers(problem: LinearProblem) -> list[LassoSolver]:
    """Return the solvers for one alpha, in the order in which to try them."""
    n, d = problem.shape
    if d <= _MAX_SMALL_COLUMNS or problem.moments is not None:
        return [GRAM_LASSO]
    cost_ratio = GRAM_LASSO.estimate_cost(problem) / _WORKING_SET.estimate_cost(problem)
    if cost_ratio < 1:
        return [GRAM_LASSO]
    if d > n or not problem.X.is_cheap_to_densify:
        return [_WORKING_SET]
    return [WorkingSetSolver(min(_FRACTION_PER_COST_RATIO * cost_ratio, _MAX_FRACTION)), GRAM_LASSO]


def select_path_solver(problem: LinearProblem) -> LassoSolver:
    """Return the solver for many alphas, among which a Gram matrix shares its cost."""
    n, d = problem.shape
    is_small = d <= max(_MAX_PATH_GRAM_ORDER // 2, min(n, _MAX_PATH_GRAM_ORDER))
    is_compact = is_small or 8 * d * d <= problem.X.stored_count
    return GRAM_LASSO if is_compact or problem.moments is not None else _WORKING_SET
