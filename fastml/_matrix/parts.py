"""The groups of columns that make up a matrix, and their dtypes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastml._threading import compute_task_size, run_tasks

if TYPE_CHECKING:
    from .categorical import CategoricalMatrix
    from .sparse import SparseMatrix

# ``part[selection]`` is a 2-D ndarray.
type Part = np.ndarray | ComputedColumns | SparseMatrix | CategoricalMatrix
Selection = slice | np.ndarray  # a slice with both bounds, or row indices
CSRArrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # indptr, indices, data

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_EPSILONS = {"e": 2.0**-10, "f": 2.0**-23}


def make_dtype_with_epsilon(eps: float) -> np.dtype:
    """Return a float64 dtype for values that were rounded to `eps`, such as those of bfloat16."""
    return np.dtype(np.float64, metadata={"eps": eps})


def get_epsilon(dtype: np.dtype) -> float:
    """Return the relative rounding error of values stored as `dtype` and read as float64.

    Integers get less than any float: they are exact, except where float64 cannot hold them.
    """
    if dtype.metadata and "eps" in dtype.metadata:
        return dtype.metadata["eps"]
    return _EPSILONS.get(dtype.char, 2.0**-53 if dtype.kind in "iub" else 2.0**-52)


def make_readonly(values: ArrayLike | None, dtype: DTypeLike = np.float64) -> np.ndarray:
    """Return a contiguous read-only view, empty for None, so that kernels compile only once."""
    view = np.ascontiguousarray(() if values is None else values, dtype).view()
    view.flags.writeable = False
    return view


@dataclass(frozen=True)
class ComputedColumns:
    """Columns that are converted or computed a block of rows at a time.

    ``compute(selection)`` returns the selected rows as a matrix of a native dtype. `dtype` is the
    one in which the values were stored, and `row_ns` the estimated nanoseconds per row.
    """

    compute: Callable[[Selection], np.ndarray]
    shape: tuple[int, int]
    dtype: np.dtype = FLOAT64
    row_ns: float = 0.0

    def __getitem__(self, selection: Selection) -> np.ndarray:
        return self.compute(selection)


def transform_part(
    part: Part, transform: Callable[[np.ndarray, Selection], np.ndarray], column_count: int
) -> ComputedColumns:
    """Return the columns ``transform(part[selection], selection)``, evaluated lazily."""
    return ComputedColumns(
        lambda selection: transform(part[selection], selection),
        (part.shape[0], column_count),
        part.dtype,
        getattr(part, "row_ns", 0.0),
    )


def slice_part(part: Part, rows: range, columns: range) -> Part:
    """Return a rectangle of `part`, without copying dense values."""
    column_slice = slice(columns.start, columns.stop)
    if isinstance(part, np.ndarray):
        return part[rows.start : rows.stop, column_slice]
    if not isinstance(part, ComputedColumns):
        return part.slice_rows(rows.start, rows.stop).slice_columns(columns.start, columns.stop)

    def compute(selection: Selection) -> np.ndarray:
        if isinstance(selection, slice):
            start, stop = rows.start + selection.start, rows.start + selection.stop
            return part[start:stop][:, column_slice]
        return part[rows.start + selection][:, column_slice]

    return ComputedColumns(compute, (len(rows), len(columns)), part.dtype, part.row_ns)


def gather_part(part: Part, indices: np.ndarray) -> Part:
    """Return the rows `indices` of `part`. Dense values are gathered whenever they are read."""
    if not isinstance(part, np.ndarray | ComputedColumns):
        return part.select_rows(indices)

    def compute(selection: Selection) -> np.ndarray:
        if isinstance(part, np.ndarray) and part.flags.c_contiguous:
            return part.take(indices[selection], axis=0)  # twice as fast as indexing
        return part[indices[selection]]

    row_ns = part.shape[1] + getattr(part, "row_ns", 0.0)
    return ComputedColumns(compute, (len(indices), part.shape[1]), part.dtype, row_ns)


def select_part_rows(part: Part, selection: Selection) -> np.ndarray:
    """Return ``part[selection]``. Many rows of a C-contiguous array are copied in parallel."""
    if isinstance(selection, slice) or not (
        isinstance(part, np.ndarray) and part.flags.c_contiguous
    ):
        return part[selection]
    out = np.empty((len(selection), part.shape[1]), part.dtype)

    def copy_rows(start: int, stop: int) -> None:
        out[start:stop] = part.take(selection[start:stop], axis=0)

    run_tasks(copy_rows, len(out), compute_task_size(len(out), 20 + part.shape[1]))
    return out


def select_part_columns(part: Part, indices: np.ndarray) -> Part:
    """Return the columns `indices` of `part`. Dense values are gathered whenever they are read."""
    if isinstance(part, np.ndarray | ComputedColumns):
        return transform_part(part, lambda values, _: values[:, indices], len(indices))
    return part.select_columns(indices)
