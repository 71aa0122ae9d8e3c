"""The stages of t-SNE against their definitions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist
from scipy.special import entr

from fastml.manifold.tsne.affinities import compute_conditional_affinities, compute_joint_affinities
from fastml.manifold.tsne.gradient import TSNEObjective
from fastml.pairwise import Metric, Neighbors, find_nearest_neighbors
from fastml.pairwise.approximate import find_approximate_neighbors


def compute_affinities(distances, perplexity):
    distances = np.atleast_2d(np.array(distances, float))
    indices = np.broadcast_to(np.arange(distances.shape[1]), distances.shape)
    actual = compute_conditional_affinities(
        Neighbors(distances, indices), perplexity, distances.shape[1]
    )
    return actual.toarray().astype(float)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(3, 40), st.floats(0.05, 0.95), st.integers(-100, 100), st.sampled_from([0, 1e6]))
def test_affinities_are_gaussian_with_the_perplexity(k, fraction, power, offset):
    distances = np.sort(np.random.default_rng(k).exponential(size=k)) + offset
    perplexity = 1 + fraction * (k - 1)
    (p,) = compute_affinities(distances * 10.0**power, perplexity)
    assert p.sum() == pytest.approx(1)
    assert np.exp(entr(p).sum()) == pytest.approx(perplexity, rel=1e-5)
    squared_offsets, nonzero_mask = (
        (distances - distances[0]) * (distances + distances[0]),
        p > 1e-15,
    )
    logs = np.log(p[0] / p[nonzero_mask])
    np.testing.assert_allclose(
        logs,
        squared_offsets[nonzero_mask] * logs[-1] / squared_offsets[nonzero_mask][-1],
        atol=1e-5,
    )


@pytest.mark.parametrize(
    ("distances", "perplexity", "expected"),
    [
        ([0, 0, 0, 0], 2, [1 / 4] * 4),
        ([1, 1, 1, 2], 2, [1 / 3, 1 / 3, 1 / 3, 0]),
        ([1, 2, 3], 3.5, [1 / 3] * 3),
        ([1, 2, 3], 0.5, [1, 0, 0]),
        ([1, 2, np.inf], 2, [0.5, 0.5, 0]),
    ],
)
def test_unattainable_perplexity_gives_the_closest_attainable(distances, perplexity, expected):
    np.testing.assert_allclose(compute_affinities(distances, perplexity)[0], expected, atol=1e-3)


def test_distant_neighbors_do_not_change_the_bandwidth():
    np.testing.assert_allclose(
        compute_affinities([1, 2, 3, 4, 1e60], 2.5)[:, :4],
        compute_affinities([1, 2, 3, 4], 2.5),
        rtol=1e-5,
    )


def make_clusters(n, n_components, scale):
    rng = np.random.default_rng(n)
    points = (
        rng.normal(size=(n, n_components))
        + 5 * rng.normal(size=(7, n_components))[rng.integers(7, size=n)]
    )
    points[n // 2 + 1 :: 9] = points[0]
    neighbors = find_nearest_neighbors(Metric(), rng.normal(size=(n, 2)), min(n - 1, 11))
    return scale * points, compute_joint_affinities(neighbors, 4)


def assert_forces(objective, affinities, angle, tolerance):
    normalization = objective.compute_forces(angle)
    points, p = objective.points.astype(float), affinities.toarray()
    p = p[objective.row_indices][:, objective.row_indices]
    q = 1 / (1 + cdist(points, points, "sqeuclidean"))
    np.fill_diagonal(q, 0)
    w = q ** (max(points.shape[1], 2) / 2)
    for actual, strengths, bound in (
        (objective.attraction, p * q, 1e-5),
        (objective.repulsion, w * q, tolerance),
    ):
        expected = np.einsum("ij,ijk->ik", strengths, points[:, None] - points)
        assert np.linalg.norm(actual - expected) <= bound * np.linalg.norm(expected)
    assert normalization == pytest.approx(w.sum() / len(w), rel=tolerance)
    p, w = p[p > 0] / len(p), w[p > 0] / w.sum()
    assert objective.compute_divergence(normalization) == pytest.approx(
        p @ np.log(p / w), abs=tolerance
    )


@pytest.mark.parametrize("n_components", [1, 2, 3])
def test_forces_at_every_remainder(n_components):
    for n in range(2, 100):
        points, affinities = make_clusters(n, n_components, 1000 if n < 5 else 1)
        assert_forces(TSNEObjective(points, affinities, 0), affinities, 0, 1e-5)


@pytest.mark.parametrize("n_components", [1, 2, 3])
@pytest.mark.parametrize("scale", [1e-4, 0.1, 10])
def test_barnes_hut_forces(n_components, scale):
    points, affinities = make_clusters(701, n_components, scale)
    objective = TSNEObjective(points, affinities, 0.5)
    assert_forces(objective, affinities, 0.5, 2e-2)
    objective.reorder_points()
    np.testing.assert_allclose(objective.get_embedding(), points, rtol=1e-6)
    objective.points[::5] *= -1  # makes the tree stale
    assert_forces(objective, affinities, 0.15, 2e-4)


def test_forces_vanish_when_all_points_coincide():
    objective = TSNEObjective(
        np.zeros((600, 2)), csr_array(np.eye(600, k=1, dtype=np.float32)), 0.5
    )
    assert objective.compute_forces(0.5) == pytest.approx(599)
    assert not objective.repulsion.any() and not objective.attraction.any()


@pytest.mark.parametrize("name", ["euclidean", "cosine"])
def test_approximate_neighbors_have_high_recall(name):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(4000, 3)) @ rng.normal(size=(3, 12)) + 1e9 * (name == "euclidean")
    actual, expected = (
        f(Metric(name), points, 10) for f in (find_approximate_neighbors, find_nearest_neighbors)
    )
    assert 0.93 < (actual.indices[:, :, None] == expected.indices[:, None]).sum() / 40_000 < 1
    match_mask = actual.indices == expected.indices
    np.testing.assert_allclose(
        actual.distances[match_mask], expected.distances[match_mask], rtol=1e-9
    )


def test_approximate_neighbors_are_exact_beyond_float32_precision():
    points = np.random.default_rng(0).normal(size=(2000, 4))
    points[::2] += 1e12
    actual, expected = (
        f(Metric(), points, 10) for f in (find_approximate_neighbors, find_nearest_neighbors)
    )
    np.testing.assert_array_equal(actual.indices, expected.indices)


def test_approximate_neighbors_raise_for_unsupported_metric():
    with pytest.raises(ValueError, match="Euclidean"):
        find_approximate_neighbors(Metric("cityblock"), np.eye(5), 2)
