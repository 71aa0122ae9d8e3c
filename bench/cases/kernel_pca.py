"""Kernel PCA with the RBF kernel, exact and with landmarks."""

from functools import partial

import numpy as np
from scipy.sparse.linalg import eigsh
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA, KernelPCA
from sklearn.kernel_approximation import Nystroem

import fastml
from bench import data as datasets
from bench.case import Case, Implementation, Shape, Target, make_fastml_implementation
from bench.cases.estimators import SKLEARN

COMPONENT_COUNT, LANDMARK_COUNT, REFERENCE_ROW_COUNT = 5, 500, 3000


def prepare_arguments(data):
    return data.X, 1 / data.X_float64.var(axis=0).sum()


def fit_variances(estimator, arguments, **options):
    X, gamma = arguments
    return estimator(COMPONENT_COUNT, kernel="rbf", gamma=gamma, **options).fit(
        X
    ).eigenvalues_ / len(X)


def fit_pipeline(arguments):
    X, gamma = arguments
    features = Nystroem(gamma=gamma, n_components=LANDMARK_COUNT, random_state=0).fit_transform(X)
    return PCA(COMPONENT_COUNT, svd_solver="covariance_eigh").fit_transform(features).var(axis=0)


def compute_reference_variances(data, row_count=None):
    """Return the component variances of the first `row_count` rows, from the definition."""
    points = data.X_float64[:row_count]
    matrix = np.exp(-prepare_arguments(data)[1] * cdist(points, points, "sqeuclidean"))
    matrix -= matrix.mean(axis=0)
    matrix -= matrix.mean(axis=1, keepdims=True)
    return np.sort(eigsh(matrix, COMPONENT_COUNT, which="LA")[0])[::-1] / len(points)


CASES = [
    Case(
        "KernelPCA",
        datasets.make_points,
        [
            make_fastml_implementation(
                partial(fit_variances, fastml.KernelPCA), setup=prepare_arguments
            ),
            Implementation(
                SKLEARN,
                partial(fit_variances, KernelPCA, eigen_solver="arpack"),
                setup=prepare_arguments,
            ),
        ],
        {"targets": [Shape(5_000, 50), Shape(1_000, 20)]},
        long_shapes={"targets": [Shape(5_000, 50, "mnist")]},
        get_targets=lambda shape: [Target(6 if shape.n >= 5_000 else 3)],
        compute_reference=compute_reference_variances,
    ),
    Case(
        "KernelPCA_landmarks",
        datasets.make_points,
        [
            make_fastml_implementation(
                partial(fit_variances, fastml.KernelPCA, n_landmarks=LANDMARK_COUNT),
                setup=prepare_arguments,
            ),
            Implementation(SKLEARN, fit_pipeline, setup=prepare_arguments),
        ],
        {"targets": [Shape(60_000, 50, "fashion")]},
        long_shapes={"targets": [Shape(100_000, 20)]},
        get_targets=lambda shape: [Target(2)],
        compute_reference=partial(compute_reference_variances, row_count=REFERENCE_ROW_COUNT),
        tolerance=0.15,  # the reference uses only a sample of the rows
    ),
]
