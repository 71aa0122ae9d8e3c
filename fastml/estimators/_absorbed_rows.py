"""Reading rows with absorbed columns: in memory, or a batch at a time."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import _safe_indexing  # public, despite its name

from fastml._data import ArrayLike, MatrixLike, as_matrix, as_targets
from fastml._data.aliases import Table
from fastml._data.groups import Grouping, encode_groups, map_codes, split_group_columns
from fastml._data.inputs import check_length
from fastml._data.schema import RawTable, TableSchema, encode_table, learn_schema, read_raw_table
from fastml._data.schema.absorbed import (
    find_absorbed_columns,
    find_missing_levels,
    match_levels,
    select_levels,
    split_columns,
)
from fastml._data.schema.columns import as_table_or_array, find_declared_columns, list_column_labels
from fastml._data.schema.encoding import make_missing_level_error, make_unknown_level_error
from fastml._data.schema.table_schema import NUMBER
from fastml._data.sources import Batch, BatchSource, BatchStatistics, reduce_batch
from fastml._data.sparse import is_sparse
from fastml._data.tables import is_table
from fastml._matrix import FLOAT64, DesignMatrix
from fastml._matrix.weights import select_optional
from fastml.estimators._table_batches import TableOptions, get_batch_table
from fastml.moments.keyed import KeyedSums
from fastml.moments.summaries import Summaries
from fastml.regression.fixed_effects import LevelBatch, Spread, find_origin
from fastml.regression.inference.sandwich import DATA_MISMATCH_MESSAGE
from fastml.solvers.effects import LevelSlots


def as_absorbable(X: MatrixLike) -> Any:
    """Return X as a table, a 2-D array or a sparse matrix."""
    return X if is_sparse(X) else as_table_or_array(X)


def list_labels(X: Table | np.ndarray) -> list[Any]:
    return list_column_labels(X) if is_table(X) else list(range(X.shape[1]))


def list_names(labels: Sequence[Hashable]) -> list[str]:
    has_names = any(isinstance(label, str) for label in labels)
    return [*map(str, labels)] if has_names else [f"x{j}" for j in range(len(labels))]


class Columns(NamedTuple):
    """The other columns of X, the absorbed ones by name, and the mask of the complete rows."""

    table: RawTable
    groupings: dict[str, Grouping]
    is_complete: np.ndarray | None

    def find_used_rows(self, weights: np.ndarray | None) -> np.ndarray | None:
        """Return the mask of the complete rows of positive weight, or None for all rows."""
        if weights is None or weights.all():
            return self.is_complete
        return weights > 0 if self.is_complete is None else self.is_complete & (weights > 0)

    def read_clusters(self, groups: object, mask: np.ndarray | None) -> list[Grouping] | None:
        """Encode the `groups` of the rows in `mask`. The other rows may have no label."""
        if groups is None:
            return None
        if isinstance(groups, str) and groups in self.groupings:
            return [select_levels(self.groupings[groups], mask)]
        columns = split_group_columns(groups)
        if mask is None:
            return [encode_groups(column, self.table.row_count) for column in columns]
        for column in columns:
            check_length(len(column), len(mask), "groups")
        rows = np.flatnonzero(mask)
        return [encode_groups(_safe_indexing(column, rows), len(rows)) for column in columns]


def read_columns(
    options: TableOptions,
    X: MatrixLike,
    y: ArrayLike | None,
    indices: list[int],
    categorical: Collection[int],
    *,
    is_training: bool,
) -> Columns:
    """Split the result of `as_absorbable`. `categorical` indexes the columns not absorbed."""
    if is_sparse(X) and not categorical:
        features, groupings = split_columns(as_matrix(X, sparse=True, is_whole=False), indices)
        table = RawTable(X.shape[0], None, [NUMBER] * features.column_count, {0: features}, {})
    else:
        features, groupings = split_columns(as_table_or_array(X), indices)
        arguments = (sorted(categorical),) if is_training else (None, categorical)
        table = read_raw_table(features, *arguments)
    names = list_names(list_labels(X))
    table = table._replace(names=[name for j, name in enumerate(names) if j not in indices])
    is_complete = options.find_complete_rows(table, y)
    for index, grouping in zip(indices, groupings, strict=True):
        is_missing = find_missing_levels(grouping)
        if options.missing != "mean" and is_missing is not None:
            if options.missing == "raise":
                raise make_missing_level_error(f"X, column {names[index]!r}", is_missing)
            is_complete = ~is_missing & (is_complete is None or is_complete)
    by_name = {names[j]: grouping for j, grouping in zip(indices, groupings, strict=True)}
    if len(by_name) < len(indices):
        raise ValueError(f"absorb holds columns with equal names: {[names[j] for j in indices]}.")
    return Columns(table, by_name, is_complete)


def read_training_columns(
    options: TableOptions, absorb: ArrayLike | None, X: MatrixLike, y: ArrayLike | None
) -> Columns:
    indices = find_absorbed_columns(absorb, labels := list_labels(X))
    declared = find_declared_columns(options.categorical_features, labels)
    others = [j for j in range(len(labels)) if j not in indices]
    categorical = {k for k, j in enumerate(others) if j in declared}
    return read_columns(options, X, y, indices, categorical, is_training=True)


def select_rows(
    columns: Columns, X: DesignMatrix, targets: DesignMatrix, weights: np.ndarray | None
) -> tuple[DesignMatrix, int, np.ndarray | None]:
    """Return the first fields of the `LevelBatch` of the rows of `find_used_rows`."""
    mask = columns.find_used_rows(weights)
    if mask is not None and columns.is_complete is None:
        for matrix in X, targets:  # validate them while the rows have the user's indices
            matrix.compute_product(np.zeros((matrix.column_count, 1)))
    if mask is not None:
        rows = np.flatnonzero(mask)
        X, targets = X.gather_rows(rows), targets.select_rows(rows)
        weights = select_optional(weights, rows)
    return X.concatenate_columns(targets), targets.column_count, weights


def describe_batch(
    options: TableOptions, absorb: ArrayLike | None, batch: Batch
) -> BatchStatistics:
    """Return statistics of the raw columns. Their summary has the schema, the row count and weight
    of each combination of levels, and a center of the columns that are not absorbed and of y."""
    X, weights = as_absorbable(get_batch_table(batch)), batch.read_weights()
    columns = read_training_columns(options, absorb, X, batch.y)
    schema = learn_schema(columns.table, options.missing, weights, columns.is_complete)
    schema.check_summarizable()
    matrix = encode_table(schema, columns.table, fill_missing=options.missing == "mean")

    def summarize_rows(encoded: Batch) -> Summaries:
        targets, mask = encoded.read_targets(), columns.find_used_rows(weights)
        if mask is not None and not mask.any():
            return Summaries((schema, None, None))
        Xy, _, used_weights = select_rows(columns, matrix, targets, weights)
        values = np.ones((Xy.row_count, 2))
        values[:, 1] = 1.0 if used_weights is None else used_weights
        groupings = [select_levels(grouping, mask) for grouping in columns.groupings.values()]
        cells = KeyedSums.from_rows(values, groupings)
        origin, offsets = find_origin(Xy, used_weights), schema.list_column_offsets()
        center = origin.center[np.r_[offsets[:-1], offsets[-1] : Xy.column_count]]
        return Summaries((schema, cells, Spread(origin.weight, center)))

    statistics = reduce_batch(batch._replace(X=matrix, table=None), summarize_rows)
    has_names = all(isinstance(label, str) for label in list_labels(X))
    return statistics._replace(column_count=X.shape[1], names=list_labels(X) if has_names else None)


def encode_origin(schema: TableSchema, center: np.ndarray) -> np.ndarray:
    """Return an origin for the encoded columns and the targets, from that of the raw columns."""
    d = len(schema.kinds)
    values = np.array(center[:d] if schema.means is None else schema.means)
    values[list(schema.levels)] = 0.0
    return np.append(values.repeat(np.diff(schema.list_column_offsets())), center[d:])


@dataclass(frozen=True)
class FittedReader:
    """Reads rows by a fit's `schema` of the other columns, and its `levels` of absorbed ones."""

    options: TableOptions
    indices: list[int]
    schema: TableSchema
    levels: dict[str, np.ndarray]

    def read_query(self, X: MatrixLike, y: ArrayLike | None) -> tuple[Columns, DesignMatrix]:
        """Return the columns of X, and the design matrix of those that are not absorbed."""
        categorical = self.schema.levels.keys()
        columns = read_columns(self.options, X, y, self.indices, categorical, is_training=False)
        return columns, self.options.encode_query(self.schema, columns.table, columns.is_complete)

    def match_levels(self, columns: Columns, check_mask: np.ndarray | None) -> list[np.ndarray]:
        """Return the fitted codes. An unseen level in `check_mask` follows `handle_unknown`."""
        all_codes, groupings = [], columns.groupings.values()
        for (name, levels), grouping in zip(self.levels.items(), groupings, strict=True):
            indices = match_levels(grouping.labels, levels)
            codes = grouping.codes if indices is None else map_codes(indices, grouping.codes)
            all_codes.append(codes)
            if self.options.handle_unknown == "error" and indices is not None and indices.min() < 0:
                is_unknown = codes < 0 if check_mask is None else check_mask & (codes < 0)
                if is_unknown.any():
                    level = grouping.labels.item(grouping.codes[row := int(is_unknown.argmax())])
                    raise make_unknown_level_error(f"X, column {name!r}", level, row)
        return all_codes

    def make_slots(self, codes: list[np.ndarray]) -> LevelSlots:
        return LevelSlots.from_codes(codes, [*map(len, self.levels.values())])

    def read_training_rows(
        self,
        X: MatrixLike,
        y: ArrayLike | None,
        weights: np.ndarray | None,
        mismatch_message: str = DATA_MISMATCH_MESSAGE,
    ) -> tuple[LevelBatch | None, Columns, np.ndarray | None]:
        """Return the used rows or None if there are none, the columns, and `find_used_rows`."""
        columns, matrix = self.read_query(X, y)
        if (mask := columns.find_used_rows(weights)) is not None and not mask.any():
            return None, columns, mask
        no_rows = np.zeros(matrix.row_count, bool)  # `handle_unknown` is for predictions only
        codes = [c if mask is None else c[mask] for c in self.match_levels(columns, no_rows)]
        if min(map(np.min, codes)) < 0:
            raise ValueError(mismatch_message)
        rows = select_rows(
            columns, matrix, as_targets(y, matrix.row_count, is_whole=False), weights
        )
        return LevelBatch(*rows, self.make_slots(codes)), columns, mask

    def run_pass(self, source: BatchSource, reducer: Callable[[LevelBatch], Any]) -> Any:
        """Return the sum of `reducer` over the batches of the training rows."""
        return source.reduce_batches(partial(self._reduce_batch, reducer)).summary.parts[0]

    def _reduce_batch(self, reducer: Callable[[LevelBatch], Any], batch: Batch) -> BatchStatistics:
        X = as_absorbable(get_batch_table(batch))
        message = "X changed between two passes of the fit: it has a new absorbed level."
        rows = self.read_training_rows(X, batch.require_y(), batch.read_weights(), message)[0]
        return wrap_summary(rows and reducer(rows), batch)


def wrap_summary(summary: object, batch: Batch) -> BatchStatistics:
    """Return statistics of raw columns, whose summary has the one part `summary`, or None."""
    return BatchStatistics(Summaries((summary,)), *batch.X.shape, None, FLOAT64, False)
