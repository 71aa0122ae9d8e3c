"""64-bit integers that float64 rounds."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import fastml

EPOCH_NS = 1_700_000_000_000_000_001
FACTORIES = {
    "array": lambda t: np.column_stack([np.arange(len(t)), t]),
    "negative": lambda t: -np.column_stack([np.arange(len(t)), t]),
    "uint64": lambda t: np.column_stack([np.arange(len(t)), t]).astype(np.uint64),
    "big_endian": lambda t: np.column_stack([np.arange(len(t)), t]).astype(">i8"),
    "list": lambda t: list(map(list, enumerate(t.tolist()))),
    "mixed_list": lambda t: [[0.5, value] for value in t.tolist()],
    "object": lambda t: np.array([[0.5, value] for value in t.tolist()], object),
    "object_column": lambda t: pd.DataFrame({"a": np.ones(len(t)), "t": t.astype(object)}),
    "int128": lambda t: pl.DataFrame({"a": np.ones(len(t)), "t": pl.Series(t, dtype=pl.Int128)}),
    "pandas": lambda t: pd.DataFrame({"a": np.ones(len(t)), "t": t}),
    "nullable": lambda t: pd.DataFrame({"a": np.ones(len(t)), "t": pd.array(t)}),
    "polars": lambda t: pl.DataFrame({"a": np.ones(len(t), np.float32), "t": t}),
    "arrow": lambda t: pa.table({"a": np.ones(len(t)), "t": pa.chunked_array([t[:9], t[9:]])}),
}


@pytest.mark.parametrize("form", FACTORIES)
@pytest.mark.parametrize("row_count", [100, 9_000])
def test_only_unresolved_columns_are_rejected(form, row_count):
    steps = np.arange(row_count)
    with pytest.raises(ValueError, match=r"X, column (1|'t') range from .* Subtract an offset"):
        fastml.covariance(FACTORIES[form](EPOCH_NS + 1_000 * steps))
    for origin, step in [(EPOCH_NS, 10**12), (EPOCH_NS, 0), (2**53 - row_count, 1)]:
        variance = fastml.covariance(FACTORIES[form](origin + step * steps))[1, 1]
        assert variance == pytest.approx(step**2 * steps.var(ddof=1), rel=1e-9)


def test_unresolved_target_is_rejected():
    with pytest.raises(ValueError, match="integers of y range"):
        fastml.LinearRegression().fit(np.arange(9)[:, None], EPOCH_NS + np.arange(9))


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil"])
@pytest.mark.parametrize("is_stream", [False, True])
def test_unresolved_sparse_column_is_rejected(form, is_stream):
    def fit(column):
        X = sparse.csr_array(FACTORIES["array"](column)).asformat(form)
        return fastml.LinearRegression().fit([X] if is_stream else X, np.arange(9))

    with pytest.raises(ValueError, match=f"X, column 1 range from {EPOCH_NS} to {EPOCH_NS + 8}"):
        fit(EPOCH_NS + np.arange(9))
    with_zero = np.append(EPOCH_NS + np.arange(8), 0)
    assert fit(with_zero).coef_[0] == pytest.approx(1)


@pytest.mark.parametrize("dtype", [np.int64, object])
def test_unresolved_streamed_target_is_rejected_but_labels_are_not(dtype):
    X, y = np.arange(12.0)[:, None], (EPOCH_NS + np.arange(12) // 6).astype(dtype)
    batches = [(X[:5], y[:5]), (X[5:], y[5:])]
    with pytest.raises(ValueError, match="integers of y range"):
        fastml.LinearRegression().fit(batches)
    with pytest.raises(ValueError, match="integers of y range"):
        fastml.LinearRegression().partial_fit(X, y).predict(X)
    assert fastml.f_classif(batches, None)[0] == pytest.approx(fastml.f_classif(X, y == y[0])[0])


@pytest.mark.parametrize("is_dask", [False, True])
def test_functions_check_the_whole_columns_of_a_source(is_dask):
    def split(X):
        return pytest.importorskip("dask.array").from_array(X, 4) if is_dask else np.split(X, 2)

    X = EPOCH_NS + np.arange(8)[:, None]
    with pytest.raises(ValueError, match=f"range from {EPOCH_NS} to {EPOCH_NS + 7}"):
        fastml.covariance(split(X))
    model = fastml.PCA().partial_fit(split(X)).partial_fit(split(X + 10**14))
    assert model.explained_variance_ == pytest.approx(0.25e28 * 16 / 15)


def test_limit_applies_to_whole_columns_and_not_to_batches():
    steps = np.arange(5)[:, None]
    batches = [(EPOCH_NS + day * 10**14 + steps, np.full(5, day)) for day in range(3)]
    incremental = fastml.LinearRegression()
    for batch in batches:
        incremental.partial_fit(*batch)
    resumed = fastml.LinearRegression().fit(*map(np.concatenate, zip(*batches[:2], strict=True)))
    streamed = fastml.LinearRegression().fit(iter(batches))
    for model in incremental, resumed.partial_fit(*batches[2]), streamed:
        assert_allclose(model.predict(batches[1][0]), 1)
    with pytest.raises(ValueError, match="Subtract an offset"):
        fastml.LinearRegression().fit(batches[:1])
    with pytest.raises(ValueError, match="Subtract an offset"):
        fastml.LinearRegression().partial_fit(*batches[0]).predict(steps)
