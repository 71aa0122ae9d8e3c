"""A preconditioner for ``X @ X.T + alpha * I`` from the columns of largest norm.

A few columns, such as the frequent words of a text, cause most of the large eigenvalues. Their
matrix F is kept exactly, and the other columns are replaced by their mean contribution to the
diagonal. The Woodbury identity then inverts ``F @ F.T + shift * I`` through a small Gram matrix.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.linalg.lapack import dpotrf, dpotrs

from fastml._matrix import FLOAT64, CenteredMatrix
from fastml._matrix.weights import fill_weights

_MAX_COLUMNS = 2048
_COLUMNS_PER_ROOT_ENTRY = 0.3  # so that the small solve costs a fraction of a pass over X
_MAX_GRAM_PASSES = 20  # the products in the Gram matrix of F, per stored entry of X
# Of a squared norm over the shift. The identity's subtraction loses digits in proportion to it.
_MAX_DOMINANCE = 1e10


def make_dual_preconditioner(
    X: CenteredMatrix, center: bool, alpha: float
) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return the preconditioner, or None if no column of the centered, weighted X dominates."""
    from scipy.sparse import csc_array  # slow to import

    squared_norms, n, stored_count = np.square(X.column_norms), X.row_count, X.shifted.stored_count
    max_count = min(int(_COLUMNS_PER_ROOT_ENTRY * math.sqrt(stored_count)), _MAX_COLUMNS)
    candidates = np.flatnonzero(squared_norms > squared_norms.sum() / n + alpha)
    ranking = candidates[np.argsort(-squared_norms[candidates], kind="stable")[:max_count]]
    while len(ranking):
        F = X.shifted.select_columns(selected := np.sort(ranking))
        if F.stored_count**2 <= 2 * _MAX_GRAM_PASSES * n * stored_count:
            break
        ranking = ranking[: len(ranking) // 2]
    else:
        return None
    shift = alpha + np.delete(squared_norms, ranking).sum() / n
    if squared_norms[ranking[0]] > _MAX_DOMINANCE * shift:
        return None
    gram = F.compute_moments(X.weights, center=center).within
    # The shift exceeds the rounding error of `gram`, so the sum is positive definite.
    factor, _ = dpotrf(gram + shift * np.eye(len(gram)), overwrite_a=True)
    columns, offset = csc_array(F.copy_matrix(), dtype=FLOAT64), X.offset[selected]
    transposed, roots = columns.T, fill_weights(X.root_weights, n)

    def precondition(residual: np.ndarray) -> np.ndarray:
        weighted = roots * residual
        coef, _ = dpotrs(factor, transposed @ weighted - offset * weighted.sum())
        return residual - roots * (columns @ coef - offset @ coef)

    return precondition
