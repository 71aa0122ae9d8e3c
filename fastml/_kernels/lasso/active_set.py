"""Minimization of ``b @ G @ b / 2 - q @ b + l1 @ abs(b) + l2 @ b**2 / 2``, along a path.

Coordinate descent runs until it has cost as much as factoring its support. From then on, each
sweep only chooses signs, and is followed by the exact minimization for those signs. That visits
no sign pattern twice, so it terminates whatever the condition number.

The `factor` is ``(U, Q, support, is_factored)``: U.T @ U is the Hessian of the coordinates listed
in `support`. Given a `root` whose rows are the columns of a least-squares problem, with its target
last, U comes from their QR decomposition, which does not square the condition number. Otherwise
`root` and Q have no columns.
"""

import math

from ..aliases import FloatArray, IntArray
from ..compile import inline_helper, kernel
from .level1 import add_scaled, compute_dot, compute_violation, get_row, minimize_coordinate
from .triangular import delete_column, solve_lower, solve_upper

type _Factor = tuple[FloatArray, FloatArray, IntArray, IntArray]

# The rows of `vectors`. CORRELATION is q - G @ b. ROUNDING is the relative error of a column.
LINEAR, WEIGHT, ROUNDING, COEF, CORRELATION = range(5)
_L1, _L2, _CURVATURE, _NORM, _SOLUTION, _DIRECTION = range(5, VECTOR_COUNT := 11)
# The entries of `state`, which starts as zeros and lets a call resume the previous one.
PATH_INDEX, SIZE, _FACTORED_L2, _SWEEP_WORK, _TOLERANCE, _OBJECTIVE, _WORK = range(STATE_SIZE := 7)
# The columns of `path`. MIN_PIVOT estimates the least eigenvalue of the scaled U.T @ U.
L1, L2, ITERATION_COUNT, MIN_PIVOT = range(PATH_COLUMN_COUNT := 4)

_MIN_TOLERANCE = 2.0**-50
_MAX_RELIABLE_TOLERANCE = 1e-11
_MIN_CHOLESKY_PIVOT = 1e-13
_MAX_WORK = 5e8  # multiplications in a call; KeyboardInterrupt is handled only between calls


@inline_helper
def _compute_correlations(gram: FloatArray, vectors: FloatArray) -> None:
    d, correlations = len(gram), get_row(vectors, CORRELATION, 0)
    for j in range(d):
        correlations[j] = vectors[LINEAR, j]
    for j in range(d):
        if vectors[COEF, j]:
            add_scaled(correlations, get_row(gram, j, 0), -vectors[COEF, j], d)


@inline_helper
def _compute_error_scale(vectors: FloatArray, root: FloatArray) -> float:
    """Return the magnitude of the terms of a correlation, for a column of unit norm."""
    d, scale = vectors.shape[1], 0.0
    if root.shape[1]:
        return math.sqrt(compute_dot(get_row(root, d, 0), get_row(root, d, 0), root.shape[1]))
    for j in range(d):
        scale += abs(vectors[COEF, j]) * vectors[_NORM, j]
    return scale


@inline_helper
def _is_violated(vectors: FloatArray, j: int, tolerance: float, positive: bool) -> bool:
    coef, l1 = vectors[COEF, j], vectors[_L1, j]
    correlation = vectors[CORRELATION, j] - vectors[_L2, j] * coef
    limit = tolerance * vectors[_NORM, j] + _MIN_TOLERANCE * l1
    return compute_violation(coef, correlation, l1, positive) > limit and vectors[_NORM, j] > 0


@inline_helper
def _sweep_coordinates(
    gram: FloatArray, vectors: FloatArray, tolerance: float, positive: bool
) -> int:
    """Minimize along each coordinate that violates `tolerance`, and return their number."""
    d, update_count = len(gram), 0
    for j in range(d):
        if _is_violated(vectors, j, tolerance, positive):
            coef = vectors[COEF, j]
            correlation = vectors[CORRELATION, j] - vectors[_L2, j] * coef
            vectors[COEF, j] = value = minimize_coordinate(
                coef, correlation, vectors[_CURVATURE, j], vectors[_L1, j], positive
            )
            add_scaled(get_row(vectors, CORRELATION, 0), get_row(gram, j, 0), coef - value, d)
            update_count += 1
    return update_count


@inline_helper
def _add_largest_violator(vectors: FloatArray, tolerance: float, positive: bool) -> None:
    """Make one zero coefficient nonzero. A sweep would need G, which is too inaccurate."""
    index, max_violation = -1, 0.0
    for j in range(vectors.shape[1]):
        if vectors[COEF, j] == 0 and _is_violated(vectors, j, tolerance, positive):
            violation = (abs(vectors[CORRELATION, j]) - vectors[_L1, j]) / vectors[_NORM, j]
            if violation > max_violation:
                index, max_violation = j, violation
    if index >= 0:
        coef = max_violation / vectors[_NORM, index]
        vectors[COEF, index] = math.copysign(coef, vectors[CORRELATION, index])


@inline_helper
def _delete_zeros(vectors: FloatArray, factor: _Factor, state: FloatArray) -> None:
    """Delete the coordinates whose coefficient is zero from `factor`."""
    upper, basis, support, is_factored = factor
    size = int(state[SIZE])
    for i in range(size - 1, -1, -1):
        if vectors[COEF, support[i]] == 0:
            delete_column(upper, basis, size, i)
            is_factored[support[i]] = 0
            size -= 1
            state[_WORK] += size * (size + basis.shape[1])
            for k in range(i, size):
                support[k] = support[k + 1]
    state[SIZE] = size


@inline_helper
def _find_breakpoint(
    vectors: FloatArray, support: IntArray, size: int, positive: bool
) -> tuple[float, int]:
    """Return the step along _DIRECTION to the first penalized zero, and the index of that zero."""
    step, index = math.inf, -1
    for i in range(size):
        coef, change = vectors[COEF, support[i]], vectors[_DIRECTION, i]
        is_penalized = positive or vectors[_L1, support[i]] > 0
        if is_penalized and (change < 0 if coef > 0 else change > 0) and -coef / change < step:
            step, index = -coef / change, i
    return step, index


@inline_helper
def _apply_step(vectors: FloatArray, support: IntArray, size: int, step: float, index: int) -> None:
    """Move along the _DIRECTION row. The coefficient at `index`, if not negative, becomes zero."""
    for i in range(size):
        coef = vectors[COEF, support[i]]
        value = coef + step * vectors[_DIRECTION, i]
        vectors[COEF, support[i]] = 0.0 if i == index or abs(value) < 4e-16 * abs(coef) else value


@inline_helper
def _orthogonalize_column(
    gram: FloatArray, root: FloatArray, vectors: FloatArray, factor: _Factor, size: int, j: int
) -> float:
    """Write column j of U to the _SOLUTION row, and return its squared diagonal entry."""
    upper, basis, support, _ = factor
    column, length = get_row(vectors, _SOLUTION, 0), root.shape[1]
    for i in range(size):
        column[i] = 0.0 if length else gram[j, support[i]]
    if not length:
        solve_lower(upper, size, column)
        return vectors[_CURVATURE, j] - compute_dot(column, column, size)
    remainder = get_row(basis, size, 0)
    for k in range(length):
        remainder[k] = root[j, k]
    for _repetition in range(2):
        for i in range(size):
            projection = compute_dot(get_row(basis, i, 0), remainder, length)
            add_scaled(remainder, get_row(basis, i, 0), -projection, length)
            column[i] += projection
    return compute_dot(remainder, remainder, length)


@inline_helper
def _eliminate_dependence(
    vectors: FloatArray, support: IntArray, size: int, pivot: float, scale: float, positive: bool
) -> bool:
    """Move along the null vector _DIRECTION until a coefficient is zero, if that descends.

    `support[size]` is the dependent coordinate. On a tie, as with duplicates, it is the one to
    shrink. `scale` converts a column's rounding error to that of its correlation.
    """
    slope = error = 0.0
    for i in range(size + 1):
        j, change = support[i], vectors[_DIRECTION, i]
        coef = vectors[COEF, j]
        penalty_gradient = vectors[_L2, j] * coef + math.copysign(vectors[_L1, j], coef)
        slope += change * (penalty_gradient - vectors[CORRELATION, j])
        error += abs(change) * (scale * vectors[_NORM, j] + vectors[_L1, j]) * vectors[ROUNDING, j]
    is_tie, coef = abs(slope) <= error, vectors[COEF, support[size]]
    if (coef if is_tie else slope) > 0:
        for i in range(size + 1):
            vectors[_DIRECTION, i] = -vectors[_DIRECTION, i]
    step, index = _find_breakpoint(vectors, support, size + 1, positive)
    if is_tie and abs(coef) <= step:
        step, index = abs(coef), size
    if not (is_tie or step * pivot <= 2 * abs(slope)):
        return False
    _apply_step(vectors, support, size + 1, step, index)
    return True


@inline_helper
def _insert_column(
    gram: FloatArray,
    root: FloatArray,
    vectors: FloatArray,
    factor: _Factor,
    state: FloatArray,
    j: int,
    positive: bool,
) -> None:
    """Append coordinate j to `factor`, or if it is dependent, set some coefficient to zero."""
    upper, basis, support, is_factored = factor
    size, length = int(state[SIZE]), root.shape[1]
    state[_WORK] += size * (size / 2 + 4 * length)
    pivot = _orthogonalize_column(gram, root, vectors, factor, size, j)
    support[size], min_pivot = j, _MIN_CHOLESKY_PIVOT * vectors[_CURVATURE, j]
    if length or pivot <= min_pivot:
        for i in range(size):
            vectors[_DIRECTION, i] = -vectors[_SOLUTION, i]
        solve_upper(upper, size, get_row(vectors, _DIRECTION, 0))
        vectors[_DIRECTION, size], error = 1.0, 0.0
        for i in range(size + 1):
            k = support[i]
            error += abs(vectors[_DIRECTION, i]) * vectors[_NORM, k] * vectors[ROUNDING, k]
        min_pivot = error * error if length else min_pivot
    if pivot <= min_pivot:
        pivot, scale = min_pivot, _compute_error_scale(vectors, root)
        if _eliminate_dependence(vectors, support, size, pivot, scale, positive):
            return
    vectors[_SOLUTION, size] = diagonal = math.sqrt(pivot)
    for i in range(size + 1):
        upper[i, size] = vectors[_SOLUTION, i]
    for k in range(length):
        basis[size, k] /= diagonal
    is_factored[j], state[SIZE] = 1, size + 1


@inline_helper
def _take_newton_step(
    root: FloatArray, vectors: FloatArray, factor: _Factor, size: int, positive: bool
) -> bool:
    """Move to the minimum for the current signs and return True, or stop where a sign changes."""
    upper, basis, support, _ = factor
    d, length = vectors.shape[1], root.shape[1]
    solution, direction = get_row(vectors, _SOLUTION, 0), get_row(vectors, _DIRECTION, 0)
    for i in range(size):
        j = support[i]
        linear = 0.0 if length else vectors[LINEAR, j]
        solution[i] = linear - math.copysign(vectors[_L1, j], vectors[COEF, j])
    solve_lower(upper, size, solution)
    for i in range(size):
        solution[i] += compute_dot(get_row(basis, i, 0), get_row(root, d, 0), length)
        direction[i] = solution[i]
    solve_upper(upper, size, direction)
    for i in range(size):
        direction[i] -= vectors[COEF, support[i]]
    step, index = _find_breakpoint(vectors, support, size, positive)
    _apply_step(vectors, support, size, min(step, 1.0), index if step <= 1 else -1)
    return step > 1


@inline_helper
def _minimize_on_support(
    gram: FloatArray,
    root: FloatArray,
    vectors: FloatArray,
    factor: _Factor,
    state: FloatArray,
    positive: bool,
) -> bool:
    """Minimize over the nonzero coefficients, keeping their signs. Return False if out of work."""
    j, is_factored = 0, factor[3]
    while state[_WORK] < _MAX_WORK:
        _delete_zeros(vectors, factor, state)
        while j < len(gram) and (is_factored[j] or vectors[COEF, j] == 0):
            j += 1
        if j < len(gram):
            _insert_column(gram, root, vectors, factor, state, j, positive)
        elif _take_newton_step(root, vectors, factor, int(state[SIZE]), positive):
            return True
    return False


@inline_helper
def _evaluate_minimum(
    gram: FloatArray, root: FloatArray, vectors: FloatArray, factor: _Factor, size: int
) -> float:
    """Recompute the correlations after a full Newton step, and return the objective."""
    d, length, solution = len(gram), root.shape[1], get_row(vectors, _SOLUTION, 0)
    if length:
        residual = get_row(factor[1], d, 0)
        for k in range(length):
            residual[k] = root[d, k]
        for i in range(size):
            add_scaled(residual, get_row(factor[1], i, 0), -solution[i], length)
        for j in range(d):
            vectors[CORRELATION, j] = compute_dot(get_row(root, j, 0), residual, length)
    else:
        _compute_correlations(gram, vectors)
    return -compute_dot(solution, solution, size) / 2


@inline_helper
def _set_penalty(
    gram: FloatArray, vectors: FloatArray, factor: _Factor, state: FloatArray, l1: float, l2: float
) -> None:
    if l2 != state[_FACTORED_L2]:
        state[_FACTORED_L2], state[SIZE] = l2, 0
    for j in range(len(gram)):
        vectors[_L1, j], vectors[_L2, j] = l1 * vectors[WEIGHT, j], l2 * vectors[WEIGHT, j]
        vectors[_CURVATURE, j] = curvature = gram[j, j] + vectors[_L2, j]
        vectors[_NORM, j] = math.sqrt(max(curvature, 0.0))
        if not curvature > 0:
            vectors[COEF, j] = 0.0
        if not state[SIZE]:
            factor[3][j] = 0
    state[_SWEEP_WORK], state[_TOLERANCE], state[_OBJECTIVE] = 0.0, _MIN_TOLERANCE, math.inf


@inline_helper
def _estimate_newton_work(vectors: FloatArray, is_factored: IntArray) -> float:
    """Return the multiplications that bring the factor up to date with the support."""
    size = change_count = 0
    for j in range(vectors.shape[1]):
        size += vectors[COEF, j] != 0
        change_count += (vectors[COEF, j] != 0) != is_factored[j]
    return change_count * size * (size / 8 + 8)


@inline_helper
def _compute_rayleigh_quotient(vectors: FloatArray) -> float:
    """Return that of the coefficients for the Hessian scaled to unit diagonal, from 0 to 1."""
    numerator = denominator = 0.0
    for j in range(vectors.shape[1]):
        coef = vectors[COEF, j]
        numerator += coef * (vectors[LINEAR, j] - vectors[CORRELATION, j] + vectors[_L2, j] * coef)
        denominator += (coef * vectors[_NORM, j]) ** 2
    return max(numerator / denominator, 0.0) if abs(numerator) < denominator else 1.0


@inline_helper
def _run_iteration(
    gram: FloatArray,
    root: FloatArray,
    vectors: FloatArray,
    factor: _Factor,
    state: FloatArray,
    positive: bool,
) -> float:
    """Do a sweep, and Newton steps if they are due. Return MIN_PIVOT on convergence, else -1."""
    d, tolerance = len(gram), state[_TOLERANCE] * _compute_error_scale(vectors, root)
    if root.shape[1]:
        _add_largest_violator(vectors, tolerance, positive)
        state[_WORK] += 2 * d * root.shape[1]
    else:
        update_count = _sweep_coordinates(gram, vectors, tolerance, positive)
        work = update_count * (d + 32) + 16 * d
        state[_SWEEP_WORK] += work
        state[_WORK] += work
        if not (update_count or state[_OBJECTIVE] < math.inf):
            return _compute_rayleigh_quotient(vectors)
        if update_count and state[_SWEEP_WORK] < _estimate_newton_work(vectors, factor[3]):
            return -1.0
    is_minimized = _minimize_on_support(gram, root, vectors, factor, state, positive)
    size = int(state[SIZE])
    state[_WORK] += 2 * size * d
    if not is_minimized:
        return -1.0
    objective = _evaluate_minimum(gram, root, vectors, factor, size)
    if objective < state[_OBJECTIVE]:
        state[_OBJECTIVE] = objective
    else:  # the violations were rounding errors
        state[_TOLERANCE] *= 4
    tolerance = state[_TOLERANCE] * _compute_error_scale(vectors, root)
    for j in range(d):
        if vectors[COEF, j] == 0 and _is_violated(vectors, j, tolerance, positive):
            return -1.0
    min_pivot = _compute_rayleigh_quotient(vectors)
    for i in range(size):
        min_pivot = min(min_pivot, factor[0][i, i] ** 2 / vectors[_CURVATURE, factor[2][i]])
    return min_pivot if state[_TOLERANCE] < _MAX_RELIABLE_TOLERANCE else 0.0


@kernel
def advance_path(
    gram: FloatArray,
    root: FloatArray,
    vectors: FloatArray,
    factor: _Factor,
    state: FloatArray,
    positive: bool,
    path: FloatArray,
    out: FloatArray,
) -> None:
    """Solve the rows of `path` from ``state[PATH_INDEX]``, until the end or for about 0.2 s.

    ``out[0, k]`` receives the coefficients of row k, and ``out[1, k]`` their correlations.
    """
    state[_WORK], index = 0.0, int(state[PATH_INDEX])
    _compute_correlations(gram, vectors)
    while index < len(path) and state[_WORK] < _MAX_WORK:
        if not path[index, ITERATION_COUNT]:
            _set_penalty(gram, vectors, factor, state, path[index, L1], path[index, L2])
        path[index, ITERATION_COUNT] += 1
        path[index, MIN_PIVOT] = _run_iteration(gram, root, vectors, factor, state, positive)
        if not path[index, MIN_PIVOT] < 0:
            for j in range(len(gram)):
                out[0, index, j], out[1, index, j] = vectors[COEF, j], vectors[CORRELATION, j]
            index += 1
    state[PATH_INDEX] = index
