"""The splits of a cross-validation."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from fastml._data import ArrayLike
from fastml._matrix import DesignMatrix, Selection

EMPTY_SPLIT_MESSAGE = "sample_weight is zero in all training or validation rows of a split."


class Split(NamedTuple):
    """The training rows and the validation rows."""

    train: Selection
    test: Selection


@dataclass(frozen=True)
class Folds:
    """Splits of `row_count` rows, in rounds.

    A round is a single `Split`, or a partition: a list of folds, each of which validates the
    fit to the others. A partition is summarized in one pass.
    """

    row_count: int
    rounds: list[Split | list[Selection]]

    @staticmethod
    def make_contiguous(row_count: int, fold_count: int) -> "Folds":
        """Return unshuffled k-fold splits, with the longer folds first."""
        if not 2 <= fold_count <= row_count:
            raise ValueError(
                f"Cannot have number of splits n_splits={fold_count} greater than the number of "
                f"samples: n_samples={row_count}."
            )
        size, remainder = divmod(row_count, fold_count)
        bounds = [k * size + min(k, remainder) for k in range(fold_count + 1)]
        return Folds(row_count, [[slice(*ends) for ends in pairwise(bounds)]])

    @staticmethod
    def make_interleaved(row_count: int, fold_count: int) -> "Folds":
        """Return k-fold splits with row i in fold i mod k."""
        Folds.make_contiguous(row_count, fold_count)  # checks fold_count
        return Folds(row_count, [[slice(k, row_count, fold_count) for k in range(fold_count)]])

    @staticmethod
    def from_splits(row_count: int, splits: Iterable[tuple[ArrayLike, ArrayLike]]) -> "Folds":
        """Convert a splitter's pairs of row indices or masks."""
        rounds: list[Split | list[Selection]] = []
        pending: list[Selection] = []
        is_untested = np.ones(row_count, bool)

        def close_round() -> None:
            if is_untested.any():
                rounds.extend(Split(_compute_complement(test, row_count), test) for test in pending)
            else:
                rounds.append(pending.copy())
            pending.clear()
            is_untested.fill(True)

        for pair in splits:
            train, test = (_as_selection(entry, row_count) for entry in pair)
            is_unused = np.ones(row_count, bool)
            is_unused[train] = is_unused[test] = False
            if _count_selected(train) + _count_selected(test) != row_count or is_unused.any():
                close_round()
                rounds.append(Split(train, test))
                continue
            if not is_untested[test].all():
                close_round()
            pending.append(test)
            is_untested[test] = False
        close_round()
        if not rounds:
            raise ValueError("cv gave no splits; a generator can be used only once.")
        return Folds(row_count, rounds)

    def __len__(self) -> int:
        return sum(1 if isinstance(entry, Split) else len(entry) for entry in self.rounds)

    def __iter__(self) -> Iterator[Split]:
        for k in range(len(self)):
            yield Split(self.get_train_rows(k), self.get_test_rows(k))

    def summarize_splits[Summary](
        self, summarize: Callable[[Selection], Summary]
    ) -> list[tuple[Summary, Summary]]:
        """Return the training and validation summary of each split. A partition is read once."""
        pairs = []
        for entry in self.rounds:
            if isinstance(entry, Split):
                pairs.append((summarize(entry.train), summarize(entry.test)))
            else:
                pairs += pair_folds([summarize(fold) for fold in entry])
        return pairs

    def get_train_rows(self, k: int) -> Selection:
        """Return the training rows of split k."""
        train, test = self._get_split(k)
        return _compute_complement(test, self.row_count) if train is None else train

    def get_test_rows(self, k: int) -> Selection:
        """Return the validation rows of split k."""
        return self._get_split(k)[1]

    def _get_split(self, k: int) -> tuple[Selection | None, Selection]:
        for entry in self.rounds:
            size = 1 if isinstance(entry, Split) else len(entry)
            if k < size:
                return entry if isinstance(entry, Split) else (None, entry[k])
            k -= size
        raise IndexError(k)


def _count_selected(selection: Selection) -> int:
    return selection.stop - selection.start if isinstance(selection, slice) else len(selection)


def _compute_complement(selection: Selection, row_count: int) -> np.ndarray:
    is_unselected = np.ones(row_count, bool)
    is_unselected[selection] = False
    return np.flatnonzero(is_unselected)


def _as_selection(indices: ArrayLike, row_count: int) -> Selection:
    """Validate row `indices`, and return them as a slice if they are consecutive."""
    row_indices = np.asarray(indices)
    if row_indices.dtype == bool and row_indices.shape == (row_count,):
        row_indices = np.flatnonzero(row_indices)
    if not row_indices.size:
        raise ValueError("cv gave a split with no training rows or no validation rows.")
    if (
        row_indices.ndim != 1
        or row_indices.dtype.kind not in "iu"
        or row_indices.min() < -row_count
        or row_indices.max() >= row_count
    ):
        raise ValueError(f"cv must give arrays of row indices below {row_count}, got {indices!r}.")
    first, last = int(row_indices[0]), int(row_indices[-1])
    if (
        first >= 0
        and last - first == len(row_indices) - 1
        and (row_indices[1:] > row_indices[:-1]).all()
    ):
        return slice(first, last + 1)
    return row_indices.astype(np.intp, copy=False)


def select_weighted_rows(
    X: DesignMatrix, weights: np.ndarray | None, selection: Selection
) -> tuple[DesignMatrix, np.ndarray | None]:
    """Return `X.gather_rows(selection)` and the weights of those rows."""
    selected_weights = None if weights is None else np.ascontiguousarray(weights[selection])
    return X.gather_rows(selection), selected_weights


def pair_folds[Summary](folds: Sequence[Summary]) -> list[tuple[Summary, Summary]]:
    """Return each fold after the sum of all others. Subtraction would lose accuracy."""
    prefixes, suffixes = list(accumulate(folds[:-1])), list(accumulate(folds[:0:-1]))[::-1]
    trains = [suffixes[0], *map(operator.add, prefixes, suffixes[1:]), prefixes[-1]]
    return list(zip(trains, folds, strict=True))
