"""The kernels of locally linear embedding, at every remainder of their vectors and blocks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastml._linalg import multifrontal
from fastml._linalg.elimination import plan_elimination
from fastml._linalg.multifrontal import SparseFactor
from fastml.manifold.lle.local import compute_barycenters, compute_local_spectra


@pytest.mark.parametrize("symmetric", [True, False])
def test_factors_solve(symmetric):
    rng = np.random.default_rng(0)
    cases = [(size, 0.5) for size in range(1, 36)] + [(900, 0.001), (900, 0.004), (1000, 0.03)]
    for size, density in cases:
        matrix = sparse.random_array((size, size), density=density, format="csr", rng=rng)
        matrix = matrix + matrix.T if symmetric else matrix
        matrix = (matrix + sparse.diags_array(1 + matrix.sum(axis=1))).tocsr()
        factor = SparseFactor(matrix, plan_elimination(matrix), symmetric)
        right_sides = rng.normal(size=(1 + size % 10, size))
        assert_allclose(factor.solve(right_sides) @ matrix.T, right_sides, atol=1e-12)
        assert_allclose(
            factor.solve(right_sides, transposed=True) @ matrix, right_sides, atol=1e-12
        )


@pytest.mark.parametrize("window_size", [1, 2**14, 2**25])
@pytest.mark.parametrize("symmetric", [True, False])
def test_factors_solve_with_any_schedule(symmetric, window_size, monkeypatch):
    monkeypatch.setattr(multifrontal, "_WINDOW_SIZE", window_size)
    monkeypatch.setattr(multifrontal, "_MIN_SUBTREE_NS", 0)
    path_graph = sparse.diags_array(
        [1.0, 1.0 if symmetric else 0.5], offsets=[-1, 1], shape=(70, 70)
    )
    matrix = sparse.kronsum(path_graph, path_graph, format="csr") + 5 * sparse.eye_array(4900)
    plan = plan_elimination(matrix)
    stage_sizes = [len(stage) for stage in multifrontal._schedule_fronts(plan)]
    assert (max(stage_sizes) == 1) == (window_size == 1)
    right_sides = np.random.default_rng(0).normal(size=(11, 4900))
    solution = SparseFactor(matrix, plan, symmetric).solve(right_sides)
    assert_allclose(solution @ matrix.T, right_sides, atol=1e-12)


def test_ordering_limits_fill_in_on_a_shuffled_grid():
    path_graph = sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(60, 60))
    order = np.random.default_rng(0).permutation(3600)
    plan = plan_elimination(sparse.kronsum(path_graph, path_graph, format="csr")[order][:, order])
    assert plan.sizes.max() < 200  # a separator of the grid has 60 nodes


@pytest.mark.parametrize(
    ("k", "feature_count"), [(1, 1), (2, 5), (5, 2), (6, 6), (7, 19), (13, 3), (30, 26), (4, 70)]
)
def test_local_problems(k, feature_count):
    rng = np.random.default_rng(0)
    for n in range(k + 1, k + 10):
        points = rng.normal(size=(n, feature_count))
        neighbors = (np.arange(n)[:, None] + np.arange(1, k + 1)) % n
        offsets = points[neighbors] - points[:, None]
        grams = offsets @ offsets.mT / np.square(offsets).sum(axis=(1, 2), keepdims=True)
        weights = np.linalg.solve(grams + 0.01 * np.eye(k), np.ones(k))
        weights /= weights.sum(axis=1, keepdims=True)
        assert_allclose(compute_barycenters(points, points, neighbors, 0.01), weights, atol=1e-12)
        values, axes = compute_local_spectra(points, neighbors, centered=False)
        assert_allclose(values, np.linalg.eigvalsh(grams)[:, ::-1][:, :feature_count], atol=1e-14)
        assert_allclose(axes.mT @ (values[:, :, None] * axes), grams, atol=1e-14)
