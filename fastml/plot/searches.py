"""Model selection and convergence: error by degree, loss by iteration, and score by step."""

import numpy as np
from matplotlib.axes import Axes

from fastml.plot._models import FittedModel

from ._canvas import LITERAL_TEXT, choose_y_scale, draw_series, get_or_create_axes, truncate_names
from ._models import get_feature_names, get_fitted_attribute

_MAX_NAMES = 30


def _mark_choice(ax: Axes, x: int, label: str) -> None:
    ax.axvline(x, color="0.5", linestyle=":", label=label)


def degree_errors(model: FittedModel, *, ax: Axes | None = None) -> Axes:
    """Draw the training and validation error of each degree, and mark the one chosen.

    Parameters
    ----------
    model : PolynomialRegression
        Fitted with a sequence of degrees.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import fastml
    >>> X, y = [[x] for x in range(10)], [x * x + x % 2 for x in range(10)]
    >>> fastml.plot.degree_errors(fastml.PolynomialRegression([1, 2, 3]).fit(X, y)).get_xlabel()
    'degree'
    """
    expected_models = "a PolynomialRegression fitted with a sequence of degrees"
    validation_errors = get_fitted_attribute(model, ("validation_errors_",), expected_models)
    if np.shape(model.degree) != validation_errors.shape:
        raise ValueError("degree has changed since the fit: fit the model again.")
    order = np.argsort(degrees := np.asarray(model.degree))
    ax = get_or_create_axes(ax)
    draw_series(ax, degrees[order], model.train_errors_[order], label="training")
    draw_series(ax, degrees[order], validation_errors[order], label="validation")
    _mark_choice(ax, model.degree_, f"chosen: {model.degree_}")
    choose_y_scale(ax, [model.train_errors_, validation_errors])
    ax.set(xlabel="degree", ylabel="mean squared error")
    ax.legend()
    return ax


def loss_history(model: FittedModel, *, ax: Axes | None = None) -> Axes:
    """Draw the loss after each iteration. Calls on the same axes compare fits.

    Parameters
    ----------
    model : GradientDescentRegressor or NonlinearRegression
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import fastml
    >>> model = fastml.GradientDescentRegressor(0.1).fit([[0], [1], [1]], [0, 1, 2])
    >>> fastml.plot.loss_history(model).lines[0].get_ydata()[:2]
    array([1.04  , 0.9248])
    """
    expected_models = "a GradientDescentRegressor or a NonlinearRegression"
    history = get_fitted_attribute(model, ("loss_history_",), expected_models)
    ax = get_or_create_axes(ax)
    draw_series(ax, np.arange(1, len(history) + 1), history)
    choose_y_scale(ax, history)
    ax.set(xlabel="iteration", ylabel="loss")
    return ax


def selection_path(selector: FittedModel, *, ax: Axes | None = None) -> Axes:
    """Draw the score after each step of a selection. Up to 30 steps are named by their feature.

    Parameters
    ----------
    selector : SequentialFeatureSelector
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import fastml
    >>> from sklearn.datasets import load_diabetes
    >>> selector = fastml.SequentialFeatureSelector(fastml.Ridge(0.1), n_features_to_select=3)
    >>> ax = fastml.plot.selection_path(selector.fit(*load_diabetes(return_X_y=True)))
    >>> [label.get_text() for label in ax.get_xticklabels()]
    ['x2', 'x8', 'x3']
    """
    order = get_fitted_attribute(selector, ("order_",), "fastml's SequentialFeatureSelector")
    is_forward, selected_count = selector.direction == "forward", selector.n_features_to_select_
    steps, verb = np.arange(1, len(order) + 1), "added" if is_forward else "removed"
    ax = get_or_create_axes(ax)
    draw_series(ax, steps, selector.scores_)
    _mark_choice(
        ax,
        selected_count if is_forward else selector.n_features_in_ - selected_count,
        f"{selected_count} selected",
    )
    if has_names := len(order) <= _MAX_NAMES:
        names = get_feature_names(selector)
        ax.set_xticks(steps, truncate_names(names[j] for j in order), rotation=90, **LITERAL_TEXT)
    ax.set_xlabel(f"feature {verb}" if has_names else f"number of features {verb}")
    criterion, scoring = selector.n_features_to_select, selector.scoring
    score = f"validation {scoring if isinstance(scoring, str) else 'score'}"
    ax.set_ylabel(criterion.upper() if criterion in ("aic", "bic") else score, **LITERAL_TEXT)
    ax.legend()
    return ax
