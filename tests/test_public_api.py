"""The public API is a superset of the API that release 0.1.0 documents.

Each line of the snapshot is a result class, one of its fields, or the signature of a function,
constructor or method. The snapshot describes a published release, so never regenerate it.
"""

import inspect
from inspect import Parameter
from operator import attrgetter
from pathlib import Path

import pytest

import fastml
import fastml.plot

SNAPSHOT = Path(__file__).with_name("public_api_0.1.0.txt").read_text(encoding="utf-8").splitlines()
SIGNATURES = dict(line.split("(", 1) for line in SNAPSHOT if "(" in line)
FIELDS = [line for line in SNAPSHOT if "(" not in line and "." in line]
POSITIONAL_KINDS = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parse_signature(text):
    """Return the signature for `text`, a parameter list and its closing parenthesis."""
    function = eval(f"lambda {text.removesuffix(')')}: None", {"inf": float("inf")})
    return inspect.signature(function)


def find_incompatibilities(documented, current):
    """Yield each change from signature `documented` to `current` that can break a call."""
    parameters = {name: value for name, value in current.parameters.items() if name != "self"}
    names = list(parameters)
    for index, (name, expected) in enumerate(documented.parameters.items()):
        actual = parameters.get(name)
        if actual is None:
            yield f"{name} was removed"
        elif actual.kind != expected.kind:
            yield f"{name} is {actual.kind.description}, not {expected.kind.description}"
        elif expected.kind in POSITIONAL_KINDS and names.index(name) != index:
            yield f"{name} is at index {names.index(name)}, not {index}"
        elif expected.default is not Parameter.empty and actual.default != expected.default:
            yield f"{name} defaults to {actual.default!r}, not {expected.default!r}"
    for name, actual in parameters.items():
        is_required = actual.default is Parameter.empty and actual.kind not in VARIADIC_KINDS
        if is_required and name not in documented.parameters:
            yield f"{name} is a new required parameter"


def test_documented_names_are_exported():
    exported = {*fastml.__all__, *(f"plot.{name}" for name in fastml.plot.__all__)}
    names = {line.partition("(")[0] for line in SNAPSHOT}
    top_level_names = {name for name in names if "." not in name.removeprefix("plot.")}
    assert top_level_names <= exported


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature_accepts_every_documented_call(name):
    current = inspect.signature(attrgetter(name)(fastml))
    assert list(find_incompatibilities(parse_signature(SIGNATURES[name]), current)) == []


@pytest.mark.parametrize("name", FIELDS)
def test_result_class_has_the_documented_field(name):
    class_name, field_name = name.split(".")
    result_class = getattr(fastml, class_name)
    declared_fields = getattr(result_class, "__dataclass_fields__", {})
    assert field_name in declared_fields or hasattr(result_class, field_name)


@pytest.mark.parametrize(
    ("current", "is_compatible"),
    [
        ("X, y=None, weights=None, *, verbose=False, tol=0.1)", True),
        ("X, *, tol=0.1)", False),
        ("X, *, y=None, tol=0.1)", False),
        ("X, weights=None, y=None, *, tol=0.1)", False),
        ("X, y, *, tol=0.1)", False),
        ("X, y=None, *, tol=0.2)", False),
        ("X, y=None, *, tol=0.1, solver)", False),
    ],
)
def test_signature_comparison_detects_breaking_changes(current, is_compatible):
    documented = parse_signature("X, y=None, *, tol=0.1)")
    changes = list(find_incompatibilities(documented, parse_signature(current)))
    assert (not changes) == is_compatible
