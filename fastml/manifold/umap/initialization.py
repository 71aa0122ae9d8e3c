"""The initial embedding of UMAP."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from fastml import _threading
from fastml._linalg.chebyshev import find_filtered_eigenpairs
from fastml.manifold.initialization import initialize_pca
from fastml.manifold.spectral import (
    find_dense_eigenvectors,
    is_dense_solve_cheaper,
    normalize_affinities,
)
from fastml.pairwise import NeighborIndex

_TOLERANCE, _MAX_PASSES = 0.01, 200
_LANDMARK_COUNT = 64  # columns of precomputed distances that serve as features for PCA
_MIN_COMPONENT_SIZE = 32  # the descent alone untangles a smaller component
_MAX_SEPARATED_COMPONENTS, _SEPARATION_STEPS = 256, 100


def make_initial_embedding(
    graph: csr_array,
    index: NeighborIndex,
    rows: np.ndarray,
    n_components: int,
    init: str | np.ndarray,
    generator: np.random.Generator,
) -> np.ndarray:
    """Return unscaled coordinates for the vertices of `graph`, which are `rows` of the `index`."""
    if isinstance(init, np.ndarray):
        return init[rows]
    with _threading.limit_blas_threads():  # the descent would amplify any difference in rounding
        if init == "random" or isinstance(index.points, csr_array):
            initial = generator.random((len(rows), n_components))
        else:
            points = index.points
            if index.precomputed:
                points = points[:, :: len(points) // _LANDMARK_COUNT + 1]
                points = points.clip(max=points[points < np.inf].max(initial=0))
            elif callable(index.metric.name) and isinstance(points, np.ndarray):
                points = np.where(np.isinf(points), np.nan, points)
            initial = initialize_pca(points, n_components)[rows]
        return initial if init in ("random", "pca") else initialize_spectral(graph, initial)


def initialize_spectral(graph: csr_array, scores: np.ndarray) -> np.ndarray:
    """Return a spectral layout of each connected component, near its rows of `scores`.

    The eigenvectors of the whole graph would collapse each component to a point.
    """
    component_count, labels = connected_components(graph, connection="strong")
    if component_count == 1:
        return _embed_component(graph, scores) if len(scores) >= _MIN_COMPONENT_SIZE else scores
    groups = np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1])
    groups = sorted((g for g in groups if len(g) >= _MIN_COMPONENT_SIZE), key=len, reverse=True)
    if not groups:
        return scores
    embedding = scores.copy()
    centers = np.array([scores[members].mean(axis=0) for members in groups])
    shares = np.array([len(members) for members in groups]) / len(scores)
    spreads = np.sqrt(shares * scores.var(axis=0).sum())  # RMS radii, so that area follows size
    largest = slice(_MAX_SEPARATED_COMPONENTS)
    centers[largest] = _separate_balls(centers[largest], 2 * spreads[largest])
    for members, center, spread in zip(groups, centers, spreads, strict=True):
        centered = scores[members] - scores[members].mean(axis=0)
        layout = _embed_component(graph[members][:, members], centered)
        left, _, right = np.linalg.svd(layout.T @ centered)
        scale = spread * np.sqrt(len(members)) / np.linalg.norm(layout)
        embedding[members] = center + scale * layout @ (left @ right)
    return embedding


def _separate_balls(centers: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Push overlapping balls apart. The descent cannot separate large components that overlap."""
    centers = centers + np.random.default_rng(0).normal(0, 1e-3 * radii.min(), centers.shape)
    for _ in range(_SEPARATION_STEPS):
        distances = cdist(centers, centers)
        np.fill_diagonal(distances, np.inf)
        pushes = 0.5 * ((radii + radii[:, None]) / distances - 1).clip(0)
        centers += pushes.sum(axis=1)[:, None] * centers - pushes @ centers
    return centers


def _embed_component(graph: csr_array, scores: np.ndarray) -> np.ndarray:
    """Return the leading eigenvectors. If they are slow to converge, they are smoothed `scores`."""
    matrix, roots = normalize_affinities(graph)
    excluded = roots[None] / np.linalg.norm(roots)
    pair_count = min(scores.shape[1], len(scores) - 1)
    if is_dense_solve_cheaper(matrix, pair_count):
        vectors = find_dense_eigenvectors(matrix, excluded, pair_count)
    else:
        vectors = find_filtered_eigenpairs(
            matrix, excluded, pair_count, _TOLERANCE, _MAX_PASSES, scores.T * roots
        ).vectors
    layout = np.zeros_like(scores)
    layout[:, :pair_count] = (vectors[:pair_count] / roots).T
    return layout


def scale_initial_embedding(
    embedding: np.ndarray, generator: np.random.Generator, bounds: tuple[ArrayLike, ArrayLike]
) -> np.ndarray:
    """Map each column to the range `bounds`, and add noise that separates coincident points."""
    extents, (low, high) = np.ptp(embedding, axis=0), np.array(bounds)
    scaled = (embedding - embedding.min(axis=0)) / np.where(extents > 0, extents, 1)
    return low + (high - low) * scaled + generator.normal(0, 1e-4, embedding.shape)
