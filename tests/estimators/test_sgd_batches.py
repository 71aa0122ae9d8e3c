"""SGDRegressor.partial_fit on many correlated columns, in each form of its stored Hessian."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastml import Ridge, SGDRegressor
from fastml.solvers.descent import hessian, recent_rows


def make_correlated_data(row_count, column_count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count)) + 3 * rng.normal(size=(row_count, 1)) + 10
    y = X @ rng.normal(size=column_count) + rng.normal(size=row_count)
    return X, y, rng.integers(0, 3, row_count)


def fit_batches(model, X, y, weights, batch_count):
    for indices in np.split(np.arange(len(y)), batch_count):
        model = pickle.loads(pickle.dumps(model))
        model.partial_fit(X[indices], y[indices], weights[indices])
    return model


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    ("shape", "convert"),
    [((600, 257), np.asarray), ((600, 257), sparse.csr_array), ((60, 4097), np.asarray)],
)
def test_batches_give_the_ridge_solution(shape, convert, fit_intercept):
    X, y, weights = make_correlated_data(*shape)
    model = fit_batches(SGDRegressor(fit_intercept=fit_intercept), convert(X), y, weights, 6)
    expected = Ridge(1e-4 * weights.sum(), fit_intercept=fit_intercept).fit(X, y, weights)
    assert_allclose(model.coef_, expected.coef_, atol=1e-3)


def test_wide_sparse_batches_approach_the_ridge_solution():
    rng = np.random.default_rng(0)
    X = sparse.random_array((600, 2049), density=0.01, format="csr", rng=rng)
    y, weights = X @ rng.normal(size=2049) + 5, rng.integers(0, 3, 600)
    model = fit_batches(SGDRegressor(), X, y, weights, 6)
    assert_allclose(model.coef_, Ridge(1e-4 * weights.sum()).fit(X, y, weights).coef_, atol=0.02)


@pytest.mark.parametrize("loss", ["squared_error", "huber"])
def test_rows_beyond_the_storage_limit_still_contribute(monkeypatch, loss):
    monkeypatch.setattr(hessian, "_MAX_DENSE_BATCH_COLUMNS", 0)
    monkeypatch.setattr(recent_rows, "_MAX_DENSE_ENTRIES", 100 * 201)
    X, y, _ = make_correlated_data(2000, 200)
    model = fit_batches(SGDRegressor(loss, epsilon=1.35), X, y, np.ones(2000), 40)
    assert np.mean((model.predict(X) - y) ** 2) < 2  # the noise variance is 1
    assert len(pickle.dumps(model)) < X.nbytes / 10
