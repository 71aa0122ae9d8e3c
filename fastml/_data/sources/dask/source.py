"""The `RepeatableSource` of a Dask collection. Workers reduce partitions and send the results."""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from typing import Any

import numpy as np

from fastml import _threading
from fastml._data.groups import GroupColumns
from fastml._data.input_types import DASK, get_input_type
from fastml._data.inputs import as_matrix, check_length
from fastml._data.integers import check_narrow_ranges
from fastml._data.sources.dask.graph import DaskCollection, Partition
from fastml._data.sources.multipass import StatefulReducer, compute_checksum
from fastml._data.sources.protocol import Batch, BatchReducer, BatchStatistics, reduce_batch
from fastml._data.sources.stream import get_column_names, read_batch
from fastml._matrix import DesignMatrix

from .graph import GraphLayer, Partitions, check_collection, count_columns, enter_partition
from .lazy import drop_columns, make_example_rows
from .planning import split_collections
from .row_order import (
    CheckedSummary,
    check_same_shuffles,
    find_disk_shuffles,
    sort_rows,
)

_ARGUMENT_NAMES = "y", "sample_weight", "offset", "groups"
_MISALIGNED = "misaligned"  # replaces the statistics of partitions whose lengths differ


class DaskSource:
    """X is a Dask array or DataFrame.

    `y` and `sample_weight` are column names, in-memory arrays, or Dask collections with any
    partitioning. They are repartitioned like X, whose partitions never move. Every pass after
    `prepare_passes`, or after the first `reduce_batches`, verifies checksums of the partitions.
    """

    input_type = DASK

    def __init__(
        self,
        X: DaskCollection,
        y: object,
        sample_weight: object,
        verbose: bool,
        is_whole: bool,
        offset: object = None,
        groups: object = None,
    ) -> None:
        check_collection(X, "X", (2,))
        self._collection, self._verbose, self._is_whole = X, verbose, is_whole
        self._constants, self.may_have_weights = dict[str, Any](), sample_weight is not None
        self._arguments: dict[str, Any] = {}
        collections = {"X": X}
        for name, argument in zip(_ARGUMENT_NAMES, (y, sample_weight, offset, groups), strict=True):
            if (input_type := get_input_type(argument)) == DASK:
                check_collection(argument, name, (1, 2))
                collections[name] = argument
            elif input_type:
                raise TypeError(f"{name} is {input_type}, which cannot be combined with a Dask X.")
            elif (
                isinstance(argument, GroupColumns | None)
                or np.isscalar(argument)
                or _is_column_list(argument)
            ):
                self._constants[name] = argument
            else:
                self._arguments[name] = (
                    argument if hasattr(argument, "shape") else np.asarray(argument)
                )
        self._arguments |= split_collections(collections, is_complete=True)
        self._X: Partitions = self._arguments.pop("X")
        self._shuffles = find_disk_shuffles(self._X)
        for name, argument in self._arguments.items():
            check_same_shuffles(self._shuffles, argument, name)
        self._is_multipass, self._checksums = False, dict[int, np.ndarray]()
        # Equally many partitions of unknown size are probably aligned: try before counting rows.
        sizes, partition_count = self._X.sizes, len(self._X.keys)
        self._is_aligned = not self._arguments
        self._may_be_aligned = all(
            isinstance(partitions, Partitions)
            and len(partitions.keys) == partition_count
            and not (sizes and partitions.sizes)
            for partitions in self._arguments.values()
        )

    def select_features(self) -> DaskCollection:
        """Return X without the columns that `y` and `sample_weight` name."""
        column_names = [
            name for argument in self._constants.values() for name in get_column_names(argument)
        ]
        return drop_columns(self._collection, column_names)

    def make_example_matrix(self) -> DesignMatrix:
        """Return a synthetic row with the columns, names and dtype of `select_features`."""
        return as_matrix(make_example_rows(self.select_features()))

    def count_rows(self) -> int:
        """Return the row count, by a pass if it is unknown. This also sets each `Batch.start`."""
        if self._X.sizes is None or not self._is_aligned:
            self._align_partitions()
        return sum(self._X.sizes or ())

    def reduce_batches(self, reducer: BatchReducer) -> BatchStatistics:
        if self._is_multipass:
            self.count_rows()
            return self._merge_checked(self._apply(partial(_reduce_with_checksum, reducer)))
        if not (self._is_aligned or self._may_be_aligned):
            self._align_partitions()
        total = self._merge(self._apply(partial(reduce_batch, reducer=reducer)))
        if total is None:
            self._align_partitions()
            return self.reduce_batches(reducer)
        self._is_multipass = True
        return total

    def prepare_passes(self) -> "DaskSource":
        """Prepare for many passes: count the rows, and persist `y` and `sample_weight`.

        An argument that shares tasks with X is recomputed with X, to keep the same row order.
        """
        self.count_rows()
        self._is_multipass = True
        for name, partitions in self._arguments.items():
            if self._X.graph.get_all_external_keys().isdisjoint(
                partitions.graph.get_all_external_keys()
            ):
                self._arguments[name] = partitions.persist()
        return self

    def map_batches(
        self, reducer: StatefulReducer, states: Partitions | None
    ) -> tuple[BatchStatistics, Partitions]:
        """See `RepeatableSource`. The states remain on the workers."""
        self.count_rows()
        self._is_multipass = True
        pairs = self._apply(partial(_reduce_with_state, reducer), states).persist()
        layer = GraphLayer("statistics", pairs)
        statistics = layer.make_partitions(
            [layer.add_task(_get_statistics, key) for key in pairs.keys]
        )
        return self._merge_checked(statistics), pairs

    def _merge_checked(self, statistics: Partitions) -> BatchStatistics:
        """Merge statistics of `CheckedSummary`, and compare the checksums with the previous
        pass."""
        total = self._merge(statistics)
        assert total is not None
        total.summary.check_unchanged(self._checksums)
        self._checksums = total.summary.checksums
        return total._replace(summary=total.summary.summary)

    def _apply(
        self, function: Callable[..., object], states: Partitions | None = None
    ) -> Partitions:
        X, columns = (
            self._X,
            [*map(self._arguments.get, _ARGUMENT_NAMES), states],
        )
        layer, keys = GraphLayer("reduce", X, *filter(None, columns)), []
        column_count = count_columns(self._collection)
        flags = self._is_aligned, self._is_multipass and bool(self._shuffles)
        for index, start in enumerate(X.starts):
            shape = X.sizes[index] if X.sizes else None, column_count
            task = partial(
                _process_partition, function, self._constants, *flags, (index, start, shape)
            )
            keys.append(
                layer.add_task(task, *(item and item.keys[index] for item in (X, *columns)))
            )
        return layer.make_partitions(keys)

    def _merge(self, statistics: Partitions) -> BatchStatistics | None:
        """Merge `statistics`. Return None if the partitions of X and another argument differ."""
        with _make_progress_bar() if self._verbose else nullcontext():
            total = statistics.reduce_tree(_merge_statistics).compute()
        if total is None:
            raise ValueError("X has no rows in any partition.")
        if isinstance(total, str):
            return None
        if self._is_whole:
            check_narrow_ranges(total.narrow_ranges)
        return total

    def _align_partitions(self) -> None:
        """Count any unknown partition sizes in one pass, and partition each argument like X."""
        arguments = {"X": self._X, **self._arguments}
        unknown = {
            name: partitions
            for name, partitions in arguments.items()
            if isinstance(partitions, Partitions) and not partitions.sizes
        }
        if unknown:
            layer = GraphLayer("count", *unknown.values())
            keys = [
                layer.add_task(_count_partition_rows, key)
                for partitions in unknown.values()
                for key in partitions.keys
            ]
            lengths = iter(layer.make_partitions(keys).reduce_tree(_concatenate_lists).compute())
            for name, partitions in unknown.items():
                arguments[name] = partitions._replace(
                    sizes=[next(lengths) for _ in partitions.keys]
                )
        self._X = arguments.pop("X")
        sizes = self._X.sizes or []
        for name, partitions in arguments.items():
            check_length(
                sum(partitions.sizes or ())
                if isinstance(partitions, Partitions)
                else len(partitions),
                sum(sizes),
                name,
            )
            self._arguments[name] = (
                partitions.repartition(sizes)
                if isinstance(partitions, Partitions)
                else Partitions.from_memory(partitions, sizes)
            )
        self._is_aligned = True


def _is_column_list(argument: Any) -> bool:
    """Return True for a list of distinct strings. A list of class labels has duplicates."""
    return 0 < len(set(get_column_names(argument))) == len(argument)


def _process_partition(
    function: Callable[..., object],
    constants: dict[str, object],
    is_aligned: bool,
    needs_sorting: bool,
    layout: tuple[int, int | None, tuple[int | None, int]],
    X: Partition,
    y: Partition,
    sample_weight: Partition,
    offset: Partition,
    groups: Partition,
    state: object,
) -> object:
    """Apply `function` to a partition's batch. Return None if the partition is empty."""
    index, start, (size, column_count) = layout
    with enter_partition(index, start):
        expected_shape = X.shape[0] if size is None else size, column_count
        if X.shape != expected_shape and (size or X.shape[0]):
            raise ValueError(f"X has the shape {X.shape}, but Dask declared {expected_shape}.")
        if not is_aligned and any(
            len(values) != X.shape[0] for values in _drop_none(y, sample_weight, offset, groups)
        ):
            return _MISALIGNED
        batch = _read_partition((X, y, sample_weight, offset, groups), constants)
        if not (batch and needs_sorting):
            return batch and function(batch._replace(start=start), *_drop_none(state))
        # Sorting gives a disk shuffle the same row order in each pass.
        sorted_batch = _read_partition(sort_rows(X, y, sample_weight, offset, groups), constants)
        assert sorted_batch
        try:
            return function(sorted_batch._replace(start=start), *_drop_none(state))
        except ValueError:
            if getattr(batch.X, "is_numeric", True):
                batch.X.require_finite()  # so that the error gives the row index before sorting
            raise


def _read_partition(values: Sequence[Partition], constants: dict[str, object]) -> Batch | None:
    """Read the partitions of X and of `_ARGUMENT_NAMES`, which are None if constant."""
    others = constants.get("offset", values[3]), constants.get("groups", values[4])
    y, sample_weight = constants.get("y"), constants.get("sample_weight")
    return read_batch(tuple(values[:3]), y, sample_weight, *others)


def _drop_none[Value](*values: Value | None) -> list[Value]:
    return [value for value in values if value is not None]


def _reduce_with_checksum(reducer: BatchReducer, batch: Batch) -> BatchStatistics:
    statistics = reduce_batch(batch, reducer)
    checksums = {batch.start: compute_checksum(batch)}
    return statistics._replace(summary=CheckedSummary(statistics.summary, checksums))


def _reduce_with_state(
    reducer: StatefulReducer, batch: Batch, previous: Any = (None, None)
) -> tuple[BatchStatistics, Any]:
    summary, state = reducer(batch, previous[1])
    return _reduce_with_checksum(lambda _: summary, batch), state


def _get_statistics(pair: tuple[BatchStatistics, object]) -> BatchStatistics:
    return pair and pair[0]


def _merge_statistics(*statistics: Any) -> Any:
    if any(isinstance(item, str) for item in statistics):
        return _MISALIGNED
    with _threading.limit_to_one_thread():
        return (
            reduce(BatchStatistics.merge, present) if (present := _drop_none(*statistics)) else None
        )


def _count_partition_rows(partition: Partition) -> list[int]:
    return [partition.shape[0]]


def _concatenate_lists(*lists: list[int]) -> list[int]:
    return reduce(operator.iadd, lists, [])


def _make_progress_bar() -> AbstractContextManager[object]:
    """Return a progress bar for Dask's local schedulers. A cluster has its dashboard."""
    from tqdm.dask import TqdmCallback  # slow to import

    return TqdmCallback(unit="task")
