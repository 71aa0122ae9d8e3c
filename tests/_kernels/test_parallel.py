"""Jobs that a kernel splits among its own workers."""

import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastml
from fastml import _threading
from fastml._kernels import parallel, scheduling
from fastml._kernels.compile import inline_helper

X = np.random.default_rng(0).normal(size=(10_001, 13))


@inline_helper
def count_rows(start, stop, out, visit_counts, workspace_size):
    out[0] = np.ones(workspace_size).sum() * (stop - start)
    for i in range(start, stop):
        visit_counts[i] += 1


count_rows_in_parallel = parallel.make_parallel_sum(count_rows)


@numba.njit(nogil=True)
def visit_rows(schedule, visit_counts, workspace_size):
    out = np.empty(1)
    count_rows_in_parallel(schedule, 0, len(visit_counts), out, (visit_counts, workspace_size))
    return out[0]


def get_gram_bytes():
    return fastml.gram(X).tobytes()


@pytest.fixture(autouse=True)
def four_threads(monkeypatch):
    monkeypatch.setattr(_threading, "get_thread_count", lambda: 4)


def test_each_row_is_visited_once_under_concurrent_callers():
    def run_jobs(row_count):
        visit_counts = np.zeros(row_count, np.int64)
        for _ in range(500):
            assert (
                visit_rows(scheduling.make_schedule(row_count, 1e3), visit_counts, 1) == row_count
            )
        assert_array_equal(visit_counts, 500)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(run_jobs, [1, 33, 64, 1000, 5001, 9999]))


@pytest.mark.parametrize("thread_count", [1, 4])
def test_a_failed_allocation_raises_and_frees_the_workers(thread_count, monkeypatch):
    monkeypatch.setattr(_threading, "get_thread_count", lambda: thread_count)
    schedule, visit_counts = scheduling.make_schedule(1000, 1e3), np.zeros(1000, np.int64)
    with pytest.raises(MemoryError):
        visit_rows(schedule, visit_counts, 2**55)
    assert visit_rows(schedule, visit_counts, 1) == 1000
    assert not scheduling._workers.state[parallel._IS_BUSY]


def test_same_bits_at_any_thread_count(monkeypatch):
    def compute_results(thread_count):
        monkeypatch.setattr(_threading, "get_thread_count", lambda: thread_count)
        gradients = [fastml.loss_gradient(A, X[:, 0].copy(), X[0])[1] for A in (X, X.copy("F"))]
        coef = fastml.LogisticRegression().fit(X, X[:, :3].sum(axis=1) > X[::-1, 0]).coef_
        return [a.tobytes() for a in (fastml.gram(X), fastml.covariance(X), *gradients, coef)]

    assert compute_results(1) == compute_results(2) == compute_results(7)


def test_idle_workers_block():
    get_gram_bytes()
    workers, deadline = scheduling._workers, time.monotonic() + 60
    assert workers.count >= 3
    while not workers.state[parallel.LOCKS :][: workers.count].all():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def test_one_thread_limit_uses_no_worker(monkeypatch):
    monkeypatch.undo()
    with _threading.limit_to_one_thread():
        assert scheduling.make_schedule(10_000, 100.0)[1] == 0


def test_green_threads_leave_all_tasks_to_the_caller(monkeypatch):
    def start_green_thread(_name, function, *arguments):
        function(*arguments)  # as under gevent, it runs on this thread until it yields
        return True

    def serve_tasks(_state, index):
        assert index < 0, "a worker would block the caller"

    expected = get_gram_bytes()
    monkeypatch.setattr(_threading, "start_daemon_thread", start_green_thread)
    monkeypatch.setattr(scheduling, "serve_tasks", serve_tasks)
    monkeypatch.setattr(scheduling, "_workers", scheduling._Workers())
    assert get_gram_bytes() == expected
    assert scheduling._workers.count == 3


def list_child_results():
    return get_gram_bytes(), [thread.name for thread in threading.enumerate()]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_its_own_workers():
    expected = get_gram_bytes()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        actual, thread_names = pool.apply_async(list_child_results).get(60)
    assert actual == expected
    assert "fastml_kernel_0" in thread_names
