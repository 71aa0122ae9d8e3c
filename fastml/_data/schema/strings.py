"""Dictionary encoding of short strings, on the buffers of an Arrow or Polars column."""

import sys
from collections.abc import Hashable

import numpy as np

from fastml._data.aliases import ArrowArray
from fastml._data.conversion import is_instance
from fastml._kernels.linear.codes import MAX_SHORT_LEVELS, encode_offset_strings, make_hash_table
from fastml._kernels.linear.codes import encode_string_views as encode_views
from fastml._matrix import make_readonly

_MIN_CHUNK_ROWS = 2048  # below this, the library's own encoding costs less than the setup
_OFFSET_DTYPES = {"string": np.int32, "large_string": np.int64}


def encode_short_strings(column: ArrowArray) -> tuple[np.ndarray, list[Hashable]] | None:
    """Return the codes and values of a string column, or None if it is small, or if its strings
    are too long or too many for the kernels. Each string is compared as two machine words."""
    if len(column) < _MIN_CHUNK_ROWS:
        return None
    if is_instance(column, "polars", "Series"):
        if "pyarrow" not in sys.modules:  # importing it takes longer than this saves
            return None
        level = sys.modules["polars"].CompatLevel.newest()
        chunks = [chunk.to_arrow(compat_level=level) for chunk in column.get_chunks()]
    else:
        chunks = getattr(column, "chunks", [column])
    type_name = str(chunks[0].type)
    is_supported = type_name in _OFFSET_DTYPES or type_name == "string_view"
    if not is_supported or len(column) < _MIN_CHUNK_ROWS * len(chunks):
        return None
    codes, table = np.empty(len(column), np.int32), make_hash_table()
    first_rows = np.empty(MAX_SHORT_LEVELS, np.int64)
    start, value_count, values = 0, 0, list[Hashable]()
    for chunk in filter(len, chunks):
        out, first, buffers = codes[start : start + len(chunk)], chunk.offset, chunk.buffers()
        state = table, first_rows, value_count, out
        if type_name == "string_view":
            views = np.frombuffer(buffers[1], np.uint64, 2 * len(chunk), 16 * first)
            value_count = encode_views(make_readonly(views, np.uint64), *state)
        else:
            dtype = _OFFSET_DTYPES[type_name]
            offsets = np.frombuffer(buffers[1], dtype, first + len(chunk) + 1)[first:]
            data = make_readonly(np.frombuffer(buffers[2] or b"", np.uint8), np.uint8)
            value_count = encode_offset_strings(make_readonly(offsets, np.int64), data, *state)
        if value_count < 0:
            return None
        new_rows = first_rows[len(values) : value_count].tolist()
        if chunk.null_count:  # a null holds arbitrary bytes, which may equal those of a string
            out[chunk.is_null().to_numpy(zero_copy_only=False)] = -1
            from_buffers = sys.modules["pyarrow"].Array.from_buffers
            chunk = from_buffers(chunk.type, len(chunk), [None, *buffers[1:]], 0, first)
        try:
            values += [chunk[row].as_py() for row in new_rows]
        except UnicodeDecodeError:
            return None
        start += len(chunk)
    return codes, values
