"""Coordinates and log-densities of rows with missing values, under a fitted factor model."""

import numpy as np

from fastml._matrix import DesignMatrix
from fastml._threading import limit_blas_threads

from .patterns import transform_by_pattern
from .posterior import FactorModel, FactorPosterior
from .rows import copy_observed_rows


@limit_blas_threads()
def _evaluate_rows(
    X: DesignMatrix, model: FactorModel, mean_remainder: np.ndarray, axes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    posterior = FactorPosterior(model._replace(mean=mean_remainder))
    coordinates, log_densities = posterior.evaluate_rows(X, model.mean, axes)
    if not np.isfinite(log_densities).all():
        for rows in X.list_row_blocks():
            copy_observed_rows(X, rows)  # which raises for infinity
    return coordinates, log_densities


def transform_incomplete_rows(
    X: DesignMatrix, model: FactorModel, mean_remainder: np.ndarray, axes: np.ndarray
) -> np.ndarray:
    """Return the expectation of ``(x - mean) @ axes``, given the observed values of each row."""
    shared = transform_by_pattern(X, model, mean_remainder, axes)
    return _evaluate_rows(X, model, mean_remainder, axes)[0] if shared is None else shared


def score_incomplete_rows(
    X: DesignMatrix, model: FactorModel, mean_remainder: np.ndarray
) -> np.ndarray:
    """Return the log-density of the observed values of each row."""
    return _evaluate_rows(X, model, mean_remainder, np.empty((len(model.mean), 0)))[1]
