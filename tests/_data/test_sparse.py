"""Sparse matrices give the same results as dense arrays."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastml
from fastml._data import as_matrix

FORMATS = ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"]


def make_sparse_values(n, d, density=0.05, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(1, 1, (n, d)) * (rng.random((n, d)) < density)


def make_noncanonical(X, sparse_class):
    """Store each value as two duplicate entries, with unsorted indices."""
    canonical = sparse_class(X)
    ends = zip(canonical.indptr, canonical.indptr[1:], strict=False)
    order = np.concatenate([np.tile(np.arange(a, b)[::-1], 2) for a, b in ends])
    return sparse_class(
        (canonical.data[order] / 2, canonical.indices[order], 2 * canonical.indptr), canonical.shape
    )


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("sparse_class", [sparse.csr_array, sparse.csr_matrix])
@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float32, np.longdouble])
def test_every_format_and_dtype(sparse_class, layout, dtype):
    X = abs(40 * make_sparse_values(40, 30)).clip(0, 127).astype(dtype)
    expected = np.cov(X.astype(float).T)
    assert_allclose(fastml.covariance(sparse_class(X).asformat(layout)), expected, atol=1e-11)


@pytest.mark.parametrize("sparse_class", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_duplicate_entries_are_summed_without_modifying_the_input(sparse_class, index_dtype):
    X = make_sparse_values(200, 60)
    X[:, 7] = 1e9 + np.arange(200)
    matrix = make_noncanonical(X, sparse_class)
    matrix.indices, matrix.indptr = (
        matrix.indices.astype(index_dtype),
        matrix.indptr.astype(index_dtype),
    )
    before = [array.copy() for array in (matrix.data, matrix.indices, matrix.indptr)]
    assert_allclose(fastml.covariance(matrix), np.cov(X.T), atol=1e-11)
    assert_allclose(fastml.pca(X, 3).transform(matrix), fastml.pca(X, 3).transform(X), atol=1e-11)
    for old, new in zip(before, (matrix.data, matrix.indices, matrix.indptr), strict=True):
        assert_array_equal(old, new)


@pytest.mark.parametrize(
    ("layout", "field", "position", "value"),
    [
        ("csr", "indices", 3, 30),
        ("csr", "indices", 3, -1),
        ("csr", "indices", 3, 2**32 + 1),
        ("csr", "indptr", 5, 10**6),
        ("csr", "indptr", -1, 10**6),
        ("csc", "indices", 3, 40),
        ("coo", "row", 3, 40),
    ],
)
def test_invalid_indices_raise(layout, field, position, value):
    X = sparse.csr_array(make_sparse_values(40, 30)).asformat(layout)
    indices = getattr(X, field).astype(np.int64 if value > 2**31 else np.int32)
    indices[position] = value
    setattr(X, field, indices)
    with pytest.raises(ValueError, match="broken sparse matrix"):
        fastml.gram(X)


def test_bad_values_are_named():
    X, y = make_sparse_values(40, 30), np.zeros(40)
    y[9] = np.inf
    with pytest.raises(ValueError, match="infinity: y, row 9"):
        fastml.linear_fit(sparse.csr_array(X), y)
    X[11, 4] = np.nan
    with pytest.raises(ValueError, match=r"NaN.*column 4, row 11"):
        fastml.gram(sparse.csc_array(X))
    with pytest.raises(ValueError, match="Complex"):
        fastml.gram(sparse.eye_array(3, dtype=complex))
    with pytest.raises(TypeError, match="Sparse data was passed for X, but dense data"):
        fastml.FastICA().fit(sparse.eye_array(3))


@given(st.integers(2, 70), st.integers(1, 90), st.integers(1, 30), st.booleans(), st.booleans())
def test_passes_match_the_dense_ones(n, d, k, weighted, timestamp):
    rng = np.random.default_rng(n)
    X, y, labels = make_sparse_values(n, d, seed=d), rng.normal(size=(n, 1)), np.arange(n) % 2
    X[:, d // 2] += timestamp * (1e12 + rng.integers(9, size=n))
    w = rng.integers(4, size=n) + 2.0 * (np.arange(n) < 2) if weighted else None
    S, matrix, mean = sparse.csr_array(X), rng.normal(size=(d, k)), X.mean(axis=0)

    def run_passes(X):
        design, coef = as_matrix(X, sparse=True), matrix[:, 0] * (mean < 1e9)
        moments = fastml.Moments.of(X, sample_weight=w)
        by_class = fastml.scatter(X, labels, sample_weight=w)
        yield from (moments.scatter, moments.mean, by_class.within, by_class.between)
        yield fastml.gram(X, sample_weight=w)
        yield design.compute_product(matrix, shift=mean, offset=matrix[0])
        loss, coef_gradient, intercept_gradient = fastml.loss_gradient(
            X, y[:, 0], coef, 1.0, loss="huber", sample_weight=w
        )
        yield from (
            loss,
            coef_gradient / np.maximum(mean, 1),
            intercept_gradient,
        )  # a timestamp's terms can cancel
        Xy = design.concatenate_columns(as_matrix(y))
        yield from Xy.compute_residual_sums(w, np.append(mean, 0), matrix[:, :1], np.ones(1))

    for actual, expected in zip(run_passes(S), run_passes(X), strict=True):
        assert_allclose(actual, expected, rtol=1e-10, atol=1e-10)


def test_column_that_is_full_in_the_weighted_rows_is_accurate():
    X, w = make_sparse_values(300, 50), (np.arange(300) % 10 == 0) * 1.0 + 1e-30
    X[::10, 3] = 1e10 + np.arange(30)
    actual = fastml.covariance(sparse.csr_array(X), sample_weight=w)
    assert_allclose(actual, fastml.covariance(X, sample_weight=w), rtol=1e-12, atol=1e-12)
