"""Locally linear embedding: local fits, then the null space of their sparse cost matrix."""

from .fit import METHODS, fit_lle, transform_lle

__all__ = ["METHODS", "fit_lle", "transform_lle"]
