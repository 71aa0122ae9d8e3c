"""An initial noise vector for nearly collinear columns, such as spectra.

There each factor almost coincides with one column, and the likelihood has a local maximum for many
subsets of the columns. The likelihood of a subset has a closed form, so subsets are searched first.
"""

import numpy as np

from .maximize_likelihood import MIN_NOISE
from .profile import Profile

MAX_CANDIDATES = 128  # a search step is quadratic in the number of candidate columns
_RIDGE = 1e-10
_MAX_SWEEPS = 10
_SEARCH_COUNT = 4


def compute_subset_noise(profile: Profile) -> np.ndarray:
    """Return each column's residual variance on the best subset of `factor_count` columns."""
    candidates = _make_spaced_indices(
        profile.column_count, min(profile.column_count, MAX_CANDIDATES)
    )
    correlation = profile.compute_correlations(candidates, candidates)
    correlation += _RIDGE * np.eye(len(candidates))
    first_indices = _make_spaced_indices(len(candidates), _SEARCH_COUNT).tolist()
    results = [_search_subsets(correlation, profile.factor_count, first) for first in first_indices]
    min_loss = min(loss for loss, _ in results)
    subset = next(subset for loss, subset in results if loss <= min_loss + 1e-6)
    lower = np.linalg.cholesky(correlation[np.ix_(subset, subset)])
    explained = np.linalg.solve(lower, profile.compute_correlations(candidates[subset]))
    noise = 1 - np.square(explained).sum(axis=0)
    noise[candidates[subset]] = np.median(noise) / 100
    return noise.clip(MIN_NOISE, 1)


def _make_spaced_indices(total_count: int, element_count: int) -> np.ndarray:
    return np.linspace(0, total_count - 1, element_count).round().astype(int)


def _search_subsets(
    correlation: np.ndarray, subset_size: int, first: int
) -> tuple[float, list[int]]:
    """Grow a subset from column `first`, then exchange one column at a time to lower log|Σ|."""
    subset, unchanged_count = [first], 0
    for _ in range(_MAX_SWEEPS * subset_size):
        removed = subset.pop(0) if len(subset) == subset_size else None
        lower = np.linalg.cholesky(correlation[np.ix_(subset, subset)])
        explained = np.linalg.solve(lower, correlation[subset])
        partial = correlation - explained.T @ explained
        partial[subset] = partial[:, subset] = 0.0
        variances = np.maximum(partial.diagonal(), _RIDGE)
        # Adding column j multiplies the residual variance of column i by ratios[i, j].
        ratios = np.maximum(1 - partial * partial / variances / variances[:, None], MIN_NOISE)
        np.fill_diagonal(ratios, 1.0)
        changes = np.log(ratios).sum(axis=0)
        changes[subset] = np.inf
        best = int(changes.argmin())
        loss = 2 * np.log(lower.diagonal()).sum() + np.log(np.delete(variances, subset)).sum()
        subset.append(best)
        unchanged_count = unchanged_count + 1 if best == removed else 0
        if unchanged_count == subset_size:
            break
    return float(loss + changes[best]), subset
