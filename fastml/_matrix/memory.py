"""Checks of the available memory, made before a large allocation."""

import numpy as np

from fastml._resources import read_cgroup_free_bytes

_UNCHECKED_BYTES = 2**26  # querying the system takes longer than a job of this size


def _get_available_bytes() -> int:
    import psutil

    process = psutil.Process()
    usage, limits = process.memory_info(), [psutil.virtual_memory().available]
    if psutil.LINUX:
        address_space = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space != psutil.RLIM_INFINITY:
            limits.append(address_space - usage.vms)
        limits += read_cgroup_free_bytes()
    return max(min(limits), 0)


def require_memory(byte_count: float, description: str, remedy: str) -> None:
    """Raise MemoryError unless `byte_count` are free."""
    if byte_count > _UNCHECKED_BYTES and byte_count > (free_bytes := _get_available_bytes()):
        description, remedy = (
            text[0].upper() + text[1:].rstrip(".") for text in (description, remedy)
        )
        raise MemoryError(
            f"{description} needs {byte_count / 1e9:,.2f} GB, but {free_bytes / 1e9:,.2f} GB "
            f"are free. {remedy}."
        )


def as_contiguous(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` as a writable, aligned, C-contiguous float64 array, copied only if needed."""
    if matrix.nbytes > _UNCHECKED_BYTES // 8 and not (
        matrix.dtype == float and matrix.flags.carray
    ):
        description = f"a float64 copy of a {len(matrix):,} x {matrix.shape[1]:,} matrix"
        require_memory(8 * matrix.size, description, "pass a writable float64 array in C order")
    return np.require(matrix, np.float64, ["C", "A", "W", "E"])
