"""Class labels of any type as sorted classes and int32 codes."""

import numpy as np

from fastml import _threading
from fastml._data.aliases import ArrayLike
from fastml._errors import make_nonfinite_error
from fastml._kernels.linear import labels as kernels

from .conversion import as_array
from .inputs import check_length

_SAMPLE_SIZE = 4096


def _encode_integers(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Encode with a lookup table. Return None if the range of `labels` exceeds their count."""
    n, int64_labels = len(labels), np.ascontiguousarray(labels, np.int64)
    minimum, maximum = kernels.find_label_range(int64_labels)
    is_wrapped = minimum < 0 and labels.dtype.kind == "u"
    if maximum - minimum > min(n, 2**31 - 2) or is_wrapped:
        return None
    codes, is_present = np.empty(n, np.int32), np.zeros(maximum - minimum + 1, bool)
    _threading.run_tasks(
        lambda start, stop: kernels.encode_integer_labels(
            int64_labels, start, stop, minimum, codes, is_present
        ),
        n,
        _threading.compute_task_size(n, 1),
    )
    classes = is_present.nonzero()[0]
    if len(classes) < len(is_present):
        codes = (is_present.cumsum(dtype=np.int32) - 1).take(codes)
    return (classes + minimum if minimum else classes).astype(labels.dtype, copy=False), codes


def is_missing(label: object) -> bool:
    """Return True for None, NaN, NaT and pandas' NA, whose comparison is not a bool."""
    is_equal = label == label
    return label is None or not isinstance(is_equal, bool | np.bool_) or not is_equal


def _encode_objects(labels: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Encode with a hash table, so that only the distinct labels are sorted."""
    values = labels.tolist()
    distinct = set(values)
    if any(map(is_missing, distinct)):
        row = next(i for i, label in enumerate(values) if is_missing(label))
        raise ValueError(f"Input {name} contains NaN (a missing label): {name}, row {row}.")
    try:
        classes = sorted(distinct)
    except TypeError as error:
        raise TypeError(f"{name} mixes labels that cannot be ordered: {error}.") from None
    code_by_label = {label: code for code, label in enumerate(classes)}
    codes = np.fromiter(map(code_by_label.__getitem__, values), np.int32, len(values))
    return np.fromiter(classes, object, len(classes)), codes


def _encode_sortable(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Encode by binary search in the classes of a sample, which avoids sorting all labels."""
    classes = np.unique(labels[:: len(labels) // _SAMPLE_SIZE + 1])
    codes = classes.searchsorted(labels)
    if len(unsampled := labels[classes.take(codes, mode="clip") != labels]):
        classes = np.union1d(classes, unsampled)
        codes = classes.searchsorted(labels)
    return classes, codes.astype(np.int32)


def convert_labels(labels: ArrayLike | None, name: str) -> np.ndarray:
    """Convert `labels` to an array, without NumPy's coercion of numbers and NaN to strings."""
    if type(labels) is np.ndarray:
        return labels
    values = as_array(labels, name)
    if values.dtype.kind in "SU" and isinstance(labels, list | tuple):
        objects = np.array(labels, object)
        string_type = str if values.dtype.kind == "U" else bytes
        if not all(issubclass(cls, string_type) for cls in set(map(type, objects.flat))):
            return objects
    return values


def encode_labels(
    labels: ArrayLike | None, row_count: int, name: str = "labels"
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct labels, and each row's index among them."""
    values = convert_labels(labels, name)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        raise ValueError(f"{name} should be a 1d array of labels, got shape {values.shape}.")
    check_length(len(values), row_count, name)
    kind = values.dtype.kind
    if kind == "c":
        raise ValueError(f"Complex data not supported: {name} has dtype {values.dtype}.")
    if kind == "O":
        return _encode_objects(values, name)
    if kind in "fmM" and not (finite := np.isfinite(values)).all():
        row = finite.argmin()
        raise make_nonfinite_error(values[row] if kind == "f" else np.nan, f"{name}, row {row}")
    return (_encode_integers(values) if kind in "biu" and row_count else None) or _encode_sortable(
        values
    )
