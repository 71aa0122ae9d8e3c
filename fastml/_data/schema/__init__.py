"""Tables with categorical, date and missing values, as the columns of a linear model."""

from .columns import RawTable, has_encoded_columns, read_raw_table
from .encoding import encode_table, find_incomplete_rows, find_missing_rows, learn_schema
from .misread import check_training_schema
from .table_schema import ColumnMap, TableSchema

__all__ = [
    "ColumnMap",
    "RawTable",
    "TableSchema",
    "check_training_schema",
    "encode_table",
    "find_incomplete_rows",
    "find_missing_rows",
    "has_encoded_columns",
    "learn_schema",
    "read_raw_table",
]
