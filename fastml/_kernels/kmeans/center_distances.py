"""Distances from packed rows to a few centers, computed from differences to avoid cancellation."""

from ..aliases import FloatArray, IntArray, Pointer
from ..compile import inline_helper, kernel
from ..cpu import VECTOR_BYTES
from ..elementary import sqrt
from ..linear.projection import unpack_panel
from ..packing import align_pointer, pack_rows, round_up
from ..vector import broadcast_scalar, load, load_as, multiply_add, offset_pointer, store, sum_lanes

LANES = VECTOR_BYTES // 8
CENTER_GROUP_SIZE = 4 * LANES  # rows whose float64 distances are summed at once


@inline_helper
def compute_pair_distances(
    panel: Pointer,
    stride: int,
    centers: tuple[Pointer, int, int],
    first: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """Write the squared distances from CENTER_GROUP_SIZE rows to centers `first` and ``first + 1``.

    The two results are `out_stride` apart. `centers` is (pointer, center count, column count),
    because an array would be reference-counted at every call.
    """
    values, center_count, column_count = centers
    first_center = offset_pointer(values, first * column_count)
    second_center = offset_pointer(values, min(first + 1, center_count - 1) * column_count)
    a = b = c = d = e = f = g = h = broadcast_scalar(0, out)
    for j in range(column_count):
        column, p, q = (
            offset_pointer(panel, j * stride),
            broadcast_scalar(first_center[j], out),
            broadcast_scalar(second_center[j], out),
        )
        x = load_as(column, 0, out)
        a, e = multiply_add(x - p, x - p, a), multiply_add(x - q, x - q, e)
        x = load_as(column, LANES, out)
        b, f = multiply_add(x - p, x - p, b), multiply_add(x - q, x - q, f)
        x = load_as(column, 2 * LANES, out)
        c, g = multiply_add(x - p, x - p, c), multiply_add(x - q, x - q, g)
        x = load_as(column, 3 * LANES, out)
        d, h = multiply_add(x - p, x - p, d), multiply_add(x - q, x - q, h)
    for v in range(4):
        store(out, v * LANES, (a, b, c, d)[v])
        store(out, out_stride + v * LANES, (e, f, g, h)[v])


@kernel
def fill_distances(
    blocks: IntArray,
    start: int,
    stop: int,
    centers: FloatArray,
    zeros: FloatArray,
    workspace: FloatArray,
    block_row_count: int,
    out: FloatArray,
) -> bool:
    """Set `out` to the distances from rows to `centers`. Return False if any is not finite."""
    (center_count, column_count), panel, stride = (
        centers.shape,
        align_pointer(workspace),
        workspace.shape[1],
    )
    result, finite_check = offset_pointer(panel, column_count * stride), broadcast_scalar(0, panel)
    center_table = offset_pointer(centers, 0), center_count, column_count
    for row in range(start, stop, block_row_count):
        row_count = min(block_row_count, stop - row)
        padded_row_count = round_up(row_count, CENTER_GROUP_SIZE)
        pack_rows(blocks, row, row_count, padded_row_count, zeros, panel, stride, block_row_count)
        for i in range(0, padded_row_count, CENTER_GROUP_SIZE):
            for c in range(0, center_count, 2):
                target = offset_pointer(result, c * stride + i)
                compute_pair_distances(
                    offset_pointer(panel, i), stride, center_table, c, target, stride
                )
                for index in range(0, CENTER_GROUP_SIZE, LANES):
                    first_distances, second_distances = (
                        sqrt(load(target, index)),
                        sqrt(load(target, stride + index)),
                    )
                    store(target, index, first_distances)
                    store(target, stride + index, second_distances)
                    finite_check += (first_distances + second_distances) * 0
        unpack_panel(
            result, stride, row_count, zeros[:center_count], offset_pointer(out, row * center_count)
        )
    return sum_lanes(finite_check) == 0
