"""Univariate scores of dense columns, from the diagonal and last column of the scatter matrix."""

import operator
from typing import TYPE_CHECKING

import numpy as np

from fastml import _threading
from fastml._kernels import packing
from fastml._kernels.cpu import VECTOR_BYTES
from fastml._kernels.linear.columns import add_column_sums, add_wide_sums, column_sum_reader
from fastml._linalg.rounding import find_varying_columns
from fastml._matrix.parts import FLOAT64
from fastml._matrix.statistics import MAX_CANCELLATION, MAX_SUM_OF_SQUARES, MIN_MEAN_SQUARE

from .moments import choose_origins

if TYPE_CHECKING:
    from fastml._matrix.base import DesignMatrix

_LANE_COUNT = VECTOR_BYTES // 8
_TASK_COLUMNS = 1024  # so that a panel and its sums stay in cache
_FEW_ROWS = 256  # up to this, choosing origins for narrow tasks costs more than the pass
_MAX_UNPACKED_ROWS, _UNPACKED_TASK_COLUMNS = 2048, 8192  # of a matrix that is summed in place


def compute_column_scores(
    X: "DesignMatrix",
    target: "DesignMatrix | None",
    codes: np.ndarray | None,
    class_count: int,
    center: bool,
) -> np.ndarray:
    """Implement `DesignMatrix.compute_column_scores`."""

    def run_task(start: int, stop: int) -> list[np.ndarray]:
        block = X if stop - start == X.column_count else X.slice_columns(start, stop)
        block = block if target is None else block.concatenate_columns(target)
        return [_score_columns(block, codes, class_count, center)[: stop - start]]

    task_size = _TASK_COLUMNS * (3 if X.row_count <= _FEW_ROWS else 1)
    if codes is None and X.row_count <= _MAX_UNPACKED_ROWS:
        task_size = _UNPACKED_TASK_COLUMNS
    if X.column_count <= task_size:
        return run_task(0, X.column_count)[0]
    return np.concatenate(_threading.run_tasks(run_task, X.column_count, task_size, operator.iadd))


@np.errstate(all="ignore")
def _score_columns(
    X: "DesignMatrix", codes: np.ndarray | None, class_count: int, center: bool
) -> np.ndarray:
    n, d = X.shape
    if not center:
        origins = np.zeros((1, d))
    elif codes is None and n <= _MAX_UNPACKED_ROWS:
        origins = X.copy_rows(slice(0, 1))
    else:
        origins = choose_origins(X, None, codes, class_count)
    for _ in range(4):
        (sums, abs_sums, sums_of_squares, products), class_totals = _sum_columns(X, codes, origins)
        minimum = MIN_MEAN_SQUARE[FLOAT64] * n
        if not sums_of_squares.max() < MAX_SUM_OF_SQUARES or (
            sums_of_squares.min() < minimum and abs_sums[sums_of_squares < minimum].any()
        ):
            X.require_finite()
            X, scale = X.rescale_columns()
            origins = origins / scale
            continue
        if codes is None:
            offsets = sums * (center / n)
            within = sums_of_squares - sums * offsets
        else:
            class_sums, counts = class_totals[:, :d], class_totals[:, -1]
            offsets = class_sums / counts[:, None]
            within = sums_of_squares - (class_sums * offsets).sum(axis=0)
        if np.count_nonzero(sums_of_squares <= MAX_CANCELLATION * within) == d:
            break
        origins = origins + offsets
    if codes is None:
        norms = np.sqrt(mask_constant(within, X.eps, origins[0], n))
        return ((products - offsets[-1] * sums) / (norms * norms[-1])).clip(-1, 1)
    between = compute_between_squares(counts, origins, offsets)
    return divide_squares(between, within, X.eps, origins[0], n)


def mask_constant(
    sums_of_squares: np.ndarray, eps: np.ndarray, mean: np.ndarray, weight: float
) -> np.ndarray:
    """Return centered `sums_of_squares`, with NaN for the columns constant up to rounding."""
    is_varying = find_varying_columns(eps, mean, np.sqrt(sums_of_squares / weight))
    return np.where(is_varying, sums_of_squares, np.nan)


def divide_squares(
    between: np.ndarray, within: np.ndarray, eps: np.ndarray, mean: np.ndarray, weight: float
) -> np.ndarray:
    """Return ``between / within``, with NaN for the columns constant up to rounding."""
    is_varying = find_varying_columns(eps, mean, np.sqrt((between + within) / weight))
    return np.where(is_varying, between / within, np.nan)


def compute_between_squares(
    counts: np.ndarray, origins: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Return each column's between-class sum of squares."""
    means = (origins - origins[0]) + offsets
    return counts @ (means - counts @ means / counts.sum()) ** 2


def _sum_unpacked_columns(Xy: "DesignMatrix", origin: np.ndarray) -> np.ndarray:
    d = Xy.column_count
    y = Xy.parts[-1][0 : Xy.row_count][:, -1] - origin[-1]

    def run_task(blocks: np.ndarray, start: int, stop: int) -> np.ndarray:
        sums = np.zeros((4, d))
        add_wide_sums(blocks, start, stop, origin, y, sums)
        return sums

    return Xy.map_blocks(
        run_task, 0.25 * d, operator.iadd, reader=column_sum_reader, setup_ns=20 * d
    )


def _sum_columns(
    X: "DesignMatrix", codes: np.ndarray | None, origins: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sums of ``X - origins``, its magnitudes, its squares and its products with the
    last column, with shape (4, d), and the sums and row count of each class."""
    if codes is None and X.row_count <= _MAX_UNPACKED_ROWS:
        return _sum_unpacked_columns(X, origins[0]), np.empty(0)
    d, codes_address = X.column_count, 0 if codes is None else codes.ctypes.data
    shifts = packing.stack_origins(origins, FLOAT64, by_class=codes is not None)
    block_row_count = min(
        packing.get_streaming_row_count(d, X.is_row_major, FLOAT64), X.row_count + 31 & -32
    )
    stride = d + -d % _LANE_COUNT + 1

    def run_task(blocks: np.ndarray, start: int, stop: int) -> np.ndarray:
        panel = packing.allocate_panel(d + _LANE_COUNT, block_row_count, FLOAT64)
        sums, class_totals = np.zeros((d, 4, _LANE_COUNT)), np.zeros((len(origins), stride))
        add_column_sums(
            blocks, start, stop, codes_address, shifts, panel, block_row_count, sums, class_totals
        )
        return np.concatenate([np.einsum("jkl->kj", sums), class_totals], axis=None)

    totals = X.map_blocks(run_task, 0.5 * d, operator.iadd, setup_ns=d * (30 + len(origins)))
    return totals[: 4 * d].reshape(4, d), totals[4 * d :].reshape(-1, stride)
