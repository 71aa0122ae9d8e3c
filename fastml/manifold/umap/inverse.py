"""The inverse of UMAP, by interpolation between the fitted points."""

import numpy as np
from scipy.sparse import csr_array

from fastml import _threading
from fastml._data import require_memory
from fastml.pairwise import Metric, NeighborIndex, Neighbors
from fastml.pairwise.metric_transforms import transform_haversine
from fastml.pairwise.searches import find_nearest_in_matrix

from .layout import LayoutSettings
from .memberships import compute_memberships


def interpolate_points(
    queries: np.ndarray,
    embedding: np.ndarray,
    input_metric: Metric,
    points: np.ndarray | csr_array,
    neighbor_count: int,
    settings: LayoutSettings,
) -> np.ndarray:
    """Return the mean of the `points` whose `embedding` is nearest to each of `queries`.

    The weights are those of the fuzzy graph. The coordinates of a fitted point give that point.
    """
    m, d = len(queries), points.shape[1]
    require_memory(16 * m * d, f"{m:,} rows of {d:,} features", "pass fewer rows")
    if not len(rows := np.flatnonzero(np.isfinite(embedding).all(axis=1))):
        raise ValueError(
            "inverse_transform needs an embedding_ with a finite row, but all are NaN."
        )
    embedding = embedding[rows].astype(float)
    distances, indices = _find_nearest(queries, embedding, min(neighbor_count, len(rows)), settings)
    is_match = (embedding[indices] == queries[:, None]).all(axis=2)
    distances[is_match.any(axis=1)[:, None] & (is_match.cumsum(axis=1) * is_match != 1)] = np.inf
    ranks = distances.argsort(kind="stable")
    neighbors = Neighbors(*(np.take_along_axis(a, ranks, 1) for a in (distances, rows[indices])))
    weights = compute_memberships(neighbors, points.shape[0]).astype(float)
    weights.data /= weights.sum(axis=1).repeat(ranks.shape[1])
    if isinstance(points, csr_array):
        return (weights @ points).toarray()
    if input_metric.name == "haversine":  # longitudes wrap around
        x, y, z = (weights @ transform_haversine(points)).T
        return np.c_[np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)]
    if np.isfinite(means := weights @ points).all():
        return means
    with np.errstate(invalid="ignore"):  # a value that no neighbor has stays NaN
        is_finite = np.isfinite(points)
        return weights @ np.where(is_finite, points, 0) / (weights @ is_finite)


def _find_nearest(
    queries: np.ndarray, embedding: np.ndarray, k: int, settings: LayoutSettings
) -> Neighbors:
    if settings.is_euclidean:
        return NeighborIndex(Metric(), embedding).find_nearest(k, queries)
    metric = settings.make_metric(embedding.shape[1])
    if metric.definition.is_nonnegative and queries.min() < 0:
        raise ValueError(
            f"output_metric={settings.metric_name!r} needs X of at least 0, got {queries.min():g}."
        )

    def search_block(start: int, stop: int) -> list[Neighbors]:
        distances = metric.measure_pairs(queries[start:stop], embedding)[:, :, 0].copy()
        distances -= distances.min(axis=1, keepdims=True).clip(max=0)  # energies can be negative
        return [find_nearest_in_matrix(distances, np.full(stop - start, -1), k)]

    blocks = _threading.run_tasks(
        search_block, len(queries), 2**16 // len(embedding) + 1, list.__iadd__
    )
    return Neighbors(*map(np.vstack, zip(*blocks, strict=True)))
