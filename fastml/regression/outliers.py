"""Fits under a loss with linear tails, where an extreme outlier would dominate the rounding error.

The gradient of such a loss is constant in its tails. Clipping an outlier therefore subtracts a
constant from the loss and does not move the minimum.
"""

import math
from dataclasses import replace

import numpy as np

from fastml.optimize.residuals import Curve
from fastml.regression.nonlinear import NonlinearFit, SearchSettings, fit_nonlinear

_CLIP_FACTOR = 1e5  # in typical residuals; beyond it, soft_l1 is linear to 10 digits


def fit_with_outliers(curve: Curve, starts: np.ndarray, settings: SearchSettings) -> NonlinearFit:
    """Call `fit_nonlinear` with extreme residuals clipped, if the loss has linear tails."""
    if not (settings.loss and settings.loss.has_linear_tails):
        return fit_nonlinear(curve, starts, settings)
    scale = settings.loss.scale

    def compute_threshold(residuals: np.ndarray) -> float:
        quartile = len(residuals) // 4
        return _CLIP_FACTOR * max(scale, float(np.partition(abs(residuals), quartile)[quartile]))

    with np.errstate(all="ignore"):  # a start may lie outside the model's domain
        for anchor in starts:
            if np.isfinite(residuals := curve.compute_residuals(anchor)).all():
                break
        else:
            return fit_nonlinear(curve, starts, settings)
        threshold, previous_threshold = compute_threshold(residuals), math.inf
        while True:
            fit, threshold = _fit_clipped(curve, starts, settings, anchor, residuals, threshold)
            # Large residuals at a poor start can mask outliers that the fit reveals.
            anchor, residuals, new_threshold = (
                fit.solution.x,
                fit.residuals,
                compute_threshold(fit.residuals),
            )
            has_masked_outliers = 100 * new_threshold < min(threshold, float(abs(residuals).max()))
            if not (
                has_masked_outliers and fit.solution.converged and threshold < previous_threshold
            ):
                return fit
            starts, threshold, previous_threshold = anchor[None], new_threshold, threshold


def _fit_clipped(
    curve: Curve,
    starts: np.ndarray,
    settings: SearchSettings,
    anchor: np.ndarray,
    residuals: np.ndarray,
    threshold: float,
) -> tuple[NonlinearFit, float]:
    """Fit with the `residuals` at `anchor` clipped to `threshold`.

    Increases `threshold` until every clipped residual stays in the linear tail, and returns it.
    """
    assert settings.loss
    while (is_outlier := abs(residuals) > threshold).any():
        signs = np.sign(residuals)
        clipped_y = curve.whiten(curve.evaluate_model(anchor)) - signs * threshold
        clipped_curve = replace(curve, y=_replace_whitened_y(curve, is_outlier, clipped_y))
        constant = 2 * settings.loss.scale * float((abs(residuals[is_outlier]) - threshold).sum())
        fit = fit_nonlinear(clipped_curve, starts, _adjust_settings(settings, constant))
        solution = fit.solution
        if not solution.converged or (signs * fit.residuals)[is_outlier].min() > threshold / 2:
            solution = replace(
                solution, loss=solution.loss + constant, history=solution.history + constant
            )
            return NonlinearFit(curve, solution, fit.linearization), threshold
        threshold *= _CLIP_FACTOR
    return fit_nonlinear(curve, starts, settings), threshold


def _replace_whitened_y(curve: Curve, mask: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `curve.y`, changed so that its whitened entries at `mask` equal `values`."""
    if curve.whitener is not None and curve.whitener.ndim == 2:
        return np.tril(curve.whitener) @ np.where(mask, values, curve.whiten(curve.y))
    return np.where(mask, values if curve.whitener is None else values / curve.whitener, curve.y)


def _adjust_settings(settings: SearchSettings, constant: float) -> SearchSettings:
    """Return `settings` for a clipped loss, which is the full loss minus `constant`."""
    original_callback = settings.callback
    callback = original_callback and (
        lambda params, loss, step: original_callback(params, loss + constant, step)
    )
    return replace(
        settings, callback=callback, loss_inflation=1.0 if settings.use_descent else _CLIP_FACTOR
    )
