"""Sums of scores by cluster, for one- and two-way clustered covariances."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from fastml._data.groups import Grouping, count_rows_by_code, sort_with_indices
from fastml._data.schema.absorbed import drop_unused_levels
from fastml._threading import configure_blas_threads
from fastml.moments.keyed import KeyedRows, KeyedSums
from fastml.regression.inference.scores import Scores

_MAX_SUM_VALUES = 2**22  # more sums than this are computed for some of the clusters at a time


class ClusterProducts(NamedTuple):
    """The sum of ``outer(s, s)`` over the clusters' score sums s, and each way's cluster count.

    For two ways it is the sum for the first, plus the second, minus their intersection.
    """

    products: np.ndarray
    cluster_counts: tuple[int, ...]


def compute_cluster_products(scores: Scores, groupings: list[Grouping]) -> ClusterProducts:
    """Return the products of scores that cover all rows of their clusters."""
    # Idle BLAS threads would spin, and take the cores of the next pass.
    with configure_blas_threads(scores.size, range(256 if scores.X.row_count > 4096 else 0)):
        products = _sum_cluster_products(scores, groupings[0])
        if len(groupings) == 2:
            products += _sum_cluster_products(scores, groupings[1])
            products -= _sum_cluster_products(scores, groupings[0].intersect(groupings[1]))
    return ClusterProducts(products, tuple(_count_clusters(g, scores.weights) for g in groupings))


def _count_clusters(grouping: Grouping, weights: np.ndarray | None) -> int:
    """Return the number of labels that have a row of positive weight."""
    mask = None if weights is None else weights > 0
    counts = count_rows_by_code(grouping.codes, len(grouping.labels), mask)
    return int(np.count_nonzero(counts))


def _sum_cluster_products(scores: Scores, grouping: Grouping) -> np.ndarray:
    codes, cluster_count = grouping.codes, len(grouping.labels)
    width = max(scores.size, scores.X.column_count + 1)
    products = np.zeros((scores.size, scores.size))
    if cluster_count * width <= _MAX_SUM_VALUES and 4 * cluster_count <= max(len(codes), 2**12):
        sums = scores.sum_by_group(codes, cluster_count)
        return sums.T @ sums
    sizes = np.bincount(codes, minlength=cluster_count)
    is_shared, rows = sizes > 1, None
    if 8 * np.count_nonzero(sizes == 1) > len(codes):  # a cluster of one row needs no sum
        mask = is_shared[codes]
        products += scores._replace(multipliers=scores.multipliers * ~mask).sum_outer_products()
        rows, sizes = np.flatnonzero(mask), sizes[is_shared]
        codes = (is_shared.cumsum(dtype=np.int32) - 1)[codes[rows]]
    codes, order = sort_with_indices(codes)
    rows, ends = order if rows is None else rows[order], sizes.cumsum()
    step, start = max(_MAX_SUM_VALUES // 8 // width, 1), 0
    while start < len(rows):
        stop = ends[codes[min(start + step, len(rows)) - 1]]
        first_code = codes[start]
        sums = np.zeros((codes[stop - 1] - first_code + 1, scores.size))
        for first in range(start, stop, 2 * step):  # one cluster may have most of the rows
            span = slice(first, min(first + 2 * step, stop))
            block = scores.select_rows(rows[span])
            sums += block.sum_by_group(codes[span] - first_code, len(sums))
        products += sums.T @ sums
        start = stop
    return products


@dataclass(frozen=True)
class ClusterSums:
    """The score sums of the clusters of some batches, or of their pairs for two ways."""

    sums: KeyedSums

    @classmethod
    def from_scores(cls, scores: Scores, groupings: list[Grouping]) -> "ClusterSums":
        cells = reduce(Grouping.intersect, groupings)
        mask = None if scores.weights is None else scores.weights > 0
        indices = np.flatnonzero(count_rows_by_code(cells.codes, len(cells.labels), mask))
        sums = scores.sum_by_group(cells.codes, len(cells.labels))[indices]
        codes: Sequence[np.ndarray] = [indices]
        if len(groupings) == 2:
            codes = np.divmod(cells.labels[indices], len(groupings[1].labels))
        pairs = zip(groupings, codes, strict=True)
        ways = [drop_unused_levels(Grouping(way.labels, c.astype(np.int32))) for way, c in pairs]
        return cls(KeyedSums((KeyedRows(sums, ways),) if len(sums) else ()))

    def __add__(self, other: "ClusterSums") -> "ClusterSums":
        return ClusterSums(self.sums + other.sums)

    def compute_products(self) -> ClusterProducts:
        sums, groupings = self.sums.combine_pieces()
        products = sums.T @ sums
        if len(groupings) == 2:
            ways = (KeyedRows(sums, [way]).sum_duplicates().values for way in groupings)
            products = sum(totals.T @ totals for totals in ways) - products
        return ClusterProducts(products, tuple(len(grouping.labels) for grouping in groupings))
