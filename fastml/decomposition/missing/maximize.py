"""Maximization of the observed-data likelihood, by L-BFGS with the EM step as preconditioner."""

from functools import partial
from typing import NamedTuple

import numpy as np

from fastml._threading import limit_blas_threads
from fastml.optimize.lbfgs import LBFGSHistory
from fastml.optimize.line_search import find_step_size
from fastml.optimize.result import warn_unconverged

from .likelihood import LikelihoodPoint, ObservedLikelihood
from .posterior import FactorModel
from .rows import IncompleteRows

_HISTORY_SIZE = 20
_MAX_LOG_NOISE_STEP = 3.0
_MIN_STEP_SIZE = 1e-4
_STALL_ITERATIONS = 10
# Lower bounds on the noise variance, for a largest column variance of 1.
_MIN_NOISE, _MIN_ISOTROPIC_NOISE = 1e-10, 1e-22


class ObservedFit(NamedTuple):
    """The model, with orthogonal ``loadings / sqrt(noise)``, and the loss of each iteration."""

    model: FactorModel
    losses: list[float]


@limit_blas_threads()
def maximize_observed_likelihood(
    rows: IncompleteRows,
    loadings: np.ndarray,
    noise: np.ndarray,
    tolerance: float = 1e-13,
    max_iter: int = 5000,
    advice: str = "Reduce n_components.",
) -> ObservedFit:
    """Fit ``rows.values`` until the predicted decrease of the loss is below `tolerance`.

    `loadings` (d, k) and `noise` are the start. A `noise` of length 1 is shared by all columns.
    """
    is_isotropic = len(noise) == 1
    likelihood = ObservedLikelihood(*rows[:3], is_isotropic=is_isotropic)
    min_log_noise = np.log(_MIN_ISOTROPIC_NOISE if is_isotropic else _MIN_NOISE)
    noise = np.maximum(noise, np.exp(min_log_noise))
    # A factor without loadings is a stationary point, which the iteration could not leave.
    perturbation = np.random.default_rng(0).normal(size=loadings.shape) * np.sqrt(noise)[:, None]
    loadings = np.where(loadings.any(axis=0), loadings, 0.1 * perturbation)
    start = np.append(np.column_stack([loadings, np.zeros(len(loadings))]), np.log(noise))
    lower = np.full(len(start), -np.inf)
    lower[-len(noise) :] = min_log_noise
    point = likelihood.evaluate_point(start)
    losses, preconditioner = [point.loss], likelihood.make_preconditioner(point)

    def precondition(vector: np.ndarray, _free_mask: np.ndarray | None) -> np.ndarray:
        return preconditioner(vector)

    history = LBFGSHistory(len(start), precondition, _HISTORY_SIZE)
    while len(losses) < max_iter:
        is_free = (point.parameters > lower) | (point.gradient < 0)
        step = history.solve(-point.gradient * is_free, None) * is_free
        step /= max(1.0, np.abs(step[-len(noise) :]).max() / _MAX_LOG_NOISE_STEP)
        predicted_decrease = -0.5 * float(point.gradient @ step)
        try_step = partial(_try_step, likelihood, point, step, lower)
        trial = find_step_size(try_step, _MIN_STEP_SIZE) if predicted_decrease > 0 else None
        if trial is None:
            if not len(history):
                break
            history.clear()
            continue
        previous, point = point, trial
        preconditioner = likelihood.make_preconditioner(point)
        change = point.parameters - previous.parameters
        history.add(change, (point.gradient - previous.gradient) * is_free, None)
        if abs(change[-len(noise) :]).sum() > 0.5 * len(noise):  # which rescales the curvature
            history.clear()
        losses.append(point.loss)
        decrease = previous.loss - point.loss - point.rounding
        if max(predicted_decrease, decrease) <= tolerance or (
            len(losses) > _STALL_ITERATIONS
            and losses[-1 - _STALL_ITERATIONS] - point.loss <= point.rounding
        ):
            break
    else:
        remaining = np.sqrt(abs(point.gradient @ precondition(point.gradient, None)))
        warn_unconverged('The fit with missing="em"', len(losses), float(remaining), advice)
    return ObservedFit(point.model._replace(loadings=point.posterior.loadings), losses)


def _try_step(
    likelihood: ObservedLikelihood,
    point: LikelihoodPoint,
    step: np.ndarray,
    lower: np.ndarray,
    step_size: float,
) -> tuple[LikelihoodPoint | None, bool]:
    trial = likelihood.evaluate_point(np.maximum(point.parameters + step_size * step, lower))
    return (trial if trial.loss <= point.loss + point.rounding else None), True
