"""Arrays on a GPU as a source of batches. Only summaries are copied to the host."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Self, cast

import numpy as np

from fastml._data.device import encode_device_labels
from fastml._data.input_types import DEVICE, get_input_type
from fastml._data.inputs import (
    as_columns,
    as_device_matrix,
    check_device,
    check_length,
    check_shape,
)
from fastml._data.labels import encode_labels
from fastml._errors import make_device_error
from fastml._matrix import (
    DenseMatrix,
    DesignMatrix,
    DeviceMatrix,
    get_epsilon,
    make_dtype_with_epsilon,
)
from fastml._matrix.arrays import Array

from .protocol import Batch, BatchReducer, BatchStatistics, reduce_batch

_VECTOR_COUNT = 12  # of float64 values for each row and target, which a reducer may allocate


class DeviceBatch(Batch):
    """A batch whose X, targets, weights and class codes are read on the device."""

    X: DeviceMatrix

    def get_host_matrix(self) -> DesignMatrix:
        raise make_device_error()

    def get_query(self) -> DeviceMatrix:
        """Return X, marked as float64 so that a score does not include rounded predictions."""
        parts = [
            replace(part, dtype=make_dtype_with_epsilon(get_epsilon(part.dtype)))
            for part in self.X.device_parts
        ]
        return self.X._with_parts(parts, self.X.arguments)

    def read_weights(self) -> Array:
        if self.sample_weight is None:
            return None
        matrix = as_columns(self.sample_weight, self.X, "sample_weight")
        if matrix.ndim != 1:
            raise ValueError(f"sample_weight must be 1-D, got {matrix.column_count} column(s).")
        weights, xp = matrix.read_vector(), matrix.xp
        if not xp.all((weights >= 0) & (weights < np.inf)):
            matrix.require_finite()
            minimum, row = float(xp.min(weights)), self.start + int(xp.argmin(weights))
            raise ValueError(f"Negative values in sample_weight: {minimum} in row {row}.")
        return weights

    def read_labels(self, name: str = "y") -> tuple[np.ndarray, Array]:
        if not get_input_type(y := self.require_y()):
            classes, codes = encode_labels(y, self.X.row_count, name)
            return classes, self.X.copy_to_device(codes)
        if y.shape[1:] not in ((), (1,)):
            raise ValueError(f"y should be a 1d array of labels, got {y.shape[1]} columns.")
        return encode_device_labels(cast(DeviceMatrix, as_columns(y, self.X, name)))


class DeviceSource:
    """The `BatchSource` of a device array. The other arguments may be on the host.

    `DeviceMatrix` bounds its own temporary arrays, so X is one batch unless the reducer needs
    float64 values for each row: weights, predictions, derivatives, or a copy of a host argument.
    """

    input_type = DEVICE

    def __init__(
        self, X: Array, y: Array, sample_weight: Array, is_whole: bool = True, offset: Array = None
    ) -> None:
        self._table, self._X, self._arguments = X, as_device_matrix(X, "X"), []
        self.may_have_weights = sample_weight is not None
        for name, array in {"y": y, "sample_weight": sample_weight, "offset": offset}.items():
            if name != "y" and np.isscalar(array) and not isinstance(array, str):
                array = np.broadcast_to(np.asarray(array), X.shape[0])
            if array is not None:
                check_device(array, X, name)
                check_shape(shape := tuple(np.shape(array)), name, True)
                check_length(shape[0], X.shape[0], name)
            self._arguments.append(array)
        has_vectors = self.may_have_weights or not (y is None or get_input_type(y))
        self._is_one_batch = is_whole and not has_vectors

    def count_rows(self) -> int:
        return self._X.row_count

    def prepare_passes(self) -> Self:
        self._is_one_batch = False
        return self

    def make_example_matrix(self) -> DesignMatrix:
        return DenseMatrix([np.zeros((1, self._X.column_count), self._X.device_parts[0].dtype)])

    def _iterate_batches(self) -> Iterator[DeviceBatch]:
        if self._is_one_batch:
            yield DeviceBatch(self._X, self._arguments[0], table=self._table)
            return
        target_count = (*np.shape(self._arguments[0]), 1, 1)[1]
        for rows in self._X.split_rows(8 * _VECTOR_COUNT * target_count):
            y, weights, offset = (_slice_rows(array, rows) for array in self._arguments)
            X, table = self._X.slice_rows(rows.start, rows.stop), self._table[rows, ...]
            yield DeviceBatch(X, y, weights, rows.start, table=table, offset=offset)

    def reduce_batches(self, reducer: BatchReducer) -> BatchStatistics:
        results = (reduce_batch(batch, reducer) for batch in self._iterate_batches())
        return reduce(BatchStatistics.merge, results)


def _slice_rows(array: Array, rows: slice) -> Array:
    if get_input_type(array):
        return array[rows, ...]
    indexer: Array = getattr(array, "iloc", array)
    return None if array is None else indexer[rows]
