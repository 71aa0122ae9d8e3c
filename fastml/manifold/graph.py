"""Building, symmetrizing and connecting neighbor graphs.

A graph is a CSR array of distances with one row per query. An explicit zero is an edge between
duplicate rows.
"""

import warnings

import numpy as np
from scipy.sparse import csr_array, sparray, spmatrix
from scipy.sparse.csgraph import connected_components

from fastml import _threading
from fastml._data import require_memory
from fastml._errors import MagnitudeError
from fastml.pairwise import Metric, NeighborIndex, Neighbors
from fastml.pairwise.matrices import get_query_block_size
from fastml.pairwise.sparse_points import Points

EDGE_BYTES = 80  # peak memory per edge in `symmetrize_graph`


def as_graph(X: sparray | spmatrix) -> csr_array:
    """Return a validated CSR copy of the sparse distance matrix X."""
    if X.ndim != 2 or not min(X.shape) or X.dtype.kind not in "biuf":
        raise ValueError(f"X must be a matrix of distances, got {X.dtype} of shape {X.shape}.")
    graph = csr_array(X, dtype=np.float64, copy=True)
    graph.check_format(full_check=True)
    graph.sum_duplicates()
    validate_distances(graph.data)
    return graph


def validate_distances(distances: np.ndarray) -> None:
    if not (valid_mask := (distances >= 0) & (distances < 1e145)).all():
        if 0 < (value := distances[~valid_mask][0]) < np.inf:
            raise MagnitudeError.from_value("X, in a distance,", value, is_overflow=True)
        raise ValueError(f"Distances must not be negative, NaN or infinite, but X gives {value:g}.")


def find_stored_neighbors(
    graph: csr_array, k: int, *, exclude_self: bool
) -> tuple[Neighbors, np.ndarray]:
    """Return the k smallest distances of each row, padded with infinity, and its entry count."""
    m = graph.shape[0]
    row_indices = np.repeat(np.arange(m), np.diff(graph.indptr))
    entry_indices = (
        np.flatnonzero(graph.indices != row_indices)
        if exclude_self
        else np.arange(len(row_indices))
    )
    entry_counts = np.bincount(row_indices[entry_indices], minlength=m)
    k = min(k, int(entry_counts.max()))
    neighbors = Neighbors(np.full((m, k), np.inf), np.zeros((m, k), np.int64))
    starts = entry_counts.cumsum() - entry_counts
    for entry_count in np.unique(entry_counts):  # rows of equal length are sorted together
        selected_rows = np.flatnonzero(entry_counts == entry_count)
        entries = entry_indices[starts[selected_rows, None] + np.arange(entry_count)]
        entries = np.take_along_axis(entries, graph.data[entries].argsort(kind="stable")[:, :k], 1)
        neighbors.distances[selected_rows, :entry_count] = graph.data[entries]
        neighbors.indices[selected_rows, :entry_count] = graph.indices[entries]
    return neighbors, entry_counts


def find_graph_edges(index: NeighborIndex, k: int, queries: Points | csr_array | None) -> Neighbors:
    """Do ``index.find_nearest``, also where the queries or the points are a sparse graph."""
    graph = index.validate_queries(queries)
    if not isinstance(graph, csr_array):
        return index.find_nearest(k, queries)
    neighbors, entry_counts = find_stored_neighbors(graph, k, exclude_self=queries is None)
    if entry_counts.min() < k:
        raise ValueError(
            f"{k} neighbors per samples are required, but row {entry_counts.argmin()} of X stores "
            f"only {entry_counts.min()}."
        )
    return neighbors


def make_csr_array(values: np.ndarray, columns: np.ndarray, column_count: int) -> csr_array:
    """Return the matrix whose row i has ``values[i]`` in the columns ``columns[i]``."""
    m, k = values.shape
    return csr_array((values.ravel(), columns.ravel(), np.arange(m + 1) * k), (m, column_count))


def symmetrize_graph(graph: csr_array) -> csr_array:
    """Return `graph` with each edge in both directions, at the smaller of its two distances."""
    # SciPy's arithmetic drops explicit zeros, so merge the edge indices instead of the distances.
    edge_indices = csr_array(
        (np.arange(1.0, graph.nnz + 1), graph.indices, graph.indptr), graph.shape
    )
    merged, distances = edge_indices + 1j * edge_indices.T, np.r_[np.inf, graph.data]
    min_distances = np.minimum(
        distances[merged.data.real.astype(int)], distances[merged.data.imag.astype(int)]
    )
    return csr_array((min_distances, merged.indices, merged.indptr), graph.shape)


def connect_components(graph: csr_array, metric: Metric, points: np.ndarray) -> csr_array:
    """Return `graph` with an edge between the closest points of each two connected components."""
    component_count, labels = connected_components(graph, directed=False)
    if component_count == 1:
        return graph
    require_memory(
        EDGE_BYTES * component_count**2,
        f"bridging {component_count:,} connected components",
        "raise n_neighbors",
    )
    warnings.warn(
        f"The neighbor graph has {component_count} connected components, so they were "
        "bridged at their closest points. Raise n_neighbors or radius to avoid that.",
        stacklevel=2,
    )
    edges = graph.tocoo()
    distances, *endpoints = np.hstack(
        [[edges.data, *edges.coords], *_find_bridges(metric, points, labels)]
    )
    return csr_array((distances, np.array(endpoints, int)), graph.shape)


def _find_bridges(metric: Metric, points: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Return for each component the distances and endpoints of its edges to larger components."""
    order = np.lexsort((labels, -np.bincount(labels)[labels]))
    boundaries = np.flatnonzero(np.diff(labels[order], prepend=-1, append=-1))
    fill_distances = None if metric.name == "precomputed" else metric.make_fill(points[order])

    def find_closest_pairs(component: int) -> np.ndarray:
        starts, target_count = boundaries[:component], boundaries[component]
        members = order[target_count : boundaries[component + 1]]

        def search_block(start: int, stop: int) -> np.ndarray:
            queries = members[start:stop]
            if fill_distances is None:
                distances = points[np.ix_(queries, order[:target_count])]
            else:
                fill_distances(
                    points[queries],
                    target_count,
                    distances := np.empty((len(queries), target_count)),
                )
            target_distances = distances.min(axis=0)
            min_distances = np.minimum.reduceat(target_distances, starts)
            ties = np.flatnonzero(
                target_distances == min_distances.repeat(np.diff(boundaries[: component + 1]))
            )
            targets = ties[ties.searchsorted(starts)]
            return np.array(
                [min_distances, queries[distances[:, targets].argmin(axis=0)], order[targets]]
            )

        block_size = get_query_block_size(len(members), points[:target_count])
        return _threading.run_tasks(
            search_block, len(members), block_size, lambda a, b: np.where(b[0] < a[0], b, a)
        )

    return [find_closest_pairs(component) for component in range(1, len(boundaries) - 1)]
