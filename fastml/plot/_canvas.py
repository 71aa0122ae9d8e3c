"""Shared drawing code: axes, literal text, and markers scaled to the number of points."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_MAX_POINTS = 20_000  # more are binned into grid cells
_MAX_MARKERS, _MAX_NAME_LENGTH = 40, 24
_NAME_FONT_SIZE = 8


def get_or_create_axes(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot  # selects a backend, which an existing `ax` does not need

        return pyplot.subplots(layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one Matplotlib Axes, got {type(ax).__name__}.")
    return ax


def compute_marker_area(point_count: int) -> float:
    return float(np.clip(8000 / point_count, 0.5, 30))


def draw_points(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """Draw a scatter plot. Over `_MAX_POINTS`, draw one point per grid cell, shaded by count."""
    if len(x) <= _MAX_POINTS:
        ax.scatter(
            x, y, s=max(compute_marker_area(len(x)) / 2, 2), c="0.35", alpha=0.7, linewidths=0
        )
        return
    indices, counts = sample_grid_cells(x, y, 300)
    order = np.argsort(counts, kind="stable")
    indices, shade = indices[order], np.log(counts[order])
    max_shade = max(shade[-1], 1)  # a single outlier stays gray, not white
    colors: dict[str, Any] = {
        "c": shade,
        "cmap": "Greys",
        "vmin": -0.8 * max_shade,
        "vmax": 1.1 * max_shade,
    }
    ax.scatter(x[indices], y[indices], s=8, linewidths=0, rasterized=True, **colors)


def sample_grid_cells(
    x: np.ndarray, y: np.ndarray, cells_per_axis: int, order: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of one point in each nonempty grid cell, and the cell's point count.

    The point is the last in `order`. By default that is random, so that rows sorted by class show
    each class in its proportion.
    """
    cells = _compute_cell_indices(x, cells_per_axis) * cells_per_axis + _compute_cell_indices(
        y, cells_per_axis
    )
    counts = np.bincount(cells)
    order = np.random.default_rng(0).permutation(len(cells)) if order is None else order
    representatives = np.empty(len(counts), np.intp)
    representatives[cells[order]] = order
    return representatives[counts > 0], counts[counts > 0]


def _compute_cell_indices(values: np.ndarray, cell_count: int) -> np.ndarray:
    """Bin `values`. Half the cells cover the central 99.8%, which an outlier would compress."""
    low, high = np.quantile(values[:: len(values) // 5000 + 1], [0.001, 0.999])
    range_fraction = (values - values.min()) / (np.ptp(values) or 1)
    quantile_fraction = (np.clip(values, low, high) - low) / (high - low or 1)
    return ((range_fraction + quantile_fraction) * ((cell_count - 1) / 2)).astype(np.intp)


def draw_series(ax: Axes, x: np.ndarray, y: np.ndarray, **style: Any) -> None:
    """Draw a line over integer `x`, with markers for up to `_MAX_MARKERS` points."""
    ax.plot(x, y, marker="o" if len(y) <= _MAX_MARKERS else "", markersize=4, **style)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def choose_y_scale(ax: Axes, values: Sequence[np.ndarray] | np.ndarray) -> None:
    """Use a logarithmic y axis for positive values that span orders of magnitude."""
    finite = np.asarray(values)[np.isfinite(values)]
    positive = finite[finite > 0]
    if len(positive) and finite.min() >= 0 and positive.max() > 30 * positive.min():
        ax.set_yscale("log")


def truncate_names(names: Iterable[object]) -> list[str]:
    """Truncate long `names` in the middle, since they often differ only at one end."""
    half = _MAX_NAME_LENGTH // 2
    return [
        name if len(name) <= _MAX_NAME_LENGTH else f"{name[: half - 1]}…{name[-half:]}"
        for name in map(str, names)
    ]


def draw_names(
    ax: Axes, positions: np.ndarray, names: Sequence[str], *, is_radial: bool = False
) -> None:
    """Write `names` at `positions`, or with `is_radial`, beside them and away from the origin.

    A name that would overlap an earlier one moves vertically, or is omitted if that fails.
    """
    ax.autoscale_view()
    # The layout is not final, so the points per data unit are estimated, with a margin.
    size = np.array(ax.bbox.size) * 72 / ax.figure.dpi
    scale = 0.75 * min(size / np.maximum(np.abs(ax.viewLim.size), 1e-300))
    boxes: list[Bbox] = []
    for position, name in zip(positions, names, strict=True):
        half_size = np.array([0.29 * len(name), 0.55]) * _NAME_FONT_SIZE
        direction = is_radial * position / (abs(position).max() or 1.0)
        for line_count in (0, 0.5, -0.5, 1, -1, 1.5, -1.5, 2, -2):
            offset = direction * (half_size + 2) + [0, line_count * _NAME_FONT_SIZE]
            center = scale * position + offset
            if not (box := Bbox([center - half_size, center + half_size])).count_overlaps(boxes):
                boxes.append(box)
                style: dict[str, Any] = {
                    "ha": "center",
                    "va": "center",
                    "fontsize": _NAME_FONT_SIZE,
                }
                text = ax.annotate(
                    name, position, offset, textcoords="offset points", **style, **LITERAL_TEXT
                )
                text.set_path_effects([withStroke(linewidth=2, foreground="white")])
                break
    if is_radial and boxes:
        ax.update_datalim(Bbox.union(boxes).get_points() / scale)
        ax.autoscale_view()


def add_legend(
    ax: Axes, handles: Sequence[Artist], names: Iterable[object], **options: Any
) -> None:
    # The text is set afterwards, since Matplotlib may omit a name that starts with an underscore.
    legend = ax.legend(handles, [" "] * len(handles), **options)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=str(name), **LITERAL_TEXT)
