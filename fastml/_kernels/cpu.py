"""The instruction-set level and tuning constants of the CPU that Numba compiles for."""

import platform

import numba
from numba.core.codegen import get_host_cpu_features

_features = numba.config.CPU_FEATURES
_FEATURES = (get_host_cpu_features() if _features is None else _features).split(",")
_IS_ARM = platform.machine().lower() in ("arm64", "aarch64")

_V3_FEATURES = "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe"
_V4_FEATURES = _V3_FEATURES + ",+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"
# The levels that a wheel for this architecture contains, best first: LLVM's CPU name and features.
LEVELS = {"generic": "+neon"} if _IS_ARM else {"x86-64-v4": _V4_FEATURES, "x86-64-v3": _V3_FEATURES}
LEVEL = next((name for name in LEVELS if set(LEVELS[name].split(",")) <= set(_FEATURES)), None)

_AVX512 = LEVEL == "x86-64-v4"
VECTOR_BYTES = 64 if _AVX512 else 32 if "+avx" in _FEATURES else 16
REGISTERS = 32 if _AVX512 or _IS_ARM else 16
LINE_BYTES = 64

# A register tile is TILE_SIDE by TILE_DEPTH accumulators, with registers to spare for operands.
TILE_SIDE = 4
TILE_DEPTH = 6 if REGISTERS == 32 else 3

# Vectors in a panel column. With 64, float32 sums of products of bytes are still exact.
PANEL_VECTORS = 64
L1_BYTES = 24 * 1024  # the share of each cache that a kernel plans to fill
L2_BYTES = 256 * 1024
