"""Shapes and targets that the one-pass kernels and fits share."""

from bench.case import Shape, Target

STANDARD_SHAPES = [
    Shape(4_000_000, 4),
    Shape(2_000_000, 16),
    Shape(500_000, 64),
    Shape(100_000, 256),
]
VARIANT_SHAPES = [Shape(500_000, 64, "float32"), Shape(2_000_000, 16, "pandas")]
LONG_VARIANT_SHAPES = [
    Shape(2_000_000, 7),
    Shape(200_000, 101),
    Shape(2_000_000, 16, "fortran"),
    Shape(100_000, 256, "fortran"),
    Shape(4_000_000, 4, "float32"),
    Shape(500_000, 64, "pandas"),
]
TYPICAL_SHAPE = Shape(500_000, 64)

SCALING_SHAPES = {
    "n": [Shape(10**power, 8) for power in range(2, 7)],
    "d": [Shape(20_000, d) for d in (2, 8, 32, 128, 512)],
    "threads": [Shape(100_000, 64)],
}
LONG_SCALING_SHAPES = {"n": [Shape(10**7, 8)], "d": [Shape(20_000, 2048)]}


def count_gram_flops(shape):
    return shape.n * shape.d * (shape.d + 1)


def make_width_targets(narrow_ratio, wide_ratio, **options):
    """Require `narrow_ratio` up to 64 columns, and `wide_ratio` where peers are compute-bound."""
    return lambda shape: [Target(narrow_ratio if shape.d <= 64 else wide_ratio, **options)]
