"""Metric and non-metric multidimensional scaling by SMACOF."""

from .fit import MDSResult, fit_mds
from .out_of_sample import transform_mds

__all__ = ["MDSResult", "fit_mds", "transform_mds"]
