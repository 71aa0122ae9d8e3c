"""Block coordinate descent for several targets that select the same features.

Anderson acceleration follows each sweep. The arrays are padded with zeros, to a multiple of
`TARGET_MULTIPLE` targets and of `FEATURE_MULTIPLE` features.
"""

import math

from ..aliases import FloatArray
from ..compile import inline_helper, kernel
from ..cpu import TILE_SIDE, VECTOR_BYTES
from ..tile import make_dot_tile
from ..vector import get_lane_count
from .level1 import add_scaled, compute_dot, get_row
from .triangular import delete_column, solve_lower, solve_upper

TARGET_MULTIPLE, FEATURE_MULTIPLE = 3, max(TILE_SIDE, VECTOR_BYTES // 8)
HISTORY_SIZE = 12  # sweeps that Anderson acceleration combines
# The columns of `path`. The next warm start adds EXTRAPOLATION times the last change of solution.
L1, L2, EXTRAPOLATION, SWEEP_COUNT, IS_UNCONVERGED = range(PATH_COLUMN_COUNT := 5)
# The rows of `history`: then the changes of the output, and the changes of the scaled step.
_STEP, _LAST_STEP, _LAST_OUTPUT, _OUTPUT_CHANGES = range(4)
_STEP_CHANGES = _OUTPUT_CHANGES + HISTORY_SIZE
HISTORY_ROW_COUNT = _STEP_CHANGES + HISTORY_SIZE
_TOLERANCE, _ROUNDING_TOLERANCE = 1e-8, 1e-14  # relative to l1, and to the terms of a correlation
_MAX_GROWTH = 4.0  # of the squared step and of the coefficients, by extrapolation
_MIN_PIVOT = 1e-10  # relative to the squared norm of a change of the step

_multiply_tile = make_dot_tile(TARGET_MULTIPLE)

type _Problem = tuple[FloatArray, FloatArray, FloatArray]  # gram, linear, column norms
type _Workspace = tuple[FloatArray, FloatArray, FloatArray]  # products, history, Cholesky factor


@inline_helper
def _compute_scale(coef: FloatArray, norms: FloatArray) -> float:
    """Return the magnitude of the terms of a correlation, for a column of unit norm."""
    scale = 0.0
    for j in range(coef.shape[1]):
        magnitude = 0.0
        for k in range(len(coef)):
            magnitude += abs(coef[k, j])
        scale += magnitude * norms[j]
    return scale


@inline_helper
def _sweep_blocks(
    problem: _Problem, coef: FloatArray, l1: float, l2: float, scale: float, workspace: _Workspace
) -> bool:
    """Minimize over each feature's coefficients in turn. Return True if none was in violation."""
    (gram, linear, norms), (products, history, _) = problem, workspace
    (t, d), is_converged = coef.shape, True
    steps, step_count = get_row(history, _STEP, 0), d // get_lane_count(gram)
    for first in range(0, d, TILE_SIDE):
        for k in range(t):
            for i in range(TILE_SIDE):
                products[k, i] = -linear[k, first + i]
        for k in range(0, t, TARGET_MULTIPLE):
            operands = get_row(gram, first, 0), get_row(coef, k, 0)
            _multiply_tile(*operands, d, step_count, get_row(products, k, 0), 0, 1)
        for i in range(TILE_SIDE):
            j = first + i
            sum_of_squares, diagonal, max_change = 0.0, gram[j, j], 0.0
            for k in range(t):
                sum_of_squares += (coef[k, j] * diagonal - products[k, i]) ** 2
            is_nonzero = sum_of_squares > l1 * l1 and diagonal > 0
            shrinkage = (
                (1 - l1 / math.sqrt(sum_of_squares)) / (diagonal + l2) if is_nonzero else 0.0
            )
            for k in range(t):
                value = shrinkage * (coef[k, j] * diagonal - products[k, i])
                change, coef[k, j] = value - coef[k, j], value
                steps[k * d + j], max_change = change * norms[j], max(max_change, abs(change))
                for later in range(TILE_SIDE):
                    products[k, later] += change * gram[j, first + later]
            tolerance = _TOLERANCE * l1 + _ROUNDING_TOLERANCE * scale * norms[j]
            is_converged &= max_change * (diagonal + l2) <= tolerance
    return is_converged


@inline_helper
def _append_changes(coef: FloatArray, workspace: _Workspace, size: int, oldest: int) -> int:
    """Add the last sweep to the `size` in the ring buffer, and to their Cholesky factor.

    Return the new size, which is 0 if the changes of the step are linearly dependent.
    """
    (_, history, upper), length = workspace, coef.size
    slot, column = (oldest + size) % HISTORY_SIZE, get_row(upper, HISTORY_SIZE, 0)
    output, step = get_row(coef, 0, 0), get_row(history, _STEP, 0)
    change = get_row(history, _STEP_CHANGES + slot, 0)
    for i in range(length):
        change[i] = step[i] - history[_LAST_STEP, i]
    for i in range(length):
        history[_OUTPUT_CHANGES + slot, i] = output[i] - history[_LAST_OUTPUT, i]
    for i in range(size + 1):
        other = get_row(history, _STEP_CHANGES + (oldest + i) % HISTORY_SIZE, 0)
        column[i] = compute_dot(other, change, length)
    solve_lower(upper, size, column)
    pivot = column[size] - compute_dot(column, column, size)
    if not pivot > _MIN_PIVOT * column[size]:
        return 0
    column[size] = math.sqrt(pivot)
    for i in range(size + 1):
        upper[i, size] = column[i]
    return size + 1


@inline_helper
def _extrapolate(coef: FloatArray, workspace: _Workspace, size: int, oldest: int) -> None:
    """Move `coef` to the combination of the recent outputs whose predicted step is shortest."""
    (_, history, upper), length = workspace, coef.size
    weights, output = get_row(upper, HISTORY_SIZE, 0), get_row(coef, 0, 0)
    for i in range(length):
        history[_LAST_STEP, i] = history[_STEP, i]
    for i in range(length):
        history[_LAST_OUTPUT, i] = output[i]
    for i in range(size):
        change = get_row(history, _STEP_CHANGES + (oldest + i) % HISTORY_SIZE, 0)
        weights[i] = compute_dot(change, get_row(history, _STEP, 0), length)
    solve_lower(upper, size, weights)
    solve_upper(upper, size, weights)
    for i in range(size):
        change = get_row(history, _OUTPUT_CHANGES + (oldest + i) % HISTORY_SIZE, 0)
        add_scaled(output, change, -weights[i], length)


@kernel
def descend_blocks(
    problem: _Problem,
    coef: FloatArray,
    previous: FloatArray,
    path: FloatArray,
    max_sweeps: int,
    is_accelerated: bool,
    workspace: _Workspace,
    out: FloatArray,
) -> int:
    """Solve the rows of `path` into `out` until one exceeds `max_sweeps`; return how many did not.

    Updates the (t, d) warm start `coef` and the `previous` solution. `workspace` has the shapes
    (t, TILE_SIDE), (HISTORY_ROW_COUNT, t * d) and (HISTORY_SIZE + 1, HISTORY_SIZE).
    """
    (_, history, upper), values = workspace, get_row(coef, 0, 0)
    no_basis = upper[:, :0]
    for index in range(len(path)):
        l1, l2 = path[index, L1], path[index, L2]
        size, oldest, previous_norm, max_scale = 0, 0, -1.0, 0.0
        for sweep in range(1, max_sweeps + 1):
            path[index, SWEEP_COUNT] += 1
            scale = _compute_scale(coef, problem[2])
            max_scale = max_scale if sweep > 2 else _MAX_GROWTH * scale
            # Along a null vector of `gram` the step is constant, so extrapolation can diverge.
            is_bounded = not size or scale <= max_scale
            if is_bounded and _sweep_blocks(problem, coef, l1, l2, scale, workspace):
                break
            step = get_row(history, _STEP, 0)
            norm = compute_dot(step, step, coef.size)
            if size and not (is_bounded and norm <= _MAX_GROWTH * previous_norm):  # undo it
                for i in range(coef.size):
                    values[i] = history[_LAST_OUTPUT, i]
                size, previous_norm = 0, -1.0
            elif is_accelerated and sweep < max_sweeps:
                if size == HISTORY_SIZE:
                    delete_column(upper, no_basis, size, 0)
                    size, oldest = size - 1, (oldest + 1) % HISTORY_SIZE
                if previous_norm >= 0:
                    size = _append_changes(coef, workspace, size, oldest)
                _extrapolate(coef, workspace, size, oldest)
                previous_norm = norm
        else:
            return index
        solution, last = get_row(out, index, 0), get_row(previous, 0, 0)
        for i in range(coef.size):
            change = (values[i] - last[i]) * (values[i] != 0)
            solution[i] = last[i] = values[i]
            values[i] += path[index, EXTRAPOLATION] * change
    return len(path)
