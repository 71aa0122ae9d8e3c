"""Arrays of any library that implements the array API standard, such as CuPy and PyTorch."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

type Array = Any  # the array API standard defines no array type

_namespaces: dict[type, ModuleType] = {np.ndarray: np}
_PROBE_ORDER = 256  # large enough for a library to select its tensor-core kernel


def get_namespace(array: Array) -> ModuleType:
    """Return the array API namespace of `array`."""
    if type(array) not in _namespaces:
        from array_api_compat import array_namespace

        _namespaces[type(array)] = array_namespace(array)
    return _namespaces[type(array)]


def copy_array_to_host(array: Array) -> np.ndarray:
    """Return a NumPy copy of `array`."""
    from array_api_compat import is_cupy_array, is_torch_array, to_device

    if is_cupy_array(array) or is_torch_array(array):  # their older releases lack DLPack's copy
        return np.asarray(to_device(array, "cpu"))
    return np.from_dlpack(array, device="cpu", copy=True)


def copy_arrays_to_host(arrays: list[Array]) -> list[np.ndarray]:
    """Return NumPy copies of `arrays`, which have one dtype, with one synchronization."""
    xp = get_namespace(arrays[0])
    values = copy_array_to_host(xp.concat([xp.reshape(array, (-1,)) for array in arrays]))
    copies, stop = [], 0
    for array in arrays:
        start, stop = stop, stop + int(np.prod(shape := tuple(array.shape)))
        copies.append(values[start:stop].reshape(shape))
    return copies


def copy_array_like(values: np.ndarray | float, reference: Array) -> Array:
    """Return a copy of the host `values` on the device of `reference`."""
    return get_namespace(reference).asarray(np.array(values, order="C"), device=reference.device)


def take_values(values: np.ndarray, indices: Array) -> Array:
    """Return ``values[indices]`` for host `values`, on the device of `indices`."""
    if isinstance(indices, np.ndarray):
        return values.take(indices)
    if values.dtype.kind == "u":  # PyTorch cannot index most unsigned dtypes
        return convert_dtype(take_values(values.astype(np.int64), indices), values.dtype)
    xp = get_namespace(indices)
    return xp.take(copy_array_like(values, indices), xp.astype(indices, xp.int64, copy=False))


def convert_dtype(array: Array, dtype: np.dtype) -> Array:
    """Return `array` in its library's equivalent of `dtype`, without a copy if it has that."""
    if isinstance(array, np.ndarray):
        return array.astype(dtype, copy=False)
    xp = get_namespace(array)
    return xp.astype(array, getattr(xp, dtype.name), copy=False)


def compute_mean(vector: Array) -> float:
    """Return the mean of `vector`, summed in float64."""
    xp = get_namespace(vector)
    return float(xp.sum(vector, dtype=xp.float64)) / vector.shape[0]


def concatenate_blocks(function: Callable[[slice], Array], blocks: list[slice]) -> Array:
    """Return the concatenation of `function` of consecutive `blocks`, one at a time in memory."""
    first = function(blocks[0])
    if len(blocks) == 1:
        return first
    shape = blocks[-1].stop, *first.shape[1:]
    out = get_namespace(first).empty(shape, dtype=first.dtype, device=first.device)
    out[blocks[0], ...] = first
    del first
    for rows in blocks[1:]:
        out[rows, ...] = function(rows)
    return out


def has_accurate_float32_products(reference: Array) -> bool:
    """Return False if float32 products on the device of `reference` are rounded to TF32 or less.

    A trial product detects any setting that causes this, such as PyTorch's autocast or CUPY_TF32.
    """
    xp, value = get_namespace(reference), 1 + 2.0**-13
    probe = xp.full((_PROBE_ORDER,) * 2, value, dtype=xp.float32, device=reference.device)
    return abs(float((probe @ probe)[0, 0]) / _PROBE_ORDER - value**2) < 2.0**-15
