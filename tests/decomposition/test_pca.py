"""PCA against its defining equations, exact constructions and mpmath, with every solver."""

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import hadamard
from scipy.sparse import csr_array
from scipy.stats import multivariate_normal

from fastml import pca
from fastml._matrix import centered as centered_matrix
from fastml.decomposition.pca import axes as solvers

SHAPES = pytest.mark.parametrize("shape", [(60, 7), (9, 40)], ids=["tall", "wide"])


def make_data(shape, seed=0, decay=0.8):
    rng = np.random.default_rng(seed)
    return rng.normal(size=shape) * decay ** np.arange(shape[1]) + rng.normal(size=shape[1])


def compute_exact_singular_values(X):
    with mpmath.workdps(80):
        A = mpmath.matrix(X.tolist())
        centered = A - mpmath.ones(len(X)) * A / len(X)
        return np.array([float(s) for s in mpmath.svd_r(centered, compute_uv=False)])


def assert_is_pca(X, result):
    centered = X - X.mean(axis=0)
    singular_values = np.linalg.svd(centered, compute_uv=False)
    V, k = result.components, len(result.components)
    scale = singular_values[0] or 1.0
    assert_allclose(result.singular_values, singular_values[:k], atol=1e-10 * scale)
    assert_allclose(V @ V.T, np.eye(k), atol=1e-9)
    assert_allclose(
        V @ centered.T @ centered, V * singular_values[:k, None] ** 2, atol=1e-9 * scale**2
    )
    noise = np.sum(singular_values[k:] ** 2) / max(1, len(singular_values) - k) / (len(X) - 1)
    assert_allclose(result.noise_variance, noise, rtol=1e-8, atol=1e-24 * scale**2)
    assert_allclose(result.transform(X), centered @ V.T, atol=1e-10 * scale)


@given(st.integers(2, 14), st.integers(1, 14), st.integers(0, 14), st.integers(0, 14))
def test_defining_equations_at_any_shape_and_rank(n, d, rank, component_count):
    rng = np.random.default_rng([n, d, rank])
    X = rng.integers(-3, 4, (n, rank)) @ rng.integers(-2, 3, (rank, d)) + 5.0
    assert_is_pca(X, pca(X, min(component_count, n, d)))


@pytest.mark.parametrize("passes", [0, 8, 200], ids=["product", "fallback", "krylov"])
@pytest.mark.parametrize("decay", [1.0, 0.8], ids=["flat", "steep"])
@pytest.mark.parametrize("shape", [(500, 350), (350, 600)])
def test_few_components_with_every_solver(shape, decay, passes, monkeypatch):
    monkeypatch.setattr(solvers, "_estimate_krylov_passes", lambda *_: passes)
    monkeypatch.setattr(centered_matrix, "_MAX_CACHED_VALUES", 0)
    monkeypatch.setattr(centered_matrix, "_WIDE_BLOCK_VALUES", 20_000)
    monkeypatch.setattr(centered_matrix, "_TALL_BLOCK_VALUES", 20_000)
    X = make_data(shape, decay=decay)
    assert_is_pca(X, pca(X, 3))


@pytest.mark.parametrize("shape", [(24, 6), (7, 16)])
def test_small_components_match_mpmath(shape):
    rng = np.random.default_rng(1)
    X = (rng.normal(size=(shape[0], 6)) * np.logspace(0, -9, 6)) @ rng.normal(size=(6, shape[1]))
    exact = compute_exact_singular_values(X)
    result = pca(X, 6)
    assert_allclose(result.singular_values, exact[:6], rtol=1e-4)
    assert_allclose(result.components @ result.components.T, np.eye(6), atol=1e-10)
    assert_allclose(result.transform(X, whiten=True).std(axis=0, ddof=1), 1, rtol=1e-4)
    noise = np.sum(exact[4:] ** 2) / (min(shape) - 4) / (len(X) - 1)
    assert_allclose(pca(X, 4).noise_variance, noise, rtol=1e-5)


@pytest.mark.parametrize("max_exponent", [2.5, 15])
def test_mixed_column_scales_match_mpmath(max_exponent):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(30, 6)) @ rng.normal(size=(6, 6))
    X *= rng.permutation(np.logspace(-max_exponent, max_exponent, 6))
    result = pca(X)
    assert_allclose(result.singular_values, compute_exact_singular_values(X), rtol=1e-9)
    assert_allclose(np.cov(result.transform(X, whiten=True).T), np.eye(6), atol=1e-8)


@SHAPES
def test_invariance_to_offsets(shape):
    X = np.round(make_data(shape) * 64)
    unshifted, shifted = pca(X, 5), pca(X + 2.0**50, 5)
    assert_allclose(shifted.singular_values, unshifted.singular_values, rtol=1e-11)
    assert_allclose(shifted.transform(X + 2.0**50), unshifted.transform(X), atol=1e-8)


@SHAPES
@pytest.mark.parametrize("scale_factor", [1e-200, 1e200])
def test_squares_outside_float64_range(shape, scale_factor):
    X = make_data(shape)
    baseline, scaled = pca(X, 4), pca(X * scale_factor, 4)
    assert_allclose(scaled.singular_values / scale_factor, baseline.singular_values)
    assert_allclose(scaled.explained_variance_ratio, baseline.explained_variance_ratio)
    assert_allclose(
        scaled.transform(X * scale_factor, whiten=True), baseline.transform(X, whiten=True)
    )


@SHAPES
@pytest.mark.parametrize("n_components", [3, 0.9])
def test_weights_are_repeated_rows(shape, n_components):
    X, weights = make_data(shape), np.arange(shape[0]) % 4
    X[0] = 1e12  # of weight zero
    weighted, repeated = (
        pca(X, n_components, sample_weight=weights),
        pca(X.repeat(weights, 0), n_components),
    )
    for name in ("components", "explained_variance", "explained_variance_ratio", "noise_variance"):
        assert_allclose(getattr(weighted, name), getattr(repeated, name), atol=1e-11)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_null_components_whiten_to_zero(dtype):
    X = make_data((50, 2))
    X = np.c_[X, X[:, 0] + 273.15, np.full(50, 0.1)].astype(dtype)
    result = pca(X)
    assert_array_equal(result.singular_values[2:], 0)
    assert_array_equal(result.components[:2, 3], 0)
    white = result.transform(X, whiten=True)
    assert_array_equal(white[:, 2:], 0)
    assert_allclose(result.inverse_transform(white, whiten=True), X, atol=1e-4)
    assert np.isfinite(result.log_likelihood(X)).all()


@pytest.mark.parametrize("min_std", [0.5, 1e-3])
def test_float32_accuracy(min_std):
    rng = np.random.default_rng(3)
    X = (rng.normal(size=(100_000, 16)) * np.geomspace(1, min_std, 16)) @ hadamard(16)
    X = X.astype(np.float32)
    exact = np.linalg.eigvalsh(np.cov(X.astype(float).T))[::-1]
    assert_allclose(pca(X).explained_variance, exact, rtol=1e-5)


@pytest.mark.parametrize("component_count", [0, 3, 7])
def test_likelihood_is_that_of_the_model_gaussian(component_count):
    X = make_data((60, 7))
    result = pca(X, component_count)
    expected = multivariate_normal(X.mean(axis=0), result.covariance())
    assert_allclose(result.log_likelihood(X), expected.logpdf(X))
    assert_allclose(result.precision() @ result.covariance(), np.eye(7), atol=1e-12)


@pytest.mark.parametrize("scale_factor", [1e-12, 1.0])
def test_mle_with_exactly_equal_noise_at_any_scale(scale_factor):
    X = hadamard(64)[:, 1:9] * [9.0, 7, 5, 1, 1, 1, 1, 1] * scale_factor
    assert len(pca(X, "mle").components) == 3


@SHAPES
def test_nan_raises(shape):
    X = make_data(shape)
    X[5, 3] = np.nan
    with pytest.raises(ValueError, match=r"NaN"):
        pca(X)


@pytest.mark.parametrize("n_components", [-1, 10, 1.0, 2.5, "all", "mle"])
def test_invalid_n_components_raises(n_components):
    with pytest.raises(ValueError, match="n_components"):
        pca(make_data((9, 40)), n_components)


def test_very_wide_data_needs_no_square_matrix():
    X = make_data((5, 300_000), decay=1.0)
    assert_allclose(pca(X).explained_variance.sum(), X.var(axis=0, ddof=1).sum())


@pytest.mark.parametrize("exponents", [(1, 0, -12), (0, 0, 15), (-40, 30, 0, 8, -8)])
def test_whitening_with_extreme_column_scales(exponents):
    rng, d = np.random.default_rng(0), len(exponents)
    for _ in range(10):
        X = rng.normal(size=(200, d)) @ rng.normal(size=(d, d)) * 10.0 ** np.array(exponents)
        white = pca(X).transform(X, whiten=True)
        assert abs(np.cov(white.T) - np.eye(d)).max() < 1e-9


@pytest.mark.parametrize(
    ("dtype", "max_exponent"), [("f8", 4), ("f8", 12), ("f8", 60), ("f4", 3), ("f4", 9)]
)
@pytest.mark.parametrize(("n", "d", "rank"), [(200, 9, 5), (10, 40, 9), (12, 30, 5)])
def test_rank_and_whitening_of_dependent_columns_at_any_scale(n, d, rank, dtype, max_exponent):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(n, rank)) @ rng.normal(size=(rank, d))
        X[:, 1], X[:, 4] = X[:, 0], X[:, 2] + X[:, 3]
        scales = 10 ** rng.uniform(-max_exponent, max_exponent, d)
        scales[:2] = 10.0**max_exponent, 3 * 10.0**max_exponent
        X = (X * scales).astype(dtype)
        result, atol = pca(X), 1e-7 if dtype == "f8" else 1e-3
        assert np.count_nonzero(result.singular_values) == rank
        white = result.transform(X, whiten=True)
        assert_allclose(np.cov(white[:, :rank].T), np.eye(rank), atol=atol)
        assert_allclose(
            result.inverse_transform(white, whiten=True) / scales, X / scales, atol=atol
        )
        assert_allclose(result.components @ result.components.T, np.eye(min(n, d)), atol=1e-10)


@pytest.mark.parametrize("min_std", [0.1, 1e-4])
def test_float32_scores_keep_five_digits_of_each_axis(min_std):
    rng = np.random.default_rng(0)
    rotation = np.linalg.qr(rng.normal(size=(40, 40))).Q
    X = (rng.normal(size=(300, 40)) * np.geomspace(1, min_std, 40) @ rotation + 3).astype("f")
    result = pca(X)
    scores = result.transform(X, whiten=True)
    assert scores.dtype == np.float32
    assert abs(scores - result.transform(X.astype(float), whiten=True)).max() < 1e-5
    assert abs(result.inverse_transform(scores, whiten=True) - X).max() < 2e-6


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
@pytest.mark.parametrize("offset", [0.0, 1e9])
@pytest.mark.parametrize("n_components", [3, None])
def test_wide_sparse_input_matches_dense_input(scale, offset, n_components):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40, 300)) * (rng.random((40, 300)) < 0.3)
    X[30:] = X[:10]
    X[:, :3] += offset
    X *= scale
    weights = rng.random(40) * (np.arange(40) % 7 > 0)
    actual, expected = (
        pca(matrix, n_components, sample_weight=weights).singular_values
        for matrix in (csr_array(X), X)
    )
    assert_allclose(actual, expected, rtol=1e-9)
