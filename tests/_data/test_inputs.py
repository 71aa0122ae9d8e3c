import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from forms import FORMS, make_integer_matrix
from numpy.testing import assert_allclose, assert_array_equal

import fastml
from fastml._data import as_matrix, encode_labels

X = make_integer_matrix(6, 3)


def replace_element(value, matrix=X):
    matrix = matrix.astype(object if isinstance(value, str | None) else float)
    matrix[4, 1] = value
    return matrix


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(1, 1), (70, 5), (100, 43), (9_000, 3), (160_001, 7)])
def test_every_form_gives_the_same_result(form, shape):
    if shape[0] > 1000 and form in ("list", "object"):
        shape = (2000, 7)
    array = make_integer_matrix(*shape)
    converted, y, coef = FORMS[form](array), array[:, 0], array[0]
    assert_array_equal(fastml.gram(converted), array.T @ array)
    assert_array_equal(fastml.gram(converted, sample_weight=y), array.T * y @ array)
    assert_array_equal(fastml.loss_gradient(converted, y, coef)[1], 2 * (array @ coef - y) @ array)
    assert_array_equal(as_matrix(converted).compute_product(array[:3].T), array @ array[:3].T)
    assert_allclose(fastml.scatter(converted, y).within, fastml.scatter(array, y).within, atol=1e-7)
    assert_array_equal(np.array(converted, float), array)


def test_booleans_broadcasts_and_memory_maps(tmp_path):
    assert_array_equal(fastml.gram(X > 7), (X > 7).T @ (X > 7).astype(int))
    assert_array_equal(fastml.gram(np.broadcast_to(X[0], (99, 3))), 99 * np.outer(X[0], X[0]))
    np.save(tmp_path / "X.npy", X)
    assert_array_equal(fastml.gram(np.load(tmp_path / "X.npy", mmap_mode="r")), X.T @ X)


@pytest.mark.parametrize("wrap", [list, pd.Series, pl.Series, lambda w: pa.chunked_array([w])])
def test_weights_and_targets_in_any_form(wrap):
    w = X[:, 0]
    assert_array_equal(fastml.gram(X, sample_weight=wrap(w)), X.T * w @ X)
    assert fastml.loss_gradient(X, wrap(w), [0, 0, 0])[0] == w @ w


def test_large_integers_keep_their_differences():
    nanoseconds = 1_700_000_000_000_000_001 + np.array([[0], [1], [2]]) * 10**9
    assert_allclose(fastml.covariance(nanoseconds), [[1e18]], rtol=1e-6)


@pytest.mark.parametrize(
    "call",
    [
        fastml.gram,
        fastml.covariance,
        fastml.Moments.of,
        lambda X: fastml.scatter(X, [0, 1] * 3),
        lambda X: fastml.loss_gradient(X, np.ones(6), np.zeros(3)),
        lambda X: fastml.covariance(X, sample_weight=[1, 1, 1, 1, 0, 1]),
    ],
)
@pytest.mark.parametrize(
    ("invalid_X", "message"),
    [
        (replace_element(np.nan), "NaN.*X, column 1, row 4"),
        (replace_element(-np.inf), "infinity.*X, column 1, row 4"),
        (replace_element(None), "NaN.*X, column 1, row 4"),
        (replace_element("3"), "text.*X, column 1, row 4"),
        (np.ma.masked_invalid(replace_element(np.nan)), "masked.*X, column 1, row 4"),
        (
            pd.DataFrame(replace_element(np.nan), columns=[*"abc"]).astype("Int64"),
            "NaN.*'b', row 4",
        ),
        (pl.DataFrame(replace_element(np.nan), [*"abc"]).fill_nan(None), "NaN.*'b', row 4"),
        (pd.DataFrame(X, columns=[*"abc"]).assign(b="text"), "column 'b'"),
        (pd.DataFrame(X, columns=[*"abc"]).assign(b=pd.Timestamp(0)), "column 'b'"),
        (pl.DataFrame(X, [*"abc"]).with_columns(b=pl.date(2020, 1, 1)), "column 'b'"),
        (pa.table({"a": X[:, 0], "b": [True] * 4 + [None] * 2, "c": X[:, 0]}), "NaN.*'b', row 4"),
        (
            pd.DataFrame(replace_element(np.nan, X % 2), columns=[*"abc"]).astype("boolean"),
            "NaN.*'b', row 4",
        ),
        (pl.DataFrame(replace_element(np.nan), [*"abc"]).lazy(), "NaN.*'b', row 4"),
        (X + 1j, "Complex"),
        (pd.DataFrame(X + 1j), "Complex"),
        (X.astype(str), "text"),
        (X[:, 0], "2-D"),
        (X[:0], "0 sample"),
        (X[:, :0], "0 feature"),
        ([[1, 2], [3]], "not rectangular"),
    ],
)
def test_invalid_matrix_error_names_the_cause(call, invalid_X, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(invalid_X)


@pytest.mark.parametrize(
    "call",
    [
        lambda w: fastml.gram(X, sample_weight=w),
        lambda w: fastml.covariance(X, sample_weight=w),
        lambda w: fastml.scatter(X, [0, 1] * 3, sample_weight=w),
        lambda w: fastml.loss_gradient(X, X[:, 0], X[0], sample_weight=w),
    ],
)
@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 1, -1, 1, 1, 1], "Negative.*row 2"),
        ([1, 1, np.nan, 1, 1, 1], "NaN.*sample_weight, row 2"),
        ([1, 1, np.inf, 1, 1, 1], "infinity.*sample_weight, row 2"),
        ([1, 1], "6 rows, but sample_weight has 2"),
        (np.ones((6, 2)), "1-D"),
    ],
)
def test_invalid_weights_error_names_the_cause(call, weights, message):
    with pytest.raises(ValueError, match=message):
        call(weights)


@pytest.mark.parametrize(
    "labels",
    [
        np.array([3, -1, 3, 9]),
        np.array([2**62, 0, 5, 0]),
        np.array([2**63 + 1, 2**63, 2**63, 2**63], np.uint64),
        np.array([True, False, True, True]),
        np.array([0.5, 0.25, 0.5, 1.0]),
        np.array([*"baca"]),
        np.array([*"baca"], object),
        np.r_[np.zeros(20_001), 0.5, np.ones(20_001)],
    ],
)
def test_labels_are_encoded_like_unique(labels):
    classes, codes = encode_labels(labels, len(labels))
    assert_array_equal(classes, np.unique(labels), strict=True)
    assert_array_equal(classes[codes], labels)


@pytest.mark.parametrize(
    "labels", [[1.0, np.nan], ["a", None], pd.Series(["a", pd.NA], dtype="string")]
)
def test_missing_labels_are_named(labels):
    with pytest.raises(ValueError, match="row 1"):
        encode_labels(labels, 2)


def test_matrix_too_large_for_memory_raises():
    with pytest.raises(MemoryError, match="GB"):
        fastml.gram(np.broadcast_to(1.0, (2, 10**7)))


@pytest.mark.parametrize("n", [6, 9_000])
def test_polars_integers_of_128_bits(n):
    column = pl.Series("a", np.arange(n) % 2, pl.Int128)
    for table in column.to_frame(), column.to_frame().with_columns(b=1.5):
        assert_array_equal(as_matrix(table).copy_matrix()[:, 0], np.arange(n) % 2)
    assert_allclose(
        fastml.linear_fit(table, column, sample_weight=column.replace(0, 2)).coef, [1, 0]
    )
    assert_array_equal(encode_labels(column, n)[0], [0, 1])
