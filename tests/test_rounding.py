"""Rounding error is not signal, and signal is not rounding error, in any method or input form."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import fastml
from fastml._data.sources.device import DeviceSource
from fastml.decomposition.pca.fit import fit_pca_from_statistics
from fastml.moments.factoring import reduce_unlabeled_batch
from fastml.solvers import selection

DTYPES = [np.float16, np.float32, np.float64]


def append_constant_column(X, value=0.3):
    """Append a column that alternates between `value` and the next float."""
    value = X.dtype.type(value)
    next_value = np.nextafter(value, X.dtype.type(np.inf))
    return np.column_stack([X, np.where(np.arange(len(X)) % 3, value, next_value)])


def make_regression(row_count, column_count, dtype=np.float64):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, column_count)).astype(dtype)
    return X, X @ rng.uniform(1, 2, column_count) + rng.normal(size=row_count)


def make_average_referenced(channel_count, common_mode, dtype=np.float32):
    """Return channels of rank `channel_count - 1`, and labels that shift their means."""
    rng = np.random.default_rng(0)
    labels = np.arange(900) % 3
    X = rng.laplace(size=(900, channel_count)) + rng.normal(size=(3, channel_count))[labels] / 4
    X = (X + common_mode * rng.normal(size=(900, 1))).astype(dtype)
    return X - X.mean(axis=1, keepdims=True), labels


def fit_batches(model, X, y):
    for start in range(0, len(X), 7):
        model.partial_fit(X[start : start + 7], y[start : start + 7])
    return model


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(60, 3), (20, 40), (20, 200)])
@pytest.mark.parametrize(
    "model",
    [
        fastml.LinearRegression(),
        fastml.LinearRegression(positive=True),
        fastml.Ridge(1e-3),
        fastml.RidgeCV([1e-3, 1e-2]),
        fastml.RidgeCV([1e-3, 1e-2], cv=3),
    ],
    ids=str,
)
def test_constant_column_has_zero_coefficient(model, shape, dtype):
    X, y = make_regression(*shape, dtype)
    expected = model.fit(X, y).predict(X)
    X = append_constant_column(X, 0.3 / np.finfo(dtype).eps ** 1.1)
    assert model.fit(X, y).coef_[-1] == 0
    assert_allclose(model.predict(X), expected, atol=1e-3)


@pytest.mark.parametrize("shape", [(60, 3), (20, 40), (20, 200)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_constant_column_has_zero_coefficient_in_batches(shape, dtype):
    X, y = make_regression(*shape, dtype)
    model = fit_batches(fastml.LinearRegression(), append_constant_column(X), y)
    assert model.coef_[-1] == 0
    assert_allclose(model.coef_[:-1], fastml.linear_fit(X, y).coef, atol=1e-4)


@pytest.mark.parametrize("shape", [(60, 3), (3000, 1500), (40, 400)])
def test_constant_column_has_zero_coefficient_in_sparse_matrix(shape):
    X = sparse.random_array(shape, density=3 / shape[1], rng=0).toarray()
    y = np.random.default_rng(0).normal(size=len(X))
    fit = fastml.linear_fit(sparse.csr_array(append_constant_column(X, 3e15)), y, alpha=1.0)
    assert fit.coef[-1] == 0
    assert_allclose(
        fit.coef[:-1], fastml.linear_fit(sparse.csr_array(X), y, alpha=1.0).coef, atol=1e-7
    )


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.floats(1e-200, 1e200), st.sampled_from([-1, 1]))
def test_constant_column_is_detected_at_any_magnitude(magnitude, sign):
    X, y = make_regression(30, 2)
    fit = fastml.linear_fit(append_constant_column(X, sign * magnitude), y)
    assert_allclose(fit.coef, [*fastml.linear_fit(X, y).coef, 0], rtol=1e-10)


@pytest.mark.parametrize(
    ("dtype", "offset", "step"),
    [(np.float64, 1e15, 0.5), (np.float32, 1e6, 0.25), (np.int64, 2**52, 1), (np.uint8, 254, 1)],
)
def test_small_variation_at_large_offset_is_signal(dtype, offset, step):
    flags = np.arange(40) % 2
    X = (offset + step * flags).astype(dtype)[:, None]
    assert_allclose(fastml.linear_fit(X, 3.0 * flags).coef, [3 / step])
    assert_allclose(fastml.pca(X).singular_values, [step * 10**0.5])
    assert_allclose(fastml.r_regression(X, flags), [1])


@pytest.mark.parametrize(("dtype", "noise"), [(np.float16, 3e-2), (np.float32, 1e-5)])
def test_rank_tolerance_follows_dtype(dtype, noise):
    a, b, c, y = np.random.default_rng(0).normal(size=(4, 200)).astype(dtype)
    for X, rank in (np.c_[a, b, a + b], 2), (np.c_[a, b, a + b + dtype(noise) * c], 3):
        assert fastml.linear_fit(X, y).rank == rank
        assert fit_batches(fastml.LinearRegression(), X, y).rank_ == rank
        assert np.count_nonzero(fastml.pca(X).singular_values) == rank


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_wide_rank_tolerance_follows_dtype(dtype):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(12, 5)) @ rng.normal(size=(5, 300))).astype(dtype)
    assert fastml.linear_fit(X, rng.normal(size=12)).rank == 5
    assert np.count_nonzero(fastml.pca(X).singular_values) == 5


@pytest.mark.parametrize("channel_count", [4, 19, 64])
@pytest.mark.parametrize("common_mode", [0, 30, 1000])
def test_average_reference_removes_one_dimension(channel_count, common_mode):
    X, labels = make_average_referenced(channel_count, common_mode)
    rank = channel_count - 1
    assert fastml.linear_fit(X, labels).rank == rank
    assert np.count_nonzero(fastml.PCA(whiten=True).fit_transform(X).std(axis=0)) == rank
    assert len(fastml.FastICA(random_state=0, tol=0.5).fit(X).components_) == rank
    expected = fastml.lda(X[:, :-1], labels).predict_proba(X[:, :-1])
    assert_allclose(fastml.lda(X, labels).predict_proba(X.round(3)), expected, atol=1e-2)


@pytest.mark.parametrize("shape", [(60, 3), (20, 100)])
@pytest.mark.parametrize("value", [0.3, 3e15])
def test_decompositions_ignore_constant_column(shape, value):
    X, y = make_regression(*shape)
    padded, labels = append_constant_column(X, value), y > 0
    singular_values = fastml.pca(padded).singular_values
    assert_allclose(singular_values[: min(shape)], fastml.pca(X).singular_values)
    assert not singular_values[min(shape) :].any()
    assert_allclose(
        fastml.lda(padded, labels).coef, np.c_[fastml.lda(X, labels).coef, 0], rtol=1e-6
    )
    # The rounding error separates these classes exactly.
    assert not fastml.lda(padded, np.arange(len(X)) % 3 == 0).coef[:, -1].any()


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_filters_score_constant_column_as_constant(convert):
    X, y = make_regression(60, 2)
    X, labels = convert(append_constant_column(X)), np.arange(60) % 3
    assert fastml.r_regression(X, y)[-1] == 0
    assert fastml.r_regression(iter([(X, y)]))[-1] == 0
    assert np.isnan(fastml.f_classif(X, labels)[0]).tolist() == [False, False, True]
    assert np.isnan(fastml.f_classif(iter([(X, labels)]))[0]).tolist() == [False, False, True]


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_selection_ignores_constant_column(direction):
    X, y = make_regression(60, 1)
    y += 100 * (np.arange(60) % 3 == 0)  # which the rounding error would predict
    selector = fastml.SequentialFeatureSelector(
        fastml.LinearRegression(), n_features_to_select=1, direction=direction
    )
    assert selector.fit(append_constant_column(X), y + 20 * X[:, 0]).get_support()[0]


@pytest.mark.parametrize("scale", [1e-170, 1e-3, 1e160])
@pytest.mark.parametrize("column_count", [4, 50])
def test_lda_auto_shrinkage_is_scale_invariant(scale, column_count):
    labels = np.arange(30) % 3
    X = make_regression(30, column_count)[0]
    X[labels == 0, 0], X[:, 1] = 0, labels == 1  # constant in one class, and in each class
    scaled = X * np.where(np.arange(column_count) < 3, scale, 1)
    expected = fastml.lda(X, labels, shrinkage="auto").predict_proba(X)
    actual = fastml.lda(scaled, labels, shrinkage="auto").predict_proba(scaled)
    assert_allclose(actual, expected, atol=1e-9)


def test_pca_rejects_singular_values_that_overflow():
    with pytest.raises(ValueError, match="overflow float64"):
        fastml.pca(np.sign(make_regression(40, 4)[0]) * 1.7e308)


def test_iterative_sparse_fit_has_minimum_norm(monkeypatch):
    monkeypatch.setattr(selection, "_MAX_DIRECT_ORDER", 0)
    base = sparse.diags_array(np.logspace(-5, 5, 300), shape=(320, 300), format="csr")
    X = sparse.hstack([base, 10 * base[:, [0]], base[:, [7]] + base[:, [9]]], format="csr")
    y = np.random.default_rng(0).normal(size=320)
    assert_allclose(fastml.linear_fit(X, y).coef, fastml.linear_fit(X.toarray(), y).coef, rtol=1e-5)


@pytest.mark.parametrize("component_count", [None, 2, 3])
def test_singular_pca_has_density_and_precision(component_count):
    X = make_regression(50, 2)[0] @ [[1.0, 0, 1, 0], [0, 1, 1, 0]]
    model = fastml.PCA(component_count).fit(X)
    scores, centered = model.score_samples(X), X - X.mean(axis=0)
    distances = np.vecdot(centered @ np.linalg.pinv(np.cov(X.T)), centered)
    assert_allclose(scores - scores[0], (distances[0] - distances) / 2, atol=1e-9)
    assert model.score(X + np.array([0, 0, 1e-3, 0])) < scores.min() - 1e6
    assert np.isfinite(model.get_precision()).all()


@pytest.mark.parametrize("shape", [(60, 5), (20, 100)])
def test_factor_analysis_ignores_constant_column(shape):
    X = append_constant_column(make_regression(*shape)[0], 3e15)
    assert not fastml.FactorAnalysis(1).fit(X).components_[:, -1].any()
    assert not fit_batches(fastml.FactorAnalysis(1), X, X[:, 0]).components_[:, -1].any()


def test_wide_batches_keep_float32_rank_tolerance():
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(14, 5)) @ rng.normal(size=(5, 300))).astype(np.float32)
    assert np.count_nonzero(fastml.pca(iter([X[:7], X[7:]])).singular_values) == 5


@pytest.mark.parametrize("loss", ["squared_error", "huber", "epsilon_insensitive"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_descent_ignores_constant_column(loss, dtype):
    X, y = make_regression(200, 2, dtype)
    model = fastml.SGDRegressor(loss, penalty=None, epsilon=1.0, tol=1e-8)
    expected = model.fit(X, y).coef_
    assert_allclose(model.fit(append_constant_column(X), y).coef_, [*expected, 0], atol=1e-3)


@pytest.mark.parametrize("loss", ["squared_error", "huber", "epsilon_insensitive"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("row_count", [200, 4000])
def test_descent_ignores_rounding_of_dependent_column(loss, dtype, row_count):
    X, y = make_regression(row_count, 2, dtype)
    model = fastml.SGDRegressor(loss, penalty=None, epsilon=1.0, tol=1e-8)
    expected = model.fit(X, y).coef_
    coef = model.fit(np.c_[X, X[:, 0] + X[:, 1]], y).coef_
    assert_allclose(coef[:2] + coef[2], expected, atol=2e-2)
    assert np.abs(coef).max() < 3


def test_descent_on_batches_ignores_constant_column():
    X, y = make_regression(70, 2)
    model = fit_batches(fastml.SGDRegressor(penalty=None), append_constant_column(X), y)
    assert_allclose(model.coef_, [*fastml.linear_fit(X, y).coef, 0], atol=1e-3)


def test_partial_fit_after_fit_keeps_float16_rank_tolerance():
    a, b, y = np.random.default_rng(0).normal(size=(3, 200)).astype(np.float16)
    X = np.c_[a, b, a + b]
    model = fastml.LinearRegression().fit(X[:100], y[:100])
    assert model.partial_fit(X[100:].astype(np.float64), y[100:]).rank_ == 2


@pytest.mark.parametrize("fit", [fastml.PolynomialRegression.fit, fit_batches])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_polynomial_ignores_rounding_error(fit, dtype):
    X, y = make_regression(70, 2, dtype)
    expected = fastml.PolynomialRegression(2).fit(X, y).predict(X)
    for padded in append_constant_column(X), np.c_[X, X[:, 0] + X[:, 1]]:
        model = fit(fastml.PolynomialRegression(2), padded, y)
        assert_allclose(model.predict(padded), expected, atol=1e-4)
        assert np.abs(model.coef_).max() < 10


@pytest.mark.parametrize("row_count", [20, 200])
def test_device_array_keeps_float16_rank_tolerance(row_count):
    a, b = make_regression(row_count, 2, np.float16)[0].T
    digest = DeviceSource(np.c_[a, b, a + b], None, None).reduce_batches(reduce_unlabeled_batch)
    assert np.count_nonzero(fit_pca_from_statistics(digest, None).singular_values) == 2


@pytest.mark.parametrize("group_sizes", [(8, 8), (19, 32), (4, 10, 6)])
@pytest.mark.parametrize("common_mode", [30, 300])
def test_each_average_reference_removes_one_dimension(group_sizes, common_mode):
    rng = np.random.default_rng(0)
    labels = np.arange(900) % 3
    groups = [
        (rng.laplace(size=(900, size)) + rng.normal(size=(3, size))[labels] / 4 + common_mode)
        for size in group_sizes
    ]
    groups = [group.astype(np.float32) for group in groups]
    groups = [group - group.mean(axis=1, keepdims=True) for group in groups]
    X, independent = np.hstack(groups), np.hstack([group[:, 1:] for group in groups])
    rank = independent.shape[1]
    assert fastml.linear_fit(X, labels).rank == rank
    assert np.count_nonzero(fastml.PCA(whiten=True).fit_transform(X).std(axis=0)) == rank
    assert len(fastml.FastICA(random_state=0, tol=0.5).fit(X).components_) == rank
    assert np.abs(fastml.GradientDescentRegressor(loss="huber").fit(X, labels).coef_).max() < 1
    expected = fastml.lda(independent, labels).predict_proba(independent)
    assert_allclose(fastml.lda(X, labels).predict_proba(X.round(3)), expected, atol=1e-2)


@pytest.mark.parametrize("row_count", [200, 400])
def test_descent_fits_column_of_four_consecutive_floats(row_count):
    years = (2017 + np.arange(row_count) % 4).astype(np.float16)[:, None]
    model = fastml.GradientDescentRegressor().fit(years, 3.0 * (np.arange(row_count) % 4))
    assert_allclose(model.coef_, [3], rtol=1e-3)


@pytest.mark.parametrize("basis", ["fourier", "gaussian", [np.sin, np.square]])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("row_count", [200, 9000])
def test_basis_ignores_constant_column(basis, dtype, row_count):
    X, y = make_regression(row_count, 2, dtype)
    expected = fastml.BasisRegression(basis).fit(X, y).predict(X)
    model = fastml.BasisRegression(basis).fit(append_constant_column(X, 100.1), y)
    assert_allclose(model.predict(append_constant_column(X, 101)), expected, atol=1e-4)


@pytest.mark.parametrize("basis", ["fourier", [np.sin, np.square, np.log, lambda X: X]])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [0.3, 1.01, 100.1])
def test_basis_of_batches_ignores_constant_column(basis, dtype, value):
    X, y = make_regression(200, 2, dtype)
    X = append_constant_column(abs(X), value)
    expected = fastml.BasisRegression(basis).fit(X, y)
    model = fit_batches(fastml.BasisRegression(basis), X, y)
    assert model.rank_ == expected.rank_
    assert_allclose(model.coef_, expected.coef_, atol=1e-3)


@pytest.mark.parametrize("fit", [fastml.BasisRegression.fit, fit_batches])
def test_basis_keeps_rank_tolerance_of_selected_columns(fit):
    X, labels = make_average_referenced(8, 30)
    assert fit(fastml.BasisRegression([lambda X: X, np.sin]), X, labels).rank_ == 7 + 8


def test_lazy_basis_keeps_rank_tolerance_of_selected_columns():
    X, y = make_regression(50_000, 2, np.float32)
    assert fastml.BasisRegression(lambda X: X).fit(np.c_[X, X.sum(axis=1)], y).rank_ == 2


@pytest.mark.parametrize("fit", [fastml.PolynomialRegression.fit, fit_batches])
@pytest.mark.parametrize(("dtype", "offset"), [(np.float32, 20), (np.float32, 300), (float, 1e6)])
@pytest.mark.parametrize("degree", [1, 2])
def test_polynomial_ignores_rounding_of_converted_units(fit, dtype, offset, degree):
    X, y = make_regression(70, 2, dtype)
    X += offset
    expected, padded = fastml.PolynomialRegression(degree).fit(X, y), np.c_[X, 1.8 * X[:, 0] + 32]
    model = fit(fastml.PolynomialRegression(degree), padded, y)
    assert model.rank_ == expected.rank_
    assert_allclose(model.predict(padded), expected.predict(X), atol=1e-3)
