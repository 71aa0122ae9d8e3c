"""Weights are frequencies or reliabilities in variances, and precisions in regression inference."""

import pickle

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse
from statsmodels.regression.linear_model import WLS

import fastml
from fastml._matrix.weight_statistics import compute_weight_statistics


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(2, 300), st.sampled_from([1e-300, 1e-9, 1.0, 1e12, 1e300]))
def test_weight_statistics_match_their_definitions(row_count, scale):
    weights = np.random.default_rng(row_count).uniform(0.5, 2, row_count)
    weights[2::7] = 0
    statistics = compute_weight_statistics(weights * scale)
    assert statistics.pop("kind") == "real"
    assert statistics == pytest.approx(
        {
            "total": weights.sum() * scale,
            "count": np.count_nonzero(weights),
            "log_sum": np.log(weights[weights > 0] * scale).sum(),
            "pair_fraction": 1 - weights @ weights / weights.sum() ** 2,
        },
        rel=1e-11,
        abs=0,
    )


SCALES = [1e-250, 1e-3, 1.0, 1e20, 1e250]


def make_data(row_count=90, column_count=6):
    """Return X, y and weights that sum to 1."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 2)) @ rng.normal(size=(2, column_count))
    X += 0.3 * rng.normal(size=X.shape)
    weights = rng.uniform(0.2, 3, row_count)
    return X, X[:, 0] + rng.normal(size=row_count), weights / weights.sum()


def fit_batches(model, X, y, weights):
    for rows in np.split(np.arange(len(X)), [1, 8, 50]):
        if len(rows):
            model.partial_fit(X[rows], y[rows], weights[rows])
    return model


def fit_merged(model, X, y, weights):
    other = pickle.loads(pickle.dumps(model)).fit(X[25:], y[25:], weights[25:])
    return model.fit(X[:25], y[:25], weights[:25]).merge(pickle.loads(pickle.dumps(other)))


def fit_on_device(model, X, y, weights):
    xp = pytest.importorskip("array_api_strict")
    return model.fit(*(xp.asarray(array, device=xp.Device("device1")) for array in (X, y, weights)))


FIT_FUNCTIONS = {
    "array": lambda model, X, y, w: model.fit(X, y, w),
    "sparse": lambda model, X, y, w: model.fit(sparse.csr_array(X), y, w),
    "stream": lambda model, X, y, w: model.fit((X[k::3], y[k::3], w[k::3]) for k in range(3)),
    "dask": lambda model, X, y, w: model.fit(da.from_array(X, (40, -1)), y, w),
    "partial_fit": fit_batches,
    "merge": fit_merged,
    "device": fit_on_device,
}


@pytest.mark.parametrize("ddof", [0, 1, 2])
@pytest.mark.parametrize("scale", [1e-300, *SCALES, 1e300])
def test_covariance_matches_numpy_at_any_weight_scale(scale, ddof):
    X, _, weights = make_data()
    actual = fastml.covariance(X, sample_weight=scale * weights, ddof=ddof)
    assert_allclose(actual, np.cov(X.T, aweights=weights, ddof=ddof), 1e-11)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 89), st.booleans())
def test_one_fractional_weight_in_any_batch_changes_the_divisor(split, is_fractional):
    X, weights = make_data()[0], np.arange(90.0) % 4
    weights[:split], weights[-1] = 1, 2 + 0.5 * is_fractional
    first = fastml.Moments.of(X[:split])
    second = fastml.Moments.of(X[split:], sample_weight=weights[split:])
    expected = np.cov(X.T, **{"aweights" if is_fractional else "fweights": weights})
    assert_allclose((first + second).covariance(), expected, 1e-11)
    assert_allclose((second + first).covariance(), expected, 1e-11)


def test_a_dominant_weight_does_not_cancel_the_divisor():
    """The covariance of two rows is the same under any reliability weights."""
    assert_allclose(fastml.covariance([[0.0], [2.0]], sample_weight=[0.5, 1e-30]), 2)


@pytest.mark.parametrize("function", [fastml.covariance, fastml.pca])
@pytest.mark.parametrize("weight", [0.3, 1, 2.5])
def test_one_row_of_positive_weight_has_no_variance(weight, function):
    with pytest.raises(ValueError, match="sample_weight"):
        function(np.eye(3), sample_weight=[0, weight, 0])


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("input_format", FIT_FUNCTIONS)
def test_pca_matches_numpy_in_every_input_format(input_format, scale):
    X, y, weights = make_data()
    model = FIT_FUNCTIONS[input_format](fastml.PCA("mle", whiten=True), X, y, scale * weights)
    eigenvalues = np.linalg.eigvalsh(np.cov(X.T, aweights=weights))[::-1]
    assert_allclose(model.explained_variance_, eigenvalues[:2])
    assert_allclose(model.noise_variance_, eigenvalues[2:].mean())
    assert_allclose(np.cov(model.transform(X).T, aweights=weights), np.eye(2), atol=1e-9)


def test_weights_whose_products_underflow_are_named():
    X, _, weights = make_data()
    with pytest.raises(ValueError, match=r"too small.*sample_weight"):
        fastml.pca(X, sample_weight=1e-300 * weights)


@pytest.mark.parametrize("scale", SCALES)
def test_wide_pca_matches_numpy(scale):
    X, _, weights = make_data(20, 150)
    expected = np.linalg.eigvalsh(np.cov(X.T, aweights=weights))[:-4:-1]
    assert_allclose(fastml.pca(X, 3, sample_weight=scale * weights).explained_variance, expected)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("column_count", [6, 120])
def test_factor_analysis_ignores_the_weight_scale(column_count, scale):
    X, _, weights = make_data(60, column_count)
    expected = fastml.FactorAnalysis(2).fit(X, sample_weight=weights)
    actual = fastml.FactorAnalysis(2).fit(X, sample_weight=scale * weights)
    assert_allclose(actual.noise_variance_, expected.noise_variance_, 1e-6)
    assert_allclose(actual.loglike_[-1], expected.score_samples(X) @ weights / (weights @ weights))


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("shrinkage", [None, 0.3, "auto"])
def test_lda_ignores_the_weight_scale(shrinkage, scale):
    X, y, weights = make_data()
    expected = fastml.lda(X, y > 0, shrinkage=shrinkage, sample_weight=weights * 77.7)
    actual = fastml.lda(X, y > 0, shrinkage=shrinkage, sample_weight=weights * scale)
    assert_allclose(actual.coef, expected.coef)


@pytest.mark.parametrize("scale", [1e-200, 1.0, 1e200])
@pytest.mark.parametrize("input_format", FIT_FUNCTIONS)
def test_summary_matches_wls_in_every_input_format(input_format, scale):
    X, y, weights = make_data()
    weights[:2] = 0
    expected = WLS(y[2:], np.c_[np.ones(88), X[2:]], weights[2:]).fit()
    model = FIT_FUNCTIONS[input_format](fastml.LinearRegression(), X, y, scale * weights)
    assert_allclose(model.summary().std_errors, expected.bse)
    assert_allclose(model.summary().bic, expected.bic)


@pytest.mark.parametrize("input_format", ["array", "stream", "partial_fit", "merge"])
@pytest.mark.parametrize("name", ["polynomial", "degrees", "basis"])
def test_expansion_summary_matches_wls(name, input_format):
    X, y, weights = make_data(column_count=1)
    y += 5 * X[:, 0] ** 2
    model = {
        "polynomial": fastml.PolynomialRegression(2),
        "degrees": fastml.PolynomialRegression([1, 2], cv=3),
        "basis": fastml.BasisRegression([np.positive, np.square]),
    }[name]
    summary = FIT_FUNCTIONS[input_format](model, X, y, weights).summary()
    expected = WLS(y, X ** np.arange(3), weights).fit()
    assert_allclose(summary.std_errors, expected.bse)
    assert_allclose(summary.aic, expected.aic)


@pytest.mark.parametrize("criterion", ["aic", "bic"])
def test_selection_criteria_match_wls(criterion):
    X, y, weights = make_data()
    selector = fastml.SequentialFeatureSelector(
        fastml.LinearRegression(), n_features_to_select=criterion
    ).fit(X, y, sample_weight=weights)
    expected = WLS(y, np.c_[np.ones(90), selector.transform(X)], weights).fit()
    assert_allclose(selector.scores_[-1], getattr(expected, criterion))


def test_release_model_counts_rows_until_it_is_refitted():
    X, y, weights = make_data()
    weights *= 500
    current = fastml.LinearRegression().fit(X[:50], y[:50], weights[:50])
    state = current.__getstate__() | {"_format_version": 0, "_unsolved": False}
    state["_seen"] = state.pop("_streaming_state")["statistics"]
    state["_evidence"] = state.pop("_inference_statistics")
    stored = fastml.LinearRegression()
    stored.__setstate__(state)
    assert_allclose(stored.summary().df_resid, weights[:50].sum() - 7)
    assert stored.summary(weight_type="precision").df_resid == 43
    stored.partial_fit(X[50:], y[50:], weights[50:])
    assert_allclose(stored.summary().df_resid, 493)
    assert stored.fit(X, y, weights).summary().df_resid == 83
