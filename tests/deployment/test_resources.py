"""Limits on threads and memory from cgroups and threadpoolctl."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import fastml
from fastml import _resources, _threading

pytestmark = pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="requires Linux")


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    """Mock a machine of 8 CPUs on which this process is in the cgroup /job/step."""

    def make_path(*parts):
        path = Path(*parts)
        return tmp_path / path.relative_to("/") if path.is_absolute() else path

    def write_file(name, text):
        make_path(name).parent.mkdir(parents=True, exist_ok=True)
        make_path(name).write_text(text + "\n")

    monkeypatch.setattr(_resources, "Path", make_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    write_file("/proc/self/cgroup", "1:name=systemd:/other\n0::/job/step")
    _resources._read_cpu_quota.cache_clear()
    yield write_file
    _resources._read_cpu_quota.cache_clear()


@pytest.mark.parametrize("cgroup", ["", "job", "job/step"])
@pytest.mark.parametrize(("quota", "expected"), [("max", 8), (50, 1), (250, 3), (1600, 8)])
def test_cpu_quota_limits_the_thread_count(write_file, cgroup, quota, expected):
    write_file(f"/sys/fs/cgroup/{cgroup}/cpu.max", f"{quota} 100")
    assert _threading.get_thread_count() == expected


@pytest.mark.parametrize("cgroup", ["", "job/step"])
def test_memory_limit_counts_all_processes_but_no_page_cache(write_file, cgroup):
    directory, X = f"/sys/fs/cgroup/{cgroup}", np.ones((2, 3_000))
    write_file(f"{directory}/memory.max", "9000000000")
    write_file(f"{directory}/memory.current", "8990000000")
    write_file(f"{directory}/memory.stat", "active_file 10000000\ninactive_file 10000000")
    with pytest.raises(MemoryError, match=r"0\.03 GB are free"):
        fastml.gram(X)
    write_file(f"{directory}/memory.stat", "active_file 0\ninactive_file 1000000000")
    assert fastml.gram(X).shape == (3_000, 3_000)


@pytest.mark.usefixtures("write_file")
def test_threadpool_limits_nest_and_apply_to_tasks():
    with threadpool_limits(3, "fastml"):
        with threadpool_limits(1):
            thread_ids = set()
            _threading.run_tasks(lambda *_: thread_ids.add(threading.get_ident()), 100, 1)
            assert thread_ids == {threading.get_ident()}
            assert _threading.get_thread_count() == 1
        assert _threading.get_thread_count() == 3
    with threadpool_limits(1, "blas"):
        assert _threading.get_thread_count() == 8


def test_import_does_not_load_threadpoolctl(start_script):
    assert start_script(
        "import sys, fastml; print('threadpoolctl' in sys.modules)"
    ).read_output() == ["False"]


@pytest.mark.parametrize("modules", ["fastml, threadpoolctl", "threadpoolctl, fastml"])
def test_threadpool_limits_applies_before_the_first_use_of_a_name(start_script, modules):
    code = f"""
    import numpy, {modules}
    with threadpoolctl.threadpool_limits(1):
        from fastml._threading import get_thread_count
        print(get_thread_count())
    """
    assert start_script(code, OMP_NUM_THREADS=2).read_output() == ["1"]


def test_forked_child_restores_the_blas_thread_count(start_script):
    code = """
    import os
    from threadpoolctl import threadpool_info
    from fastml._threading import limit_blas_threads

    def get_thread_counts():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    with limit_blas_threads():
        pass
    expected = get_thread_counts()
    with limit_blas_threads():
        if pid := os.fork():
            assert os.waitpid(pid, 0)[1] == 0
        assert get_thread_counts() == ({1} if pid else expected)
    with limit_blas_threads():
        assert get_thread_counts() == {1}
    assert get_thread_counts() == expected
    """
    start_script(code, OMP_NUM_THREADS=2, OPENBLAS_NUM_THREADS=2).read_output()
