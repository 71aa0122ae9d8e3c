"""Low-dimensional points in vector lanes: a tuple with one float32 vector for each axis.

A `dims` argument is any tuple with an item for each axis. Its length is part of its type, so a
kernel is compiled for the dimension, and the coordinates stay in registers.
"""

from numba import types

from ..aliases import IRValue, NumbaType
from ..vector import I64, Emitter, VectorType, primitive

_VECTOR = VectorType(types.float32)
LANES = _VECTOR.lane_count


def _get_point_type(*argument_types: NumbaType) -> NumbaType:
    return types.UniTuple(_VECTOR, len(argument_types[-1]))


def _make_point(emitter: Emitter, axes: list[IRValue]) -> IRValue:
    return emitter.context.make_tuple(emitter.builder, emitter.result, axes)


def _zip_axes(emitter: Emitter, a: IRValue, b: IRValue) -> list[tuple[IRValue, IRValue]]:
    extract = emitter.builder.extract_value
    return [(extract(a, axis), extract(b, axis)) for axis in range(a.type.count)]


@primitive(_get_point_type)
def make_zero_point(emitter: Emitter, _dims: IRValue) -> IRValue:
    return emitter.context.get_constant_null(emitter.result)


@primitive(_get_point_type)
def broadcast_point(emitter: Emitter, source: IRValue, index: IRValue, _dims: IRValue) -> IRValue:
    """Return the point whose coordinates start at ``source[index]``, in every lane."""
    builder = emitter.builder
    pointers = (
        builder.gep(source, [builder.add(index, I64(axis))]) for axis in range(len(emitter.result))
    )
    return _make_point(
        emitter, [emitter.broadcast_scalar(builder.load(cell), LANES) for cell in pointers]
    )


@primitive(_get_point_type)
def gather_points(
    emitter: Emitter, table: IRValue, row_indices: IRValue, index: IRValue, _dims: IRValue
) -> IRValue:
    """Return the rows ``table[row_indices[index + lane]]``, one per lane.

    Loading whole rows and shuffling them takes a fraction of the time of gather instructions.
    """
    builder, axis_count = emitter.builder, len(emitter.result)
    rows = (
        builder.load(builder.gep(row_indices, [builder.add(index, I64(lane))]))
        for lane in range(LANES)
    )
    segments = [
        emitter.load(table, builder.mul(builder.zext(row, I64), I64(axis_count)), axis_count)
        for row in rows
    ]
    while len(segments) > 2:
        lane_indices = range(2 * segments[0].type.count)
        segments = [
            emitter.shuffle(segments[i], segments[i + 1], lane_indices)
            for i in range(0, len(segments), 2)
        ]
    axes = (range(axis, axis_count * LANES, axis_count) for axis in range(axis_count))
    return _make_point(emitter, [emitter.shuffle(segments[0], segments[1], axis) for axis in axes])


@primitive(_get_point_type)
def subtract_points(emitter: Emitter, a: IRValue, b: IRValue) -> IRValue:
    return _make_point(emitter, [emitter.builder.fsub(x, y) for x, y in _zip_axes(emitter, a, b)])


@primitive(_get_point_type)
def add_scaled(emitter: Emitter, start: IRValue, scale: IRValue, a: IRValue) -> IRValue:
    """Return ``start + scale * a``, where `scale` is a vector."""
    return _make_point(
        emitter,
        [emitter.call("fmuladd", scale, x, sum_) for sum_, x in _zip_axes(emitter, start, a)],
    )


@primitive(lambda *_: _VECTOR)
def add_dot(emitter: Emitter, start: IRValue, a: IRValue, b: IRValue) -> IRValue:
    """Return ``start + a · b``, where `start` is a scalar."""
    (result,) = emitter.broadcast_operands([start], _VECTOR)
    for x, y in _zip_axes(emitter, a, b):
        result = emitter.call("fmuladd", x, y, result)
    return result
