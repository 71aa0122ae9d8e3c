"""Isomap, exact and with landmarks."""

from functools import partial

import numpy as np
from scipy.sparse.csgraph import dijkstra
from sklearn.manifold import Isomap
from sklearn.neighbors import kneighbors_graph

import fastml
from bench import data as datasets
from bench.case import (
    LAYOUTS,
    Case,
    Implementation,
    PeerReference,
    Shape,
    Target,
    make_fastml_implementation,
)
from bench.cases.estimators import SKLEARN

NEIGHBOR_COUNT, LANDMARK_COUNT, CHECKED_LANDMARK_COUNT = 10, 200, 4


def make_curved_sheet(shape):
    """Return a noisy 2-D manifold. Its neighbor graph is connected at any d, unlike clusters'."""
    if shape.form not in LAYOUTS:
        return datasets.make_points(shape)
    rng = np.random.default_rng(0)
    coordinates = rng.random((shape.n, 2)) * [2, 1]
    values = np.sin(coordinates @ rng.normal(size=(2, shape.d)) + rng.uniform(0, 6, shape.d))
    values[:, :2] = coordinates
    return datasets.build_dataset(values + 0.02 * rng.normal(size=values.shape), shape)


def fit_eigenvalues(estimator, data):
    return np.square(estimator(n_neighbors=NEIGHBOR_COUNT, n_jobs=-1).fit_transform(data.X)).sum(
        axis=0
    )


def compute_shortest_paths(data, sources=None):
    graph = kneighbors_graph(data.X_float64, NEIGHBOR_COUNT, mode="distance", n_jobs=-1)
    return dijkstra(graph, directed=False, indices=sources)


def fit_landmarks(data):
    model = fastml.Isomap(n_neighbors=NEIGHBOR_COUNT, n_landmarks=LANDMARK_COUNT).fit(data.X)
    return model.dist_matrix_[:, :CHECKED_LANDMARK_COUNT].T.copy()


def compute_landmark_paths(data, landmark_count=LANDMARK_COUNT):
    """Compute only the shortest paths from fastml's landmarks, since no peer embeds landmarks."""
    landmarks = np.sort(np.random.RandomState(0).permutation(len(data.X_float64))[:LANDMARK_COUNT])
    return compute_shortest_paths(data, landmarks[:landmark_count])[:CHECKED_LANDMARK_COUNT]


ROLL = Shape(5_000, 3, "roll")
PEER = Implementation(SKLEARN, partial(fit_eigenvalues, Isomap))

CASES = [
    Case(
        "Isomap",
        make_curved_sheet,
        [make_fastml_implementation(partial(fit_eigenvalues, fastml.Isomap)), PEER],
        {"targets": [ROLL, Shape(300, 3, "roll")]},
        long_shapes={
            "targets": [Shape(5_000, 50, "mnist"), Shape(5_000, 50, "fashion")],
            "n": [Shape(n, 3, "roll") for n in (100, 300, 1_000, 3_000)],
        },
        get_targets=lambda shape: [Target(30 if shape == ROLL else 8 if shape.n >= 5_000 else 2)],
        compute_reference=PeerReference(PEER),
    ),
    Case(
        "Isomap_landmarks",
        datasets.make_points,
        [
            make_fastml_implementation(fit_landmarks),
            Implementation("SciPy", compute_landmark_paths),
        ],
        {"targets": [Shape(20_000, 3, "roll")]},
        long_shapes={"targets": [Shape(200_000, 3, "roll"), Shape(60_000, 50, "fashion")]},
        get_targets=lambda shape: [Target(2)],
        compute_reference=partial(compute_landmark_paths, landmark_count=CHECKED_LANDMARK_COUNT),
    ),
]
