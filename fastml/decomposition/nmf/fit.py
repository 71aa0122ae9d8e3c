"""Nonnegative matrix factorization: validate X, initialize the factors, and iterate."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastml._data import require_memory
from fastml._matrix import DesignMatrix
from fastml._threading import limit_blas_threads
from fastml.decomposition.nmf.initialization import (
    Factors,
    compute_svd_factors,
    draw_random_factors,
    fill_zeros,
)
from fastml.decomposition.nmf.iteration import IterationResult, minimize_loss
from fastml.decomposition.nmf.operands import Operand, make_operand
from fastml.decomposition.nmf.updates import LeastSquaresFactor, MultiplicativeFactor, Penalty
from fastml.decomposition.nmf.warm_start import improve_factors

_MAX_LOSS = 1e250
_FINAL_SWEEPS, _TRANSFORM_SWEEPS = (200, 1e-5), (5000, 1e-10)  # their limit and tolerance
_MAX_CANCELLATION = 1e9  # of the expanded squared error, in units of the products' epsilon
_MAX_DENSE_ENTRIES = 10**8


class NMFOptions(NamedTuple):
    """The loss and the stopping rule. The penalties are per entry of X."""

    beta: float
    W_penalty: Penalty
    H_penalty: Penalty
    max_iter: int
    tol: float
    is_multiplicative: bool
    report: Callable[[int, float], object] | None = None


class NMFResult(NamedTuple):
    """The factors, and the square root of twice their divergence from X."""

    W: np.ndarray
    H: np.ndarray
    error: float
    convergence: IterationResult


def fit_nmf(
    X: DesignMatrix,
    component_count: int,
    init: str | Factors,
    rng: np.random.RandomState,
    options: NMFOptions,
) -> NMFResult:
    """Factorize X from `init`, which is the name of a method, or W and H.T."""
    (n, d), k, beta = X.shape, component_count, options.beta
    require_memory(48 * k * (n + d + k), f"factors of {k} components", "reduce n_components")
    operand = _read_operand(X, beta)
    operands = operand, operand.transpose()
    penalties = options.W_penalty.scale(d), options.H_penalty.scale(n)
    if init == "random":
        factors = draw_random_factors(X.shape, k, operand.mean, rng)
    elif isinstance(init, str):
        factors = compute_svd_factors(X, k)
        if init != "nndsvd":
            fill_zeros(factors, operand.mean, rng if init == "nndsvdar" else None)
    else:
        factors = init
    factor_type = MultiplicativeFactor if options.is_multiplicative else LeastSquaresFactor
    with limit_blas_threads():
        improved = None
        if isinstance(init, str):
            search_rng = rng if init in ("random", "nndsvdar") else np.random.default_rng(0)
            improved = improve_factors(X, operands, factors, penalties, beta, search_rng)
        left, right = (
            factor_type(*arguments, beta)
            for arguments in zip(operands, improved or factors, penalties, strict=True)
        )
        earlier_decrease = (0.1 if beta == 2 else 1.0) if improved else 0.0  # typical values
        convergence = minimize_loss(
            left, right, options.max_iter, options.tol, options.report, earlier_decrease
        )
        divergence = 0.0
        if isinstance(left, LeastSquaresFactor):  # so that W is what `transform` returns
            divergence = left.run_sweeps(right.values, *_FINAL_SWEEPS)
        rounding = np.finfo(operand.dtype).eps * operand.sum_of_squares
        can_recompute = n * d <= max(_MAX_DENSE_ENTRIES, X.stored_count)
        if options.is_multiplicative or (
            divergence < _MAX_CANCELLATION * rounding and can_recompute
        ):
            divergence = left.compute_divergence(left.values, right.values)
    return NMFResult(left.values, right.values.T, math.sqrt(2 * max(divergence, 0.0)), convergence)


def solve_coefficients(
    X: DesignMatrix, H: np.ndarray, options: NMFOptions
) -> tuple[np.ndarray, IterationResult | None]:
    """Return the W that minimizes the loss for a fixed H."""
    (n, d), k, beta = X.shape, len(H), options.beta
    require_memory(40 * k * n, f"{k} coefficients of {n} rows", "transform fewer rows at a time")
    operand, penalty = _read_operand(X, beta), options.W_penalty.scale(d)
    H_transposed = np.array(H.T, np.float64, order="C")
    with limit_blas_threads():
        if beta == 2:
            solved = LeastSquaresFactor(operand, np.zeros((n, k)), penalty, beta)
            solved.run_sweeps(H_transposed, *_TRANSFORM_SWEEPS)
            return solved.values, None
        row_sums = X.compute_product(np.ones((d, 1)))
        W = row_sums / (H_transposed.sum() or 1.0) * np.ones(k)
        factor = MultiplicativeFactor(operand, W, penalty, beta)
        convergence = minimize_loss(factor, H_transposed, options.max_iter, options.tol)
    return factor.values, convergence


def _read_operand(X: DesignMatrix, beta: float) -> Operand:
    """Return X as an operand; raise ValueError unless its values are in the domain of the loss."""
    operand = make_operand(X, beta)
    if not operand.sum_of_squares < _MAX_LOSS:
        X.require_finite()
    if operand.minimum < 0:
        row, column = operand.find_minimum()
        location = f"{X.describe_column(column)}, row {row}"
        raise ValueError(
            f"Negative values in data passed to NMF: {operand.minimum:.6g} in {location}."
        )
    if operand.minimum == 0 and beta <= 0:
        row, column = operand.find_minimum()
        raise ValueError(
            f"When beta_loss <= 0 and X contains zeros, the loss is infinite: beta_loss={beta:g}, "
            f"and {X.describe_column(column)}, row {row} is 0. Add a small value to X."
        )
    exponent = max(2, abs(beta) + 1) * np.log(operand.mean or 1.0)
    if not (operand.sum_of_squares < _MAX_LOSS and abs(exponent) < np.log(_MAX_LOSS)):
        raise X.make_magnitude_error(is_overflow=operand.mean > 1)
    return operand
