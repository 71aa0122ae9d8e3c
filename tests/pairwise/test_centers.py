"""The nearest center and the distances to all, at every remainder and near ties."""

import numpy as np
import pytest
from forms import make_integer_matrix
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from fastml._data import as_matrix
from fastml.cluster import compute_cluster_sums
from fastml.pairwise.centers import (
    compute_center_distances,
    compute_nearest_squared_distances,
    find_nearest_centers,
)

SHAPES = [
    *((n, 3, 5) for n in (*range(1, 70), 513, 8200)),
    *((67, d, k) for d in (*range(1, 20), 130) for k in (4, 65)),
    *((67, 2, k) for k in (*range(1, 15), 47, 48, 49, 100)),
]


@pytest.mark.parametrize("order", "CF")
def test_remainders_and_exact_ties(order):
    for n, d, k in SHAPES:
        X, centers = make_integer_matrix(n, d) + 1e9, make_integer_matrix(k, d, seed=1) + 1e9
        matrix, squared_distances = (
            as_matrix(np.array(X, order=order)),
            cdist(X, centers, "sqeuclidean"),
        )
        assert_array_equal(find_nearest_centers(matrix, centers), squared_distances.argmin(axis=1))
        assert_array_equal(compute_center_distances(matrix, centers), np.sqrt(squared_distances))
        assert_array_equal(
            compute_nearest_squared_distances(matrix, centers), squared_distances.min(axis=1)
        )
        assert (
            compute_cluster_sums(matrix, None, centers).inertia
            == squared_distances.min(axis=1).sum()
        )


@pytest.mark.parametrize("d", [1, 7, 200])
@pytest.mark.parametrize("outlier", [3, 1e6, 1e60])
def test_near_ties_beyond_float32_precision(d, outlier):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(6, d))
    a, b = centers[rng.integers(6, size=(2, 4000))]
    X = (a + b) / 2 + (a - b) * rng.choice([-1, 1], (4000, 1)) * np.logspace(-11, -3, 4000)[:, None]
    centers = np.r_[centers, np.full((1, d), outlier)]
    assert_array_equal(
        find_nearest_centers(as_matrix(X), centers), cdist(X, centers).argmin(axis=1)
    )


def test_rows_beyond_the_range_of_float32():
    X, centers = (
        np.array([[1e40], [-1e40], [1e-9]]),
        np.array([[-1e30], [0.0], [1e30], [1.0], [2.0]]),
    )
    assert_array_equal(find_nearest_centers(as_matrix(X), centers), [2, 0, 1])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("dtype", "offset"), [("f4", 1e6), ("u1", 0)])
def test_remainders_of_wide_rows_in_float32_panels(dtype, offset, order):
    rng = np.random.default_rng(0)
    for n, d, k in [(n, 16 + n % 9, 1 + n % 8) for n in (*range(1, 70), 8200)]:
        X, centers = (
            rng.integers(4, size=(n, d)) + offset,
            rng.integers(12, size=(k, d)) / 4 + offset,
        )
        matrix, squared_distances = (
            as_matrix(X.astype(dtype, order)),
            cdist(X, centers, "sqeuclidean"),
        )
        labels = squared_distances.argmin(axis=1)
        assert_array_equal(find_nearest_centers(matrix, centers), labels)
        assert_array_equal(
            compute_nearest_squared_distances(matrix, centers), squared_distances.min(axis=1)
        )
        offsets = np.eye(k)[labels].T @ (X - centers[labels])
        assert_array_equal(compute_cluster_sums(matrix, None, centers).offsets, offsets)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1e3), (1e-40, 0), (1e-22, 0), (3e37, 0)])
@pytest.mark.parametrize("outlier", [3, 1e6, 1e60])
def test_float32_rows_near_ties_at_any_magnitude(scale, offset, outlier):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(6, 40)) * scale + offset
    X = centers[rng.integers(6, size=(2, 2000))].mean(axis=0).astype("f4")
    centers = np.r_[centers, np.full((1, 40), outlier * scale + offset)]
    assert_array_equal(
        find_nearest_centers(as_matrix(X), centers), cdist(X, centers).argmin(axis=1)
    )
