"""Weighted sums of rows, by group and over a moving window."""

from ..aliases import FloatArray, IntArray
from ..compile import kernel
from ..packing import align_pointer, get_code_pointer, pack_rows, round_up
from ..vector import get_lane_count, load_first, offset_pointer, store_first
from .products import sum_classes


@kernel
def add_group_sums(
    blocks: IntArray,
    start: int,
    stop: int,
    codes: int,
    origin: FloatArray,
    column_count: int,
    workspace: FloatArray,
    block_row_count: int,
    out: FloatArray,
) -> None:
    """Add each row minus `origin`, times its weight, to the row of `out` for its code.

    The last block holds the weights, and `codes` is the address of the int32 codes. `out` has the
    layout of the class totals of `add_products`. `workspace` starts as zeros.
    """
    panel, stride = align_pointer(workspace), workspace.shape[1]
    for row in range(start, stop, block_row_count):
        row_count = min(block_row_count, stop - row)
        pack_rows(
            blocks, row, row_count, round_up(row_count, 2), origin, panel, stride, block_row_count
        )
        row_codes = get_code_pointer(codes, row)
        sum_classes(panel, stride, row_count, column_count, True, row_codes, offset_pointer(out, 0))


@kernel
def sum_windows(rows: FloatArray, out: FloatArray) -> None:
    """Set ``out[i]`` to the sum of ``rows[i : i + len(rows) - len(out) + 1]``, by a running sum."""
    (window_count, column_count), lag_count = out.shape, len(rows) - len(out)
    lane_count = get_lane_count(out)
    for j in range(0, column_count, lane_count):
        active_count = column_count - j
        total = load_first(rows, j, 0)
        for i in range(lag_count):
            total += load_first(rows, i * column_count + j, active_count)
        for i in range(window_count):
            total += load_first(rows, (i + lag_count) * column_count + j, active_count)
            store_first(out, i * column_count + j, active_count, total)
            total -= load_first(rows, i * column_count + j, active_count)
