"""HuberRegressor and QuantileRegressor against their optimality conditions and their peers."""

import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import linear_model
from sklearn.base import clone
from sklearn.datasets import load_diabetes
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import HuberRegressor, QuantileRegressor
from fastml.objectives import QuantileLoss, ScaledHuberLoss

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
for_each_model = pytest.mark.parametrize(
    "model",
    [HuberRegressor(alpha=0), QuantileRegressor(quantile=0.8, alpha=0)],
    ids=["huber", "quantile"],
)


def make_data(n=300, d=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, X @ np.linspace(1, 2, d) + 3 + rng.standard_t(2, n), rng.uniform(0.1, 3, n)


def compute_objective(model, X, y, weights=None):
    residuals, coef = y - model.predict(X), model.coef_
    if hasattr(model, "quantile"):
        losses = np.maximum(model.quantile * residuals, (model.quantile - 1) * residuals)
        return np.average(losses, weights=weights) + model.alpha * abs(coef).sum()
    z, epsilon = abs(residuals) / model.scale_, model.epsilon
    losses = model.scale_ * (1 + np.where(z < epsilon, z * z, 2 * epsilon * z - epsilon**2))
    return np.sum(losses * (1 if weights is None else weights)) + model.alpha * coef @ coef


def fit_peer(model, X, y, weights=None):
    peer = getattr(linear_model, type(model).__name__)()
    peer.set_params(**{name: getattr(model, name) for name in peer.get_params()})
    with warnings.catch_warnings(action="ignore"):
        return peer.fit(X, y, weights)


def assert_huber_optimality(model, X, y, weights):
    z = (y - model.predict(X)) / model.scale_
    clipped = z.clip(-model.epsilon, model.epsilon)
    gradient = (weights * clipped) @ X - model.alpha * model.coef_
    assert_allclose(gradient / (weights @ abs(X)), 0, atol=1e-6)
    assert abs(np.average(clipped, weights=weights)) * model.fit_intercept < 1e-6
    assert np.average(clipped**2, weights=weights) == pytest.approx(1, abs=1e-5)
    assert_array_equal(model.outliers_, abs(z) > model.epsilon)


@parametrize_with_checks([HuberRegressor(), QuantileRegressor()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("alpha", [0, 10])
@pytest.mark.parametrize("n", [300, 30_000])
def test_huber_meets_its_optimality_conditions(n, alpha, fit_intercept):
    X, y, weights = make_data(n, 20)
    weights[::7] = 0
    model = HuberRegressor(alpha=alpha, fit_intercept=fit_intercept).fit(X, y, weights)
    assert_huber_optimality(model, X, y, weights)


@pytest.mark.parametrize("loss", [QuantileLoss(0.2), ScaledHuberLoss(1.35, 0.7)])
def test_loss_derivatives_match_finite_differences(loss):
    (y, predictor), step = np.random.default_rng(0).normal(size=(2, 50)), 1e-4
    below, value, above = (loss.compute_value(y, predictor + k * step) for k in (-1, 0, 1))
    gradient, hessian = loss.compute_gradient_hessian(y, predictor)
    assert_allclose(gradient, (above - below) / (2 * step), atol=1e-9)
    assert_allclose(hessian, (above - 2 * value + below) / step**2, atol=1e-5)


def test_huber_matches_scikit_learn_on_standardized_data():
    X, y, weights = make_data()
    model = HuberRegressor(alpha=2.0).fit(X, y, weights)
    peer = fit_peer(model, X, y, weights)
    assert_allclose([*model.coef_, model.scale_], [*peer.coef_, peer.scale_], rtol=1e-4)
    assert_array_equal(model.outliers_, peer.outliers_)


def test_raw_units_of_a_real_table():
    X, y = load_diabetes(return_X_y=True, scaled=False)
    assert_huber_optimality(HuberRegressor().fit(X, 1e3 * y), X, 1e3 * y, np.ones(len(y)))
    model = QuantileRegressor(quantile=0.9, alpha=0.1).fit(X, y)
    assert_allclose(model.coef_, fit_peer(model, X, y).coef_, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.75])
def test_quantile_matches_statsmodels_on_engel_data(quantile):
    sm = pytest.importorskip("statsmodels.api")
    table = sm.datasets.engel.load_pandas().data
    expected = sm.QuantReg(table.foodexp, sm.add_constant(table.income)).fit(quantile).params
    model = QuantileRegressor(quantile=quantile, alpha=0).fit(table, "foodexp")
    assert_allclose([model.intercept_, *model.coef_], expected, rtol=1e-4)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.integers(1, 60),
    st.integers(1, 12),
    st.sampled_from([0.001, 0.2, 0.5, 0.97]),
    st.sampled_from([0, 0.01, 1]),
    st.booleans(),
    st.booleans(),
)
def test_objectives_are_no_higher_than_the_peers(n, d, quantile, alpha, has_ties, fit_intercept):
    X, y, weights = make_data(n, d, seed=n)
    X, y = (X.round(), y.round()) if has_ties else (X, y)
    options = {"alpha": alpha, "fit_intercept": fit_intercept}
    for model in HuberRegressor(**options), QuantileRegressor(quantile=quantile, **options):
        objective = compute_objective(model.fit(X, y, weights), X, y, weights)
        expected = compute_objective(fit_peer(model, X, y, weights), X, y, weights)
        assert objective <= expected * (1 + 1e-8) + 1e-8


@pytest.mark.parametrize("quantile", [0.002, 0.3, 0.99])
def test_tall_quantile_fit_is_an_optimal_vertex(quantile):
    X, y, weights = make_data(20_000, 6)
    residuals = y - QuantileRegressor(quantile=quantile, alpha=0).fit(X, y, weights).predict(X)
    A, is_basic = np.c_[X, np.ones(len(X))] * weights[:, None], abs(residuals) < 1e-10
    slopes = np.where(residuals > 0, quantile, quantile - 1) * ~is_basic
    multipliers = np.linalg.solve(A[is_basic].T, -slopes @ A)
    assert ((quantile - 1 <= multipliers) & (multipliers <= quantile)).all()


@for_each_model
@pytest.mark.parametrize("magnitude", [1e6, 1e15, 1e300])
@pytest.mark.parametrize("n", [300, 6000])
def test_outlier_magnitude_does_not_matter(model, n, magnitude):
    X, y, _ = make_data(n)
    signs = np.zeros(n)
    signs[::11], signs[1::13] = 1, -1
    expected = clone(model).fit(X, np.where(signs, 500 * signs, y)).predict(X)
    assert_allclose(
        model.fit(X, np.where(signs, magnitude * signs, y)).predict(X), expected, 0, 1e-6
    )


@for_each_model
def test_large_target_that_the_model_explains_is_not_clipped(model):
    X, y, _ = make_data()
    X, y = np.c_[X, np.arange(len(X)) == 5], np.where(np.arange(len(X)) == 5, 1e8, y)
    assert model.fit(X, y).predict(X)[5] == pytest.approx(1e8, rel=1e-9)


@for_each_model
@pytest.mark.parametrize("unit", [1e-150, 1, 1e150])
def test_offsets_units_and_redundant_columns(model, unit):
    X, y, _ = make_data()
    X, y = (X * 1024).round() / 1024, (y * 1024).round() / 1024  # so that the offsets are exact
    expected = clone(model).fit(X, y).predict(X)
    raw = np.c_[X * [2.0**30, 1, 2.0**-30, 1] + [0, 1e12, 0, 0], X[:, 3], np.full(len(X), 0.1)]
    model.fit(raw, (y + 1e6) * unit)
    assert_allclose(model.predict(raw) / unit - 1e6, expected, atol=1e-6)
    assert model.coef_[3] == pytest.approx(model.coef_[4], abs=0, rel=1e-6)
    assert model.coef_[5] == 0


@for_each_model
@pytest.mark.parametrize("outlier_count", [0, 30])
@pytest.mark.parametrize("slope", [0, 2])
def test_exact_fit_is_recovered(model, slope, outlier_count):
    X = make_data()[0]
    is_outlier = np.arange(len(X)) < outlier_count
    model.fit(X, slope * X[:, 0] + 7 - 50 * is_outlier)
    assert_allclose([*model.coef_, model.intercept_], [slope, 0, 0, 0, 7], atol=1e-9)
    assert_array_equal(getattr(model, "outliers_", is_outlier), is_outlier)


@pytest.mark.parametrize(("n", "d", "epsilon"), [(400, 5, 1.0), (150, 100, 1.35)])
def test_huber_with_zero_scale_is_the_median_fit(n, d, epsilon):
    X, y, _ = make_data(n, d)
    model = HuberRegressor(epsilon=epsilon, alpha=0).fit(X, y)
    assert model.scale_ < 1e-8
    assert_allclose(model.coef_, fit_peer(QuantileRegressor(alpha=0), X, y).coef_, atol=1e-7)


@for_each_model
@pytest.mark.parametrize("n", [300, 6000])
@pytest.mark.parametrize("form", ["sparse", "table", "stream", "dask"])
def test_input_forms_give_the_same_model(model, form, n):
    X, y, weights = make_data(n)
    codes, y[::50] = np.arange(n) % 3, 1e20
    dense = np.c_[X, codes == 1, codes == 2]
    expected = clone(model).fit(dense, y, weights)
    if form == "sparse":
        model.fit(sparse.csr_array(dense), y, weights)
    elif form == "table":
        table = pytest.importorskip("pandas").DataFrame(X, columns=list("abcd"))
        model.fit(table.assign(group=np.array(list("uvw"))[codes], y=y), "y", weights)
    elif form == "stream":
        model.fit([(dense[i], y[i], weights[i]) for i in np.array_split(np.arange(n), 3)])
    else:
        da = pytest.importorskip("dask.array")
        model.fit(*(da.from_array(a, (n // 3, *a.shape[1:])) for a in (dense, y, weights)))
    assert_allclose(model.coef_, expected.coef_, atol=1e-6)
    assert_array_equal(getattr(model, "outliers_", None), getattr(expected, "outliers_", None))


@pytest.mark.parametrize("d", [1, 2, 3, 5, 9, 17])
def test_huber_kernels_cover_every_remainder(d):
    for n in range(40, 49):
        X, y, weights = make_data(n, d)
        for matrix in X, np.asfortranarray(X), sparse.csr_array(X):
            model = HuberRegressor(epsilon=2).fit(matrix, y, weights)
            assert_huber_optimality(model, X, y, weights)


@pytest.mark.parametrize("unit", [1, 1e7])
def test_huber_interpolates_wide_data_with_the_minimum_norm(unit):
    X, y, _ = make_data(20, 60)
    X[:, 0] *= unit
    model = HuberRegressor().fit(X, y)
    assert_allclose(
        model.coef_, np.linalg.pinv(X - X.mean(axis=0), 1e-13) @ (y - y.mean()), atol=1e-6
    )
    assert not model.outliers_.any()


def test_huber_converges_with_many_rare_levels():
    rng = np.random.default_rng(0)
    codes = np.minimum(rng.zipf(1.3, 600), 150) - 1
    X, y = np.eye(150)[codes], 5 * rng.normal(size=150)[codes] + rng.standard_t(1, 600)
    model = HuberRegressor().fit(X, y)
    clipped = ((y - model.predict(X)) / model.scale_).clip(-1.35, 1.35)
    assert_allclose(clipped @ X, model.alpha * model.coef_, atol=5e-3)


def test_huber_warm_start_resumes_at_the_optimum():
    X, y, _ = make_data()
    model = HuberRegressor(warm_start=True).fit(X, 1e4 * y + 1e7)
    assert model.n_iter_ > 1
    assert model.fit(X, 1e4 * y + 1e7).n_iter_ == 1


@pytest.mark.parametrize(
    "model", [HuberRegressor(max_iter=2), QuantileRegressor(solver_options={"maxiter": 2})]
)
def test_iteration_limit_warns(model):
    with pytest.warns(ConvergenceWarning, match="reached max_iter at iteration 2"):
        model.fit(*make_data()[:2])


@for_each_model
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nonfinite_values_are_located(model, value):
    X, y, _ = make_data(20_000)
    with pytest.raises(ValueError, match="y, row 21"):
        model.fit(X, np.where(np.arange(len(y)) == 21, value, y))
    X[19, 2] = value
    with pytest.raises(ValueError, match="X, column 2, row 19"):
        model.fit(X, y)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (HuberRegressor(epsilon=0.5), "epsilon"),
        (QuantileRegressor(quantile=1), "quantile"),
        (QuantileRegressor(solver_options=3), "solver_options"),
    ],
)
def test_invalid_parameter_is_named(model, name):
    with pytest.raises(ValueError, match=name):
        model.fit(*make_data()[:2])
