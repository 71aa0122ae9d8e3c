"""Nearest-center search for packed rows.

Float32 products, with an error bound, filter the centers. Where the result is ambiguous, float64
differences decide among the centers that passed the filter.
"""

import numpy as np

from ..aliases import FloatArray, Pointer
from ..compile import inline_helper, kernel
from ..cpu import TILE_DEPTH, TILE_SIDE
from ..packing import align_pointer, gather_transposed
from ..pairwise.pairs import compute_squared_distance, product_tile
from ..vector import (
    broadcast_scalar,
    get_lane_count,
    load,
    load_as,
    mask_not_greater,
    multiply_add,
    offset_pointer,
    select_if_less,
    store,
)
from .center_distances import CENTER_GROUP_SIZE, LANES, compute_pair_distances

CENTER_BLOCK_SIZE = TILE_SIDE * 2 * LANES  # rows filtered at once
_CENTER_BATCH_SIZE = 48  # centers per batch, so that their products fit L1
_MAX_UNFILTERED_CENTERS = 4  # up to this count, the filter costs more than it saves
_UNDERFLOW = 2.0**-100

# The rows of `results`: the nearest center's index, an upper bound on its squared distance, a lower
# bound on that of every other center, and the largest filter value of a candidate.
LABEL, NEAREST, SECOND_NEAREST, _CUTOFF = (row * CENTER_BLOCK_SIZE for row in range(4))


@inline_helper
def _get_error_bound(column_count: int) -> float:
    """Return the error bound of a filtered squared distance, relative to the squared norms."""
    return (column_count + 8) * 2.0**-23


@kernel
def prepare_float32_filter(
    centers: FloatArray, origin: FloatArray, factors: FloatArray, is_float32: bool
) -> float:
    """Fill the zero-initialized `origin` and `factors`, and return the coordinate scale.

    The dot product of ``factors[c]`` and a scaled row followed by 1 is slightly below
    ``|c|² - 2 x·c``. If `is_float32`, `origin` is exactly representable in float32.
    """
    center_count, column_count = centers.shape
    for c in range(center_count):
        for j in range(column_count):
            origin[j] += centers[c, j] * (1 / center_count)
    central_index, minimum, maximum = 0, np.inf, 0.0
    for c in range(center_count):
        squared = compute_squared_distance(
            offset_pointer(centers, c * column_count), offset_pointer(origin, 0), column_count
        )
        maximum = max(maximum, squared)
        if squared < minimum:
            central_index, minimum = c, squared
    # Unlike the mean, this origin is robust to an outlying center.
    for j in range(column_count):
        origin[j] = (
            np.float32(centers[central_index, j]) if is_float32 else centers[central_index, j]
        )
    scale = 2.0**20 / np.sqrt(maximum) if maximum > 1e-280 else 1.0
    for c in range(center_count):
        for j in range(column_count):
            factors[c, j] = (centers[c, j] - origin[j]) * (-2 * scale)
        squared = compute_squared_distance(
            offset_pointer(centers, c * column_count), offset_pointer(origin, 0), column_count
        )
        factors[c, column_count] = squared * scale * scale * (1 - _get_error_bound(column_count))
    return scale


@inline_helper
def _update_nearest(values: Pointer, first: int, center_count: int, results: Pointer) -> None:
    """Update the label and the 2 smallest values in `results` with `center_count` centers."""
    label, minimum, second = (
        load(results, LABEL),
        load(results, NEAREST),
        load(results, SECOND_NEAREST),
    )
    center_index = broadcast_scalar(first, results)
    for c in range(center_count):
        value = load(values, c * CENTER_BLOCK_SIZE)
        larger = select_if_less(value, minimum, minimum, value)
        second = select_if_less(larger, second, larger, second)
        label = select_if_less(value, minimum, center_index, label)
        minimum = select_if_less(value, minimum, value, minimum)
        center_index += 1
    store(results, LABEL, label)
    store(results, NEAREST, minimum)
    store(results, SECOND_NEAREST, second)


@inline_helper
def _reset_results(results: Pointer, row_count: int) -> None:
    for i in range(0, row_count, get_lane_count(results)):
        store(results, LABEL + i, broadcast_scalar(0, results))
        store(results, NEAREST + i, broadcast_scalar(np.inf, results))
        store(results, SECOND_NEAREST + i, broadcast_scalar(np.inf, results))


@inline_helper
def _convert_to_float32(
    panel: Pointer,
    stride: int,
    column_count: int,
    float32_filter: tuple[Pointer, float, Pointer],
    out: Pointer,
    squared_norms: Pointer,
) -> None:
    """Write shifted, scaled rows and a column of ones to `out`, and fill `squared_norms`."""
    (origin, scale, _), lane_count = float32_filter, get_lane_count(panel)
    for i in range(0, CENTER_BLOCK_SIZE, 4 * lane_count):
        a = b = c = d = broadcast_scalar(0, panel)
        for j in range(column_count):
            column, shift = offset_pointer(panel, j * stride + i), origin[j]
            x, y = (load(column, 0) - shift) * scale, (load(column, lane_count) - shift) * scale
            u = (load(column, 2 * lane_count) - shift) * scale
            v = (load(column, 3 * lane_count) - shift) * scale
            a, b = multiply_add(x, x, a), multiply_add(y, y, b)
            c, d = multiply_add(u, u, c), multiply_add(v, v, d)
            for k in range(4):
                store(out, j * CENTER_BLOCK_SIZE + i + k * lane_count, (x, y, u, v)[k])
        for k in range(4):
            store(squared_norms, i + k * lane_count, (a, b, c, d)[k])
            store(
                out,
                column_count * CENTER_BLOCK_SIZE + i + k * lane_count,
                broadcast_scalar(1, panel),
            )


@inline_helper
def _filter_centers(
    panel: Pointer,
    stride: int,
    centers: tuple[Pointer, int, int],
    float32_filter: tuple[Pointer, float, Pointer],
    products: Pointer,
    results: Pointer,
) -> None:
    (_, center_count, column_count), (_, scale, factors) = centers, float32_filter
    approximate = offset_pointer(products, (center_count + TILE_DEPTH) * CENTER_BLOCK_SIZE)
    float32_panel = offset_pointer(approximate, _CUTOFF)
    _convert_to_float32(
        panel, stride, column_count, float32_filter, float32_panel, offset_pointer(results, _CUTOFF)
    )
    _reset_results(approximate, CENTER_BLOCK_SIZE)
    for first in range(0, center_count, _CENTER_BATCH_SIZE):
        batch_size = min(_CENTER_BATCH_SIZE, center_count - first)
        for c in range(first, first + batch_size, TILE_DEPTH):
            right = offset_pointer(factors, c * (column_count + 1))
            product_tile(
                float32_panel,
                CENTER_BLOCK_SIZE,
                column_count + 1,
                right,
                offset_pointer(products, c * CENTER_BLOCK_SIZE),
                CENTER_BLOCK_SIZE,
            )
        for i in range(0, CENTER_BLOCK_SIZE, get_lane_count(approximate)):
            _update_nearest(
                offset_pointer(products, first * CENTER_BLOCK_SIZE + i),
                first,
                batch_size,
                offset_pointer(approximate, i),
            )
    # The nearest center's squared norm is at most twice the row's plus twice their squared
    # distance.
    error, inverse_scale_squared = _get_error_bound(column_count), 1 / scale / scale
    error_factor = 1 / max(1 - 5 * error, 0.0)
    for i in range(0, CENTER_BLOCK_SIZE, LANES):
        squared_norm = load(results, _CUTOFF + i)
        upper_bound = (
            load_as(approximate, NEAREST + i, results) + squared_norm * (1 + 6 * error) + _UNDERFLOW
        ) * error_factor
        # Otherwise float32 may have overflowed.
        upper_bound = select_if_less(squared_norm, 2.0**150, upper_bound, np.inf)
        lower_offset = squared_norm * (1 - error) - _UNDERFLOW
        store(results, LABEL + i, load_as(approximate, LABEL + i, results))
        store(results, NEAREST + i, upper_bound * inverse_scale_squared)
        store(
            results,
            SECOND_NEAREST + i,
            (load_as(approximate, SECOND_NEAREST + i, results) + lower_offset)
            * inverse_scale_squared,
        )
        store(results, _CUTOFF + i, upper_bound - lower_offset)


@inline_helper
def _mask_within_limits(values: Pointer, limits: Pointer) -> int:
    """Return a bit mask of the rows of a group whose `values` do not exceed `limits`."""
    bits = 0
    for i in range(0, CENTER_GROUP_SIZE, LANES):
        bits |= mask_not_greater(load_as(values, i, limits), load(limits, i)) << i
    return bits


def allocate_search_buffers(center_count: int, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Allocate the `workspace` and `results` of `find_nearest`."""
    return np.empty(
        (center_count + TILE_DEPTH + column_count + 5, CENTER_BLOCK_SIZE), np.float32
    ), np.empty(9 * CENTER_BLOCK_SIZE)


@inline_helper
def find_nearest(
    panel: Pointer,
    stride: int,
    centers: tuple[Pointer, int, int],
    float32_filter: tuple[Pointer, float, Pointer],
    workspace: FloatArray,
    results: Pointer,
) -> bool:
    """Fill `results` for CENTER_BLOCK_SIZE rows. Return False if a distance is not finite.

    Ties go to the lowest index. `centers` is as in `compute_pair_distances`, and `float32_filter`
    is (origin, scale, factors).
    """
    center_count, products, finite = centers[1], align_pointer(workspace), True
    is_filtered, squared_distances = (
        center_count > _MAX_UNFILTERED_CENTERS,
        offset_pointer(results, 4 * CENTER_BLOCK_SIZE),
    )
    if is_filtered:
        _filter_centers(panel, stride, centers, float32_filter, products, results)
    for first in range(0, CENTER_BLOCK_SIZE, CENTER_GROUP_SIZE):
        group = offset_pointer(results, first)
        ambiguous_mask = (
            _mask_within_limits(
                offset_pointer(group, SECOND_NEAREST), offset_pointer(group, NEAREST)
            )
            if is_filtered
            else -1
        )
        if not ambiguous_mask:
            continue
        exact, cutoff = (
            offset_pointer(results, 6 * CENTER_BLOCK_SIZE) if is_filtered else group,
            offset_pointer(group, _CUTOFF),
        )
        _reset_results(exact, CENTER_GROUP_SIZE)
        for c in range(0, center_count, 2):
            batch_size, values = (
                min(2, center_count - c),
                offset_pointer(products, c * CENTER_BLOCK_SIZE + first),
            )
            last = offset_pointer(values, (batch_size - 1) * CENTER_BLOCK_SIZE)
            if not is_filtered or ambiguous_mask & (
                _mask_within_limits(values, cutoff) | _mask_within_limits(last, cutoff)
            ):
                compute_pair_distances(
                    offset_pointer(panel, first),
                    stride,
                    centers,
                    c,
                    squared_distances,
                    CENTER_BLOCK_SIZE,
                )
                for i in range(0, CENTER_GROUP_SIZE, LANES):
                    _update_nearest(
                        offset_pointer(squared_distances, i),
                        c,
                        batch_size,
                        offset_pointer(exact, i),
                    )
        for i in range(CENTER_GROUP_SIZE if is_filtered else 0):
            # The skipped centers are farther than the previous NEAREST.
            if ambiguous_mask >> i & 1:
                group[SECOND_NEAREST + i] = min(exact[SECOND_NEAREST + i], group[NEAREST + i])
                group[LABEL + i], group[NEAREST + i] = exact[LABEL + i], exact[NEAREST + i]
        for i in range(0, CENTER_GROUP_SIZE, LANES):
            finite &= not mask_not_greater(
                broadcast_scalar(np.inf, group), load(group, NEAREST + i)
            )
    return finite


@inline_helper
def compute_assigned_distances(
    panel: Pointer,
    stride: int,
    row_count: int,
    centers: tuple[Pointer, int, int],
    labels: Pointer,
    out: Pointer,
) -> None:
    """Set ``out[i]`` to the squared distance from row i to center ``labels[i]`` (int32)."""
    values, _, column_count = centers
    vector_stop, even_column_count = row_count - row_count % LANES, column_count - column_count % 2
    for i in range(0, vector_stop, LANES):
        a = b = broadcast_scalar(0, out)
        for j in range(0, even_column_count, 2):
            p, q = gather_transposed(
                offset_pointer(values, j), 8 * column_count, offset_pointer(labels, i), out
            )
            x = load_as(panel, j * stride + i, out) - p
            y = load_as(panel, (j + 1) * stride + i, out) - q
            a, b = multiply_add(x, x, a), multiply_add(y, y, b)
        store(out, i, a + b)
    for i in range(vector_stop, row_count):
        out[i] = 0
    for j in range(0 if vector_stop < row_count else even_column_count, column_count):
        for i in range(vector_stop if j < even_column_count else 0, row_count):
            difference = panel[j * stride + i] - values[labels[i] * column_count + j]
            out[i] += difference * difference
