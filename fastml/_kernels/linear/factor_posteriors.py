"""The posterior of the factors of incomplete rows, with one row in each vector lane.

A symmetric or triangular k × k matrix is packed: entry (i, j), j <= i, is at i (i + 1) / 2 + j.
"""

from ..aliases import FloatArray, IntArray, Pointer
from ..compile import inline_helper, kernel
from ..cpu import TILE_DEPTH, TILE_SIDE
from ..elementary import log, sqrt
from ..packing import align_pointer, pack_rows, round_up
from ..tile import make_dot_tile
from ..vector import (
    broadcast_scalar,
    get_address,
    get_lane_count,
    load,
    multiply_add,
    offset_pointer,
    select_if_less,
    store,
    sum_lanes,
)
from .projection import multiply_panel, unpack_panel

# For loadings W and noise Ψ: the packed outer products of the rows of W / √Ψ (triangle, d),
# (W / Ψ)ᵀ, W, the mean, 1 / √Ψ, and the indices of the precise columns. Those are 0 in the first
# two, and enter by Givens rotations, since squaring them would lose digits.
type PosteriorArrays = tuple[FloatArray, FloatArray, FloatArray, FloatArray, FloatArray, IntArray]

_dot_tile = make_dot_tile(TILE_DEPTH)


@inline_helper
def _get_row(packed: Pointer, i: int) -> Pointer:
    return offset_pointer(packed, i * (i + 1) // 2 * get_lane_count(packed))


@inline_helper
def _factorize(packed: Pointer, k: int, reciprocals: Pointer) -> None:
    """Overwrite M with the Cholesky factor L of I + M, and the following row b with L⁻¹ b."""
    lane_count = get_lane_count(packed)
    for j in range(k):
        pivot_row, diagonal = _get_row(packed, j), j * lane_count
        reciprocal = broadcast_scalar(0, packed)
        for i in range(j, k + 1):
            row = _get_row(packed, i)
            value = load(row, diagonal)
            for p in range(0, diagonal, lane_count):
                value = multiply_add(-load(row, p), load(pivot_row, p), value)
            if i == j:
                value += 1.0
                reciprocal = 1.0 / sqrt(value)
            store(row, diagonal, value * reciprocal)
        store(reciprocals, diagonal, reciprocal)


@inline_helper
def _insert_equation(packed: Pointer, k: int, reciprocals: Pointer, equation: Pointer) -> None:
    """Update the results of `_factorize` by Givens rotations, for k coefficients and a value."""
    lane_count = get_lane_count(packed)
    for j in range(k):
        diagonal = j * lane_count
        pivot, entry = load(_get_row(packed, j), diagonal), load(equation, diagonal)
        reciprocal = 1.0 / sqrt(multiply_add(pivot, pivot, entry * entry))
        cosine, sine = pivot * reciprocal, entry * reciprocal
        store(reciprocals, diagonal, reciprocal)
        for i in range(j, k + 1):
            row = _get_row(packed, i)
            first, second = load(row, diagonal), load(equation, i * lane_count)
            store(row, diagonal, multiply_add(cosine, first, sine * second))
            store(equation, i * lane_count, multiply_add(cosine, second, -sine * first))


@inline_helper
def _solve_transposed(packed: Pointer, size: int, reciprocals: Pointer, vector: Pointer) -> None:
    """Overwrite `vector` with L⁻ᵀ `vector`, for the leading `size` rows of L."""
    lane_count = get_lane_count(packed)
    for i in range(size - 1, -1, -1):
        row, diagonal = _get_row(packed, i), i * lane_count
        value = load(vector, diagonal) * load(reciprocals, diagonal)
        store(vector, diagonal, value)
        for p in range(0, diagonal, lane_count):
            store(vector, p, multiply_add(-value, load(row, p), load(vector, p)))


@inline_helper
def _invert(packed: Pointer, k: int, reciprocals: Pointer, vector: Pointer, out: Pointer) -> None:
    """Set `out` to (L Lᵀ)⁻¹, the sum of the outer products of the rows of L⁻¹."""
    lane_count, zero = get_lane_count(packed), broadcast_scalar(0, packed)
    for i in range(k):
        for p in range(0, (i + 1) * lane_count, lane_count):
            store(vector, p, zero)
            store(_get_row(out, i), p, zero)
        store(vector, i * lane_count, zero + 1.0)
        _solve_transposed(packed, i + 1, reciprocals, vector)
        for j in range(i + 1):
            row, value = _get_row(out, j), load(vector, j * lane_count)
            for p in range(0, (j + 1) * lane_count, lane_count):
                store(row, p, multiply_add(value, load(vector, p), load(row, p)))


@inline_helper
def _get_columns(workspace: FloatArray, model: PosteriorArrays) -> tuple[Pointer, ...]:
    """Return the parts of the panel: the masks followed by ones; the packed matrices; the values
    followed by the scales; the factors followed by log|I + M| / 2; and d spare columns."""
    (d, k), stride, masks = model[2].shape, workspace.shape[1], align_pointer(workspace)
    matrices = offset_pointer(masks, (d + 1) * stride)
    values = offset_pointer(matrices, len(model[0]) * stride)
    scores = offset_pointer(values, (d + 1) * stride)
    return masks, matrices, values, scores, offset_pointer(scores, (k + 1) * stride)


@inline_helper
def _solve_lanes(
    workspace: FloatArray, model: PosteriorArrays, i: int, needs_covariance: bool
) -> None:
    """Solve (I + M) z = b for the rows from `i`. M becomes the inverse times the rows' weights."""
    _, _, loadings, _, inverse_std, precise_columns = model
    (d, k), stride, triangle_size = loadings.shape, workspace.shape[1], len(model[0])
    masks, matrices, values, scores, spare = _get_columns(workspace, model)
    lane_count, packed = get_lane_count(masks), offset_pointer(spare, d * stride)
    solution = _get_row(packed, k)
    reciprocals = offset_pointer(solution, k * lane_count)
    vector = offset_pointer(reciprocals, k * lane_count)
    inverse = offset_pointer(vector, (k + 1) * lane_count)
    for p in range(triangle_size):
        store(packed, p * lane_count, load(matrices, p * stride + i))
    for j in range(k):
        store(solution, j * lane_count, load(scores, j * stride + i))
    _factorize(packed, k, reciprocals)
    for column in precise_columns:
        mask = load(masks, column * stride + i) * inverse_std[column]
        for j in range(k):
            store(vector, j * lane_count, mask * loadings[column, j])
        store(vector, k * lane_count, mask * load(values, column * stride + i))
        _insert_equation(packed, k, reciprocals, vector)
    _solve_transposed(packed, k, reciprocals, solution)
    log_determinant = broadcast_scalar(0, packed)
    for first in range(0, k, 8):  # a product of 8 pivots cannot overflow
        product = broadcast_scalar(1, packed)
        for j in range(first, min(first + 8, k)):
            product *= load(_get_row(packed, j), j * lane_count)
            store(scores, j * stride + i, load(solution, j * lane_count))
        log_determinant += log(product)
    scale = load(values, d * stride + i)
    store(scores, k * stride + i, log_determinant * scale)
    if needs_covariance:
        _invert(packed, k, reciprocals, vector, inverse)
        for p in range(triangle_size):
            store(matrices, p * stride + i, scale * scale * load(inverse, p * lane_count))


@inline_helper
def _solve_block(
    workspace: FloatArray, model: PosteriorArrays, row_count: int, needs_covariance: bool
) -> None:
    """Fill the panel from its values, in which NaN is missing. Those become the residuals."""
    products, projection, loadings, mean, _, _ = model
    masks, matrices, values, scores, fitted = _get_columns(workspace, model)
    d, stride, lane_count = len(mean), workspace.shape[1], get_lane_count(masks)
    for j in range(d):
        column_mean = broadcast_scalar(-mean[j], masks)
        for i in range(0, row_count, lane_count):
            value = multiply_add(
                column_mean, load(values, d * stride + i), load(values, j * stride + i)
            )
            store(masks, j * stride + i, select_if_less(-1.0, abs(value), 1.0, 0.0))
            store(values, j * stride + i, select_if_less(-1.0, abs(value), value, 0.0))
    multiply_panel(masks, stride, row_count, products, matrices)
    multiply_panel(values, stride, row_count, projection, scores)
    for i in range(0, row_count, lane_count):
        _solve_lanes(workspace, model, i, needs_covariance)
    if len(projection):
        multiply_panel(scores, stride, row_count, loadings, fitted)
        for j in range(d):
            for i in range(j * stride, j * stride + row_count, lane_count):
                store(values, i, multiply_add(-load(masks, i), load(fitted, i), load(values, i)))


@inline_helper
def _add_dot_products(
    left: Pointer, right: Pointer, stride: int, row_count: int, tiles: FloatArray
) -> None:
    """Add to `tiles`, of shape (left tiles, right tiles, TILE_DEPTH, TILE_SIDE)."""
    left_count, right_count = tiles.shape[:2]
    for i in range(left_count):
        for j in range(right_count):
            _dot_tile(
                offset_pointer(left, i * TILE_SIDE * stride),
                offset_pointer(right, j * TILE_DEPTH * stride),
                stride,
                row_count // get_lane_count(left),
                offset_pointer(tiles, (i * right_count + j) * TILE_DEPTH * TILE_SIDE),
                get_address(left),
                0,
            )


@kernel
def add_expected_sums(
    blocks: IntArray,
    start: int,
    stop: int,
    origin: FloatArray,
    model: PosteriorArrays,
    workspace: FloatArray,
    block_row_count: int,
    covariance_tiles: FloatArray,
    product_tiles: FloatArray,
    squares: FloatArray,
) -> None:
    """Add the sums of the E step, for rows whose last column is their scale t.

    They are the products of [masks, 1] and the covariances, those of [residuals, t, z, t log|I + M|
    / 2] and [t, z], and the squared residuals.
    """
    masks, matrices, values, _, _ = _get_columns(workspace, model)
    d, stride, lane_count = len(squares), workspace.shape[1], get_lane_count(masks)
    for i in range(block_row_count):
        masks[d * stride + i] = 1.0
    for row in range(start, stop, block_row_count):
        row_count = min(block_row_count, stop - row)
        padded_count = round_up(row_count, TILE_SIDE * lane_count)
        pack_rows(blocks, row, row_count, padded_count, origin, values, stride, block_row_count)
        _solve_block(workspace, model, padded_count, True)
        scales = offset_pointer(values, d * stride)
        _add_dot_products(masks, matrices, stride, padded_count, covariance_tiles)
        _add_dot_products(values, scales, stride, padded_count, product_tiles)
        for j in range(d):
            first = second = broadcast_scalar(0, masks)
            for i in range(j * stride, j * stride + padded_count, 2 * lane_count):
                first = multiply_add(load(values, i), load(values, i), first)
                residual = load(values, i + lane_count)
                second = multiply_add(residual, residual, second)
            squares[j] += sum_lanes(first + second)


@kernel
def evaluate_rows(
    blocks: IntArray,
    start: int,
    stop: int,
    origin: FloatArray,
    model: PosteriorArrays,
    workspace: FloatArray,
    block_row_count: int,
    matrix: FloatArray,
    zeros: FloatArray,
    log_noise: FloatArray,
    coordinates: FloatArray,
    log_densities: FloatArray,
) -> None:
    """Set `coordinates` to ``[residuals, 1, z] @ matrix.T``, and `log_densities`.

    `matrix` has at most d rows, and `zeros` an entry for each. `log_noise` is log(2π Ψ).
    """
    masks, _, values, scores, spare = _get_columns(workspace, model)
    (d, k), stride, lane_count = model[2].shape, workspace.shape[1], get_lane_count(masks)
    for i in range(block_row_count):
        values[d * stride + i] = 1.0
    for row in range(start, stop, block_row_count):
        row_count = min(block_row_count, stop - row)
        padded_count = round_up(row_count, TILE_SIDE * lane_count)
        pack_rows(blocks, row, row_count, padded_count, origin, values, stride, block_row_count)
        _solve_block(workspace, model, padded_count, False)
        multiply_panel(values, stride, padded_count, matrix, spare)
        unpack_panel(spare, stride, row_count, zeros, offset_pointer(coordinates, row * len(zeros)))
        for i in range(0, padded_count, lane_count):
            total = 2.0 * load(scores, k * stride + i)
            for j in range(k):
                total = multiply_add(
                    load(scores, j * stride + i), load(scores, j * stride + i), total
                )
            for j in range(d):
                residual = load(values, j * stride + i) * model[4][j]
                total += multiply_add(
                    residual, residual, load(masks, j * stride + i) * log_noise[j]
                )
            store(spare, i, -0.5 * total)
        for i in range(row_count):
            log_densities[row + i] = spare[i]
