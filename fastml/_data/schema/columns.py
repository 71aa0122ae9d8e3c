"""The kind of each column of a table, and its values as numbers or as `Categories`."""

import sys
from collections.abc import Collection, Hashable
from itertools import groupby
from numbers import Integral
from typing import Any, NamedTuple, cast

import numpy as np

from fastml import _threading
from fastml._data.aliases import (
    ArrayLike,
    ArrowDtype,
    ArrowTable,
    Column,
    MatrixLike,
    PandasDtype,
    PandasFrame,
    Table,
)
from fastml._data.conversion import as_array, as_part, is_instance
from fastml._data.inputs import as_matrix, check_shape
from fastml._data.sparse import is_sparse
from fastml._data.tables import is_table, list_pandas_dtypes, make_parts, read_column
from fastml._errors import make_parameter_error
from fastml._matrix import Part

from .categories import Categories, convert_pandas_times, read_categories
from .table_schema import CATEGORY, DATE, DURATION, NUMBER, TEXT

_MIN_PARALLEL_ROWS = 20_000
_NUMPY_KINDS = {"M": DATE, "m": DURATION}
_POLARS_KINDS = {"String": TEXT, "Categorical": CATEGORY, "Enum": CATEGORY}
_POLARS_KINDS |= {"Date": DATE, "Datetime": DATE, "Duration": DURATION}
# By the stable `DataType.id`: three string types, dictionary, two dates, timestamp and duration.
_ARROW_KINDS = {
    13: TEXT,
    34: TEXT,
    39: TEXT,
    29: CATEGORY,
    16: DATE,
    17: DATE,
    18: DATE,
    33: DURATION,
}
_OBJECT_KINDS = {"string": TEXT, "date": DATE, "datetime": DATE, "timedelta": DURATION}


class RawTable(NamedTuple):
    """The columns of X, with dates and durations in days. A missing number is NaN.

    `blocks` maps the index of its first column to each part, or categorical column. `times`
    has the exact values of each date or duration column, as timedelta64.
    """

    row_count: int
    names: list[str] | None
    kinds: list[str]
    blocks: dict[int, Part | Categories]
    times: dict[int, np.ndarray]

    def describe_column(self, index: int) -> str:
        return f"X, column {self.names[index] if self.names else index!r}"


def _get_arrow_kind(dtype: ArrowDtype) -> str:
    return _ARROW_KINDS.get(dtype.id, NUMBER)


def _get_pandas_kind(table: PandasFrame, index: int, dtype: PandasDtype) -> str:
    if isinstance(dtype, np.dtype):
        if dtype.kind != "O":
            return _NUMPY_KINDS.get(dtype.kind, NUMBER)
        values = table.iloc[:, index].values
        inferred = sys.modules["pandas"].api.types.infer_dtype(values)
        if inferred.startswith("mixed") and any(isinstance(value, str) for value in values):
            return TEXT
        return _OBJECT_KINDS.get(inferred, NUMBER)
    if hasattr(dtype, "pyarrow_dtype"):
        return _get_arrow_kind(dtype.pyarrow_dtype)
    if dtype.name == "category":
        return CATEGORY
    return TEXT if dtype.type is str else _NUMPY_KINDS.get(dtype.kind, NUMBER)


def _list_kinds(table: Table) -> list[str]:
    if is_instance(table, "polars", "DataFrame"):
        return [_POLARS_KINDS.get(type(dtype).__name__, NUMBER) for dtype in table.dtypes]
    if is_instance(table, "pandas", "DataFrame"):
        return [_get_pandas_kind(table, *item) for item in enumerate(list_pandas_dtypes(table))]
    return list(map(_get_arrow_kind, cast(ArrowTable, table).schema.types))


def has_encoded_columns(X: object) -> bool:
    """Return True for a table with a column of strings, categories, dates or durations."""
    return is_table(X) and not {NUMBER}.issuperset(_list_kinds(X))


def list_column_labels(table: Table) -> list[Any]:
    """Return the column labels of a table of pandas, Polars or Arrow."""
    return (
        table.column_names
        if is_instance(table, "pyarrow", "Table", "RecordBatch")
        else list(table.columns)
    )


def list_columns(table: Table) -> list[Column]:
    """Return the columns. Those that pandas stores in Arrow are returned as Arrow arrays."""
    if not is_instance(table, "pandas", "DataFrame"):
        return (
            table.get_columns()
            if is_instance(table, "polars", "DataFrame")
            else cast(ArrowTable, table).columns
        )
    arrow_class = sys.modules["pandas"].arrays.ArrowExtensionArray
    return [
        column.array.__arrow_array__() if isinstance(column.array, arrow_class) else column
        for _, column in table.items()
    ]


def find_column(key: str | int, labels: list[Hashable], name: str) -> int:
    """Return the index of the column that `key` of the parameter `name` refers to."""
    if not (key in labels if isinstance(key, str) else -len(labels) <= key < len(labels)):
        raise ValueError(
            f"{name} holds {key!r}, which is not the name or index of any of the {len(labels)} "
            "feature columns of X."
        )
    return labels.index(key) if isinstance(key, str) else int(key) % len(labels)


def find_declared_columns(features: Any, labels: list[Hashable]) -> set[int]:
    """Return the indices that `categorical_features` lists by name, by index or as a mask."""
    if features is None:
        return set()
    d = len(labels)
    is_list = np.iterable(features) and not isinstance(features, str)
    keys: list[Any] = list(features) if is_list else [None]
    if keys and all(isinstance(key, bool | np.bool_) for key in keys):
        if len(keys) == d:
            return set(np.flatnonzero(keys).tolist())
    elif all(isinstance(key, str | Integral) for key in keys):
        return {find_column(key, labels, "categorical_features") for key in keys}
    expected = f"None, a list of column names or indices, or a boolean mask of length {d}"
    raise make_parameter_error("categorical_features", expected, features)


def _read_times(column: Column, kind: str) -> np.ndarray:
    """Return the time since 1970 UTC or the duration, as timedelta64. NaT is a missing value."""
    if is_instance(column, "pandas", "Series"):
        if column.dtype == object:
            pandas = sys.modules["pandas"]
            is_date = kind == DATE
            column = (
                pandas.to_datetime(column, utc=True) if is_date else pandas.to_timedelta(column)
            )
        column = convert_pandas_times(column)
    values = column.to_numpy() if is_instance(column, "polars", "Series") else np.asarray(column)
    return values - np.datetime64(0, "D") if kind == DATE else values


def _read_numbers(column: Column, table: RawTable, index: int) -> list[Part]:
    if (kind := table.kinds[index]) in (DATE, DURATION):
        table.times[index] = times = _read_times(column, kind)
        return [(times / np.timedelta64(1, "D"))[:, None]]
    if is_instance(column, "pandas", "Series") and column.dtype == object:
        column = column.to_numpy(na_value=np.nan)
    return read_column(column, table.describe_column(index))


def as_table_or_array(X: MatrixLike) -> Any:
    """Return X as a nonempty table of pandas, Polars or Arrow, or as a 2-D array."""
    if is_sparse(X):
        raise TypeError(
            "X is a sparse matrix, but categorical columns and missing values need a table or a "
            "dense array. Leave categorical_features and missing at their defaults."
        )
    data: Any = X if is_table(X) else as_array(X, "X")
    if isinstance(X, list | tuple) and data.dtype.kind in "SU":
        data = np.array(X, object)  # NumPy converted the numbers to strings
    check_shape(data.shape, "X", False)
    return data


def read_raw_table(
    X: Any,
    categorical_features: ArrayLike | None = None,
    categorical_indices: Collection[int] | None = None,
) -> RawTable:
    """Read a table or an array. The `categorical_indices` of a fitted model override the dtypes."""
    X = as_table_or_array(X)
    (n, d), is_array = X.shape, isinstance(X, np.ndarray)
    labels = list(range(d)) if is_array else list_column_labels(X)
    names = list(map(str, labels)) if any(isinstance(label, str) for label in labels) else None
    kinds = [NUMBER] * d if is_array else _list_kinds(X)
    if categorical_indices is not None:
        kinds = [NUMBER if kind in (TEXT, CATEGORY) else kind for kind in kinds]
    for index in categorical_indices or find_declared_columns(categorical_features, labels):
        kinds[index] = CATEGORY
    table = RawTable(n, names, kinds, {}, {})
    columns = list(X.T) if is_array else list_columns(X) if set(kinds) != {NUMBER} else []
    indices = [j for j, kind in enumerate(kinds) if kind in (TEXT, CATEGORY)]
    categories: dict[int, Categories] = {}

    def read_categorical_columns(start: int, stop: int) -> None:
        categories.update({j: read_categories(columns[j]) for j in indices[start:stop]})

    _threading.run_tasks(read_categorical_columns, len(indices), 1 if n > _MIN_PARALLEL_ROWS else d)
    for is_categorical, group in groupby(range(d), categories.__contains__):
        run = list(group)
        if is_categorical:
            table.blocks.update({j: categories[j] for j in run})
            continue
        if not columns:
            parts = as_matrix(X, is_whole=False).parts
        elif not is_array:
            parts = make_parts([_read_numbers(columns[j], table, j) for j in run])
        elif X.dtype.kind in "biuf":
            parts = [as_part(X[:, run[0] : run[-1] + 1], "X")]
        else:
            parts = [
                as_part(X[:, j : j + 1], table.describe_column(j), is_column=True) for j in run
            ]
        index = run[0]
        for part in parts:
            table.blocks[index] = part
            index += part.shape[1]
    return table
