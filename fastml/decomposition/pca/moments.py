"""Principal axes from `Moments`.

If one pass is too inaccurate, `compute_projected_gram` recomputes ``basis.T @ scatter @ basis``
from a second pass or from a triangular factor.
"""

from typing import NamedTuple

import numpy as np

from fastml._errors import MagnitudeError
from fastml._linalg.block_lanczos import CONVERGED, StoppingRule, find_matrix_eigenpairs
from fastml._linalg.eigen import (
    Eigenpairs,
    compute_dense_eigenpairs,
    is_partial_solve_cheaper,
)
from fastml._linalg.eigen_refinement import (
    FLOAT32_TOLERANCE,
    compute_refinement_threshold,
    insert_zero_rows,
    refine_eigenpairs_with_noise,
    refine_small_eigenpairs,
    select_submatrix,
)
from fastml._linalg.rounding import compute_relative_rounding, find_varying_columns
from fastml._linalg.row_space import compute_graded_svd
from fastml._linalg.spectrum import ProjectedGramFunction
from fastml._threading import configure_blas_threads
from fastml.decomposition.pca.dimension import count_components_for_fraction
from fastml.moments import Moments

type ComponentRequest = int | float | str  # a count, a fraction of the variance, or "mle"

_MAX_GRADED_ERROR = 1e-10  # limit on a large column's rounding error, relative to a small column


class PrincipalAxes(NamedTuple):
    """The nonzero singular values and axes of the centered X that a request needs."""

    singular_values: np.ndarray
    directions: np.ndarray  # one per row
    residual_norm: float  # Frobenius norm of the unexplained part of X
    origin: np.ndarray
    offset: np.ndarray
    scatter: np.ndarray | None = None  # if the solver formed it


def compute_covariance_axes(
    moments: Moments,
    request: ComponentRequest,
    compute_projected_gram: ProjectedGramFunction,
    eps: np.ndarray,
    *,
    center: bool = True,
    rule: StoppingRule = CONVERGED,
) -> PrincipalAxes | None:
    """Return the axes of the scatter matrix, or None if float32 products are too inaccurate."""
    d = len(eps)
    varying, norms, rounding = _select_varying(moments, eps)
    rounding *= norms
    scatter = select_submatrix(moments.scatter, varying)
    column_scatter = scatter.diagonal()
    with configure_blas_threads(len(scatter)):
        pairs = find_leading_eigenpairs(scatter, request, rule)
    selection = select_accurate_eigenpairs(
        pairs,
        float(column_scatter.sum()),
        request,
        min(len(scatter), moments.count - center),
        rounding,
    )
    if moments.precision > 1e-10 and not _is_float32_accurate(
        selection, column_scatter, moments.precision
    ):
        return None
    if selection is None and len(scatter):
        if is_graded(norms, eps):
            return compute_correlation_axes(moments, compute_projected_gram, eps, np.ones(d))
        all_pairs = (
            pairs if len(pairs.values) == len(scatter) else compute_dense_eigenpairs(scatter)
        )
        selection = (
            refine_small_eigenpairs(
                all_pairs,
                lambda basis: compute_projected_gram(insert_zero_rows(basis, varying, d)),
                rounding,
            ),
            0.0,
        )
    (values, vectors), residual_scatter = selection or (pairs, 0.0)
    directions = insert_zero_rows(vectors, varying, d).T
    return PrincipalAxes(
        np.sqrt(values),
        directions,
        residual_scatter**0.5,
        moments.origin,
        moments.offset,
        moments.scatter,
    )


def compute_correlation_axes(
    moments: Moments,
    compute_projected_gram: ProjectedGramFunction,
    eps: np.ndarray,
    column_scales: np.ndarray,
) -> PrincipalAxes:
    """Decompose the correlation matrix, then restore `column_scales` by a Jacobi SVD."""
    varying, norms, rounding = _select_varying(moments, eps)
    (values, vectors), noise = refine_eigenpairs_with_noise(
        compute_dense_eigenpairs(
            select_submatrix(moments.scatter, varying) / norms / norms[:, None]
        ),
        lambda basis: compute_projected_gram(
            insert_zero_rows(basis / norms[:, None], varying, len(eps))
        ),
        rounding,
    )
    singular_values = np.sqrt(values)
    if len(values):
        with np.errstate(over="ignore"):
            norms = norms * column_scales[varying]
            if not np.isfinite(np.hypot.reduce(norms)):
                column = np.arange(len(eps))[varying][norms.argmax()]
                location, magnitude = f"X, column {column}", column_scales[column]
                raise MagnitudeError.from_value(location, magnitude, is_overflow=True)
        singular_values, vectors = compute_graded_svd(
            vectors * singular_values, singular_values, norms, noise
        )
    directions = insert_zero_rows(vectors, varying, len(eps)).T
    return PrincipalAxes(
        singular_values,
        directions,
        0.0,
        moments.origin * column_scales,
        moments.offset * column_scales,
    )


def is_graded(norms: np.ndarray, eps: np.ndarray) -> bool:
    """Return True if `norms` vary too much for a solver whose error scales with the largest."""
    ratio = max(_MAX_GRADED_ERROR / eps.max(), 1e3)
    return bool(norms.max() / ratio > norms.min(where=norms > 0, initial=np.inf))


def find_leading_eigenpairs(
    matrix: np.ndarray, request: ComponentRequest, rule: StoppingRule
) -> Eigenpairs:
    """Return only the requested eigenpairs if that is cheaper, else all."""
    if isinstance(request, int) and is_partial_solve_cheaper(request, len(matrix)):
        return find_matrix_eigenpairs(matrix, request, rule)
    return compute_dense_eigenpairs(matrix)


def select_accurate_eigenpairs(
    pairs: Eigenpairs,
    total_scatter: float,
    request: ComponentRequest,
    max_rank: int,
    rounding: np.ndarray,
) -> tuple[Eigenpairs, float] | None:
    """Return the requested eigenpairs and the residual scatter; None if they need refinement."""
    values, vectors = pairs
    if max_rank == 0:
        return None
    if isinstance(request, float):
        request = count_components_for_fraction(values.clip(0), request)
    component_count = max_rank if isinstance(request, str) else min(request, max_rank)
    residual_scatter = (
        total_scatter - float(values[:component_count].sum()) if component_count < max_rank else 0.0
    )
    threshold = compute_refinement_threshold(values[0], rounding)
    if (component_count and values[component_count - 1] < threshold) or (
        component_count < max_rank and residual_scatter < threshold
    ):
        return None
    return Eigenpairs(values[:component_count], vectors[:, :component_count]), residual_scatter


def _is_float32_accurate(
    selection: tuple[Eigenpairs, float] | None, column_scatter: np.ndarray, precision: float
) -> bool:
    """Return True if float32 products suffice. Their errors scale with both columns' norms."""
    if selection is None:
        return False
    (values, vectors), residual_scatter = selection
    errors = precision * (column_scatter @ vectors**2)
    residual_error = precision * column_scatter.sum() - errors.sum()
    return bool((errors <= FLOAT32_TOLERANCE * values).all()) and (
        residual_scatter == 0 or residual_error <= FLOAT32_TOLERANCE * residual_scatter
    )


def compute_column_rounding(
    eps: np.ndarray, mean: np.ndarray, norms: np.ndarray, total_weight: float
) -> np.ndarray:
    """Return the rounding error of each varying column, relative to its standard deviation."""
    varying = norms > 0
    return compute_relative_rounding(
        eps[varying], mean[varying], norms[varying] / np.sqrt(total_weight)
    )


def _select_varying(moments: Moments, eps: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices, norms and relative rounding errors of the nonconstant columns."""
    norms, mean = np.sqrt(moments.scatter.diagonal()), moments.origin
    std = norms / moments.weight**0.5
    (varying,) = find_varying_columns(eps, mean, std).nonzero()
    if len(varying) < len(eps):
        norms, eps, mean, std = norms[varying], eps[varying], mean[varying], std[varying]
    return varying, norms, compute_relative_rounding(eps, mean, std)
