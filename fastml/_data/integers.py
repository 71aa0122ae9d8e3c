"""Detection of integer columns whose variation is lost in the conversion to float64."""

import math
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np

from fastml._data.aliases import SparseArray
from fastml._matrix import ComputedColumns, DesignMatrix, DeviceMatrix, Part
from fastml._matrix.arrays import copy_array_to_host, copy_arrays_to_host

from .sparse import is_sparse

# Rounding to float64 may change a value by at most about 1e-6 of its column's range.
_MIN_RANGE_ULPS = 2**19
# A column that fails that test has no value of smaller magnitude, so its first row is a filter.
_LARGE_MAGNITUDE = 2**53 - 2 * _MIN_RANGE_ULPS

type Range = tuple[int, int]  # the minimum and maximum
type IntegerRanges = dict[str, Range]  # by column description


@dataclass(frozen=True)
class RoundedColumns(ComputedColumns):
    """Columns converted to float64, with the exact `ranges` of the large integer ones."""

    ranges: dict[int, Range] = field(default_factory=dict)


def find_large_columns(row: np.ndarray) -> list[int]:
    """Return the indices of the values in `row` near or above 2**53 in magnitude."""
    return (np.abs(row, dtype=np.float64) > _LARGE_MAGNITUDE).nonzero()[0].tolist()


def is_wide_range(minimum: int, maximum: int) -> bool:
    """Return True if float64 resolves the variation from `minimum` to `maximum`."""
    return maximum - minimum >= _MIN_RANGE_ULPS * math.ulp(max(-minimum, maximum))


def _scan_ranges(part: Part, indices: list[int], blocks: list[slice]) -> dict[int, Range]:
    """Return the ranges of those columns that are not wide. Each is read until it is wide."""
    ranges = dict.fromkeys(indices, (2**64, -(2**64)))
    for block in blocks:
        values = part[block][:, list(ranges)]
        extremes = zip(values.min(axis=0).tolist(), values.max(axis=0).tolist(), strict=True)
        merged = map(merge_range, ranges.values(), extremes)
        ranges = {
            j: bounds
            for j, bounds in zip(ranges, merged, strict=True)
            if not is_wide_range(*bounds)
        }
        if not ranges:
            break
    return ranges


def merge_range(first: Range, second: Range) -> Range:
    return min(first[0], second[0]), max(first[1], second[1])


def attach_narrow_ranges(values: np.ndarray, objects: np.ndarray) -> Part:
    """Return `values`, the float64 copy of `objects`, with any narrow integer ranges attached."""
    ranges = {}
    for index in find_large_columns(values[:1].ravel()):
        column = objects[:, index]
        if all(issubclass(cls, Integral) for cls in set(map(type, column))):
            bounds = min(map(int, column)), max(map(int, column))
            if not is_wide_range(*bounds):
                ranges[index] = bounds
    return RoundedColumns(values.__getitem__, values.shape, ranges=ranges) if ranges else values


def _is_64_bit_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8


def _compute_sparse_ranges(X: DesignMatrix, original: SparseArray) -> IntegerRanges:
    if not (indices := find_large_columns(X.copy_rows(slice(0, 1))[0])):
        return {}
    columns = original.tocsc()[:, indices]
    minima, maxima = (v.toarray().ravel().tolist() for v in (columns.min(0), columns.max(0)))
    return {
        X.describe_column(index): (minimum, maximum)
        for index, minimum, maximum in zip(indices, minima, maxima, strict=True)
        if not is_wide_range(minimum, maximum)
    }


def _compute_device_ranges(X: DeviceMatrix) -> IntegerRanges:
    xp, part, ranges = X.xp, X.device_parts[0], {}
    first_row = part[0:1]
    if first_row.dtype not in (xp.int64, xp.uint64):
        return {}
    if indices := find_large_columns(copy_array_to_host(first_row)[0]):
        # PyTorch cannot reduce uint64. Its cast wraps; flipping the sign bit restores the order.
        sign_bit = -(2**63) if first_row.dtype == xp.uint64 else 0
        extremes = []
        for rows in X.split_rows(16 * X.column_count):
            values = xp.astype(part[rows], xp.int64) ^ sign_bit
            extremes += [xp.min(values, axis=0), xp.max(values, axis=0)]
        columns = np.transpose(copy_arrays_to_host(extremes))
        for index in indices:
            bounds = int(columns[index].min()) - sign_bit, int(columns[index].max()) - sign_bit
            if not is_wide_range(*bounds):
                ranges[X.describe_column(index)] = bounds
    return ranges


def compute_narrow_ranges(X: DesignMatrix, original: object) -> IntegerRanges:
    """Return the ranges of the large integer columns that are not wide. X is from `original`."""
    if type(original) is np.ndarray:
        if original.dtype.kind == "f":
            return {}
    elif is_sparse(original):  # X has its values in floating point
        return _compute_sparse_ranges(X, original) if _is_64_bit_integer(original.dtype) else {}
    if isinstance(X, DeviceMatrix):
        return _compute_device_ranges(X)
    ranges, offset = {}, 0
    for part in X.parts:
        part_ranges = part.ranges if isinstance(part, RoundedColumns) else {}
        if _is_64_bit_integer(part.dtype) and (indices := find_large_columns(part[0:1][0])):
            part_ranges = _scan_ranges(part, indices, X.list_row_blocks())
        for index, bounds in part_ranges.items():
            ranges[X.describe_column(offset + index)] = bounds
        offset += part.shape[1]
    return ranges


def merge_narrow_ranges(first: IntegerRanges, second: IntegerRanges) -> IntegerRanges:
    """Combine the ranges of two batches. A column that is wide in either is wide in both."""
    return {key: merge_range(first[key], second[key]) for key in first if key in second}


def check_narrow_ranges(ranges: IntegerRanges | None) -> None:
    """Raise ValueError if float64 cannot resolve the variation of a whole column."""
    for column, (minimum, maximum) in (ranges or {}).items():
        magnitude = max(-minimum, maximum)
        if magnitude > 2**53 and minimum < maximum and not is_wide_range(minimum, maximum):
            raise ValueError(
                f"The integers of {column} range from {minimum} to {maximum}, where float64 "
                f"rounds to multiples of {math.ulp(magnitude):.0f}. Subtract an offset such as "
                f"{minimum}, or convert them to float64 to accept the rounding."
            )
