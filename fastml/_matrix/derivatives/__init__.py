"""The loss, gradient and Hessian of a linear model, summed over the rows of a `DesignMatrix`."""

import numpy as np

from fastml._matrix.base import DesignMatrix
from fastml._matrix.device import DeviceMatrix
from fastml.objectives import DevianceLoss, Loss, MultinomialLoss, ScaledHuberLoss

from .base import LossDerivatives, LossSums
from .device import DeviceDerivatives
from .fused import FusedDerivatives
from .huber import FusedHuberDerivatives, HuberDerivatives
from .multinomial import FusedMultinomialDerivatives, MultinomialDerivatives

__all__ = ["LossDerivatives", "LossSums", "make_loss_derivatives"]


def make_loss_derivatives(
    X: DesignMatrix,
    y: np.ndarray,
    weights: np.ndarray | None,
    offset: np.ndarray | None,
    loss: Loss,
    origin: np.ndarray,
    center: bool,
) -> LossDerivatives:
    """Return the fastest `LossDerivatives` for the storage format of X and for `loss`.

    `y`, `weights` and `offset` are validated float64 vectors. The Hessian's moments are taken about
    the weighted means if `center`, and otherwise about zero, which `origin` must then be.
    """
    if isinstance(X, DeviceMatrix):
        return DeviceDerivatives(X, y, weights, offset, loss, origin, center)
    derivatives_class: type[LossDerivatives] = LossDerivatives
    is_in_place = all(isinstance(part, np.ndarray) for part in X.parts)
    if isinstance(loss, MultinomialLoss):
        derivatives_class = FusedMultinomialDerivatives if is_in_place else MultinomialDerivatives
    elif isinstance(loss, ScaledHuberLoss):
        derivatives_class = FusedHuberDerivatives if is_in_place else HuberDerivatives
    elif isinstance(loss, DevianceLoss) and loss.kernel_parameters and is_in_place:
        derivatives_class = FusedDerivatives
    return derivatives_class(X, y, weights, offset, loss, origin, center)
