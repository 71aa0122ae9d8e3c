"""Polynomial terms, each the product of an earlier term and one linear factor."""

from ..aliases import FloatArray, IntArray
from ..compile import kernel
from ..packing import align_pointer, pack_rows, round_up
from ..vector import (
    broadcast_scalar,
    get_lane_count,
    load,
    multiply_add,
    offset_pointer,
    store,
    sum_lanes,
)


@kernel
def expand_terms(
    blocks: IntArray,
    row_count: int,
    zeros: FloatArray,
    recurrence: IntArray,
    factors: FloatArray,
    workspace: FloatArray,
    block_row_count: int,
    out: FloatArray,
) -> bool:
    """Fill the panel `out` with the terms of `row_count` rows. Return True if the rows are finite.

    With ``parent, column = recurrence[t]`` and ``node, scale = factors[t]``, term t is
    ``(x[column] - node) * scale`` times term `parent`, or times 1 if `parent` is negative.
    """
    panel, stride, lane_count = (
        align_pointer(workspace),
        workspace.shape[1],
        get_lane_count(workspace),
    )
    finite_check = broadcast_scalar(0, panel)
    for first in range(0, row_count, block_row_count):
        current_row_count = min(block_row_count, row_count - first)
        padded_row_count = round_up(current_row_count, lane_count)
        pack_rows(blocks, first, current_row_count, padded_row_count, zeros, panel, stride, 0)
        for j in range(zeros.size):
            column_check = broadcast_scalar(0, panel)
            for i in range(0, padded_row_count, lane_count):
                column_check = multiply_add(load(panel, j * stride + i), 0.0, column_check)
            finite_check += column_check
        terms = offset_pointer(align_pointer(out), first)
        for t in range(recurrence.shape[0]):
            x, node, scale = (
                offset_pointer(panel, recurrence[t, 1] * stride),
                factors[t, 0],
                factors[t, 1],
            )
            term = offset_pointer(terms, t * out.shape[1])
            if recurrence[t, 0] < 0:
                for i in range(0, padded_row_count, lane_count):
                    store(term, i, (load(x, i) - node) * scale)
            else:
                parent = offset_pointer(terms, recurrence[t, 0] * out.shape[1])
                for i in range(0, padded_row_count, lane_count):
                    store(term, i, (load(x, i) - node) * scale * load(parent, i))
    return sum_lanes(finite_check) == 0
