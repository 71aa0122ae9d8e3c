"""LDA against its defining equations, mpmath and its invariances, on tall and wide data."""

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis as Reference

from fastml import lda
from fastml._matrix import centered as centered_matrix

SHAPES = pytest.mark.parametrize("shape", [(90, 6), (24, 50)], ids=["tall", "wide"])


def make_classes(shape, n_classes=3, seed=0):
    rng = np.random.default_rng(seed)
    y = np.arange(shape[0]) % n_classes
    X = rng.normal(size=shape) + rng.normal(size=(shape[0], 1))
    return X + 0.4 * rng.normal(size=(n_classes, shape[1]))[y], y


def compute_covariances(X, y):
    means = np.array([X[y == k].mean(axis=0) for k in np.unique(y)])
    within, between = X - means[y], means[y] - X.mean(axis=0)
    return within.T @ within / len(X), between.T @ between / len(X), means


def assert_close(actual, expected, tol=1e-9):
    assert_allclose(actual, expected, rtol=0, atol=tol * np.abs(expected).max())


@given(st.integers(25, 60), st.integers(1, 8), st.integers(2, 6))
def test_defining_equations(n, d, n_classes):
    X, y = make_classes((n, d), n_classes, seed=n)
    within, between, means = compute_covariances(X, y)
    result = lda(X, y)
    W = result.scalings
    assert_close(between @ W, within @ W * result.eigenvalues)
    assert_close(W.T @ within @ W, np.eye(min(d, n_classes - 1)))
    assert_close(result.transform(X), (X - X.mean(axis=0)) @ W)
    deviations = X[:, None] - means
    distances = np.einsum("nki,ij,nkj->nk", deviations, np.linalg.inv(within), deviations)
    posterior = log_softmax(np.log(np.bincount(y)) - distances / 2, axis=1)
    assert_close(result.predict_proba(X, log=True), posterior)
    assert_close(result.predict_proba(X), np.exp(posterior))
    assert_array_equal(result.predict(X), posterior.argmax(axis=1))


def test_signal_along_small_eigenvalue_matches_mpmath():
    X, y = make_classes((40, 3), 2)
    X[:, 2] = X[:, 0] + 1e-8 * (X[:, 2] + 2 * y)
    with mpmath.workdps(60):
        groups = [mpmath.matrix(X[y == k].tolist()) for k in (0, 1)]
        means = [mpmath.ones(1, 20) * A / 20 for A in groups]
        R0, R1 = (A - mpmath.ones(20, 1) * m for A, m in zip(groups, means, strict=True))
        exact = mpmath.lu_solve((R0.T * R0 + R1.T * R1) / 40, (means[1] - means[0]).T)
    assert_close(lda(X, y).coef[0], [float(c) for c in exact], 1e-5)


@SHAPES
@pytest.mark.parametrize("max_exponent", [9, 200])
def test_invariance_to_column_scales(shape, max_exponent):
    X, y = make_classes(shape)
    scales = np.logspace(-max_exponent, max_exponent, shape[1])
    assert_close(lda(X * scales, y).transform(X * scales), lda(X, y).transform(X))


@SHAPES
@pytest.mark.parametrize("shrinkage", [None, 0.3, "auto"])
def test_invariance_to_offsets(shape, shrinkage):
    X, y = make_classes(shape)
    X = np.round(64 * X)
    unshifted, shifted = (lda(X + offset, y, shrinkage=shrinkage) for offset in (0, 2.0**45))
    assert_close(shifted.decision_function(X + 2.0**45), unshifted.decision_function(X))


@SHAPES
@pytest.mark.parametrize("shrinkage", [None, 0.3, "auto"])
def test_weights_are_repeated_rows(shape, shrinkage):
    X, y = make_classes(shape, 4)
    weights = np.where(y == 1, 0, np.arange(len(y)) % 3 + 1)
    X[1] = 1e12
    weighted = lda(X, y, sample_weight=weights, shrinkage=shrinkage)
    repeated = lda(X.repeat(weights, 0), y.repeat(weights), shrinkage=shrinkage)
    assert_array_equal(weighted.classes, [0, 2, 3])
    assert_close(weighted.coef, repeated.coef)
    assert_close(weighted.intercept, repeated.intercept)


@pytest.mark.parametrize(("dtype", "tol"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_invariance_to_dependent_columns(dtype, tol):
    X, y = make_classes((90, 4))
    padded = np.c_[X, np.full(90, 0.1), X[:, 0] + 273.15, X[:, 1] - X[:, 2]].astype(dtype)
    result = lda(padded, y)
    assert_close(result.decision_function(padded), lda(X, y).decision_function(X), tol)
    assert_array_equal(result.coef[:, 4], 0)
    assert np.abs(result.coef).max() < 10


@pytest.mark.parametrize("separation", [1e-7, 1.0])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_direction_without_within_variance_separates(separation, is_mixed):
    X, y = make_classes((300, 4))
    X_extended = np.c_[X, separation * (y == 0) + is_mixed * X[:, 0]]
    predicted = lda(X_extended, y).predict(X_extended)
    assert_array_equal(predicted == 0, y == 0)
    # The other two classes are still separated by the ordinary columns.
    scores = lda(X, y).decision_function(X)[y > 0, 1:]
    assert_array_equal(predicted[y > 0], 1 + scores.argmax(axis=1))


def test_identical_rows_predict_the_priors():
    result = lda(np.ones((4, 2)), [0, 1, 1, 1])
    assert_allclose(result.predict_proba([[5.0, 1.0]]), [[0.25, 0.75]])
    assert_array_equal(result.transform([[5.0, 1.0]]), [[0.0]])


@pytest.mark.parametrize("max_cached_values", [0, 10**6], ids=["blocks", "stored"])
def test_wide_data_is_the_limit_of_regularized_lda(max_cached_values, monkeypatch):
    monkeypatch.setattr(centered_matrix, "_MAX_CACHED_VALUES", max_cached_values)
    monkeypatch.setattr(centered_matrix, "_WIDE_BLOCK_VALUES", 100)
    X, y = make_classes((20, 600), 2)
    within, _, means = compute_covariances(X, y)
    limit = np.linalg.solve(within + 1e-8 * np.diag(within.diagonal()), means[1] - means[0])
    coef = lda(X, y).coef[0]
    assert_close(coef / np.linalg.norm(coef), limit / np.linalg.norm(limit), 1e-5)


def test_wide_data_classifies_new_rows_better_than_dropping_the_null_space():
    X, y = make_classes((1060, 300))
    accuracy = np.mean(lda(X[:60], y[:60]).predict(X[60:]) == y[60:])
    assert accuracy > Reference().fit(X[:60], y[:60]).score(X[60:], y[60:])


def test_very_wide_data_needs_no_square_matrix():
    X, y = make_classes((12, 200_000))
    assert_array_equal(lda(X, y, shrinkage="auto").predict(X), y)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_class_of_prior_zero_is_never_predicted(n_classes):
    X, y = make_classes((60, 3), n_classes)
    result = lda(X, y, priors=np.r_[0, np.full(n_classes - 1, 1 / (n_classes - 1))])
    assert_array_equal(result.predict_proba(X)[:, 0], 0)
    assert result.predict(X).all()


@pytest.mark.parametrize("noise", [1.0, 1e-3])
def test_float32_accuracy(noise):
    X, y = make_classes((100_000, 16))
    X[:, 1] = X[:, 0] + noise * X[:, 1]
    X = X.astype(np.float32)
    assert_close(lda(X, y).coef, lda(X.astype(float), y).coef, 1e-5)


@SHAPES
@pytest.mark.parametrize("shrinkage", [None, "auto"])
def test_nan_raises(shape, shrinkage):
    X, y = make_classes(shape)
    X[5, 3] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        lda(X, y, shrinkage=shrinkage)


@pytest.mark.parametrize(
    "option",
    [
        {"n_components": 3},
        {"priors": [0.5, 0.5]},
        {"priors": [-1, 1, 1]},
        {"shrinkage": 1.5},
        {"shrinkage": "best"},
        {"tol": -1},
    ],
    ids=str,
)
def test_invalid_parameter_is_named_in_error(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        lda(*make_classes((30, 4)), **option)


def test_predictions_in_blocks(monkeypatch):
    X, labels = np.random.default_rng(0).normal(size=(101, 3)), np.array([*"abcd"] * 26)[:101]
    result = lda(X, labels)
    monkeypatch.setattr("fastml.decomposition.lda.result._MAX_BLOCK_SCORES", 40)
    assert (result.predict(X) == result.classes[result.decision_function(X).argmax(axis=1)]).all()
    X[57, 1] = np.nan
    with pytest.raises(ValueError, match="column 1, row 57"):
        result.predict(X)
