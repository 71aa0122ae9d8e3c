"""The division of a sum into tasks, for the workers of `parallel.py` or for the thread pool.

Python handles no signal during a kernel, so long jobs run on the pool. Either way, the tasks depend
on the shape alone.
"""

import math
import operator
import os
import threading
from collections.abc import Callable
from functools import partial

import numpy as np

from fastml import _threading

from .parallel import LOCKS, Schedule, serve_tasks

SERIAL_SCHEDULE: Schedule = 2**62, 0, 0
MAX_JOB_NS = 30_000_000  # in longer jobs, the hand-off to the pool is negligible
_MIN_JOB_NS = 25_000  # shorter jobs take less time than waking a worker saves
_TASK_OVERHEAD_NS = 4_000
_ROW_MULTIPLE = 32
_MAX_WORKER_COUNT = 63
_add_sums = np.errstate(all="ignore")(operator.iadd)  # callers check that the sum is finite


def _run_worker(state: np.ndarray, index: int, parent_id: int) -> None:
    """Serve tasks, except on a green thread of gevent, which would block its parent forever."""
    if threading.get_native_id() != parent_id:
        serve_tasks(state, index)


class _Workers:
    """The threads that run `serve_tasks`, and their shared state."""

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self.state, self.lock = np.zeros(LOCKS + _MAX_WORKER_COUNT, np.int64), threading.Lock()
        self.address, self.count = self.state.ctypes.data, 0

    def start_threads(self, worker_count: int) -> None:
        serve_tasks(self.state, -1)
        parent_id = threading.get_native_id()
        with self.lock:
            while self.count < worker_count and _threading.start_daemon_thread(
                f"fastml_kernel_{self.count}", _run_worker, self.state, self.count, parent_id
            ):
                self.count += 1


# glibc returns freed memory to the system beyond twice the largest block that it has freed. This
# block, which is never touched, spares the workspaces of each job their page faults.
np.empty(2**22, np.uint8)

_workers = _Workers()
if os.name == "posix":
    os.register_at_fork(after_in_child=_workers.reset_state)


def make_schedule(row_count: int, row_ns: float, setup_ns: float = 0.0) -> Schedule:
    """Return the `Schedule` of a job for this thread, and start the workers that it needs.

    `row_ns` and `setup_ns` are the estimated nanoseconds per row and per task.
    """
    if (job_ns := row_count * row_ns) < _MIN_JOB_NS:
        return SERIAL_SCHEDULE
    # The square root balances the cost of starting tasks against waiting for the last one.
    task_count = _threading.round_task_count(math.sqrt(job_ns / (_TASK_OVERHEAD_NS + setup_ns)))
    task_size = math.ceil(row_count / task_count / _ROW_MULTIPLE) * _ROW_MULTIPLE
    thread_count = _threading.count_free_threads()
    worker_count = min(thread_count - 1, (row_count - 1) // task_size, _MAX_WORKER_COUNT)
    if worker_count > _workers.count:
        _workers.start_threads(worker_count)
    return task_size, worker_count, _workers.address


def run_sum(
    task: Callable[[Schedule, int, int], np.ndarray],
    row_count: int,
    row_ns: float,
    setup_ns: float = 0.0,
) -> np.ndarray:
    """Return the sum of ``task(schedule, start, stop)`` over all rows."""
    if row_count * row_ns < MAX_JOB_NS:
        return task(make_schedule(row_count, row_ns, setup_ns), 0, row_count)
    task_size = _threading.compute_task_size(
        row_count, row_ns, multiple=_ROW_MULTIPLE, setup_ns=setup_ns
    )
    return _threading.run_tasks(partial(task, SERIAL_SCHEDULE), row_count, task_size, _add_sums)
