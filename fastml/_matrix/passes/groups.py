"""Weighted sums of the rows in each of many groups, such as clusters."""

import operator

import numpy as np

from fastml import _threading
from fastml._kernels import packing
from fastml._kernels.cpu import VECTOR_BYTES
from fastml._kernels.linear.group_sums import add_group_sums
from fastml._kernels.strided_blocks import describe_blocks
from fastml._matrix.base import DesignMatrix
from fastml._matrix.categorical import CategoricalMatrix
from fastml._matrix.parts import FLOAT64, Part

_LANES = VECTOR_BYTES // 8
_MIN_ROWS_PER_TOTAL = 4  # each task has totals for all groups, which must cost less than its rows


def compute_group_sums(
    X: DesignMatrix, weights: np.ndarray, origin: np.ndarray, codes: np.ndarray, group_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each group's sum of ``weights * (X - origin)``, and its sum of `weights`.

    `weights` may be negative, and `codes` is int32. The values of X are not validated.
    """
    dense_parts: list[Part] = []
    dense_mask, other_sums, stop = np.zeros(X.column_count, bool), [], 0
    for part in X.parts:
        span = slice(stop, stop := stop + part.shape[1])
        if isinstance(part, DesignMatrix):
            other_sums.append((span, _sum_stored(part, weights, origin[span], codes, group_count)))
        else:
            dense_parts.append(part)
            dense_mask[span] = True
    if not dense_parts:
        dense_sums, totals = np.empty((group_count, 0)), np.bincount(codes, weights, group_count)
    else:
        dense_sums, totals = _sum_dense(
            dense_parts, weights, origin[dense_mask], codes, group_count
        )
    if not other_sums:
        return dense_sums, totals
    sums = np.empty((group_count, X.column_count))
    sums[:, dense_mask] = dense_sums
    for span, (values, late_shift) in other_sums:
        np.subtract(values, np.outer(totals, late_shift), out=sums[:, span])
    return sums, totals


def _sum_stored(
    X: DesignMatrix, weights: np.ndarray, origin: np.ndarray, codes: np.ndarray, group_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums of a sparse or categorical X, and the part of `origin` left to subtract."""
    from scipy.sparse import csc_array

    early_shift, late_shift = X.split_shift(origin)
    if isinstance(X, CategoricalMatrix):
        slot_count = X.column_count + 1
        cells = codes * np.int64(slot_count) + X.compute_slots()
        sums = np.bincount(cells, weights, group_count * slot_count)
        return sums.reshape(group_count, slot_count)[:, :-1], late_shift
    indptr = np.arange(X.row_count + 1)
    membership = csc_array((weights, codes, indptr), (group_count, X.row_count)).tocsr()
    return (membership @ X.subtract_shift(early_shift).copy_matrix()).toarray(), late_shift


def _sum_dense(
    parts: list[Part], weights: np.ndarray, origin: np.ndarray, codes: np.ndarray, group_count: int
) -> tuple[np.ndarray, np.ndarray]:
    n, d, parts = len(codes), len(origin), [*parts, weights[:, None]]
    shift = packing.stack_origins(origin[None], FLOAT64, by_class=False)
    block_row_count = packing.get_streaming_row_count(d, len(parts) == 2, FLOAT64)
    task_size = max(
        _threading.compute_task_size(n, 2 + 0.7 * d, setup_ns=2 * d * group_count),
        -(-n // max(n // (_MIN_ROWS_PER_TOTAL * group_count) & -2, 1)),
    )
    is_stored = all(isinstance(part, np.ndarray) for part in parts)
    chunk_size = max(2 ** (24 if is_stored else 18) // d, 1)

    def run_task(start: int, stop: int) -> np.ndarray:
        totals = np.zeros((group_count, d + -d % _LANES + 1))
        panel = packing.allocate_panel(d + _LANES, block_row_count, FLOAT64)
        panel.fill(0.0)
        arguments = codes.ctypes.data, shift, d, panel, block_row_count, totals
        for first in range(start, stop, chunk_size):
            last = min(first + chunk_size, stop)
            values = [part[first:last] for part in parts]
            blocks = describe_blocks(values, packing.PACKERS[FLOAT64], first)
            add_group_sums(blocks, first, last, *arguments)
        return totals

    totals = _threading.run_tasks(run_task, n, task_size, operator.iadd)
    return totals[:, :d], totals[:, -1]
