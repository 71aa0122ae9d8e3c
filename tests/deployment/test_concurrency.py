"""Threads, child processes and workers."""

import os

import pytest


def test_eight_threads_make_their_first_calls_at_once(start_script):
    code = """
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np, scipy.linalg
    from threadpoolctl import threadpool_info
    import fastml, models

    X, y = models.make_sample(fastml.Ridge(), 30_000, 40)
    shared = fastml.Ridge().partial_fit(X, y)  # solved by whichever thread reads it first

    def compute_outputs(first):
        outputs = {"shared": shared.predict(X), "large": fastml.PCA().fit(X).transform(X)}
        for name in np.roll(models.NAMES, 3 * first):
            model = models.make_model(name)
            small, target = models.make_sample(model)
            outputs[name] = models.compute_output(model.fit(small, target), small)
        return {name: values.tobytes() for name, values in outputs.items()}

    def get_blas_thread_counts():
        return {info["filepath"]: info["num_threads"] for info in threadpool_info()}

    before = get_blas_thread_counts()
    with ThreadPoolExecutor(8) as threads:
        thread_outputs = list(threads.map(compute_outputs, range(8)))
    expected = compute_outputs(0)
    mismatches = [name for run in thread_outputs for name in run if run[name] != expected[name]]
    assert not mismatches, mismatches
    assert get_blas_thread_counts() == before
    """
    start_script(code).read_output()


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_children_after_a_call_and_threads_after_the_main_one(start_script):
    code = """
    import atexit, multiprocessing, threading, time
    import numpy as np
    from numba.core.compiler_lock import global_compiler_lock
    import fastml

    def compute_gram(dtype="float64"):
        X = np.random.default_rng(0).integers(0, 9, (200_000, 8))
        return fastml.gram(X.astype(dtype)).tolist()

    def compile_slowly(has_started):
        with global_compiler_lock:
            has_started.set()
            time.sleep(0.2)

    def run_after_main_thread():
        threading.main_thread().join()
        print(compute_gram() == expected)

    if __name__ == "__main__":
        expected, has_started = compute_gram(), threading.Event()
        threading.Thread(target=compile_slowly, args=(has_started,)).start()
        has_started.wait()
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                print(pool.apply_async(compute_gram, ["int64"]).get(100) == expected)
        threading.Thread(target=run_after_main_thread).start()
        atexit.register(lambda: print(compute_gram() == expected))
    """
    assert start_script(code).read_output() == ["True"] * 4


def test_the_workers_of_a_search_share_the_cores(start_script):
    code = """
    import threading
    import joblib, numpy as np
    from sklearn.model_selection import GridSearchCV
    import fastml

    def count_threads(model, X, y):
        names = [thread.name.rpartition("_")[0] for thread in threading.enumerate()]
        return 1 + max(names.count("fastml"), names.count("fastml_kernel"))  # used in turn

    X = np.random.default_rng(0).normal(size=(200_000, 8))
    grid, scoring = {"alpha": [1e6, 1]}, {"r2": "r2", "threads": count_threads}
    search = GridSearchCV(fastml.Ridge(), grid, scoring=scoring, refit="r2", n_jobs=2)
    assert search.fit(X, X.sum(axis=1)).best_params_ == {"alpha": 1}
    assert search.cv_results_["mean_test_threads"].max() <= max(joblib.cpu_count() // 2, 1)
    """
    start_script(code, OMP_NUM_THREADS=None).read_output()
