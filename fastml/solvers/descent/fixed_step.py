"""Gradient descent with a fixed step size, on all the rows or on mini-batches."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtrs

from fastml._kernels.optimize import stochastic
from fastml._kernels.optimize.stochastic import APPLIED_PENALTY, MODEL
from fastml._kernels.strided_blocks import describe_blocks
from fastml._matrix import DenseMatrix
from fastml._threading import SMALL_CHOLESKY, configure_blas_threads
from fastml.optimize.descent import minimize_fixed_step, run_iterations
from fastml.solvers.interface import LinearProblem

from .base import DescentOptions, DescentResult, DescentSolver
from .objective import LinearObjective

_COLUMNS_PER_PASS = 20  # a Gram matrix costs about one pass over X per this many columns
_MAX_COPIED_ENTRIES, _MIN_PIVOT = 2**24, 0.01  # limits of the row-space reduction
_ENTRIES_PER_CALL = 2**22  # a kernel returns this often, for Ctrl-C and to bound converted copies


def allocate_state(start: np.ndarray) -> np.ndarray:
    """Return the state of the stochastic kernels. Its last row is a workspace for sparse steps."""
    state = stochastic.allocate_aligned_rows(5, len(start) - 1)
    state[MODEL, : len(start)], state[APPLIED_PENALTY, : len(start) - 1] = start, 1
    return state


def run_dense_epoch(
    objective: LinearObjective,
    order: np.ndarray,
    run_steps: Callable[[np.ndarray, np.ndarray], None],
    batch_size: int = 1,
) -> None:
    """Call ``run_steps(blocks, indices)`` on the rows of `order`, in multiples of `batch_size`."""
    parts = list(objective.Xy.parts)
    if objective.weights is not None:
        parts.append(objective.weights[:, None])
    stored = [part for part in parts if isinstance(part, np.ndarray)]
    row_count = (
        max(_ENTRIES_PER_CALL // (objective.feature_count + 16) // batch_size, 1) * batch_size
    )
    for first in range(0, len(order), row_count):
        indices, arrays = order[first : first + row_count], stored
        if len(stored) < len(parts):
            arrays, indices = [part[indices] for part in parts], np.arange(len(indices))
        run_steps(describe_blocks(arrays, stochastic.gather_reader), indices)


@dataclass
class FixedStepSolver(DescentSolver):
    """One iteration visits each row once, in batches that `rng` shuffles if it is given."""

    name = "fixed_step"
    options: DescentOptions
    step_size: float
    momentum: float = 0.0
    batch_size: int | None = None
    rng: np.random.Generator | None = None

    def supports_problem(self, problem: LinearProblem) -> bool:
        has_rows = problem.source is None or self.batch_size is None
        return has_rows and not problem.penalty.l1 and super().supports_problem(problem)

    def minimize_objective(
        self, objective: LinearObjective, start: np.ndarray | None
    ) -> DescentResult:
        n, d, max_iter = objective.row_count, objective.feature_count, self.options.max_iter
        origin, max_order = np.zeros(d + 1), _COLUMNS_PER_PASS * max_iter
        is_wide = 2 * n < d and n * d <= _MAX_COPIED_ENTRIES and n <= max_order
        if is_wide and start is None and (reduction := _reduce_to_row_space(objective)):
            reduced, restore_parameters = reduction
            result = self.minimize_objective(reduced, None).optimization
            return DescentResult(replace(result, x=restore_parameters(result.x)), origin)
        start = origin if start is None else start
        evaluate = objective.add_l2_penalty(
            objective.make_squared_error(objective.compute_moments(), origin)
            if objective.loss.is_quadratic and d <= min(n, max_order)
            else objective.make_loss_function()
        )
        if self.batch_size is not None and self.batch_size < n:
            objective.require_finite(baseline_loss := evaluate(origin)[0])
            result = run_iterations(
                evaluate,
                start,
                self._make_epoch_function(objective, start, self.batch_size),
                max_iter=max_iter,
                tol=self.options.tol,
                baseline_loss=baseline_loss,
            )
            return DescentResult(result, origin)
        with configure_blas_threads(d, SMALL_CHOLESKY):
            result = minimize_fixed_step(
                evaluate,
                start,
                self.step_size,
                momentum=self.momentum,
                max_iter=max_iter,
                tol=self.options.tol,
            )
        if not np.isfinite(result.loss):  # distinguish invalid data from divergence
            objective.require_finite(evaluate(origin)[0])
        return DescentResult(result, origin)

    def _make_epoch_function(
        self, objective: LinearObjective, start: np.ndarray, batch_size: int
    ) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        n, d, loss = objective.row_count, objective.feature_count, objective.loss
        state, block = allocate_state(start), stochastic.allocate_block(d)
        options, intercept_scale = (d, loss.kernel_code, batch_size), float(objective.fit_intercept)
        l2_per_row = 2 * objective.penalty.l2 / n
        hyperparameters = intercept_scale, loss.epsilon, self.step_size, self.momentum, l2_per_row

        def run_steps(blocks: np.ndarray, indices: np.ndarray) -> None:
            stochastic.run_batch_steps(blocks, indices, options, hyperparameters, state, block)

        def run_epoch(_x: np.ndarray, _gradient: np.ndarray) -> np.ndarray:
            order = self.rng.permutation(n) if self.rng else np.arange(n)
            run_dense_epoch(objective, order, run_steps, batch_size)
            return state[MODEL, : d + 1].copy()

        return run_epoch


def _reduce_to_row_space(
    objective: LinearObjective,
) -> tuple[LinearObjective, Callable[[np.ndarray], np.ndarray]] | None:
    """Return `objective` in an orthonormal basis of the row space, and the inverse map.

    Steps from 0 stay in the row space. Returns None if the rows are nearly dependent.
    """
    if not objective.is_in_memory:
        return None
    X = objective.X.parts[0]
    if not (isinstance(X, np.ndarray) and X.shape == objective.X.shape and X.dtype == np.float64):
        X = objective.X.copy_rows(slice(0, objective.row_count))
    with np.errstate(all="ignore"), configure_blas_threads(len(X), SMALL_CHOLESKY):
        gram = X @ X.T
        factor, failed = dpotrf(gram)
        if failed or not (factor.diagonal() > _MIN_PIVOT * np.sqrt(gram.diagonal())).all():
            return None

    def restore_parameters(x: np.ndarray) -> np.ndarray:
        return np.append(np.einsum("i,ij->j", dtrtrs(factor, x[:-1])[0], X), x[-1])

    problem = objective.problem._replace(X=DenseMatrix([factor.T]))
    return LinearObjective(problem), restore_parameters
