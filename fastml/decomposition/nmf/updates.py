"""The update of one factor while the other is fixed, for each kind of loss."""

import operator
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from fastml._kernels.optimize.factorization import (
    extrapolate_factor,
    scale_factor,
    sweep_coordinates,
)
from fastml._threading import compute_task_size, discard_results, run_tasks
from fastml.decomposition.nmf.operands import Operand

# An entry near zero takes many multiplicative updates to recover, so it has a floor that decays.
_INITIAL_SHARE, _SHARE_DECAY, _MIN_SHARE = 1e-3, 0.8, 1e-15
_MAX_SWEEPS, _SWEEP_TOLERANCE = 10, 1e-2


class Penalty(NamedTuple):
    """``l1 * sum(factor) + l2 * sum(factor**2) / 2``."""

    l1: float = 0.0
    l2: float = 0.0

    def scale(self, multiplier: float) -> "Penalty":
        return Penalty(self.l1 * multiplier, self.l2 * multiplier)

    def compute_value(self, factor: np.ndarray) -> float:
        if not (self.l1 or self.l2):
            return 0.0
        return float(self.l1 * factor.sum() + self.l2 * np.vdot(factor, factor) / 2)


def compute_balancing_scales(penalties: list[Penalty], factors: list[np.ndarray]) -> np.ndarray:
    """Return the c that lowers the penalties of ``factors[0] * c`` and ``factors[1] / c``."""
    (a, b), (e, f) = (
        (l1 * np.einsum("ij->j", factor), l2 * np.einsum("ij,ij->j", factor, factor))
        for (l1, l2), factor in zip(penalties, factors, strict=True)
    )
    # A step in log(c) toward equal derivatives; exact for L2 penalties, and too short for L1.
    is_penalized = (a + b > 0) & (e + f > 0)
    return np.divide(e + f, a + b, out=np.ones(len(a)), where=is_penalized) ** 0.25


def compute_gram(factor: np.ndarray) -> np.ndarray:
    """Return ``factor.T @ factor`` from the thread pool, for a caller that limits BLAS threads."""
    n, k = factor.shape
    return run_tasks(
        lambda start, stop: factor[start:stop].T.dot(factor[start:stop]),
        n,
        compute_task_size(n, 0.05 * k * (k + 10)),
        operator.iadd,
    )


def copy_factor(source: np.ndarray, target: np.ndarray) -> None:
    """Copy `source` to `target` on the thread pool."""
    task_size = compute_task_size(len(source), 0.7 * source.shape[1])
    run_tasks(
        lambda start, stop: np.copyto(target[start:stop], source[start:stop]),
        len(source),
        task_size,
    )


class Factor(ABC):
    """W, with X as its `operand`, or H.T, with X.T.

    `values` is the extrapolated iterate, and `previous` the one before extrapolation.
    """

    iterations_per_check = 1
    tolerance_factor = 1.0

    def __init__(self, operand: Operand, values: np.ndarray, penalty: Penalty, beta: float) -> None:
        self.operand, self.penalty, self.beta = operand, penalty, beta
        self.values, self.previous = values.copy(), values.copy()
        self.row_ns = operand.estimate_row_ns(values.shape[1], beta)

    def reset(self, values: np.ndarray) -> None:
        """Continue from `values`, without momentum."""
        copy_factor(values, self.values)
        copy_factor(values, self.previous)

    @abstractmethod
    def update(self, other: np.ndarray, momentum: float) -> float | None:
        """Decrease the loss for a fixed `other` factor, then extrapolate.

        Return the divergence of `previous` if that takes no further pass.
        """

    def compute_divergence(self, values: np.ndarray, other: np.ndarray) -> float:
        """Return the divergence of ``values @ other.T``, from the predictions."""
        return self.operand.map_spans(
            lambda span: self.operand.compute_divergence(span, values[span], other, self.beta),
            self.operand.estimate_row_ns(other.shape[1], self.beta if self.beta != 2 else 0),
            operator.add,
        )


class LeastSquaresFactor(Factor):
    """Hierarchical alternating least squares, with several sweeps for each product with X.

    Given `scales` of the rows and of the columns, it approximates ``scales[0] * X * scales[1].T``,
    and the loss is off by a constant.
    """

    scales: tuple[np.ndarray, np.ndarray] | None = None

    def update(self, other: np.ndarray, momentum: float) -> float:
        k = other.shape[1]
        sweep_count = min(2 + int(self.row_ns / (0.07 * k * k + k)), _MAX_SWEEPS)
        return self.run_sweeps(other, sweep_count, _SWEEP_TOLERANCE, momentum)

    def run_sweeps(
        self, other: np.ndarray, max_sweeps: int, tol: float, momentum: float = 0.0
    ) -> float:
        """Sweep each row until its relative change is under `tol`; return the divergence."""
        operand, gram, k = self.operand, compute_gram(other), other.shape[1]
        penalty, scales = (*self.penalty,), self.scales
        other = other * scales[1] if scales else other

        def update_rows(span: slice) -> float:
            rows, products = self.values[span], operand.multiply(span, other)
            if scales:
                products *= scales[0][span]
            cross_term = sweep_coordinates(gram, products, penalty, max_sweeps, tol, rows)
            loss = float(np.vdot(rows.T.dot(rows), gram)) / 2 - cross_term
            extrapolate_factor(rows, self.previous[span], momentum, 0.0)
            return loss

        row_ns = self.row_ns + 3 * k + 0.07 * k * k * min(max_sweeps, 200)
        return operand.sum_of_squares / 2 + operand.map_spans(update_rows, row_ns, operator.add)


class MultiplicativeFactor(Factor):
    """The majorization-minimization update of Févotte and Idier. Zeros stay zero."""

    iterations_per_check = 5  # since the divergence takes a pass of logarithms

    def __init__(self, operand: Operand, values: np.ndarray, penalty: Penalty, beta: float) -> None:
        super().__init__(operand, values, penalty, beta)
        self.exponent = 1 / (2 - beta) if beta < 1 else 1 / max(beta - 1, 1)
        self.min_share, self.ones = _INITIAL_SHARE, np.ones(operand.shape[1])
        # Convergence is sublinear, so stop sooner, unless the steps are damped.
        self.tolerance_factor = 10.0 if self.exponent == 1 else 1.0

    def update(self, other: np.ndarray, momentum: float) -> None:
        operand, beta, penalty = self.operand, self.beta, (*self.penalty,)
        column_sums, gram = self.ones.dot(other), compute_gram(other) if beta == 2 else None
        self.min_share = min_share = max(self.min_share * _SHARE_DECAY, _MIN_SHARE)

        def update_rows(span: slice) -> None:
            rows = self.values[span]
            if gram is None:
                terms = operand.compute_gradient_terms(span, rows, other, beta)
                ratios, positive = terms[0], column_sums[None] if beta == 1 else terms[1]
            else:
                ratios, positive = operand.multiply(span, other), rows @ gram
            scale_factor(ratios, positive, penalty, self.exponent, column_sums, min_share, rows)
            # Extend only increases: an entry that overshoots toward zero recovers slowly.
            extrapolate_factor(rows, self.previous[span], momentum, 1.0)

        operand.map_spans(update_rows, self.row_ns + 5 * other.shape[1], discard_results)
