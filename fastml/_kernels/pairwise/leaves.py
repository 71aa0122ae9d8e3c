"""The bounding boxes and float32 panels of the leaves of a neighbor search."""

import numpy as np

from ..aliases import FloatArray, Pointer
from ..compile import inline_helper, kernel
from ..lifetime import keep_alive
from ..vector import offset_pointer
from .pairs import compute_squared_distance, pack_points

LEAF_SIZE = 256
LOW, HIGH, CENTER = range(3)  # the rows of a box


@inline_helper
def _fill_box(points: Pointer, point_count: int, column_count: int, box: Pointer) -> None:
    low, high = offset_pointer(box, LOW * column_count), offset_pointer(box, HIGH * column_count)
    center = offset_pointer(box, CENTER * column_count)
    for j in range(column_count):
        low[j], high[j], center[j] = points[j], points[j], points[j]
    for i in range(1, point_count):
        point = offset_pointer(points, i * column_count)
        for j in range(column_count):
            value = point[j]
            low[j] = value if value < low[j] else low[j]
            high[j] = value if value > high[j] else high[j]
            center[j] += value
    for j in range(column_count):
        center[j] /= point_count


@kernel
def fill_leaves(
    source: FloatArray, tree: tuple[np.ndarray, ...], first_leaf: int, stop_leaf: int
) -> None:
    """Fill these leaves of `tree` from its order of the rows of `source`."""
    points, order, boxes, scales, min_indices, panels = tree
    column_count = points.shape[1]
    for leaf in range(first_leaf, stop_leaf):
        start, stop = leaf * LEAF_SIZE, min((leaf + 1) * LEAF_SIZE, len(points))
        min_indices[leaf] = order[start]
        for i in range(start, stop):
            min_indices[leaf] = min(min_indices[leaf], order[i])
            row = offset_pointer(source, order[i] * column_count)
            target = offset_pointer(points, i * column_count)
            for j in range(column_count):
                target[j] = row[j]
        box = offset_pointer(boxes, leaf * 3 * column_count)
        _fill_box(offset_pointer(points, start * column_count), stop - start, column_count, box)
        center, max_squared = offset_pointer(box, CENTER * column_count), 0.0
        for i in range(start, stop):
            point = offset_pointer(points, i * column_count)
            max_squared = max(max_squared, compute_squared_distance(point, center, column_count))
        scales[leaf] = 1 / np.sqrt(max_squared) if max_squared else 1.0
        pack_points(points, start, stop, boxes[leaf, CENTER], scales[leaf], panels)


@kernel
def compute_leaf_distances(queries: FloatArray, boxes: FloatArray, out: FloatArray) -> None:
    """Set the rows of `out` to two squared distances between each box and that of `queries`.

    They are a lower bound for all their points, and the distance between the centers.
    """
    column_count = queries.shape[1]
    workspace = np.zeros((5, column_count))
    box, gaps, zeros = workspace[:3], workspace[3], workspace[4]
    _fill_box(offset_pointer(queries, 0), len(queries), column_count, offset_pointer(box, 0))
    for leaf in range(len(boxes)):
        for j in range(column_count):
            gap = max(boxes[leaf, LOW, j] - box[HIGH, j], box[LOW, j] - boxes[leaf, HIGH, j])
            gaps[j] = max(gap, 0.0)
        out[0, leaf] = (1 - 1e-10) * compute_squared_distance(
            offset_pointer(gaps, 0), offset_pointer(zeros, 0), column_count
        )
        out[1, leaf] = compute_squared_distance(
            offset_pointer(box, CENTER * column_count),
            offset_pointer(boxes, (3 * leaf + CENTER) * column_count),
            column_count,
        )
    keep_alive(workspace)
