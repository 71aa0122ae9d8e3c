"""Eigenpairs of matrices built from a known spectrum."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastml._linalg.eigen import (
    complete_basis,
    compute_signs,
    find_krylov_eigenpairs,
    find_largest_eigenpairs,
)
from fastml._linalg.eigen_refinement import compute_median

ORDER = 300
DECAY = 0.9 ** np.arange(ORDER)
SPECTRA = {
    "decaying": DECAY,
    "flat": np.linspace(1.1, 1, ORDER),
    "repeated": np.r_[np.full(4, 3.0), np.full(20, 2.0), DECAY[24:]],
    "indefinite": np.r_[DECAY[:-3], -5, -50, -100],
    "negative": -np.arange(1.0, ORDER + 1),
    "low rank": np.r_[2.0, 1.0, np.zeros(ORDER - 2)],
    "identity": np.ones(ORDER),
    "zero": np.zeros(ORDER),
    "huge": 1e200 * DECAY,
    "tiny": 1e-200 * DECAY,
}


def make_matrix(values):
    Q = np.linalg.qr(np.random.default_rng(1).normal(size=(ORDER, ORDER))).Q
    return (Q * values) @ Q.T


def solve_by_krylov(matrix, pair_count):
    return find_krylov_eigenpairs(lambda block: matrix @ block, ORDER, pair_count, max_passes=300)


@pytest.mark.parametrize("solve", [solve_by_krylov, find_largest_eigenpairs])
@pytest.mark.parametrize("pair_count", [1, 6])
@pytest.mark.parametrize("name", SPECTRA)
def test_largest_pairs(name, pair_count, solve):
    matrix, norm = make_matrix(SPECTRA[name]), np.abs(SPECTRA[name]).max()
    values, vectors = solve(matrix, pair_count)
    assert_allclose(values, SPECTRA[name][:pair_count], rtol=0, atol=1e-12 * norm)
    assert_allclose(matrix @ vectors, vectors * values, rtol=0, atol=2e-10 * norm)
    assert_allclose(vectors.T @ vectors, np.eye(pair_count), atol=1e-12)


def test_krylov_is_deterministic():
    matrix = make_matrix(SPECTRA["repeated"])
    assert_array_equal(solve_by_krylov(matrix, 5).vectors, solve_by_krylov(matrix, 5).vectors)


def test_krylov_stops_early_if_max_passes_is_insufficient():
    matrix, block_shapes = make_matrix(SPECTRA["flat"]), []

    def apply_operator(block):
        block_shapes.append(block.shape)
        return matrix @ block

    assert find_krylov_eigenpairs(apply_operator, ORDER, 3, max_passes=12) is None
    assert len(block_shapes) < 8


def test_signs_ignore_rounding_in_a_tie():
    vectors = np.array([[0.1, -0.5, 0.0], [-0.9, 0.5 + 1e-16, 0.0]])
    assert_array_equal(compute_signs(vectors), [-1, -1, 1])


def test_completion_depends_only_on_the_span():
    basis = np.linalg.qr(np.random.default_rng(2).normal(size=(7, 3))).Q.T
    full = complete_basis(basis, 7)
    assert_allclose(full @ full.T, np.eye(7), atol=1e-14)
    assert_allclose(complete_basis(-basis[::-1], 7)[3:], full[3:], atol=1e-12)


@pytest.mark.parametrize("length", [1, 2, 7, 8])
def test_median_matches_numpy(length):
    values = np.random.default_rng(length).normal(size=length)
    assert compute_median(values) == np.median(values)


@pytest.mark.parametrize("order", [24, 60])
@pytest.mark.parametrize("name", SPECTRA)
def test_partial_solve_of_small_matrix(name, order):
    expected = SPECTRA[name][:order]
    Q = np.linalg.qr(np.random.default_rng(order).normal(size=(order, order))).Q
    matrix, norm = (Q * expected) @ Q.T, np.abs(expected).max()
    values, vectors = find_largest_eigenpairs(matrix, 3)
    assert_allclose(values, expected[:3], rtol=0, atol=1e-13 * norm)
    assert_allclose(matrix @ vectors, vectors * values, rtol=0, atol=1e-13 * norm)
    assert_allclose(vectors.T @ vectors, np.eye(3), atol=1e-13)
