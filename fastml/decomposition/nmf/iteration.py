"""Alternating updates with extrapolation (Ang and Gillis), which restarts if the loss rises."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastml.decomposition.nmf.operands import Operand
from fastml.decomposition.nmf.updates import Factor, compute_balancing_scales, copy_factor

_WINDOW = 10  # iterations over which the decrease is measured
_INITIAL_MOMENTUM, _MOMENTUM_GROWTH, _LIMIT_GROWTH, _MOMENTUM_DECAY = 0.5, 1.05, 1.01, 1.5


class IterationResult(NamedTuple):
    """`remaining_decrease` is None on convergence, and else the last relative decrease."""

    iteration_count: int
    remaining_decrease: float | None


def minimize_loss(
    first: Factor,
    second: Factor | np.ndarray,
    max_iter: int,
    tol: float,
    report: Callable[[int, float], object] | None = None,
    earlier_decrease: float = 0.0,
) -> IterationResult:
    """Alternate until `_WINDOW` iterations decrease the loss by a fraction under `tol`.

    The fraction is of the loss, or of its decrease since the first check if that is smaller,
    to which a warm start adds the relative `earlier_decrease`. An array as `second` stays fixed.
    The factors end at the iterate with the lowest loss.
    """
    factors = [first, second] if isinstance(second, Factor) else [first]
    last, fixed = factors[-1], second.values if isinstance(second, Factor) else second
    other = fixed if last is first else first.values
    momentum, max_momentum, best_loss = _INITIAL_MOMENTUM, 1.0, np.inf
    best = [factor.values.copy() for factor in factors]
    period = first.iterations_per_check
    losses = deque[float](maxlen=_WINDOW // period + 1)
    is_restart, is_penalized = True, any(any(factor.penalty) for factor in factors)
    decrease: float | None = None
    # The loss of an exact fit decreases by a constant fraction forever.
    min_loss = 0.01 * tol * _estimate_constant_loss(first.operand, first.beta)
    first_loss = 0.0
    for iteration in range(1, max_iter + 1):
        step = momentum if iteration > 1 else 0.0
        divergence = first.update(fixed, step)
        if last is not first:
            divergence = last.update(other, step)
        if iteration % period and iteration < max_iter:
            continue
        iterate = [other, last.previous][-len(factors) :]
        if divergence is None:
            divergence = last.compute_divergence(last.previous, other)
        loss = divergence
        if is_penalized:
            loss += sum(f.penalty.compute_value(v) for f, v in zip(factors, iterate, strict=True))
        if report:
            report(iteration, loss)
        if loss <= best_loss or not losses:
            best_loss, is_restart = loss, False
            for target, values in zip(best, iterate, strict=True):
                copy_factor(values, target)
            momentum, max_momentum = (
                min(max_momentum, momentum * _MOMENTUM_GROWTH**period),
                min(1.0, max_momentum * _LIMIT_GROWTH**period),
            )
            losses.append(loss)
            if last is not first and any(first.penalty) and any(last.penalty):
                # The updates move slowly in this direction, which leaves the product unchanged.
                scales = compute_balancing_scales([first.penalty, last.penalty], best)
                for factor, values, scale in zip(factors, best, (scales, 1 / scales), strict=True):
                    for array in (factor.values, factor.previous, values):
                        array *= scale
        else:
            momentum, max_momentum = momentum / _MOMENTUM_DECAY, momentum
            for factor, values in zip(factors, best, strict=True):
                factor.reset(values)
            if is_restart:  # not even a step from the best iterate decreases the loss
                losses.append(best_loss)
            is_restart = True
        # On noisy data, most of the loss is one that no factors can remove.
        first_loss = first_loss or loss * (1 + earlier_decrease)
        reference = min(abs(best_loss), first_loss - best_loss) + min_loss
        decrease = (losses[0] - best_loss) / (reference or 1.0)
        if len(losses) == losses.maxlen and decrease < tol * first.tolerance_factor:
            decrease = None
            break
    for factor, values in zip(factors, best, strict=True):
        factor.reset(values)
    return IterationResult(iteration, decrease)


def _estimate_constant_loss(operand: Operand, beta: float) -> float:
    """Return about twice the divergence of X from its mean, but more than its rounding error."""
    size, mean = math.prod(operand.shape), operand.mean or 1.0
    variation = max(operand.sum_of_squares / (size * mean * mean) - 1, 1e-8)
    return size * mean**beta * (variation if beta == 2 else min(variation, 1.0))
