"""Out-of-core input. A `BatchSource` reduces each batch where it is stored and merges the
results."""

from typing import cast

from fastml._data.input_types import DASK, DEVICE, STREAM, EncodedInput, get_input_type, is_one_shot

from .device import DeviceSource
from .encoded import EncodedSource
from .multipass import RepeatableSource
from .protocol import Batch, BatchReducer, BatchSource, BatchStatistics, reduce_batch
from .stream import ONE_SHOT_REMEDY, StreamSource

__all__ = [
    "Batch",
    "BatchReducer",
    "BatchSource",
    "BatchStatistics",
    "RepeatableSource",
    "as_repeatable_source",
    "as_source",
    "reduce_batch",
    "require_repeatable",
]


def as_source(
    X: object,
    y: object = None,
    sample_weight: object = None,
    *,
    verbose: bool = False,
    is_whole: bool = True,
    offset: object = None,
    groups: object = None,
) -> BatchSource | None:
    """Return the source of these arguments, or None if X is an in-memory matrix or table.

    `is_whole` is as in `as_matrix`.
    """
    if isinstance(X, EncodedInput):
        return EncodedSource(
            as_source(
                X.data,
                y,
                sample_weight,
                verbose=verbose,
                is_whole=is_whole,
                offset=offset,
                groups=groups,
            ),
            X,
        )
    input_type = get_input_type(X)
    if input_type == DEVICE:
        return DeviceSource(X, y, sample_weight, is_whole, offset)
    if input_type == DASK:
        from .dask import DaskSource  # Dask is an extra

        return DaskSource(X, y, sample_weight, verbose, is_whole, offset, groups)
    return (
        StreamSource(X, y, sample_weight, verbose, is_whole, offset, groups) if input_type else None
    )


def as_repeatable_source(
    X: object,
    y: object = None,
    sample_weight: object = None,
    *,
    offset: object = None,
    groups: object = None,
    verbose: bool = False,
    device: bool = False,
) -> RepeatableSource | None:
    """Return the source for an iterative method, or None if X is an array or in-memory table.

    With `device`, an array on a device is a source. Raise TypeError, before reading anything, if an
    argument can be read only once.
    """
    if get_input_type(X) in (None, None if device else DEVICE):
        return None
    require_repeatable(X=X, y=y, sample_weight=sample_weight, offset=offset, groups=groups)
    return cast(
        RepeatableSource,
        as_source(X, y, sample_weight, verbose=verbose, offset=offset, groups=groups),
    )


def require_repeatable(**arguments: object) -> None:
    """Raise TypeError if one of the `arguments` can be read only once."""
    for name, argument in arguments.items():
        if is_one_shot(argument):
            raise TypeError(
                f"{name} is {STREAM} that can be read only once ({type(argument).__name__}), but "
                f"this call needs several passes. {ONE_SHOT_REMEDY}"
            )
