"""Running code in a new Python process."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

TESTS = Path(__file__).resolve().parents[1]


class Script(subprocess.Popen):
    def read_output(self):
        """Wait for success, and return the words printed."""
        stdout, stderr = self.communicate(timeout=600)
        assert self.returncode == 0, stderr
        assert "Traceback" not in stderr, stderr  # of a thread, or at exit
        return stdout.split()


@pytest.fixture
def start_script(tmp_path):
    """Start a script with arguments. Keywords set environment variables; None removes one."""
    scripts = []

    def start_script(code, *arguments, **variables):
        path = tmp_path / f"script_{len(scripts)}.py"
        path.write_text(dedent(code), encoding="utf-8")
        env = {**os.environ, "PYTHONPATH": f"{TESTS.parent}{os.pathsep}{TESTS}", **variables}
        env = {name: str(value) for name, value in env.items() if value is not None}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        scripts.append(Script([sys.executable, path, *arguments], env=env, cwd=tmp_path, **pipes))
        return scripts[-1]

    yield start_script
    for script in scripts:
        script.kill()
        script.wait()
