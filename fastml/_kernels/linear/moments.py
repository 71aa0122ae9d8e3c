"""A whole moment pass in one kernel, for a pass so short that Python's setup would matter."""

import numba
import numpy as np

from ..aliases import FloatArray, IntArray
from ..array_fields import describe_array
from ..compile import inline_helper, kernel
from ..cpu import TILE_SIDE, VECTOR_BYTES
from ..packing import get_code_pointer, pack_rows, round_up
from ..parallel import Schedule, allocate_task_panel, make_parallel_sum
from ..strided_blocks import ADDRESS
from ..vector import cast_to_pointer, get_item_size, offset_pointer
from .labels import sample_classes
from .means import select_medians
from .products import PADDING_COLUMNS, VALID, add_products, check_products, unpack_products

_LANES = VECTOR_BYTES // 8


@kernel
def center_classes(
    totals: FloatArray, offsets: FloatArray, counts: FloatArray, out: FloatArray
) -> None:
    """Write the class `offsets` and `counts`, and subtract their products from `out`."""
    class_count, column_count = offsets.shape
    class_stride = round_up(column_count, _LANES) + 1
    for code in range(class_count):
        sums = offset_pointer(totals, totals.size - (class_count - code) * class_stride)
        count = counts[code] = sums[class_stride - 1]
        for j in range(column_count):
            offsets[code, j] = sums[j] / (count if count > 0 else 1.0)
        for i in range(column_count):
            for j in range(i + 1):
                out[i, j] -= sums[i] * offsets[code, j]
    for i in range(column_count):
        for j in range(i):
            out[j, i] = out[i, j]


@inline_helper
def _sum_products(
    start: int,
    stop: int,
    totals: FloatArray,
    blocks: IntArray,
    options: tuple[bool, bool, int, FloatArray],
    column_count: int,
    block_row_count: int,
) -> None:
    weighted, compute_sums, codes, shifts = options
    panel = allocate_task_panel(column_count + PADDING_COLUMNS, block_row_count, shifts)
    add_products(
        blocks, start, stop, weighted, compute_sums, codes, shifts, panel, block_row_count, totals
    )


_sum_products_in_parallel = make_parallel_sum(_sum_products)


@kernel
def compute_moments(
    schedule: Schedule,
    like: FloatArray,
    blocks: IntArray,
    row_count: int,
    weighted: bool,
    codes: int,
    sample_size: int,
    compute_sums: bool,
    block_row_count: int,
    min_sum_of_squares: float,
    max_cancellation: float,
    means: FloatArray,
    counts: FloatArray,
    scatter: FloatArray,
) -> int:
    """Choose origins, sum the products in the dtype of `like` and check them, as long passes do.

    Writes the origins to ``means[0]`` and the offsets to ``means[1]``, which start as zeros. If
    `sample_size` is 0, nothing is centered and ``means[2]`` receives the column sums. Returns the
    number of rows of positive weight, or -1 unless the status is VALID.
    """
    _, class_count, column_count = means.shape
    by_class, stride = int(codes != 0), (column_count | 16 // get_item_size(like) - 1) + 1
    shifts = np.zeros((by_class + class_count, stride), like.dtype)  # the layout of `stack_origins`
    if sample_size:
        indices = np.zeros((class_count, sample_size), np.int64)
        weight_pointer = cast_to_pointer(blocks[-1, ADDRESS], scatter)
        sample_classes(
            row_count,
            numba.carray(get_code_pointer(codes, 0), row_count * by_class),
            numba.carray(weight_pointer, row_count * weighted),
            np.zeros(class_count, np.int64),
            indices,
        )
        sample = np.empty((class_count, sample_size, stride), like.dtype)
        for code in range(class_count):
            for k in range(sample_size):
                row = offset_pointer(sample, (code * sample_size + k) * stride)
                pack_rows(blocks, indices[code, k], 1, 1, shifts, row, 1, 0)
        select_medians(sample, means[0])
        for code in range(class_count):
            for j in range(column_count):
                shifts[by_class + code, j] = means[0, code, j]

    # The size of `allocate_totals`.
    padded_count = round_up(column_count, TILE_SIDE)
    class_size = by_class * class_count * (round_up(column_count, _LANES) + 1)
    totals = np.empty(
        2 * column_count + 2 + padded_count * (padded_count + TILE_SIDE) // 2 + class_size
    )
    arguments = blocks, (weighted, compute_sums, codes, shifts), column_count, block_row_count
    _sum_products_in_parallel(schedule, 0, row_count, totals, arguments)
    unpack_products(totals, sample_size > 0 and not codes, means[1][:1], scatter)
    counts[0] = totals[column_count]
    if codes:
        center_classes(totals, means[1], counts, scatter)
    for j in range(0 if sample_size else column_count):
        means[2, 0, j] = totals[j]
    is_valid = check_products(totals, scatter, min_sum_of_squares, max_cancellation) == VALID
    return int(totals[column_count + 1]) if is_valid else -1


@kernel
def compute_gram(
    schedule: Schedule,
    X: int,
    reader: int,
    weights: int,
    weight_reader: int,
    row_count: int,
    block_row_count: int,
    out: FloatArray,
) -> bool:
    """Write the Gram matrix, summed in float64, and return False if it is not valid.

    `X` and `weights` are addresses for `describe_array`. Without `weight_reader`, weights are 1.
    """
    weighted = weight_reader != 0
    blocks = np.empty((1 + weighted, 5), np.int64)
    describe_array(blocks, 0, X, reader)
    if weighted:
        describe_array(blocks, 1, weights, weight_reader)
    options = weighted, 0, 0, False, block_row_count, 0.0, np.inf
    means, counts = np.zeros((3, 1, len(out))), np.empty(1)
    return compute_moments(schedule, counts, blocks, row_count, *options, means, counts, out) >= 0
