"""The neighbors that t-SNE requires of each point."""

import math

import numpy as np
from scipy.sparse import csr_array

from fastml.manifold.graph import find_stored_neighbors
from fastml.pairwise import Neighbors


def find_graph_neighbors(
    graph: csr_array, k: int, perplexity: float, *, exclude_self: bool
) -> Neighbors:
    """Return the k smallest distances stored in each row of `graph`, padded with infinity."""
    neighbors, entry_counts = find_stored_neighbors(graph, k, exclude_self=exclude_self)
    if entry_counts.min() < (
        required_count := min(math.ceil(perplexity), graph.shape[1] - exclude_self)
    ):
        raise ValueError(
            f"A perplexity of {perplexity:g} needs {required_count} neighbors per row, and is "
            f"best with {k}, but row {entry_counts.argmin()} of the graph has {entry_counts.min()}."
        )
    return neighbors


def require_finite_neighbor(neighbors: Neighbors) -> None:
    """Raise `ValueError` if a point has no neighbor at a finite distance."""
    if len(isolated_rows := np.flatnonzero(neighbors.distances[:, 0] == np.inf)):
        raise ValueError(
            f"The metric gives row {isolated_rows[0]} of X no finite distance to any other."
        )
