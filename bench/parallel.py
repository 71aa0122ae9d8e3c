"""Predict each method's speedup on many cores by Amdahl's law, from a run on one core.

The thread pool is replaced by a serial loop that takes the CPU time of each task. Those
are scheduled on the cores, and all other time is serial, including that of BLAS outside the pool.
A function's tasks take at least as long as they hold the GIL, which a signal handler samples.
The prediction ignores memory bandwidth, and the latency of waking threads and of passing the GIL.
"""

import argparse
import ctypes
import gc
import heapq
import operator
import signal
import sys
import time
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from unittest import mock

import numba
import numpy as np
from threadpoolctl import threadpool_limits

from bench import machine
from bench.case import Shape
from bench.cases import CASES_BY_NAME
from bench.tables import format_duration, format_shape, format_table
from fastml import _resources, _threading
from fastml._kernels import scheduling
from fastml._kernels.vector import cast_to_pointer

_RUN_SUM, _MAX_KERNEL_JOB_NS = scheduling.run_sum, scheduling.MAX_JOB_NS
SAMPLE_SECONDS = 0.001
_SAMPLE_COUNTS = np.zeros(2, np.int64)  # with the GIL released, and held
TALL_SHAPE = Shape(2_000_000, 64)
# Any other case runs at its largest target shape.
SHAPES_BY_CASE = {
    **dict.fromkeys(["gram", "covariance", "scatter", "loss_gradient"], TALL_SHAPE),
    **dict.fromkeys(["LinearRegression", "PCA", "LDA", "RidgeCV", "SGDRegressor"], TALL_SHAPE),
    **dict.fromkeys(["linear_predict", "PCA_transform", "pipeline_cross_val_score"], TALL_SHAPE),
    "FactorAnalysis": TALL_SHAPE,
    **dict.fromkeys(["summary_HC3", "Lasso", "LassoCV"], Shape(1_000_000, 64)),
    **dict.fromkeys(["LogisticRegression", "HuberRegressor"], Shape(1_000_000, 50, n_classes=2)),
    "QuantileRegressor": Shape(200_000, 20),
    "PolynomialRegression": Shape(2_000_000, 6),
    "curve_fit": Shape(4_000_000, 2),
    "table_flights": Shape(3_000_000, 8, "pandas"),
    "absorb_flights": Shape(2_000_000, 6, "pandas"),
    "Ridge_one_hot": Shape(3_000_000, 1_000),
    "PLSRegression": Shape(1_000_000, 90),
    **dict.fromkeys(["TruncatedSVD_counts", "NMF_counts"], Shape(30_000, 20_000)),
    "FastICA": Shape(500_000, 32),
    "KMeans": Shape(300_000, 50),
    "KernelPCA": Shape(10_000, 50),
    "neighbors": Shape(30_000, 50),
    "MDS": Shape(3_000, 50),
    "Isomap": Shape(10_000, 3, "roll"),
    "LocallyLinearEmbedding": Shape(50_000, 3, "roll"),
    **dict.fromkeys(["TSNE", "UMAP"], Shape(20_000, 50)),
}


def compute_makespan(task_times, merge_times, core_count):
    """Return when the last merge ends. Tasks start in order on the first idle core, and each merge
    follows its task and the previous merge."""
    end_times, merge_end_time = [0.0] * core_count, 0.0
    for task_seconds, merge_seconds in zip(task_times, merge_times, strict=True):
        task_end_time = end_times[0] + task_seconds
        merge_end_time = max(merge_end_time, task_end_time) + merge_seconds
        heapq.heapreplace(end_times, task_end_time + merge_seconds)
    return max(*end_times, merge_end_time)


def _get_location(frame):
    """Return the innermost function of fastml on the stack of `frame`."""
    while frame and not frame.f_globals["__name__"].startswith("fastml"):
        frame = frame.f_back
    if frame is None:
        return "the caller"
    module = frame.f_globals["__name__"].removeprefix("fastml.")
    return f"{module}.{frame.f_code.co_qualname.partition('.<')[0]}"


class Profile:
    """The serial and the parallel time of a call, with `run_tasks` in place of the pool's."""

    def __init__(self, core_count):
        self.core_count, self.depth, self.sample_time = core_count, 0, time.process_time()
        self.serial_times = Counter()  # outside the tasks, by function
        self.idle_times = Counter()  # predicted, for merges and few or unequal tasks, by function
        self.times_by_task_count = Counter()
        self.gil_times = Counter()  # in the tasks and merges of the pool, by function
        self.makespans = Counter()  # predicted for the same, without contention for the GIL
        self.saved_seconds = 0.0  # predicted

    @property
    def total_seconds(self):
        return self.serial_times.total() + self.times_by_task_count.total()

    @property
    def gil_wait_times(self):
        excess_times = self.gil_times - self.makespans  # only the positive differences
        return Counter({f"{name} (GIL)": seconds for name, seconds in excess_times.items()})

    @property
    def limiting_times(self):
        return self.serial_times + self.idle_times + self.gil_wait_times

    @property
    def predicted_seconds(self):
        return self.total_seconds - self.saved_seconds + self.gil_wait_times.total()

    def record_sample(self, frame):
        if not self.depth:
            self.depth, now = 1, time.process_time()  # the signal handler must not re-enter
            self.serial_times[_get_location(frame)] += now - self.sample_time
            self.sample_time, self.depth = now, 0

    def run_tasks(
        self, task, item_count, task_size, merge=_threading.discard_results, in_kernel=False
    ):
        if item_count <= task_size:
            return task(0, item_count)
        self.record_sample(sys._getframe(1))
        self.depth += 1
        try:
            location = _get_location(sys._getframe(1))
            return self._time_tasks(task, item_count, task_size, merge, in_kernel, location)
        finally:
            self.sample_time = time.process_time()
            self.depth -= 1

    def _time_tasks(self, task, item_count, task_size, merge, in_kernel, location):
        initial_saved_seconds = self.saved_seconds
        task_times, merge_times, work_seconds, merged = [], [], 0.0, None
        initial_counts = _SAMPLE_COUNTS.copy()
        for start in range(0, item_count, task_size):
            self.saved_seconds, start_time = 0.0, time.process_time()
            result = task(start, min(start + task_size, item_count))
            end_time = time.process_time()
            task_times.append(end_time - start_time - self.saved_seconds)  # nested tasks save
            merged = merge(merged, result) if start else result
            merge_times.append(time.process_time() - end_time)
            work_seconds += end_time - start_time + merge_times[-1]
        if in_kernel:  # which merges after the last task
            merge_times = [0.0] * (len(merge_times) - 1) + [sum(merge_times)]
        balanced_seconds = work_seconds / self.core_count
        seconds = max(compute_makespan(task_times, merge_times, self.core_count), balanced_seconds)
        self.saved_seconds = initial_saved_seconds + work_seconds - seconds
        if self.depth == 1:
            self.idle_times[f"{location} (idle cores)"] += seconds - balanced_seconds
            self.times_by_task_count[len(task_times)] += work_seconds
            if not in_kernel:
                released_count, held_count = (_SAMPLE_COUNTS - initial_counts).tolist()
                self.gil_times[location] += (
                    work_seconds * held_count / (released_count + held_count or 1)
                )
                self.makespans[location] += seconds
        return merged

    def run_sum(self, task, row_count, row_ns, setup_ns=0.0):
        """Run the tasks into which a kernel would split a short job, without the GIL."""
        if row_count * row_ns >= _MAX_KERNEL_JOB_NS:
            return _RUN_SUM(task, row_count, row_ns, setup_ns)
        task_size = scheduling.make_schedule(row_count, row_ns, setup_ns)[0]
        serial_task = partial(task, scheduling.SERIAL_SCHEDULE)
        return self.run_tasks(serial_task, row_count, task_size, operator.iadd, in_kernel=True)


@cache
def _compile_signal_handler():
    """Return a C handler that counts whether the GIL is held, and schedules Python's handler."""
    address = _SAMPLE_COUNTS.ctypes.data
    is_gil_held = numba.types.ExternalFunction("PyGILState_Check", numba.int32())
    schedule_handler = numba.types.ExternalFunction(
        "PyErr_SetInterruptEx", numba.int32(numba.int32)
    )

    @numba.cfunc("void(int32)")
    def handle_signal(number):
        cast_to_pointer(address, _SAMPLE_COUNTS)[is_gil_held()] += 1
        schedule_handler(number)

    return handle_signal


@contextmanager
def _sample_periodically(profile):
    handler = signal.signal(signal.SIGALRM, lambda _, frame: profile.record_sample(frame))
    ctypes.CDLL(None).signal(signal.SIGALRM, _compile_signal_handler().ctypes)
    signal.setitimer(signal.ITIMER_REAL, SAMPLE_SECONDS, SAMPLE_SECONDS)
    profile.sample_time = time.process_time()
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        profile.record_sample(None)
        signal.signal(signal.SIGALRM, handler)


def profile_call(call, core_count):
    """Return the `Profile` of a call that has run before, so that its modules are imported."""
    profile, run_tasks = Profile(core_count), _threading.run_tasks
    with ExitStack() as stack:
        stack.enter_context(threadpool_limits(1, "blas"))
        stack.enter_context(mock.patch.object(_resources, "_count_usable_cpus", lambda: core_count))
        # The model sees only the pool's tasks, so jobs that kernels would split go to the pool.
        stack.enter_context(mock.patch.object(scheduling, "MAX_JOB_NS", _threading.MIN_PARALLEL_NS))
        stack.enter_context(mock.patch.object(_threading, "count_free_threads", lambda: 1))
        modules = [module for name, module in sys.modules.items() if name.startswith("fastml.")]
        for module in [entry for entry in modules if vars(entry).get("run_tasks") is run_tasks]:
            stack.enter_context(mock.patch.object(module, "run_tasks", profile.run_tasks))
        for module in [entry for entry in modules if vars(entry).get("run_sum") is _RUN_SUM]:
            stack.enter_context(mock.patch.object(module, "run_sum", profile.run_sum))
        with _sample_periodically(profile):
            call()
    return profile


def describe_profile(profile):
    """Return the table cells of `profile`."""
    limits = profile.limiting_times.most_common(3)
    shares = [(name, seconds / profile.predicted_seconds) for name, seconds in limits]
    return {
        "one core": format_duration(profile.total_seconds),
        "serial": f"{profile.serial_times.total() / profile.total_seconds:.1%}",
        "GIL": f"{profile.gil_times.total() / profile.total_seconds:.1%}",
        "tasks": max(profile.times_by_task_count, key=profile.times_by_task_count.get, default=1),
        "predicted": f"{profile.total_seconds / profile.predicted_seconds:.1f}×",
        "limits": ", ".join(f"{name} {share:.0%}" for name, share in shares if share >= 0.05),
    }


def measure_case(name, shape, core_count):
    case = CASES_BY_NAME[name]
    shape = shape or max(case.shapes["targets"], key=lambda shape: shape.n * shape.d)
    implementation = case.implementations[0]
    call = partial(implementation.call, implementation.setup(case.make_data(shape)))
    with warnings.catch_warnings(action="ignore"):
        call()
        profile_call(call, core_count)  # loads the kernels of the pool's tasks
        gc.collect()
        machine.wait_until_idle(0)  # a busy-waiting BLAS thread would add CPU time
        cells = describe_profile(profile_call(call, core_count))
    return {"case": name, "X": format_shape(shape), **cells}


def main(arguments):
    parser = argparse.ArgumentParser("python -m bench.parallel", description=__doc__)
    parser.add_argument("--case", nargs="+", choices=CASES_BY_NAME, metavar="NAME")
    parser.add_argument("--cores", type=int, default=16, help="default: 16")
    options = parser.parse_args(arguments)
    rows = [
        measure_case(name, SHAPES_BY_CASE.get(name), options.cores)
        for name in options.case or SHAPES_BY_CASE
    ]
    print(
        f"A prediction for {options.cores} cores, not a measurement.\n"
        "serial: the share of one core's time outside the tasks. GIL: the share in which tasks\n"
        "hold it. tasks: their number in the costliest pass.\n"
        "limits: the shares of the predicted time in which cores are idle.\n\n" + format_table(rows)
    )


if __name__ == "__main__":
    main(sys.argv[1:])
