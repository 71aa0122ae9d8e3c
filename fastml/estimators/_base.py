"""The base class of all estimators, and parameter validation."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from typing import ClassVar, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.exceptions import DataConversionWarning
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.validation import check_is_fitted, validate_data

from fastml._data import MatrixLike, as_matrix
from fastml._data.input_types import STREAM, get_input_type
from fastml._data.inputs import require_single_target
from fastml._data.schema import TableSchema
from fastml._data.sources import BatchReducer, BatchStatistics
from fastml._data.tables import convert_record_batch
from fastml._errors import make_parameter_error, warn_caller
from fastml._matrix import DesignMatrix
from fastml._serialization import Versioned
from fastml.estimators._state import LazyAttribute, delete_attributes

# The built-in types come first, because `isinstance` with an abstract class is slow.
_BOOLEAN_TYPES, _INTEGER_TYPES, _REAL_TYPES = (bool, np.bool_), (int, Integral), (float, int, Real)


# Receives the name and the value of a parameter, and raises InvalidParameterError if it is invalid.
type Constraint = Callable[[str, object], object]
type Constraints = Mapping[str, Constraint]  # by parameter name


class Estimator(Versioned, BaseEstimator):
    """Base of every estimator. A public subclass is decorated with `wrap_public_methods`.

    `_constraints` declares the valid parameters. `fit` reads X with `_read_matrix` and ends with
    `_store_features`; later calls use `_read_query_matrix`. Private fitted state is a frozen
    dataclass in an annotated attribute, whose fields are the stored format (see `Versioned`).
    """

    n_features_in_: int
    feature_names_in_: np.ndarray
    _accepts_sparse = False
    _constraints: ClassVar[Constraints] = {}
    _accepts_device = False  # whether the methods of the fitted model take a device array
    _schema: TableSchema | None = None  # how a `TableMixin` encodes X, unless it is all numbers

    def __dir__(self) -> list[str]:
        """List the available attributes, without evaluating or listing unassigned lazy ones."""
        names = [
            name
            for name in object.__dir__(self)
            if not isinstance(inspect.getattr_static(self, name), LazyAttribute)
        ]
        return [name for name in names if hasattr(self, name)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self._accepts_sparse
        return tags

    def get_metadata_routing(self) -> MetadataRequest:
        """Return the metadata requests. As in scikit-learn, `sample_weight` is auto-requested."""
        request = super().get_metadata_routing()
        # Not `AutoRequestMixin`, which overrides the class-level False of a method such as PCA.fit.
        for method in request.fit, request.partial_fit, request.score:
            if method.requests.get("sample_weight", False) is None:
                method.add_auto_request("sample_weight")
        return request

    def _check_parameters(self) -> None:
        """Apply `_constraints`. `wrap_public_methods` calls this before `fit` and `partial_fit`."""
        for name, constraint in self._constraints.items():
            constraint(name, getattr(self, name))

    def _read_matrix(self, X: MatrixLike, *, is_whole: bool = True) -> DesignMatrix:
        device = self._accepts_device and not is_whole
        return as_matrix(X, sparse=self._accepts_sparse, device=device, is_whole=is_whole)

    def _store_features(self, X: DesignMatrix) -> None:
        schema = self._schema
        self.n_features_in_ = len(schema.kinds) if schema else X.column_count
        if (names := schema.names if schema else X.names) is not None:
            self.feature_names_in_ = np.array(names, dtype=object)
        else:
            delete_attributes(self, "feature_names_in_")

    def _store_schema(self, schema: TableSchema | None) -> None:
        if schema is None:
            delete_attributes(self, "_schema")
        else:
            self._schema = schema

    def _list_column_names(self) -> list[str]:
        """Return the name of each column of the fitted design matrix."""
        if self._schema:
            return self._schema.list_encoded_names()
        if hasattr(self, "feature_names_in_"):
            return self.feature_names_in_.tolist()
        return [f"x{j}" for j in range(self.n_features_in_)]

    def _require_fitted(self) -> None:
        if not hasattr(self, "n_features_in_"):
            check_is_fitted(self)

    def _read_query_matrix(self, X: MatrixLike) -> DesignMatrix:
        """Read X for a method that needs a fitted model."""
        self._require_fitted()
        return self._read_matching_matrix(X)

    def _read_matching_matrix(self, X: MatrixLike) -> DesignMatrix:
        """Read X, which must have the column count and names of the training data."""
        matrix = self._read_matrix(X, is_whole=False)
        if self._schema:
            if X is not matrix:  # the public methods of a `TableMixin` pass the encoded X
                raise TypeError(
                    "A model of categorical, date or missing values needs X on the host."
                )
            return matrix
        fitted_names = getattr(self, "feature_names_in_", None)
        fitted_names = None if fitted_names is None else fitted_names.tolist()
        fitted_count = getattr(self, "n_features_in_", None)
        if matrix.names != fitted_names or matrix.column_count != fitted_count:
            if X is matrix and matrix.names and fitted_names is not None:  # a batch of a source
                raise ValueError(f"X has the columns {matrix.names}, but fit saw {fitted_names}.")
            if self.__sklearn_tags__().input_tags.pairwise:
                matrix.require_finite()  # scikit-learn reports NaN before a wrong column count
            # `validate_data` is slow, so it only runs to give scikit-learn's errors and warnings.
            example = X if matrix.names and X is not matrix else np.empty((1, matrix.column_count))
            validate_data(self, convert_record_batch(example), reset=False, skip_check_array=True)
        return matrix

    def _wrap_batch_reducer(self, reducer: BatchReducer) -> BatchReducer:
        """Return `reducer`, extended to the training batches that this model can encode."""
        return reducer

    def _prepare_statistics(self, statistics: BatchStatistics) -> BatchStatistics:
        """Return the results of `_wrap_batch_reducer` for the columns of the fitted model."""
        return statistics

    def _check_target_order(self, y: object) -> None:
        """Raise ValueError if the columns of a table `y` are in another order than in `fit`."""

    def _make_example_model(self) -> Self:
        """Return a model that accepts a synthetic row and has this model's output format."""
        return self

    def _require_target(self, y: object, X: object = None) -> None:
        """Raise `ValueError` if `y` is None, unless X is a stream, whose batches may hold y."""
        if y is None and get_input_type(X) != STREAM:
            name = f"This {type(self).__name__} estimator"
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")


def has_table_output(estimator: object) -> bool:
    """Return True if `set_output` or scikit-learn's configuration makes `transform` a table."""
    setting = getattr(estimator, "_sklearn_output_config", {}).get("transform")
    return (setting or get_config()["transform_output"]) != "default"


def check_flag(name: str, value: object) -> bool:
    """Return a parameter that must be True or False."""
    if not isinstance(value, _BOOLEAN_TYPES):
        raise make_parameter_error(name, "True or False", value)
    return bool(value)


def check_option(name: str, value: object, options: Collection[str | None]) -> None:
    """Raise InvalidParameterError if `value` is not one of `options`."""
    if not ((value is None or isinstance(value, str)) and value in options):
        raise make_parameter_error(name, f"one of {', '.join(map(repr, options))}", value)


def check_number(name: str, value: object, low: float = 0, high: float = math.inf) -> float:
    """Return a parameter that must be a finite number from `low` to `high`, inclusive."""
    if not (
        isinstance(value, _REAL_TYPES) and math.isfinite(value) and low <= float(value) <= high
    ):
        raise make_parameter_error(name, f"a finite number {_format_range(low, high)}", value)
    return float(value)


def check_integer(name: str, value: object, low: float = 1, high: float = math.inf) -> int:
    """Return a parameter that must be an integer from `low` to `high`, inclusive."""
    if not (isinstance(value, _INTEGER_TYPES) and low <= int(value) <= high):
        raise make_parameter_error(name, f"an integer {_format_range(low, high)}", value)
    return int(value)


def check_optional_number(name: str, value: object, low: float = 0) -> float | None:
    """Return None for None, and else `check_number`."""
    return None if value is None else check_number(name, value, low)


def check_optional_integer(name: str, value: object, low: float = 1) -> int | None:
    """Return None for None, and else `check_integer`."""
    return None if value is None else check_integer(name, value, low)


def check_boolean_or_count(name: str, value: object) -> int:
    """Return a parameter that must be True, False or a nonnegative integer."""
    return check_integer(name, int(value) if isinstance(value, np.bool) else value, 0)


def check_optional_dict(name: str, value: object) -> None:
    if not isinstance(value, dict | None):
        raise make_parameter_error(name, "a dict or None", value)


def check_optional_array(name: str, value: object) -> None:
    if value is not None and not np.asarray(value).ndim:
        raise make_parameter_error(name, "an array or None", value)


def accept_options(*options: str | None) -> Constraint:
    return lambda name, value: check_option(name, value, options)


def accept_integers(low: float) -> Constraint:
    return lambda name, value: check_integer(name, value, low)


def accept_numbers(low: float, high: float = math.inf) -> Constraint:
    return lambda name, value: check_number(name, value, low, high)


def accept_value(special: str | float | None, constraint: Constraint) -> Constraint:
    """Return the constraint that accepts the `special` value, and all that `constraint` does."""

    def check_value(name: str, value: object) -> None:
        if not (value is special or (isinstance(value, (str, float)) and value == special)):
            constraint(name, value)

    return check_value


def check_single_target(targets: DesignMatrix) -> None:
    """Raise ValueError for several targets, and warn of one target that is not 1-D."""
    require_single_target(targets)
    if targets.ndim == 2:
        warn_caller(
            "A column-vector y was passed when a 1d array was expected.", DataConversionWarning
        )


check_job_count = accept_value(None, accept_integers(-math.inf))


def _format_range(low: float, high: float) -> str:
    return f"of at least {low}" if high == math.inf else f"from {low} to {high}"
