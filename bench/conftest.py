"""Parametrize the pytest-benchmark suite with the jobs that the command-line options select."""

from bench import plan


def pytest_addoption(parser):
    plan.add_options(parser.getgroup("fastml benchmarks").addoption)


def pytest_generate_tests(metafunc):
    jobs = [job for job in plan.list_jobs(metafunc.config.option) if job.series != "memory"]
    pairs = [(job, implementation) for job in jobs for implementation in job.implementations]
    ids = [f"{job}-{implementation.name.replace(' ', '_')}" for job, implementation in pairs]
    metafunc.parametrize(("job", "implementation"), pairs, ids=ids)
