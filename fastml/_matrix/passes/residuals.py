"""Compensated sums of least-squares residuals, for iterative refinement."""

from typing import TYPE_CHECKING

import numpy as np

from fastml._kernels import packing
from fastml._kernels.cpu import VECTOR_BYTES
from fastml._kernels.linear import levels, residuals
from fastml._matrix.parts import FLOAT64

if TYPE_CHECKING:
    from fastml._matrix.base import DesignMatrix

_NO_CATEGORICALS = np.empty((0, levels.ROW_SIZE + 1), np.int64)


def pack_model(origin: np.ndarray, coef: np.ndarray, prediction: np.ndarray) -> list[np.ndarray]:
    """Return the arguments that describe a linear model to the residual kernels."""
    return [np.array(values, FLOAT64, order="C") for values in (origin, coef.T, prediction)]


def allocate_sums(coef: np.ndarray) -> np.ndarray:
    """Return the zeroed accumulators for `coef` of shape (d, targets)."""
    return np.zeros((coef.shape[1], len(coef) + 2, 2, VECTOR_BYTES // 8))


def round_sums(sums: np.ndarray, origin: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Convert the accumulators to the result of `DesignMatrix.compute_residual_sums`."""
    out = np.empty(sums.shape[1::-1])
    residuals.round_sums(sums, origin, out)
    return out[:-2], out[-2], out[-1]


def compute_residual_sums(
    X: "DesignMatrix",
    weights: np.ndarray | None,
    origin: np.ndarray,
    coef: np.ndarray,
    prediction_at_origin: np.ndarray,
    table: np.ndarray = _NO_CATEGORICALS,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Implement `DesignMatrix.compute_residual_sums`.

    The slots of a code `table` follow the features of X, in `origin`, `coef` and the result.
    """
    model, zeros = pack_model(origin, coef, prediction_at_origin), np.zeros(X.column_count + 1)
    k, t = len(table), coef.shape[1]
    m, column_count = X.column_count - t, k + len(zeros) + residuals.PADDING_COLUMNS

    def run_task(blocks: np.ndarray, start: int, stop: int) -> np.ndarray:
        panel = packing.allocate_panel(column_count, levels.BLOCK_ROWS, FLOAT64)
        indices, sums = levels.allocate_indices(table), allocate_sums(coef)
        levels.add_residual_sums(blocks, start, stop, table, *model, zeros, panel, indices, sums)
        return sums

    row_ns, setup_ns = (m + 4) * (t + 0.5) + 3 * k * t, 100 * (len(coef) - m) * t
    sums = X.map_blocks(run_task, row_ns, residuals.merge_sums, weights=weights, setup_ns=setup_ns)
    return round_sums(sums, model[0])
