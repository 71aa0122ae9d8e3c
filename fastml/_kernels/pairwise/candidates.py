"""The steps of the approximate neighbor search around its float32 matrix products."""

from ..aliases import FloatArray, IntArray
from ..compile import kernel
from ..vector import (
    broadcast_scalar,
    find_lowest_set_bit,
    get_lane_count,
    load_first,
    mask_not_greater,
    multiply_add,
    offset_pointer,
    store_first,
    sum_lanes,
)
from .pairs import compute_squared_distance


@kernel
def gather_centered(
    points: FloatArray, indices: IntArray, center: FloatArray, out: FloatArray, norms: FloatArray
) -> None:
    """Write ``points[indices] - center`` to `out`, and its squared row norms to `norms`."""
    column_count = len(center)
    for i in range(len(indices)):
        squares = broadcast_scalar(0, center)
        for j in range(0, column_count, get_lane_count(center)):
            remaining = column_count - j
            value = load_first(points, indices[i] * column_count + j, remaining)
            value -= load_first(center, j, remaining)
            store_first(out, i * column_count + j, remaining, value)
            squares = multiply_add(value, value, squares)
        norms[i] = sum_lanes(squares)


@kernel
def push_candidates(
    products: FloatArray,
    query_norms: FloatArray,
    point_norms: FloatArray,
    heap_rows: IntArray,
    first_index: int,
    heap_distances: FloatArray,
    heap_indices: IntArray,
) -> None:
    """Push the squared distances of query q onto the max-heap in row ``heap_rows[q]``.

    Column j of `products`, the inner products, is the point ``first_index + j``.
    """
    (query_count, point_count), k = products.shape, heap_distances.shape[1]
    for q in range(query_count):
        distances = offset_pointer(heap_distances, heap_rows[q] * k)
        indices = offset_pointer(heap_indices, heap_rows[q] * k)
        for start in range(0, point_count, get_lane_count(products)):
            remaining = point_count - start
            values = multiply_add(
                load_first(products, q * point_count + start, remaining),
                -2,
                load_first(point_norms, start, remaining),
            )
            passed_mask = mask_not_greater(values, distances[0] - query_norms[q])
            while passed_mask:
                j = start + find_lowest_set_bit(passed_mask)
                passed_mask &= passed_mask - 1
                if j >= point_count:
                    break
                distance = query_norms[q] + (point_norms[j] - (products[q, j] + products[q, j]))
                if distance >= distances[0]:
                    continue
                parent, child = 0, 1
                while child < k:
                    child += distances[min(child + 1, k - 1)] > distances[child]
                    if distances[child] <= distance:
                        break
                    distances[parent], indices[parent] = distances[child], indices[child]
                    parent, child = child, 2 * child + 1
                distances[parent], indices[parent] = distance, first_index + j


@kernel
def measure_candidates(
    points: FloatArray, query_indices: IntArray, candidates: IntArray, out: FloatArray
) -> None:
    """Set ``out[q, j]`` to the squared distance of ``query_indices[q]`` and its candidate j."""
    column_count = points.shape[1]
    for q in range(len(query_indices)):
        query = offset_pointer(points, query_indices[q] * column_count)
        for j in range(candidates.shape[1]):
            candidate = offset_pointer(points, candidates[q, j] * column_count)
            out[q, j] = compute_squared_distance(query, candidate, column_count)
