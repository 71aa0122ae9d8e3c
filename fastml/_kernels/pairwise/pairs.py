"""Distances and kernel values between queries and packed points, computed with a register tile.

Points are packed once into column-major *panels* with the row count of a tile: their shifted
coordinates, then their squared norms.
"""

import math

import numpy as np

from ..aliases import FloatArray, Pointer, Vector
from ..compile import inline_helper, kernel
from ..cpu import L2_BYTES, LINE_BYTES, TILE_DEPTH, TILE_SIDE, VECTOR_BYTES
from ..elementary import bounded_expm1, exp, sqrt, tanh
from ..interleaved import get_interleaved_lane_count, load_interleaved, make_interleaved_zeros
from ..packing import align_pointer
from ..tile import make_matmul_tile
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
    store_first,
    sum_lanes,
)

product_tile = make_matmul_tile(TILE_DEPTH)

# With s the squared distance and p the dot product: scale * s, its square root, exp(scale * s),
# tanh(scale * p + offset), and (scale * p + offset) ** degree. The _INCREMENT variant of a function
# f is f(base + x) - f(base), computed without cancellation. The Gaussian's base is 0.
SQUARED, DISTANCE, GAUSSIAN, GAUSSIAN_INCREMENT = range(4)
SIGMOID, SIGMOID_INCREMENT, POWER, POWER_INCREMENT = range(4, 8)

POINT_BLOCK_SIZE = 512  # points whose products with one tile of queries stay in L1
# A squared distance below this fraction of the squared norms is recomputed.
_CANCELLATION_RATIO = 2.0**-9


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    buffer = np.zeros(math.prod(shape) + LINE_BYTES, dtype)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % LINE_BYTES)


def allocate_panels(point_count: int, column_count: int, dtype: np.dtype) -> np.ndarray:
    """Allocate aligned, zero-initialized panels for `pack_points`."""
    panel_row_count = TILE_SIDE * VECTOR_BYTES // dtype.itemsize
    return allocate_aligned_zeros(
        (-(-point_count // panel_row_count), column_count + 1, panel_row_count), dtype
    )


@inline_helper
def _shift_point(
    point: Pointer, origin: Pointer, column_count: int, scale: float, out: Pointer, stride: int
) -> float:
    """Write ``(point - origin) * scale``, and return its squared norm."""
    squared_norm = 0.0
    for j in range(column_count):
        out[j * stride] = value = (point[j] - origin[j]) * scale
        squared_norm += value * value
    return squared_norm


@kernel
def pack_points(
    points: FloatArray, start: int, stop: int, origin: FloatArray, scale: float, panels: FloatArray
) -> None:
    column_count, panel_row_count = points.shape[1], panels.shape[2]
    for i in range(start, stop):
        out = offset_pointer(
            panels,
            i // panel_row_count * (column_count + 1) * panel_row_count + i % panel_row_count,
        )
        point = offset_pointer(points, i * column_count)
        out[column_count * panel_row_count] = _shift_point(
            point, offset_pointer(origin, 0), column_count, scale, out, panel_row_count
        )


@inline_helper
def compute_squared_distance(a: Pointer, b: Pointer, column_count: int) -> float:
    """Return ``|a - b|²``, computed from the differences to avoid cancellation."""
    lane_count, first = get_lane_count(a), 0
    p = q = r = s = load_first(a, 0, 0)
    # 4 independent sums hide the instruction latency.
    while first + 4 * lane_count <= column_count:
        x, y = offset_pointer(a, first), offset_pointer(b, first)
        t, u = load(x, 0) - load(y, 0), load(x, lane_count) - load(y, lane_count)
        v, w = (
            load(x, 2 * lane_count) - load(y, 2 * lane_count),
            load(x, 3 * lane_count) - load(y, 3 * lane_count),
        )
        p, q = multiply_add(t, t, p), multiply_add(u, u, q)
        r, s = multiply_add(v, v, r), multiply_add(w, w, s)
        first += 4 * lane_count
    sum_of_squares = (p + q) + (r + s)
    for j in range(first, column_count, lane_count):
        difference = load_first(a, j, column_count - j) - load_first(b, j, column_count - j)
        sum_of_squares = multiply_add(difference, difference, sum_of_squares)
    return sum_lanes(sum_of_squares)


@inline_helper
def _convert_to_squared_distances(
    products: Pointer,
    point_count: int,
    query: Pointer,
    squared_norm: float,
    points: Pointer,
    panel: Pointer,
    column_count: int,
) -> None:
    lane_count = get_lane_count(products)
    panel_row_count = TILE_SIDE * lane_count
    for i in range(0, point_count, lane_count):
        squared_norms = (
            load(
                panel,
                (i // panel_row_count * (column_count + 1) + column_count) * panel_row_count
                + i % panel_row_count,
            )
            + squared_norm
        )
        squared_distances = multiply_add(load(products, i), -2, squared_norms)
        store(products, i, squared_distances)
        canceled_mask = mask_not_greater(squared_distances, squared_norms * _CANCELLATION_RATIO)
        while canceled_mask:
            k = i + find_lowest_set_bit(canceled_mask)
            canceled_mask &= canceled_mask - 1
            if k < point_count:
                products[k] = compute_squared_distance(
                    query, offset_pointer(points, k * column_count), column_count
                )


@inline_helper
def _compute_power_increment(
    base: float, increment: Vector, degree: int, zero: Vector
) -> tuple[float, Vector]:
    """Return ``base**degree`` and ``(base + increment)**degree - base**degree``, by squaring."""
    power, remainder = 1.0, zero
    while degree:
        if degree & 1:
            power, remainder = (
                power * base,
                multiply_add(remainder, increment + base, increment * power),
            )
        base, increment, degree = base * base, increment * (increment + 2 * base), degree >> 1
    return power, remainder


@inline_helper
def _compute_tanh_increment(base: float, increment: Vector, decay: float) -> Vector:
    """Return ``tanh(base + increment) - tanh(base)``. `decay` is ``exp(-2 |base|)``."""
    sign = -1.0 if base < 0 else 1.0
    exponent = increment * (-2 * sign)
    change = bounded_expm1(select_if_less(700, exponent, 700, exponent)) * decay
    return change * (-2 * sign / (1 + decay)) / (change + (1 + decay))


@inline_helper
def _apply_transform(
    values: Pointer, point_count: int, transform: tuple[int, float, float, int, float], out: Pointer
) -> None:
    function_code, scale, offset, degree, base = transform
    decay = 0.0
    if function_code == SIGMOID_INCREMENT:
        # Tanh saturates beyond 100, and `decay` must not underflow.
        clipped_base = min(max(base, -100.0), 100.0)
        base, offset, decay = (
            clipped_base,
            offset + (base - clipped_base),
            math.exp(-2 * abs(clipped_base)),
        )
    lane_count = get_interleaved_lane_count(values)  # the row count of a panel
    for i in range(0, point_count, lane_count):
        value = multiply_add(load_interleaved(values, i), scale, offset)
        if function_code == DISTANCE:
            value = sqrt(value)
        elif function_code == GAUSSIAN:
            value = exp(value)
        elif function_code == SIGMOID:
            value = tanh(value)
        elif function_code == GAUSSIAN_INCREMENT:
            value = bounded_expm1(value)
        elif function_code == SIGMOID_INCREMENT:
            value = _compute_tanh_increment(base, value, decay)
        elif function_code >= POWER:
            power, remainder = _compute_power_increment(
                base, value, degree, make_interleaved_zeros(values)
            )
            value = remainder + power if function_code == POWER else remainder
        if i + lane_count <= point_count:
            store(out, i, value)
        else:
            store_first(out, i, point_count - i, value)


@kernel
def fill_pairs(
    queries: FloatArray,
    points: FloatArray,
    point_count: int,
    origin: FloatArray,
    panels: FloatArray,
    transform: tuple[int, float, float, int, float],
    shifted: FloatArray,
    workspace: FloatArray,
    out: FloatArray,
) -> None:
    """Set ``out[q, i]`` for each query and each of the first `point_count` points.

    `transform` is (function code, scale, offset, degree, base). `shifted` is zero-initialized, with
    TILE_DEPTH more rows and one more column than `queries`. `workspace` holds a panel of
    POINT_BLOCK_SIZE rows and TILE_DEPTH columns.
    """
    (query_count, column_count), panel_row_count = queries.shape, panels.shape[2]
    products, stride = align_pointer(workspace), workspace.shape[1]
    squared_norms = offset_pointer(shifted, shifted.shape[0] * column_count)
    for q in range(query_count):
        query, target = (
            offset_pointer(queries, q * column_count),
            offset_pointer(shifted, q * column_count),
        )
        squared_norms[q] = _shift_point(
            query, offset_pointer(origin, 0), column_count, 1.0, target, 1
        )
    block_size = min(
        max(L2_BYTES // (8 * column_count * panel_row_count), 1) * panel_row_count, POINT_BLOCK_SIZE
    )
    for first in range(0, point_count, block_size):
        block_point_count, panel = (
            min(block_size, point_count - first),
            offset_pointer(panels, first * (column_count + 1)),
        )
        for tile_start in range(0, query_count, TILE_DEPTH):
            for i in range(0, block_point_count, panel_row_count):
                left, right = (
                    offset_pointer(panel, i * (column_count + 1)),
                    offset_pointer(shifted, tile_start * column_count),
                )
                product_tile(
                    left, panel_row_count, column_count, right, offset_pointer(products, i), stride
                )
            for q in range(tile_start, min(tile_start + TILE_DEPTH, query_count)):
                values = offset_pointer(products, (q - tile_start) * stride)
                if transform[0] <= GAUSSIAN_INCREMENT:
                    query, block_points = (
                        offset_pointer(queries, q * column_count),
                        offset_pointer(points, first * column_count),
                    )
                    _convert_to_squared_distances(
                        values,
                        block_point_count,
                        query,
                        squared_norms[q],
                        block_points,
                        panel,
                        column_count,
                    )
                _apply_transform(
                    values,
                    block_point_count,
                    transform,
                    offset_pointer(out, q * out.shape[1] + first),
                )
