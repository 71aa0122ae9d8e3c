"""The sums from which Newton's method estimates Huber's coefficients and scale."""

import numpy as np

from fastml._kernels.optimize import huber

from .base import LossDerivatives, LossSums
from .fused import FusedDerivatives


class HuberDerivatives(LossDerivatives):
    """The derivatives of `HuberLoss`, at a threshold that changes between calls.

    The parameters are (2, d + 2): the point and the threshold, then the last step and a damping.
    The first row of the gradient holds the weighted products of the clipped residuals with
    ``X - origin``, 1 and themselves. The second holds the same sums over the inliers.
    """

    def evaluate_loss(self, parameters: np.ndarray, expects_hessian: bool = False) -> LossSums:
        n, d = self.X.shape
        columns = self.X.compute_product(parameters[:, :d].T, self.origin).T.copy()
        out = np.zeros((3, d + 2))
        huber.differentiate_huber(self._row_data, 0, n, parameters, columns, self.curvatures, out)
        out[:2, :-1] = self._compute_gradient(columns.T, out[:2, d])
        return LossSums(out.item(2, 0), out[:2])


class FusedHuberDerivatives(FusedDerivatives):
    """`HuberDerivatives` in one read of arrays."""

    def evaluate_loss(self, parameters: np.ndarray, expects_hessian: bool = False) -> LossSums:
        model, width = (self._row_data, self.origin, parameters), parameters.shape[1]
        sums = self._sum_rows(huber.compute_huber_sums, model, 3 * width, expects_hessian)
        return LossSums(sums.item(2 * width), sums[: 2 * width].reshape(2, width))
