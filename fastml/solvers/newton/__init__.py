"""Newton's method (iteratively reweighted least squares) for any smooth loss."""

from .solver import NewtonOptions, NewtonSolver

__all__ = ["NewtonOptions", "NewtonSolver"]
