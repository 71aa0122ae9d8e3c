"""Draw the manual's gallery and embeddings: ``python -m bench.pictures [NAME ...]``."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_diabetes, load_digits, load_wine

import fastml
from bench import data as datasets
from bench.case import Shape

METHODS = {
    "ClassicalMDS": {},
    "MDS": {"max_iter": 1000},
    "Isomap": {"n_neighbors": 12},
    "LocallyLinearEmbedding": {"n_neighbors": 12},
    "TSNE": {},
    "UMAP": {"random_state": 0},
}


def draw_embeddings(name, samples):
    figure = Figure(figsize=(8, 3.2), dpi=90, layout="constrained")
    for ax, (title, (X, labels)) in zip(figure.subplots(1, 2), samples.items(), strict=True):
        Y = getattr(fastml, name)(**METHODS[name]).fit_transform(X)
        fastml.plot.embedding(Y, labels, ax=ax).set(title=f"{name}: {title}", xticks=[], yticks=[])
    return figure


def draw_gallery():
    figure, plot = Figure(figsize=(14, 6.4), dpi=72, layout="constrained"), fastml.plot
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 6, (60, 1))
    y = np.sin(X[:, 0]) + rng.normal(0, 0.25, 60)
    polynomial_model = fastml.PolynomialRegression(range(9)).fit(X, y)
    descent_model = fastml.GradientDescentRegressor(5e-4, max_iter=200, tol=None).fit(X, y)
    selector = fastml.SequentialFeatureSelector(
        fastml.LinearRegression(), n_features_to_select="bic"
    ).fit(*load_diabetes(return_X_y=True, as_frame=True))
    wine, wine_labels = load_wine(return_X_y=True, as_frame=True)
    wine = (wine - wine.mean()) / wine.std()
    pca = fastml.PCA().fit(wine)
    calls = [
        (plot.fitted_curve, polynomial_model, X, y),
        (plot.residuals, polynomial_model, X, y),
        (plot.degree_errors, polynomial_model),
        (plot.loss_history, descent_model),
        (plot.selection_path, selector),
        (plot.scree, pca),
        (plot.loadings, fastml.FactorAnalysis(3, rotation="varimax").fit(wine)),
        (plot.embedding, pca.transform(wine), wine_labels),
    ]
    panels = figure.subfigures(2, 4).flat
    for panel, (function, *arguments) in zip(panels, calls, strict=True):
        function(*arguments, ax=panel.subplots()).set_title(function.__name__)
    return figure


def draw_coefficient_path():
    X, y = load_diabetes(return_X_y=True, as_frame=True)
    alphas, coefs, _ = fastml.lasso_path(X, y, fit_intercept=True)
    ax = Figure(figsize=(7, 3.6), dpi=90, layout="constrained").subplots()
    alpha = fastml.LassoCV().fit(X, y).alpha_
    return fastml.plot.coefficient_path(alphas, coefs, X.columns, alpha=alpha, ax=ax).figure


FIGURES = {"gallery": draw_gallery, "coefficient_path": draw_coefficient_path}


def save_figure(figure, path):
    """Save `figure` with a color palette, which reduces the file size to a third."""
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    image = Image.frombytes("RGBA", size, pixels).convert("RGB")
    image.quantize(method=Image.Quantize.FASTOCTREE).save(path, optimize=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.pictures", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "pictures")
    parser.add_argument("names", nargs="*", default=[*FIGURES, *METHODS])
    output_directory, names = (options := parser.parse_args()).out, options.names
    output_directory.mkdir(parents=True, exist_ok=True)
    roll = datasets.make_points(Shape(2_000, 3, "roll"))
    samples = {"Swiss roll": (roll.X, roll.y), "digits": load_digits(return_X_y=True)}
    for name in names:
        save_figure(
            FIGURES[name]() if name in FIGURES else draw_embeddings(name, samples),
            path := output_directory / f"{name}.png",
        )
        print(path)


if __name__ == "__main__":
    main()
