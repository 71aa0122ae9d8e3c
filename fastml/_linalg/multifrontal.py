"""Multifrontal sparse LU and LDLᵀ factorization, with BLAS on the dense fronts.

There is no row pivoting, and a near-zero pivot is replaced by a minimum value. The factor of an
indefinite matrix can therefore be inexact: use it to precondition an iteration that checks its own
residuals. Independent subtrees and fronts are tasks, in the factorization and in each solve.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import sparse

from fastml import _threading
from fastml._kernels.graphs import fronts
from fastml._kernels.graphs.fronts import LANES

from .elimination import EliminationPlan
from .spectrum import EPS

_TILE_ROWS, _TILE_COLUMNS = 192, 768
_THREADED_PRODUCTS = 8e6
_SUBTREE_COUNT, _MIN_SUBTREE_NS, _MAX_SUBTREE_NS = 64, 1e6, 2e7
_WINDOW_SIZE = 2**25  # entries of the Schur complements that are computed out of postorder
_SOLVE_ENTRY_NS = 1.0


def estimate_factor_bytes(plan: EliminationPlan, symmetric: bool) -> int:
    """Return a bound on the peak memory of `SparseFactor`, in bytes."""
    complement_sizes = ((plan.sizes - plan.pivot_counts) ** 2).tolist()
    stack_size = peak_size = 0
    for front, size in enumerate(complement_sizes):
        peak_size = max(peak_size, stack_size + size)
        stack_size += size - sum(complement_sizes[child] for child in plan.list_children(front))
    peak_size = min(peak_size + _WINDOW_SIZE, sum(complement_sizes))
    return int(plan.pivot_counts @ plan.sizes + peak_size) * (8 if symmetric else 16)


def _schedule_fronts(plan: EliminationPlan) -> list[np.ndarray]:
    """Return stages of independent ranges of fronts, each a small subtree or one other front.

    Only the fronts in one window of the postorder share stages, which bounds the memory.
    """
    cumulative_costs = np.append(0, plan.costs.cumsum())
    cumulative_sizes = np.append(0, ((plan.sizes - plan.pivot_counts) ** 2).cumsum())
    max_cost = min(max(cumulative_costs[-1] / _SUBTREE_COUNT, _MIN_SUBTREE_NS), _MAX_SUBTREE_NS)
    is_small = cumulative_costs[1:] - cumulative_costs[plan.first_descendants] <= max_cost
    starts, ranges = np.where(is_small, plan.first_descendants, np.arange(len(is_small))), []
    stop = len(starts)
    while stop:
        ranges.append((int(starts[stop - 1]), stop))
        stop = ranges[-1][0]
    stages: list[list[tuple[int, int]]] = []
    stage_indices: dict[int, int] = {}
    first_stage = window_start = 0
    for start, stop in reversed(ranges):
        if cumulative_sizes[stop] - cumulative_sizes[window_start] > _WINDOW_SIZE:
            first_stage, window_start = len(stages), start
        children = [] if is_small[stop - 1] else plan.list_children(start)
        index = max([first_stage, *(stage_indices[child] + 1 for child in children)])
        stage_indices[stop - 1] = index
        if index == len(stages):
            stages.append([])
        stages[index].append((start, stop))
    return [np.array(stage) for stage in stages]


class SparseFactor:
    """The factorization of `matrix` by `plan`.

    `report_progress` is called with the cost of each completed range of fronts.
    """

    def __init__(
        self,
        matrix: sparse.csr_array,
        plan: EliminationPlan,
        symmetric: bool,
        report_progress: Callable[[float], object] = lambda cost: None,
    ) -> None:
        self._order, self._side_count = plan.order, 1 if symmetric else 2
        self._positions = np.empty_like(plan.order)
        self._positions[plan.order] = np.arange(len(plan.order))
        rows = _get_csr_arrays(matrix)
        sides = rows, rows if symmetric else _get_csr_arrays(matrix.T.tocsr())
        entries, costs = (sides, plan.order, self._positions), plan.costs.astype(int)
        offsets = np.append(0, (self._side_count * plan.pivot_counts * plan.sizes).cumsum())
        self._tree = tree = (
            *(plan.bounds, plan.unknowns, plan.pivot_counts, offsets),
            *(plan.first_descendants, np.empty_like(plan.unknowns)),
        )
        self._values = values = np.zeros(offsets[-1] + fronts.PADDING)
        min_pivot = EPS * abs(matrix.diagonal()).max()
        complements: dict[int, np.ndarray] = {}  # by front, until its parent adds it

        def factor_front(front: int) -> np.ndarray:
            pivot_count, local_indices = int(plan.pivot_counts[front]), np.empty_like(plan.order)
            panel = values[offsets[front] : offsets[front + 1]]
            panel = panel.reshape(self._side_count, pivot_count, -1)
            border = panel[:, :, pivot_count:]
            out = np.zeros((self._side_count, border.shape[2], border.shape[2]))
            fronts.add_entries(tree, front, entries, local_indices, panel)
            for child in plan.list_children(front):
                terms = complements.pop(child)
                fronts.add_schur_complement(tree, child, terms, local_indices, panel, out)
            _eliminate_pivots(panel, 0, pivot_count, min_pivot)
            _apply_schur_update(out, border, panel[0].diagonal())
            return out

        def factor_range(stage: np.ndarray, index: int, _stop: int) -> None:
            start, stop = stage[index].tolist()
            root, cost = stop - 1, int(costs[start:stop].sum())
            if start == plan.first_descendants[root] and cost <= _MAX_SUBTREE_NS:
                complements[root] = fronts.factor_subtree(
                    tree, root, entries, self._side_count, min_pivot, values
                )
            else:
                complements[root] = factor_front(root)
            report_progress(cost)

        self._stages = []
        for stage in _schedule_fronts(plan):
            _threading.run_tasks(partial(factor_range, stage), len(stage), 1)
            entry_count = np.diff(offsets[stage]).mean() / self._side_count
            task_size = _threading.compute_task_size(len(stage), _SOLVE_ENTRY_NS * entry_count)
            self._stages.append((stage, task_size))

    def solve(self, vectors: np.ndarray, *, transposed: bool = False) -> np.ndarray:
        """Apply the inverse of the matrix, or of its transpose, to each row of `vectors`."""
        last_side, n = self._side_count - 1, len(self._order)
        forward, backward = (0, last_side) if transposed else (last_side, 0)
        result = np.empty_like(vectors)

        def solve_block(start: int, stop: int) -> None:
            x, updates = np.zeros((n, LANES)), np.empty((len(self._tree[1]) - n, LANES))
            x[:, : stop - start] = vectors[start:stop].take(self._order, axis=1).T
            self._substitute(forward, False, x, updates)
            self._substitute(backward, True, x, updates)
            result[start:stop, self._order] = x[:, : stop - start].T

        _threading.run_tasks(solve_block, len(vectors), LANES)
        return result

    def _substitute(self, side: int, backward: bool, x: np.ndarray, updates: np.ndarray) -> None:
        def solve_ranges(stage: np.ndarray, start: int, stop: int) -> None:
            ranges = stage[start:stop]
            fronts.solve_triangular(self._tree, self._values, side, backward, ranges, x, updates)

        for stage, task_size in reversed(self._stages) if backward else self._stages:
            _threading.run_tasks(partial(solve_ranges, stage), len(stage), task_size)


def _get_csr_arrays(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64), matrix.data


def _eliminate_pivots(panel: np.ndarray, start: int, stop: int, min_pivot: float) -> None:
    if stop - start <= fronts.PIVOT_BLOCK_SIZE:
        fronts.eliminate_rows(panel, start, stop, min_pivot)
        return
    middle = (start + stop) // 2
    _eliminate_pivots(panel, start, middle, min_pivot)
    pivots = panel[0].diagonal()[start:middle]
    _apply_schur_update(panel[:, middle:stop, middle:], panel[:, start:middle, middle:], pivots)
    _eliminate_pivots(panel, middle, stop, min_pivot)


def _apply_schur_update(target: np.ndarray, pivot_rows: np.ndarray, pivots: np.ndarray) -> None:
    """Eliminate `pivot_rows` from `target`. Entries below the diagonal may be skipped."""
    _, row_count, column_count = target.shape
    tiles = [
        (slice(top, min(top + _TILE_ROWS, row_count)), slice(left, left + _TILE_COLUMNS))
        for top in range(0, row_count, _TILE_ROWS)
        for left in range(top, column_count, _TILE_COLUMNS)
    ]

    def update_tiles(start: int, stop: int) -> None:
        for row_slice, column_slice in tiles[start:stop]:
            multipliers = pivot_rows[::-1, :, row_slice] / pivots[:, None]
            target[:, row_slice, column_slice] -= multipliers.mT @ pivot_rows[:, :, column_slice]

    use_threads = target.size * len(pivots) > _THREADED_PRODUCTS
    _threading.run_tasks(update_tiles, len(tiles), 1 if use_threads else len(tiles))
