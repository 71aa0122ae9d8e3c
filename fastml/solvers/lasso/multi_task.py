"""The elastic net whose L1 term sums the norms of each feature's coefficients for t targets."""

import numpy as np
from scipy.linalg import lapack

from fastml._kernels.cpu import TILE_SIDE
from fastml._kernels.lasso import multi_task as kernels
from fastml._kernels.lasso.multi_task import EXTRAPOLATION, IS_UNCONVERGED, L1, L2, SWEEP_COUNT
from fastml.optimize.result import warn_unconverged

from .base import PathProblem, compute_dual_gap

_MIN_NEW_COLUMNS, _MAX_SMALL_WORKING_SET = 32, 32
# The alphas that are solved on one working set, before the other features are checked. Solves
# after a violation are discarded, which costs more than a check on a large set.
_SMALL_SET_ALPHAS, _LARGE_SET_ALPHAS = 12, 4
_MIN_SCORE = 0.96  # the predicted ratio of correlation to penalty that selects a feature
_MAX_WORK_PER_CALL = 2e9  # multiplications; Ctrl-C is seen between calls
_MAX_NEWTON_STEPS, _MAX_DAMPED_STEPS, _MAX_HALVINGS = 2000, 20, 8


def solve_multi_task(
    problem: PathProblem,
    linear: np.ndarray,
    l1: np.ndarray,
    l2: np.ndarray,
    initial_coef: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Minimize ``RSS / 2 + l1 * sum(norm(coef, axis=0)) + l2 * sum(coef**2) / 2`` along a path.

    `linear` holds the (t, d) correlations of X with the targets. Return the (m, t, d) coefficients,
    duality gaps and sweep counts.
    """
    path, coefs = np.zeros((len(l1), kernels.PATH_COLUMN_COUNT)), np.zeros((len(l1), *linear.shape))
    path[:, L1], path[:, L2], decrements = l1, l2, -np.diff(l1)
    path[1:-1, EXTRAPOLATION] = (
        decrements[1:] / np.where(decrements, decrements, np.inf)[:-1]
    ).clip(0, 1)
    coef = np.zeros(linear.shape) if initial_coef is None else initial_coef
    (t, d), gaps, start = linear.shape, np.empty(len(l1)), 0
    is_retained, scores, trends = coef.any(axis=0), np.linalg.norm(linear, axis=0), np.zeros(d)
    while start < len(path):
        size = int(np.count_nonzero(is_retained))
        is_large = _MAX_SMALL_WORKING_SET < size < d - _MIN_NEW_COLUMNS
        span = slice(start, start + (_LARGE_SET_ALPHAS if is_large else _SMALL_SET_ALPHAS))
        # Correlations are piecewise smooth in l1, so extrapolate them to the end of the span.
        predicted = scores + trends * (l1[span][-1] - l1[max(start - 1, 0)])
        predicted[is_retained] = np.inf
        new_count = np.count_nonzero(predicted > _MIN_SCORE * l1[span][-1]) - size
        size = min(size + max(min(int(new_count), size), _MIN_NEW_COLUMNS), d)
        indices = np.sort(np.argpartition(-predicted, size - 1)[:size])
        gram, multiply_rows = problem.select_gram_rows(indices)
        previous = coefs[start - 1] if start else coef
        solved = _solve_blocks(
            gram, linear[:, indices], coef[:, indices], previous[:, indices], path[span]
        )
        coefs[span] = 0
        coefs[span, :, indices] = solved
        correlations = linear - multiply_rows(solved.reshape(-1, size)).reshape(-1, t, d)
        correlations[:, :, indices] -= l2[span, None, None] * solved
        norms = np.sqrt(np.einsum("mtd,mtd->md", correlations, correlations))
        products = (solved * correlations[:, :, indices]).sum((1, 2))
        rss = problem.sums_of_squares.sum() - products - (solved * linear[:, indices]).sum((1, 2))
        l1_norms = np.linalg.norm(solved, axis=1).sum(axis=1)
        terms = np.array([l1[span], norms.max(axis=1), l1_norms, products, rss.clip(0)])
        gaps[span] = [compute_dual_gap(*column) / 2 for column in terms.T.tolist()]
        is_violator = norms > l1[span, None]
        is_violator[:, indices] = False
        is_violated = is_violator.any(axis=1)
        valid_count = int(is_violated.argmax()) if is_violated.any() else len(solved)
        last = min(valid_count, len(solved) - 1)
        coef, scores, trends = coefs[start + last].copy(), norms[last], np.zeros(d)
        is_retained = coef.any(axis=0)
        if not valid_count:  # the set grows until it gives a solution
            is_retained[indices] = True
        elif l1_change := l1[start + last] - l1[start]:
            trends = (scores - norms[0]) / l1_change
        if is_violated.any():
            scores = np.where(is_violator[last], scores + l1[start], scores)
        elif factor := path[start + last, EXTRAPOLATION]:
            coef += factor * (coef - coefs[start + last - 1]) * is_retained
        start += valid_count
    for k in np.flatnonzero(path[:, IS_UNCONVERGED])[:1]:
        sweep_count, gap = int(path[k, SWEEP_COUNT]), gaps[k] / problem.total_weight
        warn_unconverged(
            "Coordinate descent", sweep_count, gap, "Increase alpha.", measure="duality gap"
        )
    return coefs, gaps, path[:, SWEEP_COUNT]


def _solve_blocks(
    gram: np.ndarray, linear: np.ndarray, coef: np.ndarray, previous: np.ndarray, path: np.ndarray
) -> np.ndarray:
    """Solve `path` by block coordinate descent, with a Newton step whenever that is slow.

    `coef` is the warm start, and `previous` the solution at the preceding alpha.
    """
    (t, d), index, step_count = coef.shape, 0, 0
    shape = t + -t % kernels.TARGET_MULTIPLE, d + -d % kernels.FEATURE_MULTIPLE
    vectors, padded_gram = np.zeros((3, *shape)), np.zeros((shape[1],) * 2)
    vectors[:, :t, :d], padded_gram[:d, :d] = (linear, coef, previous), gram
    linear, coef, previous = vectors
    problem = padded_gram, linear, np.sqrt(padded_gram.diagonal().clip(0))
    out = np.empty((len(path), coef.size))
    workspace = (
        np.empty((len(coef), TILE_SIDE)),
        np.empty((kernels.HISTORY_ROW_COUNT, coef.size)),
        np.zeros((kernels.HISTORY_SIZE + 1, kernels.HISTORY_SIZE)),
    )
    newton_cost = 8 + (4 * d + 10**7 // (d * d + 100 * d)) // len(coef)  # in sweeps
    max_sweeps = int(min(newton_cost, 1 + _MAX_WORK_PER_CALL / (d * coef.size)))
    while True:
        # Once acceleration has failed, every step must decrease the objective.
        span = slice(index, index + 1 if step_count else len(path))
        sweep_count = max_sweeps // 8 + 1 if step_count else max_sweeps
        solved_count = kernels.descend_blocks(
            problem, coef, previous, path[span], sweep_count, not step_count, workspace, out[span]
        )
        index, step_count = index + solved_count, 0 if solved_count else step_count
        if index == len(path):
            return out.reshape(-1, *shape)[:, :t, :d]
        if index == span.stop:
            continue
        if (step_count := step_count + 1) == _MAX_NEWTON_STEPS:
            path[index, IS_UNCONVERGED] = True
            out[index], index, step_count = coef.ravel(), index + 1, 0
        else:
            _minimize_on_support(gram, linear[:t, :d], coef[:t, :d], *path[index, [L1, L2]])


def _minimize_on_support(
    gram: np.ndarray, linear: np.ndarray, coef: np.ndarray, l1: float, l2: float
) -> None:
    """Update `coef` by Newton steps, until one neither removes a feature nor is shortened.

    An earlier sweep would add the removed features again if `gram` is ill-conditioned.
    """
    for _ in range(len(gram) + _MAX_DAMPED_STEPS):
        if not len(support := np.flatnonzero(coef.any(axis=0))):
            return
        block, values = gram[support].take(support, 1), coef[:, support]
        correlations = linear[:, support] - values @ block
        step, is_shortened = _compute_newton_step(block, correlations, values, l1, l2)
        coef[:, support] += step
        if not is_shortened:
            return


def _invert_positive_definite(matrix: np.ndarray) -> np.ndarray:
    upper, failed = lapack.dpotrf(matrix.T)
    if failed:  # by rounding
        scales = np.outer(matrix.diagonal() ** -0.5, matrix.diagonal() ** -0.5)
        return np.linalg.inv(matrix * scales) * scales
    factor = lapack.dtrtri(upper, overwrite_c=True)[0]
    return factor @ factor.T


def _compute_newton_step(
    gram: np.ndarray, correlations: np.ndarray, coef: np.ndarray, l1: float, l2: float
) -> tuple[np.ndarray, bool]:
    """Return a step from `coef`, which has no zero column, that does not increase the objective,
    and whether it is a nonzero part of the full step."""
    norms = np.linalg.norm(coef, axis=0)
    directions, curvatures = coef / norms, l1 / norms
    # The Hessian is `shared` for each target, minus a term of rank 1 for each feature.
    shared = gram + np.diag(l2 + curvatures + 1e-13 * gram.diagonal())
    inverse = _invert_positive_definite(shared)
    step = (correlations - coef * (l2 + curvatures)) @ inverse
    capacitance = np.eye(len(gram)) - inverse * (directions.T @ directions) * curvatures
    capacitance.flat[:: len(gram) + 1] += 1e-15
    radial_steps = np.linalg.solve(capacitance, np.vecdot(directions.T, step.T))
    step += (directions * (curvatures * radial_steps)) @ inverse
    # Stop where the first feature reaches zero.
    shrinkage = -np.vecdot(directions.T, step.T) / norms
    step /= max(shrinkage[first := shrinkage.argmax()], 1.0)
    candidates = [step / 2**k for k in range(_MAX_HALVINGS)]
    if shrinkage[first] > 1:
        candidates.insert(0, np.where(np.arange(len(gram)) == first, -coef, step))
    for index, step in enumerate(candidates):
        square_changes = np.vecdot(step.T, (2 * coef + step).T)
        norm_changes = square_changes / (np.linalg.norm(coef + step, axis=0) + norms)
        penalty_change = l1 * norm_changes.sum() + l2 / 2 * square_changes.sum()
        if np.vdot(step, step @ gram / 2 - correlations) + penalty_change < 0:
            return step, bool(index or shrinkage[first] > 1)
    return np.zeros(coef.shape), False
