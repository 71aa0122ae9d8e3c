"""Sums over one-hot rows, compared with exact integer and rational arithmetic."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastml
from fastml._data import as_matrix


def make_one_hot(n, variable_count, level_count=40, density=0.9):
    """Return one-hot X with one dominant level and some missing variables, and the generator."""
    rng = np.random.default_rng(n)
    columns = rng.integers(level_count, size=(n, variable_count)) + level_count * np.arange(
        variable_count
    )
    columns[rng.random(n) < 0.7, 0] = 0
    X = np.zeros((n, level_count * variable_count))
    np.put_along_axis(X, columns, rng.random(columns.shape) < density, axis=1)
    return X, rng


@pytest.mark.parametrize(("n", "variable_count"), [*((300, k) for k in range(1, 7)), (17_001, 4)])
def test_products(n, variable_count):
    X, rng = make_one_hot(n, variable_count)
    X_sparse, labels, Y = sparse.csr_array(X), rng.integers(3, size=n), rng.normal(size=(n, 2))
    assert_allclose(fastml.gram(X_sparse), X.T @ X, rtol=0)
    assert_allclose(fastml.covariance(X_sparse), np.cov(X.T), atol=1e-13)
    means = np.array([X[labels == k].mean(axis=0) for k in range(3)])
    within = (X - means[labels]).T @ (X - means[labels])
    assert_allclose(fastml.scatter(X_sparse, labels).within, within, atol=1e-12 * n)
    expected_coef = np.linalg.lstsq(X - X.mean(axis=0), Y - Y.mean(axis=0))[0]
    assert_allclose(fastml.linear_fit(X_sparse, Y).coef.T, expected_coef, atol=1e-10)


def test_duplicates_and_a_column_of_ones():
    X, _ = make_one_hot(500, 3)
    X[:, 1] = 1
    assert not fastml.covariance(sparse.csr_array(X))[1].any()
    duplicated = sparse.csr_array((np.ones(1000), np.arange(1000) // 2 % 90, 2 * np.arange(501)))
    assert_allclose(fastml.gram(duplicated), (duplicated.T @ duplicated).toarray(), rtol=0)


def test_residual_sums_are_accurate_under_cancellation():
    X, rng = make_one_hot(100, 3, level_count=4)
    coef, intercept, origin = rng.normal(size=(12, 2)), rng.normal(size=2), rng.normal(size=14)
    Y = (X - origin[:12]) @ coef + intercept + origin[12:] + 1e-9 * rng.normal(size=(100, 2))
    matrix = as_matrix(sparse.csr_array(X), sparse=True).concatenate_columns(as_matrix(Y))
    to_fractions = np.vectorize(Fraction)
    shifted = to_fractions(np.c_[X, Y]) - to_fractions(origin)
    r = shifted[:, 12:] - shifted[:, :12] @ to_fractions(coef) - to_fractions(intercept)
    expected = shifted[:, :12].T @ r, r.sum(axis=0), (r * r).sum(axis=0)
    for actual, exact_sum in zip(
        matrix.compute_residual_sums(None, origin, coef, intercept), expected, strict=True
    ):
        assert_allclose(actual, exact_sum.astype(float), rtol=1e-13)
