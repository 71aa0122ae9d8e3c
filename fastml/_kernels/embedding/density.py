"""The local radii of densMAP and their gradient, on the blocks and slots of `layout.py`."""

import numpy as np

from ..aliases import FloatArray, IntArray
from ..compile import kernel
from ..vector import (
    broadcast_scalar,
    get_lane_count,
    load,
    multiply_add,
    offset_pointer,
    select_if_less,
    store,
)
from .layout import (
    MAX_GRADIENT,
    MIN_SQUARED_DISTANCE,
    approximate_power,
    clip_magnitude,
)
from .metrics import BLOCK_SIZE


@kernel
def sum_density_terms(
    points: FloatArray,
    edges: tuple[IntArray, IntArray, FloatArray],
    curve: tuple[float, float],
    out: FloatArray,
    start: int,
    stop: int,
) -> None:
    """Sum over the edges of the points in the blocks `start` to `stop`.

    With s the squared distance and q the similarity, the squared radius is R = Σ q s / Σ q. The
    rows of `points` are the coordinates, c / Σ q s and c / Σ q. Those of `out` get the gradient of
    Σ c log R, and Σ q s and Σ q. `edges` is (bounds, choices, weights), where padding has the
    weight 0. The term of an edge is clipped as if the edge were sampled by its weight.
    """
    (bounds, choices, weights), (a, b) = edges, curve
    (row_count, stride), lane_count = points.shape, get_lane_count(points)
    axis_count = row_count - 2
    neighbors = np.empty((row_count, BLOCK_SIZE), np.float32)
    zero = broadcast_scalar(0, points)
    for block in range(start, stop):
        own, sums = (
            offset_pointer(points, block * BLOCK_SIZE),
            offset_pointer(out, block * BLOCK_SIZE),
        )
        for row in range(row_count):
            for i in range(0, BLOCK_SIZE, lane_count):
                store(sums, row * stride + i, zero)
        for slot in range(bounds[block], bounds[block + 1]):
            indices = offset_pointer(choices, 2 * slot * BLOCK_SIZE)
            for row in range(row_count):
                source = offset_pointer(points, row * stride)
                gathered = offset_pointer(neighbors, row * BLOCK_SIZE)
                for i in range(BLOCK_SIZE):
                    gathered[i] = source[np.int64(indices[i])]
            for i in range(0, BLOCK_SIZE, lane_count):
                squared = zero + MIN_SQUARED_DISTANCE
                for axis in range(axis_count):
                    difference = load(own, axis * stride + i) - load(
                        neighbors, axis * BLOCK_SIZE + i
                    )
                    squared = multiply_add(difference, difference, squared)
                weight = load(weights, slot * BLOCK_SIZE + i)
                similarity = 1 / multiply_add(approximate_power(squared, b), a, 1)
                decay = (1 - similarity) * b
                similarity = select_if_less(zero, weight, similarity, zero)
                index, other = axis_count * stride + i, axis_count * BLOCK_SIZE + i
                store(sums, index, multiply_add(similarity, squared, load(sums, index)))
                store(sums, index + stride, load(sums, index + stride) + similarity)
                factor = (load(own, index) + load(neighbors, other)) * (1 - decay)
                coefficient = load(own, index + stride) + load(neighbors, other + BLOCK_SIZE)
                factor = multiply_add(coefficient, decay / squared, factor) * similarity * 2
                limit = weight * (2 * MAX_GRADIENT)  # each edge is stored twice
                for axis in range(axis_count):
                    index = axis * stride + i
                    force = factor * (load(own, index) - load(neighbors, axis * BLOCK_SIZE + i))
                    store(sums, index, load(sums, index) + clip_magnitude(force, limit))
