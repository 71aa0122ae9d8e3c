"""A vector of several registers, for functions whose throughput is limited by latency.

An elementary function is one long dependency chain, and the CPU overlaps only a few consecutive
ones. LLVM splits each operation on this type into one instruction per register, which interleaves
the chains. Each lane has the same result as in an ordinary vector.
"""

from numba import types
from numba.extending import register_model

from .aliases import IRValue, NumbaType
from .cpu import TILE_SIDE
from .vector import I64, Emitter, VectorType, _VectorModel, primitive


class InterleavedVectorType(VectorType):
    """The Numba type of TILE_SIDE registers of `dtype` floats."""

    def __init__(self, dtype: NumbaType) -> None:
        super().__init__(dtype)
        self.lane_count *= TILE_SIDE
        self.name = f"InterleavedVector({dtype})"


register_model(InterleavedVectorType)(_VectorModel)


@primitive(lambda _: types.int64)
def get_interleaved_lane_count(emitter: Emitter, _like: IRValue) -> IRValue:
    return I64(InterleavedVectorType(emitter.types[0].dtype).lane_count)


@primitive(lambda source, _: InterleavedVectorType(source.dtype))
def load_interleaved(emitter: Emitter, source: IRValue, index: IRValue) -> IRValue:
    return emitter.load(source, index, emitter.result.lane_count)


@primitive(lambda like: InterleavedVectorType(like.dtype))
def make_interleaved_zeros(emitter: Emitter, _like: IRValue) -> IRValue:
    return emitter.context.get_value_type(emitter.result)(None)
