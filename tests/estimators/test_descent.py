import pickle

import numpy as np
import pytest
import scipy.optimize
from forms import FORMS, make_integer_matrix
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import GradientDescentRegressor, Ridge, SGDRegressor

LOSSES = ["squared_error", "huber", "epsilon_insensitive", "squared_epsilon_insensitive"]


def make_data(n=200, d=5, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    return X, X @ rng.normal(size=d) + 2 + rng.normal(size=n), rng.uniform(0.5, 2, n)


def make_unscaled_data(n=300, seed=0):
    """Correlated columns in mixed units, one of them timestamps, and a large y."""
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(n, 1)) + 0.03 * rng.normal(size=(n, 4))
    y = 1e6 + 1e4 * (Z @ [1, -2, 3, 1] + 0.1 * rng.standard_t(3, n))
    return Z * [1e-3, 1, 1e4, 1e7] + [5, 100, 0, 1.7e12], y


def compute_loss_and_derivative(loss, error, epsilon=0.1):
    excess = np.maximum(abs(error) - epsilon, 0)
    return {
        "squared_error": (error**2, 2 * error),
        "huber": ((error**2 - excess**2) / 2, np.clip(error, -epsilon, epsilon)),
        "epsilon_insensitive": (excess, np.sign(error) * (excess > 0)),
        "squared_epsilon_insensitive": (excess**2, 2 * excess * np.sign(error)),
    }[loss]


def get_parameters(model):
    return np.append(model.coef_, model.intercept_)


@parametrize_with_checks([GradientDescentRegressor(), SGDRegressor()])
def test_estimator_checks(estimator, check):
    check(estimator)


def test_worked_example():
    w0 = w1 = 0.0
    for step_count in range(1, 6):
        w0, w1 = w0 - 0.1 * (4 * w1 + 6 * w0 - 6), w1 - 0.1 * (4 * w1 + 4 * w0 - 6)
        model = GradientDescentRegressor(0.1, max_iter=step_count, tol=None)
        model.fit([[0], [1], [1]], [0, 1, 2])
        error = 2 * w1**2 + 3 * w0**2 - 6 * w1 - 6 * w0 + 4 * w1 * w0 + 5
        np.testing.assert_allclose(
            [*get_parameters(model), model.loss_history_[-1]], [w1, w0, error], 1e-13
        )
    model.set_params(max_iter=1000, tol=1e-10).fit([[0], [1], [1]], [0, 1, 2])
    np.testing.assert_allclose(get_parameters(model), [1.5, 0], atol=1e-9)
    assert len(model.loss_history_) == model.n_iter_ < 1000


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    d=st.integers(1, 35) | st.just(120),
    loss=st.sampled_from(LOSSES),
    batch=st.sampled_from([None, 1, 7, 16, 33]),
    momentum=st.sampled_from([0.0, 0.5]),
    intercept=st.booleans(),
)
def test_fixed_steps_match_the_update_formula(d, loss, batch, momentum, intercept):
    X, y, weights = make_data(50, d)
    A, penalty_mask = np.c_[X, np.full(50, float(intercept))], np.append(np.ones(d), 0)
    w, velocity = np.zeros((2, d + 1))
    for _ in range(4):
        for indices in np.split(np.arange(50), range(batch or 50, 50, batch or 50)):
            derivative = (
                weights[indices] * compute_loss_and_derivative(loss, A[indices] @ w - y[indices])[1]
            )
            gradient = derivative @ A[indices] + 2 * 0.3 * len(indices) / 50 * penalty_mask * w
            velocity = momentum * velocity - 1e-3 * gradient
            w = w + velocity
    model = GradientDescentRegressor(1e-3, loss=loss, alpha=0.3, max_iter=4, tol=None)
    model.set_params(batch_size=batch, momentum=momentum, fit_intercept=intercept, shuffle=False)
    np.testing.assert_allclose(get_parameters(model.fit(X, y, weights)), w, atol=1e-12)
    total = weights @ compute_loss_and_derivative(loss, A @ w - y)[0] + 0.3 * w[:-1] @ w[:-1]
    assert model.loss_history_[-1] == pytest.approx(total, rel=1e-11)


@pytest.mark.parametrize(
    "options",
    [
        *({"loss": loss} for loss in LOSSES),
        *({"penalty": penalty, "alpha": 0.1} for penalty in ("l1", "elasticnet", None)),
        *({"learning_rate": name} for name in ("constant", "adaptive")),
        *({"learning_rate": name, "loss": "epsilon_insensitive"} for name in ("pa1", "pa2")),
        {"learning_rate": "optimal", "alpha": 0.5, "loss": "huber"},
        {"average": True, "penalty": None},
        {"average": 250, "penalty": None},
        {"fit_intercept": False, "power_t": 0.4},
    ],
    ids=str,
)
def test_schedules_match_scikit_learn(options):
    X, y, weights = make_data()
    options = {"eta0": 0.02, "shuffle": False, "max_iter": 3, "tol": None, **options}
    actual, reference = SGDRegressor(**options), linear_model.SGDRegressor(**options)
    for model in actual, reference:
        model.fit(X, y, np.ones(5), None, weights).partial_fit(X[:30], y[:30])
    np.testing.assert_allclose(get_parameters(actual), get_parameters(reference), atol=1e-9)
    assert (actual.t_, actual.n_iter_) == (reference.t_, reference.n_iter_)


@pytest.mark.parametrize("alpha", [1e-4, 1.0])
def test_defaults_reach_the_ridge_optimum_on_unscaled_data(alpha):
    X, y = make_unscaled_data()
    expected = Ridge(alpha=alpha * len(y)).fit(X, y)
    for model in SGDRegressor(alpha=alpha), GradientDescentRegressor(alpha=alpha * len(y)):
        np.testing.assert_allclose(model.fit(X, y).coef_, expected.coef_, 1e-6)
        np.testing.assert_allclose(model.predict(X), expected.predict(X), 1e-9)


@pytest.mark.parametrize("alpha", [0, 1e-4, 0.1])
@pytest.mark.parametrize("n", [30, 300])
def test_piecewise_linear_objective_matches_linear_programming(n, alpha):
    X, y = make_unscaled_data(n)
    model = SGDRegressor("epsilon_insensitive", penalty="l1", alpha=alpha, epsilon=0).fit(X, y)
    Z = (X - X.mean(0)) / X.std(0)
    A = np.c_[Z, np.ones(n), np.eye(n)]
    cost = np.r_[alpha / X.std(0), 0, np.full(n, 1 / n)]
    minimum = scipy.optimize.linprog(np.tile(cost, 2), A_eq=np.c_[A, -A], b_eq=y - y.mean()).fun
    actual = abs(model.predict(X) - y).mean() + alpha * abs(model.coef_).sum()
    assert actual == pytest.approx(minimum, rel=1e-4)


@pytest.mark.parametrize("loss", ["huber", "squared_epsilon_insensitive"])
def test_smooth_losses_converge_to_zero_gradient(loss):
    X, y = make_unscaled_data()
    model = GradientDescentRegressor(loss=loss, epsilon=100).fit(X, y)
    derivative = compute_loss_and_derivative(loss, model.predict(X) - y, 100)[1]
    basis = np.linalg.qr(np.c_[np.ones(len(y)), X - X.mean(0)])[0]
    assert np.linalg.norm(derivative @ basis) < 1e-5 * np.linalg.norm(derivative)
    assert (np.diff(model.loss_history_) <= 0).all()


@pytest.mark.parametrize("shape", [(200, 20), (40, 300)])
def test_elastic_net_matches_coordinate_descent(shape):
    X, y, weights = make_data(*shape)
    X = (X + X[:, :1]) * np.geomspace(0.1, 10, shape[1]) + 50
    expected = linear_model.ElasticNet(0.3, l1_ratio=0.7, tol=1e-12, max_iter=10**5).fit(
        X, y, weights
    )
    model = SGDRegressor(penalty="elasticnet", alpha=0.3, l1_ratio=0.7, tol=1e-6)
    np.testing.assert_allclose(
        model.fit(X, y, sample_weight=weights).coef_, expected.coef_, atol=1e-4
    )
    np.testing.assert_array_equal(model.coef_ == 0, expected.coef_ == 0)


@pytest.mark.parametrize("loss", LOSSES[:2])
def test_exact_fit_with_constant_and_collinear_columns(loss):
    x = make_data()[0][:, 0]
    model = GradientDescentRegressor(loss=loss).fit(np.c_[x, 3 * x, np.full(200, 0.1)], 10 * x + 1)
    np.testing.assert_allclose(get_parameters(model), [1, 3, 0, 1], atol=1e-9)
    assert 0 <= model.loss_history_[-1] < 1e-20


@pytest.mark.parametrize("loss", ["huber", "epsilon_insensitive"])
def test_fit_is_independent_of_outlier_magnitude(loss):
    X, y, _ = make_data(500, 8)
    mild, gross = (SGDRegressor(loss).fit(X, np.r_[[size] * 5, y[5:]]) for size in (100, 1e9))
    np.testing.assert_allclose(get_parameters(gross), get_parameters(mild), atol=0.01)


def test_numerically_singular_gram_matrix():
    X, y, _ = make_data()
    model = GradientDescentRegressor(fit_intercept=False).fit(X + 1e9, y)
    np.testing.assert_allclose(
        model.coef_, Ridge(0, fit_intercept=False).fit(X + 1e9, y).coef_, 1e-4
    )


@pytest.mark.parametrize("size", [1, 64])
def test_partial_fit_matches_fit(size):
    X, y = make_unscaled_data()
    model = SGDRegressor()
    for i in range(0, len(y), size):
        model = pickle.loads(pickle.dumps(model)).partial_fit(X[i : i + size], y[i : i + size])
    np.testing.assert_allclose(model.coef_, SGDRegressor().fit(X, y).coef_, 1e-5)


@pytest.mark.parametrize("loss", LOSSES[1:])
def test_partial_fit_approaches_the_optimum_of_nonquadratic_losses(loss):
    X, y = make_unscaled_data(3000)
    model, full_fit = SGDRegressor(loss, alpha=0), SGDRegressor(loss, alpha=0).fit(X, y)
    for i in range(0, len(y), 20):
        model.partial_fit(X[i : i + 20], y[i : i + 20])
    actual, minimum = (
        compute_loss_and_derivative(loss, m.predict(X) - y)[0].sum() for m in (model, full_fit)
    )
    assert actual < 1.01 * minimum


def test_partial_fit_on_many_unscaled_columns():
    X, y, _ = make_data(4000, 300)
    X, model = X * np.geomspace(1, 1e4, 300) + 1e5, SGDRegressor()
    for i in range(0, len(y), 100):
        model.partial_fit(X[i : i + 100], y[i : i + 100])
    assert model.score(X, y) > 0.98


@pytest.mark.parametrize(
    "model",
    [
        GradientDescentRegressor(1.0),
        GradientDescentRegressor(0.0045, max_iter=30),
        GradientDescentRegressor(0.5, batch_size=8, random_state=0),
        SGDRegressor(eta0=30.0, random_state=0),
        SGDRegressor(eta0=30.0, random_state=0, tol=None, max_iter=50),
    ],
)
def test_divergence_is_an_error_that_changes_nothing(model):
    with pytest.raises(ValueError, match="diverged"):
        model.fit(*make_data()[:2])
    assert not hasattr(model, "coef_")


@pytest.mark.parametrize(
    "model", [GradientDescentRegressor(1e-5), SGDRegressor("huber"), SGDRegressor(eta0=1e-3)]
)
def test_max_iter_warns_at_the_caller(model):
    with pytest.warns(ConvergenceWarning, match="final gradient norm") as warnings:
        model.set_params(max_iter=2).fit(*make_data()[:2])
    assert warnings[0].filename == __file__


@pytest.mark.parametrize("eta0", ["auto", 0.01])
def test_a_failed_partial_fit_changes_nothing(eta0):
    X, y, _ = make_data()
    model = SGDRegressor(eta0=eta0, average=True).partial_fit(X, y)
    before = pickle.dumps(model)
    X[7, 2] = np.nan
    with pytest.raises(ValueError, match="column 2, row 7"):
        model.partial_fit(X, y)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize("options", [{}, {"eta0": 0.01}, {"learning_rate": "adaptive"}])
def test_early_stopping(options):
    X, y, _ = make_data(1000)
    model = SGDRegressor(early_stopping=True, random_state=0, **options).fit(X, y)
    np.testing.assert_allclose(get_parameters(model), get_parameters(Ridge().fit(X, y)), atol=0.1)
    assert not np.array_equal(
        get_parameters(model), get_parameters(model.set_params(early_stopping=False).fit(X, y))
    )


def test_warm_start_resumes():
    X, y, _ = make_data()
    resumed_fit = GradientDescentRegressor(1e-4, max_iter=5, tol=None, warm_start=True)
    full_fit = GradientDescentRegressor(1e-4, max_iter=10, tol=None).fit(X, y)
    np.testing.assert_allclose(
        get_parameters(resumed_fit.fit(X, y).fit(X, y)), get_parameters(full_fit), 1e-12
    )
    with pytest.raises(ValueError, match="warm start"):
        resumed_fit.fit(X[:, :2], y)


@pytest.mark.parametrize(
    "form", ["uint8", "float16", "fortran", "reversed columns", "pandas mixed"]
)
def test_steps_are_independent_of_dtype_and_layout(form):
    X, y = make_integer_matrix(70, 19), make_data(70)[1]
    model = SGDRegressor(eta0=1e-4, random_state=0, max_iter=2, tol=None)
    np.testing.assert_array_equal(
        get_parameters(model.fit(FORMS[form](X), y)), get_parameters(model.fit(X, y))
    )


@pytest.mark.parametrize("model", [SGDRegressor("huber"), SGDRegressor(eta0=0.01)])
def test_result_is_independent_of_thread_count(model, monkeypatch):
    X, y, _ = make_data(60_000, 20)
    first = get_parameters(model.set_params(random_state=3).fit(X, y))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    np.testing.assert_array_equal(get_parameters(model.fit(X, y)), first)


def make_correlated_data(n, d):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(n, d)) + rng.normal(size=(n, 1))) * 10 ** rng.uniform(-2, 2, d)
    return X, X[:, :3].sum(axis=1) + rng.normal(size=n), rng.uniform(0.5, 2, n)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("loss", ["squared_error", "huber"])
def test_wide_data_in_mixed_units_reaches_the_ridge_optimum(loss, intercept):
    X, y, weights = make_correlated_data(40, 300)
    model = SGDRegressor(loss, epsilon=1e3, fit_intercept=intercept)  # Huber's is then the square
    expected = linear_model.Ridge(1e-4 * weights.sum(), fit_intercept=intercept, solver="svd")
    for start in None, np.ones(300):
        model.fit(X, y, start, sample_weight=weights)
        np.testing.assert_allclose(model.coef_, expected.fit(X, y, weights).coef_, atol=1e-3)


def test_wide_data_in_mixed_units_reaches_the_lasso_optimum():
    X, y, _ = make_correlated_data(30, 300)
    actual, expected = SGDRegressor(penalty="l1", alpha=0.1).fit(X, y), linear_model.LassoLars(0.1)
    np.testing.assert_allclose(actual.predict(X), expected.fit(X, y).predict(X), atol=5e-3)


@pytest.mark.parametrize("loss", ["squared_error", "huber"])
def test_perfect_fit_stops_early(loss):
    X, y, _ = make_correlated_data(40, 100)
    model = SGDRegressor(loss, penalty=None).fit(X, y)
    assert model.n_iter_ < 10
    np.testing.assert_allclose(model.predict(X), y, atol=1e-9)


def test_sparsify_preserves_predict_and_partial_fit():
    X, y, _ = make_data()
    X[:, 0] += 1e9
    dense, sparse = (SGDRegressor(penalty="l1", alpha=0.5).fit(X, y) for _ in range(2))
    assert sparse.sparsify().sparsify().coef_.nnz == np.count_nonzero(dense.coef_) < 5
    assert np.array_equal(sparse.predict(X), dense.predict(X))
    assert np.array_equal(sparse.densify().coef_, dense.coef_)
    resumed = sparse.sparsify().partial_fit(X[:50], y[:50])
    assert np.array_equal(resumed.coef_, dense.partial_fit(X[:50], y[:50]).coef_)
