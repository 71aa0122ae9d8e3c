"""pandas, Polars and Arrow tables as `DenseMatrix`, read from their own buffers."""

import sys
from bisect import bisect_right
from collections.abc import Hashable, Iterable, Sequence, Sized
from itertools import accumulate, groupby
from typing import Any, TypeGuard, cast

import numpy as np

from fastml._data.aliases import (
    ArrowArray,
    ArrowTable,
    Column,
    PandasDtype,
    PandasFrame,
    PandasIndex,
    PolarsFrame,
    Table,
)
from fastml._matrix import FLOAT32, FLOAT64, ComputedColumns, DenseMatrix, Part, Selection

from .conversion import as_part, decode_dictionary, is_128_bits, is_instance
from .integers import find_large_columns

# A table within both limits is copied faster than its columns can be listed.
_MAX_COPIED_ROWS, _MAX_COPIED_CELLS = 2**13, 2**21
_SERIES_CLASSES = ("pandas", "Series"), ("polars", "Series"), ("pyarrow", "ChunkedArray")
_NARROW_FLOATS = "e", "f"  # the `dtype.char` of float16 and float32
_POLARS_CODES = {"Float16": "e", "Float32": "f", "Float64": "d"}

# The labels, the columns, and the parts of the whole table if it was converted in one call.
type _TableContents = tuple[list[Any], Iterable[Column], list[Part] | None]


def _list_chunks(column: Column) -> list[ArrowArray | np.ndarray]:
    """Return the chunks of `column`, as objects that `np.asarray` converts correctly."""
    if is_instance(column, "polars", "Series"):
        if is_128_bits(column.dtype) or column.dtype.is_decimal():
            if abs(column[0] or 0) > 2**52:  # which `as_part` checks for rounding
                return [np.array(column.to_list(), object)]
            column = column.cast(float)
        chunks = [column] if column.n_chunks() == 1 else column.get_chunks()
        return [chunk.to_numpy() for chunk in chunks]
    if is_instance(column, "pyarrow", "Array", "ChunkedArray"):
        column = decode_dictionary(column)
        # DuckDB's sums are decimals, which NumPy would convert one object at a time.
        if (
            sys.modules["pyarrow"].types.is_decimal(column.type)
            and abs(column[0].as_py() or 0) <= 2**52
        ):
            column = column.cast("float64")
    if not is_instance(column, "pandas", "Series"):
        return getattr(column, "chunks", [column])
    if isinstance(column.dtype, np.dtype):
        return [column.values]
    array = column.array
    if isinstance(array, sys.modules["pandas"].arrays.ArrowExtensionArray):
        return decode_dictionary(array.__arrow_array__()).chunks
    return [array.to_numpy(na_value=np.nan) if column.dtype == "boolean" else array]


def read_column(column: Column, location: str) -> list[Part]:
    """Return each chunk of `column` as an (n, 1) matrix: a view, unless NumPy lacks its dtype."""
    arrays = [np.asarray(chunk) for chunk in _list_chunks(column) if len(chunk)]
    if arrays[0].ndim != 1:
        raise ValueError(f"{location} has several values per row; give each its own column.")
    if any(array.dtype == object for array in arrays):
        arrays = [np.concatenate(arrays)]  # so that an error names the right row
    return [as_part(array[:, None], location, is_column=True) for array in arrays]


def _join_chunks(columns: list[list[Part]], stored_dtype: np.dtype) -> ComputedColumns:
    """Return chunked `columns` as one part, which copies a block of rows at a time."""
    offsets = [(0, *accumulate(chunk.shape[0] for chunk in chunks)) for chunks in columns]
    dtype = stored_dtype if stored_dtype in (FLOAT32, np.uint8, np.int64, np.uint64) else FLOAT64

    def copy_slice(start: int, stop: int) -> np.ndarray:
        out = np.empty((len(columns), stop - start, 1), dtype)
        for target, chunks, starts in zip(out, columns, offsets, strict=True):
            row, k = start, bisect_right(starts, start) - 1
            while row < stop:
                first, end = starts[k], min(starts[k + 1], stop)
                target[row - start : end - start] = chunks[k][row - first : end - first]
                row, k = end, k + 1
        return out[:, :, 0].T

    def copy_rows(selection: Selection) -> np.ndarray:
        if isinstance(selection, slice):
            return copy_slice(selection.start, selection.stop)
        out, groups = np.empty((len(selection), len(columns)), dtype), {}
        for j, (chunks, starts) in enumerate(zip(columns, offsets, strict=True)):
            if starts not in groups:  # the columns of a table usually have the same chunk sizes
                chunk_ids = np.searchsorted(starts, selection, "right") - 1
                groups[starts] = [(k, np.flatnonzero(chunk_ids == k)) for k in np.unique(chunk_ids)]
            for k, indices in groups[starts]:
                out[indices, j] = chunks[k][selection[indices] - starts[k]][:, 0]
        return out

    shape = offsets[0][-1], len(columns)
    return ComputedColumns(copy_rows, shape, stored_dtype, 0.5 * len(columns))


def _get_chunked_dtype(chunks: list[Part]) -> np.dtype | bool:
    """Return the common dtype of `chunks`, or False if there is only one."""
    return len(chunks) > 1 and np.result_type(*{chunk.dtype for chunk in chunks})


def make_parts(columns: list[list[Part]]) -> list[Part]:
    """Return each unchunked column as it is, and join adjacent chunked columns of one dtype."""
    parts: list[Part] = []
    for dtype, group in groupby(columns, _get_chunked_dtype):
        if isinstance(dtype, np.dtype):
            parts.append(_join_chunks(list(group), dtype))
        else:
            parts += [chunks[0] for chunks in group]
    return parts


def _split_by_precision(matrix: np.ndarray, codes: Sequence[str], name: str) -> list[Part] | None:
    """Undo the promotion of a table's columns to the dtype of `matrix`, or return None if it
    is not numeric or may have rounded integers. `codes` holds each column's `dtype.char`."""
    if matrix.dtype.kind not in "biuf":
        return None
    distinct_codes = set(codes)
    if len(distinct_codes) > 1:
        if not distinct_codes <= {"e", "f", "d"} and find_large_columns(matrix[0]):
            return None
        if not distinct_codes.isdisjoint(_NARROW_FLOATS):
            parts, stop = [], 0
            for code, group in groupby(code if code in _NARROW_FLOATS else "d" for code in codes):
                start, stop = stop, stop + len(list(group))
                parts.append(as_part(matrix[:, start:stop].astype(code, copy=False), name))
            return parts
    return [as_part(matrix, name)]


def is_table(data: object) -> TypeGuard[Table]:
    """Return True for an in-memory table of pandas, Polars or Arrow."""
    return (
        is_instance(data, "pandas", "DataFrame")
        or is_instance(data, "polars", "DataFrame")
        or is_instance(data, "pyarrow", "Table", "RecordBatch")
    )


def convert_record_batch[Data](data: Data) -> Data | ArrowTable:
    """Convert an Arrow record batch to a table, which narwhals and scikit-learn recognize."""
    is_batch = is_instance(data, "pyarrow", "RecordBatch")
    return sys.modules["pyarrow"].table(data) if is_batch else data


def as_frame(data: object) -> Any:
    """Wrap a table in narwhals' interface. Return any other `data` unchanged."""
    import narwhals as nw  # slow to import and to call, so the common tables bypass it

    return nw.from_native(convert_record_batch(data), pass_through=True)


def _list_pandas_labels(index: PandasIndex) -> list[Hashable]:
    """Return ``index.tolist()``, which takes three times as long for Arrow-backed strings."""
    is_arrow = isinstance(labels := index.values, sys.modules["pandas"].arrays.ArrowStringArray)
    if is_arrow and not (strings := labels.__arrow_array__()).null_count:
        return strings.to_pylist()
    return index.tolist()


def list_pandas_dtypes(table: PandasFrame) -> list[PandasDtype]:
    """Return ``table.dtypes.tolist()`` without its Series, which adds 25% to a small fit."""
    return table._mgr.get_dtypes().tolist()


def _is_one_buffer(table: PandasFrame) -> bool:
    """Return True if ``table.values`` is a view. A test by public slicing takes 50 microseconds."""
    blocks = table._mgr.blocks
    return len(blocks) == 1 and isinstance(blocks[0].dtype, np.dtype)


def _read_pandas(table: PandasFrame, name: str, is_small: bool) -> _TableContents:
    parts = None
    with np.errstate(invalid="ignore"):  # pandas casts a missing category to an integer
        if is_small or _is_one_buffer(table):
            matrix = table.values
            # A table of one buffer gives a read-only view.
            dtypes = list_pandas_dtypes(table) if matrix.flags.writeable else []
            codes = [dtype.char for dtype in dtypes if isinstance(dtype, np.dtype)]
            if len(codes) == len(dtypes) and matrix.size:
                parts = _split_by_precision(matrix, codes, name)
    # Labels may be duplicates, so columns are not looked up by label.
    return _list_pandas_labels(table.columns), (column for _, column in table.items()), parts


def _read_polars(table: PolarsFrame, name: str, is_small: bool) -> _TableContents:
    parts = None
    if is_small:
        dtypes = table.dtypes
        dtype_classes: set[Any] = set(map(type, dtypes))
        # `to_numpy` would convert dates to numbers.
        if all(cls.is_numeric() and "128" not in cls.__name__ for cls in dtype_classes):
            names = [type(dtype).__name__ for dtype in dtypes] if len(dtype_classes) > 1 else []
            codes = list(map(_POLARS_CODES.get, names, names))
            parts = _split_by_precision(table.to_numpy(), codes, name)
    return table.columns, table.iter_columns(), parts


def _read_arrow(table: ArrowTable, name: str, is_small: bool) -> _TableContents:
    parts, columns = None, table.columns
    if is_small:
        arrays = [decode_dictionary(column).to_numpy(zero_copy_only=False) for column in columns]
        parts = _split_by_precision(np.array(arrays).T, [a.dtype.char for a in arrays], name)
    return table.schema.names, columns, parts


def _read_with_narwhals(data: object, name: str) -> _TableContents | None:
    import narwhals as nw

    frame = as_frame(data)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy table; collect it first.")
    if not isinstance(frame, nw.DataFrame):
        return None
    return frame.columns, [column.to_native() for column in frame.iter_columns()], None


def read_table(data: object, name: str, *, allow_1d: bool) -> DenseMatrix | None:
    """Return a table or a series as a matrix, or None if `data` is neither.

    Each part has the floating-point dtype that its columns were stored in.
    """
    shape: tuple[int, ...] = getattr(data, "shape", ())
    is_small = (
        len(shape) == 2
        and shape[0] <= _MAX_COPIED_ROWS
        and 0 < shape[0] * shape[1] <= _MAX_COPIED_CELLS
    )
    contents: _TableContents | None
    if is_instance(data, "pandas", "DataFrame"):
        contents = _read_pandas(data, name, is_small)
    elif is_instance(data, "polars", "DataFrame"):
        contents = _read_polars(data, name, is_small)
    elif is_instance(data, "pyarrow", "Table", "RecordBatch"):
        contents = _read_arrow(data, name, is_small)
    elif any(is_instance(data, *cls) for cls in _SERIES_CLASSES):
        is_nested = not allow_1d and is_instance(getattr(data, "dtype", None), "polars", "Array")
        if is_nested or not len(cast(Sized, data)):
            return None  # NumPy converts a Series of fixed-size arrays to a matrix
        return DenseMatrix(make_parts([read_column(data, name)]), name, None, 1)
    elif (contents := _read_with_narwhals(data, name)) is None:
        return None
    if 0 in shape:
        return DenseMatrix([np.empty(shape)], name)
    labels, columns, parts = contents
    if parts is None:
        locations = (f"{name}, column {label!r}" for label in labels)
        parts = make_parts(list(map(read_column, columns, locations)))
    label_classes = set(map(type, labels))
    if label_classes == {str}:
        return DenseMatrix(parts, name, labels)
    # One string among the labels makes them names, so that their order is checked.
    has_names = any(issubclass(cls, str) for cls in label_classes)
    return DenseMatrix(parts, name, list(map(str, labels)) if has_names else None)
