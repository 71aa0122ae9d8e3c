"""Lasso and ElasticNet satisfy the optimality conditions, for every solver and input form."""

import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model, model_selection, pipeline, preprocessing
from sklearn.model_selection import GroupKFold, ShuffleSplit
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import (
    ElasticNet,
    ElasticNetCV,
    Lasso,
    LassoCV,
    LinearRegression,
    Ridge,
    StandardScaler,
    cross_val_score,
    enet_path,
    lasso_path,
    make_pipeline,
)

TIGHT = {"tol": 1e-13, "max_iter": 100_000}
SHAPES = [(120, 11), (30, 70), (30, 1100)]


def make_data(n, d, kind="plain", seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    if kind == "collinear":
        X = 0.01 * X + rng.normal(size=(n, 1))
    if kind == "sparse":
        X *= rng.random((n, d)) < 0.2
    y = X[:, :5] @ [3, -2, 1, 2, -1] + rng.normal(size=n) + 5
    if kind == "dependent":
        X[:, 5:9] = np.c_[X[:, 0], np.full(n, 0.1), X[:, 1] + X[:, 2], -X[:, 3]]
        X[:, 4] += 1e9
    if kind == "units":
        X *= 10 ** rng.uniform(-6, 6, d)
    return X, y


def compute_violation(model, X, y, weights=None):
    """Return the largest optimality violation, over the norms of its column and of y."""
    weights = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
    if model.fit_intercept:
        X, y = X - X[0], y - weights @ y
        X = X - weights @ X
    coef, l1 = model.coef_, model.alpha * model.l1_ratio
    correlations = X.T @ (weights * (y - X @ coef)) - (model.alpha - l1) * coef
    at_zero = (correlations if model.positive else abs(correlations)) - l1
    violations = np.where(coef == 0, at_zero, abs(correlations - l1 * np.sign(coef)))
    assert not (model.positive and coef.min() < 0)
    return (violations / (np.sqrt((weights @ X**2 + model.alpha) * (weights @ y**2)))).max()


@parametrize_with_checks([Lasso(), ElasticNet(), LassoCV(alphas=9), ElasticNetCV(alphas=9)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("shape", [*SHAPES, (900, 450)])
@pytest.mark.parametrize("kind", ["plain", "collinear", "dependent", "units", "sparse"])
def test_optimality_conditions_hold_under_defaults(shape, kind):
    X, y = make_data(*shape, kind)
    weights = np.arange(len(y)) % 3 * 0.7
    for model, sample_weight in [
        (Lasso(0.1), None),
        (Lasso(1e-4), weights),
        (Lasso(0.01, positive=True), None),
        (ElasticNet(0.01), weights),
    ]:
        dense_predictions = model.fit(X, y, sample_weight).predict(X)
        assert compute_violation(model, X, y, sample_weight) < 1e-9
        assert np.average(y - dense_predictions, weights=sample_weight) == pytest.approx(
            0, abs=1e-9
        )
        if kind in ("sparse", "dependent") and shape[0] < 900:
            model.fit(sparse.csc_array(X), y, sample_weight)
            assert compute_violation(model, X, y, sample_weight) < 1e-9


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.integers(2, 12),
    st.sampled_from([1, 2, 3, 5, 8, 13, 30, 200]),
    st.floats(-6, 0),
    st.sampled_from([1.0, 0.9, 0.1]),
    st.booleans(),
    st.booleans(),
    st.integers(0, 99),
)
def test_integer_data_with_ties_is_solved(n, d, exponent, l1_ratio, positive, fit_intercept, seed):
    rng = np.random.default_rng(seed)
    X, y = rng.integers(-1, 2, (n, d)).astype(float), rng.integers(-3, 4, n) + np.arange(n) / 2
    y[0] = 9
    model = ElasticNet(
        10**exponent, l1_ratio=l1_ratio, positive=positive, fit_intercept=fit_intercept
    )
    assert compute_violation(model.fit(X, y), X, y) < 1e-10
    assert model.dual_gap_ < 1e-8


@pytest.mark.parametrize("column_count", [6, 900])
def test_raw_powers_match_exact_arithmetic(column_count):
    years = np.arange(1990.0, 2020)
    y = np.sin(years / 4) * 100
    X = np.zeros((len(y), column_count))
    X[:, :4] = years[:, None] ** [1, 2, 3, 4]  # the scaled condition number is about 1e9
    model = Lasso(1e-9).fit(X, y)
    assert np.count_nonzero(model.coef_) == 4
    exact = np.vectorize(Fraction)(np.c_[X[:, :4], y])
    exact -= exact.sum(axis=0) / len(y)
    system = exact[:, :4].T @ exact
    system[:, 4] -= [Fraction(1e-9) * len(y) * int(sign) for sign in np.sign(model.coef_[:4])]
    for k in range(4):
        pivot_row = system[k] / system[k, k]
        system -= np.outer(system[:, k], pivot_row)
        system[k] = pivot_row
    assert_allclose(model.coef_[:4], system[:, 4].astype(float), rtol=1e-5)
    assert_allclose(
        Lasso(1e-9).fit(iter([(X[:9], y[:9]), (X[9:], y[9:])])).coef_, model.coef_, 1e-5
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("options", [{}, {"positive": True}, {"fit_intercept": False}])
def test_several_targets_match_scikit_learn(shape, options):
    X, y = make_data(*shape)
    Y, weights = np.c_[y, X[:, 7] - y], np.linspace(0.5, 2, len(y))
    model = ElasticNet(0.2, l1_ratio=0.8, **options).fit(X, Y, weights)
    expected = linear_model.ElasticNet(0.2, l1_ratio=0.8, **options, **TIGHT).fit(X, Y, weights)
    assert_allclose(model.coef_, expected.coef_, atol=1e-8)
    assert_allclose(model.intercept_, expected.intercept_, atol=1e-8)
    assert type(model.sparse_coef_) is type(expected.sparse_coef_)
    assert len(model.n_iter_) == 2 and model.dual_gap_.max() < 1e-10


def test_penalties_without_l1_are_least_squares():
    X, y = make_data(50, 10, "dependent")
    assert_allclose(Lasso(0).fit(X, y).coef_, LinearRegression().fit(X, y).coef_)
    assert_allclose(ElasticNet(0.1, l1_ratio=0).fit(X, y).coef_, Ridge(5.0).fit(X, y).coef_)


@pytest.mark.parametrize("shape", SHAPES)
def test_warm_start_needs_fewer_iterations(shape):
    X, y = make_data(*shape, "collinear")
    model = Lasso(1e-3, warm_start=True).fit(X, y)
    coef, iteration_count = model.coef_, model.n_iter_
    assert model.fit(X, y).n_iter_ < iteration_count
    assert_allclose(model.coef_, coef, atol=1e-8)
    with pytest.raises(ValueError, match="warm start coef_ has the shape"):
        model.fit(X[:, 1:], y)


@pytest.mark.parametrize("shape", SHAPES)
def test_batches_and_merges_match_one_fit(shape):
    X, y = make_data(*shape)
    expected = Lasso(0.05).fit(X, y)
    first = Lasso(0.05).partial_fit(X[:1], y[:1]).partial_fit(X[1:20], y[1:20])
    second = pickle.loads(pickle.dumps(Lasso(0.05).partial_fit(X[20:], y[20:])))
    assert_allclose(first.merge(second).coef_, expected.coef_, atol=1e-10)
    assert_allclose(first.predict(X), expected.predict(X), atol=1e-9)


@pytest.mark.parametrize("shape", SHAPES)
def test_invalid_values_are_located(shape):
    X, y = make_data(*shape)
    X[3, 9] = np.nan
    for model in Lasso(), LassoCV():
        with pytest.raises(ValueError, match=r"NaN.*column 9, row 3"):
            model.fit(X, y, np.arange(len(y)) != 3)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("cv", [3, ShuffleSplit(2, random_state=0)])
@pytest.mark.parametrize("options", [{"positive": True}, {"fit_intercept": False}])
def test_cross_validation_matches_scikit_learn(shape, cv, options):
    X, y = make_data(*shape, "sparse")
    weights = np.linspace(0.5, 2, len(y))
    options = options | {"l1_ratio": [0.5, 0.95], "alphas": 5, "eps": 0.05, "cv": cv}
    expected = linear_model.ElasticNetCV(**options, **TIGHT).fit(X, y, weights)
    for data in X, sparse.csr_array(X):
        model = ElasticNetCV(**options).fit(data, y, weights)
        for name in "alphas_", "mse_path_", "alpha_", "l1_ratio_", "coef_", "intercept_":
            assert_allclose(getattr(model, name), getattr(expected, name), 1e-6, 1e-7, err_msg=name)


def test_streamed_cross_validation_interleaves_the_folds():
    X, y = make_data(90, 10, "dependent")
    expected = LassoCV(cv=GroupKFold(3)).fit(X, y, groups=np.arange(90) % 3)
    model = LassoCV(cv=3).partial_fit(X[:40], y[:40]).partial_fit(X[40:], y[40:])
    assert_allclose(model.mse_path_.mean(axis=1), expected.mse_path_.mean(axis=1))
    assert_allclose(model.predict(X), expected.predict(X), atol=1e-8)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("target_count", [0, 1, 3])
@pytest.mark.parametrize("l1_ratio", [1.0, 0.5])
def test_paths_match_scikit_learn(shape, target_count, l1_ratio):
    X, y = make_data(*shape)
    y = y[:, None] + X[:, 5 : 5 + target_count] if target_count else y
    options = {"l1_ratio": l1_ratio, "alphas": 6, "eps": 0.05}
    actual, expected = enet_path(X, y, **options), linear_model.enet_path(X, y, **options, **TIGHT)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_allclose(actual_array, expected_array, atol=1e-6, strict=True)
    restarted = enet_path(X, y, **options, coef_init=actual[1][..., -1])
    assert_allclose(restarted[1], actual[1], atol=1e-6)


@pytest.mark.parametrize("kind", ["collinear", "dependent", "units"])
def test_multi_task_path_satisfies_the_optimality_conditions(kind):
    X, y = make_data(60, 10, kind)
    Y = np.c_[y, np.sin(y)]
    alphas, coefs, _ = lasso_path(X, Y, alphas=[0.1, 1e-4], fit_intercept=True)
    X = X - X[0] - (X - X[0]).mean(axis=0)
    for alpha, coef in zip(alphas, coefs.T, strict=True):
        correlations, norms = X.T @ (Y - X @ coef) / 60, np.linalg.norm(coef, axis=1)
        subgradient = correlations - alpha * coef / np.where(norms, norms, 1)[:, None]
        violations = np.linalg.norm(subgradient, axis=1) - alpha * (norms == 0)
        assert (violations <= 1e-8 * (X.std(axis=0) + alpha)).all()


def test_path_with_an_intercept_matches_each_fit():
    X, y = make_data(60, 10, "collinear")
    alphas, coefs, _ = lasso_path(X, y, alphas=4, fit_intercept=True)
    assert_array_equal(coefs[:, 0], 0)
    assert_allclose(coefs.T, [Lasso(alpha).fit(X, y).coef_ for alpha in alphas], atol=1e-9)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Lasso(-1), "'alpha' parameter of Lasso"),
        (ElasticNet(l1_ratio=2), "'l1_ratio' parameter"),
        (Lasso(selection="greedy"), "'selection' parameter"),
        (LassoCV(eps=0), "'eps' parameter"),
        (LassoCV(alphas=[1, -1]), r"alphas\[1\] == -1"),
        (ElasticNetCV(l1_ratio=0), "Automatic alpha grid generation is not supported"),
    ],
)
def test_invalid_parameters_are_named(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(*make_data(20, 5))


@pytest.mark.parametrize("level_count", [4, 1100])
@pytest.mark.parametrize("model", [Lasso(0.002), ElasticNetCV(alphas=3, eps=0.05, cv=2)])
def test_raw_table_matches_its_one_hot_encoding(level_count, model):
    rng = np.random.default_rng(0)
    codes = np.arange(n := 3300) % level_count
    table = pd.DataFrame({"level": pd.Categorical(codes), "time": 1e9 + rng.normal(size=n)})
    y = 9 * np.sin(codes) * (codes < 9) + (table["time"] - 1e9) + rng.normal(size=n)
    one_hot = sparse.hstack([sparse.eye_array(level_count, format="csr")[codes], table[["time"]]])
    expected = model.fit(one_hot, y).predict(one_hot)
    assert_allclose(model.fit(table.assign(y=y), "y").predict(table), expected, atol=1e-6)
    assert len(model.coef_names_) == level_count + 1


def test_pipeline_from_moments_matches_scikit_learn():
    X, y = make_data(200, 8, "units")
    model = make_pipeline(StandardScaler(), Lasso(0.1))
    peer = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Lasso(0.1, **TIGHT))
    assert_allclose(model.fit(iter([(X, y)])).predict(X), peer.fit(X, y).predict(X), atol=1e-9)
    assert_allclose(cross_val_score(model, X, y), model_selection.cross_val_score(peer, X, y))


@pytest.mark.parametrize("shape", [(120, 11), (40, 2500)])
def test_dtypes_and_layouts_give_the_same_model(shape):
    X, y = make_data(*shape)
    X = np.round(20 * X + 100)
    expected = Lasso().fit(X, y).coef_
    mixed = pd.DataFrame(X).astype({3: np.uint8, 4: np.float32, 7: np.int64})
    for data in X.astype(np.uint8), np.asfortranarray(X), X[::-1].copy()[::-1], mixed:
        assert_allclose(Lasso().fit(data, y).coef_, expected, atol=1e-9)
    coef = Lasso().fit(X.astype(np.float32), y).coef_
    assert_allclose(coef, expected.astype(np.float32), atol=1e-7, strict=True)


@pytest.mark.parametrize("d", [100, 1100])
def test_nearly_parallel_columns_are_solved(d):
    X, y = make_data(30, d)
    # Without an intercept, a huge offset lets the coefficients' sum act as one at almost no cost.
    coef = Lasso(0.05, fit_intercept=False).fit(X + 1e8, y).coef_
    assert np.count_nonzero(coef) <= 30 and abs(coef.sum()) < 1e-6
    # The optimality conditions with the constraint sum(coef) = 0 have one Lagrange multiplier.
    correlations = (X - X.mean(axis=0)).T @ (y - X @ coef) / 30
    multipliers = (correlations - 0.05 * np.sign(coef))[coef != 0]
    assert np.ptp(multipliers) < 1e-5
    assert abs(correlations - multipliers[0]).max() < 0.05 + 1e-5


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("positive", [False, True])
def test_elastic_net_with_more_nonzeros_than_rows(convert, positive):
    X, y = make_data(25, 2500, "collinear")
    X, weights = 30 * X * (X > 0), np.arange(25) % 4
    model = ElasticNet(0.01, l1_ratio=0.001, positive=positive).fit(convert(X), y, weights)
    assert compute_violation(model, X, y, weights) < 1e-10
    assert positive or np.count_nonzero(model.coef_) > 500


@pytest.mark.parametrize("kind", ["plain", "collinear"])
def test_float32_is_solved_to_its_precision(kind):
    X, y = (array.astype(np.float32) for array in make_data(20_000, 16, kind))
    expected = Lasso(1e-5).fit(X.astype(float), y.astype(float)).coef_
    assert_allclose(Lasso(1e-5).fit(X, y).coef_, expected, atol=1e-5)


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, np.float32, sparse.csr_array])
def test_wide_multi_task_path_is_optimal_with_weights_and_an_offset(convert):
    rng = np.random.default_rng(0)
    X = rng.integers(-3, 4, (40, 1100)) * (rng.random((40, 1100)) < 0.5) * 1.0
    Y, weights = X[:, :3] + rng.normal(size=(40, 3)), rng.integers(0, 3, 40) * 1.0
    shifted = convert(X + 1e5 * (np.arange(1100) == 1))
    alphas, coefs, _ = enet_path(
        shifted, Y, alphas=5, eps=0.02, fit_intercept=True, sample_weight=weights
    )
    X, weights = X - np.average(X, 0, weights), weights / weights.sum()
    assert np.count_nonzero(coefs[0, :, -1]) > 64
    for alpha, coef in zip(alphas, coefs.T, strict=True):
        correlations = (X.T * weights) @ (Y - X @ coef) - alpha / 2 * coef
        norms = np.linalg.norm(coef, axis=1)
        subgradient = correlations - alpha / 2 * coef / np.where(norms, norms, 1)[:, None]
        violations = np.linalg.norm(subgradient, axis=1) - alpha / 2 * (norms == 0)
        assert violations.max() < (1e-5 if convert is np.float32 else 1e-7)


@pytest.mark.parametrize("target_count", [2, 3, 4, 7])
@pytest.mark.parametrize("d", [1, 3, 8, 13, 90])
def test_multi_task_path_is_optimal_at_every_padding(target_count, d):
    rng = np.random.default_rng(d)
    X, Y = rng.normal(size=(20, d)) + rng.normal(size=(20, 1)), rng.normal(size=(20, target_count))
    alphas, coefs, gaps = lasso_path(X, Y, alphas=30)
    for alpha, coef in zip(alphas, coefs.T, strict=True):
        correlations, norms = X.T @ (Y - X @ coef) / 20, np.linalg.norm(coef, axis=1)
        subgradient = correlations - alpha * coef / np.where(norms, norms, 1)[:, None]
        assert (np.linalg.norm(subgradient, axis=1) <= alpha * ((norms == 0) + 1e-6)).all()
    assert gaps.max() < 1e-6


@pytest.mark.parametrize("offset", [1e3, 1e5])
@pytest.mark.parametrize(("n", "d"), [(200, 20), (30, 120)])
def test_multi_task_path_converges_on_uncentered_columns(n, d, offset):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d)) + 2 * rng.normal(size=(n, 1))
    X, Y = X + offset, X[:, :3] @ rng.normal(size=(3, 4)) + rng.normal(size=(n, 4)) + offset
    alphas, coefs, _ = lasso_path(X, Y, alphas=15, eps=1e-8)
    for alpha, coef in zip(alphas, coefs.T, strict=True):
        correlations, norms = X.T @ (Y - X @ coef) / n, np.linalg.norm(coef, axis=1)
        subgradient = correlations - alpha * coef / np.where(norms, norms, 1)[:, None]
        assert (np.linalg.norm(subgradient, axis=1) <= alpha * ((norms == 0) + 1e-4)).all()
