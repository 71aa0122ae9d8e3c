"""The density of a Gaussian model of low rank plus diagonal noise."""

import operator
from collections.abc import Callable
from functools import singledispatch
from typing import NamedTuple

import numpy as np

from fastml._kernels import packing
from fastml._kernels.linear.factors import compute_factor_distances
from fastml._matrix import FLOAT64, DesignMatrix, DeviceMatrix
from fastml._matrix.arrays import Array
from fastml._threading import limit_blas_threads, run_tasks

_MAX_KERNEL_SIZE = 2**16  # larger axes exceed the cache, and need the blocking of BLAS
_BLOCK_VALUES, _MIN_BLOCK_ROWS = 2**16, 64


class GaussianDensity(NamedTuple):
    """For a centered row x and its scores ``z = axes @ x``, the squared Mahalanobis distance is
    ``|z|² + residual_weights @ (x - loadings @ z)²``, which does not cancel if the noise is low."""

    mean: np.ndarray
    mean_remainder: np.ndarray
    axes: np.ndarray
    loadings: np.ndarray
    residual_weights: np.ndarray
    log_determinant: float  # of the covariance

    def compute_log_density(self, X: DesignMatrix) -> Array:
        """Return the float64 log-density of each row."""
        out = _compute_distances(X, self)
        out += float(self.log_determinant + len(self.mean) * np.log(2 * np.pi))
        out *= -0.5
        return out


@singledispatch
def _compute_distances(X: DesignMatrix, density: GaussianDensity) -> np.ndarray:
    k, d = density.axes.shape
    if k * d > _MAX_KERNEL_SIZE:
        return X.diagnose_nonfinite(_compute_distances_by_blas(X, density))
    origin = packing.stack_origins(density.mean[None], FLOAT64, by_class=False)
    model = [np.require(array, requirements=["C", "W"]) for array in density[1:5]]
    panel_column_count = 2 * d + k + 1
    block_row_count = packing.get_streaming_row_count(panel_column_count, X.is_row_major, FLOAT64)
    out = np.empty(X.row_count)

    def process_rows(blocks: np.ndarray, start: int, stop: int) -> None:
        workspace = packing.allocate_panel(panel_column_count, block_row_count, FLOAT64)
        compute_factor_distances(
            blocks, start, stop, origin, *model, workspace, block_row_count, out
        )

    X.map_blocks(process_rows, d * (0.8 + 0.1 * k))
    return X.diagnose_nonfinite(out)


def _compute_distances_by_blas(X: DesignMatrix, density: GaussianDensity) -> np.ndarray:
    compute_block, n = _make_distance_function(X, density), X.row_count
    task_size = max(_BLOCK_VALUES // X.column_count, _MIN_BLOCK_ROWS)

    def run_task(start: int, stop: int) -> list[np.ndarray]:
        deviations = X.copy_rows(slice(start, stop))
        deviations -= density.mean
        return [compute_block(deviations)]

    with limit_blas_threads():
        return np.concatenate(run_tasks(run_task, n, task_size, operator.iadd))


@_compute_distances.register
def _compute_device_distances(X: DeviceMatrix, density: GaussianDensity) -> Array:
    row_bytes = 24 * sum(density.axes.shape)
    return X.map_deviations(_make_distance_function(X, density), density.mean, row_bytes)


def _make_distance_function(X: DesignMatrix, density: GaussianDensity) -> Callable[[Array], Array]:
    """Return the function from a block of ``X - mean``, which it overwrites, to its distances."""
    remainder, axes, loadings, weights = map(X.copy_to_device, density[1:5])

    @np.errstate(invalid="ignore")
    def compute_distances(deviations: Array) -> Array:
        deviations -= remainder
        scores = deviations @ axes.T
        distances = X.xp.sum(scores * scores, axis=1)
        if density.residual_weights.any():
            deviations -= scores @ loadings.T
            deviations *= deviations
            distances += deviations @ weights
        return distances

    return compute_distances
