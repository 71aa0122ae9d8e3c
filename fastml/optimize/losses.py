"""`loss_gradient`: the loss of a linear model and its gradient, summed over the rows."""

import math
from functools import partial

import numpy as np

from fastml._data import ArrayLike, MatrixLike, as_matrix
from fastml._data.inputs import require_single_target
from fastml._data.sources import Batch, as_source
from fastml._errors import make_parameter_error
from fastml._matrix import FLOAT64
from fastml._matrix.dense import compute_small_gradient
from fastml.objectives import LOSSES, ResidualLoss, get_loss


def loss_gradient(
    X: MatrixLike,
    y: ArrayLike,
    coef: ArrayLike,
    intercept: float = 0.0,
    *,
    loss: str = "squared_error",
    epsilon: float = 0.1,
    sample_weight: ArrayLike | None = None,
) -> tuple[float, np.ndarray, float]:
    """The loss of ``f(x) = x @ coef + intercept`` and its gradient, summed over the rows.

    Parameters
    ----------
    X : array or table of shape (n, d)
    y : array of shape (n,)
    coef : array of shape (d,)
    intercept : float, default=0.0
    loss : str, default="squared_error"
        With ``r = |y - f(x)|``:

        - "squared_error": ``r**2``, with no factor of one half;
        - "huber": ``r**2 / 2`` up to `epsilon`, then ``epsilon * (r - epsilon / 2)``;
        - "epsilon_insensitive": ``max(r - epsilon, 0)``;
        - "squared_epsilon_insensitive": the square of that.
    epsilon : float, default=0.1
    sample_weight : array of shape (n,), optional

    Returns
    -------
    loss : float
    coef_gradient : ndarray of shape (d,)
    intercept_gradient : float

    Examples
    --------
    >>> from fastml import loss_gradient
    >>> loss_gradient([[0], [1], [1]], [0, 1, 2], coef=[0.0])
    (5.0, array([-6.]), -6.0)
    """
    if loss not in LOSSES:
        raise make_parameter_error("loss", f"one of {', '.join(map(repr, LOSSES))}", loss)
    if not 0 <= epsilon < math.inf:
        raise make_parameter_error("epsilon", "a finite number of at least 0", epsilon)
    row_loss = get_loss(loss, float(epsilon))
    if sample_weight is None and (
        result := compute_small_gradient(X, y, coef, intercept, row_loss)
    ):
        return result
    reducer = partial(_sum_batch, coef, intercept, row_loss)
    if source := as_source(X, y, sample_weight):
        sums = source.reduce_batches(reducer).summary
    else:
        sums = reducer(Batch(as_matrix(X, sparse=True), y, sample_weight))
    return sums.item(-1), sums[:-2], sums.item(-2)


def _sum_batch(coef: ArrayLike, intercept: float, loss: ResidualLoss, batch: Batch) -> np.ndarray:
    X, y = batch.X, batch.read_targets()
    require_single_target(y)
    coef = np.asarray(coef).astype(FLOAT64, casting="same_kind")
    if coef.shape != (X.column_count,):
        raise ValueError(f"coef must have shape ({X.column_count},), got {coef.shape}.")
    Xy, weights = X.concatenate_columns(y), batch.read_weights()
    sums = Xy.make_gradient_function(weights, loss)(coef, float(intercept))
    if math.isfinite(sums[-1]):
        return sums
    Xy.require_finite()
    if not (np.isfinite(coef).all() and math.isfinite(intercept)):
        raise ValueError(f"coef and intercept must be finite, got {coef} and {intercept}.")
    if isinstance(weights, np.ndarray):  # zero weights allow overflow; a device pass masks them
        if not len(indices := np.flatnonzero(weights)):
            return np.zeros(len(sums))
        compute_gradient = Xy.gather_rows(indices).make_gradient_function(weights[indices], loss)
        if math.isfinite((sums := compute_gradient(coef, float(intercept)))[-1]):
            return sums
    raise ValueError(f"The loss overflows float64: it is {sums[-1]}. Rescale X, y or coef.")
