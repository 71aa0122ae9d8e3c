"""FastICA, on a mixture of known sources and on patches of a photograph."""

from importlib import import_module

import numpy as np
from sklearn.datasets import load_sample_image
from sklearn.feature_extraction.image import extract_patches_2d

from bench import data as datasets
from bench.case import Case, Implementation, Shape, Target
from bench.cases.estimators import SKLEARN, make_implementations

LARGE_SHAPE, SMALL_SHAPE = Shape(200_000, 32), Shape(5_000, 4)
GAUSSIAN_LOG_COSH = 0.374567207491438


def make_mixture(shape):
    """Return mixed uniform and Laplace sources. `coef` is the mixing matrix."""
    rng = np.random.default_rng(0)
    sources = rng.laplace(size=(shape.n, shape.d))
    sources[:, ::2] = rng.uniform(-np.sqrt(6), np.sqrt(6), sources[:, ::2].shape)
    mixing = np.eye(shape.d) + rng.normal(size=(shape.d, shape.d)) / (2 * np.sqrt(shape.d))
    return datasets.build_dataset(sources @ mixing.T + 3, shape, coef=mixing)


def make_image_patches(shape):
    patch_size, grayscale = round(shape.d**0.5), load_sample_image("china.jpg").mean(axis=2)
    patches = extract_patches_2d(
        grayscale, (patch_size, patch_size), max_patches=shape.n, random_state=0
    )
    return datasets.build_dataset(patches.reshape(shape.n, shape.d), shape)


def fit_components(make_model, data):
    return make_model().fit(data.X).components_


def fit_picard(data):
    """Run Picard-O with the `tol` that matches FastICA's separation; its default is stricter."""
    solve = import_module("picard").picard
    whitening, rotation, _ = solve(np.asarray(data.X).T, tol=3e-3, random_state=0)
    return rotation @ whitening


def compute_crosstalk(components, mixing):
    """Return the largest fraction of a recovered signal's variance due to other sources."""
    source_variances = (components @ mixing) ** 2
    return (1 - source_variances.max(axis=1) / source_variances.sum(axis=1)).max()


def compute_contrast(components, X):
    """Return the log-cosh non-Gaussianity, summed over the recovered signals."""
    sources = (X - X.mean(axis=0)) @ components.T
    log_cosh = np.logaddexp(sources, -sources).mean(axis=0) - np.log(2)
    return abs(log_cosh - GAUSSIAN_LOG_COSH).sum()


def compute_reference_contrast(data):
    model = import_module("sklearn.decomposition").FastICA(random_state=1, whiten_solver="eigh")
    return data.X_float64, compute_contrast(model.fit(data.X_float64).components_, data.X_float64)


def make_ica_implementations(**options):
    peer_options = {"whiten_solver": "eigh"}
    return make_implementations(
        "decomposition",
        "FastICA",
        intelex=False,
        peer_options=peer_options,
        call=fit_components,
        random_state=0,
        **options,
    )


PICARD = Implementation("picard", fit_picard, required_module="picard")
SEPARATION_CHECK = {
    "compute_reference": lambda data: data.coef,
    "compute_error": compute_crosstalk,
    "tolerance": 0.01,
    "tiny_shape": SMALL_SHAPE,
}

CASES = [
    Case(
        "FastICA",
        make_mixture,
        [*make_ica_implementations(), PICARD],
        {"targets": [LARGE_SHAPE, SMALL_SHAPE]},
        long_shapes={"targets": [Shape(200_000, 32, "float32"), Shape(1_000_000, 3)]},
        get_targets=lambda shape: [Target(12 if shape == LARGE_SHAPE else 4, SKLEARN)],
        **SEPARATION_CHECK,
    ),
    Case(
        "FastICA_deflation",
        make_mixture,
        make_ica_implementations(algorithm="deflation"),
        {"targets": [LARGE_SHAPE, SMALL_SHAPE]},
        get_targets=lambda shape: [Target(4)],
        **SEPARATION_CHECK,
    ),
    Case(
        "FastICA_patches",
        make_image_patches,
        [*make_ica_implementations(), PICARD],
        {},
        long_shapes={"targets": [Shape(20_000, 64)]},
        get_targets=lambda shape: [Target(4)],
        compute_reference=compute_reference_contrast,
        compute_error=lambda components, expected: (
            1 - compute_contrast(components, expected[0]) / expected[1]
        ),
        tolerance=0.01,  # the local optima differ by about this much
    ),
]
