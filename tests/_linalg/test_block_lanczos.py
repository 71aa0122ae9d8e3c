"""Narrow-block Lanczos and its kernels, against known spectra and NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fastml._data import as_matrix
from fastml._kernels.linear.blocks import (
    BLOCK_SIZE,
    NARROW_BLOCK_SIZE,
    add_combinations,
    add_inner_products,
)
from fastml._linalg.block_lanczos import find_block_lanczos_eigenpairs

ORDER, BLOCK_SIZES = 701, sorted({BLOCK_SIZE, NARROW_BLOCK_SIZE})
INDICES = np.arange(1.0, ORDER + 1)
SPECTRA = {
    "slow_decay": INDICES**-0.3,
    "fast_decay": 0.7**INDICES,
    "indefinite": np.linspace(1, -3, ORDER) ** 3,
    "low_rank": np.where(INDICES < 12, 1 / INDICES, 0),
    "zero": 0 * INDICES,
    "identity": INDICES**0,
    "five_copies": 1 / np.ceil(INDICES / 5),
    "twenty_copies": 1 / np.ceil(INDICES / 20),
    "huge": 1e120 / INDICES,
    "tiny": 1e-120 / INDICES,
}


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
@pytest.mark.parametrize("pair_count", [1, 7, 30])
@pytest.mark.parametrize("name", SPECTRA)
def test_finds_the_largest_eigenpairs(name, pair_count, block_size):
    spectrum = SPECTRA[name][:, None]
    values, vectors = find_block_lanczos_eigenpairs(
        lambda block: spectrum * block, ORDER, pair_count, max_passes=4000, block_size=block_size
    )
    rounding = 1e-13 * abs(spectrum).max()
    assert_allclose(values, spectrum[:pair_count, 0], rtol=1e-12, atol=rounding)
    assert_allclose(vectors.T @ vectors, np.eye(pair_count), atol=1e-13)
    residuals = np.linalg.norm((spectrum - values) * vectors, axis=0)
    assert (residuals <= 1e-10 * abs(values) + rounding).all()


def test_returns_none_after_max_passes():
    spectrum = SPECTRA["slow_decay"][:, None]
    assert find_block_lanczos_eigenpairs(lambda v: spectrum * v, ORDER, 30, max_passes=5) is None


@pytest.mark.parametrize("row_count", [0, 4, 8, 124, 128, 132, 260])
@pytest.mark.parametrize("size", BLOCK_SIZES)
def test_block_kernels_match_numpy(row_count, size):
    rng = np.random.default_rng(0)
    blocks, other = (
        rng.normal(size=(3, row_count + 8, size)),
        rng.normal(size=(row_count + 8, size)),
    )
    matrix, coef, expected = np.hstack(blocks)[4:-4], np.zeros((3 * size, size)), other.copy()
    add_inner_products(blocks, other, 4, row_count + 4, coef, (0,) * size)
    assert_allclose(coef, matrix.T @ other[4:-4], atol=1e-12)
    add_combinations(blocks, coef, 4, row_count + 4, other, (0,) * size)
    expected[4:-4] += matrix @ coef
    assert_allclose(other, expected, atol=1e-11)


@pytest.mark.parametrize("by_rows", [False, True])
@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("offset", [0, 2.0**30])
@pytest.mark.parametrize("min_entries", [0, np.inf])
def test_block_operator_matches_numpy(
    by_rows, center, is_weighted, convert, offset, min_entries, monkeypatch
):
    monkeypatch.setattr("fastml._matrix.passes.gram_product._MIN_TWO_PASS_ENTRIES", min_entries)
    rng = np.random.default_rng(0)
    X = np.tril(rng.integers(1, 9, (13, 11)), -1) / 8  # rows of every length
    weights = rng.uniform(1, 2, 13) if is_weighted else None
    R = X - center * np.average(X, axis=0, weights=weights)
    R *= np.sqrt(weights)[:, None] if is_weighted else 1
    gram = R @ R.T if by_rows else R.T @ R
    X[:, 0] += center * offset
    matrix = as_matrix(convert(X), sparse=True).center_columns(weights, center=center)
    for vector_count in (3, 4, 8, 17):
        block = rng.normal(size=(len(gram), vector_count))
        assert_allclose(
            matrix.make_block_operator(by_rows=by_rows)(block), gram @ block, atol=1e-12
        )


@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (40, 900), (6000, 70)])
def test_sparse_transpose_and_canonical_form_match_scipy(shape):
    rng = np.random.default_rng(0)
    indptr = np.append(0, rng.integers(0, 60, shape[0]).cumsum())
    indices = rng.integers(shape[1], size=indptr[-1])  # unsorted, with duplicates
    X = sparse.csr_array((rng.integers(1, 9, indptr[-1]) / 8, indices, indptr), shape)
    first_row = shape[0] // 3
    matrix, expected = as_matrix(X, sparse=True).slice_rows(first_row, shape[0]), X[first_row:]
    assert_allclose(matrix.transpose().to_csr_array().toarray(), expected.toarray().T, rtol=0)
    sums_of_squares = matrix.center_columns(None, center=False).column_norms ** 2
    assert_allclose(sums_of_squares, np.square(expected.toarray()).sum(axis=0))
    canonical = matrix.canonicalize_indices().to_csr_array()
    assert canonical.has_canonical_format
    assert_allclose(canonical.toarray(), expected.toarray(), rtol=0)


def test_unsorted_indices_without_duplicates_are_not_copied():
    X = sparse.csr_array(([1.0, 2, 3, 4, 5], [2, 0, 1, 2, 1], [0, 3, 5]), (2, 3))
    matrix = as_matrix(X, sparse=True)
    assert matrix.sum_duplicates() is matrix
    assert_allclose(matrix.center_columns(None).column_norms ** 2, 2 * X.toarray().var(axis=0))
    assert matrix.canonicalize_indices().to_csr_array().indices.tolist() == [0, 1, 2, 1, 2]
