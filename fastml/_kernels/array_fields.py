"""Block tables that a kernel builds from the C fields of ndarrays, for the shortest calls.

`describe_blocks` takes longer than a pass over 1,000 rows, and an array argument would compile the
kernel again for each dtype and layout. The order of these fields is part of NumPy's ABI.
"""

import numpy as np

from .aliases import IntArray
from .compile import inline_helper
from .strided_blocks import ADDRESS, COLUMN_COUNT, COLUMN_STRIDE, READER, ROW_STRIDE
from .vector import cast_to_pointer

_DATA, _NDIM, _SHAPE, _STRIDES = range(4)  # of `PyArrayObject_fields`
_INT32, _INT64 = np.zeros(1, np.int32), np.zeros(1, np.int64)


@inline_helper
def describe_array(blocks: IntArray, index: int, fields_address: int, reader: int) -> None:
    """Set ``blocks[index]`` to a matrix, or a vector as one column, that the caller keeps alive.

    `fields_address` is ``id(array) + strided_blocks.FIELDS_OFFSET``.
    """
    fields = cast_to_pointer(fields_address, _INT64)
    is_matrix = cast_to_pointer(fields_address + 8 * _NDIM, _INT32)[0] == 2
    shape, strides = (
        cast_to_pointer(fields[_SHAPE], _INT64),
        cast_to_pointer(fields[_STRIDES], _INT64),
    )
    blocks[index, READER], blocks[index, ADDRESS] = reader, fields[_DATA]
    blocks[index, ROW_STRIDE] = strides[0]
    blocks[index, COLUMN_STRIDE] = strides[1] if is_matrix else 0
    blocks[index, COLUMN_COUNT] = shape[1] if is_matrix else 1
