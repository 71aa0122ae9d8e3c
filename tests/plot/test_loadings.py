"""What `plot.biplot` and `plot.loading_curves` draw."""

import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_wine

import fastml
from fastml import plot

X = np.random.default_rng(0).normal(size=(40, 3)) * [2, 1.5, 1]
NAMES = [r"$\nonsense$", "b", "c"]


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize("units", [[1, 1, 1], [50, 1, 1]])
def test_biplot_products_are_proportional_to_the_reconstruction(units, whiten):
    table = pd.DataFrame(X * units, columns=NAMES)
    model = fastml.PCA(2, whiten=whiten).fit(table)
    ax = plot.biplot(model, table, ax=Figure().subplots())
    ax.figure.savefig(io.BytesIO(), dpi=20)
    points, arrows = ax.collections
    features = [NAMES.index(text.get_text()) for text in ax.texts]
    products = points.get_offsets().data @ np.array([arrows.U, arrows.V])
    expected = (model.inverse_transform(model.transform(table)) - model.mean_)[:, features]
    assert_allclose(products / abs(products).max(), expected / abs(expected).max(), atol=1e-12)


def test_biplot_keeps_long_names_inside_the_axes():
    table = load_wine(as_frame=True).data.add_suffix(" of the sample")
    table = (table - table.mean()) / table.std()
    ax = plot.biplot(fastml.PCA(2).fit(table), table, ax=Figure(layout="constrained").subplots())
    ax.figure.draw_without_rendering()
    corners = np.concatenate([text.get_window_extent().get_points() for text in ax.texts])
    assert all(ax.bbox.contains(*corner) for corner in corners)


def test_biplot_needs_two_components():
    with pytest.raises(ValueError, match="two indices"):
        plot.biplot(fastml.PCA().fit(X), X, components=[0])


def test_curves_follow_numeric_column_names():
    model = fastml.PLSRegression().fit(pd.DataFrame(X, columns=["900", "875.5", "850"]), X[:, 0])
    ax = plot.loading_curves(model, components=[1], ax=Figure().subplots())
    assert_array_equal(ax.lines[0].get_xdata(), [850, 875.5, 900])
    assert_array_equal(ax.lines[0].get_ydata(), model.x_loadings_[::-1, 1])
    with pytest.raises(ValueError, match="x must be 3 finite numbers"):
        plot.loading_curves(model, [1, 2])


def test_biplot_of_factors_is_independent_of_units():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(200, 2)) @ rng.normal(size=(2, 6)) + rng.normal(size=(200, 6))
    lengths = []
    for scaled in data, data * [1e3, 1, 1, 1, 1e-3, 1]:
        model = fastml.FactorAnalysis(2).fit(scaled)
        arrows = fastml.plot.biplot(model, scaled, ax=Figure().subplots()).collections[-1]
        lengths.append(np.hypot(arrows.U, arrows.V))
    assert_allclose(*lengths, rtol=1e-2)
