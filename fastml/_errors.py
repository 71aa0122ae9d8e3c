"""Errors and warnings that several modules raise, with the key phrases of scikit-learn's."""

import inspect
import math
import os
import warnings
from collections.abc import Iterable

_PACKAGE_PREFIXES = (os.path.dirname(__file__) + os.sep,)


class InvalidParameterError(ValueError, TypeError):
    """A parameter has an invalid type or value. scikit-learn's class of this name is private."""


class MagnitudeError(ValueError):
    """Sums of squares overflow or underflow float64."""

    @classmethod
    def from_value(
        cls, location: str, value: float, *, is_overflow: bool, is_weighted: bool = False
    ) -> "MagnitudeError":
        """Return the error for `value` at a `location` such as "X, column 3"."""
        names = location.partition(",")[0] + " or sample_weight" * is_weighted
        size, failure = ("large", "overflow") if is_overflow else ("small", "underflow")
        return cls(
            f"Input {location} has the magnitude {abs(value):.3g}, which is too {size}: "
            f"{'weighted ' * is_weighted}sums of squares {failure} float64; rescale {names}."
        )


def make_parameter_error(name: str, expected: str, value: object) -> InvalidParameterError:
    """Return the error for parameter `name`, whose `value` does not match `expected`."""
    # The estimator is read from the stack, so that valid calls need not pass it to every check.
    frame, owner = inspect.currentframe(), ""
    while frame and not owner:
        is_estimator_module = frame.f_globals.get("__name__", "").startswith("fastml.estimators.")
        if is_estimator_module and hasattr(type(frame.f_locals.get("self")), "get_params"):
            owner = f" of {type(frame.f_locals['self']).__name__}"
        frame = frame.f_back
    return InvalidParameterError(
        f"The {name!r} parameter{owner} must be {expected}. Got {value!r:.200} instead."
    )


def make_device_error() -> TypeError:
    """Return the error for an X on a device, in a call that needs it in host memory."""
    return TypeError(
        "X is an array on a GPU or other device, which this call cannot take and will not "
        "copy. Pass a NumPy array, or see the manual's table of sources."
    )


def make_nonfinite_error(value: float, location: str) -> ValueError:
    """Return the error for a NaN or infinite `value` at a `location` such as "X, row 3"."""
    problem = "NaN (a missing value)" if math.isnan(value) else "infinity"
    return ValueError(f"Input {location.partition(',')[0]} contains {problem}: {location}.")


def make_too_few_error(
    unit: str, shape: tuple[int, ...], minimum: int, name: str = "X"
) -> ValueError:
    """Return the error for an array with under `minimum` of `unit`, "sample" or "feature"."""
    unit_count = shape[0] if unit == "sample" else shape[1]
    return ValueError(
        f"Found array with {unit_count} {unit}(s) (shape={shape}) while a minimum of {minimum} "
        f"is required. Check {name}."
    )


def check_column_count(column_count: int, expected_count: int) -> None:
    """Raise ValueError unless X has the `expected_count` of columns."""
    if column_count != expected_count:
        raise ValueError(f"X has {column_count} columns, but {expected_count} are expected.")


def warn_caller(
    message: str, category: type[Warning] = UserWarning, skipped_directories: Iterable[str] = ()
) -> None:
    """Attribute a warning to the first frame outside fastml and `skipped_directories`."""
    warnings.warn(message, category, skip_file_prefixes=(*_PACKAGE_PREFIXES, *skipped_directories))
