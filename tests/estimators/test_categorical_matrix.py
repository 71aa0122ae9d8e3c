"""Every linear model fits categorical codes as it fits their one-hot expansion."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from fastml import GradientDescentRegressor, LinearRegression, Ridge, RidgeCV, SGDRegressor
from fastml._matrix import CategoricalMatrix, make_matrix

MODELS = [
    LinearRegression(),
    LinearRegression(positive=True),
    Ridge(),
    Ridge(fit_intercept=False),
    Ridge(positive=True),
    RidgeCV(),
    RidgeCV(cv=3),
    GradientDescentRegressor(tol=1e-10),
    GradientDescentRegressor(loss="huber", tol=1e-10),
    GradientDescentRegressor(0.01, batch_size=32, max_iter=3, random_state=0),
    SGDRegressor(tol=1e-10),
    SGDRegressor(loss="epsilon_insensitive", tol=1e-10),
    SGDRegressor(eta0=0.01, learning_rate="invscaling", max_iter=3, tol=None, random_state=0),
]


def make_data(row_count, level_count):
    rng = np.random.default_rng(0)
    large = CategoricalMatrix(rng.permutation(row_count) % level_count, level_count, reference=0)
    small = CategoricalMatrix(rng.integers(0, 4, row_count, np.int8), 4, reference=0)
    X = make_matrix([rng.normal(size=(row_count, 2)), large, small])
    A = X.copy_matrix().toarray()
    y = A @ rng.normal(size=A.shape[1]) + rng.normal(size=row_count) * (1 + A[:, 0] ** 2)
    return X, A, y, rng.uniform(0.5, 2, row_count)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("model", MODELS, ids=repr)
@pytest.mark.parametrize("shape", [(300, 7), (20, 19), (1200, 520)], ids=str)
def test_model_matches_the_expansion(model, shape):
    X, A, y, weights = make_data(*shape)
    actual, expected = (clone(model).fit(M, y, sample_weight=weights) for M in (X, A))
    # The minimum of a piecewise linear loss is flat: only a penalty of 1e-4 determines it.
    is_flat = getattr(model, "loss", None) == "epsilon_insensitive"
    assert_allclose(actual.predict(X), expected.predict(A), atol=1e-3 if is_flat else 1e-6)


@pytest.mark.parametrize("model", [LinearRegression(), Ridge(), SGDRegressor()], ids=repr)
def test_partial_fit_matches_the_expansion(model):
    X, A, y, _ = make_data(300, 7)
    actual, expected = clone(model), clone(model)
    for start in (0, 150):
        actual.partial_fit(X.slice_rows(start, start + 150), y[start : start + 150])
        expected.partial_fit(A[start : start + 150], y[start : start + 150])
    assert_allclose(actual.coef_, expected.coef_, atol=1e-8)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1", "HC3"])
def test_inference_matches_the_expansion(cov_type):
    X, A, y, weights = make_data(300, 7)
    actual, expected = (LinearRegression().fit(M, y, weights) for M in (X, A))
    assert_allclose(
        actual.summary(X, y, weights, cov_type=cov_type).std_errors,
        expected.summary(A, y, weights, cov_type=cov_type).std_errors,
    )
    assert_allclose(actual.predict_interval(X), expected.predict_interval(A))


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_leave_one_out_errors_of_many_levels(fit_intercept):
    X, _, y, weights = make_data(800, 520)
    X.parts[0][5, 0], weights[:3] = 1e6, 0  # a row whose leverage rounds to 1
    model = RidgeCV([0.01, 3.0], fit_intercept=fit_intercept, store_cv_results=True)
    actual, expected = (clone(model).fit(M, y, weights) for M in (X, X.copy_matrix().toarray()))
    assert_allclose(actual.cv_results_, expected.cv_results_, rtol=1e-7, atol=1e-12)
    assert_allclose(actual.best_score_, expected.best_score_)
