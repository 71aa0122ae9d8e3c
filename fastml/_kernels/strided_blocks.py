"""Kernel input: a table of *strided blocks*, matrices that are concatenated by columns.

Each block stores the address of a *reader*, a callback compiled for its dtype. Kernels access the
data only through readers, so they are compiled once for all dtypes, layouts and tables.
"""

import ctypes
from collections.abc import Callable
from functools import cache

import numba
import numpy as np
from llvmlite import ir
from numba import types

from .aliases import IntArray, IRValue, NumbaType, Pointer
from .compile import compile_callback, inline_helper
from .vector import Emitter, get_void_type, primitive

READER, ADDRESS, ROW_STRIDE, COLUMN_STRIDE, COLUMN_COUNT = range(5)  # the fields of a block
# The C fields of an ndarray, of which the first is its data, are at ``id(array) + FIELDS_OFFSET``.
FIELDS_OFFSET = object.__basicsize__

Reader = Callable[[np.dtype], int]


def make_reader(function: Callable[..., None], *argument_types: NumbaType) -> Reader:
    """Return a function that maps a dtype to the address of `function` compiled for it.

    The signature is ``function(source, row_stride, column_stride, row_count, column_count,
    *arguments)``.
    """

    @cache
    def get_reader_address(dtype: np.dtype) -> int:
        source = types.CPointer(numba.from_dtype(dtype))
        return compile_callback(function, source, *[types.int64] * 4, *argument_types).address

    return get_reader_address


def describe_blocks(matrices: list[np.ndarray], read: Reader, first_row: int = 0) -> np.ndarray:
    """Return the block table for `matrices`, whose row 0 has the index `first_row`.

    The table stores raw addresses, so the caller must keep `matrices` alive.
    """
    table = []
    for matrix in matrices:
        row_stride, column_stride = matrix.strides
        assert isinstance(matrix, np.ndarray)
        # `matrix.ctypes.data` would take a tenth of the time of a short pass.
        address = ctypes.c_ssize_t.from_address(id(matrix) + FIELDS_OFFSET).value
        address -= first_row * row_stride
        table.append((read(matrix.dtype), address, row_stride, column_stride, matrix.shape[1]))
    return np.array(table, np.int64)


@primitive(get_void_type)
def call_address(emitter: Emitter, address: IRValue, *arguments: IRValue) -> None:
    """Call the function at `address`, a build from `compile_callback`."""
    function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    emitter.builder.call(emitter.builder.inttoptr(address, function_type.as_pointer()), arguments)


@inline_helper
def read_block(
    blocks: IntArray,
    block_index: int,
    start: int,
    row_count: int,
    arguments: tuple[Pointer, Pointer, Pointer | int, int],
) -> int:
    """Call a block's reader on `row_count` rows from `start`, and return its column count."""
    row_stride, column_stride, column_count = (
        blocks[block_index, ROW_STRIDE],
        blocks[block_index, COLUMN_STRIDE],
        blocks[block_index, COLUMN_COUNT],
    )
    a, b, c, d = arguments
    source = blocks[block_index, ADDRESS] + start * row_stride
    call_address(
        blocks[block_index, READER],
        source,
        row_stride,
        column_stride,
        row_count,
        column_count,
        a,
        b,
        c,
        d,
    )
    return column_count


@inline_helper
def count_block_bytes(blocks: IntArray, row_count: int) -> int:
    """Return the number of bytes that `row_count` rows span."""
    byte_count = 0
    for block_index in range(blocks.shape[0]):
        row_stride = blocks[block_index, ROW_STRIDE]
        byte_count += (
            row_count
            * row_stride
            * (
                blocks[block_index, COLUMN_COUNT]
                if row_stride < blocks[block_index, COLUMN_STRIDE]
                else 1
            )
        )
    return byte_count


@inline_helper
def get_next_prefetch_range(
    blocks: IntArray, row: int, row_count: int, cursor: tuple[int, int, int], byte_count: int
) -> tuple[int, tuple[int, int, int]]:
    """Iterate over the memory of `row_count` rows from `row`, `byte_count` bytes at a time.

    Returns an address and the next cursor. The initial `cursor` is (0, 0, 0).
    """
    block_index, column, offset = cursor
    if block_index == blocks.shape[0]:
        return blocks[0, ADDRESS], cursor
    row_stride, column_stride = blocks[block_index, ROW_STRIDE], blocks[block_index, COLUMN_STRIDE]
    address = blocks[block_index, ADDRESS] + row * row_stride + column * column_stride + offset
    if offset + byte_count < row_count * row_stride:
        return address, (block_index, column, offset + byte_count)
    if row_stride < column_stride and column + 1 < blocks[block_index, COLUMN_COUNT]:
        return address, (block_index, column + 1, 0)
    return address, (block_index + 1, 0, 0)
