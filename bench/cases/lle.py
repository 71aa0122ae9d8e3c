"""Locally linear embedding, by each distinct method."""

from functools import partial

import numpy as np
from scipy.linalg import subspace_angles
from sklearn.manifold import LocallyLinearEmbedding

import fastml
from bench.case import Case, Implementation, Shape, Target, make_fastml_implementation
from bench.cases.estimators import SKLEARN
from bench.cases.isomap import make_curved_sheet

ROLL, MNIST, FASHION = (
    Shape(5_000, 3, "roll"),
    Shape(5_000, 50, "mnist"),
    Shape(5_000, 50, "fashion"),
)
SMALL_ROLL = Shape(1_000, 3, "roll")


def fit_embedding(estimator, method, data, **options):
    return estimator(n_neighbors=12, method=method, **options).fit_transform(data.X)


def compute_max_subspace_angle(result, expected):
    return float(np.max(subspace_angles(result, expected)))


def make_lle_case(name, method, shapes, long_shapes):
    fit_peer = partial(fit_embedding, LocallyLinearEmbedding, method, random_state=0)
    return Case(
        name,
        make_curved_sheet,
        [
            make_fastml_implementation(
                partial(fit_embedding, fastml.LocallyLinearEmbedding, method)
            ),
            Implementation(SKLEARN, partial(fit_peer, n_jobs=-1)),
        ],
        {"targets": shapes},
        long_shapes={"targets": long_shapes},
        get_targets=lambda shape: [Target({ROLL: 6, MNIST: 16}.get(shape, 4))],
        compute_reference=partial(fit_peer, tol=0),
        compute_error=compute_max_subspace_angle,
        tolerance=1e-4,  # the reference's rounding error divided by an eigengap of 1e-10
    )


CASES = [
    make_lle_case("LocallyLinearEmbedding", "standard", [SMALL_ROLL, ROLL, MNIST], [FASHION]),
    make_lle_case("LocallyLinearEmbedding_modified", "modified", [SMALL_ROLL], [ROLL, FASHION]),
    # Some images are no other point's neighbor, which makes scikit-learn's matrix singular.
    make_lle_case("LocallyLinearEmbedding_ltsa", "ltsa", [SMALL_ROLL], [ROLL]),
]
