"""TruncatedSVD against LAPACK's SVD and scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import decomposition
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import PCA, TruncatedSVD
from fastml._threading import limit_to_one_thread


@parametrize_with_checks([TruncatedSVD(1)])
def test_estimator_checks(estimator, check):
    check(estimator)


def make_counts(n, d):
    rng = np.random.default_rng(0)
    rows, columns = np.arange(n).repeat(20), (d ** rng.random(20 * n) - 1).astype(int)
    return sparse.csr_array((np.ones(20 * n), (rows, (columns + rows % 7 * 31) % d)), (n, d))


def assert_matches_svd(model, X):
    k, components = model.n_components, model.components_
    expected = np.append(np.linalg.svd(X, compute_uv=False), np.zeros(k))[:k]
    rounding = 1e-13 * expected[0]
    assert_allclose(model.singular_values_, expected, rtol=1e-9, atol=rounding)
    assert_allclose(components @ components.T, np.eye(k), atol=1e-11)
    scores = model.transform(X)
    assert_allclose(np.linalg.norm(scores, axis=0), expected, rtol=1e-9, atol=rounding)
    variances = ((X - X[0]) @ components.T).var(axis=0)
    assert_allclose(model.explained_variance_**0.5, variances**0.5, rtol=1e-8, atol=rounding)
    total = (X - X[0]).var(axis=0).sum()
    assert_allclose(model.explained_variance_ratio_, model.explained_variance_ / total, rtol=1e-9)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("shape", [(60, 7), (7, 7), (5, 40), (640, 520)])
@pytest.mark.parametrize("kind", ["plain", "offset", "units", "constant", "duplicate"])
def test_matches_lapack(kind, shape, convert):
    X = np.random.default_rng(0).normal(size=shape)
    if kind == "offset":
        X += 1e7
    elif kind == "units":
        X[:, :2] *= [1e6, 1e-6]
    elif kind == "constant":
        X[:, 1] = 3
    elif kind == "duplicate":
        X[:, 1] = X[:, 0]
    assert_matches_svd(TruncatedSVD(7).fit(convert(X)), X)


@pytest.mark.parametrize("shape", [(3000, 1500), (1500, 6000)])
@pytest.mark.parametrize("component_count", [2, 40])
def test_iteration_matches_arpack(shape, component_count):
    X = make_counts(*shape)
    model = TruncatedSVD(component_count).fit(X)
    peer = decomposition.TruncatedSVD(component_count, algorithm="arpack", random_state=0).fit(X)
    for name in ("singular_values_", "explained_variance_", "explained_variance_ratio_"):
        assert_allclose(getattr(model, name), getattr(peer, name), rtol=1e-9)
    assert_allclose(model.components_, peer.components_, atol=1e-7)
    scores = model.transform(X[:9])
    assert_allclose(model.inverse_transform(scores), peer.inverse_transform(scores), atol=1e-6)
    with limit_to_one_thread():
        assert_array_equal(TruncatedSVD(component_count).fit(X).components_, model.components_)


@pytest.mark.parametrize("component_count", [3, 40])
@pytest.mark.parametrize("n_iter", [2, 5, 10])
def test_randomized_is_as_accurate_as_scikit_learn(component_count, n_iter):
    X, options = make_counts(3000, 1500), {"algorithm": "randomized", "n_iter": n_iter}
    expected = TruncatedSVD(component_count).fit(X).singular_values_
    error, peer_error = (
        abs(cls(component_count, random_state=0, **options).fit(X).singular_values_ / expected - 1)
        for cls in (TruncatedSVD, decomposition.TruncatedSVD)
    )
    assert error.max() <= max(peer_error.max(), 1e-13)


def test_tol_bounds_the_error():
    X = make_counts(3000, 1500)
    expected = TruncatedSVD(40).fit(X).singular_values_
    actual = TruncatedSVD(40, algorithm="arpack", tol=0.1).fit(X).singular_values_
    assert 1e-13 < abs(actual / expected - 1).max() < 0.1


def test_pca_approximates_only_on_request():
    X = make_counts(3000, 1500)
    expected = decomposition.PCA(40, svd_solver="arpack", random_state=0).fit(X).singular_values_
    assert_allclose(PCA(40, tol=0.1).fit(X).singular_values_, expected, rtol=1e-12)
    actual = PCA(40, svd_solver="randomized", iterated_power=2).fit(X).singular_values_
    assert 1e-12 < abs(actual / expected - 1).max() < 0.05


@pytest.mark.parametrize("shape", [(90, 6), (6, 6), (6, 40)])
def test_batches_match_lapack(shape):
    X = np.random.default_rng(0).normal(size=shape) + 100
    assert_matches_svd(TruncatedSVD(6).fit(iter(np.split(X, 3))), X)
    assert_matches_svd(TruncatedSVD(6).partial_fit(X[:2]).partial_fit(X[2:]), X)


def test_too_many_components_raise():
    with pytest.raises(ValueError, match=r"n_components\(4\) must be <= n_features\(3\)"):
        TruncatedSVD(4).fit(np.eye(3))


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("shape", [(60, 30), (20, 90), (900, 700), (500, 1500)])
@pytest.mark.parametrize("offset", [0, 1e4])
def test_weights_count_as_copies_of_rows(offset, shape, convert):
    X, weights = make_counts(*shape).toarray(), np.arange(shape[0]) % 4
    X[:, 0] += offset
    model = TruncatedSVD(3).fit(convert(X), sample_weight=weights)
    assert_matches_svd(model, X.repeat(weights, axis=0))
