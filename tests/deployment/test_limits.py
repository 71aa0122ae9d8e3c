"""Ctrl-C, and jobs that are too large for memory."""

import signal
import sys
import time

import psutil
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and limits")

LONG_FITS = """
import signal
import numpy as np
from fastml import *

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits none
precompile([])
X = np.random.default_rng(0).normal(size=(200_000, 3))
for model, n in [
    (GradientDescentRegressor(1e-12, tol=0, max_iter=10**9), 1000),
    (KMeans(2000, n_init=1000), 200_000),
    (MDS(n_init=1000, init="random"), 3000),
    (TSNE(max_iter=10**6), 20_000),
]:
    try:
        print("started", flush=True)
        model.fit(X[:n], X[:n, 0])
    except KeyboardInterrupt:
        print("interrupted", flush=True)
try:
    print("started", flush=True)
    KernelPCA(kernel="rbf").fit(X[:4000])  # nearly all of it is one call of LAPACK
finally:
    print("interrupted", flush=True)
"""


def test_ctrl_c_ends_a_long_fit_within_a_second(start_script):
    script = start_script(LONG_FITS, OMP_NUM_THREADS=2, OPENBLAS_NUM_THREADS=2)
    process = psutil.Process(script.pid)

    def get_cpu_seconds():  # per thread; unlike wall time, independent of other processes
        return sum(process.cpu_times()[:2]) / 2

    for _ in range(5):
        assert script.stdout.readline() == "started\n", script.stderr.read()
        start_time = get_cpu_seconds()
        while get_cpu_seconds() < start_time + 0.3 and script.poll() is None:
            time.sleep(0.01)
        signal_time = get_cpu_seconds()
        script.send_signal(signal.SIGINT)
        assert script.stdout.readline() == "interrupted\n", script.stderr.read()
        assert get_cpu_seconds() - signal_time < 1
    assert script.wait(60) == -signal.SIGINT


def test_fit_over_the_memory_limit_raises(start_script):
    code = """
    import resource
    import numpy as np, psutil, pytest
    from scipy import sparse
    from fastml import *

    rng = np.random.default_rng(0)
    tall, wide = rng.normal(size=(40_000, 3)), rng.normal(size=(12, 40_000))
    square = np.lib.stride_tricks.sliding_window_view(rng.normal(size=79_999), 40_000)
    jobs = [
        (KMeans(9000), sparse.eye_array(40_000, format="csr")),
        (LinearDiscriminantAnalysis(store_covariance=True), wide),
        (SequentialFeatureSelector(Ridge(), direction="backward", cv=2), wide),
        (MDS(metric="mahalanobis"), wide),
        (PolynomialRegression(100), tall[:, :2]),
        *((model, square) for model in (LinearRegression(), RidgeCV(), RidgeCV(cv=3), PCA())),
        *((model, square) for model in (FastICA(), FactorAnalysis(2))),
        (LinearDiscriminantAnalysis(), square),
        (MDS(metric="precomputed"), square),
        (KernelPCA(2, kernel="precomputed"), square),
        (KernelPCA(2, kernel="rbf"), tall),
        (ClassicalMDS(metric="cityblock"), tall),
        *((model, tall) for model in (MDS(), Isomap(), TSNE(method="exact"))),
        (LocallyLinearEmbedding(n_neighbors=5000), tall),
    ]
    precompile([])
    limit = psutil.Process().memory_info().vms + 10**9
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for model, X in jobs:
        with pytest.raises(MemoryError, match=r"needs .* GB, but [01]\\.\\d\\d GB are free"):
            model.fit(X, np.arange(X.shape[0]) % 2)
    with pytest.raises(MemoryError, match="GB are free"):
        gram(wide)
    assert Ridge().fit(tall, tall[:, 0]).score(tall, tall[:, 0]) > 0.99
    """
    start_script(code, OMP_NUM_THREADS=2, MALLOC_ARENA_MAX=2).read_output()
