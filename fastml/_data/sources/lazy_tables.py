"""Polars, Arrow and DuckDB queries as iterators of tables, read by their own libraries."""

import copy
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

from fastml._data.aliases import ArrowDataset, ArrowTable
from fastml._data.conversion import is_instance

# A batch of this size amortizes its fixed costs, and a reader can buffer many of them.
_BATCH_VALUES, _MIN_BATCH_ROWS, _MAX_BATCH_ROWS = 2**22, 2**12, 2**18
_COALESCING_RATIO = 4  # record batches below 1/4 of that size are concatenated


# Polars, Arrow and DuckDB share no interface, and a stream may be any iterable.
type LazyTable = Any


def _compute_batch_size(column_count: int) -> int:
    return min(max(_BATCH_VALUES // max(column_count, 1), _MIN_BATCH_ROWS), _MAX_BATCH_ROWS)


def count_lazy_rows(table: LazyTable) -> int:
    """Return the row count of a lazy table. A Parquet scan reads only its metadata."""
    if is_instance(table, "polars", "LazyFrame"):
        import polars as pl

        return table.select(pl.len()).collect(engine="streaming").item()
    return table.count_rows() if hasattr(type(table), "count_rows") else len(table)


def iterate_batches(data: LazyTable, *, coalesce: bool = True) -> Generator[Any]:
    """Yield the batches of a lazy table or a stream. Closing the generator ends its query."""
    cls = type(data)
    if is_instance(data, "polars", "LazyFrame"):
        yield from data.collect_batches(chunk_size=_compute_batch_size(len(data.collect_schema())))
    elif hasattr(cls, "to_arrow_reader"):  # a DuckDB connection allows one open result
        column_count = len(data.description or ())
        with closing(data.to_arrow_reader(_compute_batch_size(column_count))) as reader:
            yield from reader
    else:
        batches = _open_batches(data)
        yield from _coalesce_record_batches(batches) if coalesce else batches


def _open_batches(data: LazyTable) -> Iterable[Any]:
    if is_instance(data, "pyarrow.dataset", "Dataset", "Fragment"):
        return _scan_dataset(data)
    if is_instance(data, "pyarrow.dataset", "Scanner"):
        return data.to_batches()
    if hasattr(type(data), "__arrow_c_stream__") and not isinstance(data, Iterator):
        import pyarrow as pa

        return pa.RecordBatchReader.from_stream(data)
    return data


def _scan_dataset(dataset: ArrowDataset) -> Iterator[ArrowTable]:
    """Scan with a bounded read-ahead. Arrow's defaults keep whole Parquet files in memory."""
    import pyarrow.dataset as ds

    options = None
    if isinstance(file_format := getattr(dataset, "format", None), ds.ParquetFileFormat):
        options = copy.copy(file_format.default_fragment_scan_options)
        options.pre_buffer = False
    return dataset.to_batches(
        batch_size=_compute_batch_size(len(dataset.schema)),
        batch_readahead=2,
        fragment_readahead=1,
        fragment_scan_options=options,
    )


def _coalesce_record_batches(batches: Iterable[ArrowTable]) -> Iterator[ArrowTable]:
    """Concatenate consecutive small Arrow record batches, and yield other items unchanged."""
    pending: list[ArrowTable] = []
    pending_row_count = 0
    for batch in batches:
        is_arrow = is_instance(batch, "pyarrow", "RecordBatch")
        min_row_count = is_arrow and _compute_batch_size(batch.num_columns) // _COALESCING_RATIO
        is_small = is_arrow and batch.num_rows < min_row_count
        if pending and not (
            is_small and pending_row_count < min_row_count and batch.schema == pending[0].schema
        ):
            yield _concatenate_batches(pending)
            pending, pending_row_count = [], 0
        if is_small:
            pending.append(_concatenate_batches([batch]))  # a producer may reuse its buffers
            pending_row_count += batch.num_rows
        else:
            yield batch
    if pending:
        yield _concatenate_batches(pending)


def _concatenate_batches(batches: list[ArrowTable]) -> ArrowTable:
    """Return a copy of the rows of `batches` as one batch."""
    import pyarrow as pa

    try:
        return pa.concat_batches(batches)
    except pa.ArrowInvalid:  # the union of the dictionaries overflows their index type
        return pa.Table.from_batches(batches)
