"""The benchmark suite runs end to end and reports correct statuses. No test asserts a time."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bench import demo, machine, parallel, plan, publish, runner, sweep, timing
from bench.__main__ import open_run, parse_arguments
from bench.case import SERIES, Implementation, PeerReference, Shape, Target
from bench.cases import CASES_BY_NAME
from bench.ranges import SHAPE_RANGES
from bench.results import JobResult, Measurement, Run
from fastml import _threading

ROOT = Path(__file__).parents[1]
GRAM_JOB = plan.Job("gram", "targets", Shape(100, 3), 1)


def run_bench(output_directory, *arguments, **environment):
    options = ["--quick", "--tiny", "--out", output_directory, *arguments]
    return subprocess.run(
        [sys.executable, "-m", "bench", *options],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def make_result(seconds, job=GRAM_JOB, **peer_seconds):
    peers = [Measurement(name, "peer", value, True) for name, value in peer_seconds.items()]
    measurements = [Measurement("fastml", "ours", seconds, True), *peers]
    return JobResult(*job, targets=[Target(2)], measurements=measurements)


def test_tiny_run_checks_every_case_and_writes_the_report(tmp_path):
    process = run_bench(tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    job_results = Run.load(tmp_path / "results.json").results
    assert {result.case for result in job_results} == {
        name for name in CASES_BY_NAME if CASES_BY_NAME[name].quick_shapes
    }
    assert all(result.fastml_measurement.is_correct for result in job_results)
    report = (tmp_path / "results.md").read_text(encoding="utf-8")
    for axis in ("n", "d", "threads"):
        assert (tmp_path / f"scaling-{axis}.png").read_bytes().startswith(b"\x89PNG")
        assert f"scaling-{axis}.png" in report


def test_incorrect_and_killed_jobs_are_recorded_and_resume_repeats_only_the_killed(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, fastml\n"
        "fastml.gram = lambda X: X.T @ X * 1.000001\n"
        "fastml.covariance = lambda X: os._exit(1)\n"
    )
    arguments = "--case", "gram", "covariance", "loss_gradient", "--series", "targets"
    process = run_bench(tmp_path, *arguments, PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}")
    assert process.returncode == 1
    assert "1 WRONG" in process.stdout
    assert "Failed: 1" in process.stdout
    gram, covariance, gradient = Run.load(tmp_path / "results.json").results
    assert "BrokenProcessPool" in covariance.failure
    assert gradient.fastml_measurement.is_correct

    assert run_bench(tmp_path, *arguments, "--resume").returncode == 0
    *kept_results, covariance = Run.load(tmp_path / "results.json").results
    assert kept_results == [gram, gradient]
    assert covariance.fastml_measurement.is_correct


def test_worker_is_replaced_after_a_timeout():
    with closing(runner.Worker()) as worker:
        with pytest.raises(TimeoutError, match=r"timeout of 0\.1 s"):
            worker.call_function(time.sleep, 60, timeout=0.1)
        assert worker.call_function(abs, -1, timeout=60) == 1


def test_run_from_another_machine_is_not_continued(tmp_path):
    Run(machine.identify_machine() | {"processor": "Z80"}).save(tmp_path / "results.json")
    with pytest.raises(SystemExit, match="its processor is Z80"):
        open_run(tmp_path / "results.json", is_continued=True)


def test_merge_keeps_each_ratio_within_one_process():
    run = Run({})
    run.add_result(make_result(1, NumPy=8))
    run.add_result(superset := make_result(2, NumPy=20, glum=6))
    assert run.results == [superset]
    run.add_result(make_result(1, NumPy=8, skglm=4))
    assert len(run.results) == 2
    assert run.select_results() == [superset]  # 3× is less favorable than 4×
    assert run.is_done(GRAM_JOB)
    assert not run.is_done(GRAM_JOB._replace(threads=2))


def test_targets_run_first_and_long_shapes_only_on_request():
    jobs, long_jobs = (plan.list_jobs(parse_arguments(flags)) for flags in ([], ["--long"]))
    series_indices = [SERIES.index(job.series) for job in jobs]
    assert series_indices == sorted(series_indices)
    assert set(jobs) < set(long_jobs)


def test_slow_peer_is_called_once_for_its_time_and_the_reference(monkeypatch):
    calls = []
    peer = Implementation("slow", lambda data: calls.append(data) or data.X.T @ data.X)
    case = CASES_BY_NAME["gram"]
    implementations = [case.implementations[0], peer]
    case = replace(case, implementations=implementations, compute_reference=PeerReference(peer))
    monkeypatch.setitem(CASES_BY_NAME, "gram", case)
    monkeypatch.setattr(timing, "COLD_CALL_SECONDS", 0)
    result = timing.run_job(GRAM_JOB, plan.TINY_TIMING)
    assert len(calls) == 1
    assert result.fastml_measurement.is_correct


def test_publish_fills_every_block_and_replaces_earlier_results(tmp_path):
    (tmp_path / "docs/pictures").mkdir(parents=True)
    for name in ("README.md", "docs/benchmarks.md"):
        shutil.copy(ROOT / name, tmp_path / name)
    for seconds in (0.125, 0.5):
        results = [
            make_result(seconds, GRAM_JOB._replace(name="PCA"), SciPy=2),
            make_result(2, NumPy=1),
        ]
        publish.publish_run(Run({"processor": "Z80", "threads": 1}, [], results), tmp_path)
    readme, page = (
        (tmp_path / name).read_text(encoding="utf-8")
        for name in ("README.md", "docs/benchmarks.md")
    )
    assert "| `PCA` | 100 × 3 | 500 ms | SciPy | 4.0× |" in readme
    assert "| PCA | 100 × 3 | 500 ms | SciPy 2 s | 4.0× | 2× | met |" in page
    assert "| gram | 100 × 3 | 2 s | NumPy 1 s | 0.50× | SLOWER |" in page
    assert all("Z80" in text and "125 ms" not in text for text in (readme, page))


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="the profile needs interval timers")
def test_parallel_prediction_follows_amdahls_law(monkeypatch):
    elapsed_times = []
    monkeypatch.setattr(time, "process_time", lambda: sum(elapsed_times))

    def run_method():
        elapsed_times.append(4.0)
        _threading.run_tasks(lambda start, stop: elapsed_times.append(1.0), 20, 1)

    profile = parallel.profile_call(run_method, core_count=16)
    assert (profile.total_seconds, profile.predicted_seconds) == (24, 4 + 2)
    assert profile.times_by_task_count == {20: 20}


def test_parallel_prediction_overlaps_merges_with_later_tasks():
    assert parallel.compute_makespan([4, 4], [1, 1], core_count=2) == 6
    assert parallel.compute_makespan([4, 9], [1, 1], core_count=2) == 10


def test_parallel_prediction_serializes_tasks_that_hold_the_gil():
    def predict_speedup(task):
        profile = parallel.profile_call(lambda: _threading.run_tasks(task, 16, 1), core_count=16)
        return profile.total_seconds / profile.predicted_seconds

    values = np.ones(10**6)
    assert predict_speedup(lambda *_: sum(range(10**6))) < 1.5
    assert predict_speedup(lambda *_: np.sin(values, out=values)) > 2


@pytest.mark.parametrize(
    ("seconds", "lower_bound", "target", "expected_status"),
    [
        (5, None, Target(2), "met"),  # the 1 s peer is incorrect, so the 10 s peer is selected
        (6, None, Target(2), "below target"),
        (6, 4, Target(2), "below target"),
        (6, 5, Target(2), "met (lower bound)"),
        (11, 10, Target(2), "SLOWER"),
        (11, None, Target(2, slack=2), "below target"),
        (6, None, Target(10, against="slow"), "met"),
        (6, None, Target(seconds=5), "below target"),
    ],
)
def test_status_of_a_target(seconds, lower_bound, target, expected_status):
    measurements = [
        Measurement("fastml", "ours", seconds, True),
        Measurement("loop", "baseline", 2, True),
        Measurement("incorrect", "peer", 1, False),
        Measurement("fast", "peer", 10, True),
        Measurement("slow", "peer", 100, True),
    ]
    result = JobResult("case", "targets", Shape(1, 1), 1, lower_bound, [target], 0, measurements)
    assert result.get_status(target) == expected_status


def test_peak_memory_includes_a_temporary_array():
    _, peak_bytes = machine.measure_peak_memory(lambda: np.ones(1_000_000).sum())
    assert peak_bytes >= 8e6


def test_demo_prints_the_results_of_both_libraries(capsys):
    demo.compare_on_bundled_data()
    assert capsys.readouterr().out.count("152.133") == 2  # the intercept on diabetes


def test_case_names_are_identifiers_and_every_shape_range_has_a_case():
    assert [name for name in CASES_BY_NAME if not name.isidentifier()] == []
    assert SHAPE_RANGES.keys() <= CASES_BY_NAME.keys()


def test_sweep_reports_an_incorrect_result(monkeypatch, capsys):
    arguments = ["--case", "gram", "--budget", "1e3", "--draw", "0", "1"]
    assert sweep.main(arguments) == 0
    assert "2 ratios" in capsys.readouterr().out
    monkeypatch.setattr("fastml.gram", lambda X: np.ones((1, 1)))
    assert sweep.main(arguments) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name", [name for name in CASES_BY_NAME if name.endswith(("one_hot", "text"))]
)
def test_sparse_cases_accept_a_correct_result(name):
    """These cases are not in the quick run."""
    case = CASES_BY_NAME[name]
    data, implementation = case.make_data(Shape(3_000, 100)), case.implementations[0]
    assert (
        case.compute_error(
            implementation.call(implementation.setup(data)), case.compute_reference(data)
        )
        <= case.tolerance
    )


@pytest.mark.parametrize("name", ["multifrontal_symmetric", "multifrontal_unsymmetric"])
def test_multifrontal_cases_accept_only_a_factor_of_their_matrix(name):
    case = CASES_BY_NAME[name]
    matrix = case.make_data(Shape(300, 3))
    for implementation in case.implementations:
        solve = implementation.call(implementation.setup(matrix))
        assert case.compute_error(solve, matrix) <= case.tolerance
        assert case.compute_error(solve, 1.001 * matrix) > case.tolerance


def test_pytest_benchmark_suite_times_each_implementation(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # which disables the timings
    path = tmp_path / "run.json"
    options = ["--tiny", "--case", "Ridge", "--shape", "50x3", "--benchmark-max-time=0.01"]
    command = [sys.executable, "-m", "pytest", "bench", *options, f"--benchmark-json={path}"]
    subprocess.run(command, cwd=ROOT, check=True)
    names = [entry["name"] for entry in json.loads(path.read_text())["benchmarks"]]
    assert {"fastml]", "learn]"} <= {name.rpartition("-")[2] for name in names}
