"""Batches, their mergeable statistics, and the interface of their sources."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastml._data.inputs import as_columns, as_weights
from fastml._data.integers import IntegerRanges, compute_narrow_ranges, merge_narrow_ranges
from fastml._data.labels import encode_labels
from fastml._data.schema import TableSchema
from fastml._data.targets import TargetLabels, check_target_order, get_target_labels
from fastml._matrix import DenseMatrix, DesignMatrix


class Batch(NamedTuple):
    """Consecutive rows, of which only X has been validated.

    `start` is the index of the first row; it may be None until the source's `count_rows` is called.
    `total` is the source's row count if the folds are contiguous. `table` is X in its original
    type. `read_targets` adds the ranges of y to `narrow_ranges`, so class labels and an ignored y
    are not checked for rounding.
    """

    X: DesignMatrix
    y: Any = None
    sample_weight: Any = None
    start: Any = 0
    total: int | None = None
    table: Any = None
    narrow_ranges: IntegerRanges | None = None
    offset: Any = None
    groups: Any = None

    def get_host_matrix(self) -> DesignMatrix:
        """Return X, for a reducer that does not support device arrays."""
        return self.X

    def get_query(self) -> Any:
        """Return X as the argument of a fitted model's methods."""
        return self.table

    def require_y(self) -> Any:
        if self.y is None:
            raise ValueError(
                "This fit requires y to be passed, but the target y is None. "
                "Give batches as (X, y), or pass the name of the target column as y."
            )
        return self.y

    def read_targets(self) -> DesignMatrix:
        targets = as_columns(self.require_y(), self.X, "y")
        if self.narrow_ranges is not None:
            self.narrow_ranges.update(compute_narrow_ranges(targets, self.y))
        return targets

    def read_labels(self, name: str = "labels") -> tuple[np.ndarray, np.ndarray]:
        return encode_labels(self.require_y(), self.X.row_count, name)

    def read_weights(self) -> np.ndarray | None:
        """Return validated weights. They may all be zero, since other batches may have weight."""
        return as_weights(self.sample_weight, self.X.row_count, allow_all_zero=True)


class BatchStatistics(NamedTuple):
    """The summary of some batches, with their row count and column metadata.

    With a `schema`, the summary and `column_count` are those of the encoded columns.
    """

    summary: Any
    row_count: int
    column_count: int
    names: list[str] | None
    dtype: np.dtype
    flat_y: bool
    target_labels: TargetLabels = None
    narrow_ranges: IntegerRanges | None = None
    schema: TableSchema | None = None

    def make_empty_matrix(self) -> DesignMatrix:
        """Return a matrix of 0 rows with the column count, names and dtype of X."""
        return DenseMatrix([np.empty((0, self.column_count), self.dtype)], names=self.names)

    def convert_encoding(self, schema: TableSchema) -> "BatchStatistics":
        """Return the statistics that these rows have when `schema` encodes them."""
        assert self.schema is not None
        column_map = self.schema.make_column_map(schema)
        summary = self.summary if column_map.is_identity else self.summary.map_columns(column_map)
        return self._replace(summary=summary, column_count=len(column_map.shift), schema=schema)

    def merge(self, later: "BatchStatistics") -> "BatchStatistics":
        if self.schema is None and later.schema is None:
            return self._merge_aligned(later)
        if self.schema is None or later.schema is None:
            raise ValueError(
                "Only some of the batches have categorical, date or missing values. Give every "
                "batch the same dtypes, and the same categorical_features and missing."
            )
        schema = self.schema + later.schema
        schema.check_summarizable()
        return self.convert_encoding(schema)._merge_aligned(later.convert_encoding(schema))

    def _merge_aligned(self, later: "BatchStatistics") -> "BatchStatistics":
        if later.column_count != self.column_count:
            raise ValueError(
                f"X has {later.column_count} columns, but earlier rows had {self.column_count}."
            )
        if self.names and later.names and self.names != later.names:
            raise ValueError(f"X has the columns {later.names}, but earlier rows had {self.names}.")
        check_target_order(later.target_labels, self.target_labels)
        return self._replace(
            target_labels=self.target_labels or later.target_labels,
            narrow_ranges=merge_narrow_ranges(self.narrow_ranges or {}, later.narrow_ranges or {}),
            summary=self.summary + later.summary,
            row_count=self.row_count + later.row_count,
            dtype=np.promote_types(self.dtype, later.dtype),
        )


# A picklable function that returns a summary. ``a + b`` must be the summary of both batches.
type BatchReducer = Callable[[Batch], Any]


def reduce_batch(batch: Batch, reducer: BatchReducer) -> BatchStatistics:
    X, target_ranges = batch.X, dict[str, Any]()
    summary = reducer(batch._replace(narrow_ranges=target_ranges))
    if isinstance(summary, BatchStatistics):  # the reducer encoded the batch and reduced that
        return summary
    ranges = compute_narrow_ranges(X, batch.table) | target_ranges
    flat_y = batch.y is not None and len(np.shape(batch.y)) == 1
    labels = None if flat_y else get_target_labels(batch.y)
    layout = X.row_count, X.column_count, X.names, X.dtype
    return BatchStatistics(summary, *layout, flat_y, labels, ranges)


class BatchSource(Protocol):
    """Rows that are read one batch at a time. For several passes, see `RepeatableSource`."""

    input_type: str  # the description in error messages

    def count_rows(self) -> int:
        """Return the row count. It may take a pass, which consumes a one-shot stream."""

    def reduce_batches(self, reducer: BatchReducer) -> BatchStatistics:
        """Apply `reducer` to each nonempty batch, and merge the results in row order."""
