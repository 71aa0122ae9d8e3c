"""The scores of the rows and the loadings of the features, on the same axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fastml._data import ArrayLike, MatrixLike
from fastml.plot._models import FittedModel

from ._canvas import draw_names, truncate_names
from ._models import get_feature_names
from .components import check_max_features, format_component, select_loadings
from .embeddings import embedding

_ARROW_COLOR = "0.15"
_MAX_STD_RATIO = 4  # of the two scores, beyond which equal axes would show a line of points


def biplot(
    model: FittedModel,
    X: MatrixLike,
    labels: ArrayLike | None = None,
    *,
    components: Sequence[int] = (0, 1),
    max_features: int | None = 10,
    categories: Sequence[object] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the scores of X on two components, and an arrow for each feature's loadings.

    The arrows share one scale factor. If one score varies over four times as much as the other,
    the scores are divided by their standard deviations, and the loadings multiplied by them. The
    loadings of a factor model are divided by each feature's scale, so that units do not matter.

    Parameters
    ----------
    model : decomposition
        As in `loadings`.
    X : array-like or table of shape (n, d)
    labels, categories : optional
        As in `embedding`.
    components : pair of int, default=(0, 1)
        Their indices, from 0; they are labeled from 1.
    max_features : int or None, default=10
        Draw this many arrows, the longest. None draws all.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import fastml
    >>> X = [[2, 0], [-2, 0], [0, 1], [0, -1]]
    >>> fastml.plot.biplot(fastml.PCA().fit(X), X).get_xlabel()
    'component 1 (80.0%)'
    """
    matrix, indices = select_loadings(model, components)
    if len(indices) != 2:
        raise ValueError(f"components must be two indices, got {components!r}.")
    check_max_features(max_features)
    if getattr(model, "whiten", False) and hasattr(model, "explained_variance_"):
        matrix = matrix * np.sqrt(model.explained_variance_[indices])  # which the scores lack
    if np.ndim(getattr(model, "noise_variance_", 0)):
        scales = np.sqrt(np.square(model.components_).sum(axis=0) + model.noise_variance_)
        matrix = matrix / scales[:, None]
    scores = np.asarray(model.transform(X))
    if indices.max() >= scores.shape[1]:
        raise ValueError(
            f"components must be indices less than {scores.shape[1]}, got {components!r}."
        )
    scores, suffix = scores[:, indices], ""
    if (std := scores.std(axis=0)).max() > _MAX_STD_RATIO * std.min() > 0:
        scores, matrix, suffix = scores / std, matrix * std, ", standardized"
    ax = embedding(scores, labels, categories=categories, ax=ax)
    ax.collections[-1].set_alpha(0.6)
    features = np.argsort(-np.hypot(*matrix.T), stable=True)[:max_features]
    extent = np.quantile(np.hypot(*scores.T), 0.95) or 1.0
    tips = matrix[features] * (extent / (np.hypot(*matrix[features[0]]) or 1.0))
    origins = np.zeros((2, len(tips)))
    arrow_style: dict[str, Any] = {"angles": "xy", "scale_units": "xy", "scale": 1, "width": 0.003}
    ax.quiver(*origins, *tips.T, color=_ARROW_COLOR, headwidth=5, **arrow_style)
    ax.update_datalim([(0, 0), *(1.25 * tips)])
    names = get_feature_names(model)
    draw_names(ax, tips, truncate_names(names[j] for j in features), is_radial=True)
    x_label, y_label = (format_component(model, index) + suffix for index in indices)
    ax.set(xlabel=x_label, ylabel=y_label)
    return ax
