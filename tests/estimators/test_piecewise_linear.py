"""The epsilon-insensitive loss reaches its minimum, or warns with the duality gap."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linprog
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVR

from fastml import GradientDescentRegressor, QuantileRegressor, SGDRegressor
from fastml._linalg.quasidefinite import QuasidefinitePattern
from fastml.optimize import interior
from fastml.solvers.descent import piecewise_linear

LOSS = "epsilon_insensitive"
pytestmark = pytest.mark.filterwarnings("error")


def make_data(n, d, seed=0, decades=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) + rng.normal(size=(n, 1))
    y = X[:, :3].sum(axis=1) + rng.standard_t(3, n)
    return X * 10 ** rng.uniform(-decades, decades, d), y, rng.integers(0, 3, n) + np.eye(1, n)[0]


def compute_min_objective(X, y, weights, alpha, epsilon, intercept=True):
    """Return the minimum, from the dual linear program."""
    constraints, upper_bounds = np.r_[X, -X].T, np.full(2 * X.shape[1], alpha * weights.sum())
    intercept_constraint = np.repeat([[1.0, -1.0]], len(y), axis=1) * intercept
    bounds = np.c_[np.zeros(2 * len(y)), np.tile(weights, 2)]
    result = linprog(
        epsilon - np.r_[y, -y],
        np.r_[constraints, -constraints],
        upper_bounds,
        intercept_constraint,
        [0],
        bounds,
    )
    return -result.fun / weights.sum()


def compute_objective(model, X, y, weights=None):
    loss = np.average(np.maximum(abs(model.predict(X) - y) - model.epsilon, 0), weights=weights)
    w = model.coef_
    return loss + model.alpha * (abs(w).sum() if model.penalty == "l1" else w @ w / 2)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    n=st.integers(2, 60),
    d=st.sampled_from([1, 5, 40, 300]),
    alpha=st.sampled_from([1e-4, 1e-2, 1.0]),
    epsilon=st.sampled_from([0, 0.1]),
    intercept=st.booleans(),
    decades=st.sampled_from([0, 2]),
)
def test_l1_matches_linear_programming(n, d, alpha, epsilon, intercept, decades):
    X, y, weights = make_data(n, d, n, decades)
    model = SGDRegressor(LOSS, penalty="l1", alpha=alpha, epsilon=epsilon, fit_intercept=intercept)
    actual = compute_objective(model.fit(X, y, sample_weight=weights), X, y, weights)
    expected = compute_min_objective(X, y, weights, alpha, epsilon, intercept)
    assert actual == pytest.approx(expected, rel=2e-6, abs=1e-12)
    assert np.count_nonzero(model.coef_) <= n or expected < 1e-12


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("ties", [False, True])
def test_tall_data_is_solved_on_the_rows_near_breakpoints(ties, convert):
    X, y, weights = make_data(4000, 4)
    X[:, 3] = (
        np.arange(4000) % 997 == 1
    )  # a rare category, whose few rows determine its coefficient
    X, y = (X.round(), y.round()) if ties else (X, y)
    model = SGDRegressor(LOSS, penalty="l1", epsilon=0).fit(convert(X), y, sample_weight=weights)
    expected = compute_min_objective(X, y, weights, 1e-4, 0)
    assert compute_objective(model, X, y, weights) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("shape", [(80, 5), (30, 300)])
def test_ridge_matches_the_support_vector_machine(shape):
    X, y, _ = make_data(*shape)
    expected = SVR(kernel="linear", C=0.5, tol=1e-9).fit(X, y)
    model = GradientDescentRegressor(loss=LOSS, alpha=1.0).fit(X, y)
    np.testing.assert_allclose(model.coef_, expected.coef_[0], atol=1e-4)
    assert (np.diff(model.loss_history_) <= 0).all()


def test_wide_data_with_a_column_of_timestamps():
    X, y, _ = make_data(40, 300)
    models = [SGDRegressor(LOSS).fit(X * np.r_[unit, np.ones(299)], y) for unit in (1e4, 1e9)]
    np.testing.assert_allclose(models[0].coef_[1:], models[1].coef_[1:], atol=1e-4)


def test_wide_data_with_a_gross_outlier():
    X, y, _ = make_data(20, 400)
    model = GradientDescentRegressor(loss=LOSS, alpha=1.0)
    mild, gross = (model.fit(X, np.r_[magnitude, y[1:]]).coef_ for magnitude in (1e4, 1e9))
    np.testing.assert_allclose(gross, mild, atol=1e-3)


@pytest.mark.parametrize("max_order", [2048, 10])
@pytest.mark.parametrize(("n", "d"), [(150, 600), (600, 150)])
@pytest.mark.parametrize("alpha", [0, 1e-3])
def test_sparse_data_gives_the_dense_minimum(n, d, alpha, max_order, monkeypatch):
    monkeypatch.setattr(interior, "_MAX_ORDER", max_order)
    monkeypatch.setattr(interior, "_MAX_ORDER_WITH_L2", max_order)
    X, y, _ = make_data(n, d)
    X *= np.random.default_rng(1).random(X.shape) < 0.05
    models = (SGDRegressor(LOSS, alpha=alpha).fit(matrix, y) for matrix in (X, sparse.csr_array(X)))
    dense, result = (compute_objective(model, X, y) for model in models)
    assert result == pytest.approx(dense, rel=2e-6, abs=1e-12)


@pytest.mark.parametrize(
    ("n", "d", "density", "alpha"),
    [(40, 900, 1, 0.02), (40, 900, 1, 0.3), (200, 1500, 0.03, 4e-3), (500, 400, 0.04, 2e-3)],
)
def test_working_set_gives_the_minimum_over_all_columns(n, d, density, alpha):
    X, y, weights = make_data(n, d)
    X *= np.random.default_rng(1).random(X.shape) < density
    model = QuantileRegressor(alpha=alpha / 2)
    model.fit(X if density == 1 else sparse.csr_array(X), y, sample_weight=weights)
    loss = np.average(abs(model.predict(X) - y), weights=weights)
    expected = compute_min_objective(X, y, weights, alpha, 0)
    assert loss + alpha * abs(model.coef_).sum() == pytest.approx(expected, rel=1e-8)
    assert 0 < np.count_nonzero(model.coef_) < np.count_nonzero(weights)


def test_dependent_sparse_columns_get_coefficients_of_minimum_norm():
    X, y, _ = make_data(600, 150)
    X *= np.random.default_rng(1).random(X.shape) < 0.05
    expected = QuantileRegressor(alpha=0).fit(X, y).coef_
    coef = QuantileRegressor(alpha=0).fit(sparse.csr_array(np.c_[X, 2 * X[:, 0]]), y).coef_
    np.testing.assert_allclose(coef[[0, -1]], expected[0] * np.array([0.2, 0.4]), atol=1e-6)
    np.testing.assert_allclose(coef[1:-1], expected[1:], atol=1e-6)


def test_tiny_alpha_converges_without_a_warning():
    X, y, _ = make_data(140, 135)
    model = QuantileRegressor(alpha=1e-6).fit(X, y)
    objective = abs(model.predict(X) - y).mean() + 2e-6 * abs(model.coef_).sum()
    assert objective == pytest.approx(compute_min_objective(X, y, np.ones(140), 2e-6, 0), rel=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_tiny_alpha_converges_on_sparse_columns_in_mixed_units(seed):
    X, y, _ = make_data(300, 900, seed, decades=3)
    rng = np.random.default_rng(seed)
    X *= rng.random(X.shape) < 0.03
    X[:, 0] = 1e3 + rng.normal(size=300)
    model = QuantileRegressor(alpha=1e-6).fit(sparse.csr_array(X), y)
    objective = abs(model.predict(X) - y).mean() + 2e-6 * abs(model.coef_).sum()
    assert objective == pytest.approx(compute_min_objective(X, y, np.ones(300), 2e-6, 0), rel=1e-5)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(n=st.integers(1, 150), d=st.integers(1, 150), density=st.sampled_from([0, 0.01, 0.05, 1]))
def test_quasidefinite_factor_inverts_the_matrix(n, d, density):
    rng = np.random.default_rng(n)
    A = sparse.random_array((n, d), density=density, format="csr", rng=rng)
    scale, x = rng.uniform(0.1, 3, (2, n + d))
    B = A.toarray() * scale[:n, None] * scale[n:]
    pattern = QuasidefinitePattern(A)
    pattern.analyze_fill()
    rhs = np.block([[-np.eye(n), B], [B.T, np.eye(d)]]) @ x
    np.testing.assert_allclose(pattern.factor_matrix(scale)(rhs), x, atol=1e-9)


@pytest.mark.parametrize(("n", "d"), [(40, 4), (4000, 4), (40, 900)])
def test_max_iter_warns_with_a_valid_duality_gap(n, d):
    X, y, _ = make_data(n, d)
    with pytest.warns(ConvergenceWarning, match="relative duality gap") as warnings:
        model = SGDRegressor(LOSS, penalty="l1", max_iter=1).fit(X, y)
    gap = float(re.search(r"gap of (\S+)\. ", str(warnings[0].message))[1])
    assert compute_objective(model, X, y) * (1 - gap) <= compute_min_objective(
        X, y, np.ones(n), 1e-4, 0.1
    )


def test_sparse_data_too_large_to_factor_warns(monkeypatch):
    monkeypatch.setattr(piecewise_linear, "_MAX_SPARSE_COLUMNS", 3)
    X, y, _ = make_data(200, 20)
    X[abs(X) < 0.1] = 0
    with pytest.warns(ConvergenceWarning, match="relative duality gap"):
        approximate = SGDRegressor(LOSS).fit(sparse.csr_array(X), y)
    assert compute_objective(approximate, X, y) < 1.01 * compute_objective(
        SGDRegressor(LOSS).fit(X, y), X, y
    )


@pytest.mark.parametrize("n", [1, 50, 5000])
@pytest.mark.parametrize("epsilon", [0, 0.1])
def test_perfect_fit_with_duplicate_and_constant_columns(n, epsilon):
    x = make_data(n, 1)[0]
    X, y = np.c_[x, x, np.ones(n)] + 1e3, 2 * x[:, 0]
    model = GradientDescentRegressor(loss=LOSS, epsilon=epsilon).fit(X, y)
    np.testing.assert_allclose(model.predict(X), y, atol=epsilon + 1e-9)
