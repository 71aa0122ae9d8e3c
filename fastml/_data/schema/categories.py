"""A column of pandas, Polars, Arrow or NumPy as integer codes and their values."""

import sys
from collections.abc import Hashable
from datetime import UTC, datetime, time
from typing import NamedTuple

import numpy as np

from fastml._data.aliases import ArrowArray, Column, PandasSeries, PolarsSeries
from fastml._data.conversion import is_instance
from fastml._data.groups import count_rows_by_code
from fastml._data.labels import is_missing

from .strings import encode_short_strings


class Categories(NamedTuple):
    """Row i holds ``values[codes[i]]``. A code of -1 and a value of None are missing.

    `values` may have duplicates and unused entries. `is_ordered` if the user declared their order.
    """

    codes: np.ndarray
    values: list[Hashable]
    is_ordered: bool = False

    def count_values(self, row_mask: np.ndarray | None = None) -> dict[Hashable, int]:
        """Return the number of rows, among `row_mask`, of each value that occurs."""
        counts = count_rows_by_code(self.codes, len(self.values), row_mask)
        totals: dict[Hashable, int] = {}
        for value, count in zip([*self.values, None], counts.tolist(), strict=True):
            if count:
                totals[value] = totals.get(value, 0) + count
        return totals

    def find_rows(self, values: set[Hashable]) -> np.ndarray:
        """Return the mask of the rows that hold one of `values`."""
        return np.array([value in values for value in (*self.values, None)])[self.codes]


def _normalize_value(value: Hashable) -> Hashable:
    """Return the level of `value`, which does not depend on the dtype that stored it."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if is_missing(value):
        return None
    if isinstance(value, datetime):
        value = value.astimezone(UTC).replace(tzinfo=None) if value.tzinfo else value
        return value.date() if value == datetime.combine(value.date(), time()) else value
    return value


def _make_categories(
    codes: np.ndarray, values: list[Hashable], is_ordered: bool = False
) -> Categories:
    if set(map(type, values)) != {str}:
        values = list(map(_normalize_value, values))
    return Categories(codes, values, is_ordered)


def _read_numpy(column: np.ndarray) -> Categories:
    if column.dtype.kind in "OT":
        code_by_value: dict[Hashable, int] = {}
        objects = (code_by_value.setdefault(v, len(code_by_value)) for v in column.tolist())
        return _make_categories(np.fromiter(objects, np.int32, len(column)), list(code_by_value))
    if column.dtype.kind in "mM":  # `tolist` converts finer units to integers
        column = column.astype(f"{column.dtype.kind}8[us]")
    values = np.unique(column)
    return _make_categories(values.searchsorted(column).astype(np.int32), values.tolist())


def _read_arrow(column: ArrowArray) -> Categories:
    if encoded := encode_short_strings(column):
        return Categories(*encoded)
    if not is_instance(column.type, "pyarrow", "DictionaryType"):
        column = column.dictionary_encode()
    codes, values, dictionary, offset = [], list[Hashable](), None, 0
    for chunk in getattr(column, "chunks", [column]):
        if dictionary is None or not chunk.dictionary.equals(dictionary):
            dictionary, offset = chunk.dictionary, len(values)
            values += dictionary.to_pylist()
        indices = chunk.indices
        if offset or indices.null_count:
            shifted = indices.cast("int32").fill_null(-1 - offset).to_numpy() + offset
            codes.append(shifted)
        else:
            codes.append(indices.to_numpy())
    joined = codes[0] if len(codes) == 1 else np.concatenate(codes, dtype=np.int32)
    return _make_categories(joined, values, column.type.ordered)


def _read_polars(column: PolarsSeries) -> Categories:
    polars = sys.modules["polars"]
    if column.dtype == polars.String:
        if encoded := encode_short_strings(column):
            return Categories(*encoded)
        column = column.cast(polars.Categorical(polars.Categories.random()))
    if not isinstance(column.dtype, (polars.Enum, polars.Categorical)):
        if column.dtype.is_integer() and column.null_count():  # NumPy would round them to floats
            return _read_numpy(np.array(column.to_list(), object))
        return _read_numpy(column.to_numpy())
    physical = column.to_physical()
    codes = (
        physical.cast(polars.Int32).fill_null(-1) if physical.null_count() else physical
    ).to_numpy()
    if is_instance(dtype := column.dtype, "polars", "Enum"):
        return Categories(codes, dtype.categories.to_list(), True)
    # Columns share their categories, so this one may use few of them.
    present = column.unique().drop_nulls()
    present_codes = present.to_physical().to_numpy()
    values = np.full(int(present_codes.max(initial=0)) + 1, None, object)
    values[present_codes] = present.to_list()
    return Categories(codes, values.tolist())


def convert_pandas_times(column: PandasSeries) -> np.ndarray:
    """Return a pandas column as timedelta64, or as datetime64 in UTC."""
    return (column.dt.tz_convert(None) if hasattr(column.dtype, "tz") else column).to_numpy()


def _read_pandas(column: PandasSeries) -> Categories:
    if column.dtype.name == "category":
        return _make_categories(column.array.codes, column.dtype.categories.tolist(), True)
    if column.dtype.kind in "mM":
        return _read_numpy(convert_pandas_times(column))
    codes, values = sys.modules["pandas"].factorize(column.values)
    return _make_categories(codes, values.tolist())


def read_categories(column: Column) -> Categories:
    """Encode a column of any dtype. Existing codes are read in place."""
    if isinstance(column, np.ndarray):
        return _read_numpy(column)
    if is_instance(column, "polars", "Series"):
        return _read_polars(column)
    return _read_pandas(column) if is_instance(column, "pandas", "Series") else _read_arrow(column)
