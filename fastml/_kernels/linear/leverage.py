"""The squared norm of each projected row, without storing the projection."""

import math

from ..aliases import FloatArray, IntArray
from ..compile import kernel
from ..cpu import TILE_SIDE
from ..packing import align_pointer, pack_rows, round_up
from ..vector import broadcast_scalar, get_lane_count, load, multiply_add, offset_pointer, store
from .projection import multiply_panel


@kernel
def compute_squared_norms(
    blocks: IntArray,
    start: int,
    stop: int,
    origin: FloatArray,
    matrix: FloatArray,
    center: FloatArray,
    tolerances: FloatArray,
    workspace: FloatArray,
    block_row_count: int,
    out: FloatArray,
) -> None:
    """Set `out` to ``|z|²`` for each row's ``z = (x - origin) @ matrix.T - center``.

    The last ``len(tolerances)`` entries of z are excluded and expected to be zero: the result is
    NaN if one of them exceeds ``tolerances * (1 + |z|)``.
    """
    panel, stride, (output_count, column_count) = (
        align_pointer(workspace),
        workspace.shape[1],
        matrix.shape,
    )
    rank, lane_count = output_count - tolerances.size, get_lane_count(panel)
    sums, projected = (
        offset_pointer(panel, column_count * stride),
        offset_pointer(panel, (column_count + 1) * stride),
    )
    for row in range(start, stop, block_row_count):
        row_count = min(block_row_count, stop - row)
        padded_row_count = round_up(row_count, TILE_SIDE * lane_count)
        pack_rows(blocks, row, row_count, padded_row_count, origin, panel, stride, block_row_count)
        multiply_panel(panel, stride, padded_row_count, matrix, projected)
        for i in range(0, padded_row_count, lane_count):
            sum_of_squares = broadcast_scalar(0, panel)
            for j in range(rank):
                z = load(projected, j * stride + i) - center[j]
                sum_of_squares = multiply_add(z, z, sum_of_squares)
            store(sums, i, sum_of_squares)
        for j in range(rank, output_count):
            for i in range(row_count):
                deviation = abs(projected[j * stride + i] - center[j])
                if deviation > tolerances[j - rank] * (1 + math.sqrt(sums[i])):
                    sums[i] = math.nan
        for i in range(row_count):
            out[row + i] = sums[i]
