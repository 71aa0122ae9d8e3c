"""Descent, ICA and k-means take the steps over partitions that they take in memory."""

import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from fastml import FastICA, GradientDescentRegressor, KMeans

CHUNKS = ((250, 0, 349, 1), (3, 1))


@pytest.fixture(autouse=True)
def use_sync_scheduler():
    with dask.config.set(scheduler="sync"):
        yield


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fit_intercept": False, "alpha": 3.0},
        {"loss": "huber", "epsilon": 1.0},
        {"learning_rate": 1e-10, "max_iter": 5, "tol": None, "momentum": 0.5},
        {"learning_rate": 1e-9, "max_iter": 5, "tol": None, "loss": "epsilon_insensitive"},
    ],
)
def test_descent(data, options):
    X, y, _, weights = data
    weights = np.r_[weights[:-1], 0]  # a whole partition of zero weight
    expected = GradientDescentRegressor(**options).fit(X, y, weights)
    actual = clone(expected).fit(da.from_array(X, CHUNKS), da.from_array(y, 77), weights)
    assert_allclose(actual.coef_, expected.coef_, rtol=1e-7)
    assert_allclose(actual.loss_history_, expected.loss_history_, rtol=1e-7)


def test_descent_with_a_nonsmooth_loss():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(6000, 3)), rng.standard_t(2, 6000)
    expected = GradientDescentRegressor(loss="epsilon_insensitive").fit(X, y)
    actual = clone(expected).fit(da.from_array(X, (2500, 3)), da.from_array(y, 2500))
    assert_allclose(actual.loss_history_[-1], expected.loss_history_[-1], rtol=1e-8)


def test_descent_on_dependent_columns_of_a_table(data):
    X, y, *_ = data
    table = pd.DataFrame(X[:, [0, 1, 2, 3, 0]], columns=list("abcde"))
    actual = GradientDescentRegressor().fit(dd.from_pandas(table.assign(y=y), 4), "y")
    assert_allclose(actual.coef_, GradientDescentRegressor().fit(table, y).coef_, rtol=1e-7)
    assert_array_equal(actual.feature_names_in_, list("abcde"))


@pytest.mark.parametrize(
    "options",
    [{}, {"algorithm": "deflation", "n_components": 2}, {"fun": lambda x: (x**3, 3 * x**2)}],
)
def test_ica(data, options):
    expected = FastICA(random_state=0, **options).fit(data[0])
    actual = clone(expected)
    sources = actual.fit_transform(da.from_array(data[0], CHUNKS))
    assert actual.n_iter_ == expected.n_iter_
    assert_allclose(sources.compute(), expected.transform(data[0]), atol=1e-7)


@pytest.mark.parametrize("offset", [0, 1e4])  # distant centers start empty
def test_lloyd(data, offset):
    X, *_, weights = data
    expected = KMeans(5, init=X[:5] + offset * np.arange(5)[:, None]).fit(X, sample_weight=weights)
    actual = clone(expected).fit(da.from_array(X, CHUNKS), sample_weight=weights)
    assert actual.n_iter_ == expected.n_iter_
    assert_allclose(actual.cluster_centers_, expected.cluster_centers_, rtol=1e-12)
    assert actual.inertia_ == pytest.approx(expected.inertia_)
    assert_array_equal(actual.labels_.compute(), expected.labels_)
    labels = pickle.loads(pickle.dumps(actual)).labels_
    assert isinstance(labels, np.ndarray)
    assert_array_equal(labels, expected.labels_)


def test_predict_does_not_compute_lazy_labels(data, forbid_compute):
    lazy = da.from_array(data[0], CHUNKS)
    model = KMeans(2, init=data[0][:2], max_iter=1).fit(lazy)
    with forbid_compute():
        labels = model.predict(lazy)
    assert_array_equal(labels.compute(), model.labels_.compute())


def test_outlier_does_not_stop_lloyd_early():
    X = np.r_[[[1e4, 1e4]], np.random.default_rng(0).uniform(size=(300, 2))]
    model = KMeans(4, init=X[:4]).fit(da.from_array(X, (200, 2)))
    assert model.inertia_ == pytest.approx(KMeans(3, init=X[1:4], tol=0).fit(X[1:]).inertia_, 0.01)


def test_initialization_finds_small_distant_clusters_for_any_chunking():
    rng, sizes = np.random.default_rng(0), [3000, 2, 2, 2, 2, 2]
    X = np.repeat(1e3 * np.eye(6), sizes, axis=0) + rng.normal(size=(3010, 6))
    one, two = (KMeans(6, random_state=1).fit(da.from_array(X, (n, 6))) for n in (3010, 700))
    assert sorted(np.bincount(two.labels_.compute())) == sorted(sizes)
    assert_allclose(one.cluster_centers_, two.cluster_centers_, atol=1e-9)


@pytest.mark.parametrize("init", ["random", "k-means++"])
def test_initial_centers_have_positive_weight(init):
    table = pd.DataFrame({"x": [0.0, 1, 1, 50, 70], "w": [1, 1, 1, 0, 0]})
    model = KMeans(3, init=init, n_init=2, random_state=0)
    with pytest.warns(ConvergenceWarning, match="distinct clusters"):
        labels = model.fit_predict(dd.from_pandas(table, 3), sample_weight="w")
    assert set(model.cluster_centers_.ravel()) == {0, 1}
    assert len(labels.compute()) == 5


def test_errors(data, forbid_compute):
    X, y, *_ = data
    lazy, X_with_nan = da.from_array(X, 100), X.copy()
    X_with_nan[205, 1] = np.nan
    fixed = GradientDescentRegressor(1e-9, loss="huber")
    for model in GradientDescentRegressor(), fixed, KMeans(2), KMeans(2, init=X[:2]), FastICA():
        with pytest.raises(ValueError, match=r"NaN.*row 5.*partition 2"):
            model.fit(da.from_array(X_with_nan, 100), y)
        if not isinstance(model, FastICA):
            with pytest.raises(ValueError, match="non-zero weight"):
                model.fit(lazy, y, 0 * y)
    with forbid_compute():
        with pytest.raises(ValueError, match="batch_size"):
            GradientDescentRegressor(0.1, batch_size=8).fit(lazy, y)
        with pytest.raises(TypeError, match="callable init"):
            KMeans(init=lambda X, k, random_state: X[:k]).fit(lazy)
