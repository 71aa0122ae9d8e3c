"""`y`, `sample_weight`, `groups` and `offset` given as names of columns of an in-memory table."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from fastml._data.groups import get_group_names
from fastml._data.input_types import get_input_type, is_matrix
from fastml._data.sources.stream import get_column_names
from fastml._data.tables import as_frame

COLUMN_PARAMETERS = ("y", "sample_weight", "groups", "offset")
type Arguments = dict[str, Any]  # of a public method, by parameter name
type Method = Callable[..., Any]
_NAME_TYPES = (str, list)


def split_table(arguments: Arguments) -> Arguments:
    """Return new values for X and for the arguments that name its columns."""
    if not any(isinstance(arguments.get(key), _NAME_TYPES) for key in COLUMN_PARAMETERS):
        return {}
    X = arguments.get("X")
    if isinstance(X, np.ndarray) or get_input_type(X) or not is_matrix(X):
        return {}  # a source extracts the columns from each of its batches
    names = {key: get_column_names(arguments.get(key)) for key in COLUMN_PARAMETERS}
    if not isinstance(arguments.get("y"), str) and _are_labels(names["y"], arguments["self"], X):
        del names["y"]
    groups, kept = arguments.get("groups"), set[str]()
    if "cov_type" in arguments:  # a summary's clusters may be two columns, and features too
        names["groups"] = get_group_names(groups)
        kept.update(getattr(arguments["self"], "feature_names_in_", ()))
    elif not isinstance(groups, str):
        del names["groups"]  # a list of strings holds the group labels
    names = {key: columns for key, columns in names.items() if columns}
    if not names or not hasattr(table := as_frame(X), "to_native"):
        return {}
    for key, columns in names.items():
        if missing := [name for name in columns if name not in table.columns]:
            raise ValueError(f"{key} names the column {missing[0]!r}, which X does not have.")
    features = table.drop({name for columns in names.values() for name in columns} - kept)
    return {"X": features.to_native()} | {key: table[arguments[key]].to_native() for key in names}


def _are_labels(strings: list[str], estimator: object, X: Any) -> bool:
    """Return True if a list of strings given as y holds one label per row of X."""
    if not strings or len(strings) != X.shape[0]:
        return False
    if is_classifier(estimator) or len(set(strings)) < len(strings):
        return True
    return not set(strings) <= set(getattr(as_frame(X), "columns", ()))
