"""The coefficients of a penalized model, as functions of the penalty."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from numpy.typing import ArrayLike

from ._canvas import add_legend, get_or_create_axes, truncate_names


def coefficient_path(
    alphas: ArrayLike,
    coefs: ArrayLike,
    feature_names: Sequence[object] | None = None,
    *,
    alpha: float | None = None,
    max_features: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Draw each coefficient against alpha, which decreases to the right on a log scale.

    Parameters
    ----------
    alphas : (n_alphas,) array
    coefs : (d, n_alphas) array
        The first two results of `lasso_path` or `enet_path`, for one target.
    feature_names : sequence of length d, optional
    alpha : float, optional
        A value to mark, such as `LassoCV.alpha_`.
    max_features : int, default=10
        The number of features to color and name: the first to become nonzero. Others are gray.
    ax : matplotlib.axes.Axes, optional
        By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import fastml
    >>> alphas, coefs, _ = fastml.lasso_path([[1, 0], [0, 1]], [1, 3])
    >>> ax = fastml.plot.coefficient_path(alphas, coefs, ["a", "b"])
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['b', 'a']
    """
    alphas, coefs = np.asarray(alphas, float), np.asarray(coefs, float)
    if coefs.ndim != 2 or coefs.shape[1:] != alphas.shape or not coefs.size:
        raise ValueError(
            "coefs must have the shape (n_features, n_alphas) and alphas (n_alphas,), "
            f"got {coefs.shape} and {alphas.shape}."
        )
    names = [f"x{j}" for j in range(len(coefs))] if feature_names is None else list(feature_names)
    if len(names) != len(coefs):
        raise ValueError(f"feature_names has {len(names)} names, but coefs has {len(coefs)} rows.")
    if not isinstance(max_features, Integral) or max_features < 0:
        raise ValueError(f"max_features must be an integer of at least 0, got {max_features!r}.")
    order = np.argsort(-alphas, kind="stable")
    alphas, coefs = alphas[order], coefs[:, order]
    features = np.flatnonzero(coefs.any(axis=1))
    first_indices = (coefs[features] != 0).argmax(axis=1)
    features = features[np.lexsort((-abs(coefs[features, first_indices]), first_indices))]
    named, others = features[:max_features], features[max_features:]
    ax = get_or_create_axes(ax)
    ax.set(xscale="log" if alphas[-1] > 0 else "linear", xlabel="alpha", ylabel="coefficient")
    segments = [np.column_stack([alphas, coefs[j]]) for j in others]
    ax.add_collection(LineCollection(segments, colors="0.8", linewidths=0.7, zorder=1))
    ax.axhline(0, color="0.5", linewidth=0.7)
    handles = [ax.plot(alphas, coefs[j], marker="o" * (len(alphas) == 1))[0] for j in named]
    labels = truncate_names(names[j] for j in named)
    if alpha is not None:
        handles.append(ax.axvline(alpha, color="0.5", linestyle=":"))
        labels.append(f"alpha = {alpha:.3g}")
    ax.xaxis.set_inverted(True)
    if handles:
        add_legend(ax, handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax
