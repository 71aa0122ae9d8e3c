"""The cases as a pytest-benchmark suite, for its statistics and its comparison of saved runs."""

from functools import lru_cache

from bench import machine, plan
from bench.timing import Timer


@lru_cache(maxsize=1)
def make_data(job):
    return job.case.make_data(job.shape)


def test_implementation(benchmark, pytestconfig, job, implementation):
    data = make_data(job)
    timer = Timer(implementation, data, plan.get_timing_settings(pytestconfig.option))
    benchmark.group = str(job)
    with machine.limit_threads(job.threads):
        timer.run_warmup()
        timer.wait_until_idle()
        result = benchmark(timer.call)
    if implementation.role == "ours":
        error = job.case.compute_error(result, job.case.compute_reference(data))
        assert error <= job.case.get_tolerance(job.shape)
