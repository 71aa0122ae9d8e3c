"""Leave-one-out errors of ridge regression, for every penalty in one pass."""

from ..aliases import BoolArray, FloatArray, IntArray
from ..compile import kernel
from ..cpu import TILE_SIDE
from ..packing import align_pointer, pack_rows, round_up
from ..vector import (
    broadcast_scalar,
    get_lane_count,
    load,
    multiply_add,
    offset_pointer,
    select_if_less,
    store,
    sum_lanes,
)
from .projection import multiply_panel


@kernel
def add_leave_one_out_errors(
    blocks: IntArray,
    start: int,
    stop: int,
    weighted: bool,
    origin: FloatArray,
    matrix: FloatArray,
    offset: FloatArray,
    gains: FloatArray,
    base_leverage: float,
    min_slack: float,
    workspace: FloatArray,
    block_row_count: int,
    sums: FloatArray,
    errors: FloatArray,
    skipped: BoolArray,
) -> None:
    """Add ``w * (residual / (1 - leverage))**2`` to ``sums[alpha, target]``.

    The blocks hold X, y and any weights. ``(x - origin) @ matrix.T + offset`` gives coordinates z,
    then the prediction for each alpha and target; the leverage is
    ``w * (base_leverage + gains @ z²)``. Rows with ``1 - leverage < min_slack`` are excluded and
    marked in `skipped`. If `errors` is not empty, ``errors[alpha, target, row]`` receives each
    error.
    """
    panel, stride, (output_count, column_count) = (
        align_pointer(workspace),
        workspace.shape[1],
        matrix.shape,
    )
    (alpha_count, target_count), rank, lane_count = (
        sums.shape,
        gains.shape[1],
        get_lane_count(panel),
    )
    weights = offset_pointer(panel, (column_count + target_count) * stride)
    selected_mask = offset_pointer(weights, stride)
    projected = offset_pointer(selected_mask, stride)
    inflation = offset_pointer(projected, output_count * stride)
    for row in range(start, stop, block_row_count):
        row_count = min(block_row_count, stop - row)
        padded_row_count = round_up(row_count, TILE_SIDE * lane_count)
        pack_rows(blocks, row, row_count, padded_row_count, origin, panel, stride, block_row_count)
        if not weighted:
            for i in range(padded_row_count):
                weights[i] = i < row_count
        for stage in range(2):  # a loop, so that the product is compiled once
            source = projected if stage else panel
            target = inflation if stage else projected
            multiply_panel(source, stride, padded_row_count, gains if stage else matrix, target)
            for j in range(0 if stage else rank):
                shift = offset[j]
                for i in range(j * stride, j * stride + padded_row_count, lane_count):
                    z = load(projected, i) + shift
                    store(projected, i, z * z)
        for i in range(0, padded_row_count, lane_count):
            weight, is_selected = load(weights, i), broadcast_scalar(1, panel)
            for a in range(alpha_count):
                slack = 1 - weight * (load(inflation, a * stride + i) + base_leverage)
                is_selected = select_if_less(slack, min_slack, 0, is_selected)
                store(inflation, a * stride + i, select_if_less(slack, min_slack, 0, 1 / slack))
            store(selected_mask, i, is_selected)
            store(weights, i, weight * is_selected)
        for i in range(row_count):
            if not selected_mask[i]:
                skipped[row + i] = True
        for a in range(alpha_count):
            for t in range(target_count):
                j = rank + a * target_count + t
                column, intercept, sum_of_squares = (
                    offset_pointer(projected, j * stride),
                    offset[j],
                    broadcast_scalar(0, panel),
                )
                for i in range(0, padded_row_count, lane_count):
                    residual = (
                        load(panel, (column_count + t) * stride + i) - intercept - load(column, i)
                    )
                    error = residual * load(inflation, a * stride + i)
                    sum_of_squares = multiply_add(error * load(weights, i), error, sum_of_squares)
                    store(column, i, error)
                sums[a, t] += sum_lanes(sum_of_squares)
                if errors.size:
                    out = offset_pointer(errors, (j - rank) * errors.shape[2] + row)
                    for i in range(row_count):
                        out[i] = column[i]
