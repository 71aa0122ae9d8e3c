"""`curve_fit` against NIST's certified values, exact constructions and SciPy."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize

from fastml import curve_fit

NIST_SETS = """Bennett5 BoxBOD Chwirut1 Chwirut2 DanWood ENSO Eckerle4 Gauss1 Gauss2 Gauss3 Hahn1
Kirby2 Lanczos1 Lanczos2 Lanczos3 MGH09 MGH10 MGH17 Misra1a Misra1b Misra1c Misra1d Nelson Rat42
Rat43 Roszman1 Thurber"""
TIGHT_TOLERANCES = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
X = np.linspace(0, 4, 50)
NOISE = 0.05 * np.random.default_rng(0).standard_normal(50)


def evaluate_decay(x, a, b, c):
    return a * np.exp(-b * x) + c


def compute_decay_jacobian(x, a, b, c):
    return np.c_[np.exp(-b * x), -a * x * np.exp(-b * x), np.ones_like(x)]


Y = evaluate_decay(X, 2.5, 1.3, 0.5) + NOISE


def make_untraceable(model):
    return lambda x, *params: model(x, *map(np.float64, params))


traced_and_untraced = pytest.mark.parametrize(
    "route", [lambda f: f, make_untraceable], ids=["traced", "called"]
)


def assert_same_fit(actual, expected, rtol=1e-6):
    assert_allclose(actual[0], expected[0], rtol=rtol, atol=1e-9)
    assert_allclose(
        actual[1], expected[1], rtol=100 * rtol, atol=100 * rtol * expected[1].diagonal().min()
    )


@pytest.mark.parametrize("name", NIST_SETS.split())
def test_nist(nist, name):
    data = nist("nonlinear", name)
    formula = data["model"].replace("x1", "x[0]").replace("x2", "x[1]")
    model = eval(f"lambda x, *b: {formula}", dict(vars(np)))
    x, y = np.squeeze(np.transpose(data["x"])), np.array(data["y"])
    y = y if data["response"] == "y" else np.log(y)
    for f, start in itertools.product([model, make_untraceable(model)], ["start1", "start2"]):
        params, covariance = curve_fit(f, x, y, data[start])
        assert_allclose(params, data["certified_params"], rtol=1e-6)
        rtol = 1e-2 if name == "Lanczos1" else 1e-5  # its residuals are the data's rounding
        assert_allclose(np.sqrt(covariance.diagonal()), data["certified_std_errors"], rtol=rtol)


@traced_and_untraced
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sigma": 0.3, "absolute_sigma": True},
        {"sigma": 1 + X},
        {"sigma": 0.6 ** abs(np.arange(50)[:, None] - np.arange(50))},
        {"bounds": (0, [3, 1, 0.4]), "p0": [1, 0.5, 0.2]},
        {"bounds": optimize.Bounds([0, 1.5, -1], [2.2, 9, 9]), "p0": [0, 9, 0]},
        {"jac": compute_decay_jacobian, "sigma": 1 + X},
        {"jac": lambda *args: compute_decay_jacobian(*args).T, "col_deriv": True},
        {"method": "dogbox", "jac": "3-point", "x_scale": "jac"},
        {"method": "trf", "loss": "soft_l1", "f_scale": 0.05},
    ],
)
def test_options_match_scipy(route, options):
    options = {"p0": [1, 1, 1]} | options
    expected = optimize.curve_fit(evaluate_decay, X, Y, **options, **TIGHT_TOLERANCES)
    assert_same_fit(curve_fit(route(evaluate_decay), X, Y, **options), expected)


def test_default_start_and_full_output():
    actual = curve_fit(evaluate_decay, X.tolist(), pd.Series(Y), full_output=True)
    assert_same_fit(actual, optimize.curve_fit(evaluate_decay, X, Y, **TIGHT_TOLERANCES))
    info, jacobian = actual[2], compute_decay_jacobian(X, *actual[0])
    assert_allclose(info["fvec"], evaluate_decay(X, *actual[0]) - Y)
    upper, jacobian = np.triu(info["fjac"].T[:3]), jacobian[:, info["ipvt"]]
    assert_allclose(upper.T @ upper, jacobian.T @ jacobian)


def test_omitting_nan():
    x, y, sigma = X.copy(), Y.copy(), 1 + X
    x[3] = y[7] = np.nan
    is_finite = np.isfinite(x + y)
    expected = curve_fit(evaluate_decay, X[is_finite], Y[is_finite], sigma=sigma[is_finite])
    assert_same_fit(curve_fit(evaluate_decay, x, y, sigma=sigma, nan_policy="omit"), expected)


def evaluate_with_alias(x, a, b):
    total = alias = np.zeros_like(x)
    total += a * np.exp(-b * x)
    return alias + 0.1 * total


def evaluate_with_buffer(x, a, b):
    column = x.copy()
    first = a * column
    column += 1
    return first + b / column


@pytest.mark.parametrize(
    "model",
    [
        lambda x, a, b: a * np.exp(-b * (x - x.mean())),
        lambda x, a, b: np.cumsum(a * np.exp(-b * x)),
        lambda x, a, b: a * np.exp(-b * x) / np.exp(-b * x).mean(),
        lambda x, a, b: a * np.exp(-b * x) + Y[::-1] * b,
        lambda x, a, b: a * np.exp(-b * x) if b > 1.1 else a / (1 + b * x),
        lambda x, a, b: np.array([a * math.exp(-b * value) for value in x]),
        lambda x, a, b: np.polyval([a, b * b], x),
        lambda x, a, b: a * x**b,
        lambda x, a, b: np.where(x > b, a * np.sqrt(x - b) ** 3, 0) + b,
        lambda x, a, b: a * np.exp(-b * pd.Series(x)),
        evaluate_with_alias,
        evaluate_with_buffer,
    ],
)
def test_non_elementwise_models_match_scipy(model):
    with np.errstate(invalid="ignore"):
        y = np.asarray(model(X, 2.0, 1.3)) + NOISE
        expected = optimize.curve_fit(model, X, y, [1.5, 1.2], **TIGHT_TOLERANCES)
    assert_same_fit(curve_fit(model, X, y, [1.5, 1.2]), expected)


@traced_and_untraced
@pytest.mark.parametrize("start", [[1, 1], [1, 1e-14], [0, 0]])
def test_covariance_of_a_zero_parameter(route, start):
    x = np.arange(-8, 9) / 8
    y, design = 3 + np.sin(5 * x) / 100, np.c_[x**0, x**2]
    expected = np.linalg.inv(design.T @ design) * np.sum((y - 3) ** 2) / 15
    assert_allclose(curve_fit(route(lambda x, a, b: a + b * x * x), x, y, start)[1], expected, 1e-6)


@traced_and_untraced
def test_peak_on_timestamps(route):
    def evaluate_peak(t, height, center, width):
        return height * np.exp(-(((t - center) / width) ** 2))

    t = np.arange(50) / 8
    y = evaluate_peak(t, 2, 3, 0.7) + NOISE
    expected = curve_fit(evaluate_peak, t, y, [1, 2.5, 1])
    params, covariance = curve_fit(route(evaluate_peak), t + 1.7e9, y, [1, 2.5 + 1.7e9, 1])
    assert_allclose(params - [0, 1.7e9, 0], expected[0], atol=1e-6)
    assert_allclose(covariance.diagonal(), expected[1].diagonal(), rtol=1e-4)


@traced_and_untraced
@given(x_power=st.integers(-40, 40), y_power=st.integers(-40, 40))
def test_scale_invariance(route, x_power, y_power):
    units = np.array([10.0**y_power, 10.0**-x_power, 10.0**y_power])
    params, covariance = curve_fit(route(evaluate_decay), X / units[1], Y * units[0], units)
    assert_same_fit(
        (params / units, covariance / np.outer(units, units)), curve_fit(evaluate_decay, X, Y)
    )


def test_ill_conditioned_covariance():
    x = 3000 + np.arange(-8.0, 9)
    y = np.cos(x)
    params, covariance = curve_fit(
        lambda x, a, b, c: a + b * x + c * x**2, x, y, sigma=1, absolute_sigma=True
    )
    centered = np.vander(x - 3000, 3, increasing=True)
    shift = np.array([[1, -3000, 9e6], [0, 1, -6000], [0, 0, 1]])
    assert_allclose(params, shift @ np.linalg.lstsq(centered, y)[0], rtol=1e-7)
    assert_allclose(covariance, shift @ np.linalg.inv(centered.T @ centered) @ shift.T, rtol=1e-7)


@traced_and_untraced
@pytest.mark.parametrize("model", [lambda x, a, b: a * b * x, lambda x, a, b: a * x])
def test_undetermined_parameters(route, model):
    with pytest.warns(optimize.OptimizeWarning):
        params, covariance = curve_fit(route(model), X, Y, [1, 2])
    assert_allclose(model(1, *params), X @ Y / (X @ X))
    assert np.isinf(covariance).all()


@traced_and_untraced
@given(seed=st.integers(0, 10**6))
def test_bounded_linear_models_reach_the_optimum(route, seed):
    rng = np.random.default_rng(seed)
    design, y = rng.normal(size=(20, 4)) + 3 * rng.normal(size=(20, 1)), 3 * rng.normal(size=20)
    lower, upper = -rng.random(4), rng.random(4)

    def model(x, *params):
        return sum(param * column for param, column in zip(params, x, strict=True))

    start = np.where(rng.random(4) < 0.5, lower, 0)
    params, _ = curve_fit(route(model), design.T, y, start, bounds=(lower, upper))
    assert_allclose(params, optimize.lsq_linear(design, y, (lower, upper), "bvls").x, atol=1e-6)


def test_infinite_derivative_at_p0():
    params, _ = curve_fit(lambda x, a: np.sqrt(a) * x, X, 2 * X, [0], bounds=(0, np.inf))
    assert_allclose(params, [4])


@traced_and_untraced
@pytest.mark.parametrize("lower", [-np.inf, 0])
@pytest.mark.parametrize("height", [1e2, 1e4, 1e6])
@pytest.mark.parametrize("half", [0.3, 4])
def test_data_far_larger_than_the_start(route, lower, height, half):
    def evaluate_saturation(x, top, half, base):
        return top * x / (half + x) + base

    params, _ = curve_fit(
        route(evaluate_saturation),
        X,
        evaluate_saturation(X, height, half, 3),
        [1, 1, 1],
        bounds=(lower, np.inf),
    )
    assert_allclose(params, [height, half, 3])


def test_several_starts_escape_a_local_minimum():
    def evaluate_sine(x, rate):
        return np.sin(rate * x)

    assert abs(curve_fit(evaluate_sine, X, evaluate_sine(X, 6), [1])[0] - 6) > 1
    assert_allclose(curve_fit(evaluate_sine, X, evaluate_sine(X, 6), [1], n_starts=100)[0], [6])
    assert_allclose(
        curve_fit(evaluate_sine, X, evaluate_sine(X, 6), bounds=(0, 30), n_starts=30)[0], [6]
    )


@traced_and_untraced
def test_gradient_descent(route):
    assert_same_fit(
        curve_fit(route(evaluate_decay), X, Y, [1, 1, 1], method="gd"),
        curve_fit(evaluate_decay, X, Y),
    )


def test_result_is_independent_of_thread_count(monkeypatch):
    x = np.linspace(0, 4, 200_003)
    y = evaluate_decay(x, 2.5, 1.3, 0.5) + np.sin(1000 * x)
    params, _ = curve_fit(evaluate_decay, x, y)
    assert_allclose(
        (evaluate_decay(x, *params) - y) @ compute_decay_jacobian(x, *params), 0, atol=1e-4
    )
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert np.array_equal(curve_fit(evaluate_decay, x, y)[0], params)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"ydata": np.where(X > 2, np.nan, Y)}, ValueError, "NaN.*ydata, row 25"),
        ({"xdata": np.where(X > 2, np.inf, X)}, ValueError, "infinity: xdata, row 25"),
        ({"xdata": X[1:]}, ValueError, "shape .49,., but there are 50"),
        ({"ydata": Y + 1j}, ValueError, "Complex"),
        ({"ydata": []}, ValueError, "empty"),
        ({"ydata": Y * 1e-170}, ValueError, "too small"),
        ({"sigma": X}, ValueError, "zero or NaN at point 0"),
        ({"sigma": [1, 2]}, ValueError, "incorrect shape"),
        ({"sigma": -np.eye(50)}, ValueError, "positive definite"),
        ({"p0": [1, np.nan, 1]}, ValueError, "p0"),
        ({"p0": [1, 1]}, TypeError, "missing 1 required"),
        ({"p0": [1, -1e3, 1]}, ValueError, "not finite at point 9"),
        ({"p0": [1, 1, 5], "bounds": (0, 2)}, ValueError, "outside.*parameter 2"),
        ({"bounds": (1, 1)}, ValueError, "lower bound"),
        ({"bounds": ([0, 0], 1)}, ValueError, "bounds must be"),
        ({"jac": lambda x, *_: x}, ValueError, "jac must return"),
        ({"maxfev": 2}, RuntimeError, "not found.*maxfev = 2"),
        ({"maxfevs": 2}, TypeError, "maxfevs"),
        ({"xdata": X[:2], "ydata": Y[:2]}, TypeError, "must not exceed"),
    ],
)
def test_invalid_input_raises(change, error, message):
    with pytest.raises(error, match=message):
        curve_fit(**{"f": evaluate_decay, "xdata": X, "ydata": Y} | change)


def test_jac_overrides_traced_jacobian():
    def evaluate_step(x, threshold):
        return 1.0 * (x > threshold)

    def compute_smoothed_jacobian(x, threshold):
        return -np.exp(-(((x - threshold) / 0.3) ** 2))[:, None] / 0.5

    assert curve_fit(evaluate_step, X, evaluate_step(X, 2.3), [2.0], jac=compute_smoothed_jacobian)[
        0
    ] == pytest.approx(2.3, abs=0.09)


def test_untraced_model_call_count():
    calls = []

    def evaluate_and_count(x, *params):
        calls.append(params)
        return make_untraceable(evaluate_decay)(x, *params)

    assert_same_fit(
        curve_fit(evaluate_and_count, X, Y, [2, 1, 1]),
        curve_fit(evaluate_decay, X, Y, [2, 1, 1]),
        1e-8,
    )
    assert len(calls) < 40


def test_model_return_types():
    scalar = np.frompyfunc(lambda x, a, b, c: a * math.exp(-b * x) + c, 4, 1)
    assert_same_fit(curve_fit(scalar, X, Y, [1, 1, 1]), curve_fit(evaluate_decay, X, Y))
    with pytest.raises(TypeError, match=r"must return numbers, got \[None\]"):
        curve_fit(lambda x, a: None, X, Y)


def compute_custom_loss(z):
    return np.array([np.log1p(z) + z / 100, 1 / (1 + z) + 1 / 100, -1 / (1 + z) ** 2])


@traced_and_untraced
@pytest.mark.parametrize("n", [50, 20_000])
@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan", compute_custom_loss])
def test_robust_losses_match_scipy(route, loss, n):
    x = np.linspace(0, 4, n)
    y = evaluate_decay(x, 2.5, 1.3, 0.5) + np.resize(NOISE, n) + 3 * (np.arange(n) % 7 == 3)
    options = {"p0": [2.3, 1.2, 0.6], "loss": loss, "f_scale": 0.5, "sigma": 1 + x / 9}
    expected = optimize.curve_fit(
        evaluate_decay,
        x,
        y,
        method="trf",
        jac=compute_decay_jacobian,
        **options,
        **TIGHT_TOLERANCES,
    )
    assert_same_fit(curve_fit(route(evaluate_decay), x, y, **options), expected)


@traced_and_untraced
@pytest.mark.parametrize(("loss", "fill"), [("cauchy", 9.9e36), ("arctan", 1e13)])
def test_redescending_loss_ignores_outlier_magnitude(route, loss, fill):
    def fit_with_outlier(outlier):
        y = np.where(np.arange(50) % 23 == 7, outlier, Y)
        return curve_fit(route(evaluate_decay), X, y, [2, 1, 1], loss=loss, f_scale=0.2)[0]

    assert_allclose(fit_with_outlier(fill), fit_with_outlier(1e7), rtol=1e-7)


@traced_and_untraced
@pytest.mark.parametrize("loss", ["huber", "soft_l1"])
@pytest.mark.parametrize("fill", [1e7, 1e12, -9.9e36, 1e200])
@pytest.mark.parametrize(("level", "sigma"), [(0, None), (1e6, 1 + X), (0, np.diag(1 + X) ** 2)])
def test_linear_tails_reach_zero_gradient_with_extreme_outliers(route, loss, fill, level, sigma):
    y = np.where(np.arange(50) % 23 == 7, fill, Y + level)
    params = curve_fit(route(evaluate_decay), X, y, [2, 1, 1], sigma, loss=loss, f_scale=0.2)[0]
    std = np.ones(50) if sigma is None else 1 + X
    r = (evaluate_decay(X, *params) - y) / std / 0.2
    influence = np.clip(r, -1, 1) if loss == "huber" else r / np.hypot(1, r)
    assert_allclose(
        influence / std @ compute_decay_jacobian(X, *params), 0, atol=1e-4 if level else 1e-6
    )


def test_large_initial_residuals_are_not_outliers():
    x = np.where(np.arange(50) < 40, 1e-9, 1) * (1 + X)
    params = curve_fit(lambda x, a: a * x, x, 1e9 * x, loss="huber")[0]
    assert_allclose(params, 1e9, rtol=1e-12)


def test_reported_loss_includes_clipped_outliers():
    y, costs = np.where(np.arange(50) == 7, 1e20, Y), []
    options = {"loss": "huber", "f_scale": 0.2}
    unscaled = curve_fit(evaluate_decay, X, y, absolute_sigma=True, **options)[1]
    options["callback"] = lambda intermediate_result: costs.append(intermediate_result.cost)
    assert_allclose(
        curve_fit(evaluate_decay, X, y, **options)[1], unscaled * 0.4e20 / 47, rtol=1e-5
    )
    assert_allclose(costs, 0.2e20)


def test_robust_fit_from_a_start_far_smaller_than_the_data():
    y = Y + 3 * (np.arange(50) % 7 == 3)
    expected = curve_fit(evaluate_decay, X, y, loss="soft_l1", f_scale=0.01)[0] * [1e4, 1, 1e4]
    assert_allclose(
        curve_fit(evaluate_decay, X, 1e4 * y, loss="soft_l1", f_scale=100)[0], expected, rtol=1e-6
    )


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "l1"},
        {"loss": np.sqrt},
        {"loss": lambda z: compute_custom_loss(z) - 1},
        {"loss": "huber", "f_scale": 0},
    ],
)
def test_invalid_loss_raises(options):
    with pytest.raises(ValueError, match=f"{list(options)[-1]} must"):
        curve_fit(evaluate_decay, X, Y, **options)


def test_callback_receives_each_iteration_and_can_stop():
    points, states = [], []
    final_params = curve_fit(evaluate_decay, X, Y, callback=points.append)[0]
    curve_fit(
        evaluate_decay,
        X,
        Y,
        callback=lambda intermediate_result: states.append(intermediate_result),
    )
    assert_allclose(points[-1], final_params, rtol=1e-5)
    assert_allclose([state.x for state in states], points)
    assert_allclose([state.cost for state in states], [s.fun @ s.fun / 2 for s in states])
    with pytest.raises(RuntimeError, match="callback"):
        curve_fit(evaluate_decay, X, Y, callback=lambda _: next(iter(())))


@pytest.mark.parametrize("row_count", [*range(3, 20), 8195, 300_001])
def test_called_model_matches_linear_least_squares_at_every_remainder(row_count):
    rng = np.random.default_rng(row_count)
    x = rng.normal(size=row_count)
    y = 1 + 2 * x + rng.normal(size=row_count)
    y.flags.writeable = False
    params, covariance = curve_fit(lambda x, a, b: float(a) * x + b, x, y)
    expected, unscaled = np.polyfit(x, y, 1, cov="unscaled")
    variance = np.square(np.polyval(expected, x) - y).sum() / (row_count - 2)
    assert_allclose(params, expected, rtol=0, atol=1e-7 * covariance.max() ** 0.5)
    assert_allclose(covariance, unscaled * variance, atol=1e-8 * covariance.max())
