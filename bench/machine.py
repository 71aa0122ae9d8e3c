"""Hardware description, measured hardware limits, and thread control during a timing."""

import os
import platform
import sys
import threading
import time
import timeit
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from pathlib import Path
from unittest import mock

import joblib
import llvmlite.binding
import numpy as np
import psutil
from threadpoolctl import threadpool_info, threadpool_limits

PACKAGES = ("fastml-kernels", "numpy", "scipy", "numba", "scikit-learn", "pandas", "statsmodels")
PEER_PACKAGES = (
    *("dask-ml", "faiss-cpu", "glum", "ikpls", "opentsne", "pyfixest", "python-picard"),
    *("scikit-learn-intelex", "skglm", "tabmat", "umap-learn"),
)


@cache
def get_max_threads():
    core_count = joblib.cpu_count()
    return min(core_count, int(os.environ.get("OMP_NUM_THREADS", core_count)))


def list_thread_counts():
    return sorted({2**k for k in range(get_max_threads().bit_length())} | {get_max_threads()})


@contextmanager
def limit_threads(thread_count):
    """Limit every loaded library to `thread_count` threads."""
    if thread_count == get_max_threads():
        yield
        return
    # oneDAL uses TBB, which threadpoolctl does not control.
    limit_onedal = getattr(sys.modules.get("daal4py"), "daalinit", lambda thread_count: None)
    with (
        mock.patch.dict(os.environ, OMP_NUM_THREADS=str(thread_count)),
        threadpool_limits(thread_count),
    ):
        limit_onedal(thread_count)
        try:
            yield
        finally:
            limit_onedal(get_max_threads())


def wait_until_idle(seconds):
    """Sleep for `seconds` or more, until no BLAS or OpenMP thread busy-waits (timeout: 1 s)."""
    poll_interval = 0.02
    time.sleep(max(0, seconds - poll_interval))
    for _ in range(50):
        start_cpu_time = time.process_time()
        time.sleep(poll_interval)
        if time.process_time() - start_cpu_time < poll_interval / 5:
            return


def _measure_min_seconds(call, thread_count):
    """Return the minimum time of `call`. Noise would raise the lower bound in fastml's favor."""
    wait_until_idle(0)
    with limit_threads(thread_count):
        times = timeit.repeat(call, number=1, repeat=5)
        repeat_count = min(200, int(0.1 / min(times)))
        return min(times + timeit.repeat(call, number=1, repeat=repeat_count))


@cache
def measure_read_seconds(byte_count, thread_count):
    """Return the time to read an array of `byte_count` bytes once, from cache if it fits."""
    values = np.ones(max(1, byte_count // 8))
    seconds = _measure_min_seconds(lambda: values.dot(values), thread_count)
    return min(seconds, measure_read_seconds(byte_count, 1)) if thread_count > 1 else seconds


@cache
def measure_flop_rate(dtype, thread_count):
    size = 1024
    a, b, out = np.ones((3, size, size), dtype)
    return 2 * size**3 / _measure_min_seconds(lambda: np.matmul(a, b, out=out), thread_count)


def estimate_lower_bound(shape, flops, thread_count):
    return max(
        measure_read_seconds(shape.byte_count, thread_count),
        flops / measure_flop_rate(shape.dtype, thread_count),
    )


def measure_peak_memory(call):
    """Return the result of `call` and its peak additional memory in bytes.

    tracemalloc misses native allocations, and the sampled resident size misses reused pages and
    short peaks, so the larger of the two is returned.
    """
    process, stop_event = psutil.Process(), threading.Event()

    def sample_resident_size(initial_bytes):
        peak_bytes = initial_bytes
        while not stop_event.wait(0.001):
            peak_bytes = max(peak_bytes, process.memory_info().rss)
        return peak_bytes - initial_bytes

    with ThreadPoolExecutor(1) as executor:
        resident_growth = executor.submit(sample_resident_size, process.memory_info().rss)
        tracemalloc.start()
        try:
            result = call()
            traced_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            stop_event.set()
    return result, max(traced_bytes, resident_growth.result())


def _get_processor_name():
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()} ({llvmlite.binding.get_host_cpu_name()})"


def identify_machine():
    """Return the properties that must be equal for two runs to be merged."""
    return {
        "processor": _get_processor_name(),
        "threads": get_max_threads(),
        "memory": f"{psutil.virtual_memory().total / 1e9:.0f} GB",
        "system": f"{platform.system()} {platform.machine()}",
    }


def describe_machine():
    """Return the hardware and its measured limits, for the report."""
    thread_count, read_bytes = get_max_threads(), 2**28
    flop_rate = measure_flop_rate(np.dtype(float), thread_count)
    read_rate = read_bytes / measure_read_seconds(read_bytes, thread_count)
    return identify_machine() | {
        "float64 matrix product": f"{flop_rate / 1e9:.0f} GFLOP/s",
        "read from memory": f"{read_rate / 1e9:.0f} GB/s",
    }


def describe_environment():
    """Return the Python version, and the versions of the packages and of BLAS."""
    versions = {
        package.name.lower().replace("_", "-"): package.version
        for package in metadata.distributions()
    }
    packages = [f"{name} {versions[name]}" for name in PACKAGES + PEER_PACKAGES if name in versions]
    blas_versions = {
        f"{pool['internal_api']} {pool['version']}"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    }
    return {
        "python": platform.python_version(),
        "packages": ", ".join(packages + sorted(blas_versions)),
    }
