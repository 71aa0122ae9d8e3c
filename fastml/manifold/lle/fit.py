"""Fitting a locally linear embedding, and transforming new points."""

import numpy as np

from fastml._data import require_memory
from fastml.pairwise import NeighborIndex

from .local import (
    compute_barycenters,
    make_modified_cost_matrix,
    make_residual_matrix,
    make_tangent_cost_matrix,
)
from .null_space import (
    LLEResult,
    count_closed_groups,
    minimize_quadratic_form,
    minimize_residuals,
    repeat_rows,
)

METHODS = ("standard", "modified", "hessian", "ltsa")


def fit_lle(
    index: NeighborIndex,
    k: int,
    n_components: int,
    *,
    method: str,
    reg: float,
    modified_tol: float,
    verbose: bool,
) -> LLEResult:
    """Embed the points of `index` in `n_components` dimensions, using k Euclidean neighbors."""
    points, (n, n_features) = index.points, index.points.shape
    if k >= n:
        raise ValueError(
            f"Expected n_neighbors < n_samples, but n_samples = {n}, n_neighbors = {k}."
        )
    if n_components > min(n_features, n - 1):
        raise ValueError(
            "The output dimension must be less than or equal to input dimension: "
            f"n_components = {n_components} must be at most n_features = {n_features}, "
            f"and less than n_samples = {n}."
        )
    min_neighbors = {
        "modified": n_components,
        "hessian": n_components * (n_components + 3) // 2 + 1,
        "ltsa": n_components + 2,
    }
    if k < min_neighbors.get(method, 1):
        requirements = {
            "modified": "modified LLE requires n_neighbors >= n_components",
            "hessian": "for method='hessian', n_neighbors must be greater than "
            "[n_components * (n_components + 3) / 2]",
            "ltsa": "method='ltsa' requires n_neighbors >= n_components + 2",
        }
        raise ValueError(
            f"{requirements[method]}: with n_components = {n_components}, n_neighbors must be "
            f"at least {min_neighbors[method]}, got {k}."
        )
    bytes_per_neighbor = 80 + (0 if method == "standard" else 32 * min(k, n_features))
    require_memory(
        n * k * bytes_per_neighbor, f"{k:,} neighbors of {n:,} points", "lower n_neighbors"
    )
    distances, neighbors = index.find_nearest(k)
    if not distances[:, 0].all() and count_closed_groups(neighbors) > 1:
        # Duplicates fill each other's neighborhoods, so only the distinct rows are embedded.
        distinct_points, inverse = np.unique(points, axis=0, return_inverse=True)
        if max(k, n_components) < len(distinct_points) < n:
            embedding = fit_lle(
                NeighborIndex(index.metric, distinct_points),
                k,
                n_components,
                method=method,
                reg=reg,
                modified_tol=modified_tol,
                verbose=verbose,
            )
            return repeat_rows(embedding, inverse)
    if method == "standard":
        residual_matrix = make_residual_matrix(
            compute_barycenters(points, points, neighbors, reg), neighbors
        )
        return minimize_residuals(residual_matrix, n_components, verbose)
    if method == "modified":
        cost_matrix = make_modified_cost_matrix(points, neighbors, n_components, reg, modified_tol)
    else:
        cost_matrix = make_tangent_cost_matrix(points, neighbors, n_components)
    return minimize_quadratic_form(cost_matrix, n_components, verbose)


def transform_lle(
    queries: np.ndarray, index: NeighborIndex, coordinates: np.ndarray, k: int, reg: float
) -> np.ndarray:
    """Return the barycenter-weighted mean of the `coordinates` of each query's k neighbors."""
    neighbors = index.find_nearest(k, queries).indices
    weights = compute_barycenters(queries, index.points, neighbors, reg)
    return np.einsum("ik,ikc->ic", weights, coordinates[neighbors])
