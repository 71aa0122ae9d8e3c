"""Lazy results with one row per row of a Dask collection."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import numpy as np

from fastml._data.sources.dask.graph import DaskCollection, Partition

from .graph import GraphLayer, check_collection, count_columns, enter_partition, is_dataframe
from .planning import split_collections


def make_example_rows(X: DaskCollection) -> Partition:
    """Return an in-memory row of ones, or of first categories, with the columns and dtypes of X."""
    check_collection(X, "X", (2,))
    if not is_dataframe(X):
        return np.ones((1, count_columns(X)), X.dtype)
    import pandas as pd  # arrays need no pandas
    from dask.dataframe.utils import UNKNOWN_CATEGORIES

    example = pd.DataFrame(np.ones((1, len(X.columns))), columns=X.columns)
    dtypes = X.dtypes.to_dict()
    for label, dtype in dtypes.items():
        if dtype == "category":
            if len(dtype.categories) and UNKNOWN_CATEGORIES not in dtype.categories:
                example[label] = dtype.categories[:1]
            else:
                dtypes[label] = "category"
    return example.astype(dtypes)


def drop_columns(X: DaskCollection, names: list[str]) -> DaskCollection:
    """Return X without those columns of `names` that it has."""
    present = [name for name in names if name in getattr(X, "columns", ())]
    return X.drop(columns=present) if present else X


def map_partitions(
    function: Callable[[Partition], Partition], X: DaskCollection, example: Partition
) -> DaskCollection:
    """Apply `function` lazily to each partition. `example` is its result for `make_example_rows`.

    A pandas `example` gives a Dask DataFrame, and an array gives a Dask array.
    """
    empty_result = example[:0]
    if isinstance(example, np.ndarray):
        return _map_to_array(function, X, empty_result)
    if not hasattr(example, "iloc"):
        raise TypeError('Dask tables are pandas tables: use set_output(transform="pandas").')
    import dask.dataframe as dd

    if is_dataframe(X):
        input_meta = dd.utils.make_meta(X)
        categorical = empty_result.select_dtypes("category").columns.intersection(X.columns)
        meta = empty_result.astype(input_meta.dtypes[categorical].to_dict()).set_axis(
            input_meta.index
        )
        apply = dask.delayed(partial(_apply_to_partition, function, meta), traverse=False)
        return X.map_partitions(_apply_to_table, apply, meta=meta, enforce_metadata=False)
    return dd.from_dask_array(
        _map_to_array(function, X, empty_result.to_numpy()), columns=empty_result.columns
    )


def _map_to_array(
    function: Callable[[Partition], Partition], X: DaskCollection, empty_result: np.ndarray
) -> DaskCollection:
    partitions = split_collections({"X": X}, is_complete=False)["X"]
    layer = GraphLayer("apply", partitions)
    apply = layer.add_value(
        partial(_apply_to_partition, function, empty_result)
    )  # a worker then gets a large model once
    keys = [
        layer.add_task(partial(_apply_for_array, index, start), apply, key)
        for index, (key, start) in enumerate(zip(partitions.keys, partitions.starts, strict=True))
    ]
    sizes = tuple(partitions.sizes or [np.nan] * len(keys))
    return layer.make_partitions(keys).to_array(
        (sizes, *((column_count,) for column_count in empty_result.shape[1:])), empty_result
    )


def _apply_to_partition(
    function: Callable[[Partition], Partition],
    empty_result: Partition,
    X: Partition,
    index: int,
    start: int | None,
) -> Partition:
    with enter_partition(index, start):
        return _cast_to_meta(function(X), empty_result) if X.shape[0] else empty_result


def _cast_to_meta(result: Partition, meta: Partition) -> Partition:
    """Return `result` in the dtypes of `meta`, which unknown categories leave Dask to guess."""
    if isinstance(meta, np.ndarray):
        return np.asarray(result, meta.dtype)
    dtypes = {
        label: expected
        for (label, expected), actual in zip(meta.dtypes.items(), result.dtypes, strict=True)
        if expected not in ("category", actual)
    }
    return result.astype(dtypes) if dtypes else result


def _apply_for_array(
    index: int, start: int | None, apply: Callable[..., Partition], X: Partition
) -> Partition:
    return np.asarray(apply(X, index, start))


def _apply_to_table(
    X: Partition, apply: Callable[..., Partition], partition_info: Any = None
) -> Partition:
    return apply(X, partition_info["number"], None).set_axis(X.index)
