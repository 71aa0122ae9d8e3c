"""Classical scaling, and metric and non-metric SMACOF for a fixed number of iterations."""

from functools import partial

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.spatial.distance import pdist, squareform
from sklearn import manifold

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
from bench.cases.estimators import SKLEARN


def make_mds_implementations(name, setup=lambda data: data.X, **options):
    def fit_embedding(library, X):
        return getattr(library, name)(**options).fit_transform(X)

    return [
        make_fastml_implementation(partial(fit_embedding, fastml), setup=setup),
        Implementation(SKLEARN, partial(fit_embedding, manifold), setup=setup),
    ]


def compute_principal_scores(data):
    U, singular_values, _ = np.linalg.svd(
        data.X_float64 - data.X_float64.mean(axis=0), full_matrices=False
    )
    scores = U[:, :2] * singular_values[:2]
    return scores * np.sign(scores[abs(scores).argmax(axis=0), [0, 1]])


def compute_stress(Y, dissimilarities, metric):
    distances = pdist(Y)
    if not metric:
        distances = distances[dissimilarities.argsort()]
        dissimilarities = isotonic_regression(distances).x
    return np.sum((distances - dissimilarities) ** 2) / np.sum(distances**2)


def make_smacof_case(name, iteration_count, metric):
    """The error is the relative excess of stress over scikit-learn's after `iteration_count`."""
    options = {"metric_mds": metric, "init": "classical_mds", "max_iter": iteration_count, "eps": 0}

    implementations = make_mds_implementations("MDS", **options)

    def build_reference(Y, data):
        dissimilarities = pdist(data.X_float64)
        return dissimilarities, compute_stress(Y, dissimilarities, metric)

    return Case(
        name,
        datasets.make_points,
        implementations,
        {"targets": [Shape(2_000 if metric else 600, 50, "mnist"), Shape(200, 10)]},
        long_shapes={"targets": [Shape(2_000, 50, "mnist"), Shape(2_000, 3, "roll")]},
        get_targets=lambda shape: [Target(35 if shape.n >= 2_000 else 2)],
        compute_reference=PeerReference(implementations[1], build_reference),
        compute_error=lambda Y, expected: compute_stress(Y, expected[0], metric) / expected[1] - 1,
        tolerance=1e-6,
    )


def make_classical_case(name, ratio, **options):
    return Case(
        name,
        datasets.make_points,
        make_mds_implementations("ClassicalMDS", **options),
        {"targets": [Shape(5_000, 50, "mnist"), Shape(500, 10)]},
        long_shapes={"targets": [Shape(5_000, 3, "roll")]},
        get_targets=lambda shape: [Target(ratio if shape.n >= 5_000 else 2)],
        compute_reference=compute_principal_scores,
        tolerance=1e-7,
    )


CASES = [
    make_classical_case("ClassicalMDS", 100),
    make_classical_case(
        "ClassicalMDS_precomputed",
        40,
        setup=lambda data: squareform(pdist(data.X_float64)),
        metric="precomputed",
    ),
    make_smacof_case("MDS", 150, metric=True),
    make_smacof_case("MDS_nonmetric", 30, metric=False),
]
