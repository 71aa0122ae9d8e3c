"""Run one job: interleaved trials of its implementations, then a check of their results."""

import platform
import time
from functools import partial
from importlib import import_module
from statistics import median

from bench import machine
from bench.case import PeerReference
from bench.results import JobResult, Measurement

MAX_CALLS_PER_TRIAL = 200
# The first call in a process may import modules, so it counts only if it takes longer than this.
COLD_CALL_SECONDS = 4.0
_called_implementations = set()


class Timer:
    """The trial times and the last result of one implementation in one job."""

    def __init__(self, implementation, data, settings):
        if implementation.required_module:
            import_module(implementation.required_module)
        self.implementation, self.settings = implementation, settings
        self.call = partial(implementation.call, implementation.setup(data))
        self.trial_times, self.result, self.peak_bytes = [], None, None

    def time_call(self):
        self.result = None  # freeing the previous result is not part of the call
        start = time.perf_counter()
        self.result = self.call()
        return time.perf_counter() - start

    def wait_until_idle(self):
        if self.settings.pause_seconds is not None:
            machine.wait_until_idle(self.settings.pause_seconds)

    def run_warmup(self):
        """Call once. The time counts as a trial if the call is slow and compiles nothing."""
        is_cold = self.implementation not in _called_implementations
        _called_implementations.add(self.implementation)
        if self.implementation.needs_warmup:
            self.time_call()
            return
        machine.wait_until_idle(0)
        seconds = self.time_call()
        if seconds > (COLD_CALL_SECONDS if is_cold else self.settings.slow_call_seconds):
            self.trial_times.append(seconds)

    def run_trial(self):
        if sum(self.trial_times) > self.settings.slow_call_seconds:
            return
        self.wait_until_idle()
        times = [self.time_call()]
        while len(times) < MAX_CALLS_PER_TRIAL and sum(times) < self.settings.trial_seconds:
            times.append(self.time_call())
        # The first of several short calls includes the wake-up latency of idle cores.
        self.trial_times.append(median(times[1:] or times))

    def measure_memory(self):
        if self.implementation.needs_warmup:
            self.call()
        _, self.peak_bytes = machine.measure_peak_memory(
            lambda: self.trial_times.append(self.time_call())
        )


def _compute_reference(job, data, timers):
    """Return the reference, from the timed result of a peer if the case defines it by that peer."""
    reference = job.case.compute_reference
    if isinstance(reference, PeerReference) and job.shape.form not in ("float32", "uint8"):
        for timer in timers:
            if timer.implementation is reference.peer:
                return reference.convert_result(timer.result, data)
    return reference(data)


def run_job(job, settings):
    """Return the `JobResult` of `job`, timed according to the `TimingSettings`."""
    case, start = job.case, time.perf_counter()
    data = case.make_data(job.shape)
    timers = [Timer(implementation, data, settings) for implementation in job.implementations]
    steps = [Timer.run_warmup] + [Timer.run_trial] * settings.trial_count
    with machine.limit_threads(job.threads):
        for step in [Timer.measure_memory] if job.series == "memory" else steps:
            for timer in timers:
                step(timer)

    expected, tolerance = _compute_reference(job, data, timers), case.get_tolerance(job.shape)
    measurements = [
        Measurement(
            timer.implementation.name,
            timer.implementation.role,
            median(timer.trial_times),
            bool(case.compute_error(timer.result, expected) <= tolerance),
            timer.peak_bytes,
        )
        for timer in timers
    ]
    lower_bound = None
    if case.count_flops and job.series != "memory":
        # A lower bound above the time of a peer or baseline was overestimated.
        lower_bound = min(
            [machine.estimate_lower_bound(job.shape, case.count_flops(job.shape), job.threads)]
            + [entry.seconds for entry in measurements if entry.role != "ours" and entry.is_correct]
        )
    return JobResult(
        *job,
        lower_bound,
        list(case.get_targets(job.shape)),
        case.get_memory_limit(job.shape),
        measurements,
        python_version=platform.python_version(),
        duration=time.perf_counter() - start,
    )
