"""Solvers of linear models. `solve_linear_problem` tries those that `select_solvers` returns."""

from .interface import LinearProblem, Solver, SolverResult
from .selection import select_solvers, solve_linear_problem

__all__ = [
    "LinearProblem",
    "Solver",
    "SolverResult",
    "select_solvers",
    "solve_linear_problem",
]
