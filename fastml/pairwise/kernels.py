"""Kernel functions: inner products in a feature space."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import singledispatchmethod

import numpy as np

from fastml._kernels.pairwise import pairs

from .metric_transforms import normalize_rows
from .metrics import Fill, compose_fill, compute_central_point, make_scipy_fill, make_tiled_fill
from .sparse_points import SparsePoints, make_densifying_fill, make_sparse_fill


@dataclass(frozen=True)
class Kernel:
    """A kernel, named and parameterized as in scikit-learn, or a function of two rows.

    A `relative` kernel may omit an additive constant. Centering would remove it anyway, and with a
    small gamma or a large offset it would cost significant digits.
    """

    name: str | Callable[..., float] = "linear"
    gamma: float = 1.0
    degree: float = 3
    coef0: float = 1.0
    options: Mapping[str, object] = field(default_factory=dict)
    relative: bool = False

    @singledispatchmethod
    def make_fill(self, points: np.ndarray) -> Fill:
        match self.name:
            case "linear":
                return make_tiled_fill(points, pairs.POWER)
            case "cosine":
                return compose_fill(
                    normalize_rows, make_tiled_fill(normalize_rows(points), pairs.POWER)
                )
            case "rbf":
                kind = pairs.GAUSSIAN_INCREMENT if self.relative else pairs.GAUSSIAN
                return make_tiled_fill(points, kind, -self.gamma)
            case "poly" | "sigmoid" if self.relative:
                return self._make_relative_fill(points)
            case "sigmoid":
                return make_tiled_fill(points, pairs.SIGMOID, self.gamma, self.coef0)
            case "poly" if self.degree == int(self.degree):
                return make_tiled_fill(
                    points, pairs.POWER, self.gamma, self.coef0, int(self.degree)
                )
            case "poly":
                return _make_power_fill(
                    make_tiled_fill(points, pairs.POWER, self.gamma, self.coef0), self.degree, 0
                )
            case str():
                raise ValueError(f"Unknown kernel {self.name!r}.")
        return make_scipy_fill(points, self.name, self.options)

    @make_fill.register
    def _make_sparse_fill(self, points: SparsePoints) -> Fill:
        def compute_argument(products: np.ndarray) -> np.ndarray:
            return self.gamma * products + self.coef0

        match self.name:
            case "rbf":
                exp = np.expm1 if self.relative else np.exp
                return make_sparse_fill(points, lambda x: exp(-self.gamma * x), squared=True)
            case "sigmoid":
                return make_sparse_fill(
                    points, lambda x: np.tanh(compute_argument(x)), squared=False
                )
            case "poly" if self.degree == int(self.degree):
                return make_sparse_fill(
                    points, lambda x: compute_argument(x) ** self.degree, squared=False
                )
            case "poly":
                return _make_power_fill(
                    make_sparse_fill(points, compute_argument, squared=False), self.degree, 0
                )
        return make_densifying_fill(points, self.make_fill)

    def _make_relative_fill(self, points: np.ndarray) -> Fill:
        """Compute ``f(base + increment) - f(base)``, for the argument `base` at a central point c.

        With u = x - c and v = y - c, the increment is gamma times ``u·v + c·u + c·v``.
        """
        center = compute_central_point(points)
        base = self.gamma * float(center @ center) + self.coef0

        def extend_rows(X: np.ndarray, product_column: int) -> np.ndarray:
            out = np.ones((len(X), len(center) + 2))
            out[:, product_column] = np.einsum(
                "ij,j->i", np.subtract(X, center, out[:, :-2]), center
            )
            return out

        extended = extend_rows(points, -1)
        if self.name == "sigmoid":
            fill = make_tiled_fill(extended, pairs.SIGMOID_INCREMENT, self.gamma, base=base)
        elif self.degree == int(self.degree):
            fill = make_tiled_fill(
                extended, pairs.POWER_INCREMENT, self.gamma, 0, int(self.degree), base
            )
        elif base > 0:
            fill = _make_power_fill(
                make_tiled_fill(extended, pairs.POWER, self.gamma), self.degree, base
            )
        else:
            fill = _make_power_fill(
                make_tiled_fill(extended, pairs.POWER, self.gamma, base), self.degree, 0
            )
        return compose_fill(lambda queries: extend_rows(queries, -2), fill)


def _make_power_fill(fill: Fill, degree: float, base: float) -> Fill:
    """Compute ``(base + value)**degree - base**degree``, for ``base >= 0``."""

    def fill_and_raise(queries: np.ndarray, point_count: int, out: np.ndarray) -> None:
        fill(queries, point_count, out)
        values = out[:, :point_count]
        if values.min() < -base * (1 + 1e-12):
            raise ValueError(
                f"The fractional degree {degree} needs gamma * x·y + coef0 >= 0; raise coef0."
            )
        if base:
            with np.errstate(divide="ignore"):
                np.expm1(degree * np.log1p((values / base).clip(-1)), out=values)
            values *= math.pow(base, degree)
        else:
            values **= degree

    return fill_and_raise
