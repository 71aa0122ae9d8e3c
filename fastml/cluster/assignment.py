"""The passes of k-means over X. They return per-cluster sums, which merge by addition."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastml._kernels.kmeans.cluster_sums import (
    ENTERED_WEIGHT,
    INERTIA,
    OFFSET,
    WEIGHT,
    mark_canceled_sums,
    move_to_means,
    recenter_sums,
)
from fastml._kernels.kmeans.lloyd import add_drift
from fastml._matrix import DesignMatrix
from fastml._matrix.weights import fill_weights
from fastml.pairwise.centers import DistanceBounds, assign_labels, compute_nearest_squared_distances


@dataclass
class ClusterSums:
    """The weight, inertia and weighted sum of ``x - center`` of each cluster.

    Sums about the same centers can be added. Centering avoids cancellation with large offsets.
    """

    table: np.ndarray

    def __add__(self, other: "ClusterSums") -> "ClusterSums":
        return ClusterSums(self.table + other.table)

    @property
    def weights(self) -> np.ndarray:
        return self.table[:, WEIGHT]

    @property
    def inertia(self) -> float:
        return float(self.cluster_inertias.sum())

    @property
    def cluster_inertias(self) -> np.ndarray:
        return self.table[:, INERTIA]

    @property
    def offsets(self) -> np.ndarray:
        return self.table[:, OFFSET:]

    def has_entries(self) -> bool:
        """Return True if any weight entered a cluster."""
        return bool(np.count_nonzero(self.table[:, ENTERED_WEIGHT]))

    def find_canceled_clusters(self) -> np.ndarray:
        """Return the mask of clusters with cancellation, as after an outlier enters and leaves."""
        mask = np.empty(len(self.table), bool)
        mark_canceled_sums(self.table, mask)
        return mask

    def compute_means(self, centers: np.ndarray) -> np.ndarray:
        """Return the mean of each cluster, or its center if its weight is 0."""
        means = centers.copy()
        move_to_means(self.table, means)
        return means

    def recenter(self, old_centers: np.ndarray, new_centers: np.ndarray) -> float:
        """Shift the sums to `new_centers`, and return the total squared displacement."""
        return recenter_sums(self.table, old_centers, new_centers)


class FarthestRows(NamedTuple):
    """The rows farthest from their centers, in descending order of distance."""

    squared_distances: np.ndarray
    points: np.ndarray
    weights: np.ndarray
    labels: np.ndarray


def make_writable(weights: np.ndarray | None) -> np.ndarray | None:
    """Copy read-only `weights`, which would need another Numba specialization."""
    return weights if weights is None or weights.flags.writeable else weights.copy()


def compute_cluster_sums(
    X: DesignMatrix, weights: np.ndarray | None, centers: np.ndarray
) -> ClusterSums:
    """Assign each row of X to its nearest center, and return the cluster sums."""
    labels = np.full(X.row_count, -1, np.int32)
    return ClusterSums(
        assign_labels(X, centers, labels, weights=make_writable(weights), with_sums=True)[0]
    )


class ClusterAssignment:
    """The labels of the rows of X, with distance bounds that let most rows skip reassignment."""

    def __init__(self, X: DesignMatrix, weights: np.ndarray | None, centers: np.ndarray) -> None:
        self._X, self._weights, self._centers = X, make_writable(weights), centers
        self.labels = np.full(X.row_count, -1, np.int32)
        self._bounds = DistanceBounds(np.zeros(X.row_count), np.zeros(len(centers)))
        self._recomputed_fraction = 1.0

    def reassign(self, centers: np.ndarray) -> ClusterSums:
        """Assign each row to its nearest center. Return the change in the sums about `centers`."""
        add_drift(self._centers, centers, self._bounds.drift)
        self._centers = centers
        changes, self._recomputed_fraction = assign_labels(
            self._X,
            centers,
            self.labels,
            self._bounds,
            self._weights,
            with_sums=True,
            expected_fraction=self._recomputed_fraction,
        )
        return ClusterSums(changes)

    def recompute_sums(self, cluster_mask: np.ndarray) -> ClusterSums:
        """Return the sums of the clusters in `cluster_mask`, recomputed from their rows."""
        members = cluster_mask.take(self.labels).nonzero()
        self.labels[members], self._bounds.expiry[members] = -1, 0
        return self.reassign(self._centers)

    def find_farthest_rows(self, max_count: int) -> FarthestRows:
        """Return at most `max_count` rows, all of positive weight and distance."""
        squared_distances = compute_nearest_squared_distances(self._X, self._centers)
        weights = fill_weights(self._weights, len(squared_distances))
        squared_distances[weights == 0] = 0
        row_indices = np.flatnonzero(
            squared_distances >= np.partition(squared_distances, -max_count)[-max_count]
        )
        row_indices = row_indices[
            np.argsort(-squared_distances[row_indices], kind="stable")[:max_count]
        ]
        row_indices = row_indices[squared_distances[row_indices] > 0]
        return FarthestRows(
            squared_distances[row_indices],
            self._X.copy_rows(row_indices),
            weights[row_indices],
            self.labels[row_indices],
        )
