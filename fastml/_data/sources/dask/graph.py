"""Task graphs with one task per partition, and a tree reduction of their results."""

import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, DataNode, Task, TaskRef
from dask.typing import Key

from fastml import _threading
from fastml._data.aliases import PandasFrame, PandasSeries
from fastml._data.sources.stream import locate_batch_errors
from fastml._matrix.arrays import Array

if TYPE_CHECKING:
    import dask.dataframe as dd
FAN_IN = 8  # a task costs Dask more than merging two summaries does

type DaskCollection = da.Array | dd.DataFrame | dd.Series
type Partition = PandasFrame | PandasSeries | Array


def is_dataframe(collection: object) -> bool:
    return hasattr(type(collection), "divisions")


def check_collection(collection: DaskCollection, name: str, ndims: tuple[int, ...]) -> None:
    """Raise unless `collection` is a Dask array or DataFrame whose `ndim` is in `ndims`."""
    if not (isinstance(collection, da.Array) or is_dataframe(collection)):
        raise TypeError(
            f"{name} is a {type(collection).__name__}; of Dask's collections, only arrays and "
            "DataFrames hold rows."
        )
    if collection.ndim not in ndims:
        expected = " or ".join(f"{ndim}-D" for ndim in ndims)
        raise ValueError(f"{name} must be {expected}, got a {collection.ndim}-D Dask collection.")


def count_columns(X: DaskCollection) -> int:
    column_count = len(X.columns) if is_dataframe(X) else X.shape[1]
    if math.isnan(column_count):
        raise ValueError("X has an unknown number of columns; call its compute_chunk_sizes().")
    return int(column_count)


@contextmanager
def enter_partition(index: int, start: int | None) -> Iterator[None]:
    """Use one thread, since Dask runs a task per core, and add the partition `index` to errors."""
    with _threading.limit_to_one_thread(), locate_batch_errors(index, start, "partition"):
        yield


class Partitions(NamedTuple):
    """The graph key of one value per partition, and the row count of each if known."""

    graph: HighLevelGraph
    keys: list[Key]
    sizes: list[int] | None = None

    @staticmethod
    def from_array(collection: da.Array) -> "Partitions":
        """Return the row partitions of an array, each with all columns."""
        array = collection.rechunk({1: -1}) if collection.ndim == 2 else collection
        keys = [(array.name, i) + (0,) * (array.ndim - 1) for i in range(array.numblocks[0])]
        are_sizes_known = not math.isnan(array.shape[0])
        return Partitions(
            array.dask, keys, list(map(int, array.chunks[0])) if are_sizes_known else None
        )

    @staticmethod
    def from_memory(values: Partition, sizes: list[int]) -> "Partitions":
        """Split an in-memory array or table into partitions with `sizes` rows."""
        layer, bounds = GraphLayer("cut"), pairwise([0, *accumulate(sizes)])
        return layer.make_partitions(
            [layer.add_value(_slice_rows(a, b, values)) for a, b in bounds], sizes
        )

    @property
    def starts(self) -> Sequence[int | None]:
        """The index of each partition's first row, or None where unknown."""
        if self.sizes is None:
            return [None] * len(self.keys)
        return [0, *accumulate(self.sizes[:-1])]

    def repartition(self, sizes: list[int]) -> "Partitions":
        """Return the same rows in partitions with `sizes` rows, sliced on the workers."""
        assert self.sizes is not None
        if sizes == self.sizes:
            return self
        layer, offsets, keys = GraphLayer("recut", self), np.cumsum([0, *self.sizes]), []
        for a, b in pairwise([0, *accumulate(sizes)]):
            overlapping = range(offsets.searchsorted(a, "right") - 1, offsets.searchsorted(b))
            slices = [
                layer.add_task(
                    partial(_slice_rows, max(a - offsets[k], 0), b - offsets[k]), self.keys[k]
                )
                for k in overlapping
                if self.sizes[k]
            ]
            keys.append(
                layer.add_task(_concatenate_rows, *slices) if a < b else layer.add_value(())
            )
        return layer.make_partitions(keys, sizes)

    def reduce_tree(self, merge: Callable[..., object]) -> "Partitions":
        """Merge all values in a tree whose shape depends only on the partition count."""
        layer, keys = GraphLayer("merge", self), self.keys
        while len(keys) > 1:
            keys = [
                layer.add_task(merge, *keys[i : i + FAN_IN]) for i in range(0, len(keys), FAN_IN)
            ]
        return layer.make_partitions(keys)

    def compute(self) -> Any:
        """Compute the single value. Task fusion reduces a partition on the worker that loads it."""
        (key,) = self.keys
        return Delayed(key, da.optimize(self.graph, [key])).compute(optimize_graph=False)

    def to_array(self, chunks: tuple[tuple[float, ...], ...], meta: np.ndarray) -> da.Array:
        """Return the values as the blocks of an array that is chunked along axis 0 only."""
        layer = GraphLayer("rows", self)
        for i, key in enumerate(self.keys):
            block = (layer.name, i) + (0,) * (len(chunks) - 1)
            layer.tasks[block] = Alias(block, key)
        return da.Array(layer.make_partitions([]).graph, layer.name, chunks, meta=meta)

    def persist(self) -> "Partitions":
        """Compute the values and keep them on the workers, which can recompute lost ones."""
        persisted = self.to_array(((1,) * len(self.keys),), np.empty(0, object)).persist()
        return Partitions.from_array(persisted)._replace(sizes=self.sizes)


class GraphLayer:
    """New tasks that depend on `inputs`. One layer for all partitions keeps the graph small."""

    def __init__(self, label: str, *inputs: Partitions) -> None:
        self.name, self.tasks = f"fastml_{label}-{uuid.uuid4().hex}", dict[Key, object]()
        self._input_graphs = [partitions.graph for partitions in inputs]

    def add_task(self, function: Callable[..., object], *keys: Key) -> Key:
        """Add a call of `function` on the values of `keys`, and return its key."""
        key = self.name, len(self.tasks)
        self.tasks[key] = Task(
            key, function, *(input_key and TaskRef(input_key) for input_key in keys)
        )
        return key

    def add_value(self, value: object) -> Key:
        """Add a value, and return its key."""
        key = self.name, len(self.tasks)
        self.tasks[key] = DataNode(key, value)
        return key

    def make_partitions(self, keys: list[Key], sizes: list[int] | None = None) -> Partitions:
        inputs = HighLevelGraph.merge(*self._input_graphs)
        layers = {**inputs.layers, self.name: self.tasks}
        graph = HighLevelGraph(layers, {**inputs.dependencies, self.name: set(inputs.layers)})
        return Partitions(graph, keys, sizes)


def _slice_rows(start: int, stop: int, values: Any) -> Partition:
    return getattr(values, "iloc", values)[start:stop]


def _concatenate_rows(*blocks: Partition) -> Partition:
    if len(blocks) == 1:
        return blocks[0]
    if hasattr(blocks[0], "iloc"):
        import pandas as pd  # arrays need no pandas

        return pd.concat(blocks)
    return (np.ma if np.ma.isMaskedArray(blocks[0]) else np).concatenate(blocks)
