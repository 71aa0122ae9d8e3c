"""A batch whose conversion to numbers waits until the reducer needs it."""

from typing import Any
from zlib import crc32

import numpy as np

from fastml._data.aliases import Table
from fastml._matrix import DenseMatrix, DesignMatrix

from .inputs import as_matrix
from .schema import has_encoded_columns
from .tables import as_frame, is_table


class DeferredMatrix(DenseMatrix):
    """`table` as `as_matrix` reads it on first use. A linear model encodes `table` instead."""

    __slots__ = ("table",)

    def __init__(self, table: Table | np.ndarray) -> None:
        self.table, (self.row_count, self.column_count), self.ndim = table, table.shape, 2

    def __getattr__(self, name: str) -> object:  # only called for an unassigned slot
        if name not in ("parts", "arguments"):
            raise AttributeError(name)
        matrix = as_matrix(self.table, is_whole=False)
        self.parts, self.arguments = matrix.parts, matrix.arguments
        return getattr(self, name)

    @property
    def is_numeric(self) -> bool:
        return not (isinstance(self.table, np.ndarray) or has_encoded_columns(self.table))

    def hash_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return these rows as float64, with a checksum in place of each value but the floats."""
        table = self.table
        rows = (
            table[indices].tolist()
            if isinstance(table, np.ndarray)
            else as_frame(table)[indices].rows()
        )
        return np.array(
            [
                [v if isinstance(v, float) else crc32(ascii(v).encode()) for v in row]
                for row in rows
            ],
            np.float64,
        )


def as_batch_matrix(X: Any) -> DesignMatrix:
    """Validate the X of a batch, or defer that if it may hold strings or dates."""
    is_object_matrix = isinstance(X, np.ndarray) and X.dtype.kind in "OSUT" and X.ndim == 2
    if (is_object_matrix or is_table(X)) and all(X.shape):
        return DeferredMatrix(X)
    return as_matrix(X, sparse=True, is_whole=False)
