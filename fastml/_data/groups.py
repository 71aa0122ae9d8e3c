"""The `groups` argument of clustered errors: one or two columns of labels."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastml import _threading
from fastml._data.aliases import ArrayLike
from fastml._kernels.linear.codes import count_codes
from fastml._matrix import make_readonly

from .conversion import is_instance
from .input_types import get_input_type
from .inputs import check_length
from .labels import convert_labels, encode_labels

_MAX_WAYS = 2
_MAX_MAPPED_ROWS = 2**16  # whose conversion to 64-bit indices stays in the cache


class Grouping(NamedTuple):
    """Distinct `labels` in any order, some possibly unused, and each row's int32 index in them."""

    labels: np.ndarray
    codes: np.ndarray

    def intersect(self, other: "Grouping") -> "Grouping":
        """Return the grouping by both, with ``code * len(other.labels) + other_code`` as label."""
        pairs = self.codes * np.int64(len(other.labels)) + other.codes
        if len(self.labels) * len(other.labels) <= len(pairs):  # a lookup table serves
            return Grouping(*encode_labels(pairs, len(pairs)))
        pairs, order = sort_with_indices(pairs)
        is_first, codes = np.append(True, pairs[1:] != pairs[:-1]), np.empty(len(pairs), np.int32)
        codes[order] = is_first.cumsum(dtype=np.int32) - 1
        return Grouping(pairs[is_first], codes)


def count_rows_by_code(codes: np.ndarray, size: int, mask: np.ndarray | None = None) -> np.ndarray:
    """Return the number of rows in `mask` with each code below `size`, then with any other."""
    row_mask, n = make_readonly(mask, bool), len(codes)

    def count_rows(start: int, stop: int) -> np.ndarray:
        counts = np.zeros(size + 1, np.int64)
        count_codes(make_readonly(codes[start:stop], np.int32), row_mask[start:stop], counts)
        return counts

    task_size = max(_threading.compute_task_size(n, 1.0, setup_ns=2.0 * size), 4 * size)
    return _threading.run_tasks(count_rows, n, task_size, operator.iadd)


def map_codes(table: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return ``table[codes]``, computed on the thread pool."""
    out = np.empty(len(codes), table.dtype)
    _threading.run_tasks(
        lambda start, stop: table.take(codes[start:stop], out=out[start:stop], mode="wrap"),
        len(codes),
        min(_threading.compute_task_size(len(codes), 2.0), _MAX_MAPPED_ROWS),
    )
    return out


def sort_with_indices(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return nonnegative integer `keys` in stable order, and their indices.

    Sorting both as one integer is several times faster than `argsort`.
    """
    bit_count = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bit_count > 63:
        return keys[order := keys.argsort(stable=True)], order
    packed = np.left_shift(keys, bit_count, dtype=np.int64)
    packed |= np.arange(len(keys))
    packed.sort()
    return (packed >> bit_count).astype(keys.dtype, copy=False), packed & (1 << bit_count) - 1


def split_group_columns(groups: Any) -> list[Any]:
    """Return the columns of a vector, an (n, 2) array, a table, or a pair of vectors."""
    if isinstance(groups, list | tuple) and 0 < len(groups) <= _MAX_WAYS and np.ndim(groups[0]):
        return list(groups)
    if isinstance(groups, list | tuple):
        groups = convert_labels(groups, "groups")
    shape: tuple[int, ...] = getattr(groups, "shape", ())
    if len(shape) != 2:
        return [groups]
    if not 0 < shape[1] <= _MAX_WAYS:
        raise ValueError(f"groups must have one or two columns, got shape {tuple(shape)}.")
    if hasattr(groups, "column"):  # Arrow
        return list(groups.columns)
    return [getattr(groups, "iloc", groups)[:, j] for j in range(shape[1])]


def read_groups(groups: object, row_count: int) -> list[Grouping] | None:
    """Validate `groups`, and encode each of its columns."""
    if names := get_group_names(groups):
        raise ValueError(f"groups names the column {names[0]!r}, but X is not a table.")
    if groups is None:
        return None
    return [encode_groups(column, row_count) for column in split_group_columns(groups)]


def get_group_names(groups: Any) -> list[str]:
    """Return the column names that `groups` consists of, or [] if it holds labels."""
    names = groups[: _MAX_WAYS + 1] if isinstance(groups, list) else [groups]
    return names if len(names) <= _MAX_WAYS and all(isinstance(v, str) for v in names) else []


@dataclass(frozen=True)
class GroupColumns:
    """The `names` of columns of each batch. Those that are `features` also remain in X."""

    names: list[str]
    features: frozenset[str]


def prepare_source_groups(groups: object, feature_names: Iterable[str], X: object) -> object:
    """Return `groups` in a form that a source X reads a batch at a time."""
    if groups is None or not get_input_type(X):
        return None
    if names := get_group_names(groups):
        return GroupColumns(list(dict.fromkeys(names)), frozenset(feature_names))
    if get_input_type(groups):
        return groups
    columns = split_group_columns(groups)
    return np.column_stack([encode_groups(column, len(columns[0])).codes for column in columns])


def encode_groups(column: ArrayLike, row_count: int, name: str = "groups") -> Grouping:
    """Encode one column. Strings are hashed by their own library, without Python objects."""
    grouping = None
    if is_instance(column, "pandas", "Series") and column.dtype.kind == "O":
        if is_instance(column.dtype, "pandas", "CategoricalDtype"):
            codes, labels = column.array.codes, column.dtype.categories
        else:
            codes, labels = column.array.factorize()
        if codes.min(initial=0) >= 0:
            grouping = np.asarray(labels), codes
    elif is_instance(column, "polars", "Series") and not column.dtype.is_numeric():
        if not column.has_nulls():
            labels = column.unique(maintain_order=True)
            codes = column.replace_strict(labels, np.arange(len(labels), dtype=np.int32))
            grouping = labels.to_numpy(), codes.to_numpy()
    elif is_instance(column, "pyarrow", "ChunkedArray") and "string" in str(column.type):
        encoded = column.dictionary_encode().combine_chunks()
        if not (encoded.null_count or encoded.dictionary.null_count):
            grouping = np.asarray(encoded.dictionary), np.asarray(encoded.indices)
    if grouping is None:  # this also reports missing labels
        return Grouping(*encode_labels(column, row_count, name))
    check_length(len(grouping[1]), row_count, name)
    return Grouping(grouping[0], np.array(grouping[1], np.int32))
