"""Lanczos with narrow blocks and thick restarts, for many eigenpairs or a cheap operator.

For the same work, a narrow block reaches a higher polynomial degree than one that is wider than the
number of pairs, and its rows fit a cache line.
"""

import math
import operator
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastml import _threading
from fastml._kernels.linear import blocks as kernels
from fastml._kernels.linear.blocks import BLOCK_SIZE, ROW_MULTIPLE
from fastml._kernels.pairwise.pairs import allocate_aligned_zeros
from fastml._linalg.eigen import (
    Eigenpairs,
    compute_dense_eigenpairs,
    find_krylov_eigenpairs,
    find_largest_eigenpairs,
    get_block_size,
)
from fastml._linalg.spectrum import EPS
from fastml._linalg.subspace import BlockOperator

_CLUSTER_WIDTH = 1e-6  # eigenvalues within this relative distance may be copies of one
_FLOAT64 = np.dtype(np.float64)
_ROW_NS = 3.0  # per row of a product of two blocks
_ROTATION_ROW_COUNT = 512


class StoppingRule(NamedTuple):
    """Stop once ``|A v - value v| <= tol |value|`` for each pair.

    Before `min_passes`, the default `tol` applies.
    """

    tol: float = 1e-10
    min_passes: int = 0


CONVERGED = StoppingRule()


def estimate_pass_count(pair_count: int, rule: StoppingRule) -> float:
    """Return the typical number of passes, for a spectrum that decays slowly."""
    return (2 + 0.05 * pair_count) * (4 - math.log10(rule.tol))


def estimate_pass_overhead_ns(order: int, pair_count: int) -> float:
    """Return the time of a pass on one thread, without that of the operator."""
    capacity = get_basis_capacity(pair_count)
    return 150_000 + order * capacity + 6 * capacity**2


def get_basis_capacity(pair_count: int, block_size: int = BLOCK_SIZE) -> int:
    """Return the number of basis vectors that triggers a restart."""
    return block_size * max(8 + 2 * pair_count // block_size, 12)


def find_block_lanczos_eigenpairs(
    apply_operator: BlockOperator,
    order: int,
    pair_count: int,
    *,
    max_passes: int,
    rule: StoppingRule = CONVERGED,
    block_size: int = BLOCK_SIZE,
) -> Eigenpairs | None:
    """Return the largest eigenpairs of a symmetric operator, or None after `max_passes` calls.

    `apply_operator` maps a C-order float64 block of `order` rows to its image. The initial block
    has a fixed seed. A block finds at most `block_size` copies of an eigenvalue, so if that many
    appear, `find_krylov_eigenpairs` solves the problem instead. `block_size` is `BLOCK_SIZE`, or
    `NARROW_BLOCK_SIZE`, which takes more passes but less arithmetic.
    """
    capacity = get_basis_capacity(pair_count, block_size)
    if capacity + block_size <= order:
        with _threading.limit_blas_threads():
            basis = _LanczosBasis(apply_operator, order, capacity, block_size)
            pairs = _iterate_until_converged(basis, pair_count, max_passes, rule)
        if pairs is None or not _may_lack_copies(pairs.values, rule.tol, block_size):
            return pairs
    max_passes = max_passes * block_size // get_block_size(pair_count)
    return find_krylov_eigenpairs(apply_operator, order, pair_count, max_passes=max_passes)


def find_matrix_eigenpairs(matrix: np.ndarray, pair_count: int, rule: StoppingRule) -> Eigenpairs:
    """Return the `pair_count` largest eigenpairs of a dense `matrix`, by the cheapest solver."""
    order = len(matrix)
    direct_ns = order**2 * (0.08 * order + 0.3 * pair_count + 30)
    max_passes = int(direct_ns / (0.5 * order**2 + estimate_pass_overhead_ns(order, pair_count)))
    if max_passes < estimate_pass_count(pair_count, rule):
        return find_largest_eigenpairs(matrix, pair_count)
    pairs = find_block_lanczos_eigenpairs(
        lambda block: multiply_block(matrix, block),
        order,
        pair_count,
        max_passes=max_passes,
        rule=rule,
    )
    return pairs or compute_dense_eigenpairs(matrix, pair_count)


def multiply_block(matrix: np.ndarray, block: np.ndarray) -> np.ndarray:
    """Return ``matrix @ block`` from the thread pool, for a caller that limits BLAS threads."""
    out = np.empty((len(matrix), block.shape[1]))
    _threading.run_tasks(
        lambda start, stop: np.matmul(matrix[start:stop], block, out=out[start:stop]),
        len(matrix),
        _threading.compute_task_size(
            len(matrix), 0.5 * len(block), multiple=32, setup_ns=300 * len(block)
        ),
    )
    return out


def _may_lack_copies(values: np.ndarray, tol: float, block_size: int) -> bool:
    """Return True if `block_size` of `values` are equal, and more copies would displace others."""
    first, last = values[: 1 - block_size], values[block_size - 1 :]
    width = max(_CLUSTER_WIDTH, tol**2) * abs(first)
    return bool(
        ((first - last <= width) & (first - values[-1] > tol * first + EPS * values[0])).any()
    )


def _iterate_until_converged(
    basis: "_LanczosBasis", pair_count: int, max_passes: int, rule: StoppingRule
) -> Eigenpairs | None:
    capacity, block_size = len(basis.projected_matrix), basis.block_size
    retained_count = block_size * ((3 * pair_count + capacity) // (4 * block_size) + 1)
    next_check = 4 + 2 * pair_count // block_size
    last_check, last_error = 0, 0.0
    for pass_count in range(1, max_passes + 1):
        basis.add_block()
        is_full = basis.dimension == capacity
        if pass_count < next_check and not is_full:
            continue
        values, coordinates = compute_dense_eigenpairs(
            basis.projected_matrix[: basis.dimension, : basis.dimension],
            None if is_full else pair_count,
        )
        norm = max(values[0], -values[-1], basis.norm) or 1.0
        residuals = basis.compute_residual_norms(coordinates[:, :pair_count], norm)
        tol = rule.tol if pass_count >= rule.min_passes else CONVERGED.tol
        ratio = (residuals / (tol * abs(values[:pair_count]) / norm + 10 * EPS)).max()
        if ratio <= 1:
            return Eigenpairs(values[:pair_count], basis.combine(coordinates[:, :pair_count]))
        # A check can cost several passes, so extrapolate the rate, which tends to increase.
        error = math.log(ratio)
        rate = max((last_error - error) / (pass_count - last_check), 0.2) if last_check else 3.0
        if pass_count > max_passes / 3 and tol == rule.tol and error > 2 * rate * max_passes:
            break
        next_check = pass_count + 1 + min(int(0.8 * error / rate), pass_count // 3)
        if pass_count < rule.min_passes:
            next_check = min(next_check, rule.min_passes)
        last_check, last_error = pass_count, error
        if is_full:
            basis.restart(values[:retained_count], coordinates[:, :retained_count])
    return None


class _LanczosBasis:
    """Orthonormal blocks V, the next block, and the lower triangle of V' A V."""

    def __init__(
        self, apply_operator: BlockOperator, order: int, capacity: int, block_size: int
    ) -> None:
        self.apply_operator, self.order, self.block_size = apply_operator, order, block_size
        shape = (
            capacity // self.block_size + 1,
            -(-order // ROW_MULTIPLE) * ROW_MULTIPLE,
            self.block_size,
        )
        self.blocks = allocate_aligned_zeros(shape, _FLOAT64)
        self.image, self.workspace = allocate_aligned_zeros((2, *shape[1:]), _FLOAT64)
        self.projected_matrix = np.zeros((capacity, capacity))
        self.dimension = self.first_coupled = 0
        self.rng, self.norm = np.random.default_rng(0), 0.0
        self.image[:order] = self.rng.random((order, self.block_size)) - 0.5
        self._normalize_block(self.image, self.blocks[0], 1.0)

    def add_block(self) -> None:
        """Move the next block into V, and compute its successor."""
        index, start = self.dimension // self.block_size, self.dimension
        self.image[: self.order] = self.apply_operator(self.blocks[index, : self.order])
        self.dimension += self.block_size
        coef = _project_out(self.blocks[self.first_coupled : index + 1], self.image)
        coupled = slice(self.first_coupled * self.block_size, self.dimension)
        self.projected_matrix[start : self.dimension, coupled] = coef.T
        self.first_coupled, self.norm = index, max(self.norm, float(abs(coef).max()))
        # What remains along V is rounding error, so one projection suffices unless rank is lost.
        self._normalize_block(self.image, self.workspace, self.norm or 1.0)
        while True:
            coef = _project_out(self.blocks[: index + 1], self.workspace)
            self._normalize_block(self.workspace, self.blocks[index + 1], 1.0)
            if np.vdot(coef, coef) < 0.5 or not np.isfinite(coef).all():
                return
            self.workspace[:] = self.blocks[index + 1]

    def _normalize_block(self, block: np.ndarray, out: np.ndarray, norm: float) -> None:
        """Orthonormalize `block` into `out`. Directions under ``EPS * norm`` become random."""
        upper, info = lapack.dpotrf(_compute_inner_products(block[None], block))
        pivots = upper.diagonal()
        if not info and 1e-150 < pivots.min() > 1e-5 * abs(upper).max():
            _add_combinations(block[None], lapack.dtrtri(upper)[0], out, clear=True)
            return
        noise = self.rng.standard_normal((self.order, self.block_size)) * (EPS / self.order**0.5)
        out[: self.order] = np.linalg.qr(block[: self.order] / norm + noise).Q
        out[self.order :] = 0.0

    def compute_residual_norms(self, coordinates: np.ndarray, norm: float) -> np.ndarray:
        """Return the residual norm of each Ritz vector, divided by `norm`."""
        coupling = _compute_inner_products(
            self.blocks[None, self.dimension // self.block_size], self.image
        )
        return np.linalg.norm(coupling / norm @ coordinates[-self.block_size :], axis=0)

    def combine(self, coordinates: np.ndarray) -> np.ndarray:
        """Return ``V @ coordinates``."""
        out, coordinates = np.empty((self.order, coordinates.shape[1])), coordinates.copy()

        def combine_rows(start: int, stop: int) -> None:
            np.matmul(self._copy_rows(start, stop), coordinates, out=out[start:stop])

        _threading.run_tasks(combine_rows, self.order, _ROTATION_ROW_COUNT)
        return out

    def restart(self, values: np.ndarray, coordinates: np.ndarray) -> None:
        """Shrink V to the given eigenpairs of `projected_matrix`, in place."""
        block_count, coordinates = len(values) // self.block_size, coordinates.copy()

        def rotate_rows(start: int, stop: int) -> None:
            rows = (self._copy_rows(start, stop) @ coordinates).reshape(
                -1, block_count, self.block_size
            )
            self.blocks[:block_count, start:stop] = rows.swapaxes(0, 1)

        _threading.run_tasks(rotate_rows, self.order, _ROTATION_ROW_COUNT)
        self.blocks[block_count] = self.blocks[self.dimension // self.block_size]
        self.dimension, self.first_coupled = len(values), 0
        self.projected_matrix[:] = 0.0
        np.fill_diagonal(self.projected_matrix[: len(values), : len(values)], values)

    def _copy_rows(self, start: int, stop: int) -> np.ndarray:
        blocks = self.blocks[: self.dimension // self.block_size, start:stop]
        return blocks.swapaxes(0, 1).reshape(stop - start, self.dimension)


def _compute_task_size(blocks: np.ndarray) -> int:
    block_count, row_count, block_size = blocks.shape
    row_ns = _ROW_NS * block_count * (block_size / BLOCK_SIZE) ** 2
    return _threading.compute_task_size(row_count, row_ns, multiple=128)


def _compute_inner_products(blocks: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return ``np.hstack(blocks).T @ other``."""
    columns = (0,) * other.shape[1]

    def compute_partial_sums(start: int, stop: int) -> np.ndarray:
        out = np.zeros((len(blocks) * len(columns), len(columns)))
        kernels.add_inner_products(blocks, other, start, stop, out, columns)
        return out

    task_size = _compute_task_size(blocks)
    return _threading.run_tasks(compute_partial_sums, len(other), task_size, operator.iadd)


def _add_combinations(
    blocks: np.ndarray, coef: np.ndarray, out: np.ndarray, *, clear: bool = False
) -> None:
    """Add ``np.hstack(blocks) @ coef`` to `out`, which is first set to zero if `clear`."""
    coef, columns = np.ascontiguousarray(coef), (0,) * out.shape[1]

    def combine_rows(start: int, stop: int) -> None:
        if clear:  # in a task, since the first write to the basis takes page faults
            out[start:stop] = 0.0
        kernels.add_combinations(blocks, coef, start, stop, out, columns)

    _threading.run_tasks(combine_rows, len(out), _compute_task_size(blocks))


def _project_out(blocks: np.ndarray, block: np.ndarray) -> np.ndarray:
    """Subtract from `block` its projection on orthonormal `blocks`; return the coefficients."""
    coef = _compute_inner_products(blocks, block)
    _add_combinations(blocks, -coef, block)
    return coef
