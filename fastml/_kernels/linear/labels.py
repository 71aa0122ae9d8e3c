"""Kernels on one value per row: class labels and sample weights."""

import numpy as np

from ..aliases import BoolArray, FloatArray, IntArray
from ..compile import kernel
from ..vector import broadcast_scalar, get_lane_count, load, select_if_less, sum_lanes

_MAX_PROBES = 4096


@kernel
def count_invalid_weights(weights: FloatArray, start: int, stop: int) -> float:
    """Return the number of ``weights[start:stop]`` that are negative or not finite."""
    vector_stop = stop - (stop - start) % (2 * get_lane_count(weights))
    invalid = broadcast_scalar(0, weights)
    for i in range(start, vector_stop, 2 * get_lane_count(weights)):
        a, b = load(weights, i), load(weights, i + get_lane_count(weights))
        invalid += select_if_less(a, np.inf, select_if_less(a, 0, 1, 0), 1) + select_if_less(
            b, np.inf, select_if_less(b, 0, 1, 0), 1
        )
    invalid_count = sum_lanes(invalid)
    for i in range(vector_stop, stop):
        invalid_count += not 0 <= weights[i] < np.inf
    return invalid_count


@kernel
def find_label_range(labels: IntArray) -> tuple[int, int]:
    """Return the minimum and maximum of `labels`, which is not empty."""
    minimum = maximum = labels[0]
    for i in range(labels.size):
        minimum, maximum = min(minimum, labels[i]), max(maximum, labels[i])
    return minimum, maximum


@kernel
def encode_integer_labels(
    labels: IntArray, start: int, stop: int, min_label: int, codes: IntArray, is_present: BoolArray
) -> None:
    """Write ``labels - min_label`` to `codes`, and mark each such value in `is_present`."""
    for i in range(start, stop):
        code = np.uint32(labels[i] - min_label)
        codes[np.uint64(i)] = code
        # Unconditional writes would make threads contend for these cache lines.
        if not is_present[code]:
            is_present[code] = True


@kernel
def sample_classes(
    row_count: int, codes: IntArray, weights: FloatArray, sample_counts: IntArray, out: IntArray
) -> None:
    """Fill ``out[c]`` with indices of positive-weight rows of class c, spread over the data.

    Empty `codes` means one class, and empty `weights` means equal weights. `sample_counts` starts
    as zeros. A class with too few rows repeats some, and a class with none leaves ``out[c]``
    unchanged.
    """
    class_count, sample_size = out.shape
    probe_count = min(_MAX_PROBES, row_count)
    unfilled_count = missing_count = class_count
    position = 0.0
    # Golden-ratio probes, then a scan for rare classes.
    for iteration in range(probe_count + row_count):
        if unfilled_count == 0 or (iteration >= probe_count and missing_count == 0):
            break
        position += 0.6180339887498949
        position -= int(position)
        row = (
            min(int(position * row_count), row_count - 1)
            if iteration < probe_count
            else iteration - probe_count
        )
        code = codes[row] if codes.size else 0
        if sample_counts[code] < sample_size and (weights.size == 0 or weights[row] > 0):
            out[code, sample_counts[code]] = row
            sample_counts[code] += 1
            missing_count -= sample_counts[code] == 1
            unfilled_count -= sample_counts[code] == sample_size
    for code in range(class_count):
        for k in range(sample_counts[code], sample_size if sample_counts[code] else 0):
            out[code, k] = out[code, k - sample_counts[code]]
