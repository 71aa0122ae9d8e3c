"""Conjugate gradient on a block of right-hand sides, which share each read of the matrix.

A block is an aligned (m, `BLOCK_WIDTH`) array. No column's result depends on the other columns.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastml import _threading
from fastml._kernels.linear import vector_blocks as kernels
from fastml._kernels.linear.vector_blocks import BLOCK_WIDTH
from fastml._kernels.pairwise.pairs import allocate_aligned_zeros
from fastml._matrix import FLOAT64
from fastml._matrix.parts import CSRArrays

_MIN_CURVATURE = 1e-15  # a step along a flatter direction amplifies errors into the null space
_MIN_TASK_ENTRIES = 2**17
_MIN_ENTRIES_PER_ROW = 16  # of a task, which clears and merges a block of its own
_MAX_TASK_COUNT = 16

type BlockFunction = Callable[[np.ndarray], np.ndarray]
# Given the indices of the unfinished columns, the residuals and an array for the result.
type Preconditioner = Callable[[np.ndarray, np.ndarray, np.ndarray], object]


class SymmetricTerm(NamedTuple):
    """``factor * M.T @ M`` if `is_gram`, else ``factor * (M.T + M)``, where M is `matrix`."""

    matrix: CSRArrays
    is_gram: bool
    factor: float


def make_block(vectors: np.ndarray) -> np.ndarray:
    """Return a block with the rows of `vectors` as its first columns, followed by zeros."""
    block = allocate_aligned_zeros((vectors.shape[1], BLOCK_WIDTH), FLOAT64)
    block[:, : len(vectors)] = vectors.T
    return block


def make_product_function(terms: list[SymmetricTerm], order: int) -> BlockFunction:
    """Return a function that multiplies by the identity plus `terms`, into an array it reuses."""
    entry_count = sum(len(term.matrix[1]) for term in terms)
    task_entries = max(_MIN_TASK_ENTRIES, _MIN_ENTRIES_PER_ROW * order)
    # A power of two leaves no core idle.
    task_count = min(1 << (entry_count // task_entries).bit_length(), _MAX_TASK_COUNT)
    fractions = np.arange(task_count + 1) / task_count
    indptrs = (term.matrix[0] for term in terms)
    bounds = [p.searchsorted((fractions * p[-1]).astype(p.dtype)).tolist() for p in indptrs]
    outputs = allocate_aligned_zeros((task_count, order, BLOCK_WIDTH), FLOAT64)
    merge_size = _threading.compute_task_size(order, 3 * task_count)

    def multiply_block(block: np.ndarray) -> np.ndarray:
        def multiply_rows(index: int, stop: int) -> None:
            outputs[index] = 0.0 if index else block
            for term, rows in zip(terms, bounds, strict=True):
                kernels.add_symmetric_product(*term, rows[index], rows[stop], block, outputs[index])

        _threading.run_tasks(multiply_rows, task_count, 1)
        _threading.run_tasks(
            lambda start, stop: kernels.add_to_first_block(outputs, start, stop), order, merge_size
        )
        return outputs[0]

    return multiply_block


def solve_block(
    multiply_block: BlockFunction,
    precondition: Preconditioner,
    rhs: np.ndarray,
    tolerance: float,
    max_iterations: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Solve a positive semidefinite system for each of up to `BLOCK_WIDTH` rows of `rhs`.

    Return the solutions as rows, and the mask of those whose residual norm is within `tolerance`.
    """
    residual = make_block(rhs)
    x, direction, preconditioned = allocate_aligned_zeros((3, *residual.shape), FLOAT64)
    previous_norm2, is_active = np.full(BLOCK_WIDTH, np.inf), np.ones(BLOCK_WIDTH, bool)
    for iteration in range(max_iterations + 1):
        is_converged = kernels.compute_column_dots(residual, residual)[0] <= tolerance**2
        is_active &= ~is_converged
        if iteration == max_iterations or not is_active.any():
            break
        precondition(is_active.nonzero()[0], residual, preconditioned)
        norm2 = kernels.compute_column_dots(residual, preconditioned)[0]
        is_active &= norm2 > 0
        ratios = np.divide(norm2, previous_norm2, out=np.zeros(BLOCK_WIDTH), where=is_active)
        kernels.add_scaled_columns(direction, ratios, preconditioned, direction)
        product = multiply_block(direction)
        curvatures, squares = kernels.compute_column_dots(direction, product)
        is_active &= curvatures > _MIN_CURVATURE * squares
        step_sizes = np.divide(norm2, curvatures, out=np.zeros(BLOCK_WIDTH), where=is_active)
        kernels.add_scaled_columns(direction, step_sizes, x, x)
        kernels.add_scaled_columns(product, -step_sizes, residual, residual)
        previous_norm2 = norm2
    return x.T[: len(rhs)], is_converged[: len(rhs)]
