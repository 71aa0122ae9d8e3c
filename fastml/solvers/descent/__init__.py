"""Iterative solvers for any `ResidualLoss`, with L1 and L2 penalties."""

from .base import DescentOptions, OptimizerState
from .fixed_step import FixedStepSolver
from .lbfgs import LBFGSSolver
from .piecewise_linear import PiecewiseLinearSolver
from .stochastic import SCHEDULES, SGDSchedule, SGDSolver

__all__ = [
    "SCHEDULES",
    "DescentOptions",
    "FixedStepSolver",
    "LBFGSSolver",
    "OptimizerState",
    "PiecewiseLinearSolver",
    "SGDSchedule",
    "SGDSolver",
]
