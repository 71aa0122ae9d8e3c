"""Conversions that could lose a column's dtype, a missing value or a label's type."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import fastml
from fastml._data import as_matrix, encode_labels


def make_chunked_table(columns):
    return pa.Table.from_batches(pa.table(columns).to_batches(max_chunksize=25))


TABLE_FACTORIES = {
    "pandas": pd.DataFrame,
    "pandas_arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas_nullable": lambda columns: pd.DataFrame(columns).astype({"a": "Float32"}),
    "polars": pl.DataFrame,
    "polars_chunked": lambda columns: pl.from_arrow(make_chunked_table(columns), rechunk=False),
    "arrow": pa.table,
    "arrow_chunked": make_chunked_table,
    "record_batch": pa.record_batch,
}


@pytest.mark.parametrize("row_count", [40, 8_200])
@pytest.mark.parametrize("form", TABLE_FACTORIES)
@pytest.mark.parametrize("codes", ["fdeqff", "fhe", "fe", "ff"])
def test_columns_keep_their_stored_precision(form, row_count, codes):
    rng = np.random.default_rng(0)
    columns = {
        name: rng.normal(0, 100, row_count).astype(code)
        for name, code in zip("abcdef", codes, strict=False)
    }
    rows = as_matrix(TABLE_FACTORIES[form](columns))
    actual = [part.dtype.char for part in rows.parts for _ in range(part.shape[1])]
    assert [code in "ef" and code for code in actual] == [code in "ef" and code for code in codes]
    assert_array_equal(rows.copy_matrix(), np.column_stack(list(columns.values())))


def make_dictionary_column(values):
    return pa.chunked_array([pa.array(values).dictionary_encode()])


COLUMN_FACTORIES = {
    "categorical": lambda values: pd.Series(pd.Categorical(values)),
    "categorical_frame": lambda values: pd.DataFrame({"a": pd.Categorical(values)}),
    "pandas_arrow": lambda values: pd.Series(
        pd.arrays.ArrowExtensionArray(make_dictionary_column(values))
    ),
    "dictionary_array": lambda values: pa.array(values).dictionary_encode(),
    "dictionary_chunks": make_dictionary_column,
    "dictionary_table": lambda values: pa.table({"a": make_dictionary_column(values)}),
}


@pytest.mark.parametrize("form", COLUMN_FACTORIES)
def test_missing_category_in_targets_weights_and_labels_is_rejected(form):
    X, column = np.eye(4), COLUMN_FACTORIES[form]([1, 2, None, 1])
    with pytest.raises(ValueError, match=r"NaN.*row 2"):
        fastml.linear_fit(X, column)
    with pytest.raises(ValueError, match=r"NaN.*row 2|1-D"):
        fastml.gram(X, sample_weight=column)
    with pytest.raises(ValueError, match=r"NaN.*row 2"):
        fastml.scatter(X, column)
    with pytest.raises(ValueError, match=r"NaN.*row 2"):
        encode_labels(COLUMN_FACTORIES[form](["a", "b", None, "a"]), 4)
    assert encode_labels(COLUMN_FACTORIES[form]([7, 5, 5, 7]), 4)[1].tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize("repeat_count", [1, 3_000])
@pytest.mark.parametrize("library", ["pandas", "arrow"])
def test_missing_category_in_a_feature_is_rejected(library, repeat_count):
    values = [1, 2, None, 3] * repeat_count
    table = pd.DataFrame({"a": range(len(values)), "b": pd.Categorical(values)})
    with pytest.raises(ValueError, match=r"NaN.*'b', row 2"):
        fastml.gram(table if library == "pandas" else pa.table(table))


def test_every_nonzero_bool_byte_is_one():
    codes = np.array([[0, 255], [2, 1], [7, 0]], np.uint8)
    expected = [[2, 1], [1, 2]]
    assert fastml.gram(codes.view(bool)).tolist() == expected
    assert fastml.gram(pd.DataFrame(codes.view(bool))).tolist() == expected
    assert fastml.gram(np.ones((3, 1)), sample_weight=codes.view(bool)[:, 0]) == 2


@pytest.mark.parametrize(
    ("labels", "message"),
    [([1, "1"], "mixes"), ([[1], ["a"]], "mixes"), ((b"a", "a"), "mixes"), (["a", np.nan], "NaN")],
)
@pytest.mark.filterwarnings("ignore:A column-vector")
def test_label_lists_are_not_coerced_to_strings(labels, message):
    X = np.arange(6.0)[:, None]
    for fit in fastml.scatter, fastml.LinearDiscriminantAnalysis().fit:
        with pytest.raises((TypeError, ValueError), match=message):
            fit(X, labels * 3)


def test_polars_enum_labels_and_array_series():
    X = np.random.default_rng(0).normal(size=(6, 2))
    labels = pl.Series(["float", "int"] * 3, dtype=pl.Enum(["int", "float"]))
    model = fastml.LinearDiscriminantAnalysis().fit(pl.Series(X), labels)
    assert model.classes_.tolist() == ["float", "int"]
    assert_array_equal(as_matrix(pl.Series(X)).copy_matrix(), X)
    with pytest.raises(ValueError, match=r"NaN.*row 1"):
        fastml.gram(pl.Series([[1, 2], None], dtype=pl.Array(pl.Int64, 2)))


@pytest.mark.parametrize("format_name", ["csr", "csc", "coo", "bsr"])
@pytest.mark.parametrize(
    ("value", "expected"), [(np.uint8(200), 400), (np.int8(-100), -200), (np.True_, 1)]
)
def test_sparse_duplicates_add_without_overflow(format_name, value, expected):
    X = sparse.csr_array((np.full(2, value), [0, 0], [0, 2, 2]), shape=(2, 2))
    X = (
        sparse.bsr_array((X.data[:, None, None], X.indices, X.indptr), X.shape)
        if (format_name == "bsr")
        else X.asformat(format_name)
    )
    assert fastml.gram(X).tolist() == [[expected**2, 0], [0, 0]]
    assert X.nnz == 2


@pytest.mark.parametrize(
    "make_input", [str, Path, pq.ParquetFile, lambda path: io.BytesIO(path.read_bytes())]
)
def test_path_or_file_error_shows_how_to_scan(make_input, tmp_path):
    path = tmp_path / "table.parquet"
    pq.write_table(pa.table({"a": [1.0, 2.0], "b": [2.0, 4.0]}), path)
    for fit in fastml.LinearRegression().fit, fastml.PCA().partial_fit, fastml.linear_fit:
        with pytest.raises(TypeError, match=r"X is a path or a file.*scan_parquet"):
            fit(make_input(path), "b")
