"""The progress bar of a long fit."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_PERCENTAGE_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


@contextmanager
def track_progress(
    name: str,
    total: float,
    unit: str | None,
    verbose: bool,
    setup_label: str = "",
    tqdm_options: Mapping[str, object] | None = None,
) -> Iterator[Callable[..., None]]:
    """Yield ``report_progress(amount, note="")``. Without a `unit`, show only the percentage.

    `setup_label` describes the work before the first report, which is excluded from the rate.
    """
    tqdm_options = tqdm_options or {}
    if tqdm_options.get("disable", not verbose):
        yield lambda _amount, _note="": None
        return
    from tqdm.auto import tqdm  # slow to import

    options: dict[str, Any] = {"desc": name, "total": total, "unit": unit or ""}
    options |= {"bar_format": None if unit else _PERCENTAGE_FORMAT, "postfix": setup_label}
    with tqdm(**{**options, **tqdm_options}) as bar:

        def report_progress(amount: float, note: str = "") -> None:
            if setup_label and not bar.n:
                bar.unpause()
                bar.set_postfix_str("")
            if note:
                bar.set_postfix_str(note, refresh=False)
            bar.update(int(amount))

        yield report_progress
