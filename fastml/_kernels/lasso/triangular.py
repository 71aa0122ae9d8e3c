"""Solves and updates of an upper triangular U, the leading `size` rows and columns of `upper`."""

import math

from ..aliases import FloatArray, Pointer
from ..compile import inline_helper
from ..vector import get_lane_count, load, multiply_add, offset_pointer, store
from .level1 import add_scaled, compute_dot, get_row, rotate_pair


@inline_helper
def solve_lower(upper: FloatArray, size: int, x: Pointer) -> None:
    """Overwrite x with ``inv(U.T) @ x``."""
    lane_count, blocked_size = get_lane_count(x), size & -4
    for i in range(0, blocked_size, 4):  # four rows share each load and store of x
        p, q = get_row(upper, i, 0), get_row(upper, i + 1, 0)
        r, s = get_row(upper, i + 2, 0), get_row(upper, i + 3, 0)
        a = x[i] / p[i]
        b = (x[i + 1] - a * p[i + 1]) / q[i + 1]
        c = (x[i + 2] - a * p[i + 2] - b * q[i + 2]) / r[i + 2]
        d = (x[i + 3] - a * p[i + 3] - b * q[i + 3] - c * r[i + 3]) / s[i + 3]
        x[i], x[i + 1], x[i + 2], x[i + 3] = a, b, c, d
        stop = i + 4 + ((size - i - 4) & -lane_count)
        for k in range(i + 4, stop, lane_count):
            first = multiply_add(load(p, k), a, load(q, k) * b)
            second = multiply_add(load(r, k), c, load(s, k) * d)
            store(x, k, load(x, k) - (first + second))
        for k in range(stop, size):
            x[k] -= (a * p[k] + b * q[k]) + (c * r[k] + d * s[k])
    for i in range(blocked_size, size):
        x[i] /= upper[i, i]
        add_scaled(offset_pointer(x, i + 1), get_row(upper, i, i + 1), -x[i], size - i - 1)


@inline_helper
def solve_upper(upper: FloatArray, size: int, x: Pointer) -> None:
    """Overwrite x with ``inv(U) @ x``."""
    for i in range(size - 1, -1, -1):
        known = compute_dot(get_row(upper, i, i + 1), offset_pointer(x, i + 1), size - i - 1)
        x[i] = (x[i] - known) / upper[i, i]


@inline_helper
def delete_column(upper: FloatArray, basis: FloatArray, size: int, column: int) -> None:
    """Delete a `column` of U and restore its triangular form, rotating the rows of `basis` too."""
    lane_count = get_lane_count(upper)
    for i in range(size):
        row, start = get_row(upper, i, 0), max(column, i - 1)
        stop = start + ((size - 1 - start) & -lane_count)
        for k in range(start, stop, lane_count):
            store(row, k, load(row, k + 1))
        for k in range(stop, size - 1):
            row[k] = row[k + 1]
        if i > column:
            previous = get_row(upper, i - 1, start)
            radius = math.sqrt(previous[0] ** 2 + row[start] ** 2)
            cosine, sine = previous[0] / radius, row[start] / radius
            rotate_pair(previous, offset_pointer(row, start), cosine, sine, size - i)
            rotate_pair(
                get_row(basis, i - 1, 0), get_row(basis, i, 0), cosine, sine, basis.shape[1]
            )
