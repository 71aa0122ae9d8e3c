"""Least squares on the indicators of several categorical columns, from the weights of level pairs.

The column with the most levels has a diagonal block, which is eliminated. Conjugate gradient
solves the Schur complement for the other levels, and never reads the rows.
"""

import operator
import threading
from functools import cached_property
from itertools import combinations, pairwise

import numpy as np
from scipy import sparse

from fastml import _threading
from fastml._data.groups import sort_with_indices
from fastml._kernels.linear import effects as kernels
from fastml._kernels.linear.vector_blocks import BLOCK_WIDTH, scale_rows
from fastml._linalg.laplacian import LaplacianFactor
from fastml._matrix.parts import CSRArrays

from .blocks import (
    BlockFunction,
    Preconditioner,
    SymmetricTerm,
    make_block,
    make_product_function,
    solve_block,
)
from .levels import LevelGram, sort_columns

TOLERANCE = 1e-13  # of the residual of the scaled equations, relative to the norm of the column
MAX_DENSE_LEVELS = 1024  # outside the largest column, for an eigendecomposition
MAX_DIRECT_LEVELS = 256
MIN_EIGENVALUE = 1e-12  # of the scaled Schur complement, whose eigenvalues are at most k - 1
_DIAGONAL_ITERATIONS = 30  # which cost about as much as the Laplacian factors
_MAX_ITERATIONS = 10_000
_MIN_DENSE_FRACTION = 1 / 16
_MAX_PRODUCT_RATIO = 12  # of the multiplications that form the complement to those that apply it
_MIN_GRAPH_LEVELS = 32  # fewer levels cannot be far apart
_BLOCK_VALUES = 2**18


def _get_arrays(matrix: sparse.csr_array) -> CSRArrays:
    return (
        matrix.indptr.astype(np.int32, copy=False),
        matrix.indices.astype(np.int32, copy=False),
        matrix.data,
    )


def label_components(block: sparse.csr_array) -> np.ndarray:
    """Return the first column in the connected component of each column of a bipartite graph."""
    return kernels.label_components(*_get_arrays(block)[:2], block.shape[1])


def _split_rows(matrix: sparse.csr_array, entry_count: int) -> list[tuple[int, int]]:
    """Return the bounds of ranges of rows with about `entry_count` entries each."""
    starts = matrix.indptr.searchsorted(np.arange(0, matrix.nnz, entry_count))
    return list(pairwise(np.unique(np.append(starts, matrix.shape[0])).tolist()))


def _slice_rows(matrix: sparse.csr_array, start: int, stop: int) -> sparse.csr_array:
    """Return ``matrix[start:stop]``, which SciPy would build one entry at a time."""
    indptr = matrix.indptr[start : stop + 1]
    span = slice(indptr[0], indptr[-1])
    arrays = matrix.data[span], matrix.indices[span], indptr - indptr[0]
    return sparse.csr_array(arrays, (stop - start, matrix.shape[1]))


def _invert_positive(values: np.ndarray) -> np.ndarray:
    return (values > MIN_EIGENVALUE) / np.maximum(values, MIN_EIGENVALUE)


class EffectSystem:
    """The normal equations of the effects. Each level has a positive weight.

    The *other* levels are those outside the eliminated, *primary* column. Vectors over them are
    scaled by the square roots of the level weights.
    """

    def __init__(self, gram: LevelGram) -> None:
        self.gram, self._pairs = gram, gram.pairs
        self._counts = np.diff(gram.offsets).tolist()
        self.primary, *self._others = sort_columns(gram.offsets)
        self._primary_weights = gram.level_weights[self._get_span(self.primary)]
        self.other_slots = np.r_[0:0, *map(self._get_span, self._others)]
        ends = np.cumsum([self._counts[j] for j in self._others]).tolist()
        self.spans = {
            j: slice(end - self._counts[j], end) for j, end in zip(self._others, ends, strict=True)
        }
        self.scale = gram.level_weights[self.other_slots] ** -0.5
        self._components: dict[tuple[int, int], np.ndarray] = {}
        self._lock = threading.Lock()  # the threads of all columns share the Laplacian factors
        self._rng, self._null_samples = np.random.default_rng(0), list[np.ndarray]()
        if self._others:
            self._coupling = self._stack_pairs(self.primary, self._others)
            self._coupling_transpose = self._coupling.T

    def _stack_pairs(self, column: int, others: list[int]) -> sparse.csr_array:
        """Return the scaled blocks of `column` with the `others`, at their spans."""
        blocks = {j: _get_arrays(self._pairs[column, j]) for j in others}
        indptr = np.sum([block[0] for block in blocks.values()], axis=0, dtype=np.int32)
        row_count = self._counts[column]
        indices, data = np.empty(indptr[-1], np.int32), np.empty(indptr[-1])
        scales = self.gram.level_weights[self._get_span(column)] ** -0.5, self.scale

        def copy_rows(start: int, stop: int) -> None:
            out = indptr[start:stop].copy(), indices, data
            for j, block in blocks.items():
                kernels.copy_scaled_rows(block, start, *scales, self.spans[j].start, *out)

        task_size = _threading.compute_task_size(row_count, 3 * len(data) / row_count)
        _threading.run_tasks(copy_rows, row_count, task_size)
        return sparse.csr_array((data, indices, indptr), (row_count, len(self.scale)))

    def _get_span(self, column: int) -> slice:
        return slice(*self.gram.offsets[column : column + 2].tolist())

    @cached_property
    def _complement_terms(self) -> list[SymmetricTerm]:
        """The terms of the Schur complement besides the identity."""
        gram = self._coupling_gram
        matrix, factor = (self._coupling, -1.0) if gram is None else (gram, -0.5)
        terms = [SymmetricTerm(_get_arrays(matrix), gram is None, factor)]
        for index, column in enumerate(self._others[:-1], 1):
            indptr, *entries = _get_arrays(self._stack_pairs(column, self._others[index:]))
            indptr = np.pad(indptr, (self.spans[column].start, 0))
            terms.append(SymmetricTerm((indptr, entries[0], entries[1]), False, 1.0))
        return terms

    def _make_product_function(self) -> BlockFunction:
        if len(self.scale) <= MAX_DIRECT_LEVELS:
            return self._dense_complement.dot
        return make_product_function(self._complement_terms, len(self.scale))

    def apply_complement(self, vector: np.ndarray) -> np.ndarray:
        """Multiply by the Schur complement of the equations, scaled to a unit diagonal."""
        return self._make_product_function()(make_block(vector[None]))[:, 0].copy()

    @cached_property
    def _coupling_gram(self) -> sparse.csr_array | None:
        """The term that the elimination subtracts, if its levels have few neighbors."""
        degrees = np.diff(self._coupling.indptr).astype(float)
        if degrees @ degrees > _MAX_PRODUCT_RATIO * self._coupling.nnz:
            return None
        transposed, order = self._coupling_transpose.tocsr(), len(self.scale)
        matrices, max_degree = (_get_arrays(transposed), _get_arrays(self._coupling)), degrees.max()
        task_size = _threading.compute_task_size(transposed.nnz, 20, setup_ns=1e5 + order)
        bounds = _split_rows(transposed, task_size)

        def multiply_rows(index: int, _stop: int) -> list[sparse.csr_array]:
            start, stop = bounds[index]
            rows = transposed.indices[slice(*transposed.indptr[[start, stop]])]
            is_bounded = max_degree <= _MAX_PRODUCT_RATIO
            product_count = len(rows) * max_degree if is_bounded else degrees.take(rows).sum()
            capacity = int(min((stop - start) * order, product_count))
            arrays = kernels.multiply_by_transpose(*matrices, start, stop, capacity)
            return [sparse.csr_array(arrays[::-1], (stop - start, order))]

        blocks = _threading.run_tasks(multiply_rows, len(bounds), 1, operator.iadd)
        return sparse.vstack(blocks, "csr") if len(blocks) > 1 else blocks[0]

    @cached_property
    def _dense_complement(self) -> np.ndarray:
        coupling, order = self._coupling, len(self.scale)
        matrix = np.zeros((order, order))
        for j, k in combinations(self._others, 2):
            matrix[self.spans[j], self.spans[k]] = self._pairs[j, k].toarray()
        matrix = (matrix + matrix.T) * np.outer(self.scale, self.scale) + np.eye(order)
        if coupling.nnz < _MIN_DENSE_FRACTION * order * coupling.shape[0]:
            return matrix - (self._coupling_transpose @ coupling).toarray()
        row_count = coupling.shape[0]

        def sum_products(start: int, stop: int) -> np.ndarray:
            values = _slice_rows(coupling, start, stop).toarray()
            return values.T @ values

        task_size = _threading.compute_task_size(row_count, order * (2 + 0.03 * order))
        task_size = min(max(task_size, order), _BLOCK_VALUES // order)
        with _threading.limit_blas_threads():
            return matrix - _threading.run_tasks(sum_products, row_count, task_size, operator.iadd)

    @cached_property
    def _eigenpairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The increasing eigenvalues of the Schur complement, and their vectors."""
        return np.linalg.eigh(self._dense_complement)

    @cached_property
    def _inverse_diagonal(self) -> np.ndarray:
        coupling, gram = self._coupling, self._coupling_gram
        if gram is not None:
            return _invert_positive(1 - gram.diagonal())

        def sum_squares(start: int, stop: int) -> np.ndarray:
            squares = coupling.data[start:stop] ** 2
            return np.bincount(coupling.indices[start:stop], squares, len(self.scale))

        task_size = _threading.compute_task_size(coupling.nnz, 5, setup_ns=2 * len(self.scale))
        return _invert_positive(
            1 - _threading.run_tasks(sum_squares, coupling.nnz, task_size, operator.iadd)
        )

    @cached_property
    def _laplacian_factors(self) -> list[tuple[LaplacianFactor, slice | int, slice]]:
        """With one column's signs reversed, the equations of two columns are a Laplacian, and so
        is their Schur complement. Each factor has the spans of its columns; for the eliminated
        one, its number of vertices."""
        factors = []
        for (first, second), block in self._pairs.items():
            if self._counts[second] < _MIN_GRAPH_LEVELS:
                continue
            span, head = self.spans[second], self.spans.get(first, self._counts[first])
            if first == self.primary and self._coupling_gram is not None:
                edges, scale = sparse.triu(self._coupling_gram[span, span], 1), self.scale[span]
                weights = edges.data / (scale[edges.row] * scale[edges.col])
                factor, head = LaplacianFactor(edges.row, edges.col, weights, len(scale)), 0
            else:
                edges = block.tocoo()
                targets = edges.col + block.shape[0]
                factor = LaplacianFactor(edges.row, targets, edges.data, sum(block.shape))
            factors.append((factor, head, span))
        return factors

    def _apply_laplacian_factors(self, residual: np.ndarray) -> np.ndarray:
        """Return the sum of the approximate solutions for each pair of columns."""
        with self._lock:
            factors = self._laplacian_factors
        rhs, result = residual / self.scale, residual * self._inverse_diagonal * self.scale
        for _, _, span in factors:
            result[span] = 0.0
        for factor, head, span in factors:
            head_rhs = rhs[head] if isinstance(head, slice) else np.zeros(head)
            solution = factor.solve_system(np.append(head_rhs, -rhs[span]))
            result[span] -= solution[len(head_rhs) :]
            if isinstance(head, slice):
                result[head] += solution[: len(head_rhs)]
        return result / self.scale

    def _precondition_by_laplacians(
        self, columns: np.ndarray, residuals: np.ndarray, out: np.ndarray
    ) -> None:
        out[:, columns] = np.transpose(
            _threading.run_tasks(
                lambda start, stop: [
                    self._apply_laplacian_factors(residuals[:, j].copy())
                    for j in columns[start:stop]
                ],
                len(columns),
                _threading.compute_task_size(len(columns), 100 * len(out)),
                operator.iadd,
            )
        )

    @cached_property
    def _first_preconditioner(self) -> Preconditioner:
        if len(self.scale) > MAX_DIRECT_LEVELS:
            diagonal = self._inverse_diagonal
            return lambda _, residuals, out: scale_rows(diagonal, residuals, out)
        values, vectors = self._eigenpairs
        inverse = vectors * _invert_positive(values) @ vectors.T
        return lambda _, residuals, out: inverse.dot(residuals, out)

    def is_well_conditioned(self) -> bool:
        """Return True unless the solves so far have shown small, nonzero eigenvalues."""
        if "_laplacian_factors" in vars(self):
            return False
        values = self._eigenpairs[0] if 0 < len(self.scale) <= MAX_DIRECT_LEVELS else np.ones(1)
        return not ((values > MIN_EIGENVALUE) & (values < MIN_EIGENVALUE**0.5)).any()

    def _solve_blocks(
        self, rhs: np.ndarray, precondition: Preconditioner, max_iterations: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `solve_block` of the Schur complement, for any number of rows of `rhs`."""
        solutions, is_converged = np.empty(rhs.shape), np.empty(len(rhs), bool)

        def solve_rows(start: int, stop: int) -> None:
            with self._lock:  # the first call computes what all blocks share
                multiply_block = self._make_product_function()
            solutions[start:stop], is_converged[start:stop] = solve_block(
                multiply_block, precondition, rhs[start:stop], TOLERANCE, max_iterations
            )

        _threading.run_tasks(solve_rows, len(rhs), BLOCK_WIDTH)
        return solutions, is_converged

    def _solve_complement(
        self, rhs: np.ndarray, optional_count: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a solution for each row of `rhs`, and its residual norm if above `TOLERANCE`.

        Each row must be a result of `_remove_null_part`, and is overwritten. The last
        `optional_count` rows get only the first preconditioner.
        """
        solutions, errors = np.zeros(rhs.shape), np.sqrt(np.vecdot(rhs, rhs))
        rows = np.arange(len(rhs))
        for stage in (
            (self._first_preconditioner, _DIAGONAL_ITERATIONS),
            (self._precondition_by_laplacians, _MAX_ITERATIONS),
        ):
            for j, step, is_converged in zip(
                rows, *self._solve_blocks(rhs[rows], *stage), strict=True
            ):
                residual = 0.0 if is_converged else rhs[j] - self.apply_complement(step)
                if (norm := np.linalg.norm(residual)) < errors[j]:
                    solutions[j] += step
                    rhs[j], errors[j] = residual, norm
            if not len(rows := np.flatnonzero(errors[: len(rhs) - optional_count])):
                break
        return solutions, errors

    def _sample_equation(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a random unit vector, and the right-hand side that it solves."""
        vector = self._rng.normal(size=len(self.scale))
        vector /= np.linalg.norm(vector)
        return vector, self._remove_null_part(self.apply_complement(vector))

    def sample_null_vector(self) -> tuple[np.ndarray, bool]:
        """Return a random vector in the null space of the complement, and whether it converged."""
        if self._null_samples:
            return self._null_samples.pop(), True
        vector, rhs = self._sample_equation()
        solutions, errors = self._solve_complement(rhs[None])
        return vector - solutions[0], not errors[0]

    def _remove_null_part(self, vector: np.ndarray) -> np.ndarray:
        """Make `vector` orthogonal to each column's dependencies with the primary one.

        The part of its rounding errors that is in the null space has no solution.
        """
        vector, sqrt_weights = vector.copy(), 1 / self.scale
        for j, span in self.spans.items():
            roots, basis = self.find_components(self.primary, j), sqrt_weights[span]
            sums, weights = (np.bincount(roots, basis * values) for values in (vector[span], basis))
            vector[span] -= basis * (sums[roots] / weights[roots])
        return vector

    def find_components(self, first: int, second: int) -> np.ndarray:
        """Return `label_components` for the levels of column `second`, joined by `first`."""
        if (first, second) not in self._components:
            block = self._pairs[first, second]
            self._components[first, second] = label_components(block)
        return self._components[first, second]

    def add_effects(
        self, sums: np.ndarray, norms: np.ndarray, columns: np.ndarray, effects: np.ndarray
    ) -> np.ndarray:
        """For each j in `columns`, add to ``effects[j]`` the best fit to a column with the weighted
        level sums ``sums[j]`` and the norm ``norms[j]``. Return the relative residual norms."""
        primary, sqrt_weights = self._get_span(self.primary), np.sqrt(self._primary_weights)
        count = len(columns)
        # The rank of three or more columns may need a null vector, which a spare lane gives free.
        sample_count = int(
            len(self._others) > 1
            and len(self.scale) > MAX_DIRECT_LEVELS
            and count % BLOCK_WIDTH > 0
        )
        rhs = np.zeros((count + sample_count, len(self.scale)))

        def eliminate_primary(start: int, stop: int) -> None:
            for index, j in enumerate(columns[start:stop].tolist(), start):
                effects[j, primary] += sums[j, primary] / self._primary_weights
                if self._others and norms[j]:
                    vector = sums[j][self.other_slots] * self.scale
                    vector -= self._coupling_transpose @ (sums[j, primary] / sqrt_weights)
                    rhs[index] = self._remove_null_part(vector / norms[j])

        def substitute_solutions(start: int, stop: int) -> None:
            for index, j in enumerate(columns[start:stop].tolist(), start):
                solution = solutions[index] * norms[j]
                effects[j][self.other_slots] += solution * self.scale
                effects[j, primary] -= self._coupling @ solution / sqrt_weights

        column_ns = 3 * effects.shape[1] + (2 * self._coupling.nnz if self._others else 0)
        task_size = _threading.compute_task_size(count, column_ns)
        _threading.run_tasks(eliminate_primary, count, task_size)
        if not self._others:
            return np.zeros(count)
        if sample_count:
            sample, rhs[-1] = self._sample_equation()
        solutions, errors = self._solve_complement(rhs, sample_count)
        if sample_count and not errors[-1]:
            self._null_samples.append(sample - solutions[-1])
        _threading.run_tasks(substitute_solutions, count, task_size)
        return errors[:count]

    def compute_dense_rank(self) -> int:
        """Return the rank of all indicators, from the eigenvalues of the Schur complement."""
        return self._counts[self.primary] + int(np.sum(self._eigenpairs[0] > MIN_EIGENVALUE))

    def compute_leverages(self, slots: np.ndarray) -> np.ndarray:
        """Return the variance of the summed effects of each row of (k, n) `slots`, over that of
        the noise. It is NaN if the data do not determine that sum."""
        codes = slots[self.primary] - self.gram.offsets[self.primary]
        leverages = 1 / self._primary_weights[codes]
        if not self._others:
            return leverages
        values, vectors = self._eigenpairs
        null_count = int(np.sum(values <= MIN_EIGENVALUE))
        axes = vectors / np.sqrt(np.where(values > MIN_EIGENVALUE, values, 1.0))
        slot_axes, order = axes * self.scale[:, None], sort_with_indices(codes)[1]
        shifts = {j: span.start - self.gram.offsets[j] for j, span in self.spans.items()}

        def add_other_levels(start: int, stop: int) -> None:
            rows = order[start:stop]
            levels, inverse = np.unique(codes[rows], return_inverse=True)
            means = self._coupling[levels] @ axes / np.sqrt(self._primary_weights[levels, None])
            deviations, max_squares = means[inverse], np.zeros(len(rows))
            for j, shift in shifts.items():
                deviations -= slot_axes[indices := slots[j, rows] + shift]
                max_squares += self.scale[indices] ** 2
            null, whitened = deviations[:, :null_count], deviations[:, null_count:]
            leverages[rows] += np.vecdot(whitened, whitened)
            leverages[rows[np.vecdot(null, null) > MIN_EIGENVALUE * max_squares]] = np.nan

        _threading.run_tasks(add_other_levels, len(codes), _BLOCK_VALUES // len(values))
        return leverages
