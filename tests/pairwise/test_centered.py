import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from fastml._data import as_matrix
from fastml.pairwise import centered, compute_centered_spectrum
from fastml.pairwise.centered import make_symmetric_operator

rng = np.random.default_rng(0)


def mask_upper_triangle(matrix):
    return np.where(np.tri(len(matrix), dtype=bool), matrix, np.nan)


def double_center(matrix):
    matrix = matrix - matrix.mean(axis=0)
    return matrix - matrix.mean(axis=1, keepdims=True)


@pytest.fixture
def require_iterative_solver(monkeypatch):
    """Remove the dense solver, so that using it fails."""
    monkeypatch.delattr(centered, "_solve_dense")


@given(st.integers(1, 1100), st.integers(1, 19), st.booleans())
def test_product_is_exact_on_integers(n, column_count, distances):
    rng = np.random.default_rng(n)
    matrix, block, shifts = (rng.integers(-9, 9, s) * 1.0 for s in ((n, n), (n, column_count), n))
    matrix += matrix.T.copy()
    expected = ((-0.5 * matrix**2 if distances else matrix) - shifts - shifts[:, None]) @ block
    multiply = make_symmetric_operator(
        mask_upper_triangle(matrix), shifts, column_count, distances=distances
    )
    assert_array_equal(multiply(block), expected)
    assert_array_equal(multiply(block[:, column_count // 2 :]), expected[:, column_count // 2 :])


@pytest.mark.parametrize("n", [2, 30, 700])
def test_distances_give_the_largest_pairs_and_project_onto_them(n):
    points = rng.normal(size=(n, 3)) * [3, 2, 1]
    distances = cdist(points, points, "cityblock")
    products, triangle = double_center(-0.5 * distances**2), mask_upper_triangle(distances)
    spectrum = compute_centered_spectrum(triangle, 2, distances=True)
    assert_array_equal(triangle, mask_upper_triangle(distances))
    assert_allclose(spectrum.values, np.linalg.eigvalsh(products)[:-3:-1], atol=1e-9)
    assert_allclose(products @ spectrum.vectors, spectrum.vectors * spectrum.values, atol=1e-6)
    assert_allclose(
        spectrum.project(as_matrix(distances)),
        spectrum.compute_embedding(),
        atol=1e-8,
    )


def test_repeated_eigenvalues_are_found_with_larger_negative_ones(require_iterative_solver):
    vectors = rng.normal(size=(900, 7))
    vectors = np.linalg.qr(vectors - vectors.mean(axis=0)).Q
    matrix = (vectors * [5, 5, 5, 2, 1, -50, -90]) @ vectors.T
    assert_allclose(compute_centered_spectrum(matrix, 4).values, [5, 5, 5, 2])


def test_a_large_offset_adds_no_components(require_iterative_solver):
    points = rng.normal(size=(900, 2))
    spectrum = compute_centered_spectrum((points + 1e4) @ (points + 1e4).T, 5)
    expected = np.linalg.svd(points - points.mean(axis=0), compute_uv=False) ** 2
    assert_allclose(spectrum.values, [*expected, 0, 0, 0], rtol=1e-8)


@pytest.mark.parametrize("n", [1, 5, 900])
def test_a_constant_matrix_has_no_spectrum(n):
    assert not compute_centered_spectrum(np.full((n, n), 0.1), 1).compute_embedding().any()


@pytest.mark.parametrize("n", [40, 900])
def test_negative_semidefinite_matrix_has_no_positive_eigenvalue(n):
    points = rng.normal(size=(n, 6))
    points -= points.mean(axis=0)
    assert not compute_centered_spectrum(-points @ points.T, 2).values.any()


def test_result_is_independent_of_thread_count(monkeypatch, require_iterative_solver):
    points = rng.normal(size=(1500, 3)) * [3, 2, 1]
    matrix = cdist(points, points)
    threaded = compute_centered_spectrum(matrix, 2, distances=True)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert_array_equal(
        compute_centered_spectrum(matrix, 2, distances=True).vectors, threaded.vectors
    )


@pytest.mark.parametrize(
    ("matrix", "n_components", "message"),
    [
        (np.ones((3, 2)), 1, "square"),
        (np.eye(3), 4, "4 components"),
        (mask_upper_triangle(np.eye(3)).T, 1, "NaN"),
    ],
)
def test_invalid_input_raises(matrix, n_components, message):
    with pytest.raises(ValueError, match=message):
        compute_centered_spectrum(matrix, n_components)
