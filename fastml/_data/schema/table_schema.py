"""`TableSchema`: what a linear model has learned about the columns of its table."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple, TypedDict

import numpy as np

from fastml._data.integers import Range, merge_range

# The kinds of column. TEXT is categorical without the user's declaration. EMPTY has no value yet.
NUMBER, DATE, DURATION = "number", "date", "duration"
TEXT, CATEGORY, EMPTY = "string", "category", "empty"
# The statistics of batches are a dense matrix of this order, which takes 134 MB.
MAX_SUMMARIZED_LEVELS = 4096


class Levels(TypedDict):
    """The levels that occur in a categorical column. The missing level is None, and is last.

    The first is the reference, so the first level that has a positive weight is moved there.
    """

    values: list[Hashable]
    counts: np.ndarray
    order: list[Hashable] | None  # all declared levels, unless they are sorted
    zero_weight_values: list[Hashable]  # the levels all of whose rows have a weight of 0


class ColumnMap(NamedTuple):
    """The affine map ``new[:, targets] += old[:, sources] * factors``, from ``new = shift``."""

    sources: np.ndarray
    targets: np.ndarray
    factors: np.ndarray
    shift: np.ndarray
    source_count: int

    @property
    def is_identity(self) -> bool:
        is_diagonal = len(self.sources) == self.source_count == len(self.shift) and (
            np.array_equal(self.sources, self.targets)
        )
        return is_diagonal and bool((self.factors == 1).all()) and not self.shift.any()


def sort_levels(values: Iterable[Any]) -> list[Hashable]:
    """Sort `values`, by their text if they cannot be compared."""
    try:
        return sorted(values := list(values))
    except TypeError:
        return sorted(values, key=str)


def make_levels(
    counts: Mapping[Hashable, int],
    order: list[Hashable] | None,
    zero_weight_values: Collection[Hashable] = (),
) -> Levels:
    """Return the keys of `counts` in the declared `order`, then sorted."""
    ranked = dict.fromkeys(value for value in order or () if value in counts)
    values = [*ranked, *sort_levels(v for v in counts if v is not None and v not in ranked)]
    if first := next((k for k, v in enumerate(values) if v not in zero_weight_values), 0):
        values.insert(0, values.pop(first))
    values += [None] * (None in counts)
    return {
        "values": values,
        "counts": np.array([counts[v] for v in values]),
        "order": order,
        "zero_weight_values": [v for v in values if v in zero_weight_values],
    }


def _merge_levels(*batches: Levels | None) -> Levels:
    counts, order, weighted = Counter[Hashable](), list[Hashable](), set[Hashable]()
    for levels in filter(None, batches):
        counts.update(dict(zip(levels["values"], levels["counts"].tolist(), strict=True)))
        weighted |= set(levels["values"]).difference(levels["zero_weight_values"])
        declared = levels["order"] or []
        order = declared if set(order) < set(declared) else list(dict.fromkeys(order + declared))
    return make_levels(counts, order or None, counts.keys() - weighted)


@dataclass(frozen=True, eq=False)
class TableSchema:
    """The d columns of a table, and their encoding as the columns of a design matrix.

    Attributes
    ----------
    names : list of str, or None
    kinds : list of str
    levels : dict
        The `Levels` of each categorical column, by index.
    means, weights : (d,) arrays or None
        With ``missing="mean"``, the mean and total weight of the present values of each column.
    missing_counts : (d,) array
        The number of imputed values in each column that is not categorical.
    dropped_count : int
        The number of rows that ``missing="drop"`` excluded.
    drops_reference : bool
        Whether the first level of each categorical column has no encoded column.
    flags_missing : bool
        Whether the last encoded columns indicate the imputed values. Statistics of batches need
        them, since a later batch changes the mean.
    time_ranges : dict
        The range in nanoseconds of each date or duration column, or a part of it that is wide.
    """

    names: list[str] | None
    kinds: list[str]
    levels: dict[int, Levels]
    means: np.ndarray | None
    weights: np.ndarray | None
    missing_counts: np.ndarray
    dropped_count: int = 0
    drops_reference: bool = False
    flags_missing: bool = False
    time_ranges: dict[int, Range] = field(default_factory=dict)

    def describe_column(self, index: int) -> str:
        return f"X, column {self.names[index] if self.names else index!r}"

    def select_encoding(self, *, drop_reference: bool, flag_missing: bool = False) -> "TableSchema":
        """Return the schema with this encoding. It keeps the references if no column is left."""
        level_count = sum(len(levels["values"]) for levels in self.levels.values())
        has_columns = len(self.levels) < len(self.kinds) or level_count > len(self.levels)
        return replace(
            self, drops_reference=drop_reference and has_columns, flags_missing=flag_missing
        )

    def list_encoded_levels(self, index: int) -> list[Hashable]:
        """Return the levels of a categorical column that have an encoded column."""
        return self.levels[index]["values"][self.drops_reference :]

    def list_flagged_columns(self) -> list[int]:
        """Return the indices of the columns whose imputed values have an indicator column."""
        imputed = np.flatnonzero(self.missing_counts).tolist() if self.flags_missing else []
        return [j for j in imputed if self.kinds[j] != EMPTY]

    def list_column_offsets(self) -> list[int]:
        """Return the first encoded column of each column, followed by that of the flags."""
        widths = [1] * len(self.kinds)
        for index, levels in self.levels.items():
            widths[index] = len(levels["values"]) - self.drops_reference
        return list(accumulate(widths, initial=0))

    def list_encoded_names(self) -> list[str]:
        """Return the name of each coefficient, such as "carat" or "cut[Ideal]"."""
        names = []
        for j, name in enumerate(self.names or [f"x{j}" for j in range(len(self.kinds))]):
            if j in self.levels:
                levels = self.list_encoded_levels(j)
                names += [f"{name}[{'<missing>' if v is None else v}]" for v in levels]
            else:
                names.append(name)
        return names

    def check_summarizable(self) -> None:
        """Raise ValueError if the statistics of batches would have too many columns."""
        counts = {j: len(levels["values"]) for j, levels in self.levels.items()}
        if (total := sum(counts.values())) > MAX_SUMMARIZED_LEVELS:
            index = max(counts, key=counts.__getitem__)
            raise ValueError(
                f"X has {total:,} levels, {counts[index]:,} of them in "
                f"{self.describe_column(index)}, but batches can be summarized only up to "
                f"{MAX_SUMMARIZED_LEVELS:,} levels. Pass the whole table to fit, drop that "
                "column, or group its rare levels."
            )

    def _merge_kinds(self, other: "TableSchema", index: int) -> str:
        kinds = {self.kinds[index], other.kinds[index]}
        if len(kinds) > 1:
            kinds.discard(EMPTY if EMPTY in kinds else TEXT if CATEGORY in kinds else "")
        if len(kinds) > 1:
            raise ValueError(
                f"{self.describe_column(index)} has the type {other.kinds[index]}, but earlier "
                f"rows had {self.kinds[index]}. Give every batch the same dtypes, or list the "
                "column in categorical_features."
            )
        return kinds.pop()

    def check_columns(self, column_count: int, names: list[str] | None) -> None:
        """Raise ValueError if a batch has another `column_count`, or other `names`."""
        if column_count != (d := len(self.kinds)):
            raise ValueError(f"X has {column_count} columns, but earlier rows had {d}.")
        if self.names and names and self.names != names:
            raise ValueError(f"X has the columns {names}, but earlier rows had {self.names}.")

    def __add__(self, other: "TableSchema") -> "TableSchema":
        """Return the schema of the rows of both."""
        self.check_columns(d := len(other.kinds), other.names)
        if (self.means is None) != (other.means is None):
            raise ValueError('missing="mean" must apply to all batches or to none.')
        kinds = [self._merge_kinds(other, j) for j in range(d)]
        missing_counts, levels = self.missing_counts + other.missing_counts, {}
        for j in sorted(self.levels.keys() | other.levels.keys()):
            empty = make_levels({None: missing_counts[j]}, None) if missing_counts[j] else None
            levels[j] = _merge_levels(self.levels.get(j), other.levels.get(j), empty)
            missing_counts[j] = 0
        means = weights = None
        if not (self.means is None or self.weights is None or other.weights is None):
            weights = self.weights + other.weights
            fraction = other.weights / np.where(weights, weights, 1)
            means = self.means + (other.means - self.means) * fraction
        dropped_count = self.dropped_count + other.dropped_count
        fields = self.names or other.names, kinds, levels, means, weights, missing_counts
        time_ranges = self.time_ranges | {
            j: merge_range(bounds, self.time_ranges.get(j, bounds))
            for j, bounds in other.time_ranges.items()
        }
        return TableSchema(*fields, dropped_count, time_ranges=time_ranges).select_encoding(
            drop_reference=self.drops_reference and other.drops_reference, flag_missing=True
        )

    def make_column_map(self, target: "TableSchema") -> ColumnMap:
        """Return the map from this encoding of some rows to their encoding by `target`, which
        has all their levels."""
        old, new = self.list_column_offsets(), target.list_column_offsets()
        old_flags = {j: k for k, j in enumerate(self.list_flagged_columns(), old[-1])}
        new_flags = {j: k for k, j in enumerate(target.list_flagged_columns(), new[-1])}
        shift, entries = np.zeros(new[-1] + len(new_flags)), list[tuple[int, int, float]]()
        for j, kind in enumerate(self.kinds):
            if j in target.levels:
                columns = {v: k for k, v in enumerate(target.list_encoded_levels(j), new[j])}
                levels = [] if kind == EMPTY else self.list_encoded_levels(j)
                entries += [
                    (k, columns[v], 1.0) for k, v in enumerate(levels, old[j]) if v in columns
                ]
                # The indicator of a level without a column is 1 minus those of the others.
                implicit = None if kind == EMPTY else self.levels[j]["values"][0]
                if (kind == EMPTY or self.drops_reference) and implicit in columns:
                    shift[columns[implicit]] = 1.0
                    entries += [(old[j] + k, columns[implicit], -1.0) for k in range(len(levels))]
            elif kind == EMPTY:
                shift[new[j]] = 0.0 if target.means is None else target.means[j]
                if j in new_flags and self.missing_counts[j]:
                    shift[new_flags[j]] = 1.0
            else:
                entries.append((old[j], new[j], 1.0))
                if j in old_flags:
                    assert self.means is not None and target.means is not None
                    entries.append((old_flags[j], new[j], target.means[j] - self.means[j]))
                    if j in new_flags:
                        entries.append((old_flags[j], new_flags[j], 1.0))
        sources, targets, factors = np.array(entries).reshape(-1, 3).T
        source_count = old[-1] + len(old_flags)
        return ColumnMap(sources.astype(int), targets.astype(int), factors, shift, source_count)
