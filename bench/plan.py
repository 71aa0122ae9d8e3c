"""Expand the cases and the command-line options into jobs, in execution order."""

import re
from typing import NamedTuple

from bench import data, machine
from bench.case import FORMS, SERIES, Shape
from bench.cases import CASES_BY_NAME


class TimingSettings(NamedTuple):
    trial_count: int  # timed trials per implementation, after its warm-up trial
    pause_seconds: float | None  # minimum idle time before a trial
    trial_seconds: float  # a trial repeats a short call for about this duration
    slow_call_seconds: float  # no further trial follows calls that took this long in total


FULL_TIMING = TimingSettings(
    trial_count=3, pause_seconds=0.15, trial_seconds=0.03, slow_call_seconds=0.6
)
QUICK_TIMING = TimingSettings(
    trial_count=2, pause_seconds=0.0, trial_seconds=0.02, slow_call_seconds=0.5
)
TINY_TIMING = TimingSettings(
    trial_count=1, pause_seconds=None, trial_seconds=0.0, slow_call_seconds=0.0
)


class Job(NamedTuple):
    """One case on one input, with one number of threads."""

    name: str
    series: str
    shape: Shape
    threads: int

    @property
    def case(self):
        return CASES_BY_NAME[self.name]

    @property
    def implementations(self):
        is_plotted = self.series not in ("targets", "memory")
        applicable = [
            entry for entry in self.case.implementations if entry.is_applicable(self.shape)
        ]
        return [entry for entry in applicable if is_plotted or entry.role != "baseline"]

    def __str__(self):
        n, d, form = self.shape[:3]
        return f"{self.name}-{self.series}-{n}x{d}-{form}-{self.threads}t"


def parse_size(text):
    n, d = text.split("x")
    return int(float(n)), int(d)


def add_options(add_option):
    """Declare the options that select jobs, through `add_argument` or pytest's `addoption`."""
    list_options = {"nargs": "+", "action": "extend"}
    add_option("--quick", action="store_true", help="fewer shapes and trials: two to three minutes")
    add_option("--long", action="store_true", help="add the shapes and series that take long")
    add_option("--tiny", action="store_true", help="shrink every shape, to check the suite itself")
    add_option(
        "--case",
        **list_options,
        choices=CASES_BY_NAME,
        metavar="NAME",
        help=f"any of {', '.join(CASES_BY_NAME)}",
    )
    add_option("--peer", **list_options, metavar="NAME", help="only jobs that time these peers")
    add_option("--series", **list_options, choices=SERIES, help="only these tables or plots")
    add_option(
        "--shape",
        **list_options,
        type=parse_size,
        metavar="NxD",
        help="override the sizes, as in 5e5x64",
    )
    add_option("--form", **list_options, choices=FORMS, help="override the forms of X")
    add_option("--threads", **list_options, type=int, help="override the thread counts")


def get_timing_settings(options):
    return TINY_TIMING if options.tiny else QUICK_TIMING if options.quick else FULL_TIMING


def _select_shapes(case_shapes, tiny_shape, options):
    shapes = [Shape(*size) for size in options.shape] if options.shape else case_shapes
    if options.form:
        shapes = [shape._replace(form=form) for shape in shapes for form in options.form]
    if options.tiny:
        shapes = [
            shape._replace(n=min(shape.n, tiny_shape.n), d=min(shape.d, tiny_shape.d))
            for shape in shapes
        ]
    return dict.fromkeys(shape for shape in shapes if data.is_form_available(shape.form))


def _list_case_shapes(case, series, options):
    """Return the shapes in ascending size, so that the small ones warm up the slow peers."""
    if options.quick:
        return case.quick_shapes.get(series, [])
    long_shapes = case.long_shapes.get(series, []) if options.long else []
    shapes = [*case.shapes.get(series, []), *long_shapes]
    return sorted(shapes, key=lambda shape: shape.n * shape.d)


def _generate_jobs(options):
    has_overrides = options.shape or options.form or options.threads
    for series in options.series or (["targets"] if has_overrides else SERIES):
        default_thread_counts = (
            machine.list_thread_counts() if series == "threads" else [machine.get_max_threads()]
        )
        for name in options.case or CASES_BY_NAME:
            case = CASES_BY_NAME[name]
            if case_shapes := _list_case_shapes(case, series, options):
                for shape in _select_shapes(case_shapes, case.tiny_shape, options):
                    for thread_count in options.threads or default_thread_counts:
                        yield Job(name, series, shape, thread_count)


def list_jobs(options, pattern=""):
    """Return the selected jobs: the targets of every case, then memory, then scaling."""
    return [
        job
        for job in _generate_jobs(options)
        if re.search(pattern, str(job))
        and (not options.peer or any(entry.name in options.peer for entry in job.implementations))
    ]


def sort_results(results):
    """Return `results` in the order of the cases, and then of the sizes."""
    case_indices = {name: index for index, name in enumerate(CASES_BY_NAME)}
    return sorted(
        results,
        key=lambda result: (
            case_indices.get(result.case, len(case_indices)),
            SERIES.index(result.series),
            result.shape.n * result.shape.d,
            result.threads,
        ),
    )
