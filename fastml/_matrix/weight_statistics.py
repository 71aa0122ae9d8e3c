"""Mergeable statistics of sample weights, and the degrees of freedom that follow from them.

In a variance, integer weights are frequencies, and any others are reliability weights as in
``np.cov(aweights=...)``. Unweighted rows have None in place of the statistics.
"""

from typing import Any, Literal, TypedDict

import numpy as np

from fastml import _threading
from fastml._kernels.cpu import VECTOR_BYTES
from fastml._kernels.linear.weights import MAX_FREQUENCY, sum_weights

from .arrays import get_namespace


class WeightStatistics(TypedDict):
    """A plain dictionary, so that pickles reference no private class."""

    total: float
    count: float  # of positive weights
    log_sum: float  # of positive weights
    # 1 - sum(w**2) / total**2, summed over pairs of rows so that it does not cancel.
    pair_fraction: float
    # "frequency" marks a stored summary whose weights count rows whatever their values.
    kind: Literal["integer", "real", "frequency"]


def compute_weight_statistics(weights: Any) -> WeightStatistics | None:
    """Summarize checked weights, which may be on a device."""
    if weights is None:
        return None
    if not isinstance(weights, np.ndarray):
        return _compute_on_device(weights)

    def run_task(start: int, stop: int) -> WeightStatistics:
        scale, workspace = 1.0, np.empty(VECTOR_BYTES // 8)
        total, pair_sum, positive_count, log_sum, fraction = sum_weights(
            weights, start, stop, scale, workspace
        )
        if positive_count and not 1e-100 < total < 1e100:  # products of weights may be out of range
            scale = 1 / min(max(total, 1e-300), 1e300)
            total, pair_sum, *_ = sum_weights(weights, start, stop, scale, workspace)
        return {
            "total": total / scale,
            "count": positive_count,
            "log_sum": log_sum,
            "pair_fraction": 2 * pair_sum / (total * total or 1.0),
            "kind": "real" if fraction else "integer",
        }

    task_size = _threading.compute_task_size(len(weights), 0.5)
    return _threading.run_tasks(run_task, len(weights), task_size, _add_statistics)


def _compute_on_device(weights: Any) -> WeightStatistics:
    xp = get_namespace(weights)
    total = float(xp.sum(weights))
    normalized = weights / (total or 1.0)
    is_integer = xp.all((xp.floor(weights) == weights) & (weights < MAX_FREQUENCY))
    return {
        "total": total,
        "count": float(xp.count_nonzero(weights)),
        "log_sum": float(xp.sum(xp.log(xp.where(weights > 0, weights, 1.0)))),
        "pair_fraction": 2 * float(xp.sum(normalized[1:] * xp.cumulative_sum(normalized)[:-1])),
        "kind": "integer" if is_integer else "real",
    }


def fill_weight_statistics(statistics: WeightStatistics | None, total: float) -> WeightStatistics:
    """Return `statistics`, or if it is None, those of `total` unweighted rows."""
    return statistics or {
        "total": total,
        "count": total,
        "log_sum": 0.0,
        "pair_fraction": 1 - 1 / (total or 1.0),
        "kind": "integer",
    }


def merge_weight_statistics(
    a: WeightStatistics | None,
    a_total: np.ndarray | float,
    b: WeightStatistics | None,
    b_total: np.ndarray | float,
) -> WeightStatistics | None:
    """Return the statistics of two sets of rows, given their total weights (by class, if any)."""
    if a is None and b is None:
        return None
    return _add_statistics(
        a or fill_weight_statistics(a, float(np.sum(a_total))),
        b or fill_weight_statistics(b, float(np.sum(b_total))),
    )


def _add_statistics(a: WeightStatistics, b: WeightStatistics) -> WeightStatistics:
    total, kinds = a["total"] + b["total"], (a["kind"], b["kind"])
    p, q = a["total"] / (total or 1.0), b["total"] / (total or 1.0)
    return {
        "total": total,
        "count": a["count"] + b["count"],
        "log_sum": a["log_sum"] + b["log_sum"],
        "pair_fraction": p * p * a["pair_fraction"] + q * q * b["pair_fraction"] + 2 * p * q,
        "kind": "frequency" if "frequency" in kinds else "real" if "real" in kinds else "integer",
    }


def compute_effective_row_count(statistics: WeightStatistics | None, total: float) -> float:
    """Return `total` for frequency weights, else Kish's ``sum(w)**2 / sum(w**2)``."""
    if statistics is None or statistics["kind"] != "real":
        return total
    return 1 / (1 - statistics["pair_fraction"])


def compute_variance_divisor(
    statistics: WeightStatistics | None, total: float, ddof: float = 1
) -> float:
    """Return the divisor that turns a weighted sum of squares into a variance, if positive."""
    if statistics is None or statistics["kind"] != "real":
        return total - ddof
    return total * (1 - ddof + ddof * statistics["pair_fraction"])
