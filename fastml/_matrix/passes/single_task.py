"""The moment pass as one kernel call, for arrays that need no task on the thread pool.

Each function returns None for any other input, and for a result that fails its checks. The general
pass in `moments.py` then repeats it from a better origin, or raises the error.
"""

from typing import TYPE_CHECKING

import numpy as np

from fastml._kernels import packing, scheduling
from fastml._kernels.linear import moments as kernels
from fastml._kernels.linear.products import get_block_row_count
from fastml._kernels.parallel import Schedule
from fastml._kernels.strided_blocks import FIELDS_OFFSET, describe_blocks
from fastml._matrix.parts import FLOAT32, FLOAT64
from fastml._matrix.statistics import MAX_CANCELLATION, MIN_MEAN_SQUARE, ClassMoments

from . import moments

if TYPE_CHECKING:
    from fastml._matrix.base import DesignMatrix

_READER = packing.PACKERS[FLOAT64]
_EMPTY_ARRAYS = {dtype: np.empty(0, dtype) for dtype in (FLOAT32, FLOAT64)}
_MAX_CLASS_PRODUCTS = 2**19  # BLAS is faster at subtracting more products of the class means


def _make_schedule(n: int, d: int, class_count: int, item_size: int) -> Schedule | None:
    """Return the schedule of a pass, or None if it is too long for one kernel call."""
    row_ns, setup_ns = moments.estimate_row_ns(d, class_count > 0, item_size), d * (d + class_count)
    if (
        n * row_ns + 10 * setup_ns > scheduling.MAX_JOB_NS
        or class_count * d * d > _MAX_CLASS_PRODUCTS
    ):
        return None
    return scheduling.make_schedule(n, row_ns, 3 * setup_ns)


def compute_gram(X: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
    """Return `DesignMatrix.compute_gram` of float32 or float64 arrays, with float64 products."""
    n, d = X.shape
    if not (schedule := _make_schedule(n, d, 0, 8)):
        return None
    gram = np.empty((d, d))
    is_valid = kernels.compute_gram(
        schedule,
        id(X) + FIELDS_OFFSET,
        _READER(X.dtype),
        id(weights) + FIELDS_OFFSET,
        0 if weights is None else _READER(weights.dtype),
        n,
        get_block_row_count(d, n, FLOAT64),
        gram,
    )
    return gram if is_valid else None


def compute_moments(
    X: "DesignMatrix",
    weights: np.ndarray | None,
    codes: np.ndarray | None,
    class_count: int,
    center: bool,
    allow_float32: bool,
    allow_underflow: bool,
) -> ClassMoments | None:
    """Return `DesignMatrix.compute_moments` if all parts of X are arrays."""
    n, d, is_weighted = X.row_count, X.column_count, weights is not None
    dtype, precision = moments.choose_dtype(X, is_weighted, allow_float32)
    arrays = [part for part in X.parts if isinstance(part, np.ndarray)]
    if len(arrays) < len(X.parts) or (codes is not None and not center):
        return None
    if not (schedule := _make_schedule(n, d, 0 if codes is None else class_count, dtype.itemsize)):
        return None
    with_sums = center or dtype is FLOAT32 or not allow_underflow
    if weights is not None:
        arrays.append(weights[:, None])
    means, counts = np.zeros((3 - center, class_count, d)), np.empty(class_count)
    scatter = np.empty((d, d))
    positive_count = kernels.compute_moments(
        schedule,
        _EMPTY_ARRAYS[dtype],
        describe_blocks(arrays, packing.PACKERS[dtype]),
        n,
        is_weighted,
        0 if codes is None else codes.ctypes.data,
        moments.get_sample_size(class_count) if center else 0,
        with_sums,
        get_block_row_count(d, n, dtype),
        MIN_MEAN_SQUARE[dtype] * n,
        MAX_CANCELLATION,
        means,
        counts,
        scatter,
    )
    if positive_count < 0:
        return None
    column_sums = means[2, 0] if with_sums and not center else None
    return ClassMoments(scatter, counts, means[0], means[1], precision, positive_count, column_sums)
