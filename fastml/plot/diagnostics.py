"""The distribution of a regression's residuals, and the influence of its rows."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import special

from fastml._data import ArrayLike, MatrixLike
from fastml.plot._models import FittedModel

from ._canvas import add_legend, draw_points, get_or_create_axes
from ._models import get_fitted_attribute

_MAX_QUANTILES, _TAIL_COUNT = 3000, 500
_COOK_LEVELS = {0.5: ":", 1.0: "--"}
_LABEL_COUNT = 3


def _compute_diagnostics(
    model: FittedModel, data: tuple[Any, ...], target: int | None, offset: ArrayLike | None
) -> tuple[Any, np.ndarray, np.ndarray]:
    """Return the influence, and the indices and standardized residuals of rows that have one."""
    compute = get_fitted_attribute(model, ("compute_influence",), "a fit with inference")
    result = compute(*data) if offset is None else compute(*data, offset=offset)
    residuals = result.standardized_residuals.reshape(len(result.leverage), -1)
    count = residuals.shape[1]
    if not (target in range(-count, count) or (target is None and count == 1)):
        raise ValueError(f"target must be the index of one of {count} columns, got {target!r}.")
    rows = np.flatnonzero(np.isfinite(residuals := residuals[:, target or 0]))
    if not len(rows):
        raise ValueError("The fit is exact, so no row has a standardized residual.")
    return result, rows, residuals[rows]


def qq(
    model: FittedModel,
    X: MatrixLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    offset: ArrayLike | None = None,
    target: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the sorted standardized residuals against the quantiles of the normal distribution.

    Parameters
    ----------
    model : fitted model with `compute_influence`
    X, y, sample_weight, offset
        The arguments of `fit`.
    target : int, optional
        Which column of y, if there are several.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import fastml
    >>> X, y = [[0], [1], [2], [3]], [0, 2, 3, 7]
    >>> fastml.plot.qq(fastml.LinearRegression().fit(X, y), X, y).get_xlabel()
    'normal quantile'
    """
    residuals = np.sort(_compute_diagnostics(model, (X, y, sample_weight), target, offset)[2])
    n = len(residuals)
    ranks = np.arange(n)
    if n > _MAX_QUANTILES:  # the central points overlap, so only the tails are drawn in full
        center = np.linspace(_TAIL_COUNT, n - _TAIL_COUNT, 4 * _TAIL_COUNT, False, dtype=np.intp)
        ranks = np.r_[:_TAIL_COUNT, center, n - _TAIL_COUNT : n]
    ax = get_or_create_axes(ax)
    ax.scatter(special.ndtri((ranks + 0.5) / n), residuals[ranks], s=12, c="0.35", linewidths=0)
    ax.axline((0, 0), slope=1, color="C0", zorder=0)
    ax.set(xlabel="normal quantile", ylabel="standardized residual")
    return ax


def influence(
    model: FittedModel,
    X: MatrixLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    offset: ArrayLike | None = None,
    target: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw standardized residuals against leverage, with contours of Cook's distance.

    The three rows of largest distance are labeled with their positions among the fitted rows.

    Parameters
    ----------
    model, X, y, sample_weight, offset, target, ax
        As in `qq`.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import fastml
    >>> X, y = [[0], [1], [2], [3]], [0, 2, 3, 7]
    >>> ax = fastml.plot.influence(fastml.LinearRegression().fit(X, y), X, y)
    >>> [text.get_text() for text in ax.texts]
    ['3', '2', '0']
    """
    result, rows, residuals = _compute_diagnostics(model, (X, y, sample_weight), target, offset)
    leverages, ax = result.leverage[rows], get_or_create_axes(ax)
    draw_points(ax, leverages, residuals)
    ax.axhline(0, color="C0")
    distances = residuals**2 * leverages / (1 - leverages)
    for i in np.argsort(-distances, stable=True)[:_LABEL_COUNT]:
        position = leverages[i], residuals[i]
        ax.annotate(str(rows[i]), position, (4, 3), textcoords="offset points", fontsize="small")
    right = 1.2 * leverages.max()
    ax.set(xlim=(0, right), ylim=ax.get_ylim(), xlabel="leverage", ylabel="standardized residual")
    grid, handles = np.linspace(0, min(right, 1), 201)[1:], {}
    for level, style in _COOK_LEVELS.items():
        bound = np.sqrt(level * result.n_parameters * (1 - grid) / grid)
        if bound[-1] < np.abs(ax.get_ylim()).max():
            lines = ax.plot(grid, np.c_[bound, -bound], color="C3", linestyle=style, linewidth=1)
            handles[f"Cook's distance {level:g}"] = lines[0]
    if handles:
        add_legend(ax, [*handles.values()], handles, loc="best", fontsize="small")
    return ax
