"""The intersection, union and difference of two fuzzy graphs on the same rows."""

import math

import numpy as np
from scipy.sparse import csr_array

from .memberships import restore_connectivity

_MISSING_WEIGHT = 1e-4  # of an edge that an operand excludes, so that the result stays connected
_BISECTION_STEPS, _MAX_LOG_POWER = 16, 8.0

type LinkedRows = tuple[csr_array, np.ndarray]  # a graph, and each row's first duplicate


def combine_graphs(
    operator: str, left: LinkedRows, right: LinkedRows, n_neighbors: int
) -> csr_array:
    """Return ``left * right``, ``left + right`` or ``left - right``, with connectivity restored."""
    pattern = left[0].copy() if operator == "-" else left[0] + right[0]
    pattern.sort_indices()
    rows = np.arange(pattern.shape[0]).repeat(np.diff(pattern.indptr))
    if not len(rows):
        return pattern.astype(np.float32)
    u, v = (_get_weights(*operand, rows, pattern.indices) for operand in (left, right))
    if operator == "-":
        return restore_connectivity(pattern, u * (1 - v).clip(_MISSING_WEIGHT))
    weights = (
        u + v - u * v if operator == "+" else u.clip(_MISSING_WEIGHT) * v.clip(_MISSING_WEIGHT)
    )
    return restore_connectivity(pattern, _calibrate_powers(weights, rows, n_neighbors))


def _get_weights(
    graph: csr_array, originals: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return the weights of the given edges, where a duplicate row has those of its original."""
    rows, columns = originals[rows], originals[columns]
    return np.where(rows == columns, 1.0, graph[rows, columns].astype(float))


def _calibrate_powers(weights: np.ndarray, rows: np.ndarray, n_neighbors: int) -> np.ndarray:
    """Scale each row's maximum to 1, and raise it to the power that sums to log2(n_neighbors)."""
    starts = np.flatnonzero(np.diff(rows, prepend=-1))
    lengths, logs = np.diff(starts, append=len(rows)), np.log(weights.clip(1e-30), dtype=np.float32)
    logs -= np.maximum.reduceat(logs, starts).repeat(lengths)
    log_powers = np.zeros(len(starts), np.float32)
    for step in range(1, _BISECTION_STEPS + 1):
        weights = np.exp((logs * np.exp(log_powers).repeat(lengths)).clip(-60))
        excess = np.add.reduceat(weights, starts) - math.log2(n_neighbors)
        log_powers += np.sign(excess) * (_MAX_LOG_POWER / 2**step)
    return weights
