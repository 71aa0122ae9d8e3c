"""k-means iterations and seeding on a `RepeatableSource`."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from fastml._data.inputs import require_weight
from fastml._data.sources import Batch, RepeatableSource
from fastml._matrix import (
    DenseMatrix,
)
from fastml.cluster.assignment import make_writable
from fastml.pairwise import as_points
from fastml.pairwise.centers import DistanceBounds, compute_nearest_squared_distances

from .assignment import ClusterAssignment, ClusterSums, FarthestRows, compute_cluster_sums
from .kmeans import fit_kmeans
from .seeding import seed_kmeans_plus_plus

_ROUNDS, _OVERSAMPLING = 5, 2  # k-means|| draws _OVERSAMPLING * k candidates per round
_RESTARTS = 3  # k-means runs on the candidates


@dataclass
class _SmallestKeys:
    """The `max_count` entries with the smallest keys, `columns[0]`. Ties keep the earlier entry."""

    max_count: int
    columns: list[np.ndarray]

    def __add__(self, other: "_SmallestKeys") -> "_SmallestKeys":
        merged = [np.concatenate(pair) for pair in zip(self.columns, other.columns, strict=True)]
        order = np.argsort(merged[0], kind="stable")[: self.max_count]
        return _SmallestKeys(self.max_count, [column[order] for column in merged])


class _PartitionAssignment(ClusterAssignment):
    """A `ClusterAssignment` of one partition, stored between tasks without its rows."""

    def attach_batch(self, batch: Batch) -> "_PartitionAssignment":
        """Return a copy attached to `batch`. Dask may rerun a task on the same input."""
        attached = copy.copy(self)
        attached.labels = self.labels.copy()
        attached._bounds = DistanceBounds(*map(np.copy, self._bounds))
        attached._X, attached._weights = batch.X, make_writable(batch.read_weights())
        return attached

    def detach_batch(self) -> "_PartitionAssignment":
        del self._X, self._weights
        return self

    def __sizeof__(self) -> int:  # for Dask, which moves and spills by size
        return self.labels.nbytes + self._bounds.expiry.nbytes

    def find_farthest_keys(self, max_count: int) -> _SmallestKeys:
        squared_distances, *other_columns = self.find_farthest_rows(
            min(max_count, len(self.labels))
        )
        return _SmallestKeys(max_count, [-squared_distances, *other_columns])


def _run_on_partition[Result](
    initial_centers: np.ndarray,
    call: Callable[[_PartitionAssignment], Result],
    batch: Batch,
    state: _PartitionAssignment | None,
) -> tuple[Result, _PartitionAssignment]:
    assignment = (
        state.attach_batch(batch)
        if state
        else _PartitionAssignment(batch.X, batch.read_weights(), initial_centers)
    )
    return call(assignment), assignment.detach_batch()


class DistributedAssignment:
    """The `ClusterAssignment` interface over all batches. The source holds labels and bounds."""

    labels = None

    def __init__(self, source: RepeatableSource, centers: np.ndarray) -> None:
        self._source, self._initial_centers = source, centers
        self._states: Any = None

    def reassign(self, centers: np.ndarray) -> ClusterSums:
        is_first, sums = self._states is None, self._call_on_partitions("reassign", centers)
        if is_first:
            require_weight(sums.weights.any())
        return sums

    def recompute_sums(self, cluster_mask: np.ndarray) -> ClusterSums:
        return self._call_on_partitions("recompute_sums", cluster_mask)

    def find_farthest_rows(self, max_count: int) -> FarthestRows:
        keys, *other_columns = self._call_on_partitions("find_farthest_keys", max_count).columns
        return FarthestRows(-keys, *other_columns)

    def _call_on_partitions(self, method: str, argument: np.ndarray | int) -> Any:
        step = partial(_run_on_partition, self._initial_centers, methodcaller(method, argument))
        statistics, self._states = self._source.map_batches(step, self._states)
        return copy.deepcopy(statistics.summary)  # with one partition, Dask owns this object


def _sample_batch(
    max_count: int, seed: int, batch: Batch, rates: np.ndarray | float = 1.0
) -> _SmallestKeys:
    """Sample rows without replacement, in proportion to their weights times `rates`.

    The rows with the smallest exponential keys are selected. A row's key depends on its index, not
    on the partitioning.
    """
    stream, weights = np.random.PCG64(seed).advance(batch.start), batch.read_weights()
    with np.errstate(all="ignore"):  # a rate of 0 gives an infinite key
        keys = -np.log1p(-np.random.Generator(stream).random(batch.X.row_count))
        keys /= rates if weights is None else rates * weights
    row_indices = np.argpartition(keys, min(max_count, len(keys)) - 1)[:max_count]
    row_indices = row_indices[np.argsort(keys[row_indices])]
    row_indices = row_indices[np.isfinite(keys[row_indices])]
    return _SmallestKeys(max_count, [keys[row_indices], batch.X.copy_finite_rows(row_indices)])


def _sample_by_distance(
    max_count: int, seed: int, new_candidates: np.ndarray, batch: Batch, state: np.ndarray | None
) -> tuple[_SmallestKeys, np.ndarray]:
    """Sample by the squared distance to the nearest candidate, which is the returned state."""
    squared_distances = compute_nearest_squared_distances(batch.X, new_candidates)
    if state is not None:
        np.minimum(squared_distances, state, out=squared_distances)
    return _sample_batch(max_count, seed, batch, squared_distances), squared_distances


def _compute_cell_sums(candidates: np.ndarray, batch: Batch) -> ClusterSums:
    return compute_cluster_sums(batch.X, batch.read_weights(), candidates)


def _sample_by_weight(
    source: RepeatableSource, max_count: int, random_state: np.random.RandomState
) -> np.ndarray:
    points = source.reduce_batches(
        partial(_sample_batch, max_count, random_state.randint(2**31 - 1))
    ).summary.columns[1]
    require_weight(len(points))
    return points


def sample_distributed_rows(
    source: RepeatableSource, k: int, random_state: np.random.RandomState
) -> np.ndarray:
    """Run `sample_random_rows` in one pass over `source`."""
    points = _sample_by_weight(source, k, random_state)
    return np.resize(points, (k, points.shape[1]))


def seed_kmeans_parallel(
    source: RepeatableSource, k: int, random_state: np.random.RandomState
) -> np.ndarray:
    """Seed by k-means||: sample candidates, weight them by cluster size, and cluster them."""
    max_count, squared_distances = _OVERSAMPLING * k, None
    rounds = [_sample_by_weight(source, max_count, random_state)]
    while len(rounds) < _ROUNDS and len(rounds[-1]):
        step = partial(
            _sample_by_distance, max_count, random_state.randint(2**31 - 1), as_points(rounds[-1])
        )
        sample, squared_distances = source.map_batches(step, squared_distances)
        rounds.append(sample.summary.columns[1])
    candidates = as_points(np.concatenate(rounds))
    if len(candidates) <= k:
        return np.resize(candidates, (k, candidates.shape[1]))
    cells = source.reduce_batches(partial(_compute_cell_sums, candidates)).summary
    X, weights = DenseMatrix([cells.compute_means(candidates)]), cells.weights.copy()
    initial_centers = (
        as_points(seed_kmeans_plus_plus(X, weights, k, random_state)) for _ in range(_RESTARTS)
    )
    make_assignment = partial(ClusterAssignment, X, weights)
    return fit_kmeans(make_assignment, initial_centers, max_iter=100, tol=0, dtype=X.dtype).centers
