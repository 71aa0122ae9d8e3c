"""Conversion of device arrays to a `DeviceMatrix`, and to class codes."""

from types import ModuleType

import numpy as np

from fastml._matrix import FLOAT32, FLOAT64, DeviceMatrix, get_epsilon, make_dtype_with_epsilon
from fastml._matrix.arrays import Array, convert_dtype, copy_array_to_host, get_namespace

_LABEL_BYTES = 64  # the workspace of a sort or a search, for each row
_HALF_EPSILONS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}  # the array API has neither dtype
_INTEGER_EPSILON = get_epsilon(np.dtype(np.int64))
_float64_devices: set[tuple[ModuleType, str]] = set()


def detach_tensor(array: Array) -> Array:
    """Keep PyTorch from recording operations on a tensor that requires gradients."""
    return array.detach() if hasattr(type(array), "detach") else array


def read_device_array(array: Array, name: str) -> DeviceMatrix:
    """Return the matrix of a 1-D or 2-D `array`, without copying it."""
    xp, device = get_namespace(array), array.device
    if (key := (xp, str(device))) not in _float64_devices:  # the query takes many allocations
        if "float64" not in xp.__array_namespace_info__().dtypes(device=device):
            raise TypeError(
                f"Accurate sums need float64, which {device} lacks; copy {name} to NumPy."
            )
        _float64_devices.add(key)
    dtype: np.dtype
    if array.dtype in (xp.float32, xp.float64):
        dtype, bits = (FLOAT32, 32) if array.dtype == xp.float32 else (FLOAT64, 64)
    elif eps := _HALF_EPSILONS.get(str(array.dtype).rpartition(".")[2]):
        dtype, bits = make_dtype_with_epsilon(eps), 16
    elif xp.isdtype(array.dtype, ("bool", "integral")):
        dtype = make_dtype_with_epsilon(_INTEGER_EPSILON)
        bits = 8 if array.dtype == xp.bool else xp.iinfo(array.dtype).bits
    else:
        raise ValueError(f"{name} must hold real numbers, got dtype {array.dtype}.")
    return DeviceMatrix.from_array(detach_tensor(array), dtype, name, bits // 8)


def encode_device_labels(y: DeviceMatrix) -> tuple[np.ndarray, Array]:
    """Return the sorted distinct values of the one column of `y`, and each row's index in them."""
    xp, (part,), blocks = y.xp, y.device_parts, y.split_rows(_LABEL_BYTES)
    if is_float := get_epsilon(part.dtype) != _INTEGER_EPSILON:
        y.require_finite()

    def read_labels(rows: slice) -> Array:
        return xp.astype(part[rows][:, 0], xp.float64 if is_float else xp.int64)

    distinct = [xp.unique_values(read_labels(rows)) for rows in blocks]
    values = np.unique(copy_array_to_host(xp.concat(distinct)))
    classes = values.astype(y.dtype if is_float else copy_array_to_host(part[0:1]).dtype)
    order = classes.argsort()  # which differs for uint64 values that wrap
    code_dtype = np.dtype(np.int8 if len(classes) < 128 else np.int32)
    device_values = y.copy_to_device(values)
    ranks = convert_dtype(y.copy_to_device(order.argsort()), code_dtype)
    return classes[order], y.concatenate_blocks(
        lambda rows: xp.take(ranks, xp.searchsorted(device_values, read_labels(rows))), _LABEL_BYTES
    )
