"""Every implementation of `DesignMatrix` agrees with NumPy on the same values."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from fastml._data import as_matrix
from fastml._data.device import read_device_array
from fastml._data.inputs import as_columns
from fastml._errors import MagnitudeError
from fastml._matrix import (
    CategoricalMatrix,
    CenteredMatrix,
    ComputedColumns,
    DenseMatrix,
    SparseMatrix,
    centered,
    make_matrix,
)
from fastml._matrix.arrays import copy_array_to_host
from fastml._matrix.derivatives import make_loss_derivatives
from fastml._matrix.passes import sparse_columns
from fastml.objectives import LOSSES, Loss, get_loss

N, D, CLASS_COUNT = 90, 40, 3
RNG = np.random.default_rng(0)
VALUES = RNG.integers(1, 9, (N, D)) * (RNG.random((N, D)) < 0.06) / 4
# Codes and first column of three categorical columns of 6 levels; the last has a dominant level.
CATEGORICAL = [
    (RNG.integers(-1, 6, N).astype("i1"), 10),
    (RNG.integers(0, 7, N).astype("u2"), 16),
    (np.where(np.arange(N) < 12, np.arange(N) % 6, 4), 30),
]
for level_codes, first in CATEGORICAL:
    VALUES[:, first : first + 6] = level_codes[:, None] == np.arange(6)
VALUES[:, 3] = 1000 + RNG.integers(0, 9, N)  # a full column far from zero
Y = RNG.normal(size=(N, 1))
WEIGHTS = RNG.random(N) * (RNG.random(N) < 0.9)
CODES = (np.arange(N) % CLASS_COUNT).astype(np.int32)
MATRIX = RNG.normal(size=(D, 3))

with_weights = pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["unweighted", "weighted"])
with_codes = pytest.mark.parametrize("codes", [None, CODES], ids=["pooled", "classes"])


def make_sparse(values):
    return as_matrix(sparse.csr_array(values), sparse=True)


def make_device(values):
    xp = pytest.importorskip("array_api_strict")
    return read_device_array(xp.asarray(values, device=xp.Device("device1")), "X")


def make_table(values):
    a, b, c = (CategoricalMatrix(level_codes, 6) for level_codes, _ in CATEGORICAL)
    return make_matrix([values[:, :10], a, b, values[:, 22:30], c, values[:, 36:]])


FACTORIES = {
    "dense": as_matrix,
    "parts": lambda A: DenseMatrix([A[:, :7].astype("f4"), np.asfortranarray(A[:, 7:])]),
    "computed": lambda A: DenseMatrix([ComputedColumns(A.__getitem__, A.shape)]),
    "sparse": make_sparse,
    "sparse, dense": lambda A: make_sparse(A[:, :-2]).concatenate_columns(as_matrix(A[:, -2:])),
    "dense, sparse": lambda A: as_matrix(A[:, :5]).concatenate_columns(make_sparse(A[:, 5:])),
    "table": make_table,
    "centered table": lambda A: make_table(A).center_columns(None, center=False),
    "centered": lambda A: CenteredMatrix(as_matrix(A), None, center=False),
    "centered sparse": lambda A: make_sparse(A).center_columns(None, center=False),
}


@pytest.fixture(params=FACTORIES)
def X(request):
    return FACTORIES[request.param](VALUES)


ALL_FACTORIES = FACTORIES | {"device": make_device}


@pytest.fixture(params=ALL_FACTORIES)
def any_X(request):
    """Also a `DeviceMatrix`, which implements only the methods that need no rows on the host."""
    return ALL_FACTORIES[request.param](VALUES)


def place_like(X, vector):
    """Return `vector` on the device of X."""
    return None if vector is None else X.copy_to_device(vector)


def assert_close(actual, expected):
    if sparse.issparse(actual):
        actual = actual.toarray()
    elif hasattr(actual, "read_values"):
        actual = actual.read_values()
    if not isinstance(actual, np.ndarray | np.generic):
        actual = copy_array_to_host(actual)
    assert actual.shape == np.shape(expected)
    assert_allclose(actual, expected, rtol=1e-9, atol=1e-12 * np.abs(expected).max())


def center_values(values, weights, codes):
    """Return the class weights, the class means and ``sqrt(W) (values - means)``."""
    weights = np.ones(len(values)) if weights is None else weights
    codes = np.zeros(len(values), int) if codes is None else codes
    membership = (codes == np.unique(codes)[:, None]) * weights
    means = membership @ values / membership.sum(axis=1)[:, None]
    return membership.sum(axis=1), means, (values - means[codes]) * np.sqrt(weights)[:, None]


def test_access(X):
    indices, columns = np.array([5, 0, 77, 5]), np.array([1, 3, 8, 39])
    assert (X.shape, X.dtype, X.eps.shape) == ((N, D), np.float64, (D,))
    assert_close(X.copy_matrix(), VALUES)
    assert_close(X.copy_rows(indices), VALUES[indices])
    assert_close(X.copy_transposed(VALUES[0]), (VALUES - VALUES[0]).T)
    assert_close(X.slice_rows(10, 50).slice_columns(2, 39), VALUES[10:50, 2:39])
    assert_close(X.select_columns(columns), VALUES[:, columns])
    for selection in (indices, slice(3, 40), slice(1, N, 4)):
        assert_close(X.select_rows(selection), VALUES[selection])
        assert_close(X.gather_rows(selection), VALUES[selection])
    assert_close(X.concatenate_columns(as_matrix(Y)), np.c_[VALUES, Y])
    assert_close(X.copy_to_host()[0], VALUES)
    assert_array_equal(X.compute_max_abs(), VALUES.max(axis=0))
    rescaled, scale = X.rescale_columns()
    assert_close(rescaled, VALUES / scale)
    assert X.map_blocks(lambda _, start, stop: [stop - start], 1.0, list.__add__) == [N]


def test_device_matrix_never_copies_its_rows():
    X, columns = make_device(VALUES), np.array([1, 3, 8, 39])
    assert (X.shape, X.dtype, X.eps.shape) == ((N, D), np.float64, (D,))
    assert_close(X.slice_rows(10, 50).slice_columns(2, 39), VALUES[10:50, 2:39])
    assert_close(X.select_columns(columns), VALUES[:, columns])
    assert_close(X.copy_to_host()[0], VALUES)
    assert_array_equal(X.compute_max_abs(), VALUES.max(axis=0))
    for call in (
        X.copy_matrix,
        X.copy_transposed,
        X.compute_row_gram,
        lambda: X.select_rows(columns),
        lambda: X.compute_transpose_product(Y),
        lambda: X.map_blocks(print, 1.0),
    ):
        with pytest.raises(TypeError, match="X is an array on a GPU"):
            call()


def test_shifts(X):
    mean = VALUES.mean(axis=0)
    early_shift, late_shift = X.split_shift(mean)
    assert late_shift[3] == 0
    assert_close(X.subtract_shift(early_shift), VALUES - mean + late_shift)


def test_cost_estimates(X):
    assert np.count_nonzero(VALUES) <= X.stored_count <= VALUES.size
    assert X.is_cheap_to_densify == (X.stored_count == VALUES.size)
    assert 0 < X.estimate_cost("product") < min(map(X.estimate_cost, ["moments", "row_gram"]))
    assert not X.is_indicator
    assert X.find_nonempty_columns() is None


def test_products(any_X):
    X = any_X
    shift, offset = VALUES.mean(axis=0), np.arange(3.0)
    assert_close(X.compute_product(MATRIX[:, :1]), VALUES @ MATRIX[:, :1])
    assert_close(X.compute_product(MATRIX, shift, offset), (VALUES - shift) @ MATRIX + offset)
    assert_close(X.make_lazy_product(MATRIX, shift), (VALUES - shift) @ MATRIX)
    by_class = X.make_lazy_product(MATRIX, VALUES[:3], place_like(X, CODES))
    assert_close(by_class, (VALUES - VALUES[CODES]) @ MATRIX)


def test_transpose_products(X):
    assert_close(X.compute_transpose_product(Y), VALUES.T @ Y)
    assert_close(X.compute_row_gram(), VALUES @ VALUES.T)


@with_weights
@with_codes
def test_moments(any_X, weights, codes):
    X = any_X
    counts, means, R = center_values(VALUES, weights, codes)
    vectors = place_like(X, weights), place_like(X, codes)
    moments = X.compute_moments(*vectors, len(counts))
    assert_close(moments.counts, counts)
    assert_close(moments.means, means)
    assert_close(moments.within, R.T @ R)
    assert moments.positive_count == (N if weights is None else np.count_nonzero(weights))
    scatter = X.compute_projected_scatter(vectors[0], MATRIX, means, vectors[1])
    assert_close(scatter, (R @ MATRIX).T @ (R @ MATRIX))
    if codes is None:
        assert_close(X.compute_column_moments(vectors[0], means[0]).within, np.sum(R**2, axis=0))
    elif isinstance(X, SparseMatrix):
        columns = sparse_columns.compute_column_moments(X, weights, means, codes)
        assert_close(columns.within, np.sum(R**2, axis=0))
    weighted = VALUES.T if weights is None else VALUES.T * weights
    assert_close(X.compute_gram(vectors[0]), weighted @ VALUES)


def test_column_scores(X):
    correlations = np.corrcoef(VALUES.T, Y.T)[-1, :-1]
    assert_close(X.compute_column_scores(target=as_matrix(Y)), correlations)
    within = np.sum(center_values(VALUES, None, CODES)[2] ** 2, axis=0)
    scores = X.compute_column_scores(codes=CODES, class_count=CLASS_COUNT)
    assert_close(scores, N * VALUES.var(axis=0) / within - 1)


@with_weights
def test_residual_sums(X, weights):
    Xy, origin = X.concatenate_columns(as_matrix(Y)), np.append(VALUES[0], Y[0])
    residuals = Y - Y[0] - (VALUES - VALUES[0]) @ MATRIX[:, :1] - 0.5
    weighted = residuals if weights is None else residuals * weights[:, None]
    gradient, total, rss = Xy.compute_residual_sums(weights, origin, MATRIX[:, :1], np.array([0.5]))
    assert_close(gradient, (VALUES - VALUES[0]).T @ weighted)
    assert_close(total, weighted.sum(axis=0))
    assert_close(rss, (weighted * residuals).sum(axis=0))


@dataclass(frozen=True)
class ExponentialLoss(Loss):
    """A loss that has no kernel, and is not a function of the residual."""

    def compute_value(self, y, predictor, xp=np):
        return xp.exp(predictor) - y * predictor

    def compute_gradient_hessian(self, y, predictor, xp=np):
        return xp.exp(predictor) - y, xp.exp(predictor)


@with_weights
@pytest.mark.parametrize("loss", [get_loss(name, 0.4) for name in LOSSES])
def test_gradient(any_X, weights, loss):
    X = any_X
    Xy, origin = X.concatenate_columns(as_columns(Y, X, "y")), np.append(VALUES.mean(axis=0), 0.25)
    A, y, coef = VALUES - origin[:-1], Y[:, 0] - 0.25, MATRIX[:, 0] / 8
    row_weights = np.ones(N) if weights is None else weights
    derivatives = row_weights * loss.compute_gradient_hessian(y, A @ coef + 0.5)[0]
    total = row_weights @ loss.compute_value(y, A @ coef + 0.5)
    actual = Xy.make_gradient_function(place_like(X, weights), loss, origin)(coef, 0.5)
    assert_close(actual, np.r_[derivatives @ A, derivatives.sum(), total])


@with_weights
def test_gradient_of_a_loss_without_a_kernel(any_X, weights):
    X, loss, origin, y, coef = (
        any_X,
        ExponentialLoss(),
        VALUES.mean(axis=0),
        Y[:, 0],
        MATRIX[:, 0] / 8,
    )
    A, row_weights = VALUES - origin, np.ones(N) if weights is None else weights
    derivatives = row_weights * loss.compute_gradient_hessian(y, A @ coef + 0.5)[0]
    rows = X, place_like(X, y.copy()), place_like(X, weights), None
    sums = make_loss_derivatives(*rows, loss, origin, True).evaluate_loss(
        np.append(coef, 0.5)[None]
    )
    assert_close(sums.gradient[0], np.r_[derivatives @ A, derivatives.sum()])
    assert sums.loss == pytest.approx(row_weights @ loss.compute_value(y, A @ coef + 0.5), 1e-12)


@pytest.mark.parametrize("name", ["dense", "sparse", "sparse, dense", "table", "device"])
@pytest.mark.parametrize(("scale", "size"), [(1e200, "large"), (1e-200, "small")])
def test_magnitude_error_names_the_column(name, scale, size):
    X = ALL_FACTORIES[name](VALUES * np.where(np.arange(D) == 3, scale, 1))
    with pytest.raises(MagnitudeError, match=f"X, column 3 .* too {size}"):
        X.compute_moments()


@pytest.mark.parametrize("name", ["dense", "sparse"])
@pytest.mark.parametrize("shape", [(N, D), (12, 20_000)], ids=["tall", "wide"])
@pytest.mark.parametrize("max_cached", [0, 10**6], ids=["uncached", "cached"])
@with_weights
@with_codes
def test_centered_matrix(name, shape, max_cached, weights, codes, monkeypatch):
    monkeypatch.setattr(centered, "_MAX_CACHED_VALUES", max_cached)
    n, d = shape
    values, scale = np.tile(VALUES[:n], d // D), np.linspace(1, 2, d)
    weights, codes = (None if vector is None else vector[:n] for vector in (weights, codes))
    X = FACTORIES[name](values)
    matrix = X.center_columns(weights) if codes is None else CenteredMatrix(X, weights, codes)
    _, means, R = center_values(values, weights, codes)
    assert_close(matrix.compute_row_gram(), R @ R.T)
    assert_close(matrix.origins + matrix.offsets, means)
    assert_close(matrix.column_norms, np.linalg.norm(R, axis=0))
    matrix.scale_columns(scale)
    R, coef = R * scale, np.tile(MATRIX, (d // D, 1))
    assert_close(matrix, R)
    assert_close(matrix.copy_matrix(), R)
    assert_close(matrix.compute_product(coef), R @ coef)
    assert_close(matrix.compute_transpose_product(Y[:n]), R.T @ Y[:n])
    assert_close(matrix.compute_row_gram_product(Y[:n]), R @ (R.T @ Y[:n]))
    assert_close(matrix.compute_row_gram(Y[:n]), (R.T @ Y[:n]).T @ (R.T @ Y[:n]))


@pytest.mark.parametrize("name", ["dense", "sparse", "table"])
def test_centered_matrix_drops_zero_weights(name):
    matrix = FACTORIES[name](VALUES).center_columns(WEIGHTS, drop_zero_weights=True)
    assert_close(matrix, center_values(VALUES, WEIGHTS, None)[2][WEIGHTS > 0])
    assert matrix.max_rank == np.count_nonzero(WEIGHTS) - 1
