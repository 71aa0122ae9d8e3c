"""`DesignMatrix` and its implementations. No other package tests the storage format of X."""

from .base import DesignMatrix
from .block import BlockMatrix, make_matrix
from .categorical import CategoricalMatrix
from .centered import CenteredMatrix, compute_row_norms
from .dense import DenseMatrix
from .device import DeviceMatrix
from .parts import (
    FLOAT32,
    FLOAT64,
    ComputedColumns,
    CSRArrays,
    Part,
    Selection,
    get_epsilon,
    make_dtype_with_epsilon,
    make_readonly,
)
from .sparse import SparseMatrix
from .statistics import ClassMoments, ColumnMoments
from .table import TableMatrix

__all__ = [
    "FLOAT32",
    "FLOAT64",
    "BlockMatrix",
    "CSRArrays",
    "CategoricalMatrix",
    "CenteredMatrix",
    "ClassMoments",
    "ColumnMoments",
    "ComputedColumns",
    "DenseMatrix",
    "DesignMatrix",
    "DeviceMatrix",
    "Part",
    "Selection",
    "SparseMatrix",
    "TableMatrix",
    "compute_row_norms",
    "get_epsilon",
    "make_dtype_with_epsilon",
    "make_matrix",
    "make_readonly",
]
