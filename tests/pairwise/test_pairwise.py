import numpy as np
import pytest
from forms import FORMS, make_integer_matrix
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics import DistanceMetric, pairwise_distances, pairwise_kernels

from fastml._data import as_matrix
from fastml.pairwise import (
    Kernel,
    Metric,
    NeighborIndex,
    as_points,
    compute_pairwise_matrix,
    find_nearest_neighbors,
    make_lazy_pairwise_matrix,
)
from fastml.pairwise.searches import estimate_searched_fraction, pack_leaves, remove_self_neighbors

rng = np.random.default_rng(0)
POINTS, QUERIES = rng.normal(size=(600, 7)), rng.normal(size=(41, 7))
METRICS = [
    *map(Metric, ["euclidean", "sqeuclidean", "cosine", "manhattan", "l2", "correlation"]),
    Metric("minkowski", {"p": 3}),
    Metric("minkowski", {"p": 2}),
    Metric("seuclidean", {"V": POINTS.var(axis=0, ddof=1)}),
]


@st.composite
def draw_ill_conditioned_points(draw):
    """Draw clusters with large offsets, duplicate rows, near ties and an outlier."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n, d = draw(st.integers(2, 900)), draw(st.integers(1, 40))
    points = rng.integers(0, 3, (n, d)) + rng.normal(size=(n, d)) * rng.choice([0, 1e-9, 1])
    points += 10.0 ** rng.choice([0, 3, 9]) * rng.integers(1, 4, (n, 1))
    points[rng.random(n) < rng.choice([0, 0.1, 0.9])] = points[0]
    points[-1] *= rng.choice([1, 1e25])
    return points * 10.0 ** rng.choice([-60, 0, 60])


@given(draw_ill_conditioned_points())
def test_distances_have_small_relative_error(points):
    actual = compute_pairwise_matrix(Metric(), points)
    assert_allclose(actual, cdist(points, points), rtol=1e-12)
    assert_array_equal(actual, actual.T)
    assert_array_equal(
        np.tril(compute_pairwise_matrix(Metric(), points, lower=True)), np.tril(actual)
    )


@given(draw_ill_conditioned_points(), st.integers(1, 100), st.booleans())
def test_neighbors_are_exact(points, k, has_queries):
    k, queries = min(k, len(points) - 1), points[::-2] * (1 + 2.0**-40) if has_queries else None
    expected = cdist(queries if has_queries else points, points)
    if not has_queries:
        np.fill_diagonal(expected, np.inf)
    distances, indices = find_nearest_neighbors(Metric(), points, k, queries)
    assert_allclose(distances, np.sort(expected)[:, :k], rtol=1e-14)
    assert_allclose(distances, np.take_along_axis(expected, indices, 1), rtol=1e-14)
    assert np.diff(np.sort(indices)).all()


@pytest.mark.parametrize("k", [4, 5, 6, 23])
@pytest.mark.parametrize("has_ties", [False, True])
def test_neighbors_are_exact_in_many_dimensions(k, has_ties):
    points = np.random.default_rng(0).normal(size=(600, 259))
    points = (points > 2 if has_ties else points) + 1e6
    points[-20:] = points[:20]
    expected = cdist(points, points)
    np.fill_diagonal(expected, np.inf)
    distances, indices = find_nearest_neighbors(Metric(), points, k)
    assert_array_equal(indices, expected.argsort(kind="stable")[:, :k])
    assert_allclose(distances, np.sort(expected)[:, :k], rtol=1e-14)


@pytest.mark.parametrize("k", [1, 7, 90, 300])
@pytest.mark.parametrize("structure", ["clusters", "duplicates", "scales", "outlier"])
def test_search_in_leaf_pairs_is_exact(structure, k, monkeypatch):
    monkeypatch.setattr("fastml.pairwise.neighbors._MIN_PAIRED_FRACTION", 0)
    rng = np.random.default_rng(k)
    points = rng.normal(size=(1281 + k % 33, 96 + k % 4))
    labels = rng.integers(4, size=(len(points), 1))
    if structure == "clusters":  # so that bounding boxes prune some pairs of leaves
        points += 30 * labels
    elif structure == "duplicates":
        points = np.rint(points[labels[:, 0]])
    elif structure == "scales":
        points *= 1e20**labels / 1e30
    else:
        points[7] *= 1e6
    expected = cdist(points, points)
    np.fill_diagonal(expected, np.inf)
    distances, indices = find_nearest_neighbors(Metric(), points, k)
    assert_allclose(distances, np.sort(expected)[:, :k], rtol=1e-14)
    # Separate queries take the search by blocks, which must select the same ties.
    with_self = find_nearest_neighbors(Metric(), points, k + 1, points)
    assert_array_equal(indices, remove_self_neighbors(with_self, np.arange(len(points))).indices)


def test_searched_fraction_is_low_only_for_separated_clusters():
    points = np.random.default_rng(0).normal(size=(2048, 96))
    assert estimate_searched_fraction(pack_leaves(points), 10) == 1
    points += 100 * (np.arange(2048) % 4)[:, None]
    assert estimate_searched_fraction(pack_leaves(points), 10) == 0.25


def test_ties_select_the_lowest_index():
    points = make_integer_matrix(1500, 6) % 2
    ranking = cdist(points[:300], points).argsort(kind="stable")
    assert_array_equal(
        find_nearest_neighbors(Metric(), points, 40, points[:300])[1], ranking[:, :40]
    )


@pytest.mark.parametrize("metric", METRICS, ids=lambda metric: metric.name)
@pytest.mark.parametrize("n_features", [3, 7])
def test_metrics_match_scikit_learn(metric, n_features):
    points, queries = POINTS[:, :n_features].copy(), QUERIES[:, :n_features].copy()
    options = {key: v[:n_features] if key == "V" else v for key, v in metric.options.items()}
    expected = pairwise_distances(queries, points, metric.name, **options)
    tested_metric = Metric(metric.name, {} if "V" in options else options)
    assert_allclose(compute_pairwise_matrix(tested_metric, points, queries), expected, atol=1e-12)
    assert_array_equal(
        find_nearest_neighbors(tested_metric, points, 5, queries)[1], expected.argsort()[:, :5]
    )


@pytest.mark.parametrize(
    ("name", "degree"),
    [
        *((name, 3) for name in ("linear", "cosine", "rbf", "sigmoid")),
        *(("poly", p) for p in (0, 2, 5, 1.5)),
    ],
)
def test_kernels_match_scikit_learn(name, degree):
    options = {"gamma": 0.05, "degree": degree, "coef0": 1.5}
    expected = pairwise_kernels(QUERIES, POINTS, name, filter_params=True, **options)
    assert_allclose(
        compute_pairwise_matrix(Kernel(name, **options), POINTS, QUERIES), expected, atol=1e-12
    )
    lazy_matrix = make_lazy_pairwise_matrix(
        Kernel(name, **options), POINTS, as_matrix(np.asfortranarray(QUERIES))
    )
    assert_allclose(lazy_matrix.copy_transposed().T, expected, atol=1e-12)


def test_functions_and_precomputed_distances():
    expected = cdist(QUERIES, QUERIES, "cityblock")
    assert_allclose(
        compute_pairwise_matrix(Metric(lambda a, b: abs(a - b).sum()), QUERIES), expected
    )
    assert_allclose(compute_pairwise_matrix(Kernel(np.dot), QUERIES), QUERIES @ QUERIES.T)
    actual = find_nearest_neighbors(Metric("precomputed"), expected, 3)
    assert_array_equal(actual.indices, expected.argsort()[:, 1:4])
    assert not expected.diagonal().any()


def test_a_row_of_zeros_is_at_cosine_distance_one():
    assert_allclose(
        compute_pairwise_matrix(Metric("cosine"), np.array([[0.0, 0], [3, 4]])), [[0, 1], [1, 0]]
    )


@pytest.mark.parametrize("form", FORMS)
def test_points_from_every_input_format(form):
    X = make_integer_matrix(20, 3)
    assert_array_equal(compute_pairwise_matrix(Metric(), as_points(FORMS[form](X))), cdist(X, X))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: as_points([[1, np.nan]]), "NaN.*column 1, row 0"),
        (lambda: as_points([[1e200]]), "rescale"),
        (lambda: compute_pairwise_matrix(Metric(), POINTS, np.ones((2, 3))), "3 columns"),
        (lambda: compute_pairwise_matrix(Kernel("other"), POINTS), "Unknown kernel"),
        (lambda: find_nearest_neighbors(Metric(), QUERIES, 41), "n_neighbors = 41"),
        (lambda: find_nearest_neighbors(Metric("precomputed"), QUERIES, 2), "square"),
        (lambda: find_nearest_neighbors(Metric("precomputed"), -np.eye(3), 2), "negative"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_oversize_matrix_raises_memory_error():
    with pytest.raises(MemoryError, match="fewer rows"):
        compute_pairwise_matrix(Metric(), np.zeros((10**6, 1)))


@pytest.mark.parametrize(
    ("name", "options", "n_features"),
    [
        ("haversine", {}, 2),
        ("cosine", {}, 7),
        ("correlation", {}, 7),
        ("sqeuclidean", {}, 7),
        ("manhattan", {}, 7),
        ("p", {"p": 3}, 7),
        ("euclidean", {}, 5),
        ("mahalanobis", {"V": np.cov(POINTS[:9].T)}, 7),
        ("pyfunc", {"func": lambda a, b: abs(a - b).max()}, 2),
        *[(name, {}, 7) for name in ("dice", "russellrao", "sokalmichener")],
    ],
)
def test_an_index_searches_by_scikit_learns_metrics(name, options, n_features):
    points, queries = (as_points(x[:90, :n_features] / 3) for x in (POINTS, QUERIES))
    if name in ("dice", "russellrao", "sokalmichener"):  # any nonzero value is True
        points, queries = (x * (x > -0.2) for x in (points, queries))
    if name in ("cosine", "correlation", "sqeuclidean"):
        expected = cdist(queries, points, name)
    else:
        expected = DistanceMetric.get_metric(name, **options).pairwise(queries, points)
    index = NeighborIndex(metric := Metric(name, options), points)
    assert_allclose(compute_pairwise_matrix(metric, points, queries), expected, atol=1e-13)
    assert_allclose(index.find_nearest(4, queries).distances, np.sort(expected)[:, :4], atol=1e-13)
    radius = np.quantile(expected, 0.2) + 1e-9
    sources, targets, distances = index.find_within_radius(radius, queries, 24)
    assert sorted(sources * 90 + targets) == np.flatnonzero(expected <= radius).tolist()
    assert_allclose(distances, expected[sources, targets], atol=1e-13)


@pytest.mark.parametrize("n_features", [*range(1, 18), 400])
def test_missing_values_are_skipped_at_any_offset(n_features):
    rng, metric = np.random.default_rng(n_features), Metric("nan_euclidean")
    X = np.where(rng.random((50, n_features)) < 0.3, np.nan, rng.integers(0, 9, (50, n_features)))
    expected = np.nan_to_num(pairwise_distances(X, X.copy(), metric=metric.name), nan=np.inf)
    assert_allclose(
        compute_pairwise_matrix(metric, as_points(X + 1e12, missing=True)), expected, rtol=1e-13
    )


@pytest.mark.parametrize(
    ("metric", "points", "message"),
    [
        (Metric("mahalanobis"), np.c_[POINTS, POINTS[:, :2].sum(axis=1)], "invertible covariance"),
        (Metric("correlation"), np.r_[POINTS, np.full((1, 7), 0.1)], "constant row"),
        (Metric("euclidean", {"q": 1}), POINTS, r"metric_params \['q'\]"),
    ],
)
def test_undefined_metric_raises(metric, points, message):
    with pytest.raises(ValueError, match=message):
        compute_pairwise_matrix(metric, points)


def test_seuclidean_ignores_a_constant_column():
    actual = compute_pairwise_matrix(Metric("seuclidean"), np.c_[QUERIES, np.full(41, 0.1)])
    assert_allclose(actual, cdist(QUERIES, QUERIES, "seuclidean", V=QUERIES.var(axis=0, ddof=1)))
