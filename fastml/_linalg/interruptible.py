"""Matrix decompositions that Ctrl-C can interrupt, named after the routines that they wrap.

Python handles no signal until LAPACK returns, so a long call runs in a daemon thread. If the caller
is interrupted, that thread finishes and its result is discarded.
"""

import atexit
import contextvars
import ctypes
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import cython_lapack, lapack

type _LapackArgument = bytes | int | np.ndarray

# From these matrix orders, a call can take over 0.1 s.
_MIN_THREADED_EIGH_ORDER, _MIN_THREADED_CHOLESKY_ORDER = 800, 2500
_THREAD_NAME = "fastml-lapack"


def eigh(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `numpy.linalg.eigh` of `matrix`."""
    if len(matrix) < _MIN_THREADED_EIGH_ORDER:
        return np.linalg.eigh(matrix)
    return _run_in_thread(partial(np.linalg.eigh, matrix))


def svd(matrix: np.ndarray, **options: Any) -> Any:
    """Return `numpy.linalg.svd` of `matrix`."""
    if matrix.size * min(matrix.shape) < _MIN_THREADED_EIGH_ORDER**3:
        return np.linalg.svd(matrix, **options)
    return _run_in_thread(partial(np.linalg.svd, matrix, **options))


def compute_gram(matrix: np.ndarray) -> np.ndarray:
    """Return ``matrix.T @ matrix``."""
    if matrix.size * matrix.shape[1] < _MIN_THREADED_CHOLESKY_ORDER**3:
        return matrix.T @ matrix
    return _run_in_thread(lambda: matrix.T @ matrix)


def eigh_range(matrix: np.ndarray, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """Return eigenpairs `first` to `stop` - 1, in ascending order, from the lower triangle.

    LAPACK can return fewer than requested.
    """
    n = len(matrix)
    if n < 2 * _MIN_THREADED_EIGH_ORDER:
        values, vectors, pair_count, _, info = lapack.dsyevr(
            matrix, range="I", lower=True, il=first + 1, iu=stop, lwork=72 * n
        )
        pair_count = 0 if info else pair_count
        return values[:pair_count], vectors[:, :pair_count]
    values, vectors = np.empty(n), np.empty((n, stop - first), order="F")
    unused, found_count, support = np.zeros(1), np.zeros(1, np.int64), np.empty(2 * n, np.int64)
    problem = b"V", b"I", b"L", n, np.array(matrix, np.float64, order="F"), n
    selection = unused, unused, first + 1, stop, unused
    workspace = np.empty(72 * n), 72 * n, np.empty(10 * n, np.int64), 10 * n
    info = _call_lapack(
        "dsyevr", *problem, *selection, found_count, values, vectors, n, support, *workspace
    )
    pair_count = 0 if info else found_count[0]
    return values[:pair_count], vectors[:, :pair_count]


def cholesky(matrix: np.ndarray, *, clean: bool = True) -> tuple[np.ndarray, int]:
    """Return the upper factor and `info` of `dpotrf`. A Fortran `matrix` is overwritten."""
    n = len(matrix)
    if n < _MIN_THREADED_CHOLESKY_ORDER:
        return lapack.dpotrf(matrix, overwrite_a=True, clean=clean)
    upper = np.require(matrix, np.float64, ["F", "A", "W"])
    info = _call_lapack("dpotrf", b"U", n, upper, n)
    for j in range(n * clean):
        upper[j + 1 :, j] = 0
    return upper, info


def _call_lapack(name: str, *arguments: _LapackArgument) -> int:
    """Call the routine `name` without the GIL, which SciPy's wrappers hold; return `info`."""
    capsule, api = cython_lapack.__pyx_capi__[name], ctypes.pythonapi
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    pointer_getter = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer_getter(("PyCapsule_GetPointer", api))(capsule, get_name(capsule))
    # On a little-endian CPU, a 64-bit integer also serves a LAPACK that has 32-bit ones.
    arrays = [np.asarray(argument) for argument in (*arguments, 0)]
    routine = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))(address)
    _run_in_thread(lambda: routine(*(array.ctypes.data for array in arrays)))
    return int(arrays[-1])


def _run_in_thread[Result](function: Callable[[], Result]) -> Result:
    main_thread = threading.main_thread()
    if threading.current_thread() is not main_thread or not main_thread.is_alive():
        return function()  # other threads receive no signals, and none can start at exit
    future: Future[Result] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    context = contextvars.copy_context()  # includes NumPy's error state
    threading.Thread(
        target=context.run, args=(run_function,), name=_THREAD_NAME, daemon=True
    ).start()
    return future.result()


@atexit.register
def _join_abandoned_threads() -> None:
    """Wait for running calls, except after Ctrl-C: BLAS can hang if unloaded during a call."""
    if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        for thread in threading.enumerate():
            if thread.name == _THREAD_NAME:
                thread.join()
