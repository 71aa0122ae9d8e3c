"""Selection of the number of principal components."""

import numpy as np
from scipy.special import gammaln

from fastml._linalg.spectrum import EPS


def count_components_for_fraction(variances: np.ndarray, fraction: float) -> int:
    """Return the fewest leading components that explain more than `fraction` of the variance."""
    explained = np.cumsum(variances)
    component_count = np.searchsorted(explained, fraction * variances.sum(), side="right") + 1
    return max(1, min(int(component_count), int(np.count_nonzero(variances))))


def count_components_by_evidence(variances: np.ndarray, column_count: int, n: float) -> int:
    """Return the dimension that maximizes Minka's Laplace approximation to the evidence.

    `variances` holds the positive eigenvalues, descending, in any unit. Running sums give the
    evidence of every dimension in O(d²).
    """
    d = column_count
    if len(variances) < d or d == 1:
        return max(1, len(variances))  # a subspace that holds every row has unbounded evidence
    values = np.maximum(variances / variances[0], 1e-300)
    k = np.arange(1, d)
    noise = np.cumsum(values[::-1])[::-1][1:] / (d - k)
    logs = np.log(values)
    log_sums = np.cumsum(logs)[:-1]

    def compute_log_gaps(larger: np.ndarray, smaller: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(larger - smaller, EPS * larger))

    # The log-determinant of the Hessian, with 1/b - 1/a written as (a - b) / (a b).
    gaps = np.triu(compute_log_gaps(values[:, None], values), 1)
    retained_terms = np.cumsum(gaps.sum(axis=0))[:-1] - (k - 1) * log_sums
    noise_terms = np.triu(compute_log_gaps(values[:-1, None], noise)).sum(axis=0)
    angle_counts = d * k - k * (k + 1) / 2
    curvature = (
        np.cumsum(gaps.sum(axis=1))[:-1]
        + retained_terms
        + (d - k) * (noise_terms - log_sums - k * np.log(noise))
        + angle_counts * np.log(n)
    )
    halves = (d - k + 1) / 2
    prior = np.cumsum(gammaln(halves) - halves * np.log(np.pi) - np.log(2))
    likelihood = -n / 2 * (log_sums + (d - k) * np.log(noise))
    volume = (angle_counts + k) / 2 * np.log(2 * np.pi) - curvature / 2 - k / 2 * np.log(n)
    # The approximation diverges between equal eigenvalues, which define no unique subspace.
    has_gap = values[1:] < (1 - 1e-9) * values[:-1]
    return int(np.where(has_gap, prior + likelihood + volume, -np.inf).argmax()) + 1
