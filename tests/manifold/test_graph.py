"""Neighbor graphs against their dense definitions."""

from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from fastml.manifold.graph import connect_components, make_csr_array, symmetrize_graph
from fastml.pairwise import Metric, find_nearest_neighbors


def densify_graph(graph):
    edges, edge_distances = graph.tocoo(), np.full(graph.shape, np.inf)
    edge_distances[edges.coords] = edges.data
    return edge_distances


def test_symmetrize_keeps_zero_edges_and_the_smaller_distance():
    asymmetric = np.random.default_rng(0).integers(0, 9, (30, 30)).astype(float)
    graph = make_csr_array(*find_nearest_neighbors(Metric("precomputed"), asymmetric, 8), 30)
    edge_distances = densify_graph(graph)
    assert (edge_distances == 0).any()
    assert_array_equal(
        densify_graph(symmetrize_graph(graph)), np.minimum(edge_distances, edge_distances.T)
    )


@pytest.mark.parametrize("name", ["euclidean", "cityblock", "precomputed"])
@pytest.mark.parametrize(("n", "k"), [(60, 1), (1500, 8)])
def test_components_are_bridged_at_their_closest_points(name, n, k):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(n, 3)) + 20 * rng.integers(3, size=(n, 1))
    distances = cdist(X, X, "euclidean" if name == "precomputed" else name)
    points = distances if name == "precomputed" else X
    graph = make_csr_array(*find_nearest_neighbors(Metric(name), points, k), n)
    component_count, labels = connected_components(graph, directed=False)
    expected = densify_graph(symmetrize_graph(graph))
    for a, b in combinations(range(component_count), 2):
        between = np.where(np.outer(labels == a, labels == b), distances, np.inf)
        i, j = np.unravel_index(between.argmin(), between.shape)
        expected[i, j] = expected[j, i] = between[i, j]
    with pytest.warns(UserWarning, match=f"{component_count} connected components"):
        connected = connect_components(graph, Metric(name), points)
    assert_allclose(densify_graph(symmetrize_graph(connected)), expected, rtol=1e-11)
