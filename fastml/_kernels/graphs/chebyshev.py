"""One step of the Chebyshev recurrence for a sparse matrix and a block of vectors."""

import numpy as np

from ..aliases import CSRArrays, FloatArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..vector import broadcast_scalar, get_lane_count, load, multiply_add, offset_pointer, store


@inline_helper
def _store_step(
    product: Vector, scale: float, shift: float, current: Pointer, previous: Pointer, index: int
) -> None:
    offset = multiply_add(load(current, index), shift, -load(previous, index))
    store(previous, index, multiply_add(product, scale, offset))


@kernel
def apply_recurrence(
    matrix: CSRArrays,
    scale: float,
    shift: float,
    current: FloatArray,
    previous: FloatArray,
    start: int,
    stop: int,
) -> None:
    """Set rows `start` to `stop` of `previous` to ``(scale * matrix + shift) current - previous``.

    The column count of both blocks is a multiple of the lane count.
    """
    column_count, lane_count = current.shape[1], get_lane_count(current)
    indptr, indices, values = matrix[0], offset_pointer(matrix[1], 0), offset_pointer(matrix[2], 0)
    source, target = offset_pointer(current, 0), offset_pointer(previous, 0)
    for i in range(start, stop):
        # Two vectors share each entry. A last, single one is computed twice.
        for left in range(0, column_count, 2 * lane_count):
            right = min(left + lane_count, column_count - lane_count)
            left_sum = right_sum = broadcast_scalar(0, current)
            for j in range(indptr[i], indptr[i + 1]):
                row = np.int64(indices[j]) * column_count
                left_sum = multiply_add(load(source, row + left), values[j], left_sum)
                right_sum = multiply_add(load(source, row + right), values[j], right_sum)
            _store_step(left_sum, scale, shift, source, target, i * column_count + left)
            if right > left:
                _store_step(right_sum, scale, shift, source, target, i * column_count + right)
