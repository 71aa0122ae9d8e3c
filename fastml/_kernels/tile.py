"""Register tiles: blocks of multiply-adds whose accumulators stay in registers.

`make_dot_tile` multiplies panel columns by panel columns, for Gram matrices. `make_matmul_tile`
multiplies a panel by a matrix of scalars, for projections and distances.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .aliases import IRValue, NumbaType
from .cpu import LINE_BYTES, TILE_SIDE
from .vector import I64, Emitter, VectorType, get_void_type, primitive

OperandLoader = Callable[[int, IRValue], IRValue]


def _emit_products(
    emitter: Emitter,
    cells: Sequence[tuple[int, int]],
    left: OperandLoader,
    right: OperandLoader,
    step_count: IRValue,
    vector_type: ir.VectorType,
) -> dict[tuple[int, int], IRValue]:
    """Return, for each (i, j) in `cells`, the sum of ``left(i, step) * right(j, step)``."""
    builder = emitter.builder
    sums = {cell: cgutils.alloca_once_value(builder, vector_type(None)) for cell in cells}
    with cgutils.for_range(builder, step_count) as loop:
        right_operands = {j: right(j, loop.index) for j in sorted({j for _, j in cells})}
        for i in sorted({i for i, _ in cells}):
            operand = left(i, loop.index)
            for j in (j for j in right_operands if (i, j) in sums):
                builder.store(
                    emitter.call("fmuladd", operand, right_operands[j], builder.load(sums[i, j])),
                    sums[i, j],
                )
    return {cell: builder.load(slot) for cell, slot in sums.items()}


def _emit_lane_sums(emitter: Emitter, vectors: list[IRValue], dtype: NumbaType) -> IRValue:
    """Return the lane sums of TILE_SIDE `vectors`, as one float64 vector."""
    builder, lane_count, group_size = emitter.builder, vectors[0].type.count, 128 // dtype.bitwidth
    # Add pairwise within each 128-bit group, until it holds the sums of `group_size` vectors.
    even = [
        k - k % group_size + 2 * k % group_size + k % group_size * 2 // group_size * lane_count
        for k in range(lane_count)
    ]
    while len(vectors) * group_size > TILE_SIDE:
        vectors = [
            builder.fadd(emitter.shuffle(u, v, even), emitter.shuffle(u, v, (k + 1 for k in even)))
            for u, v in zip(vectors[::2], vectors[1::2], strict=True)
        ]
    result = None
    for first in range(0, lane_count, group_size):
        order = [first + k % group_size + k // group_size * lane_count for k in range(TILE_SIDE)]
        group_sums = emitter.convert(
            emitter.shuffle(vectors[0], vectors[-1], order), dtype, types.float64
        )
        result = group_sums if result is None else builder.fadd(result, group_sums)
    return result


def make_dot_tile(depth: int, *, triangle: bool = False) -> Callable[..., None]:
    """Return a tile that adds the dot product of `left` column i and `right` column j to
    ``out[j, i]``.

    `left` has TILE_SIDE columns and `right` has `depth`; `triangle` skips i > j. The tile also
    prefetches from `prefetch_address`, in steps of `prefetch_stride` bytes.
    """
    cells = [(i, j) for i in range(TILE_SIDE) for j in range(depth) if i <= j or not triangle]

    @primitive(get_void_type)
    def multiply_tile(
        emitter: Emitter,
        left: IRValue,
        right: IRValue,
        stride: IRValue,
        step_count: IRValue,
        out: IRValue,
        prefetch_address: IRValue,
        prefetch_stride: IRValue,
    ) -> None:
        builder, vector = emitter.builder, VectorType(emitter.types[0].dtype)
        vector_type = emitter.context.get_value_type(vector)

        def load_column(panel: IRValue, k: int, step: IRValue) -> IRValue:
            start = builder.gep(panel, [builder.mul(stride, I64(k))])
            return emitter.load(start, builder.mul(step, I64(vector.lane_count)), vector.lane_count)

        def load_left(i: int, step: IRValue) -> IRValue:
            if i == 0:
                offset = builder.mul(step, prefetch_stride)
                # Prefetch once per cache line: on some CPUs a repeat costs as much as a step.
                with builder.if_then(
                    builder.icmp_signed("==", builder.and_(offset, I64(LINE_BYTES - 1)), I64(0))
                ):
                    emitter.prefetch(builder.add(prefetch_address, offset))
            return load_column(left, i, step)

        sums = _emit_products(
            emitter,
            cells,
            load_left,
            lambda j, k: load_column(right, j, k),
            step_count,
            vector_type,
        )
        for j in range(depth):
            row = _emit_lane_sums(
                emitter,
                [sums.get((i, j), vector_type(None)) for i in range(TILE_SIDE)],
                vector.dtype,
            )
            index = I64(j * TILE_SIDE)
            emitter.store(out, index, builder.fadd(emitter.load(out, index, TILE_SIDE), row))

    return multiply_tile


def make_matmul_tile(depth: int) -> Callable[..., None]:
    """Return a tile that sets `depth` columns of `out` to ``panel @ matrix.T``.

    It covers TILE_SIDE vectors of rows. `panel` and the C-contiguous `matrix` both have
    `column_count` columns.
    """
    cells = [(i, j) for i in range(TILE_SIDE) for j in range(depth)]

    @primitive(get_void_type)
    def multiply_tile(
        emitter: Emitter,
        panel: IRValue,
        stride: IRValue,
        column_count: IRValue,
        matrix: IRValue,
        out: IRValue,
        out_stride: IRValue,
    ) -> None:
        builder, lane_count = emitter.builder, VectorType(emitter.types[0].dtype).lane_count

        def load_rows(i: int, k: IRValue) -> IRValue:
            return emitter.load(
                panel, builder.add(builder.mul(k, stride), I64(i * lane_count)), lane_count
            )

        def load_scalar(j: int, k: IRValue) -> IRValue:
            return emitter.broadcast_scalar(
                builder.load(
                    builder.gep(matrix, [builder.add(builder.mul(column_count, I64(j)), k)])
                ),
                lane_count,
            )

        sums = _emit_products(
            emitter,
            cells,
            load_rows,
            load_scalar,
            column_count,
            ir.VectorType(panel.type.pointee, lane_count),
        )
        for (i, j), value in sums.items():
            emitter.store(
                out, builder.add(builder.mul(out_stride, I64(j)), I64(i * lane_count)), value
            )

    return multiply_tile
