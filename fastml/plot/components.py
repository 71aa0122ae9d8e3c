"""The components of a decomposition: their explained variance and their loadings."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from fastml._data import ArrayLike
from fastml.plot._models import FittedModel

from ._canvas import LITERAL_TEXT, draw_series, get_or_create_axes, truncate_names
from ._models import get_feature_names, get_fitted_attribute

_DEFAULT_COMPONENT_COUNT, _DEFAULT_CURVE_COUNT, _MAX_TICKS = 10, 3, 20
_TRANSPOSED_ATTRIBUTES = ("mixing_", "scalings_", "x_loadings_")  # with a row for each feature


def scree(model: FittedModel, *, cumulative: bool = True, ax: Axes | None = None) -> Axes:
    """Draw each component's explained variance ratio.

    Parameters
    ----------
    model : PCA or LinearDiscriminantAnalysis
    cumulative : bool, default=True
        Whether to draw the cumulative sum too.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import fastml
    >>> model = fastml.PCA().fit([[2, 0], [-2, 0], [0, 1], [0, -1]])
    >>> fastml.plot.scree(model).lines[0].get_ydata()
    array([0.8, 0.2])
    """
    expected_models = "a PCA or a LinearDiscriminantAnalysis"
    ratios = get_fitted_attribute(model, ("explained_variance_ratio_",), expected_models)
    component_numbers = np.arange(1, len(ratios) + 1)
    ax = get_or_create_axes(ax)
    draw_series(ax, component_numbers, ratios, label="each")
    if cumulative:
        draw_series(ax, component_numbers, np.cumsum(ratios), label="cumulative")
        ax.legend()
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.set(xlabel="component", ylabel="explained variance")
    return ax


def loadings(
    model: FittedModel,
    *,
    components: Sequence[int] | None = None,
    max_features: int | None = 20,
    ax: Axes | None = None,
) -> Axes:
    """Draw a heat map of how each feature enters each component.

    Parameters
    ----------
    model : decomposition
        The values are `components_`, but `mixing_` for ICA, `scalings_` for LDA, and `x_loadings_`
        for PLS and CCA.
    components : sequence of int, optional
        Their indices, from 0; they are labeled from 1. By default the first ten.
    max_features : int or None, default=20
        Draw this many features, those with the largest relative loadings. None draws all.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import fastml
    >>> model = fastml.PCA(1).fit([[0, 0], [3, 4], [6, 8]])
    >>> fastml.plot.loadings(model).images[0].get_array().data
    array([[0.6],
           [0.8]])
    """
    matrix, component_indices = select_loadings(model, components)
    check_max_features(max_features)
    d = len(matrix)
    feature_indices = np.sort(_rank_features(abs(matrix))[:max_features])
    ax, max_abs = get_or_create_axes(ax), float(abs(matrix).max()) or 1.0
    image = ax.imshow(
        matrix[feature_indices], cmap="RdBu_r", vmin=-max_abs, vmax=max_abs, aspect="auto"
    )
    image.set_interpolation("nearest" if len(feature_indices) <= 200 else "antialiased")
    ax.figure.colorbar(image, ax=ax, label="loading")
    names, x_ticks, y_ticks = (
        get_feature_names(model),
        _select_ticks(len(component_indices), 12),
        _select_ticks(len(feature_indices)),
    )
    ax.set_xticks(x_ticks, [str(k + 1) for k in component_indices[x_ticks]])
    ax.set_yticks(
        y_ticks,
        truncate_names(names[j] for j in feature_indices[y_ticks]),
        fontsize="small",
        **LITERAL_TEXT,
    )
    ax.set(
        xlabel="component",
        ylabel=f"top {len(feature_indices)} of {d:,} features" * (len(feature_indices) < d),
    )
    return ax


def loading_curves(
    model: FittedModel,
    x: ArrayLike | None = None,
    *,
    components: Sequence[int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each component's loadings as a curve, for features that are samples of a spectrum.

    Parameters
    ----------
    model : decomposition
        As in `loadings`.
    x : array-like of shape (d,), optional
        The position of each feature, such as its wavelength. By default the feature names if they
        are numbers, and otherwise the indices.
    components : sequence of int, optional
        Their indices, from 0; they are labeled from 1. By default the first three.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import fastml
    >>> model = fastml.PCA(1).fit([[0, 0], [3, 4], [6, 8]])
    >>> fastml.plot.loading_curves(model, [850, 852]).lines[0].get_ydata()
    array([0.6, 0.8])
    """
    matrix, indices = select_loadings(model, components, _DEFAULT_CURVE_COUNT)
    positions = _parse_positions(get_feature_names(model) if x is None else x, len(matrix))
    if positions is None and x is not None:
        raise ValueError(f"x must be {len(matrix)} finite numbers, one a feature, got {x!r:.60}.")
    x_label = "feature index" if positions is None else getattr(x, "name", None) or ""
    positions = np.arange(len(matrix)) if positions is None else positions
    ax, order = get_or_create_axes(ax), np.argsort(positions, stable=True)
    for index, curve in zip(indices, matrix[order].T, strict=True):
        ax.plot(positions[order], curve, label=format_component(model, index))
    ax.axhline(0, color="0.7", linewidth=0.8, zorder=1)
    ax.set_xlabel(str(x_label), **LITERAL_TEXT)
    ax.set(ylabel="loading", xmargin=0)
    ax.legend()
    return ax


def _parse_positions(values: ArrayLike, feature_count: int) -> np.ndarray | None:
    try:
        positions = np.asarray(values, float)
    except (TypeError, ValueError):
        return None
    return (
        positions if positions.shape == (feature_count,) and np.isfinite(positions).all() else None
    )


def format_component(model: object, index: int) -> str:
    """Return the component's number, and its explained variance ratio if `model` has one."""
    ratios = getattr(model, "explained_variance_ratio_", ())
    return f"component {index + 1}" + (f" ({ratios[index]:.1%})" if index < len(ratios) else "")


def select_loadings(
    model: FittedModel,
    components: Sequence[int] | None,
    default_count: int = _DEFAULT_COMPONENT_COUNT,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the loadings of `components`, with a row for each feature, and their indices."""
    attributes = (*_TRANSPOSED_ATTRIBUTES, "components_")
    matrix = get_fitted_attribute(model, attributes, "a decomposition with loadings, such as a PCA")
    if not any(hasattr(model, name) for name in _TRANSPOSED_ATTRIBUTES):
        matrix = matrix.T
    count = matrix.shape[1]
    indices = np.atleast_1d(range(min(count, default_count)) if components is None else components)
    if not (indices.size and indices.dtype.kind in "iu" and np.isin(indices, range(count)).all()):
        raise ValueError(f"components must be indices less than {count}, got {components!r}.")
    return matrix[:, indices], indices


def check_max_features(max_features: int | None) -> None:
    if max_features is not None and max_features < 1:
        raise ValueError(f"max_features must be at least 1 or None, got {max_features!r}.")


def _rank_features(magnitudes: np.ndarray) -> np.ndarray:
    """Order features by their largest loading relative to its component's maximum."""
    maxima = magnitudes.max(axis=0)
    return np.argsort(-(magnitudes / np.where(maxima > 0, maxima, 1)).max(axis=1), kind="stable")


def _select_ticks(item_count: int, max_ticks: int = _MAX_TICKS) -> np.ndarray:
    return np.arange(
        0, item_count, 1 if item_count <= 2 * max_ticks else -(-item_count // max_ticks)
    )
