"""The passes of standardization, in which NaN is a missing value and infinity is an error."""

import operator
from functools import singledispatch

import numpy as np

from fastml import _threading
from fastml._errors import make_nonfinite_error
from fastml._kernels import packing
from fastml._kernels.cpu import VECTOR_BYTES
from fastml._kernels.linear import observed
from fastml._kernels.linear import scaling as kernels
from fastml._kernels.linear.scaling import DEVIATIONS, OVERALL_PEAK, PEAK, SQUARES
from fastml._matrix.arrays import Array, convert_dtype
from fastml._matrix.base import DesignMatrix
from fastml._matrix.device import DeviceMatrix
from fastml._matrix.parts import FLOAT64, CSRArrays, make_readonly
from fastml._matrix.sparse import SparseMatrix
from fastml._matrix.statistics import MAX_CANCELLATION
from fastml._matrix.weights import count_positive_weights, select_optional, sum_weights

from .moments import choose_origins

_PANEL_COLUMNS = 1024  # so that a panel and its sums stay in cache
_MAX_PASSES = 6


def compute_observed_moments(X: DesignMatrix, weights: np.ndarray | None) -> np.ndarray:
    """Return each column's total weight, origin, offset and standard deviation, without its NaN.

    The mean is ``origin + offset``. The result has the shape (4, d).
    """
    if isinstance(X, SparseMatrix):
        return _compute_moments(X.canonicalize_indices(), weights, np.zeros(X.column_count))

    def run_task(start: int, stop: int) -> list[np.ndarray]:
        block = X if stop - start == X.column_count else X.slice_columns(start, stop)
        origins = choose_origins(block, weights, None, 1)[0]
        return [_compute_moments(block, weights, np.where(np.isfinite(origins), origins, 0.0))]

    if X.column_count <= _PANEL_COLUMNS or isinstance(X, DeviceMatrix):
        return run_task(0, X.column_count)[0]
    return np.hstack(_threading.run_tasks(run_task, X.column_count, _PANEL_COLUMNS, operator.iadd))


def _compute_moments(
    X: DesignMatrix, weights: np.ndarray | None, origins: np.ndarray
) -> np.ndarray:
    """Repeat the pass while `origins` are far from the means, or the squares are out of range."""
    factors = np.ones(X.column_count)
    for _ in range(_MAX_PASSES):
        sums = np.array(_sum_rows(X, weights, origins, factors), FLOAT64, order="C")
        out = np.empty((6, X.column_count))
        status = observed.convert_sums(sums, origins, factors, MAX_CANCELLATION, out)
        if status == observed.NOT_FINITE:
            require_no_infinity(X)
            raise X.make_magnitude_error(is_overflow=True)
        if status == observed.ACCURATE:
            break
        origins, factors = (out[4], factors) if status == observed.CANCELED else (origins, out[5])
    moments = out[:4]
    if not np.isfinite(moments).all():
        raise X.make_magnitude_error(is_overflow=True, is_weighted=weights is not None)
    return moments


@np.errstate(all="ignore")
def _merge_sums(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    peaks = np.maximum(first[PEAK : OVERALL_PEAK + 1], second[PEAK : OVERALL_PEAK + 1])
    first += second
    first[PEAK : OVERALL_PEAK + 1] = peaks
    return first


@singledispatch
def _sum_rows(
    X: DesignMatrix, weights: np.ndarray | None, origins: np.ndarray, factors: np.ndarray
) -> np.ndarray:
    d, shift = X.column_count, packing.stack_origins(origins[None], FLOAT64, by_class=False)
    block_row_count = min(
        packing.get_streaming_row_count(d + 1, X.is_row_major, FLOAT64), X.row_count + 31 & -32
    )

    def run_task(blocks: np.ndarray, start: int, stop: int) -> np.ndarray:
        panel = packing.allocate_panel(d + 1, block_row_count, FLOAT64)
        lanes = np.zeros((d, OVERALL_PEAK + 1, VECTOR_BYTES // 8))
        kernels.add_observed_sums(
            blocks, start, stop, weights is not None, shift, factors, panel, block_row_count, lanes
        )
        sums = np.empty((OVERALL_PEAK + 1, d))
        observed.reduce_lanes(lanes, sums)
        return sums

    return X.map_blocks(run_task, 0.6 * d, _merge_sums, weights=weights, setup_ns=100 * d)


@_sum_rows.register(SparseMatrix)
@np.errstate(all="ignore")
def _sum_entries(
    X: SparseMatrix, weights: np.ndarray | None, origins: np.ndarray, factors: np.ndarray
) -> np.ndarray:
    def run_task(entries: CSRArrays, span: slice) -> np.ndarray:
        sums = np.zeros((X.column_count, kernels.STORED_COUNT + 1))
        span_weights = make_readonly(select_optional(weights, span))
        kernels.add_observed_entries(entries, span_weights, origins, factors, sums)
        return sums.T

    row_ns = 3 + 3 * X.entries_per_row
    sums = X.map_entries(run_task, row_ns, _merge_sums, setup_ns=200 * X.column_count)
    total, count = sum_weights(weights, X.row_count), count_positive_weights(weights, X.row_count)
    has_zeros = sums[kernels.STORED_COUNT] < count  # exact, unlike a difference of weights
    zero_weights = has_zeros * np.maximum(total - sums[kernels.STORED_WEIGHT], 0.0)
    deviations = has_zeros * -origins
    sums[PEAK] = np.maximum(sums[PEAK], abs(deviations))
    sums[:PEAK] += zero_weights * (deviations * factors) ** np.arange(PEAK)[:, None]
    return sums[: PEAK + 1]


@_sum_rows.register(DeviceMatrix)
@np.errstate(all="ignore")
def _sum_device_rows(
    X: DeviceMatrix, weights: Array, origins: np.ndarray, factors: np.ndarray
) -> np.ndarray:
    xp, parameters = X.xp, X.copy_to_device(np.array([origins, factors]))

    def sum_block(rows: slice) -> Array:
        deviations = X.read_rows(rows) - parameters[0, :]
        overall_peaks = xp.max(xp.where(xp.isnan(deviations), 0.0, xp.abs(deviations)), axis=0)
        terms = xp.astype(~xp.isnan(deviations), xp.float64)
        if weights is not None:
            terms *= weights[rows, None]
        deviations = xp.where(terms > 0, deviations, 0.0)
        peaks = overall_peaks if weights is None else xp.max(xp.abs(deviations), axis=0)
        deviations *= parameters[1, :]
        sums = [xp.sum(terms, axis=0)]
        for _ in DEVIATIONS, SQUARES:
            terms *= deviations
            sums.append(xp.sum(terms, axis=0))
        return xp.stack([*sums, peaks, overall_peaks])

    def merge_sums(first: Array, second: Array) -> Array:
        return xp.concat([(first + second)[:PEAK, :], xp.maximum(first, second)[PEAK:, :]])

    return X.reduce_blocks(sum_block, 36 * X.column_count, merge_sums)


def _scale_device_columns(X: DeviceMatrix, parameters: np.ndarray) -> Array:
    xp, device_parameters, infinity_flags = X.xp, X.copy_to_device(parameters), []
    shift, remainder, tolerance, divisor, factor, offset = xp.unstack(device_parameters)

    def scale_block(rows: slice) -> Array:
        values = X.read_rows(rows)
        infinity_flags.append(xp.any(xp.isinf(values)))
        values = values - shift
        values -= remainder
        if parameters[2].any():
            values = xp.where(xp.abs(values) < tolerance, 0.0, values)
        values /= divisor
        values *= factor
        values += offset
        return convert_dtype(values, X.dtype)

    out = X.concatenate_blocks(scale_block, 26 * X.column_count)
    if xp.any(xp.stack(infinity_flags)):
        require_no_infinity(X)
    return out


def scale_columns(X: DesignMatrix, parameters: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    """Return the kernel `scale_rows` of X, in its dtype and layout, or in place if `out` is X.

    `parameters` has the shape (6, d).
    """
    if parameters.shape != (kernels.OFFSET + 1, X.column_count):
        raise ValueError(f"X has {X.column_count} columns, but {parameters.shape[1]} are expected.")
    if isinstance(X, DeviceMatrix):
        return _scale_device_columns(X, parameters)
    if out is None:
        out = np.empty(X.shape, X.dtype, "C" if X.is_row_major else "F")
    else:
        require_no_infinity(X)  # before anything is overwritten
    target = out.ctypes.data, out.itemsize
    layout = [stride // out.itemsize for stride in out.strides]

    def run_task(blocks: np.ndarray, start: int, stop: int) -> bool:
        return kernels.scale_rows(blocks, start, stop, parameters, *target, np.array([*layout, 0]))

    if not X.map_blocks(run_task, X.column_count, operator.and_, reader=kernels.SCALERS[out.dtype]):
        require_no_infinity(X)
    return out


def require_no_infinity(X: DesignMatrix) -> None:
    """Raise ValueError for the first infinity in X."""
    if isinstance(X, DeviceMatrix):
        return X.require_finite(allow_nan=True)
    for block in X.list_row_blocks():
        if (is_infinite := np.isinf(X.copy_rows(block))).any():
            row, column = np.argwhere(is_infinite)[0].tolist()
            location = f"{X.describe_column(column)}, row {block.start + row}"
            raise make_nonfinite_error(np.inf, location)
