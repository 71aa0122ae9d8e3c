"""`CategoricalMatrix`: the one-hot columns of a categorical column, stored as integer codes.

A table is ``make_matrix(parts, [("X", column_names)])``, where `parts` holds, in table order,
2-D numeric parts and one `CategoricalMatrix` for each categorical column. That gives a
`TableMatrix`, which has the fused passes.
"""

from typing import TYPE_CHECKING, Self

import numpy as np

from .base import DesignMatrix
from .parts import FLOAT64, Selection
from .statistics import ColumnMoments

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class CategoricalMatrix(DesignMatrix):
    """The indicator columns of `level_count` levels, without that of the level `reference`.

    Parameters
    ----------
    codes : ndarray of shape (n,), of any integer dtype
        Each row's code, read in place. A row whose code is negative or too large has no level:
        all its indicators are 0.
    level_count : int
    reference : int, optional
        A level that has no column.
    code_levels : ndarray of int, optional
        The level of each code, or -1 for none. By default, a code is its level.

    Attributes
    ----------
    code_slots : ndarray of int32
        The column of each code, or `column_count` for none. A last entry serves all other codes.
    """

    def __init__(
        self,
        codes: np.ndarray,
        level_count: int,
        *,
        reference: int | None = None,
        code_levels: np.ndarray | None = None,
    ) -> None:
        codes = np.require(codes, codes.dtype.newbyteorder("="), ["C", "A"])
        levels = np.arange(level_count) if code_levels is None else np.asarray(code_levels)
        # Kernels read a negative code as unsigned, which must be past the end of `code_slots`.
        levels = levels[: 2 ** (8 * codes.itemsize - (codes.dtype.kind == "i"))]
        has_column = (levels >= 0) & (levels < level_count)
        if reference is not None:
            has_column &= levels != reference
            levels, level_count = levels - (levels > reference), level_count - 1
        code_slots = np.full(len(levels) + 1, level_count, np.int32)
        np.copyto(code_slots[:-1], levels, "unsafe", has_column)
        self._set_codes(codes, code_slots, level_count)

    def _set_codes(self, codes: np.ndarray, code_slots: np.ndarray, column_count: int) -> Self:
        self.codes, self.code_slots = codes, code_slots
        self.row_count, self.column_count, self.ndim = len(codes), column_count, 2
        self.arguments = [("X", range(column_count))]
        self.row_ns = 0.3 * column_count + 5  # of densifying a row
        return self

    @property
    def parts(self) -> tuple[Self]:
        return (self,)

    @property
    def dtype(self) -> np.dtype:
        return FLOAT64

    @property
    def stored_count(self) -> int:
        return self.row_count * min(self.column_count, 1)

    def compute_slots(self, selection: Selection = slice(None)) -> np.ndarray:
        """Return the int32 column of each selected row's 1, or `column_count` if it has none."""
        indices = self.codes[selection].astype(np.intp)
        indices[indices < 0] = len(self.code_slots)
        return self.code_slots.take(indices, mode="clip")

    def __getitem__(self, selection: Selection) -> np.ndarray:
        slots = self.compute_slots(selection)
        out = np.zeros((len(slots), self.column_count + 1))
        out[np.arange(len(slots)), slots] = 1
        return out[:, :-1]

    def copy_matrix(self) -> "csr_array":
        from scipy.sparse import csr_array

        slots = self.compute_slots()
        has_column = slots < self.column_count
        indptr = np.append(0, has_column.cumsum())
        return csr_array((np.ones(indptr[-1]), slots[has_column], indptr), self.shape)

    def select_rows(self, selection: Selection) -> Self:
        codes = np.ascontiguousarray(self.codes[selection])
        return object.__new__(type(self))._set_codes(codes, self.code_slots, self.column_count)

    def slice_rows(self, start: int, stop: int) -> Self:
        return self.select_rows(slice(start, stop))

    def select_columns(self, indices: np.ndarray) -> Self:
        new_slots = np.full(self.column_count + 1, len(indices), np.int32)
        new_slots[indices] = np.arange(len(indices))
        code_slots = new_slots[self.code_slots]
        return object.__new__(type(self))._set_codes(self.codes, code_slots, len(indices))

    def slice_columns(self, start: int, stop: int) -> Self:
        if start == 0 and stop >= self.column_count:
            return self
        return self.select_columns(np.arange(self.column_count)[start:stop])

    def split_shift(self, shift: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        return None, shift

    def subtract_shift(self, shift: np.ndarray | None) -> DesignMatrix:
        return self if shift is None or not shift.any() else super().subtract_shift(shift)

    def compute_column_moments(
        self, weights: np.ndarray | None, origin: np.ndarray
    ) -> ColumnMoments:
        totals = np.bincount(self.compute_slots(), weights, self.column_count + 1).astype(FLOAT64)
        # The weight of the other slots is summed, since subtracting from the total would cancel.
        ones, zeros = totals[:-1], totals[:0:-1].cumsum()[::-1]
        zeros[1:] += ones[:-1].cumsum()
        origins = origin[None]
        sums = ones * (1 - origins) - zeros * origins
        sums_of_squares = ones * (1 - origins) ** 2 + zeros * origins**2
        return ColumnMoments(totals.sum(keepdims=True), origins, sums, sums_of_squares)

    def compute_max_abs(self) -> np.ndarray:
        counts = np.bincount(self.compute_slots(), minlength=self.column_count + 1)
        return np.sign(counts[:-1], dtype=FLOAT64)

    def require_finite(self) -> None:
        """Do nothing: indicators are finite."""
