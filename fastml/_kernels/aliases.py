"""Type annotations for kernel signatures. Numba ignores them and infers its own types."""

from typing import Any, Protocol

import numpy as np
from llvmlite import ir
from numba import types


class Pointer(Protocol):
    """A raw pointer, or a contiguous array used as a pointer to its first element."""

    def __getitem__(self, index: int | np.integer, /) -> Any: ...
    def __setitem__(self, index: int | np.integer, value: Any, /) -> None: ...


class Vector(Protocol):
    """One SIMD register of floats. A scalar operand is broadcast to every lane."""

    def __add__(self, other: "Vector | float", /) -> "Vector": ...
    def __radd__(self, other: float, /) -> "Vector": ...
    def __sub__(self, other: "Vector | float", /) -> "Vector": ...
    def __rsub__(self, other: float, /) -> "Vector": ...
    def __mul__(self, other: "Vector | float", /) -> "Vector": ...
    def __rmul__(self, other: float, /) -> "Vector": ...
    def __truediv__(self, other: "Vector | float", /) -> "Vector": ...
    def __rtruediv__(self, other: float, /) -> "Vector": ...
    def __neg__(self) -> "Vector": ...
    def __abs__(self) -> "Vector": ...


type FloatArray = np.ndarray[Any, np.dtype[np.floating]]
type IntArray = np.ndarray[Any, np.dtype[np.integer]]
type BoolArray = np.ndarray[Any, np.dtype[np.bool]]
type CSRArrays = tuple[IntArray, IntArray, FloatArray]  # (indptr, indices, data)
type DoubleDouble = tuple[Vector, Vector]  # (high, low)
type PointVector = tuple[Vector, ...]  # one vector per axis, one point per lane

type IRValue = ir.Value  # a value in the LLVM code that a primitive emits
type NumbaType = types.Type
