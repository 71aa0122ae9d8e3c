"""The search subspace of the block eigensolvers."""

import operator
from collections.abc import Callable

import numpy as np

from fastml import _threading

type BlockOperator = Callable[[np.ndarray], np.ndarray]  # maps V to A V

_MIN_PARALLEL_SIZE = 8192  # shorter vectors are left to BLAS, whose threads may be busy-waiting


class Subspace:
    """An orthonormal basis V, its images A V, and the lower triangle of V' A V.

    Vectors are stored as rows, so that the first `dimension` of them are contiguous.
    """

    def __init__(self, apply_operator: BlockOperator, size: int, capacity: int) -> None:
        self.apply_operator, self.dimension = apply_operator, 0
        self.basis, self.images = np.empty((capacity, size)), np.empty((capacity, 0))
        self.projected_matrix = np.zeros((capacity, capacity))

    def add_block(self, new_block: np.ndarray) -> np.ndarray:
        """Add orthonormal rows that are orthogonal to the basis, and return their images."""
        product = self.apply_operator(np.ascontiguousarray(new_block.T))
        if not self.dimension:
            self.images = np.empty((len(self.basis), len(product)))
        new_rows = slice(self.dimension, self.dimension + len(new_block))
        self.basis[new_rows], self.images[new_rows], self.dimension = (
            new_block,
            product.T,
            new_rows.stop,
        )
        images = self.images[new_rows, : new_block.shape[1]]
        self.projected_matrix[new_rows, : self.dimension] = _compute_inner_products(
            images, self.basis[: self.dimension]
        )
        return images

    def expand_basis(self, candidates: np.ndarray, max_passes: int) -> int:
        """Add up to `max_passes` blocks of the Krylov sequence of `candidates`; return how many."""
        for pass_count in range(max_passes):
            new_block = orthogonalize_block(candidates, self.basis[: self.dimension])
            # after a loss of rank, restart from the residuals
            if pass_count and len(new_block) < len(candidates):
                return pass_count
            candidates = self.add_block(new_block)
            if self.dimension + len(new_block) > len(self.basis):
                break
        return pass_count + 1

    def compute_ritz_vectors(self, coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the vectors with the given `coordinates` (one per column), and their images."""
        coordinates = np.ascontiguousarray(coordinates.T)
        return (
            _combine_rows(coordinates, self.basis[: self.dimension]),
            _combine_rows(coordinates, self.images[: self.dimension]),
        )

    def restart(self, values: np.ndarray, coordinates: np.ndarray) -> None:
        """Shrink the basis to the given eigenpairs of `projected_matrix` (a thick restart)."""
        retained_count = len(values)
        self.basis[:retained_count], self.images[:retained_count] = self.compute_ritz_vectors(
            coordinates
        )
        self.projected_matrix[:retained_count, :retained_count], self.dimension = (
            np.diag(values),
            retained_count,
        )


def _run_column_tasks[Result](
    task: Callable[[int, int], Result],
    vectors: np.ndarray,
    row_count: int,
    merge: Callable[[Result, Result], object] = _threading.discard_results,
) -> Result:
    """Run a product of `vectors` and `row_count` rows on the thread pool, split by columns."""
    column_ns = len(vectors) * (0.7 + 0.05 * row_count) + 2 * row_count
    task_size = _threading.compute_task_size(vectors.shape[1], column_ns, multiple=8)
    with _threading.limit_blas_threads():
        return _threading.run_tasks(task, vectors.shape[1], task_size, merge)


def _compute_inner_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return ``left @ right.T``."""
    if right.shape[1] < _MIN_PARALLEL_SIZE:
        return left @ right.T
    return _run_column_tasks(
        lambda start, stop: left[:, start:stop] @ right[:, start:stop].T,
        right,
        len(left),
        operator.iadd,
    )


def _combine_rows(
    coef: np.ndarray, vectors: np.ndarray, minuend: np.ndarray | None = None
) -> np.ndarray:
    """Return ``coef @ vectors``, or `minuend` minus that product."""
    if vectors.shape[1] < _MIN_PARALLEL_SIZE:
        return coef @ vectors if minuend is None else minuend - coef @ vectors
    out = np.empty((len(coef), vectors.shape[1]))
    # With an inner dimension of 1, `matmul` is several times slower.
    multiply = np.multiply if len(vectors) == 1 else np.matmul

    def combine_columns(start: int, stop: int) -> None:
        block = multiply(coef, vectors[:, start:stop], out=out[:, start:stop])
        if minuend is not None:
            np.subtract(minuend[:, start:stop], block, out=block)

    _run_column_tasks(combine_columns, vectors, len(coef))
    return out


def project_out(vectors: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return the rows of `vectors` minus their projections on the orthonormal rows of `basis`."""
    return _combine_rows(_compute_inner_products(vectors, basis), basis, vectors)


def compute_euclidean_norms(vectors: np.ndarray) -> np.ndarray:
    """Return the norm of each row of `vectors`."""
    return np.sqrt(np.vecdot(vectors, vectors))


def orthogonalize_block(candidates: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return orthonormal rows spanning what `candidates` add to the orthonormal rows `basis`."""
    candidates = candidates / (abs(candidates).max() or 1.0)  # prevents overflow of squares
    candidates /= compute_euclidean_norms(candidates).clip(1e-150)[:, None]
    for _ in range(2):  # reorthogonalize
        candidates = project_out(candidates, basis)
        eigenvalues, eigenvectors = np.linalg.eigh(candidates @ candidates.T)
        is_independent = eigenvalues > 1e-12
        candidates = (
            eigenvectors[:, is_independent] / np.sqrt(eigenvalues[is_independent])
        ).T @ candidates
    return candidates
