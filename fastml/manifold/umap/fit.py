"""Embedding a fuzzy graph, and new points."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.sparse import csr_array

from fastml._errors import warn_caller
from fastml.pairwise import Metric, NeighborIndex

from .density import DensitySettings, compute_log_radii
from .graph import FuzzyGraph
from .initialization import make_initial_embedding, scale_initial_embedding
from .layout import Layout, LayoutSettings
from .memberships import compute_memberships, symmetrize_memberships


def embed_graph(
    graph: FuzzyGraph,
    index: NeighborIndex,
    n_components: int,
    init: str | np.ndarray,
    settings: LayoutSettings,
    epoch_counts: Sequence[int],
    seed: int,
    report_progress: Callable[[float], object],
    *,
    density: DensitySettings | None = None,
    is_warm_start: bool = False,
) -> list[np.ndarray]:
    """Return the float32 coordinates of all rows after each of the ascending `epoch_counts`.

    Rows without an edge get NaN. With `is_warm_start`, the array `init` is not rescaled.
    """
    weights, first_rows, labels, neighbors = graph
    if len(first_rows) == 1:
        return [np.zeros((len(labels), n_components), np.float32) for _ in epoch_counts]
    generator, metric = np.random.default_rng(seed), settings.make_metric(n_components).definition
    initial = make_initial_embedding(weights, index, first_rows, n_components, init, generator)
    if is_warm_start:
        initial = initial + generator.normal(0, 1e-4, initial.shape)
    else:
        initial = scale_initial_embedding(initial, generator, metric.bounds)
    layout = Layout(weights, abs(initial) if metric.is_nonnegative else initial, settings, seed)
    snapshots = {0: layout.get_embedding()} if 0 in epoch_counts else {}

    def finish_epoch(completed_count: int) -> None:
        if completed_count in epoch_counts:
            snapshots[completed_count] = layout.get_embedding()
        report_progress(1)

    term = (compute_log_radii(weights, neighbors, 2), density) if density and neighbors else None
    layout.optimize(epoch_counts[-1], finish_epoch, term)
    embeddings = np.array([snapshots[count][labels] for count in epoch_counts])
    return [*mark_isolated_rows(embeddings, (np.diff(weights.indptr) == 0)[labels])]


def measure_radii(
    graph: FuzzyGraph, embedding: np.ndarray, neighbor_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's log mean squared distance in X, and log mean distance in `embedding`."""
    radii = np.full((2, len(graph.first_rows)), np.nan, np.float32)
    if graph.neighbors:
        radii[0] = compute_log_radii(graph.weights, graph.neighbors, 2)
    points = embedding[graph.first_rows].astype(float)
    if len(rows := np.flatnonzero(np.isfinite(points).all(axis=1))) > 1:
        index = NeighborIndex(Metric(), points[rows])
        neighbors = index.find_nearest(min(neighbor_count, len(rows) - 1))
        weights = symmetrize_memberships(compute_memberships(neighbors, len(rows)))
        radii[1, rows] = compute_log_radii(weights, neighbors, 1)
    return radii[0, graph.labels], radii[1, graph.labels]


def _initialize_queries(
    graph: csr_array, embedding: np.ndarray, settings: LayoutSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mean of each row's neighbors, and `embedding` with 0 for NaN.

    The edges to rows of NaN get the weight 0.
    """
    is_embedded = np.isfinite(embedding).all(axis=1)
    graph.data *= is_embedded[graph.indices]
    fixed, degrees = np.where(is_embedded[:, None], embedding, 0), graph.sum(axis=1)
    if not settings.is_euclidean:  # where a mean of coordinates may be far from all of them
        return fixed[graph.argmax(axis=1)], fixed
    return graph @ fixed / np.where(degrees > 0, degrees, 1)[:, None], fixed


def extend_embedding(
    graph: csr_array, embedding: np.ndarray, settings: LayoutSettings
) -> np.ndarray:
    """Return `embedding`, followed by initial coordinates for the rows of `graph`."""
    return np.vstack(_initialize_queries(graph, embedding, settings)[::-1])


def embed_queries(
    graph: csr_array,
    duplicates: np.ndarray,
    embedding: np.ndarray,
    settings: LayoutSettings,
    epoch_count: int,
    seed: int,
) -> np.ndarray:
    """Return the coordinates for the results of `link_queries`, with `embedding` held fixed."""
    initial, fixed = _initialize_queries(graph, embedding, settings)
    settings = settings._replace(learning_rate=settings.learning_rate / 4)
    result = Layout(graph, initial, settings, seed, fixed).optimize(epoch_count)
    result[duplicates >= 0] = embedding[duplicates[duplicates >= 0]]
    return mark_isolated_rows(result, (graph.sum(axis=1) == 0) & (duplicates < 0))


def mark_isolated_rows(embedding: np.ndarray, isolated_mask: np.ndarray) -> np.ndarray:
    if isolated_mask.any():
        warn_caller(
            f"{isolated_mask.sum():,} rows of X, starting with row {isolated_mask.argmax()}, have "
            "no edge in the neighbor graph, so their coordinates are NaN. Raise "
            "disconnection_distance or set_op_mix_ratio, or lower target_weight."
        )
        embedding[..., isolated_mask, :] = np.nan
    return embedding
