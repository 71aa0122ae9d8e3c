"""k-means: Lloyd iterations from fixed centers, complete fits, and methods of a fitted model."""

from importlib import import_module

import numpy as np
from scipy.spatial.distance import cdist

from bench import data as datasets
from bench.case import Case, Implementation, PeerReference, Shape, Target
from bench.cases.estimators import make_implementations

CLUSTER_COUNT, MAX_ITERATIONS = 64, 50
OPTIONS = {"n_clusters": CLUSTER_COUNT, "max_iter": MAX_ITERATIONS, "tol": 0, "random_state": 0}
FASHION = Shape(60_000, 50, "fashion")
SHAPES = {"targets": [FASHION, Shape(1_000, 10)]}
LONG_SHAPES = {
    "targets": [Shape(60_000, 50), Shape(60_000, 50, "float32"), Shape(200_000, 3, "roll")]
}


def fit_from_first_rows(make_model, data):
    return make_model().set_params(init=data.X_float64[:CLUSTER_COUNT]).fit(
        data.X
    ).cluster_centers_, data


def fit_from_default_init(make_model, data):
    return make_model().fit(data.X).cluster_centers_, data


def fit_faiss(data):
    points = np.ascontiguousarray(data.X, np.float32)
    model = import_module("faiss").Kmeans(
        points.shape[1],
        CLUSTER_COUNT,
        niter=MAX_ITERATIONS,
        min_points_per_centroid=1,
        max_points_per_centroid=10**7,
    )
    model.train(points, init_centroids=points[:CLUSTER_COUNT])
    return model.centroids, data


def compute_inertia(centers, data):
    return cdist(data.X_float64, centers, "sqeuclidean").min(axis=1).sum()


def make_fit_case(name, call, tolerance, *extra_peers):
    implementations = make_implementations("cluster", "KMeans", call=call, **OPTIONS)
    return Case(
        name,
        datasets.make_points,
        [*implementations, *extra_peers],
        SHAPES,
        long_shapes=LONG_SHAPES,
        get_targets=lambda shape: [Target(5 if shape == FASHION else 2)],
        compute_reference=PeerReference(
            implementations[1], lambda fit, data: compute_inertia(*fit)
        ),
        compute_error=lambda result, expected: compute_inertia(*result) / expected - 1,
        tolerance=tolerance,
    )


def fit_fixed_centers(make_model, data):
    """Return a model whose centers are the first `CLUSTER_COUNT` rows."""
    return (
        make_model()
        .set_params(init=data.X_float64[:CLUSTER_COUNT])
        .fit(data.X[:CLUSTER_COUNT].repeat(4, axis=0))
    )


def make_method_case(method, compute_expected, tolerance):
    def call_method(model, data):
        return getattr(model, method)(data.X)

    return Case(
        f"KMeans_{method}",
        datasets.make_points,
        make_implementations(
            "cluster", "KMeans", setup=fit_fixed_centers, call=call_method, **OPTIONS
        ),
        SHAPES,
        long_shapes=LONG_SHAPES,
        get_targets=lambda shape: [Target(1.5)],
        compute_reference=lambda data: compute_expected(
            cdist(data.X_float64, data.X_float64[:CLUSTER_COUNT])
        ),
        compute_error=lambda actual, expected: np.abs(actual - expected).mean() / expected.mean(),
        tolerance=tolerance,
    )


CASES = [
    make_fit_case(
        "KMeans_lloyd",
        fit_from_first_rows,
        1e-3,
        Implementation("faiss", fit_faiss, required_module="faiss"),
    ),
    make_fit_case("KMeans", fit_from_default_init, 0.05),  # intelex draws other initial centers
    make_method_case("predict", lambda distances: distances.argmin(axis=1), 1e-4),
    make_method_case("transform", lambda distances: distances, 1e-6),
]
