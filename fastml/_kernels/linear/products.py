"""Sums of products of columns, and column sums, in one pass over the rows.

A pass fills one flat float64 array of totals, so passes over different rows merge by addition:

- the sum of each column, then of the weights, then the number of rows of positive weight;
- the sum of absolute values of each column, which tells zeros from underflow;
- the lower triangle of products, in bands of TILE_SIDE columns, each band row after row;
- with classes, the sum of each column, padding, and that of the weights, class after class.
"""

import numpy as np

from ..aliases import FloatArray, IntArray, Pointer
from ..compile import inline_helper, kernel
from ..cpu import L2_BYTES, LINE_BYTES, PANEL_VECTORS, TILE_DEPTH, TILE_SIDE, VECTOR_BYTES
from ..packing import (
    align_pointer,
    get_code_pointer,
    get_panel_row_count,
    load_transposed,
    pack_rows,
    round_up,
    shift_classes,
)
from ..strided_blocks import (
    ADDRESS,
    COLUMN_COUNT,
    COLUMN_STRIDE,
    ROW_STRIDE,
    count_block_bytes,
    get_next_prefetch_range,
)
from ..tile import make_dot_tile
from ..vector import (
    broadcast_scalar,
    get_address,
    get_item_size,
    get_lane_count,
    load,
    multiply_add,
    offset_pointer,
    prefetch,
    select_if_less,
    store,
    sum_lanes,
)

_diagonal_tile = make_dot_tile(TILE_SIDE, triangle=True)
_wide_tile = make_dot_tile(TILE_DEPTH)
_narrow_tile = make_dot_tile(2)

PADDING_COLUMNS = 2 * TILE_SIDE  # the weights or a tile's overhang, then one weighted band
_LANES = VECTOR_BYTES // 8
_TILE_SIZE = TILE_SIDE * TILE_DEPTH
_COLUMN_GROUP_SIZE = L2_BYTES // (PANEL_VECTORS * VECTOR_BYTES) // _TILE_SIZE * _TILE_SIZE
# Up to this count, there are too few tiles to overlap with prefetching the next block.
_MAX_PACK_PREFETCH_COLUMNS = 12
# Columns summed by class at once, limited by the hardware prefetcher's streams.
_CLASS_COLUMNS = 16
_UNPACKED_ROWS = 8  # rows written together, so that both triangles fill whole cache lines
VALID, UNDERFLOWED, CANCELED, NOT_FINITE = range(4)  # status codes, from best to worst


@inline_helper
def _get_band(totals: Pointer, column_count: int, first: int) -> Pointer:
    """Return a pointer to row 0 of the band at column `first`, as if it were stored in full."""
    band_offset = first * (2 * round_up(column_count, TILE_SIDE) - first + TILE_SIDE) // 2
    return offset_pointer(totals, 2 * column_count + 2 + band_offset - first * TILE_SIDE)


def get_block_row_count(column_count: int, row_count: int, dtype: np.dtype) -> int:
    """Return the rows per panel, halved for at most 24 columns so that the panel fits L1."""
    return min(
        get_panel_row_count(dtype) // (2 if column_count <= 24 else 1),
        row_count + -row_count % VECTOR_BYTES,
    )


def allocate_totals(column_count: int, class_count: int) -> np.ndarray:
    """Allocate the totals. `add_products` clears them, since NumPy would release the GIL."""
    padded_column_count = column_count + -column_count % TILE_SIDE
    class_sums = class_count * (column_count + -column_count % _LANES + 1)
    return np.empty(
        2 * column_count
        + 2
        + padded_column_count * (padded_column_count + TILE_SIDE) // 2
        + class_sums
    )


def get_class_totals(
    totals: np.ndarray, column_count: int, class_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the column sums and the weight of each class."""
    table = totals[-class_count * (column_count + -column_count % _LANES + 1) :].reshape(
        class_count, -1
    )
    return table[:, :column_count], table[:, -1].copy()


@inline_helper
def _apply_band_weights(
    band: Pointer, stride: int, padded_row_count: int, weights: Pointer, out: Pointer
) -> None:
    for i in range(0, padded_row_count, get_lane_count(band)):
        weight = load(weights, i)
        for j in range(TILE_SIDE):
            store(out, j * stride + i, load(band, j * stride + i) * weight)


@inline_helper
def _sum_band(
    band: Pointer,
    column_count: int,
    stride: int,
    padded_row_count: int,
    sums: Pointer,
    norms: Pointer,
) -> None:
    lane_count = get_lane_count(band)
    for j in range(column_count):
        plain_sum = absolute_sum = broadcast_scalar(0, band)
        for i in range(j * stride, j * stride + padded_row_count, 4 * lane_count):
            a, b = load(band, i), load(band, i + lane_count)
            c, d = load(band, i + 2 * lane_count), load(band, i + 3 * lane_count)
            plain_sum += (a + b) + (c + d)
            absolute_sum += (abs(a) + abs(b)) + (abs(c) + abs(d))
        sums[j] += sum_lanes(plain_sum)
        norms[j] += sum_lanes(absolute_sum)


@inline_helper
def _sum_weights(weights: Pointer, padded_row_count: int, out: Pointer) -> None:
    """Add the weight sum and positive count to `out`. A negative weight makes the count NaN."""
    weight = positive = broadcast_scalar(0, weights)
    for i in range(0, padded_row_count, 2 * get_lane_count(weights)):
        a, b = load(weights, i), load(weights, i + get_lane_count(weights))
        weight += a + b
        positive += select_if_less(0, a, 1, select_if_less(a, 0, np.nan, 0)) + select_if_less(
            0, b, 1, select_if_less(b, 0, np.nan, 0)
        )
    out[0] += sum_lanes(weight)
    out[1] += sum_lanes(positive)


@inline_helper
def sum_classes(
    panel: Pointer,
    stride: int,
    row_count: int,
    column_count: int,
    weighted: bool,
    codes: IntArray,
    out: Pointer,
) -> None:
    """Add rows, two at a time, to the totals of their classes. Rows past `row_count` are zeros."""
    class_stride, weights = (
        round_up(column_count, _LANES) + 1,
        offset_pointer(panel, column_count * stride),
    )
    for first in range(0, column_count, _CLASS_COLUMNS):
        for i in range(0, row_count, 2):
            a, b = (
                offset_pointer(out, codes[i] * class_stride),
                offset_pointer(out, codes[min(i + 1, row_count - 1)] * class_stride),
            )
            u = np.float64(weights[i]) if weighted else 1.0
            v = np.float64(weights[i + 1]) if weighted else np.float64(i + 1 < row_count)
            for j in range(first, min(first + _CLASS_COLUMNS, column_count), _LANES):
                source = offset_pointer(panel, j * stride + i)
                upper, lower = load_transposed(source, stride * get_item_size(panel), out)
                store(a, j, multiply_add(upper, u, load(a, j)))
                store(b, j, multiply_add(lower, v, load(b, j)))
            if first == 0:
                a[class_stride - 1] += u
                b[class_stride - 1] += v


@inline_helper
def _compute_prefetch_stride(
    blocks: IntArray, column_count: int, block_row_count: int, step_count: int
) -> int:
    """Return the bytes to prefetch per tile step, so that one block's tiles cover the next."""
    byte_count, prefetch_stride = count_block_bytes(blocks, block_row_count), 1
    while (
        prefetch_stride < LINE_BYTES
        and prefetch_stride * step_count * (column_count * column_count // (2 * _TILE_SIZE))
        < byte_count
    ):
        prefetch_stride *= 2
    return prefetch_stride


@inline_helper
def _get_spaced_row_bytes(blocks: IntArray) -> int:
    """Return the row size of the first block if its rows are long and far apart, and else 0."""
    row_bytes = blocks[0, COLUMN_COUNT] * blocks[0, COLUMN_STRIDE]
    return row_bytes if 4 * LINE_BYTES <= row_bytes <= blocks[0, ROW_STRIDE] // 2 else 0


@inline_helper
def _prefetch_rows(blocks: IntArray, start: int, stop: int, row_bytes: int) -> None:
    for row in range(start, stop):
        address = blocks[0, ADDRESS] + row * blocks[0, ROW_STRIDE]
        for line in range(address & -LINE_BYTES, address + row_bytes, LINE_BYTES):
            prefetch(line)


@kernel
def add_products(
    blocks: IntArray,
    start: int,
    stop: int,
    weighted: bool,
    compute_sums: bool,
    codes: int,
    origins: FloatArray,
    workspace: FloatArray,
    block_row_count: int,
    totals: FloatArray,
) -> None:
    """Set `totals` for rows `start` to `stop`, with column sums only if `compute_sums`.

    If `weighted`, the last block holds the weights. `codes` is 0, or the address of the rows' int32
    class codes. `origins` comes from `stack_origins`.
    """
    panel, stride, column_count = (
        align_pointer(workspace),
        workspace.shape[1],
        workspace.shape[0] - 1 - PADDING_COLUMNS,
    )
    for i in range(column_count * stride, (column_count + PADDING_COLUMNS) * stride):
        panel[i] = 0
    for i in range(totals.size):
        totals[i] = 0
    weights = offset_pointer(panel, column_count * stride)
    weighted_band = offset_pointer(weights, TILE_SIDE * stride)
    class_sums = offset_pointer(
        totals, totals.size - (origins.shape[0] - 1) * (round_up(column_count, _LANES) + 1)
    )
    prefetch_stride = _compute_prefetch_stride(
        blocks, column_count, block_row_count, block_row_count // get_lane_count(panel)
    )
    prefetch_distance = block_row_count if column_count <= _MAX_PACK_PREFETCH_COLUMNS else 0
    # A tile prefetches a contiguous range, which would be mostly gaps in a slice such as X[::5].
    spaced_row_bytes = _get_spaced_row_bytes(blocks)
    rows_per_tile = 2 * _TILE_SIZE * block_row_count // (column_count * column_count) + 1

    for row in range(start, stop, block_row_count):
        row_count = min(block_row_count, stop - row)
        padded_row_count = round_up(row_count, 4 * get_lane_count(panel))
        step_count = padded_row_count // get_lane_count(panel)
        pack_rows(
            blocks, row, row_count, padded_row_count, origins, panel, stride, prefetch_distance
        )
        if codes:
            shift_classes(panel, stride, row_count, get_code_pointer(codes, row), origins)
            sum_classes(
                panel,
                stride,
                row_count,
                column_count,
                weighted,
                get_code_pointer(codes, row),
                class_sums,
            )
        if weighted:
            _sum_weights(weights, padded_row_count, offset_pointer(totals, column_count))
        else:
            totals[column_count] += row_count
            totals[column_count + 1] += row_count

        cursor, prefetch_row = (0, 0, 0), row + block_row_count
        # These columns stay in L2, and each band in L1.
        for group_start in range(0, column_count, _COLUMN_GROUP_SIZE):
            group_stop = min(group_start + _COLUMN_GROUP_SIZE, column_count)
            for first in range(0, group_stop, TILE_SIDE):
                band, entries = (
                    offset_pointer(panel, first * stride),
                    _get_band(totals, column_count, first),
                )
                if weighted:
                    _apply_band_weights(band, stride, padded_row_count, weights, weighted_band)
                    band = weighted_band
                if compute_sums and first >= group_start:
                    sums, norms = (
                        offset_pointer(totals, first),
                        offset_pointer(totals, column_count + 2 + first),
                    )
                    _sum_band(
                        band,
                        min(TILE_SIDE, column_count - first),
                        stride,
                        padded_row_count,
                        sums,
                        norms,
                    )
                j = max(first, group_start)
                while j < group_stop:
                    prefetch_address, cursor = get_next_prefetch_range(
                        blocks,
                        row + block_row_count,
                        block_row_count,
                        cursor,
                        prefetch_stride * step_count,
                    )
                    if spaced_row_bytes:
                        prefetch_stop = min(prefetch_row + rows_per_tile, row + 2 * block_row_count)
                        _prefetch_rows(blocks, prefetch_row, prefetch_stop, spaced_row_bytes)
                        prefetch_address, prefetch_row = get_address(band), prefetch_stop
                    right, out = (
                        offset_pointer(panel, j * stride),
                        offset_pointer(entries, j * TILE_SIDE),
                    )
                    if j == first:
                        _diagonal_tile(
                            band, right, stride, step_count, out, prefetch_address, prefetch_stride
                        )
                        j += TILE_SIDE
                    elif group_stop - j == TILE_DEPTH or group_stop - j > TILE_DEPTH + 1:
                        _wide_tile(
                            band, right, stride, step_count, out, prefetch_address, prefetch_stride
                        )
                        j += TILE_DEPTH
                    else:
                        _narrow_tile(
                            band, right, stride, step_count, out, prefetch_address, prefetch_stride
                        )
                        j += 2


@kernel
def unpack_products(totals: FloatArray, center: bool, offset: FloatArray, out: FloatArray) -> None:
    """Write the products in `totals` to `out`, exactly symmetric.

    If `center`, they are centered on the mean, which is written to `offset`.
    """
    column_count, mean = offset.size, offset_pointer(offset, 0)
    for j in range(column_count if center and totals[column_count] else 0):
        mean[j] = totals[j] / totals[column_count]
    sums, entries = offset_pointer(totals, 0), offset_pointer(out, 0)
    for group_start in range(0, column_count, _UNPACKED_ROWS):
        group_stop = min(group_start + _UNPACKED_ROWS, column_count)
        for first in range(0, group_stop, TILE_SIDE):
            band = _get_band(totals, column_count, first)
            for j in range(max(first, group_start), group_stop):
                mean_j, last = mean[j], j - first
                # A fixed count unrolls; the diagonal may repeat.
                for k in range(TILE_SIDE):
                    i = first + min(k, last)
                    value = band[j * TILE_SIDE + i - first] - sums[i] * mean_j
                    entries[i * column_count + j] = entries[j * column_count + i] = value


@kernel
def check_products(
    totals: FloatArray, scatter: FloatArray, min_sum_of_squares: float, max_cancellation: float
) -> int:
    """Return the worst column status, from the sums of squares before and after centering."""
    column_count, status = scatter.shape[0], VALID
    if not totals[column_count] + totals[column_count + 1] < np.inf:
        return NOT_FINITE
    for j in range(column_count):
        first = j - j % TILE_SIDE
        sum_of_squares = _get_band(totals, column_count, first)[j * TILE_SIDE + j - first]
        if not sum_of_squares < np.inf:
            return NOT_FINITE
        if sum_of_squares < min_sum_of_squares:
            if totals[column_count + 2 + j] > 0:
                status = max(status, UNDERFLOWED)
        elif sum_of_squares > max_cancellation * scatter[j, j]:
            status = CANCELED
    return status
