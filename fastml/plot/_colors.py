"""The color of each class, which does not depend on the other classes that a plot shows."""

from collections.abc import Hashable, Sequence
from functools import cache
from weakref import WeakKeyDictionary

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

MISSING_COLOR = (0.88, 0.88, 0.88, 1.0)
PALETTE_SIZE = 128
# Luma and two chroma differences, in which distances are closer to perceived ones than in RGB.
_RGB_TO_OPPONENT = np.array([[0.3, 0.6, 0.1], [0.55, -0.55, 0.0], [0.15, 0.15, -0.3]])

_indices_by_figure: WeakKeyDictionary[object, dict[Hashable, int]] = WeakKeyDictionary()


@cache
def _make_palette() -> np.ndarray:
    """Return Matplotlib's ten colors, followed by those farthest from all the earlier ones."""
    candidates = np.mgrid[0:1:12j, 0:1:12j, 0:1:12j].reshape(3, -1).T
    luma = candidates @ _RGB_TO_OPPONENT[0]
    candidates = candidates[(luma > 0.15) & (luma < 0.8)]  # distinct from text and MISSING_COLOR
    colors, distances = list(colormaps["tab10"](range(10))[:, :3]), np.full(len(candidates), np.inf)
    for index in range(PALETTE_SIZE):
        if index == len(colors):
            colors.append(candidates[distances.argmax()])
        differences = (candidates - colors[index]) @ _RGB_TO_OPPONENT.T
        distances = np.minimum(distances, np.linalg.norm(differences, axis=1))
    return np.column_stack([colors, np.ones(PALETTE_SIZE)])


def assign_colors(
    ax: Axes, classes: Sequence[Hashable], categories: Sequence[Hashable] | None
) -> np.ndarray:
    """Return the RGBA color of each of the `classes`.

    It follows from the index in `categories`, else from the value of a small integer, else from
    the order in which the figure of `ax` first showed the class.
    """
    if categories is None and all(label in range(-1, PALETTE_SIZE - 1) for label in classes):
        categories = [*range(PALETTE_SIZE - 1), -1]
    if categories is None:
        indices = _indices_by_figure.setdefault(ax.get_figure(root=True), {})
        if len(indices.keys() | set(classes)) > PALETTE_SIZE:
            indices.clear()
    else:
        indices = {category: index for index, category in enumerate(categories)}
    selected = np.array([indices.setdefault(label, len(indices)) for label in classes], np.intp)
    return _make_palette()[selected % PALETTE_SIZE]
