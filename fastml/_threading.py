"""Threads: one pool that runs serial kernels, with results merged in a fixed order."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from queue import SimpleQueue
from typing import Any

from threadpoolctl import ThreadpoolController

from fastml._resources import get_thread_count, thread_limit

_CPU_COUNT = os.cpu_count() or 1
MIN_PARALLEL_NS = 200_000  # shorter jobs take less time than waking a thread saves
_TASK_OVERHEAD_NS = 40_000
_MAX_TASK_NS = 100_000_000  # Ctrl-C is seen between tasks
# Matrix orders at which LAPACK uses threads, but saves less time than their subsequent spinning
# costs the next pass.
SMALL_EIGENPROBLEM, SMALL_CHOLESKY = range(17, 401), range(32, 1500)

type _Request = tuple[threading.Lock, list[Callable[[], None]]]


def start_daemon_thread(name: str, function: Callable[..., None], *arguments: object) -> bool:
    """Start a worker. Return False once the main thread has ended: the caller runs the tasks."""
    try:
        threading.Thread(target=function, name=name, args=arguments, daemon=True).start()
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
        return False
    return True


class _ThreadPool:
    """Workers that block on one queue. Without futures, a hand-off costs only two lock operations.

    Each request has a lock. A worker holds it while it runs, and the caller acquires it at the end,
    which waits for a started request and cancels any other. Nested calls therefore cannot deadlock.
    """

    def __init__(self) -> None:
        self.requests: SimpleQueue[_Request] = SimpleQueue()
        self.lock = threading.Lock()
        self.worker_count = self.request_count = 0

    def serve_requests(self) -> None:
        while True:
            lock, functions = self.requests.get()
            if lock.acquire(blocking=False):
                try:
                    functions.pop()()
                finally:
                    lock.release()

    def start_workers(self, worker_count: int) -> None:
        while self.worker_count < worker_count and start_daemon_thread(
            f"fastml_{self.worker_count}", self.serve_requests
        ):
            self.worker_count += 1

    def run_concurrently(
        self, function: Callable[[], None], worker_count: int, stop: Callable[[], None]
    ) -> None:
        """Call `function`, which must not raise, here and on at most `worker_count` workers.

        `stop` makes those calls return early, if this thread is interrupted.
        """
        locks, functions = [], [function] * worker_count
        try:
            with self.lock:
                self.request_count += worker_count
                if self.request_count > self.worker_count:  # concurrent callers share the CPUs
                    self.start_workers(min(self.request_count, max(worker_count, _CPU_COUNT)))
            for _ in range(min(worker_count, self.worker_count)):
                locks.append(threading.Lock())
                self.requests.put((locks[-1], functions))
            function()
        finally:
            stop()
            with self.lock:
                self.request_count -= worker_count
            for lock in locks:
                lock.acquire()
            functions.clear()  # a canceled request must not keep the caller's arrays alive


class _ProcessState:
    """State that a forked child must reset: the thread pool and the BLAS thread limit."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.blas_users: set[object] = set()
        self.blas_threads: list[int] = []
        self.pool = _ThreadPool()

    def restore_blas_threads(self) -> None:
        for library, thread_count in zip(_find_blas_libraries(), self.blas_threads, strict=True):
            _set_thread_count(library, thread_count)

    def reset_after_fork(self) -> None:
        self.lock.release()
        self.pool = _ThreadPool()
        if self.blas_users:
            self.blas_users.clear()
            self.restore_blas_threads()


_process = _ProcessState()
if os.name == "posix":
    os.register_at_fork(  # with the lock held, `blas_users` matches the state of BLAS
        before=_process.lock.acquire,
        after_in_parent=_process.lock.release,
        after_in_child=_process.reset_after_fork,
    )


def count_free_threads() -> int:
    """Return the threads that this thread may use, less the workers that the pool has in use."""
    return max(get_thread_count() - _process.pool.request_count, 1)


def compute_task_size(
    item_count: int, item_ns: float, *, multiple: int = 1, setup_ns: float = 0.0
) -> int:
    """Return the number of items per task, which is independent of the thread count.

    The square root balances the cost of starting tasks against waiting for the last one.
    """
    job_ns = item_count * item_ns
    if job_ns < MIN_PARALLEL_NS:
        return item_count or 1
    task_ns = min(math.sqrt(job_ns * (_TASK_OVERHEAD_NS + setup_ns)), _MAX_TASK_NS)
    return math.ceil(item_count / round_task_count(job_ns / task_ns) / multiple) * multiple


def round_task_count(task_count: float) -> int:
    """Round to an even count, or a multiple of 16, which leaves none of 2 to 16 cores idle."""
    return 16 * round(task_count / 16) if task_count > 12 else 2 * math.ceil(task_count / 2)


def discard_results(_total: object, _result: object) -> None:
    return None


def run_tasks[Result](
    task: Callable[[int, int], Result],
    item_count: int,
    task_size: int,
    merge: Callable[[Result, Result], Any] = discard_results,
) -> Result:
    """Call ``task(start, stop)`` for each `task_size` items, and `merge` the results in order."""
    if item_count <= task_size:
        return task(0, item_count)
    starts = iter(range(0, item_count, task_size))
    lock = threading.Lock()
    pending_results: dict[int, Result] = {}
    errors: list[BaseException] = []
    merged: Any = None
    merged_stop = 0

    def get_next_start() -> int | None:
        with lock:  # without the GIL, two threads could take the same item
            return next(starts, None)

    def cancel_tasks() -> None:
        nonlocal starts
        starts = iter(())

    def run_pending_tasks() -> None:
        nonlocal merged, merged_stop
        try:
            while (start := get_next_start()) is not None:
                pending_results[start] = task(start, min(start + task_size, item_count))
                with lock:
                    while merged_stop in pending_results:
                        result = pending_results.pop(merged_stop)
                        merged = merge(merged, result) if merged_stop else result
                        merged_stop += task_size
        except BaseException as error:
            errors.append(error)
            cancel_tasks()

    worker_count = min(get_thread_count(), math.ceil(item_count / task_size)) - 1
    try:
        _process.pool.run_concurrently(run_pending_tasks, worker_count, cancel_tasks)
        if errors:  # Ctrl-C takes precedence over a task's error
            raise min(errors, key=lambda error: isinstance(error, Exception))
    finally:
        errors.clear()  # their tracebacks reference this list
    return merged


@cache
def _find_blas_libraries() -> list[Any]:
    import scipy.linalg  # noqa: F401  SciPy brings a BLAS of its own, found only once loaded

    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return [library for library in libraries if not _is_private_library(library.filepath)]


def _is_private_library(path: str) -> bool:
    """Return True for a BLAS bundled with a wheel other than NumPy and SciPy.

    That of faiss has a thread-local count, which another thread could not restore.
    """
    directory = os.path.basename(os.path.dirname(path))
    return directory.endswith(".libs") and directory not in ("numpy.libs", "scipy.libs")


def _set_thread_count(library: Any, thread_count: int) -> None:
    """OpenBLAS's controller ignores other threads until the first caller releases control."""
    library.set_num_threads(thread_count)
    if library.internal_api == "openblas":
        library.clear_controlling_thread()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The last of any overlapping users restores the count.

    On a small matrix, BLAS threads cost more to wake than they save, and then busy-wait.
    """
    user = object()
    with _process.lock:
        libraries = _find_blas_libraries()
        if not _process.blas_users:
            _process.blas_threads = [library.num_threads for library in libraries]
            for library in libraries:
                _set_thread_count(library, 1)
        _process.blas_users.add(user)
    try:
        yield
    finally:
        with _process.lock:
            if _process.blas_users == {user}:  # a forked child has restored it already
                _process.restore_blas_threads()
            _process.blas_users.discard(user)


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Keep kernels and BLAS on the calling thread, for a caller that already fills the cores."""
    token = thread_limit.set(1)
    try:
        with limit_blas_threads():
            yield
    finally:
        thread_limit.reset(token)


def configure_blas_threads(
    order: int, serial_orders: range = SMALL_EIGENPROBLEM
) -> AbstractContextManager[None]:
    """Limit BLAS to one thread if the matrix `order` is in `serial_orders`."""
    return limit_blas_threads() if order in serial_orders else nullcontext()
