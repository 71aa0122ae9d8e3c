"""The numerical rules and the memory limit on a device."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from batches import assert_same_fit
from numpy.testing import assert_allclose, assert_array_equal

import fastml
from fastml import PCA, LinearDiscriminantAnalysis, LinearRegression, Ridge, StandardScaler
from fastml._data import as_matrix
from fastml._matrix.arrays import get_namespace, has_accurate_float32_products
from fastml._matrix.derivatives import make_loss_derivatives
from fastml._matrix.device import matrix, moments
from fastml.objectives.deviances import LogisticLoss, MultinomialLoss, TweedieLoss


def compute_scaled_error(actual, X):
    """Return the largest error of a covariance, in units of correlation."""
    expected = np.cov(X.astype(np.float64).T)
    return np.max(abs(actual - expected) / np.sqrt(np.outer(*[expected.diagonal()] * 2)))


def test_offsets_and_small_singular_values(backend, blocks):
    X, coef = np.linspace(1, 2, 3700)[:, None] ** np.arange(1, 8), np.arange(1.0, 8)
    copy = backend.copy_array
    assert_allclose(LinearRegression().fit(copy(X), copy(X @ coef)).coef_, coef, atol=2e-7, rtol=0)
    steps = np.random.default_rng(0).integers(100, size=(400, 3))
    shifted, y = copy(steps + 2.0**50), steps @ coef[:3]
    assert_allclose(fastml.covariance(shifted), np.cov(steps.T), rtol=1e-12)
    assert_array_equal(fastml.gram(copy(steps)), steps.T @ steps)
    assert_allclose(backend.read_result(Ridge(0).fit(shifted, y).predict(shifted)), y, atol=1e-9)
    for model in PCA(), StandardScaler():
        actual = backend.read_result(model.fit_transform(shifted))
        assert_allclose(actual, model.fit_transform(steps), atol=1e-9)


@pytest.mark.parametrize("scale", [1.0, 1e-25, 1e25])
@pytest.mark.parametrize("offset", [0.0, 1.0, 1e5])
def test_float32_covariance(backend, blocks, scale, offset):
    X = np.sort(np.random.default_rng(0).normal(size=(3000, 6)), axis=0)
    X[0, 1], X[:, 2] = 1e3, np.arange(3000) % 7 == 0
    X = ((X + offset) * scale).astype(np.float32)
    assert compute_scaled_error(fastml.covariance(backend.copy_array(X)), X) < 2e-6


@pytest.mark.parametrize("column_count", [16, 128])
def test_float32_fit_to_columns_of_two_values(backend, column_count, monkeypatch):
    monkeypatch.setattr(moments, "MIN_FLOAT32_VALUES", 0)
    rng = np.random.default_rng(0)
    is_set = rng.random((8192, column_count)) < 0.5
    is_set[:, 1] = is_set[:, 0] ^ (rng.random(8192) < 0.01)
    X = (is_set * rng.uniform(0.1, 1, column_count) + 100).astype(np.float32)
    y = (is_set.sum(axis=1) + rng.normal(size=8192)).astype(np.float32)
    fitted = Ridge().fit(backend.copy_array(X), backend.copy_array(y))
    expected = Ridge().fit(X.astype(np.float64), y).coef_
    assert_allclose(fitted.coef_, expected, rtol=0, atol=2e-5 * abs(expected).max())


@pytest.mark.parametrize(
    "loss", [LogisticLoss(), TweedieLoss(3.0, uses_fisher=True), MultinomialLoss(3)], ids=str
)
def test_derivatives_match_the_host(backend, blocks, loss):
    rng, k = np.random.default_rng(0), getattr(loss, "class_count", 1)
    X, weights = rng.normal(size=(300, 4)) + 1e6, rng.random(300) * (rng.random(300) < 0.8)
    y = rng.integers(max(k, 2), size=300) + 1.0 * isinstance(loss, TweedieLoss)
    parameters, direction = rng.normal(size=(2, k, 5)) / 3
    results = []
    for copy in backend.copy_array, np.array:
        rows = as_matrix(copy(X), device=True), copy(y), copy(weights), None
        derivatives = make_loss_derivatives(*rows, loss, X[0], True)
        results.append(
            [
                *derivatives.evaluate_loss(parameters, True),
                *(term.within for term in derivatives.compute_hessian_terms()),
                *(float(rows[0].xp.sum(row)) for row in derivatives.get_diagonal_weights()),
                derivatives.multiply_hessian(direction),
            ]
        )
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual, expected, rtol=1e-9)


def test_rows_of_weight_zero_do_not_set_the_shift(backend, blocks):
    X = np.random.default_rng(0).normal(size=(1000, 3))
    X[:900], weights = 1e100, np.arange(1000) >= 900
    actual = fastml.covariance(backend.copy_array(X), sample_weight=backend.copy_array(weights))
    assert_allclose(actual, np.cov(X[900:].T), rtol=1e-12)


def test_distant_classes(backend, blocks):
    y = np.arange(900) % 3
    noise = np.random.default_rng(0).integers(100, size=(900, 3)) * [1, 1, 0]
    actual = fastml.scatter(backend.copy_array(noise + 1e12 * y[:, None] + 0.125), y).within
    assert_allclose(actual, fastml.scatter(noise, y).within, rtol=1e-12)


def test_one_batch_may_underflow(backend):
    X = np.random.default_rng(0).normal(size=(200, 3))
    X[:100, 1] *= 1e-200
    model = PCA().partial_fit(backend.copy_array(X[:100])).partial_fit(backend.copy_array(X[100:]))
    assert_allclose(model.explained_variance_, PCA().fit(X).explained_variance_)


def test_many_targets(backend):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(500, 3)), rng.normal(size=(500, 400))
    assert_same_fit(Ridge().fit(backend.copy_array(X), backend.copy_array(y)), Ridge().fit(X, y))


@pytest.mark.parametrize(("dtype", "start"), [("int64", -(2**60)), ("uint64", 2**63 + 2**60)])
def test_integers_that_float64_cannot_resolve(backend, blocks, dtype, start):
    steps, copy = np.arange(800, dtype=dtype).reshape(400, 2), backend.copy_array
    narrow, wide = steps + np.array([0, start], dtype), steps * 2**40 + np.array([0, start], dtype)
    message = f"range from {start + 1} to {start + 799}"
    with pytest.raises(ValueError, match=f"X, column 1 {message}"):
        PCA().fit(copy(narrow))
    for y in narrow[:, 1], copy(narrow[:, 1]):
        with pytest.raises(ValueError, match=f"y {message}"):
            Ridge().fit(copy(steps * 1.0), y)
    assert_allclose(fastml.covariance(copy(wide * 1.0)), fastml.covariance(wide))
    assert_same_fit(PCA(1).fit(copy(wide.astype("int64"))), PCA(1).fit(wide.astype("int64")))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("row_count", [20, 5000])
def test_half_precision_keeps_its_rank_tolerance(backend, dtype, row_count):
    if backend.name == "strict":
        pytest.skip(f"the array API lacks {dtype}")
    library = backend.xp if hasattr(backend.xp, dtype) else pytest.importorskip("ml_dtypes")
    a, b, c = np.random.default_rng(0).normal(size=(3, row_count))
    xp = get_namespace(backend.copy_array(a))
    X = xp.astype(backend.copy_array(np.c_[a, b, a + b, a + c / 4 + 3]), getattr(library, dtype))
    values = backend.read_result(xp.astype(X, xp.float64))
    assert np.count_nonzero(PCA().fit(X).singular_values_) == 3
    assert compute_scaled_error(fastml.covariance(X), values) < 1e-12
    model = LinearRegression().fit(X, a + b)
    assert model.rank_ == 3
    assert_allclose(model.coef_, [1 / 3, 1 / 3, 2 / 3, 0], atol=0.02)
    assert_allclose(backend.read_result(model.predict(X)), model.predict(values), atol=1e-12)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_host_tensors_that_require_gradients(dtype):
    torch = pytest.importorskip("torch")
    a, b = np.random.default_rng(0).normal(size=(2, 300))
    X = torch.tensor(np.c_[a, b, a + b], dtype=getattr(torch, dtype), requires_grad=True)
    assert LinearRegression().fit(X, X[:, 0]).rank_ == 2


def test_tensors_that_require_gradients(backend):
    if "torch" not in backend.name:
        pytest.skip("only PyTorch records gradients")
    values = np.random.default_rng(0).normal(size=(300, 5)) ** 2
    tensor = backend.copy_array(values).requires_grad_()
    model = Ridge().fit(tensor[:, :3], tensor[:, 3], tensor[:, 4])
    assert_same_fit(model, Ridge().fit(values[:, :3], values[:, 3], values[:, 4]))
    assert not model.predict(tensor[:, :3]).requires_grad
    assert model.score(tensor[:, :3], tensor[:, 3]) == pytest.approx(
        model.score(values[:, :3], values[:, 3])
    )


@contextmanager
def reduce_product_precision(backend, setting):
    """Let the library round the factors of float32 products."""
    xp = backend.xp
    if setting == "autocast" and "torch" in backend.name:
        with xp.autocast(backend.device.type, xp.bfloat16):
            yield
    elif setting == "tf32" and backend.name == "torch":
        xp.set_float32_matmul_precision("high")
        try:
            yield
        finally:
            xp.set_float32_matmul_precision("highest")
    else:
        pytest.skip(f"{backend.name} has no setting {setting}")


@pytest.mark.parametrize("setting", ["tf32", "autocast"])
def test_float32_products_are_never_rounded(backend, setting, monkeypatch):
    monkeypatch.setattr(moments, "MIN_FLOAT32_VALUES", 0)
    X = np.random.default_rng(0).normal(size=(8192, 64)).astype(np.float32)
    X_device, model = backend.copy_array(X), PCA(32).fit(X)
    assert has_accurate_float32_products(X_device)
    with reduce_product_precision(backend, setting):
        assert not has_accurate_float32_products(X_device)
        assert compute_scaled_error(fastml.covariance(X_device), X) < 1e-6
        coordinates = backend.read_result(model.transform(X_device))
    assert_allclose(coordinates, model.transform(X), atol=1e-5, rtol=0)


def measure_peak_bytes(backend, call):
    """Return the peak of the device memory that `call` allocates, less that of its result."""
    xp = backend.xp
    if backend.name == "torch":
        xp.cuda.reset_peak_memory_stats()
        result = call()
        peak, final = xp.cuda.max_memory_allocated(), xp.cuda.memory_allocated()
    elif backend.name == "cupy":
        pool, peak = xp.cuda.MemoryPool(), 0

        def allocate(size):
            nonlocal peak
            memory = pool.malloc(size)
            peak = max(peak, pool.used_bytes())
            return memory

        with xp.cuda.using_allocator(allocate):
            result = call()
        final = pool.used_bytes()
    elif backend.name == "strict":
        call()  # which loads the kernels
        tracemalloc.start()
        result = call()
        final, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    else:
        pytest.skip("PyTorch does not track host memory")
    assert result is not None
    return peak - final


@pytest.mark.parametrize(
    "model",
    [
        Ridge(),
        PCA(4),
        StandardScaler(),
        LinearDiscriminantAnalysis(),
        fastml.LogisticRegression(tol=10.0),
    ],
    ids=str,
)
def test_temporary_memory_is_bounded(backend, model, monkeypatch):
    """The limit is 10% of X plus 256 MB. The constant term is scaled down here, with X."""
    scale = 200 if backend.name == "strict" else 10
    monkeypatch.setattr(matrix, "_MIN_WORKSPACE_BYTES", matrix._MIN_WORKSPACE_BYTES / scale)
    monkeypatch.setattr(moments, "MIN_FLOAT32_VALUES", 0)
    n = 10_000_000 // scale
    values = np.random.default_rng(0).random((n, 16), np.float32) + 10
    X, y = backend.copy_array(values), backend.copy_array(np.arange(n, dtype=np.float32) % 3)
    calls = {"weighted fit": lambda: model.fit(X, y, X[:, 0]), "fit": lambda: model.fit(X, y)}
    for name in "predict", "predict_proba", "transform", "score_samples":
        if hasattr(model, name):
            calls[name] = lambda name=name: getattr(model, name)(X)
    if hasattr(model, "score"):
        calls["score"] = lambda: model.score(X, y)
    for name, call in calls.items():
        assert measure_peak_bytes(backend, call) < 0.1 * values.nbytes + 256e6 / scale, name
