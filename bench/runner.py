"""Run jobs in a worker process, so that a crash or a timeout loses one job only."""

import multiprocessing
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing

from tqdm import tqdm

from bench.results import JobResult
from bench.timing import run_job


class Worker:
    """One process that is replaced after a crash or a timeout."""

    def __init__(self):
        self.start_process()

    def start_process(self):
        context = multiprocessing.get_context("spawn")
        self.executor = ProcessPoolExecutor(1, context, warnings.simplefilter, ("ignore",))

    def close(self):
        self.executor.kill_workers()

    def call_function(self, function, *arguments, timeout):
        """Return ``function(*arguments)``, or raise its exception or that of the process."""
        try:
            return self.executor.submit(function, *arguments).result(timeout)
        except (BrokenProcessPool, TimeoutError) as error:
            self.close()
            self.start_process()
            if isinstance(error, TimeoutError):
                raise TimeoutError(f"the job exceeded the timeout of {timeout:g} s") from None
            raise


def generate_results(jobs, settings, timeout):
    """Yield a `JobResult` for each job. That of a failed job has only its `failure` message."""
    with closing(Worker()) as worker, tqdm(jobs, unit="job", leave=False, smoothing=0) as progress:
        for job in progress:
            progress.set_description(str(job))
            try:
                yield worker.call_function(run_job, job, settings, timeout=timeout)
            except Exception as error:
                progress.write(f"{job} failed:\n{''.join(traceback.format_exception(error))}")
                yield JobResult(*job, failure=f"{error!r:.200}")
        worker.executor.shutdown()  # unlike a killed process, it then releases its semaphores
