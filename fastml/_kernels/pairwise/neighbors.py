"""Exact nearest neighbors: bounding boxes prune leaves, float32 filters points, float64 decides.

Each leaf is packed relative to its own center and scaled to radius 1, so the filter is tight for
any offsets, units and outliers. A query stores its best points in a list sorted by squared distance
and then by index, after MARGIN sentinels of minus infinity. Most points inserted into a long list
would be evicted again, so they are deferred with their float32 bounds until few remain.

The search state of a query is one row of `records`: an upper limit on its k-th squared distance,
the count of deferred points, the list's squared distances, its indices, and the deferred points.
"""

import numpy as np

from ..aliases import FloatArray, IntArray, Pointer
from ..compile import inline_helper, kernel
from ..cpu import TILE_DEPTH, TILE_SIDE, VECTOR_BYTES
from ..lifetime import keep_alive
from ..packing import align_pointer
from ..vector import (
    find_lowest_set_bit,
    get_lane_count,
    load,
    load_first,
    mask_not_greater,
    multiply_add,
    offset_pointer,
    select_if_less,
    store,
    sum_lanes,
)
from .leaves import CENTER, HIGH, LEAF_SIZE
from .pairs import compute_squared_distance, product_tile

MARGIN = VECTOR_BYTES // 8
_LIMIT, _PENDING_COUNT, _LIST = range(3)  # offsets in a record
_FLOAT32_ROUND_UP = 1 + 2.0**-22
# Deferring is faster for a long list, and for a shorter one if exact distances are expensive.
_MIN_DEFERRED_NEIGHBORS, _MIN_DEFERRED_WIDE_NEIGHBORS, _MIN_WIDE_COLUMNS = 24, 5, 256


def make_records(query_count: int, k: int) -> np.ndarray:
    """Return the initial search state of `query_count` queries."""
    records = np.empty((query_count, _LIST + 2 * MARGIN + 8 * k))
    records[:, : _LIST + 2 * (MARGIN + k)] = np.inf
    records[:, _PENDING_COUNT], records[:, _LIST : _LIST + MARGIN] = 0, -np.inf
    return records


@inline_helper
def _get_segments(record: Pointer, k: int) -> tuple[Pointer, Pointer, Pointer]:
    """Return the squared distances, the indices and the deferred points of `record`."""
    return (
        offset_pointer(record, _LIST),
        offset_pointer(record, _LIST + MARGIN + k),
        offset_pointer(record, _LIST + 2 * (MARGIN + k)),
    )


@inline_helper
def _is_farther(a: float, i: float, b: float, j: float) -> bool:
    return (a > b) | ((a == b) & (i > j))


@inline_helper
def insert_neighbor(
    squared_distances: Pointer, indices: Pointer, end: int, squared: float, index: float
) -> None:
    """Insert a point into a sorted list and drop the last. Vector shifts are faster than a heap."""
    while _is_farther(squared_distances[end - 1], indices[end - 1], squared, index):
        end -= get_lane_count(squared_distances)
        best, best_indices = load(squared_distances, end), load(indices, end)
        previous, previous_indices = load(squared_distances, end - 1), load(indices, end - 1)
        is_replaced = select_if_less(
            squared, best, 1, select_if_less(best, squared, -1, best_indices - index)
        )
        is_shifted = select_if_less(
            squared, previous, 1, select_if_less(previous, squared, -1, previous_indices - index)
        )
        store(
            squared_distances,
            end,
            select_if_less(0, is_shifted, previous, select_if_less(0, is_replaced, squared, best)),
        )
        store(
            indices,
            end,
            select_if_less(
                0, is_shifted, previous_indices, select_if_less(0, is_replaced, index, best_indices)
            ),
        )


@inline_helper
def _may_improve(
    query: Pointer,
    record: Pointer,
    k: int,
    box: Pointer,
    min_index: int,
    column_count: int,
    nearest: Pointer,
) -> bool:
    """Return True if a point in `box`, of index `min_index` or more, could enter the list.

    The distance to the `nearest` point of `box` is computed like a point distance, so rounding
    never makes it exceed one.
    """
    vector_stop = column_count - column_count % get_lane_count(query)
    for j in range(0, vector_stop, get_lane_count(query)):
        x, low, high = load(query, j), load(box, j), load(box, HIGH * column_count + j)
        x = select_if_less(x, high, x, high)
        store(nearest, j, select_if_less(low, x, x, low))
    if vector_stop < column_count:
        remainder = column_count - vector_stop
        x, low = load_first(query, vector_stop, remainder), load_first(box, vector_stop, remainder)
        high = load_first(box, HIGH * column_count + vector_stop, remainder)
        x = select_if_less(x, high, x, high)
        store(nearest, vector_stop, select_if_less(low, x, x, low))
    bound, last = compute_squared_distance(query, nearest, column_count), MARGIN + k - 1
    best, best_indices, _ = _get_segments(record, k)
    return (bound <= record[_LIMIT]) & _is_farther(best[last], best_indices[last], bound, min_index)


@inline_helper
def _prepare_query(
    query: Pointer, center: Pointer, column_count: int, scale: float, out: Pointer
) -> float:
    """Write the factors that map a leaf's panel to ``|p|² - 2 q·p``, and return ``|q|²``.

    The last vector may overwrite the start of the next row of `out`.
    """
    sum_of_squares = load_first(query, 0, 0)
    for j in range(0, column_count, get_lane_count(query)):
        if j + get_lane_count(query) <= column_count:
            value = (load(query, j) - load(center, j)) * scale
        else:
            remainder = column_count - j
            value = (load_first(query, j, remainder) - load_first(center, j, remainder)) * scale
        store(out, j, value * -2)
        sum_of_squares = multiply_add(value, value, sum_of_squares)
    out[column_count] = 1
    return sum_lanes(sum_of_squares)


@inline_helper
def _prune_pending(
    pending: Pointer, capacity: int, pending_count: int, k: int, limit: float
) -> tuple[int, float]:
    """Lower `limit` to just above the k-th upper bound, and drop the points that exceed it.

    `pending` has 3 segments of length `capacity`: lower bounds, upper bounds and indices. Returns
    the new count and limit.
    """
    upper_bounds, point_indices = (
        offset_pointer(pending, capacity),
        offset_pointer(pending, 2 * capacity),
    )
    if pending_count >= k:
        low = 0.0
        if limit == np.inf:
            limit = 0.0
            for j in range(pending_count):
                limit = max(limit, upper_bounds[j])
        for _ in range(16):
            middle, above_count = (low + limit) / 2, load_first(upper_bounds, 0, 0)
            for j in range(0, pending_count, get_lane_count(upper_bounds)):
                above_count += select_if_less(
                    middle, load_first(upper_bounds, j, pending_count - j), 1, 0
                )
            below_count = pending_count - sum_lanes(above_count)
            low, limit = (middle, limit) if below_count < k else (low, middle)
            if k <= below_count <= k + k // 8:
                break
    retained_count = 0
    for j in range(pending_count):
        pending[retained_count], upper_bounds[retained_count], point_indices[retained_count] = (
            pending[j],
            upper_bounds[j],
            point_indices[j],
        )
        retained_count += pending[retained_count] <= limit
    return retained_count, limit


@inline_helper
def _add_candidate(
    query: Pointer,
    record: Pointer,
    k: int,
    i: int,
    estimate: float,
    error: float,
    points: Pointer,
    order: Pointer,
    column_count: int,
) -> None:
    """Defer or insert point `i`, whose squared distance is within `error` of `estimate`."""
    (best, best_indices, pending), capacity = _get_segments(record, k), 2 * k
    is_wide = column_count >= _MIN_WIDE_COLUMNS
    should_defer = k >= (_MIN_DEFERRED_WIDE_NEIGHBORS if is_wide else _MIN_DEFERRED_NEIGHBORS)
    start = int(record[_PENDING_COUNT])
    pending[2 * capacity + start], stop = i, start + 1
    if should_defer and 16 * error < estimate < np.inf:
        pending[start], pending[capacity + start] = estimate - error, estimate + error
        is_full = stop == capacity
        if is_full:
            stop, record[_LIMIT] = _prune_pending(pending, capacity, capacity, k, record[_LIMIT])
        if not is_full or stop <= k + k // 2:
            record[_PENDING_COUNT] = stop
            return
        record[_PENDING_COUNT] = start = 0  # their bounds overlap, so compute exact distances
    for j in range(start, stop):
        index = int(pending[2 * capacity + j])
        point = offset_pointer(points, index * column_count)
        squared = compute_squared_distance(query, point, column_count)
        insert_neighbor(best, best_indices, MARGIN + k, squared, order[index])
    record[_LIMIT] = min(record[_LIMIT], best[MARGIN + k - 1])


@kernel
def search_leaves(
    queries: FloatArray,
    excluded: IntArray,
    records: FloatArray,
    k: int,
    tree: tuple[np.ndarray, ...],
    leaf_order: IntArray,
    leaf_distances: FloatArray,
    query_leaf: int,
    point_records: FloatArray,
) -> bool:
    """Update the `records` of each query q with the points of some leaves, except ``excluded[q]``.

    Leaves are visited in `leaf_order`; `leaf_distances` bounds their squared distances to all
    `queries`. If those are the points of another leaf, `query_leaf` is its index, and otherwise -1.
    The same products can then update `point_records`, the records of all points, with the queries.
    Returns True if that was cheaper than a second search, and so was done, in the last leaf.
    """
    point_array, order_array, boxes, scales, min_indices, panels = tree
    points, order = offset_pointer(point_array, 0), offset_pointer(order_array, 0)
    (query_count, column_count), panel_row_count = queries.shape, panels.shape[2]
    factors = np.empty((query_count + TILE_DEPTH, column_count + 1), np.float32)
    workspace = np.empty((query_count + TILE_DEPTH + 1, panel_row_count), np.float32)
    active_queries, is_active = np.empty(query_count, np.int64), np.empty(query_count, np.bool_)
    squared_norms, errors = np.empty((2, query_count))
    nearest_point, point_limits = np.empty(column_count + MARGIN), np.empty(LEAF_SIZE, np.float32)
    products, lane_count = align_pointer(workspace), get_lane_count(workspace)
    max_limit, record_size, is_mutual = np.inf, records.shape[1], False
    for visit_index, leaf in enumerate(leaf_order):
        if leaf_distances[visit_index] > max_limit:
            continue
        box, scale = offset_pointer(boxes, leaf * 3 * column_count), scales[leaf]
        leaf_start, leaf_stop = leaf * LEAF_SIZE, min((leaf + 1) * LEAF_SIZE, len(point_array))
        inverse_scale_squared, max_limit, search_count = 1 / scale / scale, 0.0, 0
        for q in range(query_count):
            max_limit = max(max_limit, records[q, _LIMIT])
            is_active[q] = _may_improve(
                offset_pointer(queries, q * column_count),
                offset_pointer(records, q * record_size),
                k,
                box,
                min_indices[leaf],
                column_count,
                offset_pointer(nearest_point, 0),
            )
            search_count += is_active[q]
        if query_leaf >= 0 and search_count:
            point_limits[:] = -np.inf
            for i in range(leaf_start, leaf_stop):
                if _may_improve(
                    offset_pointer(points, i * column_count),
                    offset_pointer(point_records, i * record_size),
                    k,
                    offset_pointer(boxes, query_leaf * 3 * column_count),
                    min_indices[query_leaf],
                    column_count,
                    offset_pointer(nearest_point, 0),
                ):
                    limit = point_records[i, _LIMIT] * scale * scale
                    point_limits[i - leaf_start] = limit * _FLOAT32_ROUND_UP
                    search_count += 1
        is_mutual, active_count = search_count > query_count, 0
        for q in range(query_count):
            if is_active[q] or is_mutual:
                squared_norm = _prepare_query(
                    offset_pointer(queries, q * column_count),
                    offset_pointer(box, CENTER * column_count),
                    column_count,
                    scale,
                    offset_pointer(factors, active_count * (column_count + 1)),
                )
                active_queries[active_count], squared_norms[active_count] = q, squared_norm
                errors[active_count] = (column_count + 8) * (
                    2.0**-23 * (1 + np.sqrt(squared_norm)) + 2.0**-50 * squared_norm
                )
                active_count += 1
        unused_rows = offset_pointer(factors, active_count * (column_count + 1))
        for j in range(-active_count % TILE_DEPTH * (column_count + 1)):
            unused_rows[j] = 0  # subnormal numbers would slow the tile
        for first in range(leaf_start, leaf_stop, panel_row_count):
            panel = offset_pointer(panels, first * (column_count + 1))
            valid_mask = (
                -1 if leaf_stop - first >= panel_row_count else (1 << leaf_stop - first) - 1
            )
            # A separate loop, because the tile needs every register.
            for e in range(0, active_count, TILE_DEPTH):
                right = offset_pointer(factors, e * (column_count + 1))
                values = offset_pointer(products, e * panel_row_count)
                product_tile(
                    panel, panel_row_count, column_count + 1, right, values, panel_row_count
                )
            for e in range(active_count):
                q = active_queries[e]
                values = offset_pointer(products, e * panel_row_count)
                slack = errors[e] - squared_norms[e]
                cutoff = records[q, _LIMIT] * scale * scale + slack
                # Side 0 offers the points to the query, and side 1 the query to the points.
                for side in range(0 if is_active[q] else 1, 2 if is_mutual else 1):
                    passed_mask = 0
                    for v in range(0, TILE_SIDE * lane_count, lane_count):
                        vector = load(values, v)
                        if side:
                            vector -= load(point_limits, first - leaf_start + v)
                        passed_mask |= mask_not_greater(vector, slack if side else cutoff) << v
                    passed_mask &= valid_mask
                    while passed_mask:
                        lane = find_lowest_set_bit(passed_mask)
                        i, passed_mask = first + lane, passed_mask & (passed_mask - 1)
                        if side:
                            query = offset_pointer(points, i * column_count)
                            record = offset_pointer(point_records, i * record_size)
                        elif order[i] == excluded[q]:
                            continue
                        else:
                            query = offset_pointer(queries, q * column_count)
                            record = offset_pointer(records, q * record_size)
                        if values[lane] > np.float32(record[_LIMIT] * scale * scale + slack):
                            continue  # an earlier candidate has lowered the limit
                        _add_candidate(
                            query,
                            record,
                            k,
                            query_leaf * LEAF_SIZE + q if side else i,
                            (values[lane] + squared_norms[e]) * inverse_scale_squared,
                            errors[e] * inverse_scale_squared,
                            points,
                            order,
                            column_count,
                        )
    keep_alive(workspace)
    return is_mutual


@kernel
def complete_records(
    queries: FloatArray,
    records: FloatArray,
    tree: tuple[np.ndarray, ...],
    distances: FloatArray,
    indices: IntArray,
) -> None:
    """Insert the deferred points of `records`, and write the `distances` and `indices`.

    A bucket sort orders them first, so that each insertion shifts few entries.
    """
    (points, order), column_count, k = tree[:2], queries.shape[1], distances.shape[1]
    capacity = 2 * k
    bucket_starts, buckets, ranking = np.empty((3, capacity + 2), np.int64)
    for q in range(len(queries)):
        query = offset_pointer(queries, q * column_count)
        record = offset_pointer(records, q * records.shape[1])
        best, best_indices, pending = _get_segments(record, k)
        count = _prune_pending(pending, capacity, int(record[_PENDING_COUNT]), k, record[_LIMIT])[0]
        low, high = np.inf, 0.0
        for j in range(count):
            point = offset_pointer(points, int(pending[2 * capacity + j]) * column_count)
            pending[j] = squared = compute_squared_distance(query, point, column_count)
            low, high = min(low, squared), max(high, squared)
        for j in range(capacity + 2):
            bucket_starts[j] = 0
        bucket_scale = capacity / (high - low)
        for j in range(count):
            position = (pending[j] - low) * bucket_scale
            buckets[j] = int(position) if position < capacity else capacity
            bucket_starts[buckets[j] + 1] += 1
        total = 0
        for j in range(capacity + 1):
            total += bucket_starts[j]
            bucket_starts[j] = total
        for j in range(count):
            ranking[bucket_starts[buckets[j]]] = j
            bucket_starts[buckets[j]] += 1
        end = MARGIN
        while end < MARGIN + k and best_indices[end] < np.inf:
            end += 1
        for rank in range(count):
            squared, index = (
                pending[ranking[rank]],
                order[int(pending[2 * capacity + ranking[rank]])],
            )
            end = min(end + 1, MARGIN + k)
            insert_neighbor(best, best_indices, end, squared, index)
        for j in range(k):
            distances[q, j], indices[q, j] = np.sqrt(best[MARGIN + j]), best_indices[MARGIN + j]
