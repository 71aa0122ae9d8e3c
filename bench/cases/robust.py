"""Huber and quantile regression on heavy-tailed noise."""

import numpy as np
from scipy import sparse

from bench import data as datasets
from bench.case import Case, PeerReference, Shape, Target
from bench.cases.estimators import make_implementations
from bench.cases.fits import SMALL_SHAPE

ENTRIES_PER_ROW = 5


def make_heavy_tailed_regression(shape):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(shape.n, shape.d))
    y = values @ rng.normal(size=shape.d) + 3 + rng.standard_t(2, shape.n)
    return datasets.build_dataset(values, shape, y=y, weights=rng.uniform(0.5, 2, shape.n))


def make_sparse_regression(shape):
    rng = np.random.default_rng(0)
    options = {"format": "csr", "rng": rng, "data_sampler": rng.standard_normal}
    X = sparse.random_array(shape[:2], density=ENTRIES_PER_ROW / shape.d, **options)
    coef = 3 * rng.normal(size=shape.d) * (rng.random(shape.d) < 0.1)
    return datasets.Dataset(X, X, X @ coef + rng.standard_t(3, shape.n))


def compute_objective(model, data):
    residuals = data.y - data.X_float64 @ model.coef_ - model.intercept_
    weights = data.fit_options.get("sample_weight", 1.0)
    if hasattr(model, "quantile"):
        losses = residuals * (model.quantile - (residuals < 0))
        return np.sum(weights * (losses + model.alpha * abs(model.coef_).sum()))
    z, epsilon = abs(residuals) / model.scale_, model.epsilon
    losses = model.scale_ * (1 + np.where(z < epsilon, z * z, 2 * epsilon * z - epsilon**2))
    return np.sum(weights * losses) + model.alpha * model.coef_ @ model.coef_


def make_case(name, targets_by_shape, make_data=make_heavy_tailed_regression, **options):
    """The error is the relative excess over scikit-learn's objective."""
    class_name = name.partition("_")[0]
    implementations = make_implementations("linear_model", class_name, intelex=False, **options)

    def compute_error(model, reference):
        data, expected = reference
        return max(compute_objective(model, data) / expected - 1, 0.0)

    return Case(
        name,
        make_data,
        implementations,
        {"targets": [*targets_by_shape]},
        get_targets=lambda shape: [targets_by_shape.get(shape, Target(1))],
        compute_reference=PeerReference(
            implementations[1], lambda model, data: (data, compute_objective(model, data))
        ),
        compute_error=compute_error,
        tolerance=1e-8,
    )


CASES = [
    make_case("HuberRegressor", {Shape(80_000, 50): Target(10), SMALL_SHAPE: Target(2.5)}),
    make_case(
        "QuantileRegressor",
        {Shape(9_000, 20): Target(20), SMALL_SHAPE: Target(2.5)},
        quantile=0.8,
        alpha=0,
        peer_options={"solver": "highs-ipm"},
    ),
    make_case(
        "QuantileRegressor_sparse",
        {Shape(1_000, 800): Target(2), Shape(200, 500): Target(1)},
        make_sparse_regression,
        alpha=5e-4,
    ),
    make_case("QuantileRegressor_wide", {Shape(100, 1_000): Target(2)}, alpha=0.05),
]
