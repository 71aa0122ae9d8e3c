"""Mergeable statistics of the rows of X, computed in one pass."""

from .class_scatter import Scatter, scatter
from .factored import FactoredMoments
from .factoring import compute_factored_moments
from .summary import Moments, compute_moments, covariance, gram

__all__ = [
    "FactoredMoments",
    "Moments",
    "Scatter",
    "compute_factored_moments",
    "compute_moments",
    "covariance",
    "gram",
    "scatter",
]
