"""Categorical codes give the results of their one-hot expansion."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from fastml._data import as_matrix
from fastml._matrix import CategoricalMatrix, make_matrix
from fastml._threading import limit_to_one_thread
from fastml.objectives import get_loss


def make_table(rng, row_count, level_counts, numeric_count):
    """Return a table with its columns in random order, and its expansion."""
    parts, arrays = [], []
    for level_count in level_counts:
        dtype = rng.choice(["i1", "u1", "i2", "u2", ">i4", "u4", "i8", "u8"])
        codes = rng.integers(-1, level_count + 1, row_count).astype(dtype)
        codes[rng.random(row_count) < rng.choice([0, 0.9])] = 0
        reference = int(rng.integers(level_count)) if rng.random() < 0.5 else None
        parts.append(CategoricalMatrix(codes, level_count, reference=reference))
        arrays.append(codes[:, None] == np.setdiff1d(np.arange(level_count), [reference or -1]))
        if reference == 0:
            arrays[-1] = arrays[-1][:, 1:]
    for _ in range(numeric_count):
        parts.append((100 + 9 * rng.normal(size=(row_count, 1))).astype(rng.choice(["f8", "i8"])))
        arrays.append(parts[-1])
    order = rng.permutation(len(parts))
    return make_matrix([parts[j] for j in order]), np.hstack([arrays[j] for j in order]) * 1.0


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=0, atol=1e-11 * np.abs(expected).max(initial=1))


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    row_count=st.integers(3, 40) | st.integers(120, 140) | st.integers(1020, 1040),
    level_counts=st.lists(st.integers(2, 9), min_size=1, max_size=5),
    numeric_count=st.integers(0, 10),
    width=st.integers(1, 9),
    is_weighted=st.booleans(),
    seed=st.integers(0, 99),
)
def test_passes_match_the_expansion(
    row_count, level_counts, numeric_count, width, is_weighted, seed
):
    rng = np.random.default_rng(seed)
    X, A = make_table(rng, row_count, level_counts, numeric_count)
    dense, d = as_matrix(A), A.shape[1]
    weights = rng.random(row_count) if is_weighted else None
    matrix, y = rng.normal(size=(d, width)), rng.normal(size=(row_count, width))
    assert_array_equal(X.copy_matrix().toarray(), A)
    assert_close(X.compute_product(matrix, A[0], 2.0), (A - A[0]) @ matrix + 2)
    assert_close(X.compute_transpose_product(y), A.T @ y)
    assert_close(X.compute_gram(weights), dense.compute_gram(weights))
    for codes, class_count in (None, 1), (np.arange(row_count, dtype=np.int32) % 3, 3):
        actual, expected = (M.compute_moments(weights, codes, class_count) for M in (X, dense))
        assert_close(actual.within, expected.within)
        assert_array_equal(actual.within, actual.within.T)
        assert_close(actual.means, expected.means)
    actual, expected = (M.compute_moments(weights, center=False) for M in (X, dense))
    assert_close(actual.column_sums, expected.column_sums)
    arguments = weights, np.append(A[0], y[0]), matrix, np.ones(width)
    sums = (
        M.concatenate_columns(as_matrix(y)).compute_residual_sums(*arguments) for M in (X, dense)
    )
    for actual, expected in zip(*sums, strict=True):
        assert_allclose(actual, expected, rtol=1e-14, atol=1e-20)
    arguments = weights, get_loss("huber", 2.0), np.append(A[0], 1.0)
    tables = (M.concatenate_columns(as_matrix(y[:, :1])) for M in (X, dense))
    assert_close(*(M.make_gradient_function(*arguments)(matrix[:, 0], 0.5) for M in tables))


def test_code_levels_map_codes_in_place():
    codes = np.array([0, 1, 2, 3, -1, 100], np.int8)
    column = CategoricalMatrix(codes, 3, reference=1, code_levels=np.array([2, -1, 0, 1]))
    assert np.shares_memory(column.codes, codes)
    product = make_matrix([column]).compute_product(np.array([[10.0], [20.0]]))
    assert product[:, 0].tolist() == [20, 0, 10, 0, 0, 0]


def test_negative_byte_code_has_no_level():
    X = make_matrix([CategoricalMatrix(np.array([-1, 127], np.int8), 300)])
    assert X.compute_product(np.arange(1.0, 301)[:, None])[:, 0].tolist() == [0, 128]


def test_dominant_level_does_not_cancel():
    codes, weights = np.array([0, 0, 1, 2]), np.array([0.7, 0.3, 1e-20, 2e-20])
    scatter = make_matrix([CategoricalMatrix(codes, 3)]).compute_moments(weights).within
    assert_allclose(scatter[0], [3e-20, -1e-20, -2e-20], rtol=1e-14)


def test_nested_column_has_zero_scatter_within_classes():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 40, 5000, np.int32)
    X = make_matrix([CategoricalMatrix(codes % 7, 7), CategoricalMatrix(codes // 36, 2)])
    assert not X.compute_moments(rng.random(5000), codes, 40).within.any()


def test_moments_are_independent_of_the_thread_count():
    rng = np.random.default_rng(0)
    X, weights = make_table(rng, 60_000, [5, 9, 3], 2)[0], rng.random(60_000)
    with limit_to_one_thread():
        expected = X.compute_moments(weights).within
    assert_array_equal(X.compute_moments(weights).within, expected)


def test_error_names_the_numeric_column():
    parts = [CategoricalMatrix(np.array([0, 1]), 2), np.array([[1.0], [np.nan]])]
    X = make_matrix(parts, [("X", ["cut[a]", "cut[b]", "price"])])
    with pytest.raises(ValueError, match="column 'price', row 1"):
        X.compute_moments()
    with pytest.raises(ValueError, match="column 'price', row 1"):
        X.compute_product(np.ones((3, 1)))
