"""The stages of UMAP, against their defining equations."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array, random_array
from scipy.spatial.distance import cdist
from scipy.special import softmax
from scipy.stats import entropy, multivariate_normal
from sklearn.metrics.pairwise import haversine_distances

from fastml._kernels.embedding.layout import BLOCK_SIZE
from fastml.manifold.umap import LayoutSettings, fit_similarity_curve
from fastml.manifold.umap.density import DensityForces, DensitySettings
from fastml.manifold.umap.layout import Layout, _make_alias_tables
from fastml.manifold.umap.memberships import compute_memberships, symmetrize_memberships
from fastml.manifold.umap.output_metrics import DEFINITIONS, make_output_metric
from fastml.pairwise import Metric, Neighbors
from fastml.pairwise.approximate import _InvertedFileIndex, find_approximate_neighbors


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(3, 40), st.integers(-100, 100), st.integers(0, 1000))
def test_memberships_sum_to_log2_of_n_neighbors(k, exponent, seed):
    distances = np.sort(np.random.default_rng(seed).uniform(1, 2, (5, k))) * 10.0**exponent
    weights = compute_memberships(Neighbors(distances, np.tile(np.arange(k), (5, 1))), k).toarray()
    assert_allclose(weights.sum(axis=1), np.log2(k + 1), rtol=1e-4)
    excess = (distances - distances[:, :1]) / (distances[:, 1:2] - distances[:, :1])
    assert_allclose(weights, weights[:, 1:2].astype(float) ** excess, atol=1e-3)


def test_memberships_handle_ties_and_missing_neighbors():
    distances = np.array([[0, 0, 0, 0], [1, 1, 1, 2], [1, 3, np.inf, np.inf], [np.inf] * 4])
    graph = compute_memberships(Neighbors(distances, np.tile(np.arange(4), (4, 1))), 4)
    assert_array_equal(graph.toarray(), [[1, 1, 1, 1], [1, 1, 1, 0], [1, 1, 0, 0], [0, 0, 0, 0]])


@pytest.mark.parametrize("ratio", [0, 0.3, 1])
def test_symmetrization_mixes_union_and_intersection(ratio):
    graph = random_array((20, 20), density=0.3, format="csr", dtype=np.float32, rng=0)
    A = graph.toarray()
    expected = ratio * (1 - (1 - A) * (1 - A.T)) + (1 - ratio) * A * A.T
    assert_allclose(symmetrize_memberships(graph, ratio).toarray(), expected, atol=1e-6)


def test_similarity_curve_has_the_published_parameters():
    assert_allclose(fit_similarity_curve(1.0, 0.1), (1.577, 0.895), atol=1e-3)


@pytest.mark.parametrize("n", [1, 31, 32, 33, 70])
def test_alias_tables_sample_edges_by_weight(n):
    weights = random_array((n, 50), density=0.2, dtype=np.float32, rng=n).toarray()
    weights[:, 0] += 0.01
    bounds, thresholds, choices = _make_alias_tables(
        csr_array(weights), np.arange(n), np.arange(50, dtype=np.int32)
    )
    for i, row in enumerate(weights):
        block, lane = divmod(i, BLOCK_SIZE)
        slots = slice(bounds[block], bounds[block + 1])
        shares = np.c_[thresholds[slots, lane], 1 - thresholds[slots, lane]]
        probabilities = np.bincount(choices[slots, :, lane].ravel(), shares.ravel(), 50)
        assert_allclose(probabilities / len(shares), row / row.sum(), atol=1e-6)


@pytest.mark.parametrize("axis_count", [1, 2, 3, 9])
@pytest.mark.parametrize("b", [0.5, 0.895, 1.9])
@pytest.mark.parametrize("metric", ["euclidean", "minkowski"])  # the kernel, and NumPy
def test_step_follows_the_gradient_at_every_remainder(axis_count, b, metric):
    rng, a, repulsion, negative_count = np.random.default_rng(0), 1.3, 0.7, 3
    for n in [*range(1, 35), 64, 65]:
        initial = rng.normal(size=(n, axis_count)) * 10.0 ** rng.uniform(-2, 1, (n, 1))
        graph, fixed = csr_array(np.full((n, 1), 0.5, np.float32)), np.zeros((1, axis_count))
        layout = LayoutSettings(a, b, repulsion, negative_count, 1 / 1.5, metric)
        actual = Layout(graph, initial, layout, 0, fixed).optimize(1) - initial
        squared = np.square(initial).sum(axis=1, keepdims=True)
        common = 2 * b * initial / (1 + a * squared**b)
        attraction = 0.5 * (common * a * squared ** (b - 1)).clip(-4, 4)
        attraction *= 1 if metric == "euclidean" else 2
        pushes = 0.5 * negative_count * (repulsion * common / (squared + 1e-3)).clip(-4, 4)
        assert (abs(actual - pushes + attraction) < 4e-3 * abs(pushes + attraction) + 1e-5).all()


@pytest.mark.parametrize("column_count", range(1, 18))
def test_inverted_file_is_exact_if_it_scans_all_lists(column_count):
    points = np.random.default_rng(0).normal(size=(200 + column_count, column_count))
    index = _InvertedFileIndex(points)
    actual = index.find_nearest(np.arange(len(points)), column_count + 1, len(index.centers))
    expected = np.sort(cdist(points, points))[:, : column_count + 1]
    assert_allclose(actual.distances, expected, atol=1e-4)


@pytest.mark.parametrize("n", [2, 50, 3000])
def test_approximate_search_finds_duplicates_and_outliers(n):
    points = np.random.default_rng(0).normal(size=(n, 3))
    points[: n // 2], points[-1], k = 1, 500, min(n - 1, 20)
    distances, indices = find_approximate_neighbors(Metric(), points, k)
    assert_allclose(distances, np.linalg.norm(points[indices] - points[:, None], axis=2))
    assert (indices != np.arange(n)[:, None]).all() and np.diff(np.sort(indices)).all()
    assert not distances[: n // 2, : n // 2 - 1].any()


@pytest.mark.parametrize(("n", "axis_count"), [(5, 1), (31, 2), (32, 3), (33, 2), (70, 9)])
def test_density_forces_are_the_gradient_of_the_correlation(n, axis_count):
    rng, a, b, shift, weight = np.random.default_rng(n), 1.3, 0.9, 0.1, 1e-3
    mask = np.triu(rng.random((n, n)) < 0.2, 1) | np.eye(n, k=1, dtype=bool)
    graph = csr_array((mask | mask.T).astype(np.float32))
    points, log_radii = rng.normal(size=(n, axis_count)), rng.normal(size=n)

    def compute_objective(points):
        squared = cdist(points, points, "sqeuclidean")
        similarities = graph.toarray() / (1 + a * squared**b)
        radii = np.log((similarities * squared).sum(axis=1) / similarities.sum(axis=1))
        covariance = np.cov(radii, log_radii, ddof=0)[0, 1]
        return weight * graph.sum() * covariance / log_radii.std() / np.sqrt(radii.var() + shift)

    steps = 1e-6 * np.eye(points.size).reshape(-1, n, axis_count)
    expected = [
        (compute_objective(points + h) - compute_objective(points - h)) / 2e-6 for h in steps
    ]
    layout = Layout(graph, points, LayoutSettings(a, b, 1, 5, 1), 0)
    settings = DensitySettings(weight, 1, shift)
    forces = DensityForces(graph, log_radii, settings, layout.order, layout.tables)
    forces.compute_forces(layout.current, (a, b))  # which finds the radii
    actual = forces.compute_forces(layout.current, (a, b))[:, layout.order.argsort()].T
    assert_allclose(actual.ravel(), expected, atol=3e-3 * np.abs(expected).max())


def compute_hellinger(p, q):
    return np.sqrt(1 - np.sqrt(p * q).sum() / np.sqrt(p.sum() * q.sum()))


def compute_energy(x, y):
    covariance = 0
    for point in x, y:
        angle = np.arcsin(np.sin(point[4])) if len(point) == 5 else 0
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        covariance += rotation * abs(point[2:4]) @ rotation.T
    energy = -multivariate_normal(y[:2], covariance).logpdf(x[:2])
    return 2 * energy - np.log(2 * np.pi) if len(x) == 5 else energy


def make_scipy_distance(name, **options):
    return lambda x, y: cdist([x], [y], name, **options).item()


W, VI = np.array([1, 2, 0.5]), np.eye(3) + 0.25
OUTPUT_METRICS = [
    *((name, {}, make_scipy_distance(name)) for name in ["euclidean", "chebyshev", "canberra"]),
    *((name, {}, make_scipy_distance(name)) for name in ["braycurtis", "cosine", "correlation"]),
    ("manhattan", {}, make_scipy_distance("cityblock")),
    ("wminkowski", {"p": 3, "w": W}, make_scipy_distance("minkowski", p=3, w=W)),
    ("seuclidean", {"sigma": W}, make_scipy_distance("seuclidean", V=W)),
    ("mahalanobis", {"vinv": VI}, make_scipy_distance("mahalanobis", VI=VI)),
    ("hellinger", {}, compute_hellinger),
    ("softmax_hellinger", {}, lambda x, y: compute_hellinger(softmax(x), softmax(y))),
    ("symmetric_kl", {}, lambda x, y: (entropy(x, y) + entropy(y, x)) / 2),
    ("haversine", {}, lambda x, y: haversine_distances([x, y] - np.r_[np.pi / 2, 0])[0, 1]),
    ("hyperboloid", {}, lambda x, y: np.arccosh(np.sqrt((1 + x @ x) * (1 + y @ y)) - x @ y)),
    *((f"{kind}gaussian_energy", {}, compute_energy) for kind in ["spherical_", "diagonal_", ""]),
]


@pytest.mark.parametrize(("name", "options", "compute_distance"), OUTPUT_METRICS)
def test_output_metric_matches_its_definition(name, options, compute_distance):
    axis_count = DEFINITIONS[name].component_count or 3
    metric, steps = make_output_metric(name, options, axis_count), 1e-6 * np.eye(axis_count)
    points = np.random.default_rng(0).normal(0, 2, (10, 2, axis_count))
    for x, y in abs(points) if metric.definition.is_nonnegative else points:
        distance, *gradient = metric.measure_pairs(x[None], y[None])[0, 0]
        assert_allclose(distance, compute_distance(x, y), rtol=1e-4)
        slopes = [(compute_distance(x + h, y) - compute_distance(x - h, y)) / 2e-6 for h in steps]
        assert_allclose(gradient, slopes, rtol=1e-3, atol=1e-6)
    for x in np.zeros((1, axis_count), np.float32), np.ones((1, axis_count), np.float32):
        assert np.isfinite(metric.measure_pairs(x, x)).all()
    others = np.random.default_rng(1).random((70, axis_count))  # every lane, and a partial block
    expected = [[compute_distance(x, y) for y in others[2:]] for x in others[:2]]
    assert_allclose(metric.measure_pairs(others[:2], others[2:])[..., 0], expected, 1e-4, 1e-4)
