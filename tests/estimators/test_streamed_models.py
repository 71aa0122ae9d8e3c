"""Cross-validation, basis models, inference and selection on batches match in-memory fits."""

import pickle

import numpy as np
import pandas as pd
import pytest
from batches import assert_same_fit, split_batches
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import KFold, PredefinedSplit
from sklearn.neighbors import KNeighborsRegressor
from sklearn.preprocessing import SplineTransformer

import fastml
from fastml import (
    BasisRegression,
    FactorAnalysis,
    GaussianBasis,
    LinearRegression,
    PolynomialRegression,
    Ridge,
    RidgeCV,
    SequentialFeatureSelector,
)

ROW_COUNT = 240
MODELS_WITHOUT_CV = [
    FactorAnalysis(1, tol=1e-12),
    PolynomialRegression(0),
    PolynomialRegression(3),
    PolynomialRegression(2, alpha=0.5),
    PolynomialRegression(2, fit_intercept=False),
    PolynomialRegression(2, alpha=0.5, fit_intercept=False),
    BasisRegression([np.positive, np.square, "fourier"]),
    BasisRegression([np.positive, GaussianBasis(np.eye(4))], alpha=2.0, fit_intercept=False),
    SequentialFeatureSelector(LinearRegression(), n_features_to_select="bic"),
]
CV_MODELS = [
    RidgeCV(np.geomspace(0.01, 1e3, 9), cv=4),
    RidgeCV(cv=KFold(4), fit_intercept=False, scoring="neg_mean_squared_error"),
    PolynomialRegression(range(4), cv=4),
    PolynomialRegression([1, 2], alpha=0.5, cv=4, fit_intercept=False),
    SequentialFeatureSelector(Ridge(), cv=4, direction="backward"),
]


def make_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, 4)) + rng.normal(size=(ROW_COUNT, 1)) + 2
    X = X[X[:, 0].argsort()]
    return (
        X,
        X[:, 0] * X[:, 1] + rng.normal(size=ROW_COUNT),
        rng.integers(0, 4, ROW_COUNT).astype(float),
    )


def clone_with_interleaved_folds(model):
    """Return a clone that validates row i in fold i mod 4."""
    return clone(model).set_params(cv=PredefinedSplit(np.arange(ROW_COUNT) % 4))


@pytest.mark.parametrize("model", MODELS_WITHOUT_CV + CV_MODELS, ids=str)
@settings(max_examples=4)
@given(split_indices=st.sets(st.integers(1, ROW_COUNT - 1), max_size=8).map(sorted))
def test_fit_is_independent_of_batching(model, split_indices):
    X, y, weights = make_data()
    batches, in_memory = (
        split_batches(split_indices, X, y, weights),
        clone(model).fit(X, y, sample_weight=weights),
    )
    if model in CV_MODELS:
        in_memory = clone_with_interleaved_folds(model).fit(X, y, sample_weight=weights)
    assert_same_fit(clone(model).fit(batches), in_memory, 1e-7)
    assert_same_fit(clone(model).fit(iter(batches)), in_memory, 1e-7)
    streamed = clone(model)
    for k, batch in enumerate(batches):
        streamed = pickle.loads(
            pickle.dumps(streamed.partial_fit(*([[batch]] if k % 2 else batch)))
        )
    assert_same_fit(streamed, in_memory, 1e-7)


@pytest.mark.parametrize("model", MODELS_WITHOUT_CV + CV_MODELS, ids=str)
def test_merge_and_partial_fit_after_fit(model):
    X, y, _ = make_data()
    in_memory = (clone_with_interleaved_folds(model) if model in CV_MODELS else clone(model)).fit(
        X, y
    )
    models = [clone(model).partial_fit(*batch) for batch in split_batches([4, 100], X, y)]
    assert_same_fit(models[2].merge(models[0]).merge(models[1]), in_memory, 1e-7)
    pickle.dumps(model._make_batch_reducer())
    if getattr(model, "fit_intercept", True) and getattr(model, "degree", 1):
        if model in CV_MODELS and not isinstance(model, PolynomialRegression):
            folds = np.r_[np.arange(120) // 30, np.arange(120) % 4]
            in_memory = clone(model).set_params(cv=PredefinedSplit(folds)).fit(X, y)
        assert_same_fit(
            clone(model).fit(X[:120], y[:120]).partial_fit(X[120:], y[120:]), in_memory, 1e-7
        )


@pytest.mark.parametrize(
    "model",
    [CV_MODELS[0], CV_MODELS[2], CV_MODELS[4], MODELS_WITHOUT_CV[0], MODELS_WITHOUT_CV[6]],
    ids=str,
)
def test_dask_partitions_of_unknown_size_and_sparse_batches(model):
    da = pytest.importorskip("dask.array")
    X, y, _ = make_data()
    in_memory, dask_X = clone(model).fit(X, y), da.from_array(X, 70)
    assert_same_fit(clone(model).fit(dask_X[dask_X[:, 0] < np.inf], y), in_memory, 1e-7)
    if model in CV_MODELS:
        in_memory = clone_with_interleaved_folds(model).fit(X, y)
    assert_same_fit(clone(model).fit([csr_array(X[:100]), csr_array(X[100:])], y), in_memory, 1e-7)


def generate_ill_conditioned_columns():
    rng = np.random.default_rng(1)
    x, levels = rng.random((300, 1)), rng.integers(3, size=(300, 1))
    yield 10, x * 6 - 9
    yield 5, x * 3600 + 1.7e9
    yield 6, np.exp(2 * rng.normal(size=(300, 1)))
    yield 5, np.r_[x[:-1], [[1e6]]]
    yield 4, np.c_[0.1 + 0.3 * levels, x]
    yield 2, np.c_[levels == 0, levels == 1, x]


@pytest.mark.parametrize(("degree", "X"), list(generate_ill_conditioned_columns()))
@pytest.mark.parametrize("batch_size", [1, 70])
@pytest.mark.parametrize("sort_direction", [1, -1])
def test_polynomials_with_unknown_column_range(degree, X, batch_size, sort_direction):
    X = X[X[:, 0].argsort()[::sort_direction]]
    y = np.sin(np.arange(300) / 40) + np.random.default_rng(0).normal(size=300)
    in_memory = PolynomialRegression(degree).fit(X, y)
    streamed = PolynomialRegression(degree).fit(
        split_batches(range(batch_size, 300, batch_size), X, y)
    )
    assert streamed.rank_ == in_memory.rank_
    assert_allclose(streamed.predict(X), in_memory.predict(X), atol=1e-9, rtol=0)
    if X.shape[1] == 1:
        assert_allclose(streamed.coef_, in_memory.coef_, rtol=1e-8)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1", "HC3"])
def test_inference(cov_type):
    X, y, weights = make_data()
    X, Y = pd.DataFrame(X, columns=list("abcd")), np.c_[y, np.sin(y)]
    batches = [(X[a:b], Y[a:b], weights[a:b]) for a, b in [(0, 1), (1, 90), (90, ROW_COUNT)]]
    spline = FrozenEstimator(SplineTransformer(3, 2, include_bias=False).fit(X[::9]))
    for model in (LinearRegression(), PolynomialRegression(), BasisRegression(spline)):
        summary_arguments = (
            ((), ()) if cov_type == "nonrobust" else ((X, Y, weights), (iter(batches),))
        )
        expected = clone(model).fit(X, Y, weights).summary(*summary_arguments[0], cov_type=cov_type)
        actual = model.fit(batches).summary(*summary_arguments[1], cov_type=cov_type)
        assert actual.names == expected.names
        assert_allclose(actual.std_errors, expected.std_errors, rtol=1e-8)


def test_univariate_scores():
    X, y, _ = make_data()
    X, labels = (
        np.c_[X + 1e6, np.full(ROW_COUNT, 0.1), y + 1e-6 * X[:, 0]],
        np.arange(ROW_COUNT) // 100,
    )
    for center in (True, False):
        for score in (fastml.r_regression, fastml.f_regression):
            actual = score(split_batches([1, 50], X, y), center=center)
            assert_allclose(actual, score(X, y, center=center), rtol=1e-7, atol=1e-200)
    assert_allclose(fastml.f_classif(np.split(X, 3), labels), fastml.f_classif(X, labels))


def test_unsupported_parameters_raise():
    X, y, _ = make_data()
    batches, single_row_batches = (
        split_batches([100], X, y),
        split_batches(range(1, 5), X[:5], y[:5]),
    )
    batch_dependent_model = BasisRegression(lambda x: x - x.mean(axis=0))

    def fit_with_changed_params(model, **params):
        return model.partial_fit(X, y).set_params(**params).partial_fit(X, y)

    for message, call in [
        ("leave-one-out", lambda: RidgeCV().fit(batches)),
        ("leave-one-out", lambda: RidgeCV().partial_fit(X, y)),
        ("number of folds", lambda: RidgeCV(cv=KFold(shuffle=True)).fit(batches)),
        ("scoring", lambda: RidgeCV(cv=3, scoring="neg_max_error").fit(batches)),
        ("groups", lambda: RidgeCV(cv=3).fit(batches, groups=y)),
        ("needs a row", lambda: RidgeCV(cv=6).fit(iter(single_row_batches))),
        ("FrozenEstimator", lambda: BasisRegression("gaussian").fit(batches)),
        ("other than its own", lambda: batch_dependent_model.fit(batches)),
        ("other than its own", lambda: batch_dependent_model.fit(single_row_batches)),
        ("only a plain", lambda: SequentialFeatureSelector(KNeighborsRegressor()).fit(batches)),
        ("3, then 4 folds", lambda: fit_with_changed_params(RidgeCV(cv=3), cv=4)),
        ("degree", lambda: fit_with_changed_params(PolynomialRegression(), degree=3)),
        ("sin.*cos", lambda: fit_with_changed_params(BasisRegression(np.sin), basis=np.cos)),
        (
            "given to fit",
            lambda: LinearRegression().fit(X, y).summary(single_row_batches, cov_type="HC1"),
        ),
    ]:
        with pytest.raises((AttributeError, TypeError, ValueError), match=message):
            call()
