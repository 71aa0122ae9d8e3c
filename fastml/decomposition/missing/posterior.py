"""The distribution of the factors, given the observed values of each row."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastml._data import require_memory
from fastml._kernels import packing
from fastml._kernels.cpu import TILE_DEPTH, TILE_SIDE
from fastml._kernels.linear.factor_posteriors import add_expected_sums, evaluate_rows
from fastml._matrix import FLOAT64, DesignMatrix

# Squaring a column with a larger ratio of signal to noise variance would lose too many digits.
_MAX_SQUARED_SIGNAL = 1e4
_PANEL_VALUES = 2**15


class FactorModel(NamedTuple):
    """The model x = mean + loadings @ z + noise, for standard normal z."""

    loadings: np.ndarray  # (d, k)
    mean: np.ndarray
    noise: np.ndarray  # (d,) variances


class ExpectedSums(NamedTuple):
    """Sums over rows of scale t, residuals r, and factors of mean z and covariance C."""

    covariances: np.ndarray  # (d + 1, k, k): t² C over the rows that have each column, then all
    products: np.ndarray  # (d + k, k + 1): the outer product of [r, z] and [z, t]
    squares: np.ndarray  # (d,): r²
    half_log_determinant: float  # -t² log|C| / 2


@lru_cache(maxsize=4)
def _get_packing_indices(k: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row and column of each packed entry, and the packed index of each (i, j)."""
    (rows, columns), indices = np.tril_indices(k), np.empty((k, k), int)
    indices[rows, columns] = indices[columns, rows] = np.arange(len(rows))
    return rows, columns, indices


def _allocate_tiles(left_count: int, right_count: int) -> np.ndarray:
    tile_counts = -(-left_count // TILE_SIDE), -(-right_count // TILE_DEPTH)
    return np.zeros((*tile_counts, TILE_DEPTH, TILE_SIDE))


@lru_cache(maxsize=1)
def _get_tile_indices(d: int, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices in their tiles of the covariances, and of the products followed by
    the row of the log-determinant."""

    def join_tiles(left_count: int, right_count: int) -> np.ndarray:
        tiles = _allocate_tiles(left_count, right_count)
        indices = np.arange(tiles.size).reshape(tiles.shape).transpose(0, 3, 1, 2)
        return indices.reshape(len(tiles) * TILE_SIDE, -1)[:left_count]

    products = np.delete(join_tiles(d + k + 2, k + 1), d, axis=0)[:, [*range(1, k + 1), 0]]
    return join_tiles(d + 1, k * (k + 1) // 2)[:, _get_packing_indices(k)[2]], products


@lru_cache(maxsize=1)
def _get_zero_origin(column_count: int) -> np.ndarray:
    return packing.stack_origins(np.zeros((1, column_count)), FLOAT64, by_class=False)


def _compute_svd(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the thin SVD. On a small `matrix`, NumPy's wrapper would triple the time."""
    if matrix.size:
        left, singular_values, right, info = lapack.dgesdd(matrix, full_matrices=False)
        if not info:
            return left, singular_values, right
    return np.linalg.svd(matrix, full_matrices=False)


class FactorPosterior:
    """Passes over incomplete rows. Its factors are those of `model` times `rotation`.

    ``loadings / sqrt(noise)`` equals ``axes * singular_values``, with orthonormal `axes`.
    """

    def __init__(self, model: FactorModel) -> None:
        (d, k), inverse_std = model.loadings.shape, model.noise[:, None] ** -0.5
        require_memory(
            48 * d * k * k, f'missing="em" with {k} factors of {d} columns', "reduce n_components"
        )
        self.axes, self.singular_values, transposed = _compute_svd(model.loadings * inverse_std)
        self.rotation, self._noise = transposed.T, model.noise
        self.loadings = model.loadings.dot(self.rotation)
        whitened = self.loadings * inverse_std
        (precise_columns,) = (np.vecdot(whitened, whitened) > _MAX_SQUARED_SIGNAL).nonzero()
        whitened[precise_columns] = 0.0
        rows, columns, _ = _get_packing_indices(k)
        self._arrays = (
            whitened.T.take(rows, 0) * whitened.T.take(columns, 0),
            np.ascontiguousarray((whitened * inverse_std).T),
            self.loadings,
            model.mean.copy(),
            inverse_std.ravel(),
            precise_columns.copy(),
        )
        # The last term covers the kernel's vectors, and tiles that extend beyond their columns.
        self._column_count = 3 * d + len(rows) + k + 3 + (len(rows) + 2 * k + TILE_DEPTH)
        self._block_row_count = 32 * min(max(_PANEL_VALUES // (32 * self._column_count), 1), 4)
        self._row_ns = d * (1 + 0.3 * (len(rows) + k)) + len(rows) * (2 + 0.2 * k)

    def _allocate_workspace(self) -> tuple[np.ndarray, int]:
        workspace = packing.allocate_panel(self._column_count, self._block_row_count, FLOAT64)
        workspace.fill(0.0)  # tiles read unused entries, which must not be subnormal
        return workspace, self._block_row_count

    def compute_expected_sums(self, X: DesignMatrix, scales: np.ndarray) -> ExpectedSums:
        """Return the statistics of the E step, for rows as `compress_patterns` returns them."""
        (d, k), triangle_size = self.loadings.shape, len(self._arrays[0])
        origin = _get_zero_origin(d + 1)

        def sum_rows(blocks: np.ndarray, start: int, stop: int) -> list[np.ndarray]:
            tiles = _allocate_tiles(d + 1, triangle_size), _allocate_tiles(d + k + 2, k + 1)
            sums, workspace = [*tiles, np.zeros(d)], self._allocate_workspace()
            add_expected_sums(blocks, start, stop, origin, self._arrays, *workspace, *sums)
            return sums

        covariance_tiles, product_tiles, squares = X.map_blocks(
            sum_rows, self._row_ns, lambda a, b: [*map(np.add, a, b)], weights=scales, setup_ns=3e4
        )
        covariance_indices, product_indices = _get_tile_indices(d, k)
        covariances = covariance_tiles.take(covariance_indices)
        products = product_tiles.take(product_indices)
        return ExpectedSums(covariances, products[:-1], squares, products[-1, -1])

    def evaluate_rows(
        self, X: DesignMatrix, origin: np.ndarray, axes: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the conditional mean of ``(x - mean) @ axes``, and the log-density, of each row x
        of ``X - origin``."""
        zeros, log_noise = np.zeros(axes.shape[1]), np.log(2 * np.pi * self._noise)
        matrix = np.ascontiguousarray(np.vstack([axes, zeros, self.loadings.T @ axes]).T)
        origins = packing.stack_origins(origin[None], FLOAT64, by_class=False)
        results = np.empty((X.row_count, len(zeros))), np.empty(X.row_count)

        def process_rows(blocks: np.ndarray, start: int, stop: int) -> None:
            arguments = *self._allocate_workspace(), matrix, zeros, log_noise, *results
            evaluate_rows(blocks, start, stop, origins, self._arrays, *arguments)

        X.map_blocks(process_rows, self._row_ns + 0.1 * axes.size, setup_ns=3e4)
        return results
