"""Batch gradient descent against the NumPy loop, and SGDRegressor against scikit-learn's."""

from functools import partial

import numpy as np

import fastml
from bench import data as datasets
from bench.case import (
    Case,
    Implementation,
    PeerReference,
    Shape,
    Target,
    make_fastml_implementation,
)
from bench.cases.estimators import make_implementations

STEP_COUNT = 100
LARGE_SHAPE, SMALL_SHAPE = Shape(500_000, 64), Shape(1_000, 10)
SHAPES = {"targets": [LARGE_SHAPE, SMALL_SHAPE]}
LONG_SHAPES = {"targets": [Shape(200_000, 16)], "n": [Shape(10**k, 16) for k in range(2, 7)]}
LOSS_DERIVATIVES = {
    "squared_error": lambda residual: 2 * residual,
    "huber": lambda residual: residual.clip(-0.1, 0.1),
}


def compute_step_size(data):
    return 1.28 / len(data.y) / max(64, data.X_float64.shape[1])


def run_numpy_descent(data, loss):
    coef, intercept, step_size = np.zeros(data.X_float64.shape[1]), 0.0, compute_step_size(data)
    for _ in range(STEP_COUNT):
        derivative = LOSS_DERIVATIVES[loss](data.X_float64 @ coef + intercept - data.y)
        coef -= step_size * (derivative @ data.X_float64)
        intercept -= step_size * derivative.sum()
    return np.append(coef, intercept)


def run_fastml_descent(data, loss):
    model = fastml.GradientDescentRegressor(
        compute_step_size(data), loss=loss, max_iter=STEP_COUNT, tol=None
    )
    model.fit(data.X, data.y)
    return np.append(model.coef_, model.intercept_)


def make_size_targets(ratio):
    return lambda shape: [Target(ratio if shape.n >= 100_000 else 1)]


def make_batch_case(name, loss, ratio):
    run_numpy = partial(run_numpy_descent, loss=loss)
    implementations = [
        make_fastml_implementation(partial(run_fastml_descent, loss=loss)),
        Implementation("NumPy", run_numpy),
    ]
    return Case(
        name,
        datasets.make_regression,
        implementations,
        SHAPES,
        make_size_targets(ratio),
        compute_reference=PeerReference(implementations[1]),
        long_shapes=LONG_SHAPES,
    )


def make_sgd_case(name, ratio, tolerance, **options):
    """Time five epochs. The error is the relative excess of training loss over scikit-learn's."""
    options = {"max_iter": 5, "tol": None, "random_state": 0, **options}

    def compute_loss(model, data):
        return np.mean((data.X_float64 @ model.coef_ + model.intercept_ - data.y) ** 2)

    implementations = make_implementations("linear_model", "SGDRegressor", intelex=False, **options)
    return Case(
        name,
        datasets.make_regression,
        implementations,
        SHAPES,
        make_size_targets(ratio),
        long_shapes=LONG_SHAPES,
        compute_reference=PeerReference(
            implementations[1], lambda model, data: (data, compute_loss(model, data))
        ),
        compute_error=lambda model, expected: max(
            compute_loss(model, expected[0]) / expected[1] - 1, 0
        ),
        tolerance=tolerance,
    )


CASES = [
    make_batch_case("descent_squared", "squared_error", 20),
    make_batch_case("descent_huber", "huber", 2),
    make_sgd_case("SGDRegressor", 40, 1e-9),
    # The row order differs from scikit-learn's, and so does the noise in the loss.
    make_sgd_case("SGDRegressor_by_row", 3, 0.05, eta0=0.01),
]
