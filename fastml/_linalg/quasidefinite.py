"""Repeated factorization of ``[[-I, B], [B.T, I]]`` for B = A with scaled rows and columns.

Such a matrix has an LDLᵀ factor in every order of its unknowns (Vanderbei, 1995), so a
fill-reducing order can mix rows and columns, and suits tall and wide B and dense columns alike.
Unknowns of low degree are eliminated one by one, and the others form a dense Schur complement.
`multifrontal` would spend longer in Python on the thousands of tiny fronts.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.linalg.blas import dsyrk, dtrsm, dtrsv

from fastml._kernels.graphs import schur as kernels

from .elimination import order_low_degree_nodes
from .interruptible import cholesky

_MAX_DEGREE_FRACTION = 0.1  # of the remaining unknowns; beyond it, dense elimination is faster
_ORDERING_NS = 0.1  # per squared degree of a node, and per factorization that shares the order
_MAX_WORK_PER_CALL = 2e8  # multiplications; Ctrl-C is seen between calls
_SHIFTS = 0.0, 1e-13, 1e-10, 1e-7, 1e-4, 1.0  # relative to the diagonal, tried in this order


def _factor_with_shift(lower: np.ndarray, scale: float) -> np.ndarray:
    """Return the upper Cholesky factor of ``scale * lower``, a lower triangle.

    The matrix is at least the identity, but rounding errors can make it indefinite.
    """
    for shift in _SHIFTS:
        matrix = np.multiply(lower, scale, order="C")
        np.fill_diagonal(matrix, np.maximum(matrix.diagonal(), 1) * (1 + shift))
        upper, failed = cholesky(matrix.T, clean=False)
        if not failed:
            break
    return upper


def _factor_dense(schur: np.ndarray, count: int) -> Callable[[np.ndarray], np.ndarray]:
    """Return the inverse of the lower triangle `schur`, whose first `count` pivots are negative."""
    first = _factor_with_shift(schur[:count, :count], -1.0)
    coupling = dtrsm(1.0, first, schur[count:, :count].T, trans_a=True)
    second = _factor_with_shift(schur[count:, count:] + dsyrk(1.0, coupling, trans=True).T, 1.0)

    def solve_system(rhs: np.ndarray) -> np.ndarray:
        head = dtrsv(first, rhs[:count], trans=True)
        tail = dtrsv(second, dtrsv(second, rhs[count:] + head @ coupling, trans=True))
        return np.concatenate([dtrsv(first, coupling @ tail - head), tail])

    return solve_system


class QuasidefinitePattern:
    """The elimination order for `A`. `dense_order` is the order of the Schur complement."""

    def __init__(self, A: sparse.csr_array) -> None:
        (n, d), entries = A.shape, A.tocoo()
        rows, columns, size = entries.row, entries.col + n, n + d
        degrees = np.bincount(np.concatenate([rows, columns]), minlength=size)
        # Ordering takes time quadratic in a node's degree, so the largest go to the dense part.
        by_degree, counts = np.argsort(-degrees, kind="stable"), np.arange(1.0, size + 1)
        savings = _ORDERING_NS * np.cumsum(degrees[by_degree] ** 2.0) - counts**3 / 100
        is_sparse = np.ones(size, bool)
        is_sparse[by_degree[: savings.argmax() + 1]] = False
        is_sparse[[0, -1]] = False  # so that neither dense block is empty
        mask = is_sparse[rows] & is_sparse[columns]
        graph = sparse.csr_array((mask[mask], (rows[mask], columns[mask])), (size, size))
        leading = order_low_degree_nodes(graph, is_sparse, _MAX_DEGREE_FRACTION)
        self._order = np.concatenate([leading, np.delete(np.arange(size), leading)])
        self._leading_count, self.dense_order = len(leading), size - len(leading)
        self._diagonal = np.where(self._order < n, -1.0, 1.0)
        positions = np.argsort(self._order)
        rows, columns = positions[rows], positions[columns]
        coordinates = np.maximum(rows, columns), np.minimum(rows, columns)
        lower = sparse.csr_array((entries.data, coordinates), (size, size))
        self._indptr, self._indices = lower.indptr.astype(np.int64), lower.indices.astype(np.int64)
        self._values = lower.data

    def analyze_fill(self) -> None:
        """Find the pattern of the factor, which `factor_matrix` needs."""
        size, count = len(self._order), self._leading_count
        bounds = np.zeros(size + 1, np.int64)
        for _ in range(2):
            patterns, workspace = np.empty(bounds[-1], np.int64), np.full((2, count), -1)
            kernels.find_row_patterns(self._indptr, self._indices, workspace, bounds, patterns)
        rows = sparse.csr_array((np.ones(len(patterns), bool), patterns, bounds), (size, size))
        lengths = np.bincount(patterns, minlength=count)
        self._patterns = bounds, rows.tocsc().tocsr().indices.astype(np.uint32)
        self._starts = np.cumsum(lengths) - lengths
        work = np.append(0, np.cumsum(lengths[patterns]))[bounds] // _MAX_WORK_PER_CALL
        self._spans = list(pairwise([0, *np.flatnonzero(np.diff(work[:-1])).tolist(), size]))

    def factor_matrix(self, scale: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Return the inverse as a function. `scale` multiplies the rows of A, then its columns."""
        order, count, entry_count = self._order, self._leading_count, len(self._patterns[1])
        scale = scale[order]
        values = self._values * scale.repeat(np.diff(self._indptr)) * scale[self._indices]
        matrix, pivots = (self._indptr, self._indices, values), self._diagonal.copy()
        entries = np.empty(entry_count, np.uint32), np.empty(entry_count)
        factor = self._starts, self._starts.copy(), *entries
        workspace, schur = np.zeros(len(order)), np.zeros((self.dense_order,) * 2)
        for span in self._spans:
            kernels.factor_rows(matrix, *self._patterns, *span, factor, pivots, workspace, schur)
        solve_dense = _factor_dense(schur, int(np.count_nonzero(self._diagonal[count:] < 0)))

        def solve_system(rhs: np.ndarray) -> np.ndarray:
            x, solution = rhs[order], np.empty(len(order))
            kernels.solve_leading(factor, pivots, False, x)
            x[count:] = solve_dense(x[count:])
            kernels.solve_leading(factor, pivots, True, x)
            solution[order] = x
            return solution

        return solve_system
