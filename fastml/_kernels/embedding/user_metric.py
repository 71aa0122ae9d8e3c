"""Compiling a user's function of two points that returns a distance and its gradient."""

import math
import pickle
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError
from numba.extending import is_jitted

from ..aliases import Pointer
from .metrics import BLOCK_SIZE, CALLBACK_TYPES

COMPILE_ERRORS = NumbaError, TypeError


@lru_cache(8)
def compile_user_metric(function: Callable[..., Any], pickled_arguments: bytes) -> Any:
    """Return a callback like `measure_named_metric`, which must outlive any use of its `address`.

    A callback cannot raise. It sets ``options[0]`` to 1 if `function` does, or if the gradient is
    too short.
    """
    compiled = function if is_jitted(function) else numba.njit(function, error_model="numpy")
    arguments = pickle.loads(pickled_arguments)

    @numba.njit
    def measure_lanes(block: Pointer, axis_count: int) -> None:
        x, y = np.empty(axis_count, np.float32), np.empty(axis_count, np.float32)
        rows = numba.carray(block, (3 * axis_count + 1, BLOCK_SIZE))
        for i in range(BLOCK_SIZE):
            for axis in range(axis_count):
                x[axis], y[axis] = rows[axis, i], rows[axis_count + axis, i]
            distance, gradient = compiled(x, y, *arguments)
            if len(gradient) < axis_count:
                raise ValueError
            rows[-1, i] = 0 if math.isnan(distance) else distance
            for axis in range(axis_count):
                rows[2 * axis_count + axis, i] = 0 if math.isnan(gradient[axis]) else gradient[axis]

    def measure_user_metric(block: Pointer, options: Pointer, axis_count: int) -> None:
        try:
            measure_lanes(block, axis_count)
        except Exception:
            options[0] = 1

    return numba.cfunc(numba.void(*CALLBACK_TYPES))(measure_user_metric)
