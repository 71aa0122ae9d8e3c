"""`LossDerivatives` of the multinomial loss.

The Hessian of a row is the sum over pairs of classes of ``p[k] * p[l] * outer(v, v)``, where v is
1 at k and -1 at l. Here `curvatures` holds the (k, n) probabilities p.
"""

import operator
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from itertools import combinations

import numpy as np

from fastml import _threading
from fastml._kernels import packing
from fastml._kernels.cpu import TILE_SIDE
from fastml._kernels.optimize import multinomial
from fastml._kernels.strided_blocks import describe_blocks
from fastml._matrix.parts import FLOAT64, make_readonly
from fastml._matrix.statistics import ClassMoments

from .base import LOSS_NS, LossDerivatives, LossSums
from .fused import GramPass, add_pairs, list_arrays

_TRANSPOSED_ROWS = 64
_MAX_FUSED_PRODUCTS = 2**18  # in all pairs, beyond which the totals of a task leave the cache


class MultinomialDerivatives(LossDerivatives):
    """Uses the products of any matrix."""

    curvatures: np.ndarray

    @cached_property
    def _row_data(self) -> tuple[np.ndarray, ...]:
        offset = None if self.offset is None else self.offset.T.ravel()
        return tuple(map(make_readonly, (self.y, self.weights, offset)))

    def evaluate_loss(self, parameters: np.ndarray, expects_hessian: bool = False) -> LossSums:
        self._is_constant = self.offset is None and not np.count_nonzero(parameters[:, :-1])
        if self.curvatures.ndim == 1:
            self.curvatures = np.empty((len(parameters), self.X.row_count))
        return self._compute_sums(parameters)

    def _compute_sums(self, parameters: np.ndarray) -> LossSums:
        return super().evaluate_loss(parameters)

    def compute_hessian_terms(self) -> list[ClassMoments]:
        if not self._is_constant:
            return super().compute_hessian_terms()
        shared = self.X.compute_moments(self.weights, center=self.center, allow_underflow=True)
        return [
            replace(shared, within=shared.within * (p * q), counts=shared.counts * (p * q))
            for p, q in combinations(self.curvatures[:, 0], 2)
        ]

    def _differentiate(self, predictor: np.ndarray, applies_hessian: bool = False) -> np.ndarray:
        n, class_count = predictor.shape
        row_count = class_count + -(-class_count // _TRANSPOSED_ROWS)

        def run_task(start: int, stop: int) -> np.ndarray:
            workspace, sums = np.zeros((row_count, _TRANSPOSED_ROWS)), np.zeros(class_count + 2)
            arguments = predictor, self.curvatures, applies_hessian, workspace, sums
            multinomial.differentiate_softmax(self._row_data, start, stop, *arguments)
            return sums

        task_size = _threading.compute_task_size(n, LOSS_NS * class_count)
        return _threading.run_tasks(run_task, n, task_size, operator.iadd)

    def _apply_curvatures(self, changes: np.ndarray) -> np.ndarray:
        return self._differentiate(changes, True)[:-2]

    def _iterate_pairs(self) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        return combinations(self.curvatures, 2)

    def _apply_weights(self, values: np.ndarray) -> np.ndarray:
        return values if self.weights is None else values * self.weights

    def iterate_term_weights(self) -> Iterable[np.ndarray]:
        return (self._apply_weights(p * q) for p, q in self._iterate_pairs())

    def get_diagonal_weights(self) -> np.ndarray:
        return self._apply_weights(self.curvatures * (1 - self.curvatures))


class FusedMultinomialDerivatives(MultinomialDerivatives):
    """Reads arrays once for the gradient, and once for all terms of the Hessian."""

    @cached_property
    def _packing(self) -> tuple[np.ndarray, np.ndarray]:
        blocks = describe_blocks(list_arrays(self.X), packing.PACKERS[FLOAT64])
        return blocks, packing.stack_origins(self.origin[None], FLOAT64, by_class=False)

    @cached_property
    def _gram_pass(self) -> GramPass:
        return GramPass(self.X, np.empty(self.X.row_count), self.origin)

    def _compute_sums(self, parameters: np.ndarray, applies_hessian: bool = False) -> LossSums:
        (n, d), k, (blocks, origins) = self.X.shape, len(parameters), self._packing
        coef = np.zeros((k + -k % multinomial.CLASS_TILE_DEPTH, d))
        coef[:k], band_count = parameters[:, :-1], -(-d // TILE_SIDE)
        model = self._row_data, origins, coef, parameters[:, -1].copy(), self.curvatures
        column_count = band_count * TILE_SIDE + len(coef)
        row_count = 2 * packing.get_streaming_row_count(column_count, self.X.is_row_major, FLOAT64)

        def run_task(start: int, stop: int) -> tuple[np.ndarray, ...]:
            panel = packing.allocate_panel(column_count, row_count, FLOAT64)
            panel[:] = 0
            out = np.zeros((band_count, len(coef), TILE_SIDE)), np.zeros(k + 1)
            multinomial.add_softmax_derivatives(
                blocks, start, stop, *model, applies_hessian, panel, row_count, *out
            )
            return out

        row_ns = d * (0.5 + 0.1 * k) + LOSS_NS * k
        task_size = _threading.compute_task_size(n, row_ns, multiple=32, setup_ns=20 * d * k)
        bands, sums = _threading.run_tasks(run_task, n, task_size, add_pairs)
        gradient = np.empty((k, d + 1))
        gradient[:, :d], gradient[:, d] = bands.swapaxes(0, 1)[:k].reshape(k, -1)[:, :d], sums[:k]
        return LossSums(sums.item(k), gradient)

    def multiply_hessian(self, direction: np.ndarray) -> np.ndarray:
        return self._compute_sums(direction, True).gradient

    def compute_hessian_terms(self) -> list[ClassMoments]:
        (k, n), d = self.curvatures.shape, self.X.column_count
        pair_count = k * (k - 1) // 2
        if self._is_constant or pair_count * d * d > _MAX_FUSED_PRODUCTS:
            return super().compute_hessian_terms()
        gram_pass = self._gram_pass
        weights = self._row_data[1], self.curvatures, gram_pass.weights

        def run_task(start: int, stop: int) -> np.ndarray:
            arguments = gram_pass.allocate_arguments(pair_count)
            multinomial.add_pair_products(gram_pass.blocks, start, stop, *weights, *arguments)
            return arguments[-1]

        task_size = gram_pass.compute_task_size(pair_count)
        totals, terms = _threading.run_tasks(run_task, n, task_size, operator.iadd), []
        for pair_totals, (p, q) in zip(totals, self._iterate_pairs(), strict=False):
            terms.append(
                gram_pass.unpack_moments(pair_totals, self.center)
                or self.X.compute_moments(
                    self._apply_weights(p * q), center=self.center, allow_underflow=True
                )
            )
        return terms
