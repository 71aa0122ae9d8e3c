"""Validation of X, y and sample_weight, and their conversion to a `DesignMatrix`."""

import os
from typing import Any

import numpy as np

from fastml._data.aliases import ArrayLike, MatrixLike
from fastml._errors import make_too_few_error
from fastml._matrix import FLOAT64, DenseMatrix, DesignMatrix, DeviceMatrix
from fastml._matrix.arrays import Array, get_namespace
from fastml._matrix.weights import check_weights

from .conversion import as_array, as_part
from .device import read_device_array
from .input_types import DEVICE, get_input_type
from .integers import check_narrow_ranges, compute_narrow_ranges, find_large_columns
from .sparse import is_sparse, read_sparse
from .tables import read_table


def _check_not_file(data: object, name: str) -> None:
    """Raise TypeError for a path or a file object, such as a `pyarrow.parquet.ParquetFile`."""
    if isinstance(data, str | bytes | os.PathLike) or hasattr(type(data), "read"):
        raise TypeError(
            f"{name} is a path or a file, {data!r:.200}, and fastml parses no files. Pass a table, "
            'or scan the file: model.fit(polars.scan_parquet(path), "target_column"). '
            "pyarrow.dataset.dataset(path) and duckdb.read_parquet(path) work too."
        )


def _read_dense(data: Any, name: str, *, allow_1d: bool) -> DenseMatrix:
    if type(data) is not np.ndarray:
        if not (isinstance(data, np.ndarray | list | tuple) or get_input_type(data)):
            if (table := read_table(data, name, allow_1d=allow_1d)) is not None:
                check_shape((table.row_count, table.column_count)[: table.ndim], name, allow_1d)
                return table
            if allow_1d and isinstance(data, str):
                raise ValueError(f"{name} is the string {data!r}, but X is not a table.")
            if not (allow_1d or hasattr(data, "shape")):
                _check_not_file(data, name)
        sequence, data = data, as_array(data, name)
        is_promoted = isinstance(sequence, list | tuple) and data.dtype == FLOAT64 and data.size
        if is_promoted and find_large_columns(data[:1].ravel()):
            data = np.array(sequence, object)  # in which `as_part` finds the exact integers
    check_shape(data.shape, name, allow_1d)
    return DenseMatrix(
        [as_part(data if data.ndim == 2 else data[:, None], name)], name, None, data.ndim
    )


def check_shape(shape: tuple[int, ...], name: str, allow_1d: bool) -> None:
    if len(shape) != 2 and not (allow_1d and len(shape) == 1):
        advice = (
            f" Reshape your data: {name}.reshape(-1, 1) for one feature,"
            f" or {name}.reshape(1, -1) for one sample."
        )
        expected = "1-D or 2-D" if allow_1d else "2-D"
        summary = f"Found array with dim {len(shape)}, while dim <= 2 is required"
        if len(shape) < 2:
            summary = f"Expected 2D array, got {'1D' if shape else 'scalar'} array instead"
        raise ValueError(
            f"{summary}: {name} must be {expected}, got shape {shape}." + advice * (len(shape) < 2)
        )
    if 0 in shape:
        raise make_too_few_error("feature" if shape[0] else "sample", shape, 1, name)


def check_length(length: int, row_count: int, name: str) -> None:
    if length != row_count:
        summary = (
            f"Found input variables with inconsistent numbers of samples: {[row_count, length]}."
        )
        if name == "sample_weight":
            summary += f" sample_weight.shape == {(length,)}, expected {(row_count,)}!"
        raise ValueError(f"{summary} X has {row_count} rows, but {name} has {length}.")


def as_device_matrix(array: Array, name: str, *, allow_1d: bool = False) -> DeviceMatrix:
    check_shape(tuple(array.shape), name, allow_1d)
    return read_device_array(array, name)


def as_matrix(
    X: MatrixLike | None,
    name: str = "X",
    *,
    sparse: bool = False,
    device: bool = False,
    is_whole: bool = True,
) -> DesignMatrix:
    """Validate a matrix or table of real numbers, without copying it or searching for NaN.

    `is_whole` is False for a batch or for rows to predict, whose value ranges are not those of the
    whole columns. `sparse` and `device` admit a sparse array and an array on a device.
    """
    if sparse and type(X) is not np.ndarray and is_sparse(X):
        check_shape(X.shape, name, False)
        matrix: DesignMatrix = read_sparse(X, name)
    elif isinstance(X, DesignMatrix):
        return X
    elif device and type(X) is not np.ndarray and get_input_type(X) == DEVICE:
        matrix = as_device_matrix(X, name)
    else:
        matrix = _read_dense(X, name, allow_1d=False)
    if is_whole and (ranges := compute_narrow_ranges(matrix, X)):
        check_narrow_ranges(ranges)
    return matrix


def as_targets(
    y: ArrayLike | None, row_count: int, name: str = "y", *, is_whole: bool = True
) -> DenseMatrix:
    """Validate `y` of shape (row_count,) or (row_count, k). The result's `ndim` tells which."""
    targets = _read_dense(y, name, allow_1d=True)
    check_length(targets.row_count, row_count, name)
    if is_whole and (ranges := compute_narrow_ranges(targets, y)):
        check_narrow_ranges(ranges)
    return targets


def check_device(values: Array, reference: Array, name: str) -> None:
    """Raise TypeError unless `values` are in host memory, or stored like the array `reference`."""
    input_type = get_input_type(values)
    if input_type == DEVICE:
        if get_namespace(values) is get_namespace(reference) and values.device == reference.device:
            return
        input_type = f"of type {type(values).__name__} on {values.device}"
    if input_type:
        raise TypeError(
            f"{name} is {input_type}, but it must be in host memory, or like X of type "
            f"{type(reference).__name__} on {reference.device}."
        )


def as_columns(values: Array, X: DesignMatrix, name: str) -> DesignMatrix:
    """Validate an argument with the rows of X, as `as_targets` does, on the device of X."""
    if not isinstance(X, DeviceMatrix):
        return as_targets(values, X.row_count, name, is_whole=False)
    if not get_input_type(values):
        return X.copy_matrix_to_device(as_targets(values, X.row_count, name, is_whole=False))
    check_device(values, X.reference, name)
    matrix = as_device_matrix(values, name, allow_1d=True)
    check_length(matrix.row_count, X.row_count, name)
    matrix.first_row, matrix.workspace_bytes = X.first_row, X.workspace_bytes
    return matrix


def require_single_target(targets: DesignMatrix) -> None:
    if targets.column_count != 1:
        raise ValueError(
            f"y should be a 1d array, which holds one target, got {targets.column_count} columns."
        )


def require_weight(weight: float | np.bool) -> None:
    """Raise ValueError if the total `weight` is zero."""
    if not weight:
        raise ValueError(
            "Sample weights must contain at least one non-zero number, "
            "but sample_weight has no non-zero weight."
        )


def as_weights(
    sample_weight: ArrayLike | None,
    row_count: int,
    *,
    allow_all_zero: bool = False,
    search: bool = True,
) -> np.ndarray | None:
    """Return `sample_weight` as a contiguous float64 array of finite, nonnegative values.

    With ``search=False``, the caller's first pass over X must check the values.
    """
    if sample_weight is None:
        return None
    if not (
        type(sample_weight) is np.ndarray
        and sample_weight.dtype is FLOAT64
        and sample_weight.shape == (row_count,)
    ):
        if np.isscalar(sample_weight):
            sample_weight = np.full(row_count, sample_weight)
        matrix = as_targets(sample_weight, row_count, "sample_weight", is_whole=False)
        if matrix.ndim != 1:
            raise ValueError(
                "Sample weights must be 1D array or scalar, but sample_weight is not 1-D: shape "
                f"{(row_count, matrix.column_count)}."
            )
        sample_weight = matrix.parts[0][0:row_count][:, 0]
    weights = np.ascontiguousarray(sample_weight, FLOAT64)
    if search:
        check_weights(weights)
    require_weight(allow_all_zero or weights[0] or weights.any())
    return weights
