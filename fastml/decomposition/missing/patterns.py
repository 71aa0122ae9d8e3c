"""Coordinates of incomplete rows that share patterns, by one linear map for each pattern."""

import numpy as np

from fastml import _threading
from fastml._data import as_matrix
from fastml._matrix import DesignMatrix

from .posterior import FactorModel, FactorPosterior
from .rows import group_rows_by_pattern

_MIN_FACTOR_COUNT = 14  # with fewer, solving for a row costs less than finding its pattern
_SAMPLE_SIZE, _MIN_GROUP_SIZE = 512, 4


def transform_by_pattern(
    X: DesignMatrix, model: FactorModel, mean_remainder: np.ndarray, axes: np.ndarray
) -> np.ndarray | None:
    """Return `transform_incomplete_rows`; None if too few rows share a pattern, or on infinity."""
    (n, d), k = X.shape, model.loadings.shape[1]
    if k < _MIN_FACTOR_COUNT or n < max(4 * d, _SAMPLE_SIZE):
        return None
    sample_rows = np.sort(np.random.default_rng(0).integers(n, size=_SAMPLE_SIZE))
    sample = ~np.isnan(X.copy_rows(sample_rows))
    # A map costs as much as d rows.
    groups = group_rows_by_pattern(sample, max(_MIN_GROUP_SIZE, 3 * d * _SAMPLE_SIZE // n))
    if 2 * sum(map(len, groups)) < _SAMPLE_SIZE:
        return None
    masks = sample[[rows[0] for rows in groups]]
    coordinates = _apply_pattern_maps(X, model, mean_remainder, axes, masks)
    return coordinates if np.isfinite(coordinates).all() else None


@_threading.limit_blas_threads()
def _apply_pattern_maps(
    X: DesignMatrix,
    model: FactorModel,
    mean_remainder: np.ndarray,
    axes: np.ndarray,
    masks: np.ndarray,
) -> np.ndarray:
    """Return the coordinates. Rows whose pattern is not in `masks` are solved one by one."""
    n, d = X.shape
    zeros, noise_std = np.zeros(d), np.sqrt(model.noise)
    posterior = FactorPosterior(model._replace(mean=zeros))

    def solve_rows(centered: np.ndarray) -> np.ndarray:
        return posterior.evaluate_rows(as_matrix(centered), zeros, axes)[0]

    maps = {
        mask.tobytes(): solve_rows(np.where(mask, np.diag(noise_std), np.nan)) / noise_std[:, None]
        for mask in masks
    }
    coordinates, blocks = np.empty((n, axes.shape[1])), X.list_row_blocks()

    @np.errstate(all="ignore")  # the result is checked
    def transform_block(index: int, _stop: int) -> None:
        values, out = X.copy_rows(blocks[index]), coordinates[blocks[index]]
        values -= model.mean
        values -= mean_remainder
        is_observed, is_pending = values == values, np.ones(len(values), bool)
        for rows in group_rows_by_pattern(is_observed, _MIN_GROUP_SIZE):
            if (matrix := maps.get((mask := is_observed[rows[0]]).tobytes())) is not None:
                group = values[rows]
                group[:, ~mask] = 0.0
                out[rows], is_pending[rows] = group @ matrix, False
        if is_pending.any():
            out[is_pending] = solve_rows(values[is_pending])

    _threading.run_tasks(transform_block, len(blocks), 1)
    return coordinates
