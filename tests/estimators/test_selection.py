import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import feature_selection, linear_model
from sklearn import model_selection as ms
from sklearn.datasets import load_iris
from sklearn.naive_bayes import GaussianNB
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import LinearRegression, Ridge, SequentialFeatureSelector

DIRECTIONS = ["forward", "backward"]


def make_data(kind, t=1):
    rng = np.random.default_rng(1)
    n, d = (9, 11) if kind == "wide" else (12, 10) if kind == "short" else (60, 6)
    X = rng.normal(2, 1, (n, d))
    if kind == "one-hot":
        X[:, :3] = np.eye(3)[rng.integers(0, 3, n)]
    elif kind == "collinear":
        X[:, 1] = X[:, 0] + 1e-6 * X[:, 1]
    coef = rng.normal(size=(d, t))
    if kind == "perfect":
        coef[3:] = 0
    y = X @ coef + rng.normal(size=(n, t)) * (1e-7 if kind == "perfect" else 1)
    if kind == "units":
        X = X * [1e9, 1, 1e-6, 1e3, 1, 1] + [0, 1e5, 0, 0, 0, 0]
    elif kind == "duplicate":
        X[:, 4], X[:, 5] = X[:, 0] * 2.0**30, 7
    return X, y[:, 0] if t == 1 else y, rng.uniform(0.5, 2, n)


def score_by_refitting(selector, X, y, w, mask):
    scores = []
    for train, test in ms.check_cv(selector.cv).split(X):
        model = selector.estimator.fit(X[train][:, mask], y[train], w[train])
        errors = (y[test] - model.predict(X[test][:, mask])) ** 2
        scores.append(-np.average(errors, axis=0, weights=w[test]).mean())
    return np.mean(scores)


@parametrize_with_checks(
    [
        SequentialFeatureSelector(LinearRegression(), cv=2, direction="backward"),
        SequentialFeatureSelector(linear_model.Ridge(), cv=2, n_features_to_select=1),
    ]
)
def test_estimator_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "kind", ["plain", "wide", "short", "one-hot", "collinear", "perfect", "units", "duplicate"]
)
@settings(max_examples=4, derandomize=True, deadline=None)
@given(alpha=st.sampled_from([0.0, 3.0]), intercept=st.booleans(), t=st.sampled_from([1, 2]))
def test_each_step_matches_refitting(kind, direction, alpha, intercept, t):
    X, y, w = make_data(kind, t)
    d, forward = X.shape[1], direction == "forward"
    selector = SequentialFeatureSelector(
        Ridge(alpha, fit_intercept=intercept),
        n_features_to_select=d - 1 if forward else 1,
        direction=direction,
        scoring="neg_mean_squared_error",
        cv=3,
    ).fit(X, y, sample_weight=w)
    mask, toggles = np.full(d, not forward), np.eye(d, dtype=bool)
    for feature, score in zip(selector.order_, selector.scores_, strict=True):
        candidates = np.flatnonzero(mask != forward)
        scores = {j: score_by_refitting(selector, X, y, w, mask ^ toggles[j]) for j in candidates}
        assert_allclose([scores[feature], max(scores.values())], score, rtol=1e-6)
        mask ^= toggles[feature]
    assert_array_equal(selector.get_support(), mask)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("estimator", "options"),
    [
        (linear_model.LinearRegression(), {}),
        (linear_model.Ridge(50), {"n_features_to_select": 0.7}),
        (GaussianNB(), {"n_features_to_select": 1}),
        (LinearRegression(), {"scoring": "neg_mean_absolute_error"}),
    ],
)
def test_same_features_as_scikit_learn(estimator, options, direction):
    X, y = (
        load_iris(return_X_y=True) if isinstance(estimator, GaussianNB) else make_data("plain")[:2]
    )
    X = X if isinstance(estimator, GaussianNB) else X[:, :5]
    selector_types = SequentialFeatureSelector, feature_selection.SequentialFeatureSelector
    actual, expected = (
        k(estimator, direction=direction, cv=3, **options).fit(X, y) for k in selector_types
    )
    assert_array_equal(actual.transform(X), expected.transform(X))


@pytest.mark.parametrize("scoring", [None, "explained_variance"])
@pytest.mark.parametrize(("direction", "tol"), [("forward", 1e-3), ("backward", -1e-3)])
def test_tol_selects_exactly_the_relevant_features(direction, tol, scoring):
    X = make_data("plain")[0][:, :3]
    options = {"direction": direction, "tol": tol, "scoring": scoring}
    selector = SequentialFeatureSelector(LinearRegression(), **options)
    assert selector.fit(X, X.sum(1)).get_support().all()
    assert selector.fit(X, X[:, 1:].sum(1)).get_support().tolist() == [False, True, True]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("criterion", "cost"), [("aic", 2), ("bic", np.log(60))])
def test_criteria_find_the_true_features(criterion, cost, direction):
    X, y, _ = make_data("perfect")
    options = {"n_features_to_select": criterion, "direction": direction}
    selector = SequentialFeatureSelector(LinearRegression(), **options)
    assert selector.fit(X, X[:, :3].sum(1)).get_support(indices=True).tolist() == [0, 1, 2]
    y = y + np.sin(np.arange(60)) / 10
    X_selected = selector.fit_transform(X, y)
    rss = np.linalg.lstsq(np.c_[X_selected, np.ones(60)], y)[1][0]
    expected = 60 * (np.log(2 * np.pi * rss / 60) + 1) + cost * (X_selected.shape[1] + 1)
    assert selector.scores_[-1] == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["plain", "wide"])
@pytest.mark.parametrize("scale", [1e200, 1e-200])
def test_extreme_magnitudes_raise(kind, scale):
    X, y, _ = make_data(kind)
    with pytest.raises(ValueError, match="rescale"):
        SequentialFeatureSelector(Ridge(), cv=3).fit(X * scale, y)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n_features_to_select": 6}, "Got 6 of 6"),
        ({"n_features_to_select": 0.01}, "selects none"),
        ({"n_features_to_select": "aic"}, "plain LinearRegression"),
        ({"tol": -1.0}, "tol"),
    ],
)
def test_invalid_options_raise(options, cause):
    with pytest.raises(ValueError, match=cause):
        SequentialFeatureSelector(Ridge(), **options).fit(*make_data("plain")[:2])


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("size", [3, "bic"])
@pytest.mark.parametrize("is_stream", [False, True])
def test_grouped_targets_match_joint_targets(direction, size, is_stream):
    X, y, _ = make_data("plain", t=7)
    options = {"n_features_to_select": size, "direction": direction}

    def fit_selector(y):
        selector = SequentialFeatureSelector(LinearRegression(), **options)
        return selector.partial_fit(X, y) if is_stream else selector.fit(X, y)

    expected, actual = fit_selector(y), fit_selector(np.tile(y, 143))  # three unequal groups
    assert_array_equal(actual.order_, expected.order_)
    assert_allclose(actual.scores_, expected.scores_ * (143 if size == "bic" else 1))


def test_memory_is_linear_in_target_count():
    X, y, _ = make_data("plain", t=4000)
    selector = SequentialFeatureSelector(LinearRegression(), cv=2).fit(X, y[:, :600])  # compiles
    tracemalloc.start()
    selector.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 4000**2 / 2
    y[5, 3000] = np.nan
    with pytest.raises(ValueError, match="column 3000, row 5"):
        selector.fit(X, y)
