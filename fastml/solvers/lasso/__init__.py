"""Least squares and quadratic models with an L1 or elastic-net penalty."""

from .selection import select_lasso_solvers, select_path_solver

__all__ = ["select_lasso_solvers", "select_path_solver"]
