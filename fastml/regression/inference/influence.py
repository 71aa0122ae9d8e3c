"""How much each row determines a fit."""

from dataclasses import dataclass

import numpy as np

from fastml._serialization import Versioned
from fastml.regression.inference.sandwich import FULL_LEVERAGE
from fastml.regression.inference.scores import Scores


@dataclass(frozen=True, eq=False)
class Influence(Versioned):
    """The result of a model's `compute_influence`, with an entry for each row.

    With a 2-D y, the residuals and distances have a column for each target. They are NaN for a row
    of weight 0 or leverage 1.

    Attributes
    ----------
    leverage : (n,) array
        The diagonal h of the hat matrix.
    standardized_residuals : (n,) array
        The residuals, or a GLM's Pearson residuals, over their standard deviation σ·√(1 - h).
    studentized_residuals : (n,) array
        The same with σ estimated without the row, unless the family fixes it.
    cooks_distance : (n,) array
        The squared change of the parameters without the row, in standard errors, over their count.
    n_parameters : int

    Examples
    --------
    >>> from fastml import LinearRegression
    >>> X, y = [[0], [1], [2], [7]], [0, 2, 3, 4]
    >>> LinearRegression().fit(X, y).compute_influence(X, y).leverage.round(2)
    array([0.47, 0.33, 0.26, 0.95])
    """

    leverage: np.ndarray
    standardized_residuals: np.ndarray
    studentized_residuals: np.ndarray
    cooks_distance: np.ndarray
    n_parameters: int


@np.errstate(all="ignore")
def compute_influence(
    scores: Scores, sigma: np.ndarray | None, *, is_single_target: bool = True
) -> Influence:
    """Return the influence of the rows of `scores`, which has a multiplier for each target.

    `sigma` is each target's estimated noise in the units of the multipliers, or None for a known 1.
    """
    fit, leverage, residuals = scores.fit, scores.compute_leverages(), scores.multipliers
    if scores.curvatures is not None:
        residuals = residuals / np.sqrt(scores.curvatures)
    if scores.weights is not None and not fit.has_precision_weights:
        residuals = residuals / np.sqrt(scores.weights)
    complement = np.where(leverage < FULL_LEVERAGE, 1 - leverage, np.nan)
    standardized = residuals / np.sqrt(complement)
    if sigma is not None:
        standardized /= sigma[:, None]
    squares, studentized, df = standardized**2, standardized, fit.row_count - fit.n_parameters
    if sigma is not None:
        studentized = standardized * np.sqrt((df - 1) / np.maximum(df - squares, 0.0))
    distances = squares * (leverage / complement / fit.n_parameters)
    first, second, third = (
        values[0] if is_single_target else values.T
        for values in (standardized, studentized, distances)
    )
    return Influence(leverage, first, second, third, fit.n_parameters)
