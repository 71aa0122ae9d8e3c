"""Dask arrays and DataFrames. Importing this package imports Dask, which is an extra."""

from .lazy import drop_columns, make_example_rows, map_partitions
from .source import DaskSource

__all__ = ["DaskSource", "drop_columns", "make_example_rows", "map_partitions"]
