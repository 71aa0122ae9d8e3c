import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import linear_model
from sklearn import model_selection as ms
from sklearn.metrics import make_scorer, mean_absolute_error
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import RidgeCV

ALPHAS = [0.01, 1.0, 30.0, 1e3]


def make_data(n, d, t=None, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(1, 1, (n, d))
    y = X @ rng.normal(size=(d, t or 1)) + rng.normal(size=(n, t or 1)) * 4.0 ** np.arange(t or 1)
    return X, y if t else y[:, 0], rng.uniform(0.5, 2, n)


def compute_exact_errors(X, y, alpha, train, test):
    with mp.workdps(80):
        A = mp.matrix(np.c_[np.ones(len(X)), X][train].tolist())
        penalty = mp.diag([0] + [alpha] * X.shape[1])
        coef = mp.lu_solve(A.T * A + penalty, A.T * mp.matrix(y[train].tolist()))
        predicted = mp.matrix(np.c_[np.ones(len(X)), X][test].tolist()) * coef
        return np.array([float(e) for e in mp.matrix(y[test].tolist()) - predicted])


def assert_same_attributes(actual, expected, *extra_names):
    for name in "alpha_", "best_score_", "coef_", "intercept_", *extra_names:
        assert np.shape(getattr(actual, name)) == np.shape(getattr(expected, name)), name
        assert_allclose(getattr(actual, name), getattr(expected, name), 1e-6, 1e-9, err_msg=name)


@parametrize_with_checks([RidgeCV(), RidgeCV(cv=3, scoring="neg_mean_squared_error")])
def test_estimator_contract(estimator, check):
    check(estimator)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    shape=st.sampled_from([(5, 1), (33, 7), (301, 13), (14, 13), (12, 40)]),
    t=st.sampled_from([None, 1, 3]),
    scoring=st.sampled_from([None, "r2", "neg_mean_absolute_error"]),
    flags=st.tuples(*[st.booleans()] * 3),
)
def test_leave_one_out_matches_scikit_learn(shape, t, scoring, flags):
    X, y, w = make_data(*shape, t)
    per_target = flags[1] and t == 3
    options = {"fit_intercept": flags[0], "alpha_per_target": per_target, "scoring": scoring}
    fits = [
        estimator_class(ALPHAS, store_cv_results=True, **options).fit(X, y, w if flags[2] else None)
        for estimator_class in (RidgeCV, linear_model.RidgeCV)
    ]
    assert_same_attributes(*fits, "cv_results_")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    shape=st.sampled_from([(70, 5), (16, 14), (16, 40)]),
    t=st.sampled_from([None, 2]),
    cv=st.sampled_from([3, ms.ShuffleSplit(2, test_size=4, random_state=0), ms.TimeSeriesSplit(2)]),
    scoring=st.sampled_from(
        [
            None,
            "neg_mean_squared_error",
            "neg_root_mean_squared_error",
            "neg_mean_absolute_error",
            make_scorer(mean_absolute_error, greater_is_better=False),
        ]
    ),
    flags=st.tuples(st.booleans(), st.booleans()),
)
def test_k_fold_matches_scikit_learn(shape, t, cv, scoring, flags):
    X, y, w = make_data(*shape, t)
    options = {"cv": cv, "scoring": scoring, "fit_intercept": flags[0]}
    estimator_classes = RidgeCV, linear_model.RidgeCV
    assert_same_attributes(
        *(
            estimator_class(ALPHAS, **options).fit(X, y, w if flags[1] else None)
            for estimator_class in estimator_classes
        )
    )


def make_ill_conditioned_data(kind):
    X, y, _ = make_data(*((9, 12) if "wide" in kind else (15, 4)))
    if kind == "units":
        X *= [1e9, 1, 1e-6, 1e3]
    elif kind == "wide units":
        X[:, :2] *= [1e7, 1e3]
    elif "offset" in kind:
        X, y = X + 1e9, y + 1e9
    elif kind == "duplicate columns":
        X = np.c_[X * 1e4, X[:, 0] * 1e4, np.full(15, 3.0)]
    elif kind == "collinear":
        X = np.linspace(1, 2, 15)[:, None] ** np.arange(1, 7) * 1e3
    elif kind == "high leverage":
        X[:, 1] = 1e5 * (np.arange(15) == 4)
    elif kind == "perfect":
        y = X @ [1.0, 2, 3, 4] + 1e-7 * y[::-1]
    elif kind == "constant":
        X[:] = 2.0
    return X, y


@pytest.mark.parametrize(
    "kind",
    [
        "units",
        "offset",
        "duplicate columns",
        "collinear",
        "high leverage",
        "perfect",
        "constant",
        "wide units",
        "wide offset",
    ],
)
def test_ill_conditioned_data_against_exact_refits(kind):
    X, y = make_ill_conditioned_data(kind)
    alphas = [1e-9, 1e3]
    expected = [
        [compute_exact_errors(X, y, a, *s)[0] for a in alphas] for s in ms.LeaveOneOut().split(X)
    ]
    actual = RidgeCV(alphas, store_cv_results=True).fit(X, y).cv_results_
    assert_allclose(np.sqrt(actual), np.abs(expected), rtol=1e-5)
    errors = [[compute_exact_errors(X, y, a, *s) for s in ms.KFold(3).split(X)] for a in alphas]
    model = RidgeCV(alphas, cv=3, scoring="neg_mean_squared_error").fit(X, y)
    assert_allclose(-model.best_score_, np.mean(np.square(errors), axis=(1, 2)).min(), rtol=1e-6)


@pytest.mark.parametrize("shape", [(30, 3), (10, 20)])
def test_a_row_of_weight_zero_is_predicted_by_the_full_fit(shape):
    X, y, w = make_data(*shape)
    w[[0, 4]] = 0
    model = RidgeCV([2.0], scoring="r2", store_cv_results=True).fit(X, y, w)
    assert_allclose(model.cv_results_[[0, 4], 0], model.predict(X[[0, 4]]))


@pytest.mark.parametrize("cv", [None, 4, ms.KFold(3, shuffle=True, random_state=0)])
def test_score_is_independent_of_layout_and_dtype(cv):
    X, y, w = make_data(20_011, 9)
    X = np.round(8 * X)
    expected = linear_model.RidgeCV(ALPHAS, cv=cv).fit(X, y, w).best_score_
    for X_variant in np.asfortranarray(X), X.astype("f4"), X.astype(">i2"), pd.DataFrame(X):
        assert_allclose(
            RidgeCV(ALPHAS, cv=cv).fit(X_variant, y, w).best_score_, expected, rtol=1e-9
        )


def test_groups_are_passed_to_the_splitter():
    X, y, _ = make_data(40, 3)
    groups = np.arange(40) % 5
    splits = list(ms.GroupKFold(3).split(X, y, groups))
    actual = RidgeCV(cv=ms.GroupKFold(3)).fit(X, y, groups=groups)
    assert_same_attributes(actual, linear_model.RidgeCV(cv=splits).fit(X, y))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alphas": [1, 0]}, r"alphas\[1\]"),
        ({"alphas": []}, "alphas"),
        ({"cv": 3, "store_cv_results": True}, "incompatible"),
        ({"cv": ms.LeaveOneOut()}, "two validation samples"),
        ({"scoring": "nonsense"}, "scoring"),
    ],
)
def test_invalid_options_raise_and_leave_the_model_unfitted(options, message):
    model = RidgeCV(**options)
    with pytest.raises(ValueError, match=message):
        model.fit(*make_data(12, 2))
    assert not hasattr(model, "coef_")
