"""summary and predict_interval against statsmodels, NIST and exact arithmetic."""

import pickle
from dataclasses import replace

import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.utils import estimator_html_repr
from statsmodels.regression.linear_model import OLS, WLS

from fastml import LinearRegression, Ridge
from fastml._matrix import DesignMatrix

NIST = ["Filip", "Longley", "NoInt1", "NoInt2", "Norris", "Pontius"]
NIST += [f"Wampler{k}" for k in range(1, 6)]
COV_TYPES = ["nonrobust", "HC1", "HC3"]
STATSMODELS_NAMES = {
    "coef": "params",
    "std_errors": "bse",
    "t_values": "tvalues",
    "p_values": "pvalues",
    "r_squared": "rsquared",
    "adjusted_r_squared": "rsquared_adj",
    "f_statistic": "fvalue",
    "f_p_value": "f_pvalue",
    "log_likelihood": "llf",
    "aic": "aic",
    "bic": "bic",
    "df_model": "df_model",
    "df_resid": "df_resid",
    "n_observations": "nobs",
}


def make_data(n=60, d=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) + 2
    return X, X @ rng.normal(size=d) / d + 1 + X[:, 0] * rng.normal(size=n)


def add_constant(X):
    return np.c_[np.ones(len(X)), X]


def compute_summary(X, y, w=None, cov_type="nonrobust", weight_type=None, **options):
    model = LinearRegression(**options).fit(X, y, w)
    data = () if cov_type == "nonrobust" else (X, y, w)
    return model.summary(*data, cov_type=cov_type, weight_type=weight_type)


def assert_matches(summary, result):
    for name, statsmodels_name in STATSMODELS_NAMES.items():
        assert_allclose(
            getattr(summary, name), getattr(result, statsmodels_name), 1e-7, err_msg=name
        )
    assert_allclose(summary.conf_int, result.conf_int(), 1e-7)
    assert_allclose(summary.residual_std**2, result.scale, 1e-9)


@given(st.integers(0, 999), st.integers(1, 9), st.booleans(), st.sampled_from(COV_TYPES))
def test_matches_statsmodels(seed, d, intercept, cov_type):
    X, y = make_data(d + 5 + seed % 50, d, seed)
    result = OLS(y, add_constant(X) if intercept else X).fit(cov_type=cov_type, use_t=True)
    assert_matches(compute_summary(X, y, None, cov_type, fit_intercept=intercept), result)


@pytest.mark.parametrize("cov_type", COV_TYPES)
def test_frequency_weights_count_as_repeated_rows(cov_type):
    X, y = make_data(9000, 20)
    w = np.arange(len(y)) % 4
    X[0] = 1e4  # of weight zero
    result = OLS(y.repeat(w), add_constant(X).repeat(w, axis=0)).fit(cov_type=cov_type, use_t=True)
    assert_matches(compute_summary(X, y, w, cov_type, "frequency"), result)


@pytest.mark.parametrize("cov_type", COV_TYPES)
@pytest.mark.parametrize("scale", [1e-300, 1e-3, 1, 1e20, 1e300])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_weights_are_precisions_at_any_scale(fit_intercept, scale, cov_type):
    X, y = make_data()
    w = np.arange(60) % 5 * 1.0
    design, is_used = add_constant(X), w > 0
    expected = WLS(y[is_used], design[is_used], w[is_used]).fit(cov_type=cov_type, use_t=True)
    X = X if fit_intercept else design
    summary = compute_summary(X, y, scale * w, cov_type, fit_intercept=fit_intercept)
    assert_matches(replace(summary, residual_std=summary.residual_std / scale**0.5), expected)


def test_weighted_intervals_match_statsmodels():
    X, y = make_data()
    w = np.arange(60) % 5 + 1
    model, design = LinearRegression().fit(X, y, w), add_constant(X)
    expected = WLS(y, design, w).fit().get_prediction(design, weights=1).conf_int(obs=True)
    assert_allclose(model.predict_interval(X), expected)
    repeated = LinearRegression().fit(X.repeat(w, axis=0), y.repeat(w))
    assert_allclose(
        model.predict_interval(X, weight_type="frequency"), repeated.predict_interval(X)
    )


@pytest.mark.parametrize("cov_type", COV_TYPES)
@pytest.mark.parametrize("input_format", ["array", "sparse", "batches", "resumed"])
@pytest.mark.parametrize("level_count", [1, 3, 150])
def test_columns_that_span_a_constant_center_r_squared(level_count, input_format, cov_type):
    X, y = make_data(600)
    X = np.c_[X + 1e3, 7 * np.eye(level_count)[np.arange(600) % level_count]]
    w = 1 / (1 + np.arange(600) % 7)
    expected = compute_summary(X[:, :-1], y, w, cov_type)
    model = LinearRegression(fit_intercept=False)
    if input_format == "batches":
        model.fit([(X[k::2], y[k::2], w[k::2]) for k in range(2)])
    elif input_format == "resumed":
        model.fit(X[:400], y[:400], w[:400]).partial_fit(X[400:], y[400:], w[400:])
    else:
        model.fit(sparse.csr_array(X) if input_format == "sparse" else X, y, w)
    summary = model.summary(X, y, w, cov_type=cov_type)
    for name in ["r_squared", "adjusted_r_squared", "f_statistic", "f_p_value", "df_model", "aic"]:
        assert_allclose(getattr(summary, name), getattr(expected, name), 1e-6, err_msg=name)


def test_a_column_with_a_large_offset_is_not_a_constant():
    X, y = make_data()
    X[:, 0] += 1e5
    assert_matches(compute_summary(X, y, fit_intercept=False), OLS(y, X).fit())


@pytest.mark.parametrize("intercept", [True, False])
def test_intervals_match_statsmodels(intercept):
    (X, y), X_new = make_data(), 3 * make_data(50_000, seed=1)[0]
    design = add_constant if intercept else np.asarray
    model = LinearRegression(fit_intercept=intercept).fit(X, y)
    expected = OLS(y, design(X)).fit().get_prediction(design(X_new))
    assert_allclose(model.predict_interval(X_new), expected.conf_int(obs=True), atol=1e-10)
    actual = model.predict_interval(X_new, kind="confidence", confidence=0.8)
    assert_allclose(actual, expected.conf_int(alpha=0.2), atol=1e-10)


@pytest.mark.parametrize("d", [1, 2, 3, 7, 8, 9, 17, 33])
def test_intervals_at_every_row_count_and_layout(d):
    X, y = make_data(130, d)
    model = LinearRegression().fit(X, y)
    expected = OLS(y, add_constant(X)).fit().get_prediction().conf_int(obs=True)
    for n in range(1, 131):
        X_head = X[:n] if n % 2 else np.asfortranarray(X[:n])
        assert_allclose(model.predict_interval(X_head), expected[:n], atol=1e-10)
    assert_allclose(model.predict_interval(X.astype(">f8")), expected, atol=1e-10)


@pytest.mark.parametrize("name", NIST)
def test_nist_certified_standard_errors(name, nist):
    data = nist("linear", name)
    X = np.array(data["x"]) ** np.arange(1, data["degree"] + 1)
    summary = compute_summary(X, data["y"], fit_intercept=data["intercept"])
    rtol = 10.0 ** -min(data["digits_attainable"] - 1, 10)
    exact_fit = 1e-14 * (data["certified_residual_std"] == 0)
    assert_allclose(summary.std_errors, data["certified_std_errors"], rtol, exact_fit)
    assert_allclose(summary.residual_std, data["certified_residual_std"], rtol, exact_fit)
    assert_allclose(summary.r_squared, data["certified_r2"], rtol)


def compute_exact_errors(X, y):
    """Return the classical and the HC3 standard errors, and the leverages."""
    with mp.workdps(80):
        A, b = mp.matrix(add_constant(X).tolist()), mp.matrix(y.tolist())
        inverse = np.array(((A.T * A) ** -1 * A.T).tolist())
        A, b = np.array(A.tolist()), np.array(list(b))
        residuals, leverages = b - A @ (inverse @ b), (A * inverse.T).sum(axis=1)
        classical = (inverse**2).sum(axis=1) * (residuals @ residuals) / (len(A) - A.shape[1])
        robust = inverse**2 @ (residuals / (1 - leverages)) ** 2
        return np.sqrt(np.array([classical, robust], float)), leverages.astype(float)


@pytest.mark.parametrize("offset", [0, 1e3])
@pytest.mark.parametrize("gap", [1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8])
def test_ill_conditioned_errors_match_qr_accuracy(gap, offset):
    X, y = make_data(40)
    X = (X[:, :1] + gap * X + offset) * [1e6, 1, 1e-6]
    (classical, robust), leverages = compute_exact_errors(X, y)
    rtol = max(1e-9, 1e-14 / gap)
    summary = compute_summary(X, y)
    assert_allclose(summary.std_errors, classical, rtol)
    assert_allclose(compute_summary(X, y, None, "HC3").std_errors, robust, 10 * rtol)
    widths = np.diff(LinearRegression().fit(X, y).predict_interval(X, kind="confidence"))[:, 0]
    scale = np.diff(summary.conf_int[1]) / summary.std_errors[1] * summary.residual_std
    assert_allclose(widths, scale * np.sqrt(leverages), 100 * rtol)


@pytest.mark.parametrize("cov_type", COV_TYPES)
@pytest.mark.parametrize(
    ("x_unit", "y_unit", "offset"), [(1, 1, 1.7e12), (1e200, 1e200, 0), (1e-200, 1, 0)]
)
def test_scale_and_offset_invariance(x_unit, y_unit, offset, cov_type):
    X, y = make_data()
    X = np.round(100 * X)
    expected = compute_summary(X, y, None, cov_type)
    actual = compute_summary(X * x_unit + offset, y * y_unit, None, cov_type)
    assert_allclose(actual.std_errors[1:], expected.std_errors[1:] * y_unit / x_unit, 1e-10)
    assert_allclose(
        [actual.r_squared, actual.f_statistic], [expected.r_squared, expected.f_statistic]
    )


@pytest.mark.parametrize("noise", [1, 0.03, 1e-3])
def test_float32_accuracy(noise):
    X, y = make_data(30_000, 16)
    X, y = X.astype("f"), (X.sum(axis=1) + noise * y).astype("f")
    expected = compute_summary(X.astype(float), y.astype(float)).std_errors
    assert_allclose(compute_summary(X, y).std_errors, expected, 2e-5)


@pytest.mark.parametrize("cov_type", COV_TYPES)
def test_targets_are_independent(cov_type):
    X, y = make_data()
    Y = np.c_[y, y**2]
    both, second = (
        compute_summary(X, Y, None, cov_type),
        compute_summary(X, Y[:, 1], None, cov_type),
    )
    for name in ["std_errors", "p_values", "conf_int", "f_statistic", "aic"]:
        assert_allclose(getattr(both, name)[1], getattr(second, name))
    assert str(both).endswith(f"Target 1\n{second}")
    intervals = LinearRegression().fit(X, Y).predict_interval(X)
    assert_allclose(intervals[:, 1], LinearRegression().fit(X, Y[:, 1]).predict_interval(X))


DEPENDENT = {  # added columns, their rank increase, and the estimable mask
    "duplicate": (lambda X: X[:, 0], 0, [1, 0, 1, 1, 0]),
    "scaled duplicate": (lambda X: X[:, 0] * 2.0**-60, 0, [1, 0, 1, 1, 0]),
    "shifted duplicate": (lambda X: X[:, 1] + 273.15, 0, [0, 1, 0, 1, 0]),
    "sum": (lambda X: X[:, 0] + X[:, 2], 0, [1, 0, 1, 0, 0]),
    "zeros": (lambda X: np.zeros(60), 0, [1, 1, 1, 1, 0]),
    "constant": (lambda X: np.full(60, 7), 0, [0, 1, 1, 1, 0]),
    "one-hot": (lambda X: np.eye(3)[np.arange(60) % 3], 2, [0, 1, 1, 1, 0, 0, 0]),
}


@pytest.mark.parametrize("cov_type", COV_TYPES)
@pytest.mark.parametrize("kind", DEPENDENT)
def test_only_dependent_columns_are_not_estimable(kind, cov_type):
    (X, y), (make_columns, added_rank, estimable) = make_data(), DEPENDENT[kind]
    X = np.c_[X, make_columns(X)]
    summary = compute_summary(X, y, None, cov_type)
    result = OLS(y, add_constant(X[:, : 3 + added_rank])).fit(cov_type=cov_type, use_t=True)
    assert_array_equal(summary.estimable, estimable)
    assert_array_equal(np.isfinite(summary.p_values), estimable)
    estimable_indices = np.flatnonzero(estimable)
    assert_allclose(summary.p_values[estimable_indices], result.pvalues[estimable_indices], 1e-7)
    assert_allclose([summary.f_statistic, summary.aic], [result.fvalue, result.aic])
    assert "Not estimable" in str(summary)


@pytest.mark.parametrize("kind", DEPENDENT)
def test_interval_is_nan_outside_the_row_space(kind):
    (X, y), (make_columns, added_rank, _) = make_data(), DEPENDENT[kind]
    X, X_new = (np.c_[data, make_columns(data)] for data in (X, 100 * make_data(seed=1)[0]))
    X_new[0, -1] += 1e-3
    intervals = LinearRegression().fit(X, y).predict_interval(X_new)
    reference = OLS(y, add_constant(X[:, : 3 + added_rank])).fit()
    expected = reference.get_prediction(add_constant(X_new[:, : 3 + added_rank])).conf_int(obs=True)
    expected[0] = np.nan
    assert_allclose(intervals, expected, 1e-7)


@pytest.mark.parametrize("cov_type", COV_TYPES)
def test_degenerate_fits_print_without_warnings(cov_type):
    X, y = make_data()
    constant_y = compute_summary(X, np.ones(60), None, cov_type)
    assert_array_equal(constant_y.std_errors, 0)
    intercept_only = compute_summary(0 * X, y, None, cov_type)
    assert_allclose(intercept_only.std_errors[0], y.std(ddof=1) / np.sqrt(60), 0.01)
    empty_model = compute_summary(0 * X, y, None, cov_type, fit_intercept=False)
    assert not empty_model.estimable.any()
    assert all("nan" in str(summary) for summary in (constant_y, intercept_only, empty_model))


def test_summary_needs_no_data_after_pickling_or_editing_coef(monkeypatch):
    model = LinearRegression().fit(*make_data())
    before = str(model.summary())
    monkeypatch.delattr(DesignMatrix, "map_blocks")
    model.coef_[:] = model.summary().coef[:] = 0
    assert str(pickle.loads(pickle.dumps(model)).summary()) == before
    assert str(pickle.loads(pickle.dumps(model.summary()))) == before


def test_column_names_stay_text():
    X, y = make_data()
    names = ["<b>age</b>", "two\nlines", "{0}"]
    model = LinearRegression().fit(pd.DataFrame(X, columns=names), y)
    summary = model.summary()
    assert summary.names == ["intercept", *names]
    assert len(str(summary).splitlines()) == 8
    assert names[0] not in summary._repr_html_()
    assert names[0] not in estimator_html_repr(model)


def test_unsupported_fits_raise():
    X, y = make_data()
    assert not hasattr(Ridge(), "summary")
    with pytest.raises(NotFittedError):
        LinearRegression().summary()
    for model, cause in [
        (LinearRegression().fit(X, y).set_params(positive=True).fit(X, y), "positive=True"),
        (LinearRegression().fit(X[:2], y[:2]), "more columns than rows"),
        (LinearRegression().fit(X[:4], y[:4]), "degrees of freedom"),
        (LinearRegression().fit(X, y, np.arange(60) < 4), "fitted to 4 rows"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.summary()
        with pytest.raises(ValueError, match=cause):
            model.predict_interval(X)


def test_invalid_arguments_raise():
    X, y = make_data()
    model, X_with_nan = LinearRegression().fit(X, y), np.where(X[5, 1] == X, np.nan, X)
    for call, cause in [
        (lambda: model.summary(confidence=95), "confidence"),
        (lambda: model.summary(cov_type="HC9"), "cov_type"),
        (lambda: model.summary(cov_type="HC1"), "needs the X and y"),
        (lambda: model.summary(X, y[::-1]), "given to fit"),
        (lambda: model.summary(X), "needs the X and y"),
        (lambda: model.summary(weight_type="survey"), "weight_type"),
        (lambda: model.summary(X, y[::-1], cov_type="HC1"), "given to fit"),
        (lambda: model.summary(X, y, 2.0, cov_type="HC1"), "given to fit"),
        (lambda: model.summary(X, X, cov_type="HC1"), "3 targets"),
        (lambda: model.summary(X_with_nan, y, cov_type="HC3"), "column 1, row 5"),
        (lambda: model.summary(X, X_with_nan[:, 1], cov_type="HC3"), "y, row 5"),
        (lambda: compute_summary(np.c_[X, np.arange(60) == 7], y, None, "HC3"), "row 7"),
        (lambda: model.predict_interval(X_with_nan), "column 1, row 5"),
        (lambda: model.predict_interval(X[:, :2]), "2 features"),
        (lambda: model.predict_interval(X, kind="wide"), "kind"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
