"""Coordinate descent on a block of columns, with Anderson extrapolation."""

import math

import numpy as np

from fastml._kernels.lasso import columns as kernels
from fastml._matrix.column_store import ColumnBlock

SWEEPS_PER_CYCLE = 6


def _predict_cycle_count(violations: list[float]) -> float:
    """Return the total number of cycles to a violation of 1, at the mean rate so far."""
    decay = math.log(violations[0] / min(violations))
    return (len(violations) - 1) * math.log(violations[0]) / max(decay, 1.0)


def descend_columns(
    block: ColumnBlock,
    coef: np.ndarray,
    residual: np.ndarray,
    penalties: tuple[np.ndarray, np.ndarray, bool],
    tolerances: np.ndarray,
    max_cycles: int,
    linear: np.ndarray | None = None,
) -> tuple[np.ndarray, int, bool]:
    """Minimize ``residual @ residual / 2 + l1 @ abs(coef) + l2 @ coef**2 / 2`` from `coef`.

    `penalties` are l1, l2 and `positive`, and ``linear @ coef`` is subtracted. Return the
    coefficients, the number of cycles, and whether all optimality violations are within
    `tolerances`. Stop early if that is predicted to take over `max_cycles`.
    """
    (l1, l2, positive), d = penalties, len(coef)
    linear = np.zeros(d) if linear is None else linear
    constants = np.array([block.squared_norms, block.means, l1, l2, tolerances, linear])
    iterates = np.empty((SWEEPS_PER_CYCLE + 1, d + len(residual) + 1))
    iterates[0, :d], iterates[0, d:-1], iterates[0, -1] = coef, residual, 0.0
    norms = np.sqrt(block.squared_norms + l2)

    def compute_increase(start: np.ndarray, stop: np.ndarray) -> float:
        """Return the change of the objective, as products of differences, which do not cancel."""
        step, total = stop - start, stop + start
        squares = step[d:-1] @ total[d:-1] - step[-1] * total[-1] + (l2 * step[:d]) @ total[:d]
        return squares / 2 + l1 @ (abs(stop[:d]) - abs(start[:d])) - linear @ step[:d]

    violations: list[float] = []
    for cycle in range(1, max_cycles + 1):
        violation = kernels.sweep_columns(block.entries, constants, bool(positive), iterates)
        violations.append(violation)
        if violation <= 1 or _predict_cycle_count(violations) > max_cycles:
            return iterates[-1, :d].copy(), cycle, violation <= 1
        steps = np.diff(iterates[:, :d], axis=0) * norms
        products = steps @ steps.T
        products += np.eye(len(steps)) * (1e-13 * products.trace() + 1e-300)
        weights = np.linalg.solve(products, np.ones(len(steps)))
        extrapolated = (weights / weights.sum()) @ iterates[1:]
        is_feasible = not positive or extrapolated[:d].min() >= 0
        is_better = is_feasible and compute_increase(iterates[-1], extrapolated) < 0
        iterates[0] = extrapolated if is_better else iterates[-1]
    return iterates[0, :d].copy(), max_cycles, False
