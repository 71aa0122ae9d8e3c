"""Conversions of a matrix to each input form. Each keeps small integers exact."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa


def _split_columns(X):
    return {f"c{j}": column.copy() for j, column in enumerate(X.T)}


def _make_readonly(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def _make_unaligned(X):
    return np.frombuffer(b"\0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape)


def _make_mixed_table(X):
    dtypes = ["int32", "float32", "Float64", "uint8", "Int64", "float64[pyarrow]"]
    return pd.DataFrame(_split_columns(X)).astype(
        {f"c{j}": dtypes[j % 6] for j in range(X.shape[1])}
    )


def _make_chunked_table(X):
    half = len(X) // 2
    return pa.concat_tables(
        [pa.table(_split_columns(X[:half])), pa.table(_split_columns(X[half:]))]
    )


DTYPES = [
    "int8",
    "uint8",
    "int16",
    "int32",
    "int64",
    "uint64",
    "float16",
    "float32",
    ">f8",
    "g",
    "O",
]
FORMS = {
    **{str(np.dtype(dtype)): lambda X, dtype=dtype: X.astype(dtype) for dtype in DTYPES},
    "fortran": np.asfortranarray,
    "fortran float32": lambda X: np.asfortranarray(X, np.float32),
    "fortran uint8": lambda X: np.asfortranarray(X, np.uint8),
    "strided": lambda X: X.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "reversed rows": lambda X: X[::-1].copy()[::-1],
    "reversed columns": lambda X: X[:, ::-1].copy()[:, ::-1],
    "read-only": _make_readonly,
    "unaligned": _make_unaligned,
    "masked": np.ma.masked_invalid,
    "list": np.ndarray.tolist,
    "pandas": pd.DataFrame,
    "pandas by column": lambda X: pd.DataFrame(_split_columns(X), copy=False),
    "pandas mixed": _make_mixed_table,
    "polars": lambda X: pl.DataFrame(_split_columns(X)),
    "polars chunked": lambda X: pl.from_arrow(_make_chunked_table(X), rechunk=False),
    "arrow": lambda X: pa.table(_split_columns(X)),
    "arrow chunked": _make_chunked_table,
}


def make_integer_matrix(n, d, seed=0):
    """Return small integers as float64, whose sums of products are exact in any order."""
    return np.random.default_rng(seed).integers(0, 16, (n, d)).astype(float)
