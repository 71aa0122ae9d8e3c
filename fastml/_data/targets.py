"""The order of the columns of a table y, which must be the same in every call."""

from collections.abc import Hashable

type TargetLabels = list[Hashable] | None


def get_target_labels(y: object) -> TargetLabels:
    """Return the column labels of `y`, or None if it is not a table."""
    labels = getattr(y, "column_names", None) if getattr(y, "ndim", 2) == 2 else ()
    labels = getattr(y, "columns", ()) if labels is None else labels  # Arrow's are arrays
    return list(labels) or None


def check_target_order(labels: TargetLabels, expected: TargetLabels) -> None:
    """Raise ValueError if a label of `expected` has another index in `labels`.

    Columns without labels, or with new ones, match by index.
    """
    if labels and expected and labels != expected:
        known = set(expected)
        if any(a != b and a in known for a, b in zip(labels, expected, strict=False)):
            raise ValueError(
                f"y has the columns {labels}, but earlier rows had {expected}. "
                "The target columns must be in the same order."
            )
