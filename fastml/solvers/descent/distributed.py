"""The objective of a `LinearProblem` whose rows come from a `RepeatableSource`."""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from fastml._data.inputs import require_single_target, require_weight
from fastml._data.sources import Batch, RepeatableSource
from fastml._matrix.weights import sum_weights
from fastml.moments import Moments
from fastml.moments.factoring import reduce_regression_batch
from fastml.optimize.descent import Objective
from fastml.solvers.interface import LinearProblem

from .objective import LinearObjective


class DistributedObjective(LinearObjective):
    """Each pass reduces the batches of `problem.source`. X and y give only the column layout."""

    def __init__(self, problem: LinearProblem) -> None:
        super().__init__(problem)
        assert problem.source
        source, template = problem.source, problem._replace(source=None)
        self.row_count, self._source = source.count_rows() or 0, source

        def reduce_batches(reducer: Callable[..., object], *arguments: object) -> object:
            bound = partial(_reduce_batch, template, reducer, arguments)
            return source.reduce_batches(bound).summary

        self._reduce: Callable = reduce_batches
        self._reduce_once: Callable = cache(reduce_batches)

    def compute_total_weight(self) -> float:
        return self.compute_moments(self.fit_intercept).weight

    def compute_moments(self, center: bool = True) -> Moments:
        moments = self._reduce_once(_compute_moments, center)
        require_weight(moments.weight)
        return moments

    def sample_rows(self, step: int) -> np.ndarray:
        return np.concatenate(self._reduce_once(_sample_rows, step))

    def map_partitions[Result](self, function: Callable[[LinearObjective], Result]) -> list[Result]:
        return self._reduce(_apply_function, function)

    def make_ridge_problem(self) -> LinearProblem:
        moments = self._source.reduce_batches(reduce_regression_batch).summary
        return LinearProblem.from_moments(moments, np.array([self.penalty.l2]), self.fit_intercept)

    def make_loss_function(self, origin: np.ndarray | None = None) -> Objective:
        def evaluate_loss(x: np.ndarray) -> tuple[float, np.ndarray]:
            sums = self._reduce(_compute_loss_sums, origin, x)
            require_weight(sums[-1])
            return sums.item(-2), sums[:-2]

        return evaluate_loss

    def require_finite(self, initial_loss: float) -> None:
        if not math.isfinite(initial_loss):
            self.map_partitions(_require_finite_values)
        super().require_finite(initial_loss)


def compute_source_weight(source: RepeatableSource) -> float:
    """Return the total weight of the rows, by a pass if they may have weights."""
    if not source.may_have_weights:
        return source.count_rows()
    require_weight(total_weight := source.reduce_batches(_sum_weights).summary)
    return total_weight


def _sum_weights(batch: Batch) -> float:
    weights = batch.read_weights()
    return sum_weights(weights, batch.X.row_count)


def _reduce_batch(
    template: LinearProblem, reducer: Callable[..., object], arguments: tuple, batch: Batch
) -> object:
    """Return `reducer` of the batch's objective, the index of its first row, and `arguments`."""
    require_single_target(y := batch.read_targets())
    problem = template._replace(X=batch.X, y=y, weights=batch.read_weights())
    return reducer(LinearObjective(problem), batch.start, *arguments)


def _compute_moments(objective: LinearObjective, _start: int, center: bool) -> Moments:
    return objective.compute_moments(center)


def _sample_rows(objective: LinearObjective, start: int, step: int) -> list[np.ndarray]:
    return [objective.Xy.copy_rows(np.arange(-start % step, objective.row_count, step))]


def _apply_function[Result](
    objective: LinearObjective, _start: int, function: Callable[[LinearObjective], Result]
) -> list[Result]:
    return [function(objective)]


def _compute_loss_sums(
    objective: LinearObjective, _start: int, origin: np.ndarray | None, x: np.ndarray
) -> np.ndarray:
    """Return the gradient, followed by the loss and the total weight."""
    loss, gradient = objective.make_loss_function(origin)(x)
    return np.append(gradient, [loss, objective.compute_total_weight()])


def _require_finite_values(objective: LinearObjective) -> None:
    objective.Xy.require_finite()
