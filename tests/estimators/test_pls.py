"""PLSRegression against its defining equations, extended precision and scikit-learn."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import clone, cross_decomposition, model_selection, pipeline
from sklearn.model_selection import PredefinedSplit, ShuffleSplit
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import (
    CCA,
    PCA,
    LinearRegression,
    PLSRegression,
    PLSRegressionCV,
    StandardScaler,
    cross_validate,
    make_pipeline,
)

ATTRIBUTES = [f"{b}_{name}_" for b in "xy" for name in ("weights", "loadings", "rotations")]


def make_data(n=80, d=7, t=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) @ (np.eye(d) + rng.normal(size=(d, d)) / d**0.5) + 3
    return X, X @ rng.normal(size=(d, t)) + 2 * rng.normal(size=(n, t))


def assert_close(actual, expected, tolerance=1e-9):
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.filterwarnings("ignore:X or y residual is constant")
@parametrize_with_checks([PLSRegression(1), PLSRegressionCV(3, cv=3), CCA(1)])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize(
    ("estimator", "shape"),
    [
        *((PLSRegression, s) for s in [(80, 7, 1), (80, 7, 3), (20, 300, 2), (60, 4, 9)]),
        (PLSRegression, (400, 300, 1)),
        (CCA, (80, 7, 3)),
        (CCA, (60, 4, 9)),
    ],
)
def test_matches_converged_scikit_learn(estimator, shape, scale):
    X, y = make_data(*shape)
    y = y[:, 0] if shape[2] == 1 else y
    model = estimator(3, scale=scale).fit(X, y)
    peer = getattr(cross_decomposition, estimator.__name__)
    expected = peer(3, scale=scale, tol=1e-26, max_iter=100_000).fit(X, y)
    scores = ["x_scores_", "y_scores_"] if estimator is PLSRegression else []
    for name in [*ATTRIBUTES, *scores, "coef_", "intercept_"]:
        assert_close(getattr(model, name), getattr(expected, name), 1e-8)
    assert_close(model.predict(X), expected.predict(X))
    pair = expected.transform(X, y)
    for actual, reference in zip(
        (*model.transform(X, y), *model.inverse_transform(*pair)),
        (*pair, *expected.inverse_transform(*pair)),
        strict=True,
    ):
        assert_close(actual, reference, 1e-8)


@pytest.mark.parametrize("estimator", [PLSRegression, CCA])
def test_batches_and_weights_give_the_same_model(estimator):
    X, y = make_data()
    weights = np.arange(len(X)) % 3
    expected = estimator(3).fit(X.repeat(weights, axis=0), y.repeat(weights, axis=0))
    batches = [(X[i : i + 9], y[i : i + 9], weights[i : i + 9]) for i in range(0, len(X), 9)]
    continued = estimator(3).fit(X[:40], y[:40], weights[:40])
    continued.merge(estimator(3).partial_fit(X[40:], y[40:], weights[40:]))
    for model in estimator(3).fit(X, y, weights), estimator(3).fit(iter(batches)), continued:
        for name in [*ATTRIBUTES, "coef_", "intercept_"]:
            assert_close(getattr(pickle.loads(pickle.dumps(model)), name), getattr(expected, name))
    assert not hasattr(continued, "x_scores_")


@pytest.mark.parametrize("scale", [True, False])
def test_all_components_give_least_squares(scale):
    X, y = make_data()
    X = X * np.logspace(-4, 4, 7) + [0, 0, 0, 1e9, 0, 0, 0]
    model, expected = PLSRegression(7, scale=scale).fit(X, y), LinearRegression().fit(X, y)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-8)
    assert_close(model.predict(X), expected.predict(X))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("n", [80, 3000])
def test_dependent_columns_are_not_fitted_to_rounding_errors(n, dtype):
    X, y = make_data(n, t=1)
    expected = LinearRegression().fit(X, y).predict(X)
    X = np.column_stack([X, X[:, 0], X[:, 1] + 273.15, np.full(len(X), 0.1)]).astype(dtype)
    with pytest.warns(UserWarning, match="residual is constant"):
        model = PLSRegression(10).fit(X, y)
    tolerance = 1e4 * np.finfo(dtype).eps
    assert_close(model.predict(X), expected, tolerance)
    assert_close(model.coef_[0], [*model.coef_[0, :7], *model.coef_[0, :2], 0], tolerance)


def make_spectra(n, d=60):
    """Return smooth curves with a condition number of about 1e7, and a noisy target."""
    rng = np.random.default_rng(1)
    peaks = np.exp(-(((np.linspace(0, 1, d) - np.linspace(0, 1, 25)[:, None]) / 0.2) ** 2))
    amounts = rng.uniform(size=(n, 25))
    X = amounts @ peaks + 1e-6 * rng.normal(size=(n, d))
    return X, amounts[:, 7] + 0.01 * rng.normal(size=n)


def compute_reference_coef(X, y, n_components):
    """Return the coefficients of NIPALS with deflation, in extended precision."""
    X, y = (v.astype(np.longdouble) - v.astype(np.longdouble).mean(axis=0) for v in (X, y))
    coef, deflation = 0, np.eye(X.shape[1], dtype=np.longdouble)
    for _ in range(n_components):
        weight = y @ X
        score, rotation = X @ weight, deflation @ weight
        x_loading, y_loading = score @ X / (score @ score), score @ y / (score @ score)
        X, y = X - np.outer(score, x_loading), y - y_loading * score
        coef, deflation = coef + y_loading * rotation, deflation - np.outer(rotation, x_loading)
    return coef.astype(float)


@pytest.mark.parametrize("n", [45, 200, 600])
def test_many_components_of_ill_conditioned_spectra(n):
    X, y = make_spectra(n)
    expected = compute_reference_coef(X, y, 30)
    batches = [(X[i : i + 150], y[i : i + 150]) for i in range(0, n, 150)]
    assert_close(PLSRegression(30, scale=False).fit(X, y).coef_[0], expected, 2e-8)
    assert_close(PLSRegression(30, scale=False).fit(batches).coef_[0], expected, 2e-8)


@given(st.integers(3, 40), st.integers(1, 40), st.integers(1, 4), st.integers(0, 99))
@settings(max_examples=60, derandomize=True, deadline=None)
def test_defining_equations_at_every_size(n, d, t, seed):
    X, y = make_data(n, d, t, seed)
    count = min(n - 2, d, 4)
    model = PLSRegression(count, scale=False).fit(X, y)
    X, y, scores = X - X.mean(axis=0), y - y.mean(axis=0), model.x_scores_
    assert_close(scores, X @ model.x_rotations_)
    assert_close(scores.T @ scores, np.diag((scores**2).sum(axis=0)))
    for weight, score in zip(model.x_weights_.T, scores.T, strict=True):
        assert np.linalg.norm(weight @ X.T @ y) == pytest.approx(np.linalg.norm(X.T @ y, 2))
        X = X - np.outer(score, score @ X) / (score @ score)


def test_canonical_correlations_ignore_units_offsets_and_duplicates():
    X, y = make_data()
    x_basis, y_basis = (np.linalg.qr(v - v.mean(axis=0)).Q for v in (X, y))
    expected = np.linalg.svd(x_basis.T @ y_basis, compute_uv=False)
    X = np.column_stack([X * np.logspace(-6, 6, 7), X[:, 0] + 1e4, np.full(len(X), 0.1)])
    for scale in True, False:
        model = CCA(3, scale=scale).fit(X, y + 1e5)
        assert_close(model.correlations_, expected)
        correlations = np.corrcoef(np.hstack(model.transform(X, y + 1e5)).T)
        assert_close(correlations, np.eye(6) + np.kron([[0, 1], [1, 0]], np.diag(expected)))


@pytest.mark.parametrize("shape", [(400, 7, 2), (30, 600, 1)])
@pytest.mark.parametrize("cv", [4, ShuffleSplit(3, test_size=0.3, random_state=0)])
def test_error_path_equals_separate_fits(shape, cv):
    X, y = make_data(*shape)
    model = PLSRegressionCV(5, cv=cv).fit(X, y)
    options = {"cv": cv, "scoring": "neg_mean_squared_error"}
    expected = -np.array(
        [model_selection.cross_val_score(PLSRegression(k), X, y, **options) for k in range(1, 6)]
    )
    assert_close(model.mse_path_, expected)
    assert model.n_components_ == expected.mean(axis=1).argmin() + 1
    refitted = PLSRegression(model.n_components_).fit(X, y)
    assert_close(model.coef_, refitted.coef_)
    assert_close(model.x_scores_, refitted.x_scores_)


def test_a_stream_has_interleaved_folds():
    X, y = make_data()
    expected = PLSRegressionCV(cv=PredefinedSplit(np.arange(80) % 5)).fit(X, y)
    model = PLSRegressionCV().fit((X[i : i + 13], y[i : i + 13]) for i in range(0, 80, 13))
    assert_close(model.mse_path_, expected.mse_path_)
    assert_close(model.coef_, expected.coef_)


def test_pipeline_and_cross_validation_use_moments(monkeypatch):
    X, y = make_data(t=1)
    y, steps = y[:, 0], (StandardScaler(), PCA(5), PLSRegression(3, scale=False))
    expected = clone(pipeline.make_pipeline(*steps)).fit(X, y)
    expected_scores = model_selection.cross_val_score(expected, X, y)
    monkeypatch.setattr(PLSRegression, "_fit_rows", None)
    model = make_pipeline(*steps).fit(X, y)
    assert_close(model.predict(X), expected.predict(X))
    assert_close(model[-1].x_scores_, expected[-1].x_scores_)
    assert_close(model[-1].y_scores_, expected[-1].y_scores_)
    results = cross_validate(model, X, y, return_estimator=True)
    assert_close(results["test_score"], expected_scores)
    first = results["estimator"][0]
    assert_close(first[-1].x_scores_, first.transform(X[16:]))
