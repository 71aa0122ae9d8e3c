"""Run the kernel tests compiled for other vector widths, and once with bounds checking."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fastml._kernels import cpu

# LLVM splits vectors that are too wide for the CPU, so any machine can run any tile shape.
RUNNER_SCRIPT = """
import sys, pytest
from fastml._kernels import cpu
cpu.VECTOR_BYTES, cpu.TILE_DEPTH = map(int, sys.argv[1:3])
sys.exit(pytest.main(["-qx", "-p", "no:cacheprovider", *sys.argv[3:]]))
"""
KERNEL_TESTS = [
    "_kernels/test_elementary.py",
    "_kernels/test_remainders.py",
    "_kernels/test_sparse_remainders.py",
    "_matrix/test_single_task.py",
    "manifold/test_geodesics.py::test_every_remainder_of_a_batch",
    "manifold/test_tsne.py::test_forces_at_every_remainder[2]",
    "manifold/test_umap.py::test_density_forces_are_the_gradient_of_the_correlation",
    "manifold/test_umap.py::test_inverted_file_is_exact_if_it_scans_all_lists",
    "manifold/test_umap.py::test_step_follows_the_gradient_at_every_remainder",
    "pairwise/test_centers.py",
    "pairwise/test_kd_tree.py",
    "pairwise/test_pairwise.py::test_missing_values_are_skipped_at_any_offset",
    "pairwise/test_pairwise.py::test_search_in_leaf_pairs_is_exact",
    "regression/test_curve.py::test_called_model_matches_linear_least_squares_at_every_remainder",
    "regression/test_linear.py::test_small_ill_conditioned_fits_are_stable",
    "solvers/test_dual_preconditioner.py",
    "solvers/test_effects.py::test_sums_match_indicator_products",
    "solvers/test_lasso_solvers.py",
]
OTHER_WIDTHS = [size for size in (16, 32, 64) if size != cpu.VECTOR_BYTES]


@pytest.mark.parametrize("vector_bytes", OTHER_WIDTHS)
def test_kernels_with_other_vector_widths(vector_bytes, tmp_path):
    env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    if vector_bytes == OTHER_WIDTHS[0]:
        env |= {"NUMBA_CPU_NAME": "generic", "NUMBA_BOUNDSCHECK": "1"}
    tile_depth, root = "6" if vector_bytes == 64 else "3", Path(__file__).parents[2]
    tests = [f"tests/{name}" for name in KERNEL_TESTS]
    command = [sys.executable, "-c", RUNNER_SCRIPT, str(vector_bytes), tile_depth, *tests]
    result = subprocess.run(command, env=env, capture_output=True, text=True, cwd=root)
    assert result.returncode == 0, result.stdout + result.stderr
