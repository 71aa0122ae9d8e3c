"""`LossDerivatives` of a `DeviceMatrix`, from the formulas of the loss."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import combinations

import numpy as np

from fastml._matrix.arrays import Array
from fastml._matrix.device import DeviceMatrix
from fastml.objectives import DevianceLoss, MultinomialLoss

from .base import LossDerivatives, LossSums


class DeviceDerivatives(LossDerivatives):
    """Stores no value for each row and class: every method evaluates the predictor again."""

    X: DeviceMatrix
    stores_curvatures = False

    def evaluate_loss(self, parameters: np.ndarray, expects_hessian: bool = False) -> LossSums:
        X, xp, loss = self.X, self.X.xp, self.loss
        self._model, self._origin = X.copy_to_device(parameters.T), X.copy_to_device(self.origin)
        self._row_bytes = 24 * X.column_count + 64 * len(parameters)

        def sum_block(rows: slice) -> Array:
            deviations, predictor = self._predict_block(rows)
            gradients, curvatures = loss.compute_gradient_hessian(self.y[rows], predictor, xp)
            terms = [loss.compute_value(self.y[rows], predictor, xp)]
            if isinstance(loss, DevianceLoss) and loss.uses_fisher:
                terms.append(gradients * gradients / curvatures)
            totals = xp.stack([xp.sum(self._apply_weights(term, rows)) for term in terms])
            return xp.concat([self._sum_gradient(deviations, gradients, rows), totals])

        gradient, totals = np.split(X.reduce_blocks(sum_block, self._row_bytes), [parameters.size])
        self._is_finite = np.isfinite(totals[0])
        return LossSums(totals.item(0), gradient.reshape(parameters.shape), totals[1:].sum())

    def multiply_hessian(self, direction: np.ndarray) -> np.ndarray:
        xp, model = self.X.xp, self.X.copy_to_device(direction.T)

        def sum_block(rows: slice) -> Array:
            deviations, curvatures = self._differentiate_block(rows)
            changes = deviations @ model[:-1, :] + model[-1, :]
            if curvatures.ndim == 1:
                return self._sum_gradient(deviations, curvatures * changes[:, 0], rows)
            changes -= xp.sum(curvatures * changes, axis=1, keepdims=True)
            return self._sum_gradient(deviations, curvatures * changes, rows)

        return self.X.reduce_blocks(sum_block, self._row_bytes).reshape(direction.shape)

    def iterate_term_weights(self) -> Iterable[Array]:
        if not isinstance(self.loss, MultinomialLoss):
            return [self._map_curvatures(lambda curvatures: curvatures)]
        pairs = combinations(range(self.loss.class_count), 2)
        return (self._map_curvatures(partial(_multiply_pair, *pair)) for pair in pairs)

    def get_diagonal_weights(self) -> Array:
        if not isinstance(self.loss, MultinomialLoss):
            return self.iterate_term_weights()
        classes = range(self.loss.class_count)
        return (self._map_curvatures(partial(_compute_variance, index)) for index in classes)

    def _predict_block(self, rows: slice) -> tuple[Array, Array]:
        """Return ``X - origin``, and the predictor in the shape that the loss takes."""
        deviations = self.X.read_rows(rows) - self._origin
        predictor = deviations @ self._model[:-1, :] + self._model[-1, :]
        if not isinstance(self.loss, MultinomialLoss):
            predictor = predictor[:, 0]
        return deviations, predictor if self.offset is None else predictor + self.offset[rows, ...]

    def _differentiate_block(self, rows: slice) -> tuple[Array, Array]:
        deviations, predictor = self._predict_block(rows)
        return deviations, self.loss.compute_gradient_hessian(self.y[rows], predictor, self.X.xp)[1]

    def _apply_weights(self, values: Array, rows: slice) -> Array:
        if self.weights is None:
            return values
        weights = self.weights[rows] if values.ndim == 1 else self.weights[rows, None]
        return self.X.xp.where(weights > 0, weights * values, 0.0)

    def _sum_gradient(self, deviations: Array, derivatives: Array, rows: slice) -> Array:
        """Return the flat gradient in the parameters, given the `derivatives` in the predictor."""
        xp, weighted = self.X.xp, self._apply_weights(derivatives, rows)
        weighted = xp.reshape(weighted, (deviations.shape[0], -1)).mT
        sums = [weighted @ deviations, xp.sum(weighted, axis=1, keepdims=True)]
        return xp.reshape(xp.concat(sums, axis=1), (-1,))

    def _map_curvatures(self, function: Callable[[Array], Array]) -> Array:
        """Return the weighted `function` of each row's curvatures, or zeros at a rejected point."""
        if not self._is_finite:
            return self.X.xp.zeros_like(self.y)
        return self.X.concatenate_blocks(
            lambda rows: self._apply_weights(function(self._differentiate_block(rows)[1]), rows),
            self._row_bytes,
        )


def _multiply_pair(first: int, second: int, probabilities: Array) -> Array:
    return probabilities[:, first] * probabilities[:, second]


def _compute_variance(index: int, probabilities: Array) -> Array:
    return probabilities[:, index] * (1 - probabilities[:, index])
