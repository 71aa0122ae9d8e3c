"""The range of magnitudes within which squares are representable in float64."""

import numpy as np

from fastml._errors import MagnitudeError

MIN_MAGNITUDE = 1e-140  # of a whole column; its reciprocal is the maximum
# Part of a column whose squares underflow counts as zero below this fraction of the whole column.
NEGLIGIBLE_FRACTION = 1e-15


def require_representable(values: np.ndarray, description: str) -> None:
    """Raise ValueError if `values` overflowed in a division by the standard deviation of X."""
    if not np.isfinite(values).all():
        raise ValueError(f"X varies so little that {description} overflow float64; rescale it.")


def require_summable(total_weight: float, magnitude: float) -> None:
    """Raise `MagnitudeError` if `total_weight` times ``magnitude**2`` may overflow in a merge."""
    if not total_weight * max(float(magnitude) * float(magnitude), 1.0) < 1e305:
        raise MagnitudeError.from_value("sample_weight, in total,", total_weight, is_overflow=True)
