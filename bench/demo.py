"""Compare least squares, PCA and LDA with scikit-learn on real data: ``python -m bench.demo``."""

import time
from statistics import median

import numpy as np
from sklearn import datasets, decomposition, discriminant_analysis, linear_model

import fastml
from bench import machine
from bench.data import FASHION_MNIST_DIRECTORY, load_fashion_mnist
from bench.tables import format_duration, format_table


def time_fit(make_model, X, y):
    """Return the fitted model and the median fit time in seconds, after one warm-up fit."""
    make_model().fit(X, y)
    machine.wait_until_idle(0.15)
    times = []
    while sum(times) < 0.2:
        start = time.perf_counter()
        model = make_model().fit(X, y)
        times.append(time.perf_counter() - start)
    return model, median(times)


def compare_fits(title, X, y, make_fastml_model, make_peer_model, format_results):
    print(f"\n{title}, {X.shape[0]:,} × {X.shape[1]} {X.dtype}\n", flush=True)
    fits = {
        "fastml": time_fit(make_fastml_model, X, y),
        "scikit-learn": time_fit(make_peer_model, X, y),
    }
    rows = [
        {"": name, "fit": format_duration(seconds), **format_results(model)}
        for name, (model, seconds) in fits.items()
    ]
    speedup = fits["scikit-learn"][1] / fits["fastml"][1]
    print(
        f"{format_table(rows)}\n\nfastml runs at {speedup:.1f}× the speed of scikit-learn.",
        flush=True,
    )


def format_first_values(values):
    return "  ".join(f"{value:.6g}" for value in np.ravel(values)[:3])


def compare_least_squares(name, X, y):
    compare_fits(
        f"Least squares on {name}",
        X,
        y,
        fastml.LinearRegression,
        linear_model.LinearRegression,
        lambda model: {
            "first coefficients": format_first_values(model.coef_),
            "intercept": format_first_values(model.intercept_),
            "R²": format_first_values(model.score(X, y)),
        },
    )


def compare_pca(name, X, n_components):
    compare_fits(
        f"PCA({n_components}) on {name}",
        X,
        None,
        lambda: fastml.PCA(n_components),
        lambda: decomposition.PCA(n_components, svd_solver="covariance_eigh"),
        lambda model: {
            "first variances": format_first_values(model.explained_variance_),
            "explained variance ratio": format_first_values(model.explained_variance_ratio_.sum()),
        },
    )


def compare_lda(name, X, labels, solver):
    compare_fits(
        f"LDA on {name}",
        X,
        labels,
        fastml.LinearDiscriminantAnalysis,
        lambda: discriminant_analysis.LinearDiscriminantAnalysis(solver=solver),
        lambda model: {
            "first explained variance ratios": format_first_values(model.explained_variance_ratio_),
            "training accuracy": format_first_values(model.score(X, labels)),
        },
    )


def compare_on_bundled_data():
    compare_least_squares("diabetes", *datasets.load_diabetes(return_X_y=True))
    X, labels = datasets.load_digits(return_X_y=True)
    compare_pca("digits", X, 10)
    compare_lda(
        "digits", X, labels, "svd"
    )  # scikit-learn's faster "eigen" fails on constant pixels


def main():
    print("Fits on real data. Kernel compilation on the first run is not timed.")
    compare_on_bundled_data()
    if FASHION_MNIST_DIRECTORY.is_dir():
        X, labels = load_fashion_mnist()
        compare_pca("Fashion-MNIST", X, 50)
        compare_lda("Fashion-MNIST", X, labels, "eigen")
    else:
        print(
            f"\nFashion-MNIST is not in {FASHION_MNIST_DIRECTORY}. "
            "To include it, on Debian or Ubuntu:\n"
            "    sudo apt install dataset-fashion-mnist"
        )


if __name__ == "__main__":
    main()
