"""Access to the attributes that are assigned on an estimator: rollback and lazy evaluation."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate


class LazyAttribute:
    """An attribute that calls ``compute(instance)`` when it is read and has no assigned value.

    `compute` returns the value or assigns it. If it does neither, the attribute does not exist.
    Unlike a property, it can be assigned, and neither `dir` nor the HTML repr evaluates it.
    """

    def __init__(self, compute: Callable[[Any], object]) -> None:
        self.compute = compute

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        value = self.compute(instance)
        if self.name in vars(instance):
            return vars(instance)[self.name]
        if value is None:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self.name!r}")
        return value


def get_assigned_attributes(instance: object, *names: str) -> dict[str, Any]:
    """Return those of `names` that are assigned, without evaluating lazy attributes."""
    return {name: vars(instance)[name] for name in names if name in vars(instance)}


def delete_attributes(instance: object, *names: str) -> None:
    """Delete those of `names` that are assigned."""
    for name in names:
        vars(instance).pop(name, None)


def copy_attributes[Model](model: Model, predicate: Callable[[object], bool]) -> Model:
    """Return a shallow copy of `model` with only the values that satisfy `predicate`."""
    result = object.__new__(type(model))
    result.__dict__ = {name: value for name, value in vars(model).items() if predicate(value)}
    return result


def make_atomic[Model, **Arguments, Result](
    method: Callable[Concatenate[Model, Arguments], Result],
) -> Callable[Concatenate[Model, Arguments], Result]:
    """Restore all attributes if `method` raises any exception, `KeyboardInterrupt` included.

    The snapshot is shallow, so `method` must rebind attributes and never modify them in place.
    """

    @wraps(method)
    def call_atomically(
        self: Model, /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        snapshot = self.__dict__.copy()
        try:
            return method(self, *args, **kwargs)
        except BaseException:
            self.__dict__ = snapshot  # one assignment, which a second signal cannot split
            raise

    return call_atomically
