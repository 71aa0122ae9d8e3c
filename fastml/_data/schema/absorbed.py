"""The absorbed columns of a table. Their levels are arrays, since there may be millions."""

from collections.abc import Collection, Hashable
from contextlib import suppress
from itertools import compress, repeat
from numbers import Integral
from typing import Any

import numpy as np

from fastml import _threading
from fastml._data.aliases import Column
from fastml._data.conversion import is_instance
from fastml._data.groups import Grouping, count_rows_by_code, map_codes
from fastml._data.labels import encode_labels
from fastml._data.schema.columns import find_column
from fastml._errors import make_parameter_error
from fastml._matrix import DesignMatrix

from .categories import read_categories
from .columns import list_columns
from .table_schema import sort_levels

_MIN_SEARCH_RATIO = 16  # of the levels to the labels, for binary search to be faster than hashing


def find_absorbed_columns(absorb: Any, labels: list[Hashable]) -> list[int]:
    """Return the index of each column that `absorb` lists by name or by index."""
    is_list = np.iterable(absorb) and not isinstance(absorb, str)
    keys, d = list(absorb) if is_list else [absorb], len(labels)
    if any(isinstance(key, bool) or not isinstance(key, str | Integral) for key in keys):
        raise make_parameter_error("absorb", "a list of column names or indices", absorb)
    indices = [find_column(key, labels, "absorb") for key in keys]
    if len(set(indices)) == d:
        raise ValueError(f"absorb={absorb!r} holds every column of X, and leaves no regressor.")
    return list(dict.fromkeys(indices))


def split_columns(X: Any, indices: list[int]) -> tuple[Any, list[Grouping]]:
    """Return X without the columns `indices`, and `encode_levels` of each of those."""
    others = [j for j in range(X.shape[1]) if j not in indices]
    if isinstance(X, DesignMatrix):
        columns: Any = {j: X.slice_columns(j, j + 1).read_vector() for j in indices}
    else:
        columns = X.T if isinstance(X, np.ndarray) else list_columns(X)
    groupings = _threading.run_tasks(
        lambda start, stop: [encode_levels(columns[j]) for j in indices[start:stop]],
        len(indices),
        _threading.compute_task_size(len(indices), 5 * X.shape[0]),
        list.__add__,
    )
    if isinstance(X, DesignMatrix):
        return X.select_columns(np.array(others)), groupings
    if is_instance(X, "pyarrow", "Table", "RecordBatch"):
        return X.select(others), groupings
    is_run = others[-1] - others[0] < len(others)  # a slice needs no copy
    selection = slice(others[0], others[-1] + 1) if is_run else others
    return getattr(X, "iloc", X)[:, selection], groupings


def _read_integers(column: Any) -> np.ndarray | None:
    """Return a column of whole numbers without missing values as integers, else None."""
    dtype = str(getattr(column, "dtype", None) or column.type).lower()
    if not dtype.startswith(("int", "uint", "float", "double")):
        return None
    values = np.asarray(column)
    if values.dtype.kind == "f" and np.abs(values).max() < 2.0**63:
        integers = values.astype(np.int64)
        return integers if (integers == values).all() else None
    return values if values.dtype.kind in "iu" else None


def _check_level_types(levels: Collection[Hashable]) -> None:
    """Raise ValueError if a level occurs as a number and as a string, as in chunks of a CSV."""
    if len({*map(type, levels)}) == 1:
        return
    for text in (level for level in levels if isinstance(level, str)):
        try:
            number = int(text) if text.isdecimal() else float(text)
        except ValueError:
            continue
        if number in levels:
            raise ValueError(
                f"A column in absorb or groups holds both the number {number!r} and the string "
                f"{text!r:.60}, which would be two levels. Convert its rows to one dtype."
            )


def encode_levels(column: Column) -> Grouping:
    """Return the sorted levels that occur, and the codes. Missing is None, and last."""
    if (integers := _read_integers(column)) is not None:
        return Grouping(*encode_labels(integers, len(integers)))
    codes, values, _ = read_categories(column)
    values = [*values, None]
    distinct = dict.fromkeys(compress(values, count_rows_by_code(codes, len(values) - 1).tolist()))
    missing = [distinct.pop(None)] if None in distinct else []
    _check_level_types(distinct)
    levels = sort_levels(distinct) + missing
    code_by_level = dict(zip(levels, range(len(levels)), strict=True))
    new_codes = np.fromiter(map(code_by_level.get, values, repeat(0)), np.int32)
    return Grouping(np.fromiter(levels, object, len(levels)), map_codes(new_codes, codes))


def find_missing_levels(grouping: Grouping) -> np.ndarray | None:
    """Return the mask of the rows whose level is missing, or None if there are none."""
    labels, codes = grouping
    return codes == len(labels) - 1 if labels[-1] is None else None


def drop_unused_levels(grouping: Grouping) -> Grouping:
    labels, codes = grouping
    if (is_used := count_rows_by_code(codes, len(labels))[:-1] > 0).all():
        return grouping
    return Grouping(labels[is_used], map_codes(is_used.cumsum(dtype=np.int32) - 1, codes))


def select_levels(grouping: Grouping, mask: np.ndarray | None) -> Grouping:
    """Return the rows of `mask` (by default all) of `encode_levels`, with only their levels."""
    if mask is None:
        return grouping
    return drop_unused_levels(Grouping(grouping.labels, grouping.codes[mask]))


def match_levels(labels: np.ndarray, levels: np.ndarray) -> np.ndarray | None:
    """Return the index of each label in the sorted `levels` or -1, or None if all are equal."""
    if labels.dtype == levels.dtype and np.array_equal(labels, levels):
        return None
    indices = None
    if np.result_type(labels, levels).kind in "iu":
        indices = _search_levels(labels, levels)
    elif levels.dtype == object and _MIN_SEARCH_RATIO * len(labels) < len(levels):
        with suppress(TypeError):  # levels of several types cannot be compared
            indices = _search_objects(labels, levels)
    if indices is None:
        index_by_level = dict(zip(levels.tolist(), range(len(levels)), strict=True))
        indices = np.array([index_by_level.get(label, -1) for label in labels.tolist()])
    return indices.astype(np.int32)


def _search_levels(labels: np.ndarray, levels: np.ndarray) -> np.ndarray:
    indices = levels.searchsorted(labels)
    indices[levels.take(indices, mode="clip") != labels] = -1
    return indices


def _search_objects(labels: np.ndarray, levels: np.ndarray) -> np.ndarray | None:
    """Return the index of each label, or None if one is absent or `levels` are sorted as text."""
    stop, level_stop = (len(values) - (values[-1] is None) for values in (labels, levels))
    indices = np.full(len(labels), level_stop if level_stop < len(levels) else -1)
    indices[:stop] = _search_levels(labels[:stop], levels[:level_stop])
    return indices if indices[:stop].min(initial=0) >= 0 else None
