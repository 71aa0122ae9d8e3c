"""Initial parameters and bounds of a nonlinear fit."""

__lazy_modules__ = ["scipy.optimize"]

import inspect
import math
from operator import attrgetter
from typing import cast

import numpy as np
from scipy.optimize import Bounds

from fastml._data import ArrayLike
from fastml._data.conversion import as_array
from fastml.optimize.residuals import (
    ModelFunction,
)

type ParameterBounds = tuple[ArrayLike, ArrayLike] | Bounds
type RandomSeed = int | np.random.Generator | np.random.RandomState | None


def _count_parameters(model: ModelFunction) -> int:
    if inspect.isfunction(model) and not vars(model):  # undecorated; `signature` costs 30 us
        parameter_count = model.__code__.co_argcount - 1
    else:
        kinds = [parameter.kind for parameter in inspect.signature(model).parameters.values()]
        parameter_count = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds) - 1
    if parameter_count < 1:
        raise ValueError(f"Unable to determine number of fit parameters of {model!r}; pass p0.")
    return parameter_count


def validate_starts_and_bounds(
    model: ModelFunction,
    p0: ArrayLike | None,
    bounds: ParameterBounds,
    n_starts: int,
    random_state: RandomSeed,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (k, p) initial points, `p0` first, and the (2, p) lower and upper bounds."""
    if not callable(model):
        raise TypeError(f"The model must be callable, got {model!r}.")
    if p0 is None:
        starts = np.ones((1, _count_parameters(model)))
    else:
        starts = np.array(as_array(p0, "p0").astype(float, casting="same_kind"), order="C", ndmin=2)
        if starts.ndim != 2 or not starts.size or not all(map(math.isfinite, starts.flat)):
            raise ValueError(f"p0 must hold a finite number for each parameter, got {p0!r}.")
    lower, upper = bound_array = np.empty((2, starts.shape[1]))
    try:
        pair = attrgetter("lb", "ub")(bounds) if hasattr(bounds, "lb") else bounds
        lower[:], upper[:] = cast("tuple[np.ndarray, np.ndarray]", pair)
    except (TypeError, ValueError):
        expected = f"(lower, upper), each a number or {len(lower)} of them"
        raise ValueError(f"bounds must be {expected}, got {bounds!r}.") from None
    for j, (low, high) in enumerate(bound_array.T.tolist()):
        if not low < high:
            raise ValueError(
                f"Each lower bound must be less than its upper bound: parameter {j} "
                f"has bounds ({low}, {high})."
            )
        if low == -math.inf and high == math.inf:
            continue
        if p0 is None:
            midpoint = (low + high) / 2
            starts[0, j] = (
                low + 1 if high == math.inf else high - 1 if low == -math.inf else midpoint
            )
        elif not low <= starts[:, j].min() <= starts[:, j].max() <= high:
            raise ValueError(
                f"Initial guess is outside of provided bounds: parameter {j} of p0 "
                f"is {starts[:, j].tolist()}, with bounds ({low}, {high})."
            )
    if n_starts > len(starts):
        samples = _draw_starts(starts[0], bound_array, n_starts - len(starts), random_state)
        starts = np.concatenate([starts, samples])
    return starts, bound_array


def _draw_starts(
    center: np.ndarray, bounds: np.ndarray, start_count: int, seed: RandomSeed
) -> np.ndarray:
    """Sample points uniformly between finite bounds, or else log-uniformly within a factor of 10
    of `center`, with a random sign."""
    rng, shape = np.random.default_rng(seed), (start_count, len(center))
    strata = rng.permuted(np.indices(shape)[0], axis=0)
    quantiles = (strata + rng.random(shape)) / start_count  # a Latin hypercube leaves no large gaps
    samples = np.where(center == 0, 1.0, center) * 10 ** (2 * quantiles - 1)
    samples *= np.where(rng.random(shape) < np.where(center == 0, 0.5, 0.2), -1, 1)
    lower, upper = bounds
    with np.errstate(invalid="ignore"):  # infinite bounds are not selected
        samples = np.where(samples < lower, 2 * lower - samples, samples)
        samples = np.where(samples > upper, 2 * upper - samples, samples)
        return np.where(np.isfinite(upper - lower), lower + quantiles * (upper - lower), samples)
