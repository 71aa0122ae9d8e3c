"""The sums over the rows of X that one FastICA iteration needs. They merge by addition."""

import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import numpy as np

from fastml._kernels import packing
from fastml._kernels.cpu import TILE_SIDE
from fastml._kernels.linear.contrasts import CONTRASTS, add_contrast_sums
from fastml._kernels.linear.products import get_block_row_count
from fastml._matrix import FLOAT32, FLOAT64, DesignMatrix
from fastml._threading import run_tasks

_BLOCK_BYTES = 2**18


class Contrast(NamedTuple):
    """The nonlinearity g: one of `CONTRASTS`, or a function that returns g and the mean of g'."""

    function: str | Callable[..., tuple[np.ndarray, np.ndarray]]
    arguments: Mapping[str, object]


def compute_contrast_sums(
    X: DesignMatrix, unmixing: np.ndarray, contrast: Contrast, use_float32: bool
) -> np.ndarray:
    """Return the sum of ``outer(g(y), z)`` over the rows z of X, and of g'(y) as a last column.

    Here ``y = unmixing @ z``. With `use_float32`, the arithmetic may be float32.
    """
    function, arguments = contrast
    if isinstance(function, str):
        contrast_code, alpha = CONTRASTS.index(function), cast(float, arguments.get("alpha", 1))
        sums = _compute_builtin_sums(
            X, unmixing, contrast_code, float(alpha), FLOAT32 if use_float32 else FLOAT64
        )
    else:
        matrix = unmixing.astype(X.dtype if use_float32 else FLOAT64)
        sums = _compute_callable_sums(X, matrix, lambda sources: function(sources, **arguments))
    if not np.isfinite(sums).all():
        X.require_finite()
        raise ValueError(
            f"fun={function!r} returned NaN or infinity. With whiten=False, X must be white "
            "already (zero mean and identity covariance)."
        )
    return sums


def _compute_builtin_sums(
    X: DesignMatrix, unmixing: np.ndarray, contrast_code: int, alpha: float, dtype: np.dtype
) -> np.ndarray:
    source_count, column_count = len(unmixing), X.column_count
    matrix, zeros = np.array(unmixing, dtype, order="C"), np.zeros(column_count, dtype)
    block_row_count, tile_count = (
        get_block_row_count(column_count, X.row_count, dtype),
        column_count // TILE_SIDE + 1,
    )

    def sum_block(blocks: np.ndarray, start: int, stop: int) -> np.ndarray:
        workspace = packing.allocate_panel(
            tile_count * TILE_SIDE + source_count, block_row_count, dtype
        )
        totals = np.zeros((tile_count, source_count, TILE_SIDE))
        add_contrast_sums(
            blocks,
            start,
            stop,
            contrast_code,
            alpha,
            matrix,
            zeros,
            workspace,
            block_row_count,
            totals,
        )
        return totals

    row_ns = 0.4 * column_count + dtype.itemsize * source_count * (0.2 + 0.012 * column_count)
    totals = X.map_blocks(
        sum_block,
        row_ns,
        operator.iadd,
        reader=packing.PACKERS[dtype],
        setup_ns=10 * source_count * column_count,
    )
    return totals.swapaxes(0, 1).reshape(source_count, -1)[:, : column_count + 1]


def _compute_callable_sums(
    X: DesignMatrix, matrix: np.ndarray, g: Callable[[np.ndarray], object]
) -> np.ndarray:
    """Compute the sums for a callable `g`, in the dtype of `matrix`, on cache-sized blocks."""

    def sum_block(start: int, stop: int) -> np.ndarray:
        parts = [part[start:stop] for part in X.parts]
        block = np.asarray(parts[0] if len(parts) == 1 else np.hstack(parts), matrix.dtype)
        values, derivatives = _evaluate_contrast(g, matrix @ block.T)
        sums = np.empty((len(matrix), X.column_count + 1))
        sums[:, :-1], sums[:, -1] = values @ block, derivatives * len(block)
        return sums

    task_size = max(_BLOCK_BYTES // matrix.itemsize // max(len(matrix), X.column_count // 8), 256)
    return run_tasks(sum_block, X.row_count, task_size, operator.iadd)


def _evaluate_contrast(
    g: Callable[[np.ndarray], object], sources: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return g(sources) and the means of g'(sources), after validating their shapes."""
    argument = (
        sources[0] if len(sources) == 1 else sources
    )  # scikit-learn's deflation passes a vector
    result = g(argument)
    if isinstance(result, tuple | list) and len(result) == 2:
        values, derivatives = map(np.asarray, result)
        if values.shape == argument.shape and derivatives.shape in (
            argument.shape[:-1],
            argument.shape,
        ):
            return values, derivatives.mean(
                axis=-1
            ) if derivatives.shape == argument.shape else derivatives
    raise ValueError(
        f"fun must return a tuple: g(x) of shape {argument.shape}, and the mean of g'(x) over the "
        f"last axis, of shape {argument.shape[:-1]}."
    )
