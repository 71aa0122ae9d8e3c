"""FastICA against known sources, its defining equations, and scikit-learn."""

import pickle

import numpy as np
import pytest
from forms import FORMS
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import decomposition
from sklearn.datasets import load_diabetes, load_digits, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import FastICA

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
parametrize_algorithm = pytest.mark.parametrize("algorithm", ["parallel", "deflation"])


def make_mixture(n=3000, d=4, seed=0):
    """Return sub-Gaussian and super-Gaussian sources, and a linear mixture of them."""
    rng = np.random.default_rng(seed)
    sources = np.where(np.arange(d) % 2, rng.laplace(size=(n, d)), rng.uniform(-2, 2, (n, d)))
    return sources, sources @ rng.normal(size=(d, d)) + 3


def assert_recovers(estimated, sources):
    k = sources.shape[1]
    assert estimated.shape == sources.shape
    assert abs(np.corrcoef(sources.T, estimated.T)[:k, k:]).max(axis=1).min() > 0.98


def apply_power(x, degree):
    return x**degree, (degree * x ** (degree - 1)).mean(axis=-1)


@parametrize_with_checks([FastICA(), FastICA(algorithm="deflation")])
def test_estimator_contract(estimator, check):
    check(estimator)


@parametrize_algorithm
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fun_args": {"alpha": 1.5}},
        {"fun": "exp", "whiten": "arbitrary-variance"},
        {"fun": "cube", "w_init": np.tri(4)},
        {"fun": apply_power, "fun_args": {"degree": 3}},
        {"n_components": 3},
        {"whiten": False},
    ],
)
def test_iterations_match_scikit_learn(algorithm, options):
    X = make_mixture()[1]
    if options.get("whiten") is False:
        X = decomposition.PCA(whiten=True).fit_transform(X)
    model, reference = (
        estimator_class(algorithm=algorithm, random_state=0, **options).fit(X)
        for estimator_class in (FastICA, decomposition.FastICA)
    )
    public = {name for name in vars(reference) if not name.startswith("_")}
    assert public == {name for name in vars(model) if not name.startswith("_")}
    for name in (name for name in public if name.endswith("_")):
        assert_allclose(getattr(model, name), getattr(reference, name), atol=1e-8, err_msg=name)
    sources = model.transform(X)
    assert_allclose(sources, reference.transform(X), atol=1e-8)
    assert_allclose(
        model.inverse_transform(sources), reference.inverse_transform(sources), atol=1e-7
    )


@given(st.integers(0, 10**6), st.lists(st.integers(-60, 60), min_size=3, max_size=3))
def test_invariance_to_column_scales_and_offsets(seed, exponents):
    sources, X = make_mixture(5000, 3, seed)
    scales = 10.0 ** np.array(exponents)
    X_scaled = (X + 1e8) * scales
    model = FastICA(random_state=seed).fit(X_scaled)
    estimated = model.transform(X_scaled)
    assert_recovers(estimated, sources)
    assert_allclose(np.cov(estimated.T, ddof=0), np.eye(3), atol=1e-7)
    assert_allclose(model.inverse_transform(estimated) / scales - 1e8, X, atol=1e-6)


@parametrize_algorithm
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_component_count_is_limited_to_rank(algorithm, dtype):
    sources, X = make_mixture()
    X = np.c_[X, X[:, 0]]
    X = np.c_[np.full(len(X), 0.1), X - X.mean(axis=1, keepdims=True), X[:, 0]].astype(dtype)
    model = FastICA(algorithm=algorithm, random_state=0).fit(X)
    estimated = model.transform(X)
    assert estimated.dtype == model.components_.dtype == dtype
    assert_recovers(estimated, sources)
    assert_allclose(model.inverse_transform(estimated), X, atol=1e3 * np.finfo(dtype).eps)
    assert len(model.get_feature_names_out()) == 4
    with pytest.warns(UserWarning, match="set to 4, the rank"):
        assert FastICA(6, w_init=np.eye(6)).fit(X).components_.shape == (4, 7)


@pytest.mark.parametrize(("n", "rank"), [(8, 7), (300, 10)])
@pytest.mark.parametrize(
    ("dtype", "max_exponent"), [("d", 0), ("d", 3), ("d", 30), ("f", 1), ("f", 8)]
)
def test_rank_is_invariant_to_column_scales(n, rank, dtype, max_exponent):
    for seed in range(10):
        X = make_mixture(n, 10, seed)[1][:, [*range(10), 0, 1]]
        scales = 10.0 ** np.random.default_rng(seed).integers(-max_exponent, max_exponent + 1, 12)
        model, atol = FastICA(random_state=0), 1e-7 if dtype == "d" else 1e-2
        estimated = model.fit_transform((X * scales).astype(dtype))
        assert_allclose(estimated.T @ estimated / n, np.eye(rank), atol=atol)
        assert_allclose(model.inverse_transform(estimated) / scales, X, atol=atol)


@parametrize_algorithm
@pytest.mark.parametrize("load", [load_diabetes, load_wine])
def test_real_data_reaches_a_stationary_point(algorithm, load):
    X = load().data
    estimated = FastICA(algorithm=algorithm, tol=1e-16, random_state=0).fit_transform(X)
    products = np.tanh(estimated).T @ estimated / len(X)
    assert_allclose(estimated.T @ estimated / len(X), np.eye(X.shape[1]), atol=1e-10)
    if algorithm == "parallel":
        assert_allclose(abs(products), abs(products.T), atol=1e-7)
    else:
        assert_allclose(np.triu(products, 1), 0, atol=1e-7)


@pytest.mark.parametrize("fun", ["logcosh", "exp", "cube", lambda x: apply_power(x, 3)])
def test_defaults_converge_where_the_fixed_point_cycles(fun):
    sources, X = make_mixture(2000, 4)
    X = np.c_[X, np.random.default_rng(1).normal(size=(2000, 8))]
    with pytest.warns(ConvergenceWarning):
        decomposition.FastICA(random_state=0).fit(X)
    estimated = FastICA(fun=fun, random_state=0).fit_transform(X)
    assert abs(np.corrcoef(sources.T, estimated.T)[:4, 4:]).max(axis=1).min() > 0.95


@parametrize_algorithm
def test_w_init_near_saddle_point_reaches_maximum(algorithm):
    grid = np.linspace(-1, 1, 30)
    sources = np.stack(np.meshgrid(grid, grid), axis=-1).reshape(-1, 2) / grid.std()
    c, s = np.cos(np.pi / 4 + 0.003), np.sin(np.pi / 4 + 0.003)
    model = FastICA(algorithm=algorithm, whiten=False, w_init=[[c, s], [-s, c]])
    assert_recovers(model.fit_transform(sources), sources)


def test_mixed_precision_has_float64_accuracy():
    X = make_mixture(20_000, 6)[1]
    model, reference = (
        estimator_class(tol=1e-15, random_state=0).fit(X)
        for estimator_class in (FastICA, decomposition.FastICA)
    )
    assert_allclose(abs(model.components_), abs(reference.components_), atol=1e-8)


def test_result_is_independent_of_thread_count(monkeypatch):
    X = load_digits().data
    expected = FastICA(random_state=0).fit(X).components_
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert_array_equal(FastICA(random_state=0).fit(X).components_, expected)


@pytest.mark.parametrize("form", ["uint8", "fortran", "strided", "pandas mixed", "polars", "list"])
def test_input_forms(form):
    X = (make_mixture(500)[1] * 4 + 100).round()
    expected = FastICA(random_state=0).fit_transform(X)
    assert_allclose(FastICA(random_state=0).fit_transform(FORMS[form](X)), expected, atol=1e-9)


@parametrize_algorithm
@pytest.mark.parametrize("w_init", [np.ones((4, 4)), np.eye(4) * 1e300])
def test_degenerate_w_init(algorithm, w_init):
    sources, X = make_mixture()
    assert_recovers(FastICA(algorithm=algorithm, w_init=w_init).fit_transform(X), sources)


@parametrize_algorithm
def test_reaching_max_iter_warns(algorithm):
    with pytest.warns(ConvergenceWarning, match="at iteration 40, with a final change"):
        FastICA(algorithm=algorithm, tol=0, max_iter=40, random_state=0).fit(make_mixture(200)[1])


def test_edited_attributes_apply_after_unpickling():
    X = make_mixture()[1]
    stored = pickle.dumps(FastICA(random_state=0).fit(X))
    assert b"fastml." not in stored
    model = pickle.loads(stored)
    model.mixing_[:, 0], model.mean_[:] = 0, 1
    estimated = model.transform(X)
    assert_allclose(estimated, (X - 1) @ model.components_.T, atol=1e-12)
    assert_allclose(model.inverse_transform(estimated), estimated @ model.mixing_.T + 1, atol=1e-12)


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({}, np.ones((9, 2)), "constant"),
        ({}, [[1, 2]], "1 sample"),
        ({"whiten": False}, [[1, 2], [3, np.inf], [0, 1]], "infinity: X, column 1, row 1"),
        ({"whiten": False, "fun": "cube"}, np.eye(2) * 1e200, "white already"),
        ({"whiten": True}, None, "whiten"),
        ({"n_components": 0}, None, "n_components"),
        ({"fun": "tanh"}, None, "fun"),
        ({"fun": np.tanh}, None, "fun must return"),
        ({"fun_args": {"alpha": 3}}, None, "alpha"),
        ({"w_init": np.eye(3)}, None, "w_init has invalid shape"),
        ({"w_init": np.eye(4) * np.nan}, None, "NaN.*w_init"),
        ({"w_init": np.zeros((4, 4))}, None, "row of zeros"),
    ],
)
def test_invalid_input_raises_and_preserves_fit(options, X, message):
    X_valid = make_mixture(500)[1]
    model = FastICA(random_state=0).fit(X_valid)
    expected = model.transform(X_valid)
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(X_valid if X is None else X)
    assert_array_equal(model.transform(X_valid), expected)
