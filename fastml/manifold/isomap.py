"""Isomap: classical MDS of the shortest-path distances in a neighbor graph."""

import operator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fastml import _threading
from fastml._data import require_memory
from fastml._kernels.graphs.shortest_paths import extend_paths
from fastml._linalg.eigen import Eigenpairs, complete_basis, compute_signs
from fastml._matrix import (
    ComputedColumns,
    DenseMatrix,
    Selection,
)
from fastml.pairwise import CenteredSpectrum

from .classical import compute_classical_spectrum
from .geodesics import compute_geodesics
from .progress import track_progress

_BLOCK_CELLS = 2**16
# Triangulation subtracts squared distances. Above this ratio of a point's distance to the extent
# of the landmarks, their rounding error is a significant fraction of its coordinates.
_MAX_DISTANCE_RATIO = 1e12


class GeodesicMap(NamedTuple):
    """Maps a point at distances d from the landmarks to ``(-d²/2 - means) @ axes``.

    `distances` has shape (n_samples, n_landmarks). In an exact fit, every point is a landmark.
    """

    distances: np.ndarray
    landmarks: np.ndarray
    means: np.ndarray
    axes: np.ndarray

    def transform(self, edges: csr_array, dtype: np.dtype) -> np.ndarray:
        """Return the coordinates of new points, given their `edges` to the fitted points."""
        graph = edges.indptr.astype(np.int64), edges.indices.astype(np.int64), edges.data
        n, m = edges.shape[0], len(self.means)
        # In this order, queries that share neighbors read cached rows of `distances`.
        order = self.distances[edges.indices[edges.indptr[:-1]], 0].argsort(kind="stable")

        def compute_inner_products(selection: Selection) -> np.ndarray:
            block = np.empty((len(order[selection]), m))
            extend_paths(graph, order[selection], self.distances, block)
            return block

        inner_products = DenseMatrix(
            [ComputedColumns(compute_inner_products, (n, m), row_ns=m * (1 + 0.5 * edges.nnz / n))]
        )
        out = np.empty((n, self.axes.shape[1]), dtype)
        out[order] = inner_products.compute_product(self.axes, shift=self.means, dtype=dtype)
        return out

    def compute_error(self, embedding: np.ndarray) -> float:
        """Return the RMS of the double-centered -d²/2 minus the inner products of `embedding`.

        The residuals are summed directly, to avoid cancellation when the error is small.
        """
        n, m = self.distances.shape
        scale = -2 * self.means.min() or 1.0  # keeps fourth powers within float64 range
        left = np.column_stack([embedding, np.ones(n)])
        right = -2 * np.vstack([left[self.landmarks, :-1].T, self.means])

        def sum_squared_residuals(start: int, stop: int) -> float:
            block = np.square(self.distances[start:stop], dtype=float)
            block -= left[start:stop] @ right
            block -= block.mean(axis=1, keepdims=True)
            block *= 1 / scale
            return float(np.vdot(block, block))

        with _threading.limit_blas_threads():
            sum_of_squares = _threading.run_tasks(
                sum_squared_residuals, n, _BLOCK_CELLS // m + 1, operator.add
            )
        return float(scale / 2 * np.sqrt(sum_of_squares / (n * m)))


def require_isomap_memory(n: int, n_landmarks: int, dtype: np.dtype) -> None:
    """Raise if the distances, computed in float64 and stored as `dtype`, exceed the memory."""
    byte_count = n * (n_landmarks * (8 if dtype.itemsize == 8 else 12) + 2000)
    remedy = "set n_landmarks" if n_landmarks == n else "lower n_landmarks"
    require_memory(byte_count, f"a {n:,} x {n_landmarks:,} matrix of geodesic distances", remedy)


def fit_isomap(
    graph: csr_array, n_components: int, landmarks: np.ndarray, *, verbose: bool = False
) -> tuple[Eigenpairs, GeodesicMap]:
    """Return the leading eigenpairs for a connected, undirected `graph`, and the fitted map.

    `landmarks` holds ascending row indices. Negative eigenvalues are returned as 0.
    """
    with track_progress("Shortest paths", len(landmarks), "point", verbose) as report_progress:
        distances = compute_geodesics(graph, landmarks, report_progress)
    if len(landmarks) == len(distances):
        spectrum = compute_classical_spectrum(distances, n_components)
        means, axes = spectrum.means, spectrum.compute_axes()
        eigenpairs = Eigenpairs(spectrum.values.clip(0), spectrum.vectors)
    else:
        eigenpairs, means, axes = _triangulate_points(
            distances, compute_classical_spectrum(distances[landmarks], n_components)
        )
    return eigenpairs, GeodesicMap(distances, landmarks, means, axes)


def _triangulate_points(
    distances: np.ndarray, spectrum: CenteredSpectrum
) -> tuple[Eigenpairs, np.ndarray, np.ndarray]:
    """Embed all points from their landmark distances, and rotate to their principal axes."""
    (n, m), rank = distances.shape, np.count_nonzero(spectrum.values > 0)

    def sum_squared_distances(start: int, stop: int) -> np.ndarray:
        return np.einsum("ij,ij->j", distances[start:stop], distances[start:stop])

    means = _threading.run_tasks(
        sum_squared_distances, n, _threading.compute_task_size(n, m), operator.add
    ) / (-2 * n)
    extent = np.sqrt(-2 * spectrum.means.min())
    if rank and np.sqrt(-2 * n * means.min()) > _MAX_DISTANCE_RATIO * extent:
        raise ValueError(
            f"Row {distances[:, 0].argmax()} of X is {distances.max():.3g} from landmarks that are "
            f"about {extent:.3g} apart, too far to triangulate in float64. Remove the outlier, or "
            "set n_landmarks=None."
        )
    coordinates = spectrum._replace(means=means).project(DenseMatrix([distances]))
    with _threading.limit_blas_threads():
        vectors, singular_values, rotation = np.linalg.svd(
            coordinates[:, :rank], full_matrices=False
        )
        vectors = complete_basis(vectors.T, len(spectrum.values)).T
    signs = compute_signs(vectors)
    axes = spectrum.compute_axes()
    values = np.zeros(len(spectrum.values))
    axes[:, :rank], values[:rank] = axes[:, :rank] @ rotation.T * signs[:rank], singular_values**2
    return Eigenpairs(values, vectors * signs), means, axes
