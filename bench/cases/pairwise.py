"""Exact nearest neighbors."""

from functools import partial
from importlib import import_module

import numpy as np
from scipy.spatial.distance import cdist

from bench import data as datasets
from bench.case import Case, Implementation, Shape, Target, make_fastml_implementation
from bench.cases.estimators import SKLEARN
from fastml.pairwise import Metric, as_points, find_nearest_neighbors

NEIGHBOR_COUNT, CHECKED_ROW_COUNT = 90, 200


def search_fastml(data):
    return find_nearest_neighbors(Metric(), as_points(data.X), NEIGHBOR_COUNT).distances


def search_estimator(package, data):
    return (
        import_module(f"{package}.neighbors")
        .NearestNeighbors()
        .fit(data.X)
        .kneighbors(None, NEIGHBOR_COUNT)[0]
    )


def search_faiss(data):
    points = np.ascontiguousarray(data.X, np.float32)
    return np.sqrt(import_module("faiss").knn(points, points, NEIGHBOR_COUNT + 1)[0][:, 1:])


CASES = [
    Case(
        "neighbors",
        datasets.make_points,
        [
            make_fastml_implementation(search_fastml),
            Implementation(SKLEARN, partial(search_estimator, "sklearn")),
            Implementation(
                "intelex", partial(search_estimator, "sklearnex"), required_module="sklearnex"
            ),
            Implementation("faiss", search_faiss, required_module="faiss"),
        ],
        {"targets": [Shape(60_000, 50, "fashion"), Shape(5_000, 500), Shape(1_000, 10)]},
        long_shapes={"targets": [Shape(20_000, 50)]},
        get_targets=lambda shape: [Target(3 if shape.d <= 64 else 1.5)],
        compute_reference=lambda data: np.sort(
            cdist(data.X_float64[:CHECKED_ROW_COUNT], data.X_float64)
        )[:, 1 : NEIGHBOR_COUNT + 1],
        compute_error=lambda actual, expected: np.abs(
            actual[:CHECKED_ROW_COUNT] / expected - 1
        ).max(),
        tolerance=1e-4,  # accepts the float32 peers
    )
]
