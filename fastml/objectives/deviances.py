"""The losses of generalized linear models: half the unit deviance of each family."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np

from fastml._kernels.optimize import deviances

from .links import IdentityLink, LogitLink, LogLink
from .losses import Array, Loss


@dataclass(frozen=True)
class DevianceLoss(Loss):
    """Half a unit deviance.

    Attributes
    ----------
    power : float
        For a Tweedie family, the variance is proportional to ``mean**power``.
    uses_fisher : bool
        Whether `compute_gradient_hessian` returns the expected second derivative, for inference.
    """

    power: float = 0.0
    uses_fisher: bool = False

    @property
    def kernel_parameters(self) -> deviances.LossParameters | None:
        if self.kernel_code is None:
            return None
        return self.kernel_code, float(self.power), self.uses_fisher


@dataclass(frozen=True)
class NormalLoss(DevianceLoss):
    """``(predictor - y)**2 / 2``."""

    kernel_code = deviances.NORMAL

    def compute_value(self, y: Array, predictor: Array, xp: ModuleType = np) -> Array:
        return xp.square(predictor - y) / 2

    def compute_gradient_hessian(
        self, y: Array, predictor: Array, xp: ModuleType = np
    ) -> tuple[Array, Array]:
        return predictor - y, xp.ones_like(predictor)


@dataclass(frozen=True)
class LogisticLoss(DevianceLoss):
    """The negative log-probability of `y`, which is 0 or 1, given the log-odds."""

    link = LogitLink()
    kernel_code = deviances.LOGISTIC

    def compute_value(self, y: Array, predictor: Array, xp: ModuleType = np) -> Array:
        return xp.logaddexp(xp.zeros_like(predictor), (1 - 2 * y) * predictor)

    def compute_gradient_hessian(
        self, y: Array, predictor: Array, xp: ModuleType = np
    ) -> tuple[Array, Array]:
        value = self.compute_value(y, predictor, xp)
        error_probability = -xp.expm1(-value)
        return (1 - 2 * y) * error_probability, error_probability * xp.exp(-value)


@dataclass(frozen=True)
class TweedieLoss(DevianceLoss):
    """The Tweedie family with the log link. `power` 1 is Poisson, and 2 is gamma."""

    link = LogLink()
    kernel_code = deviances.TWEEDIE

    def compute_value(self, y: Array, predictor: Array, xp: ModuleType = np) -> Array:
        p, magnitude = self.power, xp.abs(y) if self.power == 0 else xp.where(y > 0, y, 0.0)
        gradient, fisher = self._compute_gradient_fisher(y, predictor, xp)
        if p in (1, 2):
            log_ratio = xp.log(xp.where(y > 0, y, 1.0)) - predictor
            return y * log_ratio + gradient if p == 1 else -log_ratio - gradient
        return (magnitude ** (2 - p) / (2 - p) + gradient - fisher) / (1 - p) + fisher / (2 - p)

    def compute_gradient_hessian(
        self, y: Array, predictor: Array, xp: ModuleType = np
    ) -> tuple[Array, Array]:
        gradient, fisher = self._compute_gradient_fisher(y, predictor, xp)
        return gradient, self._select_curvature(fisher + (1 - self.power) * gradient, fisher, xp)

    @property
    def has_exact_hessian(self) -> bool:
        return 1 <= self.power <= 2

    def _select_curvature(self, observed: Array, fisher: Array, xp: ModuleType) -> Array:
        if self.uses_fisher or self.has_exact_hessian:
            return fisher if self.uses_fisher else observed
        return xp.maximum(observed, deviances.MIN_FISHER_FRACTION * fisher)

    def _compute_gradient_fisher(
        self, y: Array, predictor: Array, xp: ModuleType
    ) -> tuple[Array, Array]:
        fisher = xp.exp((2 - self.power) * predictor)
        return fisher - y * xp.exp((1 - self.power) * predictor), fisher

    def validate_target(self, y: Array, xp: ModuleType = np, first_row: int = 0) -> None:
        minimum = float(xp.min(y))
        if self.power > 0 and minimum <= 0 and (minimum < 0 or self.power >= 2):
            name = {1.0: "HalfPoissonLoss", 2.0: "HalfGammaLoss"}.get(self.power, "HalfTweedieLoss")
            raise ValueError(
                f"Some value(s) of y are out of the valid range of the loss {name!r}: y must be "
                f"{'positive' if self.power >= 2 else 'at least 0'} for power={self.power:g}, "
                f"but row {first_row + int(xp.argmin(y))} is {minimum:g}."
            )


@dataclass(frozen=True)
class IdentityTweedieLoss(TweedieLoss):
    """The Tweedie family with the identity link. A predictor of at most 0 has no finite loss."""

    link = IdentityLink()  # type: ignore[assignment]
    kernel_code = None  # type: ignore[assignment]

    @property
    def has_exact_hessian(self) -> bool:
        return False

    def compute_value(self, y: Array, predictor: Array, xp: ModuleType = np) -> Array:
        return super().compute_value(y, xp.log(predictor), xp)

    def compute_gradient_hessian(
        self, y: Array, predictor: Array, xp: ModuleType = np
    ) -> tuple[Array, Array]:
        fisher = predictor**-self.power
        gradient = fisher * (predictor - y)
        observed = fisher - self.power * gradient / predictor
        return gradient, self._select_curvature(observed, fisher, xp)


@dataclass(frozen=True)
class MultinomialLoss(Loss):
    """The negative log-probability of the class index `y`, given an (n, k) array of scores."""

    class_count: int

    def compute_value(self, y: Array, predictor: Array, xp: ModuleType = np) -> Array:
        log_probabilities = self._compute_log_probabilities(predictor, xp)
        return -xp.sum(xp.where(self._mark_classes(y, xp), log_probabilities, 0.0), axis=1)

    def compute_gradient_hessian(
        self, y: Array, predictor: Array, xp: ModuleType = np
    ) -> tuple[Array, Array]:
        """Return the gradients, and each row's p, whose Hessian is ``diag(p) - outer(p, p)``."""
        probabilities = xp.exp(self._compute_log_probabilities(predictor, xp))
        return xp.where(self._mark_classes(y, xp), probabilities - 1, probabilities), probabilities

    def _mark_classes(self, y: Array, xp: ModuleType) -> Array:
        return y[:, None] == xp.arange(self.class_count, dtype=y.dtype, device=y.device)

    def _compute_log_probabilities(self, predictor: Array, xp: ModuleType) -> Array:
        shifted = predictor - xp.max(predictor, axis=1, keepdims=True)
        return shifted - xp.log(xp.sum(xp.exp(shifted), axis=1, keepdims=True))


def make_tweedie_loss(power: float, has_log_link: bool = True) -> DevianceLoss:
    """Return the loss of a Tweedie family."""
    if has_log_link:
        return TweedieLoss(power)
    return IdentityTweedieLoss(power) if power else NormalLoss()
