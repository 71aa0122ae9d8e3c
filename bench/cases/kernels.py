"""Gram, covariance, scatter and gradient kernels against loops, NumPy and tuned libraries."""

from importlib import import_module
from operator import attrgetter

import numba
import numpy as np

import fastml
from bench import data as datasets
from bench.case import (
    Case,
    Implementation,
    Shape,
    compute_relative_error,
    make_fastml_implementation,
)
from bench.cases import loops
from bench.cases.one_pass import (
    LONG_SCALING_SHAPES,
    LONG_VARIANT_SHAPES,
    SCALING_SHAPES,
    STANDARD_SHAPES,
    TYPICAL_SHAPE,
    VARIANT_SHAPES,
    count_gram_flops,
    make_width_targets,
)

SHAPES = {"targets": [*STANDARD_SHAPES, Shape(10_000, 16)], **SCALING_SHAPES}
QUICK_SHAPES = {"targets": [TYPICAL_SHAPE], **SCALING_SHAPES}
LONG_SHAPES = {"targets": VARIANT_SHAPES + LONG_VARIANT_SHAPES, **LONG_SCALING_SHAPES}


def make_baselines(loop, *fields, count_operations=count_gram_flops):
    """Return `loop` in Python and in Numba, each limited to sizes that take about a second."""
    compiled = numba.njit(loop)

    def make_baseline(name, function, max_operations):
        return Implementation(
            name,
            lambda arguments: function(*arguments),
            role="baseline",
            setup=lambda data: [getattr(data, field) for field in fields],
            needs_warmup=function is compiled,
            accepts_shape=lambda shape: count_operations(shape) <= max_operations,
        )

    return [make_baseline("Numba loop", compiled, 1e9), make_baseline("Python loop", loop, 1.5e6)]


def convert_to_float(X):
    X = np.asarray(X)
    return X if X.dtype.kind == "f" else X.astype(float)


def compute_numpy_gram(X):
    X = convert_to_float(X)
    return X.T @ X


def compute_numpy_weighted_gram(X, weights):
    # Scaling both factors by sqrt(weights) lets BLAS compute only one triangle.
    return compute_numpy_gram(np.asarray(X) * np.sqrt(weights)[:, None])


def compute_numpy_covariance(X):
    return np.atleast_2d(np.cov(X, rowvar=False))


def compute_numpy_scatter(X, labels):
    X = convert_to_float(X)
    counts = np.bincount(labels)
    within, means = 0.0, []
    for label in range(len(counts)):
        class_rows = X[labels == label]
        means.append(class_rows.mean(axis=0))
        class_rows -= means[-1]
        within = within + class_rows.T @ class_rows
    centered_means = np.array(means) - np.average(means, axis=0, weights=counts)
    return within, compute_numpy_weighted_gram(centered_means, counts)


def compute_numpy_gradient(data):
    """Compute only the coefficient gradient, omitting the loss and the intercept gradient."""
    X = convert_to_float(data.X)
    return None, 2 * (X.T @ (X @ data.coef - data.y)), None


def compute_reference_loss_gradient(data):
    residual = data.X_float64 @ data.coef - data.y
    return residual @ residual, 2 * (residual @ data.X_float64), 2 * residual.sum()


def compute_max_relative_error(result, expected):
    pairs = zip(result, expected, strict=True)
    return np.max(
        [
            compute_relative_error(actual, reference)
            for actual, reference in pairs
            if actual is not None
        ]
    )


def make_optional_peer(name, module, call):
    """Return a peer that runs `call(module, data)`, and only if `module` is installed."""
    return Implementation(
        name,
        lambda arguments: call(*arguments),
        setup=lambda data: (import_module(module), data),
        required_module=module.partition(".")[0],
    )


def compute_tabmat_gram(tabmat, data):
    return tabmat.DenseMatrix(convert_to_float(data.X)).sandwich(data.weights)


def compute_onedal_covariance(onedal, data):
    return onedal.EmpiricalCovariance().fit(np.asarray(data.X)).covariance_


CASES = [
    Case(
        "gram",
        datasets.make_regression,
        [
            make_fastml_implementation(lambda data: fastml.gram(data.X)),
            Implementation("NumPy", lambda data: compute_numpy_gram(data.X)),
            *make_baselines(loops.compute_gram, "X_float64"),
        ],
        SHAPES,
        quick_shapes=QUICK_SHAPES,
        long_shapes=LONG_SHAPES,
        get_targets=make_width_targets(2, 2, slack=20e-6),
        compute_reference=lambda data: compute_numpy_gram(data.X_float64),
        count_flops=count_gram_flops,
    ),
    Case(
        "weighted_gram",
        datasets.make_regression,
        [
            make_fastml_implementation(
                lambda data: fastml.gram(data.X, sample_weight=data.weights)
            ),
            Implementation("NumPy", lambda data: compute_numpy_weighted_gram(data.X, data.weights)),
            make_optional_peer("tabmat", "tabmat", compute_tabmat_gram),
            *make_baselines(loops.compute_weighted_gram, "X_float64", "weights"),
        ],
        SHAPES,
        quick_shapes=QUICK_SHAPES,
        long_shapes=LONG_SHAPES,
        get_targets=make_width_targets(3, 2),
        compute_reference=lambda data: (data.X_float64.T * data.weights) @ data.X_float64,
        count_flops=count_gram_flops,
    ),
    Case(
        "covariance",
        datasets.make_regression,
        [
            make_fastml_implementation(lambda data: fastml.covariance(data.X)),
            Implementation("NumPy", lambda data: compute_numpy_covariance(data.X)),
            make_optional_peer("oneDAL", "onedal.covariance", compute_onedal_covariance),
            *make_baselines(loops.compute_covariance, "X_float64"),
        ],
        SHAPES,
        quick_shapes=QUICK_SHAPES,
        long_shapes=LONG_SHAPES,
        get_targets=make_width_targets(3, 2),
        compute_reference=lambda data: compute_numpy_covariance(data.X_float64),
        count_flops=count_gram_flops,
    ),
    Case(
        "scatter",
        datasets.make_classification,
        [
            make_fastml_implementation(
                lambda data: attrgetter("within", "between")(fastml.scatter(data.X, data.y))
            ),
            Implementation("NumPy", lambda data: compute_numpy_scatter(data.X, data.y)),
            *make_baselines(loops.compute_scatter, "X_float64", "y"),
        ],
        SHAPES,
        quick_shapes=QUICK_SHAPES,
        long_shapes=LONG_SHAPES,
        get_targets=make_width_targets(3, 2),
        compute_reference=lambda data: compute_numpy_scatter(data.X_float64, data.y),
        compute_error=compute_max_relative_error,
        count_flops=count_gram_flops,
    ),
    Case(
        "loss_gradient",
        datasets.make_regression,
        [
            make_fastml_implementation(
                lambda data: fastml.loss_gradient(data.X, data.y, data.coef)
            ),
            Implementation("NumPy", compute_numpy_gradient),
            *make_baselines(
                loops.compute_loss_gradient,
                "X_float64",
                "y",
                "coef",
                count_operations=lambda s: 4 * s.n * s.d,
            ),
        ],
        SHAPES,
        quick_shapes=QUICK_SHAPES,
        long_shapes=LONG_SHAPES,
        get_targets=make_width_targets(2, 2),
        compute_reference=compute_reference_loss_gradient,
        compute_error=compute_max_relative_error,
        count_flops=lambda shape: 0,
    ),
]
