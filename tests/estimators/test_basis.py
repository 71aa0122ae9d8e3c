"""BasisRegression and its bases, against least squares on the whole design matrix."""

import pickle
import threading
import time

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import FunctionTransformer, SplineTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import BasisRegression, FourierBasis, GaussianBasis

SIZES = [60, 120_000]  # one block, and many


@parametrize_with_checks(
    [
        BasisRegression([np.positive, np.tanh]),
        BasisRegression("gaussian", alpha=0.1),
        FourierBasis(),
        GaussianBasis(),
    ]
)
def test_estimator_checks(estimator, check):
    check(estimator)


def make_data(n, d=2):
    rng = np.random.default_rng(0)
    X = rng.uniform(1, 5, (n, d))
    return X, np.sin(X.sum(1)) + 0.1 * rng.normal(size=n)


def assert_fits(model, X, y, design):
    A = np.c_[np.ones(len(y)), design]
    assert_allclose(
        model.fit(X, y).predict(X), A @ np.linalg.lstsq(A, y, rcond=1e-11)[0], atol=1e-9
    )


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize("alpha", [0, 3.0])
def test_callables_with_weights_and_targets(n, alpha):
    X, y = make_data(n)
    Y, w = np.c_[y, y**2], np.linspace(0, 2, n)
    basis = [np.sin, lambda X: X[:, 0] * X[:, 1], lambda X: X > 3, lambda X: 1]
    model = BasisRegression(basis, alpha=alpha, fit_intercept=False).fit(X, Y, w)
    A = np.c_[np.sin(X), X.prod(1), X > 3, np.ones(n)]
    expected = np.linalg.solve(A.T * w @ A + alpha * np.eye(6), A.T * w @ Y)
    assert_allclose(model.coef_, expected.T, atol=1e-9)
    assert_allclose(model.predict(X), A @ expected, atol=1e-9)


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize(
    "function",
    [
        lambda X: X - X.mean(0),
        lambda X: X.cumsum(0) / 1e4,
        lambda X: np.roll(X, 1, axis=0),
        lambda X: np.minimum(X, np.quantile(X, 0.9)),
        lambda X: X - X[50],
        lambda X: np.where(X.max() > 8, X**2, X),  # differs in only one block
    ],
)
def test_non_row_wise_function_receives_all_rows(n, function):
    X, y = make_data(n)
    X[n // 3] = 9
    assert_fits(BasisRegression([np.cos, function]), X, y, np.c_[np.cos(X), function(X)])


def test_non_row_wise_transformer():
    X, y = make_data(SIZES[1])
    model = BasisRegression(FunctionTransformer(lambda X: X / X.sum(0)))
    assert_fits(model, X, y, X)
    assert np.isfinite(model.predict_interval(X)).all()


def test_functions_run_serially_on_copies():
    X, y = make_data(300_000)
    lock, row_counts = threading.Lock(), []

    def square_in_place(block):
        assert lock.acquire(blocking=False)
        time.sleep(0.001)  # yields to other threads
        row_counts.append(len(block))
        lock.release()
        return np.square(block, out=block)

    assert_fits(BasisRegression([square_in_place, np.sqrt]), X, y, np.c_[X**2, X**0.5])
    assert max(row_counts) < len(X) / 3


def test_a_model_as_a_basis_function():
    X, y = make_data(SIZES[1])
    inner = BasisRegression([lambda X: np.sin(X), "fourier"]).fit(X, y)
    assert_fits(BasisRegression(inner.predict), X, y, inner.predict(X))


@pytest.mark.parametrize("n", [60, 30_000])
@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
def test_transformers_on_arrays_and_tables(n, table):
    X, y = make_data(n)
    splines = SplineTransformer(sparse_output=True)
    assert_fits(BasisRegression(splines), X, y, SplineTransformer().fit_transform(X))
    assert not hasattr(splines, "bsplines_")
    model = BasisRegression(make_column_transformer((SplineTransformer(), ["b"])))
    assert_fits(
        model, table({"a": X[:, 0], "b": X[:, 1]}), y, splines.fit_transform(X[:, 1:]).toarray()
    )
    assert model.summary().names[1] == "splinetransformer__b_sp_0"


def test_fourier_keeps_the_phase_of_timestamps():
    steps = np.arange(96.0)[:, None]
    angles = 2 * np.pi * steps / 24 * np.arange(1, 13)
    harmonics = np.dstack([np.sin(angles), np.cos(angles)]).reshape(96, -1)
    X, basis = 3.6e6 * (steps + 24 * 20_000), FourierBasis(12, period=8.64e7)
    assert_allclose(basis.fit_transform(X), harmonics, atol=1e-12)
    model = BasisRegression(basis).fit(X, make_data(96)[1])
    assert model.rank_ == 23  # the twelfth sine is sampled at its zeros
    assert np.abs(model.coef_).max() < 1


def test_gaussian_formulas():
    X, _ = make_data(50)
    centers = np.array([[1.0, 1], [1, 3], [3, 3]])
    radial = np.exp(-np.square(X[:, None] - centers).sum(2) / 8)
    assert_allclose(GaussianBasis(centers).fit_transform(X), radial)
    grid = np.linspace(X.min(0), X.max(0), 4).T
    gaussians = np.exp(-np.square((X[:, :, None] - grid) / np.diff(grid)[:, :1]) / 2)
    assert_allclose(GaussianBasis(4).fit_transform(X), gaussians.reshape(50, 8))


def test_inference_matches_statsmodels_after_pickling():
    X, y = make_data(80, 1)
    model = pickle.loads(pickle.dumps(BasisRegression([np.log, FourierBasis(1)]).fit(X, y)))
    A = np.c_[np.ones(80), np.log(X), np.sin(X), np.cos(X)]
    expected = sm.OLS(y, A).fit()
    assert model.summary().names == ["intercept", "log", "sin1(x0)", "cos1(x0)"]
    assert_allclose(model.summary().std_errors, expected.bse)
    assert_allclose(model.summary(X, y, cov_type="HC1").std_errors, expected.HC1_se)
    assert_allclose(model.predict_interval(X), expected.get_prediction(A).conf_int(obs=True))


@pytest.mark.parametrize("n", SIZES)
@pytest.mark.parametrize(
    ("basis", "value", "message"),
    [
        ([np.sin, np.log], -1, "NaN.*basis function log, column 1, row 41"),
        (lambda X: X > 0, np.nan, "NaN.*: X, column 1, row 41"),
        (lambda X: X[:2], 1, "basis function h1 has 2"),
        (lambda X: X * 1j, 1, "Complex"),
        (lambda X: None, 1, "basis function h1 is None"),
        ([], 1, "basis is empty"),
        ("wavelet", 1, "basis must hold"),
        (FourierBasis(10**9), 1, "n_harmonics"),
        (FourierBasis(period=0), 1, "period"),
        (GaussianBasis([[1.0]]), 1, "centers has 1 columns"),
    ],
)
def test_invalid_input_raises(n, basis, value, message):
    X, y = make_data(n)
    X[41, 1] = value
    with pytest.raises((ValueError, TypeError), match=message):
        BasisRegression(basis).fit(X, y)


@pytest.mark.parametrize("degree", range(5))
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"include_bias": False, "knots": "quantile"},
        {"n_knots": 2},
        {"extrapolation": "continue"},
    ],
)
def test_splines_match_spline_transformer_at_every_remainder(degree, options):
    rng = np.random.default_rng(degree)
    X, y = rng.normal(size=(200, 2)) + np.array([0, 1e9]), rng.normal(size=200)
    model = BasisRegression(SplineTransformer(degree=degree, **options), alpha=0.1).fit(X, y)
    (splines,) = model.basis_
    X_new = np.r_[np.c_[splines.bsplines_[0].t, splines.bsplines_[1].t], X[:12] * [3, 1]]
    X_new = X_new if degree else X  # scikit-learn cannot extrapolate steps
    expected = splines.transform(X_new) @ model.coef_ + model.intercept_
    for n in range(1, 20):
        assert_allclose(model.predict(X_new[:n]), expected[:n], rtol=1e-12, atol=1e-12)


def test_splines_on_repeated_knots():
    X = np.c_[np.arange(40) // 30, np.ones(40), np.arange(40)]
    model = BasisRegression(SplineTransformer(knots="quantile"), alpha=0.1).fit(X, X[:, 2])
    expected = model.basis_[0].transform(X) @ model.coef_ + model.intercept_
    assert_allclose(model.predict(X), expected, atol=1e-10)
