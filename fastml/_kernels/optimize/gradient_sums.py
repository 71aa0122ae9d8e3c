"""The pass of `add_gradient`, split among threads by a `Schedule`."""

import numpy as np

from ..aliases import FloatArray, IntArray
from ..array_fields import describe_array
from ..compile import inline_helper, kernel
from ..parallel import Schedule, allocate_task_panel, make_parallel_sum
from .gradients import add_gradient

type _Model = tuple[bool, FloatArray, float, int, float]  # from `weighted` to `epsilon`


@inline_helper
def _sum_gradient(
    start: int, stop: int, out: FloatArray, blocks: IntArray, model: _Model, block_row_count: int
) -> None:
    panel = allocate_task_panel(2, block_row_count, out)
    add_gradient(blocks, start, stop, *model, panel, block_row_count, out)


_sum_gradient_in_parallel = make_parallel_sum(_sum_gradient)


@kernel
def compute_gradient(
    schedule: Schedule,
    start: int,
    stop: int,
    blocks: IntArray,
    model: _Model,
    block_row_count: int,
    out: FloatArray,
) -> None:
    """Set `out` as `add_gradient` does."""
    _sum_gradient_in_parallel(schedule, start, stop, out, (blocks, model, block_row_count))


@kernel
def compute_array_gradient(
    schedule: Schedule,
    row_count: int,
    arrays: tuple[int, int],
    readers: tuple[int, int],
    coef: FloatArray,
    intercept: float,
    loss: int,
    epsilon: float,
    block_row_count: int,
    out: FloatArray,
) -> None:
    """Do `compute_gradient` without weights. `arrays` are X and y, for `describe_array`."""
    blocks, linear_model = np.empty((2, 5), np.int64), np.zeros((2, len(coef) + 1))
    for index in range(len(blocks)):
        describe_array(blocks, index, arrays[index], readers[index])
    for j in range(len(coef) + 1):
        linear_model[1, j] = coef[j] if j < len(coef) else -1.0
    model = False, linear_model, intercept, loss, epsilon
    compute_gradient(schedule, 0, row_count, blocks, model, block_row_count, out)
