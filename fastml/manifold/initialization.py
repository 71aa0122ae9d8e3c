"""The random, PCA and given initial embeddings of t-SNE and UMAP."""

from functools import singledispatch

import numpy as np

from fastml._data import as_matrix
from fastml._matrix import (
    DesignMatrix,
)
from fastml.decomposition.pca import pca
from fastml.manifold.classical import compute_classical_spectrum
from fastml.pairwise.sparse_points import Points, SparsePoints

INITIAL_STD = 1e-4
_MAX_INITIAL_STD = 10.0  # forces decay with distance, so a wider initialization converges poorly


def initialize_random(
    n_points: int, n_components: int, random_state: np.random.RandomState
) -> np.ndarray:
    return INITIAL_STD * random_state.standard_normal((n_points, n_components))


def initialize_from_array(embedding: np.ndarray, *, shrink: bool) -> np.ndarray:
    """Return `embedding` with seeded noise in each constant column, whose gradient would be 0."""
    if shrink:
        embedding = embedding / max(embedding.std(axis=0).max() / _MAX_INITIAL_STD, 1)
    noise = initialize_random(len(embedding), embedding.shape[1], np.random.RandomState(0))
    return np.where(np.ptp(embedding, axis=0) == 0, noise, embedding)


def initialize_pca(points: np.ndarray, n_components: int, *, distances: bool = False) -> np.ndarray:
    """Return the scaled PCA scores of `points`, or their classical MDS if they are `distances`."""
    rank = min(n_components, *points.shape)
    if distances:
        scores = compute_classical_spectrum(points, rank).compute_embedding()
    else:
        X = _prepare_points(points)
        rank = min(rank, X.column_count)
        scores = pca(X, rank).transform(X)
    # Seeded noise fills columns that are constant, through low rank or an outlier.
    embedding = initialize_random(len(points), n_components, np.random.RandomState(0)) / 100
    embedding[:, :rank] += scores * (INITIAL_STD / (scores[:, 0].std() or 1))
    return embedding


@singledispatch
def _prepare_points(points: Points) -> DesignMatrix:
    return as_matrix(_impute_means(np.asarray(points)))


@_prepare_points.register
def _select_nonempty_columns(points: SparsePoints) -> DesignMatrix:
    column_indices = points.matrix.find_nonempty_columns()
    return points.matrix if column_indices is None else points.matrix.select_columns(column_indices)


def _impute_means(points: np.ndarray) -> np.ndarray:
    """Return `points` with each NaN replaced by the mean of its column."""
    if not (missing_mask := np.isnan(points)).any():
        return points
    means = np.nansum(points, axis=0) / (~missing_mask).sum(axis=0).clip(1)
    return np.where(missing_mask, means, points)
