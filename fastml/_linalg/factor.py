"""Factorizations of a scatter matrix S, with estimates of their accuracy."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.linalg import lapack

from fastml._kernels.linear import refinement
from fastml._linalg import interruptible
from fastml._linalg.dependence import ColumnDependence, subtract_product
from fastml._linalg.rounding import bound_rounding
from fastml._linalg.spectrum import (
    EPS,
    NULL_SINGULAR_RATIO,
    SMALL_EIGENVALUE_RATIO,
    ProjectedGramFunction,
    compute_refined_spectrum,
    find_null_directions,
)

# Refinement that reduces the error by less than this per pass costs more than a better factor.
MAX_CONTRACTION = 1e-4
_MAX_REORTHOGONALIZED_ORDER = 2000  # larger inverses and products would delay Ctrl-C


class Factor(Protocol):
    """A matrix W with W'SW = I, so that WW' is the (pseudo-)inverse of S."""

    gram_factor: np.ndarray  # R, of `rank` rows, with R'R = S
    rank: int
    amplification: float  # about 1 / the smallest eigenvalue that is not null
    contraction: float  # factor by which one refinement step multiplies the error

    def whiten(self, vectors: np.ndarray) -> np.ndarray:
        """Return W' @ vectors."""

    def unwhiten(self, vectors: np.ndarray) -> np.ndarray:
        """Return W @ vectors."""


@dataclass
class CholeskyFactor:
    """The `Factor` of a matrix that is numerically positive definite."""

    gram_factor: np.ndarray  # upper triangular
    rank: int
    amplification: float
    contraction: float

    def whiten(self, vectors: np.ndarray) -> np.ndarray:
        return lapack.dtrtrs(self.gram_factor, vectors, trans=1)[0]

    def unwhiten(self, vectors: np.ndarray) -> np.ndarray:
        return lapack.dtrtrs(self.gram_factor, vectors)[0]


@dataclass
class DenseFactor:
    """The `Factor` of any scatter. Its solutions have minimum norm in the user's units."""

    whitener: np.ndarray
    gram_factor: np.ndarray
    rank: int
    amplification: float
    contraction: float
    relations: np.ndarray | None = None  # the null vectors of `ColumnDependence`, if it found any

    def whiten(self, vectors: np.ndarray) -> np.ndarray:
        return self.whitener.T @ vectors

    def unwhiten(self, vectors: np.ndarray) -> np.ndarray:
        return self.whitener @ vectors


def scale_gram(gram: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """Return a copy of `gram` with its rows and columns divided by `norms`, and a unit diagonal."""
    scaled = np.array(gram, np.float64, order="C")
    refinement.scale_gram(scaled, norms)
    return scaled


def compute_cholesky_factor(
    scatter: np.ndarray,
    precision: float,
    rounding: float = 0.0,
    max_contraction: float = MAX_CONTRACTION,
) -> CholeskyFactor | None:
    """Factor a unit-diagonal scatter in place, or return None if it is nearly singular.

    `precision` is the error of its entries, and `rounding` the largest `compute_relative_rounding`.
    `max_contraction` is the largest relative error that is accepted in the inverse.
    """
    upper, failed = interruptible.cholesky(scatter.T)
    if failed:
        return None
    min_eigenvalue, may_be_null = _estimate_min_eigenvalue(upper, rounding)
    if may_be_null or not precision <= max_contraction * min_eigenvalue:
        return None
    return CholeskyFactor(upper, len(upper), 1 / min_eigenvalue, precision / min_eigenvalue)


def _estimate_min_eigenvalue(upper: np.ndarray, rounding: float) -> tuple[float, bool]:
    """Return the smallest eigenvalue of R'R, and whether `rounding` may explain it."""
    # The errors are relative to the unit diagonal, so the largest eigenvalue plays no part.
    min_eigenvalue, d = lapack.dpocon(upper, 1.0)[0], len(upper)
    noise = min(bound_rounding(rounding, d) ** 2, SMALL_EIGENVALUE_RATIO * d)
    return min_eigenvalue, min_eigenvalue <= noise


def compute_reorthogonalized_factor(
    scatter: np.ndarray,
    compute_projected_gram: ProjectedGramFunction,
    precision: float,
    rounding: float,
) -> CholeskyFactor | None:
    """Factor a unit-diagonal scatter as accurately as a QR of its rows would, by shifted
    CholeskyQR2. Return None unless its rank is clearly full.

    The factor of the shifted scatter makes the columns so nearly orthogonal that the factor of
    their products, from a second pass, corrects it.
    """
    d = len(scatter)
    if d > _MAX_REORTHOGONALIZED_ORDER:
        return None
    shifted, shift = scatter.copy(), 10 * d * precision
    shifted.flat[:: d + 1] = 1 + shift
    first, failed = interruptible.cholesky(shifted.T)
    if failed:
        return None
    second, failed = interruptible.cholesky(compute_projected_gram(lapack.dtrtri(first)[0]).T)
    if failed:
        return None
    upper = (first.T @ second.T).T  # LAPACK's layout
    min_eigenvalue, may_be_null = _estimate_min_eigenvalue(upper, rounding)
    if may_be_null or not min_eigenvalue > d * (100 * NULL_SINGULAR_RATIO) ** 2:
        return None
    contraction = d * precision * (4 / math.sqrt(min_eigenvalue) + shift / min_eigenvalue)
    return CholeskyFactor(upper, d, 1 / min_eigenvalue, contraction)


def compute_truncated_factor(
    scatter: np.ndarray, precision: float, noise: float
) -> tuple[DenseFactor, np.ndarray] | None:
    """Return a factor and the null vectors, or None if the spectrum has no clear gap above zero.

    The caller checks the null vectors against X. A nonzero singular value must exceed `noise`.
    """
    eigenvalues, vectors = interruptible.eigh(scatter)
    null = eigenvalues < 100 * precision * eigenvalues[-1]
    min_eigenvalue = eigenvalues[~null][0]
    if min_eigenvalue < max(SMALL_EIGENVALUE_RATIO**2 * eigenvalues[-1], noise**2):
        return None
    singular_values, range_vectors = np.sqrt(eigenvalues[~null]), vectors[:, ~null]
    contraction = precision * eigenvalues[-1] / min_eigenvalue
    factor = DenseFactor(
        range_vectors / singular_values,
        (range_vectors * singular_values).T,
        len(singular_values),
        1 / min_eigenvalue,
        contraction,
    )
    return factor, vectors[:, null]


def compute_pivoted_factor(
    scatter: np.ndarray,
    compute_projected_gram: ProjectedGramFunction,
    precision: float,
    rounding: np.ndarray,
    log_norms: np.ndarray,
) -> DenseFactor | None:
    """Factor by pivoted Cholesky, or return None unless all small eigenvalues are exactly zero.

    That holds for duplicate columns and full sets of one-hot columns. The null vectors are
    checked against X. The arguments are those of `compute_spectral_factor`.
    """
    d = len(scatter)
    upper, pivots, rank, _ = lapack.dpstrf(scatter.T, tol=10 * d * precision)
    if rank == d:
        return None
    upper, order = np.tril(upper.T[:, :rank]).T, pivots.argsort()  # LAPACK's layout, so no copies
    min_eigenvalue = lapack.dpocon(upper[:, :rank], 1.0)[0]
    if min_eigenvalue < max(SMALL_EIGENVALUE_RATIO, bound_rounding(rounding.max(), d) ** 2):
        return None
    whitener = np.zeros((d, rank))
    whitener[pivots[:rank] - 1] = lapack.dtrtri(upper[:, :rank].T, lower=True)[0].T
    relations = np.eye(d, d - rank, -rank)[order] - whitener @ upper[:, rank:]
    null = lapack.dorgqr(*lapack.dgeqrf(relations)[:2])[0]
    null_residual = np.sqrt(np.abs(compute_projected_gram(null)).sum(axis=0).max())
    if null_residual > NULL_SINGULAR_RATIO:
        return None
    gram_factor = upper.T[order].T
    whitener = subtract_product(whitener, null, null.T @ whitener)
    max_eigenvalue, amplification = lapack.dlange("1", scatter.T), 1 / min_eigenvalue
    null_residual += 2 * EPS * np.sqrt(max_eigenvalue)
    dependence = ColumnDependence(null, gram_factor, whitener, null_residual, log_norms)
    contraction = max(precision * amplification, null_residual * np.sqrt(amplification))
    whitener, gram_factor = (
        dependence.minimize_norm(whitener),
        dependence.impose_relations(gram_factor),
    )
    return DenseFactor(
        whitener, gram_factor, rank, amplification, contraction, dependence.relations
    )


def compute_spectral_factor(
    scatter: np.ndarray,
    compute_projected_gram: ProjectedGramFunction,
    precision: float,
    rounding: np.ndarray,
    log_norms: np.ndarray,
) -> DenseFactor:
    """Factor a unit-diagonal scatter as accurately as a QR of its rows would.

    `log_norms` holds log2 of the column norms in the user's units.
    """
    eigenvalues, vectors = compute_refined_spectrum(scatter, compute_projected_gram)
    null = find_null_directions(eigenvalues, vectors, rounding, precision)
    singular_values, range_vectors = np.sqrt(eigenvalues[~null]), vectors[:, ~null]
    whitener, gram_factor = range_vectors / singular_values, (range_vectors * singular_values).T
    min_unrefined = eigenvalues[eigenvalues >= SMALL_EIGENVALUE_RATIO * eigenvalues[0]].min()
    vector_error = precision * eigenvalues[0] / np.sqrt(min_unrefined)
    relations = None
    if null.any():
        null_residual = np.sqrt(eigenvalues[null].max()) + 2 * EPS * singular_values[0]
        dependence = ColumnDependence(
            vectors[:, null], gram_factor, whitener, null_residual, log_norms
        )
        whitener, gram_factor = (
            dependence.minimize_norm(whitener),
            dependence.impose_relations(gram_factor),
        )
        vector_error, relations = max(vector_error, null_residual), dependence.relations
    contraction, amplification = (
        min(vector_error / singular_values[-1], 1.0),
        singular_values[-1] ** -2,
    )
    return DenseFactor(
        whitener, gram_factor, len(singular_values), amplification, contraction, relations
    )
