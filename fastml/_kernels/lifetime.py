"""Numba frees a local array after its last use by name. A pointer into it does not count."""

from .aliases import IRValue
from .vector import Emitter, get_void_type, primitive


@primitive(get_void_type)
def keep_alive(_emitter: Emitter, *_arrays: IRValue) -> None:
    """Keep local arrays allocated up to this call, after the last use of pointers into them.

    It emits no instruction. Arguments of a kernel or helper need none: the caller owns them.
    """
