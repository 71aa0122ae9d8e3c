"""Time fastml and its peers, and write a table of speedups and the scaling plots."""

import argparse
import sys
from pathlib import Path

from bench import demo, machine, plan, plots, runner, tables
from bench.results import Run

FILTER_OPTIONS = ("tiny", "case", "peer", "k", "series", "shape", "form", "threads")
TIMEOUT_SECONDS, LONG_TIMEOUT_SECONDS = 240, 1800


def parse_arguments(arguments):
    parser = argparse.ArgumentParser("python -m bench", description=__doc__, allow_abbrev=False)
    plan.add_options(parser.add_argument)
    parser.add_argument(
        "-k", default="", metavar="REGEX", help="only jobs whose name matches: 'gram.*x64'"
    )
    parser.add_argument("--out", type=Path, help="output directory (default: bench-results)")
    parser.add_argument(
        "--timeout",
        type=float,
        help=f"seconds per job (default: {TIMEOUT_SECONDS}; {LONG_TIMEOUT_SECONDS} with --long)",
    )
    add_mode = parser.add_mutually_exclusive_group().add_argument
    add_mode("--resume", action="store_true", help="add the jobs that results.json lacks")
    add_mode("--merge", action="store_true", help="repeat the selected jobs in results.json")
    add_mode("--redraw", action="store_true", help="rebuild the report from results.json")
    return parser.parse_args(arguments)


def open_run(json_path, is_continued):
    """Return the stored run if it is to be continued and exists, or else an empty one."""
    if is_continued and json_path.exists():
        run = Run.load(json_path)
        for key, value in machine.identify_machine().items():
            if run.machine[key] != value:
                sys.exit(
                    f"{json_path} is from another machine: its {key} is {run.machine[key]}, "
                    f"not {value}. Pass another --out."
                )
    else:
        run = Run(machine.describe_machine())
    if (environment := machine.describe_environment()) not in run.environments:
        run.environments.append(environment)
    return run


def run_jobs(options, json_path):
    """Run the selected jobs, saving after each. Return whether all gave a correct result."""
    run = open_run(json_path, options.resume or options.merge)
    jobs = [
        job
        for job in plan.list_jobs(options, options.k)
        if not (options.resume and run.is_done(job))
    ]
    timeout = options.timeout or (LONG_TIMEOUT_SECONDS if options.long else TIMEOUT_SECONDS)
    json_path.parent.mkdir(parents=True, exist_ok=True)
    is_successful = True
    for result in runner.generate_results(jobs, plan.get_timing_settings(options), timeout):
        run.add_result(result)
        run.save(json_path)
        is_successful &= not result.failure and all(
            entry.is_correct for entry in result.measurements if entry.role != "peer"
        )
    return is_successful


def write_report(run, output_directory, is_complete_run):
    job_results = plan.sort_results(run.select_results())
    plot_paths = plots.write_plots(run.machine, job_results, output_directory)
    report_path = output_directory / "results.md"
    report_path.write_text(tables.format_report(run, job_results, plot_paths), encoding="utf-8")
    for title, section in tables.format_sections(job_results).items():
        is_summarized = is_complete_run and title == "Scaling"
        print("", section.partition("\n")[0] if is_summarized else section, sep="\n")
    print("\nWritten:", *(report_path, *plot_paths), sep="\n  ")


def main(arguments):
    options = parse_arguments(arguments)
    is_complete_run = not any(getattr(options, name) for name in FILTER_OPTIONS)
    is_new_run = not (options.resume or options.merge or options.redraw)
    # A filtered run must not overwrite the results of a complete run, nor add tiny ones to them.
    is_separate = options.tiny or (is_new_run and not is_complete_run)
    output_directory = options.out or Path("bench-results", "partial" if is_separate else "")
    json_path = output_directory / "results.json"
    if is_complete_run and is_new_run:
        demo.main()
    try:
        is_successful = options.redraw or run_jobs(options, json_path)
    except KeyboardInterrupt:
        sys.exit("Interrupted. Repeat the command with --resume to continue.")
    if not json_path.exists():
        sys.exit(f"No timings in {json_path}.")
    write_report(Run.load(json_path), output_directory, is_complete_run)
    return int(not is_successful)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
