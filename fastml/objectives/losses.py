"""Convex losses of a target `y` and a linear predictor ``X @ coef + intercept + offset``.

Formulas are elementwise and use the array API namespace `xp`, so they also run on devices.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from fastml._kernels.optimize import gradients

from .links import IdentityLink, Link

type Array = Any  # the array API standard defines no array type


@dataclass(frozen=True)
class Loss(ABC):
    """The loss of one row. A subclass implements `compute_value` and `compute_gradient_hessian`.

    Attributes
    ----------
    link : Link
    is_quadratic : bool
        True for ``(predictor - y)**2``, whose sum depends only on the moments of X and y.
    is_smooth : bool
        True if the gradient is continuous.
    kernel_code : int or None
        The code of this loss in the fused kernels, if they implement it.
    """

    link: ClassVar[Link] = IdentityLink()
    is_quadratic: ClassVar[bool] = False
    is_smooth: ClassVar[bool] = True
    kernel_code: ClassVar[int | None] = None

    @abstractmethod
    def compute_value(self, y: Array, predictor: Array, xp: ModuleType = np) -> Array:
        """Return the loss of each row, which is 0 for a perfect prediction."""

    @abstractmethod
    def compute_gradient_hessian(
        self, y: Array, predictor: Array, xp: ModuleType = np
    ) -> tuple[Array, Array]:
        """Return the first and second derivatives of each row's loss in `predictor`."""

    @property
    def has_exact_hessian(self) -> bool:
        """False if `compute_gradient_hessian` raises the second derivative to keep it positive."""
        return True

    def validate_target(self, y: Array, xp: ModuleType = np, first_row: int = 0) -> None:  # noqa: B027
        """Raise ValueError if the finite `y` is outside the domain, by default all real numbers.

        The message counts rows from `first_row`.
        """


@dataclass(frozen=True)
class ResidualLoss(Loss):
    """A loss of ``predictor - y`` alone, with a fused kernel that takes the parameter `epsilon`."""

    kernel_code: ClassVar[int]
    epsilon: float = 0.0

    @property
    def max_gradient(self) -> float:
        """The upper bound of the absolute gradient, which is finite for a robust loss."""
        return math.inf

    def estimate_curvature(self, mean_loss: float) -> float:
        """Return the gradient divided by the residual, at the residual with loss `mean_loss`."""
        return 2.0

    def _split_residual(self, y: Array, predictor: Array, xp: ModuleType) -> tuple[Array, Array]:
        """Return the residual clipped to ``[-epsilon, epsilon]``, and the remainder."""
        residual = predictor - y
        clipped = xp.clip(residual, -self.epsilon, self.epsilon)
        return clipped, residual - clipped


@dataclass(frozen=True)
class SquaredErrorLoss(ResidualLoss):
    """``r**2`` for the residual r, with no factor of one half. `epsilon` is ignored."""

    is_quadratic = True
    kernel_code = gradients.SQUARED

    def compute_value(self, y: Array, predictor: Array, xp: ModuleType = np) -> Array:
        return xp.square(predictor - y)

    def compute_gradient_hessian(
        self, y: Array, predictor: Array, xp: ModuleType = np
    ) -> tuple[Array, Array]:
        return 2.0 * (predictor - y), xp.full_like(predictor, 2.0)


@dataclass(frozen=True)
class HuberLoss(ResidualLoss):
    """``r**2 / 2`` if ``abs(r) <= epsilon``, else ``epsilon * (abs(r) - epsilon / 2)``."""

    kernel_code = gradients.HUBER

    @property
    def max_gradient(self) -> float:
        return self.epsilon

    def estimate_curvature(self, mean_loss: float) -> float:
        threshold = self.epsilon**2 / 2
        return 2 * threshold / (mean_loss + threshold) if mean_loss > threshold else 1.0

    def compute_value(self, y: Array, predictor: Array, xp: ModuleType = np) -> Array:
        clipped, excess = self._split_residual(y, predictor, xp)
        return clipped * (excess + 0.5 * clipped)

    def compute_gradient_hessian(
        self, y: Array, predictor: Array, xp: ModuleType = np
    ) -> tuple[Array, Array]:
        clipped, excess = self._split_residual(y, predictor, xp)
        return clipped, xp.astype(excess == 0, excess.dtype)


@dataclass(frozen=True)
class ScaledHuberLoss(Loss):
    """``scale + 2 * HuberLoss(epsilon * scale) / scale``, which is jointly convex in the predictor
    and `scale` (Owen, 2007). The solver estimates `scale`, and takes this one as a guess."""

    epsilon: float = 1.35
    scale: float = 1.0

    def compute_value(self, y: Array, predictor: Array, xp: ModuleType = np) -> Array:
        values = HuberLoss(self.epsilon * self.scale).compute_value(y, predictor, xp)
        return self.scale + 2 * values / self.scale

    def compute_gradient_hessian(
        self, y: Array, predictor: Array, xp: ModuleType = np
    ) -> tuple[Array, Array]:
        huber = HuberLoss(self.epsilon * self.scale)
        gradient, hessian = huber.compute_gradient_hessian(y, predictor, xp)
        return 2 * gradient / self.scale, 2 * hessian / self.scale


@dataclass(frozen=True)
class PiecewiseLinearLoss(ResidualLoss):
    """0 for ``abs(r) <= breakpoint``, with the derivatives `slopes` below and above that range."""

    is_smooth = False

    @property
    def breakpoint(self) -> float:
        return self.epsilon

    @property
    def slopes(self) -> tuple[float, float]:
        return -1.0, 1.0

    @property
    def max_gradient(self) -> float:
        return max(map(abs, self.slopes))

    def estimate_curvature(self, mean_loss: float) -> float:
        return -math.prod(self.slopes) / ((self.breakpoint + mean_loss) or 1.0)


@dataclass(frozen=True)
class QuantileLoss(PiecewiseLinearLoss):
    """``max(-epsilon * r, (1 - epsilon) * r)``, the pinball loss of the quantile `epsilon`."""

    kernel_code = gradients.QUANTILE
    epsilon: float = 0.5

    @property
    def breakpoint(self) -> float:
        return 0.0

    @property
    def slopes(self) -> tuple[float, float]:
        return -self.epsilon, 1 - self.epsilon

    def compute_value(self, y: Array, predictor: Array, xp: ModuleType = np) -> Array:
        return (predictor - y) * self.compute_gradient_hessian(y, predictor, xp)[0]

    def compute_gradient_hessian(
        self, y: Array, predictor: Array, xp: ModuleType = np
    ) -> tuple[Array, Array]:
        sign = xp.sign(predictor - y)
        gradient = xp.clip(sign, -self.epsilon, 1 - self.epsilon)
        return gradient, xp.zeros_like(predictor)


@dataclass(frozen=True)
class EpsilonInsensitiveLoss(PiecewiseLinearLoss):
    """``max(abs(r) - epsilon, 0)``."""

    kernel_code = gradients.INSENSITIVE

    def compute_value(self, y: Array, predictor: Array, xp: ModuleType = np) -> Array:
        return xp.abs(self._split_residual(y, predictor, xp)[1])

    def compute_gradient_hessian(
        self, y: Array, predictor: Array, xp: ModuleType = np
    ) -> tuple[Array, Array]:
        return xp.sign(self._split_residual(y, predictor, xp)[1]), xp.zeros_like(predictor)


@dataclass(frozen=True)
class SquaredEpsilonInsensitiveLoss(ResidualLoss):
    """``max(abs(r) - epsilon, 0)**2``."""

    kernel_code = gradients.SQUARED_INSENSITIVE

    def compute_value(self, y: Array, predictor: Array, xp: ModuleType = np) -> Array:
        return xp.square(self._split_residual(y, predictor, xp)[1])

    def compute_gradient_hessian(
        self, y: Array, predictor: Array, xp: ModuleType = np
    ) -> tuple[Array, Array]:
        excess = self._split_residual(y, predictor, xp)[1]
        return 2.0 * excess, 2.0 * xp.astype(excess != 0, excess.dtype)


SQUARED_ERROR = SquaredErrorLoss()
LOSSES: dict[str, type[ResidualLoss]] = {
    "squared_error": SquaredErrorLoss,
    "huber": HuberLoss,
    "epsilon_insensitive": EpsilonInsensitiveLoss,
    "squared_epsilon_insensitive": SquaredEpsilonInsensitiveLoss,
}


@lru_cache(maxsize=16)
def get_loss(name: str, epsilon: float = 0.0) -> ResidualLoss:
    """Return the loss with the public `name`. The caller validates that it is a key of `LOSSES`."""
    loss_class = LOSSES[name]
    return SQUARED_ERROR if loss_class.is_quadratic else loss_class(float(epsilon))
