"""Sums of rows by key, which merge across batches that have different keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastml._data import require_memory
from fastml._data.groups import Grouping
from fastml._data.schema.absorbed import drop_unused_levels, encode_levels
from fastml._matrix import DenseMatrix
from fastml._matrix.passes.groups import compute_group_sums


class KeyedRows(NamedTuple):
    """Row i of `values` has a key of one label from each of the `groupings`."""

    values: np.ndarray
    groupings: Sequence[Grouping]

    def sum_duplicates(self) -> "KeyedRows":
        """Return the sum of the rows of each key. Every label must be used."""
        keys, *others = self.groupings
        for grouping in others:
            keys = keys.intersect(grouping)
        n, d = self.values.shape
        rows = np.empty(len(keys.labels), np.intp)
        rows[keys.codes] = np.arange(n)
        sums = np.empty((len(rows), 0))
        if d:
            matrix = DenseMatrix([self.values])
            sums = compute_group_sums(matrix, np.ones(n), np.zeros(d), keys.codes, len(rows))[0]
        return KeyedRows(sums, [Grouping(labels, codes[rows]) for labels, codes in self.groupings])


@dataclass(frozen=True)
class KeyedSums:
    """``a + b`` sums equal keys once the rows have doubled, so the time is linear in the number
    of batches, and the memory in the number of distinct keys."""

    pieces: tuple[KeyedRows, ...]

    @classmethod
    def from_rows(cls, values: np.ndarray, groupings: Sequence[Grouping]) -> "KeyedSums":
        used = [*map(drop_unused_levels, groupings)]
        return cls((KeyedRows(values, used).sum_duplicates(),))

    def __add__(self, other: "KeyedSums") -> "KeyedSums":
        merged = KeyedSums(self.pieces + other.pieces)
        sizes = [len(piece.values) for piece in merged.pieces]
        return (
            merged
            if sum(sizes) <= 2 * max(sizes, default=0)
            else KeyedSums((merged.combine_pieces(),))
        )

    def combine_pieces(self) -> KeyedRows:
        """Return a row for each key. The labels of several pieces are as from `encode_levels`."""
        if len(self.pieces) == 1:
            return self.pieces[0]
        blocks, groupings = zip(*self.pieces, strict=True)
        row_count = sum(map(len, blocks))
        description = f"the sums of {row_count:,} groups of rows"
        require_memory(24 * row_count * blocks[0].shape[1], description, "use fewer groups")
        joined = [*map(_concatenate_groupings, zip(*groupings, strict=True))]
        return KeyedRows(np.concatenate(blocks), joined).sum_duplicates()


def _concatenate_groupings(groupings: Sequence[Grouping]) -> Grouping:
    """Concatenate without converting numbers to strings, or rounding large integers."""
    arrays = [grouping.labels for grouping in groupings]
    is_uniform = len({array.dtype.kind for array in arrays}) == 1
    joined = np.concatenate(arrays, dtype=None if is_uniform else object)
    labels, indices = encode_levels(joined)
    index_maps = np.split(indices, np.cumsum([*map(len, arrays[:-1])]))
    pairs = zip(index_maps, groupings, strict=True)
    return Grouping(labels, np.concatenate([indices.take(old.codes) for indices, old in pairs]))
