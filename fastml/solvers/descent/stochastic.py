"""Stochastic gradient descent: one step per row, with scikit-learn's learning-rate schedules."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, singledispatch
from typing import NamedTuple

import numpy as np

from fastml._kernels.optimize import stochastic
from fastml._kernels.optimize.stochastic import AVERAGE, MODEL
from fastml._kernels.sparse import stochastic as sparse_stochastic
from fastml._matrix import DesignMatrix, SparseMatrix, TableMatrix
from fastml._matrix.sparse import convert_to_sparse
from fastml.objectives import Loss
from fastml.optimize.descent import run_iterations
from fastml.solvers.interface import LinearProblem

from .base import DescentOptions, DescentResult, DescentSolver
from .fixed_step import allocate_state, run_dense_epoch
from .objective import LinearObjective

SCHEDULES = ("constant", "optimal", "invscaling", "adaptive", "pa1", "pa2")
_UPDATE_RULES = {"pa1": stochastic.PASSIVE_AGGRESSIVE_1, "pa2": stochastic.PASSIVE_AGGRESSIVE_2}
_ENTRIES_PER_CALL = 2**23  # a kernel returns this often, for Ctrl-C
_MIN_ADAPTIVE_RATE = 1e-6
_MAX_OPTIMAL_DERIVATIVE = 1e12  # the "optimal" schedule starts unstable, and needs clipping

# Calls a kernel, whose data arguments are bound, on the given row indices.
type _RunSteps = Callable[[Callable[..., float], np.ndarray], None]


def get_loss_scale(loss: Loss) -> float:
    """Return scikit-learn's multiple of `loss`: it halves the squared error, and no other."""
    return 0.5 if loss.is_quadratic else 1.0


class SGDSchedule(NamedTuple):
    """The learning rates, the penalties per step, and the first step that is averaged (0: none).

    The name "auto" stands for full-gradient solvers, which need no learning rate.
    """

    name: str
    eta0: float
    power_t: float
    alpha: float
    l2: float
    l1: float
    average_from: int
    shuffle: bool

    def compute_rates(self, eta: float, t: int, step_count: int) -> np.ndarray:
        """Return the learning rates from step `t` on. `eta` is `eta0` as adapted so far."""
        if self.name not in ("invscaling", "optimal"):
            return np.full(step_count, eta)
        steps = np.arange(t, t + step_count, dtype=np.float64)
        if self.name == "invscaling" and self.power_t == 0.25:  # sqrt is much faster than pow
            return eta / np.sqrt(np.sqrt(steps, out=steps), out=steps)
        if self.name == "invscaling":
            return eta * steps**-self.power_t
        return 1 / (self.alpha * (self.alpha**-0.75 + steps - 1))  # Bottou's initial step


@singledispatch
def _make_epoch_runner(
    X: DesignMatrix, objective: LinearObjective, run_steps: _RunSteps
) -> Callable[[np.ndarray], None]:
    """Return a function that calls `run_steps` with the kernel for X, on a given row order."""
    workspace = stochastic.allocate_block(X.column_count)

    def run_blocks(blocks: np.ndarray, indices: np.ndarray) -> None:
        run_steps(lambda *args: stochastic.run_row_steps(blocks, *args, workspace), indices)

    return lambda order: run_dense_epoch(objective, order, run_blocks)


@_make_epoch_runner.register(SparseMatrix)
@_make_epoch_runner.register(TableMatrix)
def _make_sparse_epoch_runner(
    X: DesignMatrix, objective: LinearObjective, run_steps: _RunSteps
) -> Callable[[np.ndarray], None]:
    """Shuffled steps read whole rows, so a table is copied to its nonzero entries."""
    X = convert_to_sparse(X)
    targets_and_weights = np.empty((X.row_count, 2))
    targets_and_weights[:, :1] = objective.problem.y.copy_rows(slice(0, X.row_count))
    targets_and_weights[:, 1] = 1 if objective.weights is None else objective.weights
    kernel = partial(sparse_stochastic.run_row_steps, X.entries, targets_and_weights)
    row_count = int(_ENTRIES_PER_CALL / (X.entries_per_row + 16)) + 1

    def run_epoch(order: np.ndarray) -> None:
        for first in range(0, len(order), row_count):
            run_steps(kernel, order[first : first + row_count])

    return run_epoch


@dataclass
class SGDSolver(DescentSolver):
    """Takes a step on each row index in `order`, counting steps from `first_step`.

    Only the monitor stops it early. The adaptive schedule first reduces its learning rate instead.
    """

    name = "sgd"
    options: DescentOptions
    schedule: SGDSchedule
    order: np.ndarray
    rng: np.random.Generator
    first_step: int = 1

    def supports_problem(self, problem: LinearProblem) -> bool:
        return problem.source is None and super().supports_problem(problem)

    def minimize_objective(
        self, objective: LinearObjective, start: np.ndarray | None
    ) -> DescentResult:
        schedule, previous, loss = self.schedule, self.options.previous_state, objective.loss
        d, t, max_iter = objective.feature_count, self.first_step, self.options.max_iter
        origin = np.zeros(d + 1)
        start = previous["point"] if previous else origin if start is None else start
        state = allocate_state(start)
        averaged_count = min(t - (schedule.average_from or 2**62), 0)  # negative until it starts
        if previous:
            state[AVERAGE, : d + 1] = previous["average"]
            averaged_count = previous["averaged"] if previous["averaged"] > 0 else averaged_count
        eta, cumulative_l1, epoch_count = schedule.eta0, 0.0, 0
        max_derivative = _MAX_OPTIMAL_DERIVATIVE if schedule.name == "optimal" else math.inf
        constants = float(objective.fit_intercept), loss.epsilon, get_loss_scale(loss)
        codes = d, loss.kernel_code, _UPDATE_RULES.get(schedule.name, stochastic.GRADIENT)

        def run_steps(kernel: Callable[..., float], indices: np.ndarray) -> None:
            nonlocal t, averaged_count, cumulative_l1
            rates = schedule.compute_rates(eta, t, len(indices))
            hyperparameters = *constants, max_derivative, schedule.l2, schedule.l1, cumulative_l1
            cumulative_l1 = kernel(indices, rates, (*codes, averaged_count), hyperparameters, state)
            t, averaged_count = t + len(indices), averaged_count + len(indices)

        run_epoch = _make_epoch_runner(objective.X, objective, run_steps)
        monitor = self.options.make_monitor and self.options.make_monitor(origin)

        def run_epochs(x: np.ndarray, _gradient: np.ndarray) -> np.ndarray:
            """Run one epoch, or all of them if no monitor needs the loss in between."""
            nonlocal epoch_count
            while True:
                if schedule.shuffle:
                    self.rng.shuffle(self.order)
                run_epoch(self.order)
                x, epoch_count = state[MODEL, : d + 1].copy(), epoch_count + 1
                if monitor or epoch_count == max_iter or not np.isfinite(x).all():
                    return x

        def should_stop(x: np.ndarray, smooth_loss: float) -> bool:
            nonlocal eta
            if not (monitor and monitor(x, smooth_loss + objective.penalty.l1 * abs(x[:-1]).sum())):
                return False
            if is_adapting := schedule.name == "adaptive" and eta > _MIN_ADAPTIVE_RATE:
                eta /= 5
            return not is_adapting

        evaluate = objective.add_l2_penalty(objective.make_loss_function())
        value_at_origin = evaluate(origin)
        objective.require_finite(value_at_origin[0])
        result = run_iterations(
            lambda x: value_at_origin if x is origin else evaluate(x),
            start,
            run_epochs,
            max_iter=max_iter if monitor else 1,
            tol=None,
            monitor=should_stop,
            baseline_loss=value_at_origin[0],
        )
        average = state[AVERAGE, : d + 1].copy()
        next_state = {"point": result.x, "average": average, "averaged": averaged_count}
        x = average if averaged_count > 0 else result.x
        return DescentResult(replace(result, x=x, n_iter=epoch_count), origin, next_state)
