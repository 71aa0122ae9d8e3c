"""Conversion of array-likes to NumPy arrays, and of any dtype to one that the kernels read."""

import sys
from functools import lru_cache
from typing import Any, TypeGuard

import numpy as np

from fastml._data.aliases import ArrowArray, Tensor
from fastml._matrix import FLOAT64, ComputedColumns, Part, make_dtype_with_epsilon

from .input_types import get_input_type
from .integers import attach_narrow_ranges
from .sparse import is_sparse

_KERNEL_DTYPES = frozenset(np.dtype(code) for code in "bhiqBHIQfd")


def is_instance(data: object, library: str, *class_names: str) -> TypeGuard[Any]:
    """Return True if `data` is an instance of one of these classes, without importing `library`."""
    return _is_subclass(type(data), library, class_names)  # type: ignore[arg-type]


@lru_cache(1024)
def _is_subclass(cls: type, library: str, class_names: tuple[str, ...]) -> bool:
    module = sys.modules.get(library)  # if it is not imported, then `cls` is not from it
    return module is not None and issubclass(cls, tuple(getattr(module, n) for n in class_names))


def is_128_bits(dtype: object) -> bool:
    """Return True for the 128-bit integer dtypes of Polars, which NumPy lacks."""
    return type(dtype).__name__ in ("Int128", "UInt128")


def decode_dictionary(column: ArrowArray) -> ArrowArray:
    """Decode an Arrow dictionary column with nulls, which its conversion to NumPy would ignore."""
    if column.null_count and is_instance(column.type, "pyarrow", "DictionaryType"):
        return column.cast(column.type.value_type)
    return column


def _decode_categories(data: object) -> object:
    """Return `data` in a form whose missing categories `np.asarray` converts to NaN or None."""
    if is_instance(data, "pyarrow", "Array", "ChunkedArray"):
        return decode_dictionary(data)
    if is_instance(data, "pyarrow", "Table", "RecordBatch"):
        return data.from_arrays(list(map(decode_dictionary, data.columns)), data.schema.names)
    if is_instance(data, "pandas", "DataFrame") and any(t.name == "category" for t in data.dtypes):
        return np.column_stack([np.asarray(column) for _, column in data.items()])
    return data


def _convert_tensor(tensor: Tensor) -> np.ndarray:
    """Return a view of a CPU tensor. NumPy lacks bfloat16, which becomes float64 with its eps."""
    if tensor.dtype != sys.modules["torch"].bfloat16:
        return tensor.numpy()
    return tensor.double().numpy().view(make_dtype_with_epsilon(2.0**-7))


def as_array(data: Any, name: str) -> np.ndarray:
    """Convert an array-like to an ndarray. Raise for input that `np.asarray` would misread."""
    if data is None:
        raise ValueError(f"{name} is None; expected an array.")
    if input_type := get_input_type(data):
        raise TypeError(
            f"{name} is {input_type}, which this call cannot take here and will not load into "
            "memory. Pass a NumPy array, or see the manual's table of sources."
        )
    if is_sparse(data):
        raise TypeError(
            f"Sparse data was passed for {name}, but dense data is required. Use {name}.toarray()."
        )
    if hasattr(data, "recordmask") and np.ma.is_masked(data):
        row, *column = np.argwhere(np.atleast_1d(data.mask))[0].tolist()
        location = name + "".join(f", column {j}" for j in column)
        raise ValueError(f"Input contains a masked entry: {location}, row {row}.")
    if is_128_bits(getattr(data, "dtype", None)):
        data = data.to_list()  # which keeps labels exact
    elif is_instance(data, "torch", "Tensor"):
        return _convert_tensor(data.detach())
    elif not isinstance(data, np.ndarray | list | tuple):
        data = _decode_categories(data)
    try:
        return np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name} is not rectangular: {error}") from None


def _convert_objects(objects: np.ndarray, name: str, is_column: bool) -> np.ndarray:
    """Convert `objects` to float64, and None to NaN. Strings raise even if they would parse."""
    if not any(issubclass(cls, str | bytes) for cls in set(map(type, objects.flat))):
        try:
            return objects.astype(FLOAT64)
        except (TypeError, ValueError, OverflowError):
            pass
    for (row, column), value in np.ndenumerate(objects):
        location = f"{name}, row {row}" if is_column else f"{name}, column {column}, row {row}"
        if isinstance(value, str | bytes):
            raise ValueError(
                f"Input contains text (could not convert string to float: {value!r}): {location}."
            )
        try:
            float(np.nan if value is None else value)
        except (TypeError, OverflowError) as error:
            raise TypeError(
                f"Input contains a value that is not a real number: {location}: {error}"
            ) from None
    raise AssertionError("astype failed, but every element converts to float")


def as_part(matrix: np.ndarray, name: str, *, is_column: bool = False) -> Part:
    """Return `matrix` if the kernels read its dtype, else a conversion of it.

    With `is_column`, `name` identifies the only column, so errors omit the column index.
    """
    dtype = matrix.dtype
    if dtype in _KERNEL_DTYPES:
        return matrix
    if dtype.kind == "b":
        codes = matrix.view(np.uint8)  # NumPy reads every nonzero byte as True
        return codes if codes.max(initial=0) <= 1 else np.minimum(codes, 1)
    if dtype.kind in "iuf":
        native = dtype.newbyteorder("=")
        block_dtype = native if native in (np.int64, np.uint64) else FLOAT64
        return ComputedColumns(lambda rows: matrix[rows].astype(block_dtype), matrix.shape, native)
    if dtype.kind == "O":
        return attach_narrow_ranges(_convert_objects(matrix, name, is_column), matrix)
    if dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has dtype {dtype}.")
    if dtype.kind in "SUT":
        raise ValueError(
            f"{name} contains text (could not convert string to float: {matrix.item(0)!r}); "
            "convert it to numbers first."
        )
    raise ValueError(f"{name} has dtype {dtype}; convert it to numbers first.")
