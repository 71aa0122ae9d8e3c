"""Operations on an (m, `BLOCK_WIDTH`) block of float64 vectors, whose rows are cache lines."""

import numpy as np
from numba import types
from numba.extending import register_model

from ..aliases import CSRArrays, FloatArray, IRValue
from ..compile import kernel
from ..cpu import LINE_BYTES
from ..vector import (
    Emitter,
    VectorType,
    _VectorModel,
    get_address,
    multiply_add,
    offset_pointer,
    prefetch,
    primitive,
    store,
)

BLOCK_WIDTH = LINE_BYTES // 8
_PREFETCH_DISTANCE = 24  # in entries


class _RowType(VectorType):
    """A row of a block, which LLVM splits into as many registers as it needs."""

    def __init__(self) -> None:
        super().__init__(types.float64)
        self.name, self.lane_count = "BlockRow", BLOCK_WIDTH


register_model(_RowType)(_VectorModel)


@primitive(lambda _source, _index: _RowType())
def _load_row(emitter: Emitter, source: IRValue, index: IRValue) -> IRValue:
    return emitter.load(source, index, BLOCK_WIDTH)


@primitive(_RowType)
def _make_zero_row(emitter: Emitter) -> IRValue:
    return emitter.context.get_constant_null(emitter.result)


@kernel
def add_symmetric_product(
    matrix: CSRArrays,
    is_gram: bool,
    factor: float,
    start: int,
    stop: int,
    block: FloatArray,
    out: FloatArray,
) -> None:
    """Add ``factor * A @ block`` to `out`. With M as `matrix`, whose rows outside `start` to `stop`
    are taken as 0, A is ``M.T @ M`` if `is_gram`, else ``M.T + M``."""
    indptr, indices, values = matrix[0], offset_pointer(matrix[1], 0), offset_pointer(matrix[2], 0)
    source, target = offset_pointer(block, 0), offset_pointer(out, 0)
    last_entry = matrix[1].size - 1
    for i in range(start, stop):
        first, last = np.int64(indptr[np.uint64(i)]), np.int64(indptr[np.uint64(i + 1)])
        vector = _make_zero_row()
        for entry in range(first, last):
            # Each short row ends in a mispredicted branch, so the CPU does not look this far ahead.
            index = np.int64(indices[min(entry + _PREFETCH_DISTANCE, last_entry)]) * BLOCK_WIDTH
            prefetch(get_address(offset_pointer(source, index)))
            prefetch(get_address(offset_pointer(target, index)))
            index = np.int64(indices[entry]) * BLOCK_WIDTH
            vector = multiply_add(_load_row(source, index), values[entry], vector)
        if not is_gram:
            index = np.int64(i) * BLOCK_WIDTH
            store(target, index, multiply_add(vector, factor, _load_row(target, index)))
            vector = _load_row(source, index)
        vector = vector * factor
        for entry in range(first, last):
            index = np.int64(indices[entry]) * BLOCK_WIDTH
            store(target, index, multiply_add(vector, values[entry], _load_row(target, index)))


@kernel
def add_to_first_block(blocks: FloatArray, start: int, stop: int) -> None:
    """Add rows `start` to `stop` of the other `blocks` to those of the first."""
    values, size = offset_pointer(blocks, 0), blocks[0].size
    for index in range(start * BLOCK_WIDTH, stop * BLOCK_WIDTH, BLOCK_WIDTH):
        total = _load_row(values, index)
        for k in range(1, len(blocks)):
            total = total + _load_row(values, k * size + index)
        store(values, index, total)


@kernel
def compute_column_dots(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return the rows ``sum(left * right)`` and ``sum(left * left)``, summed over axis 0."""
    first, second = offset_pointer(left, 0), offset_pointer(right, 0)
    products = squares = _make_zero_row()
    for index in range(0, left.size, BLOCK_WIDTH):
        vector = _load_row(first, index)
        products = multiply_add(vector, _load_row(second, index), products)
        squares = multiply_add(vector, vector, squares)
    out = np.empty((2, BLOCK_WIDTH))
    store(out, 0, products)
    store(out, BLOCK_WIDTH, squares)
    return out


@kernel
def add_scaled_columns(
    block: FloatArray, factors: FloatArray, addend: FloatArray, out: FloatArray
) -> None:
    """Set `out` to ``block * factors + addend``."""
    source, other = offset_pointer(block, 0), offset_pointer(addend, 0)
    target, vector = offset_pointer(out, 0), _load_row(factors, 0)
    for index in range(0, block.size, BLOCK_WIDTH):
        store(
            target, index, multiply_add(_load_row(source, index), vector, _load_row(other, index))
        )


@kernel
def scale_rows(factors: FloatArray, block: FloatArray, out: FloatArray) -> None:
    """Set `out` to ``factors[:, None] * block``."""
    source, target = offset_pointer(block, 0), offset_pointer(out, 0)
    for i in range(factors.size):
        index = i * BLOCK_WIDTH
        store(target, index, _load_row(source, index) * factors[i])
