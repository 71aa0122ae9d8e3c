"""The metrics of the embedding space: their names, options and domains."""

import math
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastml._errors import make_parameter_error
from fastml._kernels.embedding import metrics
from fastml._kernels.embedding.user_metric import COMPILE_ERRORS, compile_user_metric


class MetricDefinition(NamedTuple):
    """`component_count` is the required n_components, or 0. A layout starts within `bounds`."""

    kind: int
    option_names: tuple[str, ...] = ()
    component_count: int = 0
    bounds: tuple[ArrayLike, ArrayLike] = (0, 10)
    is_nonnegative: bool = False


DEFINITIONS = {
    name: definition
    for names, definition in {
        "euclidean l2": MetricDefinition(metrics.SEUCLIDEAN),
        "manhattan taxicab l1": MetricDefinition(metrics.MANHATTAN),
        "chebyshev linfinity linfty linf": MetricDefinition(metrics.CHEBYSHEV),
        "minkowski wminkowski weighted_minkowski": MetricDefinition(metrics.MINKOWSKI, ("w", "p")),
        "seuclidean standardised_euclidean": MetricDefinition(metrics.SEUCLIDEAN, ("sigma",)),
        "mahalanobis": MetricDefinition(metrics.MAHALANOBIS, ("vinv",)),
        "canberra": MetricDefinition(metrics.CANBERRA),
        "braycurtis": MetricDefinition(metrics.BRAYCURTIS),
        "cosine": MetricDefinition(metrics.COSINE, bounds=(-5, 5)),
        "correlation": MetricDefinition(metrics.CORRELATION),
        "hellinger": MetricDefinition(metrics.HELLINGER, is_nonnegative=True),
        "softmax_hellinger": MetricDefinition(metrics.SOFTMAX_HELLINGER),
        "symmetric_kl": MetricDefinition(metrics.SYMMETRIC_KL, ("z",), is_nonnegative=True),
        "haversine": MetricDefinition(metrics.HAVERSINE, (), 2, ((0.5, 0), (math.pi - 0.5, 5))),
        "hyperboloid": MetricDefinition(metrics.HYPERBOLOID, bounds=(-2.5, 2.5)),
        "spherical_gaussian_energy": MetricDefinition(metrics.DIAGONAL_ENERGY, component_count=3),
        "diagonal_gaussian_energy": MetricDefinition(metrics.DIAGONAL_ENERGY, component_count=4),
        "gaussian_energy": MetricDefinition(metrics.GAUSSIAN_ENERGY, component_count=5),
    }.items()
    for name in names.split()
}


class OutputMetric(NamedTuple):
    """A metric with the `options` of its kernel, or with a user's `callback`."""

    definition: MetricDefinition
    options: np.ndarray
    callback: Any = None

    def get_address(self) -> int:
        return self.callback.address if self.callback else metrics.get_named_metric_address()

    def measure_pairs(self, queries: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return for each query and point their distance, and then its gradient at the query."""
        out = np.empty((len(queries), len(points), 1 + points.shape[1]))
        queries, points = (np.require(array, float, ["C", "W"]) for array in (queries, points))
        metrics.measure_pairs(self.get_address(), self.options, queries, points, out)
        self.raise_callback_error()
        return out

    def raise_callback_error(self) -> None:
        if self.callback and self.options[0]:
            raise ValueError(
                "output_metric raised an exception, or returned a gradient shorter than "
                "n_components."
            )


def make_output_metric(
    name: str | Callable[..., Any], options: Mapping[str, Any], n_components: int
) -> OutputMetric:
    """Validate the parameters `output_metric` and `output_metric_kwds`, and bind the options."""
    if callable(name):
        try:
            callback = compile_user_metric(name, pickle.dumps(tuple(options.values())))
        except (*COMPILE_ERRORS, pickle.PicklingError) as error:
            raise ValueError(
                "output_metric must be a function of two points and the values of "
                "output_metric_kwds that Numba can compile, and return (distance, gradient). "
                f"{name!r} is not."
            ) from error
        return OutputMetric(DEFINITIONS["euclidean"], np.zeros(1), callback)
    if not isinstance(name, str) or name not in DEFINITIONS:
        names = ", ".join(map(repr, DEFINITIONS))
        raise make_parameter_error("output_metric", f"a function or one of {names}", name)
    definition = DEFINITIONS[name]
    if definition.component_count not in (0, n_components):
        raise ValueError(
            f"output_metric={name!r} needs n_components={definition.component_count}, "
            f"got {n_components}."
        )
    if not set(options) <= set(definition.option_names):
        raise ValueError(
            f"output_metric={name!r} takes the output_metric_kwds {[*definition.option_names]}, "
            f"got {[*options]}."
        )
    scalar = np.array(2 if definition.kind == metrics.MINKOWSKI else 1e-11)
    weights = np.eye(n_components) if name == "mahalanobis" else np.ones(n_components)
    for key, value in options.items():
        if key in ("p", "z"):
            scalar = _validate_option(key, value, ())
        else:
            weights = _validate_option(key, value, weights.shape)
    return OutputMetric(
        definition, np.r_[definition.kind, scalar, (weights + weights.T).ravel() / 2]
    )


def _validate_option(key: str, value: object, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(value)
    if array.shape == shape and array.dtype.kind in "iuf" and np.isfinite(array).all():
        minimum = (np.linalg.eigvalsh(array + array.T) if key == "vinv" else array).min()
        if minimum >= 1 if key == "p" else minimum > 0:
            return array.astype(float)
    requirement = {"p": "at least 1", "vinv": "positive definite"}.get(key, "positive")
    raise ValueError(
        f"output_metric_kwds[{key!r}] must be finite, {requirement} and of shape {shape}, "
        f"got {value!r}."
    )
