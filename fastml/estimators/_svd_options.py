"""The parameters with which `PCA` and `TruncatedSVD` trade accuracy for speed."""

from fastml._linalg.block_lanczos import CONVERGED, StoppingRule

_MAX_TOLERANCE = 0.1


def make_stopping_rule(solver: str, tol: float, power_iterations: int | str) -> StoppingRule:
    """Return the rule that is usually more accurate than scikit-learn with these parameters."""
    if solver == "randomized":
        iteration_count = 7 if power_iterations == "auto" else int(power_iterations)
        tolerance, min_passes = 0.5**iteration_count, 2 * iteration_count + 2
    elif solver == "arpack" and tol:
        tolerance, min_passes = min(tol, 1) ** 2, 0  # as SciPy's `svds` passes it to ARPACK
    else:
        return CONVERGED
    return StoppingRule(min(max(tolerance, CONVERGED.tol), _MAX_TOLERANCE), min_passes)
