"""Sample weights, which are None if all are 1: their validation and common reductions."""

import operator
from functools import partial

import numpy as np

from fastml import _threading
from fastml._errors import make_nonfinite_error
from fastml._kernels.linear import labels

from .arrays import Array, copy_array_to_host, get_namespace


def check_weights(weights: np.ndarray | None) -> None:
    """Raise ValueError if one of the contiguous float64 `weights` is negative or not finite."""
    if weights is None:
        return
    count_invalid = partial(labels.count_invalid_weights, weights)
    task_size = _threading.compute_task_size(len(weights), 0.4)
    if _threading.run_tasks(count_invalid, len(weights), task_size, operator.add):
        if not (is_finite := np.isfinite(weights)).all():
            row = is_finite.argmin()
            raise make_nonfinite_error(weights[row], f"sample_weight, row {row}")
        row = np.argmax(weights < 0)
        raise ValueError(
            f"Negative values in data passed to `sample_weight`: {weights[row]} in row {row}."
        )


def sum_weights(weights: np.ndarray | None, row_count: int) -> float:
    return row_count if weights is None else float(get_namespace(weights).sum(weights))


def count_positive_weights(weights: np.ndarray | None, row_count: int) -> int:
    return row_count if weights is None else int(get_namespace(weights).count_nonzero(weights))


def find_max_weight_row(weights: np.ndarray | None) -> int:
    """Return the index of the first row of maximum weight, which can serve as an origin."""
    return 0 if weights is None else int(weights.argmax())


def fill_weights(weights: np.ndarray | None, row_count: int) -> np.ndarray:
    """Return `weights`, or ones for None."""
    return np.ones(row_count) if weights is None else weights


def normalize_weights(weights: np.ndarray | None, row_count: int) -> np.ndarray:
    """Return (row_count,) weights that sum to 1."""
    return np.full(row_count, 1 / row_count) if weights is None else weights / weights.sum()


def select_optional(vector: np.ndarray | None, selection: slice | np.ndarray) -> np.ndarray | None:
    """Return ``vector[selection]`` of optional weights or class codes."""
    return None if vector is None else vector[selection]


def sum_by_class(codes: Array, weights: Array, class_count: int) -> np.ndarray:
    """Return the total weight of each class. `codes` and `weights` may be on a device."""
    if isinstance(codes, np.ndarray):
        return np.bincount(codes.astype(np.intp, copy=False), weights, class_count)
    xp, terms = get_namespace(codes), weights
    if weights is None:
        terms = xp.ones_like(codes, dtype=xp.float64)
    totals = [xp.sum(xp.where(codes == code, terms, 0.0)) for code in range(class_count)]
    return copy_array_to_host(xp.stack(totals))
