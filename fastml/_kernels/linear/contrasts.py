"""One ICA iteration in one pass: project the rows, apply the nonlinearity, and accumulate."""

from ..aliases import FloatArray, IntArray, Pointer
from ..compile import inline_helper, kernel
from ..cpu import TILE_DEPTH, TILE_SIDE
from ..elementary import exp, tanh
from ..interleaved import get_interleaved_lane_count, load_interleaved, make_interleaved_zeros
from ..packing import align_pointer, pack_rows, round_up
from ..tile import make_dot_tile
from ..vector import (
    get_address,
    get_lane_count,
    multiply_add,
    offset_pointer,
    store,
    sum_lanes,
)
from .projection import multiply_panel

_wide_tile = make_dot_tile(TILE_DEPTH)
_single_tile = make_dot_tile(1)

CONTRASTS = ("logcosh", "exp", "cube")
_LOGCOSH, _EXP = range(2)


@inline_helper
def _apply_contrast(
    contrast: int, alpha: float, source: Pointer, row_count: int, padded_row_count: int
) -> float:
    """Replace y in `source` by g(y), and return the sum of g'(y). Padding rows have y = 0."""
    lane_count, sums = get_interleaved_lane_count(source), make_interleaved_zeros(source)
    if contrast == _LOGCOSH:
        for i in range(0, padded_row_count, lane_count):
            value = tanh(load_interleaved(source, i) * alpha)
            store(source, i, value)
            sums = multiply_add(value, value, sums)
        return alpha * (row_count - sum_lanes(sums))
    if contrast == _EXP:
        for i in range(0, padded_row_count, lane_count):
            y = load_interleaved(source, i)
            gaussian = exp(y * y * -0.5)
            store(source, i, y * gaussian)
            sums += multiply_add(-y, y * gaussian, gaussian)
        return sum_lanes(sums) - (padded_row_count - row_count)
    for i in range(0, padded_row_count, lane_count):
        y = load_interleaved(source, i)
        store(source, i, y * y * y)
        sums = multiply_add(y, y, sums)
    return 3 * sum_lanes(sums)


@kernel
def add_contrast_sums(
    blocks: IntArray,
    start: int,
    stop: int,
    contrast: int,
    alpha: float,
    unmixing: FloatArray,
    zeros: FloatArray,
    workspace: FloatArray,
    block_row_count: int,
    totals: FloatArray,
) -> None:
    """For ``y = unmixing @ row``, add ``g(y[j]) * row[i]`` to ``totals[i // side, j, i % side]``.

    `side` is TILE_SIDE, and g'(y[j]) is summed at i = column_count. `workspace` holds the rows, in
    as many bands as `totals`, followed by y.
    """
    component_count, column_count = unmixing.shape
    panel, stride, padded_column_count = (
        align_pointer(workspace),
        workspace.shape[1],
        totals.shape[0] * TILE_SIDE,
    )
    # `pack_rows` does the prefetching.
    sources, dummy_address = offset_pointer(panel, padded_column_count * stride), get_address(panel)
    for i in range(column_count * stride, round_up(column_count, TILE_SIDE) * stride):
        panel[i] = 0
    for row in range(start, stop, block_row_count):
        row_count = min(block_row_count, stop - row)
        padded_row_count = round_up(row_count, TILE_SIDE * get_lane_count(panel))
        step_count = padded_row_count // get_lane_count(panel)
        pack_rows(blocks, row, row_count, padded_row_count, zeros, panel, stride, block_row_count)
        multiply_panel(panel, stride, padded_row_count, unmixing, sources)
        for j in range(component_count):
            derivative_sum = _apply_contrast(
                contrast, alpha, offset_pointer(sources, j * stride), row_count, padded_row_count
            )
            totals[column_count // TILE_SIDE, j, column_count % TILE_SIDE] += derivative_sum
        for first in range(0, column_count, TILE_SIDE):
            band, j = offset_pointer(panel, first * stride), 0
            while j < component_count:
                right = offset_pointer(sources, j * stride)
                out = offset_pointer(totals, first * component_count + j * TILE_SIDE)
                if component_count - j >= TILE_DEPTH:
                    _wide_tile(band, right, stride, step_count, out, dummy_address, 1)
                    j += TILE_DEPTH
                else:
                    _single_tile(band, right, stride, step_count, out, dummy_address, 1)
                    j += 1
