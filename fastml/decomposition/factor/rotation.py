"""Rotations to simple structure.

Each returns a k × k matrix T with unit columns. For loadings L, one column per factor, the new
loadings are L T⁻ᵀ, the new factors are Tᵀ times the old, and their correlations are TᵀT.
"""

import numpy as np

from fastml._linalg.eigen import compute_signs

ROTATIONS = ("varimax", "quartimax", "promax", "oblimin")
_PROMAX_POWER = 4
_MAX_ITERATIONS = 500
_MIN_LOADING_NORM = 1e-12  # smaller standardized loadings are rounding errors
_MAX_RANDOM_STARTS = 15
_RANDOM_START_WORK = 200_000  # limit on start count * d * k**2, the cost of one sweep


def find_rotation(
    method: str, standardized: np.ndarray, std: np.ndarray, *, normalize: bool = False
) -> np.ndarray:
    """Return T. Orthogonal methods use the units of X, as in scikit-learn; oblique ones do not.

    If `normalize`, the loadings of each column have unit norm instead (Kaiser's normalization).
    """
    if normalize:
        norms = np.linalg.norm(standardized, axis=1, keepdims=True)
        standardized = standardized / np.where(norms > _MIN_LOADING_NORM, norms, np.inf)
        std = np.ones_like(std)
    if method in ("varimax", "quartimax"):
        loadings = standardized * (std / std.max())[:, None]
        return _find_orthomax(loadings, is_varimax=method == "varimax")
    varimax = _find_orthomax(standardized, is_varimax=True)
    return (_find_promax if method == "promax" else _find_oblimin)(standardized, varimax)


def _find_orthomax(loadings: np.ndarray, *, is_varimax: bool) -> np.ndarray:
    """Maximize the variance of the squared loadings if `is_varimax`, else their sum of squares."""
    d, k = loadings.shape
    # Two factors have one maximum, up to order and sign. More factors can have several.
    random_count = 0 if k == 2 else min(_MAX_RANDOM_STARTS, _RANDOM_START_WORK // (d * k * k))
    random_starts = np.linalg.qr(np.random.default_rng(0).normal(size=(random_count, k, k))).Q
    starts = np.concatenate([_iterate_svd(loadings, is_varimax)[None], random_starts])
    rotations = _rotate_pairs(loadings, starts, is_varimax, tolerance=1e-3)
    squares = np.square(loadings @ rotations)
    criteria = (squares.var(axis=1) if is_varimax else np.square(squares).mean(axis=1)).sum(axis=1)
    # On a tie keep the earlier start, so that rounding does not permute the factors.
    best = np.argmax(criteria >= (1 - 1e-5) * criteria.max())
    rotation = _rotate_pairs(loadings, rotations[best, None], is_varimax, tolerance=1e-9)[0]
    if best:
        rotation = rotation[:, np.argsort(-squares[best].sum(axis=0))]
        rotation *= compute_signs(loadings @ rotation)
    return rotation


def _iterate_svd(loadings: np.ndarray, is_varimax: bool) -> np.ndarray:
    """Return scikit-learn's rotation, which sets the order and signs but need not be a maximum."""
    rotation, criterion = np.eye(loadings.shape[1]), 0.0
    for _ in range(100):
        rotated = loadings @ rotation
        squares = rotated * rotated
        if is_varimax:
            squares -= squares.sum(axis=0) / len(squares)
        left, singular_values, right = np.linalg.svd(loadings.T @ (rotated * squares))
        rotation, previous, criterion = left @ right, criterion, singular_values.sum()
        if criterion <= previous * (1 + 1e-6):
            break
    return rotation


def _rotate_pairs(
    loadings: np.ndarray, starts: np.ndarray, is_varimax: bool, tolerance: float
) -> np.ndarray:
    """Run Kaiser's sweeps from each rotation in `starts` until no angle exceeds `tolerance`.

    Each pair of factors takes the angle of the global maximum in its plane, so a minimum or a
    saddle point in that plane does not stop the iteration.
    """
    d, k = loadings.shape
    # One row per factor: its loadings, then its column of the rotation.
    factors = starts.mT @ np.concatenate([loadings, np.eye(k)]).T
    rounds = _schedule_pairs(k)
    for _ in range(_MAX_ITERATIONS):
        max_angle = 0.0
        for first, second in rounds:
            pairs = factors[:, first] + 1j * factors[:, second]
            squares = np.square(pairs[..., :d])
            noise = 1e-12 * np.vecdot(squares, squares).real
            if is_varimax:
                squares -= squares.sum(axis=2, keepdims=True) / d
            # At an angle t, the criterion is a constant plus Re(moment * exp(-4it)) / 4.
            moments = np.einsum("ijk,ijk->ij", squares, squares)
            angles = np.angle(moments) * (np.abs(moments) > noise) / 4
            pairs *= np.exp(-1j * angles)[..., None]
            factors[:, first], factors[:, second] = pairs.real, pairs.imag
            max_angle = max(max_angle, np.abs(angles).max())
        if max_angle <= tolerance:
            break
    return factors[..., d:].mT


def _schedule_pairs(factor_count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Partition all pairs of `factor_count` indices into rounds of disjoint pairs."""
    first = np.arange(factor_count)
    partners = (first[:, None] - first) % factor_count
    return [(first[mask], second[mask]) for second in partners if (mask := first < second).any()]


def _find_promax(loadings: np.ndarray, varimax: np.ndarray) -> np.ndarray:
    """Return the least-squares transformation to a power of the varimax loadings."""
    rotated = loadings @ varimax
    rotated /= np.abs(rotated).max(axis=0)
    target = rotated * np.abs(rotated) ** (_PROMAX_POWER - 1)
    rotation = np.linalg.inv(np.linalg.lstsq(loadings, target)[0]).T
    return rotation / np.linalg.norm(rotation, axis=0)


def _find_oblimin(loadings: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Minimize the products of each column's squared loadings on different factors."""
    from scipy.optimize import minimize  # slow to import

    def compute_criterion(entries: np.ndarray) -> tuple[float, np.ndarray]:
        norms = np.linalg.norm(entries.reshape(start.shape), axis=0)
        rotation = entries.reshape(start.shape) / norms
        inverse = np.linalg.inv(rotation)
        rotated = loadings @ inverse.T
        squares = rotated * rotated
        other_squares = squares.sum(axis=1, keepdims=True) - squares
        gradient = -(rotated.T @ (rotated * other_squares) @ inverse).T
        gradient -= rotation * (rotation * gradient).sum(axis=0)
        return float(np.vdot(squares, other_squares)) / 4, (gradient / norms).ravel()

    loadings = loadings / np.abs(loadings).max()
    options = {"maxiter": 4 * _MAX_ITERATIONS, "ftol": 1e-13, "gtol": 1e-8}
    result = minimize(
        compute_criterion, start.ravel(), jac=True, method="L-BFGS-B", options=options
    )
    rotation = result.x.reshape(start.shape)
    return rotation / np.linalg.norm(rotation, axis=0)
