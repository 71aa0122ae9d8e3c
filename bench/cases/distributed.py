"""Fits to a Dask array held in memory, on the threaded scheduler.

The peers are dask-ml on the same array, and fastml's own fit to the NumPy array.
"""

from importlib import import_module

import numpy as np

from bench import data as datasets
from bench.case import (
    Case,
    Implementation,
    Shape,
    Target,
    compute_relative_error,
    make_fastml_implementation,
)

IN_MEMORY, DASK_ML = "fastml in memory", "dask-ml"
CHUNK_COUNT, CLUSTER_COUNT = 4, 16
SHAPES = {"targets": [Shape(1_000_000, 64)]}


def make_dask_arrays(data):
    import dask.array as da

    chunk_row_count = -(-len(data.y) // CHUNK_COUNT)
    return [
        da.from_array(array, (chunk_row_count, -1)[: array.ndim]).persist()
        for array in (data.X, data.y)
    ]


def make_dask_case(name, module, attribute, tolerance, get_options=lambda X: {}, **peer_options):
    def build_arguments(package, prepare_data, **extra_options):
        def prepare_call(data):
            model = getattr(import_module(package), name)(**get_options(data.X), **extra_options)
            return model, *prepare_data(data)

        return {
            "setup": prepare_call,
            "call": lambda arguments: getattr(arguments[0].fit(*arguments[1:]), attribute),
        }

    in_memory = build_arguments("fastml", lambda data: (data.X, data.y))
    peer = build_arguments(f"dask_ml.{module}", make_dask_arrays, **peer_options)
    return Case(
        f"dask_{name}",
        datasets.make_regression,
        [
            make_fastml_implementation(**build_arguments("fastml", make_dask_arrays)),
            Implementation(IN_MEMORY, **in_memory, needs_warmup=True),
            Implementation(DASK_ML, **peer, required_module="dask_ml"),
        ],
        SHAPES,
        get_targets=lambda shape: [Target(1 / 1.5, against=IN_MEMORY), Target(3, against=DASK_ML)],
        compute_reference=lambda data: in_memory["call"](in_memory["setup"](data)),
        compute_error=lambda actual, expected: compute_relative_error(np.asarray(actual), expected),
        tolerance=tolerance,
        tiny_shape=Shape(300, 12),
    )


CASES = [
    make_dask_case("LinearRegression", "linear_model", "coef_", 1e-6, solver="newton"),
    make_dask_case(
        "PCA",
        "decomposition",
        "explained_variance_",
        1e-9,
        lambda X: {"n_components": 8},
        svd_solver="full",
    ),
    make_dask_case(
        "KMeans",
        "cluster",
        "cluster_centers_",
        1e-6,
        lambda X: {
            "n_clusters": CLUSTER_COUNT,
            "init": X[:CLUSTER_COUNT],
            "max_iter": 10,
            "tol": 0,
        },
    ),
]
