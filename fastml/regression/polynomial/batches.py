"""Polynomial fits from batches, whose range is not known in advance.

Each batch has moments in its own Newton basis. A merge selects nodes for the rows of both operands
and converts both to the new basis, by interpolating its terms at the old nodes. A polynomial that
is bounded on all rows is bounded on a subset, so the conversion is stable.
"""

from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from scipy.linalg import solve_triangular

from fastml._data import require_memory
from fastml._data.sources import Batch
from fastml._matrix import DenseMatrix
from fastml._serialization import Versioned
from fastml._threading import SMALL_CHOLESKY, configure_blas_threads
from fastml.moments import FactoredMoments
from fastml.moments.splits import FoldMoments
from fastml.moments.summaries import Summaries, reduce_batch_by_fold
from fastml.regression.polynomial.degree import validate_by_moments
from fastml.regression.polynomial.ridge import fit_ridge
from fastml.solvers import LinearProblem, SolverResult, solve_linear_problem
from fastml.solvers.equations import MomentEquations
from fastml.solvers.interface import set_centering

from .degree import DegreeErrors, ValidationResult, select_model
from .nodes import (
    choose_sample,
    compute_newton_factors,
    make_sample_basis,
    merge_samples,
    zero_constant_terms,
)
from .terms import NewtonBasis, count_terms, list_monomials


@dataclass(frozen=True, eq=False)
class PolynomialMoments(Versioned):
    """Mergeable statistics of `PolynomialRegression`. ``a + b`` covers the rows of both.

    Attributes
    ----------
    folds : Summaries
        For each fold, the `FactoredMoments` of the terms, followed by y.
    factors : ndarray of shape (d, degree + 1, 2)
        Each column's nodes and scales. The last node is in no term; it completes the grid.
    sample, shares : ndarray of shape (d, m)
        Sampled values of each column, and their weights.
    """

    folds: Summaries
    factors: np.ndarray
    sample: np.ndarray
    shares: np.ndarray

    @property
    def degree(self) -> int:
        return self.factors.shape[1] - 1

    def __add__(self, other: "PolynomialMoments") -> "PolynomialMoments":
        self.require(other.degree, len(other.folds.parts))
        sample, sample_weights = merge_samples(
            (self.sample, self.shares), (other.sample, other.shares), self.degree
        )
        factors = compute_newton_factors(sample, sample_weights, self.degree + 1)[0]
        terms = _make_basis(factors)
        folds = self.restated(terms) + other.restated(terms)
        return PolynomialMoments(folds, factors, sample, sample_weights)

    def require(self, degree: int, n_folds: int) -> None:
        """Raise `ValueError` unless `degree` and `n_folds` match those of these moments."""
        Summaries(self.folds.parts, ("degree", self.degree)).require(n_folds, ("degree", degree))

    def restated(self, terms: NewtonBasis) -> Summaries:
        """Return the fold moments in the basis `terms`, whose degree must not be higher."""
        current_terms = _make_basis(self.factors)
        if np.array_equal(terms.factors, current_terms.factors):
            return self.folds
        d = len(self.factors)
        grid = DenseMatrix([self.factors[np.arange(d), _list_exponents(d, self.degree), 0]])
        values = np.vstack(
            [np.ones(grid.row_count), current_terms.expand(grid).copy_transposed()]
        ).T
        is_nonzero = values.diagonal() != 0  # any other term is zero on all the rows
        new_values = terms.expand(grid).copy_transposed().T
        matrix = np.zeros_like(new_values)
        with configure_blas_threads(len(is_nonzero), SMALL_CHOLESKY):
            triangle = values[is_nonzero][:, is_nonzero]
            matrix[is_nonzero] = solve_triangular(
                triangle, new_values[is_nonzero], lower=True, check_finite=False
            )
            parts = (fold and fold.mapped(matrix[1:], matrix[0]) for fold in self.folds.parts)
            return Summaries(tuple(parts))


@cache
def _list_exponents(column_count: int, degree: int) -> np.ndarray:
    """Return the exponents of the constant and of each term, which also index its grid point."""
    monomials = [(), *list_monomials(column_count, degree)]
    return np.array([[m.count(j) for j in range(column_count)] for m in monomials])


def _make_basis(factors: np.ndarray) -> NewtonBasis:
    links, factor_indices = _make_index_basis(*factors.shape[:2])
    return NewtonBasis(links, factors.reshape(-1, 2)[factor_indices])


@cache
def _make_index_basis(column_count: int, node_count: int) -> NewtonBasis:
    """Return the basis with each factor replaced by its flat index."""
    factor_indices = np.arange(column_count * node_count).reshape(column_count, node_count)
    return NewtonBasis.from_monomials(list_monomials(column_count, node_count - 1), factor_indices)


def reduce_polynomial_batch(degree: int, n_folds: int, batch: Batch) -> PolynomialMoments:
    """Return the moments of the terms of `batch` up to `degree`, which is at least 1."""
    X, weights = batch.get_host_matrix(), batch.read_weights()
    term_count = count_terms(X.column_count, degree)
    require_memory(
        64 * term_count**2, f"a summary of {term_count:,} polynomial terms", "lower the degree"
    )
    has_weight = weights is None or weights.any()
    with np.errstate(all="ignore"):  # overflow raises an error in the moments
        sample, sample_weights = choose_sample(X, weights if has_weight else None, degree)
        factors = compute_newton_factors(sample, sample_weights, degree + 1)[0]
    expand = partial(_make_basis(factors).expand, is_batch=True)
    folds = reduce_batch_by_fold(batch, n_folds, expand=expand)
    return make_polynomial_moments(folds, factors, sample, sample_weights)


def make_polynomial_moments(
    folds: Summaries, factors: np.ndarray, sample: np.ndarray, sample_weights: np.ndarray
) -> PolynomialMoments:
    """Combine fold moments with the sample from which their nodes were selected."""
    weight = sum(fold.weights.item() for fold in folds.parts if fold)
    return PolynomialMoments(
        folds, factors, sample, sample_weights * (weight / sample_weights[0].sum())
    )


def fit_polynomial_from_moments(
    summary: PolynomialMoments, degrees: list[int], alpha: float, centered: bool, eps: np.ndarray
) -> tuple[int, NewtonBasis, SolverResult, np.ndarray | None, DegreeErrors | None]:
    """Return the best of `degrees`, its terms, its fit, the monomial coefficients if penalized,
    and the errors if there are several folds. `eps` is the machine epsilon of each column of X."""
    terms = make_sample_basis(summary.sample, summary.shares, summary.degree, centered)
    if not alpha:
        terms = zero_constant_terms(terms, summary.sample, summary.shares, eps)
    feature_count, term_eps = len(terms.links), terms.estimate_epsilon(eps)

    def raise_epsilon(fold: FactoredMoments) -> FactoredMoments:
        raised = np.maximum(fold.eps[:feature_count], term_eps)
        return replace(fold, eps=np.append(raised, fold.eps[feature_count:]))

    folds = Summaries(tuple(fold and raise_epsilon(fold) for fold in summary.restated(terms).parts))
    term_counts, total = (
        [count_terms(len(summary.sample), degree) for degree in degrees],
        folds.total(),
    )
    target_count = len(total.eps) - feature_count
    alphas = np.full(target_count, alpha)

    def validate_targets(group: slice) -> ValidationResult:
        moments = FoldMoments.from_summaries(folds.select_targets(feature_count, group))
        return validate_by_moments(moments, terms, term_counts, alphas[group], centered, term_eps)

    errors = (
        select_model(validate_targets, target_count, term_counts) if len(folds.parts) > 1 else None
    )
    best_index = 0 if errors is None else errors.best_index
    best_terms, total = terms.truncate(p := term_counts[best_index]), set_centering(total, centered)
    if p < feature_count:  # without terms, the model has one column of zeros
        total = total.mapped(np.eye(feature_count, max(p, 1)) * (p > 0))
    if alpha and p:
        fit, coef = fit_ridge(MomentEquations(total, p), alphas, best_terms)
    else:
        fit, coef = solve_linear_problem(LinearProblem.from_moments(total, alphas, centered)), None
    return degrees[best_index], best_terms, fit, coef, errors
