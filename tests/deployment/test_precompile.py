"""`precompile` and the wheel cover every kernel, in every form that the usual inputs need."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from fastml._kernels import cpu

TESTS = Path(__file__).resolve().parents[1]

BUILDS = """
import gc, importlib, pkgutil
from numba.core import ccallback, dispatcher, event
import fastml, fastml._kernels

def list_kernels():
    for module in pkgutil.walk_packages(fastml._kernels.__path__, "fastml._kernels."):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, dispatcher.Dispatcher):
                if not value.targetoptions.get("no_cpython_wrapper"):
                    yield value

def print_builds():
    readers = [item for item in gc.get_objects() if type(item) is ccallback.CFunc]
    builds = [(item._pyfunc, item._sig) for item in readers]
    builds += [(item.py_func, types) for item in list_kernels() for types in item.signatures]
    for function, types in builds:
        print(f"{function.__module__}.{function.__name__}{types}".replace(" ", ""))
"""
PRECOMPILE = """
fastml.precompile()
unused = {kernel.py_func for kernel in list_kernels() if not kernel.signatures}
assert not unused, f"Reach these from fastml/_precompile.py: {unused}"
print_builds()
"""
FIT_ALL = """
import numpy as np, pandas as pd, polars as pl
from scipy import sparse
from sklearn.utils.validation import has_fit_parameter
import models

with event.install_recorder("numba:compile") as compiles:
    for name in set(models.NAMES) - {"NonlinearRegression"}:
        model = models.make_model(name)
        X, y = models.make_sample(model, 150, 5)
        integers = 20 * X + 50
        forms = [X, np.asfortranarray(X, "f"), integers.astype("B")[::-1], integers.astype(int)]
        forms += [pd.DataFrame(integers).astype({0: "int32"}), pl.DataFrame(X)]
        forms += [sparse.csr_array(X)] * model.__sklearn_tags__().input_tags.sparse
        for form, target in zip(forms, [y, pd.Series(y), y.astype("f")] * 3):
            models.compute_output(model.fit(form, target), form)
            if has_fit_parameter(model, "sample_weight"):
                model.fit(form, target, sample_weight=pd.Series(X[:, 0] + 3)).fit(form, target)
            if hasattr(model, "score"):
                model.score(form, target)
    for form in forms:
        fastml.covariance(form), fastml.f_regression(form, y), fastml.scatter(form, y > 0)
print(len(compiles.buffer))
print_builds()
"""


def test_a_later_process_compiles_nothing(start_script):
    precompiled = start_script(BUILDS + PRECOMPILE).read_output()
    compiles, *required = start_script(BUILDS + FIT_ALL).read_output()
    assert required
    assert set(required) - set(precompiled) == set()  # other tests may have cached what it omits
    assert compiles == "0"


@pytest.mark.skipif(cpu.LEVEL is None, reason="wheels have no builds for this CPU")
def test_installed_wheel_compiles_nothing(start_script, tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=TESTS.parent, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert f"-cp3{sys.version_info.minor}-" in wheel.name and not wheel.stem.endswith("-any")
    site, home = tmp_path / "site", tmp_path / "home"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    builds = site / "fastml" / "_kernels" / "builds"
    build_counts = {level.name: len(list(level.iterdir())) for level in builds.iterdir()}
    assert build_counts == dict.fromkeys(cpu.LEVELS, build_counts[cpu.LEVEL])

    home.mkdir()
    variables = dict.fromkeys(["NUMBA_CACHE_DIR", "NUMBA_BOUNDSCHECK", "XDG_CACHE_HOME"])
    variables |= {"HOME": home, "PYTHONPATH": f"{site}{os.pathsep}{TESTS}"}
    location_check = f"assert fastml.__file__.startswith({str(site)!r})"
    compiles, *_ = start_script(BUILDS + location_check + FIT_ALL, **variables).read_output()
    assert compiles == "0"
    rare_dtype = "import fastml, numpy; print(fastml.gram(numpy.full((3, 1), 2, 'uint16')).item())"
    assert start_script(rare_dtype, **variables).read_output() == ["12.0"]
