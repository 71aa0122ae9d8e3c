"""Generalized linear models against their optimality conditions, statsmodels and scikit-learn."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import datasets, linear_model
from sklearn.base import clone, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import (
    GammaRegressor,
    HuberRegressor,
    LogisticRegression,
    PoissonRegressor,
    TweedieRegressor,
)
from fastml.solvers.newton.objective import RowObjective

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")

MODELS = {
    "binary": LogisticRegression(),
    "multinomial": LogisticRegression(),
    "poisson": PoissonRegressor(alpha=0.01),
    "gamma": GammaRegressor(alpha=0.01),
    "compound": TweedieRegressor(power=1.5, alpha=0.01),
    "inverse_gaussian": TweedieRegressor(power=3, alpha=0.01),
    "normal": TweedieRegressor(alpha=0.01),
    "normal_log": TweedieRegressor(link="log", alpha=0.01),
    "gamma_identity": TweedieRegressor(power=2, link="identity", alpha=0.01),
}
MAIN_FAMILIES = ["binary", "multinomial", "poisson"]


def make_problem(family, n=300, d=5, seed=0, **parameters):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    predictor = X[:, :4] @ np.array([0.6, -0.4, 0.2, 0.1])[:d]
    if family == "binary":
        y = (predictor + rng.logistic(size=n) > 0.3).astype(int)
    elif family == "multinomial":
        y = (np.outer(predictor, [0, 1, -1]) + rng.gumbel(size=(n, 3))).argmax(axis=1)
    elif family in ("poisson", "compound"):
        y = rng.poisson(np.exp(predictor + 0.5))
    else:
        y = rng.gamma(8, (5 + predictor) / 8)
    return clone(MODELS[family]).set_params(**parameters), X, y


def predict_mean(model, X, **arguments):
    return (model.predict_proba if is_classifier(model) else model.predict)(X, **arguments)


def assert_optimal(model, X, y, weights=None, offset=None, tolerance=1e-7):
    """Check the subgradient of the documented objective, relative to the sizes of its terms."""
    mean = predict_mean(model, X, offset=offset)
    X = X.toarray() if sparse.issparse(X) else np.asarray(X, float)
    weights = np.ones(len(y)) if weights is None else weights
    coef, alpha = np.atleast_2d(model.coef_), model.alpha
    if is_classifier(model):
        is_label = np.asarray(y)[:, None] == model.classes_
        errors = np.where(is_label, 0, mean).sum(axis=1, keepdims=True)  # 1 - p, in full precision
        residuals = np.where(is_label, -errors, mean)[:, -len(coef) :]
    else:
        power = getattr(model, "power", 1 if isinstance(model, PoissonRegressor) else 2)
        link = getattr(model, "link", "log")
        has_log_link = link == "log" or (link == "auto" and power > 0)
        residuals = ((mean - y) * mean ** (has_log_link - power))[:, None]
        alpha *= weights.sum()
    residuals = residuals * weights[:, None]
    if model.fit_intercept:
        X = X - np.median(X, axis=0)
        assert (abs(residuals.sum(axis=0)) <= tolerance * abs(residuals).sum()).all()
    gradient, l1 = residuals.T @ X + alpha * (1 - model.l1_ratio) * coef, alpha * model.l1_ratio
    violation = np.where(coef == 0, abs(gradient) - l1, abs(gradient + l1 * np.sign(coef)))
    assert (violation <= tolerance * (abs(residuals).sum(axis=1) @ abs(X))).all()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks(
    [LogisticRegression(), PoissonRegressor(), GammaRegressor(), TweedieRegressor(power=1.5)]
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("parameters", [{}, {"alpha": 0}])
def test_coefficients_and_scores_match_scikit_learn(family, parameters):
    model, X, y = make_problem(family, **parameters)
    weights = np.random.default_rng(1).uniform(0, 2, len(y))
    peer = getattr(linear_model, type(model).__name__)(solver="newton-cholesky", tol=1e-12)
    shared = {k: v for k, v in model.get_params().items() if k in ("alpha", "power", "link")}
    peer.set_params(**shared).fit(X, y, weights)
    model.fit(X, y, weights)
    assert_allclose(model.coef_, peer.coef_, atol=2e-7)
    assert_allclose(model.intercept_, peer.intercept_, atol=2e-7)
    assert_allclose(predict_mean(model, X), predict_mean(peer, X), rtol=1e-6)
    if family != "normal_log":  # for which scikit-learn's loss omits the term in y alone
        assert model.score(X, y, weights) == pytest.approx(peer.score(X, y, weights), rel=1e-6)


@pytest.mark.parametrize(
    ("dataset", "model", "family"),
    [
        ("fair", LogisticRegression(), lambda f: f.Binomial()),
        ("randhie", PoissonRegressor(), lambda f: f.Poisson()),
        ("scotland", GammaRegressor(), lambda f: f.Gamma(f.links.Log())),
        ("randhie", TweedieRegressor(power=1.4), lambda f: f.Tweedie(var_power=1.4)),
    ],
)
def test_real_tables_match_statsmodels(dataset, model, family):
    sm = pytest.importorskip("statsmodels.api")
    data = getattr(sm.datasets, dataset).load_pandas()
    X, y = data.exog, (data.endog > 0) * 1 if is_classifier(model) else data.endog
    offset = np.sin(np.arange(len(y))) / 10
    peer = sm.GLM(y, sm.add_constant(X), family(sm.families), offset=offset).fit(tol=1e-13)
    model = clone(model).set_params(alpha=0).fit(X, y, offset=offset)
    assert_allclose(np.append(model.intercept_, model.coef_), peer.params, rtol=1e-6)
    statistics = pickle.loads(pickle.dumps(model))._statistics
    assert statistics.deviance == pytest.approx(peer.deviance, rel=1e-9)
    assert statistics.null_deviance == pytest.approx(peer.null_deviance, rel=1e-7)
    assert statistics.pearson_chi2 == pytest.approx(peer.pearson_chi2, rel=1e-6)
    errors = np.linalg.norm(statistics.loadings[0, :-1], axis=1) * peer.scale**0.5
    assert_allclose(errors, peer.bse[1:], rtol=1e-6)
    if not is_classifier(model):
        expected = 1 - peer.deviance / peer.null_deviance
        assert model.score(X, y, offset=offset) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("n", [300, 20_000])
def test_units_offsets_and_redundant_columns_do_not_change_the_fit(family, n):
    model, X, y = make_problem(family, n, alpha=0)
    X = np.round(X * 64) / 64
    raw = np.column_stack([X * [1e-9, 1, 1e12, 1, 1] + [0, 2**40, 0, 0, 0], np.full(n, 7), X[:, 3]])
    expected, actual = clone(model).fit(X, y), model.fit(raw, y)
    assert_allclose(predict_mean(actual, raw), predict_mean(expected, X), rtol=1e-6)
    assert not actual.coef_[..., 5].any()
    assert_allclose(actual.coef_[..., 6], expected.coef_[..., 3] / 2, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("load", [datasets.load_breast_cancer, datasets.load_wine])
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_raw_units_converge_under_defaults(load, l1_ratio, fit_intercept):
    X, y = load(return_X_y=True)
    model = LogisticRegression(l1_ratio=l1_ratio, fit_intercept=fit_intercept)
    assert_optimal(model.fit(X, y), X, y)


def test_ill_conditioned_columns_match_an_orthogonal_basis():
    model, X, y = make_problem("poisson", alpha=0)
    powers = np.vander(X[:, 0] + 30, 6)[:, :-1]
    basis = np.polynomial.chebyshev.chebvander(X[:, 0] / 3, 5)[:, 1:]
    expected = clone(model).fit(basis, y).predict(basis)
    assert_allclose(model.fit(powers, y).predict(powers), expected, rtol=1e-5)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    family=st.sampled_from(sorted(MODELS.keys() - {"gamma_identity"})),
    n=st.integers(30, 90),
    d=st.integers(1, 19),
    l1_ratio=st.sampled_from([0, 0.3, 1]),
    fit_intercept=st.booleans(),
    convert=st.sampled_from([np.asarray, np.asfortranarray, sparse.csr_array, pd.DataFrame]),
)
def test_optimality_conditions(family, n, d, l1_ratio, fit_intercept, convert):
    model, X, y = make_problem(family, n, d, n, l1_ratio=l1_ratio, fit_intercept=fit_intercept)
    rng = np.random.default_rng(d)
    weights = rng.integers(0, 4, n) * 0.7
    offset = None if family == "multinomial" else rng.normal(size=n) / 4
    model.fit(convert(X), y, weights, offset=offset)
    assert_optimal(model, X, y, weights, offset, 1e-6)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
@pytest.mark.parametrize("l1_ratio", [0, 0.01, 1])
@pytest.mark.parametrize("is_sparse", [False, True])
def test_wide_data(family, l1_ratio, is_sparse):
    model, X, y = make_problem(family, 80, 3000, l1_ratio=l1_ratio)
    if is_sparse:
        X = sparse.csr_array(X * (abs(X) > 1.5))
    else:
        X[:, 7:10] = X[:, 7:10] * [1e3, 1e-3, 1] + [0, 0, 1e6]
    assert_optimal(model.fit(X, y), X, y, tolerance=1e-6)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_large_sparse_data_takes_hessian_free_steps(family):
    model, _, y = make_problem(family, 3000)
    X = sparse.random_array((3000, 9000), density=0.002, rng=0, format="csr")
    assert_optimal(model.fit(X, y), X, y, tolerance=1e-6)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_wide_data_with_nan_raises(l1_ratio):
    model, X, y = make_problem("binary", 40, 1500, l1_ratio=l1_ratio)
    X[3, 9] = np.nan
    with pytest.raises(ValueError, match="column 9, row 3"):
        model.fit(X, y)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_rare_columns_that_a_sample_misses_converge(family):
    model, X, y = make_problem(family, 30_000, alpha=0)
    rows = np.concatenate([np.flatnonzero(y == label)[1:3] for label in np.unique(y)[:3]])
    X = np.column_stack([X, np.isin(np.arange(len(y)), rows)])
    assert_optimal(model.fit(X, y), X, y, tolerance=1e-6)


def test_large_counts_and_exposures():
    rng = np.random.default_rng(0)
    X, offset = rng.normal(size=(500, 3)), rng.uniform(-10, 20, 500)
    y = rng.poisson(np.exp(X @ [3, -1, 0] + offset))
    model = PoissonRegressor(alpha=0).fit(X, y, offset=offset)
    assert_allclose(model.coef_, [3, -1, 0], atol=1e-4)
    assert_optimal(model, X, y, offset=offset, tolerance=1e-6)


@pytest.mark.parametrize("family", ["poisson", "gamma", "compound", "normal"])
def test_constant_and_exact_targets(family):
    model, X, _ = make_problem(family, alpha=0)
    assert_allclose(model.fit(X, np.full(len(X), 0.3)).predict(X), 0.3, rtol=1e-12)
    y = 5 + X[:, 0] if family == "normal" else np.exp(X[:, 0])
    assert_allclose(model.fit(X, y).predict(X), y, rtol=1e-9)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_float32_and_warm_start(family):
    model, X, y = make_problem(family)
    expected = clone(model).fit(X, y)
    assert model.fit(X.astype(np.float32), y).coef_.dtype == np.float32
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)
    model.set_params(warm_start=True).fit(X, y)
    assert model.n_iter_ <= 2 < expected.n_iter_ or family == "multinomial"
    assert_allclose(model.coef_, expected.coef_, atol=1e-8)


@pytest.mark.parametrize("family", ["binary", "multinomial"])
@pytest.mark.parametrize("class_weight", ["balanced", {"a": 3.0}])
def test_string_labels_and_class_weights(family, class_weight):
    model, X, codes = make_problem(family, class_weight=class_weight)
    y, weights = np.array(["c", "a", "b"])[codes], 1 + (X[:, 0] > 0) * 2.0
    peer = linear_model.LogisticRegression(class_weight=class_weight, solver="newton-cg", tol=1e-11)
    assert_allclose(model.fit(X, y, weights).coef_, peer.fit(X, y, weights).coef_, atol=1e-7)
    assert_array_equal(model.predict(X), peer.predict(X))


def fit_with_separation(model, X, y):
    with pytest.warns(ConvergenceWarning, match="separation") as records:
        model.set_params(alpha=0).fit(pd.DataFrame(X, columns=list("abcde")), y)
    assert len(records) == 1
    return str(records[0].message)


@pytest.mark.parametrize("n", [100, 20_000])
def test_perfect_separation_names_the_columns(n):
    model, X, _ = make_problem("binary", n)
    message = fit_with_separation(model, X, X[:, 2] > 0.2)
    assert message.startswith("Perfect separation")
    assert "the column 'c' of X" in message
    assert "columns 'd', 'a' of X" in fit_with_separation(model, X, X[:, 0] < 2 * X[:, 3])


@pytest.mark.parametrize("family", MAIN_FAMILIES)
@pytest.mark.parametrize("n", [300, 20_000])
@pytest.mark.parametrize("is_reference", [False, True])
def test_quasi_separation_names_the_column(family, n, is_reference):
    model, X, y = make_problem(family, n)
    is_separated = np.isin(np.arange(n), np.flatnonzero(y == 0)[:5])
    X[:, 4] = is_separated != is_reference
    message = fit_with_separation(model, X, y)
    assert message.startswith("Quasi-separation")
    assert "the column 'e' of X" in message
    expected = clone(model).fit(X[~is_separated, :4], y[~is_separated])
    assert_allclose(model.coef_[..., :4], expected.coef_, atol=1e-6)


@pytest.mark.parametrize("magnitude", [1e3, 1e6, 1e9, 1e12])
def test_an_outlier_is_not_separation(magnitude):
    model, X, y = make_problem("binary", alpha=0)
    expected = clone(model).fit(X[1:], y[1:])
    X[0, 0], y[0] = magnitude, 1
    assert_allclose(model.fit(X, y).coef_, expected.coef_, atol=1e-6)


def test_counts_of_zero_name_the_intercept():
    model, X, y = make_problem("poisson")
    with pytest.warns(ConvergenceWarning, match="by the intercept"):
        assert model.fit(X, 0 * y).predict(X).max() < 1e-12


@pytest.mark.parametrize("family", ["inverse_gaussian", "normal_log"])
def test_nonconvex_families_converge_on_a_poor_fit(family):
    model, X, y = make_problem(family, 2000, fit_intercept=False)
    assert_optimal(model.fit(X, 1e3 * y), X, 1e3 * y)


@pytest.mark.parametrize("scale", [1e4, 1e8])
def test_a_penalty_gives_separable_data_an_optimum(scale):
    model, X, _ = make_problem("binary")
    X *= scale
    assert_optimal(model.fit(X, y := X[:, 0] > 0), X, y, tolerance=1e-5)


def test_max_iter_warns():
    model, X, y = make_problem("poisson", max_iter=1)
    with pytest.warns(ConvergenceWarning, match="reached max_iter at iteration 1"):
        model.fit(X, y)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (PoissonRegressor(), {"y": [1, -2, 0]}, "out of the valid range.*row 1 is -2"),
        (GammaRegressor(), {"y": [1, 2, 0]}, "must be positive.*row 2 is 0"),
        (PoissonRegressor(), {"y": [1, np.nan, 0]}, "NaN.*y, row 1"),
        (PoissonRegressor(), {"offset": [0, 0, -np.inf]}, "infinity: offset, row 2"),
        (PoissonRegressor(), {"offset": [0, 0]}, "offset has 2"),
        (PoissonRegressor(), {"X": [[0], [np.nan], [1]]}, "NaN.*column 0, row 1"),
        (LogisticRegression(), {"y": [0, 1, 2], "offset": [1, 2, 3]}, "each of the 3 classes"),
        (LogisticRegression(), {"sample_weight": [1, 0, 1]}, "only one class: 1"),
        (LogisticRegression(), {"y": [0.5, 1, 1]}, "Unknown label type"),
        (LogisticRegression(class_weight={7: 1}), {}, "not in class_weight"),
        (TweedieRegressor(power=1, link="identity", fit_intercept=False), {}, "identity link"),
    ],
)
def test_invalid_input(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": [[0.0], [1.0], [2.0]], "y": [1, 2, 1]} | arguments)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_thread_count_does_not_change_the_bits(family):
    from fastml._threading import limit_to_one_thread

    model, X, y = make_problem(family, 30_000, 9)
    with limit_to_one_thread():
        expected = clone(model).fit(X, y).coef_
    assert_array_equal(model.fit(X, y).coef_, expected)


def make_table(family, n=400):
    model, X, y = make_problem(family, n)
    levels = np.array(["u", "v", "w"])[(X[:, 1] > -0.5) * 1 + (X[:, 1] > 0.5)]
    labels = np.array(["c", "a", "b"])[y] if is_classifier(model) else y
    table = pd.DataFrame({"x": X[:, 0], "level": levels, "w": abs(X[:, 2]), "y": labels})
    offset = None if family == "multinomial" else "o"
    return model, table.assign(o=X[:, 3] / 3) if offset else table, offset


@pytest.mark.parametrize("family", MAIN_FAMILIES)
@pytest.mark.parametrize("alpha", [0, 0.1])
def test_raw_table_matches_its_encoding(family, alpha):
    model, table, offset = make_table(family)
    table.loc[7, "x"] = np.nan
    rows = table.dropna()
    X = pd.get_dummies(rows[["x", "level"]], drop_first=not alpha).to_numpy(float)
    values = offset and rows[offset].to_numpy()
    expected = clone(model).set_params(alpha=alpha).fit(X, rows["y"], rows["w"], offset=values)
    model.set_params(alpha=alpha, missing="drop").fit(table, "y", "w", offset=offset)
    assert_allclose(model.coef_, expected.coef_, atol=1e-7)
    assert_allclose(predict_mean(model, rows), predict_mean(expected, X, offset=values), rtol=1e-6)
    assert model.score(table, "y") == pytest.approx(expected.score(X, rows["y"], offset=values))
    if offset:
        assert_allclose(predict_mean(model, rows, offset=0), predict_mean(expected, X), rtol=1e-6)
        with pytest.raises(ValueError, match="offset names the column 'o'"):
            model.predict(rows.drop(columns="o"))


@pytest.mark.parametrize("family", MAIN_FAMILIES)
@pytest.mark.parametrize("parameters", [{"alpha": 0}, {"l1_ratio": 0.5}])
@pytest.mark.parametrize("source_type", ["stream", "dask"])
def test_sources_match_memory(family, parameters, source_type):
    model, table, offset = make_table(family)
    table = table.sort_values("y", ignore_index=True)  # so that a batch lacks classes
    if is_classifier(model):
        model.set_params(class_weight="balanced")
    source = [table[:90], table[90:91], table[91:]]
    if source_type == "dask":
        source = pytest.importorskip("dask.dataframe").from_pandas(table, 2)
    expected = clone(model.set_params(**parameters)).fit(table, "y", "w", offset=offset)
    model.fit(source, "y", "w", offset=offset)
    assert_allclose(model.coef_, expected.coef_, atol=1e-7)
    assert_allclose(np.asarray(predict_mean(model, source)), predict_mean(expected, table), 1e-6)
    assert model.score(source, "y", "w") == pytest.approx(expected.score(table, "y", "w"))
    if not model.alpha:
        assert model._statistics.deviance == pytest.approx(expected._statistics.deviance)


def test_offset_arrays_and_redundant_columns_in_sources():
    da = pytest.importorskip("dask.array")
    model, X, y = make_problem("poisson", alpha=0)
    X[:, 4], offset = X[:, 0], X[:, 4] / 2
    expected = clone(model).fit(X, y, offset=offset).coef_
    batches = [(X[:100], y[:100]), (X[100:], y[100:])]
    assert_allclose(model.fit(batches, offset=offset).coef_, expected, atol=1e-8)
    model.fit(da.from_array(X, (170, 5)), y, offset=da.from_array(offset, 70))
    assert_allclose(model.coef_, expected, atol=1e-8)
    with pytest.raises(TypeError, match="can be read only once"):
        model.fit(iter(batches))


@pytest.mark.parametrize("is_stream", [False, True])
def test_diverging_mean_warns(is_stream):
    model, X, y = make_problem("inverse_gaussian", n=60, d=2, alpha=0, fit_intercept=False)
    X[:, 1] = np.exp(4 * X[:, 1])
    with pytest.warns(ConvergenceWarning, match="fitted mean of some training rows"):
        model.fit([(X[:30], y[:30]), (X[30:], y[30:])]) if is_stream else model.fit(X, y)
    assert (X @ model.coef_).max() > 100
    assert_optimal(model.set_params(fit_intercept=True).fit(X, y), X, y)


@pytest.mark.parametrize("form", ["dense", "sparse", "stream"])
@pytest.mark.parametrize("cls", [LogisticRegression, PoissonRegressor, HuberRegressor])
def test_column_whose_squares_underflow_raises(cls, form):
    _, X, y = make_problem("binary")

    def fit_scaled(scale):
        values = X * [1, scale, 1, 1, 1]
        arguments = {"sparse": (sparse.csr_array(values), y), "stream": ([(values, y)],)}
        return cls(alpha=0).fit(*arguments.get(form, (values, y)))

    with pytest.raises(ValueError, match=r"column 1 .* too small"):
        fit_scaled(1e-200)
    assert fit_scaled(0).coef_.flat[1] == 0


@pytest.mark.parametrize("family", MAIN_FAMILIES)
@pytest.mark.parametrize("kind", ["independent", "correlated", "raw_units"])
def test_hessian_is_skipped_only_if_its_diagonal_suffices(family, kind, monkeypatch):
    model, X, y = make_problem(family, n=2000, d=20)
    X = {"independent": X, "correlated": X.cumsum(axis=1), "raw_units": X * 1e6}[kind]
    calls, compute_terms = [], RowObjective.compute_hessian_terms
    monkeypatch.setattr(RowObjective, "estimate_costs", lambda _: (1e6, 3e7))
    monkeypatch.setattr(
        RowObjective, "compute_hessian_terms", lambda self: calls.append(1) or compute_terms(self)
    )
    assert_optimal(model.fit(X, y), X, y)
    assert bool(calls) == (kind != "independent")


def test_summary_after_separation_does_not_ask_to_remove_a_penalty():
    with pytest.warns(ConvergenceWarning, match="separation"):
        model = LogisticRegression(alpha=0).fit([[0], [1], [2], [3]], [0, 0, 1, 1])
    with pytest.raises(ValueError, match="Drop or merge the columns"):
        model.summary()


@pytest.mark.parametrize("family", MAIN_FAMILIES)
@pytest.mark.parametrize(
    "convert", [np.float32, np.int16, np.asfortranarray, pd.DataFrame, sparse.csr_array]
)
def test_working_set_gives_the_same_model_for_any_storage(family, convert):
    model, X, y = make_problem(family, 100, 200, l1_ratio=1)
    X = (2 * X).round()
    assert_allclose(clone(model).fit(convert(X), y).coef_, model.fit(X, y).coef_, 1e-4, 1e-6)


@pytest.mark.parametrize("n", [203, 12_001])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array, lambda X: np.array_split(X, 3)])
def test_multinomial_offset_acts_as_a_known_part_of_the_coefficients(convert, n):
    rng = np.random.default_rng(0)
    X, known = rng.normal(size=(n, 2)), rng.normal(size=(2, 3))
    y, weights = (X @ known + rng.gumbel(size=(n, 3))).argmax(axis=1), rng.uniform(0.5, 2, n)
    offset = X @ known + [20, 0, -20]
    expected = LogisticRegression(alpha=0).fit(X, y, weights)
    model = LogisticRegression(alpha=0).fit(convert(X), y, weights, offset=offset)
    assert_allclose(model.coef_ + (known.T - known.T.mean(axis=0)), expected.coef_, atol=1e-6)
    assert_allclose(model.predict_proba(X, offset=offset), expected.predict_proba(X), atol=1e-6)
    assert_allclose(
        model.summary(convert(X), y, weights, offset=offset, cov_type="HC1").std_errors,
        expected.summary(X, y, weights, cov_type="HC1").std_errors,
        rtol=1e-5,
    )


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(
    ("model", "offset"),
    [(PoissonRegressor(alpha=0), "a"), (LogisticRegression(alpha=0), ["a", "b", "c"])],
)
def test_missing_drop_excludes_rows_with_a_missing_offset(model, offset, is_stream):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(90, 4)), columns=[*"abcx"])
    table["y"] = rng.integers(3, size=90)
    table.loc[[0, 50], "a"] = table.loc[7, "x"] = np.nan
    complete, data = table.dropna(), [table[:1], table[1:40], table[40:]] if is_stream else table
    expected = clone(model).fit(complete, "y", offset=offset)
    model = clone(model).set_params(missing="drop").fit(data, "y", offset=offset)
    assert model.n_samples_dropped_ == 3
    assert_allclose(model.coef_, expected.coef_, atol=1e-8)
    assert model.score(data, "y") == pytest.approx(expected.score(complete, "y"))
    assert_allclose(
        *(
            fit.summary(rows, "y", cov_type="HC0").std_errors
            for fit, rows in [(model, data), (expected, complete)]
        )
    )
    predicted = model.predict(table).astype(float)
    assert_array_equal(np.flatnonzero(np.isnan(predicted)), [0, 7, 50])
    assert_allclose(predicted[complete.index], expected.predict(complete))


@pytest.mark.parametrize("kind", ["regular", "collinear", "shifted"])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    "model", [LogisticRegression(alpha=0.2, l1_ratio=1), PoissonRegressor(alpha=1e-3, l1_ratio=0.7)]
)
def test_l1_fit_of_wide_sparse_data_is_optimal(model, fit_intercept, kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 900)) * (rng.random((400, 900)) < 0.03)
    y, weights = (X[:, :200].sum(axis=1) > rng.logistic(size=400)) * 1, rng.integers(0, 3, 400)
    if kind == "collinear":  # on which coordinate descent is slow
        X[:, :20] += 30 * rng.normal(size=(400, 1))
    if kind == "shifted":
        X[:, 0], X[:, 1], X[:, 2] = X[:, 0] + 1e6 * fit_intercept, 1, X[:, 3]
    model = clone(model).set_params(fit_intercept=fit_intercept)
    coef = model.fit(sparse.csr_array(X), y, weights).coef_.ravel()
    mean = model.predict_proba(X)[:, 1] if is_classifier(model) else model.predict(X)
    alpha, residuals = model.alpha * (is_classifier(model) or weights.sum()), weights * (y - mean)
    descent = residuals @ (X - fit_intercept * X.mean(axis=0)) / alpha - (1 - model.l1_ratio) * coef
    violations = abs(descent - model.l1_ratio * np.sign(coef)) - model.l1_ratio * (coef == 0)
    assert np.count_nonzero(coef) > 128
    assert violations.max() < 1e-4
    assert abs(residuals.sum()) * fit_intercept < 1e-5
