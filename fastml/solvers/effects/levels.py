"""The levels of each row, and the passes that sum the rows by level and by pair of levels."""

import operator
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fastml import _threading
from fastml._data.groups import Grouping
from fastml._kernels.linear import effects as kernels
from fastml._matrix import DesignMatrix, compute_row_norms, make_readonly

_BLOCK_VALUES = 2**17  # a block of columns stays in the L2 cache
_MIN_ROWS_PER_TOTAL = 4
_MIN_TASK_COUNT = 16
MIN_PARTITIONED_ROWS = 2**19  # fewer rows are sorted within the cache


class LevelGram(NamedTuple):
    """The Gram matrix of the indicators: its diagonal, and its block for each pair of columns.

    The columns of each pair are in the order of `sort_columns`.
    """

    offsets: np.ndarray
    level_weights: np.ndarray
    pairs: dict[tuple[int, int], sparse.csr_array]


def sort_columns(offsets: np.ndarray) -> list[int]:
    """Return the indices of the columns by decreasing level count."""
    return np.argsort(-np.diff(offsets), stable=True).tolist()


def _compute_table_task_size(row_count: int, row_ns: float, table_size: int) -> int:
    """Return the rows of a task that fills its own table, which must cost less than the rows."""
    max_task_count = max(row_count // (_MIN_ROWS_PER_TOTAL * table_size), 1)
    return max(_threading.compute_task_size(row_count, row_ns), -(-row_count // max_task_count))


class LevelSlots(NamedTuple):
    """The (k, n) `slots` number all levels consecutively; column j starts at ``offsets[j]``."""

    slots: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_codes(cls, codes: Sequence[np.ndarray], level_counts: Sequence[int]) -> "LevelSlots":
        offsets, n = np.cumsum([0, *level_counts]), len(codes[0])
        slots = np.empty((len(codes), n), np.int32)

        def add_offsets(start: int, stop: int) -> None:
            for j, offset in enumerate(offsets[:-1].astype(np.int32)):
                np.add(codes[j][start:stop], offset, out=slots[j, start:stop])

        _threading.run_tasks(add_offsets, n, _threading.compute_task_size(n, 0.5 * len(codes)))
        return cls(slots, offsets)

    @classmethod
    def from_groupings(cls, groupings: Sequence[Grouping]) -> "LevelSlots":
        labels, codes = zip(*groupings, strict=True)
        return cls.from_codes(codes, [*map(len, labels)])

    def list_groupings(self) -> list[Grouping]:
        """Return each column, with its codes as labels."""
        counts, offsets = np.diff(self.offsets).tolist(), self.offsets.tolist()
        return [Grouping(np.arange(counts[j]), s - offsets[j]) for j, s in enumerate(self.slots)]

    def find_singletons(
        self, is_removable: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that are alone in a level, once other such rows are removed, and the
        mask of the slots that have no other row."""
        (k, n), slot_count = self.slots.shape, int(self.offsets[-1])

        def sum_states(start: int, stop: int) -> np.ndarray:
            # A level's sum of row indices is the index of its last remaining row.
            kernels.add_level_states(
                self.slots, start, stop, out := np.zeros((slot_count, 2), np.int64)
            )
            return out

        task_size = _compute_table_task_size(n, 1.5 * k, slot_count)
        states = _threading.run_tasks(sum_states, n, task_size, operator.iadd)
        rows = kernels.remove_singletons(self.slots, make_readonly(is_removable, bool), states)
        return rows, states[:, 0] == 0

    def is_nested(self, column: int, clusters: np.ndarray, mask: np.ndarray | None = None) -> bool:
        """Return True if the rows in `mask` of each level of `column` share their int32 cluster."""
        slots, (offset, end) = self.slots[column], self.offsets[column : column + 2].tolist()
        clusters, mask = make_readonly(clusters, np.int32), make_readonly(mask, bool)

        def record_rows(start: int, stop: int) -> np.ndarray | None:
            span, out = slice(start, stop), np.full(end - offset, -1, np.int32)
            is_nested = kernels.record_clusters(
                slots[span], offset, clusters[span], mask[span], out
            )
            return out if is_nested else None

        task_size = _compute_table_task_size(len(slots), 1.0, end - offset)
        return _threading.run_tasks(record_rows, len(slots), task_size, _merge_clusters) is not None

    def sum_columns(
        self, X: DesignMatrix, origin: np.ndarray, weights: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted sum of each column of ``X - origin`` in each slot, as a row, and the
        weighted norm of that column."""
        (n, d), slot_count = X.shape, int(self.offsets[-1])
        kernel_weights, value_ns = make_readonly(weights), 1 + len(self.slots)
        task_size = _compute_table_task_size(n, d * value_ns, slot_count)
        sums, norms = np.empty((d, slot_count)), np.empty(d)

        def sum_column_range(first: int, last: int) -> None:
            matrix, step = X.slice_columns(first, last), max(_BLOCK_VALUES // (last - first), 1)

            @np.errstate(all="ignore")  # the caller checks the norms
            def sum_rows(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
                totals, lengths = np.zeros((last - first, slot_count)), np.zeros(last - first)
                for row in range(start, stop, step):
                    block = matrix.slice_rows(row, end := min(row + step, stop))
                    columns = block.copy_transposed(origin[first:last])
                    kernels.add_level_sums(self.slots, row, kernel_weights, columns, totals)
                    if weights is not None:
                        columns *= np.sqrt(weights[row:end])
                    lengths = np.hypot(lengths, compute_row_norms(columns))
                return totals, lengths

            span = slice(first, last)
            sums[span], norms[span] = _threading.run_tasks(sum_rows, n, task_size, _merge_sums)

        has_row_tasks = n >= _MIN_TASK_COUNT * task_size
        column_task_size = d if has_row_tasks else _threading.compute_task_size(d, n * value_ns)
        _threading.run_tasks(sum_column_range, d, column_task_size)
        return sums, norms

    def compute_gram(self, weights: np.ndarray | None) -> LevelGram:
        """Return the weighted Gram matrix of the indicators. `weights` must be positive."""
        order, kernel_weights = sort_columns(self.offsets), make_readonly(weights)
        keys = list(combinations(order, 2))
        if not keys:
            totals = np.bincount(self.slots[0], weights, self.offsets[-1]).astype(np.float64)
            return LevelGram(self.offsets, totals, {})
        blocks = _threading.run_tasks(
            lambda start, stop: [self._sum_pairs(*key, kernel_weights) for key in keys[start:stop]],
            len(keys),
            _threading.compute_task_size(len(keys), 5 * self.slots.shape[1]),
            operator.add,
        )
        pairs, totals_by_column = dict(zip(keys, blocks, strict=True)), []
        for j in range(len(order)):
            key = min((key for key in keys if j in key), key=lambda key: pairs[key].nnz)
            block = pairs[key] if key[0] == j else pairs[key].T
            totals_by_column.append(block @ np.ones(block.shape[1]))
        return LevelGram(self.offsets, np.concatenate(totals_by_column), pairs)

    def _sum_pairs(self, first: int, second: int, weights: np.ndarray) -> sparse.csr_array:
        rows, columns, n = self.slots[first], self.slots[second], self.slots.shape[1]
        row_offset, column_offset = self.offsets[[first, second]].tolist()
        row_count, column_count = shape = tuple(np.diff(self.offsets)[[first, second]].tolist())
        if _MIN_ROWS_PER_TOTAL * (size := row_count * column_count) <= n:

            def sum_table(start: int, stop: int) -> np.ndarray:
                arrays = rows[start:stop], columns[start:stop], weights[start:stop]
                kernels.add_pair_weights(*arrays, row_offset, column_offset, out := np.zeros(shape))
                return out

            task_size = _compute_table_task_size(n, 2, size)
            return sparse.csr_array(_threading.run_tasks(sum_table, n, task_size, operator.iadd))

        # Each task sums the rows of a bucket of 2**bit_count levels of the first column.
        bit_count, bounds = row_count.bit_length(), [0, n]
        if n >= MIN_PARTITIONED_ROWS:
            task_size = _threading.compute_task_size(n, 5, setup_ns=column_count)
            bit_count = (row_count * task_size // n).bit_length()
            buckets = row_offset, bit_count, ((row_count - 1) >> bit_count) + 1
            (rows, columns), weights, bounds = _partition_rows(rows, columns, weights, *buckets)

        def sum_bucket(index: int, _stop: int) -> list[sparse.csr_array]:
            span, level = slice(*bounds[index : index + 2]), index << bit_count
            block_shape = min(1 << bit_count, row_count - level), column_count
            arrays = rows[span], columns[span], weights[span], row_offset + level, column_offset
            return [
                sparse.csr_array(kernels.sum_level_pairs(*arrays, block_shape)[::-1], block_shape)
            ]

        blocks = _threading.run_tasks(sum_bucket, len(bounds) - 1, 1, operator.iadd)
        return sparse.vstack(blocks, "csr") if len(blocks) > 1 else blocks[0]


def _merge_clusters(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray | None:
    if first is None or second is None or ((first != second) & ((first | second) >= 0)).any():
        return None
    return np.maximum(first, second)


@np.errstate(all="ignore")
def _merge_sums(
    total: tuple[np.ndarray, np.ndarray], other: tuple[np.ndarray, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    return np.add(total[0], other[0], out=total[0]), np.hypot(total[1], other[1])


def _partition_rows(
    rows: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    offset: int,
    bit_count: int,
    bucket_count: int,
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Return both slots and the weights in stable order of bucket, and the buckets' bounds."""
    n, size = len(rows), _threading.compute_task_size(len(rows), 2)
    counts = np.zeros((-(-n // size), bucket_count), np.int64)
    out_slots, out_weights = np.empty((2, n), np.int32), np.empty(len(weights))

    def count_rows(start: int, stop: int) -> None:
        task_counts = np.zeros(bucket_count, np.int64)  # rows of `counts` share cache lines
        kernels.count_buckets(rows[start:stop], offset, bit_count, task_counts)
        counts[start // size] = task_counts

    def move_rows(start: int, stop: int) -> None:
        arrays = rows[start:stop], columns[start:stop], weights[start:stop], offset, bit_count
        kernels.move_to_buckets(*arrays, starts[start // size].copy(), out_slots, out_weights)

    _threading.run_tasks(count_rows, n, size)
    starts = counts.T.cumsum().reshape(bucket_count, -1).T - counts
    _threading.run_tasks(move_rows, n, size)
    return out_slots, make_readonly(out_weights), [*starts[0].tolist(), n]
