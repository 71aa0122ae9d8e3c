"""The scatter matrix of a `DeviceMatrix`, from batched matrix products.

As on the host, the rows are shifted by the median of a sample, and the pass is repeated from the
mean if the sums cancel. A shift writes a copy of each block, so columns near zero are not shifted.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from fastml._matrix.arrays import (
    Array,
    convert_dtype,
    copy_array_to_host,
    copy_arrays_to_host,
    get_namespace,
)
from fastml._matrix.parts import FLOAT32, FLOAT64
from fastml._matrix.passes.moments import require_scatter_memory
from fastml._matrix.statistics import MAX_CANCELLATION, MIN_MEAN_SQUARE, ClassMoments
from fastml._matrix.weights import count_positive_weights, select_optional

if TYPE_CHECKING:
    from .matrix import DeviceMatrix

MIN_FLOAT32_VALUES = 2**22  # below this, launching the operations takes longer than running them
_SAMPLE_SIZE = 33
_MAX_UNSHIFTED_MEDIAN = 1.25  # in interquartile ranges
_PANEL_COLUMNS = 256  # the products below the diagonal are skipped in steps of this many columns
_MAX_PASSES = 6


def compute_sample_quartiles(X: "DeviceMatrix", weights: Array) -> np.ndarray:
    """Return the (3, d) quartiles of a few rows of positive weight from all over X."""
    xp, size = X.xp, min(_SAMPLE_SIZE, X.row_count)
    step = X.row_count // size - 1 | 1  # odd, against cycles
    indices = xp.arange(0, size * step, step, device=X.device)
    if weights is not None:
        indices = indices + xp.argmax(xp.reshape(weights[: size * step], (size, step)), axis=1)
        indices = xp.where(xp.take(weights, indices) > 0, indices, xp.argmax(weights))
    sample = xp.sort(X.read_rows(indices), axis=0, stable=False)
    if size < _SAMPLE_SIZE:
        return copy_array_to_host(sample[size // 2, :]) * np.ones((3, 1))
    return copy_array_to_host(sample[size // 4 : size - 1 : size // 4, :])


def mark_classes(values: Array, codes: Array, class_count: int) -> Array:
    """Return the (n, class_count) indicators of `codes`, in the dtype of `values`."""
    xp, device = get_namespace(values), values.device
    if codes is None:
        return xp.ones((values.shape[0], 1), dtype=values.dtype, device=device)
    classes = xp.arange(class_count, dtype=codes.dtype, device=device)
    return xp.astype(codes[:, None] == classes, values.dtype)


def _get_group_size(column_count: int) -> int:
    """Return the number of rows whose products are summed before the float64 totals.

    It bounds the rounding error in float32. The groups also give a narrow product, which has one
    output tile, a task for each multiprocessor.
    """
    return 256 if column_count <= 64 else 1024


def _multiply_columns(left: Array, right: Array, group_size: int) -> Array:
    """Return ``left.T @ right`` in float64. The row count is a multiple of `group_size`."""
    xp = get_namespace(left)
    left, right = (xp.reshape(a, (-1, group_size, a.shape[1])) for a in (left, right))
    return xp.sum(left.mT @ right, axis=0, dtype=xp.float64)


def _is_multiplied_in_place(array: Array) -> bool:
    """Return True for a contiguous PyTorch tensor. Other batched products may copy both factors."""
    return hasattr(array, "is_contiguous") and array.is_contiguous()


def _list_products(first: Array, others: Array) -> Iterator[tuple[int, int, Array, Array]]:
    """Yield the row, column and factors of each block of one triangle of the joint Gram matrix.

    CuPy copies the transposed factor, so that is the narrower one.
    """
    d = first.shape[1]
    for j in range(0, d, _PANEL_COLUMNS):
        yield j, j, first[:, j : min(j + _PANEL_COLUMNS, d)], first[:, j:]
    yield d, 0, others, first
    yield d, d, others, others


def _sum_products(
    X: "DeviceMatrix", weights: Array, codes: Array, origins: np.ndarray, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the Gram matrix of ``X - origins[codes]``, and each class's sums and weight."""
    xp, (k, d), parts = X.xp, origins.shape, X.device_parts
    bounds = list(accumulate((part.shape[1] for part in parts), initial=0))
    is_uniform, group_size = bool((origins == origins[0]).all()), _get_group_size(d)
    shifts = [
        X.copy_to_device(shift.astype(dtype)) if shift.any() else None
        for shift in np.split(origins[:1] if is_uniform else origins, bounds[1:-1], axis=1)
    ]
    totals: dict[tuple[int, int], Array] = {}

    def read_part(index: int, rows: slice) -> Array:
        values = convert_dtype(parts[index][rows], dtype)
        if shifts[index] is None:
            return values
        return values - X.select_origins(shifts[index], None if is_uniform else codes[rows])

    def add_block(rows: slice) -> None:
        first, *rest = (read_part(index, rows) for index in range(len(parts)))
        others = mark_classes(first, select_optional(codes, rows), k)
        others = xp.concat([*rest, others], axis=1) if rest else others
        if weights is not None:
            sqrt_weights = xp.sqrt(weights[rows])[:, None]
            first, others = first * sqrt_weights, others * sqrt_weights
        size = min(group_size, rows.stop - rows.start)
        for row, column, left, right in _list_products(first, others):
            product = _multiply_columns(left, right, size)
            key = row, column
            totals[key] = totals[key] + product if key in totals else product

    is_converted = X.reference.dtype != getattr(xp, dtype.name)
    copy_count = is_converted + (shifts[0] is not None) + (weights is not None)
    copy_count += 0 if _is_multiplied_in_place(X.reference) else 2
    product_bytes = 12 * max(min(d, _PANEL_COLUMNS) * d, (d - bounds[1] + k) * (d + k)) / group_size
    row_bytes = dtype.itemsize * ((copy_count + (not is_uniform)) * d + 3 * (d - bounds[1] + k))
    for rows in X.split_rows(row_bytes + product_bytes):
        middle = rows.stop - (rows.stop - rows.start) % group_size
        for start, stop in (rows.start, middle), (middle, rows.stop):
            if start < stop:
                add_block(slice(start, stop))
    gram = np.zeros((d + k, d + k))
    for (row, column), block in zip(totals, copy_arrays_to_host([*totals.values()]), strict=True):
        gram[row : row + len(block), column : column + block.shape[1]] = block
    gram[: bounds[1], bounds[1] :] = gram[bounds[1] :, : bounds[1]].T
    products = np.triu(gram[:d, :d])
    return products + np.triu(products, 1).T, gram[:d, d:].T, gram.diagonal()[d:].copy()


def _has_deviations(
    X: "DeviceMatrix", weights: Array, codes: Array, origins: np.ndarray, is_selected: np.ndarray
) -> bool:
    """Return True if a selected column differs from its origin in a row of positive weight."""
    xp, selected = X.xp, X.select_columns(np.flatnonzero(is_selected))
    device_origins = X.copy_to_device(origins[:, is_selected])

    def check_block(rows: slice) -> Array:
        expected = X.select_origins(device_origins, select_optional(codes, rows))
        is_different = selected.read_rows(rows) != expected
        return xp.any(is_different if weights is None else is_different & (weights[rows, None] > 0))

    return bool(X.reduce_blocks(check_block, 32 * selected.column_count, xp.logical_or))


def _choose_shift(X: "DeviceMatrix", weights: Array) -> np.ndarray:
    """Return the median of a sample, or zeros for a part whose columns are all near zero."""
    lower, median, upper = compute_sample_quartiles(X, weights)
    is_near_zero, stop = abs(median) <= _MAX_UNSHIFTED_MEDIAN * (upper - lower), 0
    for part in X.device_parts:
        start, stop = stop, stop + part.shape[1]
        if is_near_zero[start:stop].all():
            median[start:stop] = 0.0
    return median


@np.errstate(all="ignore")
def compute_moments(
    X: "DeviceMatrix",
    weights: Array,
    codes: Array,
    class_count: int,
    center: bool,
    allow_float32: bool,
    allow_underflow: bool,
    origins: np.ndarray | None = None,
) -> ClassMoments:
    """Implement `DesignMatrix.compute_moments`. `origins` are points near the class means."""
    require_scatter_memory((d := X.column_count) + class_count)
    if origins is None:
        origins = np.tile(_choose_shift(X, weights) if center else np.zeros(d), (class_count, 1))
    is_float32 = allow_float32 and weights is None and X.can_multiply_in_float32()
    dtype = FLOAT32 if is_float32 else FLOAT64
    for remaining_passes in reversed(range(_MAX_PASSES)):
        origins = origins.astype(dtype).astype(FLOAT64)
        scatter, sums, counts = _sum_products(X, weights, codes, origins, dtype)
        squares = scatter.diagonal().copy()
        offsets = sums / np.where(counts > 0, counts, 1)[:, None] * center
        weighted_offsets = offsets * np.sqrt(counts)[:, None]
        scatter -= weighted_offsets.T @ weighted_offsets
        is_tiny = squares < MIN_MEAN_SQUARE[dtype] * X.row_count
        if is_overflow := not np.isfinite(squares.sum() + counts.sum()):
            X.require_finite()
        elif remaining_passes and (squares > MAX_CANCELLATION * scatter.diagonal())[~is_tiny].any():
            origins = origins + offsets
            if remaining_passes < _MAX_PASSES - 1:  # float32 may not resolve the means
                dtype = FLOAT64
            continue
        elif (allow_underflow and dtype == FLOAT64) or not (
            is_tiny.any() and _has_deviations(X, weights, codes, origins, is_tiny)
        ):
            break
        if dtype == FLOAT64:
            raise X.make_magnitude_error(is_overflow=is_overflow, is_weighted=weights is not None)
        dtype = FLOAT64
    means = origins + offsets  # a zero origin would hide the magnitude from the rank rule
    # Equal terms, as from a column of two values, round alike: their error grows linearly.
    precision = 2.0**-52 if dtype == FLOAT64 else 2.0**-29 * _get_group_size(d)
    return ClassMoments(
        scatter,
        counts,
        means,
        offsets - (means - origins),
        precision,
        count_positive_weights(weights, X.row_count),
        None if center else sums.sum(axis=0),
    )
