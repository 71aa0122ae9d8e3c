"""Learning a `TableSchema` from a `RawTable`, and encoding the table as a `DesignMatrix`."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from fastml._data.integers import Range, is_wide_range
from fastml._errors import make_nonfinite_error
from fastml._matrix import ComputedColumns, DenseMatrix, DesignMatrix, Part, Selection, make_matrix
from fastml._matrix.categorical import CategoricalMatrix
from fastml._matrix.parts import transform_part

from .categories import Categories
from .columns import RawTable
from .table_schema import EMPTY, Levels, TableSchema, make_levels, sort_levels

_TIME_SAMPLE_SIZE = 64


def _iterate_blocks(part: Part) -> Iterator[tuple[slice, np.ndarray]]:
    return ((rows, part[rows]) for rows in DenseMatrix([part]).list_row_blocks())


def find_missing_rows(matrix: DesignMatrix, is_incomplete: np.ndarray) -> None:
    """Set `is_incomplete` for the rows of `matrix` that hold NaN.

    Infinity raises ValueError here, since dropping rows changes their indices.
    """
    first_column = 0
    for part in matrix.parts:
        for rows, values in _iterate_blocks(part) if part.dtype.kind == "f" else ():
            if not (is_finite := np.isfinite(values)).all():
                if (is_infinite := np.isinf(values)).any():
                    row, column = np.argwhere(is_infinite)[0].tolist()
                    name = matrix.describe_column(first_column + column)
                    raise make_nonfinite_error(np.inf, f"{name}, row {rows.start + row}")
                is_incomplete[rows] |= ~(is_finite.all(1) if part.shape[1] > 1 else is_finite[:, 0])
        first_column += part.shape[1]


def find_incomplete_rows(table: RawTable) -> np.ndarray:
    """Return the mask of the rows with a missing value."""
    is_incomplete = np.zeros(table.row_count, bool)
    labels = table.names or range(len(table.kinds))
    for index, block in table.blocks.items():
        if not isinstance(block, Categories):
            matrix = DenseMatrix([block])
            matrix.arguments = [("X", labels[index : index + block.shape[1]])]
            find_missing_rows(matrix, is_incomplete)
        elif None in block.values:
            is_incomplete |= block.find_rows({None})
        else:
            is_incomplete |= block.codes < 0
    return is_incomplete


def _compute_means(part: Part, weights: np.ndarray | None) -> np.ndarray:
    """Return each column's mean and weight of finite values, and its number of NaN."""
    means, totals, nan_counts = result = np.zeros((3, part.shape[1]))
    for rows, values in _iterate_blocks(part):
        is_finite = np.isfinite(values)
        nan_counts += np.isnan(values).sum(axis=0)
        if weights is not None:
            is_finite &= weights[rows, None] > 0
        # A shift by one of its values gives a constant column its exact mean.
        first = values[is_finite.argmax(axis=0), np.arange(part.shape[1])]
        means[:] = np.where((totals == 0) & is_finite.any(axis=0), first, means)
        deviations = np.where(is_finite, values - means, 0.0)
        if weights is not None:
            deviations *= weights[rows, None]
        totals += (is_finite if weights is None else is_finite * weights[rows, None]).sum(axis=0)
        means += deviations.sum(axis=0) / np.where(totals, totals, 1)
    return result


def make_missing_level_error(location: str, is_missing: np.ndarray) -> ValueError:
    """Return the error for the first row of `is_missing`, in the column at `location`."""
    error = make_nonfinite_error(np.nan, f"{location}, row {is_missing.argmax()}")
    return ValueError(f'{error} Set missing="drop" or missing="mean" to accept it.')


def _get_declared_order(block: Categories) -> list[Hashable] | None:
    if not block.is_ordered:
        return None
    order = [value for value in dict.fromkeys(block.values) if value is not None]
    return None if order == sort_levels(order) else order


def _compute_time_range(times: np.ndarray, row_mask: np.ndarray | None) -> Range | None:
    """Return the range in nanoseconds of the rows in `row_mask`, or that of a sample if wide."""
    bounds, unit = None, int(np.ones((), times.dtype) / np.timedelta64(1, "ns"))
    for step in len(times) // _TIME_SAMPLE_SIZE + 1, 1:
        values = times[::step] if row_mask is None else times[::step][row_mask[::step]]
        if len(counts := values[~np.isnat(values)].view(np.int64)):
            bounds = int(counts.min()) * unit, int(counts.max()) * unit
            if is_wide_range(*bounds):
                break
    return bounds


def learn_schema(
    table: RawTable, missing: str, weights: np.ndarray | None, is_complete: np.ndarray | None
) -> TableSchema:
    """Return the schema of the rows in `is_complete` (by default all), with every level encoded."""
    kinds, levels = list(table.kinds), dict[int, Levels]()
    means, totals, missing_counts = statistics = np.zeros((3, len(kinds)))
    kept_count = table.row_count if is_complete is None else int(np.count_nonzero(is_complete))
    is_used = is_complete
    if has_zero_weights := weights is not None and not weights.all():
        is_used = (weights != 0) & (is_complete is None or is_complete)
    for index, block in table.blocks.items():
        if isinstance(block, Categories):
            counts = block.count_values(is_complete)
            if None in counts and missing == "raise":
                raise make_missing_level_error(
                    table.describe_column(index), block.find_rows({None})
                )
            if counts.keys() - {None}:
                used = block.count_values(is_used) if has_zero_weights else counts
                unused = counts.keys() - used.keys()
                levels[index] = make_levels(counts, _get_declared_order(block), unused)
            else:
                kinds[index], missing_counts[index] = EMPTY, counts.get(None, 0)
        elif missing == "mean":
            statistics[:, index : index + block.shape[1]] = _compute_means(block, weights)
    for index in np.flatnonzero(missing_counts == kept_count).tolist():
        kinds[index] = EMPTY  # the dtype of a column without values is arbitrary
    imputation: tuple[np.ndarray | None, np.ndarray | None] = (
        (means, totals) if missing == "mean" else (None, None)
    )
    dropped_count = table.row_count - kept_count
    ranges = {
        j: bounds
        for j, times in table.times.items()
        if (bounds := _compute_time_range(times, is_used))
    }
    fields = table.names, kinds, levels, *imputation, missing_counts.astype(np.int64)
    return TableSchema(*fields, dropped_count, time_ranges=ranges)


def make_unknown_level_error(location: str, value: Hashable, row: int) -> ValueError:
    """Return the error for a level of the column at `location` that `fit` did not see."""
    return ValueError(
        f"Found unknown categories: {location} has "
        f"{'a missing value' if value is None else f'the level {value!r}'} in row {row}, which "
        'fit did not see. Set handle_unknown="ignore" to give such levels no effect.'
    )


def _encode_categories(
    schema: TableSchema,
    table: RawTable,
    index: int,
    allow_missing: bool,
    check_mask: np.ndarray | bool,
) -> CategoricalMatrix:
    block: Any = table.blocks[index]
    level_by_value = {value: k for k, value in enumerate(schema.levels[index]["values"])}
    code_levels = np.array([level_by_value.get(value, -1) for value in (*block.values, None)])
    codes = block.codes
    if check_mask is not False or not allow_missing:
        counts = block.count_values(None if isinstance(check_mask, bool) else check_mask)
        if None in counts and not allow_missing:
            raise make_missing_level_error(table.describe_column(index), block.find_rows({None}))
        if check_mask is not False and (unknown := counts.keys() - level_by_value.keys()):
            row = int(np.argmax(block.find_rows(unknown) & check_mask))
            value = [*block.values, None][codes[row]]
            raise make_unknown_level_error(table.describe_column(index), value, row)
    if None in level_by_value:
        codes = np.where(codes < 0, np.int32(len(block.values)), codes)
    reference = 0 if schema.drops_reference else None
    return CategoricalMatrix(
        codes, len(level_by_value), reference=reference, code_levels=code_levels
    )


def _fill_missing(part: Part, fill_values: np.ndarray) -> Part:
    """Return `part` with `fill_values` for NaN, which are substituted whenever it is read."""
    if part.dtype.kind != "f" or not any(np.isnan(v).any() for _, v in _iterate_blocks(part)):
        return part
    return transform_part(
        part, lambda values, _: np.where(np.isnan(values), fill_values, values), part.shape[1]
    )


def _flag_missing(part: Part, columns: list[int]) -> ComputedColumns:
    def compute_flags(rows: Selection) -> np.ndarray:
        return np.isnan(part[rows][:, columns]).astype(np.float64)

    return ComputedColumns(compute_flags, (part.shape[0], len(columns)))


def _check_kinds(schema: TableSchema, table: RawTable) -> None:
    for j, (actual, expected) in enumerate(zip(table.kinds, schema.kinds, strict=True)):
        if actual != expected and expected != EMPTY and j not in schema.levels:
            column = _select_column(table, j)
            if not np.isnan(column).all():  # the dtype of a column without values is arbitrary
                raise ValueError(
                    f"{table.describe_column(j)} has the type {actual}, but fit saw {expected}."
                )


def _select_column(table: RawTable, index: int) -> np.ndarray:
    start = max(start for start in table.blocks if start <= index)
    part: Any = table.blocks[start]
    return part[slice(0, table.row_count)][:, index - start]


def encode_table(
    schema: TableSchema,
    table: RawTable,
    *,
    fill_missing: bool,
    allow_missing: bool = True,
    check_mask: np.ndarray | bool = False,
) -> DesignMatrix:
    """Return the design matrix, which reads the numbers and codes of `table` in place.

    With `fill_missing`, NaN reads as the column's mean, or as 0 if the schema has no means. An
    unknown level raises ValueError in the rows of `check_mask`, and elsewhere has no effect.
    """
    _check_kinds(schema, table)
    fill_values = np.zeros(len(schema.kinds)) if schema.means is None else schema.means
    parts, flags, flagged = list[Any](), [], schema.list_flagged_columns()
    for index, block in table.blocks.items():
        if index in schema.levels:
            parts.append(_encode_categories(schema, table, index, allow_missing, check_mask))
        elif isinstance(block, Categories):
            parts.append(np.zeros((table.row_count, 1)))  # an EMPTY column
        else:
            stop = index + block.shape[1]
            parts.append(_fill_missing(block, fill_values[index:stop]) if fill_missing else block)
            if columns := [j - index for j in flagged if index <= j < stop]:
                flags.append(_flag_missing(block, columns))
    labels = np.array(table.names or range(len(schema.kinds)), object)
    labels = np.append(labels.repeat(np.diff(schema.list_column_offsets())), labels[flagged])
    matrix = make_matrix([part for part in parts + flags if part.shape[1]])
    matrix.arguments = [("X", tuple(labels))]
    return matrix
