"""`DenseMatrix`: arrays and computed columns of any dtype and memory layout."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastml._kernels import scheduling
from fastml._kernels.linear.matvec import get_gradient_row_count, matvec_reader
from fastml._kernels.optimize.contiguous import MAX_COLUMNS, compute_contiguous_gradient
from fastml._kernels.optimize.gradient_sums import compute_array_gradient
from fastml._kernels.strided_blocks import FIELDS_OFFSET
from fastml.objectives import ResidualLoss

from .base import Arguments, DesignMatrix
from .parts import FLOAT32, FLOAT64, ComputedColumns, Part
from .passes import gradient, moments, single_task
from .statistics import ClassMoments

_MAX_SMALL_SIZE = 2**22  # larger arrays exceed the cache, and need the prefetching of the passes


class DenseMatrix(DesignMatrix):
    """`parts` with equal row counts, read in place. `name` and `names` are for error messages."""

    __slots__ = ("parts",)
    parts: Sequence[Part]

    def __init__(
        self, parts: Sequence[Part], name: str = "X", names: list[str] | None = None, ndim: int = 2
    ) -> None:
        self.parts, self.ndim = parts, ndim
        self.row_count, self.column_count = parts[0].shape
        for part in parts[1:]:
            self.column_count += part.shape[1]
        self.arguments = [(name, names or range(self.column_count))]

    def _with_parts(self, parts: Sequence[Part], arguments: Arguments) -> DesignMatrix:
        for part in parts:
            if not isinstance(part, (np.ndarray, ComputedColumns)):
                return super()._with_parts(parts, arguments)
        matrix = DenseMatrix(parts)
        matrix.arguments = arguments
        return matrix

    def compute_moments(
        self,
        weights: np.ndarray | None = None,
        codes: np.ndarray | None = None,
        class_count: int = 1,
        *,
        center: bool = True,
        allow_float32: bool = False,
        allow_underflow: bool = False,
    ) -> ClassMoments:
        options = weights, codes, class_count, center, allow_float32, allow_underflow
        return single_task.compute_moments(self, *options) or moments.compute_moments(
            self, *options
        )


# The next functions take the user's arrays, since constructing a matrix takes longer than a pass
# over 1,000 rows. They leave any large, unusual or invalid input to the passes, and return None.


def _is_small_array(data: Any, ndim: int) -> bool:
    """Return True for a small float64 or float32 ndarray of any layout."""
    is_float = type(data) is np.ndarray and (data.dtype is FLOAT64 or data.dtype is FLOAT32)
    return is_float and data.ndim == ndim and 0 < data.size <= _MAX_SMALL_SIZE


def compute_small_gram(X: Any, weights: Any) -> np.ndarray | None:
    """Return `DesignMatrix.compute_gram` of a small array."""
    if not _is_small_array(X, 2) or (X.dtype is FLOAT32 and moments.gains_from_float32(*X.shape)):
        return None
    if weights is None or (_is_small_array(weights, 1) and len(weights) == len(X)):
        return single_task.compute_gram(X, weights)
    return None


def compute_small_gradient(
    X: Any, y: Any, coef: Any, intercept: float, loss: ResidualLoss
) -> tuple[float, np.ndarray, float] | None:
    """Return the loss and its gradients in `coef` and `intercept`, for small arrays."""
    is_small = _is_small_array(X, 2) and _is_small_array(y, 1) and _is_small_array(coef, 1)
    if not (is_small and X.shape == (n := len(y), d := len(coef))):
        return None
    if not (coef.dtype is FLOAT64 and coef.flags.carray):
        coef = coef.astype(FLOAT64)
    is_row_major, sums = X.strides[0] > X.strides[1] > 0, np.empty(d + 2)
    schedule = scheduling.make_schedule(n, *gradient.estimate_costs(d, is_row_major))
    model = coef, float(intercept), loss.kernel_code, loss.epsilon
    if X.flags.carray and y.flags.carray and d <= MAX_COLUMNS and X.itemsize <= y.itemsize:
        compute_contiguous_gradient(schedule, X, y, *model, sums)
    else:
        arrays = id(X) + FIELDS_OFFSET, id(y) + FIELDS_OFFSET
        readers = matvec_reader(X.dtype), matvec_reader(y.dtype)
        block_row_count = get_gradient_row_count(d, is_row_major)
        compute_array_gradient(schedule, n, arrays, readers, *model, block_row_count, sums)
    return (total, sums[:d], sums.item(d)) if math.isfinite(total := sums.item(d + 1)) else None
