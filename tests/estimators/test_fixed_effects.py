"""`LinearRegression(absorb=...)`, against explicit dummies and pyfixest."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import fastml
from fastml import LinearRegression, _threading
from fastml._matrix import DenseMatrix
from fastml.solvers.effects import EffectSystem, LevelSlots, compute_rank

EFFECTS = ["worker", "firm", "year"]


def make_panel(row_count=600, level_counts=(40, 12, 5)):
    rng = np.random.default_rng(0)
    codes = [rng.integers(count, size=row_count) for count in level_counts]
    X = pd.DataFrame(dict(zip(EFFECTS, codes, strict=True)))
    X.insert(1, "a", rng.normal(size=row_count) + np.sin(X.worker))
    X["b"] = rng.normal(size=row_count) + X.year
    y = X.a - 2 * X.b + np.cos(X[EFFECTS]).sum(axis=1) + rng.normal(size=row_count) * (1 + X.a**2)
    return X, y.to_numpy(), rng.uniform(0.5, 3, row_count)


def make_dummies(X, absorb):
    return pd.get_dummies(X[absorb].astype(str), dtype=float).to_numpy()


@_threading.limit_blas_threads()
def fit_dummies(X, y, absorb, weights=None, **options):
    """Return the statsmodels fit, whose first parameters are those of the other columns."""
    sm = pytest.importorskip("statsmodels.api")
    basis, singular_values, _ = np.linalg.svd(make_dummies(X, absorb), full_matrices=False)
    others = pd.get_dummies(X.drop(columns=absorb), drop_first=True, dtype=float)
    design = np.column_stack([others, basis[:, singular_values > 1e-9]])
    return sm.WLS(y, design, 1.0 if weights is None else weights).fit(use_t=True, **options)


def assert_same_fit(model, summary, X, expected):
    d = len(model.coef_)
    assert_allclose(model.coef_, expected.params[:d], rtol=1e-9)
    assert_allclose(model.predict(X), expected.fittedvalues, atol=1e-9)
    assert_allclose(summary.std_errors, expected.bse[:d], rtol=1e-8)
    assert_allclose(summary.conf_int, expected.conf_int()[:d], rtol=1e-7)
    assert summary.df_resid == expected.df_resid


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("absorb", [EFFECTS[:1], EFFECTS[:2], EFFECTS[::-1]])
@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC"])
def test_matches_dummies(absorb, cov_type, is_weighted):
    X, y, weights = make_panel()
    weights = weights if is_weighted else None
    options = {"cluster": {"groups": np.arange(600) % 23}, "HAC": {"maxlags": 3}}.get(cov_type, {})
    model = LinearRegression(absorb=absorb).fit(X, y, weights)
    summary = model.summary(X, y, weights, cov_type=cov_type, **options)
    expected = fit_dummies(X, y, absorb, weights, cov_type=cov_type, cov_kwds=options)
    assert_same_fit(model, summary, X, expected)
    for name, value in (
        ("r_squared", expected.rsquared),
        ("adjusted_r_squared", expected.rsquared_adj),
        ("aic", expected.aic),
        ("bic", expected.bic),
    ):
        assert_allclose(getattr(summary, name), value, rtol=1e-9)
    assert_allclose(model.score(X, y, weights), expected.rsquared)


@pytest.mark.parametrize("design", ["nested", "disconnected", "cohort", "singletons", "iterative"])
def test_degrees_of_freedom(design):
    X, y, _ = make_panel(1500, (330, 280, 5)) if design == "iterative" else make_panel()
    if design == "nested":
        X["firm"] = X.worker // 4
    elif design == "disconnected":
        X["firm"] += 100 * (X.worker % 3)
    elif design == "cohort":  # a dependency that no pair of columns shows
        X["worker"] = X.firm - X.year
    elif design == "singletons":
        X.loc[:3, ["worker", "firm"]] = [[90, 90], [91, 90], [91, 91], [92, 0]]
    model = LinearRegression(absorb=EFFECTS).fit(X, y)
    assert_same_fit(model, model.summary(), X, fit_dummies(X, y, EFFECTS))
    if design == "singletons":
        assert (model.summary().n_singletons, model.summary().n_observations) == (4, 596)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.integers(0, 6)] * 3), min_size=1, max_size=25), st.integers(1, 3))
def test_projection_and_rank(rows, column_count):
    table = pd.DataFrame(rows).iloc[:, :column_count]
    codes, labels = zip(*(pd.factorize(table[name]) for name in table), strict=True)
    levels, weights = LevelSlots.from_codes(codes, [*map(len, labels)]), 1.5 ** np.arange(len(rows))
    gram, values = levels.compute_gram(weights), np.sin(np.arange(1.0, len(rows) + 1))
    dummies = make_dummies(table, list(table))
    sums, norms = levels.sum_columns(DenseMatrix([values[:, None]]), np.zeros(1), weights)
    effects = np.zeros(sums.shape[1])
    (error,) = EffectSystem(gram).add_effects(sums, norms, np.arange(1), effects[None])
    assert error == 0
    assert_allclose(weights * (values - effects[levels.slots].sum(axis=0)) @ dummies, 0, atol=1e-8)
    assert compute_rank(levels, EffectSystem(gram), is_weighted=True) == np.linalg.matrix_rank(
        dummies
    )
    remaining = table
    for _ in rows:
        remaining = remaining[remaining.apply(pd.Series.duplicated, keep=False).all(axis=1)]
    assert_array_equal(table.index.difference(levels.find_singletons()[0]), remaining.index)


@pytest.mark.parametrize("chain_columns", [[0, 1], [0, 1, 2], [1, 2, 0]])
def test_converges_on_chain_of_firms(chain_columns):
    """Each worker joins two neighboring firms, so diagonal iterations need one step per firm."""
    rng, firm_count = np.random.default_rng(0), 12_000
    worker = np.arange(firm_count).repeat(4)
    columns = [worker, worker + np.tile([0, 0, 1, 1], firm_count), 0 * worker]
    if len(chain_columns) == 3:
        columns[2] = rng.integers(7, size=len(worker))
    x = rng.normal(size=len(worker))
    X = np.column_stack([*(columns[j] for j in chain_columns), x])
    y = 3 * x + rng.normal(size=firm_count + 1).cumsum()[columns[1]] + np.sin(worker) + columns[2]
    model = LinearRegression(absorb=range(len(chain_columns))).fit(X, y)
    assert_allclose(model.coef_, [3], rtol=1e-10)
    assert_allclose(model.predict(X), y, atol=1e-8)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("groups", ["worker", "firm", ["worker", "year"], None])
def test_matches_pyfixest_with_singletons_and_nested_clusters(groups, is_weighted):
    pyfixest = pytest.importorskip("pyfixest")
    X, y, weights = make_panel(level_counts=(200, 12, 9))
    table, weight_name = X.assign(y=y, w=weights), "w" if is_weighted else None
    vcov = {"CRV1": "+".join(np.ravel(groups))} if groups else "hetero"
    with pytest.warns(UserWarning, match="singleton"):
        formula = "y ~ a + b | worker + firm + year"
        expected = pyfixest.feols(formula, table, vcov, weights=weight_name)
    table = table if is_weighted else table.drop(columns="w")
    model = LinearRegression(absorb=EFFECTS).fit(table, "y", weight_name)
    cov_type = "cluster" if groups else "HC1"
    summary = model.summary(table, "y", weight_name, cov_type=cov_type, groups=groups)
    assert_allclose(summary.coef, expected.coef(), rtol=1e-6)
    assert_allclose(summary.std_errors, expected.se(), rtol=1e-5)
    assert_allclose(summary.conf_int, expected.confint(), rtol=1e-5)


@pytest.mark.parametrize("is_chain", [False, True])
def test_converges_with_weights_of_many_magnitudes(is_chain):
    X, _, _ = make_panel(20_000, (2500, 400, 50))
    if is_chain:
        X["firm"] = X.worker + X.firm % 2
    weights = np.exp((4 if is_chain else 6) * np.random.default_rng(0).normal(size=len(X)))
    X["b"] = np.sqrt(X[EFFECTS]).sum(axis=1)
    model = LinearRegression(absorb=EFFECTS).fit(X, 2 * X.a + X.b, weights)
    assert_allclose(model.coef_, [2, 0], rtol=1e-9)


@pytest.mark.parametrize("absorb", [EFFECTS[:1], EFFECTS])
def test_intervals_and_influence_match_dummies(absorb):
    X, y, weights = make_panel(level_counts=(150, 12, 5))
    weights[5] = 0.0
    model = LinearRegression(absorb=absorb).fit(X, y, weights)
    expected = LinearRegression(categorical_features=absorb).fit(X, y, weights)
    assert model.summary().n_singletons
    query = X.assign(year=X.year.to_numpy()[::-1], a=X.a + 1)
    for kind in "prediction", "confidence":
        actual = model.predict_interval(query, kind=kind)
        assert_allclose(actual, expected.predict_interval(query, kind=kind))
    actual, expected = (fit.compute_influence(X, y, weights) for fit in (model, expected))
    assert_allclose(actual.leverage, expected.leverage)
    assert_allclose(actual.studentized_residuals, expected.studentized_residuals)
    # The singletons' effects are not among the parameters.
    assert_allclose(*(fit.cooks_distance * fit.n_parameters for fit in (actual, expected)))


def test_leverage_errors_exclude_singletons():
    X, y, _ = make_panel(level_counts=(150, 12, 5))
    is_kept, model = X.worker.duplicated(keep=False), LinearRegression(absorb=EFFECTS)
    expected = fit_dummies(X[is_kept], y[is_kept], EFFECTS, cov_type="HC3")
    assert_allclose(model.fit(X, y).summary(X, y, cov_type="HC3").std_errors, expected.bse[:2])


def test_interval_is_nan_unless_estimable():
    X, y, _ = make_panel()
    X["firm"] += 100 * (X.worker % 2)
    X["absorbed"] = np.sin(X.worker)
    model = LinearRegression(absorb=EFFECTS, handle_unknown="ignore").fit(X, y)
    query = X[:4].copy()
    query.loc[1, "firm"] = (query.firm[1] + 100) % 200  # in the other component
    query.loc[2, "year"], query.loc[3, "absorbed"] = 99, 2.0
    assert np.isnan(model.predict_interval(query)[:, 0]).tolist() == [False, True, True, True]


def test_leverages_have_a_level_limit():
    X, y, _ = make_panel(8000, (1200, 1100, 2))
    model = LinearRegression(absorb=EFFECTS).fit(X, y)
    with pytest.raises(ValueError, match=r"'HC3' needs leverages.* 1,024 levels"):
        model.summary(X, y, cov_type="HC3")
    with pytest.raises(ValueError, match="predict_interval needs leverages"):
        model.predict_interval(X)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_extreme_magnitudes(scale):
    X, y, weights = make_panel()
    expected = LinearRegression(absorb=EFFECTS).fit(X, y, weights).summary()
    X["b"] *= scale
    actual = LinearRegression(absorb=EFFECTS).fit(X, y, weights).summary()
    assert_allclose(actual.conf_int * [[1], [scale]], expected.conf_int, rtol=1e-9)


@pytest.mark.parametrize("level_count", [100, 400])
def test_rounding_errors_in_null_space_do_not_stop_convergence(level_count):
    rng = np.random.default_rng(0)
    levels = LevelSlots.from_codes(rng.integers(level_count, size=(2, 9000)), [level_count] * 2)
    system, values = EffectSystem(levels.compute_gram(None)), rng.normal(size=(9000, 1))
    sums, norms = levels.sum_columns(DenseMatrix([values]), np.zeros(1), None)
    sums = sums + np.outer([0, 1e-9], np.arange(sums.size) < level_count)
    effects = np.zeros(sums.shape)
    assert not system.add_effects(sums, norms.repeat(2), np.arange(2), effects).any()
    assert_allclose(effects[1], effects[0], atol=1e-9)


def test_within_r_squared():
    X, y, _ = make_panel()
    summary = LinearRegression(absorb=EFFECTS).fit(X, y).summary()
    dummies = make_dummies(X, EFFECTS)
    within_y = y - dummies @ np.linalg.lstsq(dummies, y)[0]
    expected = 1 - fit_dummies(X, y, EFFECTS).ssr / (within_y @ within_y)
    assert_allclose(summary.within_r_squared, expected)
    assert f"Within R-squared {summary.within_r_squared:.4f}" in repr(summary)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("level_counts", [(40, 12, 5), (400, 300, 5)])
def test_collinear_columns_are_not_estimable(level_counts, dtype):
    X, y, _ = make_panel(3000, level_counts)
    expected = LinearRegression(absorb=EFFECTS).fit(X, y).summary()
    X["absorbed"] = (1e3 + np.sin(X.worker) + np.sqrt(X.firm)).astype(dtype)
    X["constant"] = 0.1
    X["shifted_b"] = (X.b + 100 * np.cos(X.firm)).astype(dtype)
    summary = LinearRegression(absorb=EFFECTS).fit(X, y).summary()
    assert summary.estimable.tolist() == [True, False, False, False, False]
    assert summary.df_resid == expected.df_resid
    assert_allclose(summary.std_errors[0], expected.std_errors[0], rtol=1e-5)
    assert_array_equal(summary.coef[2:4], 0)


def test_offsets_and_units_do_not_matter():
    X, y, _ = make_panel()
    X["a"] = np.round(X.a * 1024)
    expected = LinearRegression(absorb=EFFECTS).fit(X, y)
    shifted = X.assign(a=X.a + 2.0**50 + 1e6 * X.worker, b=X.b * 1e-100)
    model = LinearRegression(absorb=EFFECTS).fit(shifted, y)
    assert_allclose(model.coef_ * [1, 1e-100], expected.coef_, rtol=1e-9)
    assert_allclose(model.predict(shifted), expected.predict(X), atol=1e-8)


def test_frequency_weights_repeat_rows():
    X, y, _ = make_panel(level_counts=(200, 12, 5))
    counts = np.arange(len(y)) % 4
    rows = np.arange(len(y)).repeat(counts)
    options = {"cov_type": "cluster", "groups": "worker", "weight_type": "frequency"}
    model = LinearRegression(absorb=EFFECTS)
    actual = model.fit(X, y, counts).summary(X, y, counts, **options)
    expected = model.fit(X.iloc[rows], y[rows]).summary(X.iloc[rows], y[rows], **options)
    for name in "coef", "std_errors", "n_observations", "df_resid", "n_clusters", "r_squared":
        assert_allclose(getattr(actual, name), getattr(expected, name))


def test_categorical_and_missing_values():
    X, y, _ = make_panel()
    X = X.assign(kind=np.resize([*"uvwvvuu"], len(y)), firm="f" + X.firm.astype(str))
    X.loc[3, "a"], X.loc[5, "firm"], y = np.nan, None, np.where(X.index == 8, np.nan, y)
    complete = ~X.index.isin([3, 5, 8])
    model = LinearRegression(absorb=EFFECTS, missing="drop").fit(X, y)
    assert model.coef_names_.tolist() == ["a", "b", "kind[v]", "kind[w]"]
    assert model.n_samples_dropped_ == 3
    expected = fit_dummies(X[complete], y[complete], EFFECTS, cov_type="HC1")
    assert_same_fit(model, model.summary(X, y, cov_type="HC1"), X[complete], expected)
    assert model.summary(X, y, cov_type="cluster", groups="firm").n_clusters == (12,)
    assert_allclose(model.score(X, y), expected.rsquared)
    assert np.flatnonzero(np.isnan(model.predict(X))).tolist() == [3, 5]
    y = np.nan_to_num(y)
    filled = X.fillna({"a": X.a.mean(), "firm": "none"})
    actual = LinearRegression(absorb=EFFECTS, missing="mean").fit(X, y).predict(X)
    assert_allclose(actual, fit_dummies(filled, y, EFFECTS).fittedvalues)
    with pytest.raises(ValueError, match="column 'firm', row 5"):
        LinearRegression(absorb=EFFECTS).fit(X, y)


@pytest.mark.parametrize("form", ["array", "list", "polars", "pyarrow", "category", "date"])
def test_input_forms(form):
    X, y, _ = make_panel()
    expected = LinearRegression(absorb=EFFECTS).fit(X, y).predict(X)
    if form in ("polars", "pyarrow"):
        library = pytest.importorskip(form)
        make_table = library.DataFrame if form == "polars" else library.table
        X = make_table(X.astype({"firm": str}).to_dict("list"))
    elif form == "category":
        X["firm"] = pd.Categorical(X.firm, range(20, -1, -1))
    elif form == "date":
        X["year"] = pd.to_datetime(X.year, unit="D")
    else:
        X = X.to_numpy() if form == "array" else X.to_numpy().tolist()
    model = LinearRegression(absorb=[0, 2, -2]).fit(X, y)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(X), expected)
    assert_allclose(model.predict(X[5:9]), expected[5:9])


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_effects_and_unseen_levels(fit_intercept):
    X, y, _ = make_panel()
    model = LinearRegression(absorb=EFFECTS, fit_intercept=fit_intercept).fit(X, y)
    effects = pd.DataFrame(
        {
            name: X[name].map(pd.Series(values, model.fixed_effect_levels_[name]))
            for name, values in model.fixed_effects_.items()
        }
    )
    expected = X[["a", "b"]] @ model.coef_ + model.intercept_ + effects.sum(axis=1)
    assert_allclose(expected, fit_dummies(X, y, EFFECTS).fittedvalues)
    assert_allclose(model.predict(X), expected)
    assert_allclose(effects.mean()[1 - fit_intercept :], 0, atol=1e-12)
    with pytest.raises(ValueError, match="'firm' has the level 99 in row 0"):
        model.predict(X.assign(firm=99))
    model.set_params(handle_unknown="ignore")
    assert_allclose(model.predict(X.assign(firm=99)), expected - effects.firm)


def test_several_targets_and_thread_counts():
    X, y, _ = make_panel(30_000, (3000, 400, 5))
    Y, options = np.column_stack([y, np.sin(y)]), {"cov_type": "cluster", "groups": "firm"}
    model = LinearRegression(absorb=EFFECTS).fit(X, Y)
    with _threading.limit_to_one_thread():
        assert_array_equal(clone(model).fit(X, Y).predict(X), model.predict(X))
    single = clone(model).fit(X, Y[:, 1])
    assert_allclose(model.predict(X)[:, 1], single.predict(X), atol=1e-12)
    actual = pickle.loads(pickle.dumps(model.summary(X, Y, **options)))
    assert_allclose(actual.std_errors[1], single.summary(X, Y[:, 1], **options).std_errors)


def test_pipelines_sources_and_refits():
    X, y, _ = make_panel()
    model = LinearRegression(absorb=[0, 2, 3])
    pipeline = fastml.make_pipeline(fastml.StandardScaler(), clone(model)).fit(X.to_numpy(), y)
    expected = model.fit(X, y).predict(X)
    assert_allclose(pipeline.predict(X.to_numpy()), expected)
    scores = fastml.cross_val_score(model, X.to_numpy(), y, cv=[(np.arange(500), np.arange(99))])
    assert_allclose(scores, clone(model).fit(X[:500], y[:500]).score(X[:99], y[:99]))
    assert_allclose(model.predict(iter([X[:100], X[100:]])), expected)
    table = X.astype({"firm": "category"})
    batches = [(table[:100], y[:100]), (table[100:], y[100:])]
    assert_allclose(model.score(batches), model.score(X, y))
    assert not hasattr(model, "partial_fit")
    with pytest.raises(ValueError, match="absorb"):
        LinearRegression().merge(model)
    model.set_params(absorb=None).fit(X, y)
    assert_array_equal(model.predict(X), LinearRegression().fit(X, y).predict(X))
    assert not hasattr(model, "fixed_effects_")


def test_errors():
    X, y, _ = make_panel()
    model = LinearRegression(absorb=EFFECTS).fit(X, y)
    expected = model.predict(X)
    for call, error_type, message in [
        (lambda: LinearRegression(absorb=["plant"]).fit(X, y), ValueError, "absorb holds 'plant'"),
        (lambda: LinearRegression(absorb=[0.5]).fit(X, y), ValueError, "absorb"),
        (lambda: model.fit(X[EFFECTS], y), ValueError, "no regressor"),
        (lambda: model.fit(X.assign(b=np.inf), y), ValueError, "column 'b', row 0"),
        (lambda: model.fit(X, np.append(y[1:], np.nan)), ValueError, "y, row 599"),
        (lambda: model.fit(X, np.append(y[1:], np.nan), X.year + 0.0), ValueError, "y, row 599"),
        (lambda: model.fit(iter([(X, y)])), TypeError, "read only once"),
        (lambda: model.fit([(X, y, 0 * y)]), ValueError, "non-zero weight"),
        (lambda: model.fit([(X, y), (X.iloc[:, ::-1], y)]), ValueError, "earlier rows"),
        (lambda: model.summary([(X[:300], y[:300])], cov_type="HC1"), ValueError, "given to fit"),
        (lambda: model.compute_influence([X], y), TypeError, "in memory"),
        (lambda: model.predict(X.drop(columns="firm")), ValueError, "feature names"),
        (lambda: model.summary(X, y[::-1], cov_type="HC1"), ValueError, "given to fit"),
    ]:
        with pytest.raises(error_type, match=message):
            call()
    assert_array_equal(model.predict(X), expected)
