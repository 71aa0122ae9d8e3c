"""The neighbor search that t-SNE and UMAP share."""

import numpy as np

from fastml.pairwise import NeighborIndex, Neighbors
from fastml.pairwise.approximate import METRICS, find_approximate_neighbors

SEARCHES = "auto", "exact", "approximate"
_MIN_APPROXIMATE_COLUMNS = 10  # with fewer, the exact search is almost as fast


def find_neighbors(
    index: NeighborIndex, k: int, search: str, min_approximate_points: int
) -> Neighbors:
    """Return each point's k nearest neighbors, by one of `SEARCHES`.

    "auto" is approximate from `min_approximate_points` on, if the points and the metric allow it.
    """
    metric, points = index.metric, index.points
    is_approximate = search == "approximate" or (
        search == "auto"
        and points.shape[0] >= min_approximate_points
        and points.shape[1] >= _MIN_APPROXIMATE_COLUMNS
        and metric.canonicalize() in METRICS
    )
    if is_approximate and isinstance(points, np.ndarray):
        return find_approximate_neighbors(metric, points, k)
    return index.find_nearest(k)
