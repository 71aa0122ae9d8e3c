"""Nonlinear least squares, against SciPy's `curve_fit`."""

from functools import partial
from types import SimpleNamespace

import numpy as np
from scipy import optimize

import fastml
from bench import data as datasets
from bench.case import Case, Implementation, Shape, Target, make_fastml_implementation

INITIAL_PARAMETERS = (0.0, 1.0, 1.0)


def evaluate_model(x, w0, w1, w2):
    return w0 + np.exp(w1 * x[0]) + np.sin(w2 * x[1])


def make_curve_data(shape):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (2, shape.n))
    y = evaluate_model(x, 0.5, 0.7, 2.0) + 0.1 * rng.standard_normal(shape.n)
    return SimpleNamespace(x=x.astype(shape.dtype), y=y.astype(shape.dtype))


def evaluate_untraceable_model(x, w0, w1, w2):
    return evaluate_model(x, float(w0), w1, w2)


def compute_jacobian(x, w0, w1, w2):
    return np.stack([np.ones_like(x[0]), x[0] * np.exp(w1 * x[0]), x[1] * np.cos(w2 * x[1])], 1)


def fit_curve(library, data, f=evaluate_model, **options):
    return library.curve_fit(f, data.x, data.y, INITIAL_PARAMETERS, **options)[0]


def make_curve_fit_case(name, ratio, **options):
    return Case(
        name,
        make_data=make_curve_data,
        implementations=[
            make_fastml_implementation(partial(fit_curve, fastml, **options)),
            Implementation("SciPy", partial(fit_curve, optimize, **options)),
        ],
        shapes={"targets": [Shape(100, 2), Shape(10**6, 2)]},
        long_shapes={"targets": [Shape(10**4, 2)], "n": [Shape(10**k, 2) for k in range(2, 7)]},
        quick_shapes={"targets": [Shape(100_000, 2)]},
        get_targets=lambda shape: [Target(ratio if shape.n >= 10**6 else min(ratio, 2))],
        compute_reference=partial(
            fit_curve, optimize, ftol=1e-15, xtol=1e-15, gtol=1e-15, **options
        ),
        tolerance=1e-5,
    )


def evaluate_row_model(X, intercept, *weights):
    return intercept + np.tanh(sum(weight * X[:, j] for j, weight in enumerate(weights)))


def make_row_data(shape):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=shape[:2]), rng.normal(size=shape.d) / shape.d**0.5
    y = evaluate_row_model(X, 0.5, *weights) + 0.1 * rng.standard_normal(shape.n)
    return datasets.build_dataset(X, shape, y=y)


def make_row_start(data):
    return np.full(data.X_float64.shape[1] + 1, 0.1)


def fit_estimator(data):
    model = fastml.NonlinearRegression(evaluate_row_model, make_row_start(data))
    return model.fit(data.X, data.y).params_


def fit_rows_with_scipy(data, **options):
    X, y = np.asarray(data.X), np.asarray(data.y)
    return optimize.curve_fit(evaluate_row_model, X, y, make_row_start(data), **options)[0]


CASES = [
    Case(
        "NonlinearRegression",
        make_row_data,
        [make_fastml_implementation(fit_estimator), Implementation("SciPy", fit_rows_with_scipy)],
        {"targets": [Shape(1_000, 4), Shape(200_000, 8)]},
        get_targets=lambda shape: [Target(2)],
        compute_reference=partial(fit_rows_with_scipy, ftol=1e-15, xtol=1e-15, gtol=1e-15),
        tolerance=1e-4,
    ),
    make_curve_fit_case("curve_fit", 15),
    make_curve_fit_case("curve_fit_jac", 1, jac=compute_jacobian),
    make_curve_fit_case("curve_fit_called", 1, f=evaluate_untraceable_model),
]
