"""Methods of fitted nonlinear models, and spline and robust fits, checked against the peers."""

from functools import partial

import numpy as np
from sklearn import cluster, decomposition, manifold
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer

import fastml
from bench import data as datasets
from bench.case import (
    Case,
    Implementation,
    PeerReference,
    Shape,
    Target,
    compute_relative_error,
    make_fastml_implementation,
)
from bench.cases import basis, ica, nonlinear
from bench.cases.estimators import SKLEARN
from bench.cases.isomap import make_curved_sheet

TRAINING_ROW_COUNT = 500


def make_method_case(
    name,
    method,
    make_data,
    make_fastml_model,
    make_peer_model,
    compute_error=compute_relative_error,
    tolerance=1e-6,
):
    """Return a case that times `method` on all rows, after a fit to `TRAINING_ROW_COUNT` rows."""

    def fit_first_rows(make_model, data):
        y = None if data.y is None else data.y[:TRAINING_ROW_COUNT]
        return make_model(data).fit(data.X[:TRAINING_ROW_COUNT], y), data

    def call_method(arguments):
        model, data = arguments
        return getattr(model, method)(data.X, *[data.y] * (method == "score"))

    peer = Implementation(SKLEARN, call_method, setup=partial(fit_first_rows, make_peer_model))
    return Case(
        f"{name}_{method}",
        make_data,
        [
            make_fastml_implementation(
                call_method, setup=partial(fit_first_rows, make_fastml_model)
            ),
            peer,
        ],
        {"targets": [Shape(1_000, 5), Shape(20_000, 20)]},
        get_targets=lambda shape: [Target(2)],
        compute_reference=PeerReference(peer),
        compute_error=compute_error,
        tolerance=tolerance,
    )


def make_estimator_case(
    module, name, method, get_options, make_data=datasets.make_points, **check_options
):
    def make_model(library, data):
        return getattr(library, name)(**get_options(data))

    return make_method_case(
        name,
        method,
        make_data,
        partial(make_model, fastml),
        partial(make_model, module),
        **check_options,
    )


def compute_magnitude_error(result, expected):
    """Compare absolute values, since the sign of each component is arbitrary."""
    return compute_relative_error(np.abs(result), np.abs(expected))


def get_rbf_options(data):
    return {"n_components": 3, "kernel": "rbf", "gamma": 1 / data.X_float64.var(axis=0).sum()}


def get_kmeans_options(data):
    return {"n_clusters": 8, "init": data.X_float64[:8], "tol": 0}


def get_neighbor_options(_data):
    return {"n_neighbors": 12}


def get_ica_options(data):
    return {"w_init": np.eye(data.X_float64.shape[1]), "tol": 1e-6, "whiten_solver": "eigh"}


def compute_norm_error(result, expected):
    """Compare the row norms of whitened signals, which are invariant under rotation."""
    return compute_relative_error(
        *(np.linalg.norm(signals, axis=1) for signals in (result, expected))
    )


def make_spline_model(_data=None):
    return fastml.BasisRegression(SplineTransformer(include_bias=False))


def make_spline_pipeline(_data=None):
    return make_pipeline(SplineTransformer(include_bias=False), LinearRegression())


FUNCTION_MODEL_FACTORIES = (
    lambda _: fastml.BasisRegression(basis.FUNCTIONS),
    lambda _: basis.make_function_pipeline(),
)

CASES = [
    make_estimator_case(
        decomposition,
        "KernelPCA",
        "transform",
        get_rbf_options,
        compute_error=compute_magnitude_error,
    ),
    make_estimator_case(
        decomposition,
        "FastICA",
        "transform",
        get_ica_options,
        ica.make_mixture,
        compute_error=compute_norm_error,
    ),
    make_estimator_case(cluster, "KMeans", "score", get_kmeans_options, tolerance=1e-3),
    make_estimator_case(
        manifold,
        "Isomap",
        "transform",
        get_neighbor_options,
        make_curved_sheet,
        compute_error=compute_magnitude_error,
    ),
    make_estimator_case(
        manifold,
        "LocallyLinearEmbedding",
        "transform",
        get_neighbor_options,
        make_curved_sheet,
        compute_error=compute_magnitude_error,
    ),
    make_method_case(
        "BasisRegression", "predict", basis.make_nonlinear_regression, *FUNCTION_MODEL_FACTORIES
    ),
    make_method_case(
        "BasisRegression", "score", basis.make_nonlinear_regression, *FUNCTION_MODEL_FACTORIES
    ),
    make_method_case(
        "splines",
        "predict",
        basis.make_nonlinear_regression,
        make_spline_model,
        make_spline_pipeline,
    ),
    basis.make_basis_case(
        "splines", make_spline_model, make_spline_pipeline, [Shape(200_000, 3)], 2
    ),
    nonlinear.make_curve_fit_case("curve_fit_robust", 2, loss="soft_l1", f_scale=0.1, method="trf"),
]
