"""Metrics that are monotone functions of a Euclidean distance between transformed points."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastml._matrix.centered import compute_row_norms


def normalize_rows(points: np.ndarray) -> np.ndarray:
    """Return `points` with rows of unit norm. Zero rows are unchanged."""
    norms = compute_row_norms(points)
    return points / np.where(norms > 0, norms, 1)[:, None]


def transform_cosine(points: np.ndarray) -> np.ndarray:
    """Return points whose squared distances are twice the cosine distances.

    Zero rows map to an extra axis.
    """
    return np.column_stack([normalize_rows(points), ~points.any(axis=1)])


def transform_correlation(points: np.ndarray) -> np.ndarray:
    """Return points whose squared distances are twice the correlation distances."""
    shifted = points - points[:, :1]
    if not (varying_mask := shifted.any(axis=1)).all():
        raise ValueError(
            "The correlation metric is NaN for a constant row, and X has one with the value "
            f"{points[varying_mask.argmin(), 0]:g}."
        )
    return normalize_rows(shifted - shifted.mean(axis=1, keepdims=True))


def require_nonnegative(values: np.ndarray, name: str) -> None:
    if (minimum := values.min(initial=0)) < 0:
        raise ValueError(f"The {name} metric needs values of at least 0, but X has {minimum:g}.")


def compute_hellinger_roots(values: np.ndarray) -> np.ndarray:
    """Return the square roots, whose cosine distances are the squared Hellinger distances."""
    require_nonnegative(values, "hellinger")
    return np.sqrt(values, dtype=np.float64)


def transform_hellinger(points: np.ndarray) -> np.ndarray:
    """Return points whose Euclidean distances are the Hellinger distances."""
    return transform_cosine(compute_hellinger_roots(points)) * 0.5**0.5


def transform_softmax_hellinger(points: np.ndarray) -> np.ndarray:
    """Return `transform_hellinger` of the softmax of each row."""
    return transform_hellinger(np.exp(points - points.max(axis=1, keepdims=True)))


def transform_haversine(points: np.ndarray) -> np.ndarray:
    """Return points on the unit sphere, from their latitudes and longitudes."""
    if points.shape[1] != 2:
        raise ValueError(
            "The haversine metric needs two columns: latitude and longitude, in radians. "
            f"X has {points.shape[1]}."
        )
    (cos, cos_longitude), (sin, sin_longitude) = np.cos(points.T), np.sin(points.T)
    return np.column_stack([cos * cos_longitude, cos * sin_longitude, sin])


def convert_chords_to_arcs(chords: np.ndarray) -> np.ndarray:
    return 2 * np.arcsin(np.minimum(chords / 2, 1))


class MetricTransform(NamedTuple):
    """A metric as an increasing function of the Euclidean distance after `transform_points`."""

    transform_points: Callable[[np.ndarray], np.ndarray]
    from_euclidean: Callable[[np.ndarray], np.ndarray]
    to_euclidean: Callable[[float], float]


METRIC_TRANSFORMS: dict[object, MetricTransform] = {
    "correlation": MetricTransform(
        transform_correlation, lambda d: d**2 / 2, lambda r: np.sqrt(2 * r)
    ),
    "cosine": MetricTransform(transform_cosine, lambda d: d**2 / 2, lambda r: np.sqrt(2 * r)),
    "haversine": MetricTransform(
        transform_haversine,
        convert_chords_to_arcs,
        lambda r: 2 * np.sin(r / 2) if r < np.pi else np.inf,
    ),
    "hellinger": MetricTransform(transform_hellinger, np.asarray, float),
    "softmax_hellinger": MetricTransform(transform_softmax_hellinger, np.asarray, float),
    "sqeuclidean": MetricTransform(np.asarray, np.square, np.sqrt),
}
