"""In-memory results with one row per row of a lazy table or a stream."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from fastml._data.aliases import MatrixLike
from fastml._data.conversion import is_instance
from fastml._data.input_types import STREAM, get_input_type, is_batch_tuple
from fastml._data.sparse import is_sparse
from fastml._data.tables import as_frame

from .lazy_tables import iterate_batches
from .stream import count_batch_rows, locate_batch_errors, make_empty_error


def map_rows(function: Callable[[Any], Any], X: object, column_names: set[str]) -> Any:
    """Return the concatenation of `function` of each batch of X.

    If a table has all of `column_names`, its other columns, such as the target, are dropped.
    """
    has_index = False

    def compute_results(items: Iterator[Any]) -> Iterator[Any]:
        nonlocal has_index
        start = 0
        for index, item in enumerate(items):
            table = item[0] if is_batch_tuple(item) else item
            has_index |= is_instance(table, "pandas", "DataFrame")
            if row_count := count_batch_rows(table):
                with locate_batch_errors(index, start):
                    result = function(_select_columns(table, column_names))
                start += row_count
                yield result

    with closing(iterate_batches(X)) as items:
        results = compute_results(items)
        if (first := next(results, None)) is None:
            raise make_empty_error(get_input_type(X) or STREAM)
        if isinstance(first, np.ndarray):
            return _concatenate_arrays(first, results)
        parts = [first, *results]
    if is_sparse(first):
        from scipy import sparse  # slow to import

        return sparse.vstack(parts, format=first.format)
    import narwhals as nw  # slow to import

    frame = nw.concat(map(as_frame, parts))
    return (frame if has_index else nw.maybe_reset_index(frame)).to_native()


def _select_columns(table: MatrixLike, names: set[str]) -> MatrixLike:
    if names and np.shape(table)[1:] > (len(names),):
        columns = getattr(frame := as_frame(table), "columns", ())
        if names.issubset(columns):
            return frame.drop([column for column in columns if column not in names]).to_native()
    return table


def _concatenate_arrays(first: np.ndarray, others: Iterator[np.ndarray]) -> np.ndarray:
    """Grow one array by reallocation, which takes half the memory of `np.concatenate`."""
    result = np.array(first, order="C")
    for part in others:
        result = result.astype(np.promote_types(result.dtype, part.dtype), copy=False)
        start = len(result)
        result.resize((start + len(part), *result.shape[1:]), refcheck=False)
        result[start:] = part
    return result
