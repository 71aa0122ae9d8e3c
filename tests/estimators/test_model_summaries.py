"""The summaries of generalized linear and nonlinear models, and the tools of every summary."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import sparse, stats
from statsmodels.stats.outliers_influence import variance_inflation_factor

from fastml import (
    GammaRegressor,
    LinearRegression,
    LogisticRegression,
    NonlinearRegression,
    PoissonRegressor,
    TweedieRegressor,
)

families, links = sm.families, sm.families.links
MODELS = {
    "logistic": (LogisticRegression(alpha=0, tol=1e-8), families.Binomial()),
    "poisson": (PoissonRegressor(alpha=0, tol=1e-8), families.Poisson()),
    "gamma": (GammaRegressor(alpha=0, tol=1e-8), families.Gamma(links.Log())),
    "normal": (TweedieRegressor(alpha=0, tol=1e-8), families.Gaussian()),
    "inverse": (
        TweedieRegressor(power=3, alpha=0, tol=1e-8),
        families.InverseGaussian(links.Log()),
    ),
    "tweedie": (TweedieRegressor(power=1.5, alpha=0, tol=1e-8), families.Tweedie(var_power=1.5)),
}


@pytest.fixture(scope="module")
def voters():
    return sm.datasets.anes96.load_pandas().data


@pytest.fixture(scope="module")
def panel():
    return sm.datasets.grunfeld.load_pandas().data


@pytest.mark.parametrize("weight_type", [None, "precision", "frequency"])
@pytest.mark.parametrize("name", MODELS)
def test_glm_matches_statsmodels(voters, name, weight_type):
    (model, family), X = MODELS[name], voters[["age", "selfLR", "educ"]]
    y, offset = voters["vote" if name == "logistic" else "income"], voters["TVnews"] / 20
    weights = weight_type and 1.0 + np.arange(len(y)) % 3
    key = "freq_weights" if weight_type == "frequency" else "var_weights"
    peer = sm.GLM(y, sm.add_constant(X), family, offset=offset, **{key: weights})
    model.fit(X, y, weights, offset=offset)
    robust = [("HC0", {}), ("cluster", {"groups": voters["popul"]}), ("HAC", {"maxlags": 3})]
    for cov_type, options in [("nonrobust", {}), *robust * (weight_type != "frequency")]:
        with warnings.catch_warnings(action="ignore"):  # about weights with robust errors
            expected = peer.fit(tol=1e-13, cov_type=cov_type, cov_kwds=options)
        summary = model.summary(
            X, y, weights, offset=offset, cov_type=cov_type, weight_type=weight_type, **options
        )
        assert_allclose(summary.conf_int, expected.conf_int(), 1e-5, 1e-7)
        assert_allclose(summary.covariance, expected.cov_params(), 1e-4)
    assert_allclose(summary.deviance, expected.deviance)
    assert_allclose(summary.null_deviance, expected.null_deviance, 1e-6)
    assert_allclose(summary.dispersion, expected.scale, 1e-6)
    assert_allclose(summary.aic, np.nan if name == "tweedie" else expected.aic, 1e-6)


def test_multinomial_matches_statsmodels(voters):
    X, y, groups = voters[["age", "selfLR"]], voters["PID"].astype(int), voters["popul"]
    model = LogisticRegression(alpha=0).fit(X, y)
    for cov_type, options in [("nonrobust", {}), ("HC0", {}), ("cluster", {"groups": groups})]:
        peer_options = {"cov_kwds": options} if options else {}
        expected = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0, cov_type=cov_type, **peer_options)
        summary = model.summary(X, y, cov_type=cov_type, **options)
        assert_allclose(summary.coef, np.ravel(expected.params.T), 1e-5)
        assert_allclose(summary.std_errors, np.ravel(expected.bse.T), 1e-5)
    assert summary.names[2:4] == ["1: selfLR", "2: intercept"]
    assert_allclose([summary.aic, summary.bic], [expected.aic, expected.bic])
    assert summary.wald_test("age").df_num == 6


@pytest.mark.parametrize("target", ["vote", "PID"])
def test_glm_with_dependent_columns_and_offsets(voters, target):
    X, y = voters[["age", "educ"]].to_numpy(), voters[target]
    expected = LogisticRegression(alpha=0).fit(X, y).summary(X, y, cov_type="HC1")
    Z = np.c_[1e9 + X[:, 0], 1e-6 * X[:, 1], 2e-6 * X[:, 1], np.zeros(len(y))]
    summary = LogisticRegression(alpha=0).fit(Z, y).summary(sparse.csr_array(Z), y, cov_type="HC1")
    assert summary.estimable[:5].tolist() == [True, True, False, False, False]
    assert_allclose(summary.std_errors[1::5], expected.std_errors[1::3], 1e-5)
    Z[:, 3] = 7
    assert not LogisticRegression(alpha=0).fit(Z, y).summary().estimable[0]


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1", "HC2", "HC3", "cluster"])
@pytest.mark.parametrize("make_model", [LinearRegression, lambda: PoissonRegressor(alpha=0)])
def test_frequency_weights_repeat_rows(voters, make_model, cov_type):
    counts, summaries = np.arange(len(voters)) % 3, []
    for table, weights in (voters, counts), (voters.loc[voters.index.repeat(counts)], None):
        X, y = table[["age", "educ"]], table["income"]
        options = {
            "cov_type": cov_type,
            "groups": table["popul"] if cov_type == "cluster" else None,
        }
        model = make_model().fit(X, y, weights)
        summaries.append(model.summary(X, y, weights, weight_type="frequency", **options))
    assert_allclose(summaries[0].conf_int, summaries[1].conf_int, 1e-6)


@pytest.mark.parametrize("make_model", [LinearRegression, lambda: GammaRegressor(alpha=0)])
@pytest.mark.parametrize("groups", ["firm", "year", ["firm", "year"], None])
def test_sources_and_column_names_give_the_same_errors(panel, make_model, groups):
    dd, pl = pytest.importorskip("dask.dataframe"), pytest.importorskip("polars")
    table = panel.assign(era=np.where(panel["year"] > 1944, "late", "early"))
    features = table[["value", "year", "era", "invest"]]
    model = make_model().fit(features, "invest")
    options = {"cov_type": "cluster"} if groups else {"cov_type": "HAC", "maxlags": 9}
    expected = model.summary(features, "invest", groups=groups and table[groups], **options)
    table = table[[*features, *["firm"] * ("firm" in (groups or ""))]]
    sources = [table, pl.from_pandas(table), pl.from_pandas(table).lazy(), dd.from_pandas(table, 5)]
    for source in *sources, [table[i : i + 7] for i in range(0, len(table), 7)]:
        summary = model.summary(source, "invest", groups=groups, **options)
        assert_allclose(summary.conf_int, expected.conf_int, 1e-9)
    for source in dd.from_pandas(features, 3), [features[:5], features[5:]]:
        summary = model.summary(source, "invest", groups=groups and panel[groups], **options)
        assert_allclose(summary.conf_int, expected.conf_int, 1e-9)


def test_dropped_rows_leave_their_clusters(panel):
    table = panel[["invest", "value"]].mask(panel[["invest", "value"]] < 10)
    groups, complete = (panel["firm"], panel["year"]), panel.loc[table.dropna().index]
    model = LinearRegression(missing="drop").fit(table, "invest")
    summary = model.summary(table, "invest", cov_type="cluster", groups=groups)
    X, y, pair = complete[["value"]], complete["invest"], complete[["firm", "year"]]
    expected = LinearRegression().fit(X, y).summary(X, y, cov_type="cluster", groups=pair)
    assert_allclose(summary.conf_int, expected.conf_int)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC1"])
def test_wald_tests_match_statsmodels(panel, cov_type):
    table = panel[["invest", "value", "capital", "firm"]]
    summary = LinearRegression().fit(table, "invest").summary(table, "invest", cov_type=cov_type)
    expected = smf.ols("invest ~ value + capital + firm", table).fit(cov_type=cov_type)
    for test, peer in [
        (summary.wald_test("firm"), np.eye(13)[1:11]),
        (summary.wald_test({"value": 2, "capital": -1}, 0.1), "2 * value - capital = 0.1"),
        (summary.wald_test(["value", "capital", "value"]), "value = 0, capital = 0"),
        (summary.wald_test(np.eye(13)[1:3], [0.1, 0.3]), "value = 0.1, capital = 0.3"),
    ]:
        result = expected.f_test(peer)
        assert_allclose([test.statistic, test.p_value], [result.fvalue, result.pvalue], 1e-7)
        assert (test.df_num, test.df_denom) == (result.df_num, result.df_denom)
    loaded = pickle.loads(pickle.dumps(summary))
    assert_allclose(loaded.covariance[1:3, 1:3], expected.cov_params().iloc[-2:, -2:])
    assert_allclose(loaded.to_frame().loc["value", "std_error"], expected.bse["value"])


def test_contrasts_of_dependent_columns(panel):
    X, y = pd.get_dummies(panel[["value", "firm"]], dtype=float), panel["invest"]
    summary = LinearRegression().fit(X, np.c_[y, 2 * y]).summary()
    expected = LinearRegression().fit(panel[["value", "firm"]], y).summary()
    test = summary.wald_test({"firm_IBM": 1, "firm_American Steel": -1})
    assert_allclose(test.p_value, expected.p_values[expected.names.index("firm[IBM]")])
    assert_allclose(summary.variance_inflation["value"], expected.variance_inflation["value"])
    assert summary.variance_inflation["firm_IBM"] == np.inf
    assert summary.to_frame().shape == (26, 6)
    with pytest.raises(ValueError, match="not estimable"):
        summary.wald_test("firm_IBM")


def test_variance_inflation(panel):
    X, y = panel[["value", "capital", "firm"]], panel["invest"]
    factors = LinearRegression().fit(X, y).summary().variance_inflation
    A = pd.get_dummies(X, dtype=float, drop_first=True).to_numpy()
    assert_allclose(factors["value"], variance_inflation_factor(sm.add_constant(A), 1))
    first, second, whole = (np.linalg.det(np.corrcoef(B.T)) for B in (A[:, :2], A[:, 2:], A))
    assert_allclose(factors["firm"], first * second / whole)


def test_influence_matches_statsmodels(voters):
    table, A = voters[["age", "educ", "vote"]], sm.add_constant(voters[["age", "educ"]])
    for model, peer in [
        (LinearRegression(), sm.OLS(table["vote"], A)),
        (LogisticRegression(alpha=0), sm.GLM(table["vote"], A, families.Binomial())),
    ]:
        influence = model.fit(table, "vote").compute_influence(table, "vote")
        expected = peer.fit().get_influence()
        assert_allclose(influence.leverage, expected.hat_matrix_diag, 1e-5)
        assert_allclose(influence.standardized_residuals, expected.resid_studentized, 1e-5)
        assert_allclose(influence.cooks_distance, expected.cooks_distance[0], 1e-5)


def test_weighted_influence_is_that_of_leaving_a_row_out(panel):
    X, y, weights = panel[["value", "capital"]], panel["invest"], 1 / panel["value"].to_numpy()
    model = LinearRegression().fit(X, y, weights)
    influence = model.compute_influence(X, y, weights)
    full, rest = model.summary(), LinearRegression().fit(X[1:], y[1:], weights[1:]).summary()
    change = full.coef - rest.coef
    assert_allclose(
        influence.cooks_distance[0], change @ np.linalg.solve(full.covariance, change) / 3
    )
    ratio = influence.studentized_residuals[0] / influence.standardized_residuals[0]
    assert_allclose(ratio, full.residual_std / rest.residual_std)


def test_names_stay_text_in_markup():
    X = pd.DataFrame({"<b>a&b</b>": [0, 1, 2, 4], r"[x]_50% \end $y$": [1, 0, 0, 1]})
    summary = LinearRegression().fit(X, [0, 2, 3, 7]).summary()
    assert "&lt;b&gt;a&amp;b&lt;/b&gt;" in summary._repr_html_()
    assert "<b>" not in summary.to_html()
    assert r"{[}x{]}\_50\% \textbackslash{}end \$y\$ & $" in summary.to_latex()


def traced_decay(X, scale, rate):
    return scale * np.exp(-rate * X[:, 0])


def untraced_decay(X, scale, rate):
    return traced_decay(X, float(scale), float(rate))


@pytest.mark.parametrize("function", [traced_decay, untraced_decay])
def test_nonlinear_inference_is_least_squares_on_the_jacobian(function):
    rng = np.random.default_rng(0)
    X, weights, groups = rng.uniform(0, 3, (80, 1)), rng.uniform(1, 3, 80), np.arange(80) % 9
    y = traced_decay(X, 5, 0.7) + rng.normal(size=80) / 5
    model = NonlinearRegression(function).fit(X, y, weights)
    mean = model.predict(X)
    jacobian = np.c_[mean / model.params_[0], -X[:, 0] * mean]
    peer = sm.WLS(y - mean + jacobian @ model.params_, jacobian, weights)
    for cov_type, options in [("nonrobust", {}), ("HC3", {}), ("cluster", {"groups": groups})]:
        summary = model.summary(X, y, weights, cov_type=cov_type, **options)
        expected = peer.fit(cov_type=cov_type, cov_kwds=options, use_t=True)
        assert_allclose(summary.conf_int, expected.conf_int(), 1e-6)
    assert summary.names == ["scale", "rate"]
    assert_allclose(model.summary().covariance, model.covariance_)
    margins = peer.fit().get_prediction(jacobian, weights=1.0).se_mean * stats.t.isf(0.025, 78)
    for rows in slice(1), slice(None):
        bounds = model.predict_interval(X[rows], kind="confidence")
        assert_allclose(bounds, np.c_[mean - margins, mean + margins][rows], 1e-6)
    assert_allclose(model.compute_influence(X, y, weights).leverage.sum(), 2)
    with pytest.raises(ValueError, match="given to fit"):
        model.summary(X, y[::-1], weights)


def test_unidentified_nonlinear_parameters_are_marked():
    X, y = np.arange(8.0)[:, None], [1, 3, 2, 5, 4, 7, 9, 8]
    model = NonlinearRegression(lambda X, a, b, c: a * b * X[:, 0] + c).fit(X, y)
    line = LinearRegression().fit(X, y)
    assert_allclose(model.summary().std_errors, [np.nan, np.nan, line.summary().std_errors[0]])
    assert_allclose(model.predict_interval(X), line.predict_interval(X), 1e-6)


def test_invalid_arguments(voters):
    X, y = voters[["age", "educ"]].to_numpy(), voters["vote"].to_numpy()
    model, glm = LinearRegression().fit(X, y), LogisticRegression(alpha=0).fit(X, y)
    summary = model.summary()
    for call, message in [
        (lambda: model.summary(X, y, cov_type="cluster"), "needs groups"),
        (lambda: model.summary(X, y, groups=y), "must be 'cluster'"),
        (lambda: model.summary(X, y, cov_type="cluster", groups=y * 0), "at least 2 clusters"),
        (lambda: model.summary(X, y, cov_type="cluster", groups=y[1:]), "groups"),
        (lambda: model.summary(X, y, cov_type="cluster", groups="firm"), "not a table"),
        (lambda: model.summary(X, y, cov_type="cluster", groups=y * np.nan), "groups, row 0"),
        (lambda: model.summary(X, y, cov_type="cluster", groups=np.c_[X, y]), "two columns"),
        (lambda: model.summary(X, y, cov_type="HAC"), "needs maxlags"),
        (lambda: model.summary(X, y, cov_type="HAC", maxlags=10**9), "below the row count"),
        (lambda: summary.wald_test("x2"), "no parameter or term"),
        (lambda: summary.wald_test([1, 0]), "each of the 3 names"),
        (lambda: summary.wald_test(["x0", "x0"], [0, 1]), "contradict"),
        (lambda: glm.summary(X, y[::-1]), "given to fit"),
        (lambda: glm.summary(X, y + 1), "given to fit"),
        (lambda: LogisticRegression().fit(X, y).summary(), "alpha=0"),
        (lambda: glm.set_params(class_weight="balanced").fit(X, y).summary(), "HC1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
