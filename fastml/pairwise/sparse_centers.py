"""Distances from sparse rows to a few dense centers, and the nearest center of each row."""

import numpy as np

from fastml._kernels.cpu import VECTOR_BYTES
from fastml._kernels.kmeans.cluster_sums import OFFSET
from fastml._kernels.sparse import distances
from fastml._matrix import (
    CSRArrays,
    SparseMatrix,
)


def _pack_centers(X: SparseMatrix, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Return `centers` packed for the kernels, their norms, and the nanoseconds per row."""
    padded_count = len(centers) + -len(centers) % (VECTOR_BYTES // 8)
    packed_centers, norms = np.empty((X.shape[1], padded_count)), np.empty((3, padded_count))
    distances.prepare_centers(centers, packed_centers, norms)
    return packed_centers, norms, padded_count * (2 + 0.4 * X.entries_per_row)


def compute_sparse_squared_distances(X: SparseMatrix, centers: np.ndarray) -> np.ndarray:
    """Return the squared distance from each row to each center."""
    packed_centers, norms, row_ns = _pack_centers(X, centers)
    out = np.empty((X.shape[0], packed_centers.shape[1]))
    X.canonicalize_indices().map_entries(
        lambda entries, selection: distances.fill_squared_distances(
            entries, packed_centers, norms, out[selection]
        ),
        row_ns,
    )
    return out[:, : len(centers)]


def fill_sparse_center_distances(X: SparseMatrix, centers: np.ndarray, out: np.ndarray) -> bool:
    """Write the distances to `out`, and return True if all are finite."""
    return bool(np.sqrt(compute_sparse_squared_distances(X, centers), out=out).max() < np.inf)


def assign_sparse_rows(
    X: SparseMatrix,
    centers: np.ndarray,
    labels: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray],
    weights: np.ndarray | None,
    with_sums: bool,
    nearest_distances: np.ndarray,
    _expected_fraction: float,
) -> tuple[np.ndarray, float]:
    """Run `assign_labels`. Return the change in the sums, and the row count or NaN on overflow."""
    packed_centers, norms, row_ns = _pack_centers(X, centers)
    X, (expiry, drift) = X.canonicalize_indices(), bounds
    if not len(expiry):
        labels[:], expiry, drift = -1, np.empty(len(labels)), np.zeros(len(centers))
    previous_labels, squared_distances = labels.copy(), np.zeros((len(labels), 2))

    def update_block(entries: CSRArrays, selection: slice) -> None:
        distances.update_labels(
            entries,
            packed_centers,
            norms,
            labels[selection],
            expiry[selection],
            drift,
            squared_distances[selection],
        )

    X.map_entries(update_block, row_ns)
    sums = np.zeros((len(centers) * with_sums, OFFSET + X.shape[1]))
    if with_sums:
        entered = np.flatnonzero(labels != previous_labels)
        departed = entered[previous_labels[entered] >= 0]
        clusters = np.append(labels[entered], previous_labels[departed])
        order = clusters.astype(np.min_scalar_type(len(centers))).argsort(kind="stable")
        selection, departure_mask = np.append(entered, departed)[order], order >= len(entered)
        signed_weights = (1.0 - 2 * departure_mask) * (1 if weights is None else weights[selection])
        moved_distances = np.where(
            departure_mask, squared_distances[selection, 1], squared_distances[selection, 0]
        )
        distances.add_reassigned_rows(
            X.entries, selection, clusters[order], signed_weights, moved_distances, centers, sums
        )
    nearest_distances[:] = squared_distances[: len(nearest_distances), 0]
    return sums, X.row_count if squared_distances[:, 0].max() < np.inf else np.nan
