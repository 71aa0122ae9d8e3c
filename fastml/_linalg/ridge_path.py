"""One basis that diagonalizes X'WX + alpha for every alpha, for any column scales."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastml._linalg import interruptible
from fastml._linalg.equations import FactorableProblem
from fastml._linalg.factor import compute_cholesky_factor, scale_gram
from fastml._linalg.rounding import compute_relative_rounding
from fastml._linalg.solve import FactoredSystem, find_varying_features
from fastml._linalg.spectrum import EPS

_TOLERANCE = 1e-10  # relative error that needs no further pass


class RidgePath(NamedTuple):
    """The inverse for ``alphas[a]`` is ``basis * gains[a] @ basis.T``, to relative `error`."""

    basis: np.ndarray  # (d, r)
    gains: np.ndarray  # (n_alphas, r)
    coef: np.ndarray  # (d, n_alphas * t), with the targets of one alpha together
    error: float


def compute_ridge_path(problem: FactorableProblem, alphas: np.ndarray) -> RidgePath:
    """Solve for all `alphas` at once.

    The eigenvectors of X'WX itself would lose the columns of small scale. So whiten it first,
    which is scale-invariant, and then diagonalize the penalty.
    """
    alpha_list = alphas.tolist()
    whitening = _whiten_penalized(problem, min(alpha_list)) or _whiten_unpenalized(problem)
    whitener, included_alpha, error = whitening
    penalties, rotation = interruptible.eigh(whitener.T.dot(whitener))  # ascending
    if len(penalties) and EPS * (max(alpha_list) - included_alpha) * penalties[-1] > _TOLERANCE:
        # Jacobi's method keeps the small singular values of a matrix with graded rows.
        singular, _, rotation, work, *_ = lapack.dgejsv(whitener, joba=2, jobu=3, jobr=0, jobp=1)
        penalties = (singular * (work[0] / work[1])) ** 2
    basis = whitener.dot(rotation)
    gains = 1 / (1 + (alphas - included_alpha)[:, None] * penalties)
    whitened = gains.T[:, :, None] * (basis.T @ problem.equations.xy)[:, None]
    coef = basis.dot(whitened.reshape(len(penalties), len(alphas) * whitened.shape[2]))
    return RidgePath(basis, gains, coef, error)


def _whiten_penalized(
    problem: FactorableProblem, alpha: float
) -> tuple[np.ndarray, float, float] | None:
    """Whiten X'WX + alpha, or return None if the normal equations are too imprecise."""
    equations = problem.equations
    diagonal = equations.xx.diagonal()
    # Constant columns need an exactly zero diagonal, and a penalty.
    varying_count = np.count_nonzero(find_varying_features(problem))
    if varying_count < (np.count_nonzero(diagonal) if alpha else len(diagonal)):
        return None
    column_norms = np.sqrt(diagonal + alpha)
    scaled = scale_gram(equations.xx, column_norms)
    std = column_norms / equations.weight**0.5
    rounding = compute_relative_rounding(problem.eps, equations.x_origin, std)
    max_rounding = float(rounding[rounding.argmax()])
    factor = compute_cholesky_factor(scaled, equations.precision, max_rounding, _TOLERANCE)
    if factor is None:
        return None
    return lapack.dtrtri(factor.gram_factor)[0] / column_norms[:, None], alpha, factor.contraction


def _whiten_unpenalized(problem: FactorableProblem) -> tuple[np.ndarray, float, float]:
    """Whiten X'WX within the row space, where every ridge solution lies."""
    system = FactoredSystem(problem, 0.0)
    factor = system.factor
    whitener = system.unscale_coef(factor.unwhiten(np.eye(factor.rank)))
    if factor.contraction > _TOLERANCE:
        upper, failed = lapack.dpotrf(problem.compute_projected_gram(whitener))
        if not failed:
            return whitener @ lapack.dtrtri(upper)[0], 0.0, EPS * np.sqrt(factor.amplification)
    return whitener, 0.0, factor.contraction
