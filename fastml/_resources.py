"""Limits on CPUs and memory: those of the process, of its cgroups (v2) and of threadpoolctl."""

import math
import os
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import threadpoolctl

# Local to a thread, like the limit of OpenMP, so that overlapping limits are restored correctly.
thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)


def _list_cgroup_directories() -> list[Path]:
    """Return the directories of this process's cgroup and its ancestors, whose limits all apply."""
    cgroup = Path()
    with suppress(OSError):  # only Linux has cgroups
        cgroup = Path(Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip())
    return [Path("/sys/fs/cgroup", ancestor) for ancestor in (cgroup, *cgroup.parents)]


@cache
def _read_cpu_quota() -> float:
    """Return the CPU quota, rounded up to whole CPUs, or infinity.

    `joblib.cpu_count` is slow to import, and cannot be imported once the main thread has ended.
    """
    quotas = [math.inf]
    for directory in _list_cgroup_directories():
        with suppress(OSError, ValueError):  # the controller is off, or the quota is "max"
            quota, period = map(int, (directory / "cpu.max").read_text().split())
            quotas.append(math.ceil(quota / period))
    return min(quotas)


def read_cgroup_free_bytes() -> list[int]:
    """Return the memory that each cgroup with a limit can still allocate."""
    free_bytes = []
    for directory in _list_cgroup_directories():
        with suppress(OSError, ValueError):  # the controller is off, or the limit is "max"
            limit = int((directory / "memory.max").read_text())
            usage = int((directory / "memory.current").read_text())
            statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
            # The kernel reclaims the page cache before it enforces the limit.
            page_cache = int(statistics["active_file"]) + int(statistics["inactive_file"])
            free_bytes.append(limit - usage + page_cache)
    return free_bytes


def _count_usable_cpus() -> int:
    """Return the size of the affinity mask, capped by the CPU quota and ``OMP_NUM_THREADS``."""
    cpu_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    cpu_count = int(min(cpu_count, _read_cpu_quota()))
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(1, min(cpu_count, int(limit))) if limit.isdecimal() else cpu_count


def get_thread_count() -> int:
    """Return the number of threads that a call from this thread may use."""
    limit = thread_limit.get()
    return 1 if limit == 1 else min(_count_usable_cpus(), limit or 2**31)


class PoolController(threadpoolctl.LibController):
    """Applies `threadpool_limits` to fastml's thread pool."""

    user_api = internal_api = "fastml"
    # threadpoolctl finds a controller through a loaded shared library, and fastml has none.
    # NumPy's is loaded before any data exists, unlike Numba's.
    filename_prefixes = ("_multiarray_umath",)

    def get_num_threads(self) -> int:
        return get_thread_count()

    def set_num_threads(self, num_threads: int) -> None:
        # Restoring the original count removes the limit, so later changes of affinity apply.
        thread_limit.set(num_threads if 0 < num_threads < _count_usable_cpus() else None)

    def get_version(self) -> None:
        return None


threadpoolctl.register(PoolController)
