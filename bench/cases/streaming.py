"""Fits to a stream of batches, compared with fastml's in-memory fit and `IncrementalPCA`."""

import numpy as np
from sklearn.decomposition import IncrementalPCA

import fastml
from bench import data as datasets
from bench.case import Case, Implementation, Shape, Target, make_fastml_implementation

IN_MEMORY = "fastml in memory"
BATCH_BYTES = 2**26
SHAPES = [Shape(1_000_000, 64), Shape(4_000_000, 16), Shape(200_000, 256)]


def generate_batches(data):
    batch_row_count = BATCH_BYTES // data.X_float64[0].nbytes
    return (
        (data.X[i : i + batch_row_count], data.y[i : i + batch_row_count])
        for i in range(0, len(data.y), batch_row_count)
    )


def fit_incremental_pca(data):
    model = IncrementalPCA()
    for X, _ in generate_batches(data):
        model.partial_fit(X)
    return model.explained_variance_


def make_stream_case(
    name, attribute, make_data=datasets.make_regression, shapes=SHAPES, peers=(), **options
):
    def fit_attribute(*arguments):
        return np.asarray(getattr(getattr(fastml, name)(**options).fit(*arguments), attribute))

    def fit_in_memory(data):
        return fit_attribute(data.X, data.y)

    targets = [
        Target(1 / 1.5, against=IN_MEMORY),
        *(Target(3, against=peer.name) for peer in peers),
    ]
    return Case(
        f"stream_{name}",
        make_data,
        [
            make_fastml_implementation(lambda data: fit_attribute(generate_batches(data))),
            Implementation(IN_MEMORY, fit_in_memory, needs_warmup=True),
            *peers,
        ],
        {"targets": shapes[:1]},
        long_shapes={"targets": shapes[1:]},
        get_targets=lambda shape: targets,
        compute_reference=fit_in_memory,
    )


CASES = [
    make_stream_case("LinearRegression", "coef_"),
    make_stream_case(
        "PCA", "explained_variance_", peers=[Implementation("IncrementalPCA", fit_incremental_pca)]
    ),
    make_stream_case("LinearDiscriminantAnalysis", "coef_", datasets.make_classification),
    make_stream_case("RidgeCV", "coef_", alphas=[1.0], cv=5),
    make_stream_case("PolynomialRegression", "coef_", shapes=[Shape(4_000_000, 6)], degree=3),
]
