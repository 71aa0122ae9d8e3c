"""The validation of class labels, and the accuracy of predicted ones."""

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from fastml._data import ArrayLike, as_weights, encode_labels
from fastml._data.input_types import get_input_type
from fastml._data.labels import convert_labels
from fastml._data.sources import Batch
from fastml._matrix.arrays import get_namespace, take_values
from fastml._matrix.weights import sum_weights
from fastml.estimators._state import copy_attributes


def validate_labels(y: ArrayLike | None) -> ArrayLike | None:
    """Return `y` as a vector. Raise `ValueError` if it is continuous, without sorting it."""
    if get_input_type(y):
        return y  # a lazy or device array raises later, without being loaded
    labels = convert_labels(y, "y")
    if labels.ndim != 1:
        labels = column_or_1d(labels, warn=True)
    if labels.dtype.kind == "f":
        is_fractional = np.rint(labels) != labels
        if is_fractional.any() and not np.isnan(labels).any():
            check_classification_targets(labels[is_fractional][:2])
    return labels


def read_batch_labels(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Return the validated classes of `batch`, and each row's index among them."""
    classes, codes = batch._replace(y=validate_labels(batch.require_y())).read_labels("y")
    validate_labels(classes)  # of a device array, which has not been validated yet
    return classes, codes


def compute_accuracy(
    y: ArrayLike | None, predicted: np.ndarray, sample_weight: ArrayLike | None
) -> float:
    classes, codes = encode_labels(validate_labels(y), len(predicted), "y")
    _check_label_types(classes, predicted)
    weights = as_weights(sample_weight, len(predicted))
    return float(np.average(classes.take(codes) == predicted, weights=weights))


def count_device_matches(model: BaseEstimator, batch: Batch) -> np.ndarray:
    """Return the weight of the correctly classified rows of a device `batch`, and of all its rows.

    Class indices are compared, since a device cannot hold labels such as strings.
    """
    (labels, codes), weights = read_batch_labels(batch), batch.read_weights()
    _check_label_types(labels, classes := np.asarray(model.classes_))
    index_by_label = {label: index for index, label in enumerate(classes.tolist())}
    indices = np.array([index_by_label.get(label, -1) for label in labels.tolist()])
    indexed_model = copy_attributes(model, lambda _: True)
    indexed_model.classes_ = np.arange(len(classes))
    params = {} if batch.offset is None else {"offset": batch.offset}
    xp, predicted = get_namespace(codes), indexed_model.predict(batch.get_query(), **params)
    is_match = predicted == take_values(indices, codes)
    matches = xp.count_nonzero(is_match) if weights is None else xp.sum(weights[is_match])
    return np.array([float(matches), sum_weights(weights, batch.X.row_count)])


def _check_label_types(labels: np.ndarray, classes: np.ndarray) -> None:
    if isinstance(labels[0], str) != isinstance(classes[0], str):
        raise ValueError("Mix of label input types: y and classes_ contain strings and numbers.")
