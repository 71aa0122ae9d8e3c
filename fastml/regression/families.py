"""The Fourier, Gaussian and B-spline families of basis functions."""

from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from fastml._kernels.cpu import VECTOR_BYTES
from fastml._kernels.linear.splines import fill_splines
from fastml._matrix import DesignMatrix


def compute_fourier_features(X: np.ndarray, periods: np.ndarray, n_harmonics: int) -> np.ndarray:
    """Return the sine and cosine of `n_harmonics` harmonics of each column of X."""
    # The remainder is exact, so timestamps keep their phase.
    angles = np.fmod(X, periods).T * (2 * np.pi / periods[:, None])
    features = np.empty((X.shape[1], n_harmonics, 2, len(X)))
    sin, cos = np.sin(angles, out=features[:, 0, 0]), np.cos(angles, out=features[:, 0, 1])
    for k in range(1, n_harmonics):
        previous_sin, previous_cos = features[:, k - 1, 0], features[:, k - 1, 1]
        np.add(previous_sin * cos, previous_cos * sin, out=features[:, k, 0])
        np.subtract(previous_cos * cos, previous_sin * sin, out=features[:, k, 1])
    # Flush rounding errors at the zeros of a harmonic, which would otherwise be fitted.
    features[np.abs(features) < 2.0**-49 * np.arange(1, n_harmonics + 1)[:, None, None]] = 0.0
    return features.reshape(-1, len(X)).T


def compute_gaussian_features(X: np.ndarray, centers: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Return a Gaussian of each column alone, about each of its (d, k) `centers`."""
    distances = np.ascontiguousarray(X.T)[:, None] - centers[:, :, None]
    distances /= widths[:, None, None]
    return _apply_gaussian(np.square(distances, out=distances).reshape(-1, len(X)))


def compute_radial_features(X: np.ndarray, centers: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Return a Gaussian about each of the (k, d) points `centers`, with a width for each column."""
    return _apply_gaussian(
        cdist((centers - centers[0]) / widths, (X - centers[0]) / widths, "sqeuclidean")
    )


def _apply_gaussian(squared_distances: np.ndarray) -> np.ndarray:
    squared_distances *= -0.5
    return np.exp(squared_distances, out=squared_distances).T


def make_spline_function(
    knots: np.ndarray, degree: int, spline_count: int
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function for `spline_count` B-splines per column, with constant extrapolation.

    Each row of `knots` increases strictly, and has `degree` > 0 knots beyond each end of the range.
    """
    column_count, knot_count = knots.shape
    if not 0 < spline_count < knot_count - degree:
        raise ValueError(
            f"{knot_count} knots cannot define {spline_count} splines of degree {degree}."
        )
    inverse_spacings = np.zeros((column_count, degree, knot_count))
    for k in range(1, degree + 1):
        inverse_spacings[:, k - 1, :-k] = 1 / (knots[:, k:] - knots[:, :-k])

    def compute_splines(X: np.ndarray) -> np.ndarray:
        clipped = np.maximum(X.T, knots[:, degree, None], out=np.empty((column_count, len(X))))
        np.minimum(clipped, knots[:, -degree - 1, None], out=clipped)
        out = np.empty((column_count, spline_count, len(X)))
        fill_splines(
            clipped, knots, inverse_spacings, np.empty(knot_count * VECTOR_BYTES // 8), out
        )
        return out.reshape(column_count * spline_count, len(X)).T

    return compute_splines


def compute_column_ranges(
    X: DesignMatrix, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and maximum of each column of X, over the rows of positive weight."""
    minima, maxima = np.full(X.column_count, np.inf), np.full(X.column_count, -np.inf)
    for block in X.list_row_blocks():
        values = X.slice_rows(block.start, block.stop).copy_transposed()
        values = values if weights is None else values[:, weights[block] > 0]
        minima = np.minimum(minima, values.min(axis=1, initial=np.inf))
        maxima = np.maximum(maxima, values.max(axis=1, initial=-np.inf))
    X.diagnose_nonfinite(np.array([minima, maxima]))
    return minima, maxima


def compute_mean_neighbor_distance(points: np.ndarray) -> float:
    """Return the mean distance from a point to the nearest other one, or 0 if there is none."""
    distinct = np.unique(points, axis=0)
    return KDTree(distinct).query(distinct, k=[2])[0].mean() if len(distinct) > 1 else 0.0
