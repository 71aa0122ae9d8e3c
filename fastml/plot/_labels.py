"""The labels of a plot, which may be missing or have a declared order."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fastml._data import ArrayLike, encode_labels
from fastml._data.inputs import check_length
from fastml._data.labels import is_missing

MISSING_CODE = -1


def encode_plot_labels(
    labels: ArrayLike, row_count: int, categories: Sequence[Hashable] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the classes, in the order of `categories` or else sorted, and each row's code."""
    try:
        classes, codes = encode_labels(labels, row_count)
    except ValueError:
        values = _convert_to_objects(labels)
        is_present = np.array([not is_missing(value) for value in values.flat], bool)
        if is_present.all() or values.size != len(values):
            raise
        check_length(len(values), row_count, "labels")
        classes, codes = np.empty(0, object), np.full(row_count, MISSING_CODE)
        if present := values.ravel()[is_present].tolist():
            classes, codes[is_present] = encode_labels(present, len(present))
    if categories is not None:
        ranks = {category: rank for rank, category in enumerate(categories)}
        order = np.argsort(
            [ranks.get(label, len(ranks)) for label in classes.tolist()], stable=True
        )
        classes, codes = classes[order], np.append(order.argsort(), MISSING_CODE)[codes]
    return classes, codes


def _convert_to_objects(labels: Any) -> np.ndarray:
    """Lists keep integers beside nulls, and give None for NaT and masked entries."""
    if hasattr(labels, "null_count") and not hasattr(labels, "columns"):  # Arrow or Polars
        return np.array((getattr(labels, "to_pylist", None) or labels.to_list)(), object)
    return np.array(labels.tolist() if hasattr(labels, "tolist") else labels, object, ndmin=1)


def get_declared_categories(labels: Any) -> list[Hashable] | None:
    """Return the categories of a pandas or Arrow categorical, or of a Polars Enum."""
    if hasattr(getattr(labels, "type", None), "ordered"):
        chunks = getattr(labels, "chunks", [labels])
        return list(
            dict.fromkeys(label for chunk in chunks for label in chunk.dictionary.to_pylist())
        )
    dtype: Any = getattr(labels, "dtype", None)
    if type(dtype).__name__ == "Enum" or hasattr(dtype, "ordered"):
        return list(dtype.categories)
    return None
