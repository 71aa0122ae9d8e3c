"""Link functions, which map the expected target to the linear predictor."""

from types import ModuleType
from typing import Protocol

import numpy as np


class Link(Protocol):
    """An invertible, elementwise map from the expected target to the linear predictor."""

    def compute_predictor(self, mean: np.ndarray, /) -> np.ndarray:
        """Return the linear predictor for the expected target `mean`."""

    def compute_mean(self, predictor: np.ndarray, /, xp: ModuleType = np) -> np.ndarray:
        """Return the expected target for the linear `predictor`."""


class IdentityLink:
    """The link of a model whose linear predictor is its prediction."""

    def compute_predictor(self, mean: np.ndarray, /) -> np.ndarray:
        return mean

    def compute_mean(self, predictor: np.ndarray, /, xp: ModuleType = np) -> np.ndarray:
        return predictor


class LogLink:
    """The link of a positive mean."""

    def compute_predictor(self, mean: np.ndarray, /) -> np.ndarray:
        return np.log(mean)

    def compute_mean(self, predictor: np.ndarray, /, xp: ModuleType = np) -> np.ndarray:
        return xp.exp(predictor)


class LogitLink:
    """The link of a probability, whose predictor is the log-odds."""

    def compute_predictor(self, mean: np.ndarray, /) -> np.ndarray:
        return np.log(mean) - np.log1p(-mean)

    def compute_mean(self, predictor: np.ndarray, /, xp: ModuleType = np) -> np.ndarray:
        return xp.exp(-xp.logaddexp(xp.zeros_like(predictor), -predictor))
