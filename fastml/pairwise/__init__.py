"""Distances, kernel matrices and nearest neighbors, computed a block at a time."""

from .centered import CenteredSpectrum, compute_centered_spectrum, require_symmetric
from .kernels import Kernel
from .matrices import compute_pairwise_matrix, make_lazy_pairwise_matrix
from .metrics import Metric, as_points
from .neighbors import NeighborIndex, find_nearest_neighbors
from .searches import Neighbors

__all__ = [
    "CenteredSpectrum",
    "Kernel",
    "Metric",
    "NeighborIndex",
    "Neighbors",
    "as_points",
    "compute_centered_spectrum",
    "compute_pairwise_matrix",
    "find_nearest_neighbors",
    "make_lazy_pairwise_matrix",
    "require_symmetric",
]
