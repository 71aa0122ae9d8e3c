"""Maximum-likelihood factor analysis."""

from .fit import FactorSettings, fit_factors_from_matrix, fit_factors_from_moments
from .result import FactorResult
from .rotation import ROTATIONS

__all__ = [
    "ROTATIONS",
    "FactorResult",
    "FactorSettings",
    "fit_factors_from_matrix",
    "fit_factors_from_moments",
]
