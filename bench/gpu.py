"""Time fastml and its peers on arrays that are already on a GPU. It needs PyTorch and CuPy."""

import argparse
import os
import statistics
import sys
import time
from functools import partial
from importlib.metadata import version

SHAPES = ["100000x32", "50000000x16", "10000000x64", "2000000x768"]
COMPONENT_COUNT = 8
MAX_RUNS, MAX_SECONDS = 50, 0.3  # of each implementation, after one run that is not timed


def make_data(torch, n, d, dtype, offset):
    """Return uniform columns of unequal variance, with means near `offset`, and noisy targets."""
    torch.manual_seed(0)
    options = {"dtype": getattr(torch, dtype), "device": "cuda"}
    X = torch.rand(n, d, **options).sub_(0.4).mul_(torch.linspace(6, 2, d, **options))
    y = X @ torch.randn(d, **options) / d**0.5 + torch.randn(n, **options) + 3
    return X.add_(offset), y


def compute_references(torch, X, y):
    """Return the result of each task, from two passes in float64."""
    blocks = list(zip(X.split(2**17), y[:, None].split(2**17), strict=True))
    mean = sum(torch.hstack(block).double().sum(0) for block in blocks) / len(X)
    deviations = (torch.hstack(block).double() - mean for block in blocks)
    covariance = sum(block.T @ block for block in deviations) / (len(X) - 1)
    features = covariance[:-1, :-1]
    return {
        "covariance": features,
        "least squares": torch.linalg.solve(features, covariance[:-1, -1]),
        "PCA": torch.linalg.eigvalsh(features).flip(0)[:COMPONENT_COUNT],
    }


def solve_normal_equations(torch, X, y):
    """Return the coefficients of a fit with an intercept, without a centered copy of X."""
    mean, n = X.mean(0), len(X)
    return torch.linalg.solve(X.T @ X - n * torch.outer(mean, mean), y @ X - y.sum() * mean)


def list_implementations(torch, cupy, X, y):
    """Return, for each task, the function that each implementation times."""
    import sklearn
    from sklearn.decomposition import PCA
    from sklearn.linear_model import Ridge

    import fastml

    def fit_sklearn(model, attribute, *arguments):
        with sklearn.config_context(array_api_dispatch=True):
            return getattr(model.fit(*arguments), attribute)

    X_cupy, y_cupy, k = cupy.from_dlpack(X), cupy.from_dlpack(y), COMPONENT_COUNT
    return {
        "covariance": {
            "fastml, PyTorch": lambda: fastml.covariance(X),
            "fastml, CuPy": lambda: fastml.covariance(X_cupy),
            "torch.cov": lambda: torch.cov(X.T),
            "cupy.cov": lambda: cupy.cov(X_cupy, rowvar=False, dtype=X_cupy.dtype),
        },
        "least squares": {
            "fastml, PyTorch": lambda: fastml.LinearRegression().fit(X, y).coef_,
            "fastml, CuPy": lambda: fastml.LinearRegression().fit(X_cupy, y_cupy).coef_,
            "normal equations": partial(solve_normal_equations, torch, X, y),
            "scikit-learn": partial(fit_sklearn, Ridge(1e-9), "coef_", X, y),
        },
        "PCA": {
            "fastml, PyTorch": lambda: fastml.PCA(k).fit(X).explained_variance_,
            "fastml, CuPy": lambda: fastml.PCA(k).fit(X_cupy).explained_variance_,
            "torch.cov, eigh": lambda: torch.linalg.eigh(torch.cov(X.T))[0].flip(0)[:k],
            "scikit-learn": partial(
                fit_sklearn, PCA(k, svd_solver="covariance_eigh"), "explained_variance_", X
            ),
        },
    }


def measure_milliseconds(torch, call):
    """Return the median time of `call`, and its result."""
    result, times = call(), []
    while len(times) < MAX_RUNS and sum(times) < MAX_SECONDS:
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times), result


def describe_run(torch, call, expected):
    """Return the time of `call` and its relative error, or the exception that it raises."""
    try:
        milliseconds, result = measure_milliseconds(torch, call)
    except (RuntimeError, MemoryError) as error:  # a peer may exceed a limit of cuSOLVER
        return type(error).__name__
    error = torch.tensor(result.tolist(), dtype=torch.float64) - expected.cpu()
    return f"{milliseconds:.3g} ms ({error.abs().max() / expected.abs().max().item():.0e})"


def main(arguments):
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="NxD")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--offset", type=float, default=0, help="added to X (default: 0)")
    options = parser.parse_args(arguments)
    os.environ["SCIPY_ARRAY_API"] = "1"  # which scikit-learn requires before SciPy is imported
    import cupy
    import torch

    versions = f"PyTorch {torch.__version__}, CuPy {cupy.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}, scikit-learn {version('scikit-learn')}")
    print(f"{options.dtype}, offset {options.offset:g}: median time (relative error)")
    for shape in options.shapes:
        n, d = map(int, shape.split("x"))
        X, y = make_data(torch, n, d, options.dtype, options.offset)
        references = compute_references(torch, X, y)
        print(f"{n:,} x {d}, one read: {measure_milliseconds(torch, X.sum)[0]:.3g} ms")
        for task, calls in list_implementations(torch, cupy, X, y).items():
            cells = [
                f"{name} {describe_run(torch, call, references[task])}"
                for name, call in calls.items()
            ]
            print(f"  {task}: {'; '.join(cells)}")
            torch.cuda.empty_cache()
            cupy.get_default_memory_pool().free_all_blocks()


if __name__ == "__main__":
    main(sys.argv[1:])
