"""SMACOF: initialization, iteration and the stopping criterion."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from fastml import _threading
from fastml._data import require_memory
from fastml.manifold.classical import compute_classical_spectrum, fit_classical_mds, is_euclidean
from fastml.manifold.dissimilarities import Dissimilarities
from fastml.manifold.mds.refinement import iterate_lbfgs
from fastml.manifold.mds.steps import RankedPairs, SmacofStep, compute_metric_step
from fastml.manifold.progress import track_progress
from fastml.optimize.result import warn_unconverged

_NEGATIVE_TOLERANCE = 1e-6  # tolerated negative dissimilarity, relative to the maximum
# Below this ratio to the sum of squared distances, a decrease of `eps` times that sum can be most
# of the stress. The stopping test is then relative to the stress itself.
_SMALL_STRESS = 1e-3
_WINDOW = 10  # L-BFGS iterations over which the decrease is measured


class MDSResult(NamedTuple):
    """The embedding, its raw stress and Stress-1, and the iteration count.

    `relative_decrease` is the last value of the stopping criterion. In a non-metric fit, `curve`
    maps dissimilarities to disparities.
    """

    embedding: np.ndarray
    stress: float
    normalized_stress: float
    n_iter: int
    relative_decrease: float
    curve: np.ndarray | None = None


def fit_mds(
    dissimilarities: Dissimilarities,
    n_components: int,
    initial_embeddings: Iterable[np.ndarray] | None = None,
    *,
    metric: bool = True,
    normalized: bool = False,
    max_iter: int = 300,
    eps: float = 1e-6,
    verbose: bool = False,
) -> MDSResult:
    """Run SMACOF from each of `initial_embeddings`, and return the result of lowest stress.

    Each is a finite float64 array of shape (n_samples, n_components). The default is classical MDS.
    """
    n = len(dissimilarities.points)
    if dissimilarities.precomputed:
        require_nonnegative(dissimilarities.points)
    if not metric:
        byte_count = RankedPairs.BYTES_PER_PAIR * n * n / 2 + 8 * n * n
        require_memory(byte_count, f"ranking the pairs of {n:,} points", "fit on a sample")
    matrix = dissimilarities.compute_matrix(lower=True)
    ranking = None if metric else _rank_pairs(matrix)
    if ranking and ranking.missing_count and dissimilarities.precomputed:
        # For the initialization, impute missing dissimilarities with the root mean square.
        matrix = np.where(matrix > 0, matrix, math.sqrt(ranking.mean_square))
        np.fill_diagonal(matrix, 0)
    compute_step = ranking.compute_step if ranking else partial(compute_metric_step, matrix)
    # A small non-metric stress is not refined: its infimum can collapse each cluster to a point.
    stress_floor = math.inf if ranking else (64 * dissimilarities.eps) ** 2

    def run_smacof(initial_embedding: np.ndarray) -> MDSResult:
        first_step = compute_metric_step(matrix, initial_embedding - initial_embedding.mean(axis=0))
        if not np.isfinite(first_step.next_points).all():
            raise ValueError("The metric gives NaN or infinity for some pair of rows of X.")
        points = (
            first_step.next_points / math.sqrt(ranking.mean_square)
            if ranking
            else first_step.next_points
        )
        return _minimize_stress(compute_step, points, max_iter, eps, stress_floor, verbose)

    results = map(
        run_smacof,
        initial_embeddings or [_initialize_classical(dissimilarities, matrix, n_components)],
    )
    best = min(results, key=lambda r: r.normalized_stress if normalized else r.stress)
    if best.relative_decrease >= eps > 0:
        warn_unconverged(
            "MDS",
            best.n_iter,
            best.relative_decrease,
            "Raise max_iter or eps.",
            measure="relative decrease in stress",
        )
    return best._replace(curve=ranking.compute_curve(best.embedding)) if ranking else best


def require_nonnegative(matrix: np.ndarray) -> None:
    if (minimum := matrix.min()) < 0 and minimum < -_NEGATIVE_TOLERANCE * matrix.max():
        raise ValueError(f"Negative values in data: {minimum:g} cannot be a dissimilarity.")


def _rank_pairs(matrix: np.ndarray) -> RankedPairs | None:
    """Return the ranked pairs, or None if no dissimilarity is positive."""
    has_positive = any((row[:i] > 0).any() for i, row in enumerate(matrix))
    return RankedPairs(matrix) if has_positive else None


def _initialize_classical(
    dissimilarities: Dissimilarities, matrix: np.ndarray, n_components: int
) -> np.ndarray:
    initial_embedding, rank = np.zeros((len(matrix), n_components)), min(n_components, len(matrix))
    if is_euclidean(dissimilarities):
        initial_embedding[:, :rank] = fit_classical_mds(dissimilarities, rank).embedding
    else:
        initial_embedding[:, :rank] = compute_classical_spectrum(
            matrix, rank, dissimilarities.eps
        ).compute_embedding()
    return initial_embedding


def _minimize_stress(
    compute_step: Callable[[np.ndarray], SmacofStep],
    points: np.ndarray,
    max_iter: int,
    eps: float,
    stress_floor: float,
    verbose: bool,
) -> MDSResult:
    """Iterate from `points` until the relative decrease in stress is below `eps`.

    A small stress is then refined, unless it is below `stress_floor` times the squared distances.
    """
    current, n_iter, relative_decrease = compute_step(points), 1, math.inf
    with track_progress("MDS", max_iter, "step", verbose) as report_progress:
        report_progress(1)
        while n_iter < max_iter and relative_decrease >= eps:
            points = current.next_points
            previous_stress = current.stress
            current = compute_step(current.next_points)
            n_iter = n_iter + 1
            relative_decrease = (previous_stress - current.stress) / (
                current.sum_of_squares or math.inf
            )
            report_progress(1, f"stress {current.stress:.4g}")
        if (
            relative_decrease < eps
            and stress_floor * current.sum_of_squares
            < current.stress
            < _SMALL_STRESS * current.sum_of_squares
        ):
            stresses = [current.stress]
            iterates = islice(iterate_lbfgs(compute_step, points, current), max_iter - n_iter)
            with _threading.limit_blas_threads():
                for iterate in iterates:
                    points, current = iterate
                    stresses.append(current.stress)
                    n_iter += 1
                    report_progress(1, f"stress {current.stress:.4g}")
                    relative_decrease = _SMALL_STRESS * (
                        1 - current.stress / stresses[-_WINDOW - 1 :][0]
                    )
                    if current.stress <= stress_floor * current.sum_of_squares:
                        relative_decrease = 0.0
                        break
                    if relative_decrease < eps and len(stresses) > _WINDOW:
                        break
                else:
                    # No direction decreases the stress.
                    relative_decrease = relative_decrease if n_iter == max_iter else 0.0
    return MDSResult(
        points,
        current.stress,
        math.sqrt(current.stress / (current.sum_of_squares or 1)),
        n_iter,
        relative_decrease,
    )
