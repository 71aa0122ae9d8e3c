"""Fitting t-SNE, and transforming new points."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fastml._data import require_memory
from fastml._errors import make_too_few_error
from fastml.manifold.initialization import initialize_from_array, initialize_pca, initialize_random
from fastml.manifold.neighbor_search import find_neighbors
from fastml.manifold.progress import track_progress
from fastml.pairwise import NeighborIndex

from .affinities import compute_conditional_affinities, compute_joint_affinities
from .gradient import TSNEObjective
from .neighbors import find_graph_neighbors, require_finite_neighbor
from .optimizer import TSNEResult, TSNESchedule, optimize_embedding

_EDGE_BYTES = 56  # peak memory per neighbor of each point
_MIN_APPROXIMATE_POINTS = 300_000


class TSNESettings(NamedTuple):
    """The parameters of the objective and of its Barnes-Hut approximation."""

    perplexity: float
    angle: float
    all_pairs: bool

    def get_neighbor_count(self, available_count: int) -> int:
        return (
            available_count
            if self.all_pairs
            else min(available_count, int(3 * self.perplexity + 1))
        )


def fit_tsne(
    index: NeighborIndex,
    n_components: int,
    settings: TSNESettings,
    schedule: TSNESchedule,
    init: np.ndarray | np.random.RandomState | None = None,
    *,
    search: str = "auto",
    verbose: bool = False,
) -> TSNEResult:
    """Embed the points of `index`, or its sparse distance graph, in `n_components` dimensions.

    `init` is an initial embedding, a generator for a random one, or None for PCA.
    """
    points, (perplexity, angle, _) = index.validate_queries(None), settings
    n = points.shape[0]
    if n < 2:
        raise make_too_few_error("sample", points.shape, 2)
    if perplexity >= n:
        raise ValueError(f"perplexity ({perplexity:g}) must be less than n_samples ({n}).")
    if isinstance(init, np.ndarray) and init.shape != (n, n_components):
        raise ValueError(f"init must have the shape {(n, n_components)}, got {init.shape}.")
    if isinstance(points, csr_array) and (init is None or settings.all_pairs):
        raise ValueError('A sparse graph needs method="barnes_hut", and init="random" or an array.')
    k = settings.get_neighbor_count(n - 1)
    remedy = 'use method="barnes_hut"' if settings.all_pairs else "lower the perplexity"
    require_memory(_EDGE_BYTES * n * k, f"t-SNE on {k:,} neighbors of {n:,} points", remedy)

    with track_progress(
        "t-SNE", schedule.max_steps, "step", verbose, "finding neighbors"
    ) as report_progress:
        if isinstance(points, csr_array):
            neighbors = find_graph_neighbors(points, k, perplexity, exclude_self=True)
        else:
            search = "exact" if settings.all_pairs else search
            neighbors = find_neighbors(index, k, search, _MIN_APPROXIMATE_POINTS)
            require_finite_neighbor(neighbors)
        if init is None:
            init = initialize_pca(points, n_components, distances=index.precomputed)
        elif isinstance(init, np.random.RandomState):
            init = initialize_random(n, n_components, init)
        else:
            # With an explicit rate or no exaggeration, `init` may be a converged embedding.
            should_shrink = schedule.learning_rate is None and schedule.exaggeration > 1
            init = initialize_from_array(init, shrink=should_shrink)
        objective = TSNEObjective(
            init - init.mean(axis=0), compute_joint_affinities(neighbors, perplexity), angle
        )
        del neighbors  # frees more memory than the optimizer needs
        return optimize_embedding(objective, schedule, report_progress)


def transform_tsne(
    queries: np.ndarray | csr_array,
    index: NeighborIndex,
    embedding: np.ndarray,
    normalization: float,
    settings: TSNESettings,
) -> np.ndarray:
    """Return the coordinates of `queries`, with the fitted `embedding` held fixed.

    A duplicate of a fitted point gets that point's coordinates.
    """
    k = settings.get_neighbor_count(len(embedding))
    if isinstance(queries, csr_array):
        neighbors = find_graph_neighbors(
            index.validate_queries(queries), k, settings.perplexity, exclude_self=False
        )
    else:
        neighbors = index.find_nearest(k, queries)
        require_finite_neighbor(neighbors)
    affinities = compute_conditional_affinities(neighbors, settings.perplexity, len(embedding))
    result = TSNEObjective(embedding, affinities, settings.angle).embed_queries(normalization)
    duplicate_mask = neighbors.distances[:, 0] == 0
    result[duplicate_mask] = embedding[neighbors.indices[duplicate_mask, 0]]
    return result
