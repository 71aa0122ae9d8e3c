"""The lasso and the elastic net on wide or sparse X, by solving for a few columns at a time."""

import math

import numpy as np

from fastml._linalg.rounding import compute_relative_rounding
from fastml._linalg.solve import LinearSolution
from fastml._matrix.column_store import ColumnBlock, ColumnStore, make_column_store
from fastml._threading import limit_blas_threads
from fastml.moments.limits import MIN_MAGNITUDE
from fastml.objectives import Penalty
from fastml.optimize.result import warn_unconverged
from fastml.solvers.centering import CenteredTargets
from fastml.solvers.interface import LinearProblem

from .base import (
    GramRows,
    LassoSolver,
    PathProblem,
    PathResult,
    WorkingSetLimitError,
    compute_dual_gaps,
)
from .column_descent import SWEEPS_PER_CYCLE, descend_columns
from .dual_newton import solve_dual
from .quadratic import MIN_ACCURATE_PIVOT, QuadraticPath

_MIN_NEW_COLUMNS = 64
_GATHER_COST = 40  # of copying a column, relative to its share of a pass over X
_MAX_GRAM_ORDER, _MAX_DUAL_ORDER = 8192, 3000
# Correcting along small singular values disturbs the larger ones, which are then corrected again.
_CORRECTION_CUTOFFS = 1e-14, 1e-8, 1e-3
_DUAL_STEP_COUNT = 6  # typical of `solve_dual`
_MAX_CYCLES = 20_000  # of coordinate descent, for a working set beyond that order
# If a direct solve costs fewer cycles, coordinate descent is not tried.
_MIN_CYCLES, _MIN_INEXACT_CYCLES = 8, 3
_CYCLE_OVERHEAD_NS = 60_000
# Coordinate descent stops at violations of this fraction of the L1 penalty, plus rounding errors.
_TOLERANCE, _ROUNDING_TOLERANCE = 1e-8, 1e-14
_INEXACT_FRACTION = 0.05  # of the largest violation outside the working set
_FEW_VIOLATIONS = 0.05  # relative to the support; with fewer, the next solve is likely the last
_NO_INDICES = np.empty(0, np.intp)


class _WorkingSet:
    """The solution for one target, which is zero outside the columns `indices`.

    The set holds the support, and the columns whose correlations are nearest to the penalty. After
    each solve, a pass over X checks the optimality conditions of all others.
    """

    def __init__(
        self,
        store: ColumnStore,
        y: np.ndarray,
        penalty: Penalty,
        initial_coef: np.ndarray | None,
        max_size: int,
    ) -> None:
        self._store, self._y, self._penalty, self._max_size = store, y, penalty, max_size
        weights = penalty.feature_weights
        self._weights = np.ones(store.shape[1]) if weights is None else weights
        self.indices, self.coef, self.residual = _NO_INDICES, np.empty(0), self._y
        self._block: ColumnBlock | None = None
        # Of the last direct solve. The first columns of the block are its columns `_known`.
        self._gram, self._known = np.empty((0, 0)), _NO_INDICES
        self._is_ill_conditioned = False
        self._quadratic: QuadraticPath | None = None
        self.iteration_count, self.is_converged = 0, True
        if initial_coef is not None:
            support = np.flatnonzero(initial_coef > 0 if penalty.positive else initial_coef)
            if len(support):
                block = self._replace_columns(_NO_INDICES, support)
                self.coef = initial_coef[support] * (block.squared_norms > 0)
                self.residual = self._y - block.compute_product(self.coef)
        self.correlations = store.compute_correlations(self.residual)

    def solve_multiple(self, multiple: float) -> None:
        """Minimize half the RSS plus `multiple` times the penalty."""
        l1, is_solved = multiple * self._penalty.l1 * self._weights, self._block is None
        self.iteration_count, self.is_converged = 0, True
        while True:
            violations = (
                self.correlations if self._penalty.positive else abs(self.correlations)
            ) - l1
            retained_violations = violations[self.indices]
            violations[self.indices] = -np.inf
            if violation_count := np.count_nonzero(violations > 0):
                self._update_columns(violations, retained_violations)
            elif is_solved:
                return
            is_exact = violation_count <= _FEW_VIOLATIONS * np.count_nonzero(self.coef)
            slack = 0.0 if is_exact else _INEXACT_FRACTION * violations.max()
            is_solved = self._solve_columns(multiple, slack)
            self.correlations = self._store.compute_correlations(self.residual)

    def _update_columns(self, violations: np.ndarray, retained_violations: np.ndarray) -> None:
        """Add the columns of largest `violations`, and remove the zeros of largest margin."""
        support_size = int(np.count_nonzero(self.coef))
        violation_count = int(np.count_nonzero(violations > 0))
        retained = self._find_retained_columns(retained_violations, support_size // 4)
        n, d = self._store.shape
        min_count = max(min(d // _GATHER_COST, n // 2), _MIN_NEW_COLUMNS)
        required_count = min(max(support_size, min_count), violation_count)
        if len(retained) + required_count > self._max_size:
            raise WorkingSetLimitError
        new_count = max(
            required_count, min(violation_count, support_size // 4) + _MIN_NEW_COLUMNS // 2
        )
        new_count = min(new_count, len(violations) - len(self.indices))
        self._replace_columns(retained, _find_largest(violations, new_count))

    def _find_retained_columns(self, violations: np.ndarray, zero_count: int) -> np.ndarray:
        """Return the support, any violators, and the `zero_count` zeros nearest to violation."""
        priorities = np.where(self.coef == 0, violations, np.inf)
        size = int(np.count_nonzero(priorities >= 0)) + max(zero_count, _MIN_NEW_COLUMNS)
        return _find_largest(priorities, min(size, len(priorities)))

    def _replace_columns(self, retained: np.ndarray, new_indices: np.ndarray) -> ColumnBlock:
        self.indices = np.concatenate([self.indices[retained], new_indices])
        self.coef = np.concatenate([self.coef[retained], np.zeros(len(new_indices))])
        self._block = self._store.gather_columns(self.indices, self._block, retained)
        self._known = self._known[retained[retained < len(self._known)]]
        return self._block

    def _solve_columns(self, multiple: float, slack: float) -> bool:
        """Solve on the working set. Return False if a violation of up to `slack` may remain."""
        block, penalty, weights = self._block, self._penalty, self._weights[self.indices]
        assert block is not None
        l1, l2 = multiple * penalty.l1 * weights, 2 * multiple * penalty.l2 * weights
        penalties, n = (l1, l2, penalty.positive), len(self._y)

        def descend(coef: np.ndarray, residual: np.ndarray, max_cycles: int) -> bool:
            rounding = _ROUNDING_TOLERANCE * np.sqrt(block.squared_norms) * np.linalg.norm(self._y)
            tolerances = np.maximum(_TOLERANCE * l1 + rounding, slack)
            self.coef, cycle_count, is_converged = descend_columns(
                block, coef, residual, penalties, tolerances, max_cycles
            )
            self.iteration_count += cycle_count * SWEEPS_PER_CYCLE
            return is_converged

        is_too_large = len(weights) > _MAX_GRAM_ORDER
        cycle_ns, direct_ns, dual_ns = self._estimate_costs(block)
        max_cycles = _MAX_CYCLES if is_too_large else int(direct_ns / cycle_ns)
        is_solved = False
        if n <= _MAX_DUAL_ORDER and dual_ns < direct_ns and l2.all():
            is_solved = descend(self.coef, self.residual, max(int(dual_ns / cycle_ns), 1))
            self.residual = self._y - block.compute_product(self.coef)
            coef = None if is_solved else solve_dual(block, self._y, self.residual, penalties)
            if coef is not None:  # the next descent verifies it
                self.coef, self.residual = coef, self._y - block.compute_product(coef)
        is_affordable = max_cycles >= (_MIN_INEXACT_CYCLES if slack else _MIN_CYCLES)
        if not is_solved and (is_too_large or (is_affordable and not self._is_ill_conditioned)):
            is_solved = descend(self.coef, self.residual, max_cycles)
        if is_solved or is_too_large:
            self.is_converged = is_solved
            self.residual = self._y - block.compute_product(self.coef)
        else:
            self._solve_directly(block, multiple)
        return not (slack and is_solved)

    def _estimate_costs(self, block: ColumnBlock) -> tuple[float, float, float]:
        """Return the nanoseconds of a cycle of descent, a direct solve and a dual solve."""
        size, n, entry_count = len(self.indices), len(self._y), len(block.entries[2])
        max_support_size = size if self._penalty.l2 else min(size, n)
        support_size = (np.count_nonzero(self.coef) + max_support_size) / 2
        new_count = size - len(self._known)
        unfactored_fraction = 1.0 if self._penalty.l2 else min(0.1 + 3 * new_count / size, 1.0)
        direct_ns = 3 * size**2 + 0.04 * support_size**3 * unfactored_fraction
        is_dense = entry_count == size * n
        product_ns = entry_count * (0.025 if is_dense else entry_count / (size * n))
        dual_ns = _DUAL_STEP_COUNT * (n * product_ns + n * n * (10 + 0.01 * n) + 1e6)
        sweep_ns = 10 * size + 2 * n + entry_count * (0.15 if is_dense else 1)
        cycle_ns = SWEEPS_PER_CYCLE * sweep_ns + _CYCLE_OVERHEAD_NS
        return cycle_ns, direct_ns + new_count * product_ns, dual_ns

    def _solve_directly(self, block: ColumnBlock, multiple: float) -> None:
        size, known = len(self.indices), self._known
        if self._quadratic is None or not size == len(known) == len(self._gram):
            gram, count = np.empty((size, size)), len(known)
            gram[:count, :count] = self._gram[known].take(known, axis=1)
            gram[count:] = block.compute_gram(count)
            gram[:count, count:] = gram[count:, :count].T
            penalty = _select_features(self._penalty, self.indices)
            linear = block.compute_transpose_product(self._y)
            previous, self._quadratic = (
                self._quadratic,
                QuadraticPath(gram, linear, penalty),
            )
            if previous is not None:
                self._quadratic.reuse_factor(previous, known)
            self._gram, self._known = gram, np.arange(size)
        solver, multiples = self._quadratic, np.array([multiple])
        solver.set_coef(self.coef)
        solver.solve_multiples(multiples)
        self._is_ill_conditioned = solver.min_pivots[0] < MIN_ACCURATE_PIVOT
        if self._is_ill_conditioned:
            self._refine_solution(block, solver, multiples)
        else:
            self.coef = solver.coefs[0]
            self.residual = self._y - block.compute_product(self.coef)
        self.iteration_count += int(solver.iteration_counts[0])

    def _refine_solution(
        self, block: ColumnBlock, solver: QuadraticPath, multiples: np.ndarray
    ) -> None:
        store, root = self._store, block.compute_root(self._y)
        norms = np.sqrt(np.where(block.squared_norms, block.squared_norms, store.total_weight))
        eps, origin = store.eps[self.indices], store.origin[self.indices]
        rounding = compute_relative_rounding(eps, origin, norms / math.sqrt(store.total_weight))
        solver.refine_solutions(multiples, root, rounding)
        self.coef = solver.coefs[0]
        residual = self._y - block.compute_product(self.coef)
        # Rounding the coefficients disturbs the residual enough to hide violations. Restore its
        # known correlations with the support.
        support, correction = np.flatnonzero(self.coef), np.zeros(len(norms))
        vectors, values, _ = np.linalg.svd(root[support] / norms[support, None], False)
        for cutoff in _CORRECTION_CUTOFFS:
            errors = (block.compute_transpose_product(residual) - solver.correlations[0]) / norms
            gains = np.where(values > cutoff, values, np.inf) ** -2
            correction[support] = vectors @ (gains * (errors[support] @ vectors)) / norms[support]
            residual -= block.compute_product(correction)
        self.residual = residual


def _find_largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return the increasing indices of the `count` largest `values`; ties go to the first."""
    if count == len(values):
        return np.arange(count)
    threshold = np.partition(values, -count)[-count]
    is_selected = values > threshold
    is_selected[np.flatnonzero(values == threshold)[: count - np.count_nonzero(is_selected)]] = True
    return np.flatnonzero(is_selected)


def _select_features(penalty: Penalty, indices: np.ndarray) -> Penalty:
    if penalty.feature_weights is None:
        return penalty
    weights = penalty.feature_weights[indices]
    return Penalty(penalty.l2, penalty.l1, feature_weights=weights, positive=penalty.positive)


class _ColumnProblem(PathProblem):
    def __init__(self, problem: LinearProblem, max_size: int) -> None:
        self._targets, self._max_size = CenteredTargets(problem), max_size
        if not abs(self._targets.values).max() < 1 / MIN_MAGNITUDE:
            raise problem.y.make_magnitude_error(is_overflow=True)
        self._y = np.zeros(problem.y.shape[::-1])
        rows = slice(None) if problem.weights is None else problem.weights > 0
        self._y[:, rows] = self._targets.values.T
        self._store = make_column_store(problem.X, problem.weights, problem.fit_intercept)
        self.total_weight = self._store.total_weight
        self.sums_of_squares = np.vecdot(self._y, self._y)

    def compute_correlations(self, target: int = 0) -> np.ndarray:
        return self._store.compute_correlations(self._y[target])

    def select_gram_rows(self, indices: np.ndarray) -> GramRows:
        block = self._store.gather_columns(indices, None, _NO_INDICES)

        def multiply_rows(coef: np.ndarray) -> np.ndarray:
            return self._store.compute_block_correlations(block.compute_product(coef))

        return GramRows(block.compute_gram(0), multiply_rows)

    @limit_blas_threads()
    def solve_path(
        self,
        penalty: Penalty,
        alphas: np.ndarray,
        initial_coef: np.ndarray | None = None,
        target: int = 0,
    ) -> PathResult:
        store, targets = self._store, self._targets
        working_set = _WorkingSet(store, self._y[target], penalty, initial_coef, self._max_size)
        coefs = np.zeros((len(alphas), store.shape[1]))
        rss, dual_gaps, iteration_counts = np.empty((3, len(alphas)))
        for k, alpha in enumerate(alphas.tolist()):
            working_set.solve_multiple(alpha / 2)
            coefs[k, working_set.indices] = working_set.coef
            rss[k] = working_set.residual @ working_set.residual
            iteration_counts[k], span = max(working_set.iteration_count, 1), slice(k, k + 1)
            dual_gaps[span] = compute_dual_gaps(
                penalty, alphas[span], coefs[span], working_set.correlations[None], rss[span]
            )
            if not working_set.is_converged:
                gap, advice = dual_gaps[k] / (2 * self.total_weight), "Increase alpha."
                warn_unconverged(
                    "Coordinate descent",
                    working_set.iteration_count,
                    gap,
                    advice,
                    measure="duality gap",
                )
        prediction = targets.origin[target] + (targets.offset[target] - coefs @ store.offset)
        solution = LinearSolution.from_origin(coefs.T, rss, store.origin, prediction)
        return PathResult(solution, dual_gaps, iteration_counts)


class WorkingSetSolver(LassoSolver):
    """Never forms the d x d Gram matrix. Returns None if it needs over `max_fraction` of X."""

    name = "working_set"

    def __init__(self, max_fraction: float = 1.0) -> None:
        self._max_fraction = max_fraction

    def supports_problem(self, problem: LinearProblem) -> bool:
        return problem.moments is None and super().supports_problem(problem)

    def estimate_cost(self, problem: LinearProblem) -> float:
        return (25 * problem.X.estimate_cost("product") + 1e6) * len(problem.alpha)

    def prepare_problem(self, problem: LinearProblem) -> PathProblem:
        return _ColumnProblem(problem, math.ceil(self._max_fraction * problem.X.column_count))
