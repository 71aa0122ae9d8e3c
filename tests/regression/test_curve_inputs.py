"""`curve_fit` takes the data, models and options that SciPy's takes."""

import functools

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from fastml import curve_fit

X = np.linspace(0, 4, 30)
EXPECTED = [2.5, 1.3]


def evaluate_decay(x, amplitude, rate):
    return amplitude * np.exp(-rate * x)


Y = evaluate_decay(X, *EXPECTED)


@pytest.mark.parametrize("container", [tuple, list, np.array])
@pytest.mark.parametrize("shape", [(30,), (5, 6)])
@pytest.mark.parametrize("nan_policy", [None, "omit"])
def test_meshgrid(container, shape, nan_policy):
    def evaluate_surface(grid, a, b):
        return evaluate_decay(grid[0], a, b) + b * grid[1]

    grid = container(np.meshgrid(np.arange(6), np.arange(5)))
    y = evaluate_surface(grid, *EXPECTED).reshape(shape)
    if nan_policy:
        y.flat[7] = np.nan
    assert_allclose(curve_fit(evaluate_surface, grid, y, nan_policy=nan_policy)[0], EXPECTED)


def test_transposed_output_raises():
    with pytest.raises(ValueError, match=r"shape \(5, 6\), but ydata has shape \(6, 5\)"):
        curve_fit(evaluate_decay, X.reshape(5, 6), Y.reshape(5, 6).T)


@pytest.mark.parametrize("ydata", [0, [0.0], np.float32(2)])
@pytest.mark.parametrize("convert", [lambda a: a, float], ids=["traced", "called"])
@pytest.mark.parametrize("noise", [0, 0.01])
def test_scalar_ydata(ydata, convert, noise):
    def compute_residuals(x, a, b):
        return evaluate_decay(x, convert(a), b) - Y + noise * np.sin(50 * x) + ydata

    expected = optimize.curve_fit(compute_residuals, X, ydata)
    params, covariance = curve_fit(compute_residuals, X, ydata)
    assert_allclose(params, expected[0], rtol=1e-6)
    assert_allclose(covariance, expected[1], rtol=1e-4, atol=1e-20)


@pytest.mark.parametrize(
    "option", [{"epsfcn": 1e-3}, {"diff_step": 0.03}, {"diff_step": [0.1] * 2}]
)
def test_difference_step_of_discontinuous_models(option):
    rounded = curve_fit(lambda x, a, b: evaluate_decay(x, a, b).round(3), X, Y, **option)
    assert_allclose(rounded[0], EXPECTED, rtol=2e-3)
    x = np.linspace(0, 4, 400)
    edge = curve_fit(lambda x, a, b: a * (x > b), x, 2.5 * (x > 1.3), [2, 1.2], **option)
    assert_allclose(edge[0], EXPECTED, rtol=2e-2)


@pytest.mark.parametrize("option", [{"epsfcn": np.nan}, {"diff_step": [0.1] * 3}])
def test_invalid_difference_step_raises(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must"):
        curve_fit(evaluate_decay, X, Y, **option)


@pytest.mark.parametrize("container", [pd.Series, pd.Index, pl.Series, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.float32])
def test_columns_are_converted_to_float64(container, dtype):
    is_table = container.__name__ == "DataFrame"

    def evaluate_power(data, a, b):
        return a + b * np.asarray((data["x"] if is_table else data) ** 5)

    x = np.arange(0, 250, 10).astype(dtype) + 1
    y = 3 + 2e-11 * x.astype(float) ** 5
    params, _ = curve_fit(evaluate_power, container({"x": x} if is_table else x), y)
    assert_allclose(params, [3, 2e-11], rtol=1e-11)


def test_integer_column_still_indexes():
    table = pd.DataFrame({"group": np.arange(30) % 2})
    params, _ = curve_fit(lambda t, a, b: np.array([a, b])[t["group"]], table, EXPECTED * 15)
    assert_allclose(params, EXPECTED)


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, pa.table])
def test_nan_policy_on_tables(container):
    def evaluate_table(table, a, b):
        return evaluate_decay(np.asarray(table["x"]), a, b)

    table = container({"x": np.where(X[3] == X, np.nan, X), "label": ["a"] * 30})
    y = np.where(X[7] == X, np.nan, Y)
    params, _ = curve_fit(evaluate_table, table, y, sigma=1 + X, nan_policy="omit")
    assert_allclose(params, EXPECTED)
    with pytest.raises(ValueError, match=r"NaN: xdata, at \[3\]"):
        curve_fit(evaluate_table, table, Y, nan_policy="raise")


def test_nan_policy_on_sample_rows():
    x, y = np.c_[X, X], np.where(X[7] == X, np.nan, Y)
    fit = functools.partial(curve_fit, lambda x, a, b: evaluate_decay(x[:, 0], a, b))
    assert_allclose(fit(x, y, nan_policy="omit")[0], EXPECTED)
    with pytest.raises(ValueError, match="nan_policy='omit' cannot match"):
        fit(x[1:], y, nan_policy="omit")


@pytest.mark.parametrize(
    "is_equal", [lambda a, b: a == b, np.array_equal, lambda a, b: abs(a - b) < 1e-300, np.equal]
)
@pytest.mark.parametrize("exp", [np.exp, lambda x: np.cbrt(np.exp(3 * x))])
def test_memoized_model(is_equal, exp):
    cache = {}

    def evaluate_cached(x, amplitude, rate):
        if "decay" not in cache or not is_equal(rate, cache["rate"]):
            cache["rate"] = rate
            cache["decay"] = exp(-rate * x)
        return amplitude * cache["decay"]

    for _ in range(2):
        assert_allclose(curve_fit(evaluate_cached, X, Y)[0], EXPECTED)


def test_retained_symbols_have_their_values_at_p0():
    calls = []

    def evaluate_logged(x, a, b):
        calls.append((b, evaluate_decay(x, a, b)))
        return calls[-1][1]

    curve_fit(evaluate_logged, X, Y, [2, 3])
    assert float(calls[0][0]) == 3
    assert_allclose(np.asarray(calls[0][1]), evaluate_decay(X, 2, 3), rtol=1e-14)


@pytest.mark.parametrize("lags", [np.arange(12), np.arange(-3, 9), pd.Series(np.arange(12))])
@pytest.mark.parametrize("start", [0.5, -0.5])
def test_negative_base(lags, start):
    if lags.min() < 0:  # the pole at 0 separates the signs
        start = -abs(start)
    params, _ = curve_fit(lambda k, a, b: a * b**k, lags, 3 * (-0.7) ** lags, [1, start])
    assert_allclose(params, [3, -0.7])


def test_parameter_count_of_wrapped_models():
    decorated = functools.wraps(evaluate_decay)(lambda *args: evaluate_decay(*args))
    partial = functools.partial(lambda _, x, a, b: evaluate_decay(x, a, b), None)
    for model in decorated, partial, lambda x, /, a, b=1, *, c=0: evaluate_decay(x, a, b) + c:
        assert_allclose(curve_fit(model, X, Y)[0], EXPECTED)
