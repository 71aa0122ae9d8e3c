"""Ridge regression on monomial coefficients, in the monomial or the Newton basis."""

import numpy as np

from fastml._linalg import interruptible
from fastml._linalg.equations import RefinableProblem
from fastml._matrix import DenseMatrix
from fastml._threading import SMALL_CHOLESKY, configure_blas_threads
from fastml.moments.factored import MAX_STORED_ORDER
from fastml.solvers import LinearProblem, SolverResult
from fastml.solvers.normal_equations import solve_equations

from .mixing import PenaltyTransform, TransformedDesign
from .terms import NewtonBasis

_MAX_CANCELLATION = 256
_MAX_WIDE_CANCELLATION = 1e7  # leaves nine digits, and avoids a (p, p) matrix
_MAX_TRANSFORM_CANCELLATION = 1e9  # above it, a wide `PenaltyTransform` is inaccurate


def is_transform_unsuitable(problem: LinearProblem, terms: NewtonBasis) -> bool:
    """Return True if terms outnumber rows and a `PenaltyTransform` would be slow or inaccurate."""
    term_count = len(terms.links)
    if term_count <= problem.X.row_count:
        return False
    return (
        term_count > MAX_STORED_ORDER or terms.estimate_cancellation() > _MAX_TRANSFORM_CANCELLATION
    )


def are_monomials_accurate(problem: LinearProblem, terms: NewtonBasis) -> bool:
    """Return True if a fit on the rounded monomials is accurate, on X or any subset of its rows.

    The monomials may be ill-conditioned, but a wide fit uses only their largest singular values.
    """
    if terms.estimate_cancellation() <= _MAX_CANCELLATION:
        return True
    if not is_transform_unsuitable(problem, terms):
        return False
    unique_rows = DenseMatrix([np.unique(problem.X.copy_matrix(), axis=0)])
    with np.errstate(all="ignore"):
        powers = terms.make_monomial_basis().expand(unique_rows).copy_matrix()
        max_norm = np.linalg.norm(powers, axis=1).max()
    if not 1e-140 < max_norm < 1e140:
        return False
    deviations = powers - powers.mean(axis=0) if problem.fit_intercept else powers
    singular_values = interruptible.svd(deviations, compute_uv=False)[
        : len(powers) - problem.fit_intercept
    ]
    return bool(max_norm < _MAX_WIDE_CANCELLATION * singular_values.min(initial=np.inf))


def fit_ridge(
    least_squares: RefinableProblem, alpha: np.ndarray, terms: NewtonBasis
) -> tuple[SolverResult, np.ndarray]:
    """Return the penalized fit to `terms` in their basis, and the monomial coefficients."""
    with configure_blas_threads(len(terms.links), SMALL_CHOLESKY):
        transform = PenaltyTransform.from_basis(terms)
        design = TransformedDesign(least_squares, transform.matrix, least_squares.tolerance)
        fit = solve_equations(design, alpha, transform.penalty)
        transformed, origin = fit.solution, least_squares.equations.x_origin
        coef = transform.matrix @ transformed.coef
        solution = transformed._replace(
            coef=coef, intercept=transformed.prediction_at_origin - origin @ coef, origin=origin
        )
        return fit._replace(solution=solution), transform.to_monomials @ transformed.coef
