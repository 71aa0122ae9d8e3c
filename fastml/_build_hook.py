"""The Hatchling hook that compiles the kernels into a wheel. It is not part of the wheel."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# Numba fixes its target CPU at import, so each level needs a process of its own.
_PRINT_LEVELS = """
import json
from fastml._kernels import cpu
print(json.dumps([cpu.LEVEL, cpu.LEVELS]))
"""
_RUN_METHODS = "import fastml; fastml.precompile()"
_FOLLOW_SIGNATURES = """
import pathlib, sys, time
from fastml._kernels.compile import compile_stored_signatures
directory, is_complete = pathlib.Path(sys.argv[1]), False
while not is_complete:
    time.sleep(1)
    is_complete = (directory / "complete").exists()
    compile_stored_signatures(directory / "fastml")
"""


class KernelBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Run every method at this CPU's level, and compile the same signatures for the others.

        Their builds never run here, so this CPU need not support them.
        """
        if version == "editable":
            return
        self._workspace = tempfile.TemporaryDirectory()
        workspace = Path(self._workspace.name)
        host_level, levels = json.loads(self._run_script(_PRINT_LEVELS))
        targets = {
            name: {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
            for name, features in levels.items()
        }
        host_directory = workspace / (host_level or "host")
        host_directory.mkdir()

        def compile_level(name: str) -> None:
            variables = {"NUMBA_CACHE_DIR": str(workspace / name), **targets[name]}
            self._run_script(_FOLLOW_SIGNATURES, str(host_directory), **variables)

        with ThreadPoolExecutor() as executor:
            results = executor.map(compile_level, levels.keys() - {host_level})
            try:
                variables = {"NUMBA_CACHE_DIR": str(host_directory), **targets.get(host_level, {})}
                self._run_script(_RUN_METHODS, **variables)
            finally:
                (host_directory / "complete").touch()
            list(results)
        for name in levels:
            builds = str(workspace / name / "fastml")
            build_data["force_include"][builds] = f"fastml/_kernels/builds/{name}"
        build_data.update(pure_python=False, infer_tag=True)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if version != "editable":
            self._workspace.cleanup()

    def _run_script(self, script: str, *arguments: str, **variables: str) -> str:
        """Return the output of `script`, run in the source tree with default Numba settings."""
        environment = {name: os.environ[name] for name in os.environ if "NUMBA_" not in name}
        command = [sys.executable, "-B", "-c", script, *arguments]
        return subprocess.check_output(
            command, cwd=self.root, env=environment | variables, text=True
        )
