"""The k-d tree of up to three columns, against all distances."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from fastml.pairwise import Metric, find_nearest_neighbors


def assert_neighbors(points, k, queries=None):
    distances = cdist(points if queries is None else queries, points, "sqeuclidean")
    if queries is None:
        np.fill_diagonal(distances, np.inf)
    actual = find_nearest_neighbors(Metric(), points, k, queries)
    assert_array_equal(actual.indices, distances.argsort(kind="stable")[:, :k])
    assert_allclose(actual.distances, np.sqrt(np.sort(distances)[:, :k]), rtol=1e-15)


@pytest.mark.parametrize("column_count", [1, 2, 3])
@pytest.mark.parametrize("has_ties", [False, True])
def test_neighbors_are_exact_at_every_remainder(column_count, has_ties):
    rng = np.random.default_rng(0)
    for n in [*range(2, 100), 193, 700]:
        points, queries = (rng.normal(size=(m, column_count)) for m in (n, 5))
        if has_ties:
            points, queries = points.round(), queries.round()
        assert_neighbors(points, int(rng.integers(1, min(n, 200))))
        assert_neighbors(points, min(n, 200), queries)


@pytest.mark.parametrize(("scale", "offset"), [(1e-130, 0), (1e130, 0), (1, 1e12), (0, 7)])
def test_neighbors_are_exact_at_any_magnitude(scale, offset):
    assert_neighbors(np.random.default_rng(0).normal(size=(500, 3)) * scale + offset, 9)
