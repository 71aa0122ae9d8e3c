"""StandardScaler, against exact arithmetic and scikit-learn."""

import pickle
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import preprocessing
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_limits

from fastml import LinearRegression, StandardScaler

ATTRIBUTES = ("mean_", "var_", "scale_", "n_samples_seen_")


def make_data(n=50, d=5, missing=0.2, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(3, 2, (n, d))
    X[1:][rng.random((n - 1, d)) < missing] = np.nan
    return X, np.r_[1.0, rng.integers(0, 4, n - 1) / 3]


def assert_same_fit(actual, expected, rtol=1e-12):
    for name in ATTRIBUTES:
        if (values := getattr(expected, name)) is None:
            assert getattr(actual, name) is None
        else:
            assert_allclose(getattr(actual, name), values, rtol, 1e-14, strict=True)


@parametrize_with_checks([StandardScaler(), StandardScaler(with_mean=False)])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("with_mean", [False, True])
@pytest.mark.parametrize("with_std", [False, True])
@pytest.mark.parametrize("missing", [0, 0.2])
def test_options_match_scikit_learn(with_mean, with_std, missing):
    X, _ = make_data(missing=missing)
    options = {"with_mean": with_mean, "with_std": with_std}
    expected = preprocessing.StandardScaler(**options).fit(X)
    for model in StandardScaler(**options).fit(X), StandardScaler(**options).partial_fit(X):
        assert_same_fit(model, expected)
        assert_allclose(model.transform(X), expected.transform(X), atol=1e-14)
        assert_allclose(model.inverse_transform(model.transform(X)), X, atol=1e-14)


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, np.flip, pd.DataFrame])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_every_remainder_size(layout, dtype):
    for n, d in [*((n, 3) for n in range(1, 68)), *((9, d) for d in range(1, 35)), (40, 1100)]:
        X, weights = make_data(n, d)
        X = layout(X.astype(dtype))
        values = np.asarray(X, float)
        for w in None, weights + 0.5:
            masked = np.ma.masked_invalid(values)
            mean = np.ma.average(masked, 0, w).data
            std = np.sqrt(np.ma.average((masked - mean) ** 2, 0, w).data)
            actual = StandardScaler().fit_transform(X, sample_weight=w)
            assert actual.dtype == dtype
            expected = (values - mean) / np.where(std > 1e-12, std, 1)
            assert_allclose(actual, expected, atol=1e4 * np.finfo(dtype).eps)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.integers(0, 50), st.integers(-900, 900), st.integers(1, 29))
def test_any_offset_unit_and_batching_gives_exact_moments(seed, offset, exponent, split):
    X, weights = make_data(30, 3, 0.6, seed)
    X[:2], weights[:2] = [[0.0], [9.0]], 1
    X += 2.0**offset
    expected = np.full_like(X, np.nan)
    for j, is_observed in enumerate(~np.isnan(X.T)):
        x, w = (np.array([*map(Fraction, v[is_observed])]) for v in (X[:, j], weights))
        deviations = x - x @ w / w.sum()
        expected[is_observed, j] = deviations / float(deviations**2 @ w / w.sum()) ** 0.5
    X = np.ldexp(X, exponent)
    batches = [(X[rows], None, weights[rows]) for rows in (slice(split), slice(split, None))]
    for model in StandardScaler().fit(X, None, weights), StandardScaler().fit(iter(batches)):
        assert_allclose(model.transform(X), expected, atol=1e-13)


def test_a_column_that_is_constant_up_to_rounding_gives_zeros():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 100))
    X = np.c_[x, rng.choice([0.3, 0.1 + 0.2], 100), np.full(100, 1e20 / 3)]
    model = StandardScaler().fit(X)
    assert_array_equal(model.scale_[1:], 1)
    assert_array_equal(LinearRegression().fit(model.transform(X), y).coef_[1:], 0)
    assert model.transform([[0, 2.3, 0]])[0, 1] == pytest.approx(2)


def test_a_column_without_values_gives_nan():
    model = StandardScaler().fit([[np.nan, 1], [np.nan, 3]])
    assert_array_equal(model.n_samples_seen_, [0, 2])
    assert_array_equal(model.transform([[1, 3]]), [[np.nan, 1]])
    assert_allclose(model.partial_fit([[5, 2], [9, 2]]).mean_, [7, 2])


def test_rows_of_weight_zero_have_no_effect():
    X = np.array([[1e300], [1.0], [3.0]])
    assert_array_equal(StandardScaler().fit(X, sample_weight=[0, 1, 1]).var_, [1])


@pytest.mark.parametrize("container", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_sparse_matches_dense(container, is_weighted):
    X, weights = make_data()
    X[X < 3] = 0
    X = np.c_[X, 1e12 + np.arange(50), np.zeros(50), np.full(50, 0.1)]
    weights, X_sparse = weights if is_weighted else None, container(X)
    expected = StandardScaler(with_mean=False).fit(X, None, weights)
    model = StandardScaler(with_mean=False).fit(X_sparse, None, weights)
    assert_allclose(model.scale_, expected.scale_, 1e-13)
    assert_allclose(model.mean_, expected.mean_, 1e-13)
    result = model.transform(X_sparse)
    assert result.format == "csr" and sparse.isspmatrix(result) == sparse.isspmatrix(X_sparse)
    assert_allclose(result.toarray(), expected.transform(X))
    assert_allclose(model.inverse_transform(result).toarray(), X)
    assert_array_equal(X_sparse.toarray(), X)
    with pytest.raises(ValueError, match="Cannot center sparse matrices"):
        StandardScaler().fit(X_sparse)


@pytest.mark.parametrize("column", [0, 8])
@pytest.mark.parametrize("order", "CF")
def test_infinity_is_reported_and_nothing_is_overwritten(column, order):
    X = np.asarray(make_data(d=9)[0], order=order)
    model = StandardScaler().fit(X)
    X[7, column] = -np.inf
    original = X.copy()
    for call in model.fit, model.transform, lambda X: model.transform(X, copy=False):
        with pytest.raises(ValueError, match=f"infinity: X, column {column}, row 7"):
            call(X)
    assert_array_equal(X, original)


def test_copy_false_transforms_in_place():
    X = make_data()[0][::-1, ::2]
    expected = StandardScaler().fit_transform(X)
    assert StandardScaler(copy=False).fit_transform(X) is X
    assert_array_equal(X, expected)


def test_dask_and_a_stored_model_continue_to_the_same_fit():
    da = pytest.importorskip("dask.array")
    X, _ = make_data()
    expected = StandardScaler().fit(X)
    stored = pickle.loads(pickle.dumps(StandardScaler().fit(X[:9])))
    assert_same_fit(stored.partial_fit(X[9:]), expected)
    model = StandardScaler()
    result = model.fit_transform(da.from_array(X, (7, 5)))
    assert_same_fit(model, expected)
    assert_allclose(result.compute(), expected.transform(X), atol=1e-14)


def test_results_do_not_depend_on_the_thread_count():
    X, _ = make_data(60_000, 9)
    expected = StandardScaler().fit_transform(X)
    with threadpool_limits(1):
        assert_array_equal(StandardScaler().fit_transform(X), expected)
    assert_allclose(np.nanstd(expected, axis=0), 1, 1e-12)
