"""Factor analysis against its defining equations, scikit-learn and statsmodels."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats
from sklearn import datasets, decomposition
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import FactorAnalysis, Moments
from fastml.decomposition.factor import ROTATIONS, FactorSettings, fit_factors_from_moments

WINE = datasets.load_wine().data


def make_data(n, d, k, seed=0):
    """Each column loads mainly on one of k correlated factors."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(n, k)) + 0.5 * rng.normal(size=(n, 1))
    loadings = 2 * np.eye(k)[:, np.arange(d) % k] + 0.2 * rng.normal(size=(k, d))
    return factors @ loadings + rng.normal(size=(n, d)) * rng.uniform(0.5, 1.5, d)


def make_exact_data(loadings, noise):
    """Rows whose covariance is exactly that of the model."""
    k, d = loadings.shape
    signs = linalg.hadamard(64)[:, 1 : k + d + 1]
    return signs[:, :k] @ loadings + signs[:, k:] * np.sqrt(noise)


def match_factors(actual, expected):
    """Return the signed permutation that maps the rows of `actual` to those of `expected`."""
    return np.linalg.lstsq(actual.T, expected.T)[0].T.round()


@parametrize_with_checks([FactorAnalysis(), FactorAnalysis(2, rotation="promax")])
def test_estimator_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("n", "d", "k"), [(300, 12, 3), (400, 150, 3), (400, 140, 14), (30, 200, 2), (90, 200, 2)]
)
def test_every_solver_satisfies_the_likelihood_equations(n, d, k):
    X = make_data(n, d, k)
    model = FactorAnalysis(k, tol=1e-6).fit(X)
    S, W = np.cov(X.T, ddof=0), model.components_
    covariance = W.T @ W + np.diag(model.noise_variance_)
    assert_allclose(covariance.diagonal(), S.diagonal(), rtol=1e-5)
    assert_allclose(W @ np.linalg.solve(covariance, S), W, atol=1e-4)
    assert_allclose(model.loglike_[-1], n * model.score(X), rtol=1e-9)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("k", [1, 2, 4])
@pytest.mark.parametrize("name", ["wine", "breast_cancer", "diabetes", "digits"])
def test_likelihood_is_no_lower_than_scikit_learns(name, k):
    X = getattr(datasets, f"load_{name}")().data[:300]
    reference = decomposition.FactorAnalysis(k, svd_method="lapack", max_iter=100).fit(X)
    assert FactorAnalysis(k).fit(X).score(X) >= reference.score(X) - 1e-9


@pytest.mark.filterwarnings("ignore")
def test_matches_statsmodels():
    factor = pytest.importorskip("statsmodels.multivariate.factor")
    X = make_data(500, 9, 3)
    reference = factor.Factor(X, 3, method="ml").fit()
    model = FactorAnalysis(3).fit(X / X.std(axis=0))
    assert_allclose(model.noise_variance_, reference.uniqueness, atol=1e-4)
    assert_allclose(model.get_covariance(), reference.fitted_cov, atol=1e-4)


@pytest.mark.parametrize("rotation", ["varimax", "quartimax", "oblimin"])
def test_rotations_match_statsmodels(rotation):
    rotate = pytest.importorskip("statsmodels.multivariate.factor_rotation").rotate_factors
    X = stats.zscore(make_data(500, 9, 3))
    method = "quartimin" if rotation == "oblimin" else rotation
    loadings, rotation_matrix = rotate(FactorAnalysis(3).fit(X).components_.T, method)
    model = FactorAnalysis(3, rotation=rotation).fit(X)
    order = match_factors(model.components_, loadings.T)
    assert_allclose(order @ model.components_, loadings.T, atol=1e-3)
    assert_allclose(
        order @ model.factor_correlation_ @ order.T, rotation_matrix.T @ rotation_matrix, atol=1e-3
    )


def test_promax_follows_its_definition():
    X = stats.zscore(make_data(500, 9, 3))
    varimax = FactorAnalysis(3, rotation="varimax").fit(X).components_.T
    fitted = np.linalg.lstsq(varimax, varimax * np.abs(varimax) ** 3)[0]
    fitted *= np.sqrt(np.linalg.inv(fitted.T @ fitted).diagonal())
    model = FactorAnalysis(3, rotation="promax").fit(X)
    assert_allclose(model.components_.T, varimax @ fitted, atol=1e-9)
    assert_allclose(model.factor_correlation_, np.linalg.inv(fitted.T @ fitted), atol=1e-9)


@pytest.mark.parametrize("rotation", [None, *ROTATIONS])
def test_methods_match_definitions_after_rotation(rotation):
    X = make_data(200, 10, 3) * np.arange(1, 11) + 50
    model = pickle.loads(pickle.dumps(FactorAnalysis(3, rotation=rotation).fit(X)))
    W, correlation = model.components_, model.factor_correlation_
    covariance = W.T @ correlation @ W + np.diag(model.noise_variance_)
    assert_allclose(covariance, FactorAnalysis(3).fit(X).get_covariance())
    assert_allclose(model.get_covariance(), covariance)
    assert_allclose(model.get_precision() @ covariance, np.eye(10), atol=1e-10)
    scores = (X - X.mean(axis=0)) @ np.linalg.solve(covariance, W.T @ correlation)
    assert_allclose(model.transform(X), scores, atol=1e-10)


@pytest.mark.parametrize(("d", "k"), [(1, 0), (1, 1), (5, 0), (7, 2), (9, 5), (13, 13), (70, 3)])
def test_density_at_every_remainder(d, k):
    X = make_data(150, d, max(k, 1))
    model = FactorAnalysis(k).fit(X)
    expected = stats.multivariate_normal(X.mean(axis=0), model.get_covariance()).logpdf(X)
    for n in (*range(1, 34), 150):
        assert_allclose(model.score_samples(X[:n]), expected[:n], rtol=1e-10)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(0, 999), st.sampled_from([(100, 8), (20, 80)]))
def test_invariance_to_column_scales_and_offsets(seed, shape):
    X = make_data(*shape, 2, seed)
    scales = 10 ** np.random.default_rng(seed).uniform(-30, 30, shape[1])
    baseline = FactorAnalysis(2, rotation="oblimin").fit(X)
    scaled = FactorAnalysis(2, rotation="oblimin").fit((X + 1e6) * scales)
    assert_allclose(scaled.components_ / scales, baseline.components_, atol=1e-4)
    assert_allclose(scaled.noise_variance_ / scales**2, baseline.noise_variance_, atol=1e-4)


@pytest.mark.parametrize("noise", [[0, 1, 1, 2, 1, 1], [1e-9] * 6, [1e-7, 1, 1e-4, 1, 1, 1e-2]])
def test_reaches_the_true_likelihood_when_noise_vanishes(noise):
    loadings = np.array([[3.0, 2, 1, 0, 1, 2], [0, 1, 2, 3, -1, 1]])
    X = make_exact_data(loadings, np.array(noise))
    log_determinant = 2 * np.log(np.linalg.svd(X / 8, compute_uv=False)).sum()
    expected = -0.5 * (6 * np.log(2 * np.pi * np.e) + log_determinant)
    assert_allclose(FactorAnalysis(2).fit(X).score(X), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(200, 9), (30, 100)])
def test_constant_and_duplicate_columns(shape):
    X = make_data(*shape, 2)
    baseline = FactorAnalysis(2).fit(X)
    padded = FactorAnalysis(2).fit(np.c_[np.full(len(X), 0.1), X])
    assert_allclose(padded.components_, np.c_[[0, 0], baseline.components_], atol=1e-8)
    X_duplicated = np.c_[X, X[:, 0]]
    model = FactorAnalysis(3).fit(X_duplicated)
    assert model.score(X_duplicated) > FactorAnalysis(2).fit(X_duplicated).score(X_duplicated)
    assert_allclose(model.get_covariance().diagonal(), X_duplicated.var(axis=0), rtol=1e-2)
    assert not FactorAnalysis(2, rotation="promax").fit(np.ones(shape)).transform(X).any()


@pytest.mark.parametrize("shape", [(100, 6), (5, 9), (8, 70)])
def test_all_components_reproduce_the_covariance(shape):
    X = make_data(*shape, 2)
    model = FactorAnalysis().fit(X)
    assert model.components_.shape == (min(shape), shape[1])
    assert_allclose(model.get_covariance(), np.cov(X.T, ddof=0), atol=1e-9)


def test_merged_moments_and_weights_give_the_same_fit():
    X = make_data(200, 9, 2)
    merged = fit_factors_from_moments(Moments.of(X) + Moments.of(X[:50]), FactorSettings(2))
    weighted = FactorAnalysis(2).fit(X, sample_weight=1 + (np.arange(200) < 50))
    repeated = FactorAnalysis(2).fit(np.r_[X, X[:50]])
    assert_allclose(merged.components, repeated.components_, atol=1e-8)
    assert_allclose(weighted.components_, repeated.components_, atol=1e-8)


@pytest.mark.parametrize("form", [np.float32, np.uint8, np.asfortranarray, pd.DataFrame])
def test_input_forms(form):
    X = (8 * make_data(200, 9, 2) + 128).round()
    baseline, model = FactorAnalysis(2).fit(X), FactorAnalysis(2).fit(form(X))
    assert_allclose(model.transform(form(X)), baseline.transform(X), atol=1e-8)
    assert_allclose(model.score_samples(form(X)), baseline.score_samples(X))


def test_noise_variance_init_is_used_and_max_iter_warns():
    model = FactorAnalysis(3).fit(WINE)
    refitted = FactorAnalysis(3, noise_variance_init=model.noise_variance_).fit(WINE)
    assert_allclose(refitted.loglike_[0], model.loglike_[-1])
    with pytest.warns(ConvergenceWarning, match="gradient norm"):
        FactorAnalysis(3, max_iter=2).fit(WINE)


def test_edited_attributes_are_used():
    model = FactorAnalysis(2).fit(WINE)
    scores = model.transform(WINE)
    model.components_[0] *= -1
    assert_allclose(model.transform(WINE), scores * [-1, 1], atol=1e-12)


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({"noise_variance_init": [1, 2]}, WINE, "shape"),
        ({"noise_variance_init": [-1] * 13}, WINE, "negative"),
        ({"rotation": "spin"}, WINE, "rotation"),
        ({"n_components": 1.5}, WINE, "n_components"),
        ({}, WINE[:1], "1 sample"),
        ({}, WINE.T * 1e200, "rescale"),
        ({}, np.where(WINE > 1500, np.nan, WINE), "NaN"),
    ],
)
def test_invalid_input_raises_and_preserves_fit(options, X, message):
    model = FactorAnalysis(2).fit(WINE)
    scores = model.transform(WINE)
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(X)
    assert_array_equal(model.transform(WINE), scores)


@pytest.mark.parametrize("seed", range(4))
def test_local_maximum_is_invariant_to_column_scales(seed):
    rng = np.random.default_rng(seed)
    X, scales = rng.normal(size=(30, 100)), 10 ** rng.uniform(-1, 1, 100)
    baseline, scaled = FactorAnalysis(5).fit(X), FactorAnalysis(5).fit(X * scales)
    assert_allclose(scaled.noise_variance_ / scales**2, baseline.noise_variance_, atol=1e-3)
