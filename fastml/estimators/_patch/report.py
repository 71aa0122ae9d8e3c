"""The verbose report of which calls were accelerated."""

import os
import sys

# An environment variable, so that worker processes inherit it.
_VERBOSE_VARIABLE = "FASTML_PATCH_VERBOSE"

_printed_lines: set[str] = set()


def set_verbose(verbose: bool) -> None:
    """Enable or disable the report, and forget the lines that it has printed."""
    _printed_lines.clear()
    if verbose:
        os.environ[_VERBOSE_VARIABLE] = "1"
    else:
        os.environ.pop(_VERBOSE_VARIABLE, None)


def report_call(name: str, fallback_reason: str | None) -> None:
    """Print to stderr how the call `name` ran, once for each distinct outcome."""
    if _VERBOSE_VARIABLE in os.environ:
        outcome = f"ran scikit-learn: {fallback_reason}" if fallback_reason else "was accelerated"
        if (line := f"fastml: {name} {outcome}\n") not in _printed_lines:
            _printed_lines.add(line)
            sys.stderr.write(line)
