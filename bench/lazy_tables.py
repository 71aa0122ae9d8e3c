"""Fit a Parquet file larger than the memory used, beside reading it with the same library.

Each measurement runs in its own process, whose peak resident memory is reported.
"""

import argparse
import importlib
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

COEF = np.linspace(-1, 1, 8)
ROW_GROUP_SIZE = 2**18
# The module, its function that scans a file, and how the library itself yields batches.
LIBRARIES = {
    "polars": ("polars", "scan_parquet", "collect_batches"),
    "arrow": ("pyarrow.dataset", "dataset", "to_batches"),
    "duckdb": ("duckdb", "read_parquet", "to_arrow_reader"),
}


def write_table(path, row_count, compression):
    """Write continuous, rounded and integer columns, and a price that is linear in them."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def make_row_group(size):
        continuous, amounts = rng.normal(size=(3, size)), rng.exponential(20, (3, size)).round(2)
        columns = [*continuous, *amounts, *rng.integers(100, size=(2, size))]
        price = sum(map(np.multiply, COEF, columns)) + rng.normal(size=size)
        return pa.table({f"x{j}": column for j, column in enumerate(columns)} | {"price": price})

    rng = np.random.default_rng(0)
    options = {"compression": compression, "use_dictionary": [f"x{j}" for j in range(3, 8)]}
    with pq.ParquetWriter(path, make_row_group(1).schema, **options) as writer:
        for start in range(0, row_count, ROW_GROUP_SIZE):
            writer.write_table(make_row_group(min(ROW_GROUP_SIZE, row_count - start)))


def measure_task(task, library, path, warmup_path, repeat_count):
    """Return the minimum time of `task`, the peak memory in bytes, and the task's result."""
    module, scan_name, batches_name = LIBRARIES[library]
    scan = getattr(importlib.import_module(module), scan_name)

    def run_task(path):
        if task == "read":
            return sum(map(len, getattr(scan(path), batches_name)()))
        from fastml import LinearRegression

        return LinearRegression().fit(scan(path), "price").coef_

    run_task(warmup_path)  # imports modules and loads kernels
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        result = run_task(path)
        durations.append(time.perf_counter() - start)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    return min(durations), peak_bytes, result


def run_in_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()


def main(arguments):
    parser = argparse.ArgumentParser("python -m bench.lazy_tables", description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000, help="default: 100 million")
    parser.add_argument("--libraries", nargs="*", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--compression", choices=["zstd", "snappy", "none"], default="zstd")
    parser.add_argument("--repeat", type=int, default=2, help="runs; the first warms the cache")
    parser.add_argument("--file", type=Path, help="keep the table here, or reuse it if it exists")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as directory:
        path, warmup_path = (
            str(options.file or f"{directory}/table.parquet"),
            f"{directory}/warmup.parquet",
        )
        run_in_process(write_table, warmup_path, 2 * ROW_GROUP_SIZE, options.compression)
        if not Path(path).exists():
            run_in_process(write_table, path, options.rows, options.compression)
        for library in options.libraries:
            task_arguments = library, path, warmup_path, options.repeat
            read_time, read_bytes, row_count = run_in_process(measure_task, "read", *task_arguments)
            fit_time, fit_bytes, coef = run_in_process(measure_task, "fit", *task_arguments)
            print(
                f"{library}, {row_count:,} rows: "
                f"read {read_time:.2f} s, {read_bytes / 1e6:.0f} MB; "
                f"fit {fit_time:.2f} s ({fit_time / read_time:.2f}x), {fit_bytes / 1e6:.0f} MB; "
                f"maximum coefficient error {abs(coef - COEF).max():.1e}"
            )


if __name__ == "__main__":
    main(sys.argv[1:])
