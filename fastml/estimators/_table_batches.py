"""The encoding of each batch of a source, or of `partial_fit`, for a linear model."""

from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import _safe_indexing  # public, despite its name

from fastml._data import ArrayLike, MatrixLike, as_targets, as_weights
from fastml._data.input_types import DASK
from fastml._data.labels import convert_labels
from fastml._data.schema import (
    RawTable,
    TableSchema,
    encode_table,
    find_incomplete_rows,
    find_missing_rows,
    has_encoded_columns,
    learn_schema,
    read_raw_table,
)
from fastml._data.schema.categories import read_categories
from fastml._data.sources import (
    Batch,
    BatchReducer,
    BatchStatistics,
    RepeatableSource,
    reduce_batch,
)
from fastml._data.sparse import is_sparse
from fastml._matrix import FLOAT64, DesignMatrix


class TableOptions(NamedTuple):
    """The validated table parameters of an estimator, and whether its y holds class labels."""

    categorical_features: ArrayLike | None
    handle_unknown: str
    missing: str
    has_labels: bool

    def needs_schema(self, X: MatrixLike | None) -> bool:
        """Return False if a fit can read X as a matrix of numbers."""
        if self.categorical_features is not None or has_encoded_columns(X):
            return True
        return self.missing != "raise" and not is_sparse(X)  # in which NaN always raises

    def find_complete_rows(
        self, table: RawTable, y: ArrayLike | None, offset: ArrayLike | None = None
    ) -> np.ndarray | None:
        """Return the mask of the rows that are not dropped, or None for all of them."""
        if self.missing != "drop":
            return None
        is_incomplete = find_incomplete_rows(table)
        if y is not None and self.has_labels:
            if len(labels := convert_labels(y, "y").ravel()) == table.row_count:
                is_incomplete |= read_categories(labels).find_rows({None})
        elif y is not None:
            find_missing_rows(as_targets(y, table.row_count, is_whole=False), is_incomplete)
        if np.shape(offset):  # type: ignore[arg-type]
            offsets = as_targets(offset, table.row_count, "offset", is_whole=False)
            find_missing_rows(offsets, is_incomplete)
        return ~is_incomplete if is_incomplete.any() else None

    def learn_table(
        self,
        X: MatrixLike,
        y: ArrayLike | None,
        sample_weight: ArrayLike | None,
        offset: ArrayLike | None = None,
    ) -> tuple[TableSchema, RawTable, np.ndarray | None]:
        """Return the schema of training data, its columns, and `find_complete_rows`."""
        table = read_raw_table(X, self.categorical_features)
        is_complete, search = self.find_complete_rows(table, y, offset), self.missing == "mean"
        weights = as_weights(sample_weight, table.row_count, allow_all_zero=True, search=search)
        return learn_schema(table, self.missing, weights, is_complete), table, is_complete

    def encode_query(
        self, schema: TableSchema, table: RawTable, is_complete: np.ndarray | None
    ) -> DesignMatrix:
        """Encode rows that `schema` was not learned from. Only complete rows are validated."""
        if self.missing == "mean" and schema.means is None:
            raise ValueError('missing="mean" needs the training means. Fit the model again.')
        return encode_table(
            schema,
            table,
            fill_missing=self.missing == "mean" or is_complete is not None,
            allow_missing=self.missing != "raise",
            check_mask=self.handle_unknown == "error" and (is_complete is None or is_complete),
        )


def get_batch_table(batch: Batch) -> MatrixLike:
    """Return the X of `batch` in its original type."""
    return getattr(batch.X, "table", batch.table)


def fill_incomplete_rows(values: Any, is_complete: np.ndarray) -> Any:
    """Return `values` with valid placeholders in the other rows. None or a scalar is unchanged."""
    if not np.shape(values):
        return values
    if not is_complete.any():
        return np.zeros(np.shape(values))
    rows = np.where(is_complete, np.arange(len(values)), is_complete.argmax())
    return _safe_indexing(values, rows)


def exclude_incomplete_rows(batch: Batch, is_complete: np.ndarray | None) -> Batch:
    """Give the other rows a weight of 0, which keeps the row indices that determine the folds."""
    if is_complete is None:
        return batch
    weights = batch.read_weights()
    return batch._replace(
        y=fill_incomplete_rows(batch.y, is_complete),
        sample_weight=is_complete * (1.0 if weights is None else weights),
        offset=fill_incomplete_rows(batch.offset, is_complete),
    )


def reduce_table_batch(
    options: TableOptions, reducer: BatchReducer, batch: Batch
) -> BatchStatistics:
    """Apply `reducer` to `batch` as its own schema encodes it. A merge aligns the schemas."""
    if not options.needs_schema(X := get_batch_table(batch)):
        return reduce_batch(batch, reducer)
    schema, table, is_complete = options.learn_table(X, batch.y, batch.sample_weight)
    schema.check_summarizable()
    # Without the references, the Gram matrix is usually regular, and takes one pass.
    schema = schema.select_encoding(drop_reference=True, flag_missing=True)
    matrix = encode_table(schema, table, fill_missing=options.missing != "raise")
    encoded = exclude_incomplete_rows(batch._replace(X=matrix, table=None), is_complete)
    return reduce_batch(encoded, reducer)._replace(schema=schema)


def read_first_table(source: RepeatableSource) -> MatrixLike:
    """Return some rows with the dtypes of X."""
    if source.input_type != DASK:
        with closing(iter(source.select_features())) as tables:
            return next(tables)
    from fastml._data.sources.dask import make_example_rows

    return make_example_rows(source.select_features())


def learn_batch_schema(options: TableOptions, batch: Batch) -> BatchStatistics:
    """Return statistics whose summary is the schema of `batch`."""
    schema = options.learn_table(
        get_batch_table(batch), batch.y, batch.sample_weight, batch.offset
    )[0]
    return BatchStatistics(schema, *batch.X.shape, None, FLOAT64, False)


def encode_batch(options: TableOptions, schema: TableSchema, batch: Batch) -> Batch:
    """Return `batch` as a fitted `schema` encodes it."""
    table = read_raw_table(get_batch_table(batch), None, schema.levels)
    schema.check_columns(len(table.kinds), table.names)
    is_complete = options.find_complete_rows(table, batch.y, batch.offset)
    matrix = options.encode_query(schema, table, is_complete)
    return exclude_incomplete_rows(batch._replace(X=matrix, table=matrix), is_complete)
