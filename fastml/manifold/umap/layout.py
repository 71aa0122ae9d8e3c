"""The layout of a fuzzy graph, by stochastic gradient descent with negative sampling."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fastml import _threading
from fastml._kernels.embedding.layout import build_alias_tables, run_epoch
from fastml._kernels.embedding.metrics import BLOCK_SIZE
from fastml._kernels.scheduling import run_sum

from .density import DensityForces, DensitySettings
from .output_metrics import OutputMetric, make_output_metric

_GOLDEN_RATIO = (5**0.5 - 1) / 2
_METRIC_COST = 5  # relative to the Euclidean metric


class LayoutSettings(NamedTuple):
    """The similarity ``1 / (1 + a * distance**(2 * b))``, and the parameters of the descent."""

    a: float
    b: float
    repulsion_strength: float
    negative_sample_rate: int
    learning_rate: float
    metric_name: str | Callable[..., Any] = "euclidean"
    metric_options: Mapping[str, Any] | None = None

    @property
    def is_euclidean(self) -> bool:
        return self.metric_name in ("euclidean", "l2")

    def make_metric(self, n_components: int) -> OutputMetric:
        return make_output_metric(self.metric_name, self.metric_options or {}, n_components)


@lru_cache(16)
def fit_similarity_curve(spread: float, min_dist: float) -> tuple[float, float]:
    """Return the a and b whose similarity best fits ``exp(-max(d - min_dist, 0) / spread)``."""
    from scipy.optimize import curve_fit  # slow to import

    distances = np.linspace(0, 3, 300)  # in units of `spread`
    similarities = np.exp(-(distances - min_dist / spread).clip(0))
    a, b = curve_fit(lambda d, a, b: 1 / (1 + a * d ** (2 * b)), distances, similarities)[0]
    return float(a / spread ** (2 * b)), float(b)


class Layout:
    """The coordinates of the rows of `graph`, which start from `initial`.

    Its columns are the same points, or else those of the embedding `fixed`. Each row's result then
    depends on no other row. An epoch samples each edge with the probability of its weight.
    `step_scales` multiplies the step size of each row.
    """

    def __init__(
        self,
        graph: csr_array,
        initial: np.ndarray,
        settings: LayoutSettings,
        seed: int,
        fixed: np.ndarray | None = None,
        step_scales: np.ndarray | float = 1.0,
    ) -> None:
        self.graph, self.settings, self.seed = graph, settings, seed
        (n, axis_count), degrees = initial.shape, graph.sum(axis=1)
        self.metric = settings.make_metric(axis_count)
        block_starts = np.arange(0, n, BLOCK_SIZE)
        if fixed is None:  # the points of a block take equally many steps, so group similar degrees
            order = np.argsort(-degrees)
            blocks = order[: n - n % BLOCK_SIZE].reshape(-1, BLOCK_SIZE)
            # A low-discrepancy order of the blocks gives all tasks a similar cost.
            blocks[:] = blocks[(np.arange(len(blocks)) * _GOLDEN_RATIO % 1).argsort().argsort()]
            positions = np.empty(n, np.int32)
            positions[order] = np.arange(n)
            step_counts = np.ceil(degrees[order[block_starts]]).astype(np.int64)
        else:
            order, positions = np.arange(n), np.arange(len(fixed), dtype=np.int32)
            step_count = math.ceil(math.log2(np.diff(graph.indptr).max() + 1))
            step_counts = np.full(len(block_starts), step_count)
        self.order, self.step_counts, self.target_count = order, step_counts, len(positions)
        self.tables = _make_alias_tables(graph, order, positions)
        column_count = (len(block_starts) + 1) * BLOCK_SIZE
        self.rates = np.zeros(column_count, np.float32)
        self.rates[:n] = (degrees * step_scales)[order] / step_counts.clip(1).repeat(BLOCK_SIZE)[:n]
        self.wrapped_columns = np.arange(n, column_count) % n
        columns = np.r_[order, order[self.wrapped_columns]]
        self.current = np.ascontiguousarray(initial[columns].T, np.float32)
        self.updated = self.current.copy()
        self.fixed = None if fixed is None else np.array(fixed.T, np.float32, order="C")

    def get_embedding(self) -> np.ndarray:
        """Return the float32 coordinates."""
        embedding = np.empty((len(self.order), len(self.current)), np.float32)
        embedding[self.order] = self.current[:, : len(self.order)].T
        return embedding

    def optimize(
        self,
        epoch_count: int,
        callback: Callable[[int], object] = lambda completed_count: None,
        density: tuple[np.ndarray, DensitySettings] | None = None,
    ) -> np.ndarray:
        """Run the epochs, and return the coordinates. `density` has the log radii for densMAP."""
        (a, b, repulsion, negative_count, learning_rate, *_), n = self.settings, len(self.order)
        block_count, is_fit = len(self.step_counts), self.fixed is None
        point_ns = self.step_counts.mean() * (negative_count + 2) * (1 + 0.5 * len(self.current))
        address = 0 if self.settings.is_euclidean else self.metric.get_address()
        metric = address, self.metric.options, self.metric.definition.is_nonnegative
        point_ns *= _METRIC_COST if address else 1
        forces = density and DensityForces(self.graph, *density, self.order, self.tables)
        for epoch in range(epoch_count):
            # Quadratic decay has the mean of a linear one, but leaves less sampling noise.
            step_size = 1.5 * learning_rate * (1 - epoch / epoch_count) ** 2
            # In a fit, each edge is stored twice, and both entries attract both endpoints.
            # Half that attraction would push new points out of their clusters on a crowded sphere.
            parameters = a, b, 2.0 if is_fit or address else 1.0, repulsion, step_size
            arguments = (
                *(self.current, self.current if is_fit else self.fixed, self.target_count),
                *(self.tables, self.step_counts, self.rates, parameters, negative_count),
                *(metric, is_fit, self.seed, epoch, self.updated),
            )
            run_sum(partial(run_epoch, arguments), block_count * BLOCK_SIZE, point_ns)
            self.metric.raise_callback_error()
            if forces and epoch + 1 > (1 - forces.settings.epoch_fraction) * epoch_count:
                self.updated += step_size * forces.compute_forces(self.updated, (a, b))
            self.updated[:, n:] = self.updated[:, self.wrapped_columns]
            self.current, self.updated = self.updated, self.current
            callback(epoch + 1)
        return self.get_embedding()


def _make_alias_tables(
    graph: csr_array, order: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    n, indptr = len(order), graph.indptr.astype(np.int64)
    slot_counts = np.maximum.reduceat(np.diff(indptr)[order], np.arange(0, n, BLOCK_SIZE))
    bounds = np.r_[0, slot_counts.clip(1).cumsum()]
    thresholds = np.ones((bounds[-1], BLOCK_SIZE), np.float32)
    tables = bounds, thresholds, np.zeros((bounds[-1], 2, BLOCK_SIZE), np.int32)
    arrays = indptr, graph.indices.astype(np.int32, copy=False), graph.data
    task_size = _threading.compute_task_size(n, 15 * graph.nnz / n, multiple=BLOCK_SIZE)
    _threading.run_tasks(
        partial(build_alias_tables, arrays, order, positions, tables), n, task_size
    )
    return tables
