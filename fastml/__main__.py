"""``python -m fastml``: run a script or a module with scikit-learn patched."""

import argparse
import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from itertools import takewhile
from types import ModuleType, TracebackType

from fastml import patch_sklearn


def main() -> None:
    """Parse the options before the program's name, patch scikit-learn and run the program."""
    parser = argparse.ArgumentParser(
        prog="python -m fastml",
        usage="%(prog)s [--verbose] (script | -m module) [argument ...]",
        description="Run a Python program with scikit-learn patched to use fastml.",
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="report what is accelerated")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("program", help="the path of a script, or the name of a module")
    program_index = 1 + len([*takewhile(lambda value: value.startswith("-"), sys.argv[1:])])
    options = parser.parse_args(sys.argv[1 : program_index + 1])
    if not (options.is_module or os.path.exists(options.program)):
        parser.error(f"can't open file {options.program!r}: No such file or directory")

    patch_sklearn(verbose=options.verbose)
    sys.argv = sys.argv[program_index:]
    # Unlike the temporary module of `runpy.run_path`, this one outlives the program's last line,
    # for its threads and exit handlers.
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module)["__builtins__"] = builtins
    try:
        _run_program(options.program, module, is_module=options.is_module)
    except BaseException:
        _hide_launcher_frames()
        raise


def _run_program(program: str, module: ModuleType, *, is_module: bool) -> None:
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]  # as `python -m` calls it
    path = os.path.abspath(program)
    default_entry = slice(0 if sys.flags.safe_path else 1)
    if is_module:
        run_module(program)
    elif pkgutil.get_importer(path):  # a directory or a zip archive
        sys.path[default_entry] = [path]
        run_module("__main__", alter_argv=False)
    else:
        if not sys.flags.safe_path:
            sys.path[default_entry] = [os.path.dirname(os.path.realpath(path))]
        loader = SourceFileLoader("__main__", path)
        vars(module).update(__file__=path, __loader__=loader)
        exec(compile(loader.get_data(path), path, "exec"), vars(module))


def _hide_launcher_frames() -> None:
    """Make `sys.excepthook` receive the traceback from the program's first frame."""
    excepthook = sys.excepthook

    def call_excepthook(
        error_type: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        entry = traceback
        while entry:
            if entry.tb_frame.f_code is _run_program.__code__:
                traceback = entry.tb_next
            entry = entry.tb_next
        excepthook(error_type, error.with_traceback(traceback), traceback)

    sys.excepthook = call_excepthook


if __name__ == "__main__":
    main()
