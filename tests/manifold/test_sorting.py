import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist, squareform
from sklearn.isotonic import IsotonicRegression

from fastml.manifold.mds.sorting import sort_pairs
from fastml.manifold.mds.steps import RankedPairs


@given(st.integers(2, 40), st.sampled_from([1, 3, 10**9]), st.integers(20, 900))
def test_every_pair_appears_once_in_sorted_order(n, n_values, run_size):
    matrix = np.random.default_rng(n).integers(0, n_values, (n, n)).astype(float)
    values, pairs = sort_pairs(matrix, run_size)
    assert_array_equal(values, np.sort(matrix[np.tril_indices(n, -1)]))
    assert_array_equal(matrix[tuple(pairs.T)], values)
    assert_array_equal(np.unique(pairs, axis=0).T, np.tril_indices(n, -1))


@pytest.mark.parametrize("levels", [0.1, 1, 1e6])
def test_ties_are_preserved_across_tasks(levels):
    points = np.random.default_rng(0).normal(size=(500, 3))
    dissimilarities, embedding = np.ceil(pdist(points) * levels), points[:, :2].copy()
    fitted = IsotonicRegression().fit(dissimilarities, pdist(embedding))
    values, disparities = RankedPairs(squareform(dissimilarities)).compute_curve(embedding)
    assert values[0] == dissimilarities.min() and values[-1] == dissimilarities.max()
    scale = np.sqrt(np.mean(fitted.predict(dissimilarities) ** 2))
    assert_allclose(disparities, fitted.predict(values) / scale, rtol=1e-9)
