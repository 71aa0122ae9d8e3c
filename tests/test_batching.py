"""Results do not depend on the order of rows, their batches, or an interruption."""

import copy
import sys
import tracemalloc
from contextlib import suppress

import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.base import clone
from sklearn.model_selection import PredefinedSplit
from sklearn.preprocessing import PolynomialFeatures

import fastml
from fastml import BasisRegression, LinearRegression, PolynomialRegression, Ridge, RidgeCV
from fastml.regression import ridge_cv

REGRESSORS = [
    LinearRegression(),
    Ridge(),
    RidgeCV(cv=3),
    PolynomialRegression(),
    PolynomialRegression([1, 2], alpha=0.5, cv=3),
    BasisRegression([np.positive, np.sin]),
]
SELECTOR = fastml.SequentialFeatureSelector(Ridge(), n_features_to_select=2, cv=4)


def make_data(row_count=120, target_count=2):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 3))
    return X, X @ rng.normal(size=(3, target_count)) + rng.normal(size=(row_count, target_count))


def make_tail_data():
    """Return Gaussian features of a sorted variable, whose tails underflow when squared."""
    x = np.linspace(0, 1, 400)
    return np.exp(-(((x[:, None] - [0.1, 0.5, 0.9]) * 30) ** 2)), np.sin(5 * x)


def split_rows(batch_count, *arrays):
    return list(zip(*(np.array_split(array, batch_count) for array in arrays), strict=True))


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, pd.DataFrame])
def test_polynomial_folds_are_interleaved(convert):
    x = np.linspace(-1, 1, 203)
    X, y, weights = np.c_[x, x % 0.3], np.sin(6 * x), 2 + x
    split = PredefinedSplit(np.arange(203) % 5)
    expected = PolynomialRegression(range(8), cv=split).fit(X, y, weights)
    batches = split_rows(7, X, y, weights)
    for arguments in (convert(X), y, weights), (batches,), (iter(batches),):
        model = PolynomialRegression(range(8)).fit(*arguments)
        assert model.degree_ == 7
        assert_allclose(model.validation_errors_, expected.validation_errors_, rtol=1e-8)


@pytest.mark.parametrize("batch_count", [8, 20, 400])
@pytest.mark.parametrize(
    ("model", "attribute"),
    [
        (LinearRegression(), "coef_"),
        (Ridge(fit_intercept=False), "coef_"),
        (BasisRegression(np.positive), "coef_"),
        (fastml.PCA(), "explained_variance_"),
        (fastml.FactorAnalysis(1, tol=1e-12), "noise_variance_"),
        (fastml.LinearDiscriminantAnalysis(), "coef_"),
    ],
    ids=str,
)
def test_column_may_underflow_in_one_batch(model, attribute, batch_count):
    X, y = make_tail_data()
    y = np.sign(y)
    expected = getattr(clone(model).fit(X, y), attribute)
    actual = getattr(clone(model).fit(split_rows(batch_count, X, y)), attribute)
    assert_allclose(actual, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("cv", [None, 2, 8])
def test_column_may_underflow_in_one_fold(cv, fit_intercept):
    X, y = make_tail_data()
    X = np.c_[X, np.r_[1, 1e-200 * y[1:]]]
    options = {"cv": cv, "fit_intercept": fit_intercept}
    expected = linear_model.RidgeCV(**options).fit(X, y)
    assert RidgeCV(**options).fit(X, y).best_score_ == pytest.approx(expected.best_score_)
    if cv:
        expected.set_params(cv=PredefinedSplit(np.arange(400) % cv)).fit(X, y)
        model = RidgeCV(**options).fit(split_rows(3, X, y))
        assert model.best_score_ == pytest.approx(expected.best_score_)


@pytest.mark.parametrize("repeats", [1, 8])
def test_selector_accepts_underflow_in_one_fold(repeats):
    X, y = make_tail_data()
    if repeats > 1:  # more columns than rows
        X, y = np.hstack([np.roll(X, k, axis=0) for k in range(repeats)])[::20], y[::20]
    expected = clone(SELECTOR).fit(np.where(X < 1e-100, 0, X), y)
    assert_allclose(clone(SELECTOR).fit(X, y).scores_, expected.scores_)


@pytest.mark.parametrize("batch_count", [2, 120])
@pytest.mark.parametrize("model", [*REGRESSORS[:3], SELECTOR, fastml.PCA()], ids=str)
def test_whole_column_that_underflows_raises(model, batch_count):
    X, y = make_data()
    with pytest.raises(ValueError, match="too small"):
        clone(model).fit(split_rows(batch_count, X * [1, 1e-200, 1], y))


@pytest.mark.parametrize("model", REGRESSORS, ids=str)
def test_reordered_target_columns_raise(model):
    X, y = make_data()
    y = pd.DataFrame(y, columns=["a", "b"])
    reordered, fitted = y[["b", "a"]], clone(model).fit(X, y)
    for call in (
        lambda: fitted.score(X, reordered),
        lambda: fitted.partial_fit(X, reordered),
        lambda: fitted.merge(clone(model).partial_fit(X, reordered)),
        lambda: clone(model).fit([(X, y.values), (X, y), (X, reordered)]),
    ):
        with pytest.raises(ValueError, match="same order"):
            call()
    assert fitted.score(X, y) == fitted.score(X, y.values)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("model", REGRESSORS, ids=str)
def test_memory_is_linear_in_target_count(model, streamed):
    X, y = make_data(target_count=3000)
    model = clone(model)
    arguments = (split_rows(2, X, y),) if streamed else (X, y)
    model.fit(*arguments)  # loads the kernels
    tracemalloc.start()
    try:
        model.fit(*arguments)
        assert tracemalloc.get_traced_memory()[1] < 8 * 3000**2 / 2
    finally:
        tracemalloc.stop()
    reference = clone(model)
    if isinstance(model, RidgeCV):
        cv = PredefinedSplit(np.arange(120) % 3) if streamed else 3
        assert model.best_score_ == pytest.approx(linear_model.RidgeCV(cv=cv).fit(X, y).best_score_)
        reference = Ridge(model.alpha_)
    elif isinstance(model, PolynomialRegression):
        reference.set_params(degree=model.degree_)
    assert_allclose(model.coef_[-2:], reference.fit(X, y[:, -2:]).coef_, atol=1e-9)


@pytest.mark.parametrize(
    "options", [{"store_cv_results": True}, {"cv": 3}, {"cv": 3, "scoring": "explained_variance"}]
)
def test_ranges_of_alphas_give_the_same_result(options, monkeypatch):
    X, y = make_data()
    model = RidgeCV(np.geomspace(1e-3, 10, 70), **options)
    expected = clone(model).fit(X, y)
    monkeypatch.setattr(ridge_cv, "_PATH_CELLS", 1)
    model.fit(X, y)
    for name in {"alpha_", "best_score_", "cv_results_"} & set(vars(expected)):
        assert_allclose(getattr(model, name), getattr(expected, name), atol=1e-10)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("weight", [1e303, 1e306, 1e307])
@pytest.mark.parametrize("row_count", [1, 20, 120])
@pytest.mark.parametrize("model", REGRESSORS[:3], ids=str)
def test_overflowing_weights_leave_a_usable_model(model, row_count, weight):
    X, y = make_data()
    model = clone(model).partial_fit(X, y)
    for _ in range(5):
        with suppress(ValueError):
            model.partial_fit(X[:row_count], y[:row_count], np.full(row_count, weight))
    assert np.isfinite(model.predict(X)).all()


def interrupt_at_line(function, line_index):
    """Raise KeyboardInterrupt at a line of the estimators' code. Return False if it has fewer."""
    remaining = iter(range(line_index, -1, -1))

    def trace(frame, event, _):
        if "estimators" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(remaining, None) == 0:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("model", [*REGRESSORS[::3], fastml.SGDRegressor(random_state=0)], ids=str)
def test_interrupt_leaves_the_old_or_the_new_model(model, method):
    X, y = make_data()
    fitted = clone(model).fit(X + 100, y[:, 0])

    def update():
        return getattr(current, method)(X + 101, y[:, 1]).predict(X)

    current = copy.deepcopy(fitted)
    outcomes = fitted.predict(X), update()
    for line_index in range(0, 10_000, 2):
        current = copy.deepcopy(fitted)
        if not interrupt_at_line(update, line_index):
            break
        assert any(np.array_equal(current.predict(X), outcome) for outcome in outcomes)
    assert line_index > 10


@pytest.mark.parametrize("model", REGRESSORS[3::2], ids=str)
def test_edited_coefficients_change_predictions(model):
    X, y = make_data()
    model = clone(model).fit(X, y)
    expected = model.predict(X) + 2
    model.intercept_ += 2
    assert_allclose(model.predict(X), expected)
    model.coef_[:, 0] += 3
    assert_allclose(model.predict(X), expected + 3 * X[:, :1])
    model.coef_ = np.zeros_like(model.coef_)
    assert_array_equal(model.predict(X[:1])[0], model.intercept_)


@pytest.mark.parametrize(("degree", "offset"), [(3, 1e9), (4, 1e9), (5, 1e4), (5, 1e7), (7, 1e4)])
def test_penalized_polynomial_far_from_zero_is_exact(degree, offset):
    X, y = make_data(40)
    X, y = X[:, :2] + offset, y[:, 0]
    exponents = PolynomialFeatures(degree).fit(X).powers_.astype(object)
    with mp.workdps(400):
        powers = (np.frompyfunc(mp.mpf, 1, 1)(X)[:, None] ** exponents).prod(axis=2)
        gram = powers.T @ powers + np.diag(exponents.any(axis=1).astype(bool).astype(int))
        coef = mp.lu_solve(mp.matrix(gram), (powers.T @ y).tolist())
        expected = (powers @ np.array(list(coef))).astype(float)
    for arguments in (X, y), (split_rows(2, X, y),):
        model = PolynomialRegression(degree, alpha=1).fit(*arguments)
        assert_allclose(model.predict(X), expected, atol=1e-9, rtol=0)
