"""Repeated products of the Gram matrix of sparse rows with a block of vectors."""

import operator
from typing import TYPE_CHECKING

import numpy as np

from fastml._kernels.linear.blocks import BLOCK_SIZE, NARROW_BLOCK_SIZE
from fastml._kernels.pairwise.pairs import allocate_aligned_zeros
from fastml._kernels.sparse.gram_product import add_gram_product, multiply_block_rows
from fastml._linalg.subspace import BlockOperator
from fastml._matrix.parts import FLOAT64, CSRArrays, make_readonly
from fastml._matrix.weights import select_optional

if TYPE_CHECKING:
    from fastml._matrix.sparse import SparseMatrix

# One pass sums into d rows for each task, so it has few tasks unless the columns are long. Two
# passes, of X and of a transposed copy, merge nothing.
_MIN_TWO_PASS_ENTRIES, _MAX_TWO_PASS_COLUMN_ENTRIES = 2**21, 4096


def make_gram_operator(
    X: "SparseMatrix", weights: np.ndarray | None, shift: np.ndarray
) -> BlockOperator:
    """Return a function that maps a block V to ``(X - shift).T @ W @ (X - shift) @ V``."""
    d, is_shifted = X.column_count, shift.any()
    takes_two_passes = _MIN_TWO_PASS_ENTRIES <= X.stored_count <= _MAX_TWO_PASS_COLUMN_ENTRIES * d

    def multiply_block(block: np.ndarray) -> np.ndarray:
        offset = -(shift @ block) if is_shifted else np.zeros(block.shape[1])
        # A narrow block takes too few passes to repay the copy.
        if takes_two_passes and block.shape[1] == BLOCK_SIZE:
            scores = _multiply_rows(X, weights, block, offset)
            product = _multiply_rows(X._transposed, None, scores, np.zeros(BLOCK_SIZE))
            totals = np.ones((1, len(scores))) @ scores if is_shifted else scores[:0]
        else:
            sums = _sum_gram_product(X, weights, block, offset)
            product, totals = sums[:d], sums[d:]
        if is_shifted:
            product -= np.dot(shift[:, None], totals)
        return product

    def apply_operator(block: np.ndarray) -> np.ndarray:
        if (vector_count := block.shape[1]) in (BLOCK_SIZE, NARROW_BLOCK_SIZE):
            return multiply_block(np.ascontiguousarray(block))
        padded = np.pad(block, ((0, 0), (0, -vector_count % BLOCK_SIZE)))
        groups = np.hsplit(padded, padded.shape[1] // BLOCK_SIZE)
        return np.hstack([apply_operator(group) for group in groups])[:, :vector_count]

    return apply_operator


def _multiply_rows(
    X: "SparseMatrix", weights: np.ndarray | None, block: np.ndarray, offset: np.ndarray
) -> np.ndarray:
    """Return ``W @ (X @ block + offset)``."""
    out = allocate_aligned_zeros((X.row_count, BLOCK_SIZE), FLOAT64)

    def run_task(entries: CSRArrays, span: slice) -> None:
        span_weights = make_readonly(select_optional(weights, span))
        multiply_block_rows(entries, span_weights, block, offset, out[span])

    X.map_entries(run_task, 10 + 3 * X.entries_per_row)
    return out


def _sum_gram_product(
    X: "SparseMatrix", weights: np.ndarray | None, block: np.ndarray, offset: np.ndarray
) -> np.ndarray:
    """Return ``[X, 1].T @ W @ (X @ block + offset)``, from one pass."""
    d, size = block.shape

    def run_task(entries: CSRArrays, span: slice) -> np.ndarray:
        out = allocate_aligned_zeros((d + 1, size), FLOAT64)
        span_weights = make_readonly(select_optional(weights, span))
        add_gram_product(entries, span_weights, block, offset, out, (0,) * size)
        return out

    # A task clears and merges its own sums, which also leave the cache of its core.
    row_ns = (10 + 3 * X.entries_per_row) * size / BLOCK_SIZE
    return X.map_entries(run_task, row_ns, operator.iadd, setup_ns=6 * size * d)
