"""A regression against its data: the fitted curve, and the residuals."""

from numbers import Integral
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fastml._data import ArrayLike, MatrixLike, as_matrix, as_targets
from fastml._data.schema import find_missing_rows
from fastml._matrix import DesignMatrix
from fastml.plot._models import FittedModel

from ._canvas import LITERAL_TEXT, add_legend, draw_points, get_or_create_axes
from ._features import Features, Levels, read_column, split_target
from ._models import get_fitted_attribute

_GRID_SIZE, _MAX_LEGEND_SEARCH_POINTS = 600, 5000


def _get_column_index(name: str, key: int | str | None, matrix: DesignMatrix | Features) -> int:
    """Return the index of `key`, a column name or index. None selects the only column."""
    names, column_count = matrix.names or [], matrix.column_count
    if key is None and column_count == 1:
        return 0
    if isinstance(key, str) and key in names:
        return names.index(key)
    if isinstance(key, Integral) and -column_count <= key < column_count:
        return int(key) % column_count
    raise ValueError(
        f"{name} must be the name or index of one of {column_count} columns, got {key!r}."
    )


def _predict_matrix(model: FittedModel, X: MatrixLike, n_targets: int) -> np.ndarray:
    predicted = np.asarray(model.predict(X), np.float64)
    predicted = predicted.reshape(len(predicted), -1)
    if predicted.shape[1] != n_targets:
        raise ValueError(f"y has {n_targets} column(s); the model predicts {predicted.shape[1]}.")
    return predicted


def _predict_target(
    model: FittedModel, X: MatrixLike, y: ArrayLike, target: int | str | None
) -> tuple[Features, np.ndarray, np.ndarray, int, str]:
    """Return the features, and the observed values, predictions, index and name of `target`."""
    get_fitted_attribute(model, ("predict",), "a regressor")
    if hasattr(model, "classes_") or hasattr(model, "cluster_centers_"):
        raise TypeError(f"This plot needs a regressor; {type(model).__name__} predicts labels.")
    name = y if isinstance(y, str) else getattr(y, "name", None)
    X, y = split_target(X, y, getattr(model, "feature_names_in_", ()))
    features = Features(X)
    targets: DesignMatrix = as_targets(y, features.row_count)
    index = _get_column_index("target", target, targets)
    name = targets.names[index] if targets.names else name
    predicted = _predict_matrix(model, X, targets.column_count)[:, index]
    if getattr(model, "missing", None) == "drop":
        is_incomplete = np.isnan(predicted)
        find_missing_rows(targets, is_incomplete)
        if is_incomplete.any():
            rows = np.flatnonzero(~is_incomplete)
            targets, predicted = targets.select_rows(rows), predicted[rows]
            features.keep_rows(rows)
    return features, read_column(targets, index), predicted, index, str(name or "y")


def _read_feature(
    model: FittedModel, features: Features, index: int, observed: np.ndarray, predicted: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Levels | None]:
    """Return the position of each row on the feature's axis, `observed`, `predicted`, and any
    levels. If the model imputes missing values, their rows have no position and are omitted."""
    is_imputed = getattr(model, "missing", None) == "mean"
    x, levels = features.read_positions(index, getattr(model, "categorical_features", None))
    if not (is_imputed and (is_present := ~np.isnan(x)).any()):
        as_matrix(x[:, None], f"feature {features.get_label(index)!r} of X").require_finite()
        return x, observed, predicted, levels
    return x[is_present], observed[is_present], predicted[is_present], levels


def _predict_grid(
    model: FittedModel, features: Features, index: int, grid: np.ndarray | Levels
) -> tuple[Any, Any]:
    """Return the rows along `grid` in column `index`, and their predictions."""
    X_grid = features.make_grid_rows(index, grid, use_modes=False)
    try:
        return X_grid, model.predict(X_grid)
    except ValueError:  # an encoder rejects the mean of numeric category codes
        X_grid = features.make_grid_rows(index, grid, use_modes=True)
        return X_grid, model.predict(X_grid)


def fitted_curve(
    model: FittedModel,
    X: MatrixLike,
    y: ArrayLike,
    *,
    feature: int | str | None = None,
    target: int | str | None = None,
    interval: str | None = "auto",
    confidence: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw the data, a regressor's curve through it, and the curve's interval.

    Parameters
    ----------
    model : fitted regressor
    X : (n, d) array or table
    y : (n,) or (n, t) array or table, or column name
    feature, target : int or str, optional
        Which column of X, and of y, if there are several. The other features are held at their
        means, or modes if categorical. Each point is drawn at the curve plus its residual.
    interval : {"auto", "prediction", "confidence", None}
        The `kind` of the model's `predict_interval`. "auto" is "prediction", if the model has one.
    confidence : float, default=0.95
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import fastml
    >>> X, y = [[0], [1], [2], [3]], [0, 2, 3, 7]
    >>> ax = fastml.plot.fitted_curve(fastml.LinearRegression().fit(X, y), X, y)
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['fit', '95% prediction interval']
    """
    if interval not in ("auto", "prediction", "confidence", None):
        raise ValueError(
            f"interval must be 'auto', 'prediction', 'confidence' or None, got {interval!r}."
        )
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, got {confidence!r}.")
    features, observed, predicted, target_index, name = _predict_target(model, X, y, target)
    index = _get_column_index("feature", feature, features)
    x, observed, predicted, levels = _read_feature(model, features, index, observed, predicted)
    grid = np.arange(len(levels)) if levels else np.linspace(x.min(), x.max(), _GRID_SIZE)
    X_grid, curve = _predict_grid(model, features, index, levels or grid)
    curve = np.reshape(curve, (len(grid), -1))[:, target_index]
    kind = "prediction" if interval == "auto" else interval
    bounds = None
    if kind and (interval != "auto" or hasattr(model, "predict_interval")):
        predict_interval = get_fitted_attribute(
            model, ("predict_interval",), "a least-squares fit for intervals"
        )
        try:
            bounds = predict_interval(X_grid, kind=kind, confidence=confidence).reshape(
                len(grid), -1, 2
            )[:, target_index]
        except ValueError:  # a penalized fit has the method, but no interval
            if interval != "auto":
                raise
    if features.column_count > 1:
        observed, name = np.interp(x, grid, curve) + (observed - predicted), f"{name}, adjusted"
    ax = get_or_create_axes(ax)
    draw_points(ax, x, observed)
    handles: dict[str, Any] = {"fit": ax.plot(grid, curve, "o" if levels else "-", linewidth=2)[0]}
    if bounds is not None:
        style = {"color": handles["fit"].get_color(), "alpha": 0.25, "linewidth": 0}
        handles[f"{100 * confidence:g}% {kind} interval"] = (
            ax.vlines(grid, *bounds.T, color=style["color"], alpha=0.25, linewidth=12)
            if levels
            else ax.fill_between(grid, *bounds.T, **style)
        )
        location = "best"
        if len(x) > _MAX_LEGEND_SEARCH_POINTS:  # put it where the curve is lowest
            heights = [third.max(initial=-np.inf) for third in np.array_split(curve, 3)]
            location = f"upper {('left', 'center', 'right')[np.argmin(heights)]}"
        add_legend(ax, [*handles.values()], handles, loc=location, fontsize="small")
    features.format_axis(ax, index, levels)
    ax.set_ylabel(name, **LITERAL_TEXT)
    return ax


def residuals(
    model: FittedModel,
    X: MatrixLike,
    y: ArrayLike,
    *,
    feature: int | str | None = None,
    target: int | str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw y minus the prediction, against the prediction.

    Parameters
    ----------
    model : fitted regressor
    X : (n, d) array or table
    y : (n,) or (n, t) array or table, or column name
    feature : int or str, optional
        A column of X to draw against instead.
    target : int or str, optional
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
    >>> fastml.plot.residuals(fastml.LinearRegression().fit(X, y), X, y).get_xlabel()
    'predicted y'
    """
    features, observed, predicted, _, name = _predict_target(model, X, y, target)
    as_targets(predicted, features.row_count, "the prediction").require_finite()
    if feature is None:
        x, ax = predicted, get_or_create_axes(ax)
        ax.set_xlabel(f"predicted {name}", **LITERAL_TEXT)
    else:
        index = _get_column_index("feature", feature, features)
        x, observed, predicted, levels = _read_feature(model, features, index, observed, predicted)
        features.format_axis(ax := get_or_create_axes(ax), index, levels)
    draw_points(ax, x, observed - predicted)
    ax.axhline(0, color="C0")
    ax.set_ylabel("residual")
    return ax
