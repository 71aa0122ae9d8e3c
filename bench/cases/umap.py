"""UMAP and its public pieces. Embeddings are judged by scikit-learn's measures."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np
from sklearn import manifold, neighbors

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
from bench.cases.isomap import make_curved_sheet

UMAP_LEARN = "umap-learn"
NEIGHBOR_COUNT, SAMPLE_SIZE = 15, 3_000
MNIST, FASHION = Shape(5_000, 40, "mnist"), Shape(60_000, 50, "fashion")
ROLL = Shape(1_000, 3, "roll")
# The trustworthiness and the recall of umap-learn, by `compute_quality`.
PEER_QUALITY = {MNIST[:2]: (0.966, 0.381), FASHION[:2]: (0.982, 0.169)}
PEER_DENSMAP_QUALITY = {MNIST[:2]: (0.937, 0.851)}  # by `compute_density_quality`


def compute_quality(X, Y):
    """Return the trustworthiness of a sample of rows, and the recall of their neighbors."""
    sample = np.random.default_rng(0).permutation(len(X))[:SAMPLE_SIZE]
    expected, actual = (
        neighbors.NearestNeighbors().fit(points).kneighbors(points[sample], NEIGHBOR_COUNT + 1)[1]
        for points in (X, Y)
    )
    recall = (actual[:, 1:, None] == expected[:, None, 1:]).sum() / len(sample) / NEIGHBOR_COUNT
    return manifold.trustworthiness(X[sample], Y[sample], n_neighbors=NEIGHBOR_COUNT), recall


def fit_umap_learn(data, **parameters):
    model = import_module("umap").UMAP(**parameters)  # a seed would disable its threads
    return model.fit_transform(data.X)


def compute_reference(data):
    X = data.X_float64
    return X, PEER_QUALITY.get(X.shape) or compute_quality(X, fit_umap_learn(data))


def compute_quality_deficit(Y, expected):
    """Return the larger of the trustworthiness deficit and a fifth of the relative recall one."""
    X, (expected_trustworthiness, expected_recall) = expected
    trustworthiness, recall = compute_quality(X, Y)
    return max(expected_trustworthiness - trustworthiness, (1 - recall / expected_recall) / 5, 0)


def compute_density_quality(X, Y):
    """Return the trustworthiness, and the correlation of the log radii of the neighborhoods."""
    searches = (neighbors.NearestNeighbors(n_neighbors=NEIGHBOR_COUNT).fit(Z) for Z in (X, Y))
    radii = [np.square(search.kneighbors()[0]).mean(axis=1) for search in searches]
    return compute_quality(X, Y)[0], np.corrcoef(np.log(radii))[0, 1]


def compute_density_reference(data):
    X = data.X_float64
    return X, PEER_DENSMAP_QUALITY.get(X.shape) or compute_density_quality(
        X, fit_umap_learn(data, densmap=True)
    )


def compute_density_deficit(Y, expected):
    X, expected_quality = expected
    return np.subtract(expected_quality, compute_density_quality(X, Y)).clip(0).max()


def build_graph(module, data):
    return module.kneighbors_graph(data.X, NEIGHBOR_COUNT, mode="distance").data


def embed_spectral(module, data):
    return module.SpectralEmbedding(n_neighbors=NEIGHBOR_COUNT).fit_transform(data.X)


def score_projection(module, data):
    return module.trustworthiness(data.X, data.X_float64[:, :2])


def make_drop_in_case(name, call, module, *long_shapes, make_data=datasets.make_points):
    peer = Implementation(SKLEARN, partial(call, module))
    return Case(
        name,
        make_data,
        [make_fastml_implementation(partial(call, fastml)), peer],
        {"targets": [ROLL, MNIST]},
        long_shapes={"targets": long_shapes},
        get_targets=lambda shape: [Target(2)],
        compute_reference=PeerReference(peer),
        compute_error=lambda actual, expected: np.max(abs(actual - expected)) / np.max(expected),
        tolerance=1e-5,
    )


CASES = [
    Case(
        "UMAP",
        datasets.make_points,
        [
            make_fastml_implementation(
                lambda data: fastml.UMAP(random_state=0).fit_transform(data.X)
            ),
            Implementation(UMAP_LEARN, fit_umap_learn, required_module="umap", needs_warmup=True),
        ],
        # umap-learn is the reference on any shape that `PEER_QUALITY` lacks.
        {"targets": [MNIST, FASHION, ROLL] if find_spec("umap") else [MNIST, FASHION]},
        get_targets=lambda shape: [Target(5)],
        compute_reference=compute_reference,
        compute_error=compute_quality_deficit,
        tolerance=0.01,
    ),
    Case(
        "densMAP",
        datasets.make_points,
        [
            make_fastml_implementation(
                lambda data: fastml.UMAP(densmap=True, random_state=0).fit_transform(data.X)
            ),
            Implementation(
                UMAP_LEARN,
                partial(fit_umap_learn, densmap=True),
                required_module="umap",
                needs_warmup=True,
            ),
        ],
        {"targets": [MNIST]},
        get_targets=lambda shape: [Target(5)],
        compute_reference=compute_density_reference,
        compute_error=compute_density_deficit,
        tolerance=0.02,
    ),
    make_drop_in_case("kneighbors_graph", build_graph, neighbors, Shape(20_000, 50)),
    make_drop_in_case(
        "SpectralEmbedding",
        embed_spectral,
        manifold,
        Shape(20_000, 3, "roll"),
        make_data=make_curved_sheet,  # the embedding of a disconnected graph is not unique
    ),
    make_drop_in_case("trustworthiness", score_projection, manifold),
]
