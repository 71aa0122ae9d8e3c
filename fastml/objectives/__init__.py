"""The terms of a linear model's objective: ``sum(weights * loss) + penalty``."""

from .deviances import DevianceLoss, LogisticLoss, MultinomialLoss, make_tweedie_loss
from .links import IdentityLink, Link
from .losses import (
    LOSSES,
    SQUARED_ERROR,
    EpsilonInsensitiveLoss,
    HuberLoss,
    Loss,
    PiecewiseLinearLoss,
    QuantileLoss,
    ResidualLoss,
    ScaledHuberLoss,
    SquaredEpsilonInsensitiveLoss,
    SquaredErrorLoss,
    get_loss,
)
from .penalties import ElasticNetPenalty, L2Penalty, Penalty

__all__ = [
    "LOSSES",
    "SQUARED_ERROR",
    "DevianceLoss",
    "ElasticNetPenalty",
    "EpsilonInsensitiveLoss",
    "HuberLoss",
    "IdentityLink",
    "L2Penalty",
    "Link",
    "LogisticLoss",
    "Loss",
    "MultinomialLoss",
    "Penalty",
    "PiecewiseLinearLoss",
    "QuantileLoss",
    "ResidualLoss",
    "ScaledHuberLoss",
    "SquaredEpsilonInsensitiveLoss",
    "SquaredErrorLoss",
    "get_loss",
    "make_tweedie_loss",
]
