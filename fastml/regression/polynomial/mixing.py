"""A ridge penalty on monomial coefficients, diagonalized for a fit in the Newton basis."""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg

from fastml._data import require_memory
from fastml._linalg.equations import RefinableProblem
from fastml._linalg.spectrum import EPS

from .extended_qr import factor_powers
from .terms import NewtonBasis

_ACCEPTED_LOSS = 5  # digits that the float64 factorization may lose
_MAX_LOSS = 10  # for more terms than _MAX_EXTENDED_TERMS
_MAX_EXTENDED_TERMS = 256  # the decimal factorization then takes seconds


class PenaltyTransform(NamedTuple):
    """Coordinates u in which the penalty is diagonal, ``penalty @ u**2``, as the solver requires.

    The Newton coefficients are ``matrix @ u``, and the monomial coefficients ``to_monomials @ u``.
    """

    matrix: np.ndarray
    penalty: np.ndarray
    to_monomials: np.ndarray

    @staticmethod
    def from_basis(terms: NewtonBasis) -> "PenaltyTransform":
        """Factor the map to monomials as Q D U. Pivoting moves its ill-conditioning into D."""
        term_count = len(terms.links)
        require_memory(
            64 * term_count**2, f"a penalty on {term_count:,} polynomial terms", "center X"
        )
        lost_digits = _estimate_lost_digits(terms)
        powers = terms.make_conversion_matrix()[1:]
        row_maxima = np.abs(powers).max(axis=1)
        if not (row_maxima.max() < 1e140 and np.abs(powers.diagonal()).min() > 1e-140):
            raise ValueError(
                f"The powers of X have scales from {np.abs(powers.diagonal()).min():.3g} to "
                f"{row_maxima.max():.3g}. A penalty needs (1e-140, 1e140); rescale X."
            )
        if lost_digits > _ACCEPTED_LOSS and term_count <= _MAX_EXTENDED_TERMS:
            digits = 30 + 2 * math.ceil(math.log10(terms.estimate_cancellation()))
            q, r, pivots = factor_powers(terms, digits)
        else:
            order = np.argsort(-row_maxima)  # row sorting keeps the QR accurate for small rows
            q, r, pivots = linalg.qr(powers[order], pivoting=True, check_finite=False)
            q = q[order.argsort()]
        diagonal = np.where(r.diagonal() == 0, 1e-150, r.diagonal())
        inverse = linalg.lapack.dtrtri(r / diagonal[:, None], unitdiag=True)[0]
        np.fill_diagonal(inverse, 1.0)
        return PenaltyTransform(inverse[pivots.argsort()], diagonal**2, q * diagonal)


def _estimate_lost_digits(terms: NewtonBasis) -> float:
    """Estimate the digits that a float64 QR loses because the powers of two columns with large
    offsets are nearly proportional. Raise ValueError if no factorization is accurate enough."""
    parents = terms.links[:, 0]
    distances = sorted(abs(node * scale) for node, scale in terms.factors[parents < 0].tolist())
    degree, term = 0, len(parents) - 1
    while term >= 0:
        degree, term = degree + 1, parents[term]
    order = (degree - 1) // 2  # of the error in that distance, against exact arithmetic
    lost_digits = order * math.log10(max(distances[-2], 1)) if len(distances) > 1 else 0.0
    if lost_digits > _MAX_LOSS and len(parents) > _MAX_EXTENDED_TERMS:
        raise ValueError(
            f"Several columns of X lie {distances[-2]:.0e} times their spread from zero, too far "
            f"to penalize their powers up to degree {degree}. Center X, or set alpha=0."
        )
    return lost_digits


class TransformedDesign(RefinableProblem):
    """The `RefinableProblem` of ``(terms - origin) @ matrix``, given that of the `terms`.

    `eps` is the relative rounding error of the new columns.
    """

    def __init__(
        self, terms: RefinableProblem, matrix: np.ndarray, tolerance: float, eps: float = EPS
    ) -> None:
        self._terms, self._matrix, equations = terms, matrix, terms.equations
        self.fit_intercept, self.tolerance = terms.fit_intercept, tolerance
        self.eps = np.full(matrix.shape[1], eps)
        self.equations = equations._replace(
            xx=matrix.T @ equations.xx @ matrix,
            xy=matrix.T @ equations.xy,
            x_origin=np.zeros(matrix.shape[1]),
            x_offset=equations.x_offset @ matrix,
        )

    def compute_projected_gram(self, basis: np.ndarray) -> np.ndarray:
        return self._terms.compute_projected_gram(self._matrix @ basis)

    def compute_residual_sums(
        self, coef: np.ndarray, centered_intercept: np.ndarray, targets: slice
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        gradient, total, rss = self._terms.compute_residual_sums(
            self._matrix @ coef, centered_intercept, targets
        )
        return self._matrix.T @ gradient, total, rss
