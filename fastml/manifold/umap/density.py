"""densMAP, which correlates the local radii of the embedding with those of the input."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fastml import _threading
from fastml._kernels.embedding.density import sum_density_terms
from fastml._kernels.embedding.metrics import BLOCK_SIZE
from fastml.manifold.graph import make_csr_array
from fastml.pairwise import Neighbors

_MIN_SQUARED_RADIUS = 1e-8  # of the embedding, and relative to the median in the input


class DensitySettings(NamedTuple):
    """The weight of the correlation, the final fraction of epochs that use it, and its damping."""

    weight: float
    epoch_fraction: float
    variance_shift: float


def compute_log_radii(graph: csr_array, neighbors: Neighbors, power: int) -> np.ndarray:
    """Return the log of each point's mean distance to the `power`, weighted by its edges.

    Only the edges between `neighbors` count. A point without any gets NaN.
    """
    n, is_finite = graph.shape[0], neighbors.distances < np.inf
    powers = np.where(is_finite, neighbors.distances, 0) ** power
    powers = make_csr_array(powers, neighbors.indices, n)
    powers = powers.maximum(powers.T)
    with np.errstate(invalid="ignore"):
        radii = graph.multiply(powers).sum(axis=1) / graph.multiply(powers > 0).sum(axis=1)
    scale = np.median(powers.data) if powers.nnz else 1.0
    return np.log(radii + _MIN_SQUARED_RADIUS * scale)


class DensityForces:
    """The gradient of the correlation, for the points in the `order` of the alias `tables`."""

    def __init__(
        self,
        graph: csr_array,
        log_radii: np.ndarray,
        settings: DensitySettings,
        order: np.ndarray,
        tables: tuple[np.ndarray, np.ndarray, np.ndarray],
    ) -> None:
        (bounds, _, choices), graph, n = tables, graph[order], len(order)
        rows = np.arange(n).repeat(np.diff(graph.indptr))
        slots = bounds[rows // BLOCK_SIZE] + np.arange(graph.nnz) - graph.indptr[rows]
        weights = np.zeros((bounds[-1], BLOCK_SIZE), np.float32)
        weights[slots, rows % BLOCK_SIZE] = graph.data
        self.edges, self.settings = (bounds, choices, weights), settings
        self.scale = settings.weight * float(graph.data.sum(dtype=float)) / n
        self.mask = np.isfinite(log_radii[order]).astype(np.float32)
        self.count = max(float(self.mask.sum(dtype=float)), 1.0)
        centered = self._center(np.nan_to_num(log_radii[order]))
        std = math.sqrt(np.square(centered).sum() / self.count)
        # Radii that are equal up to rounding have no correlation to preserve.
        self.targets = (centered / std if std > 1e-6 else 0 * centered).astype(np.float32)
        self.task_size = _threading.compute_task_size(
            len(bounds) - 1, 100 * bounds[-1] / len(bounds)
        )
        self.sums: np.ndarray | None = None

    def _center(self, values: np.ndarray) -> np.ndarray:
        return (values - (values * self.mask).sum() / self.count) * self.mask

    def compute_forces(self, coordinates: np.ndarray, curve: tuple[float, float]) -> np.ndarray:
        """Return the gradient at `coordinates`, which have one row per axis.

        One pass gives the gradient and the radii, so it uses the radii of the previous call.
        """
        n, points = (
            len(self.mask),
            np.zeros((len(coordinates) + 2, coordinates.shape[1]), np.float32),
        )
        points[:-2] = coordinates
        if self.sums is None:
            self.sums = np.zeros_like(points)
        else:
            totals = self.sums[-1, :n] + np.float32(1e-20)
            radii = self.sums[-2, :n] / totals + np.float32(_MIN_SQUARED_RADIUS)
            centered = self._center(np.log(radii))
            variance = np.square(centered).sum() / self.count + self.settings.variance_shift + 1e-12
            slope = (centered * self.targets).sum() / self.count / variance
            points[-1, :n] = (self.targets - slope * centered) * (self.scale / math.sqrt(variance))
            points[-1, :n] /= totals
            points[-2, :n] = points[-1, :n] / radii
        task = partial(sum_density_terms, points, self.edges, curve, self.sums)
        _threading.run_tasks(task, len(self.edges[0]) - 1, self.task_size)
        return self.sums[:-2]
