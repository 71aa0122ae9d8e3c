"""The passes of `add_derivatives` and `add_newton_sums`, split among threads by a `Schedule`."""

import numpy as np

from ..aliases import FloatArray, IntArray
from ..compile import inline_helper, kernel
from ..linear.products import PADDING_COLUMNS
from ..parallel import Schedule, allocate_task_panel, make_parallel_sum
from .deviances import LossParameters, RowData, add_derivatives, add_newton_sums

type Model = tuple[LossParameters, RowData, FloatArray, FloatArray]  # `loss` to `parameters`
type GramArguments = tuple[IntArray, FloatArray, int]  # `packed_blocks`, `origins`, panel rows


@inline_helper
def _sum_derivatives(
    start: int,
    stop: int,
    out: FloatArray,
    blocks: IntArray,
    model: Model,
    block_row_count: int,
    curvatures: FloatArray,
    gram: GramArguments,
) -> None:
    workspace, d = np.empty(block_row_count), model[2].size
    for i in range(d + 3):
        out[i] = 0
    if out.size == d + 3:
        add_derivatives(blocks, start, stop, *model, workspace, curvatures, out)
        return
    panel = allocate_task_panel(d + PADDING_COLUMNS, gram[2], out)
    totals = np.zeros((2, out.size - d - 3))
    arguments = workspace, curvatures, out, gram[0], gram[1], panel, gram[2], totals
    add_newton_sums(blocks, start, stop, *model, *arguments)
    for i in range(totals.shape[1]):
        out[d + 3 + i] = totals[0, i]


_sum_derivatives_in_parallel = make_parallel_sum(_sum_derivatives)


@kernel
def compute_derivatives(
    schedule: Schedule,
    start: int,
    stop: int,
    blocks: IntArray,
    model: Model,
    block_row_count: int,
    curvatures: FloatArray,
    gram: GramArguments,
    out: FloatArray,
) -> None:
    """Set `out` to the d + 3 sums of `add_derivatives`.

    If it is longer, the rest receives the totals of the products, for which `gram` is needed.
    """
    arguments = blocks, model, block_row_count, curvatures, gram
    _sum_derivatives_in_parallel(schedule, start, stop, out, arguments)
