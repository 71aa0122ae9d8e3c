"""The scatter matrix of dense blocks of rows: choose a shift, sum the products, check the result.

Products are taken of rows minus an *origin*, the median of a few rows from all over the data.
It is one of the data's values, so a constant column gives exact zeros. If the sums show that it is
far from the mean, the pass is repeated from the mean.
"""

import operator
from functools import singledispatch
from typing import TYPE_CHECKING, Protocol

import numpy as np

from fastml._kernels import packing
from fastml._kernels.linear import products
from fastml._kernels.linear.labels import sample_classes
from fastml._kernels.linear.means import select_medians
from fastml._kernels.linear.moments import center_classes
from fastml._matrix.memory import require_memory
from fastml._matrix.parts import FLOAT32, FLOAT64
from fastml._matrix.statistics import MAX_CANCELLATION, MIN_MEAN_SQUARE, ClassMoments
from fastml._matrix.weights import check_weights
from fastml._threading import SMALL_CHOLESKY, configure_blas_threads

if TYPE_CHECKING:
    from fastml._matrix.base import DesignMatrix

_MIN_FLOAT32_PRODUCTS = 2**22  # reading a value counts as 16 products
_MIN_BLAS_PRODUCTS = 2**17  # fewer take less time than limiting the threads of BLAS
_NO_CODES, _NO_WEIGHTS = np.empty(0, np.int32), np.empty(0)


class FusedSums(Protocol):
    """Further sums over the rows, which are taken in the same tasks as the products."""

    size: int
    row_ns: float
    totals: np.ndarray  # set by the pass

    def sum_rows(
        self, blocks: np.ndarray, start: int, stop: int, options: tuple, out: np.ndarray
    ) -> None:
        """Write `size` sums to `out`. `options` are the kernel's `weighted`, `codes`, `origins`."""


def require_scatter_memory(d: int) -> None:
    """Raise MemoryError unless the scatter matrix of `d` columns fits in memory."""
    if d > 2048:
        require_memory(16 * d**2, f"a {d} x {d} matrix", "use fewer columns")


def get_sample_size(class_count: int) -> int:
    """Return the rows per origin. The errors of many origins average out, so each needs fewer."""
    return 7 if class_count <= 4 else 3 if class_count <= 256 else 1


def estimate_row_ns(column_count: int, by_class: bool, item_size: int = 8) -> float:
    return column_count * (0.5 + by_class + 0.003 * item_size * column_count)


@singledispatch
def choose_origins(
    X: "DesignMatrix", weights: np.ndarray | None, codes: np.ndarray | None, class_count: int
) -> np.ndarray:
    """Return the median of a few rows with positive weight from each class, with shape (k, d)."""
    sample_size = get_sample_size(class_count)
    indices = np.zeros((class_count, sample_size), np.int64)
    sample_classes(
        X.row_count,
        _NO_CODES if codes is None else codes,
        _NO_WEIGHTS if weights is None else weights,
        np.zeros(class_count, np.int64),
        indices,
    )
    sample = np.ascontiguousarray(X.copy_rows(indices.ravel()))
    origins = np.empty((class_count, X.column_count))
    select_medians(sample.reshape(class_count, sample_size, -1), origins)
    return origins


def gains_from_float32(row_count: int, column_count: int) -> bool:
    """Return True if a pass is long enough for float32 products to save time."""
    return row_count * column_count * max(column_count, 16) >= _MIN_FLOAT32_PRODUCTS


def choose_dtype(
    X: "DesignMatrix", is_weighted: bool, allow_float32: bool
) -> tuple[np.dtype, float]:
    """Return the dtype of the products, and the relative error that it leaves in their sums."""
    if gains_from_float32(X.row_count, X.column_count):
        if not is_weighted and all(part.dtype.itemsize == 1 for part in X.parts):
            return FLOAT32, 2.0**-52  # bytes multiply and add exactly
        if allow_float32 and X.dtype == FLOAT32:
            return FLOAT32, 2.0**-23
    return FLOAT64, 2.0**-52


def _sum_products(
    X: "DesignMatrix",
    weights: np.ndarray | None,
    codes: np.ndarray | None,
    origins: np.ndarray,
    dtype: np.dtype,
    with_sums: bool,
    fused: FusedSums | None,
) -> np.ndarray:
    d, is_weighted = X.column_count, weights is not None
    class_count = 0 if codes is None else len(origins)
    shifts = packing.stack_origins(origins, dtype, by_class=codes is not None)
    options = is_weighted, with_sums, 0 if codes is None else codes.ctypes.data, shifts
    block_row_count = products.get_block_row_count(d, X.row_count, dtype)

    def run_task(blocks: np.ndarray, start: int, stop: int) -> np.ndarray:
        panel = packing.allocate_panel(d + products.PADDING_COLUMNS, block_row_count, dtype)
        totals = products.allocate_totals(d, class_count)
        products.add_products(blocks, start, stop, *options, panel, block_row_count, totals)
        return totals

    row_ns = estimate_row_ns(d, codes is not None, dtype.itemsize)
    setup_ns, reader = 20 * d * (d / 2 + class_count), packing.PACKERS[dtype]
    if fused is None:
        return X.map_blocks(
            run_task, row_ns, operator.iadd, weights=weights, reader=reader, setup_ns=setup_ns
        )

    def run_fused_task(blocks: np.ndarray, start: int, stop: int) -> list[np.ndarray]:
        out = np.empty(fused.size)
        fused.sum_rows(blocks, start, stop, (is_weighted, *options[2:]), out)
        return [run_task(blocks, start, stop), out]

    totals, fused.totals = X.map_blocks(
        run_fused_task,
        row_ns + fused.row_ns,
        np.errstate(all="ignore")(lambda sums, terms: list(map(operator.iadd, sums, terms))),
        weights=weights,
        setup_ns=setup_ns + 40 * fused.size,
    )
    return totals


def _center_classes(
    totals: np.ndarray, class_count: int, scatter: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's total weight and offset, and subtract their products from `scatter`."""
    if class_count * scatter.size < _MIN_BLAS_PRODUCTS:
        counts, offsets = np.empty(class_count), np.empty((class_count, len(scatter)))
        center_classes(totals, offsets, counts, scatter)
        return counts, offsets
    sums, counts = products.get_class_totals(totals, len(scatter), class_count)
    with np.errstate(all="ignore"), configure_blas_threads(len(scatter), SMALL_CHOLESKY):
        offsets = sums / np.where(counts > 0, counts, 1)[:, None]
        weighted_offsets = offsets * np.sqrt(counts)[:, None]
        scatter -= weighted_offsets.T @ weighted_offsets
    return counts, offsets


def compute_moments(
    X: "DesignMatrix",
    weights: np.ndarray | None,
    codes: np.ndarray | None,
    class_count: int,
    center: bool,
    allow_float32: bool,
    allow_underflow: bool,
    fused: FusedSums | None = None,
) -> ClassMoments:
    """Implement `DesignMatrix.compute_moments`."""
    d = X.column_count
    require_scatter_memory(d)
    origins = choose_origins(X, weights, codes, class_count) if center else np.zeros((1, d))
    dtype, precision = choose_dtype(X, weights is not None, allow_float32)
    if fused is not None:
        dtype, precision = FLOAT64, 2.0**-52
    scatter = np.empty((d, d))
    for remaining_attempts in range(4, -1, -1):
        with_sums = center or dtype == FLOAT32 or not allow_underflow
        totals = _sum_products(X, weights, codes, origins, dtype, with_sums, fused)
        if codes is None:
            counts, offsets = totals[d : d + 1].copy(), np.zeros((1, d))
            products.unpack_products(totals, center, offsets, scatter)
        else:
            products.unpack_products(totals, False, np.zeros((1, d)), scatter)
            counts, offsets = _center_classes(totals, class_count, scatter)
        minimum = MIN_MEAN_SQUARE[dtype] * X.row_count
        status = products.check_products(totals, scatter, minimum, MAX_CANCELLATION)
        if status == products.VALID or not remaining_attempts:
            break
        if status == products.NOT_FINITE:
            X.require_finite()
            check_weights(weights)
        if status == products.CANCELED:
            origins = origins + offsets
        elif dtype == FLOAT64:
            if status == products.UNDERFLOWED and allow_underflow:
                break
            raise X.make_magnitude_error(
                is_overflow=status == products.NOT_FINITE, is_weighted=weights is not None
            )
        dtype, precision = FLOAT64, 2.0**-52
    column_sums = totals[:d].copy() if with_sums and not center else None
    positive_count = int(totals[d + 1])
    return ClassMoments(scatter, counts, origins, offsets, precision, positive_count, column_sums)
