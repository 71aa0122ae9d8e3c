"""Fit least squares to a generated stream far larger than memory, and report the peak memory."""

import argparse
import resource
import sys
import time

import numpy as np

from fastml import LinearRegression

BATCH_ROW_COUNT, COLUMN_COUNT = 2**15, 64
COEF = np.linspace(-1, 1, COLUMN_COUNT)


def generate_batches(batch_count):
    """Yield shifted slices of one row pool, since drawing new rows would dominate the time."""
    rng = np.random.default_rng(0)
    pool, noise = (
        rng.normal(size=(BATCH_ROW_COUNT * 5 // 4, COLUMN_COUNT)),
        rng.normal(size=2 * BATCH_ROW_COUNT),
    )
    signal, X = pool @ COEF, np.empty((BATCH_ROW_COUNT, COLUMN_COUNT))
    for _ in range(batch_count):
        start_row, center = rng.integers(BATCH_ROW_COUNT // 4), rng.normal(1e6, 1, COLUMN_COUNT)
        np.add(pool[start_row : start_row + BATCH_ROW_COUNT], center, out=X)
        y = signal[start_row : start_row + BATCH_ROW_COUNT] + center @ COEF + 3
        yield X, y + noise[rng.integers(BATCH_ROW_COUNT) :][:BATCH_ROW_COUNT]


def main(arguments):
    parser = argparse.ArgumentParser("python -m bench.stream", description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=50, help="size of X (default: 50)")
    batch_count = max(
        round(parser.parse_args(arguments).gigabytes * 1e9 / (8 * BATCH_ROW_COUNT * COLUMN_COUNT)),
        1,
    )
    start = time.perf_counter()
    model = LinearRegression(verbose=sys.stderr.isatty()).fit(generate_batches(batch_count))
    seconds, row_count = time.perf_counter() - start, batch_count * BATCH_ROW_COUNT
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    gigabytes = 8 * row_count * COLUMN_COUNT / 1e9
    print(
        f"{row_count:,} x {COLUMN_COUNT}, {gigabytes:.1f} GB, "
        f"generated and fitted in {seconds:.1f} s"
    )
    print(f"Peak memory of the process: {peak_bytes / 1e6:.0f} MB")
    print(f"Maximum absolute error of a coefficient: {np.abs(model.coef_ - COEF).max():.1e}")


if __name__ == "__main__":
    main(sys.argv[1:])
