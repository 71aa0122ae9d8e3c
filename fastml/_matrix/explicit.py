"""Copies of X as a NumPy or CSR array, for solvers that scale, stack or factor its rows."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from .base import DesignMatrix
from .dense import DenseMatrix
from .parts import Selection

type Matrix = np.ndarray | sparse.csr_array

_MIN_ROW_MAJOR_COLUMNS = 32  # shorter rows are slow to scale


def copy_with_constant(
    X: DesignMatrix, rows: Selection, shift: np.ndarray, constant: float, max_densified: float
) -> Matrix:
    """Return a copy of ``X[rows] - shift``, followed by a column that equals `constant`.

    A copy of over `max_densified` entries keeps any implicit zeros.
    """
    column = np.broadcast_to(np.float64(constant), (X.row_count, 1))
    if X.is_cheap_to_densify or column[rows].size * (X.column_count + 1) <= max_densified:
        values = X.concatenate_columns(DenseMatrix([column])).copy_rows(rows)
        values -= np.append(shift, 0)
        return values
    shifted = X.select_rows(rows).subtract_shift(shift).copy_matrix()
    return sparse.hstack([shifted, sparse.csr_array(column[rows])], format="csr")


def stack_rows(blocks: Sequence[Matrix]) -> Matrix:
    """Return the rows of all `blocks`, which are sparse if any block is."""
    if any(map(sparse.issparse, blocks)):
        return sparse.vstack([sparse.csr_array(block) for block in blocks], format="csr")
    return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)


def select_last_rows(matrix: Matrix, max_dense_entries: int, max_sparse_entries: int) -> Matrix:
    """Return as many of the last rows as the limit for the format of `matrix` allows."""
    if isinstance(matrix, np.ndarray):
        return matrix[max(len(matrix) - max_dense_entries // matrix.shape[1], 0) :]
    return matrix[int(matrix.indptr.searchsorted(matrix.nnz - max_sparse_entries)) :]


def choose_layout(matrix: Matrix) -> Matrix:
    """Return `matrix` in the memory layout in which scaling its rows is fastest."""
    is_narrow = isinstance(matrix, np.ndarray) and matrix.shape[1] < _MIN_ROW_MAJOR_COLUMNS
    return np.asfortranarray(matrix) if is_narrow else matrix


def to_dense(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def to_row_major(matrix: Matrix) -> Matrix:
    """Return a sparse `matrix` in CSR format, since broadcasting yields COO, or a dense one."""
    return matrix if isinstance(matrix, np.ndarray) else matrix.tocsr()
