"""Packing: copy a block of rows, of any dtype and layout, into a shifted, aligned panel.

A panel is column-major, with columns `stride` elements apart. Kernels therefore vectorize across
rows, and use every lane for any column count.
"""

import numpy as np
from numba import types

from .aliases import FloatArray, IntArray, IRValue, NumbaType, Pointer
from .compile import inline_helper, kernel
from .cpu import L1_BYTES, LINE_BYTES, PANEL_VECTORS, TILE_SIDE, VECTOR_BYTES
from .strided_blocks import make_reader, read_block
from .vector import (
    I64,
    Emitter,
    VectorType,
    cast_to_pointer,
    get_address,
    get_item_size,
    get_lane_count,
    load,
    load_as,
    offset_pointer,
    prefetch,
    primitive,
    store,
)

_INT32 = np.zeros(1, np.int32)


def _get_transposed_type(*argument_types: NumbaType) -> NumbaType:
    dtype = argument_types[-1].dtype
    return types.UniTuple(VectorType(dtype), 128 // dtype.bitwidth)


def _emit_transpose(emitter: Emitter, source: IRValue, offsets: list[IRValue]) -> IRValue:
    """Load 128 bits of columns at each of the byte `offsets`, as one vector per column.

    Rows are concatenated in 128-bit groups, so that only fast in-group shuffles are needed.
    """
    builder, vector, group_size = emitter.builder, emitter.result.dtype, emitter.result.count
    base = builder.ptrtoint(source, I64)
    rows = [
        emitter.load(builder.inttoptr(builder.add(base, offset), source.type), I64(0), group_size)
        for offset in offsets
    ]
    while len(rows) > group_size:
        half = len(rows) // 2
        pairs = [(i // group_size * 2 * group_size + i % group_size) for i in range(half)]
        rows = [
            emitter.shuffle(rows[i], rows[i + group_size], range(2 * rows[i].type.count))
            for i in pairs
        ]
    rows = [emitter.convert(row, emitter.types[0].dtype, vector.dtype) for row in rows]
    for _ in range(group_size.bit_length() - 1):
        rows = [
            emitter.shuffle(
                rows[i // 2],
                rows[i // 2 + group_size // 2],
                (
                    k
                    - k % group_size
                    + k % group_size // 2
                    + i % 2 * group_size // 2
                    + k % 2 * vector.lane_count
                    for k in range(vector.lane_count)
                ),
            )
            for i in range(group_size)
        ]
    return emitter.context.make_tuple(builder, emitter.result, rows)


@primitive(_get_transposed_type)
def load_transposed(
    emitter: Emitter, source: IRValue, row_stride: IRValue, _like: IRValue
) -> IRValue:
    """Load one row per lane of 2 (float64) or 4 (float32) columns, as a vector per column."""
    lane_indices = range(emitter.result.dtype.lane_count)
    return _emit_transpose(
        emitter, source, [emitter.builder.mul(row_stride, I64(i)) for i in lane_indices]
    )


@primitive(_get_transposed_type)
def gather_transposed(
    emitter: Emitter, source: IRValue, row_stride: IRValue, row_indices: IRValue, _like: IRValue
) -> IRValue:
    """Like `load_transposed`, for the rows at the int32 `row_indices`."""
    builder = emitter.builder
    indices = [
        builder.load(builder.gep(row_indices, [I64(i)]))
        for i in range(emitter.result.dtype.lane_count)
    ]
    return _emit_transpose(
        emitter, source, [builder.mul(row_stride, builder.sext(row, I64)) for row in indices]
    )


def _pack_block(
    source: FloatArray,
    row_stride: int,
    column_stride: int,
    row_count: int,
    column_count: int,
    shift: Pointer,
    panel: Pointer,
    stride: int,
    prefetch_distance: int,
) -> None:
    """Set ``panel[j * stride + i] = source[i, j] - shift[j]``.

    `prefetch_distance` is measured in rows.
    """
    base, lane_count, group_size = (
        get_address(source),
        get_lane_count(panel),
        16 // get_item_size(panel),
    )
    vector_stop = row_count - row_count % (2 * lane_count)
    if row_stride == get_item_size(source):
        for j in range(column_count):
            column, origin = cast_to_pointer(base + j * column_stride, source), shift[j]
            for i in range(0, vector_stop, 2 * lane_count):
                prefetch(get_address(offset_pointer(column, prefetch_distance + i)))
                store(panel, j * stride + i, load_as(column, i, panel) - origin)
                store(
                    panel,
                    j * stride + i + lane_count,
                    load_as(column, i + lane_count, panel) - origin,
                )
    elif column_stride == get_item_size(source) and column_count >= group_size:
        for i in range(0, vector_stop, 2 * lane_count):
            upper = cast_to_pointer(base + i * row_stride, source)
            lower = cast_to_pointer(base + (i + lane_count) * row_stride, source)
            prefetch_address, j = base + (i + prefetch_distance) * row_stride, 0
            while True:
                if prefetch_distance:
                    prefetch(prefetch_address + 2 * j * lane_count * get_item_size(source))
                    prefetch(
                        prefetch_address + 2 * j * lane_count * get_item_size(source) + LINE_BYTES
                    )
                first = load_transposed(offset_pointer(upper, j), row_stride, panel)
                second = load_transposed(offset_pointer(lower, j), row_stride, panel)
                for k in range(group_size):
                    origin = shift[j + k]
                    store(panel, (j + k) * stride + i, first[k] - origin)
                    store(panel, (j + k) * stride + i + lane_count, second[k] - origin)
                if j + group_size == column_count:
                    break
                # The last group overlaps the previous one.
                j = min(j + group_size, column_count - group_size)
    else:
        vector_stop = 0
    for i in range(vector_stop, row_count):
        for j in range(column_count):
            value = cast_to_pointer(base + i * row_stride + j * column_stride, source)[0]
            panel[j * stride + i] = value - shift[j]


PACKERS = {
    np.dtype(float_type.name): make_reader(
        _pack_block, *[types.CPointer(float_type)] * 2, types.int64, types.int64
    )
    for float_type in (types.float32, types.float64)
}


def get_panel_row_count(dtype: np.dtype) -> int:
    """Return the number of rows in a full panel."""
    return PANEL_VECTORS * VECTOR_BYTES // dtype.itemsize


def get_streaming_row_count(column_count: int, is_row_major: bool, dtype: np.dtype) -> int:
    """Return the row count of a panel that is read once: it fits L1 if the layout allows."""
    tile_bytes, max_tile_count = TILE_SIDE * VECTOR_BYTES, PANEL_VECTORS // TILE_SIDE
    tile_count = min(
        max(L1_BYTES // (tile_bytes * column_count), 1 if is_row_major else max_tile_count // 2),
        max_tile_count,
    )
    return tile_count * tile_bytes // dtype.itemsize


def allocate_panel(column_count: int, row_count: int, dtype: np.dtype) -> np.ndarray:
    """Allocate a panel workspace of `row_count` by `column_count`; see `align_pointer`."""
    items_per_line = LINE_BYTES // dtype.itemsize
    # An odd number of cache lines per column distributes the columns over all cache sets.
    return np.empty(
        (column_count + 1, (-(-row_count // items_per_line) | 1) * items_per_line), dtype
    )


@inline_helper
def align_pointer(workspace: Pointer) -> Pointer:
    """Return a pointer to the first cache-line boundary in `workspace`."""
    return cast_to_pointer((get_address(workspace) + LINE_BYTES - 1) & -LINE_BYTES, workspace)


@inline_helper
def pack_rows(
    blocks: IntArray,
    start: int,
    row_count: int,
    padded_row_count: int,
    shift: Pointer,
    panel: Pointer,
    stride: int,
    prefetch_distance: int,
) -> None:
    """Pack `row_count` shifted rows from `start`, then zeros up to `padded_row_count`."""
    column = 0
    for s in range(blocks.shape[0]):
        arguments = (
            offset_pointer(shift, column),
            offset_pointer(panel, column * stride),
            stride,
            prefetch_distance,
        )
        column += read_block(blocks, s, start, row_count, arguments)
    if row_count < padded_row_count:
        for j in range(column):
            for i in range(row_count, padded_row_count):
                panel[j * stride + i] = 0


@inline_helper
def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


@inline_helper
def get_code_pointer(codes: int, row: int) -> Pointer:
    """Return a pointer to the class code of `row`, given the address of the int32 `codes`."""
    return cast_to_pointer(codes + 4 * row, _INT32)


@inline_helper
def shift_classes(
    panel: Pointer, stride: int, row_count: int, codes: Pointer, origins: FloatArray
) -> None:
    """Subtract ``origins[1 + code]`` from each row; see `stack_origins`."""
    column_count, lane_count, item_size = (
        origins.shape[1],
        get_lane_count(panel),
        get_item_size(panel),
    )
    vector_stop = row_count - row_count % lane_count
    for j in range(0, column_count, 16 // item_size):
        table = offset_pointer(origins, column_count + j)
        for i in range(0, vector_stop, lane_count):
            columns = gather_transposed(
                table, column_count * item_size, offset_pointer(codes, i), panel
            )
            for k in range(16 // item_size):
                index = (j + k) * stride + i
                store(panel, index, load(panel, index) - columns[k])
    for i in range(vector_stop, row_count):
        for j in range(column_count):
            panel[j * stride + i] -= origins[1 + codes[i], j]


def stack_origins(origins: np.ndarray, dtype: np.dtype, *, by_class: bool) -> np.ndarray:
    """Return the table of shifts: one row that packing subtracts, then one row per class.

    Rows are zero-padded to a multiple of 128 bits, with at least one zero for a weight column.
    """
    origin_count, column_count = origins.shape
    stacked = np.zeros(
        (by_class + origin_count, (column_count | 16 // dtype.itemsize - 1) + 1), dtype
    )
    stacked[by_class:, :column_count] = origins
    return stacked


@kernel
def copy_columns(
    blocks: IntArray, start: int, stop: int, shift: FloatArray, out: FloatArray
) -> None:
    """Set ``out[:, start:stop] = (X[start:stop] - shift).T``."""
    for first in range(start, stop, PANEL_VECTORS):
        row_count = min(PANEL_VECTORS, stop - first)
        pack_rows(
            blocks, first, row_count, row_count, shift, offset_pointer(out, first), out.shape[1], 0
        )
