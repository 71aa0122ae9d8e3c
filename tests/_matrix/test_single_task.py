"""The kernels for arrays that fit the cache, against the general passes and the definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastml
from fastml._data import as_matrix, encode_labels
from fastml._matrix.dense import compute_small_gradient, compute_small_gram
from fastml._matrix.passes import moments, single_task
from fastml.objectives import LOSSES, get_loss


@pytest.mark.parametrize(("class_count", "center"), [(0, False), (0, True), (3, True), (9, True)])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("dtype", ["float64", "float32", "int64"])
def test_moments_match_the_general_pass(class_count, center, is_weighted, dtype):
    rng = np.random.default_rng(0)
    for n, d in [(n, d) for n in (1, 2, 17, 64, 257) for d in (1, 2, 3, 4, 5, 8, 13, 30)]:
        values = rng.uniform(-100, 100, (n, d)).astype(dtype, order="CF"[d % 2])
        X = as_matrix(values).concatenate_columns(as_matrix(np.full((n, 1), 1e15)))
        weights = rng.integers(3, size=n).astype(float) if is_weighted else None
        codes = rng.integers(class_count, size=n, dtype=np.int32) if class_count else None
        arguments = X, weights, codes, class_count or 1, center, False, False
        actual = single_task.compute_moments(*arguments)
        expected = moments.compute_moments(*arguments)
        for name in ("counts", "origins", "offsets", "positive_count", "column_sums"):
            assert_array_equal(getattr(actual, name), getattr(expected, name))
        assert_array_equal(actual.within, actual.within.T)
        assert_allclose(actual.within, expected.within, rtol=1e-14, atol=1e-11 * n)


@pytest.mark.parametrize(("class_count", "center"), [(0, False), (0, True), (3, True)])
@pytest.mark.parametrize("dtype", ["float64", "float32", "uint8"])
@pytest.mark.parametrize("shape", [(60_001, 5), (9_001, 31), (300, 130)])
def test_moments_on_threads_match_the_general_pass(class_count, center, dtype, shape):
    rng = np.random.default_rng(0)
    X = as_matrix(rng.uniform(0, 200, shape).astype(dtype))
    codes = rng.integers(class_count, size=shape[0], dtype=np.int32) if class_count else None
    arguments = X, None, codes, class_count or 1, center, True, False
    actual, expected = single_task.compute_moments(*arguments), moments.compute_moments(*arguments)
    assert actual.precision == expected.precision
    assert_array_equal(actual.origins, expected.origins)
    assert_array_equal(actual.counts, expected.counts)
    assert_allclose(actual.means, expected.means, rtol=20 * expected.precision)
    assert (
        abs(actual.within - expected.within).max() <= 20 * expected.precision * actual.within.max()
    )


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 5), (37, 1), (37, 6), (12_001, 9)])
@pytest.mark.parametrize(
    "arrange",
    [
        np.ascontiguousarray,
        np.asfortranarray,
        lambda values: values[::-1].copy()[::-1],
        lambda values: values.repeat(2, axis=-1)[..., ::2],
        lambda values: np.broadcast_to(values, values.shape),  # read-only
        lambda values: np.ndarray(
            values.shape, values.dtype, b"0" + values.tobytes(), 1
        ),  # unaligned
    ],
)
def test_small_arrays_of_any_layout(dtype, shape, arrange):
    rng = np.random.default_rng(0)
    X, y, coef = (rng.integers(9, size=size).astype(dtype) for size in (shape, *shape))
    exact_X = X.astype(int)
    assert_array_equal(compute_small_gram(arrange(X), None), exact_X.T @ exact_X)
    assert_array_equal(compute_small_gram(arrange(X), arrange(y)), exact_X.T * y @ exact_X)
    loss, errors = get_loss("squared_error", 0.0), exact_X @ coef + 1 - y
    total, gradient, intercept_gradient = compute_small_gradient(
        *map(arrange, (X, y, coef)), 1, loss
    )
    assert (total, intercept_gradient) == (errors @ errors, 2 * errors.sum())
    assert_array_equal(gradient, 2 * errors @ exact_X)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype, y_dtype", ["dd", "ff", "fd"])
def test_gradient_at_every_remainder(loss, order, dtype, y_dtype):
    rng, row_loss = np.random.default_rng(0), get_loss(loss, 0.5)
    for n, d in [(n, d) for n in (*range(1, 35), 130, 301, 1301) for d in (*range(1, 26), 200)]:
        buffer = np.full(n * d + 64, np.nan, dtype)  # a read past the end of X would give NaN
        X = buffer[: n * d].reshape(n, d, order=order)
        y, coef = rng.normal(size=n).astype(y_dtype), rng.normal(size=d)
        X[:] = rng.normal(size=(n, d))
        total, gradient, intercept_gradient = compute_small_gradient(X, y, coef, 0.3, row_loss)
        derivatives = row_loss.compute_gradient_hessian(y, X @ coef + 0.3)[0]
        expected = row_loss.compute_value(y, X @ coef + 0.3).sum(), derivatives.sum()
        actual = np.r_[gradient, total, intercept_gradient]
        assert abs(actual - np.r_[derivatives @ X, expected]).max() < 1e-12 * n * d


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("row", [0, 50_000, 99_999])
def test_gradient_in_tasks_names_a_nonfinite_value(loss, value, row):
    X = np.ones((100_000, 5))
    X[row, 4] = value
    with pytest.raises(ValueError, match=f"column 4, row {row}"):
        fastml.loss_gradient(X, np.ones(len(X)), np.zeros(5), loss=loss)


@pytest.mark.parametrize(
    "labels",
    [
        np.array([2**64 - 1, 0, 1, 0], np.uint64),
        np.array([2**63 - 1, -(2**63), 0, 0]),
        np.array([-3, -1, -3, -2], np.int8),
        np.array([True, False, True, True]),
    ],
)
def test_integer_labels_match_unique(labels):
    expected = np.unique(labels, return_inverse=True)
    classes, codes = encode_labels(labels, len(labels))
    assert_array_equal(classes, expected[0], strict=True)
    assert_array_equal(codes, expected[1])
