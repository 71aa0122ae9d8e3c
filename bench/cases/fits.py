"""Fits of least squares, ridge, PCA and LDA."""

from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np
import scipy.linalg
from sklearn.decomposition import PCA

import fastml
from bench import data as datasets
from bench.case import (
    Case,
    Implementation,
    Shape,
    Target,
    compute_relative_error,
    make_fastml_implementation,
)
from bench.cases.estimators import SKLEARN, fit_model, make_implementations
from bench.cases.kernels import (
    compute_max_relative_error,
    compute_numpy_scatter,
    make_optional_peer,
)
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

SMALL_SHAPE = Shape(1_000, 10)
SHAPES = {
    "targets": [*STANDARD_SHAPES, *VARIANT_SHAPES, SMALL_SHAPE],
    "memory": [TYPICAL_SHAPE],
}
LONG_SHAPES = {
    "targets": LONG_VARIANT_SHAPES,
    "memory": [
        STANDARD_SHAPES[0],
        STANDARD_SHAPES[-1],
        *(s for s in VARIANT_SHAPES + LONG_VARIANT_SHAPES if s.form != "float64" and s.d >= 64),
    ],
    **{key: shapes + LONG_SCALING_SHAPES.get(key, []) for key, shapes in SCALING_SHAPES.items()},
}
QUICK_SHAPES = {"targets": [TYPICAL_SHAPE, SMALL_SHAPE], "memory": [Shape(200_000, 64)]}
TRUNCATED_PCA_OPTIONS = {
    "shapes": {"targets": [Shape(20_000, 784), Shape(500, 5_000)]},
    "quick_shapes": {},
    "long_shapes": {},
}


def make_fit_targets(*target_functions):
    """Combine `target_functions`, except on small data, where input validation dominates a fit."""

    def get_targets(shape):
        if shape.n <= SMALL_SHAPE.n and shape.d <= SMALL_SHAPE.d:
            return [Target(2.5, against=SKLEARN), Target(1)]
        return [target for function in target_functions for target in function(shape)]

    return get_targets


def compute_reference_coef(data, alpha=0.0):
    """Return the minimum-norm coefficients from the SVD, with the intercepts as the last row."""
    y = data.y.reshape(len(data.y), -1).astype(float)
    weights = data.fit_options.get("sample_weight", np.ones(len(y))).astype(float)
    X_mean, y_mean = (weights @ values / weights.sum() for values in (data.X_float64, y))
    sqrt_weights = np.sqrt(weights)[:, None]
    U, singular_values, Vt = np.linalg.svd(
        (data.X_float64 - X_mean) * sqrt_weights, full_matrices=False
    )
    nonzero_mask = singular_values > 1e-11 * singular_values[0]
    filter_factors = singular_values[nonzero_mask] / (singular_values[nonzero_mask] ** 2 + alpha)
    coef = (Vt[nonzero_mask].T * filter_factors) @ (U.T @ ((y - y_mean) * sqrt_weights))[
        nonzero_mask
    ]
    return np.vstack([coef, y_mean - X_mean @ coef])


def compute_coef_error(model, expected):
    coef = np.atleast_2d(model.coef_).T
    return compute_relative_error(np.vstack([coef, model.intercept_]), expected)


def compute_reference_axes(data):
    _, singular_values, axes = np.linalg.svd(
        data.X_float64 - data.X_float64.mean(axis=0), full_matrices=False
    )
    return singular_values, axes


def compute_pca_error(model, expected):
    """Return the largest error in the singular values, score covariance and orthonormality."""
    (singular_values, expected_axes), axes = expected, model.components_.astype(float)
    nonzero_mask = singular_values[: len(axes)] > 1e-8 * singular_values[0]
    scores = (axes @ expected_axes.T * singular_values)[nonzero_mask]
    expected_norms = singular_values[: len(axes)][nonzero_mask]
    return compute_max_relative_error(
        (model.singular_values_[nonzero_mask] / expected_norms, scores @ scores.T, axes @ axes.T),
        (np.ones(len(expected_norms)), np.diag(expected_norms**2), np.eye(len(axes))),
    )


def fit_onedal_pca(onedal, data, n_components=None):
    return onedal.PCA(n_components=n_components or min(data.X.shape)).fit(np.asarray(data.X))


def make_pca_case(name, shape_options, get_targets, **options):
    """Add scikit-learn's other solvers for shapes where "covariance_eigh" is slow or inaccurate."""

    def make_solver_implementation(name, accepts_shape):
        model = partial(PCA, svd_solver=name, **options)
        return Implementation(
            f"{SKLEARN} {name}", partial(fit_model, model), accepts_shape=accepts_shape
        )

    peer_options = {"svd_solver": "covariance_eigh"}
    implementations = [
        *make_implementations(
            "decomposition", "PCA", intelex=False, peer_options=peer_options, **options
        ),
        # intelex's own PCA does not import under scikit-learn 1.10.
        make_optional_peer("oneDAL", "onedal.decomposition", partial(fit_onedal_pca, **options)),
        make_solver_implementation(
            "full", lambda shape: shape.n < 4 * shape.d or shape.columns == "ill"
        ),
        make_solver_implementation("arpack", lambda shape: bool(options) and shape.d > 200),
    ]
    implementations[1:3] = [
        replace(entry, accepts_shape=lambda s: s.d < 3 * s.n + 200)
        for entry in implementations[1:3]
    ]
    checks = {"compute_reference": compute_reference_axes, "compute_error": compute_pca_error}
    return make_fit_case(
        name,
        datasets.make_regression,
        implementations,
        **shape_options,
        get_targets=get_targets,
        **checks,
    )


def compute_reference_discriminants(data):
    means = [data.X_float64[data.y == label].mean(axis=0) for label in np.unique(data.y)]
    within, _ = compute_numpy_scatter(data.X_float64, data.y)
    coef = np.linalg.solve(within / len(data.y), np.transpose(means)).T
    return coef - coef[0]


def compute_lda_error(model, expected):
    # Only differences between classes affect predictions; the common offset depends on the solver.
    if len(model.coef_) == 1:
        return compute_relative_error(model.coef_[0], expected[1])
    return compute_relative_error(model.coef_ - model.coef_[0], expected)


def solve_lstsq(data, driver):
    return scipy.linalg.lstsq(data.X, data.y, lapack_driver=driver)[0]


def solve_with_refinement(data, step_count=1, convert=lambda values: values.astype(np.longdouble)):
    """Solve by QR, and refine with residuals in the arithmetic that `convert` gives the arrays."""
    rotated, upper = scipy.linalg.qr_multiply(data.X, data.y)
    coef = scipy.linalg.solve_triangular(upper, rotated, check_finite=False)
    X, y = convert(data.X), convert(data.y)
    for _ in range(step_count):
        gradient = (y - X.dot(convert(coef))).dot(X).astype(float)
        coef = coef + scipy.linalg.cho_solve((upper, False), gradient, check_finite=False)
    return coef


def fit_without_intercept(data):
    return fastml.linear_fit(data.X, data.y, fit_intercept=False).coef


make_fit_case = partial(
    Case,
    shapes=SHAPES,
    quick_shapes=QUICK_SHAPES,
    long_shapes=LONG_SHAPES,
    tolerance=1e-8,
    count_flops=count_gram_flops,
)

CASES = [
    make_fit_case(
        "LinearRegression",
        datasets.make_regression,
        make_implementations("linear_model", "LinearRegression"),
        get_targets=make_fit_targets(
            make_width_targets(2.5, 2), make_width_targets(25, 10, against=SKLEARN)
        ),
        compute_reference=compute_reference_coef,
        compute_error=compute_coef_error,
    ),
    make_fit_case(
        "Ridge",
        datasets.make_regression,
        make_implementations("linear_model", "Ridge"),
        get_targets=make_fit_targets(make_width_targets(2.5, 2)),
        compute_reference=partial(compute_reference_coef, alpha=1.0),
        compute_error=compute_coef_error,
    ),
    make_pca_case("PCA", {}, make_fit_targets(make_width_targets(3, 2))),
    make_pca_case("PCA_leading", TRUNCATED_PCA_OPTIONS, make_width_targets(2, 2), n_components=5),
    make_fit_case(
        "LDA",
        datasets.make_classification,
        make_implementations(
            "discriminant_analysis",
            "LinearDiscriminantAnalysis",
            intelex=False,
            peer_options={"solver": "eigen"},
        ),
        get_targets=make_fit_targets(make_width_targets(15, 6)),
        compute_reference=compute_reference_discriminants,
        compute_error=compute_lda_error,
    ),
    Case(
        "ill_conditioned",
        datasets.make_ill_conditioned,
        [
            make_fastml_implementation(fit_without_intercept),
            Implementation("lstsq gelsd", partial(solve_lstsq, driver="gelsd")),
            Implementation("lstsq gelsy", partial(solve_lstsq, driver="gelsy")),
        ],
        {"targets": [TYPICAL_SHAPE, SMALL_SHAPE]},
        long_shapes={"targets": STANDARD_SHAPES, "memory": [TYPICAL_SHAPE]},
        quick_shapes={"targets": [Shape(200_000, 32)]},
        get_targets=lambda shape: [Target(3 if shape.n > SMALL_SHAPE.n else 2.5)],
        compute_reference=lambda data: np.linalg.lstsq(data.X_float64, data.y, rcond=0)[0],
        tolerance=1e-6,  # the normal equations reach about 1e-2
    ),
    Case(
        "ill_conditioned_refined",
        datasets.make_ill_conditioned,
        [
            make_fastml_implementation(fit_without_intercept),
            Implementation("QR, refined in long double", solve_with_refinement),
        ],
        {"targets": [SMALL_SHAPE]},
        get_targets=lambda shape: [Target(1)],
        compute_reference=partial(
            solve_with_refinement, step_count=2, convert=np.frompyfunc(Fraction, 1, 1)
        ),
        tolerance=1e-11,  # `lstsq` reaches about 1e-9
    ),
]
