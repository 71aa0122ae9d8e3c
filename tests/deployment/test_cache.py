"""The kernel cache, in a copy of the package whose cache is empty."""

import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

import fastml

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="uses Linux directories and permissions"
)

RECORD_COMPILATION = """
import ctypes
import numpy as np
from numba.core import event

# Without its capabilities, root too obeys file modes.
ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)())
with event.install_recorder("numba:compile") as compiles:
    {}
print("compiled" if compiles.buffer else "loaded")
"""
# A kernel and its helper in two files, as the real ones are, but quick to compile.
HELPER = "from .compile import inline_helper\n@inline_helper\ndef offset(): return {}\n"
KERNEL = """from .compile import kernel
from .probe_helper import offset
@kernel
def read(values, i): return values[i] + offset()
"""
PROBE = "from fastml._kernels.probe import read; print(read(np.arange(3)[:2], 2))"


@pytest.fixture
def kernels(tmp_path):
    source, ignore = Path(fastml.__file__).parent, shutil.ignore_patterns("__pycache__")
    kernels = shutil.copytree(source, tmp_path / "site" / "fastml", ignore=ignore) / "_kernels"
    (kernels / "probe.py").write_text(KERNEL)
    (kernels / "probe_helper.py").write_text(HELPER.format(10))
    return kernels


@pytest.fixture
def start_probe(start_script, kernels, tmp_path):
    home = tmp_path / "home"
    unset = dict.fromkeys(["NUMBA_CACHE_DIR", "NUMBA_BOUNDSCHECK", "XDG_CACHE_HOME"])
    start_script = partial(start_script, PYTHONPATH=kernels.parents[1], HOME=home, **unset)
    return lambda line=PROBE, **variables: start_script(
        RECORD_COMPILATION.format(line), **variables
    )


def test_processes_fill_a_cold_cache_together(start_probe):
    line = "from fastml._kernels.probe import read; print(*[read(np.ones(1, t), 0) for t in {!r}])"
    scripts = [start_probe(line.format(dtype_codes)) for dtype_codes in ("dlf", "lfd", "fdl")]
    for script in scripts:
        assert sorted(script.read_output()[:3]) == ["11", "11.0", "11.0"]
    assert start_probe(line.format("dlf")).read_output() == ["11.0", "11", "11.0", "loaded"]


def test_an_upgraded_helper_is_never_stale(start_probe, kernels):
    upgrade = f"open({str(kernels / 'probe_helper.py')!r}, 'w').write({HELPER.format(200)!r})"
    old_process = start_probe(f"import fastml._kernels.probe; {upgrade}; {PROBE}")
    assert old_process.read_output() == ["12", "compiled"]
    assert start_probe().read_output() == ["202", "compiled"]


def test_a_read_only_install(start_probe, kernels, tmp_path):
    invalid_home = kernels / "probe.py" / "home"  # inside a file
    kernels.chmod(0o555)
    assert start_probe(HOME=invalid_home).read_output() == ["12", "compiled"]
    with pytest.raises(AssertionError, match="Set NUMBA_CACHE_DIR"):
        start_probe("import fastml; fastml.precompile()", HOME=invalid_home).read_output()
    assert start_probe().read_output() == ["12", "compiled"]
    assert start_probe().read_output() == ["12", "loaded"]
    assert any((tmp_path / "home" / ".cache" / "fastml").iterdir())


def test_populated_cache_is_read_without_write_permission(start_probe, kernels):
    assert start_probe().read_output() == ["12", "compiled"]
    (kernels / "__pycache__").chmod(0o555)
    assert start_probe(HOME=kernels / "probe.py").read_output() == ["12", "loaded"]


def test_full_disk_or_truncated_cache_file_recompiles(start_probe, kernels):
    limit_file_size = f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (0, 0)); {PROBE}"
    assert start_probe(limit_file_size).read_output() == ["12", "compiled"]
    assert start_probe().read_output() == ["12", "compiled"]
    for path in kernels.glob("__pycache__/*.nb?"):
        path.write_bytes(path.read_bytes()[:40])
    assert start_probe().read_output() == ["12", "compiled"]
    assert start_probe().read_output() == ["12", "loaded"]


def test_corrupt_block_is_detected_by_the_checksum(start_probe, kernels):
    start_probe().read_output()
    (path,) = kernels.glob("__pycache__/*.nbc")
    content = path.read_bytes()
    path.write_bytes(content[:1024] + bytes(1024) + content[2048:])
    assert start_probe().read_output() == ["12", "compiled"]
    assert start_probe().read_output() == ["12", "loaded"]


def test_edit_to_an_unrelated_kernel_keeps_the_build(start_probe, kernels):
    start_probe().read_output()
    with (kernels / "tile.py").open("a") as file:
        file.write("# edited\n")
    assert start_probe().read_output() == ["12", "loaded"]


def test_compilation_is_announced_once_on_a_terminal(start_probe):
    terminal = "import sys; sys.stderr = sys.stdout; sys.stdout.isatty = lambda: True"
    script = f"{terminal}; {PROBE}; read(np.ones(1), 0)"
    assert start_probe(script).read_output().count("fastml:") == 1
    assert start_probe(script).read_output() == ["12", "loaded"]


def test_disabled_jit_raises_an_error_that_names_the_variable(start_probe):
    with pytest.raises(AssertionError, match="Unset the environment variable NUMBA_DISABLE_JIT"):
        start_probe(NUMBA_DISABLE_JIT=1).read_output()


def test_bounds_checking_does_not_reuse_an_unchecked_build(start_probe):
    start_probe().read_output()
    with pytest.raises(AssertionError, match="IndexError"):
        start_probe(NUMBA_BOUNDSCHECK=1).read_output()
