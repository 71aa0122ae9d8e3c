"""A bracketing line search."""

import math
from collections.abc import Callable

_MAX_TRIALS = 50


def find_step_size[Point](
    try_step: Callable[[float], tuple[Point | None, bool]], min_interval: float
) -> Point | None:
    """Return the point at an acceptable step size, or None if no step size decreases the loss.

    ``try_step(step_size)`` returns the trial point, or None if its loss is too high, and whether
    the step is long enough. The search starts at 1. It also ends, with the last point, once the
    interval between a short and a long step size is at most `min_interval`.
    """
    lower, upper, step_size, best_point = 0.0, math.inf, 1.0, None
    for _ in range(_MAX_TRIALS):
        point, is_long_enough = try_step(step_size)
        if point is None:
            upper = step_size
        elif is_long_enough:
            return point
        else:
            best_point, lower = point, step_size
        if upper - lower <= min_interval:
            break
        step_size = 4 * lower if upper == math.inf else (lower + upper) / 2 if lower else upper / 4
    return best_point
