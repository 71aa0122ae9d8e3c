"""Centering a block of rows with array API operations, on the host or on a device."""

from collections.abc import Callable
from types import ModuleType

from fastml._matrix.arrays import Array

_CLASSES_PER_STEP = 64  # bounds the size of the membership matrix


def center_rows(
    xp: ModuleType, values: Array, weights: Array, codes: Array, class_count: int
) -> tuple[Array, Array, Array, Array]:
    """Return each class's total weight, origin and offset, and ``sqrt(W) (values - means)``.

    An origin is one of the rows, so that a constant column gives exact zeros.
    """
    codes = None if codes is None else xp.astype(codes, xp.int64)
    row_weights = xp.ones_like(values[:, 0]) if weights is None else weights

    def reduce_by_class(reduce: Callable[[Array], Array]) -> Array:
        if codes is None:
            return reduce(row_weights[None, :])
        classes = xp.arange(class_count, device=values.device)[:, None]
        starts = range(0, class_count, _CLASSES_PER_STEP)
        groups = (classes[k : min(k + _CLASSES_PER_STEP, class_count), :] for k in starts)
        return xp.concat([reduce(xp.where(codes == group, row_weights, 0.0)) for group in groups])

    def expand_to_rows(means: Array) -> Array:
        return means if codes is None else xp.take(means, codes, axis=0)

    counts = reduce_by_class(lambda membership: xp.sum(membership, axis=1))
    origin_rows = reduce_by_class(lambda membership: xp.argmax(membership, axis=1))
    origins = xp.take(values, origin_rows, axis=0)
    deviations = values - expand_to_rows(origins)
    sums = reduce_by_class(lambda membership: membership @ deviations)
    offsets = sums / xp.where(counts > 0, counts, 1.0)[:, None]
    deviations -= expand_to_rows(offsets)
    if weights is not None:
        deviations *= xp.sqrt(weights)[:, None]
    return counts, origins, offsets, deviations
