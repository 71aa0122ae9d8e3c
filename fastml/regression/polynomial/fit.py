"""Least squares on polynomial terms, reported as monomial coefficients."""

from typing import NamedTuple

import numpy as np

from fastml._data import require_memory
from fastml._linalg.spectrum import EPS
from fastml.moments import Moments
from fastml.moments.factored import MAX_STORED_ORDER
from fastml.moments.folds import Folds
from fastml.moments.summaries import Summaries, make_fold_summaries
from fastml.regression.basis import materialize_if_cheap
from fastml.solvers import LinearProblem, SolverResult, solve_linear_problem
from fastml.solvers.equations import MatrixEquations
from fastml.solvers.normal_equations import get_stored_moments

from .batches import PolynomialMoments, make_polynomial_moments
from .degree import DegreeErrors, cross_validate, validate_by_refits
from .nodes import (
    choose_sample,
    compute_newton_factors,
    make_basis,
    require_independent_terms,
    zero_constant_terms,
)
from .ridge import are_monomials_accurate, fit_ridge, is_transform_unsuitable
from .terms import NewtonBasis, count_terms

# A `PenaltyTransform` costs a pass over this many rows per term, and excludes the dual solver. With
# fewer rows, ridge uses the monomials directly if they are accurate.
_TRANSFORM_ROWS_PER_TERM = 50


class PolynomialFit(NamedTuple):
    """A `fit` to `terms`, with the (p, t) `coef` and (t,) `intercept` of the monomials."""

    degree: int
    terms: NewtonBasis
    fit: SolverResult
    coef: np.ndarray
    intercept: np.ndarray
    errors: DegreeErrors | None
    summary: PolynomialMoments | None = None  # the state for `partial_fit`

    @staticmethod
    def from_solution(
        degree: int,
        terms: NewtonBasis,
        fit: SolverResult,
        coef: np.ndarray | None,
        errors: DegreeErrors | None,
    ) -> "PolynomialFit":
        """Convert `fit` to monomial coefficients, unless `coef` already holds them."""
        with np.errstate(over="ignore", invalid="ignore"):  # a coefficient may exceed float64
            powers = terms.convert_coef(fit.solution.coef)
        coef = powers[1:] if coef is None else coef
        return PolynomialFit(degree, terms, fit, coef, fit.solution.intercept + powers[0], errors)


def fit_polynomial(
    problem: LinearProblem, degrees: list[int], folds: Folds | None
) -> PolynomialFit:
    """Fit ``degrees[0]``, or with `folds`, the degree with the lowest validation error."""
    X, max_degree, fit_intercept = problem.X, max(degrees), problem.fit_intercept
    term_counts = [count_terms(X.column_count, degree) for degree in degrees]
    p = max(term_counts)
    is_wide = p > max(X.row_count, MAX_STORED_ORDER)
    byte_count = 64 * p * (min(p, X.row_count) if folds is None or is_wide else p)
    require_memory(byte_count, f"a fit of {p:,} polynomial terms", "lower the degree")
    with np.errstate(all="ignore"):  # overflow raises an error in the moments
        sample, sample_weights = choose_sample(X, problem.weights, max_degree)
        factors = compute_newton_factors(sample, sample_weights, max_degree + 1)[0]
        terms = make_basis(sample, factors, max_degree, fit_intercept)
        if not problem.alpha.any():
            terms = zero_constant_terms(terms, sample, sample_weights, X.eps)
        elif folds is not None:
            is_wide = is_transform_unsuitable(problem, terms)
            is_wide = is_wide and are_monomials_accurate(problem, terms)

    errors, moments = None, None
    if folds is not None and is_wide:
        errors = validate_by_refits(problem, terms, term_counts, folds)
    elif folds is not None:
        require_independent_terms(sample, max_degree, fit_intercept)
        errors, moments = cross_validate(problem, terms, term_counts, folds)
    index = 0 if errors is None else errors.best_index
    terms = terms.truncate(term_counts[index])
    result, ridge_moments = _fit_terms(problem, terms, degrees[index], sample, errors)

    if not (fit_intercept and p):  # `PolynomialMoments` requires a constant term
        return result
    if folds is None and ridge_moments:
        moments = [ridge_moments]
    if moments:
        summaries = make_fold_summaries(moments, np.append([EPS] * p, problem.y.eps))
    elif folds is None and (total := get_stored_moments(result.fit, X.row_count)):
        if result.terms is not terms:  # the fit used monomials
            powers = terms.make_conversion_matrix()
            total = total.mapped(powers[1:], powers[0])
        summaries = Summaries((total,))
    else:
        summaries = None
    if summaries is None:
        return result
    nodes = factors[:, :, 0]
    summary = make_polynomial_moments(summaries, factors, nodes, np.ones(nodes.shape))
    return result._replace(summary=summary)


def _fit_terms(
    problem: LinearProblem,
    terms: NewtonBasis,
    degree: int,
    sample: np.ndarray,
    errors: DegreeErrors | None,
) -> tuple[PolynomialFit, Moments | None]:
    """Fit `terms`, or their monomials if that is cheaper. Also return a ridge fit's moments."""
    term_count, coef, moments = len(terms.links), None, None
    use_transform = bool(term_count and problem.alpha.any())
    has_few_rows = problem.X.row_count < _TRANSFORM_ROWS_PER_TERM * term_count
    with np.errstate(over="ignore", invalid="ignore"):  # a coefficient may exceed float64
        if use_transform and has_few_rows and are_monomials_accurate(problem, terms):
            terms, use_transform = terms.make_monomial_basis(), False
        else:
            require_independent_terms(sample, degree, problem.fit_intercept)
        expanded = problem._replace(X=materialize_if_cheap(terms.expand(problem.X)))
        if use_transform:
            least_squares = MatrixEquations(expanded)
            (fit, coef), moments = (
                fit_ridge(least_squares, problem.alpha, terms),
                least_squares.moments,
            )
        else:
            fit = solve_linear_problem(expanded)
    return PolynomialFit.from_solution(degree, terms, fit, coef, errors), moments
