"""Convert class scores to labels and probabilities. A single column holds two-class log-odds."""

import numpy as np

from fastml._kernels.linear.posterior import apply_softmax, find_row_argmax, subtract_row_max
from fastml._matrix.arrays import (
    Array,
    convert_dtype,
    copy_array_to_host,
    get_namespace,
    take_values,
)
from fastml._threading import run_tasks

_BLOCK_VALUES = 2**16


def predict_labels(scores: Array, classes: np.ndarray) -> Array:
    """Return the class with the highest score in each row. Only numbers can stay on a device."""
    if isinstance(scores, np.ndarray):
        return classes.take(_find_most_probable(scores))
    xp = get_namespace(scores)
    is_binary = scores.shape[1] == 1
    indices = xp.astype(scores[:, 0] > 0, xp.int64) if is_binary else xp.argmax(scores, axis=1)
    if classes.dtype.kind in "biuf":
        return take_values(classes, indices)
    return classes.take(copy_array_to_host(indices))


def _find_most_probable(scores: np.ndarray) -> np.ndarray:
    n, column_count = scores.shape
    if column_count == 1:
        return (scores[:, 0] > 0).view(np.uint8)
    class_indices = np.empty(n, np.intp)

    def find_block_argmax(start: int, stop: int) -> None:
        if column_count < 32:
            find_row_argmax(scores[start:stop], class_indices[start:stop])
        else:  # NumPy's vectorized argmax is faster on long rows
            scores[start:stop].argmax(axis=1, out=class_indices[start:stop])

    run_tasks(find_block_argmax, n, 4 * _BLOCK_VALUES // column_count + 1)
    return class_indices


def compute_probabilities(scores: np.ndarray, dtype: np.dtype, *, log: bool) -> np.ndarray:
    """Return the softmax of each row, or its logarithm. `scores` is overwritten."""
    if not isinstance(scores, np.ndarray):
        return _compute_on_device(scores, dtype, log)
    n, column_count = scores.shape
    result = (
        scores
        if column_count > 1 and dtype == np.float64
        else np.empty((n, max(2, column_count)), dtype)
    )

    def compute_rounded_log(total: np.ndarray) -> np.ndarray:
        # Rounded first, so that a probability that rounds to 1 has the logarithm 0.
        return np.log(total.astype(dtype, copy=False))

    def convert_log_odds(start: int, stop: int) -> None:
        log_odds, out = scores[start:stop, 0], result[start:stop]
        if log:
            log_normalizer = compute_rounded_log(1 + np.exp(-np.abs(log_odds)))
            out[:, 0], out[:, 1] = (
                np.minimum(-log_odds, 0) - log_normalizer,
                np.minimum(log_odds, 0) - log_normalizer,
            )
            return
        with np.errstate(over="ignore", divide="ignore"):
            np.exp(log_odds, out=log_odds)
            out[:, 0], out[:, 1] = 1 / (1 + log_odds), 1 / (1 + 1 / log_odds)

    def convert_scores(start: int, stop: int) -> None:
        block, out = scores[start:stop], result[start:stop]
        subtract_row_max(block)
        if log:
            np.subtract(
                block, compute_rounded_log(np.einsum("ij->i", np.exp(block)))[:, None], out=out
            )
        else:
            apply_softmax(block, out)

    run_tasks(
        convert_log_odds if column_count == 1 else convert_scores,
        n,
        _BLOCK_VALUES // (column_count + 1) + 1,
    )
    return result


def _compute_on_device(scores: Array, dtype: np.dtype, log: bool) -> Array:
    xp = get_namespace(scores)
    if scores.shape[1] == 1:
        scores = xp.concat([xp.zeros_like(scores), scores], axis=1)
    # An infinite log-odds is the maximum, and its difference from itself would be NaN.
    maxima = xp.max(scores, axis=1, keepdims=True)
    scores = xp.where(scores == maxima, 0.0, scores - maxima)
    terms = xp.exp(scores)
    totals = xp.sum(terms, axis=1, keepdims=True)
    result = scores - xp.log(convert_dtype(totals, dtype)) if log else terms / totals
    return convert_dtype(result, dtype)
