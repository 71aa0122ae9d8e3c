"""The lasso and the elastic net on tall and on wide data, their cross-validation and their path."""

from functools import cache, partial
from importlib import import_module

import numpy as np
from scipy.signal import lfilter
from sklearn import linear_model

from bench import data as datasets
from bench.case import Case, Implementation, Shape, Target, make_fastml_implementation
from bench.cases.estimators import SKLEARN, make_implementations
from bench.cases.fits import SMALL_SHAPE
from bench.data import Dataset

TALL_SHAPE, WIDE_SHAPE, CV_SHAPE = Shape(400_000, 50), Shape(600, 15_000), Shape(300_000, 50)
ALPHA = 0.15  # about a twentieth of the alpha at which all coefficients are zero
CORRELATION = 0.6  # of adjacent columns


def make_sparse_regression(shape):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(shape.n, shape.d))
    values = lfilter([np.sqrt(1 - CORRELATION**2)], [1, -CORRELATION], noise)
    support = rng.choice(shape.d, min(50, shape.d // 2 + 1), replace=False)
    y = values[:, support] @ rng.normal(size=len(support))
    y += 3 + y.std() / 3 * rng.normal(size=shape.n)
    return datasets.build_dataset(values, shape, y=y, weights=rng.uniform(0.5, 2, shape.n))


def build_reference(data):
    """Return `data`, and a cached function that fits scikit-learn at a tight tolerance."""
    X, weights = data.X_float64, data.fit_options.get("sample_weight")
    options = {"precompute": len(X) > X.shape[1], "tol": 1e-8, "max_iter": 100_000}

    @cache
    def fit_reference(alpha, l1_ratio):
        return linear_model.ElasticNet(alpha, l1_ratio=l1_ratio, **options).fit(X, data.y, weights)

    return data, fit_reference


def compute_excess_objective(model, reference):
    """Return the relative excess over the objective of the reference fit."""
    data, fit_reference = reference
    alpha, weights = getattr(model, "alpha_", ALPHA), data.fit_options.get("sample_weight")
    X, l1_ratio = data.X_float64, getattr(model, "l1_ratio", 1.0)
    actual, expected = (
        np.average((data.y - X @ fit.coef_ - fit.intercept_) ** 2, weights=weights) / 2
        + alpha * (l1_ratio * abs(fit.coef_).sum() + (1 - l1_ratio) * (fit.coef_**2).sum() / 2)
        for fit in (model, fit_reference(alpha, l1_ratio))
    )
    return max(actual / expected - 1, 0.0)


def fit_model(package, name, data, **options):
    model = getattr(import_module(package), name)(ALPHA, **options)
    return model.fit(data.X, data.y, **data.fit_options)


def fit_sklearn(name, data):
    is_tall = data.X.shape[0] > data.X.shape[1]
    return fit_model("sklearn.linear_model", name, data, precompute=is_tall)


def make_case(name, implementations, targets_by_shape):
    return Case(
        name,
        make_sparse_regression,
        implementations,
        {"targets": [*targets_by_shape]},
        get_targets=lambda shape: [targets_by_shape.get(shape, Target(1))],
        compute_reference=build_reference,
        compute_error=compute_excess_objective,
        tolerance=1e-4,  # that of the peers
    )


def make_fit_case(name):
    skglm = Implementation(
        "skglm",
        partial(fit_model, "skglm", name),
        required_module="skglm",
        needs_warmup=True,
        accepts_shape=lambda shape: shape.d > shape.n and not shape.weighted,
    )
    return make_case(
        name,
        [
            make_fastml_implementation(partial(fit_model, "fastml", name)),
            Implementation(SKLEARN, partial(fit_sklearn, name)),
            skglm,
        ],
        {TALL_SHAPE: Target(8), WIDE_SHAPE: Target(3), SMALL_SHAPE: Target(2.5)},
    )


def make_cv_case(name):
    implementations = make_implementations("linear_model", name, intelex=False)
    return make_case(name, implementations, {CV_SHAPE: Target(40), SMALL_SHAPE: Target(2.5)})


def make_path_data(shape):
    """Return `make_sparse_regression`, with further targets on the first columns."""
    data, extra_count = make_sparse_regression(shape), shape.n_targets - 1
    if not extra_count:
        return data
    rng, columns = np.random.default_rng(1), data.X_float64[:, :5]
    extra = columns @ rng.normal(size=(columns.shape[1], extra_count))
    y = np.c_[data.y, extra + rng.normal(size=extra.shape)].astype(shape.dtype)
    return Dataset(data.X, data.X_float64, y)


def fit_path(package, data):
    return import_module(package).lasso_path(data.X, data.y, eps=0.01)[:2]


def compute_path_objectives(path, data):
    alphas, coefs = path
    coefs, y = coefs.reshape(-1, *coefs.shape[-2:]), data.y.reshape(len(data.y), -1)
    losses = [((y - data.X_float64 @ coef) ** 2).sum() / (2 * len(y)) for coef in coefs.T]
    return losses + alphas * np.linalg.norm(coefs, axis=0).sum(axis=0)


def build_path_reference(data):
    path = linear_model.lasso_path(data.X_float64, data.y, eps=0.01, tol=1e-7, max_iter=100_000)
    return data, compute_path_objectives(path[:2], data)


def compute_excess_path_objective(path, reference):
    data, expected = reference
    return max((compute_path_objectives(path, data) / expected).max() - 1, 0.0)


PATH_CASE = Case(
    "lasso_path",
    make_path_data,
    [
        make_fastml_implementation(partial(fit_path, "fastml")),
        Implementation(SKLEARN, partial(fit_path, "sklearn.linear_model")),
    ],
    {
        "targets": [
            SMALL_SHAPE,
            Shape(200, 2_000),
            Shape(20_000, 50),
            Shape(2_000, 50, n_targets=4),
            Shape(100, 500, n_targets=4),
        ]
    },
    get_targets=lambda shape: [Target(2.5 if shape == SMALL_SHAPE else 2)],
    compute_reference=build_path_reference,
    compute_error=compute_excess_path_objective,
    tolerance=1e-3,  # scikit-learn's duality gap is relative to the objective at zero
)

CASES = [
    *map(make_fit_case, ["Lasso", "ElasticNet"]),
    *map(make_cv_case, ["LassoCV", "ElasticNetCV"]),
    PATH_CASE,
]
