import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist
from sklearn.metrics import pairwise_distances

from fastml import MDS, TSNE, ClassicalMDS, Isomap, LocallyLinearEmbedding
from fastml.pairwise import neighbors

X = np.random.default_rng(0).normal(size=(70, 6))


@pytest.mark.parametrize("model", [Isomap(), LocallyLinearEmbedding(), TSNE(max_iter=250)], ids=str)
def test_transform_reuses_the_index_and_a_pickle_drops_it(model, monkeypatch):
    stored = pickle.dumps(model.fit(X[:60]))
    assert b"fastml." not in stored
    loaded = pickle.loads(stored).transform(X[60:])
    monkeypatch.delattr(neighbors, "pack_leaves")
    assert_array_equal(model.transform(X[60:]), loaded)


@pytest.mark.filterwarnings("ignore:MDS did not converge")
@pytest.mark.parametrize("estimator_class", [ClassicalMDS, MDS, Isomap])
@pytest.mark.parametrize("metric", ["haversine", "nan_euclidean"])
def test_a_named_metric_equals_its_precomputed_distances(estimator_class, metric):
    data = X[:, :2] / 3 if metric == "haversine" else np.where(X > 1.5, np.nan, X)
    D = pairwise_distances(data, metric=metric)[:, :60]
    named, precomputed = (
        estimator_class(metric=metric).fit(data[:60]),
        estimator_class(metric="precomputed").fit(D[:60]),
    )
    assert_allclose(pdist(named.transform(data)), pdist(precomputed.transform(D)), atol=1e-5)


def test_tsne_separates_clusters_with_missing_values():
    data = np.where(X > 1, np.nan, X) + 30 * (np.arange(70) % 2)[:, None]
    model = TSNE(perplexity=8, metric="nan_euclidean").fit(data[:60])
    nearest = pairwise_distances(model.transform(data[60:]), model.embedding_).argmin(axis=1)
    assert_array_equal(nearest % 2, np.arange(10) % 2)
    with pytest.raises(ValueError, match="row 0 of X no finite distance"):
        model.transform(np.full((1, 6), np.nan))
