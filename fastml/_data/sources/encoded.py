"""A source whose batches a fitted `TableSchema` encodes before any reducer reads them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from fastml._data.input_types import EncodedInput
from fastml._matrix import DesignMatrix

from .protocol import Batch, BatchReducer, BatchSource, BatchStatistics, reduce_batch


@dataclass
class EncodedSource:
    """The `BatchSource` of an `EncodedInput`. It can be read again if `source` can."""

    source: Any
    encoded: EncodedInput
    may_have_weights = True  # a dropped row has weight 0

    def __post_init__(self) -> None:
        self.input_type: str = self.source.input_type

    def count_rows(self) -> int:
        return self.source.count_rows()

    def prepare_passes(self) -> Self:
        self.source.prepare_passes()
        return self

    def make_example_matrix(self) -> DesignMatrix:
        return self.encoded.example

    def reduce_batches(self, reducer: BatchReducer) -> BatchStatistics:
        return self.source.reduce_batches(partial(_reduce, self.encoded.encode_batch, reducer))


def map_source(source: BatchSource, function: Callable[[Batch], Batch]) -> Any:
    """Return the source whose reducers receive `function` of each batch."""
    return EncodedSource(source, EncodedInput(None, function, None))


def _reduce(
    encode_batch: Callable[[Batch], Batch], reducer: BatchReducer, batch: Batch
) -> BatchStatistics:
    return reduce_batch(encode_batch(batch), reducer)
