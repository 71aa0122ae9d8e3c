"""The choice among local minima of a small X, by a float32 solve from several starts at once."""

from typing import NamedTuple

import numpy as np

from fastml._kernels.optimize.multistart import LANE_COUNT, ROW_MULTIPLE, START_COUNT, update_lanes
from fastml._kernels.pairwise.pairs import allocate_aligned_zeros
from fastml._matrix import FLOAT32
from fastml.decomposition.nmf.initialization import Factors
from fastml.decomposition.nmf.updates import Penalty

_MAX_ITERATIONS = 50
_MAX_OPERATIONS = 4_000_000  # multiply-adds of one start in one iteration
_SWEEP_COUNT, _MOMENTUM_STEP, _MAX_MOMENTUM = 2, 0.2, 0.65
_WINDOW, _TOLERANCE = 5, 3e-4  # stop if the lowest loss decreases less in that many iterations
_MIN_RELATIVE_LOSS = 1e-4  # of the loss of zero factors; float32 cannot rank smaller ones


def is_search_affordable(shape: tuple[int, int], component_count: int) -> bool:
    """Return True if X is small enough for `search_starts`. One component has one minimum."""
    (n, d), k = shape, component_count
    return k > 1 and 2 * k * (n * d + _SWEEP_COUNT * k * (n + d)) <= _MAX_OPERATIONS


def search_starts(
    values: np.ndarray,
    factors: Factors,
    penalties: tuple[Penalty, Penalty],
    rng: np.random.Generator | np.random.RandomState,
) -> Factors | None:
    """Return the best least-squares approximation of `values`, from `factors` and random starts.

    Return None if the losses are too small to rank.
    """
    (n, d), k, mean = values.shape, factors[0].shape[1], values.mean()
    sums, values, scale = values.sum(axis=0), values / mean, np.sqrt(mean)
    padded = np.zeros([-(-count // ROW_MULTIPLE) * ROW_MULTIPLE for count in (n, d)], FLOAT32)
    padded[:n, :d] = values

    def make_lanes(matrix: np.ndarray, l1: float, l2: float) -> _Lanes:
        arrays = allocate_aligned_zeros((3, len(matrix), k, LANE_COUNT), FLOAT32)
        penalty = float(l1 / mean**1.5), float(l2 / mean)
        return _Lanes(matrix, arrays[0], arrays[1], arrays[2], penalty)

    left, right = make_lanes(padded, *penalties[0]), make_lanes(padded.T, *penalties[1])
    left.values[:n] = 0.5 / k**0.5
    order = np.lexsort((values.std(axis=0), sums))  # so that the column order has no effect
    right.values[order, :, :START_COUNT] = rng.random((d, k, START_COUNT)) ** 3 * (3 / k**0.5)
    left.values[:n, :, 0], right.values[:d, :, 0] = factors[0] / scale, factors[1] / scale
    if (best := _find_best_lane(left, right, float(np.vdot(values, values)) / 2)) is None:
        return None
    return left.values[:n, :, best] * scale, right.previous[:d, :, best] * scale


class _Lanes(NamedTuple):
    """One factor of every start, and the `matrix` whose rows it approximates."""

    matrix: np.ndarray
    values: np.ndarray
    previous: np.ndarray
    products: np.ndarray
    penalty: tuple[float, float]

    def update(self, other: np.ndarray, momenta: np.ndarray, losses: np.ndarray) -> None:
        matrix, values, previous, products, penalty = self
        matrix.dot(other.reshape(len(other), -1), products.reshape(len(matrix), -1))
        update_lanes(other, products, penalty, _SWEEP_COUNT, momenta, values, previous, losses)


@np.errstate(all="ignore")  # a huge penalty overflows float32
def _find_best_lane(left: _Lanes, right: _Lanes, constant_loss: float) -> int | None:
    losses = np.full((_MAX_ITERATIONS + 1, LANE_COUNT), np.inf, FLOAT32)
    momenta, no_losses = np.zeros(LANE_COUNT, FLOAT32), losses[0, :0]
    (l1, l2), best_loss = left.penalty, np.inf
    for iteration in range(1, len(losses)):
        current = losses[iteration]
        left.update(right.values, momenta, no_losses)
        right.update(left.values, momenta, current)
        if l1 or l2:
            current += np.einsum("ijk,ijk->k", left.values, l1 + l2 / 2 * left.values)
        np.minimum(momenta + _MOMENTUM_STEP, _MAX_MOMENTUM, out=momenta)
        momenta *= current <= losses[iteration - 1]
        if iteration % _WINDOW == 0:
            previous_loss, best_loss = best_loss, constant_loss + float(current[:START_COUNT].min())
            if not _MIN_RELATIVE_LOSS * constant_loss < best_loss < constant_loss:
                return None
            if abs(previous_loss - best_loss) < _TOLERANCE * best_loss:
                break
    return int(current[:START_COUNT].argmin())
