"""Streams and lazy tables, whose batches are read in order by this process."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from operator import length_hint
from typing import Any, Self

import numpy as np

from fastml._data.aliases import MatrixLike
from fastml._data.deferred import as_batch_matrix
from fastml._data.groups import GroupColumns
from fastml._data.input_types import LAZY, STREAM, get_input_type, is_batch_tuple
from fastml._data.integers import check_narrow_ranges
from fastml._matrix import FLOAT64, DenseMatrix, DesignMatrix

from .lazy_tables import count_lazy_rows, iterate_batches
from .multipass import StatefulReducer, compute_checksum, is_changed
from .protocol import Batch, BatchReducer, BatchStatistics, reduce_batch

ONE_SHOT_REMEDY = (
    "Pass a source that can be read again: a list of batches, an object whose __iter__ starts "
    "over, a Polars LazyFrame, an Arrow dataset or a DuckDB relation."
)


class StreamSource:
    """Each batch is X, ``(X, y)`` or ``(X, y, sample_weight)``.

    Alternatively, `y` and `sample_weight`, like `offset`, are column names, arrays over all rows,
    or streams with the same batch sizes. It is a `RepeatableSource` unless one `is_one_shot`.
    """

    def __init__(
        self,
        X: object,
        y: object,
        sample_weight: object,
        verbose: bool,
        is_whole: bool,
        offset: object = None,
        groups: object = None,
    ) -> None:
        self._X, self._arguments = (
            X,
            {"y": y, "sample_weight": sample_weight, "offset": offset, "groups": groups},
        )
        self._verbose, self._is_whole = verbose, is_whole
        self.input_type = get_input_type(X) or STREAM
        for name, argument in self._arguments.items():
            if get_input_type(argument) == LAZY:
                raise TypeError(
                    f"{name} is {LAZY}, whose row order may differ from that of X. Select both in "
                    f"one query, and pass the column name as {name}."
                )
        self.may_have_weights = sample_weight is not None or self.input_type == STREAM
        self._row_count: int | None = None
        self._dtype: np.dtype | None = None
        self._checksums: dict[int, np.ndarray] | None = None  # by `Batch.start`

    def count_rows(self) -> int:
        if self._row_count is None and self.input_type == LAZY:
            self._row_count = count_lazy_rows(self._X)
        if not self._row_count:  # an empty source raises
            return self.reduce_batches(_describe_batch).row_count
        return self._row_count

    def prepare_passes(self) -> Self:
        self._checksums = self._checksums or {}
        self.count_rows()
        return self

    def make_example_matrix(self) -> DesignMatrix:
        with closing(self.apply_to_batches(lambda batch: batch.X)) as matrices:
            X = next(matrices)
        if X.is_cheap_to_densify and (self._dtype is None or self._dtype == X.dtype):
            return X.slice_rows(0, 1)
        dtype = X.dtype if self._dtype is None else self._dtype
        return DenseMatrix([np.ones((1, X.column_count), dtype)], names=X.names)

    def select_features(self) -> "_FeatureStream":
        return _FeatureStream(self)

    def reduce_batches(self, reducer: BatchReducer) -> BatchStatistics:
        total: Any = None

        def add_batch(batch: Batch) -> None:
            nonlocal total
            statistics = reduce_batch(batch, reducer)
            total = total.merge(statistics) if total else statistics

        deque(self.apply_to_batches(add_batch), maxlen=0)
        self._dtype = total.dtype
        if self._is_whole:
            check_narrow_ranges(total.narrow_ranges)
        return total

    def map_batches(
        self, reducer: StatefulReducer, states: dict[int, object] | None
    ) -> tuple[BatchStatistics, dict[int, object]]:
        """See `RepeatableSource`. `states` is updated in place, to hold one state per batch."""
        states = states or {}

        def reduce_with_state(batch: Batch) -> object:
            summary, states[batch.start] = reducer(batch, states.get(batch.start))
            return summary

        return self.prepare_passes().reduce_batches(reduce_with_state), states

    def apply_to_batches[Result](self, function: Callable[[Batch], Result]) -> Generator[Result]:
        """Make one pass, and yield `function` of each nonempty batch."""
        readers = [_ArgumentReader(value, name) for name, value in self._arguments.items()]
        has_batched_argument = any(isinstance(reader.argument, Iterator) for reader in readers)
        start = 0
        with closing(iterate_batches(self._X, coalesce=not has_batched_argument)) as items:
            for index, item in enumerate(self._add_progress_bar(items)):
                with locate_batch_errors(index, start):
                    if not (batch := _read_batch(item, readers, start)):
                        continue
                    self._check_batch(batch)
                    result = function(batch)
                start += batch.X.row_count
                yield result
        if self._row_count and start != self._row_count:
            raise self._make_change_error(f"had {self._row_count:,} rows and now has {start:,}")
        if not start:
            raise make_empty_error(self.input_type)
        for reader in readers:
            reader.check_exhausted(start)
        self._row_count = start

    def _add_progress_bar[Item](self, items: Iterable[Item]) -> Iterable[Item]:
        if not self._verbose:
            return items
        from tqdm.auto import tqdm  # slow to import

        total = len(self._X) if isinstance(self._X, list | tuple) else None
        return tqdm(items, total=total, unit="batch")

    def _check_batch(self, batch: Batch) -> None:
        """Raise before a reducer gets a batch that differs from the one of its state."""
        if self._row_count and batch.start + batch.X.row_count > self._row_count:
            raise self._make_change_error(f"had {self._row_count:,} rows and now has more")
        if self._checksums is None:
            return
        checksum = np.c_[compute_checksum(batch), [batch.X.row_count, 0]]
        if is_changed(checksum, self._checksums.setdefault(batch.start, checksum)):
            raise self._make_change_error("has other values, row order or batch sizes")

    def _make_change_error(self, change: str) -> ValueError:
        remedy = ONE_SHOT_REMEDY + " It must yield the same batches each time."
        if self.input_type == LAZY:
            remedy = (
                "A join, a grouping or a sample may differ in each run: sort the query by a "
                "unique key, or write its result to a Parquet file and scan that."
            )
        return ValueError(f"X changed between two passes of the fit: it {change}. {remedy}")


@dataclass
class _FeatureStream:
    """The X of each batch of `source`."""

    source: StreamSource

    def __iter__(self) -> Iterator[MatrixLike]:
        return self.source.apply_to_batches(lambda batch: batch.table)


@contextmanager
def locate_batch_errors(index: int, start: int | None, noun: str = "batch") -> Iterator[None]:
    """Add the batch's `index` and any first row `start` to the message of an input error."""
    try:
        yield
    except (TypeError, ValueError) as error:
        location = "" if start is None else f", which starts at row {start:,}"
        error.args = (f"{error} This is {noun} {index}{location}.",)
        raise


def _describe_batch(batch: Batch) -> object:
    """Return an empty summary, from which `reduce_batch` describes a batch of numbers."""
    if getattr(batch.X, "is_numeric", True):
        return 0
    return BatchStatistics(0, *batch.X.shape, None, FLOAT64, False)


def make_empty_error(input_type: str) -> ValueError:
    hint = " An iterator can be read only once." * (input_type == STREAM)
    return ValueError(f"X is {input_type} with no rows.{hint}")


def count_batch_rows(X: MatrixLike) -> int:
    return (np.shape(X) or (1,))[0]


def get_column_names(argument: object) -> list[str]:
    """Return the column names in `argument` (y or sample_weight), or [] if it is data."""
    if not isinstance(argument, list):
        return [argument] if isinstance(argument, str) else []
    return argument if all(isinstance(name, str) for name in argument) else []


class _ArgumentReader:
    """Reads `y` or `sample_weight` one batch at a time."""

    def __init__(self, argument: object, name: str) -> None:
        self.features: frozenset[str] = frozenset()
        if isinstance(argument, GroupColumns):
            self.features, argument = argument.features, argument.names
        self.name, self.columns = name, get_column_names(argument)
        if isinstance(argument, list) and len(set(self.columns)) < len(self.columns):
            self.columns = []  # a list of labels
        is_list = (
            isinstance(argument, list | tuple) and argument and getattr(argument[0], "shape", ())
        )
        is_batched = is_list or get_input_type(argument) == STREAM
        self.argument: Any = iterate_batches(argument, coalesce=False) if is_batched else argument

    def read_rows(self, table: Any, start: int, stop: int) -> object:
        if self.columns:
            return table[self.argument].to_native()
        if isinstance(self.argument, Iterator):
            if (values := next(self.argument, None)) is None:
                raise ValueError(f"{self.name} has fewer batches than X.")
            return values
        if self.argument is None or np.isscalar(self.argument):
            return self.argument
        return getattr(self.argument, "iloc", self.argument)[start:stop]

    def check_exhausted(self, row_count: int) -> None:
        if isinstance(self.argument, Iterator):
            has_more_rows = next(self.argument, None) is not None
        else:
            has_more_rows = not self.columns and length_hint(self.argument) > row_count
        if has_more_rows:
            raise ValueError(f"{self.name} has more rows than the {row_count:,} of X.")


def read_batch(
    item: object, y: object, sample_weight: object, offset: object = None, groups: object = None
) -> Batch | None:
    """Validate one independent batch. Return None if it has no rows."""
    arguments = {"y": y, "sample_weight": sample_weight, "offset": offset, "groups": groups}
    return _read_batch(item, [_ArgumentReader(value, name) for name, value in arguments.items()], 0)


def _read_batch(item: Any, readers: list[_ArgumentReader], start: int) -> Batch | None:
    X, *bundled = item if is_batch_tuple(item) else (item,)
    if len(bundled) > 2:
        raise ValueError(
            f"A batch must be X, (X, y) or (X, y, sample_weight), not {len(item)} items."
        )
    table, column_names = None, [name for reader in readers for name in reader.columns]
    if column_names:
        from fastml._data.tables import as_frame  # narwhals is slow to import

        table = as_frame(X)
        if missing := [name for name in column_names if name not in getattr(table, "columns", ())]:
            raise ValueError(f"The batch has no column named {missing[0]!r}.")
        X = table.drop(
            {c for reader in readers for c in reader.columns if c not in reader.features}
        ).to_native()
    row_count = count_batch_rows(X)
    values = [reader.read_rows(table, start, start + row_count) for reader in readers]
    for k, value in enumerate(bundled):
        if value is not None:
            if values[k] is not None:
                raise ValueError(
                    f"{readers[k].name} is given both in the batch and as an argument."
                )
            values[k] = value
    if not row_count:
        return None
    return Batch(
        as_batch_matrix(X), values[0], values[1], start, table=X, offset=values[2], groups=values[3]
    )
