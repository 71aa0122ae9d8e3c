"""The number of independent effects.

A dependency gives each level a value, such that the values of each row sum to 0. Two columns have
one for each connected component of their levels. More columns are reduced to two where possible;
otherwise their further dependencies are counted by sampling the null space.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from scipy import sparse

from fastml._data.groups import Grouping
from fastml._data.labels import encode_labels
from fastml._errors import warn_caller

from .levels import LevelSlots, sort_columns
from .system import (
    MAX_DENSE_LEVELS,
    MAX_DIRECT_LEVELS,
    MIN_EIGENVALUE,
    EffectSystem,
    label_components,
)

MAX_SAMPLED_DEPENDENCIES = 1024
_MAX_SAMPLED_VALUES = 2**27  # in the basis of those dependencies
_SAMPLE_ROWS_PER_LEVEL, _MIN_SAMPLE_ROWS = 16, 2048


def compute_rank(
    levels: LevelSlots, system: EffectSystem | None = None, *, is_weighted: bool = False
) -> int:
    """Return the rank of the indicators, all of whose levels occur, from any `system` of them."""
    system = system or EffectSystem(levels.compute_gram(None))
    counts, columns, rank = np.diff(levels.offsets).tolist(), sort_columns(levels.offsets), 0
    if len(columns) > 2 and len(system.scale) <= MAX_DIRECT_LEVELS and not is_weighted:
        return system.compute_dense_rank()
    for (first, second), block in system.gram.pairs.items():
        if block.nnz == counts[first] and {first, second} <= {*columns}:
            columns.remove(second)  # the level of `first` determines that of `second`
    while len(columns) > 2 and _is_independent(levels, columns):
        rank += counts[columns.pop()] - 1
    if len(columns) > 2:
        null_space = _NullSpace(system)
        if null_space.is_spanned_by_tree():  # as is usual, which one solve shows
            return sum(counts) - null_space.tree_count
        groupings = levels.list_groupings()
        return rank + _compute_general_rank([groupings[j] for j in columns])
    if len(columns) == 2:
        rank -= _count_components(system.find_components(*columns))
    return rank + sum(counts[j] for j in columns)


def _count_components(roots: np.ndarray) -> int:
    return int(np.count_nonzero(roots == np.arange(len(roots))))


def _encode_slots(slots: np.ndarray) -> Grouping:
    return Grouping(*encode_labels(slots, len(slots)))


def _is_independent(levels: LevelSlots, columns: list[int]) -> bool:
    """Return True if a sample of rows proves that every dependency is constant in the last column.

    Two rows that differ only in that column give its two levels the same value.
    """
    first, *_, last = columns
    counts, first_slots = np.diff(levels.offsets).tolist(), levels.slots[first]
    sample_size = max(_SAMPLE_ROWS_PER_LEVEL * counts[last], _MIN_SAMPLE_ROWS)
    level_count = sample_size * counts[first] // len(first_slots) + 1
    rows = np.flatnonzero(first_slots < int(levels.offsets[first]) + level_count)
    cells = reduce(Grouping.intersect, (_encode_slots(levels.slots[j, rows]) for j in columns[:-1]))
    codes = levels.slots[last, rows] - int(levels.offsets[last])
    shape = len(cells.labels), counts[last]
    block = sparse.csr_array((np.ones(len(rows)), (cells.codes, codes)), shape)
    return not label_components(block).any()


def _select_rows(groupings: Sequence[Grouping], rows: np.ndarray) -> list[Grouping]:
    return [_encode_slots(grouping.codes[rows]) for grouping in groupings]


def _compute_general_rank(groupings: Sequence[Grouping]) -> int:
    """Return the rank from the unweighted equations, whose zero eigenvalues are well separated."""
    level_counts, rank = [len(grouping.labels) for grouping in groupings], 0
    if sum(level_counts) - max(level_counts) > MAX_DENSE_LEVELS:
        # Duplicate rows add nothing to the rank, and each singleton among the others adds 1.
        cells = reduce(Grouping.intersect, groupings)
        rows = np.empty(len(cells.labels), np.intp)
        rows[cells.codes] = np.arange(len(cells.codes))
        singletons = LevelSlots.from_groupings(_select_rows(groupings, rows)).find_singletons()[0]
        if (rank := len(singletons)) == len(rows):
            return rank
        groupings = _select_rows(groupings, np.delete(rows, singletons))
    system = EffectSystem(LevelSlots.from_groupings(groupings).compute_gram(None))
    if len(system.scale) <= MAX_DENSE_LEVELS:
        return rank + system.compute_dense_rank()
    level_count, row_count = int(system.gram.offsets[-1]), len(groupings[0].codes)
    return rank + min(level_count - _NullSpace(system).count_dimensions(), row_count)


class _NullSpace:
    """The null space of the Schur complement. Its vectors here are unscaled."""

    def __init__(self, system: EffectSystem) -> None:
        self._system, self._rng = system, np.random.default_rng(1)  # not the system's seed
        self._roots = {key: system.find_components(*key) for key in system.gram.pairs}
        self._counts = {key: _count_components(roots) for key, roots in self._roots.items()}
        # The dependencies along a spanning tree of the columns are independent, and Prim's
        # algorithm finds the most. Each edge has its pair of columns, and the one that it adds.
        self._edges, visited = list[tuple[tuple[int, int], int]](), {system.primary}
        for _ in system.spans:
            crossing = [key for key in self._roots if len(visited.intersection(key)) == 1]
            key = max(crossing, key=self._counts.__getitem__)
            self._edges.append((key, key[key[0] in visited]))
            visited.update(key)
        self.tree_count = sum(self._counts[key] for key, _ in self._edges)
        self._is_converged = True

    def _get_row_roots(self, key: tuple[int, int]) -> np.ndarray:
        block = self._system.gram.pairs[key]
        return self._roots[key][block.indices[block.indptr[:-1]]]

    def _add_dependency(self, vector: np.ndarray, key: tuple[int, int], values: np.ndarray) -> None:
        """Add the dependency of two columns, with ``values[root]`` in the second one."""
        spans = self._system.spans
        vector[spans[key[1]]] += values[self._roots[key]]
        if key[0] in spans:
            vector[spans[key[0]]] -= values[self._get_row_roots(key)]

    def _remove_tree_dependencies(self, vector: np.ndarray) -> None:
        """Make `vector` 0 at one level of each component of the tree, from the leaves inwards."""
        for key, column in reversed(self._edges):
            values = -vector[self._system.spans[key[1]]]
            if column == key[0]:
                values[self._get_row_roots(key)] = vector[self._system.spans[column]]
            self._add_dependency(vector, key, values)

    def _sample_pair_dependency(self) -> np.ndarray:
        vector = np.zeros(len(self._system.scale))
        for key, roots in self._roots.items():
            self._add_dependency(vector, key, self._rng.normal(size=len(roots)))
        return vector * self._system.scale.min()

    def _sample_dependency(self) -> np.ndarray:
        vector, is_converged = self._system.sample_null_vector()
        self._is_converged &= is_converged
        return vector * self._system.scale

    def _extend_basis(self, basis: np.ndarray, size: int, sample: Callable[[], np.ndarray]) -> int:
        """Add samples to the first `size` orthonormal, scaled rows of `basis` until one is
        dependent. Return the new size."""
        while size < len(basis):
            self._remove_tree_dependencies(vector := sample())
            vector /= self._system.scale
            for _ in range(2):
                vector -= basis[:size] @ vector @ basis[:size]
            if (norm := np.linalg.norm(vector)) < 1e-9:
                break
            basis[size] = vector = vector / norm
            if vector @ self._system.apply_complement(vector) > MIN_EIGENVALUE:
                break  # only the errors of the solver are left
            size += 1
        return size

    def _count_other_dependencies(self, max_count: int) -> int:
        """Return the number of dependencies besides those of the tree, up to `max_count`."""
        basis, size = np.empty((max_count, len(self._system.scale))), 0
        for sample in self._sample_pair_dependency, self._sample_dependency:  # by cost
            size = self._extend_basis(basis, size, sample)
        return size

    def is_spanned_by_tree(self) -> bool:
        return self._count_other_dependencies(1) == 0 and self._is_converged

    def count_dimensions(self) -> int:
        max_count = min(MAX_SAMPLED_DEPENDENCIES, _MAX_SAMPLED_VALUES // len(self._system.scale))
        if (size := self._count_other_dependencies(max_count)) == max_count:
            warn_caller(
                f"The absorbed columns have {size:,} or more dependencies besides those of pairs "
                "of columns, and no more are counted. The standard errors may be too large."
            )
        return size + self.tree_count
