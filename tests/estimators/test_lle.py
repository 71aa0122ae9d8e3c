import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr
from sklearn import manifold
from sklearn.datasets import make_swiss_roll
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastml import LocallyLinearEmbedding
from fastml._matrix import memory
from fastml.manifold.lle import METHODS, null_space

SWISS_ROLL = make_swiss_roll(600, random_state=0)[0]
parametrize_methods = pytest.mark.parametrize("method", METHODS)


def fit_model(X, k=12, **options):
    with warnings.catch_warnings(action="error"):
        return LocallyLinearEmbedding(n_neighbors=k, **options).fit(X)


def make_residual_matrix(X, k):
    """Return I - W, computed from its definition."""
    distances, residual_matrix = cdist(X, X) + np.diag(np.full(len(X), np.inf)), np.eye(len(X))
    for i, neighbors in enumerate(distances.argsort()[:, :k]):
        gram = (X[neighbors] - X[i]) @ (X[neighbors] - X[i]).T
        weights = np.linalg.solve(gram + 1e-3 * np.trace(gram) * np.eye(k), np.ones(k))
        residual_matrix[i, neighbors] -= weights / weights.sum()
    return residual_matrix


def assert_same_axes(actual, expected, atol):
    assert_allclose(actual, expected * np.sign((actual * expected).sum(axis=0)), rtol=0, atol=atol)


def assert_centered_and_orthonormal(Z):
    assert_allclose(Z.T @ Z, np.eye(Z.shape[1]), atol=1e-10)
    assert_allclose(Z.sum(axis=0), 0, atol=1e-9)


def compute_relative_residual(Z, target):
    design = np.c_[np.ones(len(Z)), Z]
    return np.std(target - design @ np.linalg.lstsq(design, target)[0]) / np.std(target)


@pytest.mark.filterwarnings("ignore:The (points|neighborhoods)")
@parametrize_with_checks([LocallyLinearEmbedding(), LocallyLinearEmbedding(method="modified")])
def test_contract(estimator, check):
    check(estimator)


@parametrize_methods
@pytest.mark.parametrize(("n", "n_features"), [(120, 3), (300, 3), (300, 20)])
def test_matches_a_dense_solve_by_scikit_learn(method, n, n_features):
    rng = np.random.default_rng(0)
    X = SWISS_ROLL[: n + 9] @ rng.normal(size=(3, n_features)) + 0.1 * rng.normal(
        size=(n + 9, n_features)
    )
    model = fit_model(X[:n], method=method)
    reference = manifold.LocallyLinearEmbedding(n_neighbors=12, method=method, eigen_solver="dense")
    reference.fit(X[:n])
    assert_same_axes(model.embedding_, reference.embedding_, 1e-7)
    assert_same_axes(model.transform(X[n:]), reference.transform(X[n:]), 1e-7)
    assert model.reconstruction_error_ == pytest.approx(reference.reconstruction_error_, rel=1e-6)
    assert_array_equal(model.nbrs_.kneighbors(X[n:])[1], reference.nbrs_.kneighbors(X[n:])[1])


@parametrize_methods
def test_recovers_swiss_roll_unlike_a_shuffled_control(method):
    X, angle = make_swiss_roll(1200, random_state=0)
    Z = fit_model(X, 10, method=method).embedding_
    control = fit_model(np.random.default_rng(0).permuted(X, axis=0), method=method).embedding_
    assert abs(spearmanr(Z[:, 0], angle)[0]) > 0.95 > 0.3 > abs(spearmanr(control[:, 0], angle)[0])
    assert manifold.trustworthiness(X, Z) > 0.95 > 0.8 > manifold.trustworthiness(X, control)


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.integers(30, 400), st.integers(3, 30), st.integers(8, 20), st.integers(1, 3))
def test_gives_the_smallest_singular_vectors(n, n_features, k, n_components):
    X = np.random.default_rng(n).normal(size=(n, n_features))
    _, values, vectors = np.linalg.svd(make_residual_matrix(X, k))
    model = fit_model(X, k, n_components=n_components)
    assert_same_axes(model.embedding_, vectors[-2 : -2 - n_components : -1].T, 1e-8)
    assert model.reconstruction_error_ == pytest.approx(np.sum(values[-1 - n_components :] ** 2))


def test_resolves_eigenvalues_that_the_squared_matrix_loses():
    X = np.linspace(1, 2, 400)[:, None] ** 2
    _, values, vectors = np.linalg.svd(make_residual_matrix(X, 4))
    assert values[-2] ** 2 < 1e-9
    assert_same_axes(fit_model(X, 4, n_components=1).embedding_, vectors[[-2]].T, 1e-9)


def test_unconverged_lu_falls_back_to_the_symmetric_solver(monkeypatch):
    expected = fit_model(SWISS_ROLL).embedding_
    monkeypatch.setattr(null_space, "_MAX_LU_PASSES", 1)
    assert_allclose(fit_model(SWISS_ROLL).embedding_, expected, atol=1e-6)
    monkeypatch.setattr(null_space, "_MAX_SYMMETRIC_PASSES", 1)
    with pytest.raises(UserWarning, match="did not converge"):
        fit_model(SWISS_ROLL)


@parametrize_methods
@pytest.mark.parametrize("n", [100, 400])
def test_planar_data_keep_both_coordinates(method, n):
    """Three eigenvalues are zero, and only the constant eigenvector must be excluded."""
    rng = np.random.default_rng(0)
    plane = rng.uniform(size=(n, 2))
    Z = fit_model(plane @ rng.normal(size=(2, 5)), method=method, reg=0).embedding_
    assert_centered_and_orthonormal(Z)
    assert max(compute_relative_residual(Z, column) for column in plane.T) < 1e-6


@pytest.mark.parametrize("method", METHODS[1:])
def test_point_in_no_neighborhood_adds_no_null_vector(method):
    plane = np.r_[np.random.default_rng(0).uniform(size=(300, 2)), [[1.5, 0.5]]]
    Z = fit_model(plane, method=method, reg=0).embedding_
    assert max(compute_relative_residual(Z, column) for column in plane.T) < 1e-6


@pytest.mark.parametrize("n", [25, 150])
def test_duplicate_is_a_neighbor_and_the_point_itself_is_not(n):
    X = np.tile(np.random.default_rng(1).normal(size=(n, 3)), (2, 1))
    values = np.linalg.svd(make_residual_matrix(X, 11), compute_uv=False)
    assert fit_model(X, 11).reconstruction_error_ == pytest.approx(np.sum(values[-3:] ** 2))


@parametrize_methods
@pytest.mark.parametrize("n_groups", [2, 3, 6])
def test_warns_on_a_disconnected_graph(method, n_groups):
    group = np.arange(360) % n_groups
    X = np.random.default_rng(0).uniform(size=(360, 3)) + 10 * group[:, None]
    with pytest.warns(UserWarning, match=f"{n_groups} groups that are not connected") as recorded:
        Z = LocallyLinearEmbedding(n_neighbors=12, method=method).fit_transform(X)
    assert len(recorded) == 1
    assert_centered_and_orthonormal(Z)
    assert_allclose(Z[:, 0], Z[group, 0], atol=1e-7)


def test_warns_on_groups_with_only_incoming_edges():
    X = np.random.default_rng(0).uniform(size=(301, 2))
    X[150:, 0] += 4
    X[-1] = (X[:150, 0].max() + X[150:-1, 0].min()) / 2, 0.5
    with pytest.warns(UserWarning, match="2 groups"):
        model = LocallyLinearEmbedding(n_neighbors=12).fit(X)
    values = np.linalg.svd(make_residual_matrix(X, 12), compute_uv=False)
    assert model.reconstruction_error_ == pytest.approx(values[-3] ** 2, rel=1e-6, abs=0)


@parametrize_methods
@pytest.mark.parametrize("n_distinct", [1, 40])
def test_rows_that_are_mostly_duplicates_give_finite_coordinates(method, n_distinct):
    X = SWISS_ROLL[np.arange(400) % n_distinct]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        assert_centered_and_orthonormal(
            LocallyLinearEmbedding(n_neighbors=6, method=method).fit_transform(X)
        )


@parametrize_methods
@pytest.mark.filterwarnings("error")
def test_duplicates_do_not_disconnect_graph(method):
    model = LocallyLinearEmbedding(n_neighbors=12, method=method)
    expected = model.fit_transform(SWISS_ROLL).repeat(13, axis=0) / np.sqrt(13)
    assert_allclose(model.fit_transform(SWISS_ROLL.repeat(13, axis=0)), expected, atol=1e-6)
    assert_allclose(model.transform(SWISS_ROLL), expected[::13], atol=1e-6)


def test_warns_if_tangent_spaces_overlap_too_little():
    with pytest.raises(UserWarning, match="overlap too little"):
        fit_model(np.random.default_rng(0).uniform(size=(400, 2)), 4, method="ltsa")


@parametrize_methods
def test_offsets_scales_dtypes_and_threads_change_nothing(method, monkeypatch):
    X = np.round(SWISS_ROLL * 2**14)
    expected = fit_model(X, method=method).embedding_
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for form in X + 2.0**48, X * 2.0**-400, np.asfortranarray(X, np.float32):
        assert_array_equal(fit_model(form, method=method).embedding_, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_neighbors": 20}, "n_neighbors < n_samples"),
        ({"n_components": 4}, "at most n_features"),
        ({"method": "hessian"}, "at least 6"),
        ({"method": "ltsa", "n_neighbors": 3}, "at least 4"),
        ({"method": "modified", "n_neighbors": 1}, "at least 2"),
        ({"method": "other"}, "method"),
        ({"reg": -1}, "reg"),
    ],
)
def test_invalid_fit_raises_and_preserves_state(options, message):
    model = fit_model(SWISS_ROLL[:50])
    before = model.transform(SWISS_ROLL[50:60])
    with pytest.raises(ValueError, match=message):
        model.set_params(**{"n_neighbors": 5, **options}).fit(SWISS_ROLL[:20])
    assert_array_equal(model.transform(SWISS_ROLL[50:60]), before)


def test_oversize_factor_raises_memory_error(monkeypatch):
    monkeypatch.setattr(memory, "_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(memory, "_get_available_bytes", lambda: 10**6)
    with pytest.raises(MemoryError, match="sparse factor"):
        fit_model(np.random.default_rng(0).normal(size=(600, 30)))


def test_shows_progress_only_if_verbose(capsys):
    fit_model(SWISS_ROLL)
    assert not capsys.readouterr().err
    fit_model(SWISS_ROLL, verbose=True)
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["modified", "ltsa"])
@pytest.mark.parametrize(("n", "n_features"), [(90, 26), (270, 5)])
def test_large_neighborhoods_agree_with_scikit_learn(method, n, n_features):
    X = np.random.default_rng(0).normal(size=(n, n_features)) * 0.9 ** np.arange(n_features)
    options = {"method": method, "n_neighbors": 45, "eigen_solver": "dense"}
    model, reference = (
        LocallyLinearEmbedding(**options).fit(X),
        manifold.LocallyLinearEmbedding(**options).fit(X),
    )
    assert_allclose(abs(model.embedding_.T @ reference.embedding_), np.eye(2), atol=1e-7)
