"""``python -m fastml`` and the IPython extension."""

import subprocess
import sys
from pathlib import Path

import pytest

import fastml

PROGRAM = """
import atexit, sys
print(__name__, __file__, __spec__ and __spec__.name, sys.argv, sys.path)
atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
def raise_error():
    raise {error}
raise_error()
"""


@pytest.fixture
def run_python(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(fastml.__file__).parents[1]))

    def run(*arguments):
        command = [sys.executable, *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return result.returncode, result.stdout, result.stderr

    return run


@pytest.mark.parametrize("error", ["SystemExit(3)", "ValueError('text')", "KeyboardInterrupt", "("])
@pytest.mark.parametrize("program", ["package/__main__.py", "-m package", "package"])
def test_program_runs_as_under_python(program, error, tmp_path, run_python):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__main__.py").write_text(PROGRAM.format(error=error))
    arguments = [*program.split(), "--verbose", "--", "-m", "a b"]
    assert run_python("-m", "fastml", *arguments) == run_python(*arguments)


def test_missing_script(run_python):
    exit_code, _, stderr = run_python("-m", "fastml", "missing.py")
    assert exit_code == 2 and "can't open file 'missing.py'" in stderr


def test_patch_is_lazy_and_reports(tmp_path, run_python):
    (tmp_path / "script.py").write_text("""
import sys
assert "sklearn" not in sys.modules and "numpy" not in sys.modules
from sklearn.linear_model import Ridge
assert "fastml.estimators.linear" not in sys.modules
for X in [[0.0], [1.0]], [[0.0], [2.0]], [["0"], ["1"]]:
    try:
        Ridge().fit(X, [0, 1])
    except ValueError:
        pass
assert "fastml.estimators.pca" not in sys.modules and "sklearn.manifold" not in sys.modules
""")
    exit_code, _, stderr = run_python("-m", "fastml", "--verbose", "script.py")
    assert stderr.splitlines() == [
        "fastml: Ridge.fit was accelerated",
        "fastml: Ridge.fit ran scikit-learn: X has the dtype <U1",
    ]
    assert exit_code == 0


def test_ipython_extension(run_python, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    statement = "from sklearn.linear_model import Ridge; print(Ridge.__module__)"
    cell = f"%load_ext fastml\n{statement}\n%unload_ext fastml\n{statement}"
    _, stdout, _ = run_python("-m", "IPython", "-c", cell)
    assert stdout.split() == ["fastml.patched", "sklearn.linear_model._ridge"]


def test_unfitted_pipelines_and_functions_are_sent_to_workers_by_name(run_python, tmp_path):
    (tmp_path / "search.py").write_text(
        "import cloudpickle, pickle\n"
        "from sklearn.pipeline import Pipeline, make_pipeline\n"
        "for value in Pipeline([]), make_pipeline:\n"
        "    assert cloudpickle.dumps(value) == pickle.dumps(value, pickle.HIGHEST_PROTOCOL)\n"
    )
    assert run_python("-m", "fastml", "search.py") == (0, "", "")
