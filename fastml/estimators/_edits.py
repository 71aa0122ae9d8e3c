"""Detection of fitted attributes that a user has modified."""

import numpy as np
from numpy.typing import ArrayLike


def is_edited(attribute: ArrayLike, fitted_value: ArrayLike) -> bool:
    """Return True if `attribute` differs from the float64 `fitted_value` rounded to its dtype."""
    if attribute is fitted_value:
        return False
    attribute = np.asarray(attribute)
    rounded = np.asarray(fitted_value, np.float32 if attribute.dtype == np.float32 else np.float64)
    return attribute.shape != rounded.shape or bool(np.count_nonzero(attribute != rounded))
