"""Lloyd's algorithm on cluster sums: convergence, empty clusters and restarts."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from fastml._errors import MagnitudeError
from fastml.pairwise import as_points

from .assignment import ClusterAssignment, ClusterSums, FarthestRows

_TIE_TOLERANCE = 1e-11  # relative difference below which inertias are tied
_VARIANCE_MARGIN = 4  # the factor by which the estimate in `_limit_variance` may be off


class KMeansResult(NamedTuple):
    """The centers, and the labels, cluster weights and inertia that correspond exactly to them.

    `remaining_shift` is 0 after convergence, and else the total squared displacement of the
    centers in the next iteration.
    """

    centers: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    inertia: float
    n_iter: int
    remaining_shift: float


def _count_empty_clusters(sums: ClusterSums) -> int:
    """Return the number of empty clusters, or 0 if the inertia is 0."""
    n_empty = len(sums.table) - int(np.count_nonzero(sums.weights))
    return n_empty if n_empty and sums.inertia else 0


def _relocate_empty_clusters(
    centers: np.ndarray, sums: ClusterSums, farthest_rows: FarthestRows
) -> np.ndarray:
    """Return the cluster means after moving each of `farthest_rows` to an empty cluster."""
    remaining = ClusterSums(sums.table.copy())
    deviations = farthest_rows.points - centers[farthest_rows.labels]
    np.subtract.at(remaining.weights, farthest_rows.labels, farthest_rows.weights)
    np.subtract.at(
        remaining.offsets, farthest_rows.labels, farthest_rows.weights[:, None] * deviations
    )
    remaining.weights[remaining.weights < 1e-9 * sums.weights] = 0
    means = remaining.compute_means(centers)
    means[np.flatnonzero(sums.weights == 0)[: len(deviations)]] = farthest_rows.points
    return means


def _compute_mean_variance(centers: np.ndarray, sums: ClusterSums) -> float:
    """Return the mean column variance, from the scatter within and between clusters."""
    weight = sums.weights.sum()
    normalized_weights, deviations = sums.weights / weight, centers - centers[sums.weights.argmax()]
    deviations -= np.einsum("i,ij", normalized_weights, deviations)
    return (
        sums.inertia / weight + np.einsum("i,ij,ij", normalized_weights, deviations, deviations)
    ) / centers.shape[1]


def _limit_variance(
    variance: float, previous: np.ndarray, centers: np.ndarray, sums: ClusterSums
) -> float:
    """Return `variance`, or a low estimate without outliers and distant clusters that inflate it.

    The estimate comes from the larger of two squared distances. One is from the center that moved
    farthest from `previous` to its nearest neighbor. The other is the weighted lower quartile, over
    clusters, of the mean from their rows to the center of the heaviest.
    """
    moved_center = centers[_sum_row_squares(centers - previous).argmax()]
    neighbor_square = np.sort(_sum_row_squares(centers - moved_center))[:2].max()
    weights = sums.weights.copy()
    squared_distances = sums.cluster_inertias / np.where(weights > 0, weights, np.inf)
    weights[squared_distances.argmax()] = (
        0  # this cluster may contain an outlier among its other rows
    )
    squared_distances += _sum_row_squares(centers - centers[sums.weights.argmax()])
    order = squared_distances.argsort()
    cumulative_weights = weights[order].cumsum()
    quartile = squared_distances[order[cumulative_weights.searchsorted(cumulative_weights[-1] / 4)]]
    estimate = max(quartile, neighbor_square) / centers.shape[1]
    return variance if variance <= _VARIANCE_MARGIN * estimate else estimate / _VARIANCE_MARGIN


def _sum_row_squares(matrix: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", matrix, matrix)


def _update_assignment(
    assignment: ClusterAssignment, centers: np.ndarray, sums: ClusterSums
) -> bool:
    """Update the labels and `sums`. Return True if any weight changed cluster."""
    changes = assignment.reassign(centers)
    sums.table += changes.table
    if np.count_nonzero(canceled_mask := sums.find_canceled_clusters()):
        sums.table[canceled_mask] = assignment.recompute_sums(canceled_mask).table[canceled_mask]
    return changes.has_entries()


def _run_lloyd(
    assignment: ClusterAssignment,
    centers: np.ndarray,
    max_iter: int,
    tol: float,
    dtype: np.dtype,
    verbose: bool,
) -> KMeansResult:
    sums, changed, variance, remaining_shift = assignment.reassign(centers), True, 0.0, 0.0
    if not np.isfinite(sums.table).all():
        raise MagnitudeError.from_value(
            "X, summed by cluster,", np.inf, is_overflow=True, is_weighted=True
        )
    for n_iter in range(1, max_iter + 1):
        if verbose:
            print(f"Iteration {n_iter - 1}, inertia {sums.inertia}.")
        if empty_count := _count_empty_clusters(sums):
            means = _relocate_empty_clusters(
                centers, sums, assignment.find_farthest_rows(empty_count)
            )
            changed = True
        else:
            means = sums.compute_means(centers)
        shift, previous, centers = sums.recenter(centers, means), centers, means
        # Distant initial centers make the first estimate inaccurate, so it is refreshed.
        if tol and (n_iter == 1 or shift <= 4 * tol * variance):
            variance = _compute_mean_variance(centers, sums)
        has_converged = not changed or (
            shift <= tol * variance
            and shift <= tol * _limit_variance(variance, previous, centers, sums)
        )
        changed = _update_assignment(assignment, centers, sums)
        if has_converged and not _count_empty_clusters(sums):
            break
    else:
        if changed:
            remaining_shift = float(_sum_row_squares(sums.compute_means(centers) - centers).sum())
    rounded = as_points(centers.astype(dtype))
    if sums.recenter(centers, rounded):
        _update_assignment(assignment, rounded, sums)
    return KMeansResult(
        rounded, assignment.labels, sums.weights, sums.inertia, n_iter, remaining_shift
    )


def fit_kmeans(
    make_assignment: Callable[[np.ndarray], ClusterAssignment],
    initial_centers: Iterable[np.ndarray],
    *,
    max_iter: int,
    tol: float,
    dtype: np.dtype,
    verbose: bool = False,
) -> KMeansResult:
    """Run Lloyd's algorithm from each of `initial_centers`; return the first of lowest inertia.

    A run converges when no label changes, or the total squared displacement of the centers is at
    most `tol` times the mean column variance, with and without outliers. It continues while an
    empty cluster can be filled. The final centers are rounded to `dtype`.
    """
    runs = (
        _run_lloyd(make_assignment(centers), centers, max_iter, tol, dtype, verbose)
        for centers in initial_centers
    )
    best = next(runs)
    for run in runs:
        if run.inertia < best.inertia * (1 - _TIE_TOLERANCE):
            best = run
    return best
