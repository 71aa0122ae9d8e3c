"""Distances and inner products between wide sparse points."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array, hstack

from fastml._data.sparse import read_sparse
from fastml._kernels.sparse.distances import convert_to_squared_distances
from fastml._kernels.sparse.entries import add_sparse_product
from fastml._matrix import (
    SparseMatrix,
)

from .metric_transforms import compute_hellinger_roots

# fill(queries, point_count, out) sets out[:, :point_count], for the first `point_count` points.
Fill = Callable[[Any, int, np.ndarray], None]

MAX_DENSIFIED_COLUMNS = 256  # up to this width, a dense row is smaller than its distances
_MAX_BLOCK_SIZE = 2**19


class SparsePoints:
    """The sparse result of `as_points`. Indexing selects rows."""

    def __init__(self, X: SparseMatrix) -> None:
        self.matrix, self.shape = X.canonicalize_indices(), X.shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, selection: slice | np.ndarray) -> "SparsePoints":
        return SparsePoints(self.matrix.select_rows(selection))

    def copy(self) -> csr_array:
        """Return a `csr_array`, which a fitted model can store."""
        return self.matrix.to_csr_array().copy()


type Points = np.ndarray | SparsePoints


def _compute_squared_norms(X: SparseMatrix) -> np.ndarray:
    indptr, _, values = X.entries
    row_indices = np.arange(X.shape[0]).repeat(np.diff(indptr))
    return np.bincount(row_indices, np.square(values[indptr[0] : indptr[-1]]), X.shape[0]).astype(
        float
    )


def normalize_sparse_rows(X: SparseMatrix) -> SparseMatrix:
    """Return `X` with rows of unit norm. Zero rows are unchanged."""
    X = X.canonicalize_indices()
    matrix, norms = X.to_csr_array(), np.sqrt(_compute_squared_norms(X))
    matrix.data = matrix.data / np.where(norms > 0, norms, 1).repeat(np.diff(matrix.indptr))
    return read_sparse(matrix, "X")


def transform_sparse_cosine(X: SparseMatrix) -> SparseMatrix:
    """Return `transform_cosine` of a sparse matrix."""
    zeros = csr_array(_compute_squared_norms(X)[:, None] == 0)
    return read_sparse(hstack([normalize_sparse_rows(X).to_csr_array(), zeros], "csr"), "X")


def transform_sparse_hellinger(X: SparseMatrix) -> SparseMatrix:
    """Return rows whose squared distances are twice the squared Hellinger distances."""
    roots = X.canonicalize_indices().to_csr_array()
    roots.data = compute_hellinger_roots(roots.data)
    return transform_sparse_cosine(read_sparse(roots, "X"))


def _compute_central_shift(X: SparseMatrix) -> np.ndarray | None:
    """Return a central shift for the fully stored columns, which reduces cancellation."""
    sampled_rows = X.select_rows(np.arange(0, X.shape[0], X.shape[0] // 7 + 1))
    indptr, columns, _ = sampled_rows.entries
    column_indices, entry_counts = np.unique(columns[: indptr[-1]], return_counts=True)
    if not len(full_columns := column_indices[entry_counts == sampled_rows.shape[0]]):
        return None
    sample = np.sort(sampled_rows.select_columns(full_columns)[:], axis=0)
    shift = np.zeros(X.shape[1])
    medians = sample[len(sample) // 2]
    # Subtracting a shift within a factor of two of the value is exact.
    shift[full_columns] = medians * (abs(sample - medians) < abs(medians) / 2).all(axis=0)
    return shift


def make_sparse_fill(
    points: SparsePoints,
    postprocess: Callable[[np.ndarray], np.ndarray],
    *,
    squared: bool,
    prepare: Callable[[SparseMatrix], SparseMatrix] = lambda X: X,
) -> Fill:
    """Return the `Fill` of `postprocess` on the inner products or `squared` distances.

    `prepare` transforms the points and the queries first.
    """
    X = prepare(points.matrix)
    shift = _compute_central_shift(X) if squared else None
    X = X.subtract_shift(shift)
    transposed, norms = X.transpose().entries, _compute_squared_norms(X)

    def fill(queries: SparsePoints, point_count: int, out: np.ndarray) -> None:
        block = prepare(queries.matrix).subtract_shift(shift)
        values = np.zeros((block.shape[0], len(norms)))
        add_sparse_product(block.entries, transposed, values)
        if squared:
            convert_to_squared_distances(
                block.entries,
                X.entries,
                _compute_squared_norms(block),
                norms[:point_count],
                values,
            )
        out[:, :point_count] = postprocess(values[:, :point_count])

    return fill


def make_densifying_fill(
    points: SparsePoints, make_dense_fill: Callable[[np.ndarray], Fill]
) -> Fill:
    """Return a `Fill` that applies `make_dense_fill` to densified blocks of both operands."""
    block_size = max(_MAX_BLOCK_SIZE // points.shape[1], 1)

    def fill(queries: SparsePoints, point_count: int, out: np.ndarray) -> None:
        for first in range(0, point_count, block_size):
            columns = slice(first, min(first + block_size, point_count))
            dense_fill = make_dense_fill(points.matrix[columns])
            for row in range(0, len(out), block_size):
                row_slice = slice(row, row + block_size)
                values = np.empty_like(out[row_slice, columns], order="C")
                dense_fill(queries.matrix[row_slice], columns.stop - first, values)
                out[row_slice, columns] = values

    return fill
