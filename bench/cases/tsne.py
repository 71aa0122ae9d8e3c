"""t-SNE. Every implementation is checked with the KL divergence and recall computed here."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.spatial.distance import cdist
from sklearn.manifold import TSNE
from sklearn.neighbors import NearestNeighbors

import fastml
from bench import data as datasets
from bench.case import Case, Implementation, Shape, Target, make_fastml_implementation
from bench.cases.estimators import SKLEARN

PERPLEXITY, RECALL_NEIGHBOR_COUNT = 30, 10
OPEN_TSNE = "openTSNE"
MNIST, FASHION = Shape(5_000, 50, "mnist"), Shape(60_000, 50, "fashion")
# The lowest divergence and the highest recall measured for any implementation.
BEST_KNOWN = {MNIST[:2]: (1.397, 0.485), FASHION[:2]: (2.357, 0.405)}


class EmbeddingEvaluator(NamedTuple):
    """The affinities and nearest neighbors of the input points."""

    affinities: coo_array
    neighbor_indices: np.ndarray

    @classmethod
    def from_points(cls, X):
        n, k = len(X), min(3 * PERPLEXITY, len(X) - 1)
        distances, indices = NearestNeighbors(n_neighbors=k).fit(X).kneighbors()
        excess_distances = distances**2 - distances[:, :1] ** 2
        excess_distances /= excess_distances.mean(axis=1, keepdims=True)
        log_precision = np.zeros((n, 1))
        for step in 8 * 0.5 ** np.arange(24):
            scaled = excess_distances * np.exp(log_precision)
            p = np.exp(-scaled)
            normalizer = p.sum(axis=1, keepdims=True)
            entropy = np.log(normalizer) + (p * scaled).sum(axis=1, keepdims=True) / normalizer
            log_precision += step * np.sign(entropy - np.log(PERPLEXITY))
        row_indices = np.repeat(np.arange(n), k)
        conditional = coo_array(
            ((p / normalizer / 2 / n).ravel(), (row_indices, indices.ravel())), (n, n)
        )
        return cls((conditional + conditional.T).tocoo(), indices[:, :RECALL_NEIGHBOR_COUNT])

    def compute_divergence(self, Y):
        """Return KL(P ‖ Q), with Q normalized over all pairs in float64."""
        Y, P, normalizer = np.asarray(Y, float), self.affinities, -len(Y)
        for start in range(0, len(Y), 16):
            w = 1 / (1 + cdist(Y[start : start + 16], Y[start:], "sqeuclidean"))
            normalizer += 2 * w.sum() - w[:, :16].sum()
        return P.data @ np.log(P.data * normalizer * (1 + ((Y[P.row] - Y[P.col]) ** 2).sum(axis=1)))

    def compute_recall(self, Y):
        """Return the fraction of input nearest neighbors that are also nearest neighbors in `Y`."""
        embedded_indices = (
            NearestNeighbors(n_neighbors=RECALL_NEIGHBOR_COUNT).fit(Y).kneighbors()[1]
        )
        return (
            embedded_indices[:, :, None] == self.neighbor_indices[:, None]
        ).sum() / embedded_indices.size


def fit_embedding(estimator, X):
    return estimator(random_state=0).fit_transform(X)


def fit_open_tsne(X):
    import openTSNE

    return np.asarray(openTSNE.TSNE(n_jobs=-1, random_state=0).fit(X))


def compute_reference(data):
    """Return an evaluator, and the best known divergence and recall, or else scikit-learn's."""
    evaluator = EmbeddingEvaluator.from_points(data.X_float64)
    if data.X_float64.shape in BEST_KNOWN:
        return evaluator, *BEST_KNOWN[data.X_float64.shape]
    Y = fit_embedding(TSNE, data.X_float64)
    return evaluator, evaluator.compute_divergence(Y), evaluator.compute_recall(Y)


def compute_quality_deficit(Y, expected):
    """Return the larger of the relative KL excess and a third of the (noisier) recall deficit."""
    evaluator, divergence, recall = expected
    return max(
        evaluator.compute_divergence(Y) / divergence - 1,
        (1 - evaluator.compute_recall(Y) / recall) / 3,
    )


def get_points(data):
    return data.X


CASES = [
    Case(
        "TSNE",
        datasets.make_points,
        [
            make_fastml_implementation(partial(fit_embedding, fastml.TSNE), setup=get_points),
            Implementation(OPEN_TSNE, fit_open_tsne, setup=get_points, required_module="openTSNE"),
            Implementation(
                SKLEARN,
                partial(fit_embedding, TSNE),
                setup=get_points,
                accepts_shape=lambda s: s.n <= MNIST.n,
            ),
        ],
        {"targets": [Shape(1_000, 3, "roll"), MNIST]},
        long_shapes={"targets": [FASHION]},
        get_targets=lambda shape: [
            Target({MNIST: 20, FASHION: 12}.get(shape, 5), against=OPEN_TSNE),
            Target(2),
        ],
        compute_reference=compute_reference,
        compute_error=compute_quality_deficit,
        tolerance=0.01,
    )
]
