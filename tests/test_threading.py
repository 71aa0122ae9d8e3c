import operator
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from scipy import sparse
from threadpoolctl import threadpool_info, threadpool_limits

import fastml
from fastml import _threading
from fastml._kernels import scheduling


def test_same_bits_at_any_thread_count(monkeypatch):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200_003, 11)), rng.integers(0, 4, 200_003)

    def compute_results(thread_count):
        monkeypatch.setattr(_threading, "get_thread_count", lambda: thread_count)
        gradient = fastml.loss_gradient(X, y, X[0])[1]
        return [a.tobytes() for a in (fastml.covariance(X), fastml.scatter(X, y).within, gradient)]

    assert compute_results(1) == compute_results(2) == compute_results(5)


# Each maps X, y and labels to the results of one method.
METHODS = {
    "gram": lambda X, y, _: fastml.gram(X, sample_weight=abs(y)),
    "scatter": lambda X, _, labels: fastml.scatter(X, labels).within,
    "loss_gradient": lambda X, y, _: fastml.loss_gradient(X, y, X[0])[1],
    "LinearRegression": lambda X, y, _: fastml.LinearRegression().fit(X, y).predict(X),
    "sparse Ridge": lambda X, y, _: fastml.Ridge().fit(sparse.csr_array(X * (X > 1)), y).coef_,
    "RidgeCV": lambda X, y, _: fastml.RidgeCV().fit(X, y).best_score_,
    "LassoCV": lambda X, y, _: fastml.LassoCV(alphas=5).fit(X, y).mse_path_,
    "Polynomial": lambda X, y, _: fastml.PolynomialRegression(2).fit(X[:, :8], y).coef_,
    "Logistic": lambda X, _, labels: fastml.LogisticRegression().fit(X, labels).coef_,
    "Huber": lambda X, y, _: fastml.HuberRegressor().fit(X, y).coef_,
    "SGD": lambda X, y, _: fastml.SGDRegressor(max_iter=2, random_state=0).fit(X, y).coef_,
    "StandardScaler": lambda X, *_: fastml.StandardScaler().fit_transform(X),
    "PCA": lambda X, *_: fastml.PCA(3).fit_transform(X),
    "LDA": lambda X, _, labels: fastml.LinearDiscriminantAnalysis().fit(X, labels).coef_,
    "FastICA": lambda X, *_: fastml.FastICA(4, max_iter=3, random_state=0).fit(X).components_,
    "NMF": lambda X, *_: fastml.NMF(3, max_iter=3, random_state=0).fit(abs(X)).components_,
    "KMeans": lambda X, *_: fastml.KMeans(8, max_iter=3, random_state=0).fit(X).cluster_centers_,
    "KernelPCA": lambda X, *_: fastml.KernelPCA(2, kernel="rbf").fit_transform(X[:1200, :3]),
    "Isomap": lambda X, *_: fastml.Isomap(n_neighbors=8).fit_transform(X[:800, :3]),
    "LLE": lambda X, *_: fastml.LocallyLinearEmbedding(n_neighbors=8).fit_transform(X[:6000, :2]),
    "MDS": lambda X, *_: fastml.MDS(max_iter=3, random_state=0).fit_transform(X[:800]),
    "TSNE": lambda X, *_: fastml.TSNE(max_iter=250, random_state=0).fit_transform(X[:400]),
}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    X = rng.laplace(size=(100_003, 16))
    y = X[:, 0] + rng.normal(size=len(X))
    return X, y, np.digitize(y, [-1, 1])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("method", METHODS)
def test_64_threads_give_the_same_bits_in_bounded_memory(method, data, monkeypatch):
    def measure_method(thread_count):
        monkeypatch.setattr(_threading, "get_thread_count", lambda: thread_count)
        tracemalloc.start()
        try:
            result = METHODS[method](*data)
            return np.asarray(result), tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # Shorter tasks give 64 threads their share of this small input.
    monkeypatch.setattr(_threading, "_TASK_OVERHEAD_NS", 500)
    monkeypatch.setattr(scheduling, "_TASK_OVERHEAD_NS", 50)
    METHODS[method](*data)  # imports and loads kernels, which would count as memory
    (expected, serial_bytes), (actual, parallel_bytes) = measure_method(1), measure_method(64)
    assert actual.tobytes() == expected.tobytes()
    assert parallel_bytes < serial_bytes + 32e6


def test_64_tasks_run_at_once(monkeypatch):
    monkeypatch.setattr(_threading, "get_thread_count", lambda: 64)
    barrier = threading.Barrier(64, timeout=60)
    indices = _threading.run_tasks(lambda *_: {barrier.wait()}, 64, 1, operator.or_)
    assert indices == set(range(64))


def test_nested_tasks_do_not_deadlock():
    def sum_range(start, stop):
        return _threading.run_tasks(lambda a, _: start + a, stop - start, 1, operator.add)

    assert _threading.run_tasks(sum_range, 1000, 10, operator.add) == sum(range(1000))


def test_finished_tasks_release_their_arrays():
    for _ in range(100):
        values = np.ones(2)
        reference = weakref.ref(values)
        _threading.run_tasks(values.clip, 2, 1)
        del values
        assert reference() is None


def test_results_merge_in_order():
    assert _threading.run_tasks(lambda a, b: [*range(a, b)], 1000, 7, operator.iadd) == [
        *range(1000)
    ]


def test_a_failing_task_stops_the_rest():
    started = []

    def task(start, stop):
        started.append(start)
        if start == 3:
            raise KeyError(start)

    with pytest.raises(KeyError):
        _threading.run_tasks(task, 10**7, 1)
    assert len(started) < 10**7


def test_omp_num_threads_limits_the_thread_count(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert _threading.get_thread_count() == 1


def test_overlapping_blas_limits_restore_the_setting():
    def get_blas_thread_counts():
        return {
            library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
        }

    first, second = _threading.limit_blas_threads(), _threading.limit_blas_threads()
    with _threading.limit_blas_threads():
        pass
    with threadpool_limits(2, "blas"):
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert min(get_blas_thread_counts()) == 1
        second.__exit__(None, None, None)
        assert get_blas_thread_counts() == {2}
