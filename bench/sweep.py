"""Time the cases on randomly drawn shapes, and print the lowest speedups first."""

import argparse
import itertools
import math
import sys
import time
import timeit
import warnings
from contextlib import suppress
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np

from bench import machine
from bench.case import Shape
from bench.cases import CASES_BY_NAME
from bench.ranges import SHAPE_RANGES

TRIAL_SECONDS, SLOW_CALL_SECONDS = 0.02, 0.5


class DrawResult(NamedTuple):
    """The result of one draw. `failure` describes fastml's incorrect result or exception."""

    index: int
    name: str
    shape: Shape
    seconds: float = math.nan
    peer: str = ""
    ratio: float = 0.0
    failure: str = ""

    def __str__(self):
        n, d, form = self.shape[:3]
        default_fields = Shape(n, d, form)._asdict()
        other_fields = [
            f"{key}={value}"
            for key, value in self.shape._asdict().items()
            if value != default_fields[key]
        ]
        job = " ".join([self.name, f"{n}x{d}", form, *other_fields])
        description = self.failure or f"{1e3 * self.seconds:.3g} ms against {self.peer}"
        return f"{self.ratio:7.2f}×  draw {self.index:<4}{job}: {description}"


def time_implementation(implementation, data):
    """Return the result of `implementation` on `data`, and its median time in seconds."""
    call = partial(implementation.call, implementation.setup(data))
    machine.wait_until_idle(0)
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    if seconds < SLOW_CALL_SECONDS or implementation.needs_warmup:
        times = [timeit.timeit(call, number=1)]
        repeat_count = max(int(TRIAL_SECONDS / times[0]), 2 * (times[0] < SLOW_CALL_SECONDS / 5))
        seconds = median(times + timeit.repeat(call, number=1, repeat=repeat_count))
    return result, seconds


def run_draw(index, name, shape):
    """Time fastml and the fastest peer. Correct peers take priority; any that raise are ignored."""
    case, draw_result = CASES_BY_NAME[name], DrawResult(index, name, shape)
    data = case.make_data(shape)
    fastml_implementation, *other_implementations = (
        entry for entry in case.implementations if entry.is_applicable(shape)
    )
    try:
        result, seconds = time_implementation(fastml_implementation, data)
        expected, tolerance = case.compute_reference(data), case.get_tolerance(shape)
        error = case.compute_error(result, expected)
    except Exception as exception:
        return draw_result._replace(failure=f"FAILED {exception!r:.200}")
    if not error <= tolerance:
        return draw_result._replace(failure=f"WRONG by {error:.2g}")
    peer_results = []
    for peer in (entry for entry in other_implementations if entry.role == "peer"):
        with suppress(Exception):
            result, peer_seconds = time_implementation(peer, data)
            peer_results.append(
                (not case.compute_error(result, expected) <= tolerance, peer_seconds, peer.name)
            )
    is_incorrect, peer_seconds, peer = min(peer_results, default=(False, math.inf, "no peer"))
    return draw_result._replace(
        seconds=seconds, peer=peer + "*" * is_incorrect, ratio=peer_seconds / seconds
    )


def generate_draws(names, seed, budget):
    """Cycle through `names` indefinitely. A case's shape depends on `seed`, `budget` and index."""
    order = np.random.default_rng(seed).permutation(names).tolist()
    for index, name in enumerate(itertools.cycle(order)):
        rng = np.random.default_rng([seed, index])
        yield index, name, SHAPE_RANGES[name].draw_shape(rng, budget)


def summarize_ratios(draw_results):
    ratios = [draw_result.ratio for draw_result in draw_results if 0 < draw_result.ratio < math.inf]
    if not ratios:
        return "no ratios"
    percentiles = np.percentile(ratios, [0, 10, 50, 90])
    slower_count = sum(ratio < 1 for ratio in ratios)
    template = "worst {:.2f}×, tenth percentile {:.2f}×, median {:.1f}×, ninetieth {:.0f}×"
    summary = template.format(*percentiles)
    return f"{len(ratios)} ratios: {summary}; {slower_count} under 1× (*: incorrect peer)"


def parse_arguments(arguments):
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    add_option = parser.add_argument
    add_option("--seed", type=int, default=0)
    add_option("--seconds", type=float, default=60, help="time limit for starting new draws")
    add_option(
        "--case",
        nargs="+",
        choices=SHAPE_RANGES,
        metavar="NAME",
        help=f"any of {', '.join(SHAPE_RANGES)}",
    )
    add_option(
        "--budget", type=float, default=1e7, help="maximum cost, in elements of X (60 bytes each)"
    )
    add_option("--draw", nargs="+", type=int, help="repeat only these draws of an earlier command")
    add_option("--show", type=int, default=25, help="number of lowest ratios to print")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse_arguments(arguments)
    deadline, draw_results = time.perf_counter() + options.seconds, []
    for index, name, shape in generate_draws(
        options.case or list(SHAPE_RANGES), options.seed, options.budget
    ):
        if time.perf_counter() > deadline or index > max(options.draw or [math.inf]):
            break
        if shape and index in (options.draw or [index]):
            with warnings.catch_warnings(action="ignore"):
                draw_results.append(run_draw(index, name, shape))
    draw_results.sort(key=lambda draw_result: draw_result.ratio)
    print(*draw_results[: options.show], summarize_ratios(draw_results), sep="\n")
    return int(any(draw_result.failure for draw_result in draw_results))


if __name__ == "__main__":
    sys.exit(main())
