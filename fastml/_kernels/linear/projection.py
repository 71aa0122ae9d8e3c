"""The product of shifted rows and a matrix, in one pass."""

from ..aliases import FloatArray, IntArray, Pointer
from ..compile import inline_helper, kernel
from ..cpu import TILE_DEPTH, TILE_SIDE
from ..packing import (
    align_pointer,
    get_code_pointer,
    load_transposed,
    pack_rows,
    round_up,
    shift_classes,
)
from ..tile import make_matmul_tile
from ..vector import (
    broadcast_scalar,
    get_item_size,
    get_lane_count,
    load,
    offset_pointer,
    store,
    sum_lanes,
)

_wide_tile = make_matmul_tile(TILE_DEPTH)
_narrow_tile = make_matmul_tile(2)
_single_tile = make_matmul_tile(1)


@inline_helper
def multiply_panel(
    panel: Pointer, stride: int, padded_row_count: int, matrix: FloatArray, out: Pointer
) -> None:
    """Set the panel `out` to ``panel @ matrix.T``.

    `padded_row_count` is a multiple of TILE_SIDE vectors.
    """
    output_count, column_count = matrix.shape
    j = 0
    while j < output_count:
        depth = TILE_DEPTH if output_count - j >= TILE_DEPTH else min(output_count - j, 2)
        for i in range(0, padded_row_count, TILE_SIDE * get_lane_count(panel)):
            left, right, target = (
                offset_pointer(panel, i),
                offset_pointer(matrix, j * column_count),
                offset_pointer(out, j * stride + i),
            )
            if depth == TILE_DEPTH:
                _wide_tile(left, stride, column_count, right, target, stride)
            elif depth == 2:
                _narrow_tile(left, stride, column_count, right, target, stride)
            else:
                _single_tile(left, stride, column_count, right, target, stride)
        j += depth


@inline_helper
def unpack_panel(
    panel: Pointer, stride: int, row_count: int, offset: FloatArray, out: Pointer
) -> None:
    """Write `row_count` rows of `panel`, plus `offset`, to `out` in row-major order."""
    column_count, lane_count, group_size = (
        offset.size,
        get_lane_count(panel),
        16 // get_item_size(panel),
    )
    vector_stop = row_count - row_count % group_size
    if column_count >= lane_count:
        for i in range(0, vector_stop, group_size):
            for group in range(0, column_count, lane_count):
                j = min(group, column_count - lane_count)
                source = offset_pointer(panel, j * stride + i)
                row_vectors = load_transposed(source, stride * get_item_size(panel), panel)
                for k in range(group_size):
                    store(out, (i + k) * column_count + j, row_vectors[k] + load(offset, j))
    else:
        vector_stop = 0
    for j in range(column_count):
        value = offset[j]
        for i in range(vector_stop, row_count):
            out[i * column_count + j] = panel[j * stride + i] + value


@kernel
def project_rows(
    blocks: IntArray,
    start: int,
    stop: int,
    codes: int,
    origins: FloatArray,
    matrix: FloatArray,
    offset: FloatArray,
    workspace: FloatArray,
    block_row_count: int,
    out: FloatArray,
) -> bool:
    """Set ``out = (X[start:stop] - origins) @ matrix.T + offset``; return False if not finite.

    `codes` and `origins` are as in `add_products`. `workspace` holds both rows and results.
    """
    panel, stride = align_pointer(workspace), workspace.shape[1]
    result = offset_pointer(panel, (matrix.shape[1] + 1) * stride)
    finite_check = broadcast_scalar(0, panel)
    for row in range(start, stop, block_row_count):
        row_count = min(block_row_count, stop - row)
        padded_row_count = round_up(row_count, TILE_SIDE * get_lane_count(panel))
        pack_rows(blocks, row, row_count, padded_row_count, origins, panel, stride, block_row_count)
        if codes:
            shift_classes(panel, stride, row_count, get_code_pointer(codes, row), origins)
        multiply_panel(panel, stride, padded_row_count, matrix, result)
        for i in range(0, padded_row_count, 2 * get_lane_count(panel)):
            finite_check += (load(result, i) + load(result, i + get_lane_count(panel))) * 0
        unpack_panel(
            result, stride, row_count, offset, offset_pointer(out, (row - start) * offset.size)
        )
    return sum_lanes(finite_check) == 0
