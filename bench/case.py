"""The definition of a benchmark case: input shapes, implementations, targets and checks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

import numpy as np

LAYOUTS = ("float64", "float32", "uint8", "fortran", "pandas", "polars")
FORMS = (*LAYOUTS, "roll", "mnist", "fashion")
SERIES = ("targets", "memory", "n", "d", "threads")
FLOAT32_TOLERANCE, ILL_CONDITIONED_TOLERANCE = 1e-3, 1e-5


class Shape(NamedTuple):
    """The size of X, and the form (one of `FORMS`) in which the implementations receive it.

    The last three forms are float64 datasets; see `data.make_points`. The fields after `form`
    apply to `data.make_regression` and `data.make_classification`.
    """

    n: int
    d: int
    form: str = "float64"
    columns: Literal["plain", "ill", "one-hot"] = "plain"
    weighted: bool = False
    n_targets: int = 1
    n_classes: int = 10

    @property
    def dtype(self):
        return np.dtype(np.float32 if self.form == "float32" else np.float64)

    @property
    def byte_count(self):
        return self.n * self.d * (1 if self.form == "uint8" else self.dtype.itemsize)


TINY_SHAPE = Shape(300, 5)


@dataclass(frozen=True)
class Target:
    """A required speedup `ratio` over a peer, or a time limit in `seconds`.

    The peer is the one named by `against`, or else the fastest with a correct result. A call that
    takes at most `slack` seconds longer than the peer is not reported as slower. The field names
    are keys in results.json.
    """

    ratio: float | None = None
    against: str | None = None
    seconds: float | None = None
    slack: float = 0.0


@dataclass(frozen=True)
class Implementation:
    """One library's implementation of a case. Its result is `call(setup(data))`.

    Only `call` is timed. Speedups compare the role "ours" (fastml) with the role "peer". A
    "baseline" appears only in the scaling plots.
    """

    name: str
    call: Callable[[Any], Any]
    role: Literal["ours", "peer", "baseline"] = "peer"
    setup: Callable[[Any], Any] = lambda data: data
    required_module: str | None = None  # skipped unless this module is installed
    needs_warmup: bool = False  # the first call compiles code, so its time is discarded
    accepts_shape: Callable[[Shape], bool] = lambda shape: True

    def is_applicable(self, shape):
        return self.accepts_shape(shape) and (
            self.required_module is None or bool(find_spec(self.required_module))
        )


def make_fastml_implementation(call, **options):
    """Return the `Implementation` that times fastml's `call`."""
    return Implementation("fastml", call, **{"role": "ours", "needs_warmup": True, **options})


@dataclass(frozen=True)
class PeerReference:
    """A reference defined as `convert_result(result, data)` of `peer`'s result on float64 data.

    A job that times `peer` on such data reuses that result instead of calling `peer` again.
    """

    peer: Implementation
    convert_result: Callable[[Any, Any], Any] = lambda result, data: result

    def __call__(self, data):
        is_float32 = data.y is not None and data.y.dtype == np.float32
        exact = replace(data, X=data.X_float64, y=data.y.astype(float) if is_float32 else data.y)
        return self.convert_result(self.peer.call(self.peer.setup(exact)), data)


def compute_relative_error(actual, expected):
    """Return `max|actual - expected| / max|expected|`, or infinity if the shapes differ."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    if actual.shape != expected.shape:
        return np.inf
    return float(np.abs(actual - expected).max() / (np.abs(expected).max() or 1.0))


@dataclass(frozen=True)
class Case:
    """A benchmark: its data generator, implementations, targets and correctness check.

    Attributes
    ----------
    make_data
        Returns the input data for a shape.
    shapes, quick_shapes, long_shapes
        The shapes of each series (see ``SERIES``) in a full run, in a quick run, and those that
        ``--long`` adds to a full run.
    tiny_shape
        The largest n and d in a ``--tiny`` run, at which the check must still pass.
    get_targets
        Returns fastml's speed targets for a shape.
    compute_reference, compute_error, tolerance
        A result is correct if ``compute_error(result, compute_reference(data)) <= tolerance``.
        The reference is computed once per job. The error may be a quality metric, such as the
        stress in excess of the best known value.
    count_flops
        Returns the minimum operation count, which sets the lower bound on the time: 0 if only
        reading X counts. None if the case has no lower bound.
    get_memory_limit
        Returns the additional bytes that fastml may allocate in the "memory" series.
    """

    name: str
    make_data: Callable[[Shape], Any]
    implementations: Sequence[Implementation]
    shapes: Mapping[str, Sequence[Shape]]
    get_targets: Callable[[Shape], Sequence[Target]]
    compute_reference: Callable[[Any], Any]
    compute_error: Callable[[Any, Any], float] = compute_relative_error
    tolerance: float = 1e-9
    quick_shapes: Mapping[str, Sequence[Shape]] = field(default_factory=dict)
    long_shapes: Mapping[str, Sequence[Shape]] = field(default_factory=dict)
    tiny_shape: Shape = TINY_SHAPE
    count_flops: Callable[[Shape], float] | None = None
    get_memory_limit: Callable[[Shape], float] = lambda shape: (
        0.05 * shape.byte_count + 32e6 + 4 * 8 * shape.d**2
    )

    def get_tolerance(self, shape):
        is_float32, is_ill_conditioned = shape.form == "float32", shape.columns == "ill"
        return max(
            self.tolerance,
            FLOAT32_TOLERANCE * is_float32,
            ILL_CONDITIONED_TOLERANCE * is_ill_conditioned,
        )
