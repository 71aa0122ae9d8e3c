"""Packing of selected rows, of any dtype and layout, into a panel."""

import numpy as np
from numba import types

from .aliases import IntArray, Pointer
from .compile import inline_helper
from .cpu import LINE_BYTES
from .packing import gather_transposed
from .strided_blocks import make_reader, read_block
from .vector import (
    cast_to_pointer,
    get_address,
    get_item_size,
    get_lane_count,
    load_as,
    offset_pointer,
    prefetch,
    store,
)

_PREFETCH_COLUMNS = 16  # columns per batch of prefetches


def _gather_block(
    source: Pointer,
    row_stride: int,
    column_stride: int,
    row_count: int,
    column_count: int,
    row_indices: Pointer,
    panel: Pointer,
    stride: int,
    index_count: int,
) -> None:
    """Set ``panel[j * stride + i] = source[row_indices[i], j]``, prefetching later rows."""
    base, lane_count, item_size = get_address(source), get_lane_count(panel), get_item_size(source)
    vector_stop, group_size = row_count - row_count % (2 * lane_count), 16 // get_item_size(panel)
    if column_stride == item_size and column_count >= group_size:
        for i in range(0, vector_stop, 2 * lane_count):
            for column_start in range(0, column_count, _PREFETCH_COLUMNS):
                if column_count * item_size >= LINE_BYTES:
                    for next_row in range(i + 2 * lane_count, min(i + 4 * lane_count, index_count)):
                        prefetch_address = (
                            base + row_indices[next_row] * row_stride + column_start * item_size
                        )
                        for offset in range(0, _PREFETCH_COLUMNS * item_size, LINE_BYTES):
                            prefetch(prefetch_address + offset)
                for group in range(
                    column_start, min(column_start + _PREFETCH_COLUMNS, column_count), group_size
                ):
                    j = min(group, column_count - group_size)
                    for half in range(2):
                        index = i + half * lane_count
                        group_source = offset_pointer(source, j)
                        columns = gather_transposed(
                            group_source, row_stride, offset_pointer(row_indices, index), panel
                        )
                        for k in range(group_size):
                            store(panel, (j + k) * stride + index, columns[k])
    elif row_stride == item_size and row_indices[row_count - 1] - row_indices[0] == row_count - 1:
        for j in range(column_count):
            column = cast_to_pointer(base + row_indices[0] * item_size + j * column_stride, source)
            for i in range(0, vector_stop, lane_count):
                prefetch(get_address(offset_pointer(column, row_count + i)))
                store(panel, j * stride + i, load_as(column, i, panel))
    else:
        vector_stop = 0
    if vector_stop < row_count:
        for j in range(column_count):
            column_start = base + j * column_stride
            for i in range(vector_stop, row_count):
                panel[j * stride + i] = cast_to_pointer(
                    column_start + row_indices[i] * row_stride, source
                )[0]


GATHERERS = {
    np.dtype(float_type.name): make_reader(
        _gather_block,
        types.CPointer(types.int32),
        types.CPointer(float_type),
        types.int64,
        types.int64,
    )
    for float_type in (types.float32, types.float64)
}


@inline_helper
def gather_rows(
    blocks: IntArray,
    start: int,
    row_indices: Pointer,
    row_count: int,
    index_count: int,
    panel: Pointer,
    stride: int,
) -> None:
    """Pack the first `row_count` of `index_count` ascending `row_indices`, relative to `start`."""
    column = 0
    for s in range(blocks.shape[0]):
        arguments = row_indices, offset_pointer(panel, column * stride), stride, index_count
        column += read_block(blocks, s, start, row_count, arguments)
