"""The Newey-West sum of scores.

With Bartlett's weights ``1 - lag / (L + 1)``, it is the sum of ``outer(s, s) / (L + 1)`` over the
sums s of all windows of L + 1 consecutive scores. So its cost does not depend on L.
"""

from dataclasses import dataclass

import numpy as np

from fastml import _threading
from fastml._kernels.linear.group_sums import sum_windows
from fastml.regression.inference.scores import Scores, list_score_blocks


@dataclass(frozen=True)
class WindowSums:
    """The `products` of the windows within consecutive rows, and their first and last `lag_count`
    scores. ``a + b`` appends the rows of b."""

    lag_count: int
    products: np.ndarray
    head: np.ndarray
    tail: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray, lag_count: int) -> "WindowSums":
        head, tail = rows[:lag_count].copy(), rows[max(len(rows) - lag_count, 0) :].copy()
        sums = np.empty((max(len(rows) - lag_count, 0), rows.shape[1]))
        if len(sums):
            sum_windows(rows, sums)
        return cls(lag_count, sums.T @ sums, head, tail)

    @classmethod
    def from_scores(cls, scores: Scores, lag_count: int) -> "WindowSums":
        blocks = list_score_blocks(scores.X.row_count, scores.size, 4 * lag_count)

        def reduce_block(index: int, _stop: int) -> "WindowSums":
            with _threading.limit_to_one_thread():
                return cls.from_rows(scores.compute_rows(*blocks[index]), lag_count)

        if len(blocks) == 1:
            return cls.from_rows(scores.compute_rows(*blocks[0]), lag_count)
        with _threading.limit_blas_threads():
            return _threading.run_tasks(reduce_block, len(blocks), 1, cls.__add__)

    def __add__(self, later: "WindowSums") -> "WindowSums":
        lag_count = self.lag_count
        boundary = WindowSums.from_rows(np.concatenate([self.tail, later.head]), lag_count)
        return WindowSums(
            lag_count,
            self.products + boundary.products + later.products,
            self.head if len(self.head) == lag_count else boundary.head,
            later.tail if len(later.tail) == lag_count else boundary.tail,
        )

    def compute_products(self) -> np.ndarray:
        """Return the Newey-West sum, which includes the windows that overlap either end."""
        zeros = np.zeros((self.lag_count, len(self.products)))
        padding = WindowSums(self.lag_count, np.zeros_like(self.products), zeros, zeros)
        return (padding + self + padding).products / (self.lag_count + 1)
