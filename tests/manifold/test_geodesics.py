"""Shortest paths against SciPy's, on graphs that contract well and graphs that do not."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from fastml._kernels.graphs.shortest_paths import SOURCES_PER_CALL
from fastml.manifold import geodesics as module
from fastml.manifold.geodesics import compute_geodesics
from fastml.manifold.graph import symmetrize_graph


def make_graph(pairs, n, rng):
    """Use integer distances, including 0, so that sums are exact and ties are frequent."""
    pairs = np.unique(rng.permutation(n)[pairs[pairs[:, 0] != pairs[:, 1]]], axis=0)
    return symmetrize_graph(
        csr_array((rng.integers(0, 6, len(pairs)).astype(float), pairs.T), (n, n))
    )


def make_band_edges(n, steps):
    return np.concatenate([np.c_[np.arange(n - step), np.arange(step, n)] for step in steps])


def make_random_edges(n, edges_per_vertex, rng):
    tree = np.c_[np.arange(n), (rng.random(n) * np.arange(n)).astype(int)]
    return np.r_[tree, rng.integers(n, size=(edges_per_vertex * n, 2))]


def compute_distances(graph, sources):
    return compute_geodesics(graph, sources, lambda _: None)


@given(st.integers(1, 120), st.integers(0, 12), st.integers(0, 999))
def test_random_graph_matches_dijkstra(n, edges_per_vertex, seed):
    rng = np.random.default_rng(seed)
    graph = make_graph(make_random_edges(n, edges_per_vertex, rng), n, rng)
    assert_array_equal(compute_distances(graph, np.arange(n)), dijkstra(graph))


def test_every_remainder_of_a_batch():
    rng = np.random.default_rng(0)
    graph = make_graph(make_random_edges(150, 6, rng), 150, rng)
    expected = dijkstra(graph)
    for m in range(1, 2 * SOURCES_PER_CALL + 2):
        sources = rng.permutation(150)[:m]
        assert_array_equal(compute_distances(graph, sources), expected[:, sources])


N = 12_000
SHAPES = {
    "chain": lambda rng: make_band_edges(N, [1]),
    "grid": lambda rng: make_band_edges(N, [1, 99, 100, 101]),
    "wide band": lambda rng: make_band_edges(N, range(1, 30)),
    "star": lambda rng: np.c_[np.arange(N), np.zeros(N, int)],
    "hubs": lambda rng: np.c_[np.arange(N).repeat(5), np.tile(np.arange(5), N)],
    "expander": lambda rng: make_random_edges(N, 6, rng),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_large_graphs_converge_without_dijkstra(shape, monkeypatch):
    rng = np.random.default_rng(0)
    graph, sources = make_graph(SHAPES[shape](rng), N, rng), np.arange(5)
    graph.data += 6
    monkeypatch.delattr(module, "dijkstra")
    assert_array_equal(compute_distances(graph, sources), dijkstra(graph, indices=sources).T)


def test_exceeding_the_sweep_limit_falls_back_to_dijkstra(monkeypatch):
    rng, n, calls = np.random.default_rng(0), 1200, []
    edges = np.r_[
        make_band_edges(n, [1]), np.c_[np.arange(n).repeat(30), rng.integers(n, size=30 * n)]
    ]
    edges = np.unique(edges[edges[:, 0] != edges[:, 1]], axis=0)
    distances = np.where(abs(edges[:, 0] - edges[:, 1]) == 1, 1.0, 1e4)
    graph = symmetrize_graph(csr_array((distances, edges.T), (n, n)))
    monkeypatch.setattr(module, "dijkstra", lambda *a, **k: calls.append(1) or dijkstra(*a, **k))
    sources = np.arange(0, n, 17)
    assert_allclose(compute_distances(graph, sources), abs(np.arange(n)[:, None] - sources))
    assert calls


def test_an_interrupt_stops_the_remaining_batches():
    rng, batch_sizes = np.random.default_rng(0), []

    def raise_interrupt(source_count):
        batch_sizes.append(source_count)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compute_geodesics(
            make_graph(make_random_edges(2000, 3, rng), 2000, rng), np.arange(2000), raise_interrupt
        )
    assert sum(batch_sizes) < 2000
