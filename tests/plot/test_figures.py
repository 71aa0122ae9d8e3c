"""What the figures of fitted models draw."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import fastml
from fastml import plot

NAMES = ["_a", "$b^$", "c"]  # a legend would hide the first, and mathtext reject the second
X = np.random.default_rng(0).uniform(-1, 1, size=(60, 3))
y = X @ [1, -3, 0.2] + np.random.default_rng(1).normal(0, 0.1, 60)
TABLE = pd.DataFrame(X, columns=NAMES)
pytestmark = pytest.mark.filterwarnings("error")


def draw_figure(function, *arguments, **options):
    ax = Figure().subplots()
    assert function(*arguments, ax=ax, **options) is ax
    ax.figure.savefig(io.BytesIO(), dpi=20, format="raw")
    return ax


def get_texts(labels):
    return [label.get_text() for label in labels]


@pytest.mark.parametrize("kind", ["prediction", "confidence"])
def test_curve_and_interval(kind):
    model = fastml.PolynomialRegression(2).fit(x := X[:, :1], y)
    ax = draw_figure(plot.fitted_curve, model, x, y, interval=kind, confidence=0.9)
    grid, curve = ax.lines[0].get_data()
    assert_allclose(curve, np.polyval(np.polyfit(x[:, 0], y, 2), grid))
    assert_array_equal(ax.collections[0].get_offsets(), np.c_[x, y])
    band = ax.collections[1].get_paths()[0].vertices
    bounds = model.predict_interval(grid[:1, None], kind=kind, confidence=0.9)
    assert_allclose(np.unique(band[band[:, 0] == x.min(), 1]), bounds[0])


@pytest.mark.parametrize("table", [TABLE, pl.DataFrame(X, schema=NAMES)])
def test_curve_along_one_of_several_features(table):
    Y = pd.DataFrame({"u": -y, "$v^$": y})
    model = fastml.LinearRegression().fit(table, Y)
    ax = draw_figure(plot.fitted_curve, model, table, Y, feature="$b^$", target="$v^$")
    others = (X - X.mean(0))[:, [0, 2]] @ model.coef_[1, [0, 2]]
    assert_allclose(ax.collections[0].get_offsets(), np.c_[X[:, 1], y - others])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("$b^$", "$v^$, adjusted")


def test_penalized_curve_has_no_interval():
    model = fastml.PolynomialRegression(alpha=1).fit(X, y)
    assert len(draw_figure(plot.fitted_curve, model, X, y, feature=0).collections) == 1
    with pytest.raises(ValueError, match="ordinary least-squares"):
        plot.fitted_curve(model, X, y, feature=0, interval="confidence")


def test_residuals():
    fitted = (model := fastml.Ridge().fit(X, y)).predict(X)
    for feature, x in (None, fitted), (-1, X[:, 2]):
        ax = draw_figure(plot.residuals, model, X, y, feature=feature)
        assert_allclose(ax.collections[0].get_offsets(), np.c_[x, y - fitted])


def test_downsampling_keeps_outliers_and_detail():
    x, noise = np.random.default_rng(0).normal(size=(2, 200_000))
    noise[5] = 1e6
    model = fastml.LinearRegression().fit([[0], [1]], [0, 1])
    for ax in (
        draw_figure(plot.residuals, model, x[:, None], x + noise),
        draw_figure(plot.embedding, np.c_[x, noise], x > 0),
    ):
        drawn = ax.collections[0].get_offsets()
        assert 5000 < len(drawn) < 50_000
        assert drawn[:, 1].max() == pytest.approx(1e6)


def test_degree_errors_in_order_of_degree():
    model = fastml.PolynomialRegression([3, 1, 2]).fit(X, y)
    training, validation, chosen = draw_figure(plot.degree_errors, model).lines
    assert_array_equal(training.get_data(), [[1, 2, 3], model.train_errors_[[1, 2, 0]]])
    assert_array_equal(validation.get_ydata(), model.validation_errors_[[1, 2, 0]])
    assert chosen.get_xdata()[0] == 1


def test_loss_history():
    model = fastml.GradientDescentRegressor(0.005, max_iter=50, tol=None).fit(X, y)
    ax = draw_figure(plot.loss_history, model)
    assert_array_equal(ax.lines[0].get_data(), [range(1, 51), model.loss_history_])
    assert ax.get_yscale() == "log"


@pytest.mark.parametrize(("direction", "names"), [("forward", ["$b^$", "_a"]), ("backward", ["c"])])
def test_selection_path(direction, names):
    selector = fastml.SequentialFeatureSelector(fastml.Ridge(), n_features_to_select=2)
    ax = draw_figure(plot.selection_path, selector.set_params(direction=direction).fit(TABLE, y))
    assert get_texts(ax.get_xticklabels()) == names
    assert_array_equal(ax.lines[0].get_ydata(), selector.scores_)
    assert ax.lines[1].get_xdata()[0] == len(names)


def test_scree():
    individual, cumulative = draw_figure(plot.scree, fastml.PCA().fit(X)).lines
    variances = np.linalg.eigvalsh(np.cov(X.T))[::-1]
    assert_allclose(individual.get_ydata(), variances / variances.sum())
    assert cumulative.get_ydata()[-1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("model", "matrix"),
    [
        (fastml.PCA(), lambda model: model.components_.T),
        (fastml.FactorAnalysis(1), lambda model: model.components_.T),
        (fastml.FastICA(random_state=0), lambda model: model.mixing_),
        (fastml.LinearDiscriminantAnalysis(), lambda model: model.scalings_),
    ],
)
def test_loadings(model, matrix):
    ax = draw_figure(plot.loadings, model.fit(TABLE, np.arange(60) % 3))
    assert_array_equal(ax.images[0].get_array(), matrix(model))
    assert get_texts(ax.get_yticklabels()) == NAMES


def test_loadings_of_many_features_show_the_leading_ones():
    wide = np.random.default_rng(0).normal(size=(30, 1000))
    wide[:, [700, 4]] *= [1000, 300]
    ax = draw_figure(plot.loadings, fastml.PCA(5).fit(wide), components=[1, 0], max_features=2)
    assert get_texts(ax.get_yticklabels()) == ["x4", "x700"]
    assert get_texts(ax.get_xticklabels()) == ["2", "1"]


@pytest.mark.parametrize("name", sorted(set(plot.__all__) - {"coefficient_path", "embedding"}))
def test_unfitted_and_unsuitable_models(name):
    function, data = (
        getattr(plot, name),
        (X, y) * (name in ("biplot", "fitted_curve", "residuals", "qq", "influence")),
    )
    with pytest.raises(ValueError, match="Ridge is not fitted"):
        function(fastml.Ridge(), *data)
    with pytest.raises(TypeError, match=r"This plot needs .* KMeans"):
        function(fastml.KMeans(2).fit(X), *data)
    with pytest.raises(TypeError, match="fitted estimator, got ndarray"):
        function(X, *data)


def test_qq_and_influence_draw_the_standardized_residuals():
    outlying_X, outlying_y = np.r_[X, [[9, 9, 9]]], np.r_[y, -50]
    model = fastml.LinearRegression().fit(outlying_X, outlying_y)
    expected = model.compute_influence(outlying_X, outlying_y)
    points = draw_figure(plot.qq, model, outlying_X, outlying_y).collections[0].get_offsets()
    assert_allclose(points[:, 1], np.sort(expected.standardized_residuals))
    assert_allclose(points[:, 0], -points[::-1, 0], atol=1e-12)
    ax = draw_figure(plot.influence, model, outlying_X, outlying_y)
    assert_allclose(ax.collections[0].get_offsets()[:, 0], expected.leverage)
    assert get_texts(ax.texts) == [str(i) for i in np.argsort(-expected.cooks_distance)[:3]]


def test_invalid_arguments():
    model = fastml.Ridge().fit(X, y)
    with pytest.raises(ValueError, match="feature must be the name or index of one of 3"):
        plot.fitted_curve(model, X, y)
    with pytest.raises(ValueError, match=r"NaN.*y, row 0"):
        plot.residuals(model, X, np.r_[np.nan, y[1:]])
    with pytest.raises(ValueError, match="components must be indices less than 3"):
        plot.loadings(fastml.PCA().fit(X), components=[3])
