"""SIMD vectors and raw pointers, wrapped once so that kernels read as ordinary Python.

Vectors take ``+ - * /``, unary minus and ``abs``; a scalar operand is broadcast to every lane.
Wherever a pointer is expected, a contiguous array is accepted as a pointer to its first element. A
`like` argument is a pointer or array that only supplies the element type.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .aliases import IRValue, NumbaType
from .cpu import VECTOR_BYTES

I32, I64 = ir.IntType(32), ir.IntType(64)


class VectorType(types.Type):
    """The Numba type of one SIMD register of `dtype` floats."""

    def __init__(self, dtype: NumbaType) -> None:
        self.dtype = dtype
        self.lane_count = VECTOR_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lane_count))


class Emitter:
    """Emits the LLVM instructions that the primitives share."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder, signature: Signature) -> None:
        self.context, self.builder = context, builder
        self.types, self.result = signature.args, signature.return_type

    def shuffle(self, a: IRValue, b: IRValue, lane_indices: Iterable[int]) -> IRValue:
        order = list(lane_indices)
        return self.builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(order)), order))

    def broadcast_scalar(self, scalar: IRValue, lane_count: int) -> IRValue:
        single_lane = self.builder.insert_element(
            ir.VectorType(scalar.type, 1)(None), scalar, I32(0)
        )
        return self.shuffle(single_lane, single_lane, [0] * lane_count)

    def broadcast_operands(self, values: Sequence[IRValue], vector: VectorType) -> list[IRValue]:
        """Return `values` as vectors of type `vector`, broadcasting scalars."""
        return [
            value
            if isinstance(value_type, VectorType)
            else self.broadcast_scalar(
                self.context.cast(self.builder, value, value_type, vector.dtype), vector.lane_count
            )
            for value, value_type in zip(values, self.types, strict=False)
        ]

    def get_vector_pointer(self, pointer: IRValue, index: IRValue, lane_count: int) -> IRValue:
        """Return a pointer to the vector of `lane_count` elements at ``pointer[index]``."""
        pointer_type = ir.VectorType(pointer.type.pointee, lane_count).as_pointer()
        return self.builder.bitcast(self.builder.gep(pointer, [index]), pointer_type)

    def load(self, pointer: IRValue, index: IRValue, lane_count: int) -> IRValue:
        return self.builder.load(self.get_vector_pointer(pointer, index, lane_count), align=1)

    def store(self, pointer: IRValue, index: IRValue, value: IRValue) -> None:
        self.builder.store(
            value, self.get_vector_pointer(pointer, index, value.type.count), align=1
        )

    def emit_masked_access(
        self, action: str, pointer: IRValue, index: IRValue, active_count: IRValue, value: IRValue
    ) -> IRValue:
        """Load into, or store, the first `active_count` lanes; others access no memory."""
        builder, vector_type = self.builder, value.type
        lane_indices = ir.Constant(
            ir.VectorType(I64, vector_type.count), list(range(vector_type.count))
        )
        mask = builder.icmp_signed(
            "<", lane_indices, self.broadcast_scalar(active_count, vector_type.count)
        )
        arguments = [self.get_vector_pointer(pointer, index, vector_type.count), I32(1), mask]
        values, result = (
            ([*arguments, value], vector_type)
            if action == "load"
            else ([value, *arguments], ir.VoidType())
        )
        function = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(result, [argument.type for argument in values]),
            f"llvm.masked.{action}.v{vector_type.count}{vector_type.element.intrinsic_name}.p0",
        )
        return builder.call(function, values)

    def convert(self, value: IRValue, source: NumbaType, target: NumbaType) -> IRValue:
        target_type = ir.VectorType(self.context.get_value_type(target), value.type.count)
        if source == target:
            return value
        if isinstance(source, types.Integer):
            return (self.builder.sitofp if source.signed else self.builder.uitofp)(
                value, target_type
            )
        is_widening = source.bitwidth < target.bitwidth
        return (self.builder.fpext if is_widening else self.builder.fptrunc)(value, target_type)

    def call(self, name: str, *values: IRValue) -> IRValue:
        """Emit a call to the elementwise LLVM intrinsic `name`."""
        value_type = values[0].type
        function = cgutils.get_or_insert_function(
            self.builder.module,
            ir.FunctionType(value_type, [value_type] * len(values)),
            f"llvm.{name}.v{value_type.count}{value_type.element.intrinsic_name}",
        )
        return self.builder.call(function, values)

    def prefetch(self, address: IRValue) -> None:
        """Prefetch the cache line at `address`. An invalid address does not fault."""
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
        function = cgutils.get_or_insert_function(
            self.builder.module, function_type, "llvm.prefetch.p0"
        )
        pointer = self.builder.inttoptr(address, cgutils.voidptr_t)
        # For reading, into L2.
        self.builder.call(function, [pointer, I32(0), I32(2), I32(1)])


def primitive(get_result_type: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that makes ``emit(emitter, *values)`` callable from kernels.

    ``get_result_type(*types)`` returns its Numba type. `emit` receives arrays as pointers and
    integers as int64.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def lower(
            context: BaseContext,
            builder: ir.IRBuilder,
            signature: Signature,
            packed: Sequence[IRValue],
        ) -> IRValue:
            argument_types = tuple(signature.args[0])
            values = cgutils.unpack_tuple(builder, packed[0])
            for i, value_type in enumerate(argument_types):
                if isinstance(value_type, types.Array):
                    values[i] = context.make_array(value_type)(context, builder, values[i]).data
                elif isinstance(value_type, types.Integer):
                    values[i] = context.cast(builder, values[i], value_type, types.int64)
            promoted_types = [
                types.int64 if isinstance(value_type, types.Integer) else value_type
                for value_type in argument_types
            ]
            emitter = Emitter(context, builder, signature.return_type(*promoted_types))
            value = emit(emitter, *values)
            return context.get_dummy_value() if value is None else value

        def typer(
            _context: object, *argument_types: NumbaType
        ) -> tuple[Signature, Callable[..., IRValue]]:
            return get_result_type(*argument_types)(
                types.StarArgTuple.from_types(argument_types)
            ), lower

        typer.__name__, typer.__doc__ = emit.__name__, emit.__doc__
        return intrinsic(typer)

    return decorate


def get_void_type(*_: NumbaType) -> NumbaType:
    return types.none


def _find_vector_type(*argument_types: NumbaType) -> VectorType | None:
    return next(
        (value_type for value_type in argument_types if isinstance(value_type, VectorType)), None
    )


def _overload_operator(
    operation: Callable[..., object], emit: Callable[..., Any], *patterns: tuple[Any, ...]
) -> None:
    def lower(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[IRValue]
    ) -> IRValue:
        emitter = Emitter(context, builder, signature)
        return emit(emitter, *emitter.broadcast_operands(values, emitter.result))

    typers = {1: lambda a: _find_vector_type(a), 2: lambda a, b: _find_vector_type(a, b)}
    type_callable(operation)(lambda _context: typers[len(patterns[0])])
    for pattern in patterns:
        lower_builtin(operation, *pattern)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _symbol in getattr(operator, _name), getattr(operator, f"i{_name}"):
        _overload_operator(
            _symbol,
            lambda emitter, a, b, instruction=_instruction: getattr(emitter.builder, instruction)(
                a, b
            ),
            (VectorType, VectorType),
            (VectorType, types.Number),
            (types.Number, VectorType),
        )
_overload_operator(operator.neg, lambda emitter, a: emitter.builder.fneg(a), (VectorType,))
_overload_operator(abs, lambda emitter, a: emitter.call("fabs", a), (VectorType,))


@primitive(lambda _address, like: types.CPointer(like.dtype))
def cast_to_pointer(emitter: Emitter, address: IRValue, like: IRValue) -> IRValue:
    """Convert the integer `address` to a pointer with the element type of `like`."""
    return emitter.builder.inttoptr(address, like.type)


@primitive(lambda _: types.int64)
def get_address(emitter: Emitter, target: IRValue) -> IRValue:
    return emitter.builder.ptrtoint(target, I64)


@primitive(lambda start, _: types.CPointer(start.dtype))
def offset_pointer(emitter: Emitter, start: IRValue, offset: IRValue) -> IRValue:
    """Return a pointer to ``start[offset]``."""
    return emitter.builder.gep(start, [offset])


@primitive(lambda _: types.int64)
def get_item_size(emitter: Emitter, _like: IRValue) -> IRValue:
    return I64(emitter.types[0].dtype.bitwidth // 8)


@primitive(lambda _: types.int64)
def get_lane_count(emitter: Emitter, _like: IRValue) -> IRValue:
    """Return the number of elements in a vector."""
    return I64(VectorType(emitter.types[0].dtype).lane_count)


@primitive(lambda source, _: VectorType(source.dtype))
def load(emitter: Emitter, source: IRValue, index: IRValue) -> IRValue:
    return emitter.load(source, index, emitter.result.lane_count)


@primitive(lambda _source, _index, like: VectorType(like.dtype))
def load_as(emitter: Emitter, source: IRValue, index: IRValue, _like: IRValue) -> IRValue:
    """Load a vector from a `source` of any real dtype, converted to the dtype of `_like`."""
    return emitter.convert(
        emitter.load(source, index, emitter.result.lane_count),
        emitter.types[0].dtype,
        emitter.result.dtype,
    )


@primitive(lambda source, *_: VectorType(source.dtype))
def load_first(emitter: Emitter, source: IRValue, index: IRValue, active_count: IRValue) -> IRValue:
    """Load at most `active_count` elements, and set the other lanes to zero."""
    zeros = ir.VectorType(source.type.pointee, emitter.result.lane_count)(None)
    return emitter.emit_masked_access("load", source, index, active_count, zeros)


@primitive(get_void_type)
def store_first(
    emitter: Emitter, target: IRValue, index: IRValue, active_count: IRValue, value: IRValue
) -> None:
    """Store at most the first `active_count` lanes of `value`."""
    emitter.emit_masked_access(
        "store",
        target,
        index,
        active_count,
        emitter.convert(value, emitter.types[3].dtype, emitter.types[0].dtype),
    )


@primitive(get_void_type)
def store(emitter: Emitter, target: IRValue, index: IRValue, value: IRValue) -> None:
    """Store a vector, converted to the target's float type."""
    emitter.store(
        target, index, emitter.convert(value, emitter.types[2].dtype, emitter.types[0].dtype)
    )


@primitive(lambda _value, like: VectorType(like.dtype))
def broadcast_scalar(emitter: Emitter, value: IRValue, _like: IRValue) -> IRValue:
    return emitter.broadcast_operands([value], emitter.result)[0]


@primitive(_find_vector_type)
def multiply_add(emitter: Emitter, *values: IRValue) -> IRValue:
    """Return ``a * b + c``, fused on CPUs where that is faster."""
    return emitter.call("fmuladd", *emitter.broadcast_operands(values, emitter.result))


@primitive(_find_vector_type)
def fused_multiply_add(emitter: Emitter, *values: IRValue) -> IRValue:
    """Return ``a * b + c`` with a single rounding on every CPU."""
    return emitter.call("fma", *emitter.broadcast_operands(values, emitter.result))


@primitive(_find_vector_type)
def select_if_less(emitter: Emitter, *values: IRValue) -> IRValue:
    """Return ``c if a < b else d`` in each lane."""
    a, b, c, d = emitter.broadcast_operands(values, emitter.result)
    return emitter.builder.select(emitter.builder.fcmp_ordered("<", a, b), c, d)


@primitive(lambda *_: types.int64)
def mask_not_greater(emitter: Emitter, *values: IRValue) -> IRValue:
    """Return a bit mask of the lanes where ``a > b`` is false, NaN included; a is a vector."""
    flags = emitter.builder.fcmp_unordered(
        "<=", *emitter.broadcast_operands(values, emitter.types[0])
    )
    return emitter.builder.zext(emitter.builder.bitcast(flags, ir.IntType(flags.type.count)), I64)


@primitive(lambda _: types.int64)
def find_lowest_set_bit(emitter: Emitter, bits: IRValue) -> IRValue:
    """Return the index of the lowest set bit of `bits`."""
    return emitter.builder.cttz(bits, cgutils.true_bit)


@primitive(lambda _: types.float64)
def sum_lanes(emitter: Emitter, value: IRValue) -> IRValue:
    """Return the float64 sum of the lanes of `value`."""
    value = emitter.convert(value, emitter.types[0].dtype, types.float64)
    while (lane_count := value.type.count) > 1:
        halves = range(lane_count // 2), range(lane_count // 2, lane_count)
        value = emitter.builder.fadd(*(emitter.shuffle(value, value, half) for half in halves))
    return emitter.builder.extract_element(value, I32(0))


@primitive(get_void_type)
def prefetch(emitter: Emitter, address: IRValue) -> None:
    """Prefetch the cache line at `address`. An invalid address does not fault."""
    emitter.prefetch(address)
