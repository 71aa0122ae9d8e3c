"""Mahalanobis distances under a factor model, in O(d k) for each row."""

from ..aliases import FloatArray, IntArray
from ..compile import kernel
from ..cpu import TILE_SIDE
from ..packing import align_pointer, pack_rows, round_up
from ..vector import broadcast_scalar, get_lane_count, load, multiply_add, offset_pointer, store
from .projection import multiply_panel


@kernel
def compute_factor_distances(
    blocks: IntArray,
    start: int,
    stop: int,
    origin: FloatArray,
    remainder: FloatArray,
    axes: FloatArray,
    loadings: FloatArray,
    weights: FloatArray,
    workspace: FloatArray,
    block_row_count: int,
    out: FloatArray,
) -> None:
    """Set `out` to ``|z|² + weights @ (x - loadings @ z)²``, with ``z = axes @ x`` for centered x.

    No term is negative, so there is no cancellation, even for small noise variances.
    """
    panel, stride, (factor_count, column_count) = (
        align_pointer(workspace),
        workspace.shape[1],
        axes.shape,
    )
    lane_count, sums = get_lane_count(panel), offset_pointer(panel, column_count * stride)
    scores, fitted = offset_pointer(sums, stride), offset_pointer(sums, (factor_count + 1) * stride)
    for row in range(start, stop, block_row_count):
        row_count = min(block_row_count, stop - row)
        padded_row_count = round_up(row_count, TILE_SIDE * lane_count)
        pack_rows(blocks, row, row_count, padded_row_count, origin, panel, stride, block_row_count)
        for j in range(column_count):
            origin_error = broadcast_scalar(remainder[j], panel)
            for i in range(j * stride, j * stride + padded_row_count, lane_count):
                store(panel, i, load(panel, i) - origin_error)
        multiply_panel(panel, stride, padded_row_count, axes, scores)
        multiply_panel(scores, stride, padded_row_count, loadings, fitted)
        for i in range(0, padded_row_count, lane_count):
            sum_of_squares = broadcast_scalar(0, panel)
            for j in range(factor_count):
                score = load(scores, j * stride + i)
                sum_of_squares = multiply_add(score, score, sum_of_squares)
            for j in range(column_count):
                residual = load(panel, j * stride + i) - load(fitted, j * stride + i)
                sum_of_squares = multiply_add(residual * weights[j], residual, sum_of_squares)
            store(sums, i, sum_of_squares)
        for i in range(row_count):
            out[row + i] = sums[i]
