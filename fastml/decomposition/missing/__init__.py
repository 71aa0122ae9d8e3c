"""Gaussian factor models of rows with missing values, shared by PCA and factor analysis."""

from .maximize import maximize_observed_likelihood
from .posterior import FactorModel
from .queries import score_incomplete_rows, transform_incomplete_rows
from .rows import IncompleteRows, read_incomplete_rows

__all__ = [
    "FactorModel",
    "IncompleteRows",
    "maximize_observed_likelihood",
    "read_incomplete_rows",
    "score_incomplete_rows",
    "transform_incomplete_rows",
]
