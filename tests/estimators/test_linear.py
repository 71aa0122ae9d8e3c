"""LinearRegression and Ridge as drop-in estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.exceptions import NotFittedError
from sklearn.metrics import r2_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import LinearRegression, Ridge

ADDED_PARAMETERS = {
    "verbose": False,
    "categorical_features": None,
    "handle_unknown": "error",
    "missing": "raise",
}


@parametrize_with_checks(
    [LinearRegression(), LinearRegression(positive=True), Ridge(), Ridge(positive=True)]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator_class", [LinearRegression, Ridge])
@pytest.mark.parametrize("shape", [(40, 5), (8, 30)])
@pytest.mark.parametrize("targets", [(), (1,), (3,)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_same_results_as_scikit_learn(estimator_class, shape, targets, dtype, fit_intercept):
    rng = np.random.default_rng(0)
    X, y = (rng.normal(size=size).astype(dtype) for size in (shape, (shape[0], *targets)))
    w = rng.uniform(1, 2, shape[0])
    actual = estimator_class(fit_intercept=fit_intercept).fit(X, y, w)
    expected = getattr(linear_model, estimator_class.__name__)(fit_intercept=fit_intercept).fit(
        X, y, w
    )
    added = ADDED_PARAMETERS | ({"absorb": None} if isinstance(actual, LinearRegression) else {})
    assert actual.get_params() == expected.get_params() | added
    atol = 300 * np.finfo(dtype).eps
    for name in {"coef_", "intercept_", "rank_", "singular_"} & set(vars(expected)):
        assert_allclose(
            getattr(actual, name), getattr(expected, name), atol=atol, strict=name != "rank_"
        )
    assert_allclose(actual.predict(X), expected.predict(X), atol=atol, strict=True)
    assert_allclose(actual.score(X[::-1], y, w), expected.score(X[::-1], y, w), atol=atol)


def test_score_of_constant_and_huge_targets():
    X = np.arange(6.0)[:, None]
    model = LinearRegression().fit(X, np.full(6, 0.1))
    assert (model.score(X, np.full(6, 0.1)), model.score(X, np.full(6, 0.3))) == (1, 0)
    y = X[:, 0] ** 2
    expected = r2_score(y, model.fit(X, y).predict(X))
    assert_allclose(model.fit(X, y * 1e200).score(X, y * 1e200), expected)
    with pytest.raises(ValueError, match="2 targets"):
        model.score(X, np.c_[y, y])


def test_feature_names():
    table = pd.DataFrame({"a": [0.0, 1, 3], "b": [1, 0, 5]})
    model = Ridge().fit(table, [1, 2, 3])
    assert_array_equal(model.feature_names_in_, ["a", "b"])
    with pytest.raises(ValueError, match="same order"):
        model.predict(table[["b", "a"]])
    with pytest.warns(UserWarning, match="valid feature names"):
        model.predict(table.to_numpy())
    assert not hasattr(model.fit(table.to_numpy(), [1, 2, 3]), "feature_names_in_")


def test_failed_fit_leaves_the_model_unfitted():
    model = LinearRegression()
    with pytest.raises(ValueError, match="NaN"):
        model.fit([[0], [np.nan]], [0, 1])
    with pytest.raises(NotFittedError):
        model.predict([[0]])
    assert not hasattr(model, "singular_")


def test_pickle_names_only_the_public_class():
    stored = pickle.dumps(LinearRegression().fit([[0], [1]], [0, 1]))
    assert b"fastml." not in stored
    assert_allclose(pickle.loads(stored).singular_, [0.5**0.5])


@pytest.mark.parametrize(
    "options",
    [{"solver": "qr"}, {"max_iter": 0}, {"tol": -1}, {"positive": 1}, {"fit_intercept": "no"}],
)
def test_invalid_parameter_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Ridge(**options).fit([[0], [1]], [0, 1])


def test_rank_and_singular_values_of_one_hot_columns():
    rng = np.random.default_rng(0)
    X = np.c_[np.eye(4)[np.arange(50) % 4], np.ones(50), rng.normal(0, 100, (50, 2))]
    model = LinearRegression().fit(X, rng.normal(size=50))
    assert model.rank_ == 5
    assert_allclose(model.singular_, np.linalg.svd(X - X.mean(axis=0))[1], atol=1e-11)


@pytest.mark.parametrize("shape", [(200, 4), (2000, 9), (8, 20), (12, 200)])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 1e15), (np.float32, 1e6)])
@pytest.mark.parametrize(
    "model", [LinearRegression(), LinearRegression(positive=True), Ridge(alpha=[1.0, 2.0])]
)
def test_predictions_are_invariant_to_an_offset(model, dtype, offset, shape):
    rng = np.random.default_rng(0)
    X = rng.integers(-999, 999, shape).astype(dtype)
    y = X @ rng.uniform(size=(shape[1], 2))
    expected = model.fit(X, y).predict(X)
    shifted = X + dtype(offset)
    tolerance = (1e-11 if dtype is np.float64 else 1e-5) * np.abs(y).max()
    assert_allclose(model.fit(shifted, y).predict(shifted), expected, rtol=0, atol=tolerance)


def test_edited_attributes_apply_after_a_fit_far_from_zero():
    X = 1e9 + np.arange(5.0)[:, None]
    model = LinearRegression().fit(X, np.arange(5.0))
    model.intercept_ += 1
    assert_allclose(model.predict(X), np.arange(1.0, 6.0), atol=1e-5)
    model.fit(X, np.arange(5.0)).coef_[:] = 0
    assert_array_equal(model.predict(X), model.intercept_)


def test_coef_of_the_wrong_length_raises():
    model = LinearRegression().fit(np.eye(2), [0, 1])
    model.coef_ = np.ones(4)
    with pytest.raises(ValueError, match="2 columns, but 4"):
        model.predict(np.eye(2))
