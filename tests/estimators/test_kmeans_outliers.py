"""Distant rows do not change when k-means stops on the other rows."""

import numpy as np
import pytest
from scipy import sparse

from fastml import KMeans


@pytest.mark.parametrize("convert", [np.asarray, np.float32, sparse.csr_array])
@pytest.mark.parametrize("outlier_count", [1, 50, 1500, 3000])
@pytest.mark.parametrize("distance", [1e2, 1e4, 1e9])
def test_distant_cluster_does_not_stop_iterations_early(convert, outlier_count, distance):
    points = np.random.default_rng(1).uniform(size=(2000, 2))
    X = np.r_[points, np.full((outlier_count, 2), distance)]
    model = KMeans(9, init=np.r_[points[:8], X[-1:]]).fit(convert(X))
    assert model.inertia_ < 1.01 * KMeans(8, init=points[:8], tol=0).fit(points).inertia_


def test_outlier_inside_a_cluster_does_not_stop_iterations_early():
    """The outlier's weight is too small to move a center, but it dominates the inertia."""
    points = np.random.default_rng(1).uniform(size=(2000, 2))
    X, weights = np.r_[points, [[1e12, 1e12]]], np.r_[np.ones(2000), 1e-15]
    model = KMeans(8, init=points[:8]).fit(X, sample_weight=weights)
    assert -model.score(points) < 1.01 * KMeans(8, init=points[:8], tol=0).fit(points).inertia_
