"""Isomap against scikit-learn, and against the coordinates that the data were made from."""

import pickle

import numpy as np
import pytest
from forms import FORMS
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import orthogonal_procrustes
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist, pdist
from sklearn import manifold
from sklearn.neighbors import KNeighborsTransformer, RadiusNeighborsTransformer
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import PCA, Isomap

pytestmark = pytest.mark.filterwarnings("ignore:.*connected components")


def make_swiss_roll(n, seed=0):
    """Return points on the Swiss roll, and their intrinsic coordinates."""
    rng = np.random.default_rng(seed)
    t, height = np.pi * rng.uniform(1.5, 4.5, n), rng.uniform(0, 21, n)
    arc_length = (t * np.hypot(1, t) + np.arcsinh(t)) / 2
    return np.c_[t * np.cos(t), height, t * np.sin(t)], np.c_[arc_length, height]


def make_points(n, d=4, seed=0):
    return np.random.default_rng(seed).normal(size=(n, d)) * np.linspace(1, 0.5, d)


def compute_procrustes_error(Z, expected):
    """Return the Procrustes residual of Z, relative to the norm of `expected`."""
    Z, expected = Z - Z.mean(axis=0), expected - expected.mean(axis=0)
    return np.linalg.norm(Z @ orthogonal_procrustes(Z, expected)[0] - expected) / np.linalg.norm(
        expected
    )


@parametrize_with_checks([Isomap(), Isomap(n_landmarks=12)])
def test_estimator_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("d", "options"),
    [
        (3, {}),
        (20, {"n_components": 5, "n_neighbors": 12}),
        (3, {"n_neighbors": 2}),
        (3, {"n_neighbors": None, "radius": 1.5}),
        (9, {"n_neighbors": None, "radius": 3}),
        (3, {"n_neighbors": None, "radius": np.inf}),
        (4, {"n_neighbors": None, "radius": 3, "p": 1}),
        (4, {"p": 3}),
        (4, {"metric": "cosine"}),
        (4, {"metric": "sqeuclidean"}),
        (4, {"metric": "chebyshev"}),
        (4, {"metric": "seuclidean", "metric_params": {"V": np.arange(1.0, 5)}}),
        (2, {"metric": "haversine"}),
        (2, {"metric": "haversine", "n_neighbors": None, "radius": 0.8}),
        (2, {"metric": lambda a, b, w: w * abs(a - b).sum(), "metric_params": {"w": 2}}),
        (4, {"metric": "precomputed"}),
        (4, {"metric": "precomputed", "n_neighbors": None, "radius": 2}),
    ],
)
def test_agrees_with_scikit_learn(d, options):
    X, queries = make_points(110, d), make_points(17, d, 1) / 2
    if options.get("metric") == "precomputed":
        X, queries = cdist(X, X), cdist(queries, X)
    model, reference = Isomap(**options).fit(X), manifold.Isomap(**options).fit(X)
    assert_allclose(model.dist_matrix_, reference.dist_matrix_, atol=1e-10)
    assert_allclose(model.embedding_, reference.embedding_, atol=1e-8)
    assert_allclose(model.transform(queries), reference.transform(queries), atol=1e-8)
    assert_allclose(model.reconstruction_error(), reference.reconstruction_error(), atol=1e-7)


def test_parameters_and_attributes_cover_scikit_learns():
    X = make_points(60)
    model, reference = Isomap().fit(X), manifold.Isomap().fit(X)
    assert reference.get_params().items() <= model.get_params().items()
    assert all(hasattr(model, name) for name in vars(reference) if name.endswith("_"))
    assert not hasattr(Isomap(), "nbrs_") and not hasattr(Isomap(), "kernel_pca_")
    assert_array_equal(model.nbrs_.kneighbors()[1], reference.nbrs_.kneighbors()[1])
    assert_allclose(model.kernel_pca_.eigenvalues_, reference.kernel_pca_.eigenvalues_)
    assert_allclose(model.kernel_pca_.transform(-0.5 * model.dist_matrix_**2), model.embedding_)
    assert b"fastml." not in pickle.dumps(model)


@pytest.mark.parametrize("n_landmarks", [None, 60])
def test_recovers_swiss_roll_coordinates_unlike_pca(n_landmarks):
    X, intrinsic = make_swiss_roll(1700)
    model = Isomap(n_neighbors=10, n_landmarks=n_landmarks).fit(X[:1500])
    Z = np.r_[model.embedding_, model.transform(X[1500:])]
    projected = PCA(2).fit_transform(X)
    assert (
        compute_procrustes_error(Z, intrinsic) < 0.08
        and compute_procrustes_error(projected, intrinsic) > 0.5
    )
    assert manifold.trustworthiness(X, Z) > 0.995 > manifold.trustworthiness(X, projected)
    assert_allclose(model.transform(X[:1500]), model.embedding_, atol=1e-7)


@pytest.mark.parametrize("n_landmarks", [None, 8])
@pytest.mark.parametrize("scale", [1e-100, 1, 1e100])
def test_complete_graph_gives_the_principal_components(n_landmarks, scale):
    X = make_points(70, 2)
    model = Isomap(n_neighbors=69, n_components=3, n_landmarks=n_landmarks).fit(X * scale)
    assert_allclose(abs(model.embedding_[:, :2]) / scale, abs(PCA().fit_transform(X)), atol=1e-9)
    assert not model.embedding_[:, 2].any()
    assert_allclose(model.dist_matrix_ / scale, cdist(X, X[model.landmarks_]))
    assert model.reconstruction_error() < 1e-12 * scale**2


def test_error_with_landmarks_follows_its_definition():
    model = Isomap(n_landmarks=20).fit(make_points(90))
    Z = model.embedding_
    residuals = (model.dist_matrix_**2 - cdist(Z, Z[model.landmarks_]) ** 2) / 2
    residuals -= residuals.mean(axis=0)
    residuals -= residuals.mean(axis=1, keepdims=True)
    assert_allclose(model.reconstruction_error(), np.sqrt(np.mean(residuals**2)))


@pytest.mark.parametrize(
    ("search", "options"),
    [
        (KNeighborsTransformer(n_neighbors=9), {"n_neighbors": 6}),
        (RadiusNeighborsTransformer(radius=3), {"n_neighbors": None, "radius": 2}),
    ],
)
def test_accepts_a_sparse_graph(search, options):
    X, queries = make_points(80), make_points(9, seed=1) / 2
    pipeline = make_pipeline(search, Isomap(metric="precomputed", **options)).fit(X)
    assert_allclose(
        pipeline.transform(queries), Isomap(**options).fit(X).transform(queries), atol=1e-9
    )


@pytest.mark.parametrize("options", [{"n_neighbors": 2}, {"n_neighbors": None, "radius": 0}])
def test_components_and_duplicates_on_a_line_keep_their_distances(options):
    X = 1e9 + np.r_[np.arange(6.0), 50 + np.arange(7.0), [3] * 9][:, None]
    with pytest.warns(UserWarning, match="connected components"):
        Z = Isomap(n_components=1, **options).fit_transform(X)
    assert_allclose(pdist(Z), pdist(X), atol=1e-9)


@pytest.mark.parametrize("options", [{"n_neighbors": 3}, {"n_neighbors": None, "radius": 2}])
def test_transform_is_independent_of_batching(options):
    grid = np.indices((9, 7)).reshape(2, -1).T
    model, queries = Isomap(**options).fit(grid), np.r_[grid[:20] + 0.5, 3 + make_points(20, 2)]
    single_results = [model.transform([row])[0] for row in queries]
    assert_allclose(single_results, model.transform(queries), atol=1e-10)


def test_a_query_beyond_the_radius_is_linked_to_its_nearest_point():
    model = Isomap(n_neighbors=None, radius=1, n_components=1).fit([[0], [1], [2], [3], [3.5]])
    with pytest.warns(UserWarning, match="1 rows"):
        assert_allclose(model.transform([[-5], [1]]), [[6.9], [0.9]])


@pytest.mark.parametrize("n_landmarks", [None, 4])
def test_equal_points_map_to_the_origin(n_landmarks):
    model = Isomap(n_landmarks=n_landmarks).fit(np.full((30, 3), 7.0))
    assert not model.embedding_.any() and model.reconstruction_error() == 0


def test_every_input_format_gives_the_same_embedding():
    X = np.random.default_rng(0).integers(0, 120, (41, 5)).astype(float)
    expected = Isomap().fit_transform(X)
    for form in FORMS.values():
        assert_allclose(Isomap().fit(form(X)).transform(form(X)), expected, atol=1e-3)
    float32_model = Isomap().fit(X.astype(np.float32))
    assert float32_model.dist_matrix_.dtype == float32_model.embedding_.dtype == np.float32


def test_result_is_independent_of_thread_count(monkeypatch):
    X = make_points(900, 6)
    expected = Isomap().fit_transform(X)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert_array_equal(Isomap().fit_transform(X), expected)


@pytest.mark.parametrize("verbose", [False, True])
def test_progress_bar(verbose, capsys):
    Isomap(verbose=verbose).fit(make_points(70))
    assert ("70/70" in capsys.readouterr().err) == verbose


PRECOMPUTED, RADIUS = {"metric": "precomputed"}, {"n_neighbors": None, "radius": 1}


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({"radius": 1}, make_points(9), "Both n_neighbors and radius"),
        ({"n_neighbors": None}, make_points(9), "Neither"),
        ({"n_neighbors": 9}, make_points(9), "n_neighbors = 9"),
        ({"n_landmarks": 2}, make_points(9), "n_landmarks"),
        ({"metric": "nearness"}, make_points(9), "nearness"),
        ({"metric": "haversine"}, make_points(9), "two columns"),
        ({"metric": "correlation", **RADIUS}, np.ones((9, 3)), "NaN"),
        ({"metric": lambda a, b: np.inf}, make_points(9), "infinite"),
        (PRECOMPUTED, np.ones((9, 8)), "square"),
        (PRECOMPUTED | RADIUS, -np.ones((9, 9)), "negative"),
        (PRECOMPUTED, csr_array(-np.ones((9, 9))), "negative"),
        (PRECOMPUTED, csr_array(np.eye(9)), "row 0 of X stores only 0"),
        (PRECOMPUTED | RADIUS, csr_array(np.eye(9)), "9 connected components"),
        ({}, np.broadcast_to(0.0, (2_000_000, 1)), "n_landmarks"),
    ],
)
def test_invalid_fit_raises_and_preserves_state(options, X, message):
    model = Isomap().fit(make_points(20))
    before = model.transform(make_points(3))
    with pytest.raises((ValueError, MemoryError), match=message):
        model.set_params(**options).fit(X)
    assert_array_equal(model.transform(make_points(3)), before)
