"""`kneighbors_graph`, `trustworthiness` and `SpectralEmbedding`, against scikit-learn."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import eigh
from scipy.sparse import csr_array, diags_array, issparse, random_array
from scipy.spatial.distance import cdist
from sklearn import config_context, manifold, neighbors
from sklearn.datasets import make_blobs, make_swiss_roll
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import SpectralEmbedding, kneighbors_graph, trustworthiness

X = np.random.default_rng(0).normal(size=(300, 6)) * np.linspace(2, 1, 6)
WIDE = random_array((120, 400), density=0.3, format="csr", rng=0)
DISTANCES = cdist(X, X)
STORED = neighbors.kneighbors_graph(X, 20, mode="distance", include_self=True)


@pytest.mark.parametrize("include_self", [False, True, "auto"])
@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (X, {}),
        (X, {"p": 3}),
        (X, {"metric": "cosine"}),
        (WIDE, {}),
        (DISTANCES, {"metric": "precomputed"}),
        (STORED, {"metric": "precomputed"}),
    ],
)
def test_kneighbors_graph_matches_sklearn(data, options, mode, include_self):
    actual, expected = (
        function(data, 7, mode=mode, include_self=include_self, **options)
        for function in (kneighbors_graph, neighbors.kneighbors_graph)
    )
    assert type(actual) is type(expected)
    assert_array_equal(actual.indices, expected.indices)
    assert_allclose(actual.data, expected.data, atol=1e-6)


def test_kneighbors_graph_follows_the_sparse_interface():
    with config_context(sparse_interface="sparray"):
        assert type(kneighbors_graph(X, 2)) is csr_array


@pytest.mark.parametrize("k", [1, 5, 120])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "cityblock", "precomputed"])
def test_trustworthiness_matches_sklearn(metric, k):
    data = DISTANCES if metric == "precomputed" else X
    expected = manifold.trustworthiness(data, X[:, :2], n_neighbors=k, metric=metric)
    assert trustworthiness(data, X[:, :2], n_neighbors=k, metric=metric) == pytest.approx(
        expected, abs=1e-12
    )


@pytest.mark.parametrize("n", range(5, 22))
def test_trustworthiness_at_every_remainder(n):
    for data in X[:n] + 1e3, WIDE[:n]:
        expected = manifold.trustworthiness(data, X[:n, :1], n_neighbors=2)
        assert trustworthiness(data, X[:n, :1], n_neighbors=2) == pytest.approx(expected, abs=1e-12)


def test_trustworthiness_of_an_isometry_is_one_despite_ties_and_offset():
    grid = np.indices((12, 12)).reshape(2, -1).T
    assert trustworthiness(grid + 1e12, grid[:, ::-1]) == 1


def test_trustworthiness_stores_no_square_matrix(monkeypatch):
    monkeypatch.setattr("fastml._threading.get_thread_count", lambda: 2)
    points = np.random.default_rng(0).normal(size=(6000, 5))
    trustworthiness(X, X[:, :2])
    tracemalloc.start()
    trustworthiness(points, points[:, :2])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 6000**2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: trustworthiness(X, X, n_neighbors=150), "should be less than n_samples / 2"),
        (lambda: trustworthiness(X, X[1:]), "inconsistent numbers of samples"),
        (lambda: kneighbors_graph(X, 300), "Expected n_neighbors < n_samples_fit"),
        (lambda: kneighbors_graph(X, 3, p=0), "'p' parameter"),
        (lambda: kneighbors_graph(STORED, 25, metric="precomputed"), "25 neighbors per samples"),
        (lambda: SpectralEmbedding(affinity="precomputed").fit(-DISTANCES), "at least 0"),
        (lambda: SpectralEmbedding(affinity="precomputed").fit(X), "must be square"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.filterwarnings("ignore:Graph is not fully connected")
@parametrize_with_checks([SpectralEmbedding()])
def test_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (X, {}),
        (X[:60], {"n_components": 5}),
        (X, {"n_components": 12, "n_neighbors": 8}),
        (X, {"affinity": "rbf"}),
        (X, {"affinity": rbf_kernel}),
        (rbf_kernel(X), {"affinity": "precomputed"}),
        (STORED + STORED.T, {"affinity": "precomputed"}),
        (STORED, {"affinity": "precomputed_nearest_neighbors", "n_neighbors": 10}),
        (make_swiss_roll(3000, random_state=0)[0], {"n_neighbors": 10}),
    ],
)
def test_spectral_embedding_matches_sklearn(data, options):
    actual = SpectralEmbedding(**options).fit(data)
    expected = manifold.SpectralEmbedding(random_state=0, **options).fit(data)
    assert_allclose(actual.embedding_, expected.embedding_, atol=1e-7)
    assert abs(actual.affinity_matrix_ - expected.affinity_matrix_).max() < 1e-12


def test_path_graph_gives_cosines():
    n = 5000  # its eigenvalue gaps are too small for products alone
    path = diags_array([np.ones(n - 1)] * 2, offsets=(-1, 1))
    embedding = SpectralEmbedding(affinity="precomputed").fit_transform(path)
    expected = np.cos(np.linspace(0, np.pi, n)[:, None] * [1, 2]) / np.sqrt(n - 1)
    assert_allclose(abs(embedding), abs(expected), atol=1e-8)


@pytest.mark.parametrize("component_count", [2, 3, 12])
@pytest.mark.parametrize("affinity", ["nearest_neighbors", "rbf"])
def test_disconnected_graph_solves_the_eigenproblem(component_count, affinity):
    points = make_blobs(360, 2, centers=1e3 * np.eye(component_count), random_state=0)[0]
    with pytest.warns(UserWarning, match=f"it has {component_count} connected components"):
        model = SpectralEmbedding(3, affinity=affinity, n_neighbors=10).fit(points)
    W, Y = model.affinity_matrix_, model.embedding_
    W = (W.toarray() if issparse(W) else W) * (1 - np.eye(360))
    D = np.diag(W.sum(axis=1))
    assert_allclose((D - W) @ Y, D @ Y * eigh(D - W, D)[0][1:4], atol=1e-8)
    assert_allclose(Y.T @ D @ Y, np.eye(3), atol=1e-10)


@pytest.mark.parametrize("k", [5, 60])
@pytest.mark.parametrize("metric", ["cityblock", "jaccard"])
def test_random_embedding_of_tied_distances_scores_one_half(metric, k):
    rng = np.random.default_rng(0)
    words, embedding = rng.random((600, 60)) < 0.06, rng.normal(size=(600, 2))
    words[np.arange(600), np.arange(600) % 60] = True
    expected = manifold.trustworthiness(words, embedding, n_neighbors=k, metric=metric)
    actual = trustworthiness(words, embedding, n_neighbors=k, metric=metric)
    assert actual == pytest.approx(expected, abs=0.015)
    assert actual < 0.56


@pytest.mark.parametrize("convert", [np.asarray, csr_array])
@pytest.mark.parametrize("column_count", [6, 900])
def test_hellinger_matches_its_definition(column_count, convert):
    counts = np.random.default_rng(0).gamma(0.5, size=(80, column_count))
    counts[counts < 0.2], counts[0] = 0, 0
    roots = np.sqrt(counts / counts.sum(axis=1, keepdims=True).clip(1e-300))
    distances = np.sqrt((1 - roots @ roots.T).clip(0))
    is_empty = ~counts.any(axis=1)
    distances[np.ix_(is_empty, is_empty)] = 0
    np.fill_diagonal(distances, np.inf)
    graph = kneighbors_graph(convert(counts), 4, mode="distance", metric="hellinger")
    assert_allclose(graph.data.reshape(80, 4), np.sort(distances)[:, :4], atol=1e-7)
    with pytest.raises(ValueError, match="hellinger metric needs values of at least 0"):
        kneighbors_graph(convert(-counts), 4, metric="hellinger")
