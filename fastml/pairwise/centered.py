"""The largest eigenpairs of a double-centered matrix, for kernel PCA, classical MDS and Isomap.

With H the centering matrix, this is H K H for inner products K, and -H D² H / 2 for distances D,
squared elementwise.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas, norm

from fastml import _threading
from fastml._data import require_memory
from fastml._errors import MagnitudeError
from fastml._kernels.pairwise.pairs import allocate_aligned_zeros
from fastml._kernels.pairwise.symmetric import LANES, MARGIN, ROW_BUFFER_SHAPE, multiply_symmetric
from fastml._linalg.eigen import (
    Eigenpairs,
    compute_dense_eigenpairs,
    compute_signs,
    estimate_pass_budget,
    find_krylov_eigenpairs,
)
from fastml._linalg.lanczos import find_lanczos_eigenpairs
from fastml._linalg.spectrum import EPS
from fastml._matrix import (
    FLOAT64,
    ComputedColumns,
    DenseMatrix,
    DesignMatrix,
    Selection,
)
from fastml._matrix.memory import as_contiguous

# orders at which BLAS would use threads for level-2 operations
_THREADED_ORDERS = range(100, 2**31)
_LANCZOS_ORDERS = range(100, 1500)  # orders at which Lanczos can be faster than a block method


class CenteredSpectrum(NamedTuple):
    """Descending eigenvalues, unit eigenvectors as columns, and the column means of K.

    The largest entry of each vector is positive. Eigenvalues within rounding error are set to 0.
    """

    values: np.ndarray
    vectors: np.ndarray
    means: np.ndarray

    def compute_embedding(self) -> np.ndarray:
        """Return the coordinates of the fitted points, with 0 for a nonpositive eigenvalue."""
        return self.vectors * np.sqrt(self.values.clip(0))

    def compute_axes(self) -> np.ndarray:
        """Return the matrix that maps a row of K, minus `means`, to its coordinates."""
        singular_values = np.sqrt(np.where(self.values > 0, self.values, np.inf), dtype=FLOAT64)
        return (self.vectors - self.vectors.mean(axis=0, dtype=FLOAT64)) / singular_values

    def project(self, X: DesignMatrix) -> np.ndarray:
        """Return the coordinates of new points from X, their distances to the fitted points."""

        def compute_inner_products(selection: Selection) -> np.ndarray:
            block = X.copy_rows(selection)
            block *= block
            block *= -0.5
            return block

        row_ns = X.column_count + sum(getattr(part, "row_ns", 0) for part in X.parts)
        inner_products = DenseMatrix(
            [ComputedColumns(compute_inner_products, X.shape, row_ns=row_ns)]
        )
        return inner_products.compute_product(self.compute_axes(), shift=self.means)


def make_symmetric_operator(
    matrix: np.ndarray, shifts: np.ndarray, max_columns: int, *, distances: bool = False
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function for ``(K - shifts[:, None] - shifts) @ block``, from K's lower triangle.

    `block` has at most `max_columns` columns. Buffers are reused: page faults cost 10% of a pass.
    """
    n, max_groups = len(matrix), -(-max_columns // LANES)
    task_size = _threading.compute_task_size(
        n, n * (0.1 + 0.15 * max_groups), setup_ns=10 * n * max_groups
    )
    # Tasks cover equal areas of the triangle, from the last row to the first.
    boundaries = [math.isqrt(n * (n - start)) for start in range(0, n, task_size)] + [0]
    packed, *sums = (
        allocate_aligned_zeros((max_groups, e + MARGIN, LANES), FLOAT64) for e in [n, *boundaries]
    )
    row_buffers = allocate_aligned_zeros((len(boundaries), *ROW_BUFFER_SHAPE), FLOAT64)
    task_count = len(boundaries) - 1
    merge_size = _threading.compute_task_size(n, 5 * task_count * max_groups)

    def apply_operator(block: np.ndarray) -> np.ndarray:
        column_count = block.shape[1]
        groups = packed[: -(-column_count // LANES)]
        for group, first in zip(groups, range(0, column_count, LANES), strict=True):
            group[:n, : column_count - first] = block[:, first : first + LANES]
        partial_sums = [terms[: len(groups)] for terms in sums]
        out = np.empty((len(groups), LANES, n))

        def multiply_rows(t: int, _stop: int) -> None:
            row_bounds, buffers = (
                (boundaries[t + 1], boundaries[t]),
                (row_buffers[t], partial_sums[t]),
            )
            multiply_symmetric(matrix, *row_bounds, distances, shifts, groups, *buffers)

        def add_partial_sums(start: int, stop: int) -> None:
            total = partial_sums[0][:, start:stop]
            for terms in partial_sums[1:task_count]:
                rows = terms[:, start:stop]
                total[:, : rows.shape[1]] += rows
            out[:, :, start:stop] = total.mT

        _threading.run_tasks(multiply_rows, task_count, 1)
        _threading.run_tasks(add_partial_sums, n, merge_size)
        return out.reshape(-1, n)[:column_count].T

    return apply_operator


def _as_square(matrix: np.ndarray) -> np.ndarray:
    if matrix.shape != (len(matrix), len(matrix)):
        raise ValueError(
            f"The precomputed array must be 2-dimensional and square. shape = {matrix.shape}"
        )
    return as_contiguous(matrix)


def find_asymmetry(matrix: np.ndarray) -> tuple[int, int] | None:
    """Return the index of an entry that differs from its transpose beyond float32 precision.

    A product with a random vector locates it much faster than reading the transpose.
    """
    probe = np.random.default_rng(0).standard_normal((matrix.shape[1], 1))
    full_product, matrix = DenseMatrix([matrix]).compute_product(probe), _as_square(matrix)
    differences = abs(
        full_product - make_symmetric_operator(matrix, np.zeros(len(matrix)), 1)(probe)
    )[:, 0]
    i = int(differences.argmax())
    j = int(abs(matrix[i] - matrix[:, i]).argmax())
    return (i, j) if abs(matrix[i, j] - matrix[j, i]) > 1e-5 * abs(matrix[i]).max() else None


def require_symmetric(matrix: np.ndarray) -> None:
    """Raise ValueError if `find_asymmetry` finds an entry."""
    if index := find_asymmetry(matrix):
        i, j = index
        raise ValueError(
            f"A precomputed matrix must be symmetric, but it holds {matrix[i, j]:g} in row {i}, "
            f"column {j}, and {matrix[j, i]:g} in row {j}, column {i}."
        )


def compute_centered_spectrum(
    matrix: np.ndarray, n_components: int, *, distances: bool = False, eps: float = EPS
) -> CenteredSpectrum:
    """Return the `n_components` algebraically largest eigenpairs of `matrix`, double-centered.

    `matrix` holds inner products or `distances`, with machine epsilon `eps`. Only its lower
    triangle is read, and it is not modified.
    """
    matrix, n = _as_square(matrix), len(matrix)
    if not 1 <= n_components <= n:
        raise ValueError(f"Cannot find {n_components} components of n_samples = {n} points.")
    # Subtract one entry before summing, so that a large constant term costs no precision.
    entry = -0.5 * matrix[-1, 0] ** 2 if distances else matrix[-1, 0]
    half_offsets = np.full(n, entry / 2)
    probe = np.random.default_rng(0).standard_normal(n)
    block = np.column_stack([np.full(n, 1 / n), probe - probe.mean()])
    means, image = make_symmetric_operator(matrix, half_offsets, 2, distances=distances)(block).T
    if not np.isfinite([means, image]).all():
        value = np.max([np.abs(row[: i + 1]).max() for i, row in enumerate(matrix)])
        if np.isfinite(value):
            raise MagnitudeError.from_value("X, in its pairwise matrix,", value, is_overflow=True)
        raise ValueError(f"The pairwise matrix of X contains NaN or infinity: {value}.")
    shifts, means = half_offsets + (means - means.mean() / 2), means + entry
    # Random rounding errors perturb an eigenvalue by this much; systematic ones by √n times more.
    noise = 4 * eps * float(norm(means, check_finite=False))
    # The measured order below which the direct solvers are faster.
    in_cache = n < min(
        330 * math.sqrt(n_components) if n_components > 3 else 450, _LANCZOS_ORDERS.stop
    )
    eigenpairs = None if in_cache else _solve_krylov(matrix, n_components, shifts, distances, noise)
    values, vectors = eigenpairs or _solve_dense(matrix, n_components, shifts, distances)
    # The probe's image estimates the norm, which negative eigenvalues may dominate.
    norm_estimate = max(abs(values).max(), norm(image - image.mean(), check_finite=False))
    noise += math.sqrt(n) * noise / 8 + (eps + math.sqrt(n) * 8 * EPS) * norm_estimate
    return CenteredSpectrum(
        np.where(abs(values) > noise, values, 0.0),
        np.multiply(vectors, compute_signs(vectors), order="C"),
        means,
    )


def compute_asymmetric_spectrum(
    matrix: np.ndarray, n_components: int, *, eps: float
) -> CenteredSpectrum:
    """Return `compute_centered_spectrum` for an asymmetric kernel.

    As in scikit-learn's dense solver, the whole matrix is centered, and the lower triangle of the
    result is decomposed.
    """
    n = len(matrix)
    require_memory(40 * n * n, f"decomposing an asymmetric {n:,} x {n:,} matrix", "symmetrize it")
    means = matrix.mean(axis=0)
    centered = np.subtract(matrix, means, order="C")
    centered -= centered.mean(axis=1, keepdims=True)
    with _threading.configure_blas_threads(n):
        eigenpairs = (
            find_lanczos_eigenpairs(centered, n_components) if n_components < n // 16 else None
        )
        values, vectors = eigenpairs or compute_dense_eigenpairs(centered, n_components)
    tolerance = math.sqrt(n) * eps * (norm(means) + 8 * abs(values).max())
    return CenteredSpectrum(
        np.where(abs(values) > tolerance, values, 0.0), vectors * compute_signs(vectors), means
    )


def _solve_krylov(
    matrix: np.ndarray, n_components: int, shifts: np.ndarray, distances: bool, noise: float
) -> Eigenpairs | None:
    # The block size is a multiple of the SIMD width.
    n, block_size = (
        len(matrix),
        -(-(n_components + 1 + n_components // 5) // 4) * 4,
    )
    max_passes = estimate_pass_budget(n, block_size)
    if max_passes < 9 + 24 // block_size:  # the typical pass count
        return None
    multiply = make_symmetric_operator(matrix, shifts, block_size, distances=distances)
    mean = np.full(n, 1 / n)

    def apply_centered(block: np.ndarray) -> np.ndarray:
        # Centering both sides again removes the rounding error of `shifts`.
        product = multiply(block - mean @ block)
        product -= mean @ product
        return product

    with _threading.limit_blas_threads():
        return find_krylov_eigenpairs(
            apply_centered,
            n,
            n_components,
            max_passes=max_passes,
            block_size=block_size,
            capacity=min(n // 12, 192),
            noise=noise,
        )


def _solve_dense(
    matrix: np.ndarray, n_components: int, shifts: np.ndarray, distances: bool
) -> Eigenpairs:
    n = len(matrix)
    require_memory(40 * n * n, f"decomposing a {n:,} x {n:,} matrix", "lower n_components")
    centered = np.tril(matrix)
    if distances:
        centered *= centered
        centered *= -0.5
    with _threading.configure_blas_threads(n, _THREADED_ORDERS):
        upper, ones = centered.T, np.ones(n)  # in Fortran order, so BLAS works in place
        blas.dsyr2(-1.0, shifts, ones, a=upper, overwrite_a=True)
        residual_means = blas.dsymv(1 / n, upper, ones)  # row means left by rounding in `shifts`
        blas.dsyr2(
            -1.0, residual_means - residual_means.mean() / 2, ones, a=upper, overwrite_a=True
        )
        if (
            n in _LANCZOS_ORDERS
            and n_components < n // 16
            and (eigenpairs := find_lanczos_eigenpairs(centered, n_components))
        ):
            return eigenpairs
    with _threading.configure_blas_threads(n):
        return compute_dense_eigenpairs(centered, n_components)
