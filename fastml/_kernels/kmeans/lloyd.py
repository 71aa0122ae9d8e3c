"""The assignment step of Lloyd's algorithm: label each row, and update the cluster sums.

A center's *drift* accumulates, over the iterations, its own displacement plus the largest
displacement of another center. A label stays valid until the drift has grown by the margin between
the nearest and second-nearest center, so each row stores only the drift at which its label
*expires*.
"""

import numpy as np

from ..aliases import FloatArray, IntArray, Pointer
from ..compile import inline_helper, kernel
from ..elementary import sqrt
from ..gather import gather_rows
from ..packing import align_pointer, allocate_panel, load_transposed, round_up
from ..pairwise.pairs import compute_squared_distance
from ..vector import (
    broadcast_scalar,
    get_item_size,
    load,
    multiply_add,
    offset_pointer,
    store,
    sum_lanes,
)
from .center_distances import LANES
from .cluster_sums import ENTERED_INERTIA, ENTERED_WEIGHT, INERTIA, OFFSET, WEIGHT
from .nearest import (
    CENTER_BLOCK_SIZE,
    LABEL,
    NEAREST,
    SECOND_NEAREST,
    allocate_search_buffers,
    compute_assigned_distances,
    find_nearest,
)

_INDEX_BATCH_SIZE = 8192  # row indices per batch
_ROUND_UP, _ROUND_DOWN = (
    1 + 2.0**-30,
    1 - 2.0**-30,
)  # rounding must never delay the expiry of a label


@inline_helper
def _unpack_pair(panel: Pointer, stride: int, column_count: int, out: Pointer) -> None:
    """Copy 2 rows of `panel` to `out`. Both have their columns padded to full vectors."""
    padded_column_count = round_up(column_count, LANES)
    for j in range(0, padded_column_count, LANES):
        first_row, second_row = load_transposed(
            offset_pointer(panel, j * stride), get_item_size(panel) * stride, out
        )
        store(out, j, first_row)
        store(out, padded_column_count + j, second_row)


@inline_helper
def _add_row(
    row: Pointer, weight: float, centers: tuple[Pointer, int, int], label: int, sums: Pointer
) -> None:
    values, _, column_count = centers
    center, target = (
        offset_pointer(values, label * column_count),
        offset_pointer(sums, label * (OFFSET + column_count)),
    )
    vector_stop = column_count - column_count % LANES
    sum_of_squares = broadcast_scalar(0, sums)
    for j in range(0, vector_stop, LANES):
        difference = load(row, j) - load(center, j)
        store(target, OFFSET + j, multiply_add(difference, weight, load(target, OFFSET + j)))
        sum_of_squares = multiply_add(difference, difference, sum_of_squares)
    squared = sum_lanes(sum_of_squares)
    for j in range(vector_stop, column_count):
        tail_difference = row[j] - center[j]
        target[OFFSET + j] += weight * tail_difference
        squared += tail_difference * tail_difference
    target[WEIGHT] += weight
    target[INERTIA] += weight * squared
    if weight > 0:
        target[ENTERED_WEIGHT] += weight
        target[ENTERED_INERTIA] += weight * squared


@inline_helper
def _list_expired(
    labels: Pointer, expiry: Pointer, drift: Pointer, row_count: int, row_indices: Pointer
) -> int:
    index_count = 0
    for i in range(row_count):
        row_indices[index_count] = i
        index_count += not expiry[i] > drift[max(labels[i], 0)]
    return index_count


def allocate_workspace(
    row_count: int, center_count: int, column_count: int, block_row_count: int, dtype: np.dtype
) -> tuple[np.ndarray, ...]:
    """Allocate the buffers of `assign_rows`."""
    pair = np.empty(2 * (column_count + LANES))
    row_indices = np.arange(min(row_count, _INDEX_BATCH_SIZE), dtype=np.int32)
    return (
        allocate_panel(column_count + LANES, block_row_count, dtype),
        *allocate_search_buffers(center_count, column_count),
        pair,
        row_indices,
    )


@kernel
def assign_rows(
    blocks: IntArray,
    start: int,
    stop: int,
    centers: FloatArray,
    float32_filter: tuple[FloatArray, float, FloatArray],
    labels: IntArray,
    bounds: tuple[FloatArray, FloatArray],
    weights: FloatArray,
    sums: FloatArray,
    squared_distances: FloatArray,
    workspace: tuple[np.ndarray, ...],
    block_row_count: int,
) -> float:
    """Update `labels`, and move each reassigned row between the rows of `sums`.

    Label -1 means unassigned. `bounds` is (expiry, drift); these, `weights` and `sums` may be
    empty. Without bounds, a nonempty `squared_distances` receives each row's value for its center.
    Returns the number of rows evaluated, or NaN if a distance is not finite.
    """
    (expiry, drift), column_count = bounds, centers.shape[1]
    panel_workspace, scratch, results, pair, row_indices = workspace
    panel, stride, evaluated_count = align_pointer(panel_workspace), panel_workspace.shape[1], 0.0
    result_pointer, values, index_pointer = (
        offset_pointer(results, 0),
        offset_pointer(pair, 0),
        offset_pointer(row_indices, 0),
    )
    center_table, totals = (
        (offset_pointer(centers, 0), len(centers), column_count),
        offset_pointer(sums, 0),
    )
    filter_pointers, filter_workspace = (
        (
            offset_pointer(float32_filter[0], 0),
            float32_filter[1],
            offset_pointer(float32_filter[2], 0),
        ),
        offset_pointer(scratch, 0),
    )
    for base in range(start, stop, _INDEX_BATCH_SIZE):
        index_count = min(_INDEX_BATCH_SIZE, stop - base)
        block_labels, block_expiry, drift_pointer = (
            offset_pointer(labels, base),
            offset_pointer(expiry, base),
            offset_pointer(drift, 0),
        )
        if len(expiry):
            index_count = _list_expired(
                block_labels, block_expiry, drift_pointer, index_count, index_pointer
            )
        evaluated_count += index_count
        for first in range(0, index_count, block_row_count):
            row_count, selected_rows = (
                min(block_row_count, index_count - first),
                offset_pointer(index_pointer, first),
            )
            gather_rows(blocks, base, selected_rows, row_count, index_count - first, panel, stride)
            if row_count % CENTER_BLOCK_SIZE:
                for j in range(column_count):
                    for i in range(row_count, round_up(row_count, CENTER_BLOCK_SIZE)):
                        panel[j * stride + i] = panel[j * stride]
            for tile_start in range(0, row_count, CENTER_BLOCK_SIZE):
                tile, tile_row_count = (
                    offset_pointer(panel, tile_start),
                    min(CENTER_BLOCK_SIZE, row_count - tile_start),
                )
                if not find_nearest(
                    tile, stride, center_table, filter_pointers, filter_workspace, result_pointer
                ):
                    return np.nan
                if len(expiry):
                    for i in range(0, CENTER_BLOCK_SIZE, LANES):
                        second_distance, nearest_distance = (
                            sqrt(load(result_pointer, SECOND_NEAREST + i)),
                            sqrt(load(result_pointer, NEAREST + i)),
                        )
                        store(
                            result_pointer,
                            SECOND_NEAREST + i,
                            second_distance * _ROUND_DOWN - nearest_distance,
                        )
                    for i in range(tile_row_count):
                        expiry_drift = (
                            result_pointer[SECOND_NEAREST + i]
                            + drift_pointer[int(result_pointer[LABEL + i])]
                        )
                        block_expiry[selected_rows[tile_start + i]] = expiry_drift * _ROUND_DOWN
                unpacked = -1
                for i in range(tile_row_count):
                    index, new_label = selected_rows[tile_start + i], int(result_pointer[LABEL + i])
                    old_label, block_labels[index] = block_labels[index], new_label
                    if len(sums) and old_label != new_label:
                        if unpacked != i & -2:
                            unpacked = i & -2
                            _unpack_pair(
                                offset_pointer(tile, unpacked), stride, column_count, values
                            )
                        row = offset_pointer(values, (i & 1) * round_up(column_count, LANES))
                        weight = weights[base + index] if len(weights) else 1.0
                        _add_row(row, weight, center_table, new_label, totals)
                        if old_label >= 0:
                            _add_row(row, -weight, center_table, old_label, totals)
                if len(squared_distances):
                    out = offset_pointer(squared_distances, base + first + tile_start)
                    compute_assigned_distances(
                        tile,
                        stride,
                        tile_row_count,
                        center_table,
                        offset_pointer(block_labels, first + tile_start),
                        out,
                    )
    return evaluated_count


@kernel
def add_drift(old_centers: FloatArray, new_centers: FloatArray, drift: FloatArray) -> None:
    displacements, largest, second = np.empty(len(drift)), 0.0, 0.0
    column_count = old_centers.shape[1]
    for c in range(len(drift)):
        squared = compute_squared_distance(
            offset_pointer(new_centers, c * column_count),
            offset_pointer(old_centers, c * column_count),
            column_count,
        )
        displacements[c] = displacement = np.sqrt(squared)
        largest, second = max(largest, displacement), max(second, min(largest, displacement))
    for c in range(len(drift)):
        drift[c] = (
            drift[c] + displacements[c] + (second if displacements[c] == largest else largest)
        ) * _ROUND_UP
