"""The columns of a model's X, which may hold text or categories that a pipeline encodes."""

from collections import Counter
from collections.abc import Hashable, Iterable
from numbers import Real
from typing import Any

import narwhals as nw
import numpy as np
from matplotlib.axes import Axes

from fastml._data import ArrayLike, MatrixLike, as_matrix
from fastml._data.labels import is_missing
from fastml._data.schema import learn_schema, read_raw_table
from fastml._data.schema.categories import Categories
from fastml._data.schema.columns import find_declared_columns
from fastml._data.sources.stream import get_column_names
from fastml._data.tables import as_frame, convert_record_batch, is_table
from fastml._matrix import DenseMatrix, DesignMatrix

from ._canvas import LITERAL_TEXT

type Levels = dict[Hashable, int]  # the first row of each level, in their order

_MAX_LEVEL_TICKS = 30


def split_target(X: MatrixLike, y: MatrixLike, feature_names: Iterable[str]) -> tuple[Any, Any]:
    """Return X and y, with any columns that y names moved out of the table X.

    The other columns that are not in the model's `feature_names`, such as weights, are dropped.
    """
    if not (is_table(X) and (names := get_column_names(y))):
        return X, y
    table, selected = as_frame(X), list(feature_names)
    if missing := [name for name in names if name not in table.columns]:
        raise ValueError(f"y names the column {missing[0]!r}, which X does not have.")
    has_features = selected and set(selected) <= set(table.columns)
    return (table[selected] if has_features else table.drop(names)).to_native(), table[
        y
    ].to_native()


def read_column(matrix: DesignMatrix, index: int) -> np.ndarray:
    """Return column `index` of `matrix` as finite float64 values."""
    column = matrix.slice_columns(index, index + 1)
    column.require_finite()
    return column.copy_transposed()[0]


class Features:
    """X as a table, an object array or a numeric matrix. Only plotted columns are converted."""

    def __init__(self, X: MatrixLike) -> None:
        self.names: list[str] | None = None
        self._declared: set[int] = set()  # the numeric columns that the model reads as categories
        self._data: Any = nw.from_native(
            convert_record_batch(X), eager_only=True, pass_through=True
        )
        if isinstance(self._data, nw.DataFrame):
            if all(isinstance(name, str) for name in self._data.columns):
                self.names = self._data.columns
        elif isinstance(X, np.ndarray | list | tuple) and _is_object_matrix(X):
            self._data = np.asarray(X, object)
        else:
            self._data = as_matrix(X, sparse=True)
            self.names = self._data.names
        self.row_count: int = self._data.shape[0]
        self.column_count: int = self._data.shape[1]

    def get_label(self, index: int) -> str:
        """Return the axis label of column `index`."""
        return self.names[index] if self.names else f"x{index}"

    def keep_rows(self, rows: np.ndarray) -> None:
        data = self._data
        self._data = data.select_rows(rows) if isinstance(data, DesignMatrix) else data[rows]
        self.row_count = len(rows)

    def _get_column(self, index: int) -> Any:
        if isinstance(self._data, DesignMatrix):
            return self._data.slice_columns(index, index + 1).copy_transposed().T
        column = self._data[:, index : index + 1]
        return column.to_native() if isinstance(column, nw.DataFrame) else column

    def _is_date(self, index: int) -> bool:
        data = self._data
        return isinstance(data, nw.DataFrame) and data[:, index].dtype in (nw.Date, nw.Datetime)

    def read_positions(
        self, index: int, categorical_features: ArrayLike | None = None
    ) -> tuple[np.ndarray, Levels | None]:
        """Return column `index` as float64, with NaN for a missing value, and any levels.

        A date is in days since 1970, as in Matplotlib, and a category is the index of its level.
        """
        labels: list[Any] = self.names or list(range(self.column_count))
        self._declared = find_declared_columns(categorical_features, labels)
        table = read_raw_table(self._get_column(index), [0] if index in self._declared else None)
        if not isinstance(block := table.blocks[0], Categories):
            return DenseMatrix([block]).copy_transposed()[0], None
        levels = learn_schema(table, "mean", None, None).levels[0]["values"]
        positions = {value: k for k, value in enumerate(levels) if value is not None}
        x = np.array([positions.get(value, np.nan) for value in (*block.values, None)], float)
        x = x[block.codes]
        first_rows = np.unique(x, return_index=True)[1][: len(positions)]
        return x, dict(zip(positions, first_rows.tolist(), strict=True))

    def format_axis(self, ax: Axes, index: int, levels: Levels | None) -> None:
        """Label the x axis with the name of column `index`, and with its levels or dates."""
        ax.set_xlabel(self.get_label(index), **LITERAL_TEXT)
        if levels:
            step = -(-len(levels) // _MAX_LEVEL_TICKS)
            labels = list(map(str, levels))[::step]
            ax.set_xticks(range(0, len(levels), step), labels, **LITERAL_TEXT)
        elif self._is_date(index):
            ax.xaxis_date()

    def _make_grid_series(
        self, index: int, grid: np.ndarray | Levels
    ) -> np.ndarray | nw.Series[Any]:
        series = self._data[:, index]
        if isinstance(grid, dict):
            return nw.maybe_reset_index(series[list(grid.values())])
        if not (self._is_date(index) or series.dtype == nw.Duration):
            return grid
        microseconds = (grid * 86_400e6).astype("m8[us]")
        return np.datetime64(0, "us") + microseconds if self._is_date(index) else microseconds

    def make_grid_rows(
        self, index: int, grid: np.ndarray | Levels, *, use_modes: bool
    ) -> MatrixLike:
        """Return rows in the format of X, in which column `index` is `grid`.

        Each other column is constant: its mean if it is numeric and not `use_modes`, else its mode.
        """
        data, row_count = self._data, len(grid)
        if isinstance(data, nw.DataFrame):
            columns = {
                name: self._make_grid_series(j, grid)
                if j == index
                else _fill_series(data[:, j], row_count, use_modes or j in self._declared)
                for j, name in enumerate(data.columns)
            }
            return nw.from_dict(columns, backend=data.implementation).to_native()
        is_mode = [use_modes or j in self._declared for j in range(self.column_count)]
        if isinstance(data, DesignMatrix):
            sums = sum(data.copy_rows(block).sum(axis=0) for block in data.list_row_blocks())
            row = np.asarray(sums) / data.row_count
            for j in np.flatnonzero(np.isnan(row) | is_mode).tolist():
                row[j] = _compute_constant(self._get_column(j)[:, 0].tolist(), is_mode[j])
        else:
            row = np.array(list(map(_compute_constant, data.T.tolist(), is_mode)), object)
        values = np.tile(row, (row_count, 1))
        values[:, index] = list(grid)
        return values


def _is_object_matrix(X: object) -> bool:
    array = np.asarray(X)
    return array.ndim == 2 and array.dtype.kind in "OUS"


def _compute_constant(values: list[Any], use_mode: bool) -> object:
    present = [value for value in values if not is_missing(value)] or values
    if not use_mode and all(isinstance(value, Real) for value in present):
        return np.mean(present)
    return Counter(present).most_common(1)[0][0]


def _fill_series(
    series: nw.Series[Any], row_count: int, use_mode: bool
) -> np.ndarray | nw.Series[Any]:
    present = series.drop_nulls()
    is_numeric = series.dtype.is_numeric() or series.dtype == nw.Boolean
    if len(present) and is_numeric and not use_mode:
        return np.full(row_count, np.nanmean(present.to_numpy().astype(np.float64)))
    # Indexing keeps the dtype and the declared categories, which an encoder may check.
    series = present if len(present) else series
    values = series.to_list()
    index = values.index(_compute_constant(values, True))
    return nw.maybe_reset_index(series[[index] * row_count])
