"""Validation and conversion of SciPy's sparse matrices."""

import operator
import sys
from typing import TypeGuard

import numpy as np

from fastml._data.aliases import SparseArray
from fastml._errors import make_nonfinite_error
from fastml._kernels.sparse.entries import INVALID, NONCANONICAL, NOT_FINITE, inspect_entries
from fastml._matrix import FLOAT32, FLOAT64, SparseMatrix
from fastml._matrix.sparse import make_csr_arrays

_MAX_DIMENSION = 2**31 - 1


def is_sparse(data: object) -> TypeGuard[SparseArray]:
    """Return True for a SciPy sparse matrix or array, without importing SciPy."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(data)


def _is_in_range(indices: np.ndarray, size: int) -> bool:
    return not indices.size or 0 <= indices.min() <= indices.max() < size


def _require_valid_structure(is_valid: bool, name: str) -> None:
    if not is_valid:
        raise ValueError(f"{name} is a broken sparse matrix: its indices do not fit its shape.")


def _read_compressed(matrix: SparseArray, name: str, dtype: np.dtype) -> SparseMatrix:
    """Return a CSR `matrix`, or the transpose of a CSC `matrix`, with results in `dtype`."""
    n, d = matrix.shape if matrix.format == "csr" else matrix.shape[::-1]
    indptr, indices = matrix.indptr, matrix.indices
    if indices.dtype != np.int32:  # the conversion to int32 could wrap them into range
        _require_valid_structure(_is_in_range(indices, d), name)
    _require_valid_structure(indptr.shape == (n + 1,) and indptr[0] == 0, name)
    X = SparseMatrix(make_csr_arrays(indptr, indices, matrix.data), d, dtype, 0, name)
    row_ns = 2 + 0.5 * min(abs(X.entries_per_row), d)
    X.flags = X.map_entries(lambda entries, _: inspect_entries(entries, d), row_ns, operator.or_)
    _require_valid_structure(not X.flags & INVALID, name)
    if matrix.dtype == bool and X.flags & NONCANONICAL:  # duplicates of True are True, not 2
        matrix = type(matrix)((matrix.data, indices, indptr), matrix.shape, copy=True)
        matrix.sum_duplicates()
        return _read_compressed(matrix, name, dtype)
    return X


def read_sparse(matrix: SparseArray, name: str, *, allow_nan: bool = False) -> SparseMatrix:
    """Read any 2-D sparse `matrix`. Validate it first: SciPy's conversions check no bounds.

    Only the passes of standardization accept a result with NaN.
    """
    if matrix.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has dtype {matrix.dtype}.")
    if max(matrix.shape) > _MAX_DIMENSION:
        raise ValueError(
            f"{name} is sparse with over {_MAX_DIMENSION:,} rows or columns: shape {matrix.shape}."
        )
    dtype = FLOAT32 if matrix.dtype == np.float32 else FLOAT64
    if matrix.format == "csc":
        X = _read_compressed(matrix, name, dtype).transpose()
    elif matrix.format == "csr":
        X = _read_compressed(matrix, name, dtype)
    else:
        matrix = matrix.tocoo()
        _require_valid_structure(all(map(_is_in_range, matrix.coords, matrix.shape)), name)
        shapes = {indices.shape for indices in matrix.coords}
        _require_valid_structure(shapes == {matrix.data.shape}, name)
        if matrix.dtype not in (bool, np.float64):  # `tocsr` adds duplicates in this dtype
            matrix = type(matrix)((matrix.data.astype(np.float64), matrix.coords), matrix.shape)
        X = _read_compressed(matrix.tocsr(), name, dtype)
    if X.flags & NOT_FINITE:
        indptr, indices, data = X.entries
        for position in np.flatnonzero(np.isinf(data) if allow_nan else ~np.isfinite(data))[:1]:
            row = indptr.searchsorted(position, "right") - 1
            location = f"{name}, column {indices[position]}, row {row}"
            raise make_nonfinite_error(data[position], location)
    return X
