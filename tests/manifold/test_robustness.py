"""Degenerate metrics, similarity matrices and extreme inputs, across the embedding methods."""

import subprocess
import sys
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from scipy.spatial.distance import braycurtis, cdist, pdist, squareform

from fastml import MDS, TSNE, ClassicalMDS, Isomap, KernelPCA, LocallyLinearEmbedding
from fastml._matrix import memory
from fastml.pairwise import Metric, NeighborIndex, neighbors

X = np.random.default_rng(0).normal(size=(40, 4))
METRIC_METHODS = {
    "classical": ClassicalMDS,
    "mds": MDS,
    "nonmetric": partial(MDS, metric_mds=False),
    "isomap": partial(Isomap, n_neighbors=10),
    "tsne": partial(TSNE, perplexity=5, max_iter=250, init="random", random_state=0),
}
ALL_METHODS = METRIC_METHODS | {
    "landmarks": partial(Isomap, n_landmarks=10),
    "lle": LocallyLinearEmbedding,
    "linear": partial(KernelPCA, 2),
    "rbf": partial(KernelPCA, 2, kernel="rbf", n_landmarks=10),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:MDS did not converge")
@pytest.mark.parametrize("method", METRIC_METHODS)
@pytest.mark.parametrize("metric", ["braycurtis", "dice", "sokalsneath", "russellrao", braycurtis])
def test_self_distance_is_zero(method, metric):
    counts = np.random.default_rng(0).poisson(1, (30, 12)).astype(float)
    # Two zero rows are at distance 0, which precomputed non-metric MDS treats as missing.
    counts[[4] if callable(metric) or method == "nonmetric" else [4, 9]] = 0
    data = counts if metric in ("braycurtis", braycurtis) else counts > 0
    distances = squareform(np.nan_to_num(pdist(data, metric)))
    expected = METRIC_METHODS[method](metric="precomputed").fit_transform(distances)
    result = METRIC_METHODS[method](metric=metric).fit_transform(counts)
    assert_allclose(pdist(result), pdist(expected), atol=1e-6)


@pytest.mark.parametrize("method", METRIC_METHODS)
@pytest.mark.parametrize("matrix", [np.exp(-cdist(X, X)), np.corrcoef(X), abs(X) @ abs(X).T])
def test_similarity_matrix_is_rejected(method, matrix):
    with pytest.raises(ValueError, match="similarity matrix"):
        METRIC_METHODS[method](metric="precomputed").fit(matrix)


@pytest.mark.parametrize("method", ["isomap", "tsne"])
def test_sparse_similarity_matrix_is_rejected(method):
    with pytest.raises(ValueError, match="similarity matrix"):
        METRIC_METHODS[method](metric="precomputed").fit(csr_array(np.exp(-cdist(X, X))))


@pytest.mark.parametrize("method", ["mds", "isomap", "tsne"])
def test_small_diagonal_is_ignored(method):
    model, distances = METRIC_METHODS[method](metric="precomputed"), cdist(X, X)
    expected = model.fit_transform(distances)
    assert_allclose(model.fit_transform(distances + 1e-4 * np.eye(40)), expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.parametrize("outlier", [False, True])
@pytest.mark.parametrize(
    ("dtype", "magnitude"),
    [(float, 1e-139), (float, 1e100), (float, 1e139), (float, 1e300), ("f4", 1e20), ("f4", 1e38)],
)
def test_extreme_magnitude_gives_finite_result_or_value_error(method, outlier, dtype, magnitude):
    data = X.copy()
    data[(3, 1) if outlier else ...] *= magnitude
    data, model = data.astype(dtype), ALL_METHODS[method]()
    with suppress(ValueError):
        assert np.isfinite(model.fit_transform(data)).all()
        assert np.isfinite(model.transform(data[::-1] * 0.99)).all()


def test_outlier_beyond_landmark_precision_is_named():
    with pytest.raises(ValueError, match=r"Row 3 of X is 1e\+30 from landmarks"):
        Isomap(n_landmarks=10).fit(np.where(np.arange(40)[:, None] == 3, [1e30, 0, 0, 0], X))


@pytest.mark.parametrize(
    ("metric", "n_features"), [("euclidean", 3), ("euclidean", 9), ("cosine", 3)]
)
@pytest.mark.parametrize("has_queries", [False, True])
def test_oversize_radius_graph_is_rejected_before_allocation(
    metric, n_features, has_queries, monkeypatch
):
    points = np.random.default_rng(0).normal(size=(20_000, n_features))
    index = NeighborIndex(Metric(metric), points)
    monkeypatch.setattr(memory, "_get_available_bytes", lambda: 10**9)
    monkeypatch.setattr(
        neighbors, "find_radius_in_tree", lambda *_: pytest.fail("the search started")
    )
    monkeypatch.setattr(
        neighbors, "find_radius_in_matrix", lambda *_: pytest.fail("the search started")
    )
    with pytest.raises(MemoryError, match=r"32\.00 GB.*radius"):
        index.find_within_radius(100, points if has_queries else None, 80)


def test_sparse_radius_graph_passes_memory_estimate(monkeypatch):
    monkeypatch.setattr(memory, "_get_available_bytes", lambda: 10**8)
    index = NeighborIndex(Metric(), np.arange(3000.0)[:, None])
    assert len(index.find_within_radius(1, None, 80)[0]) == 2 * 2999


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
def test_approximate_search_completes_after_fork(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    script = """if True:
        import os, signal
        import numpy as np
        from fastml.pairwise.approximate import Metric, find_approximate_neighbors

        points = np.random.default_rng(0).normal(size=(1000, 4))
        expected = find_approximate_neighbors(Metric(), points, 5).indices
        if not os.fork():
            signal.alarm(60)
            actual = find_approximate_neighbors(Metric(), points, 5).indices
            os._exit(int((actual != expected).any()))
        assert os.wait()[1] == 0
    """
    subprocess.run([sys.executable, "-c", script], check=True)
