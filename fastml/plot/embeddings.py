"""An embedding as a scatter plot, colored by label."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib import colormaps, rcParams
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.lines import Line2D

from fastml._data import ArrayLike, MatrixLike, as_matrix
from fastml._matrix import DesignMatrix

from ._canvas import (
    LITERAL_TEXT,
    add_legend,
    compute_marker_area,
    draw_names,
    get_or_create_axes,
    sample_grid_cells,
    truncate_names,
)
from ._colors import MISSING_COLOR, assign_colors
from ._labels import MISSING_CODE, encode_plot_labels, get_declared_categories

_MAX_LEGEND_ROWS = 20  # with more classes, colors alone do not identify them
_MAX_NAMED_CLASSES, _MAX_CLUSTER_NUMBER = 60, 100
_MAX_POINTS = 100_000
_MIN_AREA, _PROMINENT_AREA, _RARE_LAYER = 1.5, 9.0, 5


def embedding(
    Y: MatrixLike,
    labels: ArrayLike | None = None,
    *,
    categories: Sequence[Hashable] | None = None,
    continuous: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the first two columns of Y against each other, to the same scale.

    Parameters
    ----------
    Y : array-like or table of shape (n, k)
        Column names label the axes. A single column is drawn along a line, and 3-D axes show three.
        A row that is all NaN, as UMAP returns for a point without neighbors, is not drawn.
    labels : array-like of shape (n,), optional
        Classes get a legend, and over 20 are also named on their points. Fractions, or over 20
        distinct numbers other than cluster numbers, get a color bar. Rare classes and high values
        are drawn on top, and missing labels in gray underneath.
    categories : sequence, optional
        All possible classes, whose order sets the colors and the legend, so that plots of subsets
        agree. By default those that a categorical dtype declares. Without them, a small integer
        has a fixed color, and any other class keeps its color within a figure.
    continuous : bool, optional
        Whether numeric labels get a color bar, as suits small counts, instead of a legend. By
        default their values decide.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import fastml
    >>> from matplotlib.figure import Figure
    >>> ax = Figure().subplots()
    >>> ax = fastml.plot.embedding([[0, 0], [1, 2], [3, 1]], ["b", "a", "b"], ax=ax)
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['a', 'b']
    """
    matrix = as_matrix(Y, "Y")
    rows = _find_embedded_rows(matrix)
    categories = get_declared_categories(labels) if categories is None else list(categories)
    encoded = None if labels is None else encode_plot_labels(labels, matrix.row_count, categories)
    if encoded:
        encoded = encoded[0], encoded[1][rows]
    is_continuous = _resolve_continuous(continuous, encoded, categories)
    ax = get_or_create_axes(ax)
    axis_names = "xyz" if ax.name == "3d" else "xy"
    coordinates = matrix.slice_columns(0, len(axis_names)).copy_rows(slice(0, matrix.row_count))
    x, y, *z = np.pad(coordinates[rows].T, ((0, len(axis_names) - coordinates.shape[1]), (0, 0)))
    order = np.arange(len(x)) if encoded is None else _sort_points(encoded[1], is_continuous)
    if len(x) > _MAX_POINTS and not z:
        order = order[np.isin(order, sample_grid_cells(x, y, 400, order)[0])]
    area = max(compute_marker_area(len(x)), _MIN_AREA)
    extra_area = max(_PROMINENT_AREA - area, 0)  # a marker of one pixel is invisible even on top
    depth = {"zs": z[0][order]} if z else {}
    scatter = partial(ax.scatter, x[order], y[order], linewidths=0, **depth)
    if encoded is None:
        scatter(s=area)
    elif is_continuous:
        values = np.append(encoded[0].astype(float), np.nan)
        colormap = colormaps.get_cmap(rcParams["image.cmap"]).with_extremes(bad=MISSING_COLOR)
        norm, drawn = Normalize(values[0], values[-2]), values[encoded[1][order]]
        areas = area + extra_area * np.nan_to_num(np.asarray(norm(drawn)))
        points = scatter(s=areas, c=drawn, cmap=colormap, norm=norm, plotnonfinite=True)
        ax.figure.colorbar(points, ax=ax)
    else:
        classes, codes = encoded
        # MISSING_CODE indexes the last color.
        colors = np.vstack([assign_colors(ax, classes.tolist(), categories), MISSING_COLOR])
        is_rare = _compute_layers(codes)[order] >= _RARE_LAYER
        scatter(s=area + extra_area * is_rare, c=colors[codes[order]])
        _name_classes(ax, classes, codes, colors, None if z else np.column_stack([x, y]))
    for axis_name, name in zip(axis_names, matrix.names or (), strict=False):
        getattr(ax, f"set_{axis_name}label")(name, **LITERAL_TEXT)
    ax.set_aspect("equal", adjustable="datalim")
    return ax


def _find_embedded_rows(Y: DesignMatrix) -> np.ndarray | slice:
    """Return the rows that are not all NaN. Raise ValueError for any other nonfinite value."""
    try:
        Y.require_finite()
    except ValueError:
        values = Y.copy_rows(slice(0, Y.row_count))
        is_embedded = ~np.isnan(values).all(axis=1)
        if not is_embedded.any():
            raise
        as_matrix(np.where(is_embedded[:, None], values, 0), "Y").require_finite()
        return is_embedded
    return slice(None)


def _resolve_continuous(
    continuous: bool | None,
    encoded: tuple[np.ndarray, np.ndarray] | None,
    categories: Sequence[Hashable] | None,
) -> bool:
    classes, codes = encoded or (np.empty(0), np.empty(0))
    values = np.array(classes.tolist()) if classes.dtype == object else classes
    is_numeric = categories is None and values.dtype.kind in "iuf" and len(values) > 0
    if continuous and not is_numeric:
        raise ValueError(
            "continuous=True needs numeric labels without categories, but labels has the values "
            f"{classes[:3].tolist()} and categories is {categories!r:.60}."
        )
    if continuous is not None or not is_numeric:
        return bool(continuous)
    are_cluster_numbers = (
        values.dtype.kind != "f"
        and values[0] in (-1, 0, 1)
        and int(values[-1]) - int(values[0])
        < len(values)
        <= min(_MAX_CLUSTER_NUMBER, len(codes) / 3)
    )
    return (len(values) > _MAX_LEGEND_ROWS and not are_cluster_numbers) or bool((values % 1).any())


def _sort_points(codes: np.ndarray, is_continuous: bool) -> np.ndarray:
    """Return the drawing order: missing labels, and then by value or by decreasing class size.

    Classes of about the same size are shuffled together, so that none hides another.
    """
    if is_continuous:
        return np.argsort(codes, stable=True)
    order = np.random.default_rng(0).permutation(len(codes))
    return order[np.argsort(_compute_layers(codes)[order], stable=True)]


def _compute_layers(codes: np.ndarray) -> np.ndarray:
    """Return for each row log2 of the largest class size over that of its class; -1 if missing."""
    counts = np.bincount(codes - MISSING_CODE, minlength=2)[1:].clip(1)
    return np.append(np.log2(counts.max() / counts), -1).astype(np.int8)[codes]


def _name_classes(
    ax: Axes, classes: np.ndarray, codes: np.ndarray, colors: np.ndarray, points: np.ndarray | None
) -> None:
    """List the largest classes in a legend, and if there are many, name them at their `points`."""
    missing_count, *counts = np.bincount(codes - MISSING_CODE, minlength=len(classes) + 1)
    largest = np.argsort(np.negative(counts), stable=True)[:_MAX_NAMED_CLASSES]
    listed = np.sort(largest)
    names, legend_colors = [*classes[listed]], [*colors[listed]]
    options: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}
    if len(classes) > _MAX_LEGEND_ROWS:
        names = truncate_names(names)
        options |= {"ncols": 1 + (len(listed) > 30), "fontsize": 7, "markerscale": 0.8}
        options |= {"labelspacing": 0.3, "columnspacing": 0.3}
        if points is not None:
            drawn = largest[np.take(counts, largest) > 0]
            centers = [_find_central_point(points[codes == code]) for code in drawn]
            draw_names(ax, np.reshape(centers, (-1, 2)), truncate_names(classes[drawn]))
    if len(listed) < len(classes):
        options |= {"title": f"largest {len(listed)} of {len(classes):,}", "title_fontsize": 8}
    if missing_count:
        names, legend_colors = [*names, "(missing)"], [*legend_colors, colors[MISSING_CODE]]
    handles = [Line2D([], [], linestyle="", marker="o", color=color) for color in legend_colors]
    add_legend(ax, handles, names, frameon=False, handletextpad=0, **options)


def _find_central_point(points: np.ndarray) -> np.ndarray:
    """Return the point nearest to the median, which itself may lie between two clusters."""
    return points[abs(points - np.median(points, axis=0)).sum(axis=1).argmin()]
