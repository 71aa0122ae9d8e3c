"""UMATO, which lays out hubs by SMACOF, and then the other points around them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from fastml._data import require_memory
from fastml.manifold.graph import make_csr_array
from fastml.manifold.mds.steps import compute_metric_step
from fastml.pairwise import Metric, NeighborIndex, Neighbors, compute_pairwise_matrix
from fastml.pairwise.searches import find_nearest_in_matrix

from .graph import FuzzyGraph
from .initialization import make_initial_embedding, scale_initial_embedding
from .layout import Layout, LayoutSettings
from .memberships import compute_memberships

OUTLIER, EXPANDED, HUB = range(3)
_MAX_DEFAULT_HUBS, _NEAREST_HUB_COUNT = 300, 10
_HUB_DIAMETER, _NOISE = 6.0, 0.05
_LOCAL_RATE, _LOCAL_REPULSION, _HUB_STEP_SCALE = 0.05, 0.1, 0.1


class HubSettings(NamedTuple):
    """The number of hubs, or None for the default, and the epochs of their layout."""

    hub_count: int | None
    epoch_count: int


def embed_around_hubs(
    graph: FuzzyGraph,
    index: NeighborIndex,
    n_components: int,
    init: str | np.ndarray,
    settings: LayoutSettings,
    epoch_count: int,
    seed: int,
    report_progress: Callable[[float], object],
    hub_settings: HubSettings,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the coordinates of all rows, the rows that are hubs, and the role of each row."""
    (weights, first_rows, labels, neighbors), n = graph, len(graph.first_rows)
    hub_count = hub_settings.hub_count or max(min(n // 3, _MAX_DEFAULT_HUBS), 2)
    if hub_count >= n or neighbors is None:
        raise ValueError(f"umato_n_hubs must be less than the {n} distinct rows, got {hub_count}.")
    require_memory(48 * hub_count**2, f"all pairs of {hub_count:,} hubs", "lower umato_n_hubs")
    links = make_csr_array(np.ones(neighbors.indices.shape), neighbors.indices, n).multiply(weights)
    hubs, generator = _select_hubs(csr_array(links), hub_count), np.random.default_rng(seed)
    roles = (dijkstra(links, indices=hubs, unweighted=True, min_only=True) < np.inf).astype(np.int8)
    roles[hubs] = HUB
    hub_rows, points = first_rows[hubs], index.points
    if isinstance(points, np.ndarray):  # options that are estimated must come from all rows
        metric = index.metric.canonicalize()
        index = NeighborIndex(Metric(metric.name, metric.resolve_options(points)), points)
    if index.precomputed:
        distances = points[np.ix_(hub_rows, hub_rows)]
    else:
        distances = compute_pairwise_matrix(index.metric, points[hub_rows])
    distances = distances.clip(0, distances[distances < np.inf].max(initial=0))
    distances = (distances + distances.T) * (_HUB_DIAMETER / 2 / (distances.max() or 1))
    init = "pca" if isinstance(init, str) and init == "auto" else init
    initial = make_initial_embedding(
        csr_array(np.exp(-distances)), index, hub_rows, n_components, init, generator
    )
    centers = scale_initial_embedding(initial, generator, (0, _HUB_DIAMETER / 2))
    for _ in range(hub_settings.epoch_count):
        centers = compute_metric_step(distances, centers).next_points
    embedding = _interpolate_rows(index, first_rows, hub_rows, centers)
    embedding += generator.normal(0, _NOISE, embedding.shape)
    embedding[hubs] = centers
    members, outliers = np.flatnonzero(roles != OUTLIER), np.flatnonzero(roles == OUTLIER)
    settings = settings._replace(
        learning_rate=settings.learning_rate * _LOCAL_RATE,
        repulsion_strength=settings.repulsion_strength * _LOCAL_REPULSION,
    )
    step_scales = np.where(roles[members] == HUB, _HUB_STEP_SCALE, 1)
    layout = Layout(
        weights[members][:, members], embedding[members], settings, seed, None, step_scales
    )
    embedding[members] = layout.optimize(epoch_count, lambda _: report_progress(1))
    if len(outliers):
        means = _interpolate_rows(
            index, first_rows[outliers], first_rows[members], embedding[members]
        )
        embedding[outliers] = means + generator.normal(0, _NOISE / 2, means.shape)
    return embedding.astype(np.float32)[labels], hub_rows, roles[labels]


def _select_hubs(links: csr_array, hub_count: int) -> np.ndarray:
    """Return the most frequent neighbors, skipping those of a selected hub while others remain."""
    n = links.shape[0]
    candidates = np.argsort(-np.bincount(links.indices, minlength=n), kind="stable")
    hubs: list[int] = []
    while len(hubs) < hub_count:
        is_covered = np.zeros(n, bool)
        is_covered[hubs] = True
        for point in candidates:
            if not is_covered[point]:
                hubs.append(int(point))
                is_covered[links.indices[links.indptr[point] : links.indptr[point + 1]]] = True
                if len(hubs) == hub_count:
                    break
    return np.array(hubs)


def _interpolate_rows(
    index: NeighborIndex, rows: np.ndarray, anchor_rows: np.ndarray, coordinates: np.ndarray
) -> np.ndarray:
    """Return for each of `rows` the weighted mean of the `coordinates` of its nearest anchors."""
    k, points = min(_NEAREST_HUB_COUNT, len(anchor_rows)), index.points
    neighbors: Neighbors
    if index.precomputed:
        distances = points[np.ix_(rows, anchor_rows)]
        neighbors = find_nearest_in_matrix(distances, np.full(len(rows), -1), k)
    else:
        neighbors = NeighborIndex(index.metric, points[anchor_rows]).find_nearest(k, points[rows])
    weights = compute_memberships(neighbors, len(anchor_rows))
    return weights @ coordinates / weights.sum(axis=1).clip(1)[:, None]
