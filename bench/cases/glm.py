"""Generalized linear models. A result is checked by its predictions, or its L1 objective."""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np
from sklearn import linear_model
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import fastml
from bench.case import (
    Case,
    Implementation,
    Shape,
    Target,
    compute_relative_error,
    make_fastml_implementation,
)
from bench.cases.estimators import SKLEARN
from bench.cases.sparse import make_text
from bench.cases.tables import FLIGHTS, make_table
from bench.data import build_dataset

LARGE, SMALL = Shape(400_000, 50, n_classes=2), Shape(1_000, 10, n_classes=2)
REGRESSOR_ALPHA, L1_ALPHA, TWEEDIE_POWER = 1e-4, 0.3, 1.5
GLUM_FAMILIES = {
    "LogisticRegression": "binomial",
    "PoissonRegressor": "poisson",
    "GammaRegressor": "gamma",
    "TweedieRegressor": f"tweedie({TWEEDIE_POWER})",
}


def make_data(name, shape):
    """Return columns with correlation 0.3, and counts, amounts or labels of moderate signal."""
    rng = np.random.default_rng(0)
    values = rng.standard_normal((shape.n, shape.d))
    values += 0.65 * rng.standard_normal((shape.n, 1))
    scores = values @ rng.normal(size=(shape.d, shape.n_classes)) / np.sqrt(shape.d)
    if name == "PoissonRegressor":
        y = rng.poisson(np.exp(scores[:, 0] / 2))
    elif name == "GammaRegressor":
        y = rng.gamma(2, np.exp(scores[:, 0] / 2))
    elif name == "TweedieRegressor":
        y = rng.gamma(rng.poisson(np.exp(scores[:, 0] / 2)))
    else:
        y = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
        y[: shape.n_classes] = np.arange(shape.n_classes)
    return build_dataset(values, shape, y=y, weights=rng.uniform(0.5, 2, shape.n))


def fit_model(module, name, data, **options):
    alpha = 1.0 if name == "LogisticRegression" else REGRESSOR_ALPHA
    if name == "TweedieRegressor":
        options["power"] = TWEEDIE_POWER
    model = getattr(module, name)(alpha=alpha, **options)
    return model.fit(data.X, data.y, **data.fit_options), data.X


def fit_glum(name, data):
    from glum import GeneralizedLinearRegressor

    family, alpha = GLUM_FAMILIES[name], REGRESSOR_ALPHA
    if name == "LogisticRegression":  # glum divides the loss by the total weight
        alpha = 1 / (data.weights.sum() if data.fit_options else len(data.y))
    model = GeneralizedLinearRegressor(family=family, alpha=alpha, l1_ratio=0, gradient_tol=1e-6)
    return model.fit(data.X, data.y, **data.fit_options), data.X


def predict_mean(fit):
    model, X = fit
    return model.predict_proba(X)[:, 1] if hasattr(model, "predict_proba") else model.predict(X)


def compute_error(fit, expected):
    return compute_relative_error(predict_mean(fit), expected)


def compute_reference(name, data):
    solver = "newton-cholesky" if data.X_float64.shape[1] <= 300 else "newton-cg"
    exact = type(data)(data.X_float64, None, data.y, fit_options=data.fit_options)
    return predict_mean(fit_model(linear_model, name, exact, solver=solver, tol=1e-10))


def make_case(name, shapes):
    fit_peer = partial(fit_model, linear_model, name, tol=1e-6, max_iter=1_000)
    return Case(
        name,
        partial(make_data, name),
        [
            make_fastml_implementation(partial(fit_model, fastml, name)),
            Implementation(SKLEARN, partial(fit_peer, solver="lbfgs")),
            Implementation(
                f"{SKLEARN} newton-cholesky",
                partial(fit_peer, solver="newton-cholesky"),
                accepts_shape=lambda shape: shape.d * shape.n_classes <= 2_000,
            ),
            Implementation(
                "glum",
                partial(fit_glum, name),
                required_module="glum",
                accepts_shape=lambda shape: shape.n_classes == 2 and shape.d <= 2_000,
            ),
        ],
        {"targets": shapes},
        lambda shape: [Target(5 if shape == LARGE else 2.5 if shape.n <= 1_000 else 2)],
        partial(compute_reference, name),
        compute_error,
        tolerance=1e-3,
        quick_shapes={"targets": [SMALL]} if name == "LogisticRegression" else {},
    )


def make_flights(shape):
    data = make_table(FLIGHTS, shape)
    return type(data)(data.X, data.X, (data.y > np.quantile(data.y, 0.75)).astype(int))


def fit_pipeline(data, tol=1e-6):
    encoder = OneHotEncoder(), make_column_selector(dtype_include="category")
    transformer = make_column_transformer(encoder, remainder="passthrough")
    model = linear_model.LogisticRegression(solver="newton-cholesky", tol=tol)
    return make_pipeline(transformer, model).fit(data.X, data.y), data.X


def make_text_labels(shape):
    data = make_text(shape)
    return replace(data, y=(data.y > np.median(data.y)).astype(int))


def fit_l1_logistic(module, data, **options):
    """There is no intercept, because liblinear would penalize it."""
    model = module.LogisticRegression(alpha=L1_ALPHA, l1_ratio=1, fit_intercept=False, **options)
    return model.fit(data.X, data.y), data


def fit_l1_peer(solver, data, **options):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of liblinear
        return fit_l1_logistic(linear_model, data, solver=solver, random_state=0, **options)


def compute_l1_objective(fit):
    model, data = fit
    margins = (2 * data.y - 1) * model.decision_function(data.X)
    return np.logaddexp(0, -margins).sum() + L1_ALPHA * abs(model.coef_).sum()


CASES = [
    make_case("LogisticRegression", [LARGE, SMALL, Shape(100_000, 30, n_classes=5)]),
    make_case("PoissonRegressor", [LARGE, SMALL]),
    make_case("GammaRegressor", [LARGE, SMALL]),
    make_case("TweedieRegressor", [LARGE, SMALL]),
    Case(
        "LogisticRegression_l1_text",
        make_text_labels,
        [
            make_fastml_implementation(partial(fit_l1_logistic, fastml)),
            *(
                Implementation(
                    f"{SKLEARN} {solver} {tol=:g}", partial(fit_l1_peer, solver, tol=tol)
                )
                for solver in ("liblinear", "newton-cd")
                for tol in (1e-4, 1e-6)
            ),
        ],
        {"targets": [Shape(5_000, 20_000)]},
        lambda shape: [Target(1)],
        lambda data: compute_l1_objective(fit_l1_peer("liblinear", data, tol=1e-7)),
        lambda fit, expected: max(compute_l1_objective(fit) / expected - 1, 0.0),
        tolerance=1e-6,
    ),
    Case(
        "table_flights_logistic",
        make_flights,
        [
            make_fastml_implementation(partial(fit_model, fastml, "LogisticRegression")),
            Implementation("glum", partial(fit_glum, "LogisticRegression"), required_module="glum"),
            Implementation(SKLEARN, fit_pipeline),
        ],
        {"targets": [FLIGHTS.make_shape()]},
        lambda shape: [Target(5 if shape == FLIGHTS.make_shape() else 2)],
        lambda data: predict_mean(fit_pipeline(data, 1e-10)),
        compute_error,
        tolerance=1e-3,
    ),
]
