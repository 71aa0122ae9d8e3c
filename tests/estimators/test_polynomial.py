"""PolynomialRegression against NIST, 150-digit arithmetic and scikit-learn's pipeline."""

import tracemalloc

import mpmath as mp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from forms import FORMS, make_integer_matrix
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, TimeSeriesSplit
from sklearn.preprocessing import PolynomialFeatures
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import PolynomialRegression


@parametrize_with_checks([PolynomialRegression(), PolynomialRegression([1, 2], alpha=0.1, cv=2)])
def test_estimator_checks(estimator, check):
    check(estimator)


def fit_exactly(X, y, degree, alpha=0, w=None, intercept=True):
    """Return the coefficients and a prediction function, computed with 150 digits."""
    powers = PolynomialFeatures(degree, include_bias=intercept).fit(X).powers_.tolist()

    def make_design(X):
        rows = [list(map(mp.mpf, row)) for row in X.tolist()]
        return np.array([[mp.fprod(map(pow, row, p)) for p in powers] for row in rows])

    def predict(X):
        with mp.workdps(150):
            return (make_design(X) @ coef).astype(float)

    with mp.workdps(150):
        A = make_design(X)
        weighted = A.T if w is None else A.T * w
        gram = weighted @ A + np.diag([alpha * any(p) for p in powers])
        coef = np.array(list(mp.lu_solve(mp.matrix(gram.tolist()), (weighted @ y).tolist())))
    return coef.astype(float), predict


def get_parameters(model):
    return np.r_[model.intercept_, model.coef_] if model.fit_intercept else model.coef_


def make_data(n, d, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, np.sin(X.sum(1)) + 0.1 * rng.normal(size=n), rng.uniform(0.5, 2, n)


@pytest.mark.parametrize(
    "name",
    ["Filip", "Norris", "Pontius", "NoInt1", "NoInt2", *(f"Wampler{k}" for k in range(1, 6))],
)
def test_nist_from_raw_x(nist, name):
    data = nist("linear", name)
    model = PolynomialRegression(data["degree"], fit_intercept=data["intercept"])
    model.fit(data["x"], data["y"])
    assert_allclose(get_parameters(model), np.array(data["certified_params"], float), rtol=1e-11)
    errors = np.array(data["certified_std_errors"], float)
    assert_allclose(model.summary().std_errors, errors, rtol=1e-11, atol=0 if errors[0] else 1e-9)


@given(
    st.integers(1, 3), st.integers(1, 3), st.sampled_from([0, 0.3]), st.booleans(), st.booleans()
)
def test_matches_least_squares_on_monomials(d, degree, alpha, intercept, weighted):
    X, y, w = make_data(61, d)
    w = w if weighted else np.ones(len(y))
    features = PolynomialFeatures(degree, include_bias=intercept)
    A, Y = features.fit_transform(X + 0.5), np.c_[y, y**2]
    penalty = alpha * np.diag(features.powers_.any(axis=1))
    expected = np.linalg.solve(A.T * w @ A + penalty, A.T * w @ Y).T
    model = PolynomialRegression(degree, alpha=alpha, fit_intercept=intercept)
    model.fit(X + 0.5, Y, w if weighted else None)
    assert_allclose(model.coef_, expected[:, int(intercept) :], atol=1e-9)
    assert_allclose(model.intercept_, expected[:, 0] * intercept, atol=1e-9)
    assert_allclose(model.predict(X + 0.5), A @ expected.T, atol=1e-9)
    assert_array_equal(model.powers_, features.powers_[int(intercept) :])


@pytest.mark.parametrize("alpha", [0, 1e-3])
@pytest.mark.parametrize(
    ("offset", "scale", "degree", "intercept"),
    [
        ([1.7e9], [1e3], 4, True),
        ([1.7e12], [1e3], 5, True),
        ([1.7e9], [1e3], 3, False),
        ([2020, 0], [5, 1e-6], 3, True),
        ([1e8, -1e5], [1e4, 1], 3, True),
        ([1e3, 50], [1, 1], 2, False),
    ],
)
def test_huge_offsets_and_mixed_units(offset, scale, degree, intercept, alpha):
    X, y, w = make_data(40, len(offset))
    X = X * scale + offset
    model = PolynomialRegression(degree, alpha=alpha, fit_intercept=intercept).fit(X, y, w)
    coef, predict = fit_exactly(X, y, degree, alpha, w, intercept)
    assert_allclose(model.predict(X), predict(X), atol=1e-9)
    atol = 1e-9 * np.abs(coef[intercept:]).max() if alpha else 0
    assert_allclose(get_parameters(model), coef, rtol=1e-8, atol=atol)


@pytest.mark.parametrize("degree", [11, 12, 40])
def test_degree_beyond_the_rank_interpolates_with_the_lowest_degree(degree):
    x, y = 1e6 + np.arange(12.0)[:, None], np.random.default_rng(0).normal(size=12)
    model = PolynomialRegression(degree).fit(np.tile(x, (3, 1)), np.tile(y, 3))
    assert model.rank_ == 11
    assert_allclose(model.predict(x + 0.25), fit_exactly(x, y, 11)[1](x + 0.25), rtol=1e-9)


def test_binary_and_constant_columns_add_no_powers():
    X, y, _ = make_data(200, 3)
    X[:, 1], X[:, 2] = X[:, 1] > 0, 7
    model = PolynomialRegression(3).fit(X, y)
    is_independent = (model.powers_[:, 1] <= 1) & (model.powers_[:, 2] == 0)
    A = np.c_[
        np.ones(200), PolynomialFeatures(3, include_bias=False).fit_transform(X)[:, is_independent]
    ]
    assert_allclose(model.coef_[is_independent], np.linalg.lstsq(A, y)[0][1:], atol=1e-12)
    assert not model.coef_[~is_independent].any()
    ridge = PolynomialRegression(2, alpha=2.0).fit(X[:40], y[:40])
    assert_allclose(get_parameters(ridge), fit_exactly(X[:40], y[:40], 2, 2.0)[0], atol=1e-11)


@pytest.mark.parametrize("rare", [[1e6], [1e3, -1e5, 1e9]])
@pytest.mark.parametrize("n_common", [1, 2, 30])
def test_outliers_outside_the_node_sample(rare, n_common):
    values = np.r_[np.linspace(0, 1, n_common), rare][:, None]
    counts = np.r_[np.full(n_common, 3000), np.ones(len(rare), int)]
    y = np.cos(3 * np.arange(len(values)) / len(values))
    model = PolynomialRegression(8).fit(values.repeat(counts, axis=0), y.repeat(counts))
    predict = fit_exactly(values, y, min(8, len(y) - 1), w=counts.astype(float))[1]
    assert_allclose(model.predict(values), predict(values), atol=1e-9)


@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize(("n", "d"), [(8, 4), (300, 1)])
def test_ridge_with_few_rows_or_many(n, d, offset):
    X, y, _ = make_data(n, d)
    model = PolynomialRegression(2, alpha=0.5).fit(X + offset, y)
    predict = fit_exactly(X + offset, y, 2, 0.5)[1]
    assert_allclose(model.predict(X + offset + 1), predict(X + offset + 1), atol=1e-9)


def test_high_degree_keeps_its_rank():
    x = np.random.default_rng(0).uniform(-1, 1, 5000)
    y = np.abs(x)
    expected = np.polynomial.Chebyshev.fit(x, y, 50)(x)
    assert_allclose(
        PolynomialRegression(50).fit(x[:, None], y).predict(x[:, None]), expected, atol=1e-9
    )


@pytest.mark.parametrize("form", FORMS)
def test_input_formats(form):
    X, y = make_integer_matrix(70, 3), make_data(70, 1)[1]
    model = PolynomialRegression([1, 2], cv=KFold(3, shuffle=True, random_state=0))
    expected = model.fit(X, y).validation_errors_
    assert_array_equal(model.fit(FORMS[form](X), y).validation_errors_, expected)


@pytest.mark.parametrize(("alpha", "intercept"), [(0, True), (0.5, True), (0, False), (2, False)])
@pytest.mark.parametrize(
    "cv", [KFold(4), GroupKFold(3), ShuffleSplit(3, random_state=0), TimeSeriesSplit(2)]
)
@pytest.mark.filterwarnings("ignore:The groups parameter")
def test_errors_match_refitting_each_split(cv, alpha, intercept):
    X, y, w = make_data(150, 2)
    degrees, groups, options = [3, 0, 1, 4], np.arange(150) % 7, {"fit_intercept": intercept}
    model = PolynomialRegression(degrees, alpha=alpha, cv=cv, **options).fit(X, y, w, groups)

    def compute_errors(degree, train, test):
        split_model = PolynomialRegression(degree, alpha=alpha, **options).fit(
            X[train], y[train], w[train]
        )
        return [
            np.average((split_model.predict(X[i]) - y[i]) ** 2, weights=w[i]) for i in (train, test)
        ]

    expected = np.mean(
        [[compute_errors(k, *split) for k in degrees] for split in cv.split(X, y, groups)], 0
    )
    assert_allclose(np.c_[model.train_errors_, model.validation_errors_], expected, rtol=1e-8)
    assert model.degree_ == degrees[expected[:, 1].argmin()]
    single_degree_model = PolynomialRegression(model.degree_, alpha=alpha, **options).fit(X, y, w)
    assert_allclose(model.coef_, single_degree_model.coef_, atol=1e-10)


@pytest.mark.parametrize("noise", [0, 1e-9])
def test_validation_error_of_near_perfect_fit_on_sorted_data(noise):
    x = np.linspace(-2, 3, 400)
    y = 1 + x - x**3 + noise * np.random.default_rng(0).normal(size=400)
    model = PolynomialRegression(range(10)).fit(x[:, None], y)
    assert model.degree_ == 3
    assert model.validation_errors_[3] == pytest.approx(noise**2, rel=0.5, abs=1e-26)


def test_inference_matches_statsmodels():
    X, y, _ = make_data(90, 2)
    table, features = pd.DataFrame(X + 3, columns=["a", "b"]), PolynomialFeatures(3)
    A = features.fit_transform(table)
    model, expected = PolynomialRegression(3).fit(table, y), sm.OLS(y, A).fit()
    summary = model.summary()
    assert summary.names == ["intercept", *features.get_feature_names_out()[1:]]
    assert_allclose(summary.p_values, expected.pvalues, rtol=1e-7)
    assert_allclose(model.summary(table, y, cov_type="HC3").std_errors, expected.HC3_se, rtol=1e-7)
    bounds = expected.get_prediction(A).conf_int(obs=True)
    assert_allclose(model.predict_interval(table), bounds, atol=1e-8)
    mean = PolynomialRegression(0).fit(X, y).summary()
    assert_allclose(mean.std_errors, [y.std(ddof=1) / 90**0.5])


def test_the_expansion_is_never_stored():
    X, y, _ = make_data(200_000, 6)
    model = PolynomialRegression([2, 3]).fit(X[:5000], y[:5000])
    tracemalloc.start()
    model.set_params(degree=3).fit(X, y).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(X) * 83 * 8 / 2
    assert not hasattr(model, "validation_errors_")


@pytest.mark.parametrize("degree", [10**9, 30, range(10**12), -1, 2.5, [], "2", None])
def test_invalid_degree_raises(degree):
    with pytest.raises(ValueError, match="degree"):
        PolynomialRegression(degree).fit(*make_data(20, 50)[:2])


@pytest.mark.parametrize("degree", [0, 2, [1, 2]])
def test_nan_error_locates_the_entry(degree):
    X, y, _ = make_data(9000, 3)
    model = PolynomialRegression(degree).fit(X, y)
    X[4001, 2] = np.nan
    for call in (model.predict, lambda X: model.fit(X, y)):
        with pytest.raises(ValueError, match=r"NaN.*: X, column 2, row 4001"):
            call(X)


@pytest.mark.parametrize("options", [{}, {"alpha": 0.3}, {"fit_intercept": False}])
@pytest.mark.parametrize("cv", [3, ShuffleSplit(2, test_size=8, random_state=0)])
def test_refitted_folds_match_fold_moments(options, cv, monkeypatch):
    rng = np.random.default_rng(0)
    X, y, w = rng.normal(size=(24, 4)), rng.normal(size=(24, 2)), rng.integers(0, 4, 24)
    from_moments = PolynomialRegression([0, 1, 3], cv=cv, **options).fit(X, y, w)
    monkeypatch.setattr("fastml.regression.polynomial.fit.MAX_STORED_ORDER", 0)
    refitted = PolynomialRegression([0, 1, 3], cv=cv, **options).fit(X, y, w)
    assert_allclose(refitted.validation_errors_, from_moments.validation_errors_, 1e-7)
    assert_allclose(refitted.train_errors_, from_moments.train_errors_, 1e-7, 1e-12)
    assert_allclose(refitted.predict(X), from_moments.predict(X), atol=1e-9)
    with pytest.raises(ValueError, match="kept no summary"):
        refitted.set_params(cv=3).partial_fit(X, y)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(("n", "offset"), [(6, 1e4), (6, 1e5), (6, 1e6), (15, 1e3)])
def test_wide_ridge_with_large_offset_is_exact(n, offset, fit_intercept):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(n + 3, 6)) + offset, rng.normal(size=n)
    exponents = PolynomialFeatures(3, include_bias=False).fit(X).powers_.astype(object)

    def predict_exactly(train, test):
        with mp.workdps(150):  # a huge constant in the kernel is an intercept with no penalty
            powers = (np.frompyfunc(mp.mpf, 1, 1)(X)[:, None] ** exponents).prod(axis=2)
            kernel = powers @ powers[train].T + fit_intercept * 10**70
            dual = mp.lu_solve(mp.matrix(kernel[train]) + mp.eye(len(train)), y[train].tolist())
            return (kernel[test] @ np.array(list(dual))).astype(float)

    model = PolynomialRegression([1, 3], alpha=1, cv=KFold(3), fit_intercept=fit_intercept)
    model.fit(X[:n], y)
    residuals = [predict_exactly(train, test) - y[test] for train, test in KFold(3).split(y)]
    assert_allclose(model.validation_errors_[1], np.mean(np.square(residuals)), 1e-6)
    predicted = model.set_params(degree=3).fit(X[:n], y).predict(X)
    assert_allclose(predicted, predict_exactly(range(n), range(n + 3)), atol=1e-7)


@pytest.mark.parametrize(("alpha", "offset"), [(0, 0), (1, 0), (1, 1e4)])
def test_wide_folds_allocate_no_gram_matrix(alpha, offset):
    X = np.random.default_rng(0).normal(size=(12, 30)) + offset
    model = PolynomialRegression([1, 3], alpha=alpha, cv=2).fit(X[:, :15], X[:, 0])  # compiles
    tracemalloc.start()
    model.fit(X, X[:, 0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5455**2


@pytest.mark.parametrize("cv", [[1, 2], [([0], [1], [2])], np.arange(4)])
def test_invalid_cv_raises(cv):
    with pytest.raises(ValueError, match="cv must be a number of folds"):
        PolynomialRegression([1, 2], cv=cv).fit(np.eye(4), np.arange(4))


@pytest.mark.parametrize("alpha", [0, 1])
def test_large_offsets_without_intercept_fit_or_raise(alpha):
    X = np.random.default_rng(0).normal(size=(60, 3))
    model = PolynomialRegression(3, alpha=alpha, fit_intercept=False)
    with pytest.raises(ValueError, match="without an intercept"):
        model.fit(X + 1e5, X[:, 0])
    assert model.fit(X + 1e3, X[:, 0]).rank_ == 19
    assert model.fit(X + np.array([1e5, 0, 0]), X[:, 0]).rank_ == 19


def test_ill_conditioned_penalty_raises():
    X = np.random.default_rng(0).normal(size=(500, 6))
    with pytest.raises(ValueError, match="too far to penalize"):
        PolynomialRegression(5, alpha=1).fit(X + 1e7, X[:, 0])
    X = np.random.default_rng(0).normal(size=(30, 2))
    for degree, offset in [(5, np.array([1e9, 0])), (5, 1e4), (4, 1e9)]:
        assert (
            PolynomialRegression(degree, alpha=1)
            .fit(X + offset, X[:, 0])
            .score(X + offset, X[:, 0])
            > 0.5
        )
