"""`LossDerivatives` from the products of any `DesignMatrix`."""

import operator
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastml import _threading
from fastml._kernels.optimize import deviances
from fastml._matrix.base import DesignMatrix
from fastml._matrix.parts import make_readonly
from fastml._matrix.statistics import ClassMoments
from fastml.objectives import DevianceLoss, Loss

LOSS_NS = 6.0  # to evaluate the loss of one predictor


class LossSums(NamedTuple):
    """The loss, its gradient in the shape of the parameters, and Pearson's statistic.

    The last is only computed for a `DevianceLoss` with Fisher weights.
    """

    loss: float
    gradient: np.ndarray
    pearson_chi2: float = 0.0


class LossDerivatives:
    """The derivatives of ``sum(weights * loss(y, (X - origin) @ coef + intercept + offset))``.

    The parameters are a (k, d + 1) array with a row for each predictor, which is one unless the
    loss is multinomial, and the intercept last. The Hessian is a sum of *terms*: Gram matrices of X
    with nonnegative row weights. A multinomial loss has a term for each pair of classes, and any
    other loss has one. The methods for the Hessian refer to the last call to `evaluate_loss`.

    This class uses the products of X. `make_loss_derivatives` selects a fused pass if there is one.
    """

    stores_curvatures = True

    def __init__(
        self,
        X: DesignMatrix,
        y: np.ndarray,
        weights: np.ndarray | None,
        offset: np.ndarray | None,
        loss: Loss,
        origin: np.ndarray,
        center: bool,
    ) -> None:
        self.X, self.y, self.weights, self.offset = X, y, weights, offset
        self.loss, self.origin, self.center = loss, origin, center
        self.curvatures = np.empty(X.row_count)
        self._kernel_loss = loss.kernel_parameters if isinstance(loss, DevianceLoss) else None

    @cached_property
    def _row_data(self) -> tuple[np.ndarray, ...]:
        return tuple(map(make_readonly, (self.y, self.weights, self.offset)))

    def evaluate_loss(self, parameters: np.ndarray, expects_hessian: bool = False) -> LossSums:
        """Return the sums at `parameters`. `expects_hessian` announces `compute_hessian_terms`."""
        predictor = self._compute_predictor(parameters)
        sums = self._differentiate(predictor)
        gradient = self._compute_gradient(predictor, sums[:-2])
        return LossSums(sums.item(-2), gradient, sums.item(-1))

    def iterate_term_weights(self) -> Iterable[np.ndarray]:
        """Return the row weights of each term of the Hessian."""
        return [self.curvatures]

    def compute_hessian_terms(self) -> list[ClassMoments]:
        """Return the weighted moments of X for each term."""
        return [
            self.X.compute_moments(weights, center=self.center, allow_underflow=True)
            for weights in self.iterate_term_weights()
        ]

    def get_diagonal_weights(self) -> np.ndarray:
        """Return the (k, n) second derivatives of each row's loss in each predictor."""
        return self.curvatures[None]

    def multiply_hessian(self, direction: np.ndarray) -> np.ndarray:
        """Return the product of the Hessian with `direction`, in the shape of the parameters."""
        changes = self._compute_predictor(direction)
        return self._compute_gradient(changes, self._apply_curvatures(changes))

    def _apply_curvatures(self, changes: np.ndarray) -> np.ndarray:
        """Multiply each row of `changes` by its Hessian in place, and return the column sums."""
        changes[:, 0] *= self.curvatures
        return changes.sum(axis=0)

    def _compute_predictor(self, parameters: np.ndarray) -> np.ndarray:
        (shifted, late_shift), coef = self._shifted_matrix, parameters[:, :-1].T
        if shifted is self.X:  # which saves splitting `origin` again
            return shifted.compute_product(coef, None, parameters[:, -1] - late_shift @ coef)
        return self.X.compute_product(coef, self.origin, parameters[:, -1])

    @cached_property
    def _shifted_matrix(self) -> tuple[DesignMatrix, np.ndarray]:
        """X less a part of `origin`, and the remainder. A sparse matrix caches its transpose."""
        early_shift, late_shift = self.X.split_shift(self.origin)
        return self.X.subtract_shift(early_shift), late_shift

    def _compute_gradient(self, derivatives: np.ndarray, totals: np.ndarray) -> np.ndarray:
        shifted, late_shift = self._shifted_matrix
        gradient = np.empty((len(totals), self.X.column_count + 1))
        gradient[:, :-1], gradient[:, -1] = (
            shifted.compute_transpose_product(derivatives).T,
            totals,
        )
        gradient[:, :-1] -= totals[:, None] * late_shift
        return gradient

    def _differentiate(self, predictor: np.ndarray) -> np.ndarray:
        """Replace `predictor` by the weighted derivatives, and store the curvatures.

        Return the sum of each column of derivatives, the loss and Pearson's statistic.
        """
        values, n = predictor[:, 0], len(predictor)
        if self._kernel_loss is None:
            return self._apply_formulas(values)

        def run_task(start: int, stop: int) -> np.ndarray:
            sums, arguments = np.zeros(3), (self._kernel_loss, self._row_data, start, stop - start)
            deviances.differentiate_rows(*arguments, 0.0, values[start:stop], self.curvatures, sums)
            return sums

        task_size = _threading.compute_task_size(n, LOSS_NS)
        return _threading.run_tasks(run_task, n, task_size, operator.iadd)

    def _apply_formulas(self, predictor: np.ndarray) -> np.ndarray:
        if self.offset is not None:
            predictor += self.offset
        gradient, hessian = self.loss.compute_gradient_hessian(self.y, predictor)
        columns = [gradient, self.loss.compute_value(self.y, predictor), hessian]
        if isinstance(self.loss, DevianceLoss) and self.loss.uses_fisher:
            columns.append(gradient * gradient / hessian)
        if (weights := self.weights) is not None:
            columns = [np.where(weights > 0, weights * column, 0.0) for column in columns]
        predictor[:], values, self.curvatures, *pearson_terms = columns
        return np.array([predictor.sum(), values.sum(), np.sum(pearson_terms)])
