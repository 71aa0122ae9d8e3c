"""Separable penalties on the coefficients. The intercept is never penalized."""

import math
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True, eq=False)
class Penalty:
    """``sum(feature_weights * (l2 * coef**2 + l1 * abs(coef)))``.

    `feature_weights` has shape (d,) and defaults to 1. If `positive`, the penalty of a negative
    coefficient is infinite. Solvers read these fields; models construct a subclass.
    """

    l2: float = 0.0
    l1: float = 0.0
    feature_weights: np.ndarray | None = field(default=None, kw_only=True)
    positive: bool = field(default=False, kw_only=True)

    def _apply_weights(self, strength: float) -> np.ndarray | float:
        return strength if self.feature_weights is None else strength * self.feature_weights

    def compute_value(self, coef: np.ndarray) -> float:
        """Return the penalty of `coef`, of shape (d,)."""
        if self.positive and (coef < 0).any():
            return math.inf
        value = coef.dot(self._apply_weights(self.l2) * coef)
        return float(value + (self._apply_weights(self.l1) * abs(coef)).sum() if self.l1 else value)

    def compute_alpha_max(self, gradient: np.ndarray) -> float:
        """Return the smallest multiple of this penalty at which all penalized coefficients are 0.

        `gradient` is the gradient of the loss at that solution. Without `l1` there may be no such
        multiple, and the result is infinite.
        """
        weights = np.broadcast_to(self._apply_weights(1.0), gradient.shape)
        magnitudes = (-gradient if self.positive else abs(gradient))[weights > 0]
        largest = float((magnitudes / weights[weights > 0]).max(initial=0))
        return largest and (largest / self.l1 if self.l1 else math.inf)


class L2Penalty(Penalty):
    """The ridge penalty ``alpha * sum(feature_weights * coef**2)``."""

    def __init__(
        self, alpha: float, *, feature_weights: np.ndarray | None = None, positive: bool = False
    ) -> None:
        super().__init__(alpha, feature_weights=feature_weights, positive=positive)


class ElasticNetPenalty(Penalty):
    """scikit-learn's ``alpha * (l1_ratio * abs(coef) + (1 - l1_ratio) * coef**2 / 2)``, summed."""

    def __init__(
        self,
        alpha: float,
        l1_ratio: float,
        *,
        feature_weights: np.ndarray | None = None,
        positive: bool = False,
    ) -> None:
        l2, l1 = alpha * (1 - l1_ratio) / 2, alpha * l1_ratio
        super().__init__(l2, l1, feature_weights=feature_weights, positive=positive)
