"""Leading principal axes of a matrix with implicit zeros, by Krylov iteration."""

import numpy as np

from fastml._kernels.linear.blocks import NARROW_BLOCK_SIZE
from fastml._linalg.block_lanczos import (
    BLOCK_SIZE,
    StoppingRule,
    estimate_pass_count,
    estimate_pass_overhead_ns,
    find_block_lanczos_eigenpairs,
)
from fastml._linalg.eigen import get_block_size
from fastml._linalg.eigen_refinement import REFINEMENT_THRESHOLD
from fastml._linalg.spectrum import NULL_SINGULAR_RATIO
from fastml._matrix import CenteredMatrix, DesignMatrix
from fastml._threading import limit_blas_threads
from fastml.decomposition.pca.moments import ComponentRequest, PrincipalAxes

_MAX_RECOMPUTED_COLUMNS = 64
_MAX_NARROW_COUNT = 16  # of components; for more, the restarts of a narrow block cost too much
_MIN_ORTHOGONAL_RATIO = 1e-3  # of eigenvalues; axes are orthogonal to eps over this ratio


def find_sparse_axes(
    X: DesignMatrix,
    weights: np.ndarray | None,
    request: ComponentRequest,
    center: bool,
    rule: StoppingRule,
) -> PrincipalAxes | None:
    """Return the leading axes, or None if forming a Gram matrix is cheaper than iterating."""
    if not (request and isinstance(request, int)):
        return None
    (n, d), block_size, order = X.shape, get_block_size(request), min(X.shape)
    direct_ns = X.estimate_cost("moments") / 2 if d <= n else 0.02 * n * n * d + 10 * n * d
    direct_ns += order**2 * (20 + min(0.1 * order, 5 * block_size))
    product_ns = 2 * X.stored_count + BLOCK_SIZE * (n + d)
    pass_ns = product_ns + estimate_pass_overhead_ns(order, request)
    if (max_passes := int(direct_ns / pass_ns)) < (
        pass_count := estimate_pass_count(request, rule)
    ):
        return None
    # Iterating on the rows shortens the vectors, but needs a transposed copy of X.
    saved_ns = estimate_pass_overhead_ns(d, request) - estimate_pass_overhead_ns(n, request)
    by_rows = pass_count * saved_ns > 15 * X.stored_count
    with limit_blas_threads():
        return _solve_with_deflation(
            X.center_columns(weights, center=center), request, max_passes, rule, by_rows
        )


def _solve_with_deflation(
    X_centered: CenteredMatrix,
    component_count: int,
    max_passes: int,
    rule: StoppingRule,
    by_rows: bool,
) -> PrincipalAxes | None:
    """Find the axes in rounds, deflating the large eigenvalues before solving for small ones."""
    (n, d), column_scatter = X_centered.shape, X_centered.column_norms**2
    values, axes, residual_scatter = np.empty(0), np.empty((0, d)), float(column_scatter.sum())
    block_size = NARROW_BLOCK_SIZE if component_count <= _MAX_NARROW_COUNT else BLOCK_SIZE

    def deflate_block(block: np.ndarray) -> np.ndarray:
        for _ in range(2 if len(axes) else 0):  # orthogonalize twice
            block = block - axes.T @ (axes @ block)
        return block

    def multiply_transposed(block: np.ndarray) -> np.ndarray:
        return deflate_block(X_centered.compute_transpose_product(block))

    def apply_deflated_operator(block: np.ndarray) -> np.ndarray:
        return (
            X_centered.compute_product(multiply_transposed(block))
            if by_rows
            else multiply_transposed(X_centered.compute_product(deflate_block(block)))
        )

    while (
        len(values) < component_count and residual_scatter > NULL_SINGULAR_RATIO**2 * values.sum()
    ):
        pairs = find_block_lanczos_eigenpairs(
            apply_deflated_operator
            if len(axes)
            else X_centered.make_block_operator(by_rows=by_rows),
            n if by_rows else d,
            component_count - len(values),
            max_passes=max_passes * BLOCK_SIZE // block_size,
            rule=rule,
            block_size=block_size,
        )
        if pairs is None:
            return None
        if not pairs.values[0] > NULL_SINGULAR_RATIO**2 * values.sum():
            break
        large_count = np.count_nonzero(pairs.values >= REFINEMENT_THRESHOLD * pairs.values[0])
        new_values, vectors = pairs.values[:large_count], pairs.vectors[:, :large_count]
        new_axes = (
            multiply_transposed(vectors / np.sqrt(new_values))
            if by_rows
            else deflate_block(vectors)
        )
        if large_count < len(
            pairs.values
        ):  # errors in these axes would exceed the small eigenvalues
            new_axes = multiply_transposed(X_centered.compute_product(new_axes / new_values))
        if len(axes) or pairs.values[-1] < _MIN_ORTHOGONAL_RATIO * pairs.values[0]:
            new_axes = new_axes @ np.linalg.inv(np.linalg.cholesky(new_axes.T @ new_axes)).T
        values = np.append(values, new_values)
        axes = np.vstack([axes, new_axes.T]) if len(axes) else new_axes.T
        column_residuals = column_scatter - np.einsum("i,ij,ij->j", values, axes, axes)
        if column_residuals.sum() < REFINEMENT_THRESHOLD * values[0]:
            canceled_columns = np.flatnonzero(
                column_residuals < REFINEMENT_THRESHOLD * column_scatter
            )
            column_residuals[canceled_columns] = 0
            recomputed_columns = canceled_columns[
                np.argsort(-column_scatter[canceled_columns], kind="stable")[
                    :_MAX_RECOMPUTED_COLUMNS
                ]
            ]
            unit_vectors = (np.arange(d)[:, None] == recomputed_columns).astype(np.float64)
            column_residuals[recomputed_columns] = np.square(
                X_centered.compute_product(deflate_block(unit_vectors))
            ).sum(axis=0)
        residual_scatter = float(column_residuals.sum())
    residual_norm = residual_scatter**0.5 if len(values) == component_count else 0.0
    return PrincipalAxes(np.sqrt(values), axes, residual_norm, X_centered.origin, X_centered.offset)
