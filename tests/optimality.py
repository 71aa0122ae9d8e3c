"""The optimality conditions of a smooth loss plus a `Penalty`."""

import numpy as np


def compute_violations(penalty, coef, gradient):
    """Return the absolute minimum-norm subgradient at a feasible `coef`: 0 at the minimum."""
    weights = 1.0 if penalty.feature_weights is None else penalty.feature_weights
    l1, l2 = penalty.l1 * weights, penalty.l2 * weights
    at_zero = np.maximum((-gradient if penalty.positive else abs(gradient)) - l1, 0)
    return np.where(coef == 0, at_zero, abs(gradient + 2 * l2 * coef + l1 * np.sign(coef)))
