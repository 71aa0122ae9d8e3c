"""Detection of training columns that would silently give a meaningless model."""

import math
import re

import numpy as np

from fastml._data.integers import is_wide_range

from .table_schema import EMPTY, TEXT, Levels, TableSchema

_DAY_NS = 86_400 * 10**9
_SAMPLE_SIZE = 200
_IDENTIFIER_FRACTION = 0.9  # of distinct values among the rows
# Fewer rows may repeat no level by chance, especially if they are only the first batches.
_MIN_IDENTIFIER_ROWS, _MIN_PARTIAL_IDENTIFIER_ROWS = 20, 100_000
_MISSING_MARKERS = {"", "-", "--", ".", "?", "na", "n/a", "#n/a", "nan", "null", "none", "missing"}
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"\d{1,2}(st|nd|rd|th)?"
_DATE = (
    r"(\d{4}[-/.]\d{1,2}[-/.]\d{1,2}|\d{1,2}[-/]\d{1,2}[-/]\d{2}|\d{1,2}[-/.]\d{1,2}[-/.]\d{4}"
    rf"|{_DAY}[- ]{_MONTH}[-, ]+\d{{2,4}}|{_MONTH} {_DAY},? \d{{4}})([t ,]+\d{{1,2}}:\d\d.*)?"
)
_NUMBER = r"[-+−]?[$€£¥]? ?[-+]?(\d+([,.' _]\d{3})*([.,]\d*)?|\.\d+)(e[-+]?\d+)? ?[%$€£¥]?"


def _sample_values(levels: Levels) -> list[str]:
    """Return the values of evenly spaced rows in level order, without the missing markers."""
    ends = levels["counts"].cumsum()
    rows = np.linspace(0, ends[-1], min(ends[-1], _SAMPLE_SIZE), endpoint=False)
    values = (str(levels["values"][k]) for k in ends.searchsorted(rows, "right").tolist())
    return [value for value in values if value.strip().lower() not in _MISSING_MARKERS]


def _describe_misread(levels: Levels, min_identifier_rows: int) -> str | None:
    """Return what a string column seems to hold, with an example and a remedy, or None."""
    sample = _sample_values(levels)
    for pattern, content in (_DATE, "dates"), (_NUMBER, "numbers"):
        match_text = re.compile(rf"\s*(?:{pattern})\s*", re.IGNORECASE).fullmatch
        parsed = {value for value in set(sample) if match_text(value[:100])}
        if 2 * len(matches := [value for value in sample if value in parsed]) > len(sample):
            others = (v for v in levels["values"] if v is not None and not match_text(str(v)[:100]))
            other = next(others, None)
            suffix = "" if other is None else f", beside {other!r:.60}"
            example = matches[len(matches) // 2]
            return f"{content} stored as strings, such as {example!r}{suffix}. Convert it"
    counts = levels["counts"][: -1 if levels["values"][-1] is None else None]
    if min_identifier_rows <= counts.sum() <= len(counts) / _IDENTIFIER_FRACTION:
        return (
            f"an identifier: {counts.sum():,} rows hold {len(counts):,} distinct strings, such as "
            f"{levels['values'][0]!r:.60}. Drop it"
        )
    return None


def check_training_schema(schema: TableSchema, *, is_whole: bool = True) -> None:
    """Raise ValueError if no rows or values are left, a string column is not categorical, or
    float64 cannot resolve the variation of a date or duration column."""
    for index, (minimum, maximum) in schema.time_ranges.items():
        if is_whole and minimum < maximum and not is_wide_range(minimum, maximum):
            days = max(-minimum, maximum) / _DAY_NS
            raise ValueError(
                f"{schema.describe_column(index)} spans only {(maximum - minimum) / 1e9:.3g} s, "
                f"but counts in days, which float64 rounds to {math.ulp(days) * 86_400:.1e} s at "
                f"{days:.6g}. Subtract an offset such as its minimum from the column."
            )
    min_identifier_rows = _MIN_IDENTIFIER_ROWS if is_whole else _MIN_PARTIAL_IDENTIFIER_ROWS
    for index, kind in enumerate(schema.kinds):
        if kind == EMPTY:
            raise ValueError(
                f'missing="drop" leaves no rows: all {schema.dropped_count:,} have a missing value.'
                if schema.means is None
                else f"{schema.describe_column(index)} has only missing values. Drop it."
            )
        if kind == TEXT and (text := _describe_misread(schema.levels[index], min_identifier_rows)):
            raise ValueError(
                f"{schema.describe_column(index)} looks like {text}, or list it in "
                "categorical_features to fit a coefficient for each distinct string."
            )
