"""The attributes, inference and `partial_fit` that sparse fits support."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastml import LinearRegression


@pytest.mark.parametrize("level_count", [400, 600, 1000])
def test_one_hot_fits_support_summary_and_partial_fit(level_count):
    X = sparse.eye_array(level_count, format="csr")[np.arange(5 * level_count) % level_count][:, 1:]
    y = np.random.default_rng(0).normal(size=(5, level_count))
    model = LinearRegression().fit(X, y.ravel())
    variance = y.var(axis=0, ddof=1).mean()
    assert_allclose(model.summary().std_errors[1:], np.sqrt(2 * variance / 5))
    means = y.mean(axis=0)
    assert_allclose(
        model.partial_fit(X, 3 * y.ravel()).coef_, 2 * (means[1:] - means[0]), atol=1e-9
    )


def test_summary_factors_a_fit_that_was_solved_by_iteration():
    rng = np.random.default_rng(0)
    X = sparse.random_array((6000, 600), density=0.01, rng=rng, format="csr")
    y, weights = rng.normal(size=6000), rng.uniform(1, 2, 6000)
    model = LinearRegression().fit(X, y, weights)
    with pytest.raises(ValueError, match=r"solved by iteration, call summary\(X, y\)"):
        model.summary()
    with pytest.raises(ValueError, match="given to fit"):
        model.summary(X, y[::-1], weights)
    expected = LinearRegression().fit(X.toarray(), y, weights)
    assert_allclose(model.summary(X, y, weights).std_errors, expected.summary().std_errors)
    assert_allclose(model.predict_interval(X[:3]), expected.predict_interval(X[:3]))


@pytest.mark.parametrize(("d", "has_rank"), [(256, True), (257, False), (700, False)])
def test_rank_attribute_does_not_depend_on_the_solver(d, has_rank):
    rng = np.random.default_rng(0)  # 257 columns are solved directly, and 700 by iteration
    X, y = sparse.random_array((3000, d), density=5 / d, rng=rng), rng.normal(size=3000)
    model = LinearRegression().fit(X, y)
    assert hasattr(model, "rank_") == hasattr(model, "singular_") == has_rank
    model.summary(X, y)
    assert model.rank_ == d
    expected = np.linalg.svd(X.toarray() - X.mean(axis=0), compute_uv=False)
    assert_allclose(model.singular_, expected)
