"""Detection of the input types that are never loaded whole."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import lru_cache
from io import IOBase
from typing import Any

import numpy as np

STREAM = "a stream of batches"
LAZY = "a lazy table"
DASK = "a Dask collection"
DEVICE = "an array on a GPU or other device"


@dataclass(frozen=True)
class EncodedInput:
    """A source `data`, a function that encodes its `Batch`, and an `example` of an encoded row."""

    data: object
    encode_batch: Callable[[Any], Any]
    example: Any


def is_matrix(data: object) -> bool:
    return len(getattr(data, "shape", ())) == 2


def is_batch_tuple(batch: object) -> bool:
    """Return True if `batch` is ``(X,)``, ``(X, y)`` or ``(X, y, sample_weight)``."""
    return isinstance(batch, list | tuple) and len(batch) > 0 and is_matrix(batch[0])


def _is_dask_collection(data: object) -> bool:
    """Return True for a Dask collection. An in-memory xarray has Dask's methods too."""
    return "dask" in sys.modules and sys.modules["dask"].is_dask_collection(data)


@lru_cache
def _get_query_type(cls: type) -> str | None:
    """Classify Polars, Arrow and DuckDB objects by class: an attribute may run their query."""
    if hasattr(cls, "collect_batches") or (
        hasattr(cls, "to_batches") and hasattr(cls, "count_rows")
    ):
        return LAZY
    if hasattr(cls, "to_arrow_reader"):  # a DuckDB relation, or a connection with a result
        return LAZY if hasattr(cls, "__len__") else STREAM
    return STREAM if hasattr(cls, "__arrow_c_stream__") and not hasattr(cls, "__array__") else None


def is_one_shot(data: object) -> bool:
    """Return True for a stream that reading consumes: an iterator, or a DuckDB cursor."""
    return isinstance(data, Iterator) or hasattr(type(data), "cursor")


def _is_in_host_memory(array: object) -> bool:
    return "cpu" in str(getattr(array, "device", "cpu")).lower()


def get_input_type(data: object) -> str | None:
    """Return STREAM, LAZY, DASK or DEVICE, or None if `data` is in host memory."""
    if isinstance(data, np.ndarray):
        return None
    if isinstance(data, EncodedInput):
        return get_input_type(data.data)
    if isinstance(data, list | tuple):
        return STREAM if data and (is_matrix(data[0]) or is_batch_tuple(data[0])) else None
    if hasattr(type(data), "__dask_graph__") and _is_dask_collection(data):
        return DASK
    if hasattr(type(data), "__dlpack__") and not _is_in_host_memory(data):
        return DEVICE
    cls: type = type(data)
    if query_type := _get_query_type(cls):
        return query_type
    if hasattr(data, "shape") or hasattr(data, "__array__") or isinstance(data, IOBase):
        return None
    is_stream = isinstance(data, Iterable) and not isinstance(data, Sequence | Mapping | Set)
    return STREAM if is_stream else None
