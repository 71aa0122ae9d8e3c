"""Selection of the nodes of the Newton basis from the values of X.

Each node is a median of its column, weighted by the squared product of the previous factors. As
with pivoting, this keeps the terms well-conditioned. Outliers become nodes, as does every value of
a column with few distinct values, whose higher terms are then exactly zero.
"""

import operator

import numpy as np

from fastml import _threading
from fastml._kernels.linear.newton_nodes import select_nodes
from fastml._linalg.rounding import find_varying_columns
from fastml._matrix import DesignMatrix, compute_row_norms

from .terms import NewtonBasis, list_monomials

_SAMPLE_SIZE = 512
_MAX_GROWTH = 256.0  # maximum ratio of any row's product to the sample's largest
_SCAN_BLOCK_SIZE = 2**17
_MAX_CANCELLATION = 1e11  # leaves about five significant digits

Sample = tuple[np.ndarray, np.ndarray]  # (d, m) values of each column, and their weights


def choose_sample(X: DesignMatrix, weights: np.ndarray | None, degree: int) -> Sample:
    """Return a sample of each column of X, from which to select nodes up to `degree`."""
    weighted_indices = None if weights is None or weights.all() else np.flatnonzero(weights)
    n = X.row_count if weighted_indices is None else len(weighted_indices)
    indices = np.arange(n) if n <= 4 * _SAMPLE_SIZE else np.arange(_SAMPLE_SIZE) * n // _SAMPLE_SIZE
    indices = indices if weighted_indices is None else weighted_indices[indices]
    while True:
        is_whole = len(indices) == X.row_count <= 4 * _SAMPLE_SIZE  # a slice is faster to read
        sample = X.copy_finite_rows(slice(0, n) if is_whole else indices).T
        sample_weights = (
            np.ones(len(indices)) if weights is None else weights[indices] / weights.max()
        )
        sample_weights = sample_weights[None].repeat(len(sample), axis=0)
        if len(indices) >= n or not degree:
            return sample, sample_weights
        factors, is_zero = compute_newton_factors(sample, sample_weights, degree)
        outlier_indices = np.setdiff1d(_find_outlier_rows(X, weights, factors, is_zero), indices)
        if not len(outlier_indices):
            return sample, sample_weights
        indices = np.concatenate([indices, outlier_indices])


def merge_samples(a: Sample, b: Sample, degree: int) -> Sample:
    """Concatenate two samples. A large result is reduced to ``2 * degree + 4`` nodes per column,
    each with the total weight of the values nearest to it."""
    if not (a[1].any() and b[1].any()):
        return a if a[1].any() else b
    sample, sample_weights, node_count = (
        np.hstack([a[0], b[0]]),
        np.hstack([a[1], b[1]]),
        2 * degree + 4,
    )
    if sample.shape[1] <= 4 * node_count:
        return sample, sample_weights
    nodes = compute_newton_factors(sample, sample_weights, node_count)[0][:, :, 0]
    nearest = np.abs(sample[:, :, None] - nodes[:, None]).argmin(axis=2)
    nearest += np.arange(0, nodes.size, node_count)[:, None]
    return nodes, np.bincount(nearest.ravel(), sample_weights.ravel(), nodes.size).reshape(
        nodes.shape
    )


def make_sample_basis(
    sample: np.ndarray, sample_weights: np.ndarray, degree: int, fit_intercept: bool
) -> NewtonBasis:
    """Return a basis of the polynomials up to `degree`; without `intercept`, of those zero at 0."""
    require_independent_terms(sample, degree, fit_intercept)
    return make_basis(
        sample, compute_newton_factors(sample, sample_weights, degree)[0], degree, fit_intercept
    )


def make_basis(
    sample: np.ndarray, factors: np.ndarray, degree: int, fit_intercept: bool
) -> NewtonBasis:
    """Return the basis of `make_sample_basis` from precomputed Newton `factors`."""
    monomials = list_monomials(len(sample), degree)
    if fit_intercept or not degree:
        return NewtonBasis.from_monomials(monomials, factors)
    # Without an intercept, a term's first factor is x itself, and that column's nodes shift by one.
    linear_factors = np.stack([np.zeros(len(sample)), _compute_unit_scales(sample)], axis=1)[
        :, None
    ]
    terms = NewtonBasis.from_monomials(monomials, factors)
    is_pure_power = np.array([m[0] == m[-1] for m in monomials])
    terms.factors[is_pure_power] = NewtonBasis.from_monomials(
        monomials, np.hstack([linear_factors, factors])
    ).factors[is_pure_power]
    return terms


def zero_constant_terms(
    terms: NewtonBasis, sample: np.ndarray, sample_weights: np.ndarray, eps: np.ndarray
) -> NewtonBasis:
    """Return `terms` with a scale of 0 for the differences that are only rounding error.

    A difference from a node no longer shows the magnitude of its column, so the solver would
    fit it. Only an unpenalized fit needs this.
    """
    if (np.abs(sample[:, -1] - sample[:, 0]) > 64 * eps * np.abs(sample[:, 0])).all():
        return terms
    deviations = sample - sample[:, :1]
    sample_weights = sample_weights / sample_weights.sum(axis=1, keepdims=True)
    deviations -= np.vecdot(deviations, sample_weights)[:, None]
    constant = ~find_varying_columns(
        eps, sample[:, 0], compute_row_norms(deviations * np.sqrt(sample_weights))
    )
    factors = terms.factors.copy()
    factors[constant[terms.links[:, 1]] & (factors[:, 0] != 0), 1] = 0.0
    return terms._replace(factors=factors)


def require_independent_terms(sample: np.ndarray, degree: int, fit_intercept: bool) -> None:
    """Raise ValueError if the terms without an intercept are numerically dependent.

    Two columns with large offsets are nearly proportional, and so are the terms that they start.
    """
    if fit_intercept:
        return
    ranges = np.ptp(sample, axis=1)
    distances = np.sort(np.abs(sample).min(axis=1)[ranges > 0] / ranges[ranges > 0])
    if degree > 1 and len(distances) > 1 and distances[-2] > _MAX_CANCELLATION ** (1 / degree):
        raise ValueError(
            f"Several columns of X lie {distances[-2]:.0e} times their range from zero, too far "
            f"for degree={degree} without an intercept. Set fit_intercept=True, or center X."
        )


def _compute_unit_scales(values: np.ndarray) -> np.ndarray:
    """Return the power of two that scales each row's maximum magnitude into [0.5, 1)."""
    return np.ldexp(1.0, -np.maximum(np.frexp(np.abs(values).max(axis=1))[1], -1000))


def compute_newton_factors(
    sample: np.ndarray, sample_weights: np.ndarray, degree: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (d, degree, 2) nodes and scales, and a mask of the columns whose product of
    factors is zero on the whole sample."""
    if np.count_nonzero(sample_weights != 1):
        order = np.arange(len(sample))[:, None], sample.argsort(axis=1)
        values, sample_weights = sample[order], sample_weights[order]
    else:  # `sort` is several times faster than `argsort`
        values = np.sort(np.ascontiguousarray(sample))
    factors, is_zero = np.empty((len(sample), degree, 2)), np.empty(len(sample), bool)
    arrays = (np.array(array, np.float64, order="C") for array in (values, sample_weights))
    select_nodes(*arrays, factors, is_zero)
    return factors, is_zero


def _find_outlier_rows(
    X: DesignMatrix, weights: np.ndarray | None, factors: np.ndarray, is_zero: np.ndarray
) -> np.ndarray:
    """Return each column's row with the largest product, if that far exceeds the sample's."""
    d, degree, _ = factors.shape
    powers = [(j,) * k for k in range(1, degree + 1) for j in range(d)]
    [terms] = NewtonBasis.from_monomials(powers, factors).expand(X).parts

    def find_block_maxima(start: int, stop: int) -> list[tuple[np.ndarray, np.ndarray]]:
        magnitudes = np.abs(terms[start:stop][:, -d:].T)
        if weights is not None:
            magnitudes[:, weights[start:stop] == 0] = 0.0
        argmax = magnitudes.argmax(axis=1)
        return [(magnitudes[np.arange(d), argmax], start + argmax)]

    maxima = _threading.run_tasks(
        find_block_maxima, X.row_count, max(_SCAN_BLOCK_SIZE // len(powers), 64), operator.iadd
    )
    magnitudes, row_indices = map(np.array, zip(*maxima, strict=True))
    largest = magnitudes.argmax(axis=0), np.arange(d)
    return row_indices[largest][~(magnitudes[largest] <= np.where(is_zero, 0.0, _MAX_GROWTH))]
