"""Sparse matrices: one-hot columns, and text."""

from functools import partial

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, eigsh, lsqr

from bench.case import Case, Shape, Target, compute_relative_error
from bench.cases.estimators import make_implementations
from bench.cases.fits import compute_coef_error
from bench.data import Dataset

ONE_HOT, TEXT = Shape(1_000_000, 1_000), Shape(20_000, 100_000)
VARIABLE_COUNT, WORD_COUNT, TOPIC_COUNT = 10, 60, 20


def add_target(X, rng):
    return Dataset(X, X, X @ rng.normal(size=X.shape[1]) + 3 + rng.normal(size=X.shape[0]))


def make_one_hot(shape, skew):
    """Return ten one-hot variables, whose level k has a frequency proportional to `k**-skew`."""
    rng, level_count = np.random.default_rng(0), shape.d // VARIABLE_COUNT
    frequencies = np.arange(1.0, level_count + 1) ** -skew
    column_indices = rng.choice(
        level_count, (shape.n, VARIABLE_COUNT), p=frequencies / frequencies.sum()
    )
    column_indices = (
        (column_indices + level_count * np.arange(VARIABLE_COUNT)).ravel().astype(np.int32)
    )
    indptr = VARIABLE_COUNT * np.arange(shape.n + 1, dtype=np.int32)
    return add_target(
        sparse.csr_array((np.ones(len(column_indices)), column_indices, indptr), shape[:2]), rng
    )


def make_text(shape):
    """Return unit-norm rows of Zipf-distributed words, 30% of them offset by the row's topic."""
    rng, size = np.random.default_rng(0), (shape.n, WORD_COUNT)
    topic_offsets = (rng.random(size) < 0.3) * rng.integers(TOPIC_COUNT, size=(shape.n, 1))
    word_indices = (
        ((shape.d ** rng.random(size) - 1 + 997 * topic_offsets) % shape.d).ravel().astype(np.int32)
    )
    row_indices = np.arange(shape.n, dtype=np.int32).repeat(WORD_COUNT)
    X = sparse.csr_array((np.log(word_indices + 3.0), (row_indices, word_indices)), shape[:2])
    X.data /= np.sqrt((X * X).sum(axis=1)).repeat(np.diff(X.indptr))
    return add_target(X, rng)


def make_centered_operator(X):
    mean = X.mean(axis=0)
    return LinearOperator(X.shape, lambda v: X @ v - mean @ v, lambda u: u @ X - mean * u.sum())


def compute_reference_coef(data, alpha):
    coef = lsqr(
        make_centered_operator(data.X), data.y - data.y.mean(), alpha**0.5, atol=1e-14, btol=1e-14
    )[0]
    return np.append(coef, data.y.mean() - data.X.mean(axis=0) @ coef)[:, None]


def compute_reference_variances(data):
    X = make_centered_operator(data.X)
    return np.sort(eigsh(X.T @ X, 10, return_eigenvectors=False))[::-1] / (len(data.y) - 1)


def generate_cases(kind, make_data, shape, ratio, names):
    """Yield regression and PCA cases. scikit-learn's `tol` is low enough to pass the check."""
    shared_options = {
        "shapes": {"targets": [shape]},
        "get_targets": lambda _: [Target(ratio)],
        "tiny_shape": Shape(3_000, 100),
    }
    for name in names:
        yield Case(
            f"{name}_{kind}",
            make_data,
            make_implementations("linear_model", name, intelex=False, peer_options={"tol": 1e-9}),
            compute_reference=partial(compute_reference_coef, alpha=float(name == "Ridge")),
            compute_error=compute_coef_error,
            tolerance=1e-7,
            **shared_options,
        )
    solver = "covariance_eigh" if shape.d < shape.n else "arpack"
    yield Case(
        f"PCA_{kind}",
        make_data,
        make_implementations(
            "decomposition",
            "PCA",
            intelex=False,
            peer_options={"svd_solver": solver},
            n_components=10,
        ),
        compute_reference=compute_reference_variances,
        compute_error=lambda model, expected: compute_relative_error(
            model.explained_variance_, expected
        ),
        **shared_options,
    )


CASES = [
    *generate_cases(
        "one_hot", partial(make_one_hot, skew=1), ONE_HOT, 3, ["LinearRegression", "Ridge"]
    ),
    *generate_cases(
        "one_hot_even", partial(make_one_hot, skew=0), ONE_HOT, 3, ["LinearRegression", "Ridge"]
    ),
    *generate_cases("text", make_text, TEXT, 1, ["Ridge"]),
]
