"""Classical, metric and non-metric MDS against their definitions and scikit-learn."""

import _thread
import inspect
import pickle

import numpy as np
import pytest
from forms import FORMS, make_integer_matrix
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.spatial import procrustes
from scipy.spatial.distance import cdist, pdist, squareform
from sklearn import manifold
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.isotonic import IsotonicRegression
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import MDS, ClassicalMDS
from fastml._matrix import memory
from fastml.manifold.mds import fit

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
parametrize_metric_mds = pytest.mark.parametrize("metric_mds", [True, False])


def make_points(n, d, seed=0):
    return np.random.default_rng(seed).normal(size=(n, d)) * np.geomspace(3, 1, d)


@parametrize_with_checks(
    [
        ClassicalMDS(),
        ClassicalMDS(metric="precomputed"),
        MDS(max_iter=5),
        MDS(max_iter=5, metric_mds=False, metric="precomputed"),
    ]
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine", "precomputed"])
@pytest.mark.parametrize("shape", [(30, 5), (12, 40), (500, 6)])
def test_classical_matches_scikit_learn(metric, shape):
    X = make_points(*shape)
    X = cdist(X, X, "chebyshev") if metric == "precomputed" else X
    model, reference = (
        estimator_class(3, metric=metric).fit(X)
        for estimator_class in (ClassicalMDS, manifold.ClassicalMDS)
    )
    for name in "embedding_", "eigenvalues_", "dissimilarity_matrix_":
        assert_allclose(getattr(model, name), getattr(reference, name), atol=1e-7)
    assert_allclose(model.transform(X), model.embedding_, atol=1e-7)


def test_classical_is_zero_along_null_and_negative_eigenvalues():
    non_euclidean = ClassicalMDS(3, metric="precomputed").fit([[0, 1, 5], [1, 0, 1], [5, 1, 0]])
    assert_allclose(non_euclidean.eigenvalues_, [12.5, 0, -3.5])
    collinear = ClassicalMDS(3).fit(make_points(9, 1))
    assert not non_euclidean.embedding_[:, 1:].any() and not collinear.embedding_[:, 1:].any()


def test_the_matrix_is_computed_only_when_read():
    X = make_points(20, 3)
    model, distances = ClassicalMDS().fit(X), cdist(X, X)
    X[:] = 0
    assert "dissimilarity_matrix_" not in dict(inspect.getmembers(model))
    assert_allclose(model.dissimilarity_matrix_, distances)
    assert model.fit(make_points(7, 3)).dissimilarity_matrix_.shape == (7, 7)
    assert not hasattr(MDS(), "dissimilarity_matrix_")


@parametrize_metric_mds
@pytest.mark.parametrize("k", [1, 2, 3, 5])
@pytest.mark.parametrize("init", ["classical_mds", "random"])
def test_steps_match_scikit_learn(metric_mds, k, init):
    X = np.unique(make_integer_matrix(70, 6), axis=0)  # with many tied distances
    options = {"metric_mds": metric_mds, "init": init, "max_iter": 6, "eps": 0, "random_state": 1}
    model, reference = (
        estimator_class(k, **options).fit(X) for estimator_class in (MDS, manifold.MDS)
    )
    assert_allclose(model.embedding_, reference.embedding_, atol=1e-6)
    assert model.stress_ <= reference.stress_ * (1 + 1e-9)


def test_stops_and_restarts_as_scikit_learn_does():
    options = {"init": "random", "n_init": 3, "random_state": 0, "normalized_stress": True}
    model, reference = (
        estimator_class(**options).fit(make_points(25, 4))
        for estimator_class in (MDS, manifold.MDS)
    )
    assert model.n_iter_ == reference.n_iter_ < 300
    assert model.stress_ == pytest.approx(reference.stress_)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scales", [[1000, 1, 1, 1], [100, 1, 1], [50, 50, 1]])
@pytest.mark.parametrize("metric", ["euclidean", "precomputed"])
def test_nearly_flat_data_reaches_minimum_stress(scales, metric):
    X = np.random.default_rng(0).normal(size=(120, len(scales))) * scales
    targets = pdist(X)
    model = MDS(metric=metric).fit(X if metric == "euclidean" else squareform(targets))

    def compute_stress_and_gradient(coordinates):
        points = coordinates.reshape(-1, 2)
        distances = pdist(points)
        weights = squareform(1 - targets / distances)
        gradient = 2 * (weights.sum(axis=1)[:, None] * points - weights @ points)
        return np.sum((distances - targets) ** 2), gradient.ravel()

    initial = model.embedding_.ravel()
    optimum = minimize(compute_stress_and_gradient, initial, jac=True, method="L-BFGS-B", tol=1e-14)
    assert model.stress_ == pytest.approx(compute_stress_and_gradient(initial)[0])
    assert model.stress_ < 1.01 * optimum.fun


@given(st.integers(3, 60), st.integers(1, 4), st.integers(1, 5), st.booleans(), st.booleans())
def test_stress_matches_the_embedding_and_decreases(n, k, steps, metric_mds, ties):
    values = np.random.default_rng(n).uniform(1, 5, n * (n - 1) // 2)
    values = values.round() if ties else values
    model = MDS(k, metric="precomputed", metric_mds=metric_mds, normalized_stress=False, eps=0)
    previous_stress = model.set_params(max_iter=steps).fit(squareform(values)).stress_
    distances = pdist(model.set_params(max_iter=steps + 1).fit_transform(squareform(values)))
    if not metric_mds:
        values = IsotonicRegression().fit_transform(values, distances)
        values /= np.sqrt(np.mean(values**2))
    assert model.stress_ == pytest.approx(np.sum((distances - values) ** 2))
    assert model.stress_ <= previous_stress + 1e-9


def test_stress_is_below_classical_mds_and_a_shuffled_control():
    X = load_digits().data[:400]
    Y = MDS().fit_transform(X)
    shuffled = np.random.default_rng(0).permutation(Y)
    stress, initial, control = (
        np.sum((pdist(Z) - pdist(X)) ** 2) for Z in (Y, ClassicalMDS().fit_transform(X), shuffled)
    )
    assert stress < 0.5 * initial and stress < 0.5 * control
    assert manifold.trustworthiness(X, Y) > 0.85
    assert manifold.trustworthiness(X, shuffled) < 0.6


@pytest.mark.parametrize("missing", [0, 0.3])
def test_nonmetric_mds_recovers_points_from_monotone_distortion(missing):
    rng = np.random.default_rng(0)
    X = rng.random((70, 2))
    values = np.expm1(3 * pdist(X))
    D = squareform(values * (rng.random(len(values)) >= missing))
    model = MDS(metric="precomputed", metric_mds=False, eps=1e-9, max_iter=1000).fit(D[:60, :60])
    assert procrustes(X[:60], model.embedding_)[2] < 1e-3
    assert procrustes(X, model.transform(D[:, :60]))[2] < 1e-3
    assert_array_equal(model.transform(D[:60, :60]), model.embedding_)
    assert procrustes(X, MDS(metric="precomputed").fit_transform(D))[2] > 1e-2


@pytest.mark.parametrize("estimator_class", [ClassicalMDS, MDS])
@pytest.mark.parametrize("scale, offset", [(1, 0), (1e-100, 0), (1e100, 0), (1, 2.0**40)])
def test_a_plane_is_recovered_in_any_units(estimator_class, scale, offset):
    X = make_integer_matrix(40, 2) @ [[1, 2, 0], [0, 1, 3]]
    Y = estimator_class().fit(X[:25] * scale + offset).transform(X * scale + offset)
    assert_allclose(pdist(Y) / scale, pdist(X), atol=1e-9)


@pytest.mark.parametrize("k", [2, 3])
def test_transform_minimizes_stress(k):
    X = make_points(60, 5)
    model = MDS(k).fit(X[:50])
    for targets, y in zip(cdist(X[50:], X[:50]), model.transform(X[50:]), strict=True):
        best = minimize(lambda z, t: np.sum((cdist([z], model.embedding_) - t) ** 2), y, (targets,))
        assert_allclose(y, best.x, atol=1e-3)


@parametrize_metric_mds
def test_coincident_points_separate(metric_mds):
    X = make_points(12, 2)
    initial = np.vstack([X[:-1], X[:1]])
    Y = MDS(metric_mds=metric_mds, eps=1e-12).fit_transform(X, init=initial * 0)
    assert pdist(Y).min() > 0
    assert MDS(eps=1e-12).fit(X, init=initial).stress_ < 1e-6


@parametrize_metric_mds
@pytest.mark.parametrize("n", [1, 2, 9])
def test_equal_rows_stay_at_the_origin(metric_mds, n):
    model = MDS(3, metric_mds=metric_mds).fit(np.ones((n, 2)))
    assert_array_equal(model.embedding_, np.zeros((n, 3)))
    assert model.stress_ == 0 and np.isfinite(model.transform([[1, 2]])).all()


@parametrize_metric_mds
def test_result_is_independent_of_thread_count(metric_mds, monkeypatch):
    X, results = make_points(1000, 4), []
    for threads in "1", "2":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        model = MDS(metric_mds=metric_mds, max_iter=3).fit(X[:900])
        results.append(model.transform(X))
    assert_array_equal(*results)


@pytest.mark.parametrize("form", FORMS)
def test_input_formats(form):
    X = make_integer_matrix(14, 6)
    for metric, data in ("euclidean", X), ("precomputed", cdist(X, X, "cityblock")):
        for model in ClassicalMDS(metric=metric), MDS(metric=metric, max_iter=3):
            expected, converted = model.fit_transform(data), FORMS[form](data)
            assert_allclose(model.fit(converted).transform(converted), expected, atol=1e-8)


@pytest.mark.parametrize(
    "options, X, message",
    [
        ({"metric": "precomputed"}, [[0, 1], [2, 0]], "symmetric"),
        ({"metric": "precomputed"}, [[0, 1, 2], [1, 0, 3]], "square"),
        ({"metric": "precomputed"}, [[0, -1], [-1, 0]], "Negative"),
        ({"metric": "correlation", "init": "random"}, [[1, 1], [1, 2], [3, 2]], "NaN"),
        ({"metric": "correlation", "metric_mds": False}, [[1, 1], [1, 2], [3, 2]], "NaN"),
        ({"metric": False}, [[0], [1]], "metric_mds=False"),
        ({"init": "pca"}, [[0], [1]], "init"),
        ({"normalized_stress": "yes"}, [[0], [1]], "normalized_stress"),
        ({}, [[0], [np.nan]], "row 1"),
    ],
)
def test_invalid_fit_raises_and_preserves_state(options, X, message):
    model = MDS().fit(make_points(5, 3)).set_params(**options)
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=message):
        model.fit(X)
    assert pickle.dumps(model) == before
    assert b"fastml.manifold" not in before and b"fastml.pairwise" not in before


def test_init_with_wrong_row_count_raises():
    with pytest.raises(ValueError, match="init has 4 rows"):
        MDS().fit(make_points(5, 3), init=make_points(4, 2))


@parametrize_metric_mds
def test_oversize_input_raises_memory_error_except_with_pca(metric_mds, monkeypatch):
    monkeypatch.setattr(memory, "_get_available_bytes", lambda: 10**8)
    with pytest.raises(MemoryError, match="sample"):
        MDS(metric_mds=metric_mds).fit(make_points(5000, 3))
    assert ClassicalMDS().fit_transform(make_points(5000, 3)).shape == (5000, 2)


def test_progress_bar_and_max_iter_warning(capsys):
    with pytest.warns(ConvergenceWarning, match="iteration 4"):
        MDS(max_iter=4, verbose=1).fit(make_points(20, 5))
    assert "4/4" in capsys.readouterr().err


def test_ctrl_c_stops_a_fit(monkeypatch):
    step, model = fit.compute_metric_step, MDS()
    monkeypatch.setattr(fit, "compute_metric_step", lambda *a: _thread.interrupt_main() or step(*a))
    with pytest.raises(KeyboardInterrupt):
        model.fit(make_points(20, 5))
    assert not hasattr(model, "embedding_")


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_mahalanobis_is_scale_invariant(scale):
    X = np.random.default_rng(0).normal(size=(20, 3))
    actual, expected = (ClassicalMDS(metric="mahalanobis").fit(data) for data in (X * scale, X))
    assert np.allclose(actual.dissimilarity_matrix_, expected.dissimilarity_matrix_)
